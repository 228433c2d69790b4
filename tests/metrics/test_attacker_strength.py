"""The attackers against reference classifiers, on codes and other leaks that a rotation alters."""

from functools import cache

import numpy as np
import pytest
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances_argmin
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.preprocessing import OneHotEncoder
from toys import create_embeddings, generate_vectors, rotate_vectors

from pytest_leakage.attackers.binning import ColumnBinner
from pytest_leakage.attackers.cross_fitting import (
    BUILT_IN_ATTACKERS,
    FittedAttackers,
    cross_fit_attackers,
)
from pytest_leakage.stats.sample import Sample

MAX_DEFICIT = 0.03
NAMES = ["quadratic", "additive"]
BYTE_CONVERSIONS = {
    "uint8": lambda codes: codes,
    "int8": lambda codes: codes.view(np.int8),
    "uint16": lambda codes: codes.view(np.uint16),
    "int32": lambda codes: codes.view(np.int32),
    "offset": lambda codes: codes - 128.0,
    "scaled": lambda codes: codes / 255,
    "scaled in float16": lambda codes: (codes / 127.5 - 1).astype(np.float16),
    "standardized": lambda codes: (codes - codes.mean(axis=0)) / codes.std(axis=0),
    "mixed": lambda codes: np.hstack([np.random.default_rng(1).random((len(codes), 16)), codes]),
}


def create_sample(vectors, groups, identity_ids=None):
    identity_ids = np.arange(len(groups)) if identity_ids is None else identity_ids
    stored = create_embeddings(vectors, groups).vectors
    return Sample(stored, groups, identity_ids, groups.max() + 1)


def cross_fit(name, vectors, groups, identity_ids=None):
    return cross_fit_attackers(create_sample(vectors, groups, identity_ids), [name], {}, seed=0)[0]


def compute_reference_auc(classifier, inputs, groups, folds):
    splits = PredefinedSplit(folds)
    return cross_val_score(classifier, inputs, groups, scoring="roc_auc", cv=splits).mean()


def quantize_product(vectors, code_count, centroid_count):
    rng = np.random.default_rng(2)
    return np.column_stack(
        [
            pairwise_distances_argmin(part, rng.standard_normal((centroid_count, part.shape[1])))
            for part in np.split(vectors, code_count, axis=1)
        ]
    )


@cache
def generate_leaky_vectors(dimensions, shift=2.5):
    vectors, groups = generate_vectors(600, dimensions, shift=shift)
    return rotate_vectors(vectors), groups


@pytest.mark.parametrize(
    ("code_count", "centroid_count", "scale"),
    [(8, 256, 1), (16, 256, 1), (32, 256, 1), (32, 16, 1), (16, 64, 1 / 255), (16, 1024, 1)],
)
def test_product_codes_are_read_as_well_as_by_one_hot_regression(code_count, centroid_count, scale):
    vectors, groups = generate_leaky_vectors(32, shift=3.5)
    codes = quantize_product(vectors, code_count, centroid_count)
    result = cross_fit("additive", codes * scale, groups)
    one_hot = OneHotEncoder().fit_transform(codes)
    expected = compute_reference_auc(LogisticRegression(alpha=10), one_hot, groups, result.folds)
    assert expected > 0.7
    assert result.auc.estimate > expected - MAX_DEFICIT


@pytest.mark.parametrize("convert", BYTE_CONVERSIONS.values(), ids=BYTE_CONVERSIONS)
def test_packed_bits_are_read_as_well_as_the_bits(convert):
    vectors, groups = generate_leaky_vectors(256)
    result = cross_fit("additive", convert(np.packbits(vectors > 0, axis=1)), groups)
    classifier = LogisticRegression(alpha=100)
    expected = compute_reference_auc(classifier, vectors > 0, groups, result.folds)
    assert expected > 0.8
    assert result.auc.estimate > expected - MAX_DEFICIT


def test_64_bit_words_are_read_as_well_as_the_bits_that_float64_keeps():
    vectors, groups = generate_leaky_vectors(256)
    result = cross_fit("additive", np.packbits(vectors > 0, axis=1).view("<u8"), groups)
    high_bits = vectors[:, np.arange(256) % 64 >= 16] > 0
    expected = compute_reference_auc(LogisticRegression(alpha=100), high_bits, groups, result.folds)
    assert result.auc.estimate > expected - MAX_DEFICIT


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scale", [1, 1 / 255, 1e-9])
def test_binner_recovers_bytes_that_its_rows_do_not_contain(scale, seed):
    codes = np.random.default_rng(seed).integers(3, 250, (150, 1))
    binner = ColumnBinner((codes * scale).astype(np.float32))
    expected = np.arange(codes.min(), codes.max() + 1)[:, None]
    levels = binner.transform((expected * scale).astype(np.float32), np.arange(1))
    assert np.array_equal(levels + binner.first_codes, expected)


