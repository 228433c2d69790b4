"""The attacker registry, and the inputs that attackers share."""

import weakref
from unittest.mock import Mock

import numpy as np
import pytest
from sklearn.naive_bayes import GaussianNB
from toys import generate_vectors

from pytest_leakage import LeakageError
from pytest_leakage.attackers import inputs
from pytest_leakage.attackers.cross_fitting import (
    BUILT_IN_ATTACKERS,
    FittedAttackers,
    cross_fit_attackers,
)
from pytest_leakage.config.specs import ATTACKERS
from pytest_leakage.stats.sample import Sample


class RawVectorAttacker:
    """Returns the first columns of the raw vectors as scores."""

    def __init__(self, training, rng):
        self.group_count = training.sample.group_count

    def predict_scores(self, attacker_inputs):
        return attacker_inputs.vectors[:, : self.group_count]


REGISTRY = {**BUILT_IN_ATTACKERS, "raw": RawVectorAttacker}


def generate_sample():
    vectors, groups = generate_vectors(40, shift=2)
    return Sample(vectors, groups, np.arange(len(groups)), 2)


def test_registry_names_match_the_specs():
    assert tuple(BUILT_IN_ATTACKERS) == ATTACKERS


@pytest.mark.parametrize(
    ("names", "whitener_count", "selector_count"),
    [(["raw"], 0, 0), (["linear"], 1, 0), (["knn"], 1, 1), (list(REGISTRY), 1, 1)],
)
def test_transformers_are_fitted_once_and_only_when_needed(
    monkeypatch, names, whitener_count, selector_count
):
    spies = Mock(wraps=inputs.Whitener), Mock(wraps=inputs.FeatureSelector)
    monkeypatch.setattr(inputs, "Whitener", spies[0])
    monkeypatch.setattr(inputs, "FeatureSelector", spies[1])
    sample = generate_sample()
    attackers = FittedAttackers(sample, names, REGISTRY, [0])
    assert list(attackers.predict_scores(sample.vectors)) == names
    assert [spy.call_count for spy in spies] == [whitener_count, selector_count]


def test_fitted_attackers_release_the_training_vectors():
    sample = generate_sample()
    attackers = FittedAttackers(sample, list(REGISTRY), REGISTRY, [0])
    reference = weakref.ref(sample.vectors)
    del sample
    assert reference() is None
    assert list(attackers.predict_scores(generate_sample().vectors)) == list(REGISTRY)


def test_scores_do_not_depend_on_the_other_requested_attackers():
    sample, added = generate_sample(), {"bayes": GaussianNB}
    (expected,) = cross_fit_attackers(sample, [*ATTACKERS, *added], added, seed=0)
    for name in expected.scores:
        (actual,) = cross_fit_attackers(sample, [name], added, seed=0)
        assert np.array_equal(actual.scores[name], expected.scores[name])


def test_non_finite_scores_raise_an_error_that_names_the_attacker():
    classifier = Mock(predict_proba=lambda vectors: np.full((len(vectors), 2), np.nan))
    with pytest.raises(LeakageError, match="attacker 'broken' returned scores that are not finite"):
        cross_fit_attackers(generate_sample(), ["broken"], {"broken": lambda: classifier}, seed=0)


@pytest.mark.parametrize("seed", [*range(10), 39, 59])
def test_attackers_accept_constant_and_nearly_constant_columns(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(20, 700))
    columns = [
        np.zeros(row_count),
        np.full(row_count, rng.random()),
        np.arange(row_count) == 0,
        rng.random(row_count) < 0.02,
        rng.integers(3, size=row_count),
        rng.standard_normal(row_count),
        rng.standard_normal(row_count) * (rng.random(row_count) < 0.01),
    ]
    vectors = np.column_stack([columns[i] for i in rng.integers(len(columns), size=seed % 4 + 1)])
    rows = np.arange(row_count)
    sample = Sample(np.tile(vectors, 3).astype(np.float32), rows % 2, rows, 2)
    for result in cross_fit_attackers(sample, ATTACKERS, {}, 0, (1, 16)):
        assert result.auc.low <= 0.55
