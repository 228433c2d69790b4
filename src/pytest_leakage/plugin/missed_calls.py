"""Decide from a test's source code whether it should have called a gate that it did not call."""

import ast
import re
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_leakage.config.specs import GATES
from pytest_leakage.plugin.call_graph import (
    Scope,
    get_call_graph,
    iter_definitions,
    iter_unconditional_nodes,
)
from pytest_leakage.plugin.calls import find_gate_references, get_params, get_test_function
from pytest_leakage.plugin.source_scan import get_referenced_name

# A test of a helper may mock its gate, or expect an exception before it.
HELPER_TEST_PATTERN = r"(?i).*(patch|mock|raises|suppress).*"
PURE_NODES = (
    *(ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Compare, ast.BoolOp, ast.UnaryOp),
    *(ast.Load, ast.cmpop, ast.boolop, ast.unaryop),
)


def has_gate_call(item: pytest.Item) -> bool:
    """Return whether the body calls a gate, or a helper that always calls one."""
    scope = _find_scope(item)
    nodes = _iter_reachable_nodes(scope.node.body, get_params(item)) if scope else ()
    return scope is not None and get_call_graph(item.config).calls_gate(scope, nodes)


def list_cases_without_gate(cases: list[pytest.Function]) -> list[str]:
    """Return the ids of the `cases` whose parameters rule out a gate that another case reaches."""
    if (scope := _find_scope(cases[0])) is None:
        return []
    names = set(find_gate_references(cases[0]))
    node_ids = [
        case.nodeid
        for case in cases
        if names.isdisjoint(
            map(get_referenced_name, _iter_reachable_nodes(scope.node.body, get_params(case)))
        )
    ]
    return node_ids if len(node_ids) < len(cases) else []


def is_gate_call_missed(item: pytest.Item) -> bool:
    """Return whether a test that returned without calling a gate is invalid."""
    if not GATES.keys().isdisjoint(find_gate_references(item)):
        return True
    if (scope := _find_scope(item)) is None:
        return False
    names = filter(None, map(get_referenced_name, ast.walk(scope.node)))
    return (
        has_gate_call(item)
        and not get_call_graph(item.config).calls_gate(
            scope, iter_unconditional_nodes(scope.node.body)
        )
        and not any(re.fullmatch(HELPER_TEST_PATTERN, name) for name in names)
    )


def _find_scope(item: pytest.Item) -> Scope | None:
    if (function := get_test_function(item)) is None:
        return None
    code = function.__code__
    pending = [get_call_graph(item.config).load_module(Path(code.co_filename))]
    while pending:
        for node, scope in iter_definitions(pending.pop()):
            if [*node.decorator_list, node][0].lineno == code.co_firstlineno:
                return scope
            pending.append(scope)
    return None


def _iter_reachable_nodes(
    nodes: Iterable[ast.AST], params: Mapping[str, object]
) -> Generator[ast.AST, None, bool]:
    """Omit the branches that `params` rule out. Return whether `nodes` end in a return."""
    for node in nodes:
        yield node
        if (
            isinstance(node, ast.If)
            and (value := _evaluate_condition(node.test, params)) is not None
        ):
            if (yield from _iter_reachable_nodes(node.body if value else node.orelse, params)):
                return True
            continue
        for child in ast.iter_child_nodes(node):
            yield from _iter_reachable_nodes([child], params)
        if isinstance(node, ast.Return):
            return True
    return False


def _evaluate_condition(condition: ast.expr, params: Mapping[str, object]) -> bool | None:
    """Return None unless `condition` consists of `params`, literals and operators."""
    if params and all(isinstance(node, PURE_NODES) for node in ast.walk(condition)):
        with suppress(Exception):  # another name, or an array
            return bool(eval(ast.unparse(condition), {"__builtins__": {}, **params}))
    return None
