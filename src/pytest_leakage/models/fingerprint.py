"""Hash the code and the plain values that are reachable from a user's callable."""

import functools
import inspect
import os
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pytest_leakage.errors import LeakageError
from pytest_leakage.models.base import Adapter
from pytest_leakage.models.bytecode import ANY_KEY, read_names
from pytest_leakage.models.devices import get_device_request
from pytest_leakage.models.distributions import is_first_party
from pytest_leakage.models.import_graph import find_project_root, hash_import_graph
from pytest_leakage.utils.files import hash_bytes, hash_json

MAX_REFERENCE_DEPTH = 5
SETTINGS_CLASS_SUFFIXES = ("Namespace", "Config", "Settings")
COLLECTION_TYPES = (tuple, list, set, frozenset)
SCALAR_TYPES = (bool, int, float, str, bytes, np.generic, Enum)


class Fingerprinted(ABC):
    """A wrapper that knows what its callable depends on."""

    @abstractmethod
    def add_dependencies(self, fingerprinter: Fingerprinter) -> None:
        """Add the callable, and the files that no reference leads to."""


class Fingerprinter:
    """Walks the references of objects, and collects their values and their source files."""

    def __init__(self) -> None:
        self._tokens: list[str | PurePath] = []
        self._source_files: set[Path] = set()
        self._visited: dict[tuple[int, int], Any] = {}  # holds each object, so its ID stays unique
        self._containers: list[Any] = []  # the mutable values that first-party code reads
        self._written_keys = defaultdict[int, set[str]](set)  # by the container's ID
        self._is_first_party = functools.cache(lambda name: is_first_party(Path(name).resolve()))

    def add_source_files(self, paths: Iterable[Path]) -> None:
        self._source_files.update(paths)

    def add_value(self, value: Any, depth: int = MAX_REFERENCE_DEPTH) -> None:
        """Add `value`, and the objects within `depth` references of it."""
        kind = type(value)
        if issubclass(kind, PurePath) or (kind is str and os.path.isabs(value)):  # noqa: PTH117
            self._tokens.append(value)
        elif value is None or issubclass(kind, SCALAR_TYPES):
            self._tokens.append(repr(value))
        elif issubclass(kind, np.ndarray):
            self._tokens.append(hash_bytes(value.tobytes()) if value.dtype != object else "")
        elif issubclass(kind, Fingerprinted):
            if self._mark_visited(value, 0):
                value.add_dependencies(self)
        elif self._mark_visited(value, depth):
            self._add_code(value)
            for reference in self._get_references(value) if depth else ():
                self.add_value(reference, depth - 1)

    def compute_hash(self) -> str:
        """Hash everything added so far, independently of where the checkout is."""
        added_ids = set()
        for container in self._containers:  # grows, since a container may hold more code
            if id(container) not in added_ids:
                added_ids.add(id(container))
                self._add_container(container)
        paths = {path.resolve() for path in self._source_files}
        roots = {find_project_root(path) for path in paths if is_first_party(path)}
        nearest_first = sorted(roots, reverse=True)
        tokens = [_relocate_path(token, nearest_first) for token in self._tokens]
        return hash_json(tokens, hash_import_graph(paths))

    def _mark_visited(self, value: Any, depth: int) -> bool:
        """Return whether `value` is new. Whether two containers are one object must not matter."""
        if type(value) in (tuple, list, dict, set, frozenset):
            return True
        is_new = (id(value), depth) not in self._visited
        self._visited[id(value), depth] = value
        return is_new

    def _add_code(self, value: Any) -> None:
        """Add the source file and the loaded bytecode of `value`, and of the code that it calls.

        The bytecode differs from the file if that was edited after its import.
        """
        pending = [value]
        while pending:
            value = pending.pop()
            if not self._mark_visited(value, -1):
                continue
            kind = type(value)
            if issubclass(kind, ModuleType):
                self._add_namespace(vars(value))
            elif kind is FunctionType:
                if self._add_namespace(value.__globals__):
                    self._tokens.append(_hash_code(value.__code__))
                    pending += self._add_constants(value)
                pending += filter(callable, _get_cell_values(value).values())
            elif kind is MethodType:
                pending += [value.__func__, value.__self__]
            elif issubclass(kind, Fingerprinted):
                self.add_value(value)
            elif issubclass(kind, type):
                pending += [*value.__bases__, *self._add_class(value)]
            elif callable(value):
                pending += [kind, inspect.getattr_static(value, "__wrapped__", kind)]
            else:
                pending.append(kind)

    def _add_namespace(self, namespace: dict[str, Any]) -> bool:
        """Add the file of a module's `namespace`, and return whether the module is first-party."""
        if not isinstance(file_name := namespace.get("__file__"), str):
            return namespace.get("__spec__") is None  # a notebook, as opposed to a built-in module
        self._source_files.add(Path(file_name))
        return self._is_first_party(file_name)

    def _add_class(self, cls: type) -> list[Any]:
        """Add the file of `cls`, and return its methods if it is first-party."""
        members: list[Any] = [
            member.fget if type(member) is property else member for member in vars(cls).values()
        ]
        members = [m.__func__ if type(m) in (staticmethod, classmethod) else m for m in members]
        methods = [member for member in members if type(member) is FunctionType]
        # Several conftest.py files share one entry in sys.modules, so prefer a method's globals.
        namespaces = [method.__globals__ for method in methods]
        namespaces.append(getattr(sys.modules.get(cls.__module__), "__dict__", {}))
        own = [space for space in namespaces if space.get("__name__") == cls.__module__]
        return methods if own and self._add_namespace(own[0]) else []

    def _add_constants(self, function: FunctionType) -> list[Any]:
        """Add the immutable values that `function` reads, as in `helper.SCALE`. Return the rest.

        Names that it assigns are likely to be caches and counters. Mutable values are added last,
        when all writes to them are known.
        """
        chains, assigned_names = read_names(function.__code__)
        scope, others = function.__globals__ | _get_cell_values(function), []
        for chain in chains:
            name, *attributes = chain.names
            value = scope.get(name)
            while (
                attributes
                and issubclass(type(value), ModuleType)
                and self._add_namespace(vars(value))
            ):
                value = vars(value).get(name := attributes.pop(0))
            self._written_keys[id(value)].update(chain.written_keys)
            if name in assigned_names or value is None:
                continue
            if _is_constant(value):
                self.add_value(value)
            else:
                others.append(value)
        self._containers += others
        return others

    def _add_container(self, container: Any) -> None:
        """Add the entries of settings or of a registry, except those that the callable writes."""
        written_keys, kind = self._written_keys[id(container)], type(container)
        cls = container if issubclass(kind, type) else kind
        if issubclass(kind, dict):
            entries = dict(container)
        elif issubclass(kind, COLLECTION_TYPES):
            entries = dict(enumerate(self._get_references(container)))
        elif issubclass(kind, np.ndarray):
            entries = {"": container}
        elif _is_settings_class(cls):
            entries = _get_attributes(container)
            for method in self._add_class(cls):
                if not method.__name__.endswith("init__"):
                    written_keys |= read_names(method.__code__)[1]
        elif self._add_class(cls):  # its methods may write to any attribute
            entries, written_keys = _get_attributes(container), {ANY_KEY}
        else:
            return
        if ANY_KEY not in written_keys:
            self.add_value({key: entries[key] for key in entries if key not in written_keys})
            return
        # Registered functions count even here. Unlike closures, they are not computed results.
        for entry in entries.values():
            is_nested = issubclass(type(entry), (dict, *COLLECTION_TYPES))
            for member in self._get_references(entry) if is_nested else [entry]:
                if type(member) is FunctionType and "<locals>" not in member.__qualname__:
                    self._add_code(member)

    def _get_references(self, value: Any) -> list[Any]:
        """Return the objects that `value` refers to directly and that can affect its output."""
        if isinstance(value, dict):
            return [part for entry in value.items() for part in entry]
        if isinstance(value, tuple | list):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *self._get_references(value.keywords)]
        if isinstance(value, Adapter):
            return _get_adapter_references(value)
        if isinstance(value, MethodType):
            owner = value.__self__
            is_known = isinstance(owner, Adapter | Fingerprinted | type)
            state = [owner] if is_known else getattr(owner, "__dict__", {}).values()
            return [value.__func__, *state]
        if isinstance(value, FunctionType):
            captured = list(_get_cell_values(value).values())
            # A library's globals are internal state, which may differ between runs.
            if self._add_namespace(value.__globals__):
                names = (chain.names[0] for chain in read_names(value.__code__)[0])
                captured += map(value.__globals__.get, dict.fromkeys(names))
            return [value.__qualname__, value.__defaults__, value.__kwdefaults__, *captured]
        if isinstance(value, type | ModuleType):
            return []
        if is_dataclass(value):
            return [getattr(value, field.name, None) for field in fields(value)]
        has_settings = callable(value) or _is_settings_class(type(value))
        return list(getattr(value, "__dict__", {}).values()) if has_settings else []


