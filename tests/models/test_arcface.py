"""The ArcFace adapter, on small ONNX graphs whose output is known."""

import io
import json
import zipfile
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from pytest_leakage import Face, LeakageError
from pytest_leakage.models import ArcFace
from pytest_leakage.models.devices import DeviceRequest

pytest.importorskip("insightface")
onnx = pytest.importorskip("onnx")

RED, BLUE = (Image.new("RGB", (50, 70), colour) for colour in ("red", "blue"))


def build_channel_mean_model(batch="N", size=112, dtype=onnx.TensorProto.FLOAT):
    """Return a serialized model that outputs the mean of each input channel."""
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["x"], ["y"], axes=[2, 3], keepdims=0)],
        "means",
        [helper.make_tensor_value_info("x", dtype, [batch, 3, size, size])],
        [helper.make_tensor_value_info("y", dtype, [batch, 3])],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return model.SerializeToString()


@pytest.mark.parametrize("batch", ["N", 1, 4])
def test_channel_order_is_rgb_for_dynamic_and_fixed_batch_sizes(tmp_path, batch):
    (tmp_path / "model.onnx").write_bytes(build_channel_mean_model(batch))
    vectors = ArcFace(tmp_path / "model.onnx")([RED] * 4 + [BLUE])
    assert np.allclose(vectors, [[1, -1, -1]] * 4 + [[-1, -1, 1]], atol=1e-4)


@pytest.mark.parametrize("options", [{"size": "any"}, {"dtype": onnx.TensorProto.FLOAT16}])
def test_dynamic_input_size_and_float16_are_supported(tmp_path, options):
    (tmp_path / "model.onnx").write_bytes(build_channel_mean_model(**options))
    assert np.allclose(ArcFace(tmp_path / "model.onnx")([RED]), [[1, -1, -1]], atol=0.01)


def test_channels_last_input_is_rejected(tmp_path):
    model = onnx.load_from_string(build_channel_mean_model(size=3))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 112
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(LeakageError, match="channels last"):
        ArcFace(tmp_path / "model.onnx")([RED])


@pytest.mark.parametrize(("scale", "size", "shift"), [(1, 112, 0), (9, 112, 0), (1, 128, 8)])
def test_crop_aligns_landmarks_with_the_template(tmp_path, scale, size, shift):
    from insightface.utils.face_align import arcface_dst

    rotation = np.array([[np.cos(0.5), np.sin(0.5)], [-np.sin(0.5), np.cos(0.5)]])
    points = (arcface_dst @ rotation + [70, 10]) * scale
    image = Image.new("RGB", (200 * scale, 200 * scale))
    for point in points:
        ImageDraw.Draw(image).circle(tuple(point), 3 * scale, fill="red")
    (file := tmp_path / "model.onnx").write_bytes(build_channel_mean_model(size=size))
    aligned = ArcFace(file).crop(image, Face(np.array([20, 30, 150, 160]) * scale, points))
    assert aligned.size == (size, size)
    assert all(
        aligned.getpixel(tuple(point)) == (255, 0, 0)
        for point in np.add(arcface_dst, [shift, 0]).round().astype(int).tolist()
    )
    assert aligned.getpixel((56, 30)) == (0, 0, 0)


def test_pack_download_is_atomic(tmp_path, monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as pack:
        pack.writestr("recogniser.onnx", build_channel_mean_model())
        pack.writestr("z_landmarks.onnx", build_channel_mean_model(size=192))
    responses = [archive.getvalue(), archive.getvalue()[:50]]

    def download_file(url, path, overwrite):
        assert url.endswith("/buffalo_l.zip")
        Path(path).parent.mkdir(parents=True)
        Path(path).write_bytes(responses.pop())

    monkeypatch.setattr("insightface.utils.storage.download_file", download_file)
    with pytest.raises(LeakageError, match="could not be downloaded"):
        ArcFace(root=tmp_path)([RED])
    assert not list((tmp_path / "models").iterdir())
    model = ArcFace(root=tmp_path)
    assert np.allclose(model([RED]), [[1, -1, -1]], atol=1e-4)
    assert model._graph.path.name == "recogniser.onnx"


def test_concurrent_pack_downloads_leave_one_copy(tmp_path, monkeypatch):
    def download_pack(subdirectory, name, root):
        for directory in (Path(root), tmp_path):
            (directory / subdirectory / name).mkdir(parents=True)
            (directory / subdirectory / name / "model.onnx").write_bytes(build_channel_mean_model())
        return f"{root}/{subdirectory}/{name}"

    monkeypatch.setattr("insightface.utils.storage.download", download_pack)
    assert ArcFace(root=tmp_path).get_weight_files() == [tmp_path / "models/buffalo_l/model.onnx"]


def test_pack_manifest_selects_the_recognition_model_and_scaling(tmp_path):
    (tmp_path / "recogniser.onnx").write_bytes(build_channel_mean_model())
    onnx.save(build_model_with_operation("Min", 0), tmp_path / "verifier.onnx")
    fingerprints = set()
    for preprocessing, expected_red in (("embedded", 255), ({"mean": 0, "std": 255}, 1)):
        tasks = {"recognition": {"file": "recogniser.onnx", "preprocessing": preprocessing}}
        manifest = {"manifest_version": 2, "model_id": "m", "license": "MODEL.LICENSE"}
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"tasks": tasks}))
        assert np.allclose(ArcFace(tmp_path)([RED]), [[expected_red, 0, 0]], atol=1e-3)
        fingerprints.add(ArcFace(tmp_path).get_info(DeviceRequest()).fingerprint)
    assert len(fingerprints) == 2


