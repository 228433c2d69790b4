import pytest
from report_runs import Report, load_stored_results, run_named_project

from pytest_leakage.report import write_report


@pytest.fixture(scope="session")
def report_cache():
    return {}


@pytest.fixture
def run_project(report_cache, pytester, monkeypatch, tmp_path_factory):
    """A function that returns the report of a project in report_runs.py, cached per session."""

    def get_report(name):
        if name not in report_cache:
            directory = tmp_path_factory.mktemp(f"report-{name}")
            report_cache[name] = run_named_project(name, pytester, monkeypatch, directory)
        return report_cache[name]

    return get_report


@pytest.fixture
def render_report(tmp_path):
    """A function that writes and returns the report of a results dict."""

    def render_results(results):
        write_report(results, tmp_path)
        return Report(tmp_path)

    return render_results


@pytest.fixture
def stored_results():
    return load_stored_results()
