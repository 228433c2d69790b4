"""Read a directory of Parquet parts as one table, with its Hive partitions as columns."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from pytest_leakage.data.directory_names import SPLIT_WORDS, split_words
from pytest_leakage.data.readers.columns import Table, VectorColumn, build_table
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.validation import validate_row_count

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HASH_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")
_PART_COUNT_PATTERN = re.compile(r"(.*?)\d+-of-(\d+)")
_VERSION_PATTERN = re.compile(r"\b(v|version|epoch|step|checkpoint|ckpt|model|layer|seed) \d+")


def list_parts(directory: Path) -> list[Path]:
    """Return the Parquet files at any depth, without hidden files and Spark's `_temporary`."""
    return sorted(
        path
        for path in directory.rglob("*.parquet", case_sensitive=False)
        if path.is_file()
        and not any(name.startswith((".", "_")) for name in path.relative_to(directory).parts)
    )


def read_parts(directory: Path, read_part: Callable[[Path], Table]) -> Table:
    """Concatenate the parts in the order of their paths."""
    paths = list_parts(directory)
    if not paths:
        raise UsageError("the path is a directory with no .parquet file. Give the table's path.")
    relative_paths = {_get_series_name(path.relative_to(directory)): path for path in paths}
    if len(relative_paths) > 1:  # the vectors of two models, once mixed, could pass a gate
        raise UsageError(
            "the directory's Parquet files are not numbered parts of one table. Give one file's "
            "path, or move the other files out of the directory.",
            ", ".join(
                str(path.relative_to(directory)) for path in list(relative_paths.values())[:5]
            ),
        )
    validate_part_count(paths)
    tables: list[Table] = []
    total_row_count = 0
    for path in paths:
        table = read_part(path)
        row_count = max(map(_count_rows, table.values()), default=0)
        validate_row_count(total_row_count := total_row_count + row_count)
        partitions = _read_partitions(path.relative_to(directory), row_count)
        if row_count:  # an empty part may lack columns
            tables.append(partitions | table)
        if tables and tables[-1].keys() != tables[0].keys():
            names = ", ".join(sorted(tables[-1].keys() ^ tables[0].keys())[:5])
            raise UsageError("the Parquet parts have different columns.", f"{path.name}: {names}")
    if not tables:
        raise UsageError("the table has no rows.")
    return {name: _concatenate([table[name] for table in tables]) for name in tables[0]}


def validate_part_count(paths: Sequence[Path]) -> None:
    """Raise if a part is missing from a series such as train-00000-of-00002.parquet."""
    matches = ((path.parent, _PART_COUNT_PATTERN.match(path.stem)) for path in paths)
    counts = Counter((parent, match[1], int(match[2])) for parent, match in matches if match)
    for (parent, prefix, expected_count), count in counts.items():
        if count != expected_count:
            message = f"the directory has {count} of this split's {expected_count} files."
            raise UsageError(message, f"{parent / prefix}*")


def _get_series_name(path: Path) -> tuple[str, ...]:
    """Return what the parts of one table have in common: the path without counters or splits."""
    directories = [name.partition("=")[0] for name in path.parts[:-1]]
    words = split_words(_HASH_PATTERN.sub("", path.stem))
    versions = [match[0] for match in _VERSION_PATTERN.finditer(" ".join(words))]
    terms = [word for word in (*directories, *words) if word not in {*SPLIT_WORDS, "of"}]
    return *versions, *(term for term in terms if not term.isdigit())


def _read_partitions(path: Path, row_count: int) -> Table:
    """Return a column for each directory such as `race=Black` in `path`."""
    pairs = (name.split("=", 1) for name in path.parts[:-1] if "=" in name)
    values = {unquote(name): None if text == HIVE_NULL else unquote(text) for name, text in pairs}
    return build_table(((name, [value] * row_count) for name, value in values.items()), ())


def _count_rows(column: Any) -> int:
    return len(column.has_vector if type(column) is VectorColumn else column)


def _concatenate(columns: list[Any]) -> Any:
    if VectorColumn in map(type, columns):
        return _concatenate_vectors(columns)
    if all(type(column) is np.ndarray and column.dtype == columns[0].dtype for column in columns):
        return np.concatenate(columns)
    return [cell for column in columns for cell in column]


def _concatenate_vectors(columns: list[Any]) -> VectorColumn:
    masks = []
    matrices: list[Any] = []
    for column in columns:
        if type(column) is VectorColumn:
            masks.append(column.has_vector)
            matrices += [column.vectors] if column.has_vector.any() else []
        elif all(cell is None for cell in column):  # a part with only nulls has the type null
            masks.append(np.zeros(len(column), dtype=bool))
        else:
            raise UsageError("a column holds vectors in only some of the Parquet parts.")
    has_vector = np.concatenate(masks)
    if any(matrix is None or matrix.shape[1] != matrices[0].shape[1] for matrix in matrices):
        return VectorColumn(None, has_vector)
    return VectorColumn(np.concatenate(matrices) if matrices else np.empty((0, 0)), has_vector)
