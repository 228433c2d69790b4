"""SCRFD, YuNet and ArcFace against their libraries, with trained weights on FairFace.

LEAKAGE_TEST_MODELS names a directory with yunet.onnx, and a pack of SCRFD and a recognition model
in each subdirectory of packs/.
"""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pytest_leakage.models import SCRFD, ArcFace, YuNet

cv2 = pytest.importorskip("cv2")
insightface = pytest.importorskip("insightface")

IMAGE_STEP = 10


@pytest.fixture(scope="module")
def model_directory():
    if not (directory := os.environ.get("LEAKAGE_TEST_MODELS")):
        pytest.skip("set LEAKAGE_TEST_MODELS to a directory with trained models")
    return Path(directory)


@pytest.fixture(scope="module")
def images(model_directory, face_data):
    paths = sorted((face_data / "fairface").rglob("*.jpg"))[::IMAGE_STEP]
    return [Image.open(path).convert("RGB") for path in paths]


def test_yunet_agrees_with_opencv(model_directory, images):
    path = model_directory / "yunet.onnx"
    model, faces = cv2.FaceDetectorYN.create(str(path), "", (224, 224), 0.6), YuNet(path)(images)
    assert sum(map(bool, faces)) > 0.97 * len(images)
    for image, face in zip(images, faces, strict=True):
        _, rows = model.detect(np.asarray(image)[:, :, ::-1].copy())
        assert (rows is None) == (face is None)
        if face:
            row = max(rows, key=lambda row: row[2] * row[3])
            assert np.allclose(face.box, [*row[:2], *(row[:2] + row[2:4])])
            assert np.allclose(np.ravel(face.landmarks), row[4:14])


def test_yunet_finds_faces_that_fill_a_large_image(model_directory, images):
    detector = YuNet(model_directory / "yunet.onnx")
    enlarged = detector([image.resize((1120, 1120)) for image in images[:20]])
    pairs = zip(detector(images[:20]), enlarged, strict=True)
    errors = [np.abs(np.divide(large.box, 5) - small.box).max() for small, large in pairs if small]
    assert np.median(errors) < 15


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_packs_agree_with_face_analysis(model_directory, images):
    packs = sorted((model_directory / "packs").iterdir())
    assert packs
    for pack in packs:
        app = insightface.app.FaceAnalysis(pack, providers=["CPUExecutionProvider"])
        app.prepare(ctx_id=0)
        faces, embedder = SCRFD(pack)(images), ArcFace(pack, normalize=True)
        assert sum(map(bool, faces)) > 0.95 * len(images)
        for image, face in zip(images, faces, strict=True):
            for expected in app.get(np.asarray(image)[:, :, ::-1], max_num=1, det_metric="max"):
                if np.allclose(face.box, expected.bbox, atol=0.01):
                    (vector,) = embedder([embedder.crop(image, face)])
                    assert vector @ expected.normed_embedding > 0.9999
                else:  # at a fixed 640 pixels, insightface found only a face in the background
                    assert app.det_model.static_input_size
                    assert face.box[3] - face.box[1] > expected.bbox[3] - expected.bbox[1]
