"""The ONNX adapter and the graph reader, on small graphs whose output is known."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pytest_leakage import Face, LeakageError
from pytest_leakage.models import ONNX
from pytest_leakage.models.alignment import TEMPLATE, align_face
from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.models.onnx_graph import read_graph

pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
onnx_models = pytest.importorskip("onnx_models")

COLORS = np.array([(200, 100, 50), (10, 20, 30)] * 3)
IMAGES = [Image.new("RGB", (50, 70), tuple(color)) for color in COLORS.tolist()]
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8))
LANDMARKS = np.column_stack([TEMPLATE.real, TEMPLATE.imag])
SEVERAL_OUTPUTS = """(float[N, 3, 8, 8] x) => (float[N, 1] norm, float[N, 3] means {}) {{
    means = ReduceMean <axes = [2, 3], keepdims = 0> (x)
    norm = ReduceL2 <axes = [1]> (means)
    negated = Neg (means)
}}"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("channel_order", ["RGB", "bgr"])
@pytest.mark.parametrize(
    ("shape", "axes"), [("N, 3, 16, 24", (2, 3)), ("4, 16, 24, 3", (1, 2)), ("1, C, 8, 8", (2, 3))]
)
def test_mean_and_std_apply_in_channel_order_in_either_layout(path, shape, axes, channel_order):
    mean, std = (104, 117, 123), np.array([50.0, 60, 70])
    onnx_models.save_channel_means(path, shape, axes=axes)
    vectors = ONNX(path, mean=mean, std=std, channel_order=channel_order)(IMAGES)
    colors = COLORS if channel_order == "RGB" else COLORS[:, ::-1]
    assert np.allclose(vectors, (colors - mean) / std, atol=1e-4)


@pytest.mark.parametrize("shape", ["N, 3, 16, 24", "N, 16, 24, 3"])
def test_pixels_keep_their_positions(path, shape):
    onnx_models.save_model(path, f"(float[{shape}] x) => (float[N, D] y) {{ y = Flatten (x) }}")
    pixels = np.asarray(NOISE)[:16, :24]
    expected = pixels if shape.endswith("3") else pixels.transpose(2, 0, 1)
    assert np.array_equal(ONNX(path, mean=0, std=1)([pixels])[0], expected.ravel())


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("uint8", COLORS), ("float16", COLORS / 127.5 - 1), ("double", COLORS / 127.5 - 1)],
)
def test_default_scaling_follows_the_input_type(path, dtype, expected):
    model = ONNX(onnx_models.save_channel_means(path, dtype=dtype))
    assert np.allclose(model(IMAGES), expected, atol=0.01)
    assert len(model.get_notices(None, None)) == (dtype != "uint8")
    precision = model.get_info(DeviceRequest()).precision
    assert precision == ("float16" if dtype == "float16" else "float32")


def test_one_channel_input_receives_grayscale(path):
    onnx_models.save_channel_means(path, "N, 1, 8, 8")
    assert ONNX(path, mean=0, std=1)(IMAGES[:1]) == [[IMAGES[0].convert("L").getpixel((0, 0))]]
    with pytest.raises(LeakageError, match="one channel"):
        ONNX(path, mean=(2, 3, 4), std=1)(IMAGES)


def test_output_is_selected_by_name_or_index_and_never_guessed(path):
    onnx_models.save_model(path, SEVERAL_OUTPUTS.format(""))
    assert np.allclose(ONNX(path, mean=0, std=1)(IMAGES), COLORS)
    onnx_models.save_model(path, SEVERAL_OUTPUTS.format(", float[N, 3] negated"))
    for output in ("negated", 2):
        assert np.allclose(ONNX(path, mean=0, std=1, output=output)(IMAGES), -COLORS)
    for output in (None, 3, "embedding"):
        with pytest.raises(LeakageError, match=r"means \[\? x 3\], negated"):
            ONNX(path, output=output)(IMAGES)


