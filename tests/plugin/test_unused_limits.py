"""A limit in the settings that no gate uses is a usage error, whichever tests are selected."""

import pytest

MARKER = "@pytest.mark.assert_accuracy_parity"


@pytest.fixture
def parity_project(project):
    project.write_fixtures(predictions="toys.generate_predictions()")
    project.write_settings(ratio=0.8)
    return project


@pytest.mark.parametrize("options", [(), ("test_gate.py",)])
def test_config_limit_that_no_gate_uses_is_an_error(parity_project, options):
    parity_project.write(
        "test_gate",
        """
        gate, limits = pytest.mark.assert_accuracy_parity, {"gap": 0.2}

        @pytest.mark.xfail
        @gate(**limits)
        def test_marker(): pass

        def test_call(leakage_predictions): assert_accuracy_parity(leakage_predictions, gap=0.2)
        """,
    )
    parity_project.write("test_other", f"{MARKER}(gap=0.3)\ndef test_other(): pass")
    result = parity_project.run(*options)
    assert result.ret == 1
    assert set(parity_project.verdicts) == {"invalid"}
    result.stdout.fnmatch_lines(["leakage_ratio is set, but no gate uses it*ratio=0.8*"])


@pytest.mark.parametrize(
    ("marker", "option", "setting"),
    [
        ("assert_leakage_below(keep_rate_gap=0.05)", "-oleakage_auc=0.65", "leakage_auc"),
        ("assert_leakage_below(auc=0.9)", "--leakage-auc=0.65", "--leakage-auc"),
        ("assert_verification_parity(fnmr=0.1, at_fmr=0.1)", "-oleakage_threshold=0.4", "*old"),
        ("assert_verification_parity(fnmr=0.1, at_fmr=0.1)", "--leakage-at-fmr=0.01", "*at-fmr"),
    ],
)
def test_unused_limit_is_rejected_before_any_fixture(project, marker, option, setting):
    project.write("test_gate", f"@pytest.mark.{marker}\ndef test(): pass")
    result = project.run(option)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"{setting} is set, but no gate uses it*"])


@pytest.mark.parametrize(
    ("file", "source", "options"),
    [
        ("test_gate", f"{MARKER}\ndef test_other(): pass", ("-k", "selected")),
        ("test_gate", f"{MARKER}\ndef test_other(): pass", ("test_gate.py::test_selected",)),
        ("test_other", f"{MARKER}(attribute='race')\ndef test(): pass", ("test_gate.py",)),
        ("test_other", f"{MARKER}(ratio=0.7)\ndef test(): pass", ("--ignore=test_other.py",)),
        ("helpers", "def check(data): assert_accuracy_parity(data)", ()),
    ],
)
def test_limit_that_an_unselected_gate_uses_is_accepted(parity_project, file, source, options):
    sources = {"test_gate": f"{MARKER}(gap=0.2)\ndef test_selected(): pass\n"}
    sources[file] = sources.get(file, "") + source
    for name, text in sources.items():
        parity_project.write(name, text)
    result = parity_project.run(*options)
    assert result.ret == 0
    assert parity_project.verdicts == ["pass"]


@pytest.mark.parametrize(
    ("expression", "exit_code"),
    [
        ("item.get_closest_marker('assert_accuracy_parity')", 1),
        ("item.add_marker('assert_accuracy_parity')", 0),
        ("item.add_marker(getattr(pytest.mark, 'assert_accuracy_parity'))", 0),
    ],
)
def test_marker_name_counts_only_where_it_adds_a_marker(parity_project, expression, exit_code):
    parity_project.write("test_gate", f"{MARKER}(gap=0.2)\ndef test(): pass")
    parity_project.write("hooks", f"def pytest_itemcollected(item): {expression}")
    assert parity_project.run().ret == exit_code
