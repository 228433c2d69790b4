"""Convert the columns of a list of pairs. Each distinct value is parsed once, as they are long."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from pytest_leakage.data.embeddings import to_float_array
from pytest_leakage.data.labels import (
    Column,
    is_ordered,
    normalize_name,
    parse_number,
    to_label_string,
    to_list,
)
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Bools, Floats, Ints

GENUINE_VALUES = frozenset(
    {"1", "true", "yes", "y", "genuine", "same", "mated", "match", "target", "positive"}
)
IMPOSTOR_VALUES = frozenset(
    {"0", "-1", "false", "no", "n", "impostor", "imposter", "different", "diff", "negative"}
    | {f"non{gap}{word}" for word in ("mated", "match", "target") for gap in ("", "-", " ")}
    | {"mismatch"}
)
MISSING_SCORES = frozenset({"nan", "na", "n/a", "#n/a", "null", "none"})
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class EncodedColumn(NamedTuple):
    """`codes` index into the sorted, distinct `names`. A missing value has the code -1."""

    codes: Ints
    names: list[str]

    def decode_values(self) -> Column:
        return tuple(np.array([*self.names, None], dtype=object)[self.codes].tolist())


def encode_column(
    values: Any, pair_count: int, name: str, normalize: Callable[[str], str] = str
) -> EncodedColumn:
    """Encode the parameter `name`. Values that are equal after `normalize` share a code."""
    cells = values if type(values) in (list, tuple) else to_list(values, name)
    if len(cells) != pair_count:
        raise UsageError(f"{name} has {len(cells):,} values for {pair_count:,} pairs.")
    index_by_cell: dict[Any, int] = defaultdict(count().__next__)
    try:
        indices = np.fromiter(map(index_by_cell.__getitem__, cells), np.intp, len(cells))
    except TypeError:
        raise UsageError(f"{name} must have one value per pair, not a list.") from None
    texts = [normalize(text) if text else "" for text in map(to_label_string, index_by_cell)]
    names = sorted(set(filter(None, texts)))
    code_by_name = {text: code for code, text in enumerate(names)}
    codes = np.array([code_by_name.get(text, -1) for text in texts], dtype=np.intp)
    return EncodedColumn(codes[indices], names)


def encode_sides(
    sides: Any, pair_count: int, name: str, normalize: Callable[[str], str] = str
) -> EncodedColumn:
    """Encode two sequences with shared names. The codes have the shape (2, pairs)."""
    sides = list(sides) if is_ordered(sides) else []
    if len(sides) != 2 or not all(map(is_ordered, sides)):
        raise UsageError(f"{name} must be two sequences: one for each image of the pairs.")
    first, second = (to_list(side, name) for side in sides)
    for side in (first, second):
        if len(side) != pair_count:
            raise UsageError(f"{name} has {len(side):,} values for {pair_count:,} pairs.")
    codes, names = encode_column(first + second, 2 * pair_count, name, normalize)
    return EncodedColumn(codes.reshape(2, -1), names)


def normalize_identity(text: str) -> str:
    """A data frame writes 3 as 3.0 if its column has a missing value."""
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def to_genuine_mask(values: Any, pair_count: int) -> Bools:
    codes, names = encode_column(values, pair_count, "is_genuine", normalize_name)
    is_valid = np.array([*(x in GENUINE_VALUES | IMPOSTOR_VALUES for x in names), False])[codes]
    if not is_valid.all():
        index = int(np.argmin(is_valid))
        raise UsageError(
            "is_genuine must be 1 or 0, true or false, or genuine or impostor, but "
            f"{(~is_valid).sum():,} pairs have another value or none.",
            f"the first is pair {index + 1:,}, with {[*names, None][codes[index]]!r}",
        )
    return np.array([name in GENUINE_VALUES for name in names])[codes]


def to_scores(values: Any) -> Floats:
    """Return one float per pair, or NaN where the matcher gave no score."""
    if not is_ordered(values):
        raise UsageError(f"scores must be a sequence of numbers, not {type(values).__name__}.")
    try:
        scores = to_float_array(values)
    except UsageError:
        scores = _parse_scores(to_list(values, "scores"))
    if scores.ndim != 1:
        raise UsageError(f"scores must have one number per pair, not the shape {scores.shape}.")
    return scores


def _parse_scores(cells: Sequence[Any]) -> Floats:
    try:
        return np.array([np.nan if cell is None else float(cell) for cell in cells])
    except TypeError, ValueError:
        texts = [text if (text := to_label_string(cell)) else "nan" for cell in cells]
    with_comma = list(filter(_DECIMAL_COMMA.fullmatch, texts))
    # In 1,234 the comma may separate thousands. Another value must show that it does not.
    if not all(map(_THOUSANDS.fullmatch, with_comma)) and not any("." in text for text in texts):
        texts = [text.replace(",", ".") for text in texts]
    texts = [text.replace("\N{MINUS SIGN}", "-") for text in texts]
    numbers = [np.nan if x.lower() in MISSING_SCORES else parse_number(x) for x in texts]
    if None in numbers:
        index = numbers.index(None)
        raise UsageError(
            f"scores must be plain numbers, but {numbers.count(None):,} are not. Remove units and "
            "thousands separators, and leave the score empty where the matcher gave none.",
            f"the first is pair {index + 1:,}, with {cells[index]!r}",
        )
    return np.array(numbers, dtype=np.float64)