def test_import_error_names_the_missing_system_library(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pytest_leakage.models.opencv_detection.import_module", lambda name: __import__("no_gl")
    )
    with pytest.raises(LeakageError, match="libGL"):
        ArcFace(root=tmp_path)([RED])


def test_empty_pack_and_truncated_file_raise_specific_errors(tmp_path):
    (tmp_path / "models/buffalo_l").mkdir(parents=True)
    with pytest.raises(LeakageError, match="delete its directory"):
        ArcFace(root=tmp_path).get_info(DeviceRequest())
    (tmp_path / "model.onnx").write_bytes(build_channel_mean_model()[:40])
    with pytest.raises(LeakageError, match="truncated"):
        ArcFace(tmp_path / "model.onnx")([RED])


def build_model_with_operation(operation, value):
    """Return a model that applies `operation` to the pixels before averaging each channel."""
    model = onnx.load_from_string(build_channel_mean_model())
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([value]), "weights"))
    model.graph.node[0].input[0] = "scaled"
    model.graph.node.insert(
        0, onnx.helper.make_node(operation, ["x", "weights"], ["scaled"], "/first")
    )
    return model


def test_fingerprint_includes_external_weight_files(tmp_path):
    file, fingerprints = tmp_path / "model.onnx", set()
    onnx.save(
        build_model_with_operation("Max", 0),
        file,
        save_as_external_data=True,
        location="w",
        size_threshold=0,
    )
    for value in (1, 2):
        (tmp_path / "w").write_bytes(np.float32(value).tobytes())
        fingerprints.add(ArcFace(file).get_info(DeviceRequest()).fingerprint)
    assert len(fingerprints) == 2


def test_graph_that_scales_its_input_requires_explicit_scaling(tmp_path):
    onnx.save(build_model_with_operation("Div", 255), file := tmp_path / "model.onnx")
    with pytest.raises(LeakageError, match="scaled twice"):
        ArcFace(file)([RED])
    assert np.allclose(ArcFace(file, scaling=(0, 1))([RED]), [[1, 0, 0]], atol=1e-4)


def test_scaling_is_inferred_from_operation_types_instead_of_node_names(tmp_path):
    indirect_model = build_model_with_operation("Div", 255)
    indirect_model.graph.node[0].input[0] = "copy"
    indirect_model.graph.node.insert(0, onnx.helper.make_node("Identity", ["x"], ["copy"]))
    onnx.save(indirect_model, file := tmp_path / "model.onnx")
    with pytest.raises(LeakageError, match="scaled twice"):
        ArcFace(file)([RED])
    for operation in ("Max", "Mul"):
        renamed_model = build_model_with_operation(operation, 1)
        renamed_model.graph.node[0].name, renamed_model.graph.node[1].name = "Sub_0", "Mul_1"
        onnx.save(renamed_model, tmp_path / f"{operation}.onnx")
    with pytest.raises(LeakageError, match="not at all"):
        ArcFace(tmp_path / "Max.onnx")([RED])
    assert np.allclose(ArcFace(tmp_path / "Mul.onnx")([RED]), [[255, 0, 0]])


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ((0.5, 0.5), r"from -1 to 509.*Use \(127.5, 127.5\)"),
        ((0.4, 0.2), r"Use \(102, 51\)"),
        ((0.5, 1), r"Use \(127.5, 255\)"),
        ((0, 1 / 255), r"Use \(0, 255\)"),
        ((127.5, 0.0078125), r"Use \(127.5, 128\)"),
        ((255, 0), "positive std"),
        ((-127.5, 128), "from 0 to 255"),
        ((float("nan"), 128), "from 0 to 255"),
        (((1, 2), (1, 2)), "two numbers"),
        (127.5, "two numbers"),
    ],
)
def test_scaling_on_the_wrong_scale_is_rejected_with_the_correct_values(scaling, message):
    with pytest.raises(LeakageError, match=message):
        ArcFace(scaling=scaling)


