"""The state that the plugin's parts share in one pytest process. It is built on first use."""

from argparse import Namespace
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_leakage.config.settings import SETTINGS, Settings
from pytest_leakage.config.specs import ATTACKERS, GATES
from pytest_leakage.errors import LeakageError, UsageError, suggest_name
from pytest_leakage.plugin.collection import CollectionIndex
from pytest_leakage.plugin.fixture_tracker import FixtureTracker
from pytest_leakage.plugin.markers import find_misspelt_marker, get_gate_markers
from pytest_leakage.plugin.options import read_settings, validate_setting_names

if TYPE_CHECKING:
    from pytest_leakage.config.request import Defaults, GateRequest
    from pytest_leakage.plugin.unused_limits import LimitValidator
    from pytest_leakage.session import Session

SHARED_DIRECTORY_KEY = "leakage_shared_directory"
ERROR_ATTRIBUTE = "leakage_error"
SKIP_HINT = "To skip a gate on purpose, mark it with skip or skipif, or deselect it."
REPORT_FILES = ("index.html", "summary.md", "results.json")
LISTING_OPTIONS = (
    *("collectonly", "setupplan", "setuponly", "showfixtures", "show_fixtures_per_test", "help"),
)


class PluginState:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.fixture_tracker = FixtureTracker()
        self.collection = CollectionIndex(config)
        self.collected_gates: dict[str, bool] = {}
        """By node id, whether the gate is selected."""
        self.gate_items: list[pytest.Item] = []
        """The selected and deselected gates. Empty on an xdist controller."""
        self.used_sources: set[str] = set()
        self.messages: list[tuple[str, bool]] = []
        """For the terminal summary, each with whether it also belongs in the report."""

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.config, self.config.option)

    @cached_property
    def session(self) -> Session:
        from pytest_leakage.plugin.progress import TerminalObserver
        from pytest_leakage.session import Session

        validate_setting_names(self.config)
        shared_directory = getattr(self.config, "workerinput", {}).get(SHARED_DIRECTORY_KEY)
        session = Session(
            self.settings,
            TerminalObserver(self.config, self.messages),
            added_attackers=self._added_attackers,
            shared_directory=Path(shared_directory) if shared_directory else None,
            get_origin=self.fixture_tracker.get_origin,
            failure_footer=self.format_report_line(),
            is_test_deleted=self.collection.is_deleted,
        )
        self.config.add_cleanup(session.trim_cache)
        return session

    def parse_markers(self, item: pytest.Item) -> list[GateRequest]:
        """Return the requests of the item's gate markers, outermost first."""
        if name := find_misspelt_marker(item):
            raise UsageError(f"there is no marker {name!r}. {suggest_name(name, GATES)}")
        if not (marks := get_gate_markers(item)):
            return []
        from pytest_leakage.config.request import parse_request

        validate_setting_names(self.config)
        requests = [parse_request(GATES[m.name], m.args, m.kwargs, self._defaults) for m in marks]
        for request in requests:
            self.validate_unused_limits(request)
        return requests

    def validate_unused_limits(self, request: GateRequest) -> None:
        """Raise if `request` ignores a limit or operating point that no other gate uses either."""
        spec, defaults = request.spec, self._defaults
        names = [name for name in spec.metrics if name in defaults.numbers]
        names += defaults.select_operating_points(spec)
        if ignored := [name for name in names if name not in request.defaulted_names]:
            self._limit_validator.validate_unused(spec, ignored)

    def read_source_setting(self, name: str) -> str:
        """Return a data or model setting, and record that no fixture has overridden it."""
        self.used_sources.add(name)
        return self.settings.get_text(name)

    def format_report_line(self) -> str:
        path = self.settings.get_path("report") / "index.html"
        cwd = self.config.invocation_params.dir
        return f"report: {path.relative_to(cwd) if path.is_relative_to(cwd) else path}"

    @cached_property
    def _added_attackers(self) -> dict[str, Any]:
        added: dict[str, Any] = {}
        for attackers in self.config.hook.pytest_leakage_attackers(config=self.config):
            if names := set(attackers) & {*ATTACKERS, *added}:
                raise UsageError(f"pytest_leakage_attackers repeats the name {names.pop()!r}.")
            added |= attackers
        return dict(sorted(added.items()))

    @cached_property
    def _limit_validator(self) -> LimitValidator:
        from pytest_leakage.plugin.unused_limits import LimitValidator

        return LimitValidator(self.config, self.settings, self.gate_items)

    @cached_property
    def _defaults(self) -> Defaults:
        return self.settings.get_defaults(self._added_attackers)


STATE = pytest.StashKey[PluginState]()


def is_running_tests(options: Namespace) -> bool:
    return not any(getattr(options, name, False) for name in LISTING_OPTIONS)


def discard_report(settings: Settings) -> None:
    """Delete the previous report. In a custom directory, results.json must show that it is ours."""
    with suppress(OSError, LeakageError):  # writing the new report raises the same error
        directory = settings.get_path("report")
        if directory.name != SETTINGS["report"].default:
            with (directory / "results.json").open("rb") as file:
                if b'"generator": "pytest-leakage' not in file.read(200):
                    return
        for name in REPORT_FILES:
            (directory / name).unlink(missing_ok=True)
