"""`Predictions`, and the normalization and validation of class labels."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from copy import replace
from pathlib import Path
from typing import Any

from pytest_leakage.data.labels import (
    MAX_NUMERIC_GROUPS,
    Column,
    is_ordered,
    normalize_labels,
    normalize_name,
    parse_number,
    to_column,
    to_list,
)
from pytest_leakage.data.pandas_index import validate_index_order
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.data.readers.columns import (
    FILE_COLUMN_ALIASES,
    FILE_COLUMNS,
    ITEM_COLUMNS,
    Table,
    pop_column,
    select_scalar_columns,
)
from pytest_leakage.data.readers.formats import read_table, wrap_table_errors
from pytest_leakage.data.readers.identity_columns import split_identity
from pytest_leakage.errors import UsageError
from pytest_leakage.results import ModelInfo, Source
from pytest_leakage.utils.validation import MAX_CLASSES, validate_count

_INTEGER_PATTERN = re.compile(r"-?[0-9]+(\.0+)?")
_SCIENTIFIC_PATTERN = re.compile(r"-?[0-9](\.[0-9]+)?e\+[0-9]+")


class Predictions:
    """A classifier's predictions with their labels.

    Args:
        truth: The true class of each item. An item with None is excluded.
        predicted: The predicted class of each item. None counts as incorrect.
        labels: Maps each attribute to one value per item.
        identity: The person of each item.
        name: The classifier's name in the report.
    """

    def __init__(
        self,
        truth: Iterable[Any],
        predicted: Iterable[Any],
        labels: Mapping[str, Iterable[Any]],
        identity: Iterable[Any] | None = None,
        *,
        name: str = "your classifier",
    ) -> None:
        true_classes = _flatten_classes(truth, "truth")
        self.labels = normalize_labels(labels, len(true_classes))
        self.truth = _to_class_column(true_classes, len(true_classes), "truth")
        predicted_classes = _flatten_classes(predicted, "predicted")
        self.predicted = _to_class_column(predicted_classes, len(self), "predicted")
        self.identity = None if identity is None else to_column(identity, len(self), "identity")
        validate_index_order(labels, truth=truth, predicted=predicted, identity=identity)
        self.provenance = Provenance(Source("your predictions"), ModelInfo(name))
        _validate_classes(set(filter(None, self.truth)), set(filter(None, self.predicted)))

    def __len__(self) -> int:
        return len(self.truth)

    def __repr__(self) -> str:
        return f"<Predictions: {len(self):,} items labelled with {', '.join(self.labels)}>"

    @classmethod
    def from_table(cls, path: str | os.PathLike[str]) -> Predictions:
        """Read stored predictions.

        Args:
            path: A table with the columns `truth`, `predicted`, optionally `identity`, and one
                per attribute.
        """
        table = select_scalar_columns(read_table(Path(path), ["truth"]))
        with wrap_table_errors(Path(path)):
            truth, predicted = pop_column(table, "truth"), pop_column(table, "predicted")
            if truth is None or predicted is None:
                missing = "truth" if truth is None else "predicted"
                raise UsageError(
                    f"the predictions table needs the columns truth and predicted, but {missing} "
                    "is missing."
                )
            files = pop_column(table, *FILE_COLUMNS)
            files = _pop_repeated_files(table) if files is None else files
            for name in ITEM_COLUMNS:
                pop_column(table, name)
            if not len(truth):
                raise UsageError("the table has no rows.")
            predictions = cls(truth, predicted, *split_identity(table))
            if files is not None:  # rows that name the same file are not independent samples
                keys = tuple(name or "" for name in to_column(files, len(truth), "file"))
                predictions.provenance = replace(predictions.provenance, item_keys=keys)
            return predictions


def _pop_repeated_files(table: Table) -> Any:
    """Remove and return a column such as `image_id` that lists some file twice, or return None."""
    for name, cells in table.items():
        is_alias = normalize_name(name) in FILE_COLUMN_ALIASES
        if is_alias and MAX_NUMERIC_GROUPS < len(set(map(str, cells))) < len(cells):
            return table.pop(name)
    return None


def _flatten_classes(values: Any, name: str) -> list[Any]:
    """Return one class per item, from input of shape (items,) or (items, 1)."""
    is_data_frame = is_ordered(values) and hasattr(values, "columns")
    rows = to_list(values.to_numpy() if is_data_frame else values, name, "one class")
    if not (rows and is_ordered(rows[0])):
        return rows
    if any(not is_ordered(row) or len(row) != 1 for row in rows):
        raise UsageError(
            f"{name} must have shape (items,) or (items, 1), but has rows of another length (the "
            f"first has {len(rows[0])} values). Apply argmax(1) first."
        )
    return [row[0] for row in rows]


def _to_class_column(values: list[Any], item_count: int, name: str) -> Column:
    """Return normalized classes. Letter case is preserved: merging classes would hide errors."""
    column = to_column(values, item_count, name)
    replacements = {text: _normalize_class(text) for text in set(column) if text}
    return tuple(text and replacements[text] for text in column)


def _normalize_class(text: str) -> str:
    """Return "1" for "1.0" (pandas), "1.00e+00" (numpy) and "True", and likewise for others."""
    normalized = unicodedata.normalize("NFKC", text).lower()
    if _INTEGER_PATTERN.fullmatch(normalized):  # keeps leading zeros: 007 is not 7
        return normalized.partition(".")[0]
    if _SCIENTIFIC_PATTERN.fullmatch(normalized) and float(normalized).is_integer():
        return str(int(float(normalized)))
    return {"true": "1", "false": "0"}.get(normalized, text)


def _validate_classes(truth: set[str], predicted: set[str]) -> None:
    """Raise unless the distinct true and predicted classes use the same encoding."""
    validate_count(len(truth), MAX_CLASSES, "classes", "truth must be categorical, not an id.")
    if scores := [name for name in predicted - truth if 0 < (parse_number(name) or 0) % 1 < 1]:
        message = "predicted holds scores, not classes. Apply your threshold first."
        raise UsageError(message, f"one value is {min(scores)}")
    # A misspelled class is incorrect in every group, which would hide a disparity in that class.
    unpredicted = {normalize_name(name): name for name in truth - predicted}
    for predicted_name in sorted(predicted - truth):
        if true_name := unpredicted.get(normalize_name(predicted_name)):
            message = "truth and predicted spell a class in two ways. Use one spelling in both."
            raise UsageError(message, f"{true_name!r} and {predicted_name!r}")
    if truth and predicted and truth.isdisjoint(predicted):
        raise UsageError(
            f"no value of predicted is a class of truth ({len(predicted):,} and {len(truth):,} "
            "distinct values). Use the same names or codes in both.",
            f"truth has {sorted(truth)[:3]}, and predicted has {sorted(predicted)[:3]}",
        )
