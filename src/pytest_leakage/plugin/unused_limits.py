"""Reject a limit or operating point in the settings that no gate of the project uses."""

import ast
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import pytest

from pytest_leakage.config.request import list_defaulted_names
from pytest_leakage.config.settings import Settings, to_option_name
from pytest_leakage.config.specs import GATES, GateSpec
from pytest_leakage.errors import UsageError
from pytest_leakage.plugin.markers import get_gate_markers
from pytest_leakage.plugin.source_scan import (
    get_referenced_name,
    is_marker,
    iter_python_files,
    parse_file,
)


class LimitValidator:
    """Considers the gates outside the run too, so that no selection of tests causes an error.

    Args:
        config: The run's configuration.
        settings: The run's settings.
        items: The collected gates, including the deselected ones.
    """

    def __init__(self, config: pytest.Config, settings: Settings, items: list[pytest.Item]) -> None:
        self._config, self._settings, self._items = config, settings, items
        self._is_used: dict[tuple[str, str], bool] = {}

    def validate_unused(self, spec: GateSpec, names: Collection[str]) -> None:
        """Raise unless another gate uses each of the settings `names`, which this one ignores."""
        for name in names:
            if (key := (spec.marker, name)) not in self._is_used:
                specs = [spec, *(x for x in GATES.values() if name in x.operating_points)]
                self._is_used[key] = any(self._has_user(x, name) for x in specs)
            if not self._is_used[key]:
                is_option = self._settings.values[name].is_option
                setting = to_option_name(name) if is_option else f"leakage_{name}"
                argument = "limit" if name in spec.metrics else " or ".join(spec.operating_points)
                raise UsageError(
                    f"{setting} is set, but no gate uses it: it applies only to a gate with no "
                    f"{argument}, and every {spec.marker} has one. Move the value into a gate as "
                    f"{name}={self._settings.get_text(name)}, or remove {setting}."
                )

    def _has_user(self, spec: GateSpec, name: str) -> bool:
        # A gate may override the config file's value. It must not override the command line's.
        can_override = not self._settings.values[name].is_option
        return any(
            name in list_defaulted_names(spec, keywords) or (can_override and name in keywords)
            for keywords in self._iter_keywords(spec)
        )

    def _iter_keywords(self, spec: GateSpec) -> Iterator[Collection[str]]:
        """Yield the keywords that each gate is known to have."""
        for item in self._items:
            yield from (mark.kwargs for mark in get_gate_markers(item) if mark.name == spec.marker)
        paths = {item.path for item in self._items}
        for path in paths.union(iter_python_files(self._config.rootpath)):
            nodes = list(ast.walk(parse_file(path, [spec.marker])))
            calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
            # A hook may add a marker by its name, as a string.
            strings = {
                argument: argument.value
                for function, call in calls.items()
                if get_referenced_name(function) in ("add_marker", "applymarker", "getattr")
                for argument in call.args
                if isinstance(argument, ast.Constant)
            }
            for node in nodes:
                is_collected = is_marker(node) and path in self._fully_collected_files
                name = strings[node] if node in strings else get_referenced_name(node)
                if name == spec.marker and not is_collected:
                    keywords = calls[node].keywords if node in calls else ()
                    yield [keyword.arg for keyword in keywords if keyword.arg]

    @cached_property
    def _fully_collected_files(self) -> set[Path]:
        """A node id or --last-failed drops tests with no call of pytest_deselected."""
        config = self._config
        if config.getoption("lf", False) or any("::" in argument for argument in config.args):
            return set()
        return {item.path for item in self._items}
