"""Leaks that a plain linear probe misses, and leak-free vectors that it would report."""

import numpy as np
import pytest
from gate_helpers import evaluate_gate
from toys import create_embeddings, generate_embeddings, generate_vectors, rotate_vectors

from pytest_leakage import measure_leakage
from pytest_leakage.attackers import cross_fitting


def inject_norm_leak(vectors, mask):
    vectors[mask] *= 1.1
    return vectors


def inject_low_variance_shift(vectors, mask):
    vectors[:, 0] = 1e-4 * (vectors[:, 0] + 2 * mask)
    return rotate_vectors(vectors)


def inject_low_variance_shift_with_outlier_row(vectors, mask):
    vectors = inject_low_variance_shift(vectors, mask)
    vectors[3] *= 1e6
    return vectors


def inject_low_variance_shift_with_oblique_outliers(vectors, mask):
    vectors[:, 0] = 1e-4 * (vectors[:, 0] + 2 * mask)
    vectors[::50, 0] += 0.3
    return rotate_vectors(vectors)


def inject_shift_with_outlier_values(vectors, mask):
    vectors[:, 0] += 2 * mask
    vectors[np.random.default_rng(1).random(vectors.shape) < 0.01] = 1e4
    return vectors


def inject_variance_leak_in_two_directions(vectors, mask):
    vectors[mask, 0] *= 2.5
    vectors[~mask, 1] *= 2.5
    return rotate_vectors(vectors)


def inject_variance_leak_in_all_columns(vectors, mask):
    half = vectors.shape[1] // 2
    vectors[mask, :half] *= 1.1
    vectors[~mask, half:] *= 1.1
    return vectors


def inject_xor_leak(vectors, mask):
    return rotate_vectors(inject_xor_leak_in_columns(vectors, mask))


def inject_bimodal_leak(vectors, mask):
    vectors[mask, :2] = 0.97 * np.sign(vectors[mask, :2]) + 0.25 * vectors[~mask, :2]
    return vectors


def inject_shift_with_large_offset(vectors, mask):
    vectors[:, 0] += 2 * mask
    return vectors + 1e9


def inject_variance_leak_with_equal_means(vectors, mask):
    vectors = inject_variance_leak_in_two_directions(vectors, mask)
    for group_mask in (mask, ~mask):
        vectors[group_mask] -= vectors[group_mask].mean(axis=0)
    return vectors


def inject_xor_leak_in_columns(vectors, mask):
    vectors[:, 1] = np.abs(vectors[:, 1]) * np.sign(vectors[:, 0]) * np.where(mask, 1, -1)
    return vectors


def inject_shift_in_shuffled_codes(vectors, mask):
    levels = np.clip(4 * (vectors + 0.45 * mask[:, None]) + 32, 0, 63).astype(int)
    return np.random.default_rng(1).permutation(256).astype(np.uint8)[levels]


def inject_shift_in_packed_bits(vectors, mask):
    vectors[mask] += np.random.default_rng(1).choice([-0.11, 0.11], vectors.shape[1])
    return np.packbits(vectors > 0, axis=1)


def inject_point_masses(vectors, mask):
    return np.maximum(vectors, 0) - 0.01 * mask[:, None]


def inject_clusters_under_nuisance_directions(vectors, mask):
    rng, (row_count, dimensions) = np.random.default_rng(1), vectors.shape
    centers = 0.5 * rng.standard_normal((2, 30, dimensions))
    centers -= centers.mean(axis=1, keepdims=True)
    nuisance = 0.15 * rng.standard_normal((row_count, 100)) @ rng.standard_normal((100, dimensions))
    return vectors + nuisance + centers[mask.astype(int), rng.integers(30, size=row_count)]


@pytest.mark.parametrize(
    ("inject_leak", "dimensions"),
    [
        (inject_norm_leak, 256),
        (inject_low_variance_shift, 128),
        (inject_low_variance_shift_with_outlier_row, 128),
        (inject_low_variance_shift_with_oblique_outliers, 128),
        (inject_shift_with_outlier_values, 64),
        (inject_variance_leak_in_two_directions, 128),
        (inject_variance_leak_in_all_columns, 256),
        (inject_xor_leak, 32),
        (inject_bimodal_leak, 64),
        (inject_shift_with_large_offset, 16),
        (inject_variance_leak_with_equal_means, 64),
        (inject_xor_leak_in_columns, 256),
        (inject_shift_in_shuffled_codes, 16),
        (inject_shift_in_packed_bits, 512),
        (inject_point_masses, 32),
        (inject_clusters_under_nuisance_directions, 320),
    ],
)
def test_gate_fails_on_an_injected_leak(inject_leak, dimensions):
    vectors, groups = generate_vectors(500, dimensions)
    check = evaluate_gate(create_embeddings(inject_leak(vectors, groups == 1), groups), auc=0.7)
    assert check.verdict == "fail"


def test_linear_attacker_alone_misses_an_xor_leak():
    vectors, groups = generate_vectors(500, 16)
    embeddings = create_embeddings(inject_xor_leak(vectors, groups == 1), groups)
    assert evaluate_gate(embeddings, auc=0.65, attackers=("linear",)).verdict == "pass"


