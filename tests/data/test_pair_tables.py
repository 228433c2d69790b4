"""Tables of pairs, BFW's datatable, and the pair lists of LFW and RFW."""

import numpy as np
import pair_data
import pandas as pd
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_leakage import Embeddings, LeakageError, PairScores, measure_verification_parity
from pytest_leakage.data.pair_columns import encode_column, to_scores
from pytest_leakage.data.readers.formats import read_table

COLUMNS = pair_data.generate_pair_columns(30)
EXPECTED = measure_verification_parity(pair_data.create_pair_scores(COLUMNS), threshold=1.5)


def read_columns(tmp_path, columns, delimiter=",", **options):
    path = pair_data.write_table(tmp_path / "pairs.csv", columns, delimiter)
    return PairScores.from_table(path, **options)


def touch_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize(
    "header",
    [
        "score,is_genuine,race,identity1,identity2",
        "Similarity,Label,Race,subject_id_a,subject_id_b",
        "confidence,mated,race,reference_subject,probe_subject",
        "score,same,race,id1,id2",
        "score,,race,person_1,person_2",
    ],
)
def test_common_headers_give_the_same_result(tmp_path, header):
    columns = dict(zip(header.split(","), COLUMNS.values(), strict=True))
    columns.pop("", None)
    assert measure_verification_parity(read_columns(tmp_path, columns), threshold=1.5) == EXPECTED


@pytest.mark.parametrize("method", ["to_parquet", "to_excel"])
def test_binary_formats_give_the_same_result(tmp_path, method):
    path = tmp_path / ("pairs.parquet" if method == "to_parquet" else "pairs.xlsx")
    getattr(pd.DataFrame(COLUMNS), method)(path)
    assert measure_verification_parity(PairScores.from_table(path), threshold=1.5) == EXPECTED


def test_decimal_commas_words_and_distances(tmp_path):
    columns = {name: cells for name, cells in COLUMNS.items() if name != "score"}
    columns["distance"] = [f"{10 - score:.4f}".replace(".", ",") for score in COLUMNS["score"]]
    columns["is_genuine"] = np.where(COLUMNS["is_genuine"], "Mated", "non-mated")
    result = measure_verification_parity(read_columns(tmp_path, columns, ";"), threshold=8.5)
    assert result.by_group == EXPECTED.by_group


def test_pairs_that_share_an_image_are_not_independent(tmp_path):
    """Here the ids are those of images, since they differ in genuine pairs."""
    references = np.arange(120)
    columns = {name: np.tile(COLUMNS[name], 5) for name in ("score", "is_genuine", "race")}
    columns["reference_id"] = np.tile(references, 5)
    columns["probe_id"] = 1000 + np.arange(600)
    result = measure_verification_parity(read_columns(tmp_path, columns), threshold=1.5)
    assert result.independent_pairs == 600
    assert result.fnmr.high == pytest.approx(EXPECTED.fnmr.high)


def test_repeated_pairs_and_an_image_with_itself_are_left_out(tmp_path):
    files = {f"file{side}": np.array([f"{side}/{n}.jpg" for n in range(120)]) for side in (1, 2)}
    columns = {name: np.r_[cells, cells[:10]] for name, cells in (COLUMNS | files).items()}
    columns["file2"][120] = columns["file1"][120]
    assert measure_verification_parity(read_columns(tmp_path, columns), threshold=1.5) == EXPECTED


@pytest.mark.parametrize("min_lines", [0, 100])
def test_bfw_datatable(tmp_path, monkeypatch, min_lines):
    monkeypatch.setattr("pytest_leakage.data.readers.text.MIN_LONG_TABLE_LINES", min_lines)
    files = ["asian_females/n1/1.jpg", "asian_females/n1/2.jpg", "asian_males/n2/1.jpg"]
    touch_files(tmp_path / "faces", files)
    path = tmp_path / "bfw-datatable.csv"
    path.write_text(
        "fold,p1,p2,label,id1,id2,att1,att2,vgg16,senet50,a1,a2,g1,g2,e1,e2\n"
        f"1,{files[0]},{files[1]},1,0,0,asian_females,asian_females,0.8,0.7,AF,AF,F,F,A,A\n"
        f"1,{files[0]},{files[2]},0,0,1,asian_females,asian_males,0.2,0.1,AF,AM,F,M,A,A\n"
    )
    pairs = PairScores.from_table(path)
    assert pairs.labels == {
        "subgroup": ("asian_females", None),
        "ethnicity": ("asian", "asian"),
        "gender": ("female", None),
    }
    assert pairs.scores is None
    assert pairs.probe_set.items == tuple(tmp_path / "faces" / name for name in files)
    assert pairs.probe_set.identity == ("0", "0", "1")
    assert PairScores.from_table(path, score="senet50").scores.tolist() == [0.7, 0.1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pairs.txt", "1\t1\nAda_Doe\t1\t12\nAda_Doe\t1\tBo_Roe\t2\n"),
        ("pairsDevTest.txt", "1\r\nAda_Doe 1 12\r\nAda_Doe 1 Bo_Roe 2\r\n\r\n"),
        ("pairs.csv", "name,imagenum1,imagenum2,\nAda_Doe,1,12,\nAda_Doe,1,Bo_Roe,2\n"),
    ],
)
def test_lfw_pair_list(tmp_path, name, text):
    files = ["Ada_Doe/Ada_Doe_0001.jpg", "Ada_Doe/Ada_Doe_0012.jpg", "Bo_Roe/Bo_Roe_0002.jpg"]
    touch_files(tmp_path / "lfw", files)
    (tmp_path / name).write_text(text, newline="")
    (tmp_path / "people.csv").write_text("name,gender\nAda Doe,female\nBo Roe,male\n")
    pairs = PairScores.from_table(tmp_path / name, labels=tmp_path / "people.csv")
    assert (pairs.is_genuine.tolist(), pairs.labels) == (
        [True, False],
        {"gender": ("female", None)},
    )
    assert pairs.probe_set.items == tuple(tmp_path / "lfw" / name for name in files)
    with pytest.raises(LeakageError, match=r"no attribute.*leakage_pair_labels"):
        PairScores.from_table(tmp_path / name)


