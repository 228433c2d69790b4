"""pandas arguments are paired by position, unless their indexes contradict that."""

import numpy as np
import pandas as pd
import pytest
from input_files import assert_rejected
from sklearn.model_selection import train_test_split

from pytest_leakage import Embeddings, Predictions, ProbeSet

MESSAGE = "same pandas index values in different orders"
INDEXES = {
    "default": pd.RangeIndex(8),
    "subset": pd.Index([40, 3, 17, 5, 9, 28, 1, 33]),
    "names": pd.Index([f"{name}.jpg" for name in "abcdefgh"]),
    "duplicates": pd.Index([0, 1, 2, 3] * 2),
    "levels": pd.MultiIndex.from_product([list("abcd"), [0, 1]]),
}
CONSTRUCTORS = {
    Predictions: ("truth", "predicted", "race", "sex", "identity"),
    Embeddings: ("vectors", "race", "sex", "identity", "kept"),
    ProbeSet: ("items", "race", "sex", "identity"),
}


def create_columns(index):
    values = {"truth": [0, 1] * 4, "predicted": [0, 0, 1, 1] * 2, "race": list("xxxxyyyy")}
    values |= {"sex": list("fm" * 4), "identity": list("abcdefgh"), "items": list("stuvwxyz")}
    columns = {name: pd.Series(cells, index) for name, cells in values.items()}
    return columns | {"vectors": pd.DataFrame(np.eye(8), index), "kept": pd.Series(True, index)}


def construct(cls, columns):
    arguments = {name: columns[name] for name in CONSTRUCTORS[cls]}
    return cls(labels={name: arguments.pop(name) for name in ("race", "sex")}, **arguments)


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@pytest.mark.parametrize("cls", CONSTRUCTORS)
def test_any_reordered_argument_is_rejected(cls, index):
    columns = create_columns(index)
    assert construct(cls, columns).labels["race"] == tuple("xxxxyyyy")
    for name in CONSTRUCTORS[cls]:
        reordered = columns | {name: columns[name].iloc[::-1]}
        assert_rejected(construct, cls, reordered, match=MESSAGE)
        assert_rejected(construct, cls, reordered, match=name)


def test_reordered_frames_are_rejected():
    frame = pd.DataFrame({"truth": [0, 1, 1], "race": list("yxx")})
    labels = frame[["race"]].sort_values("race")
    assert_rejected(Predictions, frame[["truth"]], [0, 1, 1], labels, match=MESSAGE)


def test_differently_filtered_series_are_rejected():
    truth, race = pd.Series([0, 1, 1], [2, 4, 6]), pd.Series(list("xyx"), [4, 6, 7])
    assert_rejected(Predictions, truth, [0, 1, 1], {"race": race}, match=MESSAGE)


@pytest.mark.parametrize("wrap", [np.array, list, pd.Series])
def test_split_series_are_paired_with_model_output_by_position(wrap):
    frame = pd.DataFrame({"truth": range(40), "race": list("xy" * 20)})
    _, test = train_test_split(frame, test_size=0.5, random_state=0)
    predictions = Predictions(test.truth, wrap(test.truth.tolist()), test[["race"]])
    assert predictions.truth == predictions.predicted
    assert predictions.labels["race"] == tuple(test.race)


def test_unrelated_indexes_are_paired_by_position():
    columns = create_columns(INDEXES["subset"])
    columns["race"].index = INDEXES["names"]
    assert construct(Predictions, columns).labels["race"] == tuple("xxxxyyyy")


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_vectors_are_compared_with_the_kept_rows(index):
    columns = create_columns(index)
    columns["kept"].iloc[[0, 5]] = False
    vectors = columns["vectors"][columns["kept"].to_numpy()]
    for accepted in (vectors, vectors.reset_index(drop=True)):
        assert len(construct(Embeddings, columns | {"vectors": accepted}).vectors) == 6
    assert_rejected(construct, Embeddings, columns | {"vectors": vectors.iloc[::-1]}, match=MESSAGE)
