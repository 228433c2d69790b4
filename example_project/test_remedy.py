"""The gate that fails in test_fairness.py, on the same model wrapped in a remedy."""

import pytest

from pytest_leakage.remedies import fit_projection


@pytest.fixture(scope="module")
def leakage_embedder(leakage_embedder, leakage_detector, leakage_embed, training_faces):
    """A real project fits its remedy in a training script, and calls remedies.load() here."""
    training = leakage_embed(training_faces, leakage_embedder, leakage_detector)
    return fit_projection(training, width=4).wrap(leakage_embedder)


@pytest.mark.assert_leakage_below(auc=0.65)
def test_projected_embeddings_do_not_leak_the_group():
    """Passes at a cost in utility: 4 dimensions suffice for a coarse task, not for matching."""