@pytest.mark.parametrize("scaling", [(0, 1), (0, 255), (120, 1), [127.5, 128], np.array([114, 57])])
def test_valid_scaling_is_applied(tmp_path, scaling):
    (file := tmp_path / "model.onnx").write_bytes(build_channel_mean_model())
    expected = (np.array([[255, 0, 0]]) - scaling[0]) / scaling[1]
    assert np.allclose(ArcFace(file, scaling=scaling)([RED]), expected, atol=1e-3)


def test_uint8_input_cannot_be_scaled(tmp_path):
    model = onnx.load_from_string(build_channel_mean_model())
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    model.graph.node[0].input[0] = "cast"
    cast = onnx.helper.make_node("Cast", ["x"], ["cast"], to=onnx.TensorProto.FLOAT)
    model.graph.node.insert(0, cast)
    onnx.save(model, file := tmp_path / "model.onnx")
    assert np.allclose(ArcFace(file)([RED]), [[255, 0, 0]])
    with pytest.raises(LeakageError, match="uint8"):
        ArcFace(file, scaling=(127.5, 127.5))([RED])


@pytest.mark.parametrize("size", [112, 128, "any"])
def test_pack_with_two_recognition_models_is_an_error(tmp_path, size):
    (tmp_path / "model_9.onnx").write_bytes(build_channel_mean_model())
    (tmp_path / "model_10.onnx").write_bytes(build_channel_mean_model(size=size))
    with pytest.raises(LeakageError, match="2 recognition models"):
        ArcFace(tmp_path)([RED])
    assert ArcFace(tmp_path / "model_10.onnx")([RED]).shape == (1, 3)


def test_other_models_in_a_pack_are_not_recognition_models(tmp_path):
    for size in (80, 96, 112, 192):
        (tmp_path / f"{size}.onnx").write_bytes(build_channel_mean_model(size=size))
    detector = onnx.load_from_string(build_channel_mean_model(size=640))
    detector.graph.output[0].type.tensor_type.shape.dim.add().dim_value = 8400
    onnx.save(detector, tmp_path / "detector.onnx")
    (tmp_path / "._112.onnx").write_bytes(b"macOS metadata")
    assert ArcFace(tmp_path)._graph.path.name == "112.onnx"


def write_pack(directory, **task):
    directory.mkdir(exist_ok=True)
    (directory / "model.onnx").write_bytes(build_channel_mean_model())
    manifest = {"manifest_version": 2, "model_id": "m", "license": "MODEL.LICENSE"}
    manifest["tasks"] = {"recognition": {"file": "model.onnx", **task}}
    (directory / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("subdirectory", [".", "unpacked"])
def test_manifest_checksum_is_verified(tmp_path, subdirectory):
    write_pack(tmp_path / subdirectory, sha256=sha256(build_channel_mean_model()).hexdigest())
    assert ArcFace(tmp_path)([RED]).shape == (1, 3)
    write_pack(tmp_path / subdirectory, sha256="0" * 64)
    with pytest.raises(LeakageError, match="does not match the SHA-256"):
        ArcFace(tmp_path)([RED])


def test_manifest_scaling_on_the_wrong_scale_is_rejected_unless_overridden(tmp_path):
    write_pack(tmp_path, preprocessing={"mean": 0.5, "std": 0.5})
    with pytest.raises(LeakageError, match=r"manifest.*Use \(127.5, 127.5\)"):
        ArcFace(tmp_path)([RED])
    assert np.allclose(ArcFace(tmp_path, scaling=(0, 255))([RED]), [[1, 0, 0]], atol=1e-4)


def test_pack_with_other_files_is_not_advised_for_deletion(tmp_path):
    (tmp_path / "models/custom").mkdir(parents=True)
    (tmp_path / "models/custom/backbone.pth").touch()
    with pytest.raises(LeakageError, match="Check the path") as raised:
        ArcFace("custom", root=tmp_path).get_weight_files()
    assert "delete" not in str(raised.value)
