import pytest

FAST = "--leakage-fail-fast"
LOGGED = """
    def embed_and_log(images):
        toys.log_images("embedded.log", images)
        return toys.embed_colors(images)
"""


def test_significant_failure_stops_early_and_is_reported(project):
    project.write_fixtures(
        LOGGED,
        probe_set="toys.generate_probe_set(1000)",
        embedder="embed_and_log",
        detector="toys.detect_whole_image",
    )
    project.write_gates("auc=0.6, keep_rate_gap=0.5, auc_increase=0.1")
    result = project.run(FAST, "--leakage-update-baseline")
    result.assert_outcomes(failed=1)
    assert len(project.pop_log()) < 300
    assert [check["verdict"] for check in project.checks] == [
        "fail",
        "inconclusive",
        "inconclusive",
    ]
    stopped = f"stopped early, after {project.measurement['stopped_early']['items']} of 2,000 items"
    for text in (result.stdout.str(), (project.report / "index.html").read_text(encoding="utf-8")):
        assert f"{stopped}: the AUC is a lower bound".lower() in text.lower()
    assert not (project.path / "leakage-baseline.json").exists()


@pytest.mark.parametrize(("tint", "limit"), [(0, 0.6), (12, 0.76), (12, 0.82)])
def test_insignificant_sample_gives_the_full_runs_metrics(project, tint, limit):
    project.write_fixtures(
        probe_set=f"toys.generate_probe_set(400, {tint})", embedder="toys.embed_colors"
    )
    project.write_gates(f"auc={limit}")
    project.run()
    (full,) = project.checks
    project.run(FAST, "--leakage-cache-clear")
    assert [(check["verdict"], check["estimate"]) for check in project.checks] == [
        (full["verdict"], full["estimate"])
    ]


def test_early_stop_does_not_truncate_other_gates(project):
    project.write_fixtures(
        probe_set="toys.generate_probe_set(300)",
        embedder="toys.embed_colors",
        detector="toys.detect_whole_image",
    )
    project.write_gates("auc=0.6", "keep_rate_gap=0.05")
    project.run(FAST).assert_outcomes(failed=1, passed=1)
    assert [check["by_group"]["a"]["n"] < 300 for check in project.checks] == [True, False]


@pytest.mark.parametrize(
    ("embedder", "limit", "verdict"),
    [
        ("lambda x: np.random.rand(len(x), 8)", "auc=0.6", "invalid"),
        (
            "lambda x: [v if v[::3].mean() < 0.68 else None for v in toys.embed_colors(x)]",
            "min_keep_rate=0.95",
            "fail",
        ),
    ],
)
def test_failed_checks_and_keep_rates_stop_early(project, embedder, limit, verdict):
    project.write_fixtures(probe_set="toys.generate_probe_set(1000)", embedder=embedder)
    project.write_gates(limit)
    project.run(FAST)
    assert project.verdicts == [verdict]
    assert project.measurement["stopped_early"]["items"] <= 256


def test_overridden_embeddings_fixture_disables_early_stopping(project):
    project.write_fixtures(
        """
        @pytest.fixture
        def leakage_embeddings(leakage_embeddings):
            return Embeddings(leakage_embeddings.vectors[:, 1::3], leakage_embeddings.labels)
        """,
        probe_set="toys.generate_probe_set(300)",
        embedder="toys.embed_colors",
    )
    project.write_gates("auc=0.65")
    project.run(FAST).assert_outcomes(passed=1)


def test_balanced_sample_does_not_fail_a_passing_unbalanced_set(project):
    """Two large groups have one distribution, and differ only from three small ones."""
    project.write_fixtures(
        """
        groups = np.repeat(np.arange(5), [3000, 3000, 200, 200, 200])
        vectors = toys.generate_vectors(3300)[0] + 9 * np.eye(8)[groups] * (groups > 1)[:, None]
        """,
        probe_set="ProbeSet(range(6600), {'race': groups})",
        embedder="lambda rows: vectors[rows]",
    )
    project.write_gates("auc=0.87")
    project.run(FAST).assert_outcomes(passed=1)


def test_xfail_disables_early_stopping(project):
    labels = "{**toys.generate_probe_set(300).labels, 'site': ['x'] * 600}"
    project.write_fixtures(
        probe_set=f"ProbeSet(toys.generate_probe_set(300).items, {labels})",
        embedder="toys.embed_colors",
    )
    stacked = "@pytest.mark.xfail\n@pytest.mark.assert_leakage_below(attribute='race', auc=0.6)"
    project.write_gates("attribute='site', auc=0.6", above=stacked)
    assert project.run(FAST).ret == 1
