"""The items and labels of a probe set, from a label table or FairFace."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_leakage.data.file_lookup import locate_files
from pytest_leakage.data.items import EmbeddedImage, Text
from pytest_leakage.data.labels import to_label_string
from pytest_leakage.data.readers.columns import (
    FILE_COLUMN_ALIASES,
    FILE_COLUMNS,
    ITEM_COLUMNS,
    TEXT_COLUMNS,
    Table,
    VectorColumn,
    has_file_alias,
    pop_column,
    select_scalar_columns,
)
from pytest_leakage.data.readers.formats import read_table, wrap_table_errors
from pytest_leakage.data.readers.identity_columns import split_identity
from pytest_leakage.data.readers.parquet_parts import validate_part_count
from pytest_leakage.errors import LeakageError, UsageError, format_exception
from pytest_leakage.results import Source

FAIRFACE_REPOSITORY = "HuggingFaceM4/FairFace"
FAIRFACE_REVISION = "54d573cdb8b5af490ba8da9da2799628f6e5c496"
FAIRFACE_CREDIT = "Images and labels by Kimmo Kärkkäinen and Jungseock Joo, WACV 2021. CC BY 4.0."
FAIRFACE_ATTRIBUTES = ("race", "gender", "age")
FAIRFACE_TABLES = {"train": "fairface_label_train.csv", "validation": "fairface_label_val.csv"}


def read_label_table(path: Path, directory: Path | None = None) -> tuple[list[Any], Table, Any]:
    """Return the table's items, its attribute columns, and its identity column or None."""
    path = path.absolute()
    table = read_table(path, ITEM_COLUMNS, has_file_alias)
    table = {name: cells for name, cells in table.items() if type(cells) is not VectorColumn}
    with wrap_table_errors(path):
        items = _pop_items(table, path, directory)
        return items, *split_identity(select_scalar_columns(table))


def load_fairface(
    split: str, padding: float, directory: str | os.PathLike[str] | None
) -> tuple[list[Any], Table, Source]:
    """Return the items, attribute columns and description of a FairFace split."""
    if split not in FAIRFACE_TABLES or padding not in (0.25, 1.25):
        raise UsageError(
            f"FairFace has no split={split!r} with padding={padding!r}. "
            "The splits are train and validation, and padding is 0.25 or 1.25."
        )
    pattern, table_name = f"{padding}/{split}-*.parquet", FAIRFACE_TABLES[split]
    directory = directory or os.environ.get("FAIRFACE_DIR")
    root = Path(directory).expanduser() if directory else _download_fairface(pattern)
    shards = sorted(root.glob(pattern)) or sorted(root.glob(Path(pattern).name))
    validate_part_count(shards)
    paths = shards or list(root.glob(table_name)) or list(root.glob("labels.csv"))
    if not paths:
        message = f"the FairFace directory has no {pattern}, {table_name} or labels.csv."
        raise UsageError(message, str(root))
    shard_items, tables, _ = zip(*map(read_label_table, paths), strict=True)
    attributes = [name for name in FAIRFACE_ATTRIBUTES if all(name in table for table in tables)]
    labels = {name: [cell for table in tables for cell in table[name]] for name in attributes}
    note = f"{split} split" if paths[0].name != "labels.csv" else "a local selection"
    if shards:
        note += f", padding {padding}"
    source = Source("FairFace", FAIRFACE_CREDIT, notes=(note,))
    return [item for items in shard_items for item in items], labels, source


def _pop_items(table: Table, path: Path, directory: Path | None) -> list[Any]:
    """Remove and return the embedded images, or else the file paths, or else the texts."""
    if not any(map(len, table.values())):
        raise UsageError("the table has no rows.")
    columns = _pop_columns(table, FILE_COLUMNS)
    if not columns and (texts := pop_column(table, *TEXT_COLUMNS)) is not None:
        return [Text(text) for text in _require_values(texts, "text")]
    if not columns:
        columns = [cells for cells in table.values() if isinstance(cells[0], EmbeddedImage)]
        if len(columns) > 1:
            raise UsageError("the table has several image columns. Rename the input to image.")
        columns += _pop_columns(table, FILE_COLUMN_ALIASES)
    if not columns:
        raise UsageError(f"the table needs a column called {' or '.join(ITEM_COLUMNS)}.")
    for cells in columns:
        if isinstance(cells[0], EmbeddedImage):
            return list(cells)
    # Use the first column, unless it has base names and another has their full paths.
    suffix = f"/{columns[0][0]}"
    matches = (cells for cells in columns if str(cells[0]).replace("\\", "/").endswith(suffix))
    names = _require_values(next(matches, columns[0]), "file")
    return locate_files([name.strip().replace("\\", "/") for name in names], path, directory)


def _pop_columns(table: Table, names: Sequence[str]) -> list[Any]:
    return [cells for name in names if (cells := pop_column(table, name)) is not None]


def _require_values(cells: list[Any], column_name: str) -> Iterator[str]:
    """Yield each cell as a string, and raise at an empty one."""
    for row, cell in enumerate(cells, start=1):
        text = cell if isinstance(cell, str) else to_label_string(cell)
        if not text or text.isspace():
            raise UsageError(f"row {row} below the table's header has labels but no {column_name}.")
        yield text


def _download_fairface(pattern: str) -> Path:
    from huggingface_hub import snapshot_download

    options: dict[str, Any] = {"revision": FAIRFACE_REVISION, "allow_patterns": [pattern]}
    try:
        return Path(snapshot_download(FAIRFACE_REPOSITORY, repo_type="dataset", **options))
    except Exception as error:  # the errors of the hub client and its HTTP library share no base
        raise LeakageError(
            f"FairFace could not be downloaded from {FAIRFACE_REPOSITORY}. Check the network, or "
            "set FAIRFACE_DIR to a local copy.",
            format_exception(error),
        ) from None
