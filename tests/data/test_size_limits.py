import zipfile

import numpy as np
import pytest
from input_files import FORMATS, assert_rejected, write_table

from pytest_leakage import Embeddings, ProbeSet
from pytest_leakage.data.labels import resolve_attribute
from pytest_leakage.utils import validation


@pytest.mark.parametrize("suffix", FORMATS)
def test_row_limit_applies_to_every_table_format(tmp_path, monkeypatch, suffix):
    path = write_table(tmp_path / f"l{suffix}", {"file": list("abcd"), "race": list("xyxy")})
    monkeypatch.setattr(validation, "MAX_ROWS", 4)
    assert len(ProbeSet.from_table(path)) == 4
    monkeypatch.setattr(validation, "MAX_ROWS", 3)
    assert_rejected(ProbeSet.from_table, path, match="the maximum of 3", private=path.name)


def test_oversized_text_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "l.csv").open("wb") as file:
        file.truncate(validation.MAX_TEXT_BYTES + 1)
    assert_rejected(ProbeSet.from_table, tmp_path / "l.csv", match="bytes of text")


def test_workbook_size_limit_applies_to_uncompressed_size(tmp_path, monkeypatch):
    path = write_table(tmp_path / "l.xlsx", {"file": ["a" * 30_000] * 2, "race": "xy"})
    monkeypatch.setattr(validation, "MAX_TEXT_BYTES", 3 * path.stat().st_size)
    assert_rejected(ProbeSet.from_table, path, match="bytes of text")


def test_column_limit_applies_to_json_lines_keys(tmp_path):
    (tmp_path / "l.jsonl").write_text("".join(f'{{"{n}.jpg": "x"}}\n' for n in range(10_001)))
    assert_rejected(ProbeSet.from_table, tmp_path / "l.jsonl", match="10,001 columns")


@pytest.mark.parametrize(
    ("shape", "unit"), [((10**9, 512), "rows"), ((10**6, 10**6), "dimensions")]
)
def test_oversized_array_is_rejected_from_its_shape(tmp_path, shape, unit):
    message = f"{unit} exceed the maximum"
    assert_rejected(Embeddings, np.broadcast_to(0.0, shape), {"race": []}, match=message)
    with zipfile.ZipFile(tmp_path / "v.npz", "w") as archive, archive.open("X.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    assert_rejected(Embeddings.from_table, tmp_path / "v.npz", match=message)


def test_dimension_limit_applies_to_parquet_vectors(tmp_path):
    path = write_table(tmp_path / "v.parquet", {"vector": [[0.0] * 8193], "race": ["x"]})
    assert_rejected(Embeddings.from_table, path, match="8,193 dimensions")


def test_row_limit_applies_to_probe_set_items():
    assert_rejected(ProbeSet, [0] * 1_000_001, {"race": []}, match="maximum of 1,000,000")


def test_group_limit_applies_to_an_intersection():
    pairs = [(first, second) for first in "abcdefghijk" for second in "abcdefghij"]
    labels = dict(zip("ab", zip(*pairs, strict=True), strict=True))
    assert_rejected(resolve_attribute, labels, ("a", "b"), match="110 groups of a \u00d7 b")
