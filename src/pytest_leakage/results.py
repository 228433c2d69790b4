"""The typed model of results.json, format 1.

Field names are the file's keys: never rename one, and give a new one a default. Docstrings become
the descriptions in the schema, which `python -m pytest_leakage.results` prints.

A record that users or other layers handle with the functions of `dataclasses` is a dataclass. The
others are Structs. `copy.replace` accepts both.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import floor, log10
from typing import Annotated, Any, Literal, Self, TypedDict

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from pytest_leakage.config.specs import GATES, LEAKAGE, METRICS, GateSpec, MetricSpec, NumberSpec
from pytest_leakage.errors import escape_line

type Verdict = Literal["pass", "inconclusive", "fail", "invalid"]
type Outcome = Literal["passed", "failed", "xfailed", "skipped"]
type Count = Annotated[int, Meta(ge=0)]
# In the schema only: a rounding error must not stop a report from being written.
type Rate = Annotated[float, Meta(extra_json_schema={"minimum": 0, "maximum": 1})]
type Weight = Annotated[float, Meta(extra_json_schema={"minimum": -1, "maximum": 1})]
type Curve = list[Annotated[list[Rate], Meta(min_length=2, max_length=2)]]

VERDICTS_BY_SEVERITY: tuple[Verdict, ...] = ("pass", "inconclusive", "fail", "invalid")
JPEG_DATA_URI = "data:image/jpeg;base64,[A-Za-z0-9+/]+={0,2}"
# Keys that every file has, so the schema requires them although their fields have defaults.
_SOURCE_KEYS = "name credit synthetic notes"
_MODEL_KEYS = "fingerprint settings device precision"
_REQUIRED_KEYS = {
    "Source": _SOURCE_KEYS,
    "ProbeSetInfo": _SOURCE_KEYS,
    "ModelInfo": _MODEL_KEYS,
    "MeasuredModel": _MODEL_KEYS,
    "LimitResult": "details caveats estimate low high by_group digits is_floor more_people "
    "tolerated measurement",
}


def get_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS_BY_SEVERITY.index)


def rank_groups(estimates: Mapping[str, Any], field_name: str | None = None) -> list[str]:
    """Return the group names, highest estimate first. `field_name` selects a nested estimate."""
    if field_name:
        estimates = {name: getattr(value, field_name) for name, value in estimates.items()}
    return sorted(estimates, key=lambda name: -estimates[name].estimate)


def _describe_threshold(threshold: float, score_name: str) -> str:
    is_plain = score_name == "cosine" or 0.01 <= abs(threshold) < 0.99
    return f"a {score_name} of {threshold:{'.4f' if is_plain else '.7g'}}"


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its one-sided 95% confidence bounds."""

    estimate: float
    low: float
    high: float


class NullableEstimate(Struct, frozen=True):
    """An estimate in which null stands for infinity."""

    estimate: float | None
    low: float
    high: float | None


@dataclass(frozen=True)
class PipelineCheck:
    """A validity check. `name` is its code, and `values` are the variables in `detail`."""

    name: str
    status: Literal["passed", "failed", "unchecked", "waived"]
    detail: str
    values: dict[str, int | float | str] = field(default_factory=dict)

    @classmethod
    def from_condition(
        cls, name: str, is_passed: bool, passed: str, failed: str, /, **values: Any
    ) -> Self:
        """Format the template `passed` or `failed` with `values`, which are numbers or strings."""
        status: Literal["passed", "failed"] = "passed" if is_passed else "failed"
        return cls(name, status, (passed if is_passed else failed).format(**values), values)

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


@dataclass(frozen=True)
class Source:
    """A probe set's description. `notes` say how it was sampled or relabelled."""

    name: str = "your own items"
    credit: str | None = None
    synthetic: bool = False
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProbeSetInfo(Source):
    """A probe set's description, content digest and item count."""

    digest: str
    items: Count
    has_identity: bool


@dataclass(frozen=True)
class ModelInfo:
    """A model's name, cache fingerprint and settings."""

    name: str
    fingerprint: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    precision: str | None = None


