"""The in-memory table: column lookup, reserved column names, and construction from rows."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pytest_leakage.data.items import EmbeddedImage
from pytest_leakage.data.labels import normalize_name, parse_number, to_label_string
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Bools, Floats
from pytest_leakage.utils.validation import validate_column_count, validate_row_count

type Table = dict[str, Any]
"""Maps a lower-case column name to a list, an array or a `VectorColumn`."""
type HeaderTest = Callable[[Sequence[str]], bool]
"""Takes a row's normalized cells, and returns whether the row is the header."""

FILE_COLUMNS = ("file", "path", "image", "filename", "file_name")
_FILE_STEMS = ("image", "img", "photo", "picture", "pic", "file")
FILE_COLUMN_ALIASES = (
    *(
        f"{stem}{separator}{suffix}"
        for suffix in ("path", "filepath", "file path", "file", "filename", "file name", "name")
        for stem in _FILE_STEMS
        for separator in (" ", "")
        if (stem, suffix) != ("file", "name")
    ),
    *("relative path", "rel path", "relpath", "full path", "fullpath", "face path", "audio path"),
    *("img", "photo", "picture", "fname", "files", "paths", "images", "filenames"),
    *(f"{stem}{separator}id" for stem in _FILE_STEMS for separator in (" ", "")),
)
"""Normalized, by priority. They are attributes in a table that has one of `ITEM_COLUMNS`."""
TEXT_COLUMNS = ("text", "sentence")
ITEM_COLUMNS = FILE_COLUMNS + TEXT_COLUMNS
TOTAL_LABELS = ("total", "totals", "grand total", "sum")
DELIMITERS = ",;\t|"
MAX_HEADER_ROW = 30
MARKDOWN_FENCE_PATTERN = re.compile(r"(`{3,}|~{3,}) ?\w*")
_INDEX_PATTERN = re.compile(r"|unnamed: \d+|index level \d+")


@dataclass(frozen=True)
class VectorColumn:
    """A column whose cells are vectors."""

    vectors: Floats | None
    """One row per table row that has a vector. None if the vectors differ in length."""
    has_vector: Bools


@dataclass(frozen=True)
class LongTableOptions:
    """For the readers that suit very long tables: Parquet, and regular delimited text.

    Attributes:
        max_rows: Replaces the usual limit.
        is_needed: Takes a column's name and all of the header's, normalized. The text reader omits
            a column for which it is false.
    """

    max_rows: int | None = None
    is_needed: Callable[[str, Sequence[str]], bool] = lambda name, header: True


DEFAULT_OPTIONS = LongTableOptions()


class MissingHeaderError(Exception):
    """No row passes the `HeaderTest`."""


def has_file_alias(names: Sequence[str]) -> bool:
    return any(name in FILE_COLUMN_ALIASES for name in names)


def find_column(table: Table, *names: str) -> str | None:
    """Return the table's spelling of the first of `names` that it has, or None."""
    columns = {normalize_name(column): column for column in table}
    return next((columns[name] for name in map(normalize_name, names) if name in columns), None)


def pop_column(table: Table, *names: str) -> Any:
    """Remove and return the first of the columns `names` that the table has, or return None."""
    column = find_column(table, *names)
    return None if column is None else table.pop(column)


def select_scalar_columns(table: Table) -> Table:
    """Return the columns that can be labels or keys: all except vectors and embedded images."""
    return {
        name: cells
        for name, cells in table.items()
        if type(cells) is not VectorColumn and not (len(cells) and type(cells[0]) is EmbeddedImage)
    }


