"""Parse vectors that are stored as text: a literal per cell, or a number per cell."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pytest_leakage.data.readers.columns import VectorColumn
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.validation import validate_dimension_count

NULL_LITERALS = ("", "null", "\\n", "none", "na", "n/a", "#n/a", "<na>")
_CONSTRUCTOR_PATTERN = re.compile(r"(?:np\.)?(?:array|tensor)\((\[.*\])[^\[\]]*\)", re.DOTALL)
_SCALAR_PATTERN = re.compile(r"np\.\w+\(([^()]*)\)")
_BRACKETS = ("[]", "{}", "()")
_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


def parse_vector_literals(cells: Sequence[Any]) -> VectorColumn:
    """Parse cells that are lists, or strings as JSON, SQL, Python, numpy or torch print them."""
    rows = [_parse_vector(cell, row_number) for row_number, cell in enumerate(cells, start=1)]
    has_vector = np.array([len(row) > 0 for row in rows], dtype=bool)
    vectors = [row for row in rows if len(row)]
    if len({len(vector) for vector in vectors}) > 1:
        return VectorColumn(None, has_vector)
    return VectorColumn(np.array(vectors) if vectors else np.empty((0, 0)), has_vector)


def measure_literal_length(cells: Any) -> int:
    """Return the length of the column's first vector literal, or 0 if it holds other values."""
    cell = next((cell for cell in cells if not _is_null(cell)), None)
    with suppress(UsageError):
        return len(_parse_vector(cell, 1))
    return 0


def parse_number_columns(columns: list[Any]) -> VectorColumn:
    """Parse one column per dimension. A row that has only markers such as #N/A has no vector."""
    has_vector = np.ones(len(columns[0]), dtype=bool)
    with suppress(ValueError):
        matrix = np.array(columns, dtype=float if list in map(type, columns) else None).T
        return VectorColumn(matrix, has_vector)
    rows = list(zip(*columns, strict=True))
    comma_cells = (cell for row in rows for cell in row if isinstance(cell, str) and "," in cell)
    # 1,234 is ambiguous, unless another cell such as 0,5 shows that the comma is a decimal mark.
    has_decimal_comma = not all(map(_THOUSANDS_PATTERN.fullmatch, comma_cells))
    vectors = np.empty((len(rows), len(columns)))
    for index, row in enumerate(rows):
        if any(row) and all(map(_is_null, row)):
            has_vector[index] = False
        else:
            vectors[index] = [_parse_number(cell, index + 1, has_decimal_comma) for cell in row]
    return VectorColumn(vectors[has_vector], has_vector)


def _is_null(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in NULL_LITERALS)


def _parse_number(cell: Any, row_number: int, has_decimal_comma: bool) -> float:
    if not isinstance(cell, str):
        return np.nan if cell is None else float(cell)
    try:
        if has_decimal_comma and "." in cell:
            raise ValueError  # a point beside decimal commas may be a thousands separator
        return float(cell.replace(",", ".") if has_decimal_comma else cell)
    except ValueError:
        raise UsageError(
            f"the vector in row {row_number} below the header has a cell that is not a number. "
            "Write numbers as 0.25, or all as 0,25, with no thousands separator. For an item "
            "without a vector, write #N/A or NULL in all of its dimensions.",
            f"the cell is {cell[:50]!r}",
        ) from None


def _parse_vector(cell: Any, row_number: int) -> Any:
    if _is_null(cell):
        return ()
    if isinstance(cell, str) and "..." in cell:
        raise UsageError(
            f"the vector in row {row_number} below the header is truncated: numpy and torch print "
            "'...' in place of most values of a long array. Export vector.tolist(), or use Parquet."
        )
    try:
        vector = np.array(_split_literal(cell), float) if isinstance(cell, str) else np.array(cell)
    except ValueError, RecursionError:
        vector = np.array(None)
    if vector.ndim != 1 or vector.dtype.kind not in "iuf":
        raise UsageError(
            f"the vector in row {row_number} below the header is not a complete list of numbers, "
            "such as [0.1, 0.2] or [0.1 0.2], with decimal points. Export the vectors as text in "
            "that form, or as Parquet lists."
        )
    validate_dimension_count(len(vector))
    return vector


def _split_literal(text: str) -> list[str]:
    """Return the numbers in a literal. Raise `ValueError` unless it is enclosed in brackets."""
    text = text.strip()
    if match := _CONSTRUCTOR_PATTERN.fullmatch(text):
        text = match[1]
    if text[0] + text[-1] not in _BRACKETS:
        raise ValueError
    # A batch of one vector has two pairs of brackets.
    text = text[2:-2] if text.startswith("[[") and text.endswith("]]") else text[1:-1]
    text = _SCALAR_PATTERN.sub(r"\1", text)
    return text.split(",") if "," in text else text.split()
