"""Pixels that are scaled twice invalidate a gate in any framework, and a large offset does not."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import numpy_network
import pytest
import toys
from gate_helpers import create_engine, evaluate_gate, get_check_statuses, get_failed_checks
from hypothesis import given
from hypothesis import strategies as st
from numpy_network import apply_relu, embed_images, normalize_pixels, run_network, to_pixels

from pytest_leakage import Embeddings, ProbeSet
from pytest_leakage.config.specs import VERIFICATION
from pytest_leakage.metrics.data_checks import check_embeddings
from pytest_leakage.pipeline.dispersion import check_vector_dispersion, compute_relative_spread
from pytest_leakage.stats.group_index import EmbeddingGroupIndex

OFFSET = np.random.default_rng(1).standard_normal(64)
for_each_double_scaling = pytest.mark.parametrize(
    "preprocess",
    [
        pytest.param(lambda pixels: normalize_pixels(pixels / 255), id="divided first"),
        pytest.param(lambda pixels: normalize_pixels(pixels) / 255, id="divided afterwards"),
        pytest.param(lambda pixels: pixels / 255 / 255, id="divided twice"),
        pytest.param(lambda pixels: normalize_pixels(normalize_pixels(pixels)), id="normalized"),
    ],
)


def run_pipeline(embedder, brightness=1.0):
    faces = toys.generate_probe_set(10)
    images = [image.point(lambda level: round(level * brightness)) for image in faces.items]
    return create_engine().embed(ProbeSet(images, faces.labels), embedder)


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def embed_contrast_invariant(images):
    """Like a trained network, respond almost as much to low contrast as to high."""
    pixels = to_pixels(images)
    pixels -= pixels.mean(axis=1, keepdims=True)
    return run_network(pixels / (pixels.std(axis=1, keepdims=True) + 1))


@for_each_double_scaling
@pytest.mark.parametrize("activation", [apply_relu, np.tanh])
@pytest.mark.parametrize("postprocess", [np.asarray, normalize_rows])
def test_double_scaling_is_invalid_for_a_callable_and_its_stored_vectors(
    preprocess, activation, postprocess
):
    embeddings = run_pipeline(
        lambda images: postprocess(run_network(preprocess(to_pixels(images)), activation))
    )
    assert get_failed_checks(embeddings) == {"dispersed"}
    for data in (embeddings, Embeddings(embeddings.vectors, embeddings.labels)):
        result = evaluate_gate(data, auc=0.99)
        assert result.verdict == "invalid"
        assert "dispersed: the vectors have collapsed" in str(result)


def test_collapse_is_found_if_the_callable_rejects_the_probe_images():
    def embed_textured_images(images):
        pixels = to_pixels(images)
        rows = zip(pixels, run_network(pixels / 255 / 255), strict=True)
        return [vector if row.std() > 10 else None for row, vector in rows]

    assert "dispersed" in str(evaluate_gate(run_pipeline(embed_textured_images), auc=0.99))


INTACT_EMBEDDERS = {
    "ReLU features": embed_images,
    "offset of 20 spreads": lambda images: embed_images(images) + 5 * OFFSET,
    "offset of 1,000 spreads": lambda images: embed_contrast_invariant(images) + 1000 * OFFSET,
    "offset in all columns": lambda images: normalize_rows(embed_images(images) + 1000),
    "offset in one column": lambda images: embed_images(images) + 1e4 * np.eye(64)[0],
    "uint8 codes": lambda images: (128 + 10 * embed_images(images)).astype(np.uint8),
    "pixels": to_pixels,
    "pixels with an offset": lambda images: to_pixels(images) + 1000 * OFFSET[:48],
    "histogram": lambda images: [image.histogram() for image in images],
    "affine head": lambda images: to_pixels(images)[:, :8] + 1e5 * OFFSET[:8],
    "one dimension": lambda images: to_pixels(images).mean(axis=1, keepdims=True) + 1e4,
    "two probabilities": lambda images: compute_softmax(to_pixels(images)[:, :2] / 99 + [9, 0]),
    "64 probabilities": lambda images: compute_softmax(embed_images(images) + 12 * np.eye(64)[0]),
}


@pytest.mark.parametrize("brightness", [1, 0.1])
@pytest.mark.parametrize("name", INTACT_EMBEDDERS)
def test_intact_model_is_not_collapsed(name, brightness):
    embeddings = run_pipeline(INTACT_EMBEDDERS[name], brightness)
    checks = check_embeddings(EmbeddingGroupIndex(embeddings, "race"), uses_vectors=True, seed=0)
    assert [check.status for check in checks if check.name == "dispersed"] == ["passed"]


@pytest.mark.parametrize(
    ("dimensions", "offset"),
    [(64, 20 * OFFSET), (64, 1e4), (64, 1e4 * np.eye(64)[0]), (8, 1e3 * OFFSET[:8]), (1, 1e3)],
)
def test_stored_vectors_with_a_large_offset_are_not_collapsed(dimensions, offset):
    vectors, _ = toys.generate_vectors(dimensions=dimensions)
    assert check_vector_dispersion(vectors + offset).status == "passed"


def test_collapsed_vectors_with_outliers_are_invalid_in_both_gates_unless_waived():
    intact = toys.generate_identity_embeddings(people=200, images=2, dimensions=64)
    vectors = OFFSET + intact.vectors / 100
    vectors[::50] = intact.vectors[::50]
    collapsed = Embeddings(vectors, intact.labels, intact.identity)
    assert evaluate_gate(collapsed, auc=0.7).verdict == "invalid"
    assert evaluate_gate(collapsed, VERIFICATION, at_fmr=0.01, fnmr=0.9).verdict == "invalid"
    assert (
        evaluate_gate(collapsed, auc=0.7, waive="dispersed", attackers="linear").verdict == "pass"
    )


@given(st.floats(1e-6, 1e6), st.floats(-100, 100), st.integers(0, 99))
def test_relative_spread_is_invariant_to_scale_and_to_a_shared_constant(scale, constant, seed):
    vectors = 10 * OFFSET + np.random.default_rng(seed).standard_normal((20, 64))
    expected = compute_relative_spread(vectors)
    assert 0.07 < expected < 0.15
    assert compute_relative_spread(scale * (vectors + constant)) == pytest.approx(expected)


def test_double_scaling_is_not_excused_by_xfail(project):
    shutil.copy(numpy_network.__file__, project.path)
    project.write_fixtures(
        "from numpy_network import run_network, to_pixels",
        probe_set="toys.generate_probe_set()",
        embedder="lambda images: run_network(to_pixels(images) / 255 / 255)",
    )
    project.write_gates("auc=0.99", above="@pytest.mark.xfail")
    result = project.run("-W", "error")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*dispersed: *as when pixels are scaled twice*"])
    assert project.verdicts == ["invalid"]


def serialize_graph(divisor=1.0):
    """Return an ONNX graph that divides its input by `divisor`, and applies one dense layer."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        network (float[N, 3, 4, 4] pixels, float divisor, float[48, 64] w, float[64] b)
            => (float[N, 64] vectors) {
            scaled = Div(pixels, divisor)
            flat = Flatten(scaled)
            logits = Gemm(flat, w, b)
            vectors = Relu(logits)
        }
    """)
    for name, value in zip(("divisor", "w", "b"), (divisor, *numpy_network.LAYERS[0]), strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    del model.graph.input[1:]
    return model.SerializeToString()


def to_blob(images):
    return np.ascontiguousarray(to_pixels(images).reshape(-1, 4, 4, 3).transpose(0, 3, 1, 2))


def create_onnx_embedder(preprocess, divisor=1.0):
    session = pytest.importorskip("onnxruntime").InferenceSession(serialize_graph(divisor))

    def embed_with_session(images):
        return session.run(None, input_feed={"pixels": preprocess(to_blob(images))})[0]

    return embed_with_session


@for_each_double_scaling
def test_double_scaling_ahead_of_an_onnx_session_fails_input_range(preprocess):
    assert "input_range" in get_failed_checks(run_pipeline(create_onnx_embedder(preprocess)))


def test_unscaled_pixels_normalized_for_the_unit_range_fail_input_range():
    embedder = create_onnx_embedder(lambda pixels: (pixels - 0.5) / 0.5)
    assert get_failed_checks(run_pipeline(embedder)) == {"input_range"}


def test_second_scaling_inside_an_onnx_graph_fails_dispersed():
    embedder = create_onnx_embedder(normalize_pixels, divisor=255)
    assert get_failed_checks(run_pipeline(embedder)) == {"dispersed"}


@pytest.mark.parametrize(("preprocess", "divisor"), [(normalize_pixels, 1), (np.asarray, 255)])
def test_single_scaling_passes_for_onnx_and_restores_the_session_class(preprocess, divisor):
    embedder = create_onnx_embedder(preprocess, divisor)
    assert set(get_check_statuses(run_pipeline(embedder)).values()) == {"passed"}
    assert "run" not in vars(pytest.importorskip("onnxruntime").InferenceSession)


def create_opencv_embedder(preprocess):
    """Return a callable that mean-centers its vectors, which hides a collapse from `dispersed`."""
    dnn = pytest.importorskip("cv2").dnn
    graph = np.frombuffer(serialize_graph(), np.uint8)
    network = dnn.readNetFromONNX(graph)

    def embed_with_network(images):
        network.setInput(preprocess(to_blob(images)))
        return network.forward().copy()

    mean = embed_with_network(toys.generate_probe_set(5).items).mean(axis=0)
    return lambda images: embed_with_network(images) - mean


@pytest.mark.parametrize(
    ("preprocess", "expected"),
    [
        (normalize_pixels, set()),
        (np.asarray, set()),
        (lambda pixels: normalize_pixels(pixels / 255), {"input_range"}),
        (lambda pixels: (pixels - 0.5) / 0.5, {"input_range"}),
    ],
)
def test_input_range_observes_opencv_and_restores_its_class(preprocess, expected):
    embedder = create_opencv_embedder(preprocess)
    network_type = sys.modules["cv2.dnn"].Net
    original_set_input = network_type.setInput
    embeddings = run_pipeline(embedder)
    assert get_failed_checks(embeddings) == expected
    assert get_check_statuses(embeddings)["input_range"] != "unchecked"
    assert network_type.setInput is original_set_input


@pytest.mark.parametrize(("scalefactor", "expected"), [(1 / 255, "passed"), (255**-2, "failed")])
def test_input_range_includes_the_scalefactor_of_opencv_4(monkeypatch, scalefactor, expected):
    network_type = type("Net", (), {"setInput": lambda *args, **kwargs: None})
    monkeypatch.setitem(sys.modules, "cv2.dnn", SimpleNamespace(Net=network_type))

    def embed_with_network(images):
        network_type().setInput(to_blob(images), scalefactor=scalefactor, mean=0)
        return embed_images(images)

    assert get_check_statuses(run_pipeline(embed_with_network))["input_range"] == expected


def test_opencv_build_with_an_immutable_class_is_unchecked(monkeypatch):
    class ImmutableType(type):
        def __setattr__(cls, name, value):
            raise TypeError(f"cannot set {name!r} attribute of immutable type")

    network_type = ImmutableType("Net", (), {"setInput": None})
    monkeypatch.setitem(sys.modules, "cv2.dnn", SimpleNamespace(Net=network_type))
    assert get_check_statuses(run_pipeline(embed_images))["input_range"] == "unchecked"