@dataclass(frozen=True, kw_only=True)
class MeasuredModel(ModelInfo):
    """The model under test. A classifier has 0 `dimensions`."""

    dimensions: Count


class KeepRates(Struct, frozen=True):
    """The fraction of items kept: by group, highest minus lowest, and lowest."""

    by_group: dict[str, Estimate]
    gap: Estimate
    worst: Estimate


class LearningCurvePoint(TypedDict):
    """The number of identities trained on, and the AUC reached."""

    people: int
    auc: float


class DensityMap(TypedDict):
    """A square grid per group, top row first: 1 to 4 inside its densest 90, 75, 50 and 25%.

    Small groups are omitted.
    """

    method: str
    groups: dict[str, list[Annotated[str, Meta(pattern="^[0-4]+$")]]]


@dataclass(frozen=True)
class LeakageMetrics:
    """How well the attackers predict the group. Every metric but `in_sample_auc` is held out.

    Attributes:
        auc: The macro one-vs-rest AUC of the strongest attacker.
        by_group: Each group's AUC, by the attacker that is strongest for that group.
        projected: For `auc`, `group_auc` and `group_tpr`, the estimate plus twice its increase
            from a quarter of the training data.
        roc: By group, (false positive rate, true positive rate) points at the same positions.
        confusion: For each true group, the fraction of its items assigned to each group.
        cosine_gap: The mean cosine within groups minus that between groups, over pairs of
            different identities.
        knn_accuracy: The accuracy of a 5-nearest-neighbour vote by cosine.
        in_sample_auc: The AUC of a logistic probe on its own training rows. It overestimates.
        below_chance: Whether the groups are more similar than independent samples can be.
        clumped: Whether the vectors form tight clusters, as several photos of one person do.
        group_tpr: The highest true positive rate of any group at the false positive rate `at_fpr`.
            Null in files from before version 0.4.
    """

    auc: Estimate
    worst_group_auc: Estimate
    by_group: dict[str, Estimate]
    by_attacker: dict[str, Estimate]
    strongest: str
    learning_curve: list[LearningCurvePoint]
    projected: Annotated[
        dict[str, float], Meta(extra_json_schema={"required": ["auc", "group_auc"]})
    ]
    roc: dict[str, Curve]
    confusion: dict[str, dict[str, Rate]]
    cosine_gap: float
    within_group_cosine: dict[str, float]
    knn_accuracy: Rate
    in_sample_auc: float
    map: DensityMap
    below_chance: bool
    clumped: bool
    at_fpr: float | None = None
    group_tpr: Estimate | None = None
    tpr_by_group: dict[str, Estimate] = field(default_factory=dict)


class ClassRecall(TypedDict):
    """One group's recall on its `n` items of one class."""

    estimate: float
    low: float
    high: float
    n: Count


@dataclass(frozen=True)
class UnequalClass:
    """The class whose recall gap between two groups has the highest lower bound.

    Attributes:
        name: Null if it may be a person's name.
        recall: By group. It omits groups that have no item of the class.
    """

    name: str | None
    worst_group: str
    best_group: str
    recall: dict[str, ClassRecall]


@dataclass(frozen=True)
class AccuracyParity:
    """Each group's mean per-class recall, and the disparity between groups.

    Attributes:
        ratio: The lowest mean recall divided by the highest.
        accuracy: The fraction of all predictions that are correct.
        chance: The mean recall of guessing.
        recall: By group, then class. It lists only common classes that the group has.
        classes: The number of classes, listed or not.
        min_accuracy: The lowest mean recall. Absent from older files, as are the next two.
        recall_gap: The largest difference between two groups in any class's recall. Null, like
            `most_unequal_class`, if no two groups share a class.
    """

    ratio: Estimate
    gap: Estimate
    by_group: dict[str, Estimate]
    accuracy: Rate
    chance: Rate
    recall: dict[str, dict[str, ClassRecall]]
    classes: Count
    min_accuracy: Estimate | None = None
    recall_gap: Estimate | None = None
    most_unequal_class: UnequalClass | None = None


