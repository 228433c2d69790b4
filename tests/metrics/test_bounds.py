"""Confidence bounds and folds, against published values, reference libraries and simulation."""

from dataclasses import replace

import bounds
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from pytest_leakage.metrics.keep_rates import measure_keep_rates
from pytest_leakage.stats.auc import compute_cross_fitted_auc
from pytest_leakage.stats.group_index import find_connected_components
from pytest_leakage.stats.intervals import (
    Proportion,
    compute_newcombe_interval,
    estimate_max_difference,
    estimate_maximum,
    estimate_minimum,
)
from pytest_leakage.stats.sample import FOLD_COUNT, Sample, assign_stratified_ranks

PROPORTIONS = st.builds(Proportion, st.floats(0, 1), st.floats(1, 1e6), st.booleans())


def compute_wilson_95(successes, trials, **options):
    """Return the two-sided 95% interval."""
    return Proportion(successes / trials, trials, **options).compute_interval(0.025)


@pytest.mark.parametrize(
    ("interval", "low", "high"),
    [
        (compute_wilson_95(81, 263), 0.2553, 0.3662),
        (compute_wilson_95(0, 20), 0, 0.1611),
        (
            compute_newcombe_interval(compute_wilson_95(7, 34), compute_wilson_95(1, 34)),
            0.0189,
            0.3404,
        ),
        (
            compute_newcombe_interval(compute_wilson_95(56, 70), compute_wilson_95(48, 80)),
            0.0524,
            0.3339,
        ),
    ],
)
def test_intervals_match_published_values(interval, low, high):
    assert (interval.low, interval.high) == pytest.approx((low, high), abs=1e-4)


@given(st.integers(1, 500), st.floats(0, 1))
def test_continuity_corrected_wilson_interval_matches_scipy(trials, rate):
    successes = round(rate * trials)
    actual = compute_wilson_95(successes, trials, continuity_correction=True)
    expected = binomtest(successes, trials).proportion_ci(method="wilsoncc")
    assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=1e-9)


@given(st.lists(PROPORTIONS, min_size=2, max_size=6))
def test_intervals_contain_their_point_estimate(proportions):
    for interval in (
        estimate_maximum(proportions),
        estimate_minimum(proportions),
        estimate_max_difference(proportions),
        proportions[0].compute_interval(),
    ):
        assert 0 <= interval.low <= interval.estimate <= interval.high <= 1 + 1e-12


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_auc_matches_scikit_learn_on_tied_scores(seed, group_count):
    groups = np.arange(60) % group_count
    scores = np.random.default_rng(seed).integers(0, 4, (60, group_count)).astype(float)
    sample = Sample(scores, groups, np.arange(60), group_count)
    macro_auc, by_group = compute_cross_fitted_auc(scores, sample, np.zeros(60, dtype=int))
    expected = [roc_auc_score(groups == group, scores[:, group]) for group in range(group_count)]
    assert [auc.value for auc in by_group] == pytest.approx(expected)
    assert macro_auc.value == pytest.approx(np.mean(expected))


@given(st.integers(0, 10_000))
def test_folds_never_split_an_identity_and_contain_every_group(seed):
    rng = np.random.default_rng(seed)
    identity_ids = rng.permutation(np.repeat(np.arange(30), rng.integers(1, 6, 30)))
    sample = Sample(np.zeros((len(identity_ids), 1)), identity_ids % 3, identity_ids, 3)
    folds = assign_stratified_ranks(sample, rng) % FOLD_COUNT
    assert len(set(zip(identity_ids, folds, strict=True))) == 30
    assert len(set(zip(sample.groups, folds, strict=True))) == 3 * FOLD_COUNT


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=25))
def test_connected_components_and_their_numbering_match_scipy(rows):
    first, second = np.array(rows).T
    expected = connected_components((first[:, None] == first) | (second[:, None] == second))[1]
    assert np.array_equal(find_connected_components(first, second), expected)


def test_repeating_every_item_does_not_narrow_keep_rate_bounds():
    arrays = np.arange(400) % 10 > 0, np.arange(400) // 200, np.arange(400)
    repeated = [np.tile(array, 3) for array in arrays]
    assert measure_keep_rates(*repeated, ["a", "b"]) == measure_keep_rates(*arrays, ["a", "b"])


@pytest.mark.parametrize("scenario", bounds.SCENARIOS[:9], ids=str)
def test_keep_rate_bounds_cover_the_true_rate(scenario):
    scenario = replace(scenario, dimensions=2, leak="none", strength=0)
    for rates in bounds.run_simulation(scenario, 150, [bounds.simulate_keep_rates]).values():
        assert rates[bounds.COVERAGE].min() >= 0.9


@pytest.mark.parametrize(("leak", "mean_images"), [("none", 1), ("shift", 4)])
def test_auc_bounds_cover_the_true_auc(leak, mean_images):
    scenario = bounds.Scenario((200, 200), 8, mean_images, leak, 0.7, (1, 1))
    for rates in bounds.run_simulation(scenario, 25, [bounds.simulate_auc]).values():
        assert rates[bounds.COVERAGE].min() >= 0.85


def test_vectors_without_leakage_pass_a_strict_auc_limit(monkeypatch):
    # Keeps the simulated gates out of this run's report.
    monkeypatch.setattr("pytest_leakage.gates.recorder.get_active_recorder", lambda: None)
    assert bounds.measure_clean_pass_rate(run_count=10, dimensions=16) >= 0.9
