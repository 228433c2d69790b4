"""Read a long delimited table with pyarrow, which is several times as fast as the csv module."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from pytest_leakage.data.labels import normalize_name
from pytest_leakage.data.readers.columns import TOTAL_LABELS, LongTableOptions, Table, build_table
from pytest_leakage.data.readers.parquet import to_shared_strings
from pytest_leakage.utils.validation import validate_row_count


def read_regular_rows(
    body: str,
    delimiter: str,
    column_names: list[str],
    key_names: Sequence[str],
    options: LongTableOptions,
) -> Table | None:
    """Return the table of the text `body` below the header, as `parse_rows` would.

    Return None if it has a row that only `parse_rows` can skip or explain: an empty or ragged row,
    a repeated header, a totals row, or a cell with a quote or a line break.
    """
    names = list(map(str, range(len(column_names))))
    try:
        table = csv.read_csv(
            pa.py_buffer(body.encode()),
            csv.ReadOptions(column_names=names),
            csv.ParseOptions(delimiter=delimiter),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    validate_row_count(table.num_rows, options.max_rows)
    header = list(map(normalize_name, column_names))
    indices = [index for index, name in enumerate(header) if options.is_needed(name, header)]
    columns = [pc.utf8_trim_whitespace(table.column(index)) for index in indices]
    first_cells = pc.replace_substring(pc.utf8_lower(columns[0]), "_", " ")
    irregular_masks = [
        pc.equal(pc.max_element_wise(*map(pc.binary_length, columns)), 0),
        pc.is_in(first_cells, pa.array(list(filter(None, header)))),
        *(pc.match_substring_regex(x, '["\r\n]') for x in table.columns if '"' in body),
    ]
    last_row = (
        normalize_name(x).rstrip(":") for column in table.columns for x in column[-1:].to_pylist()
    )
    if any(pc.any(mask).as_py() for mask in irregular_masks) or set(last_row) & set(TOTAL_LABELS):
        return None
    cells = (to_shared_strings(pc.if_else(pc.equal(x, ""), None, x)) for x in columns)
    return build_table(zip([column_names[x] for x in indices], cells, strict=True), key_names)
