"""Reject pandas arguments whose indexes contradict pairing them by position."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Bools


def validate_index_order(
    labels: Mapping[str, Any], *, vectors: Any = None, mask: Bools | None = None, **columns: Any
) -> None:
    """Raise if two arguments have the same index values at different positions.

    Aligning them would be a guess: `pd.Series(model.predict(shuffled))` has a new index, and is
    correct only by position.

    Args:
        labels: The attribute columns.
        vectors: One row per item, or per true value of `mask`.
        mask: Whether each item has a row in `vectors`.
        **columns: The other arguments with one value per item, by parameter name.
    """
    columns |= {f"the attribute {name!r}": values for name, values in labels.items()}
    indexes = {name: values.index for name, values in columns.items() if _has_index(values)}
    for (name, index), (other_name, other_index) in combinations(indexes.items(), 2):
        _validate_pair(name, index, other_name, other_index)
    if _has_index(vectors):
        for name, index in indexes.items():
            _validate_pair("vectors", vectors.index, name, index if mask is None else index[mask])


def _has_index(values: Any) -> bool:
    return hasattr(getattr(values, "index", None), "equals")  # list.index is a method


def _is_default(index: Any) -> bool:
    return bool(index.tolist() == list(range(len(index))))


def _validate_pair(name: str, index: Any, other_name: str, other_index: Any) -> None:
    if index.equals(other_index):
        return
    values, other_values = index.tolist(), other_index.tolist()
    shared = set(values) & set(other_values)
    if _is_default(index) or _is_default(other_index):
        # A default index that wraps an array overlaps a subset's index by coincidence.
        is_conflict = len(shared) == len(values)
    else:
        pairs = zip(values, other_values, strict=True)
        is_conflict = any(left != right and left in shared for left, right in pairs)
    if is_conflict:
        raise UsageError(
            f"{name} and {other_name} have the same pandas index values in different orders, but "
            "rows are paired by position. To pair them by index, pass b.loc[a.index]. If the "
            "positions are correct, pass b.to_numpy()."
        )
