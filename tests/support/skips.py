"""CI has every extra, tool and data set, so a skip there means that one went missing."""

import pytest

EXPECTED_REASONS = (
    "needs a CUDA GPU",
    "needs a CPU-only onnxruntime",
    "set LEAKAGE_TEST_MODELS to a directory with trained models",
    "a callable chooses its own device",
)


class UnexpectedSkipPlugin:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return _fail_if_skipped((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if reason not in EXPECTED_REASONS:
            report.outcome, report.longrepr = "failed", f"skipped while CI is set: {reason}"
    return report
