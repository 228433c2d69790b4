import xml.etree.ElementTree as ET

import pytest

LEAKY, CLEAN = "toys.generate_embeddings(shift=2)", "toys.generate_embeddings()"


def test_failure_message_has_headline_and_details_without_traceback(project):
    project.write_fixtures(embeddings="toys.generate_embeddings(groups=3, shift=4)")
    project.write_gates('attribute="race", auc=0.65')
    result = project.run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "race is recoverable from the embeddings of your model",
            "  held-out AUC 0.8?? (0.8?? to 0.8??), limit 0.650; 0.5 would be a coin toss",
            "  most exposed: g1 0.99?, g? 0.7??",
            "  strongest attacker: *",
            "  report: leakage-report/index.html",
        ],
        consecutive=True,
    )
    result.stdout.no_fnmatch_line("*pytest_leakage*.py*")
    (check,) = project.checks
    assert (check["metric"], check["attribute"], check["verdict"]) == ("auc", "race", "fail")
    assert check["by_group"]["g0"]["n"] == 300


def test_function_body_runs_after_a_passing_gate(project):
    project.write_fixtures(embeddings=CLEAN)
    project.write(
        "test_gate",
        """
        @pytest.mark.assert_leakage_below(auc=0.65)
        def test_body(leakage_embeddings):
            assert len(leakage_embeddings) == 1
        """,
    )
    result = project.run("-W", "error")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*assert 600 == 1", "*row order could not be checked*"])
    assert project.verdicts == ["pass"]


def test_markers_stack_and_apply_at_every_scope(project):
    project.write_fixtures(embeddings="toys.generate_embeddings(shift=1)")
    project.write(
        "test_gate",
        """
        import unittest
        gate = pytest.mark.assert_leakage_below

        @gate(auc=0.95)
        @gate(group_auc=0.6)
        def test_stacked(): pass

        @gate(auc=0.6)
        class TestClass:
            def test_method(self): pass

        @gate(auc=0.6)
        class TestCase(unittest.TestCase):
            def test_method(self): pass

        @pytest.mark.parametrize("n", [1, pytest.param(2, marks=gate(auc=0.6))])
        def test_param(n): pass
        """,
    )
    project.write(
        "test_module", "pytestmark = pytest.mark.assert_leakage_below(auc=0.6)\ndef test(): pass"
    )
    project.run().assert_outcomes(failed=5, passed=1)
    assert project.verdicts == ["fail"] * 5
    assert {check["verdict"] for check in project.results["gates"][0]["checks"]} == {"pass", "fail"}


def test_gate_function_is_reported_like_the_marker(project):
    project.write(
        "test_gate",
        f"""
        def test_leaky(): assert_leakage_below({LEAKY}, attribute="race", auc=0.65)
        def test_clean(): assert_leakage_below({CLEAN}, "race", auc=0.65)
        def test_caught():
            with pytest.raises(AssertionError, match="race is recoverable"):
                assert_leakage_below({LEAKY}, auc=0.65)
        """,
    )
    result = project.run()
    result.assert_outcomes(failed=1, passed=2)
    result.stdout.no_fnmatch_line("*pytest_leakage/*.py:*")
    verdicts = {
        gate["test"].partition("::")[2]: gate["verdict"] for gate in project.results["gates"]
    }
    assert verdicts == {"test_leaky": "fail", "test_clean": "pass", "test_caught": "fail"}


