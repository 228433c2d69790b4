"""The accuracy gate: whether a classifier's recall is high enough, and equal across groups."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pytest_leakage.config.request import GateRequest
from pytest_leakage.config.specs import ACCURACY
from pytest_leakage.data.labels import list_groups
from pytest_leakage.data.predictions import Predictions
from pytest_leakage.errors import UsageError
from pytest_leakage.gates.baseline import BaselineEntry
from pytest_leakage.gates.evaluator import GateContext, GateEvaluator
from pytest_leakage.gates.recorder import assert_gate, create_measurement_request
from pytest_leakage.gates.verdicts import MetricResult
from pytest_leakage.metrics.accuracy import PredictionArrays, measure_accuracy, record_mean_recalls
from pytest_leakage.metrics.data_checks import MIN_SKILL, check_index_groups, check_truth_coverage
from pytest_leakage.results import (
    AccuracyParity,
    Estimate,
    LimitResult,
    PipelineCheck,
    UnequalClass,
    rank_groups,
)
from pytest_leakage.stats.changes import RecordedMetric, assign_blocks
from pytest_leakage.stats.group_index import GroupIndex
from pytest_leakage.stats.intervals import Proportion
from pytest_leakage.stats.sample import FOLD_COUNT
from pytest_leakage.utils.arrays import Floats, Ints
from pytest_leakage.utils.files import hash_json

NOTABLE_RECALL_GAP = 0.1
"""A gate with no `recall_gap` limit states a gap whose lower bound is above this."""
COMPETENCE_ALPHA = 0.001
"""The probability that a classifier that guesses passes the check `competent`."""


def assert_accuracy_parity(predictions: Predictions, *args: Any, **kwargs: Any) -> None:
    """Evaluate the marker as a function, with the same entry in the report.

    Args:
        predictions: The classifier's predictions, with the true classes.
        *args: Optionally, the attribute.
        **kwargs: The marker's arguments, such as `attribute` and `ratio`.

    Raises:
        AssertionError: If the gate does not pass.
    """
    __tracebackhide__ = True
    assert_gate(ACCURACY, [predictions], args, kwargs)


def measure_accuracy_parity(
    predictions: Predictions,
    attribute: str | Sequence[str] | None = None,
    *,
    waive: Sequence[str] = (),
) -> AccuracyParity:
    """Measure each group's mean recall, without a limit.

    Args:
        predictions: The classifier's predictions, with the true classes.
        attribute: A label's name, or several for their intersection.
        waive: The names of pipeline checks to ignore.

    Raises:
        LeakageError: If a gate would be invalid.
    """
    request = create_measurement_request(ACCURACY, attribute=attribute, waive=waive)
    evaluator = AccuracyEvaluator(request, GateContext(), predictions)
    return evaluator.require_valid_metrics(evaluator.parity)


class AccuracyEvaluator(GateEvaluator):
    """A file may show several faces, so rows with one key are all kept, as one identity."""

    def __init__(self, request: GateRequest, context: GateContext, predictions: Any) -> None:
        super().__init__(request, context)
        if not isinstance(predictions, Predictions):
            raise UsageError(
                "predictions must be Predictions(truth, predicted, labels), not "
                f"{type(predictions).__name__}."
            )
        self._predictions, truth = predictions, predictions.truth
        has_truth = np.array([label is not None for label in truth], dtype=bool)
        self.index = index = GroupIndex(predictions, request.attribute, has_truth)
        self.parity: AccuracyParity | None = None
        self.add_checks(*predictions.provenance.checks, check_index_groups(index, True))
        self.add_checks(check_truth_coverage(index))
        if self.failed_checks:
            return
        rows = index.rows[index.kept_mask].tolist()
        classes = list_groups(tuple(truth[row] for row in rows))
        class_ids = {name: class_id for class_id, name in enumerate(classes)}
        self._arrays = arrays = PredictionArrays(
            np.array([truth[row] == predictions.predicted[row] for row in rows]),
            index.groups[index.kept_mask],
            np.array([class_ids[truth[row] or ""] for row in rows]),
            index.identity_ids[index.kept_mask],
        )
        counts = np.zeros((len(index.group_names), len(classes)), dtype=np.intp)
        np.add.at(counts, (arrays.groups, arrays.classes), 1)
        self._min_class_size = int(counts[counts > 0].min())
        public_names = {i: classes[i] for i in _list_public_classes(arrays, counts)}
        self.add_checks(_check_classes(index.group_names, counts, public_names))
        if not self.failed_checks:
            self.parity, recalls = measure_accuracy(arrays, index.group_names, public_names)
            self.add_checks(
                _check_competence(arrays, recalls, 1 / np.count_nonzero(counts, axis=1))
            )

    def compute_metric(self, metric: str, limit: float) -> MetricResult | None:
        parity, index = self.parity, self.index
        field_name = "min_accuracy" if metric == "accuracy_decrease" else metric
        if parity is None or (estimate := getattr(parity, field_name)) is None:
            return None
        best, *_, worst = rank_groups(parity.by_group)
        unequal_class = parity.most_unequal_class
        class_details = [_describe_unequal_class(unequal_class)] if unequal_class else []
        result = MetricResult(
            estimate,
            parity.by_group,
            index.count_items(index.kept_mask),
            worst,
            min(index.count_identities(index.kept_mask).values()),
            reference=f"{int(metric == 'ratio')} would be equal",
            details=[
                f"{rank} mean recall: {name} {parity.by_group[name].estimate:.3f}"
                for rank, name in (("lowest", worst), ("highest", best))
            ],
            failure_details=class_details,
            caveats=self._list_caveats(parity),
        )
        if metric == next(iter(self.request.limits)):  # once per gate
            result.caveats += _list_worst_cases(parity, worst, self.request.limits)
        if metric == "min_accuracy":
            result.reference = f"guessing gives {parity.chance:.3f}"
        elif metric == "recall_gap" and unequal_class:
            recalls = unequal_class.recall.items()
            result.by_group = {g: Estimate(r["estimate"], r["low"], r["high"]) for g, r in recalls}
            result.group_sizes = {name: recall["n"] for name, recall in recalls}
            result.worst_group, result.failure_details = unequal_class.worst_group, []
            result.details = [
                *class_details,
                f"fewest items of one class in one group: {self._min_class_size:,}",
            ]
            if estimate.low == 0 and estimate.high > limit:
                # A maximum over many classes is mostly noise, and shrinks with the interval.
                reason = "no class has a certain gap, but the interval is wider than the limit"
                required_count = result.identity_count * (estimate.high / limit) ** 2
                result.inconclusive_reasons[reason] = required_count
        return result

    def get_invalidating_checks(self, result: LimitResult) -> list[PipelineCheck]:
        if result.metric == "recall_gap" and self.parity and self.parity.recall_gap is None:
            detail = "no two groups share a class, so recall_gap is undefined even with a waiver."
            return [*self.failed_checks, PipelineCheck("classes", "failed", detail)]
        return self.failed_checks

    def record_metrics(self, stored: BaselineEntry | None) -> dict[str, RecordedMetric]:
        if self.parity is None:
            return {}
        blocks = assign_blocks(self.index.assign_ranks(self.settings.seed)[self.index.kept_mask])
        return {"accuracy": record_mean_recalls(self._arrays, self.index.group_names, blocks)}

    def get_baseline_key_fields(self) -> tuple[str, dict[str, Any]]:
        truth = [self._predictions.truth[row] for row in self.index.rows.tolist()]
        return hash_json(self.index.digest, truth), {}

    def get_measurement_fields(self) -> dict[str, Any]:
        digest = hash_json(self._predictions.truth, self._predictions.predicted)
        return {"embeddings": digest[:12], "accuracy": self.parity}

    def _list_caveats(self, parity: AccuracyParity) -> list[str]:
        caveats = []
        if parity.accuracy == 1:
            caveats.append(
                "every prediction is correct. Check that predicted is not a copy of truth"
            )
        if missing_count := int((~self.index.kept_mask).sum()):
            caveats.append(f"{missing_count:,} items have no true class, and were excluded")
        return caveats


def _list_public_classes(arrays: PredictionArrays, counts: Ints) -> list[int]:
    """Return the ids of the classes that a report may name. `counts` are by group and class.

    A class may be a person's name if it has few identities. Without `identity` each item counts as
    one, so a class must also have enough items outside its largest group.
    """
    _, classes, _, _ = arrays.count_by_identity(arrays.classes)
    identity_counts = np.bincount(classes)
    outside_counts = counts.sum(axis=0) - counts.max(axis=0)
    return np.flatnonzero(np.minimum(identity_counts, outside_counts) >= FOLD_COUNT).tolist()


def _check_classes(groups: list[str], counts: Ints, names: dict[int, str]) -> PipelineCheck:
    if counts.shape[1] < 2:
        detail = "truth has only one class, so a constant prediction is perfect. Add the others."
        return PipelineCheck("classes", "failed", detail)
    empty_cells = np.argwhere(counts == 0).tolist()
    examples = dict.fromkeys(
        f"group {groups[group]!r} has no samples of "
        + (f"class {names[class_id]!r}" if class_id in names else "one class")
        for group, class_id in empty_cells[:3]
    )
    return PipelineCheck.from_condition(
        "classes",
        not empty_cells,
        "every group has all {class_count:,} classes",
        "mean recall is not comparable across groups: {examples}. Add items, or merge classes. If "
        "the classes are people, use assert_verification_parity.",
        class_count=counts.shape[1],
        examples=", ".join(examples),
    )


def _check_competence(
    arrays: PredictionArrays, recalls: list[Proportion], chances: Floats
) -> PipelineCheck:
    """`chances` are by group: if `classes` is waived, some groups have fewer classes."""
    groups, alpha = list(zip(recalls, chances.tolist(), strict=True)), COMPETENCE_ALPHA / 2
    overall = arrays.compute_mean_recall().compute_interval(alpha)
    is_significant = overall.low > chances.max() or any(
        recall.compute_interval(alpha / len(groups)).low > chance for recall, chance in groups
    )
    skills = [(r.value - chance) / (1 - chance) if chance < 1 else 0 for r, chance in groups]
    best_recall, chance = groups[skills.index(max(skills))]
    return PipelineCheck.from_condition(
        "competent",
        is_significant and max(skills) >= MIN_SKILL,
        "the classifier does better than guessing",
        "even the best group's mean recall, {recall:.3f}, is not clearly above the {chance:.3f} of "
        "guessing, and a classifier that guesses is equally bad for all. Check that predicted is "
        "in the order of truth, and numbers its classes the same way. If so, add items.",
        recall=best_recall.value,
        chance=chance,
    )


def _describe_unequal_class(unequal_class: UnequalClass) -> str:
    name = unequal_class.name or "unnamed, as its name may be a person's"
    recalls = (
        f"{unequal_class.recall[group]['estimate']:.3f} for {group}"
        for group in (unequal_class.worst_group, unequal_class.best_group)
    )
    return f"most unequal class: {name}, with a recall of {' and '.join(recalls)}"


def _list_worst_cases(parity: AccuracyParity, worst: str, limits: Collection[str]) -> list[str]:
    """Describe the metrics that are not in `limits`, and whose whole interval is poor."""
    caveats = []
    gap, unequal_class, lowest = parity.recall_gap, parity.most_unequal_class, parity.min_accuracy
    if "recall_gap" not in limits and gap and unequal_class and gap.low > NOTABLE_RECALL_GAP:
        caveats.append(f"{_describe_unequal_class(unequal_class)}. Gate that with recall_gap")
    # Closer to guessing than to a perfect classifier.
    if "min_accuracy" not in limits and lowest and lowest.high < (1 + parity.chance) / 2:
        caveats.append(
            f"the mean recall of {worst} is only {lowest.estimate:.3f}, and guessing gives "
            f"{parity.chance:.3f}. Gate that with min_accuracy"
        )
    return caveats
