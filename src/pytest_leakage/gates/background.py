"""The background gate: whether a classifier's decision depends on pixels outside the face."""

from copy import replace
from typing import Any

from pytest_leakage.config.request import GateRequest
from pytest_leakage.config.specs import BACKGROUND
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.explain.background import measure_background_reliance
from pytest_leakage.gates.baseline import BaselineEntry
from pytest_leakage.gates.evaluator import GateContext, GateEvaluator
from pytest_leakage.gates.recorder import assert_gate
from pytest_leakage.gates.verdicts import MetricResult
from pytest_leakage.models.callables import get_callable_name
from pytest_leakage.results import BackgroundMetrics, ExcludedCounts, ModelInfo, rank_groups
from pytest_leakage.stats.changes import RecordedMetric, record_estimate
from pytest_leakage.utils.files import hash_json


def assert_background_reliance_below(
    probe_set: ProbeSet, classifier: Any, detector: Any, *args: Any, **kwargs: Any
) -> None:
    """Evaluate the marker as a function, with the same entry in the report.

    Args:
        probe_set: Whole photos, with their backgrounds.
        classifier: A function from a list of images to a row of class scores for each.
        detector: A face detector, which separates the face from the background.
        *args: Optionally, the attribute.
        **kwargs: The marker's arguments, such as `share` and `images`.

    Raises:
        AssertionError: If the gate does not pass.
    """
    __tracebackhide__ = True
    assert_gate(BACKGROUND, [probe_set, classifier, detector], args, kwargs)


class BackgroundEvaluator(GateEvaluator):
    def __init__(
        self,
        request: GateRequest,
        context: GateContext,
        probe_set: ProbeSet,
        classifier: Any,
        detector: Any,
    ) -> None:
        super().__init__(request, context)
        reliance = measure_background_reliance(
            *(probe_set, classifier, detector, request.attribute),
            **request.options,
            seed=self.settings.seed,
            engine=context.engine,
        )
        name = getattr(classifier, "name", None)
        model = ModelInfo(name if isinstance(name, str) else get_callable_name(classifier))
        self.index = index = reliance.index
        self.undetected_keys = reliance.undetected_keys
        index.provenance = replace(index.provenance, embedder=model, detector=reliance.detector)
        names = dict(zip(index.group_labels, index.group_names, strict=True))
        self._reliance = replace(
            reliance,
            by_group={names[label]: share for label, share in reliance.by_group.items()},
            counts={names[label]: counts for label, counts in reliance.counts.items()},
        )
        self.add_checks(*reliance.checks)

    def compute_metric(self, metric: str, limit: float) -> MetricResult | None:
        reliance, by_group = self._reliance, self._reliance.by_group
        if reliance.share is None or (chance := reliance.chance) is None:
            return None
        sizes = {name: counts.kept for name, counts in reliance.counts.items()}
        details = [
            f"explained {sum(sizes.values()):,} images of {reliance.identity_count:,} people"
        ]
        if top := [f"{name} {by_group[name].estimate:.3f}" for name in rank_groups(by_group)[:2]]:
            details.insert(0, f"most reliant: {', '.join(top)}")
        caveat = "the limit is above chance, so a classifier that looked everywhere would pass too"
        return MetricResult(
            reliance.share,
            by_group,
            sizes,
            worst_group="",
            identity_count=reliance.identity_count,
            sample_scope="in the sample (images=)",
            reference=f"the background is {chance:.3f} of the image, which chance would give",
            details=details,
            caveats=[caveat] if limit >= chance else [],
        )

    def record_metrics(self, stored: BaselineEntry | None) -> dict[str, RecordedMetric]:
        if (share := self._reliance.share) is None:
            return {}
        by_group = {name: record_estimate(x) for name, x in self._reliance.by_group.items()}
        return {"share": RecordedMetric(record_estimate(share), by_group)}

    def get_measurement_fields(self) -> dict[str, Any]:
        reliance, metrics = self._reliance, None
        if reliance.share and reliance.chance is not None and reliance.fit is not None:
            metrics = BackgroundMetrics(
                reliance.share, reliance.chance, reliance.fit, reliance.samples, reliance.by_group
            )
        rejected_count = sum(counts.tried - counts.kept for counts in reliance.counts.values())
        return {
            "embeddings": hash_json(repr(metrics), self.get_model_name("share"))[:12],
            "groups": reliance.counts,
            "left_out": ExcludedCounts(self.index.unlabelled_count, rejected_count, 0),
            "reliance": metrics,
        }
