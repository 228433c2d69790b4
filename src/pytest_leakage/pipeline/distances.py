"""How far a model's vectors move, relative to the distances between different items."""

import numpy as np

from pytest_leakage.pipeline.batch import VectorBatch, stack_vectors
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.codes import are_integers


def compute_relative_distances(before: VectorBatch, after: VectorBatch) -> Floats:
    """Return how far each vector moved, divided by its median distance to the other vectors.

    An item that only one of the batches rejected has distance 1. Integers may be categorical
    codes, so for them the result is at most the same ratio of Hamming distances.
    """
    distances: Floats = (before.kept != after.kept).astype(float)
    kept_in_both = before.kept & after.kept
    if kept_in_both.sum() > 1:
        rows = [row for side in (before, after) for row in side.vectors[kept_in_both[side.kept]]]
        # The check `finite` reports NaN and infinity.
        old, new = np.split(np.nan_to_num(stack_vectors(rows).astype(float), posinf=0, neginf=0), 2)
        rounding_errors = 1e-5 * np.linalg.norm(old, axis=1)
        displacements = np.maximum(np.linalg.norm(new - old, axis=1) - rounding_errors, 0)
        ratios = _divide_by_median(displacements, np.linalg.norm(old[:, None] - old, axis=2))
        if are_integers(old) and are_integers(new):
            changes, pairwise = (new != old).sum(axis=1), (old[:, None] != old).sum(axis=2)
            ratios = np.minimum(ratios, _divide_by_median(changes, pairwise))
        distances[kept_in_both] = ratios
    return distances


def _divide_by_median(distances: Floats, pairwise: Floats) -> Floats:
    """Divide each item's distance by the median of its `pairwise` distances to the other items."""
    others = pairwise[~np.eye(len(pairwise), dtype=bool)].reshape(len(pairwise), -1)
    return np.asarray(distances / np.maximum(np.median(others, axis=1), 1e-30))
