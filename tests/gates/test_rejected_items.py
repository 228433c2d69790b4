"""No gate passes on a remnant of a group, and a breach among the kept items remains a failure."""

import numpy as np
import pytest
import toys
from gate_helpers import evaluate_gate

from pytest_leakage import (
    Embeddings,
    LeakageError,
    Predictions,
    measure_leakage,
    measure_verification_parity,
)
from pytest_leakage.config.specs import ACCURACY, VERIFICATION


def reject_items(embeddings, rates):
    """Keep the first items of each group. The groups must be contiguous and of equal size."""
    per_group = len(embeddings) // len(rates)
    kept = np.concatenate([np.arange(per_group) < round(rate * per_group) for rate in rates])
    return Embeddings(embeddings.vectors[kept], embeddings.labels, embeddings.identity, kept)


def generate_rejected_embeddings(rates, per_group=1000, shift=0.0):
    embeddings = toys.generate_embeddings(per_group=per_group, groups=len(rates), shift=shift)
    return reject_items(embeddings, rates)


@pytest.mark.parametrize("rates", [(1, 0.13), (0.8, 0.12), (1, 1, 0.49)])
def test_mostly_rejected_group_prevents_an_auc_pass(rates):
    embeddings = generate_rejected_embeddings(rates)
    result = evaluate_gate(embeddings, auc=0.7)
    assert (result.verdict, result.more_people) == ("inconclusive", None)
    assert f"{rates[-1]:.0%} for 'g{len(rates) - 1}'" in str(result)
    assert evaluate_gate(embeddings, auc=0.7, waive="enough_kept").verdict == "pass"


@pytest.mark.parametrize("rates", [(1, 0.1), (0.8, 0.1)])
def test_mostly_rejected_group_prevents_a_verification_pass(rates):
    embeddings = reject_items(toys.generate_identity_embeddings(people=600), rates)
    arguments = {"at_fmr": 0.001, "fnmr": 0.5}
    assert evaluate_gate(embeddings, VERIFICATION, **arguments).verdict == "inconclusive"
    waived = evaluate_gate(embeddings, VERIFICATION, waive="enough_kept", **arguments)
    assert waived.verdict == "pass"


@pytest.mark.parametrize("rates", [(1, 0.1), (0.8, 0.1), (0.3, 0.3)])
def test_breach_among_the_kept_items_fails(rates):
    leaky = evaluate_gate(generate_rejected_embeddings(rates, 500, shift=3), auc=0.65)
    noisy = reject_items(toys.generate_identity_embeddings((0.5, 1.2), people=300), rates)
    for result in (leaky, evaluate_gate(noisy, VERIFICATION, at_fmr=0.01, fnmr=0.05)):
        assert result.verdict == "fail"
        assert "enough_kept" in str(result)


