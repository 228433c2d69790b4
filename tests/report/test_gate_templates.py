"""Parity and background gates, explanations and remedies, tested without a browser."""

import re
from pathlib import Path

import msgspec
import pytest

from pytest_leakage.config.specs import GATES
from pytest_leakage.report import charts, html, markdown
from pytest_leakage.report.formatting import choose_digits
from pytest_leakage.results import Results


def render_page(results):
    return html.render_page(msgspec.convert(results, Results))


def render_summary(results):
    return markdown.render_summary(msgspec.convert(results, Results))


@pytest.fixture
def parity_report(run_project):
    return run_project("parity")


def get_explained_groups(results):
    (measurement,) = results["measurements"].values()
    return measurement["explanation"]["groups"].values()


@pytest.mark.parametrize("spec", GATES.values(), ids=list(GATES))
def test_gate_spec_has_template_and_report_wording(spec):
    template = Path(html.__file__).with_name("templates") / f"{spec.key}.html"
    assert "macro render_evidence(" in template.read_text(encoding="utf-8")
    assert spec.title
    assert spec.false_pass
    for metric in spec.metrics.values():
        assert all([metric.title, metric.interpretation, metric.failure_hint])


@pytest.mark.parametrize(
    ("key", "pattern"),
    [
        ("verification", r"verification|fnmr_gap|fmr_ratio|\bFN?MR\b"),
        ("identification", r"identification|fpir|\bF[PN]IR\b"),
        ("accuracy", r"\.accuracy\b|\.recall\b|ACCURACY"),
        ("reliance", r"reliance|\bshare[\"']|BACKGROUND"),
    ],
)
def test_gate_specific_identifiers_occur_only_in_the_gate_template(key, pattern):
    directory = Path(html.__file__).parent
    paths = [*directory.glob("*.py"), *directory.rglob("*.html")]
    matches = {path.name for path in paths if re.search(pattern, path.read_text(encoding="utf-8"))}
    assert matches == {f"{key}.html"}


@pytest.mark.parametrize(
    ("tests", "subject", "has_leakage"),
    [
        (["test_unequal_accuracy_fails"], "Accuracy parity", False),
        (["test_verification_at_fmr_is_reported"], "Verification parity", False),
        (["test_background_reliance_is_reported_by_race"], "Background reliance", False),
        (
            ["test_verification_at_fmr_is_reported", "test_matcher_leakage_is_reported"],
            "Fairness",
            True,
        ),
    ],
)
def test_title_and_regulations_depend_on_gate_types(parity_report, tests, subject, has_leakage):
    results = parity_report.select_tests(*tests)
    page = render_page(results)
    assert f"· {subject} report</title>" in page
    assert f" {subject}: " in render_summary(results).splitlines()[0]
    assert "EU AI Act Art. 10" in page
    for phrase in ("Leakage is a lower bound", "GDPR Art. 9", "--leakage-explain"):
        assert (phrase in page) == has_leakage


def test_ranking_sorts_worst_first_and_excludes_invalid_results(parity_report):
    page = render_page(
        parity_report.select_tests(
            "test_equal_accuracy_passes",
            "test_unequal_accuracy_fails",
            "test_chance_accuracy_is_invalid",
        )
    )
    models = page.partition('id="models"')[2].partition("</section>")[0]
    assert models.index("example.invalid") < models.index("even-net")
    assert "your classifier" not in models


@pytest.mark.parametrize("key", ["accuracy", "verification", "reliance"])
def test_gate_with_null_metrics_is_rendered(parity_report, key):
    results = parity_report.results
    nulled_keys = {name for name, entry in results["measurements"].items() if key in entry}
    for name in nulled_keys:
        results["measurements"][name][key] = None
    results["gates"] = [
        gate for gate in results["gates"] if gate["checks"][0]["measurement"] in nulled_keys
    ]
    for check in (check for gate in results["gates"] for check in gate["checks"]):
        check |= {"verdict": "invalid", "estimate": None, "low": None, "high": None}
    assert 'class="estimates"' not in render_page(results)
    assert "Fix the cause above" in render_summary(results)


def test_faces_warning_is_first_and_requires_face_images(parity_report):
    results = parity_report.select_tests("test_attacker_explanation_is_reported")
    assert "holds real faces" in render_page(results).partition("</header>")[0]
    assert "holds real faces" in render_summary(results).splitlines()[2]
    assert "base64" not in render_summary(results)
    for group in get_explained_groups(results):
        group["faces"] = []
    page = render_page(results)
    assert page.count("Averaged map of") == 2
    assert not re.search("real faces|<img", page + render_summary(results), re.I)


@pytest.mark.parametrize(
    "source",
    [
        "https://example.invalid/face.jpg",
        "data:image/svg+xml;base64,AAAA",
        'data:image/jpeg;base64,AAAA" onerror="x',
        "data:image/jpeg;base64,AAAA\n",
    ],
)
def test_only_jpeg_data_uris_are_rendered_as_images(parity_report, source):
    results = parity_report.select_tests("test_attacker_explanation_is_reported")
    for group in get_explained_groups(results):
        group["faces"] = [source]
    assert "<img" not in render_page(results)


def test_oversized_face_images_are_omitted_but_warning_remains(parity_report):
    results = parity_report.select_tests("test_attacker_explanation_is_reported")
    for group in get_explained_groups(results):
        group["faces"] = ["data:image/jpeg;base64," + "A" * 1_000_000]
    page = render_page(results)
    assert len(page) < 100_000
    assert "holds real faces" in page


def test_attribution_contours_enclose_weights_of_their_sign():
    weights = [[1.0] * 3 + [0.1] * 2 + [-0.4] * 3] * 8
    supporting, opposing = (charts.format_attribution_contours(weights, sign) for sign in (1, -1))
    assert (len(supporting), len(opposing)) == (4, 2)
    left, right = (
        list(map(int, re.findall(r"\d+", paths[0])))[::2] for paths in (supporting, opposing)
    )
    assert max(left) <= 150 < 250 <= min(right)


def test_remedy_comparison_without_gates_is_rendered_with_warning_icon(parity_report):
    results = parity_report.select_tests("test_remedy_comparison_is_reported") | {"verdict": None}
    page, summary = render_page(results), render_summary(results)
    assert summary.startswith("## ⚠️ Leakage: remedies were compared, but no gate ran")
    for text in (page, summary):
        assert all(phrase in text for phrase in ("0.590", "0.00001", "competent"))
        assert all(phrase in text for phrase in ("0.512", "0.987", "not trusted"))


def test_small_rates_get_two_significant_digits_and_log_axis_positions():
    rates = [0, 1e-6, 3.1e-4]
    axis = charts.create_log_axis(rates)
    assert choose_digits(rates) == 7
    assert [axis.to_fraction(rate) for rate in rates] == pytest.approx([0, 0.25, 0.873], abs=0.001)
    assert list(map(axis.format_label, axis.list_ticks())) == ["1e-3", "1e-5", "1e-7"]
