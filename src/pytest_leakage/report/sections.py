"""Group the results into the report's sections: evidence, model rankings and remedy columns."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from copy import replace
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from pytest_leakage.config.specs import LEAKAGE, METRICS, GateSpec
from pytest_leakage.report import charts
from pytest_leakage.report.changes import ChangeTable, build_change_tables
from pytest_leakage.report.formatting import choose_digits, format_decimal
from pytest_leakage.report.overview import list_gate_specs, sort_gates
from pytest_leakage.results import (
    Estimate,
    LeakageMetrics,
    LimitResult,
    Measurement,
    PipelineCheck,
    ProbeSetInfo,
    RemedyComparison,
    Results,
    Verdict,
    get_worst_verdict,
)

type Ranking = list[tuple[Section, LimitResult]]

_STATUS_ORDER = ("failed", "waived", "unchecked", "passed")


@dataclass(eq=False)
class Section:
    """The evidence for one model output, attribute, probe set and set of attackers.

    Measurements with a failed check never share a section with valid ones.
    """

    anchor: str
    measurements: dict[str, Measurement]
    """By key. If any of them has leakage metrics, the first one does."""
    checks: list[LimitResult] = field(default_factory=list)
    tests: list[str] = field(default_factory=list)
    qualifier: str = ""
    """Distinguishes it from another section with the same model name."""

    @property
    def primary(self) -> Measurement:
        return next(iter(self.measurements.values()))

    @property
    def model_name(self) -> str:
        return self.primary.model.name

    @property
    def gate_specs(self) -> list[GateSpec]:
        """There are several only if different gate types measured the same vectors."""
        return list_gate_specs(self.measurements.values())

    @property
    def measured_specs(self) -> list[GateSpec]:
        """The gate types that have metrics, which a failed pipeline check may prevent."""
        return list_gate_specs(
            item for item in self.measurements.values() if item.get_metrics(item.gate_spec)
        )

    @property
    def verdict(self) -> Verdict | None:
        return get_worst_verdict(result.verdict for result in self.checks) if self.checks else None

    @property
    def pipeline_checks(self) -> list[PipelineCheck]:
        """Worst first. A check that passed for one gate is omitted if it did not for another."""
        checks = {
            (check.status, str(check)): check
            for measurement in self.measurements.values()
            for check in measurement.pipeline_checks
        }.values()
        non_passing = {check.name for check in checks if check.status != "passed"}
        return sorted(
            (item for item in checks if item.status != "passed" or item.name not in non_passing),
            key=lambda check: _STATUS_ORDER.index(check.status),
        )

    @property
    def is_valid(self) -> bool:
        return _is_valid(self.primary)

    def collect_values(self, field_name: str) -> list[Any]:
        """Return the distinct, non-empty values of a field of the measurements."""
        values = (getattr(measurement, field_name) for measurement in self.measurements.values())
        return deduplicate_values(filter(None, values))

    def list_change_tables(self) -> list[ChangeTable]:
        return deduplicate_values(
            table
            for measurement in self.measurements.values()
            for table in build_change_tables(measurement, self.checks).values()
        )

    def list_differences(self) -> list[str]:
        """Return what differs from the baseline, apart from the metrics."""
        return deduplicate_values(
            x for item in self.collect_values("changes") for x in item.differences
        )

    def list_limits(self, metric: str) -> list[float]:
        return sorted({result.limit for result in self.checks if result.metric == metric})

    def get_digits(self, metrics: Collection[str]) -> int:
        """Return the most decimals that a limit on `metrics` needs, to use in all their panels."""
        results = [result for result in self.checks if result.metric in metrics]
        return max((result.digits for result in results if result.has_estimate), default=3)

    def list_subsections(self, spec: GateSpec) -> list[tuple[Any, Section]]:
        """Return each distinct set of metrics of `spec`, with a section that has only its checks.

        A gate with operating points has one set for each, and each has a separate anchor.
        """
        subsections = []
        for number, metrics in enumerate(self.collect_values(spec.key), 1):
            checks = [
                result
                for result in self.checks
                if self.measurements[result.measurement].get_metrics(spec) == metrics
            ]
            anchor = f"{self.anchor}-{spec.key}-{number}" if spec.operating_points else self.anchor
            subsections.append((metrics, replace(self, anchor=anchor, checks=checks)))
        return subsections

    def get_anchor(self, result: LimitResult, max_subsections: int) -> str:
        """Return the anchor of the subsection of `result`, or of the section if that opens it."""
        spec = self.measurements[result.measurement].gate_spec
        subsections = self.list_subsections(spec) if len(spec.operating_points) > 1 else []
        for index, (_, subsection) in enumerate(subsections[:max_subsections]):
            if result in subsection.checks and self.is_valid and (index or self.primary.leakage):
                return subsection.anchor
        return self.anchor


class RemedyColumn(NamedTuple):
    """One metric of a remedy comparison."""

    title: str
    hint: str
    legend: str
    """A sentence that defines the metric, or "". It may contain the user's text."""
    estimates: list[Estimate | charts.PointEstimate | None]
    """One per row. None if the row's problem prevented the measurement."""
    axis: charts.Axis
    digits: int


