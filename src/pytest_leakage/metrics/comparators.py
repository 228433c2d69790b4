"""Comparators: how two vectors are scored. Higher similarities are closer, under all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pytest_leakage.config.request import ComparatorArgument
from pytest_leakage.data.embeddings import to_float_array
from pytest_leakage.errors import LeakageError, UsageError, format_exception
from pytest_leakage.models.callables import get_callable_name
from pytest_leakage.utils.arrays import Floats, Ints, select_evenly_spaced

CENTER_SAMPLE_SIZE = 100
STORED_SCORES, STORED_DISTANCES = "stored scores", "stored distances"
"""In place of `comparator=`, for pairs that another matcher has scored."""

type Rows = slice | Ints
type BlockScorer = Callable[[Rows, Rows], Floats]
"""Maps the rows of the references and of the probes to a new matrix of finite similarities, of
shape (references, probes). The caller may overwrite it."""


@dataclass(frozen=True)
class Comparator:
    """A validated `comparator=`. The similarity of "euclidean" is the negated distance."""

    argument: ComparatorArgument = "cosine"

    @property
    def name(self) -> str:
        """Identifies it in a baseline and in the report."""
        argument = self.argument
        return argument if isinstance(argument, str) else f"{get_callable_name(argument)}()"

    @property
    def is_distance(self) -> bool:
        return self.name in ("euclidean", STORED_DISTANCES)

    @property
    def baseline_options(self) -> dict[str, str]:
        """Empty for the default, which older entries imply."""
        return {} if self.name == "cosine" else {"comparator": self.name}

    @property
    def score_name(self) -> str:
        """The noun for a threshold's unit: "cosine", "distance" or "score"."""
        return "distance" if self.is_distance else "cosine" if self.name == "cosine" else "score"

    def convert_threshold(self, value: float) -> float:
        """Convert a user's threshold to a similarity, or a similarity to a user's threshold."""
        return 0.0 - value if self.is_distance else value

    def create_scorer(self, vectors: Floats) -> BlockScorer:
        """Prepare the finite `vectors` once, for scoring any of their rows against any others."""
        if callable(self.argument):
            scorer = partial(_call_comparator, self.argument, vectors)
            if len(vectors):  # only a non-square block reveals a transposed result
                rows = np.arange(5) % len(vectors)
                scorer(rows[:2], rows[2:])
            return scorer
        is_cosine = self.argument == "cosine"
        return _create_cosine_scorer(vectors) if is_cosine else _create_euclidean_scorer(vectors)


COSINE = Comparator()


def _create_cosine_scorer(vectors: Floats) -> BlockScorer:
    scaled = vectors.astype(np.float64)
    scaled /= np.maximum(np.abs(scaled).max(axis=1, keepdims=True), 1e-300)  # avoids overflow
    # Binary codes have thousands of tied cosines, often at the threshold, and rounding would
    # break those ties. Their dot products are exact, so they are normalized afterwards.
    squared_norms: Floats | None = None
    if all(np.isin(rows, (-1, 0, 1)).all() for rows in (scaled[:1], scaled)):
        squared_norms = np.maximum(np.count_nonzero(scaled, axis=1), 1).astype(np.float32)
    else:
        scaled /= np.maximum(np.linalg.norm(scaled, axis=1), 1)[:, None]
    prepared = scaled.astype(np.float32)

    def compute_cosines(references: Rows, probes: Rows) -> Floats:
        cosines: Floats = prepared[references] @ prepared[probes].T
        if squared_norms is not None:
            cosines /= np.sqrt(np.outer(squared_norms[references], squared_norms[probes]))
        return cosines

    return compute_cosines


def _create_euclidean_scorer(vectors: Floats) -> BlockScorer:
    # A common offset would cost |a|² - 2ab + |b|² its precision. The lower median keeps integer
    # vectors integer, and so their ties exact.
    sample = vectors[select_evenly_spaced(len(vectors), CENTER_SAMPLE_SIZE)]
    centered = vectors - np.quantile(sample.astype(np.float64), 0.5, axis=0, method="lower")
    # Rows far from unit scale would overflow or underflow in float32 when they are squared.
    magnitudes = np.abs(centered).max(axis=1)
    is_extreme = (magnitudes > 1e15) | ((magnitudes > 0) & (magnitudes < 1e-15))
    prepared: Floats = centered.astype(np.float64 if is_extreme.any() else np.float32)
    squared_norms = np.einsum("ij,ij->i", centered, centered).astype(prepared.dtype)

    def compute_negated_distances(references: Rows, probes: Rows) -> Floats:
        values: Floats = prepared[references] @ prepared[probes].T
        values *= -2
        values += squared_norms[references, None]
        values += squared_norms[probes]
        np.sqrt(np.maximum(values, 0, out=values), out=values)
        return np.negative(values, out=values)

    return compute_negated_distances


def _call_comparator(
    function: Callable[[Any, Any], Any], vectors: Floats, references: Rows, probes: Rows
) -> Floats:
    # Copies, since the function may normalize its arguments in place.
    first, second = vectors[references].copy(), vectors[probes].copy()
    expected_shape = len(first), len(second)
    contract = (
        f"comparator must map matrices of shapes {first.shape} and {second.shape} to similarities "
        f"of shape {expected_shape}"
    )
    try:
        similarities = to_float_array(function(first, second))
    except Exception as error:
        message = f"{contract}, but it raised or returned no numbers."
        raise LeakageError(message, format_exception(error)) from error
    if similarities.shape != expected_shape:
        raise UsageError(f"{contract}, not {similarities.shape}.")
    if nonfinite_count := np.count_nonzero(~np.isfinite(similarities)):
        raise UsageError(f"comparator returned NaN or infinity for {nonfinite_count:,} pairs.")
    return similarities
