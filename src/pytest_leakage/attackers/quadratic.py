"""The `quadratic` attacker: regularized quadratic discriminant analysis.

scikit-learn's QuadraticDiscriminantAnalysis shrinks toward the identity and not toward the pooled
covariance, decomposes each group's covariance into eigenvectors, and rejects a group of one row.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.special import log_softmax

from pytest_leakage.attackers.inputs import AttackerInputs, TrainingSet
from pytest_leakage.stats.preprocessing import compute_norms
from pytest_leakage.utils.arrays import Floats

MAX_COVARIANCE_ENTRIES = 2**23  # over all groups
RELATIVE_RIDGE = 0.75  # times the median variance of the components
MIN_RIDGE = 0.05  # in column variances. It mutes the rounding noise of low-rank vectors


class Gaussian(NamedTuple):
    mean: Floats
    cholesky_factor: Floats

    def compute_log_density(self, values: Floats) -> Floats:
        """Return the log density of each row of `values`, up to a constant."""
        factor = self.cholesky_factor
        whitened = solve_triangular(factor, (values - self.mean).T, lower=True, check_finite=False)
        return np.asarray(
            -np.square(compute_norms(whitened.T)) / 2 - np.log(factor.diagonal()).sum()
        )


class QuadraticAttacker:
    """A Gaussian per group on the direction of the whitened vector, and one on its log length.

    The two are separate because the smaller group's covariance is noisier, which alone would assign
    long vectors to the larger group. The fit is deterministic, so `rng` is unused.
    """

    def __init__(self, training: TrainingSet, rng: np.random.Generator) -> None:
        sample = training.sample
        max_components = isqrt(MAX_COVARIANCE_ENTRIES // sample.group_count)
        variances = training.features.variances[:max_components]
        median_variance = float(np.median(variances)) if len(variances) else 0.0
        ridge = max(RELATIVE_RIDGE * median_variance, MIN_RIDGE)
        self._scales = np.sqrt(variances / (variances + ridge), dtype=np.float32)
        directions, log_lengths = self._split_components(training)
        self._gaussians = []
        for group in range(sample.group_count):
            is_member = sample.groups == group
            identity_count = len(np.unique(sample.identity_ids[is_member]))
            self._gaussians.append(self._fit_gaussian(directions[is_member], identity_count))

        self._mean_log_length = log_lengths.mean()
        centered = log_lengths - self._mean_log_length
        self._length_offsets = centered @ sample.one_hot_groups / np.maximum(sample.group_sizes, 1)
        residuals = centered - self._length_offsets[sample.groups]
        self._length_slopes = self._length_offsets / (residuals.var() + 1e-6)

    def predict_scores(self, inputs: AttackerInputs) -> Floats:
        """Return the log probability of each group."""
        directions, log_lengths = self._split_components(inputs)
        densities = [gaussian.compute_log_density(directions) for gaussian in self._gaussians]
        offsets = log_lengths[:, None] - self._mean_log_length - self._length_offsets / 2
        scores = np.column_stack(densities) + offsets * self._length_slopes
        return np.asarray(log_softmax(scores, axis=1))

    def _split_components(self, inputs: AttackerInputs) -> tuple[Floats, Floats]:
        """Return the scaled components at their expected length, and the log of their length."""
        directions = inputs.features.components[:, : len(self._scales)] * self._scales
        lengths = np.maximum(compute_norms(directions), 1e-3)
        directions *= (np.linalg.norm(self._scales) / lengths).astype(np.float32)[:, None]
        return directions, np.log(lengths)

    def _fit_gaussian(self, directions: Floats, identity_count: int) -> Gaussian:
        """Fit one group. The pooled covariance counts as one identity per effective dimension."""
        pooled_variances = np.square(self._scales)
        weight = identity_count / (identity_count + float(pooled_variances.sum()) + 1)
        row_count = max(len(directions), 1)
        mean = directions.sum(axis=0) / row_count
        centered = directions - mean
        covariance = centered.T @ centered
        covariance *= weight / row_count
        # Adding the ridge back makes the target of the shrinkage the identity matrix.
        covariance[np.diag_indices_from(covariance)] += 1 - weight * pooled_variances
        return Gaussian(mean, cholesky(covariance, lower=True, check_finite=False))