def test_dynamic_input_size_must_be_stated(path):
    onnx_models.save_model(path, "(float[N, C, H, W] x) => (float[N, D] y) { y = Flatten (x) }")
    with pytest.raises(LeakageError, match="size=224"):
        ONNX(path)(IMAGES)
    vectors = ONNX(path, size=(8, 4), normalize=True)(IMAGES)
    assert vectors.shape == (6, 96)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    with pytest.raises(LeakageError, match="Omit size"):
        ONNX(onnx_models.save_channel_means(path), size=224)(IMAGES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": 127.5}, "both mean and std"),
        (
            {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
            r"Use \(\(123.675, 116.28, 103.53\), \(58.395, 57.12, 57.375\)\)",
        ),
        ({"mean": (100, 110), "std": 50}, "one number per channel"),
        ({"mean": "127", "std": 50}, "two numbers"),
        ({"mean": 100, "std": (50, 0, 50)}, "positive std"),
        ({"channel_order": "NHWC"}, "'RGB' or 'BGR'"),
        ({"align": "no"}, "True, False or None"),
        ({"size": (224, 224, 3)}, "size must be an integer"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(LeakageError, match=message):
        ONNX("model.onnx", **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("(float[N, 8] x) => (float[N, 8] y) { y = Neg (x) }", r"but has x \[\? x 8\]"),
        ("(float[N, 3, 8, 8] x, float[1] z) => (float[N] y) { y = Max (x, z) }", r"z \[1\]"),
        ("(float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] y) { y = Add (x, x) }", r"mean=0, std=255"),
        ("(float[N, 3, 8, 8] x) => (float[1, D] y) { y = Flatten <axis = 0> (x) }", "one row per"),
    ],
)
def test_unsupported_graph_is_rejected_with_its_cause(path, source, message):
    with pytest.raises(LeakageError, match=message):
        ONNX(onnx_models.save_model(path, source))(IMAGES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no .onnx file"),
        (b"", "truncated"),
        (b"<!DOCTYPE html>", "not in a format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_unreadable_file_is_rejected_with_its_cause(path, content, message):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(LeakageError, match=message):
        ONNX(path).get_info(DeviceRequest())


def test_fingerprint_covers_every_option_and_external_weights(path):
    source = "(float[N, 3, H, W] x) => (float[N, 3, H, W] y, float[N, 3, H, W] z) {"
    onnx_models.save_model(path, source + "y = Max (x, w) z = Neg (y) }", w=np.float32([1]))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    defaults = {"mean": 0, "std": 1, "size": 8, "output": 0}
    changes = {"mean": 2, "std": 2, "size": 9, "output": 1, "channel_order": "BGR"}
    changes |= {"align": True, "normalize": True}
    models = [ONNX(path, **defaults | {name: value}) for name, value in changes.items()]
    fingerprints = {
        x.get_info(DeviceRequest()).fingerprint for x in [ONNX(path, **defaults), *models]
    }
    path.with_name("w").write_bytes(np.float32(2).tobytes())
    fingerprints.add(ONNX(path, **defaults).get_info(DeviceRequest()).fingerprint)
    assert len(fingerprints) == len(changes) + 2


@given(
    shape=st.lists(st.sampled_from([-1, 1, 3, 127, 128, 70_000, "N", None]), max_size=5),
    name=st.sampled_from(["input.1", "入力", "x" * 200]),
    cut=st.floats(0, 1, exclude_max=True),
)
def test_graph_reader_agrees_with_onnx_and_rejects_truncation(tmp_path_factory, shape, name, cut):
    helper, path = onnx.helper, tmp_path_factory.mktemp("graph") / "model.onnx"
    x, w, y = (helper.make_tensor_value_info(tensor, 1, shape) for tensor in (name, "w", "y"))
    node = helper.make_node("Gemm", [name, "w"], ["y"], "first", alpha=0.5)
    weight = onnx.numpy_helper.from_array(np.ones(300, np.float16), "w")
    model = onnx.ModelProto(graph=helper.make_graph([node], "graph", [w, x], [y], [weight]))
    path.write_bytes(data := model.SerializeToString())
    graph = read_graph(path)
    lengths = tuple(max(length, 0) if isinstance(length, int) else 0 for length in shape)
    assert (graph.inputs, graph.outputs) == (
        [(name, "float32", lengths)],
        [("y", "float32", lengths)],
    )
    assert (graph.nodes, graph.precision) == ([("first", "Gemm", [name, "w"], ["y"])], "float16")
    (truncated := path.with_name("truncated.onnx")).write_bytes(data[: int(cut * len(data))])
    with pytest.raises(ValueError, match=r"empty|no ONNX graph|unterminated|lacks"):
        read_graph(truncated)


@given(
    angle=st.floats(-3, 3),
    scale=st.floats(0.2, 4),
    center=st.tuples(st.floats(0, 200), st.floats(0, 150)),
    side=st.sampled_from([112, 128, 224]),
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_alignment_agrees_with_insightface(angle, scale, center, side):
    norm_crop = pytest.importorskip("insightface.utils.face_align").norm_crop
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    jitter = np.random.default_rng(0).normal(0, 3, (5, 2))
    landmarks = (LANDMARKS + jitter - 60) @ rotation * scale + center
    aligned = np.asarray(align_face(NOISE, landmarks, (side, side)), int)
    differences = np.abs(aligned - norm_crop(np.asarray(NOISE), landmarks, side))
    assert differences.max() <= 1
    assert differences.mean() < 0.01


@pytest.mark.parametrize(
    ("shape", "align", "expected_box"),
    [
        ("N, 3, 112, 112", None, (20, 10, 132, 122)),
        ("N, 3, 112, 96", None, (28, 10, 124, 122)),
        ("N, 3, 128, 128", True, (12, 10, 140, 138)),
        ("N, 3, 112, 112", False, (50, 40, 100, 120)),
        ("N, 3, 224, 224", None, (50, 40, 100, 120)),
    ],
)
def test_face_sized_input_is_aligned_by_default_in_any_thread(path, shape, align, expected_box):
    model = ONNX(onnx_models.save_channel_means(path, shape), align=align)
    face = Face((50, 40, 100, 120), np.add(LANDMARKS, (20, 10)))
    with ThreadPoolExecutor(4) as executor:
        crops = list(executor.map(model.crop, [NOISE] * 8, [face] * 8))
    assert all(np.array_equal(crop, NOISE.crop(expected_box)) for crop in crops)


@pytest.mark.parametrize(
    ("landmarks", "message"),
    [(np.ones((5, 2)), "distinct"), (LANDMARKS / 112, "fractions"), (LANDMARKS + 900, "outside")],
)
def test_invalid_landmarks_are_rejected(landmarks, message):
    with pytest.raises(LeakageError, match=message):
        align_face(NOISE, landmarks, (112, 112))


def test_only_onnxruntime_is_imported_and_not_for_a_fingerprint(path):
    onnx_models.save_channel_means(path)
    script = f"""if True:
        import sys
        from PIL import Image
        from pytest_leakage import Face
        from pytest_leakage.models import ONNX, ArcFace
        from pytest_leakage.models.devices import DeviceRequest
        libraries = {{"cv2", "insightface", "onnx", "onnxruntime", "skimage", "torch"}}
        models = [adapter({str(path)!r}) for adapter in (ONNX, ArcFace)]
        [model.get_info(DeviceRequest("cpu")) for model in models]
        print(libraries & set(sys.modules))
        face = Face((0, 0, 99, 99), {LANDMARKS.tolist()})
        [model([model.crop(Image.new("RGB", (99, 99)), face)]) for model in models]
        print(libraries & set(sys.modules))
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["set()", "{'onnxruntime'}"]


def test_dynamically_quantized_graph_does_not_depend_on_the_batch(path):
    source = """(float[N, 3, 8, 8] x) => (float[N, 3] y) {
        codes, scale, zero = DynamicQuantizeLinear (x)
        values = Cast <to = 1> (codes)
        y = ReduceMean <axes = [2, 3], keepdims = 0> (values)
    }"""
    model = ONNX(onnx_models.save_model(path, source))
    assert np.array_equal(model(IMAGES), [model([image])[0] for image in IMAGES])
