"""Fail the build when embeddings reveal a protected attribute.

Names are imported on first use, because pytest imports this package in every run.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_leakage.data.embeddings import Embeddings
    from pytest_leakage.data.images import Face
    from pytest_leakage.data.pair_scores import PairScores
    from pytest_leakage.data.predictions import Predictions
    from pytest_leakage.data.probe_set import ProbeSet
    from pytest_leakage.errors import LeakageError
    from pytest_leakage.gates.accuracy import assert_accuracy_parity, measure_accuracy_parity
    from pytest_leakage.gates.background import assert_background_reliance_below
    from pytest_leakage.gates.identification import (
        assert_identification_parity,
        measure_identification_parity,
    )
    from pytest_leakage.gates.leakage import assert_leakage_below, measure_leakage
    from pytest_leakage.gates.verification import (
        assert_verification_parity,
        measure_verification_parity,
    )
    from pytest_leakage.models.callables import declare
    from pytest_leakage.session import embed

__all__ = [
    "Embeddings",
    "Face",
    "LeakageError",
    "PairScores",
    "Predictions",
    "ProbeSet",
    "assert_accuracy_parity",
    "assert_background_reliance_below",
    "assert_identification_parity",
    "assert_leakage_below",
    "assert_verification_parity",
    "declare",
    "embed",
    "measure_accuracy_parity",
    "measure_identification_parity",
    "measure_leakage",
    "measure_verification_parity",
]

_MODULES = {
    "Embeddings": "data.embeddings",
    "Face": "data.images",
    "LeakageError": "errors",
    "PairScores": "data.pair_scores",
    "Predictions": "data.predictions",
    "ProbeSet": "data.probe_set",
    "assert_accuracy_parity": "gates.accuracy",
    "assert_background_reliance_below": "gates.background",
    "assert_identification_parity": "gates.identification",
    "assert_leakage_below": "gates.leakage",
    "assert_verification_parity": "gates.verification",
    "declare": "models.callables",
    "embed": "session",
    "measure_accuracy_parity": "gates.accuracy",
    "measure_identification_parity": "gates.identification",
    "measure_leakage": "gates.leakage",
    "measure_verification_parity": "gates.verification",
}


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
