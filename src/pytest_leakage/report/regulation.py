"""Select the regulations that may apply to an attribute, by its name. None implies compliance."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_ORIGIN = re.compile(r"\b(races?|racial|ethnic\w*|ancestry|skin\w*|fitzpatrick)\b")
_GENDER_OR_AGE = re.compile(r"\b(genders?|sex|ages?)\b")


class Regulation(NamedTuple):
    name: str
    category: str | None
    """The category of attribute that it applies to. None means every category."""
    summary: str
    is_leakage_only: bool = True
    """Whether it concerns what data reveals, rather than a model's errors."""


REGULATIONS = (
    Regulation(
        "GDPR Art. 9 and 35",
        "origin",
        "Data that reveals racial or ethnic origin is special-category data. Processing it on a "
        "large scale needs an impact assessment.",
    ),
    Regulation(
        "GDPR",
        "gender or age",
        "Gender and age are personal data, but are not special categories.",
    ),
    Regulation(
        "CCPA",
        "origin",
        "Racial origin and biometric identifiers are sensitive personal information, and "
        "inferences count.",
    ),
    Regulation(
        "EU AI Act Art. 5(1)(g)",
        "origin",
        "Inferring a person's race from biometric data is banned.",
    ),
    Regulation(
        "EU AI Act Art. 10",
        None,
        "The data of a high-risk system must be examined for bias.",
        is_leakage_only=False,
    ),
    Regulation("NIST AI RMF, MEASURE 2.10", None, "Privacy risk is evaluated and documented."),
    Regulation(
        "NIST AI RMF, MEASURE 2.11",
        None,
        "Bias is evaluated and documented.",
        is_leakage_only=False,
    ),
    Regulation(
        "Other rules",
        "unknown",
        "This report does not know the attribute by its name. Check whether it is, or stands in "
        "for, a category that the law treats as sensitive.",
        is_leakage_only=False,
    ),
)


def find_regulations(
    leakage_attributes: Iterable[str], other_attributes: Iterable[str] = ()
) -> list[tuple[Regulation, list[str]]]:
    """Return each applicable regulation, with the attributes that it applies to."""
    leakage_categories = _categorize_attributes(leakage_attributes)
    all_categories = leakage_categories | _categorize_attributes(other_attributes)

    def list_attributes(regulation: Regulation) -> list[str]:
        categories = leakage_categories if regulation.is_leakage_only else all_categories
        return [name for name in categories if regulation.category in (None, categories[name])]

    return [(entry, attributes) for entry in REGULATIONS if (attributes := list_attributes(entry))]


def _categorize_attributes(attributes: Iterable[str]) -> dict[str, str]:
    """Map each attribute to its category. An intersection is split into its components."""
    return {part: _get_category(part) for name in attributes for part in name.split(" \u00d7 ")}


def _get_category(attribute: str) -> str:
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z0-9])", " ", attribute).lower()
    if _ORIGIN.search(words):
        return "origin"
    return "gender or age" if _GENDER_OR_AGE.search(words) else "unknown"
