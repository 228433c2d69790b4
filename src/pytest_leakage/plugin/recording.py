"""The recorder of a pytest test. It tracks the errors of gate functions, which a test may catch."""

import ast
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from pytest_leakage.config.request import GateRequest
from pytest_leakage.errors import GateFailedError
from pytest_leakage.gates.evaluator import GateContext
from pytest_leakage.gates.recorder import GateRecorder
from pytest_leakage.plugin.source_scan import parse_file
from pytest_leakage.results import LimitResult

RAISES_PATTERN = r"raises|RaisesExc|RaisesGroup|assertRaises(Regex)?"


class FailedCall(NamedTuple):
    error: BaseException
    results: list[LimitResult]
    is_expected: bool
    """Whether the call is inside pytest.raises or assertRaises."""


class ItemRecorder(GateRecorder):
    def __init__(
        self, test: str, context: GateContext, validate_request: Callable[[GateRequest], None]
    ) -> None:
        super().__init__(test, context)
        self._validate_request = validate_request
        self._failed_calls: list[FailedCall] = []
        self.has_new_calls = False
        """Whether a gate function was called since the test's last report."""

    def evaluate_request(self, request: GateRequest, *data: Any) -> list[LimitResult]:
        self._validate_request(request)
        return super().evaluate_request(request, *data)

    def call_gate(self, *arguments: Any) -> None:
        __tracebackhide__ = True
        start, self.has_new_calls = len(self.record.results), True
        try:
            super().call_gate(*arguments)
        except Exception as error:
            results = self.record.results[start:]
            self._failed_calls.append(FailedCall(error, results, _is_inside_raises()))
            raise

    def pop_swallowed_errors(self, error: BaseException | None) -> list[BaseException]:
        """Return the gates' errors that the test caught by accident, as in `except Exception`.

        Args:
            error: The exception that ended the test, if any.
        """
        calls, self._failed_calls, self.has_new_calls = self._failed_calls, [], False
        caught = [call for call in calls if call.error is not error]
        for call in caught:
            # If `match` differs, pytest.raises fails while it handles the gate's error.
            if call.is_expected and call.error is not getattr(error, "__context__", None):
                self._discard_if_invalid(call)
        return [call.error for call in caught if not call.is_expected]

    def _discard_if_invalid(self, call: FailedCall) -> None:
        """A test that expects `invalid` tests the gate itself, and says nothing about a model."""
        is_invalid = any(result.verdict == "invalid" for result in call.results)
        if is_invalid or not isinstance(call.error, GateFailedError):
            record, discarded = self.record, set(map(id, call.results))
            record.results = [result for result in record.results if id(result) not in discarded]
            keys = {result.measurement for result in record.results}
            record.measurements = {k: v for k, v in record.measurements.items() if k in keys}
            record.has_expected_error, self.is_interrupted = True, False


def _is_inside_raises() -> bool:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name in ("pytest_pyfunc_call", "pytest_runtest_protocol"):
            break  # the frames above belong to pytest, or to the test that runs it
        if re.fullmatch(RAISES_PATTERN, code.co_name) or _has_raises_block(code, frame.f_lineno):
            return True
    return False


def _has_raises_block(code: CodeType, line: int) -> bool:
    """Return whether a `with raises(...)` statement of `code` contains `line`."""
    if not any(re.fullmatch(RAISES_PATTERN, name) for name in code.co_names):
        return False
    return any(
        re.search(rf"\b({RAISES_PATTERN})\(", ast.unparse(context.context_expr))
        for node in ast.walk(parse_file(Path(code.co_filename)))
        if isinstance(node, ast.With) and node.lineno <= line <= (node.end_lineno or 0)
        for context in node.items
    )
