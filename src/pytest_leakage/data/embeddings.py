"""`Embeddings`, and the conversion of array-like input to float matrices."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pytest_leakage.data.labels import normalize_labels, to_column, to_label_string, to_list
from pytest_leakage.data.pandas_index import validate_index_order
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.data.readers.vectors import read_stored_vectors
from pytest_leakage.data.training_outputs import check_training_outputs
from pytest_leakage.errors import UsageError, format_exception
from pytest_leakage.utils.arrays import Bools, Floats
from pytest_leakage.utils.validation import validate_dimension_count, validate_row_count


class Embeddings:
    """Vectors with their labels.

    Args:
        vectors: An array, a tensor or a list of rows, with one row per kept item.
        labels: Maps each attribute to one value per item, including rejected items.
        identity: The person of each item, including rejected items.
        kept: For each item, whether it has a vector. By default, all do.
        provenance: The origin of the vectors, for the report.
    """

    def __init__(
        self,
        vectors: Any,
        labels: Mapping[str, Iterable[Any]],
        identity: Iterable[Any] | None = None,
        kept: Iterable[bool] | None = None,
        *,
        provenance: Provenance | None = None,
    ) -> None:
        self.vectors = to_matrix(vectors)
        self.kept = None if kept is None else _to_kept_mask(kept)
        if self.kept is not None and self.kept.sum() != len(self.vectors):
            raise UsageError(
                f"there are {len(self.vectors):,} rows of vectors for {self.kept.sum():,} items "
                "that are True in kept. Pass one row per kept item, and none for rejected items."
            )
        self.labels = normalize_labels(labels, len(self))
        self.identity = None if identity is None else to_column(identity, len(self), "identity")
        validate_index_order(labels, vectors=vectors, mask=self.kept, identity=identity, kept=kept)
        self.provenance = check_training_outputs(provenance or Provenance(), self.vectors)

    def __len__(self) -> int:
        """Return the number of items, including rejected items."""
        return len(self.vectors if self.kept is None else self.kept)

    def __repr__(self) -> str:
        row_count, dimension_count = self.vectors.shape
        return f"<Embeddings: {row_count:,} of {len(self):,} items, {dimension_count} dimensions>"

    @classmethod
    def from_table(
        cls,
        path: str | os.PathLike[str],
        labels: str | os.PathLike[str] | None = None,
        key: str | None = None,
    ) -> Embeddings:
        """Read stored vectors.

        Args:
            path: A table or `.npz` file that contains the vectors.
            labels: A label table to join. By default, the labels are the other columns of `path`.
            key: The column to join on. By default, `key`, `id` or a file column.
        """
        return cls(**read_stored_vectors(Path(path), None if labels is None else Path(labels), key))


def get_kept_mask(embeddings: Embeddings) -> Bools:
    """Return, for each item, whether it has a vector."""
    return np.ones(len(embeddings), dtype=bool) if embeddings.kept is None else embeddings.kept


def revalidate_embeddings(embeddings: Embeddings) -> Embeddings:
    """Return a validated copy, since the caller may have reassigned the attributes."""
    fields = embeddings.vectors, embeddings.labels, embeddings.identity, embeddings.kept
    return Embeddings(*fields, provenance=embeddings.provenance)


def to_float_array(values: Any) -> Floats:
    """Return a copy in float32, or in float64 if float32 would lose precision."""
    if hasattr(values, "detach"):  # a torch tensor; numpy has no bfloat16
        values = values.detach().cpu()
        values = (values if values.element_size() == 8 else values.float()).numpy()
    try:
        array = np.asarray(values)
        if array.dtype != object and not np.can_cast(array.dtype, np.longdouble):
            raise TypeError(f"the dtype is {array.dtype}")
        dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
        return array.astype(dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        message = "vectors must be numbers, in rows of one length."
        raise UsageError(message, format_exception(error)) from None


def to_matrix(vectors: Any) -> Floats:
    """Return `vectors` as a float matrix of shape (items, dimensions), within the size limits."""
    shape: tuple[int, ...] = getattr(vectors, "shape", ())
    if len(shape) == 2:  # check the limits before copying
        validate_row_count(shape[0])
        validate_dimension_count(shape[1])
    if len(shape) == 1 and vectors.dtype == object:  # such as a pandas column of arrays
        vectors = list(vectors)
    if isinstance(vectors, list | tuple):
        if any(row is None for row in vectors):
            raise UsageError("vectors contains None. Omit that row, and mark it False in kept=.")
        vectors = [to_float_array(row) for row in vectors] or np.empty((0, 1))
    matrix = to_float_array(vectors)
    if matrix.ndim != 2 or (len(matrix) and not matrix.shape[1]):
        raise UsageError(f"vectors must be 2-D with one row per item, not of shape {matrix.shape}.")
    validate_dimension_count(matrix.shape[1])
    return matrix


def _to_kept_mask(kept: Any) -> Bools:
    flags = [to_label_string(flag) for flag in to_list(kept, "kept", "True or False")]
    if invalid := [flag for flag in flags if flag not in ("True", "False", "1", "0")]:
        message = f"kept must be True or False, or 1 or 0, but {len(invalid):,} values are not."
        raise UsageError(message, f"the first is {invalid[0]!r}")
    return np.array([flag in ("True", "1") for flag in flags], dtype=bool)
