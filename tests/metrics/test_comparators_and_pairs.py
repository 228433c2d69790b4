"""Comparators, roles and listed pairs, against a direct computation on every pair."""

from dataclasses import astuple

import numpy as np
import pair_data
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_leakage import Embeddings, LeakageError, measure_verification_parity
from pytest_leakage.metrics import pairs
from pytest_leakage.metrics.comparators import Comparator
from pytest_leakage.stats.intervals import Proportion, RelativeRate

METRICS = (
    *("fmr", "fmr_ratio", "relative_fmr", "overall_fmr"),
    *("fnmr", "fnmr_gap", "relative_fnmr", "overall_fnmr"),
)


def compute_asymmetric_scores(references, probes):
    """Heavy-tailed, and far outside the range of a cosine."""
    return np.exp(30 * pair_data.compute_cosines(references, probes + 0.2))


COMPARATORS = {
    "cosine": pair_data.compute_cosines,
    "euclidean": pair_data.compute_negated_distances,
    compute_asymmetric_scores: compute_asymmetric_scores,
}


@settings(max_examples=20)
@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from(list(COMPARATORS)),
    st.booleans(),
    st.sampled_from([0.1, 0.01]),
    st.sampled_from([1, 10**6]),
)
def test_vectors_listed_pairs_and_numpy_agree(seed, comparator, has_roles, at_fmr, block_size):
    rng = np.random.default_rng(seed)
    identity_ids = np.repeat(np.arange(48), rng.integers(1, 8, 48))
    vectors = rng.standard_normal((48, 8))[identity_ids]
    vectors += 0.6 * rng.standard_normal(vectors.shape)
    names = [f"{number:02}" for number in identity_ids]
    embeddings = toys.create_embeddings(vectors, identity_ids % 3, identity=names)
    if has_roles:
        embeddings = pair_data.add_roles(embeddings, ["reference", "probe", "probe"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairs, "PAIRS_PER_BLOCK", block_size)
        patch.setattr(pairs, "MAX_STORED_SCORES_PER_ROW", block_size - 1)
        actual = measure_verification_parity(embeddings, at_fmr=at_fmr, comparator=comparator)

    columns = pair_data.list_pairs(embeddings, COMPARATORS[comparator])
    scores, is_genuine = columns["score"], columns["is_genuine"]
    impostor = np.sort(scores[~is_genuine])[::-1]
    is_match = scores > impostor[int(at_fmr * len(impostor) + 1e-6)]
    assert abs(actual.threshold) == pytest.approx(abs(scores[is_match].min()), rel=1e-4)
    for name, mask in (("fmr", ~is_genuine), ("fnmr", is_genuine)):
        is_error, races = (is_match != is_genuine)[mask], columns["race"][mask]
        rates = np.array([is_error[races == race].mean() for race in actual.by_group])
        assert [getattr(x, name).estimate for x in actual.by_group.values()] == pytest.approx(rates)
        assert getattr(actual, f"overall_{name}").estimate == pytest.approx(is_error.mean())
        relative = getattr(actual, f"relative_{name}")
        assert relative.estimate == pytest.approx(rates.max() / is_error.mean())
        assert 1 <= relative.low <= relative.estimate <= relative.high

    order = rng.permutation(len(scores))
    shuffled = pair_data.create_pair_scores({name: x[order] for name, x in columns.items()})
    listed = measure_verification_parity(shuffled, at_fmr=at_fmr)
    for name in METRICS:
        assert astuple(getattr(listed, name)) == pytest.approx(astuple(getattr(actual, name)))


@pytest.mark.parametrize(("offset", "scale"), [(1e4, 1), (0, 1e25), (0, 1e-25)])
def test_euclidean_distances_keep_their_precision(offset, scale):
    vectors = offset + scale * np.random.default_rng(0).standard_normal((30, 16))
    actual = Comparator("euclidean").create_scorer(vectors)(slice(10), slice(10, 30))
    expected = pair_data.compute_negated_distances(vectors[:10], vectors[10:])
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_distance_equal_to_the_threshold_matches():
    embeddings = toys.generate_identity_embeddings(people=20, dimensions=40)
    codes = Embeddings(embeddings.vectors > 0, embeddings.labels, embeddings.identity)
    result = measure_verification_parity(codes, threshold=3, comparator="euclidean")
    columns = pair_data.list_pairs(codes, pair_data.compute_negated_distances)
    distances = -columns["score"][columns["is_genuine"]]
    assert (distances == 3).any()
    assert result.overall_fnmr.estimate == pytest.approx((distances > 3).mean())


def test_at_fmr_on_integer_scores_gives_an_integer_threshold():
    columns = pair_data.generate_pair_columns()
    columns["score"] = np.rint(50 + 10 * columns["score"])
    result = measure_verification_parity(pair_data.create_pair_scores(columns), at_fmr=0.05)
    impostor = columns["score"][~columns["is_genuine"]]
    assert result.threshold.is_integer()
    assert (impostor >= result.threshold).mean() <= 0.05 < (impostor >= result.threshold - 1).mean()


@pytest.mark.parametrize(
    ("comparator", "threshold", "message"),
    [
        ("cosin", 0.4, "Did you mean 'cosine'"),
        ("cosine", 1.1, 'add comparator="euclidean"'),
        ("euclidean", -0.4, "must be above 0"),
        ("euclidean", float("nan"), "must be finite"),
        (lambda a, b: a[:1] @ b.T, 0.4, r"to similarities of shape \(2, 3\), not \(1, 3\)"),
        (lambda a, b: a @ b, 0.4, "it raised"),
        (lambda a, b: a @ b.T * np.nan, 0.4, "NaN or infinity"),
        (lambda a, b: -a @ b.T, 0.0, "must be higher for closer images"),
    ],
)
def test_invalid_comparator_or_threshold_is_named(comparator, threshold, message):
    embeddings = toys.generate_identity_embeddings(people=10)
    with pytest.raises(LeakageError, match=message):
        measure_verification_parity(embeddings, threshold=threshold, comparator=comparator)


def test_comparator_may_modify_its_arguments():
    def compute_in_place(references, probes):
        references *= 2
        return references @ probes.T

    embeddings = toys.generate_identity_embeddings(people=10)
    actual, expected = (
        measure_verification_parity(embeddings, threshold=25, comparator=comparator).by_group
        for comparator in (compute_in_place, lambda a, b: 2 * a @ b.T)
    )
    assert actual == expected


@given(*[st.sampled_from([0, 1e-4, 0.3, 1])] * 2, st.floats(0.01, 0.99), st.floats(1, 1e6))
def test_relative_rate_is_bounded_by_the_groups_weight(rate, other_rate, weight, size):
    proportions = (Proportion(value, size, True) for value in (rate, other_rate))
    interval = RelativeRate(*proportions, weight).compute_interval()
    assert 0 <= interval.low <= interval.estimate <= interval.high <= 1 / weight + 1e-9
