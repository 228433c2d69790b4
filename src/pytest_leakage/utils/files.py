"""Content hashes and atomic writes. Standard library only.

Baselines store these hashes, so their values must not change between releases.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

HASH_LENGTH = 32
MIN_FILE_AGE_NS = 3e9

_hash_by_file_version: dict[object, str] = {}


def hash_json(*parts: Any) -> str:
    """Hash JSON-serializable values."""
    return hash_bytes(json.dumps(parts, sort_keys=True).encode())


def hash_bytes(data: Any) -> str:
    """Return the truncated SHA-256 of an object that supports the buffer protocol."""
    return hashlib.sha256(data).hexdigest()[:HASH_LENGTH]


def hash_file(path: Path) -> str:
    """Hash a file's content. The result is memoized until the file's metadata changes."""
    version = _get_file_version(path)
    if version not in _hash_by_file_version:
        with path.open("rb") as file:
            content_hash = hashlib.file_digest(file, "sha256").hexdigest()[:HASH_LENGTH]
        if version is None:
            return content_hash
        _hash_by_file_version[version] = content_hash
    return _hash_by_file_version[version]


def is_file_hashed(path: Path) -> bool:
    """Return whether `hash_file` can return without reading the file."""
    return _get_file_version(path) in _hash_by_file_version


def read_and_hash_file(path: Path) -> tuple[bytes, str]:
    """Return a file's content and the hash of exactly those bytes, sharing `hash_file`'s memo."""
    version, data = _get_file_version(path), path.read_bytes()
    # Windows has no change time, so there a rewrite can leave the version equal.
    if version is None or version != _get_file_version(path) or os.name == "nt":
        return data, hash_bytes(data)
    if version not in _hash_by_file_version:
        _hash_by_file_version[version] = hash_bytes(data)
    return data, _hash_by_file_version[version]


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the files' base names and contents, so that moving a checkout changes nothing."""
    return hash_json([(path.name, hash_file(path)) for path in paths])


@cache
def hash_package_source(*patterns: str) -> str:
    """Hash the package's source files that match `patterns`, on which a cached result depends.

    A pattern without a match raises, since it would silently stop invalidating the cache.
    """
    package, paths = Path(__file__).parents[1], []
    for pattern in patterns:
        if not (matches := sorted(package.glob(pattern))):
            raise FileNotFoundError(f"no source file in {package} matches the pattern {pattern!r}")
        paths += matches
    return hash_files(paths)


def write_file_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`, creating the directories."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _get_file_version(path: Path) -> tuple[object, ...] | None:
    """Return metadata that changes with the file's content, or None if it is not reliable yet."""
    stat = path.stat()
    changed_ns = max(stat.st_mtime_ns, stat.st_ctime_ns)
    # A recent file could be rewritten within the file system's timestamp resolution.
    if time.time_ns() - changed_ns <= MIN_FILE_AGE_NS:
        return None
    return path, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, changed_ns
