import re

import msgspec
import pytest
from report_runs import create_large_results

from pytest_leakage.errors import LeakageError
from pytest_leakage.report import charts, write_report
from pytest_leakage.report.formatting import format_fixed, format_percent
from pytest_leakage.report.overview import list_terminal_notes
from pytest_leakage.report.regulation import find_regulations
from pytest_leakage.results import Results

REPORT_FILES = ("index.html", "summary.md", "results.json")
EMPTY_GATE = {"test": "t", "verdict": "pass", "outcome": "passed", "error": None, "checks": []}


@pytest.mark.parametrize("project", ["mixed", "parity"])
def test_report_is_reproducible_from_results_json(run_project, render_report, project):
    original = run_project(project)
    rerendered = render_report(original.results)
    assert [rerendered.read_file(name) for name in REPORT_FILES] == [
        original.read_file(name) for name in REPORT_FILES
    ]


def test_results_json_starts_with_format_and_generator(stored_results, render_report):
    report = render_report(dict(reversed(stored_results.items())))
    assert list(report.results)[:2] == ["format", "generator"]


def test_results_json_keeps_unknown_keys(stored_results, render_report):
    stored_results["unknown"] = stored_results["gates"][0]["checks"][0]["unknown"] = [1]
    assert render_report(stored_results).results == stored_results


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"format": 2}, r"Invalid enum value 2 - at `\$.format`"),
        ({"gates": [{"test": "t"}]}, r"missing required field `verdict` - at `\$.gates\[0\]`"),
        ({"measurements": {}}, r"`\$.gates\[0\]` refers to the measurement '"),
        ({"gates": [EMPTY_GATE]}, "neither `checks` nor an `error`"),
        ({"unknown": float("nan")}, "not JSON compliant"),
    ],
)
def test_invalid_results_raise_before_any_file_is_written(
    stored_results, tmp_path, change, expected_message
):
    with pytest.raises(LeakageError, match=f"does not match format 1.*{expected_message}"):
        write_report(stored_results | change, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_details_of_invalid_result_are_verbatim(stored_results, render_report):
    result = stored_results["gates"][0]["checks"][0]
    result |= {"verdict": "invalid", "details": ["finite: first detail", "second detail"]}
    report = render_report(stored_results)
    assert "<li>finite: first detail</li><li>second detail</li>" in report.read_file("index.html")
    assert "- finite: first detail\n- second detail\n" in report.read_file("summary.md")


def test_list_terminal_notes_returns_distinct_notes_then_notices(stored_results):
    measurements = [
        measurement
        for measurement in stored_results["measurements"].values()
        if measurement["model"]["name"] == "noisy-net"
    ]
    measurements[0]["left_out"]["unlabelled"] = 1200
    stored_results |= {"measurements": dict.fromkeys("ab", measurements[0]), "notices": ["notice"]}
    assert list_terminal_notes(msgspec.convert(stored_results, Results)) == [
        "probe set: random numbers (synthetic, not real people; equal groups)",
        "groups of race: Amber, Birch, Cedar",
        "the vectors of noisy-net were made on cpu in float32",
        "1,200 items have no race, and were left out of it",
        "waived for noisy-net: repeatable",
        "notice",
    ]


def test_results_json_is_written_when_index_html_fails(stored_results, tmp_path):
    (tmp_path / "index.html").mkdir()
    with pytest.raises(OSError, match=r"index\.html"):
        write_report(stored_results, tmp_path)
    assert (tmp_path / "results.json").exists()


def test_report_contains_no_identity_file_name_or_vector(run_project):
    report = run_project("secret")
    assert report.results["verdict"] is not None
    for name in REPORT_FILES:
        assert not re.search(r"secret-person|\.jpg|\b765\d\.\d|<img|<image", report.read_file(name))


@pytest.mark.parametrize(("gate_count", "group_count"), [(1, 100), (40, 100), (600, 2)])
def test_large_report_is_within_size_limits_and_lists_every_gate(
    render_report, gate_count, group_count
):
    results = create_large_results(gate_count, group_count)
    page, summary = map(render_report(results).read_file, ("index.html", "summary.md"))
    assert len(page.encode()) < 2_000_000
    assert len(summary.encode()) < 45_000
    assert all(gate["test"] in page for gate in results["gates"])
    assert "ROC curve of" in page
    assert ("Cut short" in summary) == (summary.count("What to do") < gate_count)


def test_degenerate_data_is_reported_as_invalid(run_project):
    report = run_project("degenerate")
    assert {gate["verdict"] for gate in report.results["gates"]} == {"invalid"}
    assert report.read_file("summary.md").count("has only one group") == 1
    for name in ("index.html", "summary.md"):
        assert "there is no baseline" in report.read_file(name)
        assert all(gate["test"] in report.read_file(name) for gate in report.results["gates"])


def test_long_notice_is_truncated(stored_results, render_report):
    stored_results["notices"] = ["word " * 1_000_000]
    report = render_report(stored_results)
    assert len(report.read_file("index.html")) < 500_000
    assert len(report.read_file("summary.md")) < 45_000


def test_lone_surrogate_in_test_id_is_escaped(stored_results, render_report):
    stored_results["gates"][0]["test"] = "test_\udce9"
    assert r"test_\udce9" in render_report(stored_results).read_file("index.html")


def test_unknown_metric_is_rendered(stored_results, render_report):
    check = stored_results["gates"][0]["checks"][0]
    check |= {"metric": "unknown_metric", "estimate": 2.5, "low": 2.0, "high": 3.1, "limit": 4.0}
    assert "2.500 against the limit 4.000" in render_report(stored_results).read_file("index.html")


@pytest.mark.parametrize(("value", "digits"), [(0.60004, 5), (0.6125, 3), (0.0285, 3), (1.0, 3)])
def test_format_percent_has_same_digits_as_format_fixed(value, digits):
    percent, fixed = format_percent(value, digits), format_fixed(value, digits)
    assert int(re.sub(r"\D", "", percent)) == int(re.sub(r"\D", "", fixed))


@pytest.mark.parametrize(
    ("attribute", "is_special"),
    [
        ("race", True),
        ("perceivedEthnicity", True),
        ("skin_tone", True),
        ("gender \u00d7 race", True),
        ("gender", False),
        ("age_band", False),
        ("trace", False),
    ],
)
def test_special_category_regulations_apply_only_to_ethnic_origin(attribute, is_special):
    names = [regulation.name for regulation, _ in find_regulations([attribute])]
    assert ("GDPR Art. 9 and 35" in names) == ("CCPA" in names) == is_special
    assert "EU AI Act Art. 10" in names


def test_contour_encloses_each_connected_component_of_its_level():
    grid = ["2200", "2200", "0000", "0001"]
    assert [charts.format_contour([grid], level).count("M") for level in (1, 2, 3)] == [2, 1, 0]
    assert (
        max(map(int, re.findall(r"\d+", charts.format_contour([grid], 2)))) <= charts.MAP_SIZE / 2
    )
    assert (charts.format_centroid(grid), charts.compute_area(grid, 2)) == ("25, 75", 0.25)
