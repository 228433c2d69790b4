import numpy as np
import pytest
import toys
from gate_helpers import evaluate_gate
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_curve

from pytest_leakage import measure_leakage
from pytest_leakage.stats.sample import Sample
from pytest_leakage.stats.tpr import compute_cross_fitted_tprs

EXPOSED_SUBGROUP = """
def create_embeddings():
    vectors, groups = toys.generate_vectors(per_group=1000)
    vectors[-150:, 0] += 10
    return toys.create_embeddings(vectors, groups)
"""


def compute_tpr(scores, groups, fpr, folds=None):
    sample = Sample(scores, groups, np.arange(len(groups)), 2)
    folds = np.zeros_like(groups) if folds is None else folds
    return compute_cross_fitted_tprs(np.column_stack([-scores, scores]), sample, folds, fpr)[1]


def test_exposed_subgroup_is_stated_by_a_pass_and_fails_group_tpr(project):
    project.write_fixtures(EXPOSED_SUBGROUP, embeddings="create_embeddings()")
    project.write_gates(
        "auc=0.65, group_auc=0.7", "group_tpr=0.1", "group_tpr=0.25", "group_tpr=0.25, at_fpr=0.2"
    )
    result = project.run("--junitxml=junit.xml")
    assert project.verdicts == ["pass", "fail", "pass", "fail"]
    result.stdout.fnmatch_lines(["*identifies 1[56]% of g1 at a false positive rate of 0.01*"])
    assert "leakage.race.group_tpr.high" in (project.path / "junit.xml").read_text()
    assert "Who can be singled out" in (project.report / "index.html").read_text(encoding="utf-8")


def test_group_tpr_and_at_fpr_are_settings(project):
    project.write_fixtures(embeddings="toys.generate_embeddings()")
    project.write_settings(group_tpr=0.12, at_fpr=0.2)
    project.write_gates("")
    project.run()
    assert project.verdicts == ["fail"]
    project.run("--leakage-at-fpr=0.01")
    assert project.verdicts == ["pass"]


def test_clean_vectors_pass_without_a_caveat_about_the_tpr():
    result = evaluate_gate(toys.generate_embeddings(groups=3), auc=0.6)
    assert result.verdict == "pass"
    assert not [caveat for caveat in result.caveats if "group_tpr" in caveat]


def test_too_few_negatives_for_at_fpr_cannot_pass_an_exposed_group():
    embeddings = toys.generate_embeddings(per_group=200, shift=12)
    assert measure_leakage(embeddings, at_fpr=0.0001).group_tpr.high > 0.9


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(0, 3), st.sampled_from([0.01, 0.1, 0.3]), st.booleans())
def test_tpr_is_on_the_roc_curve_of_scikit_learn(seed, shift, fpr, has_ties):
    groups = np.arange(4000) % 2
    scores = np.random.default_rng(seed).standard_normal(4000) + shift * groups
    scores = scores.round() if has_ties else scores
    fprs, tprs, _ = roc_curve(groups, scores)
    low, high = np.interp([fpr - 1 / 2000, fpr + 1 / 2000], fprs, tprs)
    rate = compute_tpr(scores, groups, fpr)
    assert low - 1e-3 <= rate.value <= high + 1e-3
    assert rate.compute_interval().low <= rate.value <= rate.compute_interval().high


def test_tpr_does_not_depend_on_the_scale_of_a_fold():
    groups, folds = np.arange(2000) % 2, np.arange(2000) % 5
    scores = np.random.default_rng(0).standard_normal(2000) + 2 * groups
    expected = compute_tpr(scores, groups, 0.01, folds).value
    rescaled = scores * 10.0**folds + 5 * folds
    assert compute_tpr(rescaled, groups, 0.01, folds).value == pytest.approx(expected)
