"""The leakage metrics that no verdict depends on."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from toys import create_embeddings, generate_embeddings, generate_vectors

from pytest_leakage import measure_leakage


@pytest.fixture(scope="module")
def shifted_metrics():
    return measure_leakage(generate_embeddings(groups=3, shift=2.5))


def locate_density_peak(grid):
    return np.argwhere(np.array([list(row) for row in grid]) == "4").mean(axis=0)


def test_mean_cosines_match_a_direct_computation_on_different_identity_pairs():
    centers, groups = generate_vectors(40, groups=3, shift=2)
    identity_ids = np.repeat(np.arange(120), 2)
    vectors = centers[identity_ids] + 0.1 * generate_vectors(120, seed=1)[0]
    groups = groups[identity_ids]
    metrics = measure_leakage(create_embeddings(vectors, groups, identity=identity_ids))
    cosines, is_same_group = cosine_similarity(vectors), groups[:, None] == groups
    is_within_pair = is_same_group & (identity_ids[:, None] != identity_ids)
    expected_gap = cosines[is_within_pair].mean() - cosines[~is_same_group].mean()
    assert metrics.cosine_gap == pytest.approx(expected_gap, abs=1e-5)
    expected_mean = cosines[is_within_pair & (groups == 1)].mean()
    assert metrics.within_group_cosine["g1"] == pytest.approx(expected_mean, abs=1e-5)


def test_knn_accuracy_matches_scikit_learn_cross_validation(shifted_metrics):
    classifier = KNeighborsClassifier(5, metric="cosine")
    expected = cross_val_score(classifier, *generate_vectors(groups=3, shift=2.5)).mean()
    assert shifted_metrics.knn_accuracy == pytest.approx(expected, abs=0.04)


def test_in_sample_auc_overestimates_on_noise():
    metrics = measure_leakage(generate_embeddings(dimensions=256))
    assert metrics.in_sample_auc > 0.75 > 0.6 > metrics.auc.estimate


def test_area_under_each_roc_curve_matches_the_group_auc(shifted_metrics):
    for name, points in shifted_metrics.roc.items():
        false_positive_rates, true_positive_rates = np.transpose(points)
        area = np.trapezoid(true_positive_rates, false_positive_rates)
        assert area == pytest.approx(shifted_metrics.by_group[name].estimate, abs=0.015)


def test_confusion_rate_is_high_between_identically_distributed_groups(shifted_metrics):
    rates = shifted_metrics.confusion["g0"]
    assert rates["g2"] > 0.3 > 0.15 > rates["g1"]


def test_pca_density_map_separates_the_shifted_group(shifted_metrics):
    unshifted, shifted, _ = map(locate_density_peak, shifted_metrics.map["groups"].values())
    assert np.linalg.norm(unshifted - shifted) > 6


def test_density_map_omits_groups_with_too_few_identities():
    vectors, groups = generate_vectors(40, groups=3)
    metrics = measure_leakage(create_embeddings(vectors[:90], groups[:90]))
    assert list(metrics.map["groups"]) == ["g0", "g1"]


def test_umap_density_map_separates_the_shifted_group():
    pytest.importorskip("umap")
    grids = measure_leakage(generate_embeddings(per_group=60, shift=8), map="umap").map["groups"]
    assert np.linalg.norm(locate_density_peak(grids["g0"]) - locate_density_peak(grids["g1"])) > 10
