import json
from functools import reduce
from importlib.resources import files
from operator import getitem

import pytest
from jsonschema import Draft202012Validator
from report_runs import PROJECTS

from pytest_leakage.results import generate_schema

SCHEMA = json.loads((files("pytest_leakage.report") / "results.schema.json").read_text())


def list_schema_errors(results, schema=SCHEMA):
    return [error.message for error in Draft202012Validator(schema).iter_errors(results)]


def close_schema(schema):
    """Return `schema` with additionalProperties set to false on every object."""
    if isinstance(schema, list):
        return list(map(close_schema, schema))
    if not isinstance(schema, dict):
        return schema
    restriction = {"additionalProperties": False} if "properties" in schema else {}
    return {key: close_schema(value) for key, value in schema.items()} | restriction


def test_shipped_schema_is_current():
    """Update it with: python -m pytest_leakage.results > src/pytest_leakage/report/<file>."""
    assert json.loads(generate_schema()) == SCHEMA


def test_schema_conforms_to_the_meta_schema():
    assert list_schema_errors(SCHEMA, Draft202012Validator.META_SCHEMA) == []


@pytest.mark.parametrize("project", PROJECTS)
def test_generated_results_validate_without_additional_properties(run_project, project):
    assert list_schema_errors(run_project(project).results, close_schema(SCHEMA)) == []


def test_schema_allows_unknown_keys(stored_results):
    stored_results["new"] = stored_results["gates"][0]["new"] = 1
    assert list_schema_errors(stored_results) == []


@pytest.mark.parametrize("change", [{"format": 2}, {"verdict": "ok"}, {"gates": [{"test": "t"}]}])
def test_schema_rejects_invalid_document(stored_results, change):
    assert list_schema_errors(stored_results | change)


def iter_key_paths(value, path=()):
    """Yield the path of each key in a JSON value. Only the first item of a list is visited."""
    if isinstance(value, list) and value:
        yield from iter_key_paths(value[0], (*path, 0))
    elif isinstance(value, dict):
        for key, child in value.items():
            yield (*path, key)
            yield from iter_key_paths(child, (*path, key))


def test_schema_requires_every_fixed_key_of_the_stored_file(stored_results):
    key = stored_results["gates"][0]["checks"][0]["measurement"]
    stored_results["gates"] = stored_results["gates"][:1]
    stored_results["measurements"] = {key: stored_results["measurements"][key]}
    parents_of_optional_keys = set()
    for *parent_path, name in list(iter_key_paths(stored_results)):
        if name in (key, "Amber", "Birch", "Cedar") or {"Birch", "Cedar"} & set(parent_path):
            continue
        parent = reduce(getitem, parent_path, stored_results)
        value = parent.pop(name)
        if not list_schema_errors(stored_results):
            parents_of_optional_keys.add(parent_path[-1] if parent_path else name)
        parent[name] = value
    assert parents_of_optional_keys == {
        "settings",
        "versions",
        "by_attacker",
    }  # mappings with arbitrary keys


def test_stored_format_1_results_validate_and_render(stored_results, render_report):
    """Never regenerate the stored file: it represents the reports that users have archived."""
    verdicts = {gate["verdict"] for gate in stored_results["gates"]}
    assert verdicts == {"pass", "fail", "inconclusive", "invalid"}
    assert list_schema_errors(stored_results) == []
    report = render_report(stored_results)
    for name in ("index.html", "summary.md"):
        assert all(gate["test"] in report.read_file(name) for gate in stored_results["gates"])
    assert "Change since the baseline" in report.read_file("index.html")
