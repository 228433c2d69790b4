"""The role column, which divides a matcher's items into references and probes."""

from collections.abc import Mapping

import numpy as np

from pytest_leakage.data.labels import (
    PROBE_ROLES,
    REFERENCE_ROLES,
    Column,
    find_role_column,
    normalize_name,
)
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Bools


def find_references(labels: Mapping[str, Column]) -> Bools | None:
    """Return whether each item is a reference, or None without a role column. It never raises."""
    name = find_role_column(labels)
    return None if name is None else _match_roles(labels[name], REFERENCE_ROLES)


def read_roles(labels: Mapping[str, Column]) -> Bools | None:
    """Like `find_references`, but raise unless every item has a role and both roles occur."""
    if (name := find_role_column(labels)) is None:
        return None
    column = labels[name]
    is_reference, is_probe = (_match_roles(column, x) for x in (REFERENCE_ROLES, PROBE_ROLES))
    if len(invalid := np.flatnonzero(~is_reference & ~is_probe)):
        raise UsageError(
            f"role must be reference or probe, but {len(invalid):,} of {len(column):,} items have "
            "another value or none.",
            f"the first is item {invalid[0] + 1:,}, with {column[invalid[0]]!r}",
        )
    if is_reference.all() or is_probe.all():
        raise UsageError(
            f"no item has the role {'probe' if is_reference.all() else 'reference'}, so there is "
            "no pair to score. Add such items, or remove the role column to score all pairs."
        )
    return is_reference


def _match_roles(column: Column, roles: frozenset[str]) -> Bools:
    spellings = {value for value in set(column) if value and normalize_name(value) in roles}
    return np.array([value in spellings for value in column], dtype=bool)
