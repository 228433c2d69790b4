"""Run each test's gates, and attach their record to its reports. Registered in every process."""

import re
from collections.abc import Generator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_leakage.config.specs import GATES
from pytest_leakage.errors import LeakageError, UsageError, escape_line
from pytest_leakage.gates.active_recorder import activate_recorder
from pytest_leakage.plugin.calls import find_gate_references, get_params
from pytest_leakage.plugin.fixture_tracker import copy_raising_fixtures
from pytest_leakage.plugin.markers import (
    PAIR_FIXTURE,
    get_gate_markers,
    is_gate,
    is_marked,
    list_ignored_models,
    list_registered_markers,
    list_spec_fixtures,
    request_fixtures,
)
from pytest_leakage.plugin.state import SKIP_HINT, PluginState, discard_report, is_running_tests

if TYPE_CHECKING:
    from pytest_leakage.config.request import GateRequest
    from pytest_leakage.plugin.recording import ItemRecorder
    from pytest_leakage.plugin.skipped_modules import Placeholder
    from pytest_leakage.results import LimitResult

RECORDER = pytest.StashKey["ItemRecorder | None"]()
COLLECTED_GATES_KEY = "leakage_collected_gates"
RECORD_ATTRIBUTE = "leakage_record"
MESSAGES_ATTRIBUTE = "leakage_messages"
PROPERTY_PREFIX = "leakage."
UNGUARDED_MESSAGE = (
    "WARNING: wherever pytest-leakage is not installed or not loaded, a gate's marker does nothing "
    "and its test passes. Add pytest-leakage to required_plugins in pytest's config file."
)


