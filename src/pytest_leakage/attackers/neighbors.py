"""The `knn` attacker, and the nearest-neighbor search that it uses."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytest_leakage.attackers.inputs import AttackerInputs, TrainingSet, select_balanced_rows
from pytest_leakage.stats.preprocessing import normalize_rows
from pytest_leakage.utils.arrays import Floats, Ints

MAX_REFERENCE_ROWS = 10_000
DISTANCES_PER_BLOCK = 1_000_000


class NeighborsAttacker:
    """A distance-weighted, group-balanced vote of the nearest √n of n reference rows."""

    def __init__(self, training: TrainingSet, rng: np.random.Generator) -> None:
        sample = replace(training.sample, vectors=_stack_features(training))
        # The rows are shuffled, so ties favor no group.
        self._reference = sample.select_rows(select_balanced_rows(sample, MAX_REFERENCE_ROWS, rng))

    def predict_scores(self, inputs: AttackerInputs) -> Floats:
        """Return each group's fraction of the votes."""
        reference, group_count = self._reference, self._reference.group_count
        queries, neighbor_count = _stack_features(inputs), max(round(len(reference) ** 0.5), 1)
        blocks = []
        for neighbors, distances in iter_neighbors(queries, reference.vectors, neighbor_count):
            # The farthest neighbor keeps a small weight, in case all distances are tied.
            kernel = distances.max(axis=1, keepdims=True) * 1.001 - distances + 1e-9
            weights = kernel * reference.balancing_weights[neighbors]
            bins = np.arange(len(neighbors))[:, None] * group_count + reference.groups[neighbors]
            blocks.append(np.bincount(bins.ravel(), weights.ravel(), len(neighbors) * group_count))
        votes = np.concatenate(blocks).reshape(-1, group_count)
        return np.asarray(votes / votes.sum(axis=1, keepdims=True))


def iter_neighbors(queries: Floats, reference: Floats, count: int) -> Iterator[tuple[Ints, Floats]]:
    """Yield the unsorted indices and squared distances of `count` neighbors, by block of queries.

    scikit-learn's brute-force `NearestNeighbors` takes as long on 114 columns, and 1.6 times as
    long on 768. It also rounds and breaks ties differently, which would change the metrics.
    """
    count = min(count, len(reference))
    half_squared_norms = np.einsum("ij,ij->i", reference, reference) / 2
    block_size = max(DISTANCES_PER_BLOCK // len(reference), 64)
    for start in range(0, len(queries), block_size):
        block = queries[start : start + block_size]
        sort_keys = block @ reference.T
        np.subtract(half_squared_norms, sort_keys, out=sort_keys)
        indices = np.argpartition(sort_keys, count - 1, axis=1)[:, :count]
        offsets = np.einsum("ij,ij->i", block, block)[:, None]
        yield indices, np.maximum(2 * np.take_along_axis(sort_keys, indices, axis=1) + offsets, 0)


def _stack_features(inputs: AttackerInputs) -> Floats:
    """Return the search space. Normalizing prevents rows near the center from becoming hubs."""
    leading, selected = inputs.reduced_features
    return np.hstack([normalize_rows(leading), selected])
