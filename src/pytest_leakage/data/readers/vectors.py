"""Read stored vectors from a table or an .npz archive, and join them with their labels."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from pytest_leakage.data.labels import Column, normalize_labels, normalize_name, to_label_string
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.data.readers.columns import (
    FILE_COLUMN_ALIASES,
    FILE_COLUMNS,
    TOTAL_LABELS,
    Table,
    VectorColumn,
    build_table,
    find_column,
    pop_column,
    select_scalar_columns,
)
from pytest_leakage.data.readers.formats import SUFFIXES, read_table, wrap_table_errors
from pytest_leakage.data.readers.identity_columns import IDENTITY_COLUMNS, infer_identity_column
from pytest_leakage.data.readers.vector_cells import (
    measure_literal_length,
    parse_number_columns,
    parse_vector_literals,
)
from pytest_leakage.errors import UsageError
from pytest_leakage.results import Source
from pytest_leakage.utils import validation
from pytest_leakage.utils.arrays import Bools
from pytest_leakage.utils.files import hash_json

KEY_COLUMNS = ("key", "id", *FILE_COLUMNS)
VECTOR_COLUMNS = ("vector", "vectors", "embedding", "embeddings")
MAX_COORDINATE_COLUMNS = 10
_FILE_KEY_COLUMNS = (*map(normalize_name, FILE_COLUMNS), *FILE_COLUMN_ALIASES)
_VECTOR_NAME_PATTERN = re.compile(
    r"\b(vector|vec|embedding|emb|feature|feat|descriptor|encoding|template|representation)s?\b"
)


def read_stored_vectors(path: Path, labels_path: Path | None, key: str | None) -> dict[str, Any]:
    """Return the keyword arguments of `Embeddings`. See `Embeddings.from_table`."""
    key_names = [normalize_name(name) for name in ([key] if key else KEY_COLUMNS)]
    # A key column such as person_id is an identity only if its values repeat.
    identity_names = [name for name in IDENTITY_COLUMNS if normalize_name(name) not in key_names]
    is_npz = path.suffix.lower() == ".npz"
    _validate_suffix(path)
    if is_npz:
        table = _read_npz(path, key_names)
    else:
        expected = "a column called vector or embedding, or numbered columns such as dim_0, dim_1"
        table = read_table(path, key_names, _is_vector_header, expected)
    with wrap_table_errors(path):
        vectors, has_vector, notes = _pop_vectors(table)
        table = select_scalar_columns(table)
        has_kept_column = find_column(table, "kept") is not None
        vectors, kept = _apply_kept_column(table, vectors, has_vector)
        for name, values in table.items():
            if len(values) != len(kept):
                message = f"a column has {len(values):,} values for {len(kept):,} rows."
                raise UsageError(message, repr(name))
        key_column = _find_key_column(table, key_names, key, is_join=labels_path is not None)
    keys = () if key_column is None else _to_keys(table[key_column])
    identity = pop_column(table, "identity", *identity_names)
    reserved = {*map(normalize_name, KEY_COLUMNS), *key_names, normalize_name(key_column or "")}
    if identity is None and labels_path is None:
        identity = _pop_inferred_identity(table, reserved, keys)
    alignment = None if is_npz else "stored in the same rows"  # .npz arrays are independent
    if labels_path is not None:
        assert key_column is not None
        vector_table = table
        table, keys, join_notes = _join_labels(keys, labels_path, key_column, identity is not None)
        notes, alignment = notes + join_notes, "joined by key"
        added_count = len(keys) - len(kept)
        has_kept_column |= find_column(table, "kept") is not None
        with wrap_table_errors(labels_path):
            vectors, kept = _apply_kept_column(table, vectors, np.pad(kept, (0, added_count)))
        joined_identity = pop_column(table, "identity", *identity_names)
        if joined_identity is not None:
            identity = joined_identity
        elif identity is not None:
            identity = [*identity, *[None] * added_count]
        elif (identity := _pop_inferred_identity(table, reserved, keys)) is None:
            padded = {name: [*cells, *[None] * added_count] for name, cells in vector_table.items()}
            identity = _pop_inferred_identity(padded, reserved, keys, table)
    labels = {name: cells for name, cells in table.items() if normalize_name(name) not in reserved}
    if not labels:
        raise UsageError("the vectors have no labels. Add an attribute column, or pass labels=.")
    item_keys = None
    if key_column is not None and None not in keys and len(set(keys)) == len(keys):
        item_keys = tuple(map(hash_json, keys))
    elif key_column is not None and identity is None:
        identity = keys  # a key that repeats identifies a person, not an item
        notes += (f"rows with the same {key_column} count as one person",)
    source = Source("stored vectors", notes=notes)
    return {
        "vectors": vectors,
        "labels": labels,
        "identity": identity,
        "kept": kept if has_kept_column or not kept.all() else None,
        "provenance": Provenance(source, item_keys=item_keys, alignment=alignment, item_names=keys),
    }


def _validate_suffix(path: Path) -> None:
    if path.suffix.lower() == ".npy":
        raise UsageError(
            "an .npy file has no labels, and no keys to join them on. Save an .npz file, as in "
            "np.savez(path, vectors=vectors, key=file_names, race=races), or return "
            "Embeddings(np.load(path), labels) from the fixture leakage_embeddings.",
            str(path),
        )
    if path.suffix.lower() not in (suffixes := (*SUFFIXES, ".npz")) and not path.is_dir():
        raise UsageError(f"a vector file's suffix must be one of {', '.join(suffixes)}.", str(path))


def _is_vector_header(names: Sequence[str]) -> bool:
    """Return whether a row names a vector column, or has a series such as 0, 1, 2 or d1, d2."""
    for series in _find_numbered_columns(dict.fromkeys(names)):
        prefix = series[0][:-1].rstrip("0")
        numbers = [int(name[len(prefix) :]) for name in series] if series[0][-1] in "01" else []
        is_name = not prefix or prefix[0].isalpha()  # not the "0." of a row of numbers
        is_consecutive = numbers and numbers == list(range(numbers[0], numbers[0] + len(series)))
        if is_name and is_consecutive and numbers[0] <= 1 and len(set(names)) == len(names):
            return True
    return any(map(_VECTOR_NAME_PATTERN.search, names))


def _pop_inferred_identity(
    table: Table, reserved: set[str], keys: Column, joined_labels: Table | None = None
) -> Any:
    """Remove and return a column such as `person`. `reserved` are the names of key columns."""
    columns = {name: cells for name, cells in table.items() if normalize_name(name) not in reserved}
    name = infer_identity_column(columns, joined_labels, keys)
    return None if name is None else table.pop(name)


def _read_npz(path: Path, key_names: Sequence[str]) -> Table:
    """Read each array as a column. Scalars are skipped."""
    with wrap_table_errors(path), ZipFile(path) as archive:
        names = archive.namelist()
        validation.validate_column_count(len(names))
        columns = ((name.removesuffix(".npy"), _read_npy_column(archive, name)) for name in names)
        return build_table((column for column in columns if column[1] is not None), key_names)


def _read_npy_column(archive: ZipFile, name: str) -> Any:
    """Return the member `name` as a column: a `VectorColumn` for a matrix, None for a scalar."""
    with archive.open(name) as file:
        # Validate the header before the values are decompressed.
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise UsageError("an array of dtype object needs pickle. Save text with .astype(str).")
        if not shape:
            return None
        validation.validate_row_count(shape[0])
        validation.validate_dimension_count(shape[1] if len(shape) > 1 else 0)
        file.seek(0)
        array = npy.read_array(file, allow_pickle=False)
    return VectorColumn(array, np.ones(len(array), bool)) if array.ndim > 1 else array


def _pop_vectors(table: Table) -> tuple[Any, Bools, tuple[str, ...]]:
    """Remove the vectors from `table`. Return them, the mask of rows that have one, and notes.

    Several candidates are an error: measuring boxes or landmarks by mistake would pass any gate.
    """
    named_columns = [name for name in table if normalize_name(name) in VECTOR_COLUMNS]
    if len(named_columns) == 1 and type(table[name := named_columns[0]]) is list:
        table[name] = parse_vector_literals(table[name])
    list_columns = [name for name in named_columns or table if type(table[name]) is VectorColumn]
    series = [] if named_columns else _find_numbered_columns(table)
    series_length = max(map(len, series), default=1)
    # A long series is the vectors, beside boxes or landmarks. A short one may itself be a box.
    if not named_columns and not list_columns and series_length <= MAX_COORDINATE_COLUMNS:
        list_columns = [
            name for name in table if measure_literal_length(table[name]) > series_length
        ]
        if len(list_columns) == 1:
            table[list_columns[0]] = parse_vector_literals(table[list_columns[0]])
    if len(named_columns) > 1 or len(list_columns) + len(series) != 1:
        raise UsageError(
            "the file needs one column of vectors (a list of numbers in each row, numbered "
            "columns, or a matrix in .npz), or, if it has several, one called 'vector'.",
            f"its columns are {', '.join(list(table)[:20])}",
        )
    if list_columns:
        column = table.pop(list_columns[0])
        if column.vectors is None:
            raise UsageError(
                f"the vectors differ in length in the column {list_columns[0]!r}. Export the "
                "vectors of one model only."
            )
        notes = () if named_columns else (f"took the vectors from the column {list_columns[0]}",)
        return column.vectors, column.has_vector, notes
    [names] = series
    validation.validate_dimension_count(len(names))
    column = parse_number_columns([table.pop(name) for name in names])
    return column.vectors, column.has_vector, (f"took the vectors from {len(names):,} columns",)


def _find_numbered_columns(table: Table) -> list[list[str]]:
    """Return each series of columns such as 0, 1, 2 or dim_0, dim_1, in numeric order."""
    by_prefix: dict[str, dict[str, int]] = {}
    for name in table:
        match = re.fullmatch(r"(.*?)([0-9]{1,9})", name)
        if match and type(table[name]) is not VectorColumn:
            by_prefix.setdefault(match[1], {})[name] = int(match[2])
    return [sorted(names, key=names.__getitem__) for names in by_prefix.values() if len(names) > 1]


def _apply_kept_column(table: Table, vectors: Any, has_vector: Bools) -> tuple[Any, Bools]:
    """Remove the column `kept`, if any. Return the kept vectors and the mask of kept rows."""
    if (cells := pop_column(table, "kept")) is None:
        return vectors, has_vector
    flags = [normalize_name(to_label_string(cell) or "") for cell in cells]
    if invalid := [flag for flag in flags if flag not in ("true", "false", "1", "0")]:
        message = f"the column 'kept' must be true or false, but {len(invalid):,} rows are not."
        raise UsageError(message, f"the first is {invalid[0]!r}")
    kept = np.isin(flags, ("true", "1"))
    if len(kept) == len(has_vector):
        return vectors[kept[has_vector]], has_vector & kept
    if kept.sum() != len(vectors):  # an .npz file may have vectors for the kept items only
        raise UsageError(f"there are {len(vectors):,} vectors for {kept.sum():,} items in 'kept'.")
    return vectors, kept


def _find_key_column(table: Table, names: list[str], key: str | None, is_join: bool) -> str | None:
    """Return the first of the columns `names` that exists. A join needs exactly one."""
    candidates = [column for name in names if (column := find_column(table, name))]
    if not candidates and is_join and not key:
        candidates = [name for name in table if normalize_name(name) in FILE_COLUMN_ALIASES]
    if not candidates and (key or is_join):
        raise UsageError(
            f"the vectors have no column {key or 'key or id'!r} to join labels on. Rows are "
            "never matched by position. Set key= or leakage_key to an existing column.",
            f"its other columns are {', '.join(list(table)[:20]) or 'none'}",
        )
    # There is no safe default: an id is often a row number, which differs between the files.
    if len(candidates) > 1 and is_join:
        choices = " or ".join(candidates)
        raise UsageError(f"the labels could be joined on {choices}. Set key= or leakage_key.")
    return next(iter(candidates), None)


def _has_file_column(names: Sequence[str]) -> bool:
    return any(name in _FILE_KEY_COLUMNS for name in names)


def _to_keys(values: Any) -> Column:
    return tuple(text and text.replace("\\", "/") for text in map(to_label_string, values))


def _join_labels(
    keys: Column, path: Path, key_name: str, has_identity: bool
) -> tuple[Table, Column, tuple[str, ...]]:
    """Outer-join the label table at `path` on `keys`. Return the table, its keys and notes.

    The rows are in the order of `keys`, followed by the labelled rows that have no vector.
    """
    is_file_key = normalize_name(key_name) in _FILE_KEY_COLUMNS
    fallback = _has_file_column if is_file_key else None
    table = select_scalar_columns(read_table(path, [key_name], fallback))
    with wrap_table_errors(path):
        key_column = find_column(table, key_name)
        file_columns = [name for name in table if normalize_name(name) in _FILE_KEY_COLUMNS]
        if key_column is None and is_file_key and len(file_columns) == 1:
            key_column = key_name  # the two files have different names for their file column
            table[key_column] = table.pop(file_columns[0])
        if key_column is None:
            raise UsageError(f"the label table has no column {key_name!r} to join on.")
        label_keys = _to_keys(table[key_column])
        # Keys and identities are compared exactly. Only the spellings of groups are merged.
        others = {name: cells for name, cells in table.items() if name != key_column}
        identity_column = find_column(table, *IDENTITY_COLUMNS)
        if identity_column is None and not has_identity:
            identity_column = infer_identity_column(others, keys=keys)
        id_names = {key_column, identity_column}
        columns = {name: _to_keys(cells) for name, cells in table.items() if name in id_names}
        id_count = len(columns)
        if labels := {name: cells for name, cells in table.items() if name not in id_names}:
            columns |= normalize_labels(labels, len(label_keys))
        rows: dict[str | None, Column] = {}
        for key, row in zip(label_keys, zip(*columns.values(), strict=True), strict=True):
            if key is None:
                raise UsageError(f"a row of the label table has no {key_name!r}.")
            if rows.setdefault(key, row) != row:
                raise UsageError("the label table has two different rows for one key.", key)
        unlabelled_count = sum(key not in rows for key in keys)
        if unlabelled_count == len(keys) > 0:
            raise UsageError(
                f"no {key_name!r} of the vectors is in the label table.",
                f"the vectors have {keys[0]!r}, the labels {next(iter(rows), None)!r}",
            )
    vector_keys = set(keys)
    # A footer is not a rejected item: it would let a keep-rate limit pass with nothing to measure.
    unmatched = [key for key, row in rows.items() if key not in vector_keys and any(row[id_count:])]
    rejected = tuple(key for key in unmatched if normalize_name(key or "") not in TOTAL_LABELS)
    default_row = tuple("true" if normalize_name(name) == "kept" else None for name in columns)
    joined_rows = [rows.get(key, default_row) for key in keys + rejected]
    joined = {name: [row[index] for row in joined_rows] for index, name in enumerate(columns)}
    counts = {
        "labelled rows have no vector, and count as not kept": len(rejected),
        "vectors have no row of labels": unlabelled_count,
    }
    notes = tuple(f"{count:,} {description}" for description, count in counts.items() if count)
    return joined, keys + rejected, notes
