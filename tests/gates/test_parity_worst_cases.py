"""The limits recall_gap, min_accuracy and fmr, and what a gate without them states or blocks."""

import numpy as np
import pytest
import toys
from gate_helpers import evaluate_gate

from pytest_leakage import (
    LeakageError,
    Predictions,
    measure_accuracy_parity,
    measure_verification_parity,
)
from pytest_leakage.config.specs import ACCURACY, VERIFICATION


def generate_class_predictions(recalls, cell_size, seed=0, **kwargs):
    """Return `cell_size` items per group and class. `recalls` is by group, then class."""
    recalls = np.array(recalls)
    groups, truth = np.indices(recalls.shape).reshape(2, -1).repeat(cell_size, axis=1)
    is_wrong = np.random.default_rng(seed).random(len(truth)) >= recalls[groups, truth]
    predicted = (truth + is_wrong) % recalls.shape[1]
    columns = ([f"c{class_id}" for class_id in column] for column in (truth, predicted))
    return Predictions(*columns, {"race": [f"g{group}" for group in groups]}, **kwargs)


def create_recalls(class_count, last_recall):
    """Return a recall of 0.9 in two groups, except in the last class of g1."""
    return [[0.9] * class_count, [*[0.9] * (class_count - 1), last_recall]]


def find_threshold(embeddings, fmr):
    return measure_verification_parity(embeddings, at_fmr=fmr).threshold


@pytest.mark.parametrize(
    ("recalls", "cell_size", "expected_text"),
    [
        ([[0.55, 0.98], [0.98, 0.5]], 2000, "class: c1, with a recall of 0.5"),
        (create_recalls(20, 0), 250, "class: c19, with a recall of 0.000 for g1"),
        (create_recalls(1000, 0), 30, "class: c999, with a recall of 0.000 for g1"),
    ],
    ids=["opposite errors", "20 classes", "1000 classes"],
)
def test_gap_hidden_by_the_mean_is_stated_and_fails_recall_gap(recalls, cell_size, expected_text):
    predictions = generate_class_predictions(recalls, cell_size)
    ratio = evaluate_gate(predictions, ACCURACY, ratio=0.9)
    assert ratio.verdict == "pass"
    assert expected_text in ratio.caveats[0]
    gap = evaluate_gate(predictions, ACCURACY, recall_gap=0.1)
    assert gap.verdict == "fail"
    assert gap.headline.endswith("group g1")
    assert expected_text in gap.details[1]
    assert gap.by_group["g1"].n == cell_size


@pytest.mark.parametrize(
    ("class_count", "cell_size", "verdict"), [(2, 1000, "pass"), (200, 8, "inconclusive")]
)
@pytest.mark.parametrize("seed", range(3))
def test_equal_recalls_are_not_stated_and_do_not_fail(class_count, cell_size, verdict, seed):
    predictions = generate_class_predictions(np.full((4, class_count), 0.8), cell_size, seed)
    assert evaluate_gate(predictions, ACCURACY, ratio=0.8).caveats == []
    assert evaluate_gate(predictions, ACCURACY, recall_gap=0.1).verdict == verdict


