"""Normalization of labels and identities, and lookup of attributes and groups by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from numbers import Real
from typing import Any

from pytest_leakage.errors import UsageError, suggest_name
from pytest_leakage.utils.validation import MAX_GROUPS, validate_count, validate_row_count

type Column = tuple[str | None, ...]
"""One string per item, or None where the value is missing."""
type Attribute = str | Sequence[str]
"""One attribute's name, or several names for their intersection."""

MAX_NUMERIC_GROUPS = 20
REFERENCE_ROLES = frozenset(
    {"reference", "ref", "gallery", "enrol", "enroll", "enrolment", "enrollment", "document"}
)
PROBE_ROLES = frozenset({"probe", "query", "selfie"})
# Deletes zero-width characters, and maps Unicode dashes to the hyphen.
_TRANSLATION_TABLE = {
    **dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff")),
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
}
_RANGE_PATTERN = re.compile(r"\d+ ?(-|to) ?\d+|\d+ ?\+|(more than|over|under|[<>]) ?\d+")
_MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DATE_PATTERN = re.compile(
    rf"\d+[-./ ] ?{_MONTH}([-./ ]\d+)?|{_MONTH}[-./ ]\d+|\d+[-./]\d+[-./]\d+([ t][\d:]+)?"
)


def normalize_name(name: str) -> str:
    """Return the canonical form of `name`, which is equal for all its spellings."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", name).translate(_TRANSLATION_TABLE)
    name = " ".join(name.casefold().replace("_", " ").replace("\0", " ").split())
    # A data frame writes 3 as 3.0 if its column has a missing value.
    return name[:-2] if name.endswith(".0") and name[:-2].isdigit() else name


def to_label_string(value: Any) -> str | None:
    """Return `value` as a string, or None if it is missing. "NA" and "None" are valid labels."""
    if getattr(value, "ndim", None) == 0:  # a numpy or torch scalar
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        text = value.strip()
        if not text.isascii():  # a lone surrogate could not be written to a report
            text = unicodedata.normalize("NFC", text).encode(errors="backslashreplace").decode()
        return None if text in ("", "nan", "NaN") else text
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, date):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return None if isinstance(value, Real) and value != value else str(value)


def parse_number(text: str) -> float | None:
    """Return `text` as an int or a float, or None if it is not a number."""
    try:
        number = float(text)
    except ValueError:
        return None
    return int(number) if number.is_integer() else number


def is_ordered(values: Any) -> bool:
    """Return whether `values` can be paired with another sequence by position."""
    if isinstance(values, str | bytes | Mapping | set | frozenset):
        return False
    return isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0


def to_list(values: Any, name: str, element: str = "one value") -> list[Any]:
    """Return the parameter `name` as a list. `element` describes an entry, for the error."""
    if not is_ordered(values):
        actual = type(values).__name__
        raise UsageError(f"{name} must be a sequence with {element} per item, not {actual}.")
    return list(values.tolist() if hasattr(values, "tolist") else values)


def to_column(values: Iterable[Any], item_count: int, name: str) -> Column:
    """Return the parameter `name` as a column of `item_count` strings."""
    column = tuple(map(to_label_string, to_list(values, name)))
    if len(column) != item_count:
        raise UsageError(f"{name} has {len(column):,} values for {item_count:,} items.")
    return column


def normalize_labels(labels: Mapping[str, Iterable[Any]], item_count: int) -> dict[str, Column]:
    """Return a column per attribute, in which each group has its most frequent spelling."""
    validate_row_count(item_count)
    validate_labels_type(labels)
    return {
        str(name): merge_spellings(to_column(values, item_count, f"the attribute {name!r}"))
        for name, values in labels.items()
    }


def validate_labels_type(labels: Any) -> None:
    if not hasattr(labels, "items") or not len(labels):
        actual = "empty" if hasattr(labels, "items") else f"a {type(labels).__name__}"
        raise UsageError(
            f'labels must map attributes to values, {{"race": [...]}}, but is {actual}.'
        )


def find_name(name: Any, candidates: Iterable[str], noun: str, *, is_private: bool = False) -> str:
    """Return the candidate that equals `name`, exactly or else after normalization.

    Args:
        name: The name to look up.
        candidates: The valid names.
        noun: What the names are, for the error message.
        is_private: Whether the error keeps the candidates out of reports. Set it for the values
            of a column, which may be people's names.
    """
    names, text = list(candidates), to_label_string(name) or ""
    for candidate in sorted(names, key=lambda candidate: candidate != text):
        if normalize_name(candidate) == normalize_name(text):
            return candidate
    message, hint = f"there is no {noun} {name!r}.", suggest_name(text, names[:MAX_GROUPS])
    raise UsageError(message, hint) if is_private else UsageError(f"{message} {hint}")


def list_groups(column: Column) -> list[str]:
    """Return the distinct groups in natural sort order: 3-9 comes before 10-19."""

    def get_sort_key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]{1,18})", normalize_name(name))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(set(filter(None, column)), key=get_sort_key)


def find_role_column(labels: Mapping[str, Column]) -> str | None:
    """Return the name of the column `role`, unless it is an attribute such as a job title."""
    for name, column in labels.items():
        if normalize_name(name) == "role":
            values = {normalize_name(value) for value in set(column) if value}
            return name if values & (REFERENCE_ROLES | PROBE_ROLES) else None
    return None


def list_attributes(labels: Mapping[str, Column]) -> list[str]:
    """Return the names of the columns, without the role column unless it is the only one."""
    role_column = find_role_column(labels)
    return [name for name in labels if name != role_column] or list(labels)


def find_attribute_names(labels: Mapping[str, Column], attribute: Attribute | None) -> list[str]:
    """Return the keys of `labels` that `attribute` selects."""
    attributes = list_attributes(labels)
    if attribute is None and len(attributes) > 1:
        raise UsageError(
            f"labels has {len(attributes)} attributes. Select one with attribute= or the setting "
            f"leakage_attribute. Choose from: {', '.join(attributes)}."
        )
    requested = [attribute] if isinstance(attribute, str) else attribute or attributes
    return [find_name(name, labels, "attribute") for name in requested]


def resolve_attribute(
    labels: Mapping[str, Column], attribute: Attribute | None
) -> tuple[str, Column]:
    """Return the attribute's name and each item's group. Several names mean their intersection."""
    names = find_attribute_names(labels, attribute)
    for name in names:
        _validate_categorical(name, labels[name])
    if len(names) == 1:
        return names[0], labels[names[0]]
    rows = zip(*(labels[name] for name in names), strict=True)
    intersection = " \u00d7 ".join(names)
    column = tuple(" \u00d7 ".join(row) if all(row) else None for row in rows)
    hint = "Merge groups with regroup(), or test the attributes separately."
    validate_count(len(set(column) - {None}), MAX_GROUPS, f"groups of {intersection}", hint)
    return intersection, column


def merge_spellings(column: Column) -> Column:
    """Give each group its most frequent spelling."""
    counts = Counter(filter(None, column))
    preferred: dict[str, str] = {}
    replacements = {
        text: preferred.setdefault(normalize_name(text), text)
        for text in sorted(counts, key=lambda text: (-counts[text], text))
    }
    if len(preferred) == len(counts):
        return column
    return tuple(text and replacements[text] for text in column)


def _validate_categorical(attribute: str, column: Column) -> None:
    """Raise if the column is continuous, an id, or has ranges that were converted to dates."""
    sizes = Counter(filter(None, column))
    numeric_count = sum(parse_number(group) is not None for group in sizes)
    singleton_count = sum(size == 1 for size in sizes.values())
    if max(numeric_count, singleton_count) > MAX_NUMERIC_GROUPS or len(sizes) > MAX_GROUPS:
        raise UsageError(
            f"attribute {attribute!r} has {len(sizes):,} distinct values, so it is continuous or "
            f"an id, not categorical (the limit is {MAX_GROUPS}, or {MAX_NUMERIC_GROUPS} that are "
            f"numeric or occur once). Bin it: probe_set.regroup({attribute!r}, "
            'lambda value: "under 40" if value < 40 else "40+").'
        )
    dates = sorted(group for group in sizes if _DATE_PATTERN.fullmatch(normalize_name(group)))
    if dates and any(_RANGE_PATTERN.fullmatch(normalize_name(group)) for group in sizes):
        raise UsageError(
            f"attribute {attribute!r} mixes dates and ranges: a spreadsheet probably converted "
            "ranges such as 3-9 to dates. Export the column as text, or map them with regroup().",
            f"the dates: {', '.join(dates[:5])}",
        )