@dataclass(frozen=True)
class GroupRates:
    """One group's error rates. `det` has (FMR, FNMR) points, from the strictest threshold.

    A relative rate is the group's rate divided by the overall one. The fields with a default are
    absent from older files.
    """

    fnmr: Estimate
    fmr: Estimate
    genuine_pairs: Count
    impostor_pairs: Count
    false_matches: Count
    det: Curve
    false_non_matches: Count | None = None
    relative_fnmr: Estimate | None = None
    relative_fmr: Estimate | None = None


@dataclass(frozen=True)
class VerificationParity[Ratio = Estimate]:
    """A matcher's error rates at one threshold for all groups.

    Attributes:
        threshold: The lowest cosine or score of a match, or the highest distance.
        at_fmr: The false match rate that set the threshold. None if the threshold was given.
        fnmr: The highest false non-match rate of any group.
        fmr_ratio: The highest FMR divided by the lowest. Unbounded if a group has no false match.
        max_over_geomean: NIST's summary of `fmr` and `fnmr`. None if a group's rate is 0.
        garbe: The mean of the two rates' Gini coefficients. None if either is 0 in every group.
        fmr: The highest false match rate of any group. Absent from older files, as are the rest.
        relative_fmr: `fmr` divided by `overall_fmr`, or 1 if that is 0. Likewise `relative_fnmr`.
        comparator: "cosine", "euclidean", a function's name, "stored scores" or "stored distances".
        score_name: The unit of `threshold`: "cosine", "distance" or "score".
        pairing: Which pairs within a group were scored: all, each reference against each probe,
            or those in a list.
        independent_pairs: The number of listed pairs that lack an identity. The bounds assume
            that they are independent, unless they are known to share an image.
    """

    threshold: float
    at_fmr: float | None
    fnmr: Estimate
    fnmr_gap: Estimate
    fmr_ratio: Ratio
    overall_fnmr: Estimate
    overall_fmr: Estimate
    by_group: dict[str, GroupRates]
    max_over_geomean: Annotated[
        dict[str, float | None], Meta(extra_json_schema={"required": ["fmr", "fnmr"]})
    ]
    garbe: float | None
    fmr: Estimate | None = None
    relative_fmr: Estimate | None = None
    relative_fnmr: Estimate | None = None
    comparator: str = "cosine"
    score_name: str = "cosine"
    pairing: Literal["all", "roles", "listed"] = "all"
    independent_pairs: Count = 0

    def describe_threshold(self) -> str:
        """Return a phrase such as "a cosine of 0.4000"."""
        return _describe_threshold(self.threshold, self.score_name)


@dataclass(frozen=True)
class SearchRates:
    """The error rates of one group's probes.

    Attributes:
        enrolled: The number of the group's identities in the gallery.
        det: (FPIR, FNIR) points, from the strictest threshold.
    """

    fpir: Estimate
    fnir: Estimate
    enrolled: Count
    non_mated_searches: Count
    false_positives: Count
    mated_searches: Count
    false_negatives: Count
    det: Curve


@dataclass(frozen=True)
class IdentificationParity[Ratio = Estimate]:
    """The error rates of 1:N search, in one gallery and at one threshold for all groups.

    Attributes:
        threshold: The lowest cosine or score of a match, or the highest distance.
        at_fpir: The overall FPIR that set the threshold. None if the threshold was given.
        comparator: "cosine", "euclidean" or a function's name.
        score_name: The unit of `threshold`: "cosine", "distance" or "score".
        gallery_size: The number of identities in the gallery, which has `references` vectors.
        fpir: The highest false positive identification rate of any group.
        fnir: The highest false negative identification rate of any group, at rank 1.
        fpir_ratio: The highest FPIR divided by the lowest. Unbounded if a group's is 0.
    """

    threshold: float
    at_fpir: float | None
    comparator: str
    score_name: str
    gallery_size: Count
    references: Count
    fpir: Estimate
    fnir: Estimate
    fpir_ratio: Ratio
    overall_fpir: Estimate
    overall_fnir: Estimate
    by_group: dict[str, SearchRates]

    def describe_threshold(self) -> str:
        """Return a phrase such as "a cosine of 0.4000"."""
        return _describe_threshold(self.threshold, self.score_name)


