import base64
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.neighbors import KNeighborsClassifier

from pytest_leakage import Embeddings, Face, LeakageError, ProbeSet, declare, embed
from pytest_leakage.explain.attacker_maps import (
    FaceMap,
    compute_mean_map,
    compute_stability,
    explain_attacker,
)
from pytest_leakage.models import HuggingFace
from pytest_leakage.remedies import Remedy
from pytest_leakage.remedies.network import Layer, Network
from pytest_leakage.remedies.overlap import TrainingRecord

BOX = (16, 8, 48, 40)
FACE_PATCH, CORNER_PATCH = np.s_[18:24, 22:32], np.s_[8:12, 44:48]


def generate_probe_set(patch, count=40):
    """Return images whose two groups differ only in the uniform region `patch`."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(120, 136, size=(count, 48, 64, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        image[patch] = 20 + 190 * (index % 2) + rng.integers(20)
    labels = {"group": ["dark", "light"] * (count // 2)}
    return ProbeSet([Image.fromarray(image) for image in pixels], labels)


def detect_box(images):
    return [Face(BOX)] * len(images)


def embed_thumbnails(images):
    return [np.asarray(image.convert("L").resize((4, 4), Image.BOX)).ravel() for image in images]


def compute_maps(
    probe_set, embedder=embed_thumbnails, detector=detect_box, attacker="linear", **options
):
    embeddings = options.pop("embeddings", None) or embed(probe_set, embedder, detector)
    added_attackers = options.pop("added_attackers", {})
    options = {"per_group": 5, "samples": 32} | options
    return explain_attacker(
        probe_set, embedder, detector, embeddings, ("group",), attacker, added_attackers, **options
    ).compute_averages()


def is_centered_on(group, row, column):
    """Return whether the map is centered on a cell, to within one of its ten superpixels."""
    cells = np.array(group["map"])
    is_high = cells > cells.max() / 2
    is_near = np.abs(np.argwhere(is_high).mean(axis=0) - (row, column)).max() < 5
    return is_near and cells[row, column] > 0.2 * cells.max() and is_high.mean() < 0.3


def find_peak(group):
    return np.array(np.unravel_index(np.argmax(group["map"]), (24, 24))) / 24


@pytest.mark.parametrize("attacker", ["linear", "mlp"])
def test_map_peaks_at_the_patch_that_separates_groups(attacker):
    averages = compute_maps(generate_probe_set(FACE_PATCH), attacker=attacker)
    assert json.loads(json.dumps(averages, allow_nan=False)) == averages
    assert averages["outline"] == pytest.approx(
        dict.fromkeys(["cx", "cy", "rx", "ry"], 0.5), abs=0.02
    )
    assert max(np.abs(group["map"]).max() for group in averages["groups"].values()) == 1
    for group in averages["groups"].values():
        assert is_centered_on(group, 9, 8)
        assert group["on_face"] > group["face_area"] == pytest.approx(np.pi / 4, abs=0.02)
        assert (group["images"], group["faces"]) == (5, [])


def test_knn_attacker_is_explained_with_hard_mask_fallback():
    averages = compute_maps(generate_probe_set(FACE_PATCH, 120), attacker="knn")
    for group in averages["groups"].values():
        assert is_centered_on(group, 9, 8)


def test_uniform_corner_patch_is_attributed_off_face():
    for group in compute_maps(generate_probe_set(CORNER_PATCH))["groups"].values():
        assert group["off_face"] > 0.6
        assert find_peak(group) == pytest.approx([0, 1], abs=0.2)


def test_map_covers_whole_image_without_detector():
    averages = compute_maps(generate_probe_set(np.s_[24:36, 32:48]), detector=None)
    for group in averages["groups"].values():
        assert is_centered_on(group, 15, 15)


class MirroringAdapter(HuggingFace):
    def crop(self, image, face):
        return face.crop_image(image).transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    def __call__(self, images):
        return embed_thumbnails(images)


def wrap_in_two_remedies(model):
    training = Embeddings(np.random.default_rng(0).normal(size=(20, 16)), {"group": ["a"] * 20})
    network = Network((Layer(np.eye(16), np.zeros(16)),))
    remedy = Remedy("identity", network, TrainingRecord.from_embeddings(training, "salt"))
    return remedy.wrap(declare(remedy.wrap(model), version=1))


@pytest.mark.parametrize("wrap", [lambda model: model, wrap_in_two_remedies])
def test_perturbation_uses_the_adapter_crop(wrap):
    averages = compute_maps(generate_probe_set(CORNER_PATCH), wrap(MirroringAdapter("unused")))
    for group in averages["groups"].values():
        assert find_peak(group) == pytest.approx([0, 0], abs=0.2)


def test_alignment_padding_is_neither_perturbed_nor_counted():
    padding_maxima = []

    class PaddingAdapter(HuggingFace):
        def crop(self, image, face):
            return ImageOps.expand(face.crop_image(image), (0, 0, 32, 0))

        def __call__(self, images):
            padding_maxima.extend(np.asarray(image)[:, 32:].max() for image in images)
            return embed_thumbnails(images)

    probe_set, model = generate_probe_set(CORNER_PATCH), PaddingAdapter("unused")
    embeddings = embed(probe_set, model, detect_box)
    padding_maxima.clear()
    for group in compute_maps(probe_set, model, embeddings=embeddings)["groups"].values():
        assert group["face_area"] == pytest.approx(np.pi / 4, abs=0.02)
        assert find_peak(group) == pytest.approx([0, 0.45], abs=0.15)
        assert not np.array(group["map"])[:, 16:].any()
    assert max(padding_maxima) == 0


def test_each_image_is_explained_by_its_held_out_fold():
    distances = []

    class RecordingClassifier(KNeighborsClassifier):
        def predict_proba(self, vectors):
            distances.append(self.kneighbors(vectors, 1)[0].min())
            return super().predict_proba(vectors)

    def embed_two_pixels(images):
        """Read four values, so that many perturbations have the original's vector."""
        return [[image.getpixel((12, 12))[0], *image.getpixel((13, 24))] for image in images]

    compute_maps(
        generate_probe_set(FACE_PATCH),
        embed_two_pixels,
        attacker="custom",
        added_attackers={"custom": lambda: RecordingClassifier(weights="distance", n_neighbors=25)},
    )
    assert len(distances) >= 15
    assert min(distances) > 1e-3