def build_sections(results: Results) -> list[Section]:
    """Return the sections in the order of the gates, so the evidence for a failure comes first."""
    checks = [(gate.test, result) for gate in sort_gates(results) for result in gate.checks]
    by_subject: dict[tuple[str | bool, ...], dict[str, Measurement]] = defaultdict(dict)
    for key in [*(result.measurement for _, result in checks), *results.measurements]:
        measurement = results.measurements[key]
        subject = measurement.embeddings, measurement.attribute, measurement.probe_set.digest
        by_subject[*subject, _is_valid(measurement)][key] = measurement

    sections: list[Section] = []
    for measurements in by_subject.values():
        by_attackers: dict[tuple[str, ...], dict[str, Measurement]] = defaultdict(dict)
        for key, measurement in sorted(measurements.items(), key=lambda item: not item[1].leakage):
            attackers = _get_attackers(measurement) or next(iter(by_attackers), ())
            by_attackers[attackers][key] = measurement
        for members in by_attackers.values():
            sections.append(Section(f"evidence-{len(sections) + 1}", members))
    section_by_measurement = index_sections(sections)
    for test, result in checks:
        section = section_by_measurement[result.measurement]
        section.checks.append(result)
        section.tests += [test] * (test not in section.tests)
    _assign_qualifiers(sections)
    return sections


def index_sections(sections: list[Section]) -> dict[str, Section]:
    """Map each measurement's key to its section."""
    return {key: section for section in sections for key in section.measurements}


def rank_by_leakage(sections: list[Section]) -> dict[str, list[Section]]:
    """Return the valid sections of each attribute that has several models, highest AUC first."""
    entries: list[tuple[Section, LeakageMetrics]] = [
        (section, leakage) for section in sections if (leakage := section.primary.leakage)
    ]
    by_attribute = defaultdict(list)
    for section, _ in sorted(entries, key=lambda entry: -entry[1].auc.estimate):
        if section.is_valid:
            by_attribute[section.primary.attribute].append(section)
    return {
        attribute: ranking
        for attribute, ranking in sorted(by_attribute.items())
        if len({section.primary.embeddings for section in ranking}) > 1
    }


def rank_by_metric(sections: list[Section]) -> list[Ranking]:
    """Return the results of each other metric and attribute with several models, worst first."""

    def get_severity_key(result: LimitResult) -> float:
        estimate = inf if result.estimate is None else result.estimate
        return estimate if result.is_floor else -estimate

    metrics = [metric for metric in METRICS if metric not in LEAKAGE.metrics]
    rankings: dict[tuple[int, str], Ranking] = defaultdict(list)
    for section in sections:
        for result in deduplicate_values(section.checks):
            if result.metric in metrics and result.has_estimate:
                rankings[metrics.index(result.metric), result.attribute].append((section, result))
    return [
        sorted(ranking, key=lambda entry: get_severity_key(entry[1]))
        for _, ranking in sorted(rankings.items())
        if len({section.primary.embeddings for section, _ in ranking}) > 1
    ]


