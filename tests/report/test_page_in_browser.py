import os
import re
import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright
from report_runs import INJECTION_STRINGS, create_large_results

from pytest_leakage.report.formatting import sanitize_text

CHROMIUM_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
GET_HORIZONTAL_OVERFLOW = (
    "document.documentElement.scrollWidth - document.documentElement.clientWidth"
)
GET_ESTIMATE_AND_LIMIT_BOXES = """checks => checks.map(check => [
    check.className + check.innerText,
    ...["circle", ".beyond"].map(part => check.querySelector(part).getBoundingClientRect().toJSON())
])"""
GET_BROKEN_LINKS = (
    "links => links.filter(link => !document.querySelector(link.getAttribute('href')))"
)
A4_WIDTH = 688  # in CSS pixels, within the margins


@pytest.fixture(scope="module")
def browser_page():
    """One page and its event log for all tests: opening a page takes longer than most tests."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=CHROMIUM_ARGUMENTS)
        page, events = chromium.new_context(offline=True).new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        yield page, events


@pytest.fixture
def open_report(browser_page):
    """A function that opens a report offline. Any request, log message or error fails the test."""
    (page, events), opened_urls = browser_page, []
    events.clear()

    def open_page(report, width=1200, color_scheme="light"):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media="screen", color_scheme=color_scheme)
        opened_urls.append((report.directory / "index.html").as_uri())
        page.goto(opened_urls[-1])
        return page

    yield open_page
    assert [event for event in events if event not in opened_urls] == []


def get_card_text(page, test):
    return page.locator(".gate", has_text=f"::{test}[").inner_text()


@pytest.mark.parametrize(("scheme", "width"), [("light", 380), ("dark", 1200)])
def test_axe_finds_no_serious_violation(open_report, run_project, render_report, scheme, width):
    """Use one page that has rate component once, since axe is slow."""
    results = run_project("mixed").select_tests(
        "test_auc_increase[drifting]",
        "test_nan_vectors[broken]",
        "test_waived_check[nonrepeatable]",
    )
    parity_results = run_project("parity").select_tests(
        "test_unequal_accuracy_fails",
        "test_verification_at_fmr_is_reported",
        "test_background_reliance_is_reported",
        "test_attacker_explanation_is_reported",
        "test_remedy_comparison_is_reported",
    )
    results["gates"] += parity_results["gates"]
    results["measurements"] |= parity_results["measurements"]
    page = open_report(
        render_report(results | {"remedies": parity_results["remedies"]}), width, scheme
    )
    violations = Axe().run(page, options={"resultTypes": ["violations"]}).response["violations"]
    serious = [item for item in violations if item["impact"] in ("serious", "critical")]
    assert [(item["id"], item["nodes"][0]["html"]) for item in serious] == []


@pytest.mark.parametrize("project", ["passing", "mixed", "injection", "degenerate", "nothing"])
def test_narrow_viewport_has_no_horizontal_overflow(open_report, run_project, project):
    assert open_report(run_project(project), 380).evaluate(GET_HORIZONTAL_OVERFLOW) == 0


@pytest.mark.parametrize("group_count", [16, 30, None])
def test_wide_tables_do_not_overflow_narrow_viewport_or_print(
    open_report, render_report, run_project, group_count
):
    page = open_report(
        render_report(create_large_results(5, group_count))
        if group_count
        else run_project("parity"),
        380,
    )
    assert page.evaluate(GET_HORIZONTAL_OVERFLOW) == 0
    page.set_viewport_size({"width": A4_WIDTH, "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate(GET_HORIZONTAL_OVERFLOW) == 0


def test_print_media_has_white_background_and_all_text(open_report, run_project):
    page = open_report(run_project("mixed"), color_scheme="dark")
    on_screen = page.inner_text("body").split()
    page.emulate_media(media="print")
    assert page.inner_text("body").split() == on_screen
    assert page.locator("details, [hidden]").count() == 0
    background = "getComputedStyle(document.querySelector('.gate')).backgroundColor"
    assert page.evaluate(background) == "rgb(255, 255, 255)"


def test_leakage_group_names_are_escaped(open_report, run_project):
    page = open_report(run_project("injection"))
    assert page.locator("script, img, [onerror], a:not([href^='#'])").count() == 0
    headers = page.locator(".matrix tbody th").all_inner_texts()
    assert sorted(headers) == sorted(map(sanitize_text, INJECTION_STRINGS))


def test_first_viewport_contains_headline_group_estimate_and_hint(
    open_report, run_project, render_report
):
    results = run_project("mixed").results
    results["gates"] = results["gates"][:2]
    page = open_report(render_report(results))
    assert page.locator("script").count() == 0
    assert page.inner_text("h1") == "1 of 2 gates blocks the merge"
    first = page.locator(".check").first
    for text in ("Race is recoverable", "Most exposed: Birch", "% of the time", "What to do"):
        assert text in first.inner_text()
    assert "gate on auc_increase so that" in first.inner_text()
    box = first.bounding_box()
    assert box["y"] + box["height"] < 800


def test_whitespace_in_stored_details_is_preserved(open_report, render_report, stored_results):
    findings = open_report(render_report(stored_results)).locator(".findings li").all_inner_texts()
    assert "Kept least: Amber 160 of 220     kept most: Birch 220 of 220." in findings


def test_blocking_gates_are_sorted_first(open_report, run_project):
    verdicts = open_report(run_project("mixed")).locator(".test .badge").all_inner_texts()
    assert verdicts == [*["Invalid"] * 2, *["Fail"] * 4, "Inconclusive", "Fail", "Pass", "Pass"]


def test_estimates_have_same_precision_as_terminal(open_report, run_project):
    report = run_project("mixed")
    cells = (
        open_report(report).locator(".gate", has_text="test_race[").locator("td").all_inner_texts()
    )
    estimate, bounds, limit = cells[:3]
    assert limit == "0.60004"
    assert f"AUC {estimate} ({bounds}), limit {limit}" in report.terminal


@pytest.mark.parametrize(("project", "chart_count"), [("mixed", 9), ("parity", 14)])
def test_estimate_violating_the_limit_is_a_failure_or_has_an_explanation(
    open_report, run_project, project, chart_count
):
    checks = open_report(run_project(project)).eval_on_selector_all(
        ".check:has(.estimates circle)", GET_ESTIMATE_AND_LIMIT_BOXES
    )
    assert len(checks) == chart_count
    for text, dot, beyond in checks:
        is_beyond = -1 <= dot["x"] + dot["width"] / 2 - beyond["x"] <= beyond["width"] + 1
        assert is_beyond == ("check fail" in text or "only if its whole range does" in text)


def test_non_blocking_failure_is_rendered_with_its_reason(open_report, run_project):
    page = open_report(run_project("tolerated"))
    assert "Gender is recoverable" in get_card_text(page, "test_expected_failure")
    assert "marked xfail" in get_card_text(page, "test_expected_failure")
    assert "leakage_inconclusive" in get_card_text(page, "test_small_sample")
    assert "Art. 9" not in page.inner_text("#rules")


def test_invalid_gate_shows_cause_and_no_estimate(open_report, run_project):
    page = open_report(run_project("mixed"))
    assert "NaN" in get_card_text(page, "test_nan_vectors")
    assert "raised KeyError" in get_card_text(page, "test_fixture_error")
    assert page.locator(".gate.invalid .estimates").count() == 0


def test_sections_merge_same_vectors_and_qualify_duplicate_model_names(open_report, run_project):
    page = open_report(run_project("mixed"))
    leaky = page.locator("#evidence article", has_text="Race in leaky-net")
    assert leaky.locator("h3 .qualifier").all_inner_texts() == [
        "attackers: linear, knn, mlp, quadratic, additive",
        "attackers: linear",
    ]
    assert all(test in leaky.first.inner_text() for test in ("test_race[", "test_keep_rate_gap["))
    unnamed = page.locator("#evidence h3", has_text="your model").locator(".qualifier")
    assert unnamed.all_inner_texts() == [
        "test_small_sample[small]",
        "test_expected_failure[small_leaky]",
    ]
    assert all(name in page.inner_text("#models") for name in ("clean-net", "leaky-net"))
    assert page.eval_on_selector_all("a, use", GET_BROKEN_LINKS) == []


def test_baseline_differences_equal_the_limit_result(open_report, run_project):
    report = run_project("mixed")
    rows = open_report(report).locator(".changes tbody tr").all_inner_texts()
    changes = {row.split("\t")[0]: row.split("\t")[3] for row in rows}
    check = report.get_check("test_auc_increase", "auc_increase")
    expected = check["by_group"] | {"All groups": check}
    assert changes == {name: f"{change['estimate']:+.3f}" for name, change in expected.items()}


def test_page_lists_notes_exclusions_and_provenance(open_report, run_project):
    page = open_report(run_project("mixed"))
    assert "synthetic data" in get_card_text(page, "test_auc_below_limit")
    assert "repeatable failed for noisy-net" in page.inner_text("header")
    assert "test_skipped_gate" in page.inner_text("#not-run")
    for text in ("60 rejected", "There is no map", "in-sample"):
        assert text in page.inner_text("#evidence")
    for text in ("Made for these tests.", "Equal groups", "pooling=cls", "f00d", "float32"):
        assert text in page.inner_text("#provenance")


def find_panel(locator, title):
    return locator.locator(f".panel:has(h4:has-text('{title}'))").first


def get_table_rows(locator):
    return [row.split() for row in locator.locator("tbody tr").all_inner_texts()]


def test_parity_and_remedy_names_are_escaped(open_report, run_project):
    page = open_report(run_project("parity"))
    injected_selector = (
        "script, [onerror], a:not([href^='#']), img:not([src^='data:image/jpeg;base64,'])"
    )
    assert page.locator(injected_selector).count() == 0
    assert INJECTION_STRINGS[1] in page.inner_text("#remedies")
    assert INJECTION_STRINGS[0] in page.locator(".recall thead th").all_inner_texts()
    assert page.eval_on_selector_all("a, use", GET_BROKEN_LINKS) == []
    assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)") == [128] * 8


def test_recall_table_marks_lowest_group_per_class(open_report, run_project, render_report):
    results = run_project("parity").select_tests("test_unequal_accuracy_fails")
    (measurement,) = results["measurements"].values()
    page, recall = open_report(render_report(results)), measurement["accuracy"]["recall"]
    lowest = [cell.split()[0] for cell in page.locator(".lowest").all_inner_texts()]
    assert lowest == [f"{cell['estimate']:.3f}" for cell in recall[INJECTION_STRINGS[4]].values()]
    assert "Listed: 24 of 30 classes" in page.inner_text("#evidence")
    assert not re.search("vector|dimension|embedder|attacker", page.inner_text("main"), re.I)


def test_verification_and_leakage_of_same_vectors_are_in_one_section(open_report, run_project):
    report = run_project("parity")
    section = open_report(report).locator("#evidence article", has_text="Race in your model")
    assert "Who is exposed" in section.inner_text()
    assert section.locator(".subsection").count() == 2
    # Each threshold's subsection shows only the limits set at that threshold.
    assert section.locator(".subsection").first.locator(".limit").count() == 2
    displayed_rates = [
        float(row[-2]) for row in get_table_rows(find_panel(section, "Who is taken for"))[:2]
    ]
    rates = [
        rate["estimate"]
        for rate in report.get_check("test_verification_at_fmr_is_reported", "fmr_ratio")[
            "by_group"
        ].values()
    ]
    assert displayed_rates == pytest.approx(sorted(rates, reverse=True), rel=0.05)


def test_unbounded_ratio_shows_lower_bound_and_no_point_estimate(open_report, run_project):
    page = open_report(run_project("parity"))
    check = page.locator(".check", has_text="only known to be at least")
    assert check.locator("td").all_inner_texts() == ["unbounded", "1.000 or more", "2.000"]
    assert check.locator("circle").count() == 0
    assert "undefined" in page.locator(".subsection").last.inner_text()


def test_background_gate_shows_chance_level_and_omits_placeholder_attribute(
    open_report, run_project, render_report
):
    page = open_report(
        render_report(run_project("parity").select_tests("test_background_reliance_is_reported"))
    )
    assert "The background is 75.0% of the image" in page.inner_text(".check")
    assert get_table_rows(find_panel(page, "Where the classifier looks"))[0][-1] == "0.750"
    assert page.inner_text("#evidence h3") == "Background reliance of classify_background"
    assert page.locator("#rules").count() == 0


def test_remedy_row_with_problem_keeps_its_valid_estimates(open_report, run_project):
    *valid_rows, partial_row, problem_row = (
        open_report(run_project("parity")).locator(".remedies tbody tr").all()
    )
    assert valid_rows[1].locator("b").all_inner_texts() == ["0.600", "0.700", "0.930", "0.400"]
    assert valid_rows[1].locator("circle").count() == 4
    assert partial_row.locator("b").all_inner_texts() == ["0.512", "0.987", "0.930"]
    assert partial_row.locator("td").last.inner_text() == "not trusted"
    assert "Partly measured competent" in " ".join(problem_row.inner_text().split())
