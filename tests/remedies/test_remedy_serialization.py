import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

from pytest_leakage import Embeddings, LeakageError
from pytest_leakage.errors import UsageError
from pytest_leakage.remedies import fit_head, load

pytest.importorskip("torch")

FORMAT_1_PATH = Path(__file__).with_name("remedy-format-1.npz")


def generate_embeddings(seed):
    vectors, groups = toys.generate_vectors(20, 6, seed=seed)
    names = [f"Ada Example {seed} {row}" for row in range(40)]
    return Embeddings(vectors, {"race": groups, "mood": vectors[:, 0] > 0}, names)


@pytest.fixture(scope="module")
def head():
    return fit_head(
        generate_embeddings(0), "mood", "attribute-aware", attribute="race", width=3, steps=20
    )


@pytest.fixture(scope="module")
def saved_path(head, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "new directory" / "head"
    head.save(path)
    return path


def test_save_and_load_round_trip_a_head(head, saved_path):
    loaded = load(saved_path)
    training, probe = generate_embeddings(0), generate_embeddings(1)
    assert loaded.classify(probe) == head.classify(probe)
    assert loaded.apply(training).provenance == head.apply(training).provenance
    assert list(saved_path.parent.iterdir()) == [saved_path]


def test_loaded_remedy_runs_without_torch_or_sklearn(head, saved_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'sklearn']));"
        "from pytest_leakage.remedies import load; print(load(sys.argv[1])([1.0] * 6).tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, saved_path])
    assert json.loads(output) == pytest.approx(head(np.ones(6)))


def test_saved_file_contains_no_identity_or_training_vector(saved_path):
    data = saved_path.read_bytes()
    assert not any("Ada".encode(encoding) in data for encoding in ("utf-8", "utf-32-le"))
    for dtype in (np.float32, np.float64):
        assert not any(
            row.tobytes() in data for row in generate_embeddings(0).vectors.astype(dtype)
        )


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_load_rejects_a_corrupt_file_or_returns_an_equal_remedy(
    head, saved_path, tmp_path_factory, relative_offset, xor_mask
):
    data = bytearray(saved_path.read_bytes())
    index = int(relative_offset * len(data))
    data[index] ^= xor_mask
    path = tmp_path_factory.getbasetemp() / "corrupt.npz"
    path.write_bytes(data if xor_mask else data[:index])
    try:
        loaded = load(path)
    except UsageError:
        return
    training, probe = generate_embeddings(0), generate_embeddings(1)
    assert np.array_equal(loaded(probe.vectors), head(probe.vectors))
    assert loaded.apply(training).provenance == head.apply(training).provenance


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"header": np.array('{"remedy_format": 2}')}, "format 2"),
        ({"header": np.array([{"a": 1}], dtype=object)}, "not a saved remedy"),
        ({"bias_1": np.full(3, np.nan)}, "corrupt"),
        ({"weight_1": np.zeros((2, 2))}, "corrupt"),
        ({"cells": np.zeros(0, np.int64)}, "corrupt"),
    ],
)
def test_load_rejects_invalid_arrays(saved_path, tmp_path, overrides, message):
    with np.load(saved_path) as arrays:
        np.savez(tmp_path / "other.npz", **{**arrays, **overrides})
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "other.npz")


def test_remedy_validates_paths_and_inputs(head, saved_path):
    with pytest.raises(UsageError, match="does not exist"):
        load(saved_path.with_name("missing"))
    with pytest.raises(LeakageError, match="cannot be saved"):
        head.save(saved_path / "inside a file")
    with pytest.raises(UsageError, match="vectors of 6 dimensions, but these have 3"):
        head.apply(head.apply(generate_embeddings(1)))
    with pytest.raises(UsageError, match="takes an embedder"):
        head.wrap(generate_embeddings(1))
    assert head([]).shape == (0, 3)
    assert np.isnan(head([np.nan] * 6)).all()


def test_load_reads_format_1():
    """The file was fitted on these synthetic rows, and is never regenerated."""
    stored = load(FORMAT_1_PATH)
    rows = np.sin(np.arange(800.0).reshape(200, 4) ** 2)
    assert stored(rows[:3]).ravel() == pytest.approx([0.6824, 2.6229, -2.9886], abs=1e-3)

    def get_held_out_status(vectors, identity):
        probe = Embeddings(vectors, {"race": [0] * 3}, [identity] * 3)
        return stored.apply(probe).provenance.checks[0].status

    assert get_held_out_status(rows[:3], "new") == get_held_out_status(-rows[:3], "p7") == "failed"
    assert get_held_out_status(-rows[:3], "new") == "passed"


def test_save_writes_the_keys_and_values_of_format_1(tmp_path):
    load(FORMAT_1_PATH).save(tmp_path / "copy.npz")
    with np.load(tmp_path / "copy.npz") as actual, np.load(FORMAT_1_PATH) as expected:
        assert actual.files == expected.files
        for key in expected.files:
            np.testing.assert_array_equal(actual[key], expected[key], strict=True)
