"""`held_out` recognises a training image that was saved again or resized, and no other image."""

import io

import numpy as np
import pytest
import toys
from gate_helpers import create_engine, get_failed_checks
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from pytest_leakage import Embeddings, ProbeSet, declare
from pytest_leakage.pipeline.cache import Store
from pytest_leakage.pipeline.image_signature import compute_image_signature
from pytest_leakage.remedies import fit_leace, load
from pytest_leakage.remedies.near_duplicates import (
    UNRELIABLE_BIT_COUNT,
    compute_vector_signatures,
    hash_signatures,
    match_signatures,
)

SALT = "00" * 16


def encode_image(image, format_name, **options):
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return Image.open(buffer)


ALTERATIONS = {
    "png": lambda image: encode_image(image, "PNG"),
    "jpeg 95": lambda image: encode_image(image, "JPEG", quality=95),
    "jpeg 50": lambda image: encode_image(image, "JPEG", quality=50),
    "webp": lambda image: encode_image(image, "WEBP"),
    "enlarged": lambda image: image.resize((256, 300)),
    "reduced": lambda image: encode_image(ImageOps.scale(image, 0.6), "JPEG"),
    "grey": ImageOps.grayscale,
    "mirrored": ImageOps.mirror,
}


def embed_with_other_scale(images):
    """Return vectors that differ from the training vectors, so that only the images can match."""
    return 2 * toys.embed_colors(images)


def embed_items(items, embedder=toys.embed_colors, identity=None, store=None):
    probe_set = ProbeSet(items, {"race": np.arange(len(items)) % 2}, identity)
    return create_engine(store).embed(probe_set, embedder)


def create_embeddings(vectors):
    return toys.create_embeddings(vectors, np.arange(len(vectors)) % 2)


def count_matches(remedy, embeddings):
    return remedy.record.check_held_out(embeddings, remedy.name)[1].sum()


@pytest.fixture(scope="module")
def faces():
    items = ProbeSet.drawn_faces(60).items
    return list(items[::2]), list(items[1::2])


@pytest.fixture(scope="module")
def remedy(faces, tmp_path_factory):
    path = tmp_path_factory.mktemp("remedy") / "remedy.npz"
    fit_leace(embed_items(faces[0])).save(path)
    return load(path)


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_one_altered_training_image_fails_held_out(faces, remedy, alteration):
    training, probe = faces
    copy = ALTERATIONS[alteration](training[5])
    embeddings = embed_items([*probe[:9], copy], remedy.wrap(embed_with_other_scale))
    assert get_failed_checks(embeddings) == {"held_out"}
    assert "fitted on 1 item of this probe set" in embeddings.provenance.checks[-1].detail


def test_small_copies_match_in_either_direction(faces, remedy):
    small = [image.resize((56, 56), Image.Resampling.BILINEAR) for image in faces[0]]
    assert count_matches(remedy, embed_items(small, embed_with_other_scale)) >= 87
    originals = embed_items(faces[0], embed_with_other_scale)
    assert count_matches(fit_leace(embed_items(small)), originals) >= 87


def test_other_drawn_faces_pass(faces, remedy):
    assert not get_failed_checks(embed_items(faces[1], remedy.wrap(toys.embed_colors)))


def test_real_copies_match_and_other_real_faces_do_not(face_data):
    paths = [face_data / f"fairface/train/{number}.jpg" for number in range(1, 401)]
    remedy = fit_leace(embed_items(paths[:200]))
    assert count_matches(remedy, embed_items(paths[200:])) == 0
    copies = [ALTERATIONS[name](Image.open(path)) for name in ALTERATIONS for path in paths[:10]]
    assert count_matches(remedy, embed_items(copies, embed_with_other_scale)) == len(copies)


def test_copy_is_found_in_arrays_and_through_a_direct_call(faces, remedy):
    def embed_arrays(arrays):
        return remedy(toys.embed_colors(map(Image.fromarray, arrays)))

    images = [*faces[1][:9], faces[0][0].resize((90, 90))]
    assert get_failed_checks(embed_items(list(map(np.asarray, images)), embed_arrays)) == {
        "held_out"
    }


def test_signatures_are_cached_and_an_evicted_one_is_recomputed(faces, tmp_path):
    embedder, store = declare(toys.embed_colors, version=1), Store(tmp_path)
    runs = [embed_items(faces[0][:10], embedder, store=store) for _ in range(2)]
    with store._open_transaction() as database:
        database.execute("DELETE FROM entries WHERE key LIKE 'signature:%'")
    runs.append(embed_items(faces[0][:10], embedder, store=store))
    assert [run.provenance.embedded_count for run in runs] == [10, 0, 10]
    expected = list(map(compute_image_signature, faces[0][:10]))
    assert all(np.array_equal(run.provenance.image_signatures, expected) for run in runs)


