"""A Gaussian prior on each column's function of its levels, estimated by empirical Bayes.

The function is a sum over bands. A band is a few cosines of the level's rank, the eight bits of
its code, or one indicator per level. Each band of each column gets the prior variance that its
chi-square statistic supports, so no input has to be classified as codes, bits or numbers.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.special import chdtri

from pytest_leakage.attackers.binning import ColumnBinner
from pytest_leakage.utils.arrays import Bools, Floats, Ints

COSINE_COUNT = 12
# The cosines for location, spread and shape, and then the bits.
BAND_SIZES = (1, 2, COSINE_COUNT - 3, 8)
CODE_BANDS = slice(3, None)  # the bits and the indicators
SIGNIFICANCE_ALPHA = 0.05
MAX_NUMERIC_COLUMNS = 128  # `linear` already reads a shift that is spread over more
MAX_TOTAL_VARIANCE = 0.3  # relative to the noise. Correlated columns count one effect repeatedly
OVERLAP_RIDGE = 1e-3
MIN_VARIANCE = 1e-6  # a band with less is constant


class BandMoments(NamedTuple):
    """By column and band. For prior variances v, `statistics` has the mean `traces + overlaps @ v`.

    Attributes:
        statistics: The squared norm of the product of the band's features with the targets.
        traces: The total variance of the band's features.
        overlaps: The squared Frobenius norm of their covariance with each band's features.
    """

    statistics: Floats
    traces: Floats
    overlaps: Floats


class LevelPrior:
    """The prior covariance of the weights of each column's levels.

    Args:
        frequencies: The fraction of independent rows at each (column, level).
        target_sums: Their sum of centered targets at each (column, level, group).
        targets: Those rows' centered targets.
        binner: The source of the levels.

    Attributes:
        columns: The indices of the columns that the prior covers.
    """

    def __init__(
        self, frequencies: Floats, target_sums: Floats, targets: Floats, binner: ColumnBinner
    ) -> None:
        scatter = (targets.T @ targets).astype(np.float64)
        target_sums = target_sums / float(np.sqrt(np.trace(scatter) + 1e-12))
        target_rank = max(np.trace(scatter) ** 2 / (np.square(scatter).sum() + 1e-24), 1.0)
        basis = _build_basis(frequencies, binner)
        moments = _compute_band_moments(basis, frequencies, target_sums)
        variances = np.zeros_like(moments.traces)
        # The moments of a constant column are only rounding errors.
        is_varying = np.count_nonzero(frequencies, axis=1) > 1
        for is_pooled in filter(np.any, is_varying & [binner.is_grid, ~binner.is_grid]):
            pooled = BandMoments(*(moment[is_pooled] for moment in moments))
            variances[is_pooled] = _estimate_variances(pooled, target_rank) / len(targets)

        band_variances = variances * moments.traces
        self.columns = _select_columns(band_variances, binner.is_grid)
        variances = variances[self.columns].astype(np.float32)
        variances /= max(band_variances[self.columns].sum() / MAX_TOTAL_VARIANCE, 1)
        scales = np.sqrt(np.repeat(variances[:, :-1], BAND_SIZES, axis=1))
        self._basis = basis[self.columns] * scales[:, :, None]
        self._indicator_variances = variances[:, -1, None, None]

    def multiply_covariance(self, values: Floats) -> Floats:
        """Multiply `values`, which has a row per covered column and level, by the covariance."""
        by_column = values.reshape(len(self.columns), -1, values.shape[1])
        product = self._basis.mT @ (self._basis @ by_column) + self._indicator_variances * by_column
        return np.asarray(product.reshape(values.shape))


def _build_basis(frequencies: Floats, binner: ColumnBinner) -> Floats:
    """Return the centered cosines and bits, by (column, function, level)."""
    angles = np.pi * (frequencies.cumsum(axis=1) - frequencies / 2)
    cosines = np.cos(np.arange(1, COSINE_COUNT + 1, dtype=np.float32)[:, None] * angles[:, None])
    codes = (binner.first_codes[:, None] + np.arange(binner.level_count)) * binner.is_grid[:, None]
    bits = (codes.astype(np.uint8)[:, None] >> np.arange(8, dtype=np.uint8)[:, None]) & 1
    basis = np.concatenate([cosines, bits], axis=1)
    basis -= basis @ frequencies[:, :, None]
    return basis


def _compute_band_moments(basis: Floats, frequencies: Floats, target_sums: Floats) -> BandMoments:
    """Return the moments of the bands of `basis`, and last of the indicators."""
    membership = np.repeat(np.eye(len(BAND_SIZES)), BAND_SIZES, axis=0)
    weighted = basis * frequencies[:, None]
    covariances = weighted @ basis.mT
    # The indicators' covariance is diag(p) - p pᵀ, for the frequencies p.
    p = frequencies.astype(np.float64)
    squares, cubes = np.vecdot(p, p), np.vecdot(p * p, p)
    statistics = np.square(basis @ target_sums).sum(axis=2) @ membership
    traces = np.diagonal(covariances, axis1=1, axis2=2) @ membership
    overlaps = np.empty((len(basis), len(BAND_SIZES) + 1, len(BAND_SIZES) + 1))
    overlaps[:, :-1, :-1] = membership.T @ np.square(covariances) @ membership
    overlaps[:, -1, :-1] = overlaps[:, :-1, -1] = np.vecdot(weighted, weighted) @ membership
    overlaps[:, -1, -1] = squares - 2 * cubes + squares**2
    return BandMoments(
        np.column_stack([statistics, np.einsum("ijk,ijk->i", target_sums, target_sums)]),
        np.column_stack([traces, 1 - squares]),
        overlaps + MIN_VARIANCE**2 * np.eye(len(BAND_SIZES) + 1),
    )


def _estimate_variances(moments: BandMoments, target_rank: float) -> Floats:
    """Return moment estimates of the prior variances, times the row count, by (column, band).

    The columns share one estimate, since a leak that is spread over many is significant in none.
    A column that exceeds it significantly adds its own.
    """
    statistics, traces, overlaps = moments
    squared_norms = np.diagonal(overlaps, axis1=1, axis2=2)
    # Satterthwaite's approximation of each statistic by a scaled chi-square variable.
    degrees_of_freedom = np.maximum(np.rint(target_rank * traces**2 / squared_norms), 1)
    distinct, indices = np.unique(degrees_of_freedom, return_inverse=True)
    critical_ratios = (chdtri(distinct, SIGNIFICANCE_ALPHA / len(traces)) / distinct)[indices]

    standard_errors = np.sqrt(2 * squared_norms.sum(axis=0) / target_rank)
    factor = _factorize_overlaps(overlaps.sum(axis=0))
    expected = traces
    for _ in range(3):
        excess = (np.minimum(statistics, expected * critical_ratios) - traces).sum(axis=0)
        shared = nnls(factor.T, np.linalg.solve(factor, excess - standard_errors / 2))[0]
        expected = traces + overlaps @ shared
    critical_values = expected * critical_ratios
    own = (statistics > critical_values) * (statistics - (expected + critical_values) / 2)
    # The floor prevents constant scores, for which the AUC's bounds are needlessly wide.
    floor = standard_errors / squared_norms.sum(axis=0) / 10
    return np.asarray((np.maximum(shared, floor) + own / squared_norms) * (traces > MIN_VARIANCE))


def _factorize_overlaps(overlaps: Floats) -> Floats:
    """Return F such that F Fᵀ is `overlaps` with a relative ridge of `OVERLAP_RIDGE`.

    Rounding errors in a nearly constant band can make it indefinite, which Cholesky rejects.
    """
    scales = np.sqrt(overlaps.diagonal())
    eigenvalues, axes = np.linalg.eigh(np.clip(overlaps / np.outer(scales, scales), 0, 1))
    return np.asarray(scales[:, None] * axes * np.sqrt(np.maximum(eigenvalues, 0) + OVERLAP_RIDGE))


def _select_columns(band_variances: Floats, is_grid: Bools) -> Ints:
    """Return the columns that act as codes, and the numeric ones of the largest prior variance."""
    totals = band_variances.sum(axis=1)
    is_code = is_grid & (band_variances[:, CODE_BANDS].sum(axis=1) > totals / 2)
    order = np.argsort(-totals, kind="stable")
    return np.union1d(np.flatnonzero(is_code), order[~is_code[order]][:MAX_NUMERIC_COLUMNS])
