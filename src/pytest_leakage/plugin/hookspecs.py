"""Hooks that a conftest.py or another plugin may implement."""

from collections.abc import Callable, Mapping
from typing import Any

import pytest


@pytest.hookspec
def pytest_leakage_attackers(config: pytest.Config) -> Mapping[str, Callable[[], Any]] | None:
    """Add attackers: each name maps to a function that returns an unfitted classifier.

    The classifier has scikit-learn's `fit` and `predict_proba`. It joins every gate that does not
    list its `attackers`.
    """


@pytest.hookspec(firstresult=True)
def pytest_leakage_model(prefix: str, name: str, config: pytest.Config) -> Any:
    """Return the detector or embedder for the setting `<prefix>:<name>`, or None to defer."""


@pytest.hookspec
def pytest_leakage_results(results: dict[str, Any], config: pytest.Config) -> None:
    """Receive the content of results.json, once per run, after the report is written."""