@pytest.mark.parametrize("subdirectory", ["", "txts"])
def test_rfw_directory(tmp_path, subdirectory):
    for race in ("African", "Asian"):
        files = ["m.0a/m.0a_0001.jpg", "m.0a/m.0a_0002.jpg", "m.0b/m.0b_0001.jpg"]
        touch_files(tmp_path / "data" / race, files)
        (directory := tmp_path / "txts" / race).mkdir(parents=True)
        (directory / f"{race}_pairs.txt").write_text("m.0a\t1\t2\nm.0a\t1\tm.0b\t1\n")
    pairs = PairScores.from_table(tmp_path / subdirectory)
    assert pairs.labels == {"race": ("African", "African", "Asian", "Asian")}
    assert all(path.is_file() for path in pairs.probe_set.items)
    assert len(set(pairs.probe_set.identity)) == 4


def test_embeddings_of_another_probe_set_are_rejected(tmp_path):
    pairs = read_columns(tmp_path, {"file1": "a", "file2": "b", "same": [1], "race": "x"})
    with pytest.raises(LeakageError, match=r"embed\(pairs.probe_set\)"):
        pairs.with_embeddings(Embeddings(np.eye(3), {"race": ["x"] * 3}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("score,race\n0.5,a\n", "which pairs show one person"),
        ("same,race\n1,a\n", "needs a column called score or distance, or two files"),
        ("file1,file2,same,vendor_score,race\na,b,1,0.5,a\n", "but has 'vendor_score'"),
        ("cosine,vendor_score,same,race\n1,1,1,a\n", "'cosine', 'vendor_score'. Select"),
        ("confidence,distance,same,race\n1,1,1,a\n", "leakage_pair_score_column"),
        ("score,same,race\n83%,1,a\n", "plain numbers"),
        ('score,same,race\n"1,234",1,a\n', "thousands separators"),
        ("score,same,race\n", "no rows"),
        ("10\t300\nAda\t1\t2\n", "announces 6,000"),
        ("Ada\t1\t2\nAda\t1\t3\nAda\t1\n", "line 3 of the pair list"),
    ],
)
def test_malformed_table_is_rejected_with_its_cause(tmp_path, text, message):
    (tmp_path / "pairs.txt").write_text(text)
    with pytest.raises(LeakageError, match=message):
        PairScores.from_table(tmp_path / "pairs.txt")


CELLS = st.sampled_from(["a", " b ", "", "0.5", '"c,d"', ' "e"', '"f""g"', "Score", "Total", "é"])
ROWS = st.lists(CELLS, min_size=2, max_size=2) | st.lists(CELLS, max_size=3)


@settings(max_examples=200)
@given(st.lists(ROWS, min_size=1, max_size=3), st.sampled_from(["\n", "\r\n"]))
def test_long_tables_are_read_as_short_ones_are(tmp_path_factory, rows, newline):
    path = tmp_path_factory.getbasetemp() / "long.csv"
    lines = ["Export", "", "score,race", *map(",".join, rows), ""]
    path.write_text(newline.join(lines), encoding="utf-8", newline="")

    def read_or_explain():
        try:
            return read_table(path, ["score"])
        except LeakageError as error:
            return str(error)

    expected = read_or_explain()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pytest_leakage.data.readers.text.MIN_LONG_TABLE_LINES", 0)
        assert read_or_explain() == expected


@given(st.lists(st.none() | st.sampled_from(["a", "b", "7"]), min_size=1))
def test_encoded_column_round_trips(values):
    assert encode_column(values, len(values), "race").decode_values() == tuple(values)


@given(st.lists(st.none() | st.floats(allow_nan=False), min_size=1))
def test_scores_round_trip_as_text(values):
    scores = to_scores(["N/A" if value is None else repr(value) for value in values])
    np.testing.assert_array_equal(scores, np.array(values, dtype=float))


