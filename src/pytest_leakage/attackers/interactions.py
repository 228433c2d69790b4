"""Select pairs of columns whose product depends on the group, as in an exclusive-or."""

import numpy as np
from scipy.special import chdtri

from pytest_leakage.attackers.feature_selection import MAX_SCREENED_IDENTITIES, SELECTION_ALPHA
from pytest_leakage.stats.preprocessing import RobustScaler
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Floats, select_evenly_spaced

MAX_PAIRS = 16
CELLS_PER_AXIS = 8


class PairFeatures:
    """The pairs of clipped columns that interact most in `sample`, of one row per identity."""

    def __init__(self, sample: Sample) -> None:
        sample = sample.select_rows(select_evenly_spaced(len(sample), MAX_SCREENED_IDENTITIES))
        self._scaler = RobustScaler.from_values(sample.vectors)
        factors = self._scaler.transform(sample.vectors).clip(-1, 1)
        self._means = factors.mean(axis=0)
        factors -= self._means
        factors /= np.maximum(factors.std(axis=0), 0.5)  # rare values would inflate the statistic
        groups, dimensions = np.flatnonzero(sample.group_sizes), factors.shape[1]
        # Each product's between-group sum of squares is chi-square if there is no leak.
        statistics, total = np.zeros((2, dimensions, dimensions), dtype=np.float32)
        for group in groups:
            block = factors[sample.groups == group]
            sums = block.T @ block
            total += sums
            statistics += np.square(sums, out=sums) / len(block)
        statistics -= np.square(total, out=total) / len(sample)
        critical_value = chdtri(max(len(groups) - 1, 1), SELECTION_ALPHA / dimensions**2)
        first, second = np.divmod(np.flatnonzero(statistics > critical_value), dimensions)
        first, second = first[first < second], second[first < second]
        largest = np.argsort(-statistics[first, second], kind="stable")[:MAX_PAIRS]
        self._pairs = np.stack([first[largest], second[largest]])
        quantiles = np.arange(1, CELLS_PER_AXIS) / CELLS_PER_AXIS
        values = sample.vectors[:, self._pairs.ravel()]
        self._cell_edges = np.sort(values, axis=0)[(quantiles * len(sample)).astype(np.intp), None]

    def append_columns(self, vectors: Floats) -> Floats:
        """Return `vectors` with two more columns per pair: its product, and its quantile cell."""
        columns = self._pairs.ravel()
        scaler = RobustScaler(self._scaler.center[columns], self._scaler.inverse_scale[columns])
        factors = scaler.transform(vectors[:, columns]).clip(-1, 1) - self._means[columns]
        first, second = np.hsplit(factors, 2)
        first_bins, second_bins = np.hsplit((vectors[:, columns] > self._cell_edges).sum(axis=0), 2)
        cells = (first_bins * CELLS_PER_AXIS + second_bins).astype(np.float32)
        return np.hstack([vectors, first * second, cells])
