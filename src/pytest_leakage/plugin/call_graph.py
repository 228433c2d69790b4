"""Follow the names in a test's source code to a gate, through the project's own modules."""

import ast
import copy
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_leakage.config.specs import GATES
from pytest_leakage.plugin.source_scan import THIRD_PARTY_DIRECTORIES, parse_file

type Function = ast.FunctionDef | ast.AsyncFunctionDef
type Definition = Function | ast.ClassDef
type Chain = tuple[str, ...]
"""An expression as a sequence: `Audit().run` is ("Audit", CALL, "run")."""
type Reference = tuple[Scope, Chain]

CALL, FIXTURE_CALL, ANY_TEST = "()", "(fixture)", "(test)"
MAX_CHAIN_LENGTH = 10  # recursive definitions would extend a chain for ever
MAX_REFERENCES = 2000  # per search, nearest first: a test may reach all of a large project
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
BRANCHES = (
    *(ast.If, ast.IfExp, ast.BoolOp, ast.Match, ast.ExceptHandler, ast.Lambda, *FUNCTIONS),
    *(ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
_CALL_GRAPH = pytest.StashKey["CallGraph"]()


class Scope(NamedTuple):
    path: Path
    node: ast.Module | Definition
    parent: Scope | None = None


class CallGraph:
    def __init__(self, config: pytest.Config) -> None:
        self._root, self._patterns = config.rootpath, config.getini("python_functions")
        self.load_module = cache(lambda path: Scope(path, parse_file(path)))
        self._get_bindings = cache(_group_bindings)

    def is_test_name(self, name: str) -> bool:
        return any(name.startswith(x) or fnmatch(name, x) for x in self._patterns)

    def refers_to_gate(self, scope: Scope, nodes: Iterable[ast.AST]) -> bool:
        """Return whether `nodes` name a gate, or a helper, alias or fixture that may reach one."""
        return self._search(_list_references(scope, nodes), is_strict=False)

    def inherits_gate(self, scope: Scope, bases: Iterable[ast.expr]) -> bool:
        return self._search([(scope, (*_get_chain(x), ANY_TEST)) for x in bases], is_strict=False)

    def calls_gate(self, scope: Scope, nodes: Iterable[ast.AST]) -> bool:
        """Return whether one of `nodes` calls a gate, or a helper that always calls one."""
        return self._search(_list_calls(scope, nodes), is_strict=True)

    def _search(self, pending: list[Reference], is_strict: bool) -> bool:
        visited: set[Reference] = set()
        for reference in pending:  # breadth-first: the loop extends the list
            scope, chain = reference
            if not GATES.keys().isdisjoint(chain[-2:-1] if is_strict else chain):
                return True
            is_within_bounds = 0 < len(chain) <= MAX_CHAIN_LENGTH and len(visited) < MAX_REFERENCES
            if is_within_bounds and reference not in visited:
                visited.add(reference)
                pending += self._resolve_name(scope, chain, is_strict)
        return False

    def _resolve_name(self, scope: Scope, chain: Chain, is_strict: bool) -> Iterator[Reference]:
        """Yield what `chain` refers to, once its first name is replaced by its definition."""
        name, rest, bindings = chain[0], chain[1:], self._get_bindings(scope.node)
        for node in bindings.get(name, ()):
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    yield from _resolve_function(Scope(scope.path, node, scope), rest, is_strict)
                case ast.ClassDef():
                    yield from self._resolve_member(Scope(scope.path, node, scope), rest)
                case ast.arg():
                    yield from self._resolve_parameter(scope, chain)
                case ast.Import() | ast.ImportFrom():
                    yield from self._resolve_import(scope, node, chain)
                case _ if (value := _get_chain(node))[0] != name:
                    yield scope, value + rest
                    yield from () if is_strict else _list_references(scope, [node])
        if scope.parent is None:
            for node in () if name in bindings else bindings.get("*", ()):
                assert isinstance(node, ast.ImportFrom)
                yield from self._resolve_import(scope, node, chain)
        elif name not in bindings:  # a method cannot read its class's names without `self`
            is_in_class = isinstance(scope.parent.node, ast.ClassDef)
            yield (is_in_class and scope.parent.parent) or scope.parent, chain

    def _resolve_member(self, scope: Scope, chain: Chain) -> Iterator[Reference]:
        assert isinstance(scope.node, ast.ClassDef)
        assert scope.parent
        member = ("__init__", CALL) if chain == (CALL,) else chain[chain[:1] == (CALL,) :]
        bindings = self._get_bindings(scope.node)
        if member == (ANY_TEST,):
            yield from _list_references(scope.parent, scope.node.decorator_list)
            yield from (
                (scope, (x,)) for x in bindings if self.is_test_name(x) or x == "pytestmark"
            )
        if member and member[0] in bindings:
            yield scope, member
        elif member:
            yield from ((scope.parent, _get_chain(base) + member) for base in scope.node.bases)

    def _resolve_parameter(self, scope: Scope, chain: Chain) -> Iterator[Reference]:
        assert isinstance(scope.node, FUNCTIONS)
        assert scope.parent
        name, rest, parent = chain[0], chain[1:], scope.parent
        if name in ("self", "cls") and isinstance(parent.node, ast.ClassDef):
            yield from self._resolve_member(parent, rest)
        elif self.is_test_name(scope.node.name) or _is_fixture(scope.node):
            directories = [x for x in scope.path.parents if x.is_relative_to(self._root)]
            conftests = [self.load_module(x / "conftest.py") for x in directories]
            for owner in filter(None, [parent, parent.parent, *conftests]):
                if self._get_bindings(owner.node).get(name, [scope.node]) != [scope.node]:
                    yield owner, (name, FIXTURE_CALL, *rest)
                    break  # it overrides the fixtures of the outer scopes

    def _resolve_import(
        self, scope: Scope, node: ast.Import | ast.ImportFrom, chain: Chain
    ) -> Iterator[Reference]:
        [alias], level = node.names, getattr(node, "level", 0)
        package = re.findall(r"\w+", getattr(node, "module", None) or "")
        chain = (*(alias.name.split(".") if alias.asname else chain[:1]), *chain[1:])
        yield self.load_module(self._root), chain  # an empty scope: the name may be a gate's
        for root in scope.path.parents[level - 1 : level] if level else self._list_roots(scope):
            for index in range(0 if package or level else 1, len(chain)):
                path = root.joinpath(*package, *chain[:index])
                files = path / "__init__.py", Path(f"{path}.py")
                yield from ((self.load_module(x), chain[index:]) for x in files if x.is_file())
                if not path.is_dir():
                    break

    def _list_roots(self, scope: Scope) -> list[Path]:
        """Return the project's entries of sys.path. An environment may be inside the project."""
        return [
            path
            for path in {scope.path.parent, self._root, *map(Path, sys.path)}
            if path.is_relative_to(self._root)
            and path.name not in THIRD_PARTY_DIRECTORIES
            and path != Path(sysconfig.get_path("stdlib"))
        ]


def get_call_graph(config: pytest.Config) -> CallGraph:
    return config.stash.setdefault(_CALL_GRAPH, CallGraph(config))


def iter_definitions(scope: Scope) -> Iterator[tuple[Definition, Scope]]:
    """Yield the functions and classes of `scope`, including those inside an if, try or with."""
    for node in _iter_local_nodes(scope.node):
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield node, Scope(scope.path, node, scope)


def iter_unconditional_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield the nodes that run on every call, unless an exception is raised."""
    for node in nodes:
        if not isinstance(node, BRANCHES):
            yield node
            yield from iter_unconditional_nodes(ast.iter_child_nodes(node))
        if not isinstance(node, FUNCTIONS) and any(type(x) is ast.Return for x in ast.walk(node)):
            return


def _resolve_function(scope: Scope, chain: Chain, is_strict: bool) -> Iterator[Reference]:
    function = scope.node
    assert isinstance(function, FUNCTIONS)
    if chain[:1] == (FIXTURE_CALL,) and not _is_fixture(function):
        return
    if chain[1:] and chain[0] in (CALL, FIXTURE_CALL):
        for node in _iter_local_nodes(function):
            if isinstance(node, ast.Return | ast.Yield) and node.value:
                yield scope, _get_chain(node.value) + chain[1:]
    elif not is_strict:
        yield from _list_references(scope, _remove_optional_statements(function, chain))
    elif chain == (CALL,):
        yield from _list_calls(scope, iter_unconditional_nodes(function.body))


def _remove_optional_statements(function: Function, passed: Chain) -> Iterator[ast.AST]:
    """Omit each `if` with no `else` that tests an optional parameter, unless it is `passed`."""
    args = function.args
    optional = [*(args.posonlyargs + args.args)[::-1][: len(args.defaults)], *args.kwonlyargs]
    parameters = {node.arg for node in optional if f"{node.arg}=" not in passed}
    for node in ast.iter_child_nodes(function):
        condition = ast.walk(node.test) if isinstance(node, ast.If) and not node.orelse else ()
        if not any(isinstance(x, ast.Name) and x.id in parameters for x in condition):
            yield node


def _is_fixture(function: Function) -> bool:
    return any("fixture" in _get_chain(decorator) for decorator in function.decorator_list)


def _group_bindings(owner: ast.AST) -> dict[str, list[ast.AST]]:
    """By name, the definitions, parameters, assigned values and single-name imports in `owner`."""
    pairs: list[tuple[str, ast.AST]] = []
    for node in _iter_local_nodes(owner):
        match node:
            case (
                ast.FunctionDef(name)
                | ast.AsyncFunctionDef(name)
                | ast.ClassDef(name)
                | ast.arg(name)
            ):
                pairs.append((name, node))
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if node.value:
                pairs.append((name, node.value))
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                pairs += [
                    (x.asname or x.name.partition(".")[0], copy.replace(node, names=[x]))
                    for x in aliases
                ]
    bindings: dict[str, list[ast.AST]] = {}
    for name, node in pairs:
        bindings.setdefault(name, []).append(node)
    return bindings


def _iter_local_nodes(owner: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(owner):
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.Lambda)):
            yield from _iter_local_nodes(node)


def _list_references(scope: Scope, roots: Iterable[ast.AST]) -> list[Reference]:
    """A call also yields its function's chain with each keyword that it does not set to false."""
    nodes = [node for root in roots for node in ast.walk(root)]
    keywords = [
        (*_get_chain(call.func), f"{keyword.arg}=")
        for call in nodes
        if isinstance(call, ast.Call)
        for keyword in call.keywords
        if keyword.arg and getattr(keyword.value, "value", True)
    ]
    return [(scope, chain) for chain in [*map(_get_chain, nodes), *keywords] if any(chain)]


def _list_calls(scope: Scope, nodes: Iterable[ast.AST]) -> list[Reference]:
    return [(scope, _get_chain(node)) for node in nodes if isinstance(node, ast.Call)]


def _get_chain(node: ast.AST) -> Chain:
    match node:
        case ast.Name(name) | ast.arg(name):
            return (name,)
        case ast.Attribute(value, name):
            return *_get_chain(value), name
        case ast.Call(function):
            return *_get_chain(function), CALL
    return ("",)