class Runner:
    def __init__(self, state: PluginState) -> None:
        self._state = state
        self._placeholders: dict[str, Placeholder] = {}
        self._cases_without_gate: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        excinfo = getattr(report, "call", None) and report.call.excinfo
        if excinfo and isinstance(excinfo.value, LeakageError) and excinfo.value.private:
            from pytest_leakage.plugin.outcomes import set_message

            set_message(report, "", excinfo.value)
        if report.skipped and isinstance(report.longrepr, tuple):
            from pytest_leakage.plugin.skipped_modules import create_placeholders

            placeholders = create_placeholders(
                collector, report.longrepr[2], excinfo and excinfo.tb
            )
            self._placeholders |= {item.nodeid: item for item in placeholders}
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        items += self._placeholders.values()
        yield
        for placeholder in self._placeholders.values():
            placeholder.remove_source_marks()

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, obj: object
    ) -> Generator[None, Any, Any]:
        request_fixtures(collector, obj)
        nodes = yield
        # Only here are all the cases known: a node id or --last-failed drops some silently.
        if (
            isinstance(nodes, list)
            and nodes
            and get_params(nodes[0])
            and find_gate_references(nodes[0])
        ):
            from pytest_leakage.plugin.missed_calls import list_cases_without_gate

            self._cases_without_gate.update(list_cases_without_gate(nodes))
        return nodes

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._add_gates(items, is_selected=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        state, gates = self._state, self._add_gates(session.items, is_selected=True)
        # Report a usage error at once, not after another gate has embedded for half an hour.
        malformed = set(filter(self._has_usage_error, gates))
        session.items.sort(key=lambda item: item not in malformed)
        getattr(state.config, "workeroutput", {})[COLLECTED_GATES_KEY] = state.collected_gates
        if gates and is_running_tests(state.config.option):
            discard_report(state.settings)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        with activate_recorder(lambda: self._get_recorder(item)):
            return (yield)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Runs after pytest has read the skip markers, and before it sets up any fixture."""
        item.stash[RECORDER] = None  # a rerun starts with no results
        if item.nodeid in self._state.collected_gates and self._state.parse_markers(item):
            self._get_recorder(item)
            if not _is_plugin_required(item.config):
                self._state.messages.append((UNGUARDED_MESSAGE, False))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        requests = self._state.parse_markers(item) if is_marked(item) else []
        if not requests or getattr(getattr(item, "obj", None), "__unittest_skip__", False):
            return
        recorder, results = self._get_recorder(item), []
        get_pairs = cache(partial(_get_scored_pairs, item, requests))  # one baseline subject
        for request in requests:
            uses_pairs = PAIR_FIXTURE in list_spec_fixtures(request.spec, item)
            if uses_pairs and (pairs := get_pairs()) is not None:
                data = [pairs]
            else:
                data = [_get_fixture_value(item, name) for name in request.spec.fixtures]
            results += recorder.evaluate_request(request, *data)
        recorder.assert_limits_passed(results)

    @pytest.hookimpl(trylast=True, specname="pytest_runtest_call")
    def pytest_require_gate_call(self, item: pytest.Item) -> None:
        """Runs after the body."""
        if item.nodeid not in self._state.collected_gates or item.stash.get(RECORDER, None):
            return
        from pytest_leakage.plugin.missed_calls import is_gate_call_missed

        if is_gate_call_missed(item):
            raise LeakageError(
                f"the test returned without calling its gate. {SKIP_HINT} If the gate applies to "
                "only some parameters, move it to a test of its own."
            )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """The outermost wrapper, so that it can override xfail."""
        original_excinfo = call.excinfo
        report = yield
        state, recorder, reason = self._state, item.stash.get(RECORDER, None), None
        if call.when == "teardown" and not (recorder and recorder.has_new_calls):
            return report
        is_gate = item.nodeid in state.collected_gates
        if call.excinfo and original_excinfo and call.excinfo is not original_excinfo:
            # pytest has replaced a unittest.SkipTest with its own exception.
            copy_raising_fixtures(original_excinfo.value, call.excinfo.value)
            call.excinfo.value.__context__ = original_excinfo.value
        if call.excinfo or recorder or is_gate:
            from pytest_leakage.plugin.outcomes import resolve_outcome

            error = call.excinfo.value if call.excinfo else None
            reason = resolve_outcome(report, item, error, recorder)
        if state.messages:
            setattr(report, MESSAGES_ATTRIBUTE, state.messages.copy())
            state.messages.clear()
        if recorder or reason or is_gate:
            self._attach_record(report, item, recorder, reason)
        return report

    def _add_gates(self, items: list[pytest.Item], is_selected: bool) -> list[pytest.Item]:
        """Register the gates among `items`, and return them."""
        state, placeholders = self._state, self._placeholders
        gates = [item for item in items if item.nodeid in placeholders or is_gate(item)]
        gates = [x for x in gates if x.nodeid not in self._cases_without_gate or is_marked(x)]
        state.collected_gates |= {item.nodeid: is_selected for item in gates}
        state.gate_items += [item for item in gates if item.nodeid not in placeholders]
        return gates

    def _get_recorder(self, item: pytest.Item) -> ItemRecorder:
        from pytest_leakage.plugin.recording import ItemRecorder

        state = self._state
        if (recorder := item.stash.get(RECORDER, None)) is None:
            if is_running_tests(item.config.option):
                discard_report(state.settings)
            recorder = ItemRecorder(
                item.nodeid, state.session.context, state.validate_unused_limits
            )
            item.stash[RECORDER] = recorder
        return recorder

    def _has_usage_error(self, item: pytest.Item) -> bool:
        try:
            self._state.parse_markers(item)
        except LeakageError:
            return True
        return False

    def _attach_record(
        self,
        report: pytest.TestReport,
        item: pytest.Item,
        recorder: ItemRecorder | None,
        error: str | None,
    ) -> None:
        from pytest_leakage.config.request import list_defaulted_names
        from pytest_leakage.gates.recorder import GateRecord, to_json

        record = recorder.record if recorder else GateRecord(item.nodeid)
        record.error = record.error or error  # each subtest has a report of its own
        record.is_collected_gate = item.nodeid in self._state.collected_gates
        record.used_settings |= self._state.used_sources
        for mark in get_gate_markers(item):  # also if the gate never ran
            record.used_settings.update(list_defaulted_names(GATES[mark.name], mark.kwargs))
        setattr(report, RECORD_ATTRIBUTE, to_json(record))  # xdist cannot send every type
        others = [p for p in item.user_properties if not str(p[0]).startswith(PROPERTY_PREFIX)]
        properties = others + _create_junit_properties(record.results)
        item.user_properties[:] = report.user_properties = properties


def _is_plugin_required(config: pytest.Config) -> bool:
    """Return whether this run's configuration would fail without the plugin."""
    if any(re.match(r"pytest-leakage(?![\w.-])", x) for x in config.getini("required_plugins")):
        return True
    is_strict = config.getini("strict_markers")
    if is_strict is None:
        is_strict = config.getini("strict")
    # Strict markers are no guard if the project registers a gate's marker too.
    gate_markers = [name for name in list_registered_markers(config) if name in GATES]
    return bool(is_strict) and len(gate_markers) == len(GATES)


def _create_junit_properties(results: list[LimitResult]) -> list[tuple[str, object]]:
    properties: list[tuple[str, object]] = []
    for result in results:
        prefix = f"{PROPERTY_PREFIX}{escape_line(result.attribute)}.{result.metric}"
        properties.append((f"{prefix}.verdict", result.verdict))
        for name in ("limit", "estimate", "low", "high"):
            if (value := getattr(result, name)) is not None:
                properties.append((f"{prefix}.{name}", f"{value:.{result.digits}f}"))
    return properties


def _get_scored_pairs(item: pytest.Item, requests: list[GateRequest]) -> Any:
    """Return the pair scores or None. Embed the files of pairs that have no scores."""
    from pytest_leakage.config.request import validate_threshold
    from pytest_leakage.data.labels import resolve_attribute
    from pytest_leakage.data.pair_scores import PairScores

    get_value = partial(_get_fixture_value, item)
    if (pairs := get_value(PAIR_FIXTURE)) is not None and not isinstance(pairs, PairScores):
        raise UsageError(f"{PAIR_FIXTURE} must return PairScores, not {type(pairs).__name__}.")
    if pairs is None:
        return None
    if pairs.scores is not None or pairs.embeddings is not None:
        if names := [name for name in list_ignored_models(item) if get_value(name) is not None]:
            raise UsageError(
                f"{names[0]} is overridden for this test, but {PAIR_FIXTURE} has scores already, "
                f"so the gate would not run it. To test the model, define {PAIR_FIXTURE} beside "
                "it, and return None or pairs without scores. To test the stored scores, move the "
                "marker to a test that does not have the override."
            )
        return pairs
    for request in requests:  # before any model loads
        if request.spec.takes_pair_scores:
            resolve_attribute(pairs.probe_set.labels, request.attribute)
            validate_threshold(request)
    if (embedder := get_value("leakage_embedder")) is None:
        raise UsageError("the pairs have no scores, so their files need leakage_embedder.")
    embed = get_value("leakage_embed")
    return pairs.with_embeddings(embed(pairs.probe_set, embedder, get_value("leakage_detector")))


def _get_fixture_value(item: pytest.Item, name: str) -> Any:
    """pytest has set the fixture up already, unless the marker is on a pytest.param."""
    if not isinstance(item, pytest.Function):
        raise UsageError(f"the marker needs a test function, not a {type(item).__name__}.")
    try:
        return item._request.getfixturevalue(name)
    except pytest.fail.Exception as error:
        if "has no parameter defined" not in str(error):  # pytest has no exception type for it
            raise
        raise UsageError(
            "the marker is on a pytest.param, and a leakage_ fixture has params=. "
            f"Add {name} to the test's arguments."
        ) from None
