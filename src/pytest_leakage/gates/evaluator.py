"""The steps that all gates share: check the pipeline, measure once, and apply each limit."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from pytest_leakage.config.request import Defaults, GateRequest, validate_threshold
from pytest_leakage.config.specs import CHECK_NAMES, METRICS, PresetSpec, Requirement
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.provenance import apply_waivers
from pytest_leakage.errors import LeakageError, UsageError
from pytest_leakage.gates.baseline import Baseline, BaselineEntry, BaselineUpdate
from pytest_leakage.gates.regression import RegressionCheck
from pytest_leakage.gates.verdicts import MetricResult, apply_limit
from pytest_leakage.metrics.comparators import Comparator
from pytest_leakage.metrics.data_checks import are_most_items_rejected, check_embeddings
from pytest_leakage.metrics.keep_rates import measure_keep_rates, record_keep_rates
from pytest_leakage.pipeline.engine import Engine
from pytest_leakage.results import (
    ExcludedCounts,
    GroupCounts,
    KeepRates,
    LimitResult,
    MeasuredModel,
    Measurement,
    PipelineCheck,
    ProbeSetInfo,
    RequirementResult,
    StandardEvidence,
    Timings,
)
from pytest_leakage.stats.changes import RecordedMetric, assign_blocks
from pytest_leakage.stats.group_index import EmbeddingGroupIndex, GroupIndex
from pytest_leakage.utils.files import hash_bytes, hash_json

if TYPE_CHECKING:
    from pytest_leakage.gates.error_export import ErrorExporter
    from pytest_leakage.gates.explainer import AttackerExplainer

NOTABLE_KEEP_RATE = 0.9


@dataclass(frozen=True)
class GateSettings:
    """The validated values that gates read. The defaults apply outside pytest."""

    defaults: Defaults = field(default_factory=Defaults)
    seed: int = 0
    map_method: str = "pca"
    added_attackers: Mapping[str, Any] = field(default_factory=dict)
    min_per_group: int = 200
    allow_inconclusive: bool = False
    is_updating_baseline: bool = False
    failure_footer: str | None = None


@dataclass(frozen=True)
class GateContext:
    """The services that gates use."""

    settings: GateSettings = field(default_factory=GateSettings)
    engine: Engine = field(default_factory=Engine)
    baseline: Baseline | None = None
    explainer: AttackerExplainer | None = None
    error_exporter: ErrorExporter | None = None


class GateEvaluator(ABC):
    """A subclass's constructor also takes its gate's data, which it checks and measures."""

    index: GroupIndex

    def __init__(self, request: GateRequest, context: GateContext) -> None:
        self.request, self.context, self.settings = request, context, context.settings
        self.pipeline_checks: list[PipelineCheck] = []
        self.baseline_update: BaselineUpdate | None = None
        self.regression: RegressionCheck | None = None
        self._start_time = perf_counter()

    @abstractmethod
    def compute_metric(self, metric: str, limit: float) -> MetricResult | None:
        """Return None if a failed check prevented the measurement."""

    @abstractmethod
    def get_measurement_fields(self) -> dict[str, Any]:
        """Return the gate's own fields of `Measurement`: at least `embeddings` and its section."""

    @abstractmethod
    def record_metrics(self, stored: BaselineEntry | None) -> dict[str, RecordedMetric]:
        """Return the measured metrics for the baseline, in a form comparable with `stored`."""

    def get_baseline_key_fields(self) -> tuple[str, dict[str, Any]]:
        """Return the digest of the data, and the options, that two entries must share."""
        return self.index.digest, self.request.options

    @property
    def failed_checks(self) -> list[PipelineCheck]:
        """The failed checks that prevent a measurement: all except `failed_kept_check`."""
        failed = (check for check in self.pipeline_checks if check.status == "failed")
        return [check for check in failed if check is not self.failed_kept_check]

    @property
    def failed_kept_check(self) -> PipelineCheck | None:
        """The check `enough_kept`, if it failed. A breach among the kept items remains valid."""
        failed = (check for check in self.pipeline_checks if check.status == "failed")
        return next((check for check in failed if check.name == "enough_kept"), None)

    def add_checks(self, *checks: PipelineCheck) -> None:
        self.pipeline_checks += apply_waivers(checks, self.request.waivers)
        self.pipeline_checks.sort(key=lambda check: CHECK_NAMES.index(check.name))

    def require_valid_metrics[Metrics](
        self, metrics: Metrics | None, ignored_check: str | None = None
    ) -> Metrics:
        checks = [check for check in self.failed_checks if check.name != ignored_check]
        if (kept_check := self.failed_kept_check) and are_most_items_rejected(kept_check):
            checks.insert(0, kept_check)
        if metrics is None or checks:
            raise LeakageError("\n".join(map(str, checks)), self.index.describe_aliases())
        return self.index.restore_labels(metrics)

    def evaluate_limits(self, test: str, subject: int) -> list[LimitResult]:
        """Return a result per limit. `test` and `subject` identify the data in the baseline."""
        baseline, is_updating = self.context.baseline, self.settings.is_updating_baseline
        if not self.index.provenance.early_stop:
            entry = self._create_baseline_entry(test, subject)
            names = dict(zip(self.index.group_labels, self.index.group_names, strict=True))
            self.regression = RegressionCheck(
                baseline, entry, names, self.request.limits, self.record_metrics, is_updating
            )
        results = [self.evaluate_limit(*limit) for limit in self.request.limits.items()]
        is_valid = not (self.failed_checks or any(map(self.get_blocking_kept_check, results)))
        if self.regression and is_valid:
            self.baseline_update = self.regression.update
        return results

    def evaluate_limit(self, metric: str, limit: float) -> LimitResult:
        result = self.create_invalid_result(metric, limit)
        if measured := self.compute_metric(metric, limit):
            if not METRICS[metric].recorded_metric:
                apply_limit(result, measured, self.settings.allow_inconclusive)
            elif self.regression:
                self.regression.apply_limit(result, measured)
        return self.apply_failed_checks(result)

    def create_invalid_result(self, metric: str, limit: float) -> LimitResult:
        attribute, model = self.index.attribute, self.get_model_name(metric)
        is_floor = METRICS[metric].is_floor
        return LimitResult(metric, attribute, model, limit, "invalid", "", is_floor=is_floor)

    def get_model_name(self, metric: str) -> str:
        return self.index.provenance.embedder.name

    def get_invalidating_checks(self, result: LimitResult) -> list[PipelineCheck]:
        return self.failed_checks

    def get_blocking_kept_check(self, result: LimitResult) -> PipelineCheck | None:
        """Return the check `enough_kept`, if it prevents `result` from passing."""
        return self.failed_kept_check

    def count_duplicates(self) -> int:
        """Count the kept items that were excluded as duplicates."""
        return 0

    def apply_failed_checks(self, result: LimitResult) -> LimitResult:
        checks = self.get_invalidating_checks(result)
        if kept_check := self.get_blocking_kept_check(result):
            # Rates that differ by group are a finding about the model. Equal ones suggest a defect.
            is_defect = are_most_items_rejected(kept_check) and not kept_check.values.get("gap_low")
            if result.verdict == "fail" and not checks:
                return replace(result, details=[*result.details, str(kept_check)])
            if not (checks or is_defect or result.verdict == "invalid"):
                return _prevent_pass(result, kept_check)
            checks = [kept_check, *checks]
        if not checks:
            return result
        return replace(
            result,
            verdict="invalid",
            headline=f"the measurement of {result.attribute} with {result.model} cannot be trusted",
            details=list(map(str, checks)),
            caveats=[],
            more_people=None,
            more_pairs=None,
            tolerated=False,
        )

    def create_measurement(self) -> Measurement:
        index, provenance = self.index, self.index.provenance
        tried, kept = index.count_items(), index.count_items(index.kept_mask)
        identities = index.count_identities()
        unlabelled_count, rejected_count = index.unlabelled_count, int((~index.kept_mask).sum())
        measurement = Measurement(
            attribute=index.attribute,
            embeddings="",
            model=MeasuredModel(**vars(provenance.embedder), dimensions=0),
            detector=provenance.detector,
            probe_set=ProbeSetInfo(
                **vars(provenance.source),
                digest=index.digest,
                items=len(index.rows) + unlabelled_count,
                has_identity=index.has_identity,
            ),
            groups={name: GroupCounts(tried[name], kept[name], identities[name]) for name in tried},
            left_out=ExcludedCounts(unlabelled_count, rejected_count, self.count_duplicates()),
            pipeline_checks=self.pipeline_checks,
            waivers=sorted(set(self.request.waivers)),
            keep_rates=None,
            leakage=None,
            baseline=self.regression.get_stored_aucs() if self.regression else None,
            changes=(self.regression and self.regression.comparison) or UNSET,
            standard=self._evaluate_preset(self.request.preset) if self.request.preset else UNSET,
            seed=self.settings.seed,
            timings=Timings(
                provenance.seconds, provenance.embedded_count, perf_counter() - self._start_time
            ),
        )
        # After the timings, which must exclude an attacker's explanation.
        return replace(measurement, **self.get_measurement_fields())

    def _evaluate_preset(self, preset: PresetSpec) -> StandardEvidence:
        """Judge every requirement, also those that the gate overrides."""
        limits, options = self.request.limits, self.request.options

        def evaluate_requirement(requirement: Requirement) -> RequirementResult:
            result, note = self.evaluate_limit(requirement.metric, requirement.limit), ""
            if requirement.operating_point in options:
                note = f"this rate was set by {requirement.operating_point}, from the same data"
            if limits.get(requirement.metric) != requirement.limit:
                names = [x for x in (requirement.metric, requirement.overridden_by) if x in limits]
                note = f"the gate has {names[0]}={limits[names[0]]:g} instead" if names else note
            values: list[Any] = [result.estimate, result.low, result.high]
            estimate, low, high = values if result.has_estimate else [None] * 3
            verdict, digits = result.verdict, result.digits
            return RequirementResult(
                requirement.metric, requirement.limit, verdict, estimate, low, high, digits, note
            )

        points = [name for name in self.request.spec.operating_points if name in options]
        return StandardEvidence(
            preset.title,
            ", ".join(f"{name}={options[name]:g}" for name in points),
            list(map(evaluate_requirement, preset.requirements)),
            list(preset.unmeasured),
        )

    def _create_baseline_entry(self, test: str, subject: int) -> BaselineEntry:
        provenance, (digest, options) = self.index.provenance, self.get_baseline_key_fields()
        models = {"model": provenance.embedder, "detector": provenance.detector}
        return BaselineEntry(
            test=test,
            gate=self.request.spec.key,
            attribute=self.index.attribute,
            subject=subject,
            options=options,
            probe_set=digest,
            seed=self.settings.seed,
            models={role: model for role, model in models.items() if model},
        )


