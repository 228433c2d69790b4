"""The tables of changes since the baseline, for the terminal, summary.md and index.html."""

from collections.abc import Iterable
from typing import NamedTuple

from pytest_leakage.config.specs import METRICS, RECORDED_METRICS, SCORED_FRACTIONS
from pytest_leakage.report.formatting import format_fixed, format_signed
from pytest_leakage.results import Change, LimitResult, Measurement, MetricChanges

COLUMN_TITLES = ("Baseline", "Now", "Change", "Likely range")
OVERALL_LABEL = "All groups"
_DECREASING_METRICS = {spec.recorded_metric for spec in METRICS.values() if spec.is_decrease}


class ChangeTable(NamedTuple):
    """One metric's formatted cells, in the order of `COLUMN_TITLES`."""

    label: str
    overall: list[str]
    by_group: dict[str, list[str]]
    """The group that changed most for the worse is first."""


def build_change_tables(
    measurement: Measurement, results: Iterable[LimitResult]
) -> dict[str, ChangeTable]:
    """Return a table for each recorded metric, with the decimals that `results` need."""
    digits = {result.spec.recorded_metric: result.digits for result in results}
    return {
        name: _build_table(name, changes, max(digits.get(name, 0), changes.digits))
        for name, changes in _get_metric_changes(measurement).items()
    }


def find_change_table(result: LimitResult, measurement: Measurement) -> ChangeTable | None:
    """Return the table of the metric that `result` limits, if it is a valid baseline limit."""
    tables = build_change_tables(measurement, [result]) if result.has_estimate else {}
    return tables.get(result.spec.recorded_metric)


def format_text_table(table: ChangeTable, max_groups: int) -> list[str]:
    """Return aligned lines of plain text."""
    groups = [[name, *cells] for name, cells in table.by_group.items()]
    rows = [[table.label, *COLUMN_TITLES], [OVERALL_LABEL, *table.overall], *groups[:max_groups]]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]).rstrip()
        for name, *cells in rows
    ]
    omitted_count = len(groups) - max_groups
    return lines + [f"and {omitted_count:,} more in the report"] * (omitted_count > 0)


def _get_metric_changes(measurement: Measurement) -> dict[str, MetricChanges]:
    if measurement.changes:
        return measurement.changes.metrics
    baseline, leakage = measurement.baseline, measurement.leakage
    if not (baseline and leakage):
        return {}
    # A results.json from before version 0.4 has only the AUCs, without bounds.
    by_group = {
        name: Change(baseline.by_group.get(name), auc.estimate, None)
        for name, auc in leakage.by_group.items()
    }
    return {"auc": MetricChanges(Change(baseline.auc, leakage.auc.estimate, None), by_group)}


def _build_table(name: str, changes: MetricChanges, digits: int) -> ChangeTable:
    def format_cells(change: Change) -> list[str]:
        after = format_fixed(change.after, digits)
        if change.before is None:
            return ["not recorded", after, "", ""]
        bounds = (change.change.low, change.change.high) if change.change else ()
        return [
            format_fixed(change.before, digits),
            after,
            format_signed(get_difference(change), digits),
            " to ".join(format_signed(bound, digits) for bound in bounds),
        ]

    def get_difference(change: Change) -> float:
        return 0 if change.before is None else round(change.after - change.before, 12)

    sign = 1 if name in (*_DECREASING_METRICS, *SCORED_FRACTIONS) else -1
    groups = sorted(changes.by_group.items(), key=lambda item: sign * get_difference(item[1]))
    by_group = {group: format_cells(change) for group, change in groups}
    return ChangeTable(RECORDED_METRICS.get(name, name), format_cells(changes.overall), by_group)
