"""Hash source files and everything that they import, transitively.

Nothing is imported and `sys.modules` is not read, so earlier imports do not affect the result.
"""

import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from pytest_leakage.models.distributions import hash_distributions, is_first_party
from pytest_leakage.models.import_parser import ImportTarget, read_imports
from pytest_leakage.utils.files import hash_file, hash_json

PROJECT_MARKERS = (
    *("pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "pytest.ini", "pytest.toml", ".git"),
)
ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}
SKIPPED_DIRECTORIES = ("__pycache__", "node_modules", "site-packages")


def hash_import_graph(source_files: Iterable[Path]) -> str:
    """Hash the first-party modules and the installed distributions that `source_files` need."""
    graph = _ImportGraph()
    graph.add_files(source_files)
    # A path relative to its package is the same in every checkout.
    file_hashes = [
        (path.relative_to(_find_import_root(path)).as_posix(), hash_file(path))
        for path in graph.first_party_files | graph.dynamic_candidates
    ]
    return hash_json(sorted(file_hashes), hash_distributions(graph.library_files))


def find_project_root(source_file: Path) -> Path:
    """Return the nearest directory above `source_file` with a marker, or else its import root."""
    import_root = _find_import_root(source_file)
    for directory in (import_root, *import_root.parents):
        if any((directory / marker).exists() for marker in PROJECT_MARKERS):
            return directory
    return import_root


class _ImportGraph:
    def __init__(self) -> None:
        self.first_party_files: set[Path] = set()
        self.library_files: set[Path] = set()
        self.dynamic_candidates: set[Path] = set()
        """The files that a dynamic import may load. Their own imports are not followed."""
        self._specs: dict[tuple[str, tuple[str, ...] | None], ModuleSpec | None] = {}
        self._files_by_project: dict[Path, list[Path]] = {}

    def add_files(self, paths: Iterable[Path]) -> None:
        pending, visited = set(paths), set[Path]()
        while pending:
            visited.add(path := pending.pop())
            if not is_first_party(path := path.resolve()):
                self.library_files.add(path)
            elif path not in self.first_party_files and path.is_file():
                self.first_party_files.add(path)
                pending |= set(self._iter_imported_files(path)) - visited

    def _iter_imported_files(self, path: Path) -> Iterator[Path]:
        imports = read_imports(path)
        if path.name != "__init__.py" or (path.parent.parent / "__init__.py").exists():
            # Importing a module executes its package first.
            yield path.parents[path.name == "__init__.py"] / "__init__.py"
        if imports.is_dynamic:
            project_files = self._list_project_files(path)
            self.dynamic_candidates |= {f for f in project_files if not f.match("test_*.py")}
        for target in imports.targets:
            yield from self._resolve_target(target, path)

    def _resolve_target(self, target: ImportTarget, importer: Path) -> Iterator[Path]:
        name = target.parts[0]
        if target.level:
            for package in importer.parents[target.level - 1 : target.level]:
                yield package / "__init__.py"
                yield from self._iter_module_files(target.parts, (str(package),))
        elif self._find_spec(name, None):
            yield from self._iter_module_files(target.parts, None)
        elif name not in sys.stdlib_module_names:
            # Code that has not run yet may add its directory to sys.path.
            root = find_project_root(importer)
            directories = {
                str(candidate.parent)
                for path in self._list_project_files(importer)
                if name in str(path)
                for candidate in (path, *path.parents)
                if candidate.stem == name and candidate.is_relative_to(root)
            }
            for directory in directories:
                yield from self._iter_module_files(target.parts, (directory,))

    def _iter_module_files(
        self, parts: tuple[str, ...], search_path: tuple[str, ...] | None
    ) -> Iterator[Path]:
        """Yield the file of each package and module along a dotted name."""
        for count, part in enumerate(parts, 1):
            if part == "*":  # `__all__` may name submodules
                yield from (
                    path for entry in search_path or () for path in Path(entry).glob("*.py")
                )
            if not (spec := self._find_spec(".".join(parts[:count]), search_path)):
                return
            if spec.has_location and spec.origin:
                yield Path(getattr(spec.loader, "archive", spec.origin))  # a zip file, or a module
            if not (search_path := tuple(spec.submodule_search_locations or ())):
                return

    def _find_spec(self, name: str, search_path: tuple[str, ...] | None) -> ModuleSpec | None:
        """Like `importlib.util.find_spec`, which would import the parent package."""
        if (name, search_path) not in self._specs:
            self._specs[name, search_path] = next(
                filter(None, _iter_specs(name, search_path)), None
            )
        return self._specs[name, search_path]

    def _list_project_files(self, source_file: Path) -> list[Path]:
        if (root := find_project_root(source_file)) not in self._files_by_project:
            self._files_by_project[root] = list(_iter_source_files(root))
        return self._files_by_project[root]


def _iter_specs(name: str, search_path: tuple[str, ...] | None) -> Iterator[ModuleSpec | None]:
    """Yield each finder's result. An editable install may have a finder of its own."""
    if search_path is not None:
        # Given a dotted name, PathFinder looks up a namespace package's parent in sys.modules.
        yield PathFinder.find_spec(name.rpartition(".")[2], search_path)
    if search_path is None or "." in name:
        for finder in list(sys.meta_path):
            if hasattr(finder, "find_spec"):  # the import system skips legacy finders too
                yield finder.find_spec(name, search_path)


def _iter_source_files(root: Path) -> Iterator[Path]:
    """Yield the Python files under `root`, except in hidden directories and environments."""
    for directory, subdirectories, names in root.walk():
        if directory != root and ENVIRONMENT_MARKERS.intersection(subdirectories + names):
            subdirectories.clear()
            continue
        subdirectories[:] = [
            name for name in subdirectories if name[0] != "." and name not in SKIPPED_DIRECTORIES
        ]
        paths = (directory / name for name in names if name.endswith(".py"))
        yield from (path.resolve() for path in paths if path.is_file())


def _find_import_root(source_file: Path) -> Path:
    """Return the directory that contains the top-level package of `source_file`."""
    packages = source_file.parents
    return next((path for path in packages if not (path / "__init__.py").exists()), packages[-1])
