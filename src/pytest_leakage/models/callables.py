"""Wrappers of users' callables: one that declares dependencies, and one that appends a remedy."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, Protocol, overload

from pytest_leakage.data.embeddings import Embeddings, to_matrix
from pytest_leakage.data.model_outputs import to_vector
from pytest_leakage.errors import UsageError
from pytest_leakage.models.distributions import is_first_party
from pytest_leakage.models.fingerprint import Fingerprinted, Fingerprinter
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.files import hash_files

type PathLike = str | os.PathLike[str]
type Model = Callable[[list[Any]], Any]

# Not a ContextVar, because an embedder may call a remedy from another thread.
_transform_logs: dict[object, list[VectorTransform]] = {}


@dataclass(frozen=True, eq=False)
class DeclaredModel(Fingerprinted):
    """A callable with the arguments of `declare`."""

    function: Model
    name: str
    files: tuple[Path, ...]
    version: str | None
    can_reject: bool
    declaring_files: tuple[Path, ...]
    """The modules whose calls led to `declare`. They may have built or configured `function`."""

    def __call__(self, items: list[Any]) -> Any:
        return self.function(items)

    def compute_fingerprint(self) -> str | None:
        """Hash the model's dependencies. Return None if it declares no files and no version."""
        if not self.files and self.version is None:
            return None
        fingerprinter = Fingerprinter()
        fingerprinter.add_value(self)
        return fingerprinter.compute_hash()

    def add_dependencies(self, fingerprinter: Fingerprinter) -> None:
        files = [file for path in self.files for file in _list_files(path)]
        modules = [file for file in files if file.suffix == ".py"]
        fingerprinter.add_source_files([*self.declaring_files, *modules])
        fingerprinter.add_value([self.name, self.version, hash_files(files)])
        fingerprinter.add_value(self.function)


class VectorTransform(Protocol):
    """The interface of a remedy, which a higher layer defines."""

    def __call__(self, vectors: Any, *, allow_training_rows: bool = False) -> Floats: ...

    def apply(self, embeddings: Embeddings) -> Embeddings: ...

    def record_provenance(self, embeddings: Embeddings) -> Embeddings:
        """Add this transform to the provenance of vectors that it has already transformed."""


@dataclass(frozen=True, eq=False)
class TransformedEmbedder:
    """An embedder followed by a remedy."""

    embedder: Any
    remedy: VectorTransform

    def __call__(self, items: Sequence[Any]) -> Any:
        # Every output type that a gate accepts from the inner embedder must work here too.
        output = self.embedder(items)
        output = output.to_numpy() if hasattr(output, "to_numpy") else output
        if hasattr(output, "shape") and output.dtype != object and len(output.shape) <= 2:
            return self.remedy(output, allow_training_rows=True)
        rows = list(map(to_vector, output))
        if not (kept_rows := [row for row in rows if row is not None]):
            return rows
        transformed = self.remedy(to_matrix(kept_rows), allow_training_rows=True)
        if len(kept_rows) == len(rows):
            return transformed
        transformed_rows = iter(transformed)
        return [None if row is None else next(transformed_rows) for row in rows]


@overload
def declare(
    function: Model,
    *,
    files: PathLike | Iterable[PathLike] = (),
    version: object = None,
    can_reject: bool = False,
    name: str | None = None,
) -> DeclaredModel: ...
@overload
def declare(
    *,
    files: PathLike | Iterable[PathLike] = (),
    version: object = None,
    can_reject: bool = False,
    name: str | None = None,
) -> Callable[[Model], DeclaredModel]: ...
def declare(
    function: Model | None = None,
    *,
    files: PathLike | Iterable[PathLike] = (),
    version: object = None,
    can_reject: bool = False,
    name: str | None = None,
) -> Any:
    """Declare what an embedder or detector depends on, so that its results can be cached.

    With `files` or `version`, results are reused across runs while those, the callable's code and
    the modules that it imports are unchanged.

    Args:
        function: The embedder or detector. Without it, `declare` returns a decorator.
        files: The files and directories that it reads, such as weights and configuration.
        version: A value that you change whenever its output changes.
        can_reject: Whether the embedder may return None for an item. It enables keep-rate limits.
        name: The model's name in the report. By default, the callable's name.
    """
    paths = [files] if isinstance(files, str | os.PathLike) else files
    absolute_paths = tuple(Path(path).absolute() for path in paths)
    version_text = None if version is None else str(version)
    declaring_files = tuple(_iter_calling_files(sys._getframe(1)))

    def wrap_function(function: Model) -> DeclaredModel:
        model_name = name or get_callable_name(function)
        return DeclaredModel(
            function, model_name, absolute_paths, version_text, can_reject, declaring_files
        )

    return wrap_function if function is None else wrap_function(function)


def get_callable_name(function: Any) -> str:
    """Return the display name of a function, partial or callable instance."""
    if isinstance(function, functools.partial):
        return get_callable_name(function.func)
    name = getattr(function, "__qualname__", type(function).__name__)
    return str(name).rpartition("<locals>.")[2].replace("<lambda>", "your function")


def to_transformed_embedder(embedder: Any) -> TransformedEmbedder | None:
    """Return `embedder` with its remedy outermost, or None if it has no remedy.

    A declaration around a `TransformedEmbedder` moves to the inner embedder.
    """
    if not isinstance(embedder, DeclaredModel):
        return embedder if isinstance(embedder, TransformedEmbedder) else None
    if not (transformed := to_transformed_embedder(embedder.function)):
        return None
    inner, name = transformed.embedder, embedder.name
    if name == get_callable_name(embedder.function):
        name = getattr(inner, "name", None) or get_callable_name(inner)
    declared = replace(embedder, function=inner, name=name)
    if isinstance(inner, DeclaredModel):
        declared = replace(
            declared,
            function=inner.function,
            files=inner.files + embedder.files,
            version=" ".join(filter(None, (inner.version, embedder.version))) or None,
            can_reject=inner.can_reject or embedder.can_reject,
            declaring_files=inner.declaring_files + embedder.declaring_files,
        )
    return TransformedEmbedder(declared, transformed.remedy)


@contextmanager
def track_transform_use() -> Iterator[list[VectorTransform]]:
    """Yield a list of the remedies called in the block, as by `lambda x: remedy(model(x))`."""
    token = object()
    _transform_logs[token] = []
    try:
        yield _transform_logs[token]
    finally:
        del _transform_logs[token]


def record_transform_use(remedy: VectorTransform) -> None:
    """Add `remedy` to the list of every active `track_transform_use` block."""
    for log in list(_transform_logs.values()):
        if remedy not in log:
            log.append(remedy)


def _iter_calling_files(frame: FrameType | None) -> Iterator[Path]:
    """Yield the file of `frame` and of its first-party callers, such as a fixture's factory call.

    It stops at a module's top level, since which module imported that one first can vary.
    """
    is_caller = False
    while frame and (file_name := frame.f_globals.get("__file__")):
        path = Path(file_name).resolve()
        if is_caller and not is_first_party(path):
            return
        yield path
        frame, is_caller = None if frame.f_code.co_name == "<module>" else frame.f_back, True


def _list_files(path: Path) -> list[Path]:
    files = [path] if path.is_file() else sorted(path.rglob("*"))
    files = [file for file in files if file.is_file() and "__pycache__" not in file.parts]
    if not files:
        raise UsageError("a path in declare(files=...) is missing or contains no files.", str(path))
    return files
