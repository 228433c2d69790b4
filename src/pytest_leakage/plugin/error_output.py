"""Print each gate's error once: in pytest's section for the test, or else in the summary."""

from dataclasses import dataclass
from textwrap import indent

import pytest
from _pytest._code.code import ReprFileLocation, TerminalRepr
from _pytest._io import TerminalWriter

from pytest_leakage.plugin.state import ERROR_ATTRIBUTE

type Line = tuple[str, str | None]


@dataclass(eq=False)
class ErrorRepr(TerminalRepr):
    text: str
    reprcrash: ReprFileLocation
    """What pytest's short summary prints. It repeats all of a `longrepr` that is a string."""

    def toterminal(self, tw: TerminalWriter) -> None:
        tw.line(self.text)


def format_errors(
    reports: list[pytest.TestReport | pytest.CollectReport],
    lines: list[Line],
    is_printed_by_pytest: bool,
) -> list[Line]:
    """Replace each report's `longrepr`, and return the summary `lines` with no repeated error.

    Call it after the JUnit file is written, since the errors include their private details.
    """
    first_tests: dict[str, str] = {}
    # pytest prints the errors of setup and teardown before the failures.
    for report in sorted(reports, key=lambda report: report.when == "call"):
        text = getattr(report, ERROR_ATTRIBUTE)
        shown = f"The same error as {first_tests[text]}." if text in first_tests else text
        first_tests.setdefault(text, report.nodeid)
        path, line_index, _ = report.location or (report.nodeid, None, "")
        location = ReprFileLocation(path, (line_index or 0) + 1, "the gate did not pass")
        report.longrepr = ErrorRepr(shown, location)
    printed = {line.strip() for text in first_tests for line in text.splitlines()}
    lines = [
        (text, color)
        for text, color in lines
        if not (text.startswith(" ") and text.strip().partition("\n")[0] in printed)
    ]
    if is_printed_by_pytest:
        return lines
    return lines + [(f"{test}:\n{indent(text, '  ')}", None) for text, test in first_tests.items()]
