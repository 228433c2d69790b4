"""Find the gate functions that a test refers to, directly or through helper functions."""

from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pytest

from pytest_leakage.config.specs import GATES, GateSpec

type GateReferences = dict[str, set[str]]
"""By name in a test's body, the gate functions that the name leads to."""

_REFERENCES = pytest.StashKey[dict[object, GateReferences]]()
_GATE_IMPORTS = frozenset({*GATES, "pytest_leakage"})


def list_called_gates(item: pytest.Item) -> list[GateSpec]:
    names = set().union(*find_gate_references(item).values())
    return [spec for name, spec in GATES.items() if name in names]


def find_gate_references(item: pytest.Item) -> GateReferences:
    if not isinstance(item, pytest.Function):
        return {}
    cache = item.config.stash.setdefault(_REFERENCES, {})
    if (key := (item.parent, item.originalname)) not in cache:
        function = get_test_function(item)
        cache[key] = _find_references(function, item.cls, {function}) if function else {}
    return cache[key]


def get_test_function(item: pytest.Item) -> FunctionType | None:
    return _unwrap_function(getattr(item, "function", None))


def get_params(item: object) -> dict[str, object]:
    return getattr(getattr(item, "callspec", None), "params", {})


def _find_references(
    function: FunctionType, cls: type | None, ancestors: set[FunctionType]
) -> GateReferences:
    names, scope = set(_iter_names(function.__code__)), function.__globals__
    references = {name: {name} for name in names & GATES.keys()}
    modules = [value for name in names if type(value := scope.get(name)) is ModuleType]
    namespaces = [scope, *map(vars, modules), *map(vars, cls.__mro__ if cls else ())]
    for namespace in namespaces:
        for name in names & namespace.keys():
            helper = _unwrap_function(namespace[name])
            if helper is None or helper in ancestors:
                continue
            if helper.__name__ in GATES:  # an alias
                references[name] = {helper.__name__}
            elif helper.__globals__ is scope or helper.__globals__.keys() & _GATE_IMPORTS:
                ancestors.add(helper)
                if found := _find_references(helper, cls, ancestors):
                    references[name] = set().union(*found.values())
                    ancestors.remove(helper)  # another name may lead to it too
    return references


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _iter_names(constant)


def _unwrap_function(value: Any) -> FunctionType | None:
    """Test only the type of `value`: a proxy such as Flask's raises on attribute access."""
    if type(value) is partial:
        return _unwrap_function(value.func)
    if type(value) in (staticmethod, classmethod):
        return _unwrap_function(value.__func__)
    if type(value) is not FunctionType:
        return None
    return _unwrap_function(vars(value).get("__wrapped__")) or value
