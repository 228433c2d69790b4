"""Recognize and compare discrete vectors: quantizer codes, hashes and packed bits."""

import numpy as np

from pytest_leakage.utils.arrays import Floats, Ints

MAX_SHORT_CODE_BITS = 128
MAX_PACKED_COLUMNS = 4


def are_integers(vectors: Floats) -> bool:
    """Return whether every value is an integer."""
    return bool((vectors == np.rint(vectors)).all())


def are_short_codes(vectors: Floats) -> bool:
    """Return whether `vectors` come from so small a set that different items can be equal.

    Copies of a few real-valued vectors do not count, nor does a hash of mostly constant bits.
    """
    if vectors.shape[1] > MAX_SHORT_CODE_BITS or not np.isfinite(vectors).all():
        return False
    codes = np.unique(vectors, axis=0)
    level_counts = np.array([len(np.unique(column)) for column in codes.T])
    if len(codes) < 2 or 2 * (level_counts > 1).sum() < len(level_counts):
        return False
    is_packed = codes.shape[1] <= MAX_PACKED_COLUMNS and are_integers(codes)
    is_discrete = is_packed or 2 * level_counts.max() <= len(codes)
    return bool(is_discrete and np.log2(level_counts).sum() <= MAX_SHORT_CODE_BITS)


def count_differing_bits(first: Floats, second: Floats) -> Ints:
    """Return the Hamming distance of each pair of rows, over the lowest byte of each integer."""
    first_bytes, second_bytes = (np.mod(side, 256).astype(np.uint8) for side in (first, second))
    return np.asarray(np.bitwise_count(first_bytes ^ second_bytes).sum(axis=1, dtype=np.intp))
