"""The `additive` attacker: a sum of one learned function per column.

It reads what depends on the coordinates: category codes, packed bits, point masses and heavy
tails. scikit-learn's gradient boosting misses the first two, and takes far longer.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg

from pytest_leakage.attackers.binning import ColumnBinner
from pytest_leakage.attackers.inputs import AttackerInputs, TrainingSet, select_balanced_rows
from pytest_leakage.attackers.interactions import PairFeatures
from pytest_leakage.attackers.level_prior import LevelPrior
from pytest_leakage.attackers.words import WordSplitter
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Floats, Ints

MAX_TRAINING_VALUES = 2**23  # rows times columns
MAX_ITERATIONS = 20
RELATIVE_TOLERANCE = 0.03


class AdditiveAttacker:
    """Ridge regression on the one-hot levels of the columns and of a few pairs of them."""

    def __init__(self, training: TrainingSet, rng: np.random.Generator) -> None:
        self._splitter = WordSplitter(training.vectors)
        sample = replace(training.sample, vectors=self._splitter.transform(training.vectors))
        max_rows = MAX_TRAINING_VALUES // sample.vectors.shape[1]
        sample = sample.select_rows(select_balanced_rows(sample, max_rows, rng))
        # Repeated rows of an identity would make every column look significant.
        _, independent_rows, identity_indices, row_counts = np.unique(
            sample.identity_ids, return_index=True, return_inverse=True, return_counts=True
        )
        independent_rows.sort()  # restores the shuffled order
        independent = sample.select_rows(independent_rows)
        self._pair_features = PairFeatures(independent)
        vectors = self._pair_features.append_columns(sample.vectors)
        self._binner = ColumnBinner(vectors)
        levels = self._binner.transform(vectors, np.arange(vectors.shape[1]))
        prior = self._estimate_prior(levels[independent_rows], independent)
        self._columns = prior.columns

        design = self._encode_one_hot(levels[:, self._columns])
        # Every identity has the same total weight, so more images do not weaken the penalty.
        noise_variances = row_counts[identity_indices, None].astype(np.float32)
        self._weights = _solve_ridge(design, _encode_targets(sample), prior, noise_variances)
        # Dividing by a group's frequency makes the scores of large and small groups comparable.
        self._weights *= _compute_target_scales(sample)
        self._bias = -(design @ self._weights).mean(axis=0)

    def predict_scores(self, inputs: AttackerInputs) -> Floats:
        """Return each group's predicted frequency relative to its overall one, minus 1."""
        vectors = self._pair_features.append_columns(self._splitter.transform(inputs.vectors))
        design = self._encode_one_hot(self._binner.transform(vectors, self._columns))
        return np.asarray(design @ self._weights + self._bias)

    def _estimate_prior(self, levels: Ints, sample: Sample) -> LevelPrior:
        targets = _encode_targets(sample)
        fractions = np.full((len(sample), 1), 1 / len(sample), dtype=np.float32)
        sums = self._encode_one_hot(levels).T @ np.hstack([fractions, targets])
        sums = sums.reshape(levels.shape[1], self._binner.level_count, -1)
        return LevelPrior(sums[:, :, 0].copy(), sums[:, :, 1:], targets, self._binner)

    def _encode_one_hot(self, levels: Ints) -> csr_array:
        (row_count, column_count), level_count = levels.shape, self._binner.level_count
        indices = (levels + np.arange(column_count, dtype=np.int32) * level_count).ravel()
        row_starts = np.arange(row_count + 1, dtype=np.int32) * column_count
        arrays = np.ones(len(indices), dtype=np.float32), indices, row_starts
        return csr_array(arrays, shape=(row_count, column_count * level_count))


def _compute_target_scales(sample: Sample) -> Floats:
    return np.sqrt(len(sample) / np.maximum(sample.group_sizes, 1), dtype=np.float32)


def _encode_targets(sample: Sample) -> Floats:
    """Return the centered group indicators, scaled as in Pearson's chi-square statistic."""
    centered = sample.one_hot_groups - sample.one_hot_groups.mean(axis=0)
    return np.asarray(centered * _compute_target_scales(sample))


def _solve_ridge(
    design: csr_array, targets: Floats, prior: LevelPrior, noise_variances: Floats
) -> Floats:
    """Return the posterior mean of the weights, by conjugate gradients on the dual problem."""
    by_level = design.tocsc()  # only the rows' values are then accessed at random, and fit in cache
    transposed = by_level.T

    def compute_weights(dual: Floats) -> Floats:
        dual = dual.reshape(targets.shape)
        return prior.multiply_covariance(transposed @ (dual - dual.mean(axis=0)))

    def multiply_kernel(dual: Floats) -> Floats:
        fitted = by_level @ compute_weights(dual)
        fitted += noise_variances * dual.reshape(targets.shape) - fitted.mean(axis=0)
        return np.asarray(fitted.ravel())

    kernel = LinearOperator((targets.size, targets.size), multiply_kernel, dtype=np.float32)
    dual, _ = cg(kernel, targets.ravel(), rtol=RELATIVE_TOLERANCE, maxiter=MAX_ITERATIONS)
    return compute_weights(dual)
