import numpy as np
import pytest
import toys
from gate_helpers import evaluate_gate

from pytest_leakage import (
    Embeddings,
    LeakageError,
    Predictions,
    measure_accuracy_parity,
    measure_verification_parity,
)
from pytest_leakage.config.request import Defaults, parse_request
from pytest_leakage.config.specs import ACCURACY, VERIFICATION
from pytest_leakage.data.provenance import Provenance


def replace_predictions(predictions, **changes):
    fields = {name: getattr(predictions, name) for name in ("truth", "predicted", "labels")}
    return Predictions(**fields | changes)


@pytest.mark.parametrize("limit", [{"ratio": 0.9}, {"gap": 0.08}])
@pytest.mark.parametrize(
    ("recalls", "per_group", "verdict"),
    [
        ((0.9, 0.9, 0.9), 1000, "pass"),
        ((0.9, 0.7, 0.9), 1000, "fail"),
        ((0.8,) * 7, 40, "inconclusive"),
        ((0.9, 0.5), 1000, "fail"),
        ((0.5, 0.5), 5000, "invalid"),
        ((0.52, 0.52), 20000, "invalid"),
    ],
)
def test_accuracy_gate_returns_the_expected_verdict(limit, recalls, per_group, verdict):
    check = evaluate_gate(toys.generate_predictions(recalls, per_group), ACCURACY, **limit)
    assert check.verdict == verdict
    assert ("group g1" in check.headline) == (verdict == "fail")
    assert (check.more_people is not None) == (verdict == "inconclusive")


def test_majority_class_predictor_is_invalid():
    truth = np.arange(2000) % 20 == 0
    check = evaluate_gate(
        Predictions(truth, [0] * 2000, {"g": np.arange(2000) % 3}), ACCURACY, ratio=0.9
    )
    assert (check.verdict, check.details[0][:10]) == ("invalid", "competent:")


def test_class_missing_from_a_group_is_invalid_and_named():
    truth = ["sad", "happy"] * 200 + ["happy"] * 100
    labels = {"g": ["a"] * 200 + ["b"] * 200 + ["c"] * 100}
    check = evaluate_gate(Predictions(truth, truth, labels), ACCURACY, ratio=0.9)
    assert check.verdict == "invalid"
    assert "'c' has no samples of class 'sad'" in check.details[0]


def test_inconsistent_class_spelling_is_rejected():
    with pytest.raises(LeakageError, match="spell a class in two ways"):
        Predictions(["sad", "Happy"], ["sad", "happy"], {"g": ["a", "b"]})


def test_identity_classes_are_omitted_from_messages():
    truth = [f"person {n}" for n in range(20)] * 10
    predictions = Predictions(truth, truth, {"g": [n % 2 for n in range(20)] * 10})
    assert "person" not in str(evaluate_gate(predictions, ACCURACY, ratio=0.9)).replace(
        "people", ""
    )
    assert measure_accuracy_parity(predictions, waive=["classes"]).recall == {"0": {}, "1": {}}


@pytest.mark.parametrize("groups", [["a"] * 60, ["a"] * 30 + ["b"] * 29 + ["c"]])
def test_too_few_groups_or_identities_are_invalid(groups):
    predictions = Predictions([0, 1] * 30, [0, 1] * 30, {"g": groups})
    assert evaluate_gate(predictions, ACCURACY, ratio=0.1).details[0].startswith("groups:")


def test_repeated_predictions_of_one_identity_count_once():
    original = toys.generate_predictions((0.9, 0.9), 40)
    copied = [
        list(column) * 50
        for column in (original.truth, original.predicted, original.labels["race"])
    ]
    repeated = Predictions(*copied[:2], {"race": copied[2]}, identity=list(range(80)) * 50)
    metrics = [vars(measure_accuracy_parity(value).ratio) for value in (original, repeated)]
    assert metrics[1] == pytest.approx(metrics[0])


def test_missing_prediction_is_incorrect_and_missing_truth_is_excluded():
    clean = toys.generate_predictions((1, 1), 200)
    silent = replace_predictions(clean, predicted=[None] * 100 + list(clean.predicted[100:]))
    assert evaluate_gate(silent, ACCURACY, ratio=0.9).verdict == "fail"
    check = evaluate_gate(
        replace_predictions(clean, truth=[np.nan] * 100 + list(clean.truth[100:])),
        ACCURACY,
        ratio=0.9,
    )
    assert (check.verdict, check.by_group["g0"].n) == ("pass", 100)
    assert "100 items have no true class" in str(check)
    assert "not a copy of truth" in str(check)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x == 1,
        lambda x: x.astype(float),
        lambda x: x[:, None],
        lambda x: x.astype(float).astype(str),
    ],
)
def test_classes_match_across_dtypes(convert):
    clean = toys.generate_predictions()
    again = replace_predictions(clean, predicted=convert(np.array(clean.predicted, dtype=int)))
    assert again.predicted == clean.predicted


