"""The report's panels for recall_gap, min_accuracy and fmr."""

TESTS = "test_unequal_accuracy_fails", "test_unbounded_fmr_ratio_is_reported"


def test_worst_case_limits_are_shown_with_their_evidence(run_project, render_report):
    page = render_report(run_project("parity").select_tests(*TESTS)).read_file("index.html")
    for text in ("Largest gap in any class", "An upright line is a floor", "Worst group&#39;s FMR"):
        assert text in page


def test_results_without_worst_case_metrics_are_rendered(run_project, render_report):
    """Files from earlier releases lack these keys."""
    results = run_project("parity").select_tests(*TESTS)
    keys = "recall_gap", "min_accuracy", "most_unequal_class", "fmr"
    for gate in results["gates"]:
        gate["checks"] = [check for check in gate["checks"] if check["metric"] not in keys]
    for measurement in results["measurements"].values():
        metrics = measurement.get("accuracy") or measurement["verification"]
        for key in keys:
            metrics.pop(key, None)
    page = render_report(results).read_file("index.html")
    assert "Who gets right answers" in page
    assert "Who is taken for someone else" in page
    assert "The most unequal class" not in page
