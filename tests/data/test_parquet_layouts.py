"""Parquet image columns, and directories of parts."""

import pyarrow as pa
import pytest
from input_files import assert_rejected, encode_grey_png, write_table

from pytest_leakage import Embeddings, Predictions, ProbeSet
from pytest_leakage.data.items import compute_content_key
from pytest_leakage.utils import validation
from pytest_leakage.utils.files import hash_bytes

IMAGES = [encode_grey_png(level) for level in range(6)]
NAMES = [f"{number}.png" for number in range(6)]
STRUCT = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
IMAGE_COLUMNS = {
    "paths": pa.array([(None, name) for name in NAMES], STRUCT),
    "paths and bytes": pa.array(
        [(IMAGES[0], "absent.png"), *((None, name) for name in NAMES[1:])], STRUCT
    ),
    "struct without bytes": [{"path": name} for name in NAMES],
    "binary_view": pa.array(IMAGES, pa.binary_view()),
    "large_binary": pa.array(IMAGES, pa.large_binary()),
    "string_view": pa.array(NAMES, pa.string_view()),
}


def write_parts(directory, names, **columns):
    for index, name in enumerate(names):
        write_table(directory / name, {"vector": [[index, 0.5]], "sex": [str(index)], **columns})
    return directory


@pytest.mark.parametrize("name", ["image", "img"])
@pytest.mark.parametrize("column", IMAGE_COLUMNS.values(), ids=IMAGE_COLUMNS)
def test_every_image_column_type_gives_the_same_content(tmp_path, column, name):
    for file_name, data in zip(NAMES, IMAGES, strict=True):
        (tmp_path / file_name).write_bytes(data)
    path = write_table(tmp_path / "l.parquet", {name: column, "race": list("xyxyxy")})
    probe_set = ProbeSet.from_table(path)
    keys = [compute_content_key(item, 0) for item in probe_set.items]
    assert (keys, list(probe_set.labels)) == (list(map(hash_bytes, IMAGES)), ["race"])


def test_missing_file_of_an_image_column_is_named_privately(tmp_path):
    columns = {"face": IMAGE_COLUMNS["paths"], "race": list("xyxyxy")}
    item = ProbeSet.from_table(write_table(tmp_path / "l.parquet", columns)).items[5]
    assert_rejected(compute_content_key, item, 5, match="is missing", private="5.png")


@pytest.mark.parametrize(
    "names",
    [
        ["0000.parquet", "0001.parquet"],
        ["data/test-00000-of-00001-951dbd63c8724ee1.parquet", "data/train-00000-of-00001.parquet"],
        [f"part-0000{n}-{n}fa85f64-5717-4562-b3fc-2c963f66afa6-c000.snappy.parquet" for n in "01"],
    ],
)
def test_parts_are_concatenated(tmp_path, names):
    directory = write_parts(tmp_path / "vectors.parquet", [*names, "_temporary/0.parquet"])
    (directory / "_SUCCESS").touch()
    embeddings = Embeddings.from_table(directory)
    assert embeddings.vectors.tolist() == [[0, 0.5], [1, 0.5]]
    assert embeddings.labels == {"sex": ("0", "1")}


def test_hive_partitions_are_columns(tmp_path):
    names = ["Race=East%20Asian/part-0.parquet", "Race=__HIVE_DEFAULT_PARTITION__/part-0.parquet"]
    write_parts(tmp_path, names, truth=[1], predicted=[1])
    assert Predictions.from_table(tmp_path).labels["race"] == ("East Asian", None)


def test_parts_keep_their_own_class_names_and_null_vectors(tmp_path):
    parts = [([[1.0]], ["x", "y"]), ([None], ["y", "x"]), ([[2.0]], ["x", "y"])]
    for index, (vectors, names) in enumerate(parts):
        write_table(
            tmp_path / f"{index}.parquet", {"vector": vectors, "race": [0]}, {"race": names}
        )
    write_table(tmp_path / "3.parquet", {"vector": []})
    embeddings = Embeddings.from_table(tmp_path)
    assert (embeddings.vectors.tolist(), embeddings.labels) == ([[1], [2]], {"race": tuple("xyx")})
    assert embeddings.kept.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no .parquet file"),
        (["arcface.parquet", "vit.parquet"], "not numbered parts"),
        (["vectors_v1.parquet", "vectors_v2.parquet"], "not numbered parts"),
        (["0.25/train-0.parquet", "1.25/train-0.parquet"], "not numbered parts"),
        (["train-00000-of-00003.parquet", "train-00002-of-00003.parquet"], "2 of this split's 3"),
    ],
)
def test_directory_that_is_not_one_complete_table_is_rejected(tmp_path, names, message):
    assert_rejected(Embeddings.from_table, write_parts(tmp_path, names), match=message)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"age": [3]}, "different columns"), ({"vector": [[1.0]]}, "differ in length")],
)
def test_inconsistent_parts_are_rejected(tmp_path, columns, message):
    write_parts(write_parts(tmp_path, ["0.parquet"]), ["1.parquet"], **columns)
    assert_rejected(Embeddings.from_table, tmp_path, match=message)


def test_row_limit_applies_to_the_sum_of_the_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MAX_ROWS", 1)
    write_parts(tmp_path, ["0.parquet", "1.parquet"])
    assert_rejected(Embeddings.from_table, tmp_path, match="maximum of 1", private=tmp_path.name)
