"""SCRFD and YuNet against their libraries, on graphs that detect red squares."""

import json

import numpy as np
import pytest
from PIL import Image

from pytest_leakage import LeakageError
from pytest_leakage.models import MTCNN, SCRFD, ArcFace, YuNet
from pytest_leakage.models.devices import DeviceRequest

insightface = pytest.importorskip("insightface")
cv2 = pytest.importorskip("cv2")
onnx_models = pytest.importorskip("onnx_models")
draw_squares = onnx_models.draw_squares


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    onnx_models.save_yunet(directory / "yunet.onnx")
    for pack, side in (("dynamic", "S"), ("fixed", 640)):
        onnx_models.save_scrfd(directory / pack / "detector.onnx", side)
        onnx_models.save_pooling_embedder(directory / pack / "recognizer.onnx")
    return directory


def to_bgr(image):
    return np.ascontiguousarray(np.asarray(image)[:, :, ::-1])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("pack", ["dynamic", "fixed"])
def test_pack_gives_the_boxes_and_vectors_of_face_analysis(directory, pack):
    app = insightface.app.FaceAnalysis(directory / pack, providers=["CPUExecutionProvider"])
    app.prepare(ctx_id=0)
    detector, embedder = SCRFD(directory / pack), ArcFace(directory / pack)
    images = [
        draw_squares((640, 300), (80, 48, 112, 80)),
        draw_squares((700, 1280), (320, 800, 384, 864)),
    ]
    for image, face in zip(images, detector(images), strict=True):
        (expected,) = app.get(to_bgr(image))
        assert np.allclose(face.box, expected.bbox)
        assert np.allclose(face.landmarks, expected.kps)
        assert np.allclose(embedder([embedder.crop(image, face)]), expected.embedding, atol=1e-3)


@pytest.mark.parametrize("pack", ["dynamic", "fixed"])
def test_scrfd_finds_a_face_that_is_too_large_at_640_pixels(directory, pack):
    large_box, small_box = (200, 80, 360, 240), (16, 16, 48, 48)
    images = [draw_squares((640, 400), large_box), draw_squares((640, 400), large_box, small_box)]
    assert np.allclose([face.box for face in SCRFD(directory / pack)(images)], large_box)
    missed, small_face = SCRFD(directory / pack, input_sizes=640)(images)
    assert (missed, small_face.box) == (None, small_box)


def test_scrfd_without_landmarks_returns_boxes(tmp_path):
    path = onnx_models.save_scrfd(tmp_path / "detector.onnx", 640, has_landmarks=False)
    (face,) = SCRFD(path)([draw_squares((128, 128), (40, 40, 72, 72))])
    assert (face.box, face.landmarks) == ((40, 40, 72, 72), None)


def test_scrfd_follows_the_manifest(tmp_path):
    onnx_models.save_scrfd(tmp_path / "first.onnx")
    onnx_models.save_scrfd(tmp_path / "second.onnx")
    images = [draw_squares((128, 128), (40, 40, 72, 72))]
    with pytest.raises(LeakageError, match="2 detection models"):
        SCRFD(tmp_path)(images)
    for std, is_found in ((128, True), (1280, False)):
        task = {"file": "second.onnx", "preprocessing": {"mean": 127.5, "std": std}}
        manifest = {"manifest_version": 2, "tasks": {"detection": task}}
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        assert bool(SCRFD(tmp_path)(images)[0]) == is_found


def test_yunet_agrees_with_opencv_on_mixed_sizes(directory):
    images = [
        draw_squares((224, 224), (80, 48, 112, 80)),
        draw_squares((900, 130), (800, 48, 832, 80)),
    ]
    for image, face in zip(images, YuNet(directory / "yunet.onnx")(images), strict=True):
        model = cv2.FaceDetectorYN.create(str(directory / "yunet.onnx"), "", image.size, 0.6)
        ((left, top, width, height, *landmarks, _),) = model.detect(to_bgr(image))[1]
        assert np.allclose(face.box, (left, top, left + width, top + height))
        assert np.allclose(np.ravel(face.landmarks), landmarks)


@pytest.mark.parametrize(
    ("size", "box"), [((2048, 1000), (1600, 320, 1664, 384)), ((896, 672), (320, 320, 448, 448))]
)
def test_yunet_finds_small_and_large_faces_in_large_photos(directory, monkeypatch, size, box):
    monkeypatch.setattr("pytest_leakage.models.yunet.MAX_FACE_SIDE", 64)
    (face,) = YuNet(directory / "yunet.onnx")([draw_squares(size, box)])
    assert np.allclose(face.box, box)
    expected = np.add(box[:2], box[2:]) / 2 + onnx_models.LANDMARK_OFFSETS * (box[2] - box[0]) / 2
    assert np.allclose(face.landmarks, expected)


@pytest.mark.parametrize(
    ("adapter", "name"), [(YuNet, "yunet.onnx"), (SCRFD, "dynamic"), (SCRFD, "fixed")]
)
def test_weak_faces_and_degenerate_images_are_rejected(directory, adapter, name):
    dark = draw_squares((128, 128), (40, 40, 72, 72)).point(lambda value: value * 0.8)
    blanks = [Image.new("RGB", size) for size in ((1, 1), (2000, 1), (3, 700), (64, 64))]
    assert [bool(x) for x in adapter(directory / name)([dark, *blanks])] == [True] + [False] * 4
    strict = adapter(directory / name, threshold=0.9)
    assert strict([dark]) == [None]
    infos = [model.get_info(DeviceRequest()) for model in (strict, adapter(directory / name))]
    assert infos[0].fingerprint != infos[1].fingerprint


@pytest.mark.parametrize(
    ("adapter", "name", "options", "message"),
    [
        (SCRFD, "yunet.onnx", {}, "For YuNet, use yunet:"),
        (YuNet, "fixed/detector.onnx", {}, "For SCRFD, use scrfd:"),
        (YuNet, "missing.onnx", {}, "there is no .onnx file"),
        (YuNet, "yunet.onnx", {"threshold": 60}, "between 0 and 1"),
        (SCRFD, "fixed", {"input_sizes": (128, 500)}, "multiples of 32"),
        (SCRFD, "fixed", {"input_sizes": ()}, "multiples of 32"),
    ],
)
def test_wrong_file_or_argument_is_named(directory, adapter, name, options, message):
    with pytest.raises(LeakageError, match=message):
        adapter(directory / name, **options).get_info(DeviceRequest())


def test_notice_is_given_unless_the_detector_is_the_packs_own(directory, tmp_path):
    embedder = ArcFace(directory / "fixed")
    copy = (directory / "fixed/detector.onnx").copy(tmp_path / "copy.onnx")
    for detector in (SCRFD(directory / "fixed"), SCRFD(copy)):
        assert embedder.get_notices(detector, detector.name) == []
    for detector in (SCRFD(directory / "dynamic"), MTCNN()):
        (notice,) = embedder.get_notices(detector, detector.name)
        assert f"has its own detector, but the detector is {detector.name}." in notice
    assert "no detector is set" in embedder.get_notices(None, None)[0]
    assert ArcFace(directory / "fixed/recognizer.onnx").get_notices(MTCNN(), "MTCNN") == []
