"""Track which fixture returned each value, and which fixture raised each error."""

import os
from collections.abc import Collection, Generator
from pathlib import PurePath
from typing import Any

import pytest

from pytest_leakage.config.settings import SOURCE_NAMES
from pytest_leakage.plugin.markers import get_gate_markers, list_gate_fixtures

FIXTURES = frozenset(f"leakage_{name}" for name in (*SOURCE_NAMES, "embed"))
_RAISED_BY = "_leakage_raised_by"


class FixtureValue:
    """Compared by identity: a value may be an array, which == cannot compare."""

    def __init__(self, value: Any, origin: str) -> None:
        self.value, self.origin = value, origin
        """Equal in every worker: a hash of the fixture, its scope, parameter and inputs."""


class FixtureTracker:
    def __init__(self) -> None:
        self._active: dict[str, list[FixtureValue]] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        name = fixturedef.argname
        try:
            value = yield
        except BaseException as error:
            # Stored on the error, since pytest raises it again for every later test.
            vars(error).setdefault(_RAISED_BY, set()).add(name)
            raise
        if not hasattr(request.config, "workerinput"):  # only workers need origins
            return value
        from pytest_leakage.utils.files import hash_json

        inputs = [x.origin for other in fixturedef.argnames for x in self._active.get(other, ())]
        key = fixturedef.baseid, name, request.node.nodeid, _get_param_key(fixturedef, request)
        entry = FixtureValue(value, hash_json(repr(key), inputs))
        entries = self._active.setdefault(name, [])
        entries.append(entry)
        request.addfinalizer(lambda: entries.remove(entry))
        return value

    def get_origin(self, value: Any) -> str | None:
        entries = (entry for entries in self._active.values() for entry in entries)
        return " ".join(sorted(entry.origin for entry in entries if entry.value is value)) or None


def get_raising_fixtures(error: BaseException) -> set[str]:
    return set(vars(error).get(_RAISED_BY, ()))


def copy_raising_fixtures(source: BaseException, target: BaseException) -> None:
    vars(target)[_RAISED_BY] = get_raising_fixtures(source) | get_raising_fixtures(target)


def has_gate_dependency(fixtures: Collection[str], item: pytest.Item) -> bool:
    """Return whether any of `fixtures` is a gate fixture of `item`, or a dependency of one."""
    # A marker may request its fixture at run time, and then the item does not list it.
    marker_fixtures = list_gate_fixtures(get_gate_markers(item), item)
    used = (*getattr(item, "fixturenames", ()), *fixtures, *marker_fixtures)
    required = set(FIXTURES.intersection(used))
    pending = list(required)
    while pending:
        for definition in item.session._fixturemanager.getfixturedefs(pending.pop(), item) or ():
            pending += set(definition.argnames) - required
            required.update(definition.argnames)
    return not required.isdisjoint(fixtures)


def _get_param_key(fixturedef: Any, request: Any) -> object:
    """An index is not enough: two tests may each pass their own first value indirectly."""
    param = getattr(request, "param", None)
    if param is None or type(param) in (str, int, float, bool) or issubclass(type(param), PurePath):
        return param
    for index, declared in enumerate(fixturedef.params or ()):
        if declared is param:
            return [index]
    return os.urandom(8)  # it cannot be shown to equal another worker's