@pytest.mark.parametrize(
    ("predicted", "expected_message"),
    [
        ([0.2, 1.0], "holds scores"),
        ([[0.2, 0.8], [0.9, 0.1]], "argmax"),
        (["no", "yes"], "no value of predicted is a class of truth"),
        ([1], "1 values for 2 items"),
    ],
)
def test_non_class_predictions_are_rejected(predicted, expected_message):
    with pytest.raises(LeakageError, match=expected_message):
        Predictions([0, 1], predicted, {"g": ["a", "b"]})


@pytest.mark.parametrize(
    ("shape", "limit", "verdict"),
    [
        ({}, {"fnmr": 0.1}, "pass"),
        ({}, {"fnmr_gap": 0.1}, "pass"),
        ({}, {"fmr_ratio": 2}, "pass"),
        ({"noise": (0.5, 1.2)}, {"fnmr": 0.1}, "fail"),
        ({"noise": (0.5, 1.2)}, {"fnmr_gap": 0.1}, "fail"),
        ({"likeness": (0, 3)}, {"fmr_ratio": 2}, "fail"),
        ({"people": 12}, {"fnmr": 0.05}, "inconclusive"),
        ({"noise": (50, 50)}, {"fnmr_gap": 0.1}, "invalid"),
        ({"images": 1}, {"fnmr": 0.1}, "invalid"),
    ],
)
def test_verification_gate_returns_the_expected_verdict(shape, limit, verdict):
    check = evaluate_gate(
        toys.generate_identity_embeddings(**shape), VERIFICATION, at_fmr=0.01, **limit
    )
    assert check.verdict == verdict
    assert ("group g1" in check.headline) == (verdict == "fail")


@pytest.mark.parametrize("limit", [{"fnmr": 0.1}, {"fnmr_gap": 0.1}, {"fmr_ratio": 2}])
@pytest.mark.parametrize("threshold", [-0.9, 0.99])
def test_threshold_that_accepts_or_rejects_all_pairs_is_invalid(threshold, limit):
    check = evaluate_gate(
        toys.generate_identity_embeddings(), VERIFICATION, threshold=threshold, **limit
    )
    assert (check.verdict, check.details[0][:10]) == ("invalid", "competent:")


def test_fmr_ratio_is_unbounded_without_false_matches():
    nobody = evaluate_gate(
        toys.generate_identity_embeddings((0.1, 0.1)), VERIFICATION, threshold=0.9, fmr_ratio=100
    )
    assert (nobody.verdict, nobody.estimate, nobody.high) == ("inconclusive", None, None)
    assert "too few false matches" in str(nobody)
    one_sided = evaluate_gate(
        toys.generate_identity_embeddings((0.1, 0.1), (0, 9)),
        VERIFICATION,
        threshold=0.8,
        fmr_ratio=5,
    )
    assert (one_sided.verdict, one_sided.estimate) == ("fail", None)
    assert one_sided.low > 5


def test_at_fmr_with_too_few_impostor_pairs_is_inconclusive():
    check = evaluate_gate(
        toys.generate_identity_embeddings((0.1, 0.1)), VERIFICATION, at_fmr=1e-6, fnmr=0.2
    )
    assert check.verdict == "inconclusive"
    assert "impostor pairs are too few for at_fmr=1e-06" in str(check)


def test_duplicate_images_do_not_form_genuine_pairs():
    original = toys.generate_identity_embeddings((0.9, 0.9))
    thrice = Embeddings(
        np.tile(original.vectors, (3, 1)),
        {"race": original.labels["race"] * 3},
        original.identity * 3,
    )
    assert measure_verification_parity(thrice, at_fmr=0.01) == measure_verification_parity(
        original, at_fmr=0.01
    )


def test_verification_reports_a_low_keep_rate():
    whole = toys.generate_identity_embeddings()
    kept = (np.arange(800) < 400) | (np.arange(800) % 4 > 0)
    subsampled = Embeddings(whole.vectors[kept], whole.labels, whole.identity, kept)
    assert "300 of 400 were kept of g1" in str(
        evaluate_gate(subsampled, VERIFICATION, at_fmr=0.01, fnmr=0.2)
    )


