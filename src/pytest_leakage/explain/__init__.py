"""Attribute a model's output to image regions, with LIME."""

from pytest_leakage.explain.background import BackgroundReliance, measure_background_reliance
from pytest_leakage.explain.lime import (
    Deletion,
    Explanation,
    deletion_auc,
    explain_image,
    load_image,
)

__all__ = [
    "BackgroundReliance",
    "Deletion",
    "Explanation",
    "deletion_auc",
    "explain_image",
    "load_image",
    "measure_background_reliance",
]