@pytest.mark.parametrize(
    ("marker", "expected_message"),
    [
        ("assert_leakage_bellow(auc=0.6)", "Did you mean 'assert_leakage_below'?"),
        ("assert_acuracy_parity(ratio=0.8)", "Did you mean 'assert_accuracy_parity'?"),
        ("assert_parity(ratio=0.8)", "there is no marker 'assert_parity'"),
        ("assert_accuracy(gap=0.1)", "Did you mean 'assert_accuracy_parity'?"),
        ("verification_parity", "Did you mean 'assert_verification_parity'?"),
        ("assert_background_below(share=0.3)", "Did you mean 'assert_background_reliance_below'?"),
        ("assert_accuracy_parity(ratio=0.8)", "Set leakage_predictions"),
        ("assert_accuracy_parity(auc=0.6)", "It is a limit of assert_leakage_below"),
        ("assert_verification_parity(fnmr=0.1)", "needs either at_fmr or threshold"),
        ("assert_verification_parity(fnmr=0.1, at_fmr=0.1, threshold=0.3)", "needs either"),
        ("assert_verification_parity(fmr_ratio=0.8, at_fmr=0.1)", "must lie between 1 and"),
        ("assert_verification_parity(fnmr=0.1, at_fmr=0.1)", "Add an identity column"),
        ("assert_background_reliance_below(share=0.3, images=0.5)", "images must be an integer"),
        ("assert_leakage_below(acu=0.6)", "Did you mean 'auc'?"),
        ("assert_leakage_below(auc=60)", "Did you mean auc=0.6?"),
        ("assert_leakage_below(auc=0.4)", "0.5 is chance level"),
        ("assert_leakage_below(auc=1)", "must lie between 0.5 and 1"),
        ("assert_leakage_below(auc=float('nan'))", "must lie between"),
        ("assert_leakage_below(auc='0.6')", "must be a number"),
        ("assert_leakage_below(auc=None, group_auc=0.9)", "must be a number"),
        ("assert_leakage_below('race', 0.6)", "keyword arguments only"),
        ("assert_leakage_below", "has no limit"),
        ("assert_leakage_below(auc=0.6, attackers=())", "a tuple of names"),
        ("assert_leakage_below(auc=0.6, attackers='linaer')", "Did you mean 'linear'?"),
        ("assert_leakage_below(auc=0.6, waive='finite')", "waive cannot include 'finite'"),
        ("assert_leakage_below(attribute='rcae', auc=0.6)", "Did you mean 'race'?"),
    ],
)
def test_usage_error_is_raised_before_any_model_runs(project, marker, expected_message):
    project.write_fixtures(
        probe_set="toys.generate_probe_set()",
        embedder="lambda x: toys.log_images('embedded.log', x)",
    )
    project.write("test_gate", f"@pytest.mark.xfail\n@pytest.mark.{marker}\ndef test(): pass")
    result = project.run()
    result.assert_outcomes(errors=1)
    assert expected_message in result.stdout.str()
    assert project.verdicts == ["invalid"]
    assert not project.pop_log()


def test_registered_marker_with_a_similar_name_is_ignored(project):
    project.write("test_other", "@pytest.mark.assert_leakage_free\ndef test(): pass")
    project.run("-o", "markers=assert_leakage_free: memory").assert_outcomes(passed=1)


def test_gate_with_a_usage_error_runs_first(project):
    project.write_fixtures(embeddings=CLEAN)
    project.write_gates("auc=0.65", "acu=0.65")
    project.run("-x").assert_outcomes(errors=1)
    assert project.results["not_run"] == [
        {"test": "test_gate.py::test_0", "reason": "the run ended first"}
    ]


def test_outputs_agree_on_an_estimate_marginally_above_the_limit(project):
    project.write_fixtures(embeddings="toys.generate_embeddings(shift=0.6)")
    project.write_gates("auc=0.95")
    project.run()
    estimate = project.checks[0]["estimate"]
    limit = round(estimate - 0.00002, 5)
    project.write_gates(f"auc={limit}")
    result = project.run("--junitxml=junit.xml")
    assert result.ret == 1
    assert project.verdicts == ["fail"]
    case = ET.parse(project.path / "junit.xml").find(".//testcase")
    properties = {value.get("name"): value.get("value") for value in case.iter("property")}
    shown = properties["leakage.race.auc.estimate"]
    assert float(shown) > float(properties["leakage.race.auc.limit"]) == limit
    assert properties["leakage.race.auc.verdict"] == "fail"
    html = (project.report / "index.html").read_text(encoding="utf-8")
    assert all(shown in text for text in (result.stdout.str(), case.find("failure").text, html))


def test_group_names_are_escaped_in_junit(project):
    names = ["a|b\x07", "<script>]]></failure>&amp;", "=1+1"]
    project.write_fixtures(
        f"labels = {{'race': np.repeat({names}, 300)}}",
        embeddings="Embeddings(toys.generate_vectors(groups=3, shift=4)[0], labels)",
    )
    project.write_gates("auc=0.65")
    project.run("--junitxml=junit.xml")
    text = ET.parse(project.path / "junit.xml").find(".//failure").text
    assert names[1] in text
