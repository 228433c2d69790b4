"""The accuracy and verification metrics, against reference implementations and simulation."""

import tracemalloc
from dataclasses import astuple

import numpy as np
import parity
import parity_bounds
import pytest
import toys
from bounds import COVERAGE, run_simulation
from fairlearn.metrics import equalized_odds_difference
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_leakage import measure_accuracy_parity, measure_verification_parity
from pytest_leakage.metrics import pairs
from pytest_leakage.metrics.accuracy import PredictionArrays, measure_accuracy
from pytest_leakage.metrics.verification import (
    ErrorRates,
    compute_garbe,
    compute_max_over_geomean,
)
from pytest_leakage.stats.intervals import (
    ALPHA,
    Proportion,
    estimate_max_difference,
    estimate_max_ratio,
    estimate_min_ratio,
)
from pytest_leakage.stats.sample import Sample

SEEDS = st.integers(0, 2**32 - 1)
PROPORTIONS = st.builds(
    Proportion, st.floats(0, 1).map(lambda x: round(x, 6)), st.floats(1, 1e6), st.just(True)
)


@settings(max_examples=15)
@given(SEEDS, st.integers(2, 5), st.integers(2, 6))
def test_accuracy_ratio_matches_fairlearn(seed, group_count, class_count):
    rng = np.random.default_rng(seed)
    groups = rng.integers(group_count, size=1500)
    truth = rng.choice(class_count, 1500, p=rng.dirichlet([20] * class_count))
    predicted = np.where(rng.random(1500) < 0.6 + 0.05 * groups, truth, rng.permutation(truth))
    data = truth, predicted, groups
    expected = parity.compute_fairlearn_ratio(*data)
    assert parity.compute_accuracy_ratio(*data) == pytest.approx(expected, abs=1e-12)


@settings(max_examples=25)
@given(SEEDS, st.integers(2, 4), st.integers(2, 30))
def test_recall_gap_matches_a_scalar_computation_per_class(seed, group_count, class_count):
    """With 30 classes, some groups have no item of a class."""
    rng = np.random.default_rng(seed)
    identity_ids = rng.integers(100, size=300)
    groups, classes = identity_ids % group_count, rng.integers(class_count, size=300)
    is_correct = rng.random(300) < rng.choice([0, 0.5, 1], (4, 30))[groups, classes]
    arrays = PredictionArrays(is_correct, groups, classes, identity_ids)
    by_class = [
        [
            arrays.select_rows((classes == class_id) & (groups == group)).compute_mean_recall()
            for group in np.unique(groups[classes == class_id])
        ]
        for class_id in range(class_count)
    ]
    by_class = [recalls for recalls in by_class if len(recalls) > 1]
    pair_counts = np.array([len(recalls) * (len(recalls) - 1) for recalls in by_class])
    alphas = ALPHA * pair_counts / pair_counts.sum()
    gaps = list(map(estimate_max_difference, by_class))
    expected = (
        max(gap.estimate for gap in gaps),
        max(gap.low for gap in map(estimate_max_difference, by_class, alphas, strict=True)),
        max(gap.high for gap in gaps),
    )
    result, _ = measure_accuracy(arrays, "abcd"[:group_count], {})
    assert astuple(result.recall_gap) == pytest.approx(expected, abs=1e-9)


def test_two_class_recall_gap_matches_fairlearn_equalized_odds():
    predictions = toys.generate_predictions((0.9, 0.8, 0.7), 300)
    truth, predicted = (np.array(x, dtype=int) for x in (predictions.truth, predictions.predicted))
    expected = equalized_odds_difference(
        truth, predicted, sensitive_features=np.array(predictions.labels["race"])
    )
    assert measure_accuracy_parity(predictions).recall_gap.estimate == pytest.approx(expected)


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([0.3, 0.01, 0.001]), st.sampled_from([1, 10**6]))
def test_verification_rates_match_a_direct_computation(seed, at_fmr, pairs_per_block):
    rng = np.random.default_rng(seed)
    identity_ids = rng.permutation(np.repeat(np.arange(45), rng.integers(1, 12, 45)))
    vectors = rng.standard_normal((45, 8))[identity_ids]
    vectors += 0.6 * rng.standard_normal((len(identity_ids), 8))
    vectors *= rng.lognormal(0, 3, (len(identity_ids), 1))
    sample = Sample(vectors, identity_ids % 3, identity_ids, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairs, "PAIRS_PER_BLOCK", pairs_per_block)
        result = ErrorRates(sample, None, at_fmr).summarize_parity(["0", "1", "2"])
    threshold, expected = parity.compute_reference_rates(
        vectors, sample.groups, identity_ids, at_fmr
    )
    assert result.overall_fmr.estimate <= at_fmr
    assert result.threshold <= threshold + 1e-6
    assert result.fmr.estimate == pytest.approx(max(fmr for fmr, _ in expected.values()))
    for name, actual in result.by_group.items():
        assert (actual.fmr.estimate, actual.fnmr.estimate) == pytest.approx(expected[name])
        fmrs, fnmrs = np.array(actual.det).T
        assert (np.diff(fmrs) >= 0).all()
        assert (np.diff(fnmrs) <= 0).all()


@given(st.lists(PROPORTIONS, min_size=2, max_size=5))
def test_ratio_intervals_are_ordered_and_within_range(proportions):
    max_ratio, min_ratio = estimate_max_ratio(proportions), estimate_min_ratio(proportions)
    assert 1 <= max_ratio.low <= max_ratio.estimate * (1 + 1e-9)
    assert max_ratio.estimate <= max_ratio.high * (1 + 1e-9)
    assert 0 <= min_ratio.low <= min_ratio.high <= 1


def test_max_over_geomean_and_garbe_match_their_definitions():
    assert compute_max_over_geomean(np.array([0.01, 0.04])) == pytest.approx(2)
    assert compute_garbe(np.array([0.1, 0.1, 0.1]), np.array([0.2, 0.2, 0.2])) == 0
    assert compute_garbe(np.array([0, 0, 0.1]), np.array([0.2, 0.2, 0.2])) == pytest.approx(0.5)
    assert compute_max_over_geomean(np.array([0, 0.1])) is None
    assert compute_garbe(np.zeros(2), np.ones(2)) is None


@pytest.mark.parametrize(
    ("scenario", "simulator"),
    [
        (parity_bounds.ACCURACY_SCENARIOS[2], parity_bounds.simulate_accuracy),
        (parity_bounds.ACCURACY_SCENARIOS[4], parity_bounds.simulate_accuracy),
        (parity_bounds.ACCURACY_SCENARIOS[6], parity_bounds.simulate_accuracy),
        (parity_bounds.VERIFICATION_SCENARIOS[2], parity_bounds.simulate_verification),
        (parity_bounds.VERIFICATION_SCENARIOS[10], parity_bounds.simulate_verification),
    ],
    ids=["rare class", "many images per identity", "100 equal classes", "verification", "list"],
)
def test_parity_bounds_cover_the_true_value(scenario, simulator):
    for metric, rates in run_simulation(scenario, 60, [simulator]).items():
        assert rates[COVERAGE].min() >= 0.88, metric


def test_verification_peak_memory_is_below_the_pair_matrix_size():
    embeddings = toys.generate_identity_embeddings(people=1000, images=4, dimensions=16)
    tracemalloc.start()
    measure_verification_parity(embeddings, threshold=0.6)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4000**2 * 4 / 2
