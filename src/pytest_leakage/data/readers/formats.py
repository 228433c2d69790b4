"""Dispatch to a table reader by file suffix, and attach the path to read errors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_leakage.data.labels import normalize_name
from pytest_leakage.data.readers.columns import (
    DEFAULT_OPTIONS,
    HeaderTest,
    LongTableOptions,
    MissingHeaderError,
    Table,
)
from pytest_leakage.data.readers.parquet_parts import read_parts
from pytest_leakage.data.readers.space_delimited import read_space_delimited
from pytest_leakage.data.readers.text import read_delimited, read_json_lines
from pytest_leakage.data.readers.workbook import read_workbook
from pytest_leakage.errors import LeakageError, UsageError, format_exception

_ROW_READERS: dict[str, list[Callable[..., Table]]] = {
    ".csv": [read_delimited],
    ".tsv": [read_delimited],
    ".txt": [read_delimited, read_space_delimited],
    ".xlsx": [read_workbook],
}
"""The readers of formats whose header must be found, in the order in which they are tried."""
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (*_ROW_READERS, *_JSON_LINES_SUFFIXES, ".parquet")


def read_table(
    path: Path,
    key_names: Sequence[str],
    fallback: HeaderTest | None = None,
    expected: str = "",
    options: LongTableOptions = DEFAULT_OPTIONS,
) -> Table:
    """Read a table in any supported format, or a directory of Parquet parts.

    The header is the first row with one of `key_names`. Only if there is none, it is the first
    that passes `fallback`, which could also match a title row. `expected` describes the header's
    required column in the error, in place of `key_names`.
    """
    suffix, names = path.suffix.lower(), [normalize_name(name) for name in key_names]
    if suffix not in SUFFIXES and not path.is_dir():
        raise UsageError(f"a table's suffix must be one of {', '.join(SUFFIXES)}.", str(path))
    with wrap_table_errors(path):
        if path.is_dir():
            return read_parts(path, lambda part: _read_parquet(part, names))
        if suffix == ".parquet":
            return _read_parquet(path, names, options.max_rows)
        if suffix in _JSON_LINES_SUFFIXES:
            return read_json_lines(path, names)
        header_tests = [lambda row: any(name in names for name in row), *filter(None, [fallback])]
        for reader in _ROW_READERS[suffix]:
            for is_header in header_tests:
                with suppress(MissingHeaderError):
                    arguments = [options] if reader is read_delimited else []
                    return reader(path, names, is_header, *arguments)
        expected = expected or f"a column called {' or '.join(names)}"
        raise UsageError(
            f"the table needs a header row with {expected}, and a column for each attribute."
        )


@contextmanager
def wrap_table_errors(path: Path) -> Iterator[None]:
    """Convert any error into a `UsageError` that names `path` privately."""
    try:
        yield
    except LeakageError as error:
        raise UsageError(error.public, f"{path}: {error.private}".rstrip(": ")) from None
    except FileNotFoundError:
        raise UsageError("the table does not exist.", str(path)) from None
    except Exception as error:  # the parsers' errors have no common base class
        details = f"{path}: {format_exception(error)}"
        raise UsageError("the table cannot be read.", details) from None


def _read_parquet(path: Path, key_names: Sequence[str], max_rows: int | None = None) -> Table:
    from pytest_leakage.data.readers.parquet import read_parquet  # pyarrow is slow to import

    return read_parquet(path, key_names, max_rows)
