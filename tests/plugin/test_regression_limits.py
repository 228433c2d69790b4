"""What each baseline limit blocks, and what it says."""

import json

import pytest

UPDATE = "--leakage-update-baseline"
SEVEN_GROUPS = """
def create_embeddings(shifts=1.6, rejected=(), dtype="float32"):
    groups = np.repeat(np.arange(7), 200)
    vectors = np.random.default_rng(0).standard_normal((1400, 8))
    vectors[np.arange(1400), groups] += np.broadcast_to(shifts, 7)[groups]
    kept = ~np.isin(np.arange(1400), rejected)
    return toys.create_embeddings(vectors[kept].astype(dtype), groups, kept=kept)
"""


def compare_runs(project, marker, before, after, fixture="embeddings", preamble=""):
    project.write("test_gate", f"@pytest.mark.{marker}\ndef test(): pass")
    project.write_fixtures(preamble, **{fixture: before})
    project.run(UPDATE).assert_outcomes(passed=1)
    project.write_fixtures(preamble, **{fixture: after})
    return project.run()


@pytest.mark.parametrize(
    ("limit", "change", "verdict", "message"),
    [
        ("auc_increase", "shifts=0", "fail", "the held-out AUC collapsed"),
        ("auc_increase", "shifts=[6] + [1.3] * 6", "fail", "over the limit: g0 0.* and 1.000 now"),
        ("auc_increase", "shifts=[0] + [1.6] * 6", "fail", "AUC of g0 collapsed"),
        ("auc_increase", "shifts=1.4", "pass", "held-out AUC * a change of -0.0"),
        ("auc_increase", "rejected=range(40)", "pass", "Gate that with keep_rate_decrease"),
        ("keep_rate_decrease", "rejected=range(14)", "fail", "g0 1.000 before and 0.930 now"),
        ("keep_rate_decrease", "rejected=range(3)", "pass", "within noise: keep rate of g0"),
    ],
)
def test_leakage_gate_names_the_metric_that_moved(project, limit, change, verdict, message):
    marker, after = f"assert_leakage_below({limit}=0.01)", f"create_embeddings({change})"
    result = compare_runs(project, marker, "create_embeddings()", after, preamble=SEVEN_GROUPS)
    assert project.verdicts == [verdict]
    result.stdout.fnmatch_lines([f"*{message}*"])
    assert (f"accept it with pytest {UPDATE}" in result.stdout.str()) == (verdict == "fail")


def test_every_output_shows_before_after_and_change_by_group(project):
    marker, after = "assert_leakage_below(auc_increase=0.01)", "create_embeddings(2.2)"
    result = compare_runs(project, marker, "create_embeddings()", after, preamble=SEVEN_GROUPS)
    summary, page = ((project.report / x).read_text("utf-8") for x in ("summary.md", "index.html"))
    by_group = project.measurement["changes"]["metrics"]["auc"]["by_group"]
    assert len(by_group) == 7
    for name, row in by_group.items():
        before, now = f"{row['before']:.3f}", f"{row['after']:.3f}"
        change = f"{row['change']['estimate']:+.3f}"
        result.stdout.re_match_lines([rf" +{name} +{before} +{now} +\{change} "])
        assert f"| {name} | {before} | {now} | {change} |" in summary
        assert f"{name}</th><td>{before}</td><td>{now}</td><td><b>{change}</b>" in page


def test_auc_increase_blocks_vectors_that_no_longer_tell_people_apart(project):
    before, after = (
        f"toys.generate_identity_embeddings(noise=({noise}, {noise}), likeness=(0, 2))"
        for noise in (0.7, 0.9)
    )
    result = compare_runs(project, "assert_leakage_below(auc_increase=0.01)", before, after)
    assert project.verdicts == ["fail"]
    assert abs(project.checks[0]["estimate"]) < 0.05
    result.stdout.fnmatch_lines(["*tell people apart less well: FNMR (at an FMR of 0.01) *"])


@pytest.mark.parametrize(
    ("limit", "change", "verdict"),
    [
        ("fnmr_increase=0.01", "noise=(0.5, 0.8)", "fail"),
        ("fnmr_increase=0.01", "likeness=(0, 2)", "pass"),
        ("fmr_increase=0.001", "likeness=(0, 2)", "fail"),
        ("fmr_increase=0.001", "noise=(0.5, 0.8)", "pass"),
        ("fmr_increase=0, fnmr_increase=0", "", "pass"),
    ],
)
def test_verification_limits_bound_their_own_rate(project, limit, change, verdict):
    before, after = (f"toys.generate_identity_embeddings({text})" for text in ("", change))
    compare_runs(project, f"assert_verification_parity({limit}, threshold=0.5)", before, after)
    assert project.verdicts == [verdict]


def test_one_of_two_thresholds_is_not_compared_with_the_other(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings()")
    marker = "@pytest.mark.assert_verification_parity(fmr_increase=0.001, threshold={})\n"
    project.write("test_gate", marker.format(0.3) + marker.format(0.5) + "def test(): pass")
    project.run(UPDATE).assert_outcomes(passed=1)
    project.write("test_gate", marker.format(0.3) + marker.format(0.35) + "def test(): pass")
    project.run()
    assert sorted(check["verdict"] for check in project.checks) == ["invalid", "pass"]


def test_new_threshold_is_compared_and_a_new_at_fmr_is_not(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings()")
    source = "@pytest.mark.assert_verification_parity(fnmr_increase=0.01, {})\ndef test(): pass"
    project.write("test_gate", source.format("threshold=0.5"))
    project.run(UPDATE)
    project.write("test_gate", source.format("threshold=0.75"))
    project.run().stdout.fnmatch_lines(["*changed: threshold was 0.5, and is 0.75"])
    assert project.verdicts == ["fail"]
    project.write("test_gate", source.format("at_fmr=0.01"))
    project.run().stdout.fnmatch_lines(["*baseline was measured with threshold=0.5*"])
    assert project.verdicts == ["invalid"]


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("", "recalls=(0.96, 0.84)", "fail"),
        ("", "recalls=(0.95, 0.9)", "pass"),
        ("", "seed=1", "invalid"),
        ("per_group=40", "per_group=40, recalls=(0.8, 0.8)", "inconclusive"),
        ("per_group=20, recalls=(1, 1, 1)", "per_group=20, recalls=(1, 1, 0)", "fail"),
    ],
    ids=["one group", "improvement", "other truth", "within noise", "group without blocks"],
)
def test_accuracy_decrease(project, before, after, verdict):
    project.write_settings(inconclusive="warn")
    data = (f"toys.generate_predictions({text})" for text in (before, after))
    marker = "assert_accuracy_parity(accuracy_decrease=0.01)"
    result = compare_runs(project, marker, *data, fixture="predictions")
    assert (project.verdicts, result.ret) == ([verdict], int(verdict != "pass"))


def test_failure_lists_the_models_and_libraries_that_differ(project):
    project.write_gates("auc_increase=0.01")
    probe_set = "toys.generate_probe_set(per_group=60, tint=30)"
    project.write_fixtures(probe_set=probe_set, embedder="toys.embed_green_channel")
    project.run(UPDATE)
    path = project.path / "leakage-baseline.json"
    document = json.loads(path.read_text())
    document["entries"][0]["versions"]["numpy"] = "1.0"
    path.write_text(json.dumps(document))
    project.write_fixtures(probe_set=probe_set, embedder="toys.embed_colors")
    project.run().stdout.fnmatch_lines(
        ["*the model was *embed_green_channel, and is *embed_colors", "*numpy was 1.0, and is 2*"]
    )
    assert project.verdicts == ["fail"]
