import numpy as np
import pytest
from input_files import assert_rejected

from pytest_leakage import Embeddings

VALUES = [[1, -2], [3, 4], [-128, 127]]
LABELS = {"race": ["x", "y", "x"]}


@pytest.mark.parametrize(
    "vectors",
    [
        VALUES,
        np.array(VALUES, np.float16),
        np.array(VALUES, np.int8),
        np.array(VALUES, ">f4", order="F"),
        np.array(VALUES, object),
        np.fromiter(map(np.array, VALUES), object),
    ],
)
def test_embeddings_converts_numeric_input_to_floats(vectors):
    matrix = Embeddings(vectors, LABELS).vectors
    assert matrix.dtype in (np.float32, np.float64)
    assert matrix.tolist() == VALUES


def test_embeddings_accepts_torch_tensors():
    torch = pytest.importorskip("torch")
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        tensor = torch.tensor(VALUES, dtype=dtype, requires_grad=True) * 1
        assert Embeddings(tensor, LABELS).vectors.tolist() == VALUES
        assert Embeddings(list(tensor), LABELS).vectors.tolist() == VALUES
    labels, kept = {"race": torch.tensor([0, 1, 1, 0])}, torch.tensor([True, False, True, True])
    embeddings = Embeddings(tensor, labels, list(torch.arange(4)), kept)
    assert (embeddings.labels["race"], embeddings.identity) == (tuple("0110"), tuple("0123"))


@pytest.mark.parametrize("row", [np.array([2**30 + 1], np.int32), np.array([1 + 1e-12])])
def test_embeddings_preserves_precision_beyond_float32(row):
    assert Embeddings(row[None], {"race": ["x"]}).vectors.item() == row.item()


def test_embeddings_copies_the_input_buffer():
    buffer = np.array(VALUES, np.float32)
    embeddings = Embeddings(buffer, LABELS)
    buffer[:] = 0
    assert embeddings.vectors.tolist() == VALUES


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (VALUES[:2], "3 values for 2 items"),
        (np.transpose(VALUES), "3 values for 2 items"),
        ([1, 2, 3], "one row per item"),
        (np.ones((3, 0)), "one row per item"),
        (np.ones((3, 2, 2)), "one row per item"),
        ([[1], [2, 3], [4]], "of one length"),
        ([[1], None, [4]], "kept="),
        ([["1"], ["2"], ["3"]], "must be numbers"),
        (np.ones((3, 2), complex), "must be numbers"),
        ("vectors.npz", "must be numbers"),
    ],
)
def test_embeddings_rejects_invalid_vectors(vectors, message):
    assert_rejected(Embeddings, vectors, LABELS, match=message)


@pytest.mark.parametrize("kept", [[True, False, True], np.array([1, 0, 1]), iter([1.0, 0.0, 1.0])])
def test_kept_has_one_entry_per_item_including_rejected_items(kept):
    embeddings = Embeddings(VALUES[:2], LABELS, kept=kept)
    assert (len(embeddings), embeddings.kept.tolist()) == (3, [True, False, True])


@pytest.mark.parametrize("kept", [[0, 2, 1], ["yes", "no", "yes"], [True, None, True], True])
def test_kept_rejects_non_boolean_values(kept):
    assert_rejected(Embeddings, VALUES[:2], LABELS, kept=kept, match="True or False")


def test_vector_count_must_equal_kept_count():
    assert_rejected(
        Embeddings, VALUES, LABELS, kept=[1, 0, 1], match="3 rows of vectors for 2 items"
    )
    assert len(Embeddings([], LABELS, kept=[False] * 3)) == 3
