"""Override a library's process-wide settings while any thread needs that."""

import threading
from typing import Any


class SharedOverride:
    """A reentrant context. The first thread to enter sets attributes, and the last restores them.

    Args:
        settings: For each attribute, its owner, its name and its value inside the context.
    """

    def __init__(self, *settings: tuple[Any, str, Any]) -> None:
        self._settings, self._saved_settings = settings, settings
        self._lock, self._depth = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._saved_settings = tuple(
                    (owner, name, getattr(owner, name)) for owner, name, _ in self._settings
                )
                for setting in self._settings:
                    setattr(*setting)
            self._depth += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                for setting in self._saved_settings:
                    setattr(*setting)
