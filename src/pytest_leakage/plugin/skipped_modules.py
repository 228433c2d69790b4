"""Create a placeholder for each gate in a module, class or directory that skipped itself.

A placeholder fails. It has its test's id and markers, so that it can be deselected like the test.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from traceback import walk_tb
from types import TracebackType
from typing import Any

import pytest
from _pytest.python import path_matches_patterns

from pytest_leakage.errors import LeakageError
from pytest_leakage.plugin.call_graph import (
    CallGraph,
    Definition,
    Scope,
    get_call_graph,
    iter_definitions,
)
from pytest_leakage.plugin.source_scan import get_referenced_name, is_marker, iter_python_files

type TestSource = tuple[list[str], list[ast.expr], Definition]
"""The names of a test's classes and function, the decorators that apply to it, and its code."""


class SkippedCollector(pytest.Collector):
    """Replaces a module or class, which cannot be imported."""

    def collect(self) -> list[pytest.Item]:
        return []


class Placeholder(pytest.Function):
    error: LeakageError
    source_marks: list[pytest.Mark]
    line_index: int

    def setup(self) -> None:
        raise self.error

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line_index, self.nodeid.partition("::")[2]

    def remove_source_marks(self) -> None:
        """They serve only selection: the arguments that are not constants cannot be evaluated."""
        removed = {id(mark) for mark in self.source_marks if mark.name != "skip"}
        self.own_markers = [mark for mark in self.own_markers if id(mark) not in removed]


def create_placeholders(
    collector: pytest.Collector, skip_reason: str, traceback: TracebackType | None
) -> Iterator[Placeholder]:
    graph = get_call_graph(collector.config)
    namespaces = {x.f_globals.get("__file__"): x.f_globals for x, _ in walk_tb(traceback)}
    directory = next(x for x in collector.iter_parents() if isinstance(x, pytest.Directory))
    classes = [node.name for node in collector.listchain() if isinstance(node, pytest.Class)]
    scope = "class" if classes else "directory" if collector.path.is_dir() else "module"
    message = (
        f"the gate's {scope} was skipped during collection. To skip a gate on purpose, deselect "
        "it, or mark it with skipif and move the import into a fixture."
    )
    for path in _iter_test_files(collector):
        namespace = namespaces.get(str(path), {})  # what the module defined before it skipped
        for names, decorators, code in _iter_gates(graph, graph.load_module(path), []):
            if names[: len(classes)] == classes:
                parent = _create_parent(directory, path, names[:-1])
                function = eval("lambda: None", namespace)  # skipif strings read its globals
                item = Placeholder.from_parent(parent, name=names[-1], callobj=function)
                item.error = LeakageError(message, skip_reason)
                item.source_marks, item.line_index = list(_iter_marks(decorators)), code.lineno - 1
                for mark in item.source_marks:
                    item.add_marker(pytest.MarkDecorator(mark, _ispytest=True))
                item.own_markers += _evaluate_skip_marks(decorators, namespace)
                yield item


def _create_parent(directory: pytest.Collector, path: Path, classes: list[str]) -> pytest.Collector:
    module_id = pytest.Module.from_parent(directory, path=path).id
    parent = SkippedCollector.from_parent(directory, name=path.name, path=path, nodeid=module_id)
    for name in classes:
        parent = SkippedCollector.from_parent(parent, name=name)
    return parent


def _iter_test_files(collector: pytest.Collector) -> Iterator[Path]:
    if not collector.path.is_dir():
        yield collector.path
        return
    config = collector.config
    for file in iter_python_files(collector.path):
        paths = [path for path in (file, *file.parents) if path.is_relative_to(collector.path)]
        if path_matches_patterns(file, config.getini("python_files")) and not any(
            config.hook.pytest_ignore_collect(collection_path=path, config=config)
            for path in paths[:-1]
        ):
            yield file


def _iter_gates(graph: CallGraph, scope: Scope, inherited: list[ast.expr]) -> Iterator[TestSource]:
    inherited = inherited + [
        decorator
        for node in scope.node.body
        if isinstance(node, ast.Assign) and get_referenced_name(node.targets[0]) == "pytestmark"
        for decorator in getattr(node.value, "elts", [node.value])
    ]
    for node, inner_scope in iter_definitions(scope):
        decorators = inherited + node.decorator_list
        if isinstance(node, ast.ClassDef):
            if graph.inherits_gate(scope, node.bases):  # one placeholder for all inherited tests
                yield [node.name], decorators, node
            for names, inner_decorators, code in _iter_gates(graph, inner_scope, decorators):
                yield [node.name, *names], inner_decorators, code
        elif graph.is_test_name(node.name) and (
            graph.refers_to_gate(scope, decorators)
            or graph.refers_to_gate(inner_scope, [node.args, *node.body])
        ):
            yield [node.name], decorators, node


def _evaluate_skip_marks(
    decorators: list[ast.expr], namespace: dict[str, Any]
) -> list[pytest.Mark]:
    """Return the skip markers that can be evaluated with the globals in `namespace`."""
    values = [namespace.get("pytestmark")]
    if isinstance(values[0], list):
        values = values[0].copy()
    for node in decorators:
        if not isinstance(node, ast.Call) or get_referenced_name(node.func) == "skipif":
            with suppress(
                Exception, pytest.skip.Exception
            ):  # it needs a name defined after the skip
                values.append(eval(ast.unparse(node), namespace))
    marks = [value.mark for value in values if type(value) is pytest.MarkDecorator]
    return [mark for mark in marks if mark.name in ("skip", "skipif")]


def _iter_marks(decorators: list[ast.expr]) -> Iterator[pytest.Mark]:
    """An argument that is not a constant is given as source code."""
    for decorator in decorators:
        call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator)
        if is_marker(call.func) or get_referenced_name(call.func) == "skip":  # also unittest's
            args = tuple(map(_get_argument, call.args))
            kwargs = {x.arg: _get_argument(x.value) for x in call.keywords if x.arg}
            yield pytest.Mark(str(get_referenced_name(call.func)), args, kwargs, _ispytest=True)


def _get_argument(node: ast.expr) -> object:
    return node.value if isinstance(node, ast.Constant) else ast.unparse(node)
