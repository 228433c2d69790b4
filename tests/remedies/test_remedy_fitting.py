import numpy as np
import pytest
import toys
from gate_helpers import evaluate_gate
from sklearn.linear_model import LogisticRegression

from pytest_leakage import Embeddings, LeakageError, measure_accuracy_parity
from pytest_leakage.errors import UsageError
from pytest_leakage.remedies import fit_head, fit_leace, fit_projection

torch = pytest.importorskip("torch")


def generate_embeddings(seed, count=800):
    """Race shifts column 0 and scales column 1. Mood is the sign of column 2."""
    vectors, groups = toys.generate_vectors(count // 2, 10, shift=3, seed=seed)
    vectors[groups == 1, 1] *= 4
    return Embeddings(vectors, {"race": groups, "mood": vectors[:, 2] > 0})


def measure_accuracy(head, embeddings):
    return measure_accuracy_parity(head.predict(embeddings), "race").accuracy


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_leace_equalizes_group_means_at_any_scale(scale):
    vectors, groups = toys.generate_vectors(200, 6, groups=3, shift=2)
    groups[5:200] = 2  # leaves a group of five
    vectors = toys.rotate_vectors(vectors + 5) * scale
    erased = fit_leace(toys.create_embeddings(vectors, groups))(vectors, allow_training_rows=True)
    means = [erased[groups == group].mean(0) for group in range(3)]
    np.testing.assert_allclose(means, [vectors.mean(0)] * 3, atol=1e-6 * scale)
    assert np.linalg.matrix_rank(erased - erased.mean(0), 1e-6 * scale) == 4


def test_projection_removes_variance_leakage_that_leace_retains():
    training, probe = generate_embeddings(0, 4000), generate_embeddings(2, 600)
    erased = fit_leace(training, "race").apply(probe)
    assert evaluate_gate(erased, attribute="race", auc=0.65).verdict == "fail"
    projected = fit_projection(training, "race", width=4, strength=4).apply(probe)
    assert evaluate_gate(projected, attribute="race", auc=0.65).verdict == "pass"
    assert np.linalg.matrix_rank(projected.vectors) == 4


def test_projection_prioritizes_task_over_high_variance_directions():
    training, probe = generate_embeddings(0), generate_embeddings(1)
    for embeddings in (training, probe):
        embeddings.vectors[:, 2] *= 0.1

    def score_linear_probe(**task):
        vectors = fit_projection(training, "race", width=2, **task)(probe.vectors)
        model = LogisticRegression(alpha=1e-4).fit(vectors, probe.labels["mood"])
        return model.score(vectors, probe.labels["mood"])

    assert score_linear_probe() < 0.65
    assert score_linear_probe(task="mood") > 0.9


def test_attribute_aware_head_conditions_on_group_labels():
    def generate_data(seed):
        vectors, groups = toys.generate_vectors(400, 4, seed=seed)
        return Embeddings(vectors, {"race": groups, "mood": vectors[:, 0] > 2 * groups - 1})

    baseline = fit_head(generate_data(0), "mood", steps=200)
    aware_head = fit_head(generate_data(0), "mood", "attribute-aware", attribute="race", steps=200)
    assert measure_accuracy(baseline, generate_data(1)) < 0.72
    assert measure_accuracy(aware_head, generate_data(1)) > 0.82

    vectors = generate_data(1).vectors[:3]
    assert None not in aware_head.classify(Embeddings(vectors, {"race": [0, 1, None]}))
    with pytest.raises(UsageError, match="not fitted on every race group"):
        aware_head.classify(Embeddings(vectors, {"race": [0, 1, 2]}))


def test_disentangled_head_removes_a_group_correlated_with_the_task():
    def generate_data(seed):
        vectors, groups = toys.generate_vectors(400, 4, shift=4, seed=seed)
        return Embeddings(vectors, {"race": groups, "mood": vectors[:, 1] + groups > 0.5})

    def measure_separation(head):
        values = head(generate_data(1).vectors)[:, 0]
        return abs(values[:400].mean() - values[400:].mean()) / values.std()

    disentangled = fit_head(generate_data(0), "mood", "disentangled", attribute="race", steps=200)
    assert measure_separation(fit_head(generate_data(0), "mood", steps=200)) > 0.6
    assert measure_separation(disentangled) < 0.3
    assert measure_accuracy(disentangled, generate_data(1)) > 0.75


def test_fit_head_is_deterministic_and_restores_torch_rng_state():
    def fit_and_transform(seed):
        head = fit_head(
            generate_embeddings(0), "mood", "disentangled", attribute="race", steps=5, seed=seed
        )
        return head(generate_embeddings(1).vectors)

    rng_state, first = torch.get_rng_state(), fit_and_transform(0)
    assert torch.equal(rng_state, torch.get_rng_state())
    with torch.inference_mode():
        assert np.array_equal(first, fit_and_transform(0))
    assert not np.array_equal(first, fit_and_transform(1))


def test_head_skips_unlabeled_rows_and_predicts_none_for_rejected_items():
    complete = generate_embeddings(0)
    moods = [None if row % 4 == 0 else mood for row, mood in enumerate(complete.labels["mood"])]
    kept = np.arange(800) % 7 > 0
    head = fit_head(
        Embeddings(complete.vectors[kept], {"mood": moods}, kept=kept), "mood", steps=100
    )
    probe = generate_embeddings(1)
    predictions = head.predict(Embeddings(probe.vectors[kept], probe.labels, kept=kept))
    assert [predicted is not None for predicted in predictions.predicted] == kept.tolist()
    assert np.equal(predictions.truth, predictions.predicted)[kept].mean() > 0.85


def label_vectors(vectors):
    return Embeddings(vectors, generate_embeddings(0).labels)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: fit_leace(toys.generate_probe_set()), "call embed"),
        (lambda: fit_leace(generate_embeddings(0)), "Select one with attribute="),
        (lambda: fit_leace(label_vectors(np.ones((800, 3))), "race"), "all equal"),
        (lambda: fit_leace(label_vectors(np.full((800, 3), np.nan)), "race"), "NaN"),
        (
            lambda: fit_leace(toys.generate_embeddings(groups=1)),
            "at least 2 groups in training, but has 1",
        ),
        (lambda: fit_leace(toys.generate_embeddings(per_group=3)), "5 training vectors"),
        (lambda: fit_projection(generate_embeddings(0), "race", width=10), "rank 9"),
        (lambda: fit_projection(generate_embeddings(0), "race", width=2.5), "an integer"),
        (lambda: fit_projection(generate_embeddings(0), "race", strength=float("nan")), "above 0"),
        (
            lambda: fit_projection(generate_embeddings(0), "race", task="Race"),
            "must differ, but both are race",
        ),
        (
            lambda: fit_head(generate_embeddings(0), "mood", "disentangle"),
            "Did you mean 'disentangled'",
        ),
        (
            lambda: fit_head(generate_embeddings(0), "mood", "disentangled"),
            "'disentangled' requires attribute=",
        ),
        (
            lambda: fit_head(generate_embeddings(0), "mood", attribute="race"),
            "'baseline' does not accept attribute=",
        ),
        (lambda: fit_head(generate_embeddings(0), "mod"), "Did you mean 'mood'"),
    ],
)
def test_fit_functions_reject_invalid_arguments(fit, message):
    with pytest.raises(UsageError, match=message):
        fit()


def test_only_torch_remedies_require_the_extra(monkeypatch):
    monkeypatch.setattr("pytest_leakage.errors.find_spec", lambda name: None)
    assert fit_leace(generate_embeddings(0), "race").dimensions == 10
    for fit in (fit_projection, fit_head):
        with pytest.raises(LeakageError, match=r"pytest-leakage\[remedies\]"):
            fit(generate_embeddings(0), "race")