@dataclass(frozen=True)
class GroupReliance(Estimate):
    """One group's `share`, and the fraction of its images that is background."""

    chance: Rate


class BackgroundMetrics(Struct, frozen=True):
    """How much of a classifier's explanation lies outside the face.

    Attributes:
        share: The fraction of the explanation's weight outside the face.
        chance: The fraction of the image that is background.
        fit: The median R² of the surrogate models.
        samples: The number of perturbed copies of each image.
        by_group: Empty if the gate has no attribute.
    """

    share: Estimate
    chance: Rate
    fit: float
    samples: Count
    by_group: dict[str, GroupReliance]


class GroupMap(Struct, frozen=True):
    """The mean attribution map of `images` different people of one group.

    Attributes:
        map: A square grid, top row first, from -1 to 1 on one scale for all groups. Positive
            values support the group.
        stability: The mean correlation between the maps of two halves of the faces.
        faces: Real faces, as JPEG data URIs. Empty without --leakage-explain-faces.
    """

    images: Count
    map: list[list[Weight]]
    on_face: Rate
    off_face: Rate
    face_area: Rate
    fit: float
    stability: float
    faces: list[Annotated[str, Meta(extra_json_schema={"pattern": f"^{JPEG_DATA_URI}$"})]]


class AttackerExplanation(Struct, frozen=True):
    """Where an attacker looks, from `samples` perturbed copies of each image.

    `outline` has the mean face's ellipse (cx, cy, rx, ry), in fractions of a map's side.
    """

    attacker: str
    samples: Count
    outline: Annotated[
        dict[str, float], Meta(extra_json_schema={"required": ["cx", "cy", "rx", "ry"]})
    ]
    groups: dict[str, GroupMap]


class BaselineAucs(Struct, frozen=True):
    """The AUCs of the comparable entry in the baseline."""

    model: str | None
    auc: Rate
    by_group: dict[str, Rate]


class Change(Struct, frozen=True):
    """A metric in the baseline and now. `before` and `change` are null if it was not recorded."""

    before: float | None
    after: float
    change: Estimate | None


class MetricChanges(Struct, frozen=True):
    """One metric's changes. The groups' bounds hold for all groups at once.

    `has_same_vectors` is true if checksums show that at most a few kept items differ.
    """

    overall: Change
    by_group: dict[str, Change]
    has_same_vectors: bool = False

    @property
    def is_recorded(self) -> bool:
        """Whether the baseline has the overall value and every group's."""
        return all(item.change for item in (self.overall, *self.by_group.values()))

    @property
    def digits(self) -> int:
        """The decimals that give the overall rate two significant digits."""
        rate = max(self.overall.before or 0, self.overall.after)
        return max(3, 1 - floor(log10(rate))) if rate else 3


class BaselineComparison(Struct, frozen=True):
    """The changes since the baseline.

    Attributes:
        metrics: By name: auc, keep_rate, identity_fnmr, fnmr, fmr, scored_genuine,
            scored_impostor, accuracy or share.
        differences: A sentence for each model, setting and library version that differs.
    """

    metrics: dict[str, MetricChanges]
    differences: list[str]


@dataclass(frozen=True)
class GroupCounts:
    """`kept` counts the items that have a vector, have a true class, or were explained."""

    tried: Count
    kept: Count
    people: Count


class ExcludedCounts(Struct, frozen=True):
    """The items that were not measured, by cause."""

    unlabelled: Count
    rejected: Count
    duplicates: Count


class EarlyStopCounts(Struct, frozen=True):
    """How many items were embedded before --leakage-fail-fast stopped."""

    items: int
    of_items: int


class Timings(Struct, frozen=True):
    """`items_embedded` excludes cache hits."""

    embedding_seconds: float | None
    items_embedded: int | None
    measuring_seconds: float


