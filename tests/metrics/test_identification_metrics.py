import numpy as np
import pytest
import toys
from bounds import run_simulation
from hypothesis import given, settings
from hypothesis import strategies as st
from identification_bounds import SearchScenario, simulate_identification
from search_reference import (
    compute_cosines,
    compute_search_rates,
    generate_gallery,
    get_search_rates,
)

from pytest_leakage import Embeddings, measure_identification_parity
from pytest_leakage.metrics import gallery_search

WAIVERS = ("competent", "row_order")


def compute_negated_distances(references, probes):
    return -np.linalg.norm(references[:, None] - probes, axis=2)


def compute_asymmetric_scores(references, probes):
    return compute_cosines(references, probes) + 0.05 * references[:, :1]


def select_rows(embeddings, rows, **labels):
    columns = {name: np.array(x, object)[rows] for name, x in embeddings.labels.items()}
    identity = np.array(embeddings.identity, object)[rows]
    return Embeddings(embeddings.vectors[rows], columns | labels, identity)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    block_size=st.integers(7, 90),
    reference_count=st.integers(1, 2),
    at_fpir=st.floats(0.01, 0.4),
    comparator=st.sampled_from(["cosine", "euclidean", compute_asymmetric_scores]),
)
def test_rates_equal_direct_computation(seed, block_size, reference_count, at_fpir, comparator):
    """Dropped rows leave some identities with no reference, and others with no probe."""
    gallery = generate_gallery(reference_count, people=25, dimensions=8, seed=seed)
    gallery = select_rows(gallery, np.random.default_rng(seed).permutation(len(gallery))[:150])
    options = {"comparator": comparator, "waive": WAIVERS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery_search, "BLOCK_SIZE", block_size)
        parity = measure_identification_parity(gallery, at_fpir=at_fpir, **options)
    scorers = {"cosine": compute_cosines, "euclidean": compute_negated_distances}
    similarity = -parity.threshold if comparator == "euclidean" else parity.threshold
    expected = compute_search_rates(
        gallery, "race", similarity, scorers.get(comparator, comparator)
    )
    assert get_search_rates(parity) == expected
    probe_count = gallery.labels["role"].count("probe")
    false_positives = sum(rates.false_positives for rates in parity.by_group.values())
    assert false_positives == int(at_fpir * probe_count + 1e-6)
    repeated = measure_identification_parity(gallery, threshold=parity.threshold, **options)
    assert get_search_rates(repeated) == expected


def test_without_roles_first_image_of_each_identity_is_enrolled():
    plain = measure_identification_parity(toys.generate_identity_embeddings(), threshold=0.55)
    assert plain == measure_identification_parity(generate_gallery(), threshold=0.55)
    assert (plain.gallery_size, plain.by_group["g0"].non_mated_searches) == (200, 300)


def test_det_curve_ends_at_rank_one_error_rate():
    gallery = generate_gallery(noise=(1, 1))
    _, fnir = compute_search_rates(gallery, "race", -1)["g0"]
    curve = measure_identification_parity(gallery, threshold=0.5).by_group["g0"].det
    assert curve[-1] == pytest.approx([1, fnir], abs=1e-4)
    assert curve[0][0] == 0 < fnir < curve[0][1]


def test_gallery_size_counts_identities():
    parity = measure_identification_parity(generate_gallery(3), threshold=0.6)
    assert (parity.gallery_size, parity.references) == (200, 600)


def test_references_without_label_remain_in_gallery():
    gallery = generate_gallery(noise=(0.5,) * 3, likeness=(0,) * 3)
    groups = [None if group == "g2" else group for group in gallery.labels["race"]]
    unlabelled = select_rows(gallery, slice(None), race=groups)
    parity = measure_identification_parity(unlabelled, threshold=0.5)
    expected = compute_search_rates(gallery, "race", 0.5)
    assert parity.gallery_size == 300
    assert get_search_rates(parity) == {name: expected[name] for name in ("g0", "g1")}


@pytest.mark.parametrize("group", ["g0", "g1"])
def test_copy_of_reference_is_not_a_probe(group):
    gallery = generate_gallery()
    rows = [*range(0, 12, 4), *range(len(gallery))]
    labels = {"role": ["probe"] * 3, "race": [group] * 3}
    labels = {name: [*values, *gallery.labels[name]] for name, values in labels.items()}
    parity = measure_identification_parity(select_rows(gallery, rows, **labels), threshold=0.55)
    assert parity == measure_identification_parity(gallery, threshold=0.55)


def test_tie_at_rank_one_is_false_negative():
    gallery = generate_gallery(noise=(0.1, 0.1))
    gallery.vectors[4] = gallery.vectors[0]  # the references of two identities
    rates = measure_identification_parity(gallery, threshold=0.9).by_group["g0"]
    assert (rates.false_positives, rates.false_negatives) == (3, 6)


def test_binary_codes_match_at_exactly_the_threshold():
    gallery = generate_gallery(dimensions=20, noise=(0.3, 0.3))
    gallery.vectors = np.sign(gallery.vectors)
    at_tie, below_tie = (measure_identification_parity(gallery, threshold=x) for x in (0.7, 0.69))
    assert get_search_rates(at_tie) == get_search_rates(below_tie)


def test_more_probes_of_same_people_do_not_narrow_interval():
    gallery = generate_gallery(images=2)
    repeated = select_rows(gallery, np.repeat(np.arange(400), [1, 10] * 200))
    repeated.vectors += 1e-4 * np.random.default_rng(0).standard_normal(repeated.vectors.shape)
    before, after = (measure_identification_parity(x, threshold=0.5) for x in (gallery, repeated))
    assert after.by_group["g0"].non_mated_searches == 1000
    assert after.fpir.high == pytest.approx(before.fpir.high, abs=0.01)


def test_reference_that_attracts_many_probes_widens_interval():
    """The 20 false positives of one reference are less certain than those of 20 references."""

    def measure_fpir(targets):
        gallery = generate_gallery(images=2, noise=(0.05, 0.05), dimensions=256)
        gallery.vectors[1:40:2] += gallery.vectors[targets]
        return measure_identification_parity(gallery, threshold=0.5).by_group["g0"].fpir

    concentrated, spread = measure_fpir([100] * 20), measure_fpir(np.arange(100, 140, 2))
    assert concentrated.estimate == spread.estimate == 0.2
    assert concentrated.high > spread.high + 0.15


def test_bounds_cover_true_rates(monkeypatch):
    monkeypatch.setattr("identification_bounds.POPULATION_PROBES", 40_000)
    scenario = SearchScenario((50,) * 2, 3, (0.6, 2), (0.4, 1), at_fmr=0.1)
    for rates in run_simulation(scenario, 100, [simulate_identification]).values():
        assert min(rates[:2]) >= 0.9
