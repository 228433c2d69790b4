"""Which column of a table is inferred to be the identity from its values."""

import numpy as np
import pytest
from input_files import assert_rejected, write_table

from pytest_leakage import Embeddings, Predictions, ProbeSet

ROWS = range(480)
FILES = [f"{row}.jpg" for row in ROWS]
RACES = ["xy"[row // 240] for row in ROWS]
ANNOTATORS = [f"annotator{row % 3}" for row in ROWS]
GLASSES = [row % 2 for row in ROWS]


def create_ids(rows_per_id, pattern="n{}"):
    return [pattern.format(row // rows_per_id) for row in ROWS]


def read_columns(tmp_path, columns):
    return ProbeSet.from_table(write_table(tmp_path / "l.csv", {"path": FILES, **columns}))


@pytest.mark.parametrize("name", ["customer_id", "account_id", "kunde"])
def test_nested_ids_are_the_identity_in_every_reader(tmp_path, name):
    columns = {"path": FILES, name: (people := create_ids(4)), "race": RACES}
    labels = write_table(tmp_path / "l.csv", columns)
    races = write_table(tmp_path / "r.csv", {"path": FILES[::-1], "race": RACES[::-1]})
    predictions = write_table(tmp_path / "p.csv", columns | {"truth": RACES, "predicted": RACES})
    for stem, arrays in {"all": columns, "key": {}, "people": {name: people}}.items():
        np.savez(tmp_path / stem, vectors=np.ones((480, 2)), **{"path": FILES} | arrays)
    for data in (
        ProbeSet.from_table(labels),
        Predictions.from_table(predictions),
        Embeddings.from_table(tmp_path / "all.npz"),
        Embeddings.from_table(tmp_path / "key.npz", labels),
        Embeddings.from_table(tmp_path / "people.npz", races),
    ):
        assert (data.identity, data.labels) == (tuple(people), {"race": tuple(RACES)})


@pytest.mark.parametrize(
    "name", ["subject_code", "person_uuid", "EmployeeID", "actor", "class_id", "sid", "user"]
)
def test_identity_is_found_beside_annotators_despite_label_noise(tmp_path, name):
    races = ["y" if row % 40 == 0 else race for row, race in enumerate(RACES)]
    columns = {"username": ANNOTATORS, name: create_ids(8, "{}"), "race": races}
    probe_set = read_columns(tmp_path, columns)
    assert probe_set.identity == tuple(columns[name])
    assert list(probe_set.labels) == ["username", "race"]


@pytest.mark.parametrize("name", ["customer_id", "user"])
def test_role_with_many_values_is_the_identity_if_attributes_vary_within_people(tmp_path, name):
    probe_set = read_columns(tmp_path, {name: create_ids(8), "glasses": GLASSES})
    assert probe_set.identity == tuple(create_ids(8))


@pytest.mark.parametrize(
    "columns",
    [
        {"user": ANNOTATORS},
        {"user_id": [row % 30 for row in ROWS]},
        {"customer_id": list(ROWS)},
        {"student": [race == "x" for race in RACES]},
        {"age": create_ids(8, "{}")},
        {"country_code": create_ids(8)},
        {"brightness": create_ids(4, "{}.5")},
        {"village": create_ids(8), "gender": GLASSES},
        {"device_id": [row % 120 for row in ROWS], "blurred": [row == 0 for row in ROWS]},
        {"alter": [row % 60 for row in ROWS], "band": [row % 60 // 10 for row in ROWS]},
        {"checksum": [f"c{max(row, 5)}" for row in ROWS]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_other_columns_remain_attributes(tmp_path, columns):
    probe_set = read_columns(tmp_path, columns | {"race": RACES})
    assert (probe_set.identity, list(probe_set.labels)) == (None, [*columns, "race"])


@pytest.mark.parametrize(
    "columns",
    [
        {"kunde": create_ids(8), "race": RACES},
        {"label": create_ids(4, "{}"), "race": RACES},
        {"video_id": create_ids(4), "account_id": create_ids(8), "race": RACES},
        {"user": ANNOTATORS, "glasses": GLASSES},
        {"user": create_ids(120), "race": RACES},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_ambiguous_column_is_rejected_until_there_is_an_identity_column(tmp_path, columns):
    assert_rejected(
        read_columns, tmp_path, columns, match="to identity", private=next(iter(columns))
    )
    assert list(read_columns(tmp_path, columns | {"identity": ROWS}).labels) == list(columns)


def test_repeated_key_has_priority_over_a_nested_id(tmp_path):
    columns = {"id": create_ids(8), "video_id": create_ids(4), "race": RACES}
    np.savez(tmp_path / "v.npz", vectors=np.ones((480, 2)), **columns)
    assert Embeddings.from_table(tmp_path / "v.npz").identity == tuple(columns["id"])
