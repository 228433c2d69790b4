"""Evaluate one test's gates, from markers or function calls, and record their results."""

import json
import sys
from collections import defaultdict
from copy import replace
from pkgutil import resolve_name
from typing import Any

import msgspec

from pytest_leakage.config.request import Defaults, GateRequest, parse_request
from pytest_leakage.config.specs import GateSpec
from pytest_leakage.errors import GateFailedError, escape_lines
from pytest_leakage.gates.active_recorder import get_active_recorder
from pytest_leakage.gates.baseline import BaselineUpdate
from pytest_leakage.gates.evaluator import GateContext, GateEvaluator
from pytest_leakage.pipeline.engine import Engine, Observer
from pytest_leakage.results import LimitResult, Measurement, Outcome, RemedyComparison, Timings
from pytest_leakage.utils.files import hash_json


class GateRecord(msgspec.Struct):
    """What one test contributes to the results. An xdist worker sends it as JSON."""

    test: str
    results: list[LimitResult] = []
    measurements: dict[str, Measurement] = {}
    comparisons: list[RemedyComparison] = []
    baseline_updates: list[BaselineUpdate | None] = []
    """One per evaluation. None if it was invalid, or the baseline is not being updated."""
    subject_counts: dict[str, int] = {}
    """By the key of each gate that has a baseline limit, the number of objects evaluated."""
    used_settings: set[str] = set()
    error: str | None = None
    """Why the gate has no verdict. It must be fit for a public report."""
    outcome: Outcome = "passed"
    is_collected_gate: bool = False
    has_expected_error: bool = False
    """Whether the test expects a gate to be invalid. That gate is not among the results."""


class GateRecorder:
    def __init__(self, test: str, context: GateContext) -> None:
        self.record, self.context = GateRecord(test), context
        self.is_interrupted = False
        """Whether an exception ended the last evaluation."""
        self._subjects: defaultdict[str, dict[tuple[int, ...], object]] = defaultdict(dict)
        """By marker and id, the objects evaluated. The references keep the ids unique."""

    def evaluate_request(self, request: GateRequest, *data: Any) -> list[LimitResult]:
        record = self.record
        record.used_settings.update(request.defaulted_names)
        self.is_interrupted = True
        evaluator_class: type[GateEvaluator] = resolve_name(request.spec.evaluator)
        evaluator = evaluator_class(request, self.context, *data)
        if aliases := evaluator.index.describe_aliases():
            message = ": ".join(filter(None, [record.test, aliases]))
            self.context.engine.observer.add_terminal_message(message)
        subjects = self._subjects[request.spec.marker]
        # Two functions may have one name, so their entries differ by subject.
        subject = data[0], request.comparator if callable(request.comparator) else None
        subjects[subject_key := tuple(map(id, subject))] = subject
        results = evaluator.evaluate_limits(record.test, list(subjects).index(subject_key))
        if request.spec.key in record.subject_counts or any(
            x.spec.recorded_metric for x in results
        ):
            record.subject_counts[request.spec.key] = len(subjects)
        measurement = evaluator.create_measurement()
        # Gates on the same data share one measurement, whatever their timings.
        key = hash_json(to_json(replace(measurement, timings=Timings(None, None, 0))))[:12]
        record.measurements[key] = measurement
        record.results += [replace(result, measurement=key) for result in results]
        record.baseline_updates.append(evaluator.baseline_update)
        if exporter := self.context.error_exporter:
            exporter.save_errors(evaluator, data[0], record.test, len(record.baseline_updates))
        self.is_interrupted = False
        return results

    def call_gate(
        self, spec: GateSpec, data: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        __tracebackhide__ = True
        request = parse_request(spec, args, kwargs, self.context.settings.defaults)
        self.assert_limits_passed(self.evaluate_request(request, *data))

    def add_comparison(self, comparison: dict[str, Any]) -> None:
        """Add a table of remedies to the report. It has no verdict."""
        fields = {"test": self.record.test, **comparison}
        self.record.comparisons.append(msgspec.convert(fields, RemedyComparison))

    def assert_limits_passed(self, results: list[LimitResult]) -> None:
        __tracebackhide__ = True
        if messages := dict.fromkeys(str(result) for result in results if result.is_blocking):
            footer = self.context.settings.failure_footer
            raise GateFailedError("\n".join(messages) + (f"\n  {footer}" if footer else ""))


class _StderrObserver(Observer):
    """Outside pytest there is no terminal summary."""

    def add_terminal_message(self, message: str) -> None:
        print(escape_lines(message), file=sys.stderr)


def to_json(value: object) -> str:
    """Serialise records, which may hold numpy scalars. NaN and infinity raise ValueError."""
    return json.dumps(msgspec.to_builtins(value, enc_hook=lambda x: x.item()), allow_nan=False)


def parse_record(text: str) -> GateRecord:
    return msgspec.convert(json.loads(text), GateRecord)


def assert_gate(
    spec: GateSpec, data: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Evaluate a gate as its marker would. The first of `args` may be the attribute."""
    __tracebackhide__ = True
    if args and isinstance(args[0], str | tuple) and "attribute" not in kwargs:
        kwargs["attribute"], args = args[0], args[1:]
    recorder = get_active_recorder() or GateRecorder(
        "", GateContext(engine=Engine(observer=_StderrObserver()))
    )
    recorder.call_gate(spec, data, args, kwargs)


def create_measurement_request(spec: GateSpec, **arguments: Any) -> GateRequest:
    """Validate the arguments that are not None. The request's limit is a placeholder."""
    given = {name: value for name, value in arguments.items() if value is not None}
    return parse_request(spec, (), given, Defaults(numbers={next(iter(spec.metrics)): 1.0}))
