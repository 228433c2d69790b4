import re
from pathlib import Path

import pytest

import pytest_leakage
from pytest_leakage import explain, models, remedies
from pytest_leakage.config.settings import FLAGS, SETTINGS
from pytest_leakage.config.specs import CHECK_NAMES, GATES, LEAKAGE, METRICS
from pytest_leakage.plugin import hookspecs
from pytest_leakage.plugin.fixture_tracker import FIXTURES

ROOT = Path(__file__).parents[1]


def test_reference_page_lists_every_public_name():
    words = set(re.findall(r"[\w-]+", (ROOT / "docs/reference.md").read_text(encoding="utf-8")))
    assert words >= {
        *pytest_leakage.__all__,
        *models.__all__,
        *remedies.__all__,
        *explain.__all__,
        *GATES,
        *METRICS,
        *(option for spec in GATES.values() for option in spec.options),
        *FIXTURES,
        *(f"leakage_{name}" for name in SETTINGS),
        *(f"--leakage-{name.replace('_', '-')}" for name in FLAGS),
        *(name for name in vars(hookspecs) if name.startswith("pytest_")),
    }


def test_pytest_help_describes_every_marker_fixture_and_option(pytester):
    markers, fixtures, options = (
        pytester.runpytest(option).stdout.str() for option in ("--markers", "--fixtures", "--help")
    )
    assert all(f"@pytest.mark.{marker}(*, attribute" in markers for marker in GATES)
    described = re.findall(r"^(leakage_\w+).*\n    (?!no docstring)\w", fixtures, re.M)
    assert set(described) == FIXTURES
    assert all(f"--leakage-{name.replace('_', '-')}" in options for name in [*SETTINGS, *FLAGS])


def test_gates_page_lists_every_limit_and_check():
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/gates.md").read_text(encoding="utf-8"), re.M)
    assert set(rows) >= {*LEAKAGE.metrics, *CHECK_NAMES}


def test_every_pytest_config_requires_the_plugin():
    section = r"^\[(?:pytest|tool:pytest|tool\.pytest[\w.]*)\]\n(.*?)(?=^```|^\[|\Z)"
    directories = ("docs", "example_project", "examples", "benchmarks")
    files = [ROOT / "README.md", *(file for x in directories for file in (ROOT / x).rglob("*"))]
    configs = [
        (file.relative_to(ROOT), body)
        for file in files
        if file.suffix in (".md", ".ini", ".toml", ".cfg", ".yml")
        for body in re.findall(section, file.read_text(encoding="utf-8"), re.M | re.S)
    ]
    assert len(configs) >= 10
    required = r"^required_plugins = .*pytest-leakage"
    assert [file for file, body in configs if not re.search(required, body, re.M)] == []


# MkDocs checks the links within the manual.
@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_relative_links_and_anchors_resolve(name):
    page = ROOT / name
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in {heading.lower().replace(" ", "-") for heading in headings}
