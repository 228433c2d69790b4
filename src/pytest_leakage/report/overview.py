"""Summarize a run for every output: its title, the order of its gates, and its notes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import replace
from typing import NamedTuple

from pytest_leakage.config.specs import GATES, LEAKAGE, GateSpec
from pytest_leakage.errors import join_names
from pytest_leakage.report.formatting import format_count, format_sentence
from pytest_leakage.results import (
    VERDICTS_BY_SEVERITY,
    GateResult,
    LimitResult,
    Measurement,
    Results,
    Source,
    Verdict,
    get_worst_verdict,
)

FACES_WARNING = (
    "This report holds real faces from the probe set, because of --leakage-explain-faces. Do not "
    "publish index.html or results.json."
)
NOTE_LABELS = ("Faces", "Synthetic", "Partial", "Waived", "Left out", "Note")
"""The labels that index.html and summary.md show, in display order."""


class Note(NamedTuple):
    """A qualification of the run. A text is None if that output omits the note."""

    label: str
    report_text: str | None
    terminal_text: str | None = None


def sort_gates(results: Results) -> list[GateResult]:
    """Return the gates, blocking ones first. Gates and their checks go from worst to best."""

    def get_severity_key(result: GateResult | LimitResult) -> int:
        return -VERDICTS_BY_SEVERITY.index(result.verdict)

    gates = sorted(results.gates, key=lambda gate: (not gate.is_blocking, get_severity_key(gate)))
    return [
        replace(gate, checks=sorted(_deduplicate_checks(gate), key=get_severity_key))
        for gate in gates
    ]


def count_verdicts(results: Results) -> dict[Verdict, int]:
    """Return the number of gates with each verdict that occurs, worst first."""
    counts = Counter(gate.verdict for gate in results.gates)
    return {verdict: counts[verdict] for verdict in VERDICTS_BY_SEVERITY[::-1] if counts[verdict]}


def list_gate_specs(measurements: Iterable[Measurement]) -> list[GateSpec]:
    """Return the distinct specs of `measurements`, in the order of GATES."""
    keys = {measurement.gate_spec.key for measurement in measurements}
    return [spec for spec in GATES.values() if spec.key in keys]


def get_subject(results: Results) -> str:
    """Return the title of the run's gate type, or "Fairness" if it has several."""
    first_spec, *other_specs = list_gate_specs(results.measurements.values()) or [LEAKAGE]
    return "Fairness" if other_specs else first_spec.title


def format_title(results: Results) -> str:
    """Return the outcome of the run in one line."""
    gates = results.gates
    if not gates:
        return "Remedies were compared, but no gate ran" if results.remedies else "No gate ran"

    def format_subset(count: int) -> str:
        return f"{count:,} of {len(gates):,} gates" if len(gates) > 1 else "The gate"

    if blocking_count := sum(gate.is_blocking for gate in gates):
        return f"{format_subset(blocking_count)} block{'s' * (blocking_count == 1)} the merge"
    if tolerated_count := sum(gate.verdict != "pass" for gate in gates):
        verb = "was" if tolerated_count == 1 else "were"
        return f"{format_subset(tolerated_count)} did not pass, but {verb} let through"
    if results.not_run:
        return f"{format_count(len(gates), 'gate')} passed, {len(results.not_run):,} did not run"
    return f"All {len(gates):,} gates passed" if len(gates) > 1 else "The gate passed"


def get_title_verdict(results: Results) -> Verdict:
    """Return the verdict that styles the title: "pass" only if every gate ran and passed."""
    if verdicts := [gate.verdict for gate in results.gates if gate.is_blocking]:
        worst_verdict = get_worst_verdict(verdicts)
        return "fail" if worst_verdict == "pass" else worst_verdict
    return "pass" if results.verdict == "pass" and not results.partial else "inconclusive"


