import json

import numpy as np
import pytest

from pytest_leakage import Embeddings, measure_verification_parity
from pytest_leakage.errors import UsageError
from pytest_leakage.remedies import compare, fit_head, fit_leace

pytest.importorskip("torch")


def generate_embeddings(seed):
    """Return two vectors for each of 100 identities."""
    rng, identities = np.random.default_rng(seed), np.repeat(np.arange(100), 2)
    vectors = rng.standard_normal((100, 8))[identities] + 0.2 * rng.standard_normal((200, 8))
    vectors[:, 0] += 4 * (identities % 2) - 2
    return Embeddings(
        vectors, {"race": identities % 2, "mood": vectors[:, 1] > 0}, identities + 1000 * seed
    )


def test_compare_reports_metrics_and_problems_per_remedy():
    training, probe = generate_embeddings(0), generate_embeddings(1)
    remedies = {
        "head": fit_head(training, "mood", steps=150),
        "overlapping": fit_leace(probe, "race"),
    }
    table = compare(probe, remedies, "race", task="mood", training=training, at_fmr=0.05)
    untreated, head, overlapping = table.rows
    assert json.loads(json.dumps(table.rows)) == table.rows
    assert [row["dimensions"] for row in table.rows] == [8, 1, 8]
    assert untreated["auc"]["low"] > 0.9 > head["auc"]["high"]
    assert min(untreated["accuracy"], head["accuracy"]) > 0.85
    expected = measure_verification_parity(probe, "race", at_fmr=0.05)
    assert untreated["fnmr"]["estimate"] == expected.fnmr.estimate
    assert untreated["problem"] is None
    assert head["fnmr"] is None  # cosine similarity is degenerate in one dimension
    assert head["problem"]
    assert [overlapping[key] for key in ("auc", "accuracy", "ratio", "fnmr")] == [None] * 4
    assert overlapping["problem"].count("held_out") == 1
    assert "not trusted" in str(table)
    assert str(table).startswith("Remedies for race. An AUC of 0.5 is guessing. Accuracy is on")
    assert f"overlapping: {overlapping['problem']}" in str(table)


def test_compare_raises_on_invalid_arguments():
    probe, remedy = generate_embeddings(1), fit_leace(generate_embeddings(0), "race")
    with pytest.raises(UsageError, match="must be passed together"):
        compare(probe, [remedy], "race", task="mood")
    with pytest.raises(UsageError, match="duplicate name"):
        compare(probe, [remedy, remedy], "race")
    with pytest.raises(UsageError, match="list of fitted remedies"):
        compare(probe, remedy, "race")
    with pytest.raises(UsageError, match="identity"):
        compare(Embeddings(probe.vectors, probe.labels), [remedy], "race", at_fmr=0.05)


def test_compare_in_a_test_is_added_to_the_report(project):
    project.write(
        "test_remedies",
        """
        from pytest_leakage.remedies import compare, fit_leace

        def test_compare():
            remedy = fit_leace(toys.generate_embeddings(shift=3))
            probe = toys.generate_embeddings(per_group=40, shift=3, seed=1)
            compare(probe, [remedy], waive="distinct")
        """,
    )
    project.run().assert_outcomes(passed=1)
    (comparison,) = project.results["remedies"]
    assert [row["name"] for row in comparison["rows"]] == ["untreated", "LEACE of race"]
    assert "LEACE of race" in (project.report / "index.html").read_text(encoding="utf-8")
    assert "compared with distinct waived" in (project.report / "summary.md").read_text("utf-8")
