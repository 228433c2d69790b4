"""Each config format accepts the TOML types that are natural for a setting."""

import pytest

from pytest_leakage.errors import UsageError
from pytest_leakage.plugin.options import read_settings

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(
    params=[
        ("pyproject.toml", "tool.pytest"),
        ("pyproject.toml", "tool.pytest.ini_options"),
        ("pytest.toml", "pytest"),
        ("pytest.ini", "pytest"),
    ],
    ids=" ".join,
)
def parse_settings(request, pytester):
    def parse_settings(**values):
        file, table = request.param
        lines = [f"leakage_{name} = {value}" for name, value in values.items()]
        (pytester.path / file).write_text("\n".join([f"[{table}]", *lines]))
        config = pytester.parseconfig()
        return read_settings(config, config.option)

    return parse_settings


def test_lists_and_numbers_are_read(parse_settings):
    settings = parse_settings(
        attribute='["race, self-reported", "gender"]', waive="['repeatable']", auc=0.65, key=7
    )
    defaults = settings.get_defaults(())
    assert defaults.attribute == ("race, self-reported", "gender")
    assert (defaults.waivers, defaults.numbers) == (("repeatable",), {"auc": 0.65})
    assert settings.get_text("key") == "7"


def test_empty_list_is_no_value(parse_settings):
    defaults = parse_settings(attribute="[]", waive="[]").get_defaults(())
    assert (defaults.attribute, defaults.waivers) == (None, ())


@pytest.mark.parametrize("value", ["[0.6, 0.7]", "true", "{race = 0.6}"])
def test_limit_of_another_type_is_an_error(parse_settings, value):
    with pytest.raises(UsageError, match="the setting leakage_auc is malformed"):
        parse_settings(auc=value).get_defaults(())


def test_typed_table_accepts_strings_for_numbers_and_lists(project):
    (project.path / "pytest.ini").unlink()
    project.pytester.makepyprojecttoml(
        """
        [tool.pytest]
        pythonpath = ["."]
        leakage_attribute = ["race"]
        leakage_waive = "classes, competent"
        leakage_ratio = "0.8"
        leakage_cache_mb = 1e3
        """
    )
    project.write_fixtures(predictions="toys.generate_predictions()")
    project.write("test_gate", "@pytest.mark.assert_accuracy_parity\ndef test(): pass")
    project.run("-W", "error").assert_outcomes(passed=1)
    assert [(check["attribute"], check["limit"]) for check in project.checks] == [("race", 0.8)]
