"""Read Parquet: labels decoded by Hugging Face metadata, vector columns and lazy images."""

import json
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pytest_leakage.data.items import EmbeddedImage
from pytest_leakage.data.labels import normalize_name
from pytest_leakage.data.readers.columns import FILE_COLUMNS, Table, VectorColumn, build_table
from pytest_leakage.errors import UsageError
from pytest_leakage.utils import validation

VECTORS_PER_BATCH = 1024
IMAGE_BYTES_COLUMNS = (
    *("img", "photo", "picture", "jpg", "jpeg", "png", "webp"),
    *("image bytes", "img bytes", "image data"),
)
_ROW_GROUP_LOCK = threading.Lock()


def read_parquet(path: Path, key_names: Sequence[str], max_rows: int | None = None) -> Table:
    """Read every column. Image bytes stay in the file until they are requested."""
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        validation.validate_row_count(file.metadata.num_rows, max_rows)
        validation.validate_column_count(len(file.schema_arrow))
        return build_table(_iter_columns(path, file), key_names)


def to_shared_strings(column: Any) -> Any:
    """Return a string column as a list, in which equal cells are one object."""
    if pc.count_distinct(column[:5000]).as_py() > 4900:  # such as scores, with none to share
        return column.to_numpy().tolist()
    encoded = column.cast(pa.large_string()).combine_chunks().dictionary_encode()
    values = np.append(encoded.dictionary.to_numpy(zero_copy_only=False), [None])
    return values[encoded.indices.fill_null(-1).to_numpy()].tolist()


def _iter_columns(path: Path, file: Any) -> Iterator[tuple[str, Any]]:
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    for field in file.schema_arrow:
        name, children = normalize_name(field.name), _list_children(field.type)
        is_file_column = name in map(normalize_name, FILE_COLUMNS)
        if children == {"path"}:
            yield field.name, file.read([field.name]).flatten().column(0).to_pylist()
        elif (
            children == {"bytes", "path"}
            or (is_file_column and children)
            or (_is_binary(field.type) and (is_file_column or name in IMAGE_BYTES_COLUMNS))
        ):
            yield field.name, _list_images(path, file, field)
        elif _is_vector(field.type):
            yield field.name, _read_vectors(file, field.name)
        else:
            yield field.name, _read_scalars(file, field.name, features.get(field.name))


def _list_children(data_type: Any) -> set[str]:
    return {child.name for child in data_type} if pa.types.is_struct(data_type) else set()


def _is_binary(data_type: Any) -> bool:
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_vector(data_type: Any) -> bool:
    data_type = getattr(data_type, "storage_type", data_type)  # unwraps a tensor type
    if not isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return False
    value_type = data_type.value_type
    return bool(pa.types.is_floating(value_type) or pa.types.is_integer(value_type))


def _read_scalars(file: Any, name: str, feature: Any) -> Any:
    """Read a column. Integer codes are decoded if `feature` is a Hugging Face `ClassLabel`."""
    column = file.read([name]).column(0)
    is_integer = pa.types.is_integer(column.type)
    if is_integer and isinstance(feature, dict) and "names" in feature:
        codes, class_names = column.to_pylist(), feature["names"]
        if any(code is not None and code >= len(class_names) for code in codes):
            raise UsageError(f"the column {name!r} has codes that its metadata does not name.")
        # The hub writes -1 for an unlabelled item.
        return [None if code is None or code < 0 else class_names[code] for code in codes]
    # Arrays save memory if there is a column per dimension, but a null converts integers to floats.
    if pa.types.is_floating(column.type) or (is_integer and not column.null_count):
        return column.to_numpy()
    is_string = column.type in (pa.string(), pa.large_string())
    return to_shared_strings(column) if is_string else column.to_pylist()


def _read_vectors(file: Any, name: str) -> VectorColumn:
    """Read a list column in batches, since decoding it at once takes several times its size."""
    has_vector = np.zeros(file.metadata.num_rows, dtype=bool)
    vectors, row_count, vector_count = np.empty((0, 0)), 0, 0
    for batch in file.iter_batches(VECTORS_PER_BATCH, columns=[name], use_threads=False):
        column = getattr(batch.column(0), "storage", batch.column(0))
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        has_vector[row_count : row_count + len(lengths)] = lengths > 0
        row_count += len(lengths)
        lengths = lengths[lengths > 0]
        if not len(lengths):
            continue
        values = pc.list_flatten(column).to_numpy(zero_copy_only=False)
        if not vector_count:
            validation.validate_dimension_count(int(lengths[0]))
            vectors = np.empty((len(has_vector), lengths[0]), np.result_type(values, np.float32))
        if (lengths != vectors.shape[1]).any():
            return VectorColumn(None, has_vector)
        vectors[vector_count : vector_count + len(lengths)] = values.reshape(len(lengths), -1)
        vector_count += len(lengths)
    return VectorColumn(vectors[:vector_count], has_vector)


def _list_images(path: Path, file: Any, field: Any) -> list[EmbeddedImage]:
    children = _list_children(field.type)
    if children and "bytes" not in children:
        raise UsageError(f"the column {field.name!r} must hold paths or bytes, not {field.type}.")
    columns = tuple(f"{field.name}.{child}" for child in ("bytes", "path") if child in children)
    mtime_ns = path.stat().st_mtime_ns
    readers = (
        partial(_read_image_bytes, path, mtime_ns, columns or (field.name,), row_group, row)
        for row_group in range(file.num_row_groups)
        for row in range(file.metadata.row_group(row_group).num_rows)
    )
    return [EmbeddedImage(path, row, reader) for row, reader in enumerate(readers)]


def _read_image_bytes(
    path: Path, mtime_ns: int, columns: tuple[str, ...], row_group: int, row: int
) -> bytes:
    """Return the cell of the first of `columns`, or else read the file that the second names."""
    with _ROW_GROUP_LOCK:
        chunks = _read_row_group(path, mtime_ns, columns, row_group)
        data, *file_names = (chunk[row].as_py() for chunk in chunks)
    if data is not None:
        return bytes(data)
    if not any(file_names):
        raise ValueError("the row has no image bytes")
    return (path.parent / str(file_names[0]).replace("\\", "/")).read_bytes()


@lru_cache(maxsize=2)
def _read_row_group(path: Path, mtime_ns: int, columns: tuple[str, ...], row_group: int) -> Any:
    """Read column chunks. `mtime_ns` prevents pairing a rewritten file with the old labels."""
    if path.stat().st_mtime_ns != mtime_ns:
        raise ValueError("the table changed during the run")
    with pq.ParquetFile(path) as file:
        return [file.read_row_group(row_group, [name]).flatten().column(0) for name in columns]