def _get_adapter_references(adapter: Adapter) -> list[Any]:
    """Return the adapter's fingerprint and attributes, without those that loading it sets."""
    references = [
        value
        for name, value in vars(adapter).items()
        if name not in vars(Adapter)
        and not isinstance(getattr(type(adapter), name, None), functools.cached_property)
    ]
    with suppress(LeakageError):  # if the callable uses the adapter, that call raises it
        references.append(adapter.get_info(get_device_request()).fingerprint)
    return references


def _get_cell_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            values[name] = cell.cell_contents
    return values


def _get_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of an instance or class, without evaluating its properties."""
    return {
        name: getattr(value, name, None) if inspect.ismemberdescriptor(member) else member
        for name, member in inspect.getmembers_static(value)
        if not name.startswith("__")
    }


def _is_settings_class(cls: type) -> bool:
    return is_dataclass(cls) or cls.__name__.endswith(SETTINGS_CLASS_SUFFIXES)


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    return value is None or issubclass(type(value), (*SCALAR_TYPES, PurePath))


def _hash_code(code: CodeType) -> str:
    return hash_json(code.co_code.hex(), code.co_names, _describe_constant(code.co_consts))


def _describe_constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _hash_code(value)
    if isinstance(value, frozenset):  # its order depends on the process's hash seed
        return sorted(map(repr, value))
    return list(map(_describe_constant, value)) if isinstance(value, tuple) else repr(value)


def _relocate_path(token: str | PurePath, project_roots: list[Path]) -> str:
    """Return `token`, or if it is a path, a form of it that is the same in every checkout."""
    if not os.path.isabs(token) or "\0" in str(token):  # noqa: PTH117
        return str(token)
    path = Path(os.path.realpath(token))
    for root in project_roots:
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    if any(root.is_relative_to(path) for root in project_roots):
        return ".."
    return token if isinstance(token, str) else token.name