def _prevent_pass(result: LimitResult, check: PipelineCheck) -> LimitResult:
    """Return an inconclusive result that `leakage_inconclusive` does not tolerate."""
    # The last line gives `more_people`, but no number of people can decide this result.
    details = result.details[:-1] if result.more_people or result.more_pairs else result.details
    return replace(
        result,
        verdict="inconclusive",
        headline=f"too many items are missing to decide {result.metric} of {result.attribute}",
        details=[*details, str(check)],
        more_people=None,
        more_pairs=None,
        tolerated=False,
    )


class EmbeddingEvaluator(GateEvaluator):
    """The base of the gates on embeddings: it checks the vectors and measures the keep rates."""

    index: EmbeddingGroupIndex

    def __init__(
        self, request: GateRequest, context: GateContext, embeddings: Any, uses_vectors: bool
    ) -> None:
        super().__init__(request, context)
        if not isinstance(embeddings, Embeddings):
            raise UsageError(
                f"embeddings must be Embeddings(vectors, labels), not {type(embeddings).__name__}."
            )
        self.index = index = EmbeddingGroupIndex(embeddings, request.attribute)
        self.comparator = Comparator(request.comparator)
        validate_threshold(request)
        self.add_checks(*check_embeddings(index, uses_vectors, self.settings.seed))
        self.keep_rates: KeepRates | None = None
        if embeddings.kept is not None and len(index.group_names) > 1:
            self.keep_rates = measure_keep_rates(
                index.kept_mask, index.groups, index.identity_ids, index.group_names
            )

    def get_baseline_key_fields(self) -> tuple[str, dict[str, Any]]:
        digest, options = super().get_baseline_key_fields()
        if not self.request.spec.uses_comparator:
            return digest, options
        if (roles := self.index.reference_mask) is not None:
            digest = hash_json(digest, hash_bytes(roles))
        return digest, options | self.comparator.baseline_options

    def record_metrics(self, stored: BaselineEntry | None) -> dict[str, RecordedMetric]:
        if not self.keep_rates:
            return {}
        index, blocks = self.index, assign_blocks(self.index.assign_ranks(self.settings.seed))
        labels = index.groups, index.identity_ids, index.group_names
        return {"keep_rate": record_keep_rates(index.kept_mask, *labels, blocks)}

    def list_rejection_caveats(self) -> list[str]:
        """State the lowest keep rate, if it is under `NOTABLE_KEEP_RATE`."""
        tried, kept = self.index.count_items(), self.index.count_items(self.index.kept_mask)
        name = min(tried, key=lambda name: kept[name] / tried[name])
        caveat = (
            f"rejected items are not measured, and only {kept[name]:,} of {tried[name]:,} were "
            f"kept of {name}. Gate that with min_keep_rate"
        )
        return [caveat] if kept[name] < NOTABLE_KEEP_RATE * tried[name] else []

    def count_duplicates(self) -> int:
        return int(self.index.kept_mask.sum()) - len(self.index.measured_indices)

    def get_measurement_fields(self) -> dict[str, Any]:
        vectors, model = self.index.embeddings.vectors, self.index.provenance.embedder
        return {
            "embeddings": hash_bytes(vectors)[:12],
            "model": MeasuredModel(**vars(model), dimensions=vectors.shape[1]),
            "keep_rates": self.keep_rates,
        }
