import json
import os

import numpy as np
import pyarrow as pa
import pytest
from input_files import FORMATS, assert_rejected, encode_grey_png, write_table

from pytest_leakage import Embeddings

MATRIX = np.arange(12, dtype=np.float32).reshape(6, 2)
KEYS, RACES = [f"img/{n}.jpg" for n in range(6)], list("xxyyzz")
read_embeddings = Embeddings.from_table


@pytest.fixture
def write_parquet(tmp_path):
    return lambda **columns: write_table(tmp_path / "v.parquet", columns)


@pytest.fixture
def write_npz(tmp_path):
    def save_arrays(**arrays):
        np.savez(tmp_path / "v.npz", **arrays)
        return tmp_path / "v.npz"

    return save_arrays


@pytest.fixture
def write_labels(tmp_path):
    return lambda **columns: write_table(tmp_path / "l.csv", columns)


LAYOUTS = {
    "list": {"embedding": MATRIX.tolist()},
    "any name": {"features": MATRIX.tolist()},
    "float16": {"vector": list(MATRIX.astype(np.float16))},
    "int8": {"vector": pa.array(list(MATRIX.astype(np.int8)), pa.list_(pa.int8(), 2))},
    "tensor": {"vector": pa.FixedShapeTensorArray.from_numpy_ndarray(MATRIX)},
    "beside a box": {"box": [[0, 0, 9, 9]] * 6, "Vector": MATRIX.tolist()},
    "beside images": {"image": [encode_grey_png(0)] * 6, "vector": MATRIX.tolist()},
    "numbered": {"0": MATRIX[:, 0], "1": MATRIX[:, 1]},
    "numbered with a stem": {"fc7_10": MATRIX[:, 1], "fc7_9": MATRIX[:, 0]},
}


@pytest.mark.parametrize("columns", LAYOUTS.values(), ids=LAYOUTS)
def test_every_parquet_vector_layout_is_read(write_parquet, columns):
    embeddings = read_embeddings(write_parquet(**columns, race=RACES))
    assert embeddings.vectors.tolist() == MATRIX.tolist()
    assert (embeddings.labels, embeddings.identity, embeddings.kept) == (
        {"race": tuple(RACES)},
        None,
        None,
    )
    assert embeddings.provenance.item_keys is None


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"box": [[0, 9]] * 6, "features": MATRIX.tolist()},
        {"box": [[0, 9]] * 6, "d0": MATRIX[:, 0], "d1": MATRIX[:, 1]},
        {"box": [[0, 9]] * 6, "vector": MATRIX[:, 0]},
        {"vector": MATRIX.tolist(), "embedding": MATRIX.tolist()},
    ],
)
def test_missing_or_ambiguous_vector_column_is_rejected(write_parquet, columns):
    assert_rejected(
        read_embeddings, write_parquet(**columns, race=RACES), match="one column of vectors"
    )


def test_null_vectors_are_not_kept_across_batches(write_parquet, monkeypatch):
    monkeypatch.setattr("pytest_leakage.data.readers.parquet.VECTORS_PER_BATCH", 2)
    embeddings = read_embeddings(
        write_parquet(vector=[None, [], [1, 2], None, [3, 4], [5, None]], race=RACES)
    )
    assert embeddings.kept.tolist() == [False, False, True, False, True, True]
    np.testing.assert_array_equal(embeddings.vectors, [[1, 2], [3, 4], [5, np.nan]])
    assert_rejected(
        read_embeddings,
        write_parquet(vector=[[1]] * 4 + [[1, 2]] * 2, race=RACES),
        match="differ in length",
    )


def test_npz_arrays_are_read_as_columns(write_npz):
    embeddings = read_embeddings(
        write_npz(X=MATRIX, race=np.array(RACES, "S"), identity=list("aabbcc"), model="vit")
    )
    assert embeddings.vectors.tolist() == MATRIX.tolist()
    assert (embeddings.labels, embeddings.identity) == ({"race": tuple(RACES)}, tuple("aabbcc"))
    assert embeddings.provenance.alignment is None
    assert_rejected(
        read_embeddings, write_npz(X=MATRIX, race=RACES[:5]), match="5 values for 6 rows"
    )
    assert_rejected(read_embeddings, write_npz(X=MATRIX), match="no labels")


