"""The model checks fail for defective models, and pass for correct ones."""

import zlib

import numpy as np
import pytest
import toys
from gate_helpers import create_engine, evaluate_gate, get_check_statuses, get_failed_checks
from PIL import Image, ImageOps

from pytest_leakage import Face, LeakageError, ProbeSet, declare

rng = np.random.default_rng(0)


def run_pipeline(embedder, probe_set=None, detector=None):
    return create_engine().embed(probe_set or toys.generate_probe_set(), embedder, detector)


def embed_content_hash(images):
    return [
        np.random.default_rng(zlib.crc32(image.tobytes())).standard_normal(32) for image in images
    ]


def embed_with_batch_normalization(images):
    vectors = toys.embed_colors(images)
    return (vectors - vectors.mean(axis=0)) / (vectors.std(axis=0) + 1e-3)


@pytest.mark.parametrize(
    ("embedder", "check"),
    [
        (lambda images: rng.standard_normal((len(images), 32)), "repeatable"),
        (
            lambda images: toys.embed_colors(images) * (rng.random((len(images), 12)) > 0.1),
            "repeatable",
        ),
        (embed_content_hash, "responsive"),
        (lambda images: np.ones((len(images), 8)), "responsive"),
        (lambda images: np.eye(16)[: len(images)], "batch_independent"),
        (lambda images: toys.embed_colors(images)[::-1], "batch_independent"),
        (lambda images: sorted(toys.embed_colors(images).tolist()), "batch_independent"),
        (lambda images: toys.embed_colors(images[:1] * len(images)), "batch_independent"),
        (embed_with_batch_normalization, "batch_independent"),
    ],
)
def test_defective_embedder_fails_its_check_and_invalidates_the_gate(embedder, check):
    embeddings = run_pipeline(embedder)
    assert check in get_failed_checks(embeddings)
    assert evaluate_gate(embeddings, auc=0.99).verdict == "invalid"


def test_detector_with_reversed_output_fails_batch_independence():
    def detect_faces(images):
        corners = [image.getpixel((0, 0))[1] % 12 for image in images]
        return [Face((corner, 0, corner + 12, 24)) for corner in corners]

    assert not get_failed_checks(run_pipeline(toys.embed_colors, detector=detect_faces))
    assert get_failed_checks(
        run_pipeline(toys.embed_colors, detector=lambda images: detect_faces(images)[::-1])
    ) == {"batch_independent"}


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: ImageOps.expand(image, 30, "white"),
        lambda image: ImageOps.expand(image, 30, "black"),
        lambda image: image.point(lambda value: value // 12),
        lambda image: image.convert("L"),
    ],
    ids=["on white", "black borders", "very dark", "greyscale"],
)
def test_checks_pass_for_padded_dark_and_greyscale_images(transform):
    faces = toys.generate_probe_set()

    def embed_pixels(images):
        return [np.asarray(image, dtype=float).ravel()[::11] for image in images]

    embeddings = run_pipeline(embed_pixels, ProbeSet(map(transform, faces.items), faces.labels))
    assert get_check_statuses(embeddings) == {
        "repeatable": "passed",
        "batch_independent": "passed",
        "responsive": "passed",
        "input_range": "unchecked",
        "dispersed": "passed",
    }


def test_low_dimensional_embedder_without_leakage_passes():
    weights = np.random.default_rng(1).standard_normal((9, 8)) / 200
    embeddings = run_pipeline(
        lambda images: np.tanh((toys.embed_green_channel(images) - 110.0) @ weights),
        toys.generate_probe_set(200),
    )
    assert evaluate_gate(embeddings, auc=0.65).verdict == "pass"


