"""Select the few features whose distribution differs between groups.

Nearest neighbors and a small network miss a leak that lies in three dimensions of a thousand,
unless those dimensions are selected and given more weight.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from pytest_leakage.stats.preprocessing import CLIP_LIMIT, Features, RobustScaler
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Floats, rank_within_groups

MAX_LEADING_COMPONENTS = 96
MAX_SELECTED_FEATURES = 16
MAX_SCREENED_IDENTITIES = 4000
MAX_VARIANCE_AXES = 24
BIN_EDGES = (-1.6, -0.8, -0.3, 0.3, 0.8, 1.6)
SELECTION_ALPHA = 0.01


class ReducedFeatures(NamedTuple):
    """The leading components with the log norms, and the selected features.

    Each of the two has a total variance of about 1.
    """

    leading: Floats
    selected: Floats


class FeatureSelector:
    """Reduces `Features` to `ReducedFeatures`, fitted to the `features` of `sample`."""

    def __init__(self, features: Features, sample: Sample, rng: np.random.Generator) -> None:
        variances = features.variances[:MAX_LEADING_COMPONENTS]
        self._leading_weights = ((variances / variances.max(initial=0)) ** 0.25).astype(np.float32)
        self._leading_weights /= np.sqrt(np.square(self._leading_weights).sum())

        # One row per identity, since the chi-square test needs independent rows.
        rows = rng.permutation(np.unique(sample.identity_ids, return_index=True)[1])
        max_per_group = MAX_SCREENED_IDENTITIES // sample.group_count
        rows = rows[rank_within_groups(sample.groups[rows]) < max_per_group]
        columns, components = features.columns[rows], features.components[rows]
        one_hot = sample.one_hot_groups[rows]
        # The variance features are fitted on the rows before `split`, and tested on the others.
        split = len(rows) * 3 // 4
        self._variance_features = _VarianceFeatures(
            columns, components[:, : len(sample) // 2], one_hot[:split], rng
        )
        held_out = self._variance_features.transform(columns, components)[split:]
        blocks = features.log_norms[rows], columns, components
        by_block = [_compute_effect_sizes(block, one_hot) for block in blocks]
        effect_sizes = np.concatenate([*by_block, _compute_effect_sizes(held_out, one_hot[split:])])
        largest = np.argsort(-effect_sizes, kind="stable")[:MAX_SELECTED_FEATURES]
        self._selected_indices = np.sort(largest[effect_sizes[largest] > 0])
        effect_sizes = effect_sizes[self._selected_indices]
        self._selected_weights = np.sqrt(effect_sizes / effect_sizes.sum()).astype(np.float32)

    def transform(self, features: Features) -> ReducedFeatures:
        """Return the weighted leading components and selected features."""
        columns, components, weights = features.columns, features.components, self._leading_weights
        variance_features = self._variance_features.transform(columns, components)
        selected, offset = [], 0
        for block in (features.log_norms, columns, components, variance_features):
            indices = self._selected_indices - offset
            selected.append(block[:, indices[(indices >= 0) & (indices < block.shape[1])]])
            offset += block.shape[1]
        log_norms = features.log_norms * weights.max(initial=0)
        leading = np.hstack([components[:, : len(weights)] * weights, log_norms])
        return ReducedFeatures(leading, np.hstack(selected) * self._selected_weights)


class _VarianceFeatures:
    """Candidate features for groups that differ in variance, fitted on the rows in `one_hot`.

    They are the projections on the axes of unequal variance, and a contrast per group of the
    squared projections and of the squared columns.
    """

    def __init__(
        self, columns: Floats, components: Floats, one_hot: Floats, rng: np.random.Generator
    ) -> None:
        self._axes = _find_variance_axes(components[: len(one_hot)], one_hot, rng)
        mean_weights = one_hot / np.maximum(one_hot.sum(axis=0), 1)
        self._contrasts = []
        for values in (components @ self._axes, columns):
            squares = np.square(values[: len(one_hot)])
            mean = squares.mean(axis=0)
            contrast = ((squares - mean).T @ mean_weights) / np.square(mean + 0.1)[:, None]
            self._contrasts.append((contrast, RobustScaler.from_values(squares @ contrast)))

    def transform(self, columns: Floats, components: Floats) -> Floats:
        blocks: list[Floats] = [components[:, : len(self._axes)] @ self._axes]
        for values, (contrast, scaler) in zip((blocks[0], columns), self._contrasts, strict=True):
            blocks.append(scaler.transform(np.square(values) @ contrast))
        return np.clip(np.hstack(blocks), -CLIP_LIMIT, CLIP_LIMIT)


def _compute_effect_sizes(values: Floats, one_hot: Floats) -> Floats:
    """Return each column's chi-square effect size between group histograms, if significant, or 0.

    The test is at `SELECTION_ALPHA`, with a Bonferroni correction for the number of columns.
    """
    one_hot = one_hot[:, one_hot.any(axis=0)]
    group_sizes = one_hot.sum(axis=0)[:, None]
    if len(group_sizes) < 2:
        return np.zeros(values.shape[1])
    cumulative = [one_hot.T @ (values < edge).astype(np.float32) for edge in BIN_EDGES]
    counts = np.diff([0 * cumulative[0], *cumulative, group_sizes + 0 * cumulative[0]], axis=0)
    expected = counts.sum(axis=1, keepdims=True) * group_sizes / len(values)
    statistic = (np.square(counts - expected) / np.maximum(expected, 1)).sum(axis=(0, 1))
    degrees_of_freedom = len(BIN_EDGES) * (len(group_sizes) - 1)
    critical_value = chdtri(degrees_of_freedom, SELECTION_ALPHA / max(values.shape[1], 1))
    return np.where(statistic > critical_value, (statistic - degrees_of_freedom) / len(values), 0.0)


def _find_variance_axes(components: Floats, one_hot: Floats, rng: np.random.Generator) -> Floats:
    """Return the axes along which the groups' covariances differ most.

    This is sliced average variance estimation (SAVE; Cook and Weisberg, 1991), by subspace
    iteration, which never forms a covariance matrix.
    """
    blocks = [components[indicator > 0] for indicator in one_hot.T if indicator.any()]
    dimensions = components.shape[1]
    if len(blocks) < 2 or not dimensions:
        return np.zeros((dimensions, 0), dtype=np.float32)

    def apply_excess_rate(block: Floats, axes: Floats) -> Floats:
        """Multiply `axes` by the excess of the block's second moments over the identity matrix."""
        return block.T @ (block @ axes) / len(block) - axes

    def apply_save_matrix(axes: Floats) -> Floats:
        terms = [
            len(block) * apply_excess_rate(block, apply_excess_rate(block, axes))
            for block in blocks
        ]
        return np.asarray(np.sum(terms, axis=0))

    axes = rng.standard_normal((dimensions, min(dimensions, MAX_VARIANCE_AXES)), dtype=np.float32)
    for _ in range(6):
        axes = np.linalg.qr(apply_save_matrix(axes))[0]
    return np.asarray(axes @ np.linalg.eigh(axes.T @ apply_save_matrix(axes))[1])
