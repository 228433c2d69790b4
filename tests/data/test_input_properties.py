import contextlib
import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from input_files import FORMATS, assert_rejected, encode_grey_png, encode_image, write_table
from PIL import Image

from pytest_leakage import Embeddings, Predictions, ProbeSet
from pytest_leakage.data.images import LazyImage
from pytest_leakage.data.items import compute_content_key
from pytest_leakage.data.labels import (
    normalize_labels,
    normalize_name,
    resolve_attribute,
    to_label_string,
)
from pytest_leakage.errors import LeakageError

CELLS = st.text("abAB 07.-_,;|\t\n\"'é\u0301≥黒", max_size=6)
VALUES = st.one_of(CELLS, st.text(max_size=3), st.none(), st.floats(), st.integers(), st.binary())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    order=st.permutations(range(3)),
)
def test_delimited_table_round_trips(directory, rows, delimiter, newline, encoding, order):
    lines = [("file", "identity", "race"), *((f"{n}.jpg", *row) for n, row in enumerate(rows))]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline)
    writer.writerows([line[column] for column in order] for line in lines)
    (directory / "l.csv").write_bytes(text.getvalue().encode(encoding))
    if any("\n" in cell and delimiter in "".join(row) for row in rows for cell in row):
        with contextlib.suppress(LeakageError):  # may be identical to stray quotes
            assert len(ProbeSet.from_table(directory / "l.csv")) == len(rows)
        return
    probe_set = ProbeSet.from_table(directory / "l.csv")
    assert [item.name for item in probe_set.items] == [line[0] for line in lines[1:]]
    assert probe_set.identity == tuple(to_label_string(row[0]) for row in rows)
    assert probe_set.labels == normalize_labels({"race": [row[1] for row in rows]}, len(rows))


@given(st.integers(0, 14), st.integers(0, 14), st.sampled_from(",;\t|"))
def test_unbalanced_quotes_in_two_rows_are_rejected(
    directory, opening_index, closing_offset, delimiter
):
    cells = [cell for n in range(6) for cell in (f"{n}.jpg", f"p{n}", "xy"[n % 2])]
    cells[opening_index] = '"' + cells[opening_index]
    cells[min(opening_index // 3 * 3 + 3 + closing_offset, 17)] += '"'
    rows = [["file", "identity", "race"], *(cells[start : start + 3] for start in range(0, 18, 3))]
    (directory / "l.csv").write_text("\n".join(map(delimiter.join, rows)))
    assert_rejected(ProbeSet.from_table, directory / "l.csv", match="quote")


@settings(max_examples=30)
@given(
    st.sampled_from(
        [(0, 1, -1), (True, False), (1.0, 2.0), ("cat", "Cat", "a,b", "007", "7", "NA")]
    ),
    st.sampled_from(FORMATS),
    st.data(),
)
def test_predictions_round_trip_in_every_format(directory, classes, suffix, data):
    class_values = st.sampled_from([*classes, None])
    rows = data.draw(
        st.lists(st.tuples(class_values, class_values, st.sampled_from("xy")), max_size=6)
    )
    truth, predicted, races = zip((classes[0], classes[0], "x"), *rows, strict=True)
    identities = [f"0{n // 2}" for n in range(len(truth))]
    columns = {"Truth": truth, "predicted": predicted, "race": races, "identity": identities}
    columns |= {"file": identities, "text": identities}
    order = data.draw(st.permutations(list(columns)))
    path = write_table(directory / f"p{suffix}", {name: columns[name] for name in order})
    actual = Predictions.from_table(path)
    expected = Predictions(truth, predicted, {"race": races}, identities)
    assert vars(actual) | {"provenance": None} == vars(expected) | {"provenance": None}
    assert actual.provenance.item_keys == tuple(identities)
    is_correct = [
        a is not None and a == b for a, b in zip(actual.truth, actual.predicted, strict=True)
    ]
    assert is_correct == [a is not None and a == b for a, b in zip(truth, predicted, strict=True)]


@given(st.lists(VALUES, max_size=10))
def test_normalize_labels_merges_only_spellings_and_is_idempotent(values):
    column = normalize_labels({"a": values}, len(values))["a"]
    normalized = [text and normalize_name(text) for text in map(to_label_string, values)]
    assert [text and normalize_name(text) for text in column] == normalized
    assert len(set(column)) == len(set(normalized))
    assert normalize_labels({"a": column}, len(values))["a"] == column
    assert normalize_labels({"a": values[::-1]}, len(values))["a"] == column[::-1]


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), min_size=1), st.integers(1, 4), st.data())
def test_at_most_returns_intact_rows_independently_of_row_order(rows, per_group, data):
    def sample_rows(rows):
        files, identities, races, ages = zip(*rows, strict=True)
        probe_set = ProbeSet(
            [Path(f"{n}.jpg") for n in files], {"race": races, "age": ages}, identities
        )
        subset = probe_set.at_most("race", per_group)
        columns = ([item.stem for item in subset.items], subset.identity, *subset.labels.values())
        return [tuple(map(int, row)) for row in zip(*columns, strict=True)]

    assert sample_rows(rows) == sample_rows(data.draw(st.permutations(rows)))
    assert set(sample_rows(rows)) <= set(rows)