@pytest.mark.parametrize(
    ("rates", "recall", "verdict"),
    [
        ((1, 0.1), 0.9, "inconclusive"),
        ((0.6, 0.1), 0.9, "inconclusive"),
        ((1, 0.1), 0.55, "fail"),
        ((1, 0.5), 0.9, "pass"),
        ((0.2, 0.15), 0.9, "pass"),
    ],
)
def test_group_that_mostly_lacks_a_true_class_prevents_an_accuracy_pass(rates, recall, verdict):
    source = toys.generate_predictions((0.9, recall), per_group=2000)
    truth = [
        label if row % 2000 < 2000 * rates[row // 2000] else None
        for row, label in enumerate(source.truth)
    ]
    predictions = Predictions(truth, source.predicted, source.labels)
    assert evaluate_gate(predictions, ACCURACY, ratio=0.8).verdict == verdict


def test_groups_that_keep_half_of_their_items_pass():
    assert evaluate_gate(generate_rejected_embeddings((1, 0.5), 500), auc=0.7).verdict == "pass"


@pytest.mark.parametrize("limit", [{"keep_rate_gap": 0.03}, {"min_keep_rate": 0.9}])
def test_unequal_low_keep_rates_fail_with_the_rates_by_group(limit):
    result = evaluate_gate(generate_rejected_embeddings((38 / 120, 60 / 120), 120), **limit)
    assert result.verdict == "fail"
    assert "32% for 'g0' (38 of 120), 50% for 'g1' (60 of 120)" in str(result)
    assert "upright RGB" not in str(result)


@pytest.mark.parametrize("rate", [0, 0.3])
def test_equal_low_keep_rates_fail_a_floor_with_the_detector_hint(rate):
    result = evaluate_gate(generate_rejected_embeddings((rate, rate), 200), min_keep_rate=0.9)
    assert result.verdict == "fail"
    assert "upright RGB" in str(result)


@pytest.mark.parametrize("rates", [(0, 0), (0.2, 0.2), (0.1, 0.2)])
@pytest.mark.parametrize("limit", [{"keep_rate_gap": 0.5}, {"min_keep_rate": 0.01}])
def test_keep_rate_limit_never_passes_if_most_items_are_rejected(rates, limit):
    assert evaluate_gate(generate_rejected_embeddings(rates), **limit).is_blocking


def test_keep_rate_limit_may_allow_one_mostly_rejected_group():
    embeddings = generate_rejected_embeddings((1, 1, 0.45))
    assert evaluate_gate(embeddings, min_keep_rate=0.4).verdict == "pass"


def test_keep_rate_gap_fails_beside_an_auc_that_cannot_be_measured(project):
    project.write_fixtures(
        "vectors, groups = toys.generate_vectors(100, groups=3)",
        embeddings="toys.create_embeddings(vectors[:200], groups, kept=groups < 2)",
    )
    project.write_gates("auc=0.7, keep_rate_gap=0.05")
    project.run().assert_outcomes(failed=1)
    verdicts = {check["metric"]: check["verdict"] for check in project.checks}
    assert verdicts == {"auc": "invalid", "keep_rate_gap": "fail"}


def test_message_lists_the_lowest_and_the_highest_of_many_groups():
    embeddings = generate_rejected_embeddings(np.linspace(0.1, 0.7, 13), 100)
    message = str(evaluate_gate(embeddings, min_keep_rate=0.9))
    assert "40% for 'g6' (40 of 100), ..., 70% for 'g12' (70 of 100)" in message


def test_measurement_functions_raise_if_most_items_are_rejected():
    embeddings = reject_items(toys.generate_identity_embeddings(), (0.2, 0.6))
    with pytest.raises(LeakageError, match="enough_kept"):
        measure_leakage(embeddings)
    with pytest.raises(LeakageError, match="enough_kept"):
        measure_verification_parity(embeddings, at_fmr=0.01)


DETECT_FEW_OF_GROUP_B = """
    def detect_faces(images):
        is_kept = [np.asarray(image)[..., 0].mean() < 150 or image.tobytes()[1] % 4 == 0
                   for image in images]
        return [Face((0, 0, 24, 24)) if flag else None for flag in is_kept]
"""


def test_mostly_rejected_group_blocks_even_if_inconclusive_results_only_warn(project):
    project.write_fixtures(
        DETECT_FEW_OF_GROUP_B,
        probe_set="toys.generate_probe_set(300, tint=75)",
        embedder="toys.embed_green_channel",
        detector="detect_faces",
    )
    project.write_settings(inconclusive="warn")
    project.write_gates("auc=0.8", "auc=0.8, keep_rate_gap=0.05")
    result = project.run("--leakage-update-baseline")
    result.assert_outcomes(failed=2)
    assert project.verdicts == ["inconclusive", "fail"]
    result.stdout.fnmatch_lines(["*enough_kept: the keep rates are *% for 'b' (* of 300), *"])
    assert not (project.path / "leakage-baseline.json").exists()


def test_fail_fast_stops_at_a_keep_rate_gap_of_a_mostly_rejected_group(project):
    project.write_fixtures(
        DETECT_FEW_OF_GROUP_B,
        probe_set="toys.generate_probe_set(300, tint=75)",
        embedder="toys.embed_green_channel",
        detector="detect_faces",
    )
    project.write_gates("keep_rate_gap=0.05")
    project.run("--leakage-fail-fast").assert_outcomes(failed=1)
    assert project.verdicts == ["fail"]
    assert project.measurement["stopped_early"]["items"] < 600
