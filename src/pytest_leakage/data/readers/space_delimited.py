"""Read space-delimited tables, such as CelebA's annotations."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from pytest_leakage.data.items import has_image_suffix
from pytest_leakage.data.labels import normalize_name
from pytest_leakage.data.readers.columns import HeaderTest, MissingHeaderError, Table, parse_rows
from pytest_leakage.data.readers.text import read_text
from pytest_leakage.errors import UsageError

CELEBA_TABLE_STEM = "list_attr_celeba"
CELEBA_IDENTITY_FILE = "identity_CelebA.txt"


def read_space_delimited(path: Path, key_names: Sequence[str], is_header: HeaderTest) -> Table:
    """Read an optional row count, a header that may omit the file column, and the rows."""
    rows = _iter_rows(path)
    head = list(islice(rows, 3))
    if head and len(head[0][1]) == 1 and head[0][1][0].isdigit():
        del head[0]
    if len(head) < 2:
        raise MissingHeaderError
    (_, header), (_, first_row), *_ = head
    if len(first_row) == len(header) + 1 and has_image_suffix(first_row[0]):
        header = [key_names[0], *header]
    if len(header) < 2 or not is_header([normalize_name(name) for name in header]):
        raise MissingHeaderError

    def iter_body() -> Iterator[list[str]]:
        for line_number, row in chain(head[1:], rows):
            if len(row) != len(header):  # it is unknown which value is missing
                raise UsageError(
                    f"line {line_number:,} of the space-delimited table has {len(row)} values for "
                    f"{len(header)} columns. Quote values that contain spaces, or save it as CSV."
                )
            yield row

    table = parse_rows(chain([header], iter_body()), key_names, is_header)
    identity_path = path.with_name(CELEBA_IDENTITY_FILE)
    if path.stem == CELEBA_TABLE_STEM and identity_path.exists():
        identities = {row[0]: row[-1] for _, row in _iter_rows(identity_path)}
        table.setdefault("identity", [identities.get(name) for name in next(iter(table.values()))])
    return table


def _iter_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each line that is not empty."""
    lines = (line.strip() for line in io.StringIO(read_text(path), newline=None))
    reader = csv.reader(lines, delimiter=" ", skipinitialspace=True)
    return ((reader.line_num, row) for row in reader if row)