def test_gate_is_invalid_on_a_cold_and_a_warm_cache(project, faces, remedy):
    remedy.save(project.path / "remedy.npz")
    for index, image in enumerate([*faces[1][:29], faces[0][3].resize((150, 150))]):
        image.save(project.path / f"{index}.jpg")
    project.write_fixtures(
        "from pytest_leakage.remedies import load\nembed = lambda x: 2 * toys.embed_colors(x)",
        probe_set="ProbeSet([f'{n}.jpg' for n in range(30)], {'race': ['a', 'b'] * 15})",
        embedder="load('remedy.npz').wrap(declare(embed, version=1))",
    )
    project.write_gates("auc=0.99")
    for embedded_count in (30, 0):
        project.run().stdout.fnmatch_lines(["*held_out*saved again or resized: 29.*"])
        assert project.verdicts == ["invalid"]
        assert project.measurement["timings"]["items_embedded"] == embedded_count


@pytest.mark.parametrize(("contrast", "noise"), [(0, 0), (0, 10), (1, 3), (1, 10), (1, 30)])
def test_images_that_share_a_template_do_not_match(faces, contrast, noise):
    rng = np.random.default_rng(0)
    template = contrast * np.asarray(faces[0][0].resize((32, 32))) / 2
    pixels = (
        template + rng.uniform(30, 90, (200, 1, 1, 3)) + noise * rng.normal(size=(200, 32, 32, 3))
    )
    images = list(map(Image.fromarray, pixels.clip(0, 255).astype(np.uint8)))
    assert count_matches(fit_leace(embed_items(images[:100])), embed_items(images[100:])) == 0


def test_many_frames_of_one_identity_are_still_recognised(faces):
    frames = [encode_image(faces[0][0], "JPEG", quality=quality) for quality in range(80, 92)]
    training = embed_items([*frames, *faces[0][1:9]], identity=[0] * 12 + list(range(1, 9)))
    assert (
        count_matches(
            fit_leace(training), embed_items([faces[0][0], *faces[1][:3]], embed_with_other_scale)
        )
        == 1
    )


def test_stored_vectors_match_with_slight_noise(tmp_path):
    training, probe, noise = np.random.default_rng(0).normal(size=(3, 300, 64))
    fit_leace(create_embeddings(training + 50)).save(tmp_path / "remedy.npz")
    remedy = load(tmp_path / "remedy.npz")
    assert count_matches(remedy, create_embeddings(training + 50 + 0.04 * noise)) > 280
    assert count_matches(remedy, create_embeddings(probe + 50)) == 0


@pytest.mark.parametrize(
    "generate_vectors",
    [
        lambda rng: rng.standard_t(1.5, (3000, 256)),
        lambda rng: np.maximum(rng.normal(size=(3000, 256)) - 1.8, 0),
        lambda rng: np.tile(rng.normal(size=(30, 64)), (100, 1)) + rng.normal(0, 0.05, (3000, 64)),
        lambda rng: rng.normal(size=(3000, 6)) @ rng.normal(size=(6, 64)),
    ],
    ids=["heavy-tailed", "sparse", "clustered", "low-rank"],
)
def test_other_stored_vectors_do_not_match(generate_vectors):
    training, probe = np.split(generate_vectors(np.random.default_rng(0)), 2)
    assert count_matches(fit_leace(create_embeddings(training)), create_embeddings(probe)) == 0


@given(st.integers(0, 1000), st.sets(st.integers(0, UNRELIABLE_BIT_COUNT), max_size=6))
def test_signature_matches_if_only_unreliable_bits_differ(seed, flipped_ranks):
    signatures = np.random.default_rng(seed).uniform(-0.5, 0.5, (3, 128))
    hashes = hash_signatures(signatures[:2], np.arange(2), SALT)
    signatures[1, np.argsort(np.abs(signatures[1]))[list(flipped_ranks)]] *= -1
    expected = [True, UNRELIABLE_BIT_COUNT not in flipped_ranks, False]
    assert match_signatures(signatures, hashes, SALT).tolist() == expected


def test_saved_file_gains_only_a_salted_hash_per_image_and_vector(faces, tmp_path):
    training = embed_items(faces[0], lambda images: [np.ravel(x.resize((8, 8))) for x in images])
    hashes = []
    for vectors in (training.vectors, 2 * training.vectors):
        embeddings = Embeddings(vectors, training.labels, provenance=training.provenance)
        fit_leace(embeddings).save(tmp_path / "remedy.npz")
        with np.load(tmp_path / "remedy.npz") as arrays:
            assert arrays.files[-2:] == ["image_hashes", "vector_hashes"]
            assert (
                arrays["image_hashes"].nbytes == 8 * len(training) >= arrays["vector_hashes"].nbytes
            )
            hashes.append(set(arrays["image_hashes"]))
    assert hashes[0].isdisjoint(hashes[1])


def test_hashes_equal_those_in_saved_remedies():
    pixels = (np.arange(64 * 64).reshape(64, 64) ** 2 % 251).astype(np.uint8)
    vector_signatures = compute_vector_signatures(np.sin(np.arange(64.0))[None], 1, SALT)
    signatures = np.vstack([compute_image_signature(pixels), vector_signatures])
    assert hash_signatures(signatures, np.arange(2), SALT).tolist() == [
        -5408052896746088199,
        6890468993935596477,
    ]
