"""`Embeddings` built by hand from a remedy's output for its training data fail `held_out`."""

from collections import defaultdict

import numpy as np
import pytest
import toys
from gate_helpers import evaluate_gate, get_failed_checks

from pytest_leakage import Embeddings
from pytest_leakage.data import training_outputs
from pytest_leakage.remedies import fit_leace

TRAINING, PROBE = (toys.generate_embeddings(shift=2, seed=seed) for seed in (70, 71))


@pytest.fixture(autouse=True)
def _isolated_records(monkeypatch):
    monkeypatch.setattr(training_outputs, "_remedy_names", defaultdict(dict))


@pytest.mark.parametrize(
    "transform",
    [
        lambda remedy, data: remedy.apply(data).vectors,
        lambda remedy, data: remedy(data.vectors, allow_training_rows=True).astype(np.float32),
        lambda remedy, data: [remedy(vector).tolist() for vector in data.vectors],
    ],
)
def test_gate_is_invalid_on_transformed_training_vectors_only(transform):
    remedy = fit_leace(TRAINING)
    training, probe = (Embeddings(transform(remedy, x), x.labels) for x in (TRAINING, PROBE))
    result = evaluate_gate(training, auc=0.65)
    assert result.verdict == "invalid"
    assert "LEACE of race was fitted on the data behind 600 of these vectors" in str(result)
    assert evaluate_gate(probe, auc=0.65).verdict == "pass"
    assert evaluate_gate(TRAINING, auc=0.65).verdict == "fail"
    probe.vectors[3] = training.vectors[3]
    assert evaluate_gate(probe, auc=0.65).verdict == "invalid"


def test_vectors_that_the_remedy_left_unchanged_are_not_recorded():
    training_outputs.record_training_outputs("identity", PROBE.vectors, PROBE.vectors)
    assert not get_failed_checks(Embeddings(PROBE.vectors, PROBE.labels))


def test_scalar_scores_that_are_equal_by_chance_pass():
    scores = np.random.default_rng(0).uniform(1, 2, (2, 10_000, 1)).astype(np.float32)
    training_outputs.record_training_outputs("head", -scores[0], scores[0])
    training, probe = (toys.create_embeddings(half, np.arange(10_000) % 2) for half in scores)
    assert np.intersect1d(*scores).size
    assert get_failed_checks(training) == {"held_out"}
    assert not get_failed_checks(probe)