def test_suggested_sample_size_decides_an_inconclusive_recall_gap():
    recalls = np.full((3, 10), 0.8)
    result = evaluate_gate(generate_class_predictions(recalls, 20), ACCURACY, recall_gap=0.1)
    enlarged = generate_class_predictions(recalls, 20 + result.more_people // 10)
    assert evaluate_gate(enlarged, ACCURACY, recall_gap=0.1).verdict == "pass"


def test_most_unequal_class_is_the_most_certain_and_not_the_noisiest():
    common = generate_class_predictions([[0.9, 0.9], [0.9, 0.5]], 500)
    predictions = Predictions(
        [*common.truth, "rare", "rare"],
        [*common.predicted, "c0", "rare"],
        {"race": [*common.labels["race"], "g0", "g1"]},
    )
    parity = measure_accuracy_parity(predictions, waive=["competent"])
    assert parity.recall_gap.estimate == 1
    assert (parity.most_unequal_class.name, parity.most_unequal_class.worst_group) == ("c1", "g1")


@pytest.mark.parametrize("has_identity", [True, False])
def test_class_that_may_be_a_person_is_not_named(has_identity):
    """With identity, each class is one person. Without, 4 of its items are in a second group."""
    truth = [f"Name{number}" for number in range(10) for _ in range(44)]
    groups = [(row // 44 + (row % 44 < (22 if has_identity else 4))) % 2 for row in range(440)]
    predicted = [
        name if group or name != "Name0" else "Name1"
        for name, group in zip(truth, groups, strict=True)
    ]
    identity = truth if has_identity else None
    predictions = Predictions(truth, predicted, {"lighting": groups}, identity=identity)
    assert "class: unnamed" in str(evaluate_gate(predictions, ACCURACY, recall_gap=0.1))
    assert "Name" not in repr(measure_accuracy_parity(predictions))


def test_recall_gap_is_invalid_if_no_two_groups_share_a_class():
    truth, labels = [0, 1] * 50 + [2, 3] * 50, {"race": ["a"] * 100 + ["b"] * 100}
    result = evaluate_gate(
        Predictions(truth, truth, labels), ACCURACY, recall_gap=0.5, waive="classes"
    )
    assert result.verdict == "invalid"
    assert "no two groups share a class" in result.details[0]


@pytest.mark.parametrize(
    ("recalls", "per_group", "verdict"),
    [((0.9, 0.9), 1000, "pass"), ((0.9, 0.7), 1000, "fail"), ((0.82, 0.82), 1000, "inconclusive")],
)
def test_min_accuracy_bounds_the_worst_group(recalls, per_group, verdict):
    predictions = toys.generate_predictions(recalls, per_group)
    result = evaluate_gate(predictions, ACCURACY, min_accuracy=0.8)
    assert result.verdict == verdict
    assert result.estimate == min(group.estimate for group in result.by_group.values())
    assert ("group g1" in result.headline) == (verdict == "fail")


@pytest.mark.parametrize(
    ("recall", "classes", "is_stated"),
    [(0.62, 2, True), (0.3, 10, True), (0.62, 10, False), (0.75, 2, False)],
)
def test_accuracy_closer_to_chance_than_to_one_is_stated(recall, classes, is_stated):
    predictions = toys.generate_predictions((recall, recall), 3000, classes)
    result = evaluate_gate(predictions, ACCURACY, gap=0.1)
    assert result.verdict == "pass"
    assert ("Gate that with min_accuracy" in str(result)) == is_stated
    assert evaluate_gate(predictions, ACCURACY, gap=0.1, min_accuracy=0.2).caveats == []


@pytest.mark.parametrize(
    ("likeness", "limit", "verdict"),
    [((0, 0), 0.02, "pass"), ((0, 3), 0.02, "fail"), ((0, 0), 0.0105, "inconclusive")],
)
def test_fmr_bounds_the_worst_group(likeness, limit, verdict):
    threshold = find_threshold(toys.generate_identity_embeddings(), 0.01)
    embeddings = toys.generate_identity_embeddings(likeness=likeness)
    result = evaluate_gate(embeddings, VERIFICATION, threshold=threshold, fmr=limit)
    assert result.verdict == verdict
    assert result.estimate == max(group.estimate for group in result.by_group.values())
    assert ("group g1" in result.headline) == (verdict == "fail")


def test_small_fmr_is_not_rounded_to_zero():
    embeddings = toys.generate_identity_embeddings()
    result = evaluate_gate(embeddings, VERIFICATION, threshold=0.6, fmr=0.01)
    assert 0 < result.estimate < 0.0005
    assert result.digits == 5
    assert f"rate {result.estimate:.5f} (" in result.details[0]


@pytest.mark.parametrize("fmr", [0.12, 0.2, 0.33])
def test_threshold_with_a_high_fmr_blocks_unless_an_fmr_limit_allows_it(fmr):
    embeddings = toys.generate_identity_embeddings()
    threshold = find_threshold(embeddings, fmr)
    arguments = {"fnmr": 0.1, "fmr_ratio": 3, "threshold": threshold}
    blocked = evaluate_gate(embeddings, VERIFICATION, **arguments)
    assert blocked.verdict == "invalid"
    assert "To allow over 10%, give the gate an fmr limit" in blocked.details[0]
    assert evaluate_gate(embeddings, VERIFICATION, fmr=0.4, **arguments).verdict == "pass"
    assert evaluate_gate(embeddings, VERIFICATION, fmr=0.01, threshold=threshold).verdict == "fail"
    parity = measure_verification_parity(embeddings, threshold=threshold)
    assert parity.fmr.estimate == pytest.approx(fmr, abs=0.02)


@pytest.mark.parametrize(("fmr", "is_stated"), [(0.001, False), (0.015, False), (0.08, True)])
def test_threshold_with_a_moderate_fmr_passes(fmr, is_stated):
    embeddings = toys.generate_identity_embeddings()
    threshold = find_threshold(embeddings, fmr)
    result = evaluate_gate(embeddings, VERIFICATION, threshold=threshold, fnmr=0.1)
    assert result.verdict == "pass"
    assert ("Gate that with fmr" in str(result)) == is_stated


def test_fmr_above_the_default_maximum_within_noise_is_inconclusive():
    embeddings = toys.generate_identity_embeddings(people=12)
    threshold = find_threshold(embeddings, 0.105)
    result = evaluate_gate(embeddings, VERIFICATION, threshold=threshold, fnmr=0.5)
    assert result.verdict == "inconclusive"
    assert "over 10% needs an fmr limit" in str(result)


def test_explicit_at_fmr_allows_a_high_rate_which_is_stated():
    result = evaluate_gate(toys.generate_identity_embeddings(), VERIFICATION, at_fmr=0.2, fnmr=0.1)
    assert result.verdict == "pass"
    assert "Gate that with fmr" in result.caveats[0]


def test_high_fmr_in_one_small_group_blocks_despite_a_low_at_fmr():
    large = toys.generate_identity_embeddings((0.3, 0.3), (0, 4.5), people=200)
    embeddings = toys.create_embeddings(
        large.vectors[:920], np.arange(920) // 800, identity=large.identity[:920]
    )
    result = evaluate_gate(embeddings, VERIFICATION, at_fmr=0.01, fnmr=0.2)
    assert result.verdict == "invalid"
    assert "impostor pairs match in 'g1'" in result.details[0]
    assert 0.1 < measure_verification_parity(embeddings, at_fmr=0.01).fmr.estimate < 0.5


def test_fmr_above_half_raises_in_a_measurement_but_an_fmr_limit_allows_it():
    embeddings = toys.generate_identity_embeddings(likeness=(7.3, 7.3))
    with pytest.raises(LeakageError, match="competent"):
        measure_verification_parity(embeddings, threshold=0.5)
    assert evaluate_gate(embeddings, VERIFICATION, threshold=0.5, fmr=0.95).verdict == "pass"


def test_fmr_limit_does_not_allow_a_threshold_that_rejects_all_pairs():
    embeddings = toys.generate_identity_embeddings()
    assert evaluate_gate(embeddings, VERIFICATION, threshold=0.99, fmr=0.01).verdict == "invalid"
    strict = evaluate_gate(embeddings, VERIFICATION, threshold=0.8, fmr=0.01)
    assert strict.verdict == "pass"
    assert "Gate that with fnmr" in strict.caveats[0]
