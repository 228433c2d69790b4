"""Find gates in the source code of files that pytest has not imported."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

ENVIRONMENT_ENTRIES = ("pyvenv.cfg", "conda-meta")
THIRD_PARTY_DIRECTORIES = ("node_modules", "site-packages")


def iter_python_files(root: Path) -> Iterator[Path]:
    """Skip hidden directories, virtual environments and installed packages."""
    for directory, subdirectories, files in root.walk():
        if directory != root and any(x in subdirectories + files for x in ENVIRONMENT_ENTRIES):
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and name not in THIRD_PARTY_DIRECTORIES
        )
        yield from (directory / name for name in sorted(files) if name.endswith(".py"))


def parse_file(path: Path, keywords: Iterable[str] = ("",)) -> ast.Module:
    """Return an empty module unless the file is valid Python and contains any of `keywords`."""
    try:
        source = path.read_bytes()
        return ast.parse(source if any(word.encode() in source for word in keywords) else "")
    except OSError, SyntaxError, SyntaxWarning, ValueError:
        return ast.parse("")


def get_referenced_name(node: ast.AST) -> str | None:
    """Return the name that `node` reads, requests as a fixture, or imports under an alias."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name):
            return name
        case ast.alias(name=name, asname=str()):
            return name
    return None


def is_marker(node: ast.AST) -> bool:
    """Return whether `node` has the form `mark.name`."""
    return isinstance(node, ast.Attribute) and get_referenced_name(node.value) == "mark"
