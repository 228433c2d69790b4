"""What face libraries return is accepted, or refused with its cause."""

import numpy as np
import pytest
import toys
from gate_helpers import create_engine

from pytest_leakage import Face
from pytest_leakage.errors import UsageError

InsightFace = pytest.importorskip("insightface.app.common").Face

BOX, SMALL_BOX = np.array([2.0, 3, 20, 22]), np.array([0.0, 0, 6, 6])
FACES = toys.generate_probe_set(4)


def embed(embedder=toys.embed_colors, detector=None):
    return create_engine().embed(FACES, embedder, detector)


def is_tinted(image):
    return np.asarray(image)[..., 0].mean() > 140


@pytest.mark.parametrize("no_face", [[], (), np.empty((0, 4))])
@pytest.mark.parametrize(
    "result",
    [
        InsightFace(bbox=BOX),
        [InsightFace(bbox=SMALL_BOX), InsightFace(bbox=BOX, kps=np.ones((5, 2)))],
        (Face(BOX), Face(SMALL_BOX)),
    ],
)
def test_detector_may_return_a_list_of_faces_of_either_class(result, no_face):
    actual = embed(detector=lambda images: [result if is_tinted(x) else no_face for x in images])
    expected = embed(detector=lambda images: [Face(BOX) if is_tinted(x) else None for x in images])
    assert 0 < actual.kept.sum() < len(FACES)
    assert np.array_equal(actual.kept, expected.kept)
    assert np.array_equal(actual.vectors, expected.vectors)


@pytest.mark.parametrize("no_face", [[], (), np.empty(0), np.empty((0, 12))])
@pytest.mark.parametrize(
    "wrap_vector",
    [
        lambda vector: [vector],
        lambda vector: InsightFace(bbox=BOX, embedding=vector),
        lambda vector: [InsightFace(bbox=BOX, embedding=vector)],
        lambda vector: [{"embedding": vector.tolist(), "face_confidence": 1}],
    ],
)
def test_embedder_may_return_a_list_of_at_most_one_face(wrap_vector, no_face):
    def embed_faces(images):
        rows = zip(images, toys.embed_colors(images), strict=True)
        return [wrap_vector(vector) if is_tinted(image) else no_face for image, vector in rows]

    embeddings = embed(embed_faces)
    assert embeddings.kept.tolist() == list(map(is_tinted, FACES.items))
    assert np.array_equal(embeddings.vectors, toys.embed_colors(FACES.items)[embeddings.kept])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([(3, 20, 22, 2)], "contains a tuple. Libraries order a box's coordinates differently"),
        (BOX[None], "contains a numpy.ndarray"),
        ([{"bbox": [2, 3, 18, 19]}], "contains a dict"),
        (type("Face", (), {"__module__": "other.types"})(), "contains a other.Face"),
        (InsightFace(), "box must be four numbers"),
    ],
)
def test_ambiguous_detector_result_is_refused(result, message):
    with pytest.raises(UsageError, match=message):
        embed(detector=lambda images: [result] * len(images))


@pytest.mark.parametrize(
    ("embedder", "message"),
    [
        (lambda images: [[np.ones(8)] * 2] * len(images), "a row per face"),
        (lambda images: [[InsightFace(embedding=BOX)] * 2] * len(images), "2 faces for one item"),
        (lambda images: [[InsightFace(bbox=BOX)]] * len(images), "no 'embedding'"),
        (lambda images: InsightFace(embedding=BOX), "one result per item"),
        (toys.detect_whole_image, "Pass it as the detector"),
        (lambda images: [toys.embed_colors(images)], r"outputs\[0\]"),
        (lambda images: (toys.embed_colors(images), np.ones(len(images))), r"outputs\[0\]"),
    ],
)
def test_ambiguous_embedder_result_is_refused(embedder, message):
    with pytest.raises(UsageError, match=message):
        embed(embedder)
