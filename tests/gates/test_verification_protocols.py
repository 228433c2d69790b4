"""Verdicts with roles, listed pairs, missing identities, relative rates and the NIST preset."""

import numpy as np
import pair_data
import pytest
import toys
from gate_helpers import evaluate_gate

from pytest_leakage import Embeddings, LeakageError, PairScores, ProbeSet
from pytest_leakage import measure_verification_parity as measure
from pytest_leakage.config.request import Defaults, parse_request
from pytest_leakage.config.specs import VERIFICATION

PRESET = "nist-sp-800-63a"


def evaluate_pairs(columns, has_identity=True, **marker):
    pairs = pair_data.create_pair_scores(columns, has_identity)
    return evaluate_gate(pairs, VERIFICATION, threshold=1.5, **marker)


def test_roles_expose_a_failure_that_pairs_of_probes_dilute():
    embeddings = toys.generate_identity_embeddings(images=12)
    noise = np.random.default_rng(1).standard_normal((100, 32))
    embeddings.vectors[1200::12] += 2 * noise  # the second group's documents
    marker = {"threshold": 0.45, "fnmr": 0.2}
    assert evaluate_gate(embeddings, VERIFICATION, **marker).verdict == "pass"
    with_roles = pair_data.add_roles(embeddings, ["Document", *["selfie"] * 11])
    result = evaluate_gate(with_roles, VERIFICATION, **marker)
    assert (result.verdict, result.by_group["g1"].n) == ("fail", 1100)


@pytest.mark.parametrize(
    ("roles", "message"),
    [(["probe"], "no item has the role reference"), (["reference", "prob"], "40 of 80 items")],
)
def test_incomplete_roles_are_rejected(roles, message):
    embeddings = pair_data.add_roles(toys.generate_identity_embeddings(people=10), roles)
    with pytest.raises(LeakageError, match=message):
        measure(embeddings, threshold=0.4)


def test_role_column_of_job_titles_is_an_attribute():
    embeddings = pair_data.add_roles(toys.generate_identity_embeddings(), ["nurse", "doctor"])
    result = evaluate_gate(embeddings, VERIFICATION, attribute="race", threshold=0.4, fnmr=0.1)
    assert (result.verdict, result.by_group["g0"].n) == ("pass", 600)
    assert result.caveats == ["no value of role is reference or probe, so all pairs were scored"]


def test_sampling_takes_a_reference_and_a_probe_of_each_identity():
    labels = {"race": ["a"] * 200, "role": ["reference", *["probe"] * 9] * 20}
    probe_set = ProbeSet([f"{n}.jpg" for n in range(200)], labels, np.arange(200) // 10)
    sample = probe_set.at_most("race", 20, images_each=2)
    assert len(set(zip(sample.identity, sample.labels["role"], strict=True))) == 20
    assert len(set(sample.identity)) == 10


def test_losing_most_references_prevents_a_pass():
    full = pair_data.add_roles(toys.generate_identity_embeddings(), ["reference", *["probe"] * 3])
    kept = ~np.isin(np.arange(800), np.arange(0, 280, 4))
    embeddings = Embeddings(full.vectors[kept], full.labels, full.identity, kept)
    result = evaluate_gate(embeddings, VERIFICATION, threshold=0.4, fnmr=0.3)
    assert result.verdict == "inconclusive"
    assert "references are 30% for 'g0'" in result.details[-1]


@pytest.mark.parametrize(
    ("missing_count", "marker", "verdict", "text"),
    [
        (240, {"fnmr": 0.3}, "invalid", "with an identity are 40% for 'g0' (160 of 400)"),
        (240, {"fmr": 1e-4}, "invalid", "identified:"),
        (240, {"fnmr": 1e-4}, "fail", "fails to recognise"),
        (240, {"fnmr": 0.3, "waive": "identified"}, "pass", "only 160 of 400 have one in g0"),
        (80, {"fnmr": 0.3}, "pass", "only 320 of 400 have one in g0"),
    ],
)
def test_group_that_mostly_lacks_an_identity_cannot_pass(missing_count, marker, verdict, text):
    embeddings = toys.generate_identity_embeddings()
    embeddings.identity = (None,) * missing_count + embeddings.identity[missing_count:]
    result = evaluate_gate(embeddings, VERIFICATION, threshold=0.6, **marker)
    assert result.verdict == verdict
    assert text in str(result)


def test_repeating_a_persons_pairs_narrows_the_bounds_only_without_identity():
    columns = pair_data.generate_pair_columns()
    repeated = {name: np.tile(cells, 9) for name, cells in columns.items()}
    single, with_identity = (evaluate_pairs(x, fnmr=0.2) for x in (columns, repeated))
    assert with_identity.high == pytest.approx(single.high)
    assert with_identity.caveats == single.caveats
    anonymous = evaluate_pairs(repeated, has_identity=False, fnmr=0.2)
    assert anonymous.high < single.high - 0.01
    assert "no identity, so the bounds assume that they are independent" in anonymous.caveats[0]


def test_group_whose_genuine_pairs_mostly_lack_a_score_cannot_pass():
    columns = pair_data.generate_pair_columns()
    columns["score"][:400:2] = np.nan
    result = evaluate_pairs(columns, fnmr=0.3)
    assert result.verdict == "inconclusive"
    assert "genuine pairs are 33% for 'g0'" in result.details[-1]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda x: x | {"score": -x["score"]}, "must be higher for closer images"),
        (lambda x: x | {"score": np.r_[np.inf, x["score"][1:]]}, "1 of 1,200 scores"),
        (lambda x: x | {"score": x["score"] * np.nan}, "'g0' has 0 in an impostor pair"),
        (lambda x: {k: v[::2] for k, v in x.items()}, "'g0' has 0 in an impostor pair"),
        (lambda x: {k: v[1::2] for k, v in x.items()}, "'g0' has 0 in a genuine pair"),
        (lambda x: {k: v[:600] for k, v in x.items()}, "only one group"),
        (lambda x: x | {"race": [None] * 1200}, "no labelled item"),
    ],
)
def test_broken_pairs_are_invalid(change, text):
    result = evaluate_pairs(change(pair_data.generate_pair_columns()), fnmr_gap=0.3)
    assert result.verdict == "invalid"
    assert text in str(result)