def test_whitening_exposes_a_small_group_on_an_otherwise_constant_axis():
    vectors, groups = generate_vectors(100, 32, groups=20)
    vectors[:, 0] = groups == 0
    metrics = measure_leakage(create_embeddings(rotate_vectors(vectors), groups == 0))
    assert min(metrics.by_attacker[name].estimate for name in ("linear", "knn", "mlp")) > 0.99


@pytest.mark.parametrize("factor", [1e6, 1e30])
def test_auc_is_robust_to_one_outlier_row(factor):
    vectors, groups = generate_vectors(400, 32, shift=1.2)
    before = measure_leakage(create_embeddings(vectors, groups)).auc.estimate
    vectors[7] *= factor
    after = measure_leakage(create_embeddings(vectors.astype(np.float32), groups)).auc.estimate
    assert after == pytest.approx(before, abs=0.01)


def test_auc_bounds_contain_the_theoretical_auc_of_a_mean_shift():
    auc = measure_leakage(generate_embeddings(per_group=2000, shift=1.0), "race").auc
    assert auc.low < 0.7602 < auc.high  # Φ(1/√2)
    assert auc.high - auc.low < 0.045


@pytest.mark.parametrize("dimensions", [8, 128])
def test_gate_is_invalid_after_an_eraser_fitted_on_the_probe_set(dimensions):
    vectors, groups = generate_vectors(300, dimensions, groups=3, shift=2)
    for group in range(3):
        vectors[groups == group] -= vectors[groups == group].mean(axis=0)
    check = evaluate_gate(create_embeddings(vectors, groups), auc=0.65)
    assert check.verdict == "invalid"
    assert "eraser" in str(check)


def test_one_exposed_group_of_ten_passes_auc_and_fails_group_auc():
    embeddings = generate_embeddings(groups=10, shift=3)
    macro_check = evaluate_gate(embeddings, auc=0.7)
    assert macro_check.verdict == "pass"
    assert "most exposed: g1 0.9" in str(macro_check)
    group_check = evaluate_gate(embeddings, group_auc=0.7)
    assert group_check.verdict == "fail"
    assert "g1" in group_check.headline


def test_repeated_identities_fail_with_a_hint_unless_identity_is_given():
    centers, groups = generate_vectors(200, 32)
    identity_ids = np.repeat(np.arange(400), 8)
    vectors = centers[identity_ids] + 0.2 * np.random.default_rng(1).standard_normal((3200, 32))
    identified = create_embeddings(vectors, groups[identity_ids], identity=identity_ids)
    assert evaluate_gate(identified, auc=0.65).verdict == "pass"
    anonymous_check = evaluate_gate(create_embeddings(vectors, groups[identity_ids]), auc=0.65)
    assert anonymous_check.verdict == "fail"
    assert "give identity" in str(anonymous_check)


@pytest.mark.parametrize("dimensions", [2, 8, 128])
def test_mean_shift_does_not_trigger_the_cluster_hint(dimensions):
    check = evaluate_gate(generate_embeddings(dimensions=dimensions, shift=3), auc=0.65)
    assert "give identity" not in str(check)


@pytest.mark.parametrize("shift", [0, 1.5])
def test_duplicated_rows_do_not_change_the_result(shift):
    vectors, groups = generate_vectors(shift=shift)
    expected = evaluate_gate(create_embeddings(vectors, groups), auc=0.65)
    duplicated = create_embeddings(np.tile(vectors, (3, 1)), np.tile(groups, 3))
    actual = evaluate_gate(duplicated, auc=0.65)
    assert actual.verdict == expected.verdict
    # The folds differ, since they are assigned before equal vectors are merged.
    assert actual.estimate == pytest.approx(expected.estimate, abs=0.03)
    # Counting every copy would narrow the bounds by a factor of √3.
    assert actual.high - actual.low == pytest.approx(expected.high - expected.low, rel=0.15)


@pytest.mark.parametrize(
    "convert_vectors",
    [
        lambda vectors: vectors.astype(np.float16),
        lambda vectors: (vectors * 20).astype(np.int8),
        lambda vectors: np.column_stack([vectors, np.full(len(vectors), 7.0)]),
        lambda vectors: np.column_stack([vectors, vectors]),
        lambda vectors: vectors[:, :1] * 1e-12,
        lambda vectors: vectors.tolist(),
    ],
    ids=["float16", "int8", "constant column", "repeated columns", "one tiny column", "lists"],
)
def test_verdict_is_independent_of_dtype_scale_and_redundant_columns(convert_vectors):
    for shift, verdict in ((0, "pass"), (1.5, "fail")):
        vectors, groups = generate_vectors(shift=shift)
        embeddings = create_embeddings(convert_vectors(vectors), groups)
        assert evaluate_gate(embeddings, auc=0.65).verdict == verdict


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (1.5, "fail")])
def test_verdict_is_correct_for_imbalanced_groups(shift, verdict):
    vectors, groups = generate_vectors(200, groups=20, shift=shift)
    assert evaluate_gate(create_embeddings(vectors, groups == 1), auc=0.65).verdict == verdict


def test_metrics_do_not_depend_on_the_cpu_count(monkeypatch):
    embeddings = generate_embeddings(dimensions=64, groups=3, shift=1)
    results = []
    for cpu_count in (1, 25):
        monkeypatch.setattr(cross_fitting, "get_cpu_count", lambda count=cpu_count: count)
        results.append(measure_leakage(embeddings))
    assert results[0] == results[1]
