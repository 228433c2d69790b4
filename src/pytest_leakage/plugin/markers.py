"""Recognise gates among the collected tests, including misspelt markers."""

import re
from collections.abc import Sequence
from functools import cache
from types import FunctionType
from typing import Any

import pytest

from pytest_leakage.config.specs import GATES, METRICS, NUMBERS, GateSpec
from pytest_leakage.plugin.calls import find_gate_references, get_params
from pytest_leakage.plugin.options import read_settings

PAIR_FIXTURE = "leakage_pair_scores"
MODEL_FIXTURES = ("leakage_embedder", "leakage_detector")
LOCAL_SCOPES = (pytest.Module, pytest.Class)
BUILT_IN_MARKERS = {"filterwarnings", "parametrize", "skip", "skipif", "usefixtures", "xfail"}
MARKER_FAMILY_PATTERN = r"assert_(leakage\w*|\w+_parity|background\w*_(below|reliance))"
# Other plugins' markers may well take these three.
DISTINCTIVE_LIMITS = METRICS.keys() - {"ratio", "gap", "share"}


def format_marker_help(spec: GateSpec) -> str:
    arguments = ", ".join(["attribute", *spec.metrics, *spec.options, "waive"])
    limits = "; ".join(f"{name}, {m.limit.description}" for name, m in spec.metrics.items())
    return (
        f"{spec.marker}(*, {arguments}): a fairness gate on {', '.join(spec.fixtures)}, as in "
        f"{spec.marker}({spec.example}). Limits: {limits}. A marker with no limit takes those of "
        "the command line and the config file."
    )


def get_gate_markers(node: pytest.Item | pytest.Collector) -> list[pytest.Mark]:
    """Return the node's gate markers, outermost first."""
    return [mark for mark in node.iter_markers() if mark.name in GATES][::-1]


def list_gate_fixtures(marks: Sequence[Any], node: pytest.Item | pytest.Collector) -> list[str]:
    specs = [GATES[mark.name] for mark in marks if getattr(mark, "name", "") in GATES]
    return list(
        dict.fromkeys(name for spec in specs for name in list_spec_fixtures(spec, node, marks))
    )


def list_spec_fixtures(
    spec: GateSpec, node: pytest.Item | pytest.Collector, marks: Sequence[Any] = ()
) -> Sequence[str]:
    """Return the fixtures of the gate's data at `node`, or for its child with these `marks`.

    Pair scores replace the embeddings wherever they are set or defined, unless the test's own
    module, class or parameters define a probe set or embeddings, and no pair scores.
    """
    if not spec.takes_pair_scores:
        return spec.fixtures

    parameters = set(get_params(node))
    for mark in (*node.iter_markers(), *marks):
        if getattr(mark, "name", "") == "parametrize":
            parameters.update(re.findall(r"\w+", str(mark.args[:1] or mark.kwargs.get("argnames"))))

    def is_local(name: str) -> bool:
        return name in parameters or any(
            isinstance(x.node, LOCAL_SCOPES) for x in _list_overrides(name, node)
        )

    def is_overridden(name: str) -> bool:
        return name in parameters or bool(_list_overrides(name, node))

    setting = read_settings(node.config, node.config.option).values.get("pair_scores")
    is_hidden = any(map(is_local, ("leakage_probe_set", *spec.fixtures)))
    if not (setting or is_overridden(PAIR_FIXTURE)) or (is_hidden and not is_local(PAIR_FIXTURE)):
        return spec.fixtures
    # Pairs may name files to score, and only a user's fixture can have params.
    return [PAIR_FIXTURE, *filter(is_overridden, MODEL_FIXTURES)]


def list_ignored_models(item: pytest.Item) -> list[str]:
    """Return the model fixtures that are overridden for `item`, and that its pairs do not use.

    A project's only model may be there for other gates, and so may one that is defined with the
    pairs. Neither is listed, unless it has parameters.
    """
    parameters, settings = get_params(item), read_settings(item.config, item.config.option).values
    used_names, pending = set(), [PAIR_FIXTURE]
    while pending:
        used_names.add(name := pending.pop())
        pending += {x for y in _list_overrides(name, item) for x in y.argnames} - used_names

    def get_specificity(name: str) -> float:
        depths = (len(x.node.listchain()) for x in _list_overrides(name, item))
        return float("inf") if name in parameters else max(depths, default=0)

    def is_project_default(name: str) -> bool:
        scopes = [x.node for x in _list_overrides(name, item)]
        is_local = name in parameters or any(isinstance(x, LOCAL_SCOPES) for x in scopes)
        return not is_local and len(scopes) + (name.removeprefix("leakage_") in settings) <= 1

    return [
        name
        for name in MODEL_FIXTURES
        if name not in used_names
        and not is_project_default(name)
        and get_specificity(name) > get_specificity(PAIR_FIXTURE)
    ]


def is_marked(item: pytest.Item) -> bool:
    return any(mark.name in GATES or _is_misspelt(mark, item) for mark in item.iter_markers())


def is_gate(item: pytest.Item) -> bool:
    return is_marked(item) or bool(find_gate_references(item))


def find_misspelt_marker(item: pytest.Item) -> str | None:
    """Return its name. pytest only warns of it, and the test would pass unmeasured."""
    return next((mark.name for mark in item.iter_markers() if _is_misspelt(mark, item)), None)


def request_fixtures(collector: pytest.Collector, test: Any) -> None:
    """Add the gates' fixtures before pytest parametrises `test`, since they may have params."""
    if inherited := list_gate_fixtures(get_gate_markers(collector), collector):
        decorator = pytest.mark.usefixtures(*inherited)
        if decorator.mark not in collector.own_markers:
            collector.add_marker(decorator)
    # `test` is any object in a test module, and a proxy such as Flask's raises on attribute access.
    function = test.__func__ if type(test) in (staticmethod, classmethod) else test
    marks = vars(function).get("pytestmark") if type(function) is FunctionType else None
    if isinstance(marks, list) and (fixtures := list_gate_fixtures(marks, collector)):
        pytest.mark.usefixtures(*fixtures)(function)


def list_registered_markers(config: pytest.Config) -> list[str]:
    return [line.split(":")[0].split("(")[0].strip() for line in config.getini("markers")]


def _list_overrides(name: str, node: pytest.Item | pytest.Collector) -> list[Any]:
    """Return the definitions of the fixture `name` at `node`, apart from this plugin's."""
    definitions = node.session._fixturemanager.getfixturedefs(name, node) or ()
    return [x for x in definitions if x.func.__module__ != f"{__package__}.fixtures"]


def _is_misspelt(mark: pytest.Mark, item: pytest.Item) -> bool:
    if mark.name in BUILT_IN_MARKERS:
        return False
    has_number = not NUMBERS.keys().isdisjoint(mark.kwargs)
    has_limit = not DISTINCTIVE_LIMITS.isdisjoint(mark.kwargs)
    if not _is_similar_to_gate(mark.name.lower(), has_number, has_limit):
        return False
    return mark.name not in list_registered_markers(item.config)


@cache
def _is_similar_to_gate(name: str, has_number: bool, has_distinctive_limit: bool) -> bool:
    from difflib import SequenceMatcher

    if re.fullmatch(MARKER_FAMILY_PATTERN, name) or f"assert_{name}" in GATES:
        return True
    if has_number and any(re.search(spec.typo_pattern, name) for spec in GATES.values()):
        return True
    minimum = 0.5 if has_distinctive_limit else 0.85
    matchers = [SequenceMatcher(None, name, marker) for marker in GATES]
    return any(m.real_quick_ratio() >= minimum and m.ratio() >= minimum for m in matchers)
