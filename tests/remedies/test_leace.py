import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from sklearn.covariance import ledoit_wolf

from pytest_leakage import Embeddings
from pytest_leakage.remedies import fit_leace, load


def erase_groups(vectors, groups):
    return fit_leace(Embeddings(vectors, {"race": groups}))(vectors, allow_training_rows=True)


def generate_vectors(seed, dimensions, group_count):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(group_count), rng.integers(5, 60, group_count))
    means = rng.normal(size=(group_count, dimensions))
    vectors = rng.normal(size=(len(groups), dimensions)) + means[groups]
    return vectors @ rng.normal(size=(dimensions, dimensions)) + 10, groups


@given(st.integers(0, 1000), st.integers(1, 80), st.integers(2, 6))
def test_leace_removes_all_covariance_with_the_labels(seed, dimensions, group_count):
    vectors, groups = generate_vectors(seed, dimensions, group_count)
    erased = erase_groups(vectors, groups)
    for group in range(group_count):
        np.testing.assert_allclose(erased[groups == group].mean(0), vectors.mean(0), atol=1e-5)


@given(st.integers(0, 1000), st.integers(2, 4))
def test_leace_is_the_least_squares_solution(seed, group_count):
    vectors, groups = generate_vectors(seed, 6, group_count)
    centered = vectors - vectors.mean(0)
    # Every linear eraser factors through the null space of the group means.
    means = [centered[groups == group].mean(0) for group in range(group_count)]
    basis, covariance = null_space(means, rcond=1e-9), ledoit_wolf(vectors)[0]
    slopes = np.linalg.solve(basis.T @ covariance @ basis, basis.T @ covariance)
    expected = centered @ basis @ slopes + vectors.mean(0)
    np.testing.assert_allclose(erase_groups(vectors, groups), expected, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-2, 1e-4, 1e-5])
def test_leace_erases_a_low_variance_direction(scale):
    rng, groups = np.random.default_rng(0), np.arange(400) % 2
    vectors = np.column_stack([rng.normal(size=(400, 8)), scale * (groups + rng.normal(size=400))])
    erased = erase_groups(vectors, groups)[:, -1]
    assert abs(erased[groups == 1].mean() - erased[groups == 0].mean()) < 1e-3 * scale


@pytest.mark.parametrize("row_count", [40, 100, 102, 110])
def test_leace_distortion_is_bounded_when_row_count_equals_dimensions(row_count):
    rng, groups = np.random.default_rng(0), np.arange(row_count) % 2
    training = rng.normal(size=(row_count, 100)) + 0.1 * groups[:, None]
    vectors = rng.normal(size=(500, 100))
    erased = fit_leace(Embeddings(training, {"race": groups}))(vectors)
    assert np.mean((erased - vectors) ** 2) < 0.02  # one direction of 100 is 0.01


def test_leace_is_the_identity_when_means_are_equal(tmp_path):
    half = np.random.default_rng(0).normal(size=(20, 4))
    vectors, groups = np.vstack([half, -half, 2 * half, -2 * half]), np.arange(80) // 40
    fit_leace(Embeddings(vectors, {"race": groups})).save(tmp_path / "remedy.npz")
    np.testing.assert_allclose(load(tmp_path / "remedy.npz")(half + 1), half + 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.integers(0, 1000), st.integers(2, 40), st.integers(2, 7))
def test_leace_erases_columns_of_very_different_scales(dtype, seed, dimensions, group_count):
    vectors, groups = generate_vectors(seed, dimensions, group_count)
    scales = np.random.default_rng(seed).permutation(np.logspace(-4, 4, dimensions))
    vectors = np.column_stack([vectors * scales, np.full(len(groups), 0.1)]).astype(dtype)
    erased = erase_groups(vectors, groups).astype(np.float64)[:, :-1]
    means = [erased[groups == group].mean(0) for group in range(group_count)]
    assert (np.ptp(means, axis=0) < 1e-4 * vectors.std(0)[:-1]).all()