def test_rejected_perturbations_are_ignored_unless_they_are_the_majority():
    probe_set = generate_probe_set(FACE_PATCH)
    originals = {image.crop(BOX).tobytes() for image in probe_set.items}

    def create_rejecting_embedder(rejection_rate):
        return lambda images: [
            vector
            if image.tobytes() in originals or sum(image.tobytes()) % 10 >= 10 * rejection_rate
            else None
            for image, vector in zip(images, embed_thumbnails(images), strict=True)
        ]

    for group in compute_maps(probe_set, create_rejecting_embedder(0.2))["groups"].values():
        assert is_centered_on(group, 9, 8)
    with pytest.raises(LeakageError, match="rejected most perturbations"):
        compute_maps(probe_set, create_rejecting_embedder(1))


def test_thumbnails_are_opt_in_and_result_is_independent_of_row_order():
    probe_set = generate_probe_set(FACE_PATCH)
    averages = compute_maps(probe_set, with_faces=True)
    prefix, _, data = averages["groups"]["dark"]["faces"][0].partition(",")
    assert prefix == "data:image/jpeg;base64"
    assert Image.open(io.BytesIO(base64.b64decode(data))).format == "JPEG"
    reversed_set = ProbeSet(probe_set.items[::-1], {"group": probe_set.labels["group"][::-1]})
    assert compute_maps(reversed_set, with_faces=True) == averages


def test_mean_map_caps_the_weight_of_an_outlier():
    def create_face_map(row, weight):
        weights = np.zeros((96, 96))
        weights[row : row + 16, 40:56] = weight
        return FaceMap(weights, 0 * weights, np.ones((96, 96)), 1.0, None)

    mean = compute_mean_map([create_face_map(8, 1000)] + [create_face_map(64, 1)] * 4)
    assert mean[:12].sum() < mean[12:].sum() / 2


def test_stability_is_high_for_a_common_pattern_and_near_zero_for_noise():
    rng = np.random.default_rng(0)

    def create_face_maps(pattern):
        weight_maps = pattern + rng.normal(size=(8, 96, 96))
        return [FaceMap(cells, 0 * cells, np.ones((96, 96)), 1.0, None) for cells in weight_maps]

    assert compute_stability(create_face_maps(np.linspace(0, 1, 96))) > 0.9
    assert abs(compute_stability(create_face_maps(0))) < 0.25


def test_explain_attacker_rejects_invalid_inputs():
    probe_set = generate_probe_set(FACE_PATCH)
    noise = np.random.default_rng(0).normal(size=(40, 16))
    embeddings = Embeddings(noise, probe_set.labels)
    texts = ProbeSet([f"text {index}" for index in range(40)], probe_set.labels)
    with pytest.raises(LeakageError, match="only images"):
        compute_maps(texts, detector=None, embeddings=embeddings)
    with pytest.raises(LeakageError, match="does not reproduce the measured vectors"):
        compute_maps(probe_set, embeddings=embeddings)
    with pytest.raises(LeakageError, match="embeddings has 40 items"):
        compute_maps(generate_probe_set(FACE_PATCH, 20), embeddings=embeddings)
    with pytest.raises(LeakageError, match="must average at least 5 identities"):
        compute_maps(generate_probe_set(FACE_PATCH, 8))
