"""Read text tables: delimited files such as CSV, and JSON Lines."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_leakage.data.labels import normalize_name
from pytest_leakage.data.readers.columns import (
    DEFAULT_OPTIONS,
    DELIMITERS,
    MARKDOWN_FENCE_PATTERN,
    TEXT_COLUMNS,
    HeaderTest,
    LongTableOptions,
    Table,
    build_table,
    find_header,
    parse_rows,
)
from pytest_leakage.errors import UsageError
from pytest_leakage.utils import validation

MIN_LONG_TABLE_LINES = 100_000
MAX_HEADER_END = 5_000_000
"""In characters from the start of the file."""
# UTF-32 comes first, since its little-endian byte-order mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_PRINTED_ARRAY = re.compile(r"(\w+\()?\[+[-+.,\w\s]*\]+([^\[\]]*\))?")  # numpy wraps its lines
_LINE_BREAKS = re.compile(r"[\r\n]+")


def read_delimited(
    path: Path,
    key_names: Sequence[str],
    is_header: HeaderTest,
    options: LongTableOptions = DEFAULT_OPTIONS,
) -> Table:
    """Read a delimited file, with the delimiter that splits its header into the most columns."""
    text = read_text(path)
    head = io.StringIO(text[:MAX_HEADER_END], newline="")

    def create_reader(lines: io.StringIO, delimiter: str, strict: bool = False) -> Any:
        lines.seek(0)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def read_column_names(delimiter: str) -> list[str]:
        try:
            return find_header(create_reader(head, delimiter), is_header)[1]
        except csv.Error:  # with the wrong delimiter, a closing quote may open an oversized cell
            return []

    def iter_rows() -> Iterator[list[str]]:
        line_number = 1
        for row in reader:
            if reader.line_num > line_number:
                multiline_rows[line_number] = row
            line_number = reader.line_num + 1
            yield row

    delimiter = max(DELIMITERS, key=lambda delimiter: len(read_column_names(delimiter)))
    if text.count("\n") >= MIN_LONG_TABLE_LINES and (names := read_column_names(delimiter)):
        from pytest_leakage.data.readers.regular_text import read_regular_rows  # slow to import

        if table := read_regular_rows(text[head.tell() :], delimiter, names, key_names, options):
            return table
    reader = create_reader(io.StringIO(text, newline=""), delimiter, strict=True)
    multiline_rows: dict[int, list[str]] = {}
    try:
        table = parse_rows(iter_rows(), key_names, is_header)
    except csv.Error as error:
        raise UsageError(
            f"the table has a stray or unclosed quote, or a cell of over "
            f"{csv.field_size_limit():,} characters, at or above line {reader.line_num:,}. "
            "Fix the quote, or use JSON Lines or Parquet, which accept any text.",
            str(error),
        ) from None
    if multiline_rows:
        _validate_multiline_rows(multiline_rows, delimiter, read_column_names(delimiter), table)
    return table


def read_json_lines(path: Path, key_names: Sequence[str]) -> Table:
    """Read one JSON object per line. A key that a line lacks is a missing value."""
    records = []
    for line_number, line in enumerate(io.StringIO(read_text(path), newline=None), start=1):
        if not line.strip() or MARKDOWN_FENCE_PATTERN.fullmatch(line.strip()):
            continue
        try:
            records.append(dict(json.loads(line).items()))
        except ValueError, AttributeError:
            raise UsageError(f"line {line_number} of the table is not one JSON object.") from None
        validation.validate_row_count(len(records))
    names = dict.fromkeys(name for record in records for name in record)
    validation.validate_column_count(len(names))
    columns = ((name, [record.get(name) for record in records]) for name in names)
    return build_table(columns, key_names)


def read_text(path: Path) -> str:
    """Decode a file by its byte-order mark, or else as UTF-8.

    There is no fallback to a legacy code page: almost any bytes are valid in each of them, so a
    wrong guess would silently change file names and split groups.
    """
    validation.validate_text_size(path.stat().st_size)
    data = path.read_bytes()
    matches = (name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks))
    encoding = next(matches, "UTF-8")
    if encoding == "UTF-8" and 0 in data[:4]:
        raise UsageError(
            "the table has NUL bytes, so it is binary, or UTF-16 or UTF-32 without a byte-order "
            'mark. Save the file as UTF-8: in Excel, choose "CSV UTF-8".'
        )
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line_number = len(re.split(r"\r\n?|\n", data[: error.start].decode(encoding)))
        raise UsageError(
            f"line {line_number:,} of the table is not valid {encoding} (byte "
            f'{data[error.start]:#04x}). Save the file as UTF-8: in Excel, choose "CSV UTF-8".'
        ) from None


def _validate_multiline_rows(
    rows: Mapping[int, list[str]], delimiter: str, column_names: list[str], table: Table
) -> None:
    """Raise if a quoted multi-line cell looks like table rows between two stray quotes.

    `rows` are keyed by their first line number. A row is rejected if each of its lines has as many
    cells as the header. Free text may do so by chance, so in a text column, or if only some lines
    match, a line must also contain a value that its column has in another row.
    """
    names = [normalize_name(name) for name in column_names]
    values = {normalize_name(name): set(cells) for name, cells in table.items()}
    column_values = [set() if name in TEXT_COLUMNS else values.get(name, set()) for name in names]
    for line_number, row in rows.items():
        if all(_PRINTED_ARRAY.fullmatch(cell) for cell in row if "\n" in cell or "\r" in cell):
            continue
        lines = _split_unquoted(row, delimiter)
        matching_lines = [line for line in lines if len(line) in (len(names), len(row))]
        if len(matching_lines) < 2:
            continue
        is_free_text = any(
            name in TEXT_COLUMNS and _LINE_BREAKS.search(cell)
            for name, cell in zip(names, row, strict=False)
        )
        has_known_value = any(
            cell and cell in known_values
            for line in matching_lines
            for cell, known_values in zip(line, column_values, strict=False)
        )
        if has_known_value or (len(matching_lines) == len(lines) and not is_free_text):
            raise UsageError(
                f"a quote on line {line_number:,} of the table merges the next rows into one cell. "
                "Remove the stray quotes. If the cell is intended, save the table as JSON Lines."
            )


def _split_unquoted(row: list[str], delimiter: str) -> list[list[str | None]]:
    """Split a row into lines of cells, ignoring its quotes. A single-line cell becomes None."""
    lines: list[list[str | None]] = [[]]
    for cell in row:
        first_line, *next_lines = (
            [part.strip() for part in line.split(delimiter)] for line in _LINE_BREAKS.split(cell)
        )
        lines[-1] += first_line if next_lines else [None]
        lines += (list(line) for line in next_lines)
    return lines