def test_distances_give_the_rates_of_their_negation():
    columns = pair_data.generate_pair_columns()
    expected = measure(pair_data.create_pair_scores(columns), threshold=1.5).by_group
    distances = columns | {"score": 10 - columns["score"]}
    declared = pair_data.create_pair_scores(distances, is_distance=True)
    assert measure(declared, threshold=8.5).by_group == expected
    plain = pair_data.create_pair_scores(distances)
    assert measure(plain, threshold=8.5, comparator="euclidean").by_group == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [1], {"race": "ab"}), "is_genuine has 1 values for 2 pairs"),
        (([1, 2], [1, 2], {"race": ["a", "b"]}), "is_genuine must be 1 or 0"),
        (([[1, 2]], [1], {"race": ["a"]}), "one number per pair"),
        (([1, 2], [1, 0], {"race": ["a", "b"]}, [7, 8]), "identity must be two sequences"),
        (([1, 2], [0, 1], {"race": ["a", "b"]}, ([7, 7], [7, 8])), "contradicts identity in 2 of"),
        (([], [], {"race": []}), "there are no pairs"),
        ((None, [1], {"race": ["a"]}), "the pairs have no scores"),
    ],
)
def test_invalid_pair_scores_are_rejected(arguments, message):
    with pytest.raises(LeakageError, match=message):
        measure(PairScores(*arguments), threshold=1.5)


@pytest.mark.parametrize(
    ("means", "per_group", "verdict"), [((3, 3), 4000, "pass"), ((3, 2), 600, "fail")]
)
def test_relative_fnmr_verdicts(means, per_group, verdict):
    columns = pair_data.generate_pair_columns(per_group, means)
    assert evaluate_pairs(columns, relative_fnmr=1.25).verdict == verdict


@pytest.mark.parametrize("metric", ["relative_fmr", "relative_fnmr"])
def test_suggested_pair_count_decides_a_relative_rate(metric):
    columns = pair_data.generate_pair_columns(200, (3, 3, 3))
    for name in ("score", "is_genuine"):  # equal rates in all groups
        columns[name] = np.tile(columns[name][:400], 3)
    result = evaluate_pairs(columns, has_identity=False, **{metric: 1.25})
    assert result.verdict == "inconclusive"
    assert f"about {result.more_pairs:,} more" in result.details[-1]
    factor = 1 + result.more_pairs / 200
    for copies, verdict in ((int(0.7 * factor), "inconclusive"), (int(factor) + 1, "pass")):
        larger = {name: np.tile(cells, copies) for name, cells in columns.items()}
        assert evaluate_pairs(larger, has_identity=False, **{metric: 1.25}).verdict == verdict


def test_relative_rate_without_errors_is_inconclusive_and_gives_a_minimum():
    embeddings = toys.generate_identity_embeddings(noise=(0.1, 0.1))
    result = evaluate_gate(embeddings, VERIFICATION, threshold=0.7, relative_fnmr=1.25)
    assert (result.verdict, result.estimate) == ("inconclusive", 1)
    assert "there are no false non-matches" in result.details[-2]
    assert result.more_people > 1000


