import numpy as np
import pytest
from gate_helpers import evaluate_gate
from toys import create_embeddings, generate_embeddings, generate_vectors

from pytest_leakage import Embeddings, LeakageError, measure_leakage
from pytest_leakage.gates import verdicts
from pytest_leakage.results import Estimate


def create_partly_kept_embeddings(rates, per_group):
    vectors, groups = generate_vectors(per_group, groups=len(rates))
    kept = np.arange(len(groups)) % per_group < np.round(np.array(rates) * per_group)[groups]
    return create_embeddings(vectors[kept], groups, kept=kept)


@pytest.mark.parametrize(
    ("limit", "flags", "verdict"),
    [
        (0.7, {}, "pass"),
        (0.65, {}, "inconclusive"),
        (0.55, {}, "fail"),
        (0.55, {"is_disparity": True}, "inconclusive"),
        (0.45, {"is_disparity": True}, "fail"),
        (0.5, {"is_floor": True}, "pass"),
        (0.55, {"is_floor": True}, "inconclusive"),
        (0.65, {"is_floor": True}, "fail"),
    ],
)
def test_compute_verdict_compares_the_interval_with_the_limit(limit, flags, verdict):
    assert verdicts.compute_verdict(Estimate(0.6, 0.5, 0.7), limit, **flags) == verdict


def test_nan_estimate_fails():
    assert verdicts.compute_verdict(Estimate(np.nan, np.nan, np.nan), 0.6) == "fail"


def create_cell_setter(value):
    def corrupt_vectors(vectors):
        vectors[5, 2] = value

    return corrupt_vectors


def zero_first_rows(vectors):
    vectors[:100] = 0


@pytest.mark.parametrize(
    ("corrupt_vectors", "cause"),
    [
        (create_cell_setter(np.nan), "finite: 1 of 600"),
        (create_cell_setter(-np.inf), "finite: 1 of 600"),
        (lambda vectors: vectors.fill(1), "distinct: 600 of 600"),
        (zero_first_rows, "distinct: 100 of 600"),
    ],
)
def test_nonfinite_or_constant_vectors_are_invalid(corrupt_vectors, cause):
    vectors, groups = generate_vectors()
    corrupt_vectors(vectors)
    check = evaluate_gate(create_embeddings(vectors, groups), auc=0.65)
    assert check.verdict == "invalid"
    assert cause in str(check)
    with pytest.raises(LeakageError, match=cause):
        measure_leakage(create_embeddings(vectors, groups))


def test_discrete_vectors_are_measured_with_distinct_waived():
    _, groups = generate_vectors()
    assert (
        evaluate_gate(
            create_embeddings(np.eye(2)[groups], groups), auc=0.65, waive="distinct"
        ).estimate
        == 1
    )


def test_vectors_replaced_after_construction_are_revalidated():
    clean = generate_embeddings()
    clean.vectors = clean.vectors[:-1]
    with pytest.raises(LeakageError, match="600 values for 599"):
        evaluate_gate(clean, auc=0.65)


def test_shuffled_rows_are_invalid_with_identity_and_noted_without():
    centers, groups = generate_vectors(200, 16, shift=3)
    identity = np.repeat(np.arange(400), 2)
    shuffled = np.random.default_rng(0).permutation(
        centers[identity] + 0.3 * generate_vectors(400, 16, seed=1)[0]
    )
    check = evaluate_gate(
        create_embeddings(shuffled, groups[identity], identity=identity), auc=0.65
    )
    assert check.verdict == "invalid"
    assert "row order" in str(check)
    check = evaluate_gate(create_embeddings(shuffled, groups[identity]), auc=0.65)
    assert check.verdict == "pass"
    assert "row order could not be checked" in str(check)


def test_groups_below_min_per_group_are_inconclusive():
    check = evaluate_gate(generate_embeddings(per_group=100), auc=0.8)
    assert (check.verdict, check.more_people) == ("inconclusive", 100)
    assert "g0 has 100" in str(check)


def test_min_per_group_counts_identities():
    centers, groups = generate_vectors(50, 16)
    identity = np.repeat(np.arange(100), 6)
    photos = create_embeddings(
        centers[identity] + 0.2 * generate_vectors(300, 16, seed=1)[0],
        groups[identity],
        identity=identity,
    )
    assert evaluate_gate(photos, auc=0.9).verdict == "inconclusive"


def test_probe_set_below_min_per_group_can_fail():
    assert evaluate_gate(generate_embeddings(per_group=30, shift=4), auc=0.65).verdict == "fail"


def test_increasing_learning_curve_is_inconclusive():
    vectors, groups = generate_vectors(250, 1024)
    check = evaluate_gate(create_embeddings(vectors + 0.052 * groups[:, None], groups), auc=0.8)
    assert 0.68 < check.estimate < check.high < 0.8
    assert check.verdict == "inconclusive"
    assert "still increases" in str(check)


def test_suggested_sample_size_decides_the_verdict():
    first = evaluate_gate(create_partly_kept_embeddings([0.97, 0.97], 100), keep_rate_gap=0.03)
    assert first.verdict == "inconclusive"
    assert (
        evaluate_gate(
            create_partly_kept_embeddings([0.97, 0.97], 100 + first.more_people), keep_rate_gap=0.03
        ).verdict
        == "pass"
    )


def test_keep_rate_gap_within_sampling_noise_is_inconclusive():
    noisy = create_partly_kept_embeddings([0.95, 0.96, 0.97, 0.97, 0.98, 0.99, 1.0], 100)
    check = evaluate_gate(noisy, keep_rate_gap=0.03)
    assert check.estimate == pytest.approx(0.05)
    assert check.verdict == "inconclusive"