@pytest.mark.parametrize(("group_count", "noise"), [(2, 0), (2, 1e-3), (5, 0)])
def test_point_masses_of_centered_relu_features_are_detected(group_count, noise):
    vectors, groups = generate_vectors(200, 32, groups=group_count)
    rng = np.random.default_rng(1)
    offsets = 0.02 * rng.standard_normal((group_count, 32))
    vectors = np.maximum(vectors, 0) - offsets[groups] + noise * rng.standard_normal(vectors.shape)
    assert cross_fit("additive", vectors, groups).auc.estimate > 0.97


def test_sparse_shift_under_heavy_tails_is_read_as_well_as_with_known_columns():
    groups, vectors = np.arange(1600) % 2, np.random.default_rng(0).standard_t(1.5, (1600, 128))
    vectors[:, :16] += 0.6 * groups[:, None]
    result = cross_fit("additive", vectors, groups)
    shifted = np.tanh(vectors[:, :16])
    expected = compute_reference_auc(LogisticRegression(), shifted, groups, result.folds)
    assert result.auc.estimate > expected - MAX_DEFICIT


@pytest.mark.parametrize("is_binary", [False, True])
def test_xor_of_two_columns_among_256_is_detected(is_binary):
    vectors, _ = generate_vectors(500, 256)
    groups = (vectors[:, 17] * vectors[:, 200] > 0).astype(int)
    assert cross_fit("additive", vectors > 0 if is_binary else vectors, groups).auc.estimate > 0.95


@pytest.mark.parametrize("nuisance_scale", [0.25, 1])
def test_clusters_under_nuisance_directions_are_read_as_well_as_by_qda(nuisance_scale):
    (vectors, groups), rng = generate_vectors(600, 96), np.random.default_rng(1)
    centers = 0.5 * rng.standard_normal((2, 20, 96))
    vectors += (centers - centers.mean(axis=1, keepdims=True))[groups, rng.integers(20, size=1200)]
    vectors += nuisance_scale * rng.standard_normal((1200, 20)) @ rng.standard_normal((20, 96))
    result = cross_fit("quadratic", vectors, groups)
    classifier = QuadraticDiscriminantAnalysis(reg_param=0.5)
    expected = compute_reference_auc(classifier, vectors, groups, result.folds)
    assert expected > 0.7
    assert result.auc.estimate > expected - MAX_DEFICIT


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_quadratic_attacker_ranks_a_minority_with_another_norm_above_chance(factor):
    vectors, groups = generate_vectors(100, 128, groups=12)
    vectors[groups == 0] *= factor
    assert cross_fit("quadratic", vectors, np.minimum(groups, 1)).auc.low > 0.6


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rows_per_identity", [1, 6])
def test_codes_without_a_leak_score_chance(name, rows_per_identity):
    rng = np.random.default_rng(0)
    identity_ids = np.repeat(np.arange(600), rows_per_identity)
    codes = rng.integers(256, size=(600, 16))[identity_ids]
    result = cross_fit(name, codes, identity_ids % 3, identity_ids)
    assert result.auc.low < 0.5 < result.auc.high < 0.58
    assert len(np.unique(result.scores[name][:, 0])) > 500


def test_repeated_identities_do_not_hide_a_leak_in_one_code():
    rng = np.random.default_rng(0)
    groups, codes = np.arange(300) % 2, rng.integers(64, size=(300, 64))
    codes[:, 5] = 2 * rng.integers(8, size=300) + groups
    identity_ids = np.repeat(np.arange(300), 8)
    result = cross_fit("additive", codes[identity_ids], groups[identity_ids], identity_ids)
    assert result.auc.estimate > 0.97


@pytest.mark.parametrize(
    "convert",
    [
        lambda vectors: vectors[:, :1],
        lambda vectors: np.full_like(vectors, 3),
        lambda vectors: np.column_stack([vectors, np.zeros(len(vectors))]),
        lambda vectors: vectors > 1.5,
        lambda vectors: vectors * 1e30,
        lambda vectors: vectors * 1e-30,
        lambda vectors: np.tile(vectors, 40),
    ],
    ids=["one column", "constant", "constant column", "sparse", "huge", "tiny", "low rank"],
)
@pytest.mark.parametrize("rows", [range(15), range(10), range(5), [0, 5, 10], [0]], ids=str)
def test_scores_are_finite_for_degenerate_training_sets(convert, rows):
    vectors, groups = generate_vectors(5, groups=3)
    sample = create_sample(convert(vectors), groups)
    attackers = FittedAttackers(sample.select_rows(np.array(rows)), NAMES, BUILT_IN_ATTACKERS, [0])
    for scores in attackers.predict_scores(sample.vectors).values():
        assert scores.shape == (15, 3)
        assert np.isfinite(scores).all()


def test_checkerboard_in_two_columns_is_detected():
    vectors = np.random.default_rng(0).random((2000, 8))
    groups = (4 * vectors[:, :2]).astype(int).sum(axis=1) % 2
    assert cross_fit("additive", vectors, groups).auc.estimate > 0.95
