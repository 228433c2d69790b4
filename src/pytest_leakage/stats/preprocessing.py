"""Outlier-robust scaling and whitening of vectors."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pytest_leakage.utils.arrays import Bools, Floats, select_evenly_spaced

CLIP_LIMIT = 6.0  # in robust standard deviations
MAX_QUANTILE_ROWS = 1024
MAX_COVARIANCE_ROWS = 20_000
OUTLIER_RADIUS = 4.0  # in multiples of the median distance from the center
MAX_OUTLIER_FRACTION = 0.25  # with more, the rows count as data and not as outliers
MAX_STD_INFLATION = 1.4  # a standard deviation divided by the robust one
NORM_TOLERANCE = 1e-6  # the norms of normalized float32 vectors differ by up to this much
MAX_SCALED_VALUE = 1e12  # keeps every later square within float32


@dataclass(frozen=True)
class Features:
    """Three matrices with a row per vector, and a robust standard deviation of about 1.

    Attributes:
        columns: The original coordinates, scaled.
        components: The whitened principal components, by decreasing variance.
        log_norms: The logarithms of the vector's norm and of its distance from the center.
        variances: The variance of each component in the training set, before whitening.
    """

    columns: Floats
    components: Floats
    log_norms: Floats
    variances: Floats


@dataclass(frozen=True)
class RobustScaler:
    """Standardizes columns by median and interdecile range. A constant column maps to 0."""

    center: Floats
    inverse_scale: Floats

    @classmethod
    def from_values(cls, values: Floats, min_scale: float = 0.0) -> Self:
        """Fit to `values`. A column whose scale is at most `min_scale` counts as constant."""
        rows = select_evenly_spaced(len(values), MAX_QUANTILE_ROWS)
        ordered = np.sort(np.ascontiguousarray(values[rows].T))
        low, median, high = (ordered[:, round((len(rows) - 1) * q)] for q in (0.1, 0.5, 0.9))
        scale = (high - low) / 2.563  # the standard deviation, for a normal column
        # A column that is constant for most rows may still identify a small group.
        tolerance = np.maximum(np.finfo(values.dtype).eps * np.abs(median), min_scale)
        is_sparse = scale <= tolerance
        scale[is_sparse] = (values[:, is_sparse] - median[is_sparse]).std(axis=0, dtype=np.float64)
        is_varying = scale > np.maximum(tolerance, np.finfo(values.dtype).tiny)
        return cls(median, np.divide(1, scale, out=np.zeros_like(scale), where=is_varying))

    def transform(self, values: Floats) -> Floats:
        """Return the standardized `values` as float32."""
        scaled = values - self.center
        with np.errstate(over="ignore"):
            scaled *= self.inverse_scale
        np.clip(scaled, -MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=scaled)
        return scaled.astype(np.float32, copy=False)


class Whitener:
    """Robust PCA whitening, fitted to `vectors`."""

    def __init__(self, vectors: Floats) -> None:
        vectors = vectors[select_evenly_spaced(len(vectors), MAX_COVARIANCE_ROWS)]
        self._column_scaler = RobustScaler.from_values(vectors)
        columns = self._column_scaler.transform(vectors)
        radii = compute_norms(columns)
        log_norms = _compute_log_norms(vectors, radii)
        self._norm_scaler = RobustScaler.from_values(log_norms, min_scale=NORM_TOLERANCE)
        self._median_radius = float(np.median(radii)) or np.inf
        is_outlier = (np.abs(columns) > CLIP_LIMIT).any(axis=1)
        is_outlier |= radii > OUTLIER_RADIUS * self._median_radius
        self._clip_outliers(columns, radii)
        self._fit_axes(columns, is_outlier)

        # Outliers along an oblique direction are detectable only after the rotation.
        subset = columns[select_evenly_spaced(len(columns), 512)]
        scaler = RobustScaler.from_values((subset - self._mean) @ self._axes)
        is_inflated = scaler.inverse_scale > MAX_STD_INFLATION
        offsets = (columns - self._mean) @ self._axes[:, is_inflated] - scaler.center[is_inflated]
        is_oblique = (np.abs(offsets) * scaler.inverse_scale[is_inflated] > CLIP_LIMIT).any(axis=1)
        if is_outlier.mean() < (is_oblique | is_outlier).mean() < MAX_OUTLIER_FRACTION:
            self._fit_axes(columns, is_oblique | is_outlier)

    def transform(self, vectors: Floats) -> Features:
        """Return the features of `vectors`."""
        columns = self._column_scaler.transform(vectors)
        radii = compute_norms(columns)
        self._clip_outliers(columns, radii)
        columns -= self._mean
        components = columns @ self._axes
        log_norms = self._norm_scaler.transform(_compute_log_norms(vectors, radii))
        np.clip(components, -CLIP_LIMIT, CLIP_LIMIT, out=components)
        np.clip(log_norms, -CLIP_LIMIT, CLIP_LIMIT, out=log_norms)
        return Features(columns, components, log_norms, self._variances)

    def _clip_outliers(self, columns: Floats, radii: Floats) -> None:
        """Rescale rows that are extreme in most columns to the median radius, and clip in place."""
        rows = np.flatnonzero(radii > OUTLIER_RADIUS * self._median_radius)
        rows = rows[np.median(np.abs(columns[rows]), axis=1) > OUTLIER_RADIUS]
        columns[rows] *= (self._median_radius / radii[rows])[:, None]
        np.clip(columns, -CLIP_LIMIT, CLIP_LIMIT, out=columns)

    def _fit_axes(self, columns: Floats, is_outlier: Bools) -> None:
        """Fit the mean and the whitening axes, with a weight of 1e-4 for outlier rows.

        Even a clipped outlier would dominate a direction of tiny variance. The weight is not 0,
        since the outliers may be a small group that alone varies along some direction.
        """
        weights = np.where(is_outlier & (is_outlier.mean() < MAX_OUTLIER_FRACTION), 1e-4, 1.0)
        mean = weights**2 @ columns / (weights**2).sum()
        centered = columns - mean
        centered *= weights[:, None]
        self._variances, axes = _compute_principal_axes(centered)
        self._axes = (axes / np.sqrt(self._variances)).astype(np.float32)
        self._mean = mean.astype(np.float32)


def compute_norms(vectors: Floats) -> Floats:
    """Return the Euclidean norm of each row, accumulated in float64."""
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64)))


def normalize_rows(vectors: Floats) -> Floats:
    """Return the rows at unit norm, as float32. A zero row stays zero."""
    norms = compute_norms(vectors)
    return (vectors / np.where(norms > 0, norms, 1)[:, None]).astype(np.float32)


def _compute_log_norms(vectors: Floats, radii: Floats) -> Floats:
    return np.asarray(np.log(np.maximum(np.column_stack([compute_norms(vectors), radii]), 1e-30)))


def _compute_principal_axes(centered: Floats) -> tuple[Floats, Floats]:
    """Return the decreasing variances and their unit axes, from the smaller Gram matrix."""
    row_count, dimensions = centered.shape
    gram = centered.T @ centered if dimensions <= row_count else centered @ centered.T
    eigenvalues, axes = np.linalg.eigh(gram)
    order = np.flatnonzero(eigenvalues > max(eigenvalues[-1], 0) * 1e-14 + row_count * 1e-13)[::-1]
    eigenvalues, axes = eigenvalues[order], axes[:, order]
    if dimensions > row_count:
        axes = centered.T @ (axes / np.sqrt(eigenvalues))
    return eigenvalues / row_count, axes
