"""Transforms that reduce leakage. Only `fit_projection` and `fit_head` need torch."""

from pytest_leakage.remedies.augmentation import augment
from pytest_leakage.remedies.comparison import Comparison, compare
from pytest_leakage.remedies.heads import fit_head
from pytest_leakage.remedies.linear import fit_leace, fit_projection
from pytest_leakage.remedies.remedy import Head, Remedy, load

__all__ = [
    "Comparison",
    "Head",
    "Remedy",
    "augment",
    "compare",
    "fit_head",
    "fit_leace",
    "fit_projection",
    "load",
]