def describe_outcome(gate: GateResult) -> str | None:
    """Return why the test's outcome differs from what the verdict implies, or None."""
    if gate.verdict == "pass":
        return "The gate passed, but its test failed: see the log." if gate.is_blocking else None
    if gate.is_blocking:
        return None
    if gate.outcome == "xfailed":
        return "Does not block the merge: the test is marked xfail."
    non_passing = [result for result in gate.checks if result.verdict != "pass"]
    if non_passing and all(result.tolerated for result in non_passing):
        return "Does not block the merge: leakage_inconclusive is set to warn."
    return f"Does not block the merge: the test {gate.outcome} in spite of it."


def has_faces(results: Results) -> bool:
    """Return whether any explanation contains images of real faces."""
    return any(
        group.faces
        for measurement in results.measurements.values()
        if measurement.explanation
        for group in measurement.explanation.groups.values()
    )


def list_report_notes(results: Results) -> list[tuple[str, str]]:
    """Return the label and text of each distinct note for index.html and summary.md."""
    notes = [(note.label, note.report_text) for note in _iter_notes(results) if note.report_text]
    return sorted(dict.fromkeys(notes), key=lambda note: NOTE_LABELS.index(note[0]))


def list_terminal_notes(results: Results) -> list[str]:
    """Return the distinct notes for the terminal summary, ending with the run's notices."""
    notes = _iter_notes(results)
    return list(dict.fromkeys(note.terminal_text for note in notes if note.terminal_text))


def _deduplicate_checks(gate: GateResult) -> list[LimitResult]:
    """Drop duplicates: a failed pipeline check invalidates every limit with the same message."""
    by_text = {(item.measurement, item.headline, *item.details): item for item in gate.checks}
    return list(by_text.values())


def _iter_notes(results: Results) -> Iterator[Note]:
    if has_faces(results):
        yield Note("Faces", FACES_WARNING)
    if results.partial:
        yield Note("Partial", f"{format_count(len(results.not_run), 'gate')} did not run.")
    for measurement in results.measurements.values():
        yield from _iter_measurement_notes(measurement)
    for comparison in results.remedies:
        yield Note("Synthetic", _describe_synthetic_source(comparison.probe_set))
        for name in comparison.waivers:
            yield Note("Waived", f"The remedies were compared with {name} waived.")
    for notice in results.notices:
        yield Note("Note", format_sentence(notice), notice)


def _iter_measurement_notes(measurement: Measurement) -> Iterator[Note]:
    source, model, attribute = measurement.probe_set, measurement.model, measurement.attribute
    if facts := ["synthetic, not real people"] * source.synthetic + list(source.notes):
        terminal_text = f"probe set: {source.name} ({'; '.join(facts)})"
        yield Note("Synthetic", _describe_synthetic_source(source), terminal_text)
    if measurement.has_attribute and measurement.groups:
        yield Note("Groups", None, f"groups of {attribute}: {join_names(list(measurement.groups))}")
    if model.device:
        device = f"{model.device} in {model.precision}" if model.precision else model.device
        yield Note("Device", None, f"the vectors of {model.name} were made on {device}")
    unlabelled_count = measurement.left_out.unlabelled
    if unlabelled_count and measurement.item_name == "pair":
        pairs = f"{format_count(unlabelled_count, 'pair')} across {attribute} groups, or with none"
        yield Note("Left out", f"{pairs}.", f"left out: {pairs}")
    elif unlabelled_count:
        yield Note(
            "Left out",
            f"{format_count(unlabelled_count, 'item')} with no {attribute} label.",
            f"{unlabelled_count:,} items have no {attribute}, and were left out of it",
        )
    for check in measurement.pipeline_checks:
        if check.status == "waived":
            yield Note(
                "Waived",
                f"The pipeline check {check.name} failed for {model.name}, and was waived.",
                f"waived for {model.name}: {check.name}",
            )


def _describe_synthetic_source(source: Source) -> str | None:
    if not source.synthetic:
        return None
    return f"The probe set ({source.name}) is synthetic. Its figures say nothing about real people."
