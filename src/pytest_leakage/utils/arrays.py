"""Array type aliases, index helpers and the CPU count."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def encode_labels(values: Any) -> Ints:
    """Return each value's index among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1]


def rank_within_groups(codes: Ints) -> Ints:
    """Return, for each entry, the number of earlier entries with the same code."""
    order = np.argsort(codes, kind="stable")
    ranks = np.empty(len(codes), dtype=np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks


def select_evenly_spaced(length: int, max_count: int) -> Ints:
    """Return up to `max_count` evenly spaced indices that span `range(length)`."""
    return np.linspace(0, length - 1, min(length, max_count)).astype(np.intp)
