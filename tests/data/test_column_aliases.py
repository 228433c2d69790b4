"""Other names of the file and identity columns, and the lookup of the files that a table names."""

import numpy as np
import pytest
from input_files import FORMATS, assert_rejected, write_table

from pytest_leakage import Embeddings, Predictions, ProbeSet

FILES, RACES = [f"{number}.jpg" for number in range(60)], list("xxxyyy" * 10)
PEOPLE = [f"P{number // 3}" for number in range(60)]
CELEBA = "2\nBald Male Young \n000001.jpg -1  1  1\n000002.jpg  1 -1  1\n"


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "name", ["image_id", "image_path", "img_path", "file_path", "img_name", "FilePath", "Photo"]
)
def test_file_column_alias_is_read(tmp_path, name, suffix):
    path = write_table(tmp_path / f"l{suffix}", {"race": RACES[:4], name: FILES[:4]})
    probe_set = ProbeSet.from_table(path)
    assert probe_set.items == tuple(tmp_path / file for file in FILES[:4])
    assert probe_set.labels == {"race": tuple(RACES[:4])}


def test_path_alias_has_priority_over_id_alias(tmp_path):
    path = write_table(tmp_path / "l.csv", {"image_id": [7], "img_path": ["a.jpg"], "race": "x"})
    assert ProbeSet.from_table(path).items == (tmp_path / "a.jpg",)


@pytest.mark.parametrize("name", ["file", "text"])
def test_alias_beside_an_item_column_remains_an_attribute(tmp_path, name):
    (tmp_path / "l.csv").write_text(f"Image path,/data,v2\n{name},image_id\na.jpg,7\n")
    assert ProbeSet.from_table(tmp_path / "l.csv").labels == {"image_id": ("7",)}


def test_alias_is_a_join_key_and_otherwise_remains_an_attribute(tmp_path):
    np.savez(tmp_path / "v.npz", vectors=np.eye(60), img_name=FILES)
    labels = write_table(tmp_path / "l.csv", {"image_id": FILES[::-1], "race": RACES[::-1]})
    assert Embeddings.from_table(tmp_path / "v.npz", labels).labels == {"race": tuple(RACES)}
    assert Embeddings.from_table(tmp_path / "v.npz").provenance.item_keys is None


def test_repeated_alias_values_are_the_keys_of_predictions(tmp_path):
    columns = {"truth": RACES, "predicted": RACES, "race": RACES, "image_id": FILES[:30] * 2}
    predictions = Predictions.from_table(write_table(tmp_path / "p.csv", columns))
    assert predictions.provenance.item_keys == tuple(FILES[:30] * 2)


@pytest.mark.parametrize("stored", ["{}.jpg", "images/{}.jpg", "aligned/aligned/{}.png"])
def test_names_may_omit_the_suffix_and_the_subdirectory(tmp_path, stored):
    create_files(tmp_path, [*map(stored.format, "ab"), "other/a.jpg"])
    path = write_table(tmp_path / "l.csv", {"image_id": "ab", "race": "xy"})
    assert ProbeSet.from_table(path).items == tuple(tmp_path / stored.format(n) for n in "ab")


def test_names_in_several_subdirectories_need_the_directory_argument(tmp_path):
    create_files(tmp_path, ["raw/a.jpg", "aligned/a.jpg"])
    path = write_table(tmp_path / "l.csv", {"file": ["a.jpg"], "race": "x"})
    assert_rejected(ProbeSet.from_table, path, match="directory=", private="aligned")
    assert ProbeSet.from_table(path, directory=tmp_path / "raw").items == (tmp_path / "raw/a.jpg",)
    create_files(tmp_path, ["a.jpg"])
    assert ProbeSet.from_table(path).items == (tmp_path / "a.jpg",)


@pytest.mark.parametrize(
    "text",
    [CELEBA, CELEBA[2:], CELEBA.replace("\n", "\r\n"), CELEBA.replace("Bald", "image_id Bald")],
)
def test_celeba_annotations_are_read(tmp_path, text):
    create_files(tmp_path, ["img_align_celeba/000001.jpg", "img_align_celeba/000002.jpg"])
    (path := tmp_path / "list_attr_celeba.txt").write_text(text, newline="")
    probe_set = ProbeSet.from_table(path)
    assert probe_set.items == tuple(sorted(tmp_path.glob("*/*.jpg")))
    assert probe_set.labels == {"bald": ("-1", "1"), "male": ("1", "-1"), "young": ("1", "1")}
    (tmp_path / "identity_CelebA.txt").write_text("000002.jpg 7\n000001.jpg 2880\n")
    assert ProbeSet.from_table(path).identity == ("2880", "7")
    np.savez(tmp_path / "v.npz", vectors=np.eye(2), key=["000002.jpg", "000001.jpg"])
    if "image_id" not in text:
        assert Embeddings.from_table(tmp_path / "v.npz", path).labels["male"] == ("-1", "1")


def test_space_delimited_row_with_a_missing_value_is_rejected(tmp_path):
    (tmp_path / "l.txt").write_text(CELEBA + "000003.jpg 1 1\n")
    assert_rejected(ProbeSet.from_table, tmp_path / "l.txt", match="line 5 of the space-delimited")


@pytest.mark.parametrize(
    "name", ["person", "Subject", "speaker", "PersonID", "patient_id", "user", "actor_id"]
)
def test_identity_alias_is_read_by_every_reader(tmp_path, name):
    people = ["p0", *PEOPLE[1:]]  # identities keep their letter case
    columns = {"path": FILES, name: people, "race": RACES}
    labels = write_table(tmp_path / "l.csv", columns)
    np.savez(tmp_path / "keyed.npz", vectors=np.eye(60), path=FILES)
    np.savez(tmp_path / "people.npz", vectors=np.eye(60), path=FILES, **{name: people})
    np.savez(tmp_path / "labelled.npz", vectors=np.eye(60), **columns)
    races = write_table(tmp_path / "r.csv", {"path": FILES, "race": RACES})
    predictions = write_table(tmp_path / "p.csv", columns | {"truth": RACES, "predicted": RACES})
    for data in (
        ProbeSet.from_table(labels),
        Predictions.from_table(predictions),
        Embeddings.from_table(tmp_path / "labelled.npz"),
        Embeddings.from_table(tmp_path / "keyed.npz", labels),
        Embeddings.from_table(tmp_path / "people.npz", races),
    ):
        assert (data.identity, data.labels) == (tuple(people), {"race": tuple(RACES)})


@pytest.mark.parametrize(
    ("name", "values", "is_identity"),
    [
        ("subject", ["ann"] * 3 + ["bob"] * 3, True),
        ("subject", ["art", "law", "math", "music", "physics"], False),
        ("person", [True, False], False),
        ("person", ["ann", "bob"], True),
        ("name", [f"P{number // 3}" for number in range(90)], True),
        ("name", [f"{number}.jpg" for number in range(45)], False),
        ("id", list(range(90)), False),
    ],
)
def test_ambiguous_column_name_is_resolved_by_its_values(tmp_path, name, values, is_identity):
    columns = {"file": range(90), name: values * (90 // len(values)), "race": "xxxyyy" * 15}
    probe_set = ProbeSet.from_table(write_table(tmp_path / "l.csv", columns))
    assert (probe_set.identity is not None) == (name not in probe_set.labels) == is_identity


def test_person_is_the_attribute_if_there_is_no_other(tmp_path):
    path = write_table(tmp_path / "l.csv", {"file": FILES, "person": PEOPLE})
    assert ProbeSet.from_table(path).labels == {"person": tuple(PEOPLE)}
