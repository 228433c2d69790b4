import numpy as np
import pytest
import toys
from gate_helpers import evaluate_gate
from search_reference import compute_cosines, generate_gallery

from pytest_leakage import (
    Embeddings,
    LeakageError,
    measure_identification_parity,
)
from pytest_leakage.config.specs import IDENTIFICATION, NIST_PRESET


def evaluate_search(embeddings, **marker):
    return evaluate_gate(embeddings, IDENTIFICATION, **marker)


@pytest.mark.parametrize(
    ("limit", "disadvantage"),
    [
        ({"fpir": 0.1, "threshold": 0.62}, {"likeness": (0, 4)}),
        ({"fnir": 0.1, "threshold": 0.62}, {"noise": (0.5, 1)}),
        ({"fpir_ratio": 3, "at_fpir": 0.1}, {"likeness": (0, 3)}),
    ],
)
def test_limit_passes_equal_groups_and_names_worse_one(limit, disadvantage):
    assert evaluate_search(generate_gallery(people=200), **limit).verdict == "pass"
    result = evaluate_search(generate_gallery(people=200, **disadvantage), **limit)
    assert result.verdict == "fail"
    assert "group g1" in result.headline
    assert "in a gallery of 400 identities" in result.details[0]


@pytest.mark.parametrize("metric", ["fpir", "overall_fpir"])
def test_suggested_number_of_probes_decides_rate_with_no_errors(metric):
    def evaluate_with(added_count):
        gallery = generate_gallery(images=2, people=100 + added_count, noise=(0.1, 0.1))
        is_used = np.arange(len(gallery)) // 2 % (100 + added_count) < 100
        is_used |= np.array(gallery.labels["role"]) == "probe"
        labels = {name: np.array(column)[is_used] for name, column in gallery.labels.items()}
        data = Embeddings(gallery.vectors[is_used], labels, np.array(gallery.identity)[is_used])
        return evaluate_search(data, threshold=0.9, **{metric: 0.005})

    result = evaluate_with(0)
    assert (result.verdict, result.estimate) == ("inconclusive", 0)
    assert f"about {result.more_people:,} more people per group" in str(result)
    assert evaluate_with(result.more_people).verdict == "pass"
    assert evaluate_with(int(0.8 * result.more_people)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("marker", "reason"),
    [
        ({"fnir": 0.9, "at_fpir": 0.001}, "600 non-mated searches are too few for at_fpir=0.001"),
        ({"fpir_ratio": 100, "threshold": 0.75}, "too few false positives to bound the ratio"),
        ({"fnir": 0.5, "threshold": 0.535}, "over 10% needs an fpir limit"),
    ],
)
def test_weak_evidence_is_inconclusive(marker, reason):
    result = evaluate_search(generate_gallery(), **marker)
    assert reason in str(result)
    assert result.verdict == "inconclusive"
    assert result.more_people


@pytest.mark.parametrize(
    "marker",
    [
        {"fpir": 0.5, "threshold": 0.99},
        {"fnir": 0.5, "threshold": 0.1},
        {"fpir_ratio": 3, "threshold": 0.1},
        {"fpir": 0.5, "threshold": 0.1, "comparator": "euclidean"},
        {"fpir": 0.5, "at_fpir": 0.1, "comparator": lambda a, b: -compute_cosines(a, b)},
        {"fpir": 0.5, "at_fpir": 0.1, "comparator": lambda a, b: np.ones((len(a), len(b)))},
        {"fnir": 0.5, "threshold": 1, "comparator": lambda a, b: np.ones((len(a), len(b)))},
    ],
)
def test_degenerate_threshold_or_comparator_is_invalid(marker):
    result = evaluate_search(generate_gallery(), **marker)
    assert result.verdict == "invalid"
    assert result.details[0].startswith("competent: ")


