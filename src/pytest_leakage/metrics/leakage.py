"""The leakage metrics: held-out attacker AUCs, with their curves and diagnostics."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from scipy.special import chdtr
from sklearn.metrics import confusion_matrix

from pytest_leakage.attackers.cross_fitting import (
    AddedAttackers,
    CrossFitResult,
    cross_fit_attackers,
    run_in_threads,
)
from pytest_leakage.metrics import geometry
from pytest_leakage.results import Estimate, LeakageMetrics, LearningCurvePoint
from pytest_leakage.stats.auc import sum_auc_blocks
from pytest_leakage.stats.changes import (
    RecordedEstimate,
    RecordedMetric,
    assign_blocks,
    record_estimate,
)
from pytest_leakage.stats.intervals import estimate_maximum
from pytest_leakage.stats.preprocessing import RobustScaler, normalize_rows
from pytest_leakage.stats.sample import FOLD_COUNT, Sample
from pytest_leakage.stats.tpr import compute_cross_fitted_tprs
from pytest_leakage.utils.arrays import Floats, Ints, select_evenly_spaced

SUBSAMPLE_FACTORS = (1, 4, 16)
FALSE_POSITIVE_RATES = np.linspace(0, 1, 26) ** 2  # denser where the ROC curve is steep
BELOW_CHANCE_ALPHA = 1e-6


def compute_leakage_metrics(
    sample: Sample,
    names: Sequence[str],
    attacker_names: Sequence[str],
    added_attackers: AddedAttackers,
    seed: int,
    map_method: str,
    at_fpr: float,
    ranks: Ints,
) -> tuple[LeakageMetrics, RecordedMetric]:
    """Cross-fit the attackers on `sample`. Return all leakage metrics, and the baseline's AUCs.

    Args:
        sample: The vectors and their labels. Every group needs at least `FOLD_COUNT` identities.
        names: The group names, by group id.
        attacker_names: The attackers to run, built in or added.
        added_attackers: By name, a function that returns an unfitted scikit-learn classifier.
        seed: The seed of the folds, the built-in attackers and all subsampling.
        map_method: The projection of the density map, "pca" or "umap".
        at_fpr: The false positive rate at which true positive rates are measured.
        ranks: Each row's rank, which determines its fold and block.
    """
    results = cross_fit_attackers(
        sample, attacker_names, added_attackers, seed, SUBSAMPLE_FACTORS, ranks
    )
    full, quarter = results[:2]
    (tpr, group_tprs), (quarter_tpr, _) = (estimate_tprs(r, sample, at_fpr) for r in results[:2])
    normalized = replace(sample, vectors=normalize_rows(sample.vectors))
    jobs: list[Callable[[], Any]] = [
        lambda: geometry.compute_in_sample_auc(normalized),
        lambda: geometry.compute_knn_accuracy(normalized, full.folds, seed),
        lambda: geometry.compute_mean_cosines(normalized),
        lambda: _has_equalized_means(sample),
        lambda: geometry.has_tight_clusters(normalized, seed),
    ]
    in_sample_auc, knn_accuracy, (gap, cosines), is_equalized, is_clustered = run_in_threads(jobs)
    training_size = len(np.unique(sample.identity_ids)) * (FOLD_COUNT - 1) / FOLD_COUNT
    learning_curve: list[LearningCurvePoint] = [
        {"people": max(round(training_size / factor), len(names)), "auc": result.auc.estimate}
        for factor, result in zip(SUBSAMPLE_FACTORS, results, strict=True)
    ]
    metrics = LeakageMetrics(
        auc=full.auc,
        worst_group_auc=full.worst_group_auc,
        by_group={name: full.estimate_group_auc(group) for group, name in enumerate(names)},
        by_attacker={name: auc.compute_interval() for name, auc in full.macro_auc.items()},
        strongest=full.strongest_attacker,
        learning_curve=learning_curve[::-1],
        projected={
            "auc": _extrapolate_metric(full.auc, quarter.auc, 0.5),
            "group_auc": _extrapolate_metric(full.worst_group_auc, quarter.worst_group_auc, 0.5),
            "group_tpr": _extrapolate_metric(tpr, quarter_tpr, at_fpr),
        },
        roc={name: _compute_roc_curve(full, sample, group) for group, name in enumerate(names)},
        confusion=_compute_confusion_matrix(full, sample, names),
        cosine_gap=gap,
        within_group_cosine=dict(zip(names, cosines, strict=True)),
        knn_accuracy=knn_accuracy,
        in_sample_auc=in_sample_auc,
        map=geometry.compute_density_map(normalized, names, map_method, seed),
        below_chance=is_equalized or _is_below_chance(full),
        clumped=is_clustered,
        at_fpr=at_fpr,
        group_tpr=tpr,
        tpr_by_group=dict(zip(names, group_tprs, strict=True)),
    )
    return metrics, record_aucs(full, sample, names, assign_blocks(ranks))


def record_aucs(
    result: CrossFitResult, sample: Sample, names: Sequence[str], blocks: Ints
) -> RecordedMetric:
    """Return the overall AUC and each group's, with the blocks of its strongest attacker."""

    def record(estimate: Estimate, attacker: str, groups: Sequence[int]) -> RecordedEstimate:
        sums = sum_auc_blocks(result.scores[attacker], sample, result.folds, blocks, groups)
        return record_estimate(estimate, sums)

    by_group = {
        name: record(result.estimate_group_auc(g), _get_strongest_attacker(result, g), [g])
        for g, name in enumerate(names)
    }
    overall = record(result.auc, result.strongest_attacker, range(len(names)))
    return RecordedMetric(overall, by_group)


