"""The forward pass of a fitted remedy, in numpy."""

from dataclasses import dataclass

import numpy as np

from pytest_leakage.data.embeddings import Embeddings, get_kept_mask
from pytest_leakage.data.labels import Column, normalize_name, resolve_attribute
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.files import hash_bytes, hash_json

ROWS_PER_BLOCK = 4096


@dataclass(frozen=True, eq=False)
class Layer:
    """An affine layer, optionally followed by a ReLU. `weight` has shape (inputs, outputs)."""

    weight: Floats
    bias: Floats
    has_relu: bool = False


@dataclass(frozen=True, eq=False)
class Network:
    """A sequence of layers. If `is_residual`, the input is added to the output."""

    layers: tuple[Layer, ...]
    is_residual: bool = False

    @property
    def input_size(self) -> int:
        return len(self.layers[0].weight)

    @property
    def output_size(self) -> int:
        return len(self.layers[-1].bias)

    @property
    def digest(self) -> str:
        arrays = [array for layer in self.layers for array in (layer.weight, layer.bias)]
        return hash_json([hash_bytes(array.tobytes()) for array in arrays], self.is_residual)

    def __call__(self, vectors: Floats) -> Floats:
        # Computed in float64, so that a row's output does not depend on its batch.
        outputs = np.empty((len(vectors), self.output_size), vectors.dtype)
        with np.errstate(invalid="ignore", over="ignore"):  # reported by the `finite` check
            for start in range(0, len(vectors), ROWS_PER_BLOCK):
                rows = slice(start, start + ROWS_PER_BLOCK)
                values = block = vectors[rows].astype(np.float64)
                for layer in self.layers:
                    values = values @ layer.weight + layer.bias
                    if layer.has_relu:
                        values = np.maximum(values, 0)
                outputs[rows] = values + block if self.is_residual else values
        return outputs


@dataclass(frozen=True, eq=False)
class ClassificationLayer:
    """The output layer of a task head.

    Attributes:
        conditioning_attributes: The labels that define an item's group. Empty unless the head is
            attribute-aware.
        group_offsets: For each of `groups`, the vector that is added to the representation.
    """

    task: str
    classes: tuple[str, ...]
    layer: Layer
    conditioning_attributes: tuple[str, ...]
    groups: tuple[str, ...]
    group_offsets: Floats

    def predict_classes(self, representations: Embeddings) -> Column:
        """Return each item's class, or None if it was rejected or its logits are not finite."""
        kept_rows = np.flatnonzero(get_kept_mask(representations))
        vectors = representations.vectors
        if self.conditioning_attributes:
            vectors = vectors + self._get_item_offsets(representations)[kept_rows]
        logits = Network((self.layer,))(vectors)
        predicted: list[str | None] = [None] * len(representations)
        is_finite = np.asarray(np.isfinite(logits).all(axis=1))
        for row, code in zip(kept_rows[is_finite], logits[is_finite].argmax(axis=1), strict=True):
            predicted[row] = self.classes[code]
        return tuple(predicted)

    def _get_item_offsets(self, embeddings: Embeddings) -> Floats:
        """Return each item's group offset. An item without a group gets the mean offset."""
        name, column = resolve_attribute(embeddings.labels, self.conditioning_attributes)
        codes = {normalize_name(group): code for code, group in enumerate(self.groups)}
        unknown = {group for group in set(column) if group and normalize_name(group) not in codes}
        if unknown:
            raise UsageError(
                f"the attribute-aware head was not fitted on every {name} group in the embeddings. "
                "Add the missing groups to its training set, or merge them with regroup().",
                f"unknown groups: {', '.join(sorted(unknown))}",
            )
        offsets = np.vstack([self.group_offsets, self.group_offsets.mean(axis=0)])
        return offsets[[codes[normalize_name(group)] if group else -1 for group in column]]
