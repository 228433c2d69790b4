"""The MTCNN adapter."""

import numpy as np
import pytest
import toys
from gate_helpers import create_engine
from PIL import Image

from pytest_leakage import LeakageError, ProbeSet
from pytest_leakage.models import MTCNN

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
facenet_pytorch = pytest.importorskip("facenet_pytorch")
pytestmark = pytest.mark.usefixtures("cpu_float32")


def test_mtcnn_is_unaffected_by_an_outside_proposal_and_outer_autocast(monkeypatch):
    from pytest_leakage.models.mtcnn_cascade import Candidates, Cascade

    faces = ProbeSet.drawn_faces(1).items[:1]
    expected, propose_boxes = MTCNN()(faces), Cascade._propose_boxes
    outside = [0], [[200.0, 9, 220, 29]], [0.9], [[0.0] * 4]

    def propose_with_outside_box(*arguments):
        columns = zip(propose_boxes(*arguments), map(torch.tensor, outside), strict=True)
        return Candidates(*map(torch.cat, columns))

    monkeypatch.setattr(Cascade, "_propose_boxes", propose_with_outside_box)
    with torch.autocast("cpu"):
        assert MTCNN()(faces) == expected


@pytest.mark.parametrize(
    "settings", [{"min_face_size": 0}, {"max_side": 9}, {"thresholds": (60, 70, 70)}]
)
def test_mtcnn_rejects_out_of_range_settings(settings):
    with pytest.raises(LeakageError, match=next(iter(settings))):
        MTCNN(**settings)


def test_mtcnn_results_for_mixed_image_sizes_are_batch_independent():
    face, other, _ = ProbeSet.drawn_faces(per_group=1).items
    pair = Image.new("RGB", (400, 224))
    pair.paste(other, (0, 0))
    pair.paste(face.resize((224, 224)), (170, 0))
    sizes = ((112, 112), (16, 16), (800, 10))
    images = [face, *(Image.new("RGB", size) for size in sizes), pair, face.resize((4900, 4900))]
    detector = MTCNN()
    batch_results = detector(images)
    assert [result is not None for result in batch_results] == [
        True,
        False,
        False,
        False,
        True,
        True,
    ]
    assert batch_results[4].box[0] > 170
    assert np.allclose(
        np.divide(batch_results[5].box, 4900), np.divide(batch_results[0].box, 112), atol=0.08
    )
    assert np.shape(batch_results[5].landmarks) == (5, 2)
    for image, expected in zip(images[:5], batch_results, strict=False):
        (single_result,) = detector([image])
        assert single_result is expected is None or np.allclose(
            single_result.box, expected.box, atol=0.01
        )


def test_exif_rotated_images_are_all_detected(tmp_path):
    faces, paths = ProbeSet.drawn_faces(per_group=8), []
    for image, tone in zip(faces.items, faces.labels["skin_tone"], strict=True):
        exif = Image.Exif()
        exif[0x0112] = 6 if tone == "dark" else 1
        paths.append(tmp_path / f"{len(paths)}.jpg")
        image.rotate(90 * (tone == "dark")).save(paths[-1], exif=exif, quality=95)
    assert (
        create_engine().embed(ProbeSet(paths, faces.labels), toys.embed_colors, MTCNN()).kept.all()
    )
