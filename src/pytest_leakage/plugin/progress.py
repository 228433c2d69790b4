"""Show progress despite pytest's capture: a bar on a terminal, and a few lines elsewhere."""

import shutil
import sys
import time
from contextlib import nullcontext

import pytest
from tqdm import tqdm

from pytest_leakage.errors import escape_line
from pytest_leakage.pipeline.engine import Observer

INITIAL_DELAY_SECONDS = 2.0
BAR_INTERVAL_SECONDS = 0.2
LINE_INTERVAL_SECONDS = 15.0
MAX_LINES = 10


class TerminalObserver(Observer):
    """Appends to `messages`, which the runner forwards to the controller."""

    def __init__(self, config: pytest.Config, messages: list[tuple[str, bool]]) -> None:
        self._messages = messages
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        self._worker = getattr(config, "workerinput", {}).get("workerid")
        self._is_bar = bool(terminal and terminal.isatty() and not self._worker)
        self._start_time = self._last_time = 0.0
        self._last_done: int | None = None

    def add_report_notice(self, message: str) -> None:
        self._messages.append((message, True))

    def add_terminal_message(self, message: str) -> None:
        self._messages.append((message, False))

    def report_progress(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done == 0:
            self._start_time, self._last_done = now, None
        if done == self._last_done or not self._is_update_due(now, done, total):
            return
        text = tqdm.format_meter(
            done,
            total,
            now - self._start_time,
            ncols=shutil.get_terminal_size().columns - 1 if self._is_bar else 0,
            prefix=escape_line(f"[{self._worker}] {task}" if self._worker else task),
            ascii=True,
            unit=" items",
        )
        start = "\n" if self._last_done is None and not self._worker else "\r" * self._is_bar
        end = "" if self._is_bar and done < total else "\n"
        with self._capture.global_and_fixture_disabled() if self._capture else nullcontext():
            # xdist uses a worker's standard output for its own protocol.
            stream = sys.stderr if self._worker else sys.stdout
            print(start + text, end=end, file=stream, flush=True)
        self._last_done, self._last_time = done, now

    def _is_update_due(self, now: float, done: int, total: int) -> bool:
        if self._last_done is None:
            return now - self._start_time >= INITIAL_DELAY_SECONDS
        if done == total:
            return True
        elapsed = now - self._last_time
        if self._is_bar:
            return elapsed >= BAR_INTERVAL_SECONDS
        return elapsed >= LINE_INTERVAL_SECONDS and done - self._last_done >= total / MAX_LINES