@pytest.mark.parametrize(
    ("corrupt_vectors", "check"),
    [
        (np.ones_like, "distinct"),
        (lambda x: x * np.nan, "finite"),
        (lambda x: 1e-4 * x + 1, "competent"),
        (np.random.default_rng(0).permutation, "row_order"),
    ],
)
def test_broken_pipeline_is_invalid(corrupt_vectors, check):
    gallery = generate_gallery()
    gallery.vectors = corrupt_vectors(gallery.vectors)
    result = evaluate_search(gallery, fpir=0.5, at_fpir=0.1)
    assert result.verdict == "invalid"
    assert f"{check}: " in str(result)
    with pytest.raises(LeakageError, match=check):
        measure_identification_parity(gallery, at_fpir=0.1)


def test_rejected_references_prevent_pass():
    """They shrink the gallery, which lowers the FPIR, although most items are kept."""
    gallery = generate_gallery()
    kept = np.ones(len(gallery), bool)
    kept[0:280:4] = False
    data = Embeddings(gallery.vectors[kept], gallery.labels, gallery.identity, kept)
    result = evaluate_search(data, fpir=0.5, threshold=0.6)
    assert result.is_blocking
    assert "references" in str(result)


def test_group_without_mated_searches_is_invalid():
    gallery = generate_gallery()
    gallery.labels["role"] = gallery.labels["role"][:400] + ("probe",) * 400
    result = evaluate_search(gallery, fpir=0.5, threshold=0.6)
    assert result.verdict == "invalid"
    assert "'g1' has 0 with a reference and a different probe" in str(result)


def test_pass_states_high_rate_without_limit_and_anonymous_probes():
    gallery = generate_gallery(noise=(0.5, 1.5))
    gallery.identity = (None,) * 8 + gallery.identity[8:]
    result = evaluate_search(gallery, fpir=0.5, threshold=0.62)
    assert result.verdict == "pass"
    assert "of mated searches miss in g1. Gate that with fnir" in str(result)
    assert "6 probes have no identity" in str(result)


def test_preset_limits_overall_fpir_unless_overridden():
    gallery = generate_gallery(noise=(0.1, 0.1), people=90)
    result = evaluate_search(gallery, preset=NIST_PRESET, threshold=0.9)
    assert (result.metric, result.limit, result.verdict) == ("overall_fpir", 0.001, "inconclusive")
    assert "operational gallery of up to 200" in str(result)
    assert evaluate_search(gallery, preset=NIST_PRESET, threshold=0.9, fpir=0.1).verdict == "pass"


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ({"fpir": 0.1}, "needs either at_fpir or threshold"),
        ({"fpir": 0.1, "at_fmr": 0.1}, "Did you mean 'at_fpir'"),
        ({"fpir": 0.1, "threshold": 60}, "must lie between -1 and 1"),
        ({"preset": NIST_PRESET, "at_fpir": 0.001}, "has nothing to test"),
    ],
)
def test_invalid_arguments_are_refused(marker, message):
    with pytest.raises(LeakageError, match=message):
        evaluate_search(generate_gallery(), **marker)


def test_embeddings_without_identity_are_refused():
    with pytest.raises(LeakageError, match="needs identity"):
        measure_identification_parity(toys.generate_embeddings(), threshold=0.5)


@pytest.mark.parametrize(
    ("enrolled_count", "limit", "verdict"),
    [
        (5, {"fpir": 0.3}, "inconclusive"),
        (5, {"overall_fpir": 0.3}, "inconclusive"),
        (5, {"fnir": 0.9}, "pass"),
        (20, {"fpir": 0.3}, "pass"),
        (20, {"overall_fpir": 0.3}, "pass"),
    ],
)
def test_fpir_needs_twenty_enrolled_identities_per_group(enrolled_count, limit, verdict):
    gallery = generate_gallery()
    is_enrolled = np.arange(len(gallery)) % 400 < 4 * enrolled_count
    labels = gallery.labels | {"role": np.where(is_enrolled, gallery.labels["role"], "probe")}
    embeddings = Embeddings(gallery.vectors, labels, gallery.identity)
    result = evaluate_search(embeddings, threshold=0.6, **limit)
    assert result.verdict == verdict
    assert ("enrolled identities" in str(result)) == (verdict == "inconclusive")
