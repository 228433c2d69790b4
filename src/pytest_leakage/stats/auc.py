"""The one-vs-rest AUC of cross-fitted scores, and its variance."""

from collections.abc import Sequence

import numpy as np

from pytest_leakage.stats.changes import (
    list_identity_blocks,
    sum_blocks,
)
from pytest_leakage.stats.intervals import Proportion
from pytest_leakage.stats.sample import FOLD_COUNT, Sample
from pytest_leakage.utils.arrays import Bools, Floats, Ints

# Cross-fitting uses each pair of identities twice, once with either in the training set. Near
# chance level that doubles DeLong's variance. benchmarks/bounds.py checks the coverage.
CROSS_FITTING_VARIANCE_FACTOR = 2.0


def compute_placements(scores: Floats, reference: Floats) -> Floats:
    """Return DeLong's placements: the fraction of `reference` below each score, ties as half."""
    ordered = np.sort(reference)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ranks / (2 * len(ordered))


def compute_group_auc(scores: Floats, groups: Ints, group: int) -> float:
    """Return the one-vs-rest AUC of column `group` of one model's `scores`."""
    is_member = groups == group
    return float(compute_placements(scores[is_member, group], scores[~is_member, group]).mean())


def compute_macro_auc(scores: Floats, groups: Ints) -> float:
    """Return the mean one-vs-rest AUC over the groups present, or 0.5 if there is only one."""
    if len(present := np.unique(groups)) < 2:
        return 0.5
    return float(np.mean([compute_group_auc(scores, groups, group) for group in present]))


def compute_cross_fitted_auc(
    scores: Floats, sample: Sample, folds: Ints
) -> tuple[Proportion, list[Proportion]]:
    """Return the macro AUC and each group's AUC. Scores are compared only within a fold."""
    aucs, identity_counts = np.zeros((2, sample.group_count))
    influence = np.zeros((sample.group_count, sample.identity_ids.max() + 1))
    for group in range(sample.group_count):
        is_member = sample.groups == group
        aucs[group], row_influence = _decompose_auc(scores[:, group], is_member, folds)
        influence[group] = np.bincount(sample.identity_ids, row_influence)
        identity_counts[group] = len(np.unique(sample.identity_ids[is_member]))
    by_group = list(map(_to_proportion, aucs, influence, identity_counts, strict=True))
    return _to_proportion(aucs.mean(), influence.mean(axis=0), identity_counts.min()), by_group


def sum_auc_blocks(
    scores: Floats, sample: Sample, folds: Ints, blocks: Ints, groups: Sequence[int]
) -> Floats | None:
    """Return each block's influence on the mean AUC of `groups`, as `sum_blocks` does."""
    influences = [_decompose_auc(scores[:, g], sample.groups == g, folds)[1] for g in groups]
    is_member = np.isin(sample.groups, groups)
    members = list_identity_blocks(blocks[is_member], sample.identity_ids[is_member])
    scale = CROSS_FITTING_VARIANCE_FACTOR**0.5
    return sum_blocks(scale * np.mean(influences, axis=0), blocks, members)


def compute_reweighted_auc_changes(
    scores: Floats, sample: Sample, folds: Ints, group_sizes: Ints
) -> Floats:
    """Return the change in each group's AUC when the others are reweighted to `group_sizes`."""
    changes = np.zeros(sample.group_count)
    for group, column in enumerate(scores.T):
        is_member, placements = sample.groups == group, np.full(len(sample), 0.5)
        for fold in np.unique(folds[is_member]):
            in_fold = folds == fold
            placements[in_fold] = compute_placements(column[in_fold], column[in_fold & is_member])
        negative_aucs = 1 - placements[~is_member]
        weights = (group_sizes / sample.group_sizes)[sample.groups[~is_member]]
        changes[group] = np.average(negative_aucs, weights=weights) - negative_aucs.mean()
    return changes


def _decompose_auc(scores: Floats, is_member: Bools, folds: Ints) -> tuple[float, Floats]:
    """Return the AUC and each row's DeLong influence. Their sum is the first-order error."""
    influence = np.zeros(len(scores))
    placement_sum, positive_count = 0.0, 0
    for fold in np.unique(folds):
        is_positive, is_negative = (folds == fold) & is_member, (folds == fold) & ~is_member
        if not (is_positive.any() and is_negative.any()):
            continue
        positives = compute_placements(scores[is_positive], scores[is_negative])
        negatives = 1 - compute_placements(scores[is_negative], scores[is_positive])
        influence[is_positive] = positives - positives.mean()
        influence[is_negative] = (negatives - positives.mean()) * len(positives) / len(negatives)
        placement_sum += float(positives.sum())
        positive_count += len(positives)
    return placement_sum / positive_count, influence / positive_count


def _to_proportion(auc: float, influence: Floats, identity_count: float) -> Proportion:
    """Return `auc` with the effective sample size implied by the identities' `influence`."""
    # Centering within each fold costs one degree of freedom per fold.
    correction = identity_count / max(identity_count - FOLD_COUNT, 1)
    variance = CROSS_FITTING_VARIANCE_FACTOR * correction * float(influence @ influence)
    # With perfect separation or all scores tied, the estimated variance is 0 but the true is not.
    sample_size = auc * (1 - auc) / variance if variance > 1e-18 and 0 < auc < 1 else identity_count
    return Proportion(float(auc), float(sample_size))
