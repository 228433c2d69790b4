"""Quantizer codes and short hashes are measured, and their defects are still found."""

import zlib

import numpy as np
import pytest
import toys
from gate_helpers import create_engine, evaluate_gate, get_failed_checks
from numpy_network import embed_images

from pytest_leakage.metrics.data_checks import check_embeddings
from pytest_leakage.stats.group_index import EmbeddingGroupIndex


def quantize_vectors(vectors, training, byte_count):
    """Return product-quantizer codes, with the rows of `training` as centroids."""
    parts = zip(np.split(vectors, byte_count, 1), np.split(training, byte_count, 1), strict=True)
    codes = [((a[:, None] - b) ** 2).sum(axis=2).argmin(axis=1) for a, b in parts]
    return np.column_stack(codes).astype(np.uint8)


def list_failed_data_checks(embeddings):
    checks = check_embeddings(EmbeddingGroupIndex(embeddings, "race"), uses_vectors=True, seed=0)
    return [check.name for check in checks if check.status == "failed"]


def embed_sensitively(images):
    """Like a deep network, move by a third of the distance between items for a 3% blend."""
    return np.sin(25 * embed_images(images))


@pytest.mark.parametrize("byte_count", [8, 16])
def test_product_quantizing_embedder_passes_the_model_checks(byte_count):
    training = embed_sensitively([toys.generate_image(seed) for seed in range(100, 356)])
    embeddings = create_engine().embed(
        toys.generate_probe_set(),
        lambda images: quantize_vectors(embed_sensitively(images), training, byte_count),
    )
    assert not get_failed_checks(embeddings)


def test_one_code_that_changes_with_the_batch_passes_the_model_checks():
    def embed_codes(images):
        codes = np.rint(embed_images(images)[:, :16] * 8)
        codes[0, 0] = 255  # as rounding noise at the boundary between two centroids would
        return codes

    assert not get_failed_checks(create_engine().embed(toys.generate_probe_set(), embed_codes))


@pytest.mark.parametrize("byte_count", [2, 8, 16])
def test_codes_that_ignore_the_image_content_are_not_responsive(byte_count):
    def embed_random_codes(images):
        seeds = [zlib.crc32(image.tobytes()) for image in images]
        return [np.random.default_rng(seed).integers(256, size=byte_count) for seed in seeds]

    embeddings = create_engine().embed(toys.generate_probe_set(), embed_random_codes)
    assert get_failed_checks(embeddings) == {"responsive"}


@pytest.mark.parametrize(
    "encode",
    [
        lambda vectors: quantize_vectors(vectors, toys.generate_vectors(128, 64, seed=1)[0], 16),
        lambda vectors: np.packbits(vectors > 0, axis=1),
        lambda vectors: np.packbits(vectors > 0, axis=1).view(np.int8),
    ],
    ids=["product quantizer", "packed bits", "signed packed bits"],
)
def test_row_order_of_codes_fails_only_if_they_are_shuffled(encode):
    source = toys.generate_identity_embeddings((1.2, 1.2), images=4, dimensions=64)
    codes, groups = encode(source.vectors), np.arange(800) // 400
    shuffled = np.random.default_rng(0).permutation(codes)
    for vectors, expected in ((codes, []), (shuffled, ["row_order"])):
        embeddings = toys.create_embeddings(vectors, groups, identity=source.identity)
        assert list_failed_data_checks(embeddings) == expected


@pytest.mark.parametrize("encode", [np.asarray, lambda bits: np.packbits(bits, axis=1)])
@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (3, "fail")])
def test_short_hash_with_chance_collisions_is_measured(encode, shift, verdict):
    vectors, groups = toys.generate_vectors(500, dimensions=6, shift=shift)
    hashes = toys.create_embeddings(encode(vectors > 0), groups)
    assert evaluate_gate(hashes, auc=0.65).verdict == verdict


def test_fallback_value_among_short_hashes_fails_distinct():
    vectors, groups = toys.generate_vectors(500, dimensions=6)
    vectors[:150] = 0
    assert list_failed_data_checks(toys.create_embeddings(vectors > 0, groups)) == ["distinct"]


@pytest.mark.parametrize(
    "vectors",
    [
        np.tile(toys.generate_vectors(15, dimensions=4)[0], (20, 1)),
        np.tile(toys.generate_vectors(15, dimensions=256)[0] > 0, (20, 1)),
        toys.generate_vectors(dimensions=64)[0] + np.repeat([0, 9, -9], [3, 30, 31]) > 0,
    ],
    ids=["repeated floats", "repeated long hashes", "hash of collapsed vectors"],
)
def test_few_distinct_vectors_that_are_not_short_codes_fail_distinct(vectors):
    embeddings = toys.create_embeddings(vectors, np.arange(600) // 300)
    assert list_failed_data_checks(embeddings) == ["distinct"]
