"""Cache results in SQLite files or in memory. This is the only module that serializes them."""

import json
import os
import sqlite3
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pytest_leakage.data.images import Face
from pytest_leakage.pipeline.batch import ResultBatch
from pytest_leakage.utils.arrays import Floats

SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS entries (
    space TEXT, key TEXT, value BLOB, checksum INTEGER, PRIMARY KEY (space, key)
);
CREATE TABLE IF NOT EXISTS spaces (space TEXT PRIMARY KEY, used REAL);
"""
KEYS_PER_QUERY = 500
WRITER_ID_BYTES = 8
STORE_ERRORS = (sqlite3.Error, OSError)


class Store:
    """One SQLite file of checksummed entries, in one namespace per model.

    Writes are atomic, even if the process is killed. Any method may raise one of `STORE_ERRORS`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path = directory / "entries.sqlite"

    def get_entries(self, namespace: str, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the entries for `keys` that exist and have a valid checksum."""
        entries: dict[str, bytes] = {}
        if not self._path.exists():
            return entries
        with self._open_transaction() as database:
            for chunk in batched(keys, KEYS_PER_QUERY, strict=False):
                rows = database.execute(
                    "SELECT key, value, checksum FROM entries "
                    f"WHERE space = ? AND key IN ({','.join('?' * len(chunk))})",
                    (namespace, *chunk),
                )
                for key, value, checksum in rows:
                    if isinstance(value, bytes) and checksum == _compute_crc(namespace, key, value):
                        entries[key] = value
        return entries

    def put_entries(self, namespace: str, entries: Mapping[str, bytes]) -> None:
        """Write `entries`, and mark `namespace` as the most recently used."""
        self._create_file()
        rows = [(namespace, *entry, _compute_crc(namespace, *entry)) for entry in entries.items()]
        with self._open_transaction() as database:
            database.execute("REPLACE INTO spaces VALUES (?, ?)", (namespace, time.time()))
            database.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)

    def delete_namespace(self, namespace: str) -> None:
        if self._path.exists():
            with self._open_transaction() as database:
                database.execute("DELETE FROM entries WHERE space = ?", (namespace,))

    def trim_to_size(self, max_bytes: float) -> None:
        """Delete the oldest entries of the least recently used namespaces, down to `max_bytes`."""
        while self._path.exists() and (size := self._path.stat().st_size) > max_bytes:
            with self._open_transaction() as database:
                (entry_count,) = database.execute("SELECT count(*) FROM entries").fetchone()
                database.execute(
                    "DELETE FROM entries WHERE rowid IN (SELECT entries.rowid FROM entries "
                    "LEFT JOIN spaces USING (space) ORDER BY used, entries.rowid LIMIT ?)",
                    (int(entry_count * (1 - max_bytes / size) / 2) + 20,),
                )
            if not entry_count:
                self.delete_files()

    def delete_files(self) -> None:
        """Delete the database and its journal."""
        for path in self.directory.glob(f"{self._path.name}*"):
            path.unlink(missing_ok=True)

    def _create_file(self) -> None:
        if self._path.exists():
            return
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.directory / "create.lock", mode=0o600):
            (self.directory / ".gitignore").write_text("*\n")
            self._path.touch(mode=0o600)

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            # mode=rw: if another run has just cleared the file, do not recreate it world-readable.
            uri = f"{self._path.absolute().as_uri()}?mode=rw"
            with closing(sqlite3.connect(uri, timeout=60, uri=True)) as database:
                # The checksums detect corruption after a power failure, so fsync is unnecessary.
                database.execute("PRAGMA synchronous = OFF")
                tables = database.execute("SELECT name FROM sqlite_master").fetchall()
                if ("spaces",) not in tables:
                    database.executescript(SCHEMA)
                with database:
                    yield database
        except sqlite3.DatabaseError as error:
            if type(error) is sqlite3.DatabaseError:  # corrupt; its subclasses are transient errors
                self.delete_files()
            raise


def open_persistent_store(cache_dir: Path) -> Store:
    """Return a store in a subdirectory, so that `cache_dir` keeps its mode and its git status."""
    return Store(cache_dir / "pytest-leakage")


class CacheScope(IntEnum):
    """Who may reuse a result: later runs, this run's workers, or one process."""

    PERSISTENT = 0
    RUN = 1
    PROCESS = 2


@dataclass(frozen=True)
class CacheNamespace:
    name: str
    scope: CacheScope


class Cache:
    """A persistent store, a store for this run, and memory. On an error, the next one is used."""

    def __init__(
        self, persistent: Store | None, shared: Store | None, add_notice: Callable[[str], None]
    ) -> None:
        self._stores = (persistent, shared)
        self._memory: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self._add_notice = add_notice

    def get_entries(self, namespace: CacheNamespace, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the entries for `keys` that exist."""
        memory = self._memory[namespace.name]
        entries = {key: memory[key] for key in keys if key in memory}
        for store in self._get_stores(namespace):
            try:
                entries |= store.get_entries(
                    namespace.name, [key for key in keys if key not in entries]
                )
            except STORE_ERRORS as error:
                reason = _describe_error(error)
                self._add_notice(f"the cache could not be read ({reason}), so it was recomputed")
        return entries

    def put_entries(self, namespace: CacheNamespace, entries: Mapping[str, bytes]) -> None:
        """Write `entries` to the first store in the namespace's scope that accepts them."""
        for store in self._get_stores(namespace):
            try:
                return store.put_entries(namespace.name, entries)
            except STORE_ERRORS as error:
                self._add_notice(f"the cache could not be written ({_describe_error(error)})")
        return self._memory[namespace.name].update(entries)

    def delete_namespace(self, namespace: CacheNamespace) -> bool:
        """Delete the entries of `namespace`, and return whether that succeeded in every store."""
        self._memory.pop(namespace.name, None)
        try:
            for store in self._get_stores(namespace):
                store.delete_namespace(namespace.name)
        except STORE_ERRORS:
            return False
        return True

    def _get_stores(self, namespace: CacheNamespace) -> list[Store]:
        return [store for store in self._stores[namespace.scope :] if store]


class ModelCache[Batch: ResultBatch[Any]]:
    """One model's results in a `Cache`.

    An entry is the ID of the instance that wrote it, then the serialized result. The result is
    empty for a rejected item.
    """

    def __init__(self, cache: Cache, batch_type: type[Batch]) -> None:
        self._cache, self._batch_type = cache, batch_type
        self._writer_id = os.urandom(WRITER_ID_BYTES)
        self.namespace = self._private = CacheNamespace(self._writer_id.hex(), CacheScope.PROCESS)
        self._is_sharing_disabled = False

    def set_namespace(self, namespace: CacheNamespace | None) -> None:
        """Share results through `namespace`. With None, only this instance can read them."""
        self.namespace = namespace if namespace and not self._is_sharing_disabled else self._private

    def get_batch(self, keys: Sequence[str]) -> Batch:
        """Return the results for those of `keys` that are cached, in the same order."""
        values = self._get_values(keys)
        rows = {key: _deserialize_row(values[key]) for key in keys if key in values}
        return self._batch_type.from_rows(rows)

    def put_batch(self, batch: Batch) -> None:
        self._put_values({key: _serialize_row(row) for key, row in batch.to_rows().items()})

    def get_json(self, key: str) -> Any:
        """Return the value that `put_json` stored, or None."""
        return json.loads(self._get_values([key]).get(key, b"null"))

    def put_json(self, key: str, value: Any) -> None:
        self._put_values({key: json.dumps(value).encode()})

    def get_writer_ids(self, keys: Sequence[str]) -> dict[str, str]:
        """Return, for each of `keys` that is cached, the ID of the instance that wrote it."""
        entries = self._cache.get_entries(self.namespace, keys)
        return {key: entry[:WRITER_ID_BYTES].hex() for key, entry in entries.items()}

    def mark_namespace_used(self) -> None:
        """Move the namespace to the end of the eviction order."""
        self._put_values({})

    def discard_results(self) -> None:
        """Delete the cached results, or stop sharing their namespace if they must remain."""
        # Another worker's callable may have filled a run-scoped namespace, and may still use it.
        namespace = self.namespace
        if namespace.scope == CacheScope.RUN or not self._cache.delete_namespace(namespace):
            self.namespace, self._is_sharing_disabled = self._private, True
        self._writer_id = os.urandom(WRITER_ID_BYTES)

    def _get_values(self, keys: Sequence[str]) -> dict[str, bytes]:
        entries = self._cache.get_entries(self.namespace, keys)
        return {key: entry[WRITER_ID_BYTES:] for key, entry in entries.items()}

    def _put_values(self, values: Mapping[str, bytes]) -> None:
        self._cache.put_entries(
            self.namespace, {key: self._writer_id + values[key] for key in values}
        )


def _serialize_row(row: Face | Floats | None) -> bytes:
    """Return a face as JSON, or a vector as its dtype's character and little-endian values."""
    if row is None:
        return b""
    if isinstance(row, Face):
        return json.dumps([row.box, row.landmarks]).encode()
    return row.dtype.char.encode() + row.astype("<" + row.dtype.char).tobytes()


def _deserialize_row(data: bytes) -> Face | Floats | None:
    if not data:
        return None
    if data.startswith(b"["):
        return Face(*json.loads(data))
    return np.frombuffer(data[1:], dtype="<" + chr(data[0]))


def _compute_crc(namespace: str, key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{namespace}/{key}".encode()))


def _describe_error(error: Exception) -> str:
    """Return the error's text without its path, because notices appear in the report."""
    return getattr(error, "strerror", None) or str(error)
