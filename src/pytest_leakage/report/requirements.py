"""The table of a standard's requirements, as index.html and summary.md show it."""

from typing import NamedTuple

from pytest_leakage.config.specs import METRICS
from pytest_leakage.report.formatting import format_decimal, format_fixed, format_sentence
from pytest_leakage.results import RequirementResult, StandardEvidence, Verdict

REQUIREMENT_COLUMNS = ("Requirement", "At most", "Measured", "Likely range", "Evidence")
DISCLAIMER = "This is evidence from one probe set, and not a certification of conformance."
_EVIDENCE_LABELS = {
    "pass": "Within limit",
    "inconclusive": "Undecided",
    "fail": "Over limit",
    "invalid": "Not measured",
}


class RequirementRow(NamedTuple):
    title: str
    note: str
    cells: list[str]
    """The limit, the estimate and the interval."""
    verdict: Verdict
    evidence: str


def build_requirement_rows(standard: StandardEvidence) -> list[RequirementRow]:
    return list(map(_build_row, standard.requirements))


def _build_row(result: RequirementResult) -> RequirementRow:
    estimate, low, high = (
        "unbounded" if value is None else format_fixed(value, result.digits)
        for value in (result.estimate, result.low, result.high)
    )
    cells = ["", ""] if result.low is None else [estimate, f"{low} to {high}"]
    return RequirementRow(
        METRICS[result.metric].title if result.metric in METRICS else result.metric,
        result.note and format_sentence(result.note),
        [format_decimal(result.limit), *cells],
        result.verdict,
        _EVIDENCE_LABELS[result.verdict],
    )
