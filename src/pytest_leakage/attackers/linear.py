"""The `linear` attacker: penalized discriminant analysis on all whitened components."""

import numpy as np
from scipy.special import log_softmax

from pytest_leakage.attackers.inputs import AttackerInputs, TrainingSet
from pytest_leakage.utils.arrays import Floats, Ints, select_evenly_spaced

RIDGE_PENALTIES = (1e-12, 1e-7, 1e-4, 3e-3, 0.03, 0.1, 0.3, 1, 3, 10, 30, 300)
TUNING_ROWS = 2000


class LinearAttacker:
    """Ridge regression tuned by leave-one-identity-out error, then discriminant analysis.

    On whitened components ridge regression is diagonal: a penalty only shrinks each slope.
    The fit is deterministic, so `rng` is unused.
    """

    def __init__(self, training: TrainingSet, rng: np.random.Generator) -> None:
        features, sample = training.features, training.sample
        self._center = features.components.mean(axis=0)
        components, variances = features.components - self._center, features.variances
        squares = np.maximum(np.einsum("ij,ij->j", components, components), len(sample))
        targets = sample.one_hot_groups - sample.one_hot_groups.mean(axis=0)
        slopes = components.T @ targets / squares[:, None]
        shrinkages = [(variances / (variances + ridge)).astype("f4") for ridge in RIDGE_PENALTIES]
        errors = sum(
            _compute_held_out_errors(components[rows], targets[rows], slopes, squares, shrinkages)
            for rows in _sample_tuning_rows(sample.identity_ids)
        )
        shrinkage = shrinkages[int(np.argmin(errors))][:, None]
        self._slopes = slopes * shrinkage

        # Fitted values alone would let outer groups mask a middle one. Penalized discriminant
        # analysis does not (Hastie, Buja and Tibshirani, 1995). The log norms are not penalized.
        predictors = np.hstack([components @ self._slopes, features.log_norms]).astype(np.float64)
        means = sample.one_hot_groups.T @ predictors / np.maximum(sample.group_sizes, 1)[:, None]
        residuals = predictors - means[sample.groups]
        scatter = residuals.T @ residuals
        penalty = self._slopes.T @ (slopes * (1 - shrinkage) * squares[:, None])
        scatter[: sample.group_count, : sample.group_count] += penalty
        scatter /= len(sample)
        scatter += np.diag(1e-4 * predictors.var(axis=0) + 1e-30)
        self._weights = np.linalg.solve(scatter, means.T)
        self._bias = -(means * self._weights.T).sum(axis=1) / 2

    def predict_scores(self, inputs: AttackerInputs) -> Floats:
        """Return the log probability of each group."""
        fitted_values = (inputs.features.components - self._center) @ self._slopes
        predictors = np.hstack([fitted_values, inputs.features.log_norms])
        return np.asarray(log_softmax(predictors @ self._weights + self._bias, axis=1))


def _sample_tuning_rows(identity_ids: Ints) -> list[Ints]:
    """Return the rows of a sample of identities, as an (identities, rows) array per row count."""
    order = np.argsort(identity_ids, kind="stable")
    _, starts, counts = np.unique(identity_ids[order], return_index=True, return_counts=True)
    max_identities = max(200, TUNING_ROWS * len(starts) // len(order))
    indices = select_evenly_spaced(len(starts), max_identities)
    starts, counts = starts[indices], counts[indices]
    return [order[starts[counts == count, None] + np.arange(count)] for count in np.unique(counts)]


def _compute_held_out_errors(
    components: Floats, targets: Floats, slopes: Floats, squares: Floats, shrinkages: list[Floats]
) -> Floats:
    """Return the leave-one-identity-out squared error for each of `shrinkages`."""
    identity_count, rows_per_identity, _ = components.shape
    flat = components.reshape(identity_count * rows_per_identity, -1)
    errors = []
    for shrinkage in shrinkages:
        residuals = targets - (flat @ (slopes * shrinkage[:, None])).reshape(targets.shape)
        leverage = (components * (shrinkage / squares)) @ components.transpose(0, 2, 1)
        # The last term is the intercept's leverage.
        complement = np.eye(rows_per_identity) - leverage - 1 / squares.min(initial=np.inf)
        try:
            errors.append(np.square(np.linalg.solve(complement, residuals)).sum())
        except np.linalg.LinAlgError:  # the fit interpolates its training rows
            errors.append(np.inf)
    return np.array(errors)
