"""Compatibility with pytest-randomly, -cov, -html, -rerunfailures and -xdist."""

import json
from pathlib import Path

import pytest
import toys


@pytest.fixture
def two_models(project, monkeypatch):
    """One leaks and one does not, each in a module of its own, and each has two gates."""
    pytest.importorskip("pytest_cov")
    pytest.importorskip("pytest_randomly")
    monkeypatch.delenv("PYTEST_ADDOPTS")
    toys.write_faces(project.path / "faces", per_group=30)
    project.write_settings(probe_set="faces", per_group=20, min_per_group=20, cache_mb=0)
    for model in ("embed_colors", "embed_green_channel"):
        project.write(
            f"test_{model}",
            f"""
            def embed(images):
                return toys.{model}(images)

            @pytest.fixture(scope="module")
            def leakage_embedder():
                return embed

            @pytest.mark.assert_leakage_below(auc=0.9)
            def test_macro(): pass

            @pytest.mark.assert_leakage_below(group_auc=0.9)
            def test_worst_group(): pass
            """,
        )
    return project


def get_results_by_test(project):
    return {gate["test"]: gate["checks"] for gate in project.results["gates"]}


def test_metrics_are_independent_of_test_order_and_global_seed(two_models):
    metrics, orders = [], set()
    for option in ("-pno:randomly", "--randomly-seed=1", "--randomly-seed=2"):
        result = two_models.run("-v", option)
        result.assert_outcomes(passed=2, failed=2)
        orders.add(tuple(line.split()[0] for line in result.outlines if line.endswith("%]")))
        metrics.append(get_results_by_test(two_models))
    assert metrics[0] == metrics[1] == metrics[2]
    assert len(orders) > 1


def test_gates_run_with_third_party_plugins(two_models):
    result = two_models.run_subprocess(
        *("-n1", "--reruns=1", "--html=tests.html", "--randomly-seed=1"),
        *("--cov=.", "--cov-report=json"),
    )
    assert result.parseoutcomes() == {"passed": 2, "failed": 2, "rerun": 2}
    assert sorted(two_models.verdicts) == ["fail", "fail", "pass", "pass"]
    assert 'href="leakage-report/index.html"' in Path("tests.html").read_text()
    covered = json.loads(Path("coverage.json").read_bytes())["files"]
    assert covered["test_embed_green_channel.py"]["summary"]["percent_covered"] == 100
    assert covered["test_embed_colors.py"]["functions"]["embed"]["missing_lines"] == []


def test_coverage_and_gates_fail_the_run_independently(two_models):
    assert two_models.run("test_embed_green_channel.py", "--cov=.", "--cov-fail-under=100").ret == 1
    assert two_models.verdicts == ["pass", "pass"]
    assert two_models.run("test_embed_colors.py", "--cov=.", "--cov-fail-under=1").ret == 1
    assert two_models.verdicts == ["fail", "fail"]