def group_probe_sets(sections: list[Section]) -> dict[ProbeSetInfo, list[str]]:
    """Map each probe set's description to its digests, of which it has one per attribute."""
    digests = defaultdict(list)
    for section in sections:
        probe_set = section.primary.probe_set
        digests[replace(probe_set, digest="")].append(probe_set.digest)
    return digests


def build_remedy_columns(comparison: RemedyComparison) -> list[RemedyColumn]:
    """Return the AUC column, then a column for each requested cost."""

    def build_column(
        key: str, title: str, hint: str, legend: str, create_axis: Callable[..., charts.Axis]
    ) -> RemedyColumn:
        values: list[Any] = [getattr(row, key) for row in comparison.rows]
        estimates = [
            charts.PointEstimate(value) if isinstance(value, float | int) else value
            for value in values
        ]
        measured = list(filter(None, estimates))
        axis = create_axis(charts.list_values(measured)) if measured else charts.Axis(0, 1)
        digits = choose_digits([max((value.estimate for value in measured), default=0)])
        return RemedyColumn(title, hint, legend, estimates, axis, digits)

    legend = "An AUC of 0.5 is guessing."
    columns = [("auc", "Leakage (AUC)", "lower is better", legend, charts.create_auc_axis)]
    if comparison.task is not None:
        legend = (
            f"Accuracy is on {comparison.task}, and its ratio is the worst group's mean recall "
            "over the best's."
        )
        columns += [
            ("accuracy", "Accuracy", "higher is better", legend, charts.create_axis_to_one),
            ("ratio", "Accuracy ratio", "higher is fairer", "", charts.create_axis_to_one),
        ]
    if comparison.at_fmr is not None:
        legend = (
            "Missed matches are the worst group's false non-match rate, at a false match rate of "
            f"{format_decimal(comparison.at_fmr)}."
        )
        columns += [
            ("fnmr", "Missed matches", "lower is better", legend, charts.create_axis_from_zero)
        ]
    return [build_column(*column) for column in columns]


def deduplicate_values[T](values: Iterable[T]) -> list[T]:
    """Return the distinct `values` in order. They need not be hashable."""
    return list({repr(value): value for value in values}.values())


def _is_valid(measurement: Measurement) -> bool:
    return all(check.status != "failed" for check in measurement.pipeline_checks)


def _get_attackers(measurement: Measurement) -> tuple[str, ...]:
    return tuple(measurement.leakage.by_attacker) if measurement.leakage else ()


def _shorten_test_id(test: str, other_tests: list[str]) -> str:
    """Strip the file from a node id, unless one of `other_tests` differs only in its file."""
    name = test.partition("::")[2] or test
    is_ambiguous = any(other != test and other.endswith(f"::{name}") for other in other_tests)
    return test if is_ambiguous else name


def _assign_qualifiers(sections: list[Section]) -> None:
    """Distinguish sections with the same model name by test id, attackers, validity or number."""
    by_model_name, by_heading = defaultdict(list), defaultdict(list)
    for section in sections:
        by_model_name[section.model_name].append(section)
    for section in sections:
        primary, peers = section.primary, by_model_name[section.model_name]
        other_models = [peer for peer in peers if peer.primary.embeddings != primary.embeddings]
        other_tests = [test for peer in other_models for test in peer.tests]
        parts = [_shorten_test_id(test, other_tests) for test in section.tests[:1] if other_tests]
        attackers = _get_attackers(primary)
        same_attribute = [peer for peer in peers if peer.primary.attribute == primary.attribute]
        other_attackers = {_get_attackers(peer.primary) for peer in same_attribute}
        if attackers and other_attackers - {attackers, ()}:
            parts.append(f"attackers: {', '.join(attackers)}")
        if not section.is_valid and any(
            peer.is_valid and peer.primary.embeddings == primary.embeddings
            for peer in same_attribute
        ):
            parts.append(f"invalid: {', '.join(spec.title.lower() for spec in section.gate_specs)}")
        section.qualifier = "; ".join(parts)
        by_heading[section.model_name, primary.attribute, section.qualifier].append(section)
    for duplicates in by_heading.values():  # one test may measure several sets of vectors
        for number, section in enumerate(duplicates if len(duplicates) > 1 else (), 1):
            section.qualifier = f"{section.qualifier} (set {number})".strip()
