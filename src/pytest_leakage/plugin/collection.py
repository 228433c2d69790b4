"""Record what pytest collected and ran, to tell a deleted test from one that was not selected."""

from collections.abc import Generator
from typing import Any

import pytest

WORKER_OUTPUT_KEY = "leakage_collection"


class CollectionIndex:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._children: dict[str, list[str]] = {}
        """By the node id of each collected module or class, those of its children."""
        self.passed_tests: set[str] = set()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """The innermost wrapper, so that it sees the children before --last-failed filters them."""
        report = yield
        is_omitted = not report.result and self._is_last_failed
        if report.passed and not is_omitted and isinstance(collector, pytest.Module | pytest.Class):
            self._children[collector.nodeid] = [node.nodeid for node in report.result]
        return report

    def pytest_collection_finish(self) -> None:
        if self._config.option.leakage_update_baseline:
            getattr(self._config, "workeroutput", {})[WORKER_OUTPUT_KEY] = self._children

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self.passed_tests.add(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._children |= getattr(node, "workeroutput", {}).get(WORKER_OUTPUT_KEY, {})

    def is_deleted(self, test: str) -> bool:
        """Return whether the file of `test` is missing, or was collected without it."""
        node = test.partition("::")[0]
        if node not in self._children:
            return not (self._config.rootpath / node).exists()
        while node in self._children:
            parents = [x for x in self._children[node] if f"{test}::".startswith(f"{x}::")]
            if not parents:
                return True
            node = parents[0]
        return False

    def is_fully_selected(self, test: str) -> bool:
        """Return whether the run's arguments select every test in the file of `test`."""
        config = self._config
        if config.option.keyword or self._is_last_failed:
            return False
        path = config.rootpath / test.partition("::")[0]
        directory = config.invocation_params.dir
        return any(path.is_relative_to((directory / name).resolve()) for name in config.args)

    @property
    def _is_last_failed(self) -> bool:
        return bool(getattr(self._config.option, "lf", False))