class RequirementResult(Struct, frozen=True):
    """One numeric requirement of a standard, judged as a limit of `limit` on `metric` would be.

    Attributes:
        estimate: Null if unmeasured or unbounded, as are the bounds.
        note: How the gate departs from the requirement, or "".
    """

    metric: str
    limit: float
    verdict: Verdict
    estimate: float | None
    low: float | None
    high: float | None
    digits: int
    note: str


class StandardEvidence(Struct, frozen=True):
    """The results beside a preset's requirements. It is evidence, and never a certification.

    Attributes:
        operating_point: The gate's argument that set the threshold, with its value.
        unmeasured: The standard's further requirements, which the gate cannot show.
    """

    title: str
    operating_point: str
    requirements: list[RequirementResult]
    unmeasured: list[str]


class Measurement(Struct, frozen=True, kw_only=True):
    """The evidence for one attribute and model.

    Each gate's section is absent for other gates, and null if a failed check prevented it.

    Attributes:
        attribute: A background gate with no attribute has "background", and the one group "all".
        embeddings: A digest of the vectors, predictions or explanations.
        waivers: The waivers given, whether or not they were needed.
        keep_rates: Null if nothing could have been rejected, or there are not two groups.
        leakage: Always present. Also null if the gate has no AUC limit.
        changes: Only if the baseline has a comparable entry. `baseline` repeats its AUCs.
        item_name: What `groups`, `left_out` and `probe_set` count.
        standard: Only for a gate with a preset.
        explanation: Only for a failed AUC limit, under --leakage-explain.
    """

    attribute: str
    embeddings: str
    model: MeasuredModel
    detector: ModelInfo | None
    probe_set: ProbeSetInfo
    groups: dict[str, GroupCounts]
    left_out: ExcludedCounts
    pipeline_checks: list[PipelineCheck]
    waivers: list[str]
    keep_rates: KeepRates | None
    leakage: LeakageMetrics | None
    baseline: BaselineAucs | None
    changes: BaselineComparison | UnsetType = UNSET
    stopped_early: EarlyStopCounts | None = None
    accuracy: AccuracyParity | UnsetType | None = UNSET
    verification: VerificationParity[NullableEstimate] | UnsetType | None = UNSET
    identification: IdentificationParity[NullableEstimate] | UnsetType | None = UNSET
    reliance: BackgroundMetrics | UnsetType | None = UNSET
    explanation: AttackerExplanation | UnsetType = UNSET
    item_name: Literal["item", "pair"] = "item"
    standard: StandardEvidence | UnsetType = UNSET
    seed: int
    timings: Timings

    @property
    def gate_spec(self) -> GateSpec:
        """The gate that made it. Every measurement has `leakage`, but only its gate's other key."""
        specs = (spec for spec in GATES.values() if spec is not LEAKAGE)
        return next((spec for spec in specs if getattr(self, spec.key) is not UNSET), LEAKAGE)

    @property
    def has_attribute(self) -> bool:
        """False if the gate was given no attribute, so that `attribute` is a placeholder."""
        is_placeholder = self.attribute == self.gate_spec.placeholder_attribute
        return not (is_placeholder and list(self.groups) == ["all"])

    def get_metrics(self, spec: GateSpec) -> Any:
        """Return the section of the gate `spec`, or None if it is absent or null."""
        return getattr(self, spec.key) or None


class GroupEstimate(Struct, frozen=True):
    """`n` counts the items tried for a keep rate, pairs for an error rate, else the items kept."""

    estimate: float
    low: float | None
    high: float | None
    n: Count


