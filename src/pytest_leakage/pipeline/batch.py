"""The batches that pass through the pipeline, and their construction from a model's output."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
from PIL import Image

from pytest_leakage.data.embeddings import to_float_array
from pytest_leakage.data.images import Face
from pytest_leakage.data.model_outputs import split_output, to_face, to_vector
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Bools, Floats

COORDINATE_TOLERANCE = 0.05  # pixels
VECTOR_TOLERANCE = 0.01  # of each coordinate's median absolute deviation


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """A model's input: upright RGB images, or the raw items of a probe set that has no images."""

    keys: Sequence[str]
    items: Sequence[Any]
    names: Sequence[str] = ()
    """Each item's description, for the private part of an error. Empty if there are none."""

    @classmethod
    def from_items(cls, items: Sequence[Any], name: str | None = None) -> Self:
        """Return a batch keyed by index, of items derived from the one called `name`."""
        keys = [str(index) for index in range(len(items))]
        return cls(keys, items, [name] * len(items) if name else ())

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(
            [key for batch in batches for key in batch.keys],
            [item for batch in batches for item in batch.items],
            [name for batch in batches for name in batch.names],
        )

    def __len__(self) -> int:
        return len(self.keys)

    def select(self, rows: Sequence[int]) -> Self:
        columns = self.keys, self.items, self.names
        return type(self)(*([column[row] for row in rows if column] for column in columns))

    def exclude_keys(self, excluded: Mapping[str, Any]) -> Self:
        """Return the items whose key is not in `excluded`."""
        return self.select([row for row, key in enumerate(self.keys) if key not in excluded])

    def copy_images(self) -> Self:
        """Return a batch whose PIL images a model may modify in place."""
        items = [item.copy() if isinstance(item, Image.Image) else item for item in self.items]
        return replace(self, items=items)


@dataclass(frozen=True, eq=False)
class ResultBatch[Row](ABC):
    """A model's output. `kept` has an entry per key, and each other array a row per kept key."""

    keys: Sequence[str]
    kept: Bools

    @classmethod
    def from_rows(cls, rows: Mapping[str, Row | None]) -> Self:
        """Return a batch from one result per key, where None means that the item was rejected."""
        kept = np.array([row is not None for row in rows.values()], dtype=bool)
        arrays = cls._stack_rows([row for row in rows.values() if row is not None])
        return cls(list(rows), kept, *arrays)

    @classmethod
    def concatenate(cls, batches: Iterable[Self]) -> Self:
        return cls.from_rows({key: row for part in batches for key, row in part.to_rows().items()})

    def to_rows(self) -> dict[str, Row | None]:
        """Return the inverse of `from_rows`."""
        rows = iter(self._split_rows())
        entries = zip(self.keys, self.kept, strict=True)
        return {key: next(rows) if is_kept else None for key, is_kept in entries}

    @classmethod
    @abstractmethod
    def from_output(cls, output: Any, keys: Sequence[str]) -> Self:
        """Validate and convert what a model returned for the items with these `keys`."""

    @abstractmethod
    def is_close(self, recomputed: Self, reference: Self) -> bool:
        """Return whether `recomputed` reproduces this batch. `reference` sets the tolerance."""

    @staticmethod
    @abstractmethod
    def _stack_rows(rows: list[Row]) -> tuple[Floats, ...]: ...

    @abstractmethod
    def _split_rows(self) -> Iterable[Row]: ...


@dataclass(frozen=True, eq=False)
class Detections(ResultBatch[Face]):
    """At most one face per image, in pixels."""

    boxes: Floats
    """Of shape (faces, 4): left, top, right, bottom."""
    landmarks: Floats
    """Of shape (faces, points, 2). NaN pads a face that has fewer points than another."""

    @classmethod
    def from_output(cls, output: Any, keys: Sequence[str]) -> Self:
        faces = map(to_face, split_output(output, len(keys), "detector"))
        return cls.from_rows(dict(zip(keys, faces, strict=True)))

    def is_close(self, recomputed: Self, reference: Self) -> bool:
        pairs = (self.boxes, recomputed.boxes), (self.landmarks, recomputed.landmarks)
        return np.array_equal(self.kept, recomputed.kept) and all(
            old.shape == new.shape
            and np.allclose(old, new, atol=COORDINATE_TOLERANCE, equal_nan=True)
            for old, new in pairs
        )

    @staticmethod
    def _stack_rows(rows: list[Face]) -> tuple[Floats, ...]:
        point_count = max((len(face.landmarks or ()) for face in rows), default=0)
        landmarks = np.full((len(rows), point_count, 2), np.nan)
        for points, face in zip(landmarks, rows, strict=True):
            if face.landmarks:
                points[: len(face.landmarks)] = face.landmarks
        return np.reshape([face.box for face in rows], (-1, 4)), landmarks

    def _split_rows(self) -> Iterable[Face]:
        counts = (~np.isnan(self.landmarks[..., 0])).sum(axis=1).tolist()
        landmarks = map(islice, self.landmarks.tolist(), counts, strict=True)
        return map(Face, self.boxes.tolist(), landmarks, strict=True)


@dataclass(frozen=True, eq=False)
class VectorBatch(ResultBatch[Floats]):
    """At most one vector per item."""

    vectors: Floats
    """In float32, or in float64 if the embedder returned that."""

    @classmethod
    def from_output(cls, output: Any, keys: Sequence[str]) -> Self:
        if hasattr(type(output), "detach"):  # one transfer from the device, not one per row
            output = to_float_array(output)
        if len(keys) == 1 and getattr(output, "ndim", 0) == 1 and output.dtype != object:
            output = [output]  # squeeze() removed the batch axis
        vectors = map(to_vector, split_output(output, len(keys), "embedder"))
        return cls.from_rows(dict(zip(keys, vectors, strict=True)))

    def is_close(self, recomputed: Self, reference: Self) -> bool:
        old, new = self.vectors, recomputed.vectors
        has_same_layout = np.array_equal(self.kept, recomputed.kept) and old.shape == new.shape
        if not has_same_layout or not np.can_cast(new.dtype, old.dtype):
            return False
        if not len(old):
            return True
        with np.errstate(invalid="ignore", over="ignore"):
            # One float64 row promotes its batch, so `old` may have a wider dtype, but no more bits.
            if not np.array_equal(old, old.astype(new.dtype)):
                return False
            deviations = np.abs(reference.vectors - np.median(reference.vectors, axis=0))
            tolerance = VECTOR_TOLERANCE * np.median(deviations, axis=0) + 1e-5 * np.abs(old) + 1e-7
            return bool((np.abs(new - old) <= tolerance).all())

    @staticmethod
    def _stack_rows(rows: list[Floats]) -> tuple[Floats, ...]:
        return (stack_vectors(rows),)

    def _split_rows(self) -> Iterable[Floats]:
        return self.vectors


def stack_vectors(rows: Sequence[Floats]) -> Floats:
    """Return `rows` as a matrix. Raise `UsageError` if their lengths differ."""
    lengths = {len(row) for row in rows}
    if len(lengths) > 1:
        raise UsageError(
            f"the embedder returned vectors of {min(lengths)} and of {max(lengths)} dimensions. "
            "Pool them to one length."
        )
    return np.stack(rows) if rows else np.empty((0, 1), dtype=np.float32)
