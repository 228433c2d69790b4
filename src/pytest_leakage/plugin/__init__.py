"""The pytest entry point. Until a gate runs, it imports only pytest and the standard library."""

from collections.abc import Generator

import pytest

from pytest_leakage.config.specs import GATES
from pytest_leakage.plugin import hookspecs
from pytest_leakage.plugin.fixtures import (  # noqa: F401 (pytest collects them here)
    leakage_classifier,
    leakage_detector,
    leakage_embed,
    leakage_embedder,
    leakage_embeddings,
    leakage_pair_scores,
    leakage_predictions,
    leakage_probe_set,
)
from pytest_leakage.plugin.markers import format_marker_help
from pytest_leakage.plugin.options import add_options, read_settings
from pytest_leakage.plugin.reporter import Reporter
from pytest_leakage.plugin.runner import Runner
from pytest_leakage.plugin.state import STATE, PluginState, discard_report, is_running_tests


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    """Discard the old report if a conftest.py fails to import, since no other hook then runs."""
    try:
        return (yield)
    except BaseException:
        if is_running_tests(options := early_config.known_args_namespace):
            discard_report(read_settings(early_config, options))
        raise


def pytest_configure(config: pytest.Config) -> None:
    for spec in GATES.values():
        config.addinivalue_line("markers", format_marker_help(spec))
    state = config.stash[STATE] = PluginState(config)
    config.pluginmanager.register(state.fixture_tracker, "leakage-fixture-tracker")
    config.pluginmanager.register(state.collection, "leakage-collection")
    config.pluginmanager.register(Runner(state), "leakage-runner")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(state), "leakage-reporter")