def test_scores_of_other_measures_are_not_candidates(tmp_path):
    others = dict.fromkeys(["quality_score", "detection_confidence"], COLUMNS["identity1"])
    assert read_columns(tmp_path, COLUMNS | others).scores.tolist() == COLUMNS["score"].tolist()


@pytest.mark.parametrize("name", ["score", "similarity"])
def test_euclidean_comparator_reverses_only_a_column_without_a_direction(tmp_path, name):
    columns = {x: cells for x, cells in COLUMNS.items() if x != "score"}
    pairs = read_columns(tmp_path, columns | {name: 10 - COLUMNS["score"]})
    options = {"threshold": 8.5, "comparator": "euclidean"}
    if name == "score":
        assert measure_verification_parity(pairs, **options).by_group == EXPECTED.by_group
    else:
        with pytest.raises(LeakageError, match="named as a similarity"):
            measure_verification_parity(pairs, **options)


@pytest.mark.parametrize("label", ["", "group two"])
@pytest.mark.parametrize("side", ["race1", "race2"])
def test_label_that_loses_most_genuine_pairs_is_invalid(tmp_path, side, label):
    columns = pair_data.generate_pair_columns(30, (3, 3, 3))
    races = columns.pop("race").astype(object)
    columns |= {"race1": races, "race2": races, "device": ["a", "a", "b", "b"] * 45}
    pairs = read_columns(tmp_path, columns | {side: np.where(races == "g2", label, races)})
    for attribute in ("race", ("device", "race")):
        with pytest.raises(LeakageError, match=r"30 of its 30 genuine pairs .*pair 121"):
            measure_verification_parity(pairs, attribute, threshold=1.5)
    assert len(measure_verification_parity(pairs, "device", threshold=1.5).by_group) == 2
    with_typo = read_columns(tmp_path, columns | {side: [label, "G0", *races[2:]]})
    groups = measure_verification_parity(with_typo, "race", threshold=1.5).by_group
    assert (groups["g0"].genuine_pairs, groups["g0"].impostor_pairs) == (29, 30)


@pytest.mark.parametrize("key", ["identity", "file"])
@pytest.mark.parametrize("label_columns", [["race"], ["race1", "race2"]])
def test_cross_group_impostors_are_excluded(tmp_path, key, label_columns):
    rng, rows = np.random.default_rng(0), []
    for first, second in np.ndindex(20, 20):
        score = rng.normal(3 * (first == second) - 9 * (first % 2 != second % 2))
        keys = (first, second) if key == "identity" else (f"{first}a.jpg", f"{second}b.jpg")
        rows.append((score, first == second, *keys, "ab"[first % 2], "ab"[second % 2]))
    names = ["score", "same", f"{key}1", f"{key}2", *label_columns]
    pairs = read_columns(tmp_path, dict(zip(names, zip(*rows, strict=True), strict=False)))
    groups = measure_verification_parity(pairs, threshold=1.5).by_group
    assert [x.impostor_pairs for x in groups.values()] == [90, 90]


def test_identity_with_genuine_pairs_in_two_groups_keeps_its_impostor_pairs():
    columns = pair_data.list_pairs(toys.generate_identity_embeddings(people=10))
    columns["race"] = np.random.default_rng(0).choice(["indoor", "outdoor"], len(columns["race"]))
    columns["race"][columns["is_genuine"]] = ["indoor", "outdoor"] * 60
    groups = measure_verification_parity(pair_data.create_pair_scores(columns), threshold=0.4)
    assert sum(x.impostor_pairs for x in groups.by_group.values()) == (~columns["is_genuine"]).sum()


def test_copies_of_an_image_are_duplicates_in_embedded_pairs(tmp_path):
    """File 2 of each person is a copy of file 0. The one label column is the first side's."""
    vectors = toys.generate_identity_embeddings(people=10, images=2).vectors.reshape(20, 2, -1)
    touch_files(tmp_path, [f"{person}_{n}.jpg" for person, n in np.ndindex(20, 3)])

    def measure_pairs(references, genuine_only=()):
        rows = [(a, n, b, 1) for a, b in np.ndindex(20, 20) for n in references]
        rows += [(a, 0, a, n) for a in range(20) for n in genuine_only]
        cells = [(f"{a}_{m}.jpg", f"{b}_{n}.jpg", a, b, "ab"[a // 10]) for a, m, b, n in rows]
        names = "file1", "file2", "identity1", "identity2", "race"
        pairs = read_columns(tmp_path, dict(zip(names, zip(*cells, strict=True), strict=True)))
        files = pairs.probe_set
        people, numbers = np.array([x.stem.split("_") for x in files.items], int).T
        embeddings = Embeddings(vectors[people, numbers % 2], files.labels, files.identity)
        return measure_verification_parity(pairs.with_embeddings(embeddings), threshold=0.4)

    expected = measure_pairs([0])
    assert [x.genuine_pairs for x in expected.by_group.values()] == [10, 10]
    assert measure_pairs([0, 2], genuine_only=[2]).by_group == expected.by_group
