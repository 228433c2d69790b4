"""Without the plugin a marker does nothing, so the config file must require it."""

import pytest

REQUIRED = "required_plugins = pytest-leakage"
STRICT = "addopts = --strict-markers"


@pytest.mark.parametrize(
    ("config", "is_guarded"),
    [
        ("", False),
        (f"{REQUIRED}>=0.3 pytest-xdist", True),
        (STRICT, True),
        (f"{STRICT}\nmarkers = assert_accuracy_parity", False),
    ],
)
def test_run_warns_exactly_if_it_would_pass_without_the_plugin(
    project, monkeypatch, config, is_guarded
):
    project.pytester.path.joinpath("pytest.ini").write_text(f"[pytest]\npythonpath = .\n{config}")
    project.write_fixtures(predictions="toys.generate_predictions()")
    project.write("test_gate", "@pytest.mark.assert_accuracy_parity(gap=0.2)\ndef test(): pass")
    result = project.run()
    assert result.ret == 0
    assert result.stdout.str().count("to required_plugins") == (not is_guarded)
    monkeypatch.setattr(pytest.mark, "_markers", set())  # it caches the names of earlier runs
    assert (project.run("-p", "no:leakage").ret != 0) == is_guarded


def test_required_plugins_detects_disabled_autoload(project, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.write_gates("auc=0.65")
    project.run().stderr.fnmatch_lines(["*Missing required plugins: pytest-leakage"])
    assert project.run("-p", "leakage", "--collect-only").ret == 0
