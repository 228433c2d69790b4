"""Read the label sheet of an Excel workbook."""

import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum

from pytest_leakage.data.readers.columns import HeaderTest, Table, find_header, parse_rows
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.validation import validate_column_count, validate_text_size


def read_workbook(path: Path, key_names: Sequence[str], is_header: HeaderTest) -> Table:
    """Read the only worksheet that has a header."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
        validate_text_size(sum(member.file_size for member in members))
    with CalamineWorkbook.from_path(path) as book:
        names = [info.name for info in book.sheets_metadata if info.typ == SheetTypeEnum.WorkSheet]
        sheets = (book.get_sheet_by_name(name, load_merged_cells=True) for name in names)
        label_sheets = [sheet for sheet in sheets if find_header(_iter_rows(sheet), is_header)[1]]
    if len(label_sheets) > 1:
        raise UsageError(
            f"the workbook has {len(label_sheets)} sheets of labels. Keep one, or merge them.",
            ", ".join(sheet.name for sheet in label_sheets),
        )
    return parse_rows(_iter_rows(label_sheets[0]) if label_sheets else (), key_names, is_header)


def _iter_rows(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """Yield the sheet's rows, copying a vertically merged cell's value into each of its rows."""
    if sheet.start is None:
        return
    validate_column_count(sheet.width)
    # Row indices start at the top of the sheet, but column indices at the first used column.
    ranges_by_top = defaultdict(list)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        if 0 <= left - sheet.start[1] < sheet.width:
            ranges_by_top[top].append((left - sheet.start[1], bottom))
    merged: list[tuple[int, int, Any]] = []
    for index, row in enumerate(sheet.iter_rows()):
        merged = [(column, bottom, value) for column, bottom, value in merged if bottom >= index]
        for column, _, value in merged:
            row[column] = value
        merged += ((column, bottom, row[column]) for column, bottom in ranges_by_top.get(index, ()))
        yield row
