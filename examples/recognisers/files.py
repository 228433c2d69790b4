"""Content hashes and atomic writes, which let a run reuse the output of an earlier one."""

import hashlib
import json
from pathlib import Path
from typing import Any

DIGEST_LENGTH = 32  # the split is ordered by digest, so a change here changes it


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def hash_json(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def write_file_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_suffix(".partial")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)
