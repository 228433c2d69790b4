"""Vectors in text tables: headers without a key, printed arrays and spreadsheet numbers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from input_files import FORMATS, assert_rejected, write_table

from pytest_leakage import Embeddings
from pytest_leakage.data.readers.vector_cells import parse_vector_literals

MATRIX = np.random.default_rng(0).integers(-64, 64, (4, 40)) / 8
RACES = list("xxyy")
PRINTERS = {
    "numpy str": str,
    "numpy repr": lambda row: repr(row.astype(np.float32)),
    "numpy scalars": lambda row: str(list(row)),
    "batch of one": lambda row: str(row[None]),
    "tuple": lambda row: str(tuple(row.tolist())),
    "torch": lambda row: f"tensor({row.tolist()}, device='cuda:0', grad_fn=<DivBackward0>)",
}


def read_csv(directory, text):
    (directory / "v.csv").write_text(text)
    return Embeddings.from_table(directory / "v.csv")


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("name", ["embedding", "face_features", "{}", "dim_{}", "V{:03}"])
def test_vectors_without_a_key_are_read_in_every_format(tmp_path, name, suffix):
    columns = {name: [str(row) for row in MATRIX.tolist()]}
    if "{" in name:
        columns = {name.format(index): cells for index, cells in enumerate(MATRIX.T.tolist())}
    columns |= {"box": ["[0, 0, 9, 9]"] * 4} if name != "face_features" else {}
    path = write_table(
        tmp_path / f"v{suffix}", {"race": RACES, "identity": list("abcd"), **columns}
    )
    embeddings = Embeddings.from_table(path)
    assert embeddings.vectors.tolist() == MATRIX.tolist()
    assert (embeddings.labels["race"], embeddings.identity) == (tuple(RACES), tuple("abcd"))
    assert embeddings.provenance.item_keys is None


@pytest.mark.parametrize("row", ["x,0.0,0.1", "x,0,1,1", "x,3,4", "x,-0,-1"])
def test_row_of_numbers_is_not_a_header(tmp_path, row):
    assert_rejected(read_csv, tmp_path, f"{row}\n{row}", match="needs a header row")


def test_box_columns_are_not_taken_for_the_vectors(tmp_path):
    text = 'id,race,x1,x2,output\na,x,0,9,"[1,2,3]"'
    assert_rejected(read_csv, tmp_path, text, match="one column of vectors")


@pytest.mark.parametrize("printer", PRINTERS.values(), ids=PRINTERS)
def test_printed_arrays_are_read(tmp_path, printer):
    path = write_table(tmp_path / "v.csv", {"embedding": map(printer, MATRIX), "race": RACES})
    assert Embeddings.from_table(path).vectors.tolist() == MATRIX.tolist()


def test_wrapped_array_is_not_reported_as_stray_quotes(tmp_path):
    embeddings = read_csv(tmp_path, 'race,embedding,\nx,"[1. 2.\n 3.]",\nx,[4. 5. 6.],')
    assert embeddings.vectors.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_landmarks_beside_many_numbered_columns_are_not_the_vectors(tmp_path):
    columns = {"id": "abcd", "race": RACES, "landmarks": [str([0] * 136)] * 4}
    path = write_table(tmp_path / "v.csv", columns | dict(enumerate(MATRIX.T)))
    assert Embeddings.from_table(path).vectors.tolist() == MATRIX.tolist()


@given(st.lists(st.floats(width=32), min_size=1, max_size=30), st.sampled_from([str, repr]))
def test_printed_float32_array_round_trips(values, printer):
    vector = np.array(values, np.float32)
    actual = parse_vector_literals([printer(vector)]).vectors[0]
    np.testing.assert_allclose(actual, vector, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.zeros(2048)), "is truncated"),
        ("[0,5 0,25]", "decimal points"),
        ("[0,5;0,25]", "decimal points"),
        (str(np.eye(2)), "not a complete list"),
    ],
)
def test_lossy_or_ambiguous_literal_is_rejected(tmp_path, cell, message):
    assert_rejected(read_csv, tmp_path, f'race,vector\nx,"{cell}"', match=message)


def test_decimal_commas_and_missing_rows_are_read(tmp_path):
    embeddings = read_csv(tmp_path, "race;d0;d1\nx;1,250;-2\nx;#N/A;#N/A\ny;0,5;1,5E-01")
    assert embeddings.vectors.tolist() == [[1.25, -2], [0.5, 0.15]]
    assert embeddings.kept.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("cells", "value"), [("1,250;7", "1,250"), ("0,5;1.250", "1.250"), ("0.5;#N/A", "#N/A")]
)
def test_ambiguous_or_missing_number_is_rejected(tmp_path, cells, value):
    with pytest.raises(ValueError, match=f"(?s)row 2 below the header.*the cell is '{value}'"):
        read_csv(tmp_path, f"race;d0;d1\nx;1;2\ny;{cells}")


@pytest.mark.parametrize(("name", "message"), [("v.npy", "np.savez("), ("v.pkl", ".npz")])
def test_unsupported_vector_file_error_names_the_accepted_form(tmp_path, name, message):
    assert_rejected(Embeddings.from_table, tmp_path / name, match=message, private=name)