@given(*[st.lists(st.integers(1, 12), unique=True)] * 2)
def test_join_keeps_every_row_and_matches_labels_by_key(directory, vector_keys, label_keys):
    vector_keys, label_keys = [*vector_keys, 0], [0, *label_keys]
    np.savez(directory / "v.npz", vectors=np.array(vector_keys)[:, None], key=vector_keys)
    table = write_table(
        directory / "l.csv", {"key": label_keys, "race": [f"g{n}" for n in label_keys]}
    )
    actual = Embeddings.from_table(directory / "v.npz", table)
    kept = np.ones(len(actual), bool) if actual.kept is None else actual.kept
    races = np.array(actual.labels["race"], object)
    assert actual.vectors[:, 0].tolist() == vector_keys
    assert races[kept].tolist() == [f"g{n}" if n in label_keys else None for n in vector_keys]
    assert set(races[~kept]) == {f"g{n}" for n in label_keys if n not in vector_keys}


def write_valid_file(path):
    columns = {"path": ["a.jpg", "b.jpg"], "race": ["x", "é"], "d0": [1, 2], "d1": [3, 4]}
    columns |= {"truth": [0, 1], "predicted": [1, 1]}
    if path.suffix == ".npz":
        np.savez(path, **columns)
    elif path.suffix == ".parquet":
        write_table(path, {**columns, "image": [encode_grey_png(0)] * 2, "vector": [[1.0], [2.0]]})
    elif path.stem == "image":
        return encode_image(Image.linear_gradient("L").resize((8, 8)), path.suffix[1:])
    else:
        write_table(path, columns)
    return path.read_bytes()


def read_probe_set(path):
    probe_set = ProbeSet.from_table(path)
    resolve_attribute(probe_set.labels, tuple(probe_set.labels))
    return probe_set.at_most(tuple(probe_set.labels), 1)


def read_image(path):
    return LazyImage(path, 0, compute_content_key(path, 0)).decode().mode


REPLACEMENTS = st.binary(max_size=4) | st.sampled_from(
    [b'"', b"\n", b",", b"\0", b"[", b"null", b"file"]
)
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 4), REPLACEMENTS), min_size=1, max_size=3
)
READERS = (read_probe_set, Embeddings.from_table, Predictions.from_table)
TABLES = ["l.csv", "l.jsonl", "l.xlsx", "l.parquet", "l.npz"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*TABLES, "image.png", "image.jpeg", "image.tiff"])
def test_corrupted_file_gives_a_result_or_a_leakage_error(directory, name):
    path = directory / name
    valid_data = write_valid_file(path)

    def apply_edits(edits):
        data = bytearray(valid_data)
        for relative_offset, length, replacement in edits:
            start = int(relative_offset * len(data))
            data[start : start + length] = replacement
        return bytes(data)

    @given(EDITS.map(apply_edits) | st.binary())
    def check_readers(data):
        path.write_bytes(data)
        for reader in READERS if name in TABLES else [read_image]:
            try:
                is_valid_outcome = len(reader(path)) >= 0
            except LeakageError as error:
                is_valid_outcome = name not in error.public
            assert is_valid_outcome

    check_readers()
