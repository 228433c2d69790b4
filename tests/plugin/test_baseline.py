import json
import shutil
from pathlib import Path

import pytest

UPDATE = "--leakage-update-baseline"


def get_auc(entry):
    return entry["metrics"]["auc"]["overall"]["estimate"]


def list_tests(project):
    entries = json.loads((project.path / "leakage-baseline.json").read_bytes())["entries"]
    return [entry["test"].removeprefix("test_gate.py::") for entry in entries]


@pytest.fixture
def baseline_project(project):
    project.write_fixtures(embeddings="toys.generate_embeddings(shift=1)")
    project.write_gates("auc_increase=0.01", "auc_increase=0")
    project.run(UPDATE).assert_outcomes(passed=2)
    project.baseline = project.path / "leakage-baseline.json"
    return project


def test_auc_increase_fails_only_when_the_auc_increases(baseline_project, monkeypatch):
    baseline_project.run("--leakage-cache-clear").assert_outcomes(passed=2)
    assert [check["estimate"] for check in baseline_project.checks] == [0, 0]

    baseline_project.write_fixtures(embeddings="toys.generate_embeddings(shift=1.6)")
    step_summary = baseline_project.path / "step.md"
    step_summary.write_text("earlier step\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(step_summary))
    baseline_project.run().assert_outcomes(failed=2)
    summary = (baseline_project.report / "summary.md").read_text(encoding="utf-8")
    assert "is higher than in the baseline" in summary
    assert f"{baseline_project.checks[0]['estimate']:.3f}" in summary
    assert step_summary.read_text(encoding="utf-8") == f"earlier step\n\n{summary}"

    baseline_project.write_fixtures(embeddings="toys.generate_embeddings(shift=0.8)")
    baseline_project.run().assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda p: p.baseline.unlink(), "there is no baseline"),
        (
            lambda p: p.write_fixtures(embeddings="toys.generate_embeddings(per_group=299)"),
            "another probe set",
        ),
        (lambda p: p.write_settings(seed=1), "another seed"),
    ],
)
def test_mismatched_baseline_blocks_with_a_hint(baseline_project, change, cause):
    change(baseline_project)
    baseline_project.write_gates("auc_increase=0.01", above="@pytest.mark.xfail")
    result = baseline_project.run()
    assert result.ret == 1
    result.stdout.fnmatch_lines([f"*{cause}*{UPDATE}*"])


def test_partial_update_keeps_other_entries(baseline_project):
    before = json.loads(baseline_project.baseline.read_text())["entries"]
    baseline_project.write_fixtures(embeddings="toys.generate_embeddings(shift=2)")
    baseline_project.run(UPDATE, "-k", "test_0")
    after = json.loads(baseline_project.baseline.read_text())["entries"]
    assert get_auc(after[0]) > get_auc(before[0])
    assert after[1] == before[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.write_fixtures(
            embeddings="toys.create_embeddings(np.ones((600, 3)), np.arange(600) // 300)"
        ),
        lambda p: p.write_gates("auc_increase=0.01", above="@pytest.mark.skip"),
        lambda p: p.baseline.write_text("<<<<<<< HEAD\n" + p.baseline.read_text()),
        lambda p: p.baseline.write_text(
            p.baseline.read_text().replace('"format": 2', '"format": 3')
        ),
    ],
    ids=["invalid", "skipped", "merge conflict", "newer format"],
)
def test_update_without_a_valid_result_leaves_the_file_unchanged(baseline_project, change):
    change(baseline_project)
    before = baseline_project.baseline.read_bytes()
    assert "passed" not in baseline_project.run(UPDATE).parseoutcomes()
    assert baseline_project.baseline.read_bytes() == before


def test_baseline_has_an_entry_per_model_in_one_test(project):
    source = """
        def test():
            for shift in {}:
                assert_leakage_below(toys.generate_embeddings(shift=shift), auc_increase=0.01)
        """
    project.write("test_gate", source.format((0.5, 2)))
    project.run(UPDATE)
    project.run().assert_outcomes(passed=1)
    project.write("test_gate", source.format((1.5, 2)))
    project.run().assert_outcomes(failed=1)


