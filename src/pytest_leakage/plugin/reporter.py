"""Collect the gates' records from all workers. Registered on the controller only."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_leakage.config.settings import SOURCE_NAMES, to_option_name
from pytest_leakage.config.specs import GATES, METRICS, NUMBERS
from pytest_leakage.errors import escape_lines
from pytest_leakage.plugin.options import get_option
from pytest_leakage.plugin.runner import COLLECTED_GATES_KEY, MESSAGES_ATTRIBUTE, RECORD_ATTRIBUTE
from pytest_leakage.plugin.state import (
    ERROR_ATTRIBUTE,
    SHARED_DIRECTORY_KEY,
    PluginState,
    discard_report,
    is_running_tests,
)

if TYPE_CHECKING:
    from collections.abc import Generator, Iterator

    from pytest_leakage.gates.recorder import GateRecord
    from pytest_leakage.results import SkippedGate

ABORT_CODES = (
    pytest.ExitCode.INTERRUPTED,
    pytest.ExitCode.INTERNAL_ERROR,
    pytest.ExitCode.USAGE_ERROR,
)
OUTCOME_ORDER = ("passed", "skipped", "xfailed", "failed")


class Reporter:
    def __init__(self, state: PluginState) -> None:
        self._state, self._options = state, state.config.option
        self._records: dict[str, GateRecord] = {}
        self._error_reports: list[pytest.TestReport | pytest.CollectReport] = []
        self._crashed_tests: set[str] = set()
        self._uncollected: dict[str, str] = {}
        """By node id, why a module or directory with gates was not collected."""
        self._notices: list[str] = []
        self._terminal_messages: list[str] = []
        self._has_collection_error = False
        self._shared_directory: Path | None = None
        self._lines: list[tuple[str, str | None]] = []

    def pytest_sessionstart(self) -> None:
        if get_option(self._options, "cache_clear") and is_running_tests(self._options):
            from pytest_leakage.pipeline.cache import open_persistent_store

            open_persistent_store(self._state.settings.get_path("cache_dir")).delete_files()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Name the local workers' shared directory. The first to reach a gate creates it."""
        if node.gateway.spec.popen:
            name = f"pytest-leakage-{os.urandom(16).hex()}"
            self._shared_directory = self._shared_directory or Path(tempfile.gettempdir(), name)
            node.workerinput[SHARED_DIRECTORY_KEY] = str(self._shared_directory)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        self._state.collected_gates |= output.get(COLLECTED_GATES_KEY, {})

    def pytest_unconfigure(self) -> None:
        if self._shared_directory:
            shutil.rmtree(self._shared_directory, ignore_errors=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.failed:
            return
        self._has_collection_error = True
        if hasattr(report, ERROR_ATTRIBUTE):
            self._error_reports.append(report)
        # pytest never saw the markers of a module that failed to import.
        path = self._state.config.rootpath / report.nodeid.partition("::")[0]
        files = [path] if path.is_file() else path.rglob("*.py") if report.nodeid else ()
        if any(name.encode() in text for text in map(Path.read_bytes, files) for name in GATES):
            node = "module" if path.is_file() else "directory"
            self._uncollected[report.nodeid] = f"its {node} could not be collected"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for message, is_notice in getattr(report, MESSAGES_ATTRIBUTE, ()):
            (self._notices if is_notice else self._terminal_messages).append(message)
        if hasattr(report, ERROR_ATTRIBUTE) and report.failed:
            self._error_reports.append(report)
        if encoded := getattr(report, RECORD_ATTRIBUTE, None):
            from pytest_leakage.gates.recorder import parse_record

            previous = None if report.when == "setup" else self._records.get(report.nodeid)
            # A later phase, subtest or rerun replaces the earlier record.
            record = self._records[report.nodeid] = parse_record(encoded)
            if report.skipped:
                record.outcome = "xfailed" if hasattr(report, "wasxfail") else "skipped"
            else:  # plugins add outcomes, such as "rerun", which results.json does not allow
                record.outcome = "passed" if report.passed else "failed"
            if previous:  # a test may be reported as passed after its subtest has failed
                record.outcome = max(record.outcome, previous.outcome, key=OUTCOME_ORDER.index)
        elif report.when not in ("setup", "call", "teardown") and report.failed:
            self._crashed_tests.add(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not is_running_tests(self._options):
            return
        self._report_unused_options()
        collected_gates, notices = self._state.collected_gates, list(dict.fromkeys(self._notices))
        if self._records or self._uncollected or any(collected_gates.values()):
            from pytest_leakage.plugin.publishing import publish_results

            self._lines = publish_results(self._state, session, list(self._iter_entries()), notices)
        else:
            is_aborted = self._has_collection_error or session.exitstatus in ABORT_CODES
            if is_aborted or self._crashed_tests:
                discard_report(self._state.settings)
            if collected_gates:
                notices.append("every gate was deselected, so there is no new report")
            self._lines = [(notice, None) for notice in notices]
        self._lines += [(escape_lines(x), None) for x in dict.fromkeys(self._terminal_messages)]

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_format_errors(self) -> Generator[None]:
        """Runs before pytest prints the errors."""
        if self._error_reports:
            from pytest_leakage.plugin.error_output import format_errors

            is_printed = self._options.tbstyle != "no" and not self._options.no_summary
            self._lines = format_errors(self._error_reports, self._lines, is_printed)
        yield

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._lines:
            terminalreporter.section("leakage")
        for line, color in self._lines:
            terminalreporter.line(line, **({color: True} if color else {}))

    @pytest.hookimpl(optionalhook=True)
    def pytest_html_results_summary(self, prefix: list[str]) -> None:
        if self._records:
            from pytest_leakage.plugin.publishing import create_html_link

            if (link := create_html_link(self._state)) not in prefix:
                prefix.append(link)

    def _report_unused_options(self) -> None:
        """An unused limit is a notice. An unused probe set or model makes the gates invalid."""
        used = {name for record in self._records.values() for name in record.used_settings}
        is_measured = any(record.results for record in self._records.values())
        for name, value in self._state.settings.values.items():
            if name in used or not (value.is_option or (name in NUMBERS and is_measured)):
                continue
            option = to_option_name(name) if value.is_option else f"leakage_{name}"
            if name in NUMBERS:
                argument = "limit" if name in METRICS else "operating point"
                notice = f"{option} was not used: it applies only to markers with no {argument}"
                self._notices.append(notice)
            if name not in SOURCE_NAMES:
                continue
            for record in filter(lambda record: record.results, self._records.values()):
                record.outcome = "failed"
                record.error = record.error or (
                    f"{option} was ignored, since a fixture overrides it or no gate needs it. "
                    "The gates evaluated other data."
                )

    def _iter_entries(self) -> Iterator[GateRecord | SkippedGate]:
        from pytest_leakage.gates.recorder import GateRecord
        from pytest_leakage.results import SkippedGate

        collected_gates = self._state.collected_gates
        for test in dict.fromkeys([*collected_gates, *sorted(self._records)]):
            if test in self._crashed_tests:
                error = "the worker that ran this gate crashed. Check whether it ran out of memory."
                yield GateRecord(test, error=error, outcome="failed")
            elif test in self._records:
                yield self._records[test]
            else:
                reason = "the run ended first" if collected_gates[test] else "deselected"
                yield SkippedGate(test, reason)
        yield from (SkippedGate(*entry) for entry in self._uncollected.items())