def estimate_tprs(
    result: CrossFitResult, sample: Sample, at_fpr: float
) -> tuple[Estimate, list[Estimate]]:
    """Return the highest true positive rate of any attacker: over all groups, and for each."""
    rates = [
        compute_cross_fitted_tprs(scores, sample, result.folds, at_fpr)
        for scores in result.scores.values()
    ]
    by_group = list(map(estimate_maximum, zip(*rates, strict=True)))
    return estimate_maximum(list(chain.from_iterable(rates))), by_group


def _extrapolate_metric(full: Estimate, quarter: Estimate, chance: float) -> float:
    """Return the metric on the full training set plus twice its increase from a quarter of it."""
    # Unless the metric is significantly above chance, its increase is noise.
    increase = max(full.estimate - quarter.estimate, 0) if full.low > chance else 0
    return min(full.estimate + 2 * increase, 1.0)


def _get_strongest_attacker(result: CrossFitResult, group: int) -> str:
    return max(result.by_group, key=lambda name: result.by_group[name][group].value)


def _compute_roc_curve(result: CrossFitResult, sample: Sample, group: int) -> list[list[float]]:
    """Return the mean of the folds' ROC curves, for the attacker that is strongest on `group`."""
    attacker = _get_strongest_attacker(result, group)
    scores, is_member = result.scores[attacker][:, group], sample.groups == group
    curves: list[Floats] = []
    for fold in range(FOLD_COUNT):
        in_fold = result.folds == fold
        positives, negatives = scores[in_fold & is_member], scores[in_fold & ~is_member]
        if len(positives) and len(negatives):
            thresholds = np.quantile(negatives, 1 - FALSE_POSITIVE_RATES)
            curves.append((positives[:, None] > thresholds).mean(axis=0))
    points = np.column_stack([FALSE_POSITIVE_RATES, np.mean(curves, axis=0)])
    return [[0.0, 0.0], *points[:-1].round(4).tolist(), [1.0, 1.0]]


def _compute_confusion_matrix(
    result: CrossFitResult, sample: Sample, names: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Return the strongest attacker's confusion rates, by true and then predicted group."""
    predicted = result.scores[result.strongest_attacker].argmax(axis=1)
    rates = confusion_matrix(sample.groups, predicted, labels=range(len(names)), normalize="true")
    rows = [dict(zip(names, row, strict=True)) for row in rates.round(4).tolist()]
    return dict(zip(names, rows, strict=True))


def _is_below_chance(result: CrossFitResult) -> bool:
    """Return whether any attacker's AUC is significantly below 0.5.

    If the groups were equalized on this sample, their difference in a held-out fold is the opposite
    of that in the training folds.
    """
    aucs = result.macro_auc.values()
    return any(auc.compute_interval(BELOW_CHANCE_ALPHA).high < 0.5 for auc in aucs)


def _has_equalized_means(sample: Sample) -> bool:
    """Return whether the group means are closer than sampling noise allows.

    This detects the same fault as `_is_below_chance` in few dimensions, where the AUC barely falls.
    """
    if len(np.unique(sample.cell_ids)) > sample.identity_ids.max() + 1:
        return False  # an identity in several groups correlates their means by design
    values = RobustScaler.from_values(sample.vectors).transform(sample.vectors)
    values -= values.mean(axis=0)
    subset = values[select_evenly_spaced(len(values), 500)].astype(np.float64)
    gram = subset @ subset.T
    if not gram.any():
        return False
    degrees_of_freedom = (sample.group_count - 1) * np.trace(gram) ** 2 / np.square(gram).sum()
    group_sums = (sample.one_hot_groups.T @ values).astype(np.float64)
    between_squares = (np.square(group_sums).sum(axis=1) / sample.group_sizes).sum()
    total_squares = np.einsum("ij,ij->", values, values, dtype=float)
    ratio = between_squares / ((sample.group_count - 1) * total_squares / len(values))
    p_value = chdtr(degrees_of_freedom, ratio * degrees_of_freedom)
    return bool(ratio < 0.25 and p_value < BELOW_CHANCE_ALPHA)
