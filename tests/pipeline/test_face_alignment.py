"""The results count the faces that were aligned, and notices report how an embedder was used."""

import numpy as np
import pytest
import toys
from gate_helpers import RecordingObserver, create_engine

from pytest_leakage import Face, declare, embed
from pytest_leakage.models import ONNX, ArcFace
from pytest_leakage.remedies import fit_leace

face_align = pytest.importorskip("insightface.utils.face_align")
onnx_models = pytest.importorskip("onnx_models")

LANDMARKS = face_align.arcface_dst * 24 / 112


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return onnx_models.save_channel_means(tmp_path_factory.mktemp("model") / "means.onnx")


def get_counts(embeddings):
    settings = embeddings.provenance.embedder.settings
    return settings["aligned_faces"], settings["unaligned_faces"]


@pytest.mark.parametrize(
    ("other_face", "expected_counts"),
    [
        (Face((0, 0, 24, 24)), (3, 5)),
        (Face((0, 0, 24, 24), np.ones((68, 2))), (3, 5)),
        (Face((0, 0, 24, 24), LANDMARKS), (8, 0)),
        (None, (3, 0)),
    ],
)
def test_only_kept_faces_with_five_landmarks_are_aligned(model_path, other_face, expected_counts):
    faces, observer = toys.generate_probe_set(4), RecordingObserver()

    def detect(images):
        face = Face((0, 0, 24, 24), LANDMARKS)
        selected = [image.tobytes() for image in faces.items[:3]]
        return [face if image.tobytes() in selected else other_face for image in images]

    embeddings = create_engine(observer=observer).embed(faces, ArcFace(model_path), detect)
    assert get_counts(embeddings) == expected_counts
    notices = [message for message in observer.messages if "faces were aligned" in message]
    assert len(notices) == bool(expected_counts[1])


def test_insightface_keypoints_are_used_through_declare_and_a_remedy(model_path):
    from insightface.app.common import Face as InsightFace

    def detect(images):
        return [[InsightFace(bbox=np.array([0, 0, 24, 24]), kps=LANDMARKS)] for _ in images]

    embedder = declare(declare(ArcFace(model_path), version=1), version=2)
    remedy = fit_leace(toys.generate_embeddings(dimensions=3))
    assert get_counts(embed(toys.generate_probe_set(4), remedy.wrap(embedder), detect)) == (8, 0)


def test_embed_reports_unaligned_faces_only_for_an_embedder_that_aligns(model_path, capsys):
    faces = toys.generate_probe_set(4)
    assert (
        embed(faces, toys.embed_colors, toys.detect_whole_image).provenance.embedder.settings == {}
    )
    assert not capsys.readouterr().out
    assert get_counts(embed(faces, ArcFace(model_path))) == (0, 8)
    assert "because no detector is set" in capsys.readouterr().out


def test_terminal_reports_unaligned_faces_on_a_cached_rerun_and_under_xdist(project, model_path):
    project.write_fixtures(
        "from pytest_leakage.models import ArcFace",
        probe_set="toys.generate_probe_set()",
        embedder=f"ArcFace({str(model_path)!r})",
        detector="declare(toys.detect_whole_image, version=1)",
    )
    project.write_gates("auc=0.6")
    for options, embedded_count in (((), 40), ((), 0), (("-n1",), 0)):
        output = project.run(*options).stdout.str()
        assert output.count("0 of 40 faces were aligned for ArcFace means") == 1
        assert project.measurement["timings"]["items_embedded"] == embedded_count
        assert project.measurement["model"]["settings"]["unaligned_faces"] == 40


def test_onnx_counts_aligned_faces_only_if_it_aligns(model_path):
    faces = toys.generate_probe_set(4)

    def detect(images):
        return [Face((0, 0, 24, 24), LANDMARKS)] * len(images)

    assert get_counts(embed(faces, ONNX(model_path), detect)) == (8, 0)
    settings = embed(faces, ONNX(model_path, align=False), detect).provenance.embedder.settings
    assert "aligned_faces" not in settings


def test_results_name_a_detector_that_is_not_the_packs_own_and_assumed_scaling(project):
    onnx_models.save_scrfd(project.path / "pack/detector.onnx")
    onnx_models.save_pooling_embedder(project.path / "pack/model.onnx")
    onnx_models.save_yunet(project.path / "yunet.onnx")
    for index in range(8):
        image = toys.generate_image(index).resize((128, 128)).convert("L").convert("RGB")
        image.paste("red", (48, 48, 80, 80))
        (directory := project.path / "faces" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{index}.png")
    project.write_gates("keep_rate_gap=0.5")
    for detector, embedder, expected_notices in (
        ("scrfd:pack", "arcface:pack", []),
        ("yunet:yunet.onnx", "arcface:pack", ["but the detector is YuNet yunet"]),
        ("yunet:yunet.onnx", "onnx:pack/model.onnx", ["received RGB pixels from -1 to 1"]),
    ):
        project.write_settings(probe_set="faces", detector=detector, embedder=embedder)
        output, notices = project.run().stdout.str(), project.results["notices"]
        assert project.measurement["model"]["settings"]["aligned_faces"] == 8
        assert len(notices) == len(expected_notices)
        assert all(text in notices[0] and text in output for text in expected_notices)