def build_table(columns: Iterable[tuple[Any, Any]], key_names: Sequence[str]) -> Table:
    """Build a table from (name, values) pairs. Drop a data frame's index unless it is a key."""
    table: Table = {}
    seen_names = set()
    for name, values in columns:
        name = " ".join((to_label_string(name) or "").lower().split())
        normalized = normalize_name(name)
        is_index = name == "index" and all(str(value).isdigit() for value in values)
        if (is_index or _INDEX_PATTERN.fullmatch(normalized)) and normalized not in key_names:
            continue
        if normalized in seen_names:
            raise UsageError("the table has a duplicate column name. Rename one.", repr(name))
        seen_names.add(normalized)
        table[name] = values
    return table


def find_header(rows: Iterable[Sequence[Any]], is_header: HeaderTest) -> tuple[int, list[str]]:
    """Return the header's row number and column names, or (0, []). No later row is consumed."""
    for row_number, row in enumerate(islice(rows, MAX_HEADER_ROW), start=1):
        column_names = [to_label_string(cell) or "" for cell in row]
        indices = [index for index, name in enumerate(column_names) if name]
        if len(indices) > 1 and is_header(
            [normalize_name(column_names[index]) for index in indices]
        ):
            return row_number, column_names[: indices[-1] + 1]
    return 0, []


def parse_rows(
    rows: Iterable[Sequence[Any]], key_names: Sequence[str], is_header: HeaderTest
) -> Table:
    """Build a table from rows. Skip title rows, empty rows, repeated headers and a totals row."""
    rows = iter(rows)
    header_number, column_names = find_header(rows, is_header)
    if not column_names:
        raise MissingHeaderError
    validate_column_count(len(column_names))
    header = [normalize_name(name) for name in column_names]
    key_index = next((index for index, name in enumerate(header) if name in key_names), -1)
    body: list[list[str | None]] = []
    for row_number, row in enumerate(rows, start=header_number + 1):
        if len(row) == 1 and MARKDOWN_FENCE_PATTERN.fullmatch(str(row[0]).strip()):
            if any(to_label_string(cell) for next_row in rows for cell in next_row):
                raise UsageError(
                    f"row {row_number} of the table is a Markdown fence, and text follows it. "
                    "Delete the fences and the text outside them."
                )
            break
        cells = _parse_cells(row, len(column_names), row_number)
        if not any(cells):
            continue
        if normalize_name(cells[key_index] or "") in header:
            names = [normalize_name(cell or "") for cell in cells]
            if names == header:  # concatenated files repeat their header
                continue
            if sorted(names) == sorted(header):
                raise UsageError(f"row {row_number} repeats the table's header in another order.")
        body.append(cells)
        validate_row_count(len(body))
    if _has_totals_row(body):
        body.pop()
    columns = ([cells[index] or None for cells in body] for index in range(len(column_names)))
    return build_table(zip(column_names, columns, strict=True), key_names)


def _parse_cells(row: Sequence[Any], column_count: int, row_number: int) -> list[str | None]:
    """Return the row as exactly `column_count` strings or None."""
    # Strings are not Unicode-normalized, since a file name must match the file system's form.
    cells = [cell.strip() if isinstance(cell, str) else to_label_string(cell) for cell in row]
    if any(cells[column_count:]):
        raise UsageError(
            f"row {row_number} of the table has more cells than the header's {column_count}. "
            "Put quotes around a value that contains the delimiter."
        )
    if len(cells) == 1 and max(map((cells[0] or "").count, DELIMITERS)) >= column_count - 1:
        raise UsageError(
            f"row {row_number} of the table has another delimiter than the header, or stray quotes."
        )
    return cells[:column_count] + [None] * (column_count - len(cells))


def _has_totals_row(body: list[list[str | None]]) -> bool:
    """Return whether the last row is "Total" followed by numbers, and no other row has "Total"."""
    if len(body) < 2:
        return False
    (column, label), *totals = ((index, cell) for index, cell in enumerate(body[-1]) if cell)
    return (
        normalize_name(label).rstrip(":") in TOTAL_LABELS
        and all(parse_number(cell.replace(",", "")) is not None for _, cell in totals)
        and sum(cells[column] == label for cells in body) == 1
    )
