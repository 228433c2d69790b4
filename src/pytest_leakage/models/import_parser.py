"""Read the imports of a Python source file without executing it."""

import ast
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pytest_leakage.utils.files import hash_file

IMPORT_FUNCTIONS = {"import_module", "__import__", "importorskip"}
# These execute or import code that a path, a configuration or a pickle names.
CODE_LOADERS = {
    *("exec", "spec_from_file_location", "SourceFileLoader", "run_path", "run_module"),
    *("entry_points", "resolve_name", "instantiate", "pydoc.locate", "hub.load", "joblib.load"),
    *(f"{name}.load{suffix}" for name in ("pickle", "cloudpickle", "dill") for suffix in ("", "s")),
}


@dataclass(frozen=True)
class ImportTarget:
    """A name that may be a module, such as both `a` and `a.b` in `from a import b`."""

    parts: tuple[str, ...]
    level: int = 0
    """The number of leading dots."""


@dataclass(frozen=True)
class ModuleImports:
    targets: frozenset[ImportTarget] = frozenset()
    is_dynamic: bool = False
    """Whether the module also loads code whose name is known only at run time."""


def read_imports(path: Path) -> ModuleImports:
    """Return the imports in any scope of `path`. A file that is not valid Python has none."""
    return _parse_imports(path, hash_file(path)) if path.suffix == ".py" else ModuleImports()


@cache
def _parse_imports(path: Path, content_hash: str) -> ModuleImports:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as an invalid escape sequence
            tree = ast.parse(path.read_bytes())
    except SyntaxError:
        return ModuleImports()
    targets, calls, aliases = set[ImportTarget](), [], {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            calls.append(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            module, level = getattr(node, "module", None), getattr(node, "level", 0)
            for alias in node.names:
                name = f"{module}.{alias.name}" if module else alias.name
                targets.add(ImportTarget(tuple(name.split(".")), level))
                aliases[alias.asname or alias.name] = name
    is_dynamic = False
    for call in calls:
        parts = _get_dotted_name(call.func, aliases).split(".")
        if parts[-1] in IMPORT_FUNCTIONS:
            match call.args:
                case [ast.Constant(str(name))] if not name.startswith(".") and not call.keywords:
                    targets.add(ImportTarget(tuple(name.split("."))))
                case _:
                    is_dynamic = True
        elif {parts[-1], ".".join(parts[-2:])} & CODE_LOADERS or _unpickles_classes(call):
            is_dynamic = True
    return ModuleImports(frozenset(targets), is_dynamic)


def _get_dotted_name(node: ast.expr, aliases: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_get_dotted_name(node.value, aliases)}.{node.attr}"
    return aliases.get(node.id, node.id) if isinstance(node, ast.Name) else ""


def _unpickles_classes(call: ast.Call) -> bool:
    """Return whether `call` is like `torch.load(path, weights_only=False)`."""
    values = [keyword.value for keyword in call.keywords if keyword.arg == "weights_only"]
    return any(getattr(value, "value", None) is not True for value in values)
