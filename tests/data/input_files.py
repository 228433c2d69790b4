"""Writers for the readers' input files, and an assertion on their errors."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pytest_leakage.errors import LeakageError

FORMATS = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")


def write_table(path, columns, class_names=None):
    rows = list(zip(*columns.values(), strict=True)) if path.suffix != ".parquet" else []
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pa.table(columns)
        if class_names:
            features = {
                column: {"names": names, "_type": "ClassLabel"}
                for column, names in class_names.items()
            }
            metadata = json.dumps({"info": {"features": features}})
            table = table.replace_schema_metadata({"huggingface": metadata})
        pq.write_table(table, path, row_group_size=4)
    elif path.suffix == ".xlsx":
        create_workbook([list(columns), *rows]).save(path)
    elif path.suffix == ".jsonl":
        lines = [json.dumps(dict(zip(columns, row, strict=True))) for row in rows]
        path.write_text("\n".join(lines), encoding="utf-8")
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows([list(columns), *rows])
    return path


def create_workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_grey_png(level):
    return encode_image(Image.new("RGB", (4, 4), (level,) * 3))


def assert_rejected(function, *arguments, match, private=None, **options):
    """Assert a LeakageError with `match` in its public text, and `private` only in its details."""
    with pytest.raises(LeakageError) as raised:
        function(*arguments, **options)
    assert match in raised.value.public
    if private:
        assert private in raised.value.private
        assert private not in raised.value.public
