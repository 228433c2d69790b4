"""At the end of a run: update the baseline, write the report, and format the terminal summary."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from html import escape
from pathlib import Path
from urllib.parse import quote

import pytest

from pytest_leakage.errors import LeakageError, escape_line
from pytest_leakage.gates.aggregation import create_results
from pytest_leakage.gates.baseline import Baseline
from pytest_leakage.gates.recorder import GateRecord, to_json
from pytest_leakage.gates.regression import UPDATE_HINT
from pytest_leakage.plugin.state import REPORT_FILES, PluginState, discard_report
from pytest_leakage.report import write_report
from pytest_leakage.report.changes import find_change_table, format_text_table
from pytest_leakage.report.formatting import format_count
from pytest_leakage.report.overview import list_terminal_notes
from pytest_leakage.results import Results, SkippedGate

COLORS = {"pass": "green", "inconclusive": "yellow", "fail": "red", "invalid": "red"}
MAX_GROUP_ROWS = 20

type Line = tuple[str, str | None]


def publish_results(
    state: PluginState,
    session: pytest.Session,
    entries: list[GateRecord | SkippedGate],
    notices: list[str],
) -> list[Line]:
    """Return the summary's lines with their colours. A write error fails the run."""
    errors: list[str] = []
    if "update_baseline" in state.settings.flags:
        try:
            notices.append(_update_baseline(state, entries))
        except (OSError, LeakageError) as error:
            errors.append(f"the baseline was not updated: {error}")
    else:
        _reject_missing_subjects(state, entries)
    results = create_results(entries, notices, state.config.rootpath)
    document, lines = json.loads(to_json(results)), list(_format_summary(results))
    try:
        directory = state.settings.get_path("report")
        discard_report(state.settings)
        for path in map(directory.joinpath, REPORT_FILES):
            if path.exists():
                raise LeakageError(f"{path} is not from a report. Set another leakage_report.")
        write_report(document, directory)
        lines.append((state.format_report_line(), None))
        if step_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            with Path(step_summary).open("ab") as file:
                file.write(b"\n" + (directory / "summary.md").read_bytes())
    except (OSError, LeakageError) as error:
        errors.append(f"the report could not be written: {error}")
    is_failed = errors or any(gate.outcome == "failed" for gate in results.gates)
    if is_failed and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    state.config.hook.pytest_leakage_results(results=document, config=state.config)
    lines += [(error, "red") for error in errors]
    return [(escape_line(text), color) for text, color in lines]


def create_html_link(state: PluginState) -> str:
    """Return a link from pytest-html's report to ours."""
    html_path = Path(os.path.expandvars(state.config.option.htmlpath)).expanduser()
    page = state.config.invocation_params.dir / html_path
    target = os.path.relpath(state.settings.get_path("report") / "index.html", page.parent)
    return f'<p><a href="{escape(quote(Path(target).as_posix()))}">Leakage report</a></p>'


def _reject_missing_subjects(state: PluginState, entries: list[GateRecord | SkippedGate]) -> None:
    """Fail a test that evaluated fewer objects than its baseline has, since positions may shift."""
    for record in entries:
        if isinstance(record, GateRecord) and record.outcome == "passed":
            for gate, count in record.subject_counts.items():
                baseline = Baseline(state.settings.get_path("baseline"))
                with suppress(LeakageError):  # a test may expect an unreadable file
                    if (stored_count := baseline.count_subjects(record.test, gate)) > count:
                        record.outcome = "failed"
                        record.error = (
                            f"the baseline has {stored_count} models for this test, which has "
                            f"{count}, so they may not correspond. {UPDATE_HINT}"
                        )


def _update_baseline(state: PluginState, entries: list[GateRecord | SkippedGate]) -> str:
    """Return a notice that says what was recorded and removed."""
    baseline = Baseline(state.settings.get_path("baseline"))
    records = [entry for entry in entries if isinstance(entry, GateRecord) and not entry.error]
    records = [record for record in records if all(record.baseline_updates)]
    updates = [update for record in records for update in record.baseline_updates if update]
    # A test that passed has evaluated all its subjects, so its other entries are obsolete.
    cleared = {x.test for x in records if x.outcome == "passed" and x.baseline_updates}
    stored_tests, collection = baseline.list_tests(), state.collection
    # A gate that was not recorded, and has no entry, may be a renamed test that needs its old one.
    if updates and {x.test for x in entries} <= stored_tests | {x.entry.test for x in updates}:
        obsolete = (collection.passed_tests & stored_tests) - {x.test for x in entries}
        obsolete |= set(filter(collection.is_deleted, stored_tests))
        cleared |= set(filter(collection.is_fully_selected, obsolete))
    removed_count = baseline.update_entries(updates, cleared)
    if not updates:
        return "the baseline is unchanged: no gate gave a valid measurement"
    gates = format_count(len({update.entry.key for update in updates}), "gate")
    removal = f", and removed {format_count(removed_count, 'obsolete gate')}" * bool(removed_count)
    return f"recorded {gates} in the baseline {baseline.path.name}{removal}. Commit it."


def _format_summary(results: Results) -> Iterator[Line]:
    for gate in results.gates:
        is_allowed = gate.verdict != "pass" and gate.outcome != "failed"
        suffix = " (xfail)" if gate.outcome == "xfailed" else " (let through)" if is_allowed else ""
        yield f"{gate.verdict.upper()}{suffix} {gate.test}", COLORS[gate.verdict]
        if gate.error:
            yield from ((f"  {line}", None) for line in gate.error.split("\n"))
        for result in gate.checks:
            summary, *details = result.details
            yield f"  {result.verdict}: {result.attribute}, {summary}", None
            # pytest prints the details of a failed test, but not of one that is allowed.
            is_printed = gate.outcome == "failed" or result.verdict == "pass"
            for line in ([] if is_printed else details) + result.caveats:
                yield f"    {line}", None
            if table := find_change_table(result, results.measurements[result.measurement]):
                yield from (
                    (f"    {line}", None) for line in format_text_table(table, MAX_GROUP_ROWS)
                )
    for skipped in results.not_run:
        yield f"NOT RUN {skipped.test}: {skipped.reason}. The report is partial.", "yellow"
    for note in list_terminal_notes(results):
        yield note, None
