"""The leakage gate: what attackers read from the vectors, and which items are rejected."""

from collections.abc import Sequence
from copy import replace
from typing import Any

import msgspec
import numpy as np

from pytest_leakage.config.request import GateRequest
from pytest_leakage.config.specs import LEAKAGE
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.provenance import EarlyStop
from pytest_leakage.errors import UsageError
from pytest_leakage.gates.baseline import BaselineEntry
from pytest_leakage.gates.evaluator import EmbeddingEvaluator, GateContext, GateSettings
from pytest_leakage.gates.recorder import assert_gate, create_measurement_request
from pytest_leakage.gates.verdicts import MetricResult, count_required_digits
from pytest_leakage.metrics.data_checks import (
    are_most_items_rejected,
    check_above_chance,
    check_index_groups,
)
from pytest_leakage.metrics.identity import record_identity_fnmr
from pytest_leakage.results import (
    EarlyStopCounts,
    KeepRates,
    LeakageMetrics,
    LimitResult,
    PipelineCheck,
    rank_groups,
)
from pytest_leakage.stats.changes import RecordedMetric
from pytest_leakage.stats.checksums import compute_checksums
from pytest_leakage.stats.sample import assign_stratified_ranks
from pytest_leakage.utils.arrays import Ints
from pytest_leakage.utils.files import hash_bytes, hash_json, hash_package_source

KEEP_METRICS = {"keep_rate_gap", "min_keep_rate", "keep_rate_decrease"}
NOTABLE_TPR = 0.1
"""A passing verdict states a true positive rate from here up, if it is clearly above chance."""
METRIC_SOURCE = ("attackers/*.py", "metrics/*.py", "stats/*.py", "utils/arrays.py", "results.py")


def assert_leakage_below(embeddings: Embeddings, *args: Any, **kwargs: Any) -> None:
    """Evaluate the marker as a function, with the same entry in the report.

    Args:
        embeddings: The vectors to attack.
        *args: Optionally, the attribute.
        **kwargs: The marker's arguments, such as `attribute` and `auc`.

    Raises:
        AssertionError: If the gate does not pass.
    """
    __tracebackhide__ = True
    assert_gate(LEAKAGE, [embeddings], args, kwargs)


def measure_leakage(
    embeddings: Embeddings,
    attribute: str | Sequence[str] | None = None,
    *,
    attackers: Sequence[str] | None = None,
    at_fpr: float | None = None,
    waive: Sequence[str] = (),
    seed: int = 0,
    map: str = "pca",
) -> LeakageMetrics:
    """Measure how well the attribute can be predicted from the vectors, without a limit.

    Args:
        embeddings: The vectors to attack.
        attribute: A label's name, or several for their intersection.
        attackers: The names of the attackers to run. By default, all.
        at_fpr: The false positive rate at which `group_tpr` is measured. By default, 0.01.
        waive: The names of pipeline checks to ignore.
        seed: The seed of the folds and attackers.
        map: The projection of the density map, "pca" or "umap".

    Raises:
        LeakageError: If a gate would be invalid, except for the result's `below_chance`.
    """
    request = create_measurement_request(
        LEAKAGE, attribute=attribute, attackers=attackers, at_fpr=at_fpr, waive=waive
    )
    context = GateContext(GateSettings(seed=seed, map_method=map))
    evaluator = LeakageEvaluator(request, context, embeddings)
    return evaluator.require_valid_metrics(evaluator.leakage, ignored_check="above_chance")


