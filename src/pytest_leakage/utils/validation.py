"""Argument validation and input size limits. Standard library only: every pytest run loads this."""

from math import inf, isfinite
from numbers import Real
from typing import Any

from pytest_leakage.errors import UsageError

MAX_PIXELS = 80_000_000
MAX_ROWS = 1_000_000
MAX_GROUPS = 100
MAX_CLASSES = 10_000
MAX_PAIRS = 5_000_000_000
MAX_LISTED_PAIRS = 10_000_000
MAX_DIMENSIONS = 8192
MAX_COLUMNS = 10_000
MAX_TEXT_BYTES = 500_000_000


def validate_integer(name: str, value: Any, minimum: int = 1, maximum: float = inf) -> int:
    """Return the parameter `name` as an int. Raise unless it is an integer within the bounds."""
    if isinstance(value, bool) or not (hasattr(value, "__index__") and minimum <= value <= maximum):
        bounds = f"from {minimum} to {maximum:,}" if maximum < inf else f"of {minimum} or more"
        raise UsageError(f"{name} must be an integer {bounds}, not {value!r}.")
    return int(value)


def validate_seed(seed: Any) -> int:
    return validate_integer("seed", seed, 0, 2**32 - 1)


def validate_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not isfinite(value) or value <= 0:
        raise UsageError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def validate_count(count: int, maximum: int, unit: str, hint: str) -> None:
    """Raise if `count` exceeds `maximum`. `unit` is a plural noun, and `hint` gives the fix."""
    if count > maximum:
        raise UsageError(f"{count:,} {unit} exceed the maximum of {maximum:,}. {hint}")


def validate_row_count(count: int, maximum: int | None = None) -> None:
    validate_count(
        count, maximum or MAX_ROWS, "or more rows", "Take a sample, such as 1,000 per group."
    )


def validate_column_count(count: int) -> None:
    validate_count(count, MAX_COLUMNS, "columns", "Store one item per row, not per column.")


def validate_text_size(size: int) -> None:
    validate_count(size, MAX_TEXT_BYTES, "bytes of text", "Take a sample, or save it as Parquet.")


def validate_dimension_count(count: int) -> None:
    validate_count(count, MAX_DIMENSIONS, "dimensions", "Pass a pooled vector, not a feature map.")