@pytest.fixture
def format_1_project(project):
    project.baseline = project.path / "leakage-baseline.json"
    shutil.copy(Path(__file__).with_name("baseline-format-1.json"), project.baseline)
    return project


@pytest.mark.parametrize(("shift", "verdict"), [(1, "pass"), (2, "fail"), (0, "fail")])
def test_stored_baseline_of_format_1_loads(format_1_project, shift, verdict):
    format_1_project.write_fixtures(embeddings=f"toys.generate_embeddings(shift={shift})")
    format_1_project.write_gates("auc_increase=0.02")
    format_1_project.run().stdout.fnmatch_lines(["*the baseline has format 1*"])
    assert format_1_project.verdicts == [verdict]
    assert format_1_project.measurement["baseline"]["auc"] == 0.755944
    assert (abs(format_1_project.checks[0]["estimate"]) < 1e-4) == (shift == 1)


def test_metric_that_format_1_lacks_is_reported_as_not_recorded(format_1_project):
    embeddings = "toys.create_embeddings(*toys.generate_vectors(shift=1), kept=[True] * 600)"
    format_1_project.write_fixtures(embeddings=embeddings)
    format_1_project.write_gates("auc_increase=0.01, keep_rate_decrease=0.01")
    format_1_project.run().stdout.fnmatch_lines(["*keep rate is not recorded in the baseline*"])
    assert [check["verdict"] for check in format_1_project.checks] == ["pass", "invalid"]
    assert "<td>not recorded</td>" in (format_1_project.report / "index.html").read_text("utf-8")


def test_update_migrates_other_entries_of_format_1_with_all_their_values(format_1_project):
    project = format_1_project
    document = json.loads(project.baseline.read_text())
    document["entries"][0]["comment"] = "approved"
    project.baseline.write_text(json.dumps(document))
    project.write_fixtures(embeddings="toys.generate_embeddings(shift=1)")
    project.write_gates("auc_increase=0.001", "auc_increase=0.001")
    project.run(UPDATE, "-k", "test_1")
    migrated, _ = json.loads(project.baseline.read_text())["entries"]
    assert (get_auc(migrated), migrated["comment"]) == (0.755944, "approved")
    assert migrated["models"]["model"]["name"] == "your own vectors"
    project.run().assert_outcomes(passed=2)
    project.run(UPDATE)
    assert [x["method"] for x in json.loads(project.baseline.read_text())["entries"]] == [2, 2]


@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["serial", "xdist"])
def test_full_update_removes_the_entries_of_deleted_tests(baseline_project, options):
    baseline_project.write_gates("auc_increase=0.01")
    baseline_project.run(UPDATE, *options).stdout.fnmatch_lines(["*removed 1 obsolete gate*"])
    assert list_tests(baseline_project) == ["test_0"]


def test_partial_or_skipped_update_removes_no_entry(baseline_project):
    project, marker = baseline_project, "@pytest.mark.assert_leakage_below(auc_increase=0.01)"
    project.write_gates("auc_increase=0.01")
    project.run(UPDATE, "-k", "test_0")
    project.run(UPDATE, "test_gate.py::test_0")
    project.run(UPDATE, "--lf")
    project.write("test_gate", f"pytestmark = pytest.mark.skip\n{marker}\ndef test_new(): pass")
    project.run(UPDATE)
    project.write("test_gate", "pytest.skip(allow_module_level=True)")
    project.write("test_other", f"{marker}\ndef test(): pass")
    project.run(UPDATE)
    assert list_tests(project) == ["test_0", "test_1", "test_other.py::test"]


def test_renamed_test_keeps_its_entry_and_a_new_test_borrows_none(project):
    source = """
        @pytest.mark.parametrize("name", {names})
        def {function}(name):
            shift = dict(a={shift}, b=2, c=0.5)[name]
            assert_leakage_below(toys.generate_embeddings(shift=shift), auc_increase=0.01)
        """
    project.write("test_gate", source.format(names=["a", "b"], function="test_old", shift=0.5))
    project.run(UPDATE)
    project.write("test_gate", source.format(names=["a", "b"], function="test_new", shift=1.5))
    project.run().stdout.fnmatch_lines(
        ["*entry of test_gate.py::test_old[[]b[]], which no longer*"]
    )
    assert project.verdicts == ["fail", "pass"]
    project.write("test_gate", source.format(names=["a", "c"], function="test_old", shift=0.5))
    project.run()
    assert project.verdicts == ["pass", "invalid"]
    project.write("test_gate", source.format(names=["a", "b"], function="test_new", shift=0.5))
    project.run(UPDATE)
    assert list_tests(project) == ["test_new[a]", "test_new[b]"]