class LeakageEvaluator(EmbeddingEvaluator):
    def __init__(self, request: GateRequest, context: GateContext, embeddings: Embeddings) -> None:
        needs_auc = bool(request.limits.keys() - KEEP_METRICS)
        super().__init__(request, context, embeddings, uses_vectors=needs_auc)
        if embeddings.kept is None and (names := request.limits.keys() & KEEP_METRICS):
            raise UsageError(
                f"{min(names)} needs embeddings.kept, but it is None: no stage "
                "can reject items. Add a detector, pass kept= to Embeddings, or "
                "declare(embedder, can_reject=True)."
            )
        self._attackers: tuple[str, ...] = request.options["attackers"]
        self._has_failed_auc = False
        self.leakage: LeakageMetrics | None = None
        if needs_auc and not self.failed_checks:
            ranks = self.index.assign_sample_ranks(self.settings.seed)
            self.leakage, self._recorded_auc = self._measure_leakage(self._attackers, ranks)
            self.add_checks(check_above_chance(self.leakage))

    def evaluate_limits(self, test: str, subject: int) -> list[LimitResult]:
        results = super().evaluate_limits(test, subject)
        failed_metrics = {result.metric for result in results if result.verdict == "fail"}
        self._has_failed_auc = bool(failed_metrics - KEEP_METRICS)
        return results

    def evaluate_limit(self, metric: str, limit: float) -> LimitResult:
        if stop := self.index.provenance.early_stop:
            return self._evaluate_stopped_limit(metric, limit, stop)
        return super().evaluate_limit(metric, limit)

    def compute_metric(self, metric: str, limit: float) -> MetricResult | None:
        if metric in KEEP_METRICS:
            return self._compute_keep_rate(metric, self.keep_rates) if self.keep_rates else None
        return self._compute_exposure(metric, limit, self.leakage) if self.leakage else None

    def get_model_name(self, metric: str) -> str:
        detector = self.index.provenance.detector if metric in KEEP_METRICS else None
        return detector.name if detector else super().get_model_name(metric)

    def get_invalidating_checks(self, result: LimitResult) -> list[PipelineCheck]:
        is_keep_rate = result.metric in KEEP_METRICS
        # An eraser fitted on the probe set can only hide leaks, so a failure remains valid.
        ignored = {"above_chance"} if result.verdict == "fail" or is_keep_rate else set()
        if is_keep_rate and check_index_groups(self.index, False).status == "passed":
            ignored.add("groups")  # a group with no kept item still has a keep rate
        return [check for check in self.failed_checks if check.name not in ignored]

    def get_blocking_kept_check(self, result: LimitResult) -> PipelineCheck | None:
        check = self.failed_kept_check
        # A limit on the keep rates measures a group's rejections itself.
        is_measured = result.metric in KEEP_METRICS and check and not are_most_items_rejected(check)
        return None if is_measured else check

    def record_metrics(self, stored: BaselineEntry | None) -> dict[str, RecordedMetric]:
        metrics, seed = super().record_metrics(stored), self.settings.seed
        if self.leakage is None:
            return metrics
        auc = replace(self._recorded_auc, checksums=compute_checksums(self.index, seed))
        if stored and stored.method == 1:  # measure as that entry was measured
            ranks = assign_stratified_ranks(self.index.sample, np.random.default_rng(seed))
            _, auc = self._measure_leakage(stored.options["attackers"], ranks)
        if self.index.has_identity and (fnmr := record_identity_fnmr(self.index, seed)):
            metrics["identity_fnmr"] = fnmr
        return {"auc": auc, **metrics}

    def get_baseline_key_fields(self) -> tuple[str, dict[str, Any]]:
        return self.index.digest, {"attackers": list(self._attackers)}

    def get_measurement_fields(self) -> dict[str, Any]:
        fields = super().get_measurement_fields() | {"leakage": self.leakage}
        if stop := self.index.provenance.early_stop:
            fields["stopped_early"] = EarlyStopCounts(stop.item_count, stop.total_item_count)
        if (explainer := self.context.explainer) and self.leakage and self._has_failed_auc:
            fields["explanation"] = explainer.explain_attacker(
                self.index.embeddings, self.request.attribute, self.leakage.strongest
            )
        return fields

    def _measure_leakage(
        self, attackers: Sequence[str], ranks: Ints
    ) -> tuple[LeakageMetrics, RecordedMetric]:
        sample, names, settings = self.index.sample, self.index.group_names, self.settings
        added, engine = settings.added_attackers, self.context.engine
        at_fpr = self.request.options["at_fpr"]

        def compute_metrics() -> bytes:
            # Imported here, so that a cached run does not load scikit-learn.
            from pytest_leakage.metrics.leakage import compute_leakage_metrics

            metrics = compute_leakage_metrics(
                sample, names, attackers, added, settings.seed, settings.map_method, at_fpr, ranks
            )
            return msgspec.msgpack.encode(metrics, enc_hook=lambda scalar: scalar.item())

        key = hash_json(
            list(map(hash_bytes, (sample.vectors, sample.groups, sample.identity_ids, ranks))),
            (sample.vectors.shape, names, attackers, settings.seed, settings.map_method, at_fpr),
            hash_package_source(*METRIC_SOURCE),
        )
        # An added attacker has no fingerprint, so it may differ in the next run.
        is_persistent = added.keys().isdisjoint(attackers)
        cached = engine.get_or_compute(key, compute_metrics, is_persistent=is_persistent)
        return msgspec.msgpack.decode(cached, type=tuple[LeakageMetrics, RecordedMetric])

    def _compute_keep_rate(self, metric: str, rates: KeepRates) -> MetricResult:
        tried, kept = self.index.count_items(), self.index.count_items(self.index.kept_mask)
        highest, *_, lowest = rank_groups(rates.by_group)
        extremes = [
            f"kept {rank}: {name} {kept[name]:,} of {tried[name]:,}"
            for rank, name in (("least", lowest), ("most", highest))
        ]
        return MetricResult(
            rates.gap if metric == "keep_rate_gap" else rates.worst,
            rates.by_group,
            tried,
            lowest,
            min(self.index.count_identities().values()),
            details=extremes if rates.gap.estimate else ["every group has the same keep rate"],
        )

    def _compute_exposure(self, metric: str, limit: float, leakage: LeakageMetrics) -> MetricResult:
        index, by_group = self.index, leakage.by_group
        estimate = leakage.auc if metric == "auc" else leakage.worst_group_auc
        reference = "0.5 would be a coin toss"
        details = [f"strongest attacker: {leakage.strongest}"]
        if metric == "group_tpr" and leakage.group_tpr:
            estimate, by_group, details = leakage.group_tpr, leakage.tpr_by_group, []
            reference = f"guessing would give the false positive rate, {leakage.at_fpr:g}"
        ranking = rank_groups(by_group)
        if len(ranking) > 2 or metric == "group_tpr":  # two groups have the same AUC
            top = (f"{name} {by_group[name].estimate:.3f}" for name in ranking[:2])
            details.insert(0, f"most exposed: {', '.join(top)}")
        hint = (
            "the vectors form tight clusters. If people appear more than once, give identity: "
            "without it the attackers can recognise people instead of groups"
        )
        has_keep_limit = self.request.limits.keys() & KEEP_METRICS
        rejections = [] if has_keep_limit else self.list_rejection_caveats()
        return MetricResult(
            estimate,
            by_group,
            index.count_items(index.kept_mask),
            ranking[0],
            min(index.count_identities().values()),
            reference=reference,
            details=details,
            failure_details=[hint] if leakage.clumped and not index.has_identity else [],
            caveats=[*self._list_tpr_caveats(), *self._list_row_order_caveats(), *rejections],
            inconclusive_reasons=self._list_inconclusive_reasons(
                metric, limit, leakage.projected.get(metric, 0)
            ),
        )

    def _list_inconclusive_reasons(
        self, metric: str, limit: float, projected: float
    ) -> dict[str, float]:
        counts, minimum = self.index.count_identities(), self.settings.min_per_group
        smallest = min(counts.values())
        reasons: dict[str, float] = {}
        if small := [f"{name} has {count:,}" for name, count in counts.items() if count < minimum]:
            rule = f"a small probe set underestimates a leak, so a pass needs {minimum:,} people"
            reasons[f"{rule} in each group: {', '.join(small)}"] = minimum
        for name, kept_count in self.index.count_identities(self.index.kept_mask).items():
            if 2 * kept_count < minimum <= counts[name]:
                reason = f"only {kept_count:,} people of {name} were kept, too few to train on"
                reasons[reason] = smallest * minimum / (2 * kept_count)
        if projected > limit:
            name = "true positive rate" if metric == "group_tpr" else "AUC"
            target = f"{projected:.{count_required_digits(limit, projected)}f}"
            reasons[f"the {name} still increases with more data, to about {target}"] = 4 * smallest
        return reasons

    def _list_tpr_caveats(self) -> list[str]:
        """State a high true positive rate that no limit of this gate bounds."""
        leakage, at_fpr = self.leakage, self.request.options["at_fpr"]
        if not (leakage and (tpr := leakage.group_tpr)) or "group_tpr" in self.request.limits:
            return []
        caveat = (
            f"an attacker identifies {tpr.estimate:.0%} of {rank_groups(leakage.tpr_by_group)[0]} "
            f"at a false positive rate of {at_fpr:g}. Limit that with group_tpr"
        )
        return [caveat] if tpr.estimate >= NOTABLE_TPR and tpr.low > 2 * at_fpr else []

    def _list_row_order_caveats(self) -> list[str]:
        is_at_chance = self.leakage and self.leakage.auc.low <= 0.52
        return [
            f"this is chance level, as shuffled rows would be, and {check.detail}"
            for check in self.pipeline_checks
            if is_at_chance and (check.name, check.status) == ("row_order", "unchecked")
        ]

    def _evaluate_stopped_limit(self, metric: str, limit: float, stop: EarlyStop) -> LimitResult:
        """Decide only a limit that caused the early stop. The verdict is never a pass."""
        note = f"stopped early, after {stop.item_count:,} of {stop.total_item_count:,} items"
        if self.request == stop.request and metric in stop.failed_limits:
            result = super().evaluate_limit(metric, limit)
            if result.verdict in ("fail", "invalid"):
                if result.estimate is not None and metric not in KEEP_METRICS:
                    note += ": the AUC is a lower bound of the full probe set's"
                result.caveats.append(note)
                return result
        result = self.create_invalid_result(metric, limit)
        result.verdict = "inconclusive"
        result.headline = f"{metric} of {result.attribute} was not decided"
        result.details = [f"{note}, at another limit. Run without --leakage-fail-fast to decide it"]
        return result