def test_keep_rate_disparity_fails_and_names_the_group():
    for limit in ({"keep_rate_gap": 0.05}, {"min_keep_rate": 0.9}):
        check = evaluate_gate(create_partly_kept_embeddings([0.98, 0.8, 0.97], 500), **limit)
        assert check.verdict == "fail"
        assert "g1" in check.headline
        assert (check.by_group["g1"].estimate, check.by_group["g1"].n) == (0.8, 500)


@pytest.mark.parametrize("rate", [0, 0.4])
@pytest.mark.parametrize("limit", [{"keep_rate_gap": 0.1}, {"auc": 0.7}])
def test_keep_rate_below_half_is_invalid(rate, limit):
    check = evaluate_gate(create_partly_kept_embeddings([rate, rate], 1000), **limit)
    assert check.verdict == "invalid"
    assert "enough_kept" in str(check)


def test_fully_rejected_group_is_named():
    embeddings = create_partly_kept_embeddings([1, 1, 0], 300)
    for limit, verdict in (({"auc": 0.7}, "invalid"), ({"keep_rate_gap": 0.05}, "fail")):
        check = evaluate_gate(embeddings, **limit)
        assert check.verdict == verdict
        assert "g2" in str(check)


def test_keep_rate_limit_requires_a_kept_mask():
    with pytest.raises(LeakageError, match="no stage can reject items"):
        evaluate_gate(generate_embeddings(), keep_rate_gap=0.05)


@pytest.mark.parametrize(("sizes", "expected_text"), [([400], "'g0'"), ([30, 30, 1], "has 1 kept")])
def test_too_few_groups_or_identities_are_invalid(sizes, expected_text):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    vectors = generate_vectors(len(groups), groups=1)[0]
    for limit in ({"auc": 0.9}, {"keep_rate_gap": 0.9}):
        check = evaluate_gate(create_embeddings(vectors, groups, kept=groups >= 0), **limit)
        assert check.verdict == "invalid"
        assert expected_text in str(check)


def test_unlabelled_embeddings_are_invalid():
    unlabelled = Embeddings(generate_vectors()[0], {"race": [None] * 600})
    assert evaluate_gate(unlabelled, auc=0.9).verdict == "invalid"


def test_intersection_fails_where_a_single_attribute_passes():
    vectors, cells = generate_vectors(groups=4)
    vectors[:, 0] += 3 * np.isin(cells, (0, 3))
    crossed = Embeddings(vectors, {"race": cells // 2, "gender": cells % 2})
    assert evaluate_gate(crossed, attribute="race", auc=0.65).verdict == "pass"
    check = evaluate_gate(crossed, attribute=("race", "gender"), auc=0.65)
    assert (check.verdict, len(check.by_group)) == ("fail", 4)


def test_identities_in_several_groups_are_measured():
    centers, _ = generate_vectors(300, 16, groups=1)
    identity, groups = np.tile(np.arange(300), 2), np.arange(600) // 300
    for shift, verdict in ((0, "pass"), (2, "fail")):
        vectors = centers[identity] + 0.3 * generate_vectors(300, 16, seed=1)[0]
        vectors[:, 0] += shift * groups
        assert (
            evaluate_gate(create_embeddings(vectors, groups, identity=identity), auc=0.65).verdict
            == verdict
        )


def test_mostly_rejected_group_is_inconclusive():
    check = evaluate_gate(create_partly_kept_embeddings([1, 1, 1, 0.05], 300), auc=0.8)
    assert check.verdict == "inconclusive"
    assert "only 15 people of g3" in str(check)


def test_fallback_vector_in_one_group_is_invalid():
    vectors, groups = generate_vectors(groups=7)
    vectors[:39] = 0
    check = evaluate_gate(create_embeddings(vectors, groups, kept=groups >= 0), keep_rate_gap=0.05)
    assert check.verdict == "invalid"


def test_vectors_that_are_equal_by_chance_are_not_duplicates():
    vectors, groups = generate_vectors(1000, 1, shift=0.7)
    exact, coarse = (
        measure_leakage(create_embeddings(v, groups)) for v in (vectors, vectors.round(3))
    )
    assert coarse.auc.estimate == pytest.approx(exact.auc.estimate, abs=0.005)


def test_identity_separability_does_not_verify_row_order():
    centers, groups = generate_vectors(200, 16, shift=3)
    identity = np.repeat(np.arange(400), 2)
    vectors = (
        np.random.default_rng(0).permutation(centers)[identity]
        + 0.3 * generate_vectors(400, 16, seed=1)[0]
    )
    check = evaluate_gate(create_embeddings(vectors, groups[identity], identity=identity), auc=0.65)
    assert "row order could not be checked" in str(check)


def test_group_name_with_braces_is_not_formatted():
    labels = {"race": ["{minimum}{"] * 5 + ["a"] * 595}
    embeddings = Embeddings(generate_vectors()[0][4:], labels, kept=np.arange(600) >= 4)
    result = evaluate_gate(embeddings, auc=0.9)
    assert "'{minimum}{' has 1 kept of 5" in str(result)


def test_estimate_that_equals_its_limit_up_to_rounding_is_within_it():
    gap = 1 - 19 / 20
    assert gap > 0.05
    assert verdicts.compute_verdict(Estimate(gap, 0, 0.2), 0.05) == "inconclusive"
    assert verdicts.count_required_digits(0.05, gap, 0, 0.2) == 3