@pytest.mark.parametrize(
    "source",
    [
        "def test():\n    for shift in {}: check([shift])",
        "@pytest.mark.parametrize('model', [[x] for x in {}])\ndef test(model): check(model)",
    ],
    ids=["loop", "numbered ids"],
)
def test_model_is_not_compared_with_the_entry_of_a_removed_one(project, source):
    source = (
        "def check(model):\n"
        "    assert_leakage_below(toys.generate_embeddings(shift=model[0]), auc_increase=0.01)\n"
    ) + source
    project.write("test_gate", source.format((1.5, 0.5)))
    project.run(UPDATE)
    project.write("test_gate", source.format((1.4,)))
    assert (project.run().ret, project.verdicts) == (1, ["invalid"])
    assert project.run(UPDATE).ret == project.run().ret == 0


def test_full_update_removes_the_entry_of_a_test_without_a_gate(baseline_project):
    marker = "@pytest.mark.assert_leakage_below(auc_increase=0.01)"
    baseline_project.write("test_gate", f"{marker}\ndef test_0(): pass\ndef test_1(): pass")
    baseline_project.run(UPDATE)
    assert list_tests(baseline_project) == ["test_0"]


def test_entry_with_aliases_is_compared_once_the_labels_are_public(baseline_project):
    text = baseline_project.baseline.read_text().replace('"g1"', '"unnamed group 1"')
    baseline_project.baseline.write_text(text)
    baseline_project.run().assert_outcomes(passed=2)


def test_update_is_repeatable_and_has_one_line_per_group(baseline_project):
    before = baseline_project.baseline.read_text()
    baseline_project.run(UPDATE, "--leakage-cache-clear")
    assert baseline_project.baseline.read_text() == before
    lines = [line for line in before.splitlines() if '"g0"' in line]
    assert len(lines) == 2
    assert all('"estimate"' in line and '"g1"' not in line for line in lines)


def test_corrupt_baseline_invalidates_only_baseline_limits(baseline_project):
    baseline_project.baseline.write_text("{")
    baseline_project.write_gates("auc=0.95", "auc_increase=0.01")
    baseline_project.run()
    assert baseline_project.verdicts == ["pass", "invalid"]


def test_update_keeps_unknown_keys_of_other_entries(baseline_project):
    document = json.loads(baseline_project.baseline.read_text())
    document["entries"][1]["comment"] = "approved"
    baseline_project.baseline.write_text(json.dumps(document))
    baseline_project.run(UPDATE, "-k", "test_0").assert_outcomes(passed=1, deselected=1)
    assert json.loads(baseline_project.baseline.read_text()) == document


FORMAT_2_GATES = """
def test_leakage():
    embeddings = toys.generate_identity_embeddings(likeness=(0, 1), noise=(0.5, {noise}))
    assert_leakage_below(embeddings, auc_increase=0.01)

def test_verification():
    embeddings = toys.generate_identity_embeddings(likeness=(0, 1), noise=(0.5, {noise}))
    assert_verification_parity(embeddings, fnmr_increase=0.01, at_fmr=0.01)

def test_accuracy():
    predictions = toys.generate_predictions(recalls=(0.9, {recall}))
    assert_accuracy_parity(predictions, accuracy_decrease=0.01)
"""


@pytest.mark.parametrize(("noise", "recall", "verdict"), [(0.5, 0.9, "pass"), (1, 0.8, "fail")])
def test_stored_baseline_of_format_2_loads(project, noise, recall, verdict):
    sample = Path(__file__).with_name("baseline-format-2.json")
    shutil.copy(sample, project.path / "leakage-baseline.json")
    project.write("test_gate", FORMAT_2_GATES.format(noise=noise, recall=recall))
    project.run()
    assert project.verdicts == [verdict] * 3