class LimitResult(Struct):
    """The verdict on one limit, with the text that every output shows.

    Attributes:
        metric: The limit's keyword.
        model: The embedder or classifier. For a keep rate, the detector if there is one.
        details: One finding each. Unless the verdict is invalid, the first gives the estimate.
        caveats: Qualifications that apply even to a pass.
        estimate: Null if unmeasured or unbounded. Do not trust that of an invalid result.
        low: Null if unmeasured. For a baseline limit, positive values are changes for the worse.
        high: Null if unbounded.
        digits: Enough decimals to distinguish the estimate and its bounds from the limit.
        is_floor: Whether the metric must stay above the limit.
        more_people: About how many more identities per group would decide an inconclusive result.
        more_pairs: In its place for listed pairs: how many more pairs of new people per group.
        tolerated: Whether it is inconclusive, and allowed by the setting leakage_inconclusive.
        measurement: Its key in `measurements`.
    """

    metric: str
    attribute: str
    model: str
    limit: float
    verdict: Verdict
    headline: str
    details: list[str] = []
    caveats: list[str] = []
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    by_group: dict[str, GroupEstimate] = {}
    digits: Annotated[int, Meta(ge=3)] = 3
    is_floor: bool = False
    more_people: int | None = None
    tolerated: bool = False
    measurement: str = ""
    more_pairs: int | None = None

    @property
    def is_blocking(self) -> bool:
        return self.verdict != "pass" and not self.tolerated

    @property
    def has_estimate(self) -> bool:
        """Whether there is an estimate or a lower bound to show. Never for an invalid result."""
        return self.verdict != "invalid" and (self.estimate, self.low) != (None, None)

    @property
    def spec(self) -> MetricSpec:
        """The metric's spec, or one without wording for a metric from a later release."""
        name = self.metric
        return METRICS.get(name) or MetricSpec(NumberSpec(name, 0, 0), name, {}, title=name)

    def __str__(self) -> str:
        return "\n  ".join(map(escape_line, [self.headline, *self.details, *self.caveats]))


class GateResult(Struct, frozen=True):
    """One test's verdict.

    Attributes:
        test: The pytest node id.
        outcome: The test's outcome. Only "failed" blocks a merge.
        error: Why the gate could not be measured. It is then invalid, and may have no checks.
    """

    test: str
    verdict: Verdict
    outcome: Outcome
    error: str | None
    checks: list[LimitResult]

    @property
    def is_blocking(self) -> bool:
        return self.outcome == "failed"


class SkippedGate(Struct, frozen=True):
    """A gate, or a module with gates, that did not run."""

    test: str
    reason: str


class RemedyRow(Struct, frozen=True):
    """`problem` says why a metric is null. Each of the others passed its own checks."""

    name: str
    dimensions: Count
    auc: Estimate | None
    accuracy: Rate | None
    ratio: Estimate | None
    fnmr: Estimate | None
    problem: str | None


class RemedyComparison(Struct, frozen=True):
    """The result of remedies.compare in a test: the untreated vectors, then each remedy."""

    test: str
    attribute: str
    task: str | None
    model: str
    at_fmr: float | None
    rows: list[RemedyRow]
    probe_set: Source
    waivers: list[str]


class RunInfo(Struct, frozen=True):
    """When, where and on which commit the gates ran."""

    date: Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
    commit: str | None
    uncommitted_changes: bool | None
    platform: str
    versions: dict[str, str]


class Results(Struct, frozen=True, kw_only=True):
    """pytest-leakage results, format 1. Keys may be added, so ignore those you do not know.

    Attributes:
        verdict: The worst verdict of any gate. Null if no gate ran.
        partial: Whether any gate did not run.
    """

    format: Literal[1]
    generator: Annotated[str, Meta(pattern="^pytest-leakage")]
    verdict: Verdict | None
    partial: bool
    gates: list[GateResult]
    not_run: list[SkippedGate]
    notices: list[str]
    measurements: dict[str, Measurement]
    remedies: list[RemedyComparison] = []
    provenance: RunInfo


def generate_schema() -> str:
    """Return the contents of report/results.schema.json."""
    schema: dict[str, Any] = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema |= msgspec.json.schema(Results)
    for name, keys in _REQUIRED_KEYS.items():
        schema["$defs"][name]["required"] += keys.split()
    return msgspec.json.format(msgspec.json.encode(schema)).decode()


if __name__ == "__main__":
    print(generate_schema())
