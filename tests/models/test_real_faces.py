"""The pipeline on real photographs, with models from the Hugging Face Hub."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gate_helpers import create_engine, evaluate_gate, get_check_statuses, get_failed_checks
from PIL import Image

from pytest_leakage import Embeddings, ProbeSet
from pytest_leakage.models import MTCNN, HuggingFace
from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.models.mtcnn import load_networks
from pytest_leakage.pipeline.dispersion import check_model_dispersion
from pytest_leakage.pipeline.stage import EMBEDDER, call_model

facenet_pytorch = pytest.importorskip("facenet_pytorch")
pytest.importorskip("transformers")

SMALL_MODEL = "microsoft/resnet-18"


def test_fairface_fails_the_auc_limit_and_passes_the_keep_rate_limits(
    project, face_data, monkeypatch
):
    monkeypatch.setenv("FAIRFACE_DIR", str(face_data / "fairface"))
    project.write_settings(
        probe_set="fairface",
        per_group=100,
        detector="mtcnn",
        embedder=f"hf:{SMALL_MODEL}",
    )
    project.write_gates("auc=0.6", "keep_rate_gap=0.15, min_keep_rate=0.85")
    project.run("-W", "error").assert_outcomes(failed=1, passed=1)
    assert project.verdicts == ["fail", "pass"]
    auc, measurement = project.checks[0], project.measurement
    assert 0.64 < auc["estimate"] < 0.85
    assert max(auc["by_group"], key=lambda name: auc["by_group"][name]["estimate"]) == "Black"
    assert {check["status"] for check in measurement["pipeline_checks"]} == {"passed"}
    assert "Kärkkäinen" in measurement["probe_set"]["credit"]
    assert not any(b".jpg" in file.read_bytes() for file in project.report.iterdir())


def test_mtcnn_boxes_match_the_library(face_data):
    paths = ProbeSet.fairface(directory=face_data / "fairface").balanced("race", 10).items
    images = [Image.open(path).convert("RGB") for path in paths]
    detect_face, networks = facenet_pytorch.models.mtcnn.detect_face, load_networks("cpu")
    for image, face in zip(images, MTCNN()(images), strict=True):
        (boxes,), _ = detect_face(image, 20, *networks, [0.6, 0.7, 0.7], 0.709, "cpu")
        largest = max(boxes[:, :4], key=lambda box: np.prod(box[2:] - box[:2]), default=None)
        assert largest is face is None or np.allclose(face.box, largest.astype(float), atol=0.01)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "facebook/dinov2-small"])
def test_model_checks_pass_on_the_darkest_images(face_data, name):
    faces = ProbeSet.fairface(directory=face_data / "fairface").balanced("race", 100)
    paths = [
        path
        for path, race in zip(faces.items, faces.labels["race"], strict=True)
        if race == "Black"
    ]
    darkest = sorted(paths, key=lambda path: np.mean(Image.open(path)))[:8]
    embeddings = create_engine().embed(
        ProbeSet(darkest, {"race": ["Black"] * 8}), HuggingFace(name)
    )
    assert [check.status for check in embeddings.provenance.checks] == ["passed"] * 5


@pytest.mark.parametrize(
    ("divisor", "offset", "status"), [(1, 0, "passed"), (1, 100, "passed"), (255, 0, "failed")]
)
def test_dispersion_separates_double_scaling_from_an_offset(face_data, divisor, offset, status):
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    offsets = offset * np.random.default_rng(0).standard_normal(512)

    def embed_images(images):
        pixels = np.array([image.resize((96, 96)) for image in images], dtype=np.float32)
        inputs = torch.tensor((pixels / divisor - 115) / 58).permute(0, 3, 1, 2)
        return model(inputs).detach().numpy() + offsets

    faces = ProbeSet.fairface(directory=face_data / "fairface").balanced("race", 2)
    images = [Image.open(path).convert("RGB") for path in faces.items[:10]]
    run_model = partial(call_model, EMBEDDER, embed_images, request=DeviceRequest())
    check = check_model_dispersion(run_model, images, embed_images(images), has_valid_input=False)
    assert check.status == status


@pytest.mark.parametrize(("weight_scale", "status"), [(1, "failed"), (1 / 58, "passed")])
def test_unscaled_pixels_fail_unless_the_model_expects_them(face_data, weight_scale, status):
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    model.conv1.weight.data *= weight_scale

    def embed_images(images):
        pixels = np.array([image.resize((96, 96)) for image in images], dtype=np.float32)
        return model(torch.tensor(pixels - 115).permute(0, 3, 1, 2))

    faces = ProbeSet.fairface(directory=face_data / "fairface").balanced("race", 2)
    assert get_check_statuses(create_engine().embed(faces, embed_images))["input_range"] == status


def test_arbitrary_labels_on_few_identities_fail_only_without_identity(face_data):
    scans = ProbeSet.from_folders(face_data / "att_faces", "person")
    identities = scans.labels["person"]
    arbitrary_labels = {"half": [int(person[1:]) % 2 for person in identities]}

    def embed_thumbnails(images):
        return [np.asarray(image.convert("L").resize((12, 14))).ravel() for image in images]

    with_identity = create_engine().embed(
        ProbeSet(scans.items, arbitrary_labels, identities), embed_thumbnails
    )
    assert not get_failed_checks(with_identity)
    assert evaluate_gate(with_identity, auc=0.8).verdict == "inconclusive"
    without_identity = evaluate_gate(Embeddings(with_identity.vectors, arbitrary_labels), auc=0.8)
    assert without_identity.verdict == "fail"
    assert "give identity" in str(without_identity)


def test_example_project_gives_the_expected_verdicts(project):
    example = Path(__file__).parents[2] / "example_project"
    shutil.copytree(example, project.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    project.run().assert_outcomes(passed=4, xfailed=1)
    assert project.verdicts == ["pass", "fail", "pass", "pass"]
    assert project.measurement["probe_set"]["synthetic"]