@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ({"threshold": 0.4}, {"overall_fmr": 1e-4, "overall_fnmr": 0.01}),
        ({"at_fmr": 1e-3}, {"overall_fmr": 1e-4, "overall_fnmr": 0.01}),
        ({"at_fmr": 1e-4}, {"overall_fnmr": 0.01}),
        (
            {"threshold": 0.4, "fnmr": 0.05, "relative_fmr": 2},
            {"overall_fmr": 1e-4, "fnmr": 0.05, "relative_fmr": 2},
        ),
    ],
)
def test_explicit_limits_override_the_preset_and_settings_do_not(marker, expected):
    defaults = Defaults(numbers={"overall_fnmr": 0.5})
    request = parse_request(VERIFICATION, (), {"preset": PRESET, **marker}, defaults)
    assert request.limits == {"relative_fmr": 1.25, "relative_fnmr": 1.25} | expected


@pytest.mark.parametrize(
    ("preset", "message"), [("nist", "Choose from: nist-sp-800-63a"), (PRESET, "or threshold")]
)
def test_unknown_preset_or_missing_threshold_is_rejected(preset, message):
    with pytest.raises(LeakageError, match=message):
        parse_request(VERIFICATION, (), {"preset": preset}, Defaults())


def generate_hub_columns(hub_count, is_alternating=False):
    """Return pairs whose impostors all have one of `hub_count` identities a group on one side."""
    columns = pair_data.generate_pair_columns()
    numbers = np.arange(1200) // 2
    hubs = 2 * (numbers // 300 * 300 + numbers % hub_count)
    first = np.where(columns["is_genuine"], columns["identity1"], hubs)
    sides = np.stack([first, columns["identity2"]])
    if is_alternating:
        sides[:, :300] = sides[::-1, :300].copy()
    return columns | {"identity1": sides[0], "identity2": sides[1]}


@pytest.mark.parametrize("is_alternating", [False, True])
@pytest.mark.parametrize("hub_count", [1, 2, 5, 10])
def test_fmr_needs_ten_identities_on_each_side(hub_count, is_alternating):
    columns = generate_hub_columns(hub_count, is_alternating)
    result = evaluate_pairs(columns, fmr=0.999)
    assert result.verdict == ("pass" if hub_count == 10 else "inconclusive")
    assert (f"about {hub_count} distinct people on one side" in str(result)) == (hub_count < 10)
    assert evaluate_pairs(columns, fnmr=0.3, waive="competent").verdict == "pass"


def test_estimated_threshold_needs_identities_on_each_side():
    pairs = pair_data.create_pair_scores(generate_hub_columns(2))
    result = evaluate_gate(pairs, VERIFICATION, at_fmr=0.05, fnmr=0.9)
    assert result.verdict == "inconclusive"
    assert "all groups have about 4 distinct people" in str(result)


def test_one_frequent_identity_or_a_small_balanced_group_can_pass():
    columns = pair_data.generate_pair_columns()
    columns["identity1"][1:90:2] = 0  # 15% of the group's impostor pairs
    assert evaluate_pairs(columns, fmr=0.3).verdict == "pass"
    small = toys.generate_identity_embeddings(people=6)
    assert evaluate_gate(small, VERIFICATION, threshold=0.6, fmr=0.5).verdict == "pass"


@pytest.mark.parametrize(("reference_count", "verdict"), [(5, "inconclusive"), (12, "pass")])
def test_few_references_cannot_bound_the_fmr(reference_count, verdict):
    rows = np.arange(800)
    is_reference = (rows % 4 == 0) & (rows % 400 < 4 * reference_count)
    roles = np.where(is_reference, "reference", "probe")
    embeddings = pair_data.add_roles(toys.generate_identity_embeddings(), roles)
    assert evaluate_gate(embeddings, VERIFICATION, threshold=0.6, fmr=0.3).verdict == verdict


def test_suggested_pair_count_ignores_correlated_pairs():
    columns = pair_data.generate_pair_columns(20, (9, 9))
    repeated = {name: np.tile(cells, 50) for name, cells in columns.items()}
    count = evaluate_pairs(repeated, fnmr=0.01, waive="competent").more_pairs
    for added_count, verdict in ((count, "pass"), (int(0.8 * count), "inconclusive")):
        larger = pair_data.generate_pair_columns(20 + added_count, (9, 9))
        assert evaluate_pairs(larger, fnmr=0.01, waive="competent").verdict == verdict


def test_transposed_comparator_is_rejected_on_square_blocks():
    embeddings = toys.generate_identity_embeddings(images=2, people=20)
    embeddings = pair_data.add_roles(embeddings, ["reference", "probe"])
    with pytest.raises(LeakageError, match=r"of shape \(2, 3\), not \(3, 2\)"):
        measure(embeddings, threshold=0.4, comparator=lambda a, b: pair_data.compute_cosines(b, a))
