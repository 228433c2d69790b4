"""Resolve a test's outcome, so that no skip, xfail or except clause hides a missing measurement."""

import dis
from contextlib import suppress
from traceback import walk_tb
from typing import TYPE_CHECKING

import pytest
from _pytest.skipping import evaluate_skip_marks, evaluate_xfail_marks

from pytest_leakage.errors import GateFailedError, LeakageError, escape_lines, format_exception
from pytest_leakage.plugin.calls import find_gate_references, get_params, get_test_function
from pytest_leakage.plugin.fixture_tracker import get_raising_fixtures, has_gate_dependency
from pytest_leakage.plugin.markers import is_marked
from pytest_leakage.plugin.missed_calls import has_gate_call
from pytest_leakage.plugin.state import ERROR_ATTRIBUTE, SKIP_HINT, STATE

if TYPE_CHECKING:
    from pytest_leakage.plugin.recording import ItemRecorder

EMPTY_PARAMS_REASON = "got empty parameter set"  # pytest marks that skip by its text alone
SWALLOWED_REASON = (
    "the gate did not pass, and its exception did not reach pytest: the test caught it, or another "
    "thread raised it. To expect the exception, use pytest.raises."
)


def resolve_outcome(
    report: pytest.TestReport,
    item: pytest.Item,
    error: BaseException | None,
    recorder: ItemRecorder | None,
) -> str | None:
    """Correct `report`. Return why the gate has no verdict, in text fit for a public report."""
    swallowed = recorder.pop_swallowed_errors(error) if recorder else []
    reason = None if error is None else _get_error_reason(error, item, recorder)
    for cause in swallowed:
        if not isinstance(cause, GateFailedError):
            reason = _describe_gate_error(cause)
    results = recorder.record.results if recorder else []
    is_invalid = (error is not None or swallowed) and any(x.verdict == "invalid" for x in results)
    # xfail excuses a breach, whether or not the test caught it.
    is_hidden = swallowed and not (hasattr(report, "wasxfail") and report.skipped)
    if (reason or is_invalid or is_hidden) and not report.failed:
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)
        if swallowed:
            set_message(report, SWALLOWED_REASON, swallowed[0])
        else:
            set_message(report, reason or "a gate is invalid", error)
    # These messages are complete, and a traceback through the plugin would obscure them.
    if isinstance(error, LeakageError):
        set_message(report, "", error)
    elif report.failed and isinstance(error, GateFailedError) and is_marked(item):
        report.longrepr = str(error)
    return reason


def set_message(
    report: pytest.TestReport | pytest.CollectReport, headline: str, cause: BaseException | None
) -> None:
    """JUnit files are uploaded, so only the terminal gets the private part of a LeakageError."""
    if isinstance(cause, LeakageError):
        suffix = "\n  The terminal output has the details." if cause.private else ""
        public, text = cause.public + suffix, str(cause)
    else:
        public = text = escape_lines(format_exception(cause)) if cause else ""
    report.longrepr = "\n  ".join(filter(None, (headline, public)))
    setattr(report, ERROR_ATTRIBUTE, "\n  ".join(filter(None, (headline, text))))


def _describe_gate_error(error: BaseException) -> str:
    if isinstance(error, LeakageError):
        return error.public
    return f"the measurement raised {type(error).__name__}. See the test's output."


def _get_error_reason(
    error: BaseException, item: pytest.Item, recorder: ItemRecorder | None
) -> str | None:
    if isinstance(error, GateFailedError):
        return None
    if isinstance(error, LeakageError):
        return error.public
    is_skip = isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
    is_gate = item.nodeid in item.config.stash[STATE].collected_gates
    if is_skip and EMPTY_PARAMS_REASON in str(error) and not _has_explicit_skip(item):
        params = get_params(item)
        empty = [name for name, value in params.items() if type(value).__name__ == "NotSetType"]
        if empty and (is_gate or has_gate_dependency(empty, item)):
            return f"the params of {empty[0]} are an empty list, so there is nothing to evaluate."
    raised = f"raised {type(error).__name__}"
    if has_gate_dependency(get_raising_fixtures(error), item):
        if is_skip:
            return f"a fixture that the gate needs skipped it. {SKIP_HINT}"
        return f"a fixture that the gate needs {raised}. See the test's output."
    if recorder and recorder.is_interrupted:
        return _describe_gate_error(error)
    if is_skip and _is_skipped_by_marker(item):
        return None
    if not is_gate and not (is_skip and has_gate_call(item)):
        return None
    has_run = recorder and (recorder.record.results or recorder.record.has_expected_error)
    if is_skip and (not has_run or _precedes_gate_call(error, item)):
        return f"the test was skipped before its gate ran. {SKIP_HINT}"
    return None if has_run else f"the test {raised} before its gate ran. See the test's output."


def _precedes_gate_call(error: BaseException, item: pytest.Item) -> bool:
    """Return whether the test refers to a gate at or below the line that raised `error`."""
    from unittest import SkipTest

    if (function := get_test_function(item)) is None:
        return False
    code, names = function.__code__, find_gate_references(item)
    gate_lines = [
        instruction.line_number or 0
        for instruction in dis.get_instructions(code)
        if instruction.opcode in dis.hasname and instruction.argval in names
    ]
    # pytest raises its own exception in place of a unittest.SkipTest.
    cause = error.__context__ if isinstance(error.__context__, SkipTest) else error
    frames = walk_tb(cause.__traceback__)
    return any(
        frame.f_code is code and line <= max(gate_lines, default=0) for frame, line in frames
    )


def _is_skipped_by_marker(item: pytest.Item) -> bool:
    owners = getattr(item, "obj", None), getattr(item, "cls", None)
    if any(getattr(owner, "__unittest_skip__", False) for owner in owners):
        return True
    with suppress(pytest.fail.Exception):  # a malformed condition excuses nothing
        if evaluate_skip_marks(item):
            return True
        return (xfail := evaluate_xfail_marks(item)) is not None and not xfail.run
    return False


def _has_explicit_skip(item: pytest.Item) -> bool:
    """pytest's own mark for empty params takes priority over a class's or a module's."""
    reasons = [str(mark.kwargs.get("reason")) for mark in item.iter_markers("skip")]
    return any(EMPTY_PARAMS_REASON not in reason for reason in reasons)