def test_text_embedder_is_checked_for_repeatability_but_not_responsiveness():
    words = rng.integers(97, 120, (400, 30)) + np.arange(400)[:, None] // 200 * 3
    texts = ProbeSet(["".join(map(chr, row)) for row in words], {"race": np.arange(400) // 200})
    embeddings = run_pipeline(
        lambda batch: [[text.count(letter) for letter in "abcdefxyz"] for text in batch], texts
    )
    assert (
        get_check_statuses(embeddings)["repeatable"],
        get_check_statuses(embeddings)["responsive"],
    ) == (
        "passed",
        "unchecked",
    )
    assert evaluate_gate(embeddings, auc=0.65).verdict == "fail"
    assert "repeatable" in get_failed_checks(
        run_pipeline(lambda batch: rng.random((len(batch), 4)), texts)
    )


def test_audio_paths_are_passed_to_the_embedder_unchanged(tmp_path):
    paths = [tmp_path / f"{index}.wav" for index in range(12)]
    for index, path in enumerate(paths):
        path.write_bytes(bytes([index, index * 2]))
    clips = ProbeSet(paths, {"accent": list("ab" * 6)})
    vectors = run_pipeline(lambda batch: [list(path.read_bytes()) for path in batch], clips).vectors
    assert vectors[:, 0].tolist() == list(range(12))


@pytest.mark.parametrize(
    ("embedder", "message"),
    [
        (lambda images: toys.embed_colors(images)[1:], "returned 15 results for 16 items"),
        (lambda images: {"vectors": toys.embed_colors(images)}, "not a dict"),
        (lambda images: None, "not a NoneType"),
        (lambda images: np.zeros((len(images), 5, 7)), r"shape \(5, 7\)"),
        (lambda images: [np.ones(n + 1) for n in range(len(images))], "one length"),
        (lambda images: np.zeros((len(images), 100_000)), "exceed the maximum"),
        ("a name", "must be a function"),
    ],
)
def test_malformed_embedder_output_raises_a_specific_error(embedder, message):
    with pytest.raises(LeakageError, match=message):
        run_pipeline(embedder)


@pytest.mark.parametrize(
    ("box", "message"),
    [((0.1, 0.1, 0.9, 0.9), "not as fractions"), ((10, 10, 5, 5), "left, top, right, bottom")],
)
def test_malformed_box_raises_a_specific_error(box, message):
    with pytest.raises(LeakageError, match=message):
        run_pipeline(toys.embed_colors, detector=lambda images: [Face(box)] * len(images))


@pytest.mark.parametrize("role", ["embedder", "detector"])
def test_model_exception_raises_an_error_that_names_the_file_privately(tmp_path, role):
    faces = ProbeSet.from_table(toys.write_faces(tmp_path))
    models = {"embedder": toys.embed_colors, "detector": toys.detect_whole_image}
    correct_model = models[role]

    def raise_on_one_image(images):
        if any(image.tobytes() == toys.generate_image(5).tobytes() for image in images):
            raise RuntimeError("out of memory")
        return correct_model(images)

    with pytest.raises(LeakageError, match=r"on \S+person_5.png\n.*out of memory") as raised:
        run_pipeline(probe_set=faces, **models | {role: raise_on_one_image})
    assert "person_5" not in raised.value.public


def test_model_exception_omits_the_name_attribute_of_a_callable():
    class FailingEmbedder:
        name = "/home/alice/weights.pt"

        def __call__(self, images):
            raise RuntimeError

    with pytest.raises(LeakageError, match="the embedder FailingEmbedder raised RuntimeError"):
        run_pipeline(FailingEmbedder())


def test_crop_is_clipped_to_the_image():
    def embed_size_and_corner(images):
        return [[*image.size, *image.getpixel((0, 0))] for image in images]

    vectors = run_pipeline(
        embed_size_and_corner, detector=lambda images: [Face((-5, 4, 10, 99))] * len(images)
    ).vectors
    assert vectors[0].tolist() == [10, 20, *toys.generate_image(0).getpixel((0, 4))]


def test_vectors_stay_aligned_with_the_kept_mask():
    faces = toys.generate_probe_set()
    is_bright = [image.getpixel((0, 0))[1] > 70 for image in faces.items]

    def embed_bright_images(images):
        rows = zip(images, toys.embed_colors(images), strict=True)
        return [vector if image.getpixel((0, 0))[1] > 70 else None for image, vector in rows]

    embeddings = run_pipeline(embed_bright_images, faces)
    assert embeddings.kept.tolist() == is_bright != [True] * 40
    assert np.allclose(embeddings.vectors, toys.embed_colors(faces.items)[is_bright])


def test_keep_rate_limit_requires_can_reject():
    faces = toys.generate_probe_set(100)
    with pytest.raises(LeakageError, match="can_reject"):
        evaluate_gate(run_pipeline(toys.embed_colors, faces), keep_rate_gap=0.05)
    assert (
        evaluate_gate(
            run_pipeline(declare(toys.embed_colors, can_reject=True), faces), keep_rate_gap=0.05
        ).verdict
        == "pass"
    )


def test_metrics_do_not_depend_on_row_order_or_duplicates():
    faces = toys.generate_probe_set(60, tint=15)
    order = [*np.random.default_rng(0).permutation(120), *range(50)]
    shuffled = ProbeSet(
        [faces.items[i] for i in order], {"race": [faces.labels["race"][i] for i in order]}
    )
    first, second = (
        evaluate_gate(run_pipeline(toys.embed_colors, probe_set), auc=0.55)
        for probe_set in (faces, shuffled)
    )
    assert (first.estimate, first.high) == (second.estimate, second.high)


def test_batch_size_is_limited_by_pixel_count():
    images = [Image.new("L", (4000, 3000), grey_level) for grey_level in range(6)]
    batch_sizes = []

    def embed_first_pixel(images):
        batch_sizes.append(len(images))
        return [image.getpixel((0, 0)) for image in images]

    run_pipeline(embed_first_pixel, ProbeSet(images, {"race": list("ab" * 3)}))
    assert batch_sizes[:3] == [2, 2, 2]
