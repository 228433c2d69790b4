"""Tell whether two runs gave the same vectors, apart from rounding and a few rejected items."""

import numpy as np

from pytest_leakage.stats.changes import (
    BLOCK_COUNT,
    Checksums,
    are_blocks_private,
    assign_blocks,
    list_identity_blocks,
)
from pytest_leakage.stats.group_index import EmbeddingGroupIndex

TOLERANCE = 0.003  # a sum has a standard deviation of about 1, and float16 rounds by about 0.0003
MIN_INTACT_BLOCKS = 3


def are_vectors_equal(before: Checksums | None, after: Checksums | None) -> bool:
    """Return whether the blocks that still have the same items, if enough, have equal sums."""
    if not (before and after):
        return False
    is_intact = np.equal(before.counts, after.counts)
    differences = np.abs(np.subtract(before.sums, after.sums))[is_intact]
    return len(differences) >= MIN_INTACT_BLOCKS and bool(differences.max() <= TOLERANCE)


def compute_checksums(index: EmbeddingGroupIndex, seed: int) -> Checksums | None:
    """Return the checksums of the measured vectors, or None if a block has too few identities."""
    rows, sample, rng = index.measured_indices, index.sample, np.random.default_rng(seed)
    blocks = assign_blocks(index.assign_ranks(seed)[rows])
    if not are_blocks_private(list_identity_blocks(blocks, sample.identity_ids)):
        return None
    row_signs = rng.choice([-1.0, 1.0], len(index.groups))[rows]
    column_signs = rng.choice([-1.0, 1.0], sample.vectors.shape[1])
    sums = []
    for block in range(BLOCK_COUNT):
        # Standardized within the block, so that every column counts and no other block does.
        values = sample.vectors[blocks == block].astype(np.float64)
        values -= values.mean(axis=0)
        norms = np.linalg.norm(values, axis=0)
        scores = np.divide(
            row_signs[blocks == block] @ values, norms, out=0 * norms, where=norms > 0
        )
        sums.append(round(float(scores @ column_signs) / len(norms) ** 0.5, 5))
    return Checksums(np.bincount(blocks).tolist(), sums)
