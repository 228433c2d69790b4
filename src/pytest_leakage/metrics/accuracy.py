"""Each group's mean per-class recall, and the disparity between groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from pytest_leakage.results import AccuracyParity, ClassRecall, UnequalClass
from pytest_leakage.stats import intervals
from pytest_leakage.stats.changes import (
    RecordedEstimate,
    RecordedMetric,
    list_identity_blocks,
    record_estimate,
    sum_blocks,
)
from pytest_leakage.stats.intervals import Proportion, ProportionArray
from pytest_leakage.utils.arrays import Bools, Floats, Ints

MAX_REPORTED_CLASSES = 24


@dataclass(frozen=True)
class PredictionArrays:
    """One entry per item. Groups, classes and identities are integer ids from 0."""

    is_correct: Bools
    groups: Ints
    classes: Ints
    identity_ids: Ints

    def select_rows(self, mask: Bools) -> PredictionArrays:
        """Return the items in `mask`."""
        return PredictionArrays(*(array[mask] for array in vars(self).values()))

    def count_by_identity(self, keys: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Return each distinct pair of identity and key, with its correct and its total items."""
        key_count = int(keys.max()) + 1
        pair_ids = self.identity_ids * key_count + keys
        pairs, pair_indices, trials = np.unique(pair_ids, return_inverse=True, return_counts=True)
        successes = np.bincount(pair_indices[self.is_correct], minlength=len(pairs))
        return pairs // key_count, pairs % key_count, successes, trials

    def compute_mean_recall(self) -> Proportion:
        """Return the mean recall over the classes present, with a jackknife by identity."""
        return Proportion.from_jackknife(*self.decompose_mean_recall())

    def decompose_mean_recall(self) -> tuple[float, Floats, float]:
        """Return the mean recall, its jackknife changes by identity id, and a typical weight."""
        sizes = np.bincount(self.classes)
        recalls = np.bincount(self.classes, self.is_correct) / np.maximum(sizes, 1)
        identity_ids, classes, successes, trials = self.count_by_identity(self.classes)
        totals = sizes[classes]
        changes = intervals.compute_jackknife_changes(successes, trials, recalls[classes], totals)
        class_count = int(np.count_nonzero(sizes))
        weights = np.bincount(identity_ids, trials / totals) / class_count
        return (
            float(recalls.sum() / class_count),
            np.bincount(identity_ids, changes) / class_count,
            intervals.compute_typical_weight(weights),
        )


def record_mean_recalls(
    predictions: PredictionArrays, group_names: Sequence[str], blocks: Ints
) -> RecordedMetric:
    """Return the overall mean recall and each group's, for the baseline."""

    def record(mask: Bools) -> RecordedEstimate:
        arrays = predictions.select_rows(mask)
        recall, changes, weight = arrays.decompose_mean_recall()
        members = list_identity_blocks(blocks[mask], arrays.identity_ids)
        sums = sum_blocks(-changes[np.unique(arrays.identity_ids)], members, members)
        estimate = Proportion.from_jackknife(recall, changes, weight).compute_interval()
        return record_estimate(estimate, sums, weight)

    groups = predictions.groups
    by_group = {name: record(groups == group) for group, name in enumerate(group_names)}
    return RecordedMetric(record(groups >= 0), by_group)


def measure_accuracy(
    predictions: PredictionArrays, group_names: Sequence[str], class_names: Mapping[int, str]
) -> tuple[AccuracyParity, list[Proportion]]:
    """Return the parity metrics and each group's mean recall.

    The metrics cover all classes, but only the class ids in `class_names` are named or listed.
    """
    mean_recalls = [
        predictions.select_rows(predictions.groups == group).compute_mean_recall()
        for group in range(len(group_names))
    ]
    class_sizes = np.bincount(predictions.classes)
    shape = len(group_names), len(class_sizes)
    cell_ids = np.ravel_multi_index((predictions.groups, predictions.classes), shape)
    item_counts = np.bincount(cell_ids, minlength=prod(shape)).reshape(shape)
    _, cells, successes, trials = predictions.count_by_identity(cell_ids)
    recalls = ProportionArray.from_counts(successes, trials, cells, shape)
    lows, highs = recalls.compute_bounds()

    def get_recall(group: int, class_id: int) -> ClassRecall:
        estimate, low, high = (float(x[group, class_id]) for x in (recalls.values, lows, highs))
        return ClassRecall(
            estimate=estimate, low=low, high=high, n=int(item_counts[group, class_id])
        )

    most_unequal_class = None
    if gap := intervals.estimate_max_column_difference(recalls):
        most_unequal_class = UnequalClass(
            name=class_names.get(gap.column),
            worst_group=group_names[gap.lower_row],
            best_group=group_names[gap.higher_row],
            recall={
                name: get_recall(group, gap.column)
                for group, name in enumerate(group_names)
                if item_counts[group, gap.column]
            },
        )
    listed_ids = sorted(sorted(class_names, key=lambda i: -class_sizes[i])[:MAX_REPORTED_CLASSES])
    class_count = int(np.count_nonzero(class_sizes))
    parity = AccuracyParity(
        ratio=intervals.estimate_min_ratio(mean_recalls),
        gap=intervals.estimate_max_difference(mean_recalls),
        by_group={
            name: recall.compute_interval()
            for name, recall in zip(group_names, mean_recalls, strict=True)
        },
        accuracy=float(predictions.is_correct.mean()),
        chance=1 / class_count,
        classes=class_count,
        recall={
            name: {
                class_names[i]: get_recall(group, i) for i in listed_ids if item_counts[group, i]
            }
            for group, name in enumerate(group_names)
        },
        min_accuracy=intervals.estimate_minimum(mean_recalls),
        recall_gap=gap.estimate if gap else None,
        most_unequal_class=most_unequal_class,
    )
    return parity, mean_recalls