def test_equal_vectors_of_different_identities_are_a_false_match():
    embeddings = toys.generate_identity_embeddings()
    vectors = embeddings.vectors.copy()
    vectors[400::4] = np.repeat(vectors[400::40], 10, axis=0)
    collided = Embeddings(vectors, embeddings.labels, embeddings.identity)
    assert evaluate_gate(collided, VERIFICATION, threshold=0.55, fmr_ratio=2).verdict == "fail"


@pytest.mark.parametrize("other", [None, "someone else"])
def test_duplicate_image_with_another_identity_is_not_a_false_match(other):
    original = toys.generate_identity_embeddings()
    keys = tuple(f"{row:03}" for row in (0, *range(800))) if other else None
    duplicated = Embeddings(
        original.vectors[[0, *range(800)]],
        {"race": ["g0", *original.labels["race"]]},
        [other, *original.identity],
        provenance=Provenance(item_keys=keys),
    )
    result = [measure_verification_parity(value, threshold=0.5) for value in (original, duplicated)]
    assert result[0] == result[1]


@pytest.mark.parametrize(
    ("likeness", "limit", "verdict"),
    [
        ((0, 30), {"fnmr": 0.1}, "invalid"),
        ((7.3, 7.3), {"fmr_ratio": 2}, "invalid"),
        ((0, 30), {"fmr_ratio": 2}, "fail"),
    ],
)
def test_group_fmr_above_half_never_passes(likeness, limit, verdict):
    check = evaluate_gate(
        toys.generate_identity_embeddings(likeness=likeness), VERIFICATION, threshold=0.5, **limit
    )
    assert check.verdict == verdict
    assert ("give the gate an fmr limit" in str(check)) == (verdict == "invalid")


@pytest.mark.parametrize("point", [{"threshold": 0.5}, {"at_fmr": 0.01}])
@pytest.mark.parametrize("bits", [40, 96])
def test_tied_scores_of_binary_codes_get_the_same_decision(bits, point):
    embeddings = toys.generate_identity_embeddings(dimensions=bits)
    codes, identity = np.sign(embeddings.vectors), np.arange(400) // 4
    result = measure_verification_parity(
        Embeddings(codes, embeddings.labels, embeddings.identity), **point
    )
    matches = codes[:400] @ codes[:400].T / bits >= result.threshold
    is_genuine = np.triu(identity[:, None] == identity, 1)
    assert result.by_group["g0"].fnmr.estimate == pytest.approx(1 - matches[is_genuine].mean())
    assert result.by_group["g0"].false_matches == matches[identity[:, None] < identity].sum()


def test_two_operating_points_in_settings_are_rejected():
    defaults = Defaults(numbers={"at_fmr": 0.01, "threshold": 0.4})
    with pytest.raises(LeakageError, match="leakage_at_fmr and leakage_threshold are both set"):
        parse_request(VERIFICATION, (), {"fnmr": 0.1}, defaults)


@pytest.mark.parametrize(("recall", "verdict"), [(0.5, "invalid"), (0.9, "pass")])
def test_random_classifier_is_invalid_with_classes_waived(recall, verdict):
    shared, offsets = toys.generate_predictions((recall, recall), 2000), np.repeat([0, 2], 2000)
    truth, predicted = (
        np.array(value, int) + offsets for value in (shared.truth, shared.predicted)
    )
    apart = replace_predictions(shared, truth=truth, predicted=predicted)
    assert evaluate_gate(apart, ACCURACY, ratio=0.8, waive="classes").verdict == verdict


def test_all_missing_truth_is_invalid():
    blank = replace_predictions(toys.generate_predictions(per_group=10), truth=[None] * 20)
    assert "'g0' has 0 kept of 10" in str(evaluate_gate(blank, ACCURACY, ratio=0.9))


def test_duplicate_table_rows_do_not_narrow_the_interval(tmp_path):
    original = toys.generate_predictions(per_group=60)
    columns = range(120), original.truth, original.predicted, original.labels["race"]
    rows = ["{}.jpg,{},{},{}".format(*row) for row in zip(*columns, strict=True)]
    (tmp_path / "answers.csv").write_text("\n".join(["file,truth,predicted,race", *rows * 20]))
    repeated = Predictions.from_table(tmp_path / "answers.csv")
    metrics = [vars(measure_accuracy_parity(value).ratio) for value in (original, repeated)]
    assert metrics[1] == pytest.approx(metrics[0])