def test_kept_accepts_vectors_for_all_items_or_only_kept_items(write_npz):
    kept = np.array([1, 0, 1, 1, 0, 1], bool)
    for vectors in (MATRIX, MATRIX[kept]):
        embeddings = read_embeddings(write_npz(vectors=vectors, race=RACES, kept=kept))
        assert embeddings.vectors.tolist() == MATRIX[kept].tolist()
        assert embeddings.kept.tolist() == kept.tolist()
    assert_rejected(
        read_embeddings,
        write_npz(vectors=MATRIX[:3], race=RACES, kept=kept),
        match="3 vectors for 4 items",
    )
    assert_rejected(
        read_embeddings,
        write_npz(vectors=MATRIX, race=RACES, kept=["maybe"] * 6),
        match="true or false",
    )


def test_npz_object_array_is_never_unpickled(write_npz, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    assert_rejected(
        read_embeddings,
        write_npz(vectors=MATRIX, race=np.array([PicklePayload()] * 6)),
        match="pickle",
    )
    assert not (tmp_path / "unpickled").exists()


def test_npz_array_names_stay_out_of_the_public_error(write_npz, write_labels):
    path = write_npz(ann1=MATRIX[0], ann2=MATRIX[1], bob=MATRIX[2])
    assert_rejected(
        read_embeddings, path, write_labels(key=KEYS, race=RACES), match="no column", private="bob"
    )


@pytest.mark.parametrize("suffix", FORMATS)
def test_labels_are_joined_by_key(tmp_path, write_npz, suffix):
    table = {"Photo": [key.replace("/", "\\") for key in KEYS[::-1]], "race": RACES[::-1]}
    embeddings = read_embeddings(
        write_npz(X=MATRIX, photo=KEYS), write_table(tmp_path / f"l{suffix}", table), "photo"
    )
    assert (embeddings.labels, embeddings.kept) == ({"race": tuple(RACES)}, None)
    assert embeddings.provenance.alignment == "joined by key"


def test_labels_are_never_joined_by_position(write_npz, write_labels):
    table = write_labels(id=range(6), path=KEYS, race=RACES)
    assert_rejected(read_embeddings, write_npz(X=MATRIX), table, match="never matched by position")
    assert_rejected(
        read_embeddings,
        write_npz(X=MATRIX, id=range(6), path=KEYS[::-1]),
        table,
        match="on id or path",
    )
    assert_rejected(
        read_embeddings,
        write_npz(X=MATRIX, path=list("abcdef")),
        table,
        match="no 'path'",
        private=KEYS[0],
    )


def test_index_column_is_a_key_only_if_requested(write_npz, write_labels):
    vectors, table = (
        write_npz(X=MATRIX, index=range(6)),
        write_labels(index=range(6)[::-1], race=RACES),
    )
    assert read_embeddings(vectors, table, "index").labels == {"race": tuple(RACES[::-1])}
    assert_rejected(read_embeddings, vectors, table, match="never matched by position")


def test_unmatched_rows_of_a_join_are_counted(write_npz, write_labels):
    vectors = write_npz(
        X=MATRIX[:4], key=["new", *KEYS[:3]], sex=list("fmfm"), identity=list("abcd")
    )
    embeddings = read_embeddings(vectors, write_labels(key=KEYS, race=RACES))
    # sex is dropped: it is known only for kept rows, so its keep rates would all be 100%.
    assert embeddings.labels == {"race": (None, *RACES)}
    assert embeddings.identity == (*"abcd", None, None, None)
    assert embeddings.kept.tolist() == [True] * 4 + [False] * 3
    assert (
        "3 labelled rows have no vector, and count as not kept"
        in embeddings.provenance.source.notes
    )
    assert "1 vectors have no row of labels" in embeddings.provenance.source.notes


def test_footer_row_is_not_a_rejected_item(write_npz, write_labels):
    embeddings = read_embeddings(
        write_npz(X=MATRIX, key=KEYS),
        write_labels(key=[*KEYS, "Total", "End"], race=[*RACES, 6, ""]),
    )
    assert (len(embeddings), embeddings.kept) == (6, None)


def test_kept_column_of_the_label_table_is_applied(write_npz, write_labels):
    table = write_labels(key=KEYS[1:], race=RACES[1:], kept=[True, False, False, True, True])
    embeddings = read_embeddings(write_npz(X=MATRIX, key=KEYS), table)
    assert embeddings.kept.tolist() == [True, True, False, False, True, True]
    assert embeddings.vectors.tolist() == MATRIX[[0, 1, 4, 5]].tolist()


def test_repeated_key_becomes_the_identity(write_npz, write_labels):
    embeddings = read_embeddings(
        write_npz(X=MATRIX, id=["7", "007"] * 3), write_labels(id=["007", "7", "7"], race="xyY")
    )
    assert (embeddings.identity, embeddings.labels) == (("7", "007") * 3, {"race": ("Y", "x") * 3})


def test_label_table_rejects_conflicting_or_missing_keys(write_npz, write_labels):
    vectors = write_npz(X=MATRIX, key=KEYS)
    assert_rejected(
        read_embeddings,
        vectors,
        write_labels(key=KEYS[:1] * 2, race="xy"),
        match="two diff",
        private=KEYS[0],
    )
    assert_rejected(
        read_embeddings, vectors, write_labels(key=[KEYS[0], ""], race="xy"), match="has no 'key'"
    )


def test_gate_runs_on_stored_vectors_from_settings(pytester):
    rng = np.random.default_rng(0)
    groups, order = np.arange(120) % 2, rng.permutation(120)
    vectors = rng.normal(size=(120, 4)) + 4 * groups[:, None]
    write_table(pytester.path / "data/v.parquet", {"photo": range(120), "vector": list(vectors)})
    races = [["x", "y"][group] if row else None for row, group in enumerate(groups[order])]
    write_table(pytester.path / "data/l.xlsx", {"photo": order.tolist(), "race": races})
    pytester.makeini(
        "[pytest]\nleakage_embeddings = data/v.parquet\nleakage_labels = data/l.xlsx\n"
        "leakage_key = photo"
    )
    pytester.makepyfile(
        "import pytest\n@pytest.mark.assert_leakage_below(auc=0.65)\ndef test_gate(): pass"
    )
    pytester.runpytest().assert_outcomes(failed=1)
    (gate,) = json.loads((pytester.path / "leakage-report/results.json").read_text())["gates"]
    (check,) = gate["checks"]
    assert (check["verdict"], check["estimate"] > 0.99) == ("fail", True)
    assert sum(group["n"] for group in check["by_group"].values()) == 119


def test_person_id_is_the_identity_unless_it_is_a_unique_key(tmp_path):
    columns = {"vector": [[1.0], [2.0]], "person_id": ["a", "b"], "race": ["x", "y"]}
    path = write_table(tmp_path / "v.parquet", columns)
    embeddings, keyed = Embeddings.from_table(path), Embeddings.from_table(path, key="person_id")
    assert (embeddings.identity, keyed.identity) == (("a", "b"), None)
    assert embeddings.labels == keyed.labels == {"race": ("x", "y")}


@pytest.mark.parametrize("brackets", ["[]", "{}"])
def test_vector_literals_are_parsed_in_every_format(tmp_path, write_parquet, brackets):
    cells = [",".join(map(str, row)).join(brackets) for row in MATRIX[:5]] + [None]
    rows = [
        f'{key},"{cell or "NULL"}",{race}'
        for key, cell, race in zip(KEYS, cells, RACES, strict=True)
    ]
    (tmp_path / "v.csv").write_text("\n".join(["id,embedding,race", *rows]))
    lists = zip([*MATRIX[:5].tolist(), None], RACES, strict=True)
    lines = [json.dumps({"embedding": vector, "race": race}) for vector, race in lists]
    (tmp_path / "v.jsonl").write_text("\n".join(lines))
    for file in (
        tmp_path / "v.csv",
        tmp_path / "v.jsonl",
        write_parquet(embedding=cells, race=RACES),
    ):
        embeddings = read_embeddings(file)
        assert embeddings.vectors.tolist() == MATRIX[:5].tolist()
        assert embeddings.kept.tolist() == [True] * 5 + [False]


@pytest.mark.parametrize("cell", ["[1, 2", "[1, ..., 2]", "[1, null]", "[[1], [2]]", "3"])
def test_malformed_vector_literal_is_rejected(write_parquet, cell):
    with pytest.raises(ValueError, match="row 2 below the header"):
        read_embeddings(write_parquet(embedding=["[1, 2]", cell], race=["x", "y"]))


def test_binary_vector_column_does_not_fall_back_to_numbered_columns(write_parquet):
    columns = {"x1": MATRIX[:, 0], "x2": MATRIX[:, 1], "embedding": [b"1234"] * 6}
    assert_rejected(
        read_embeddings,
        write_parquet(**columns, race=RACES),
        match="not a complete list of numbers",
    )
