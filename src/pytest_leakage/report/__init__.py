"""Write results.json, and render summary.md and index.html from it. No metric is computed here."""

import json
from pathlib import Path
from typing import Any

import msgspec

from pytest_leakage.errors import LeakageError, escape_json
from pytest_leakage.report.markdown import render_summary
from pytest_leakage.results import Results
from pytest_leakage.utils.files import write_file_atomically


def write_report(results: dict[str, Any], directory: Path) -> None:
    """Write results.json, summary.md and index.html.

    Args:
        results: The contents of a results.json. Unknown keys are written, but not rendered.
        directory: The output directory. It is created if it does not exist.

    Raises:
        LeakageError: If `results` does not match format 1. No file is written in that case.
    """
    from pytest_leakage.report.html import render_page  # imports jinja2

    try:
        typed_results = msgspec.convert(results, Results)
        _validate_gates(typed_results)
        # The next run identifies a report directory by these two keys at the start of the file.
        ordered = {"format": results["format"], "generator": results["generator"]} | results
        text = _format_json(ordered)
    except (TypeError, ValueError) as error:
        raise LeakageError(
            f"results does not match format 1 of results.json: {error}. Pass an unmodified "
            "results.json, or upgrade pytest-leakage if a newer version wrote it."
        ) from error
    write_file_atomically(directory / "results.json", text + "\n")
    write_file_atomically(directory / "summary.md", render_summary(typed_results))
    write_file_atomically(directory / "index.html", render_page(typed_results))


def _format_json(document: dict[str, Any]) -> str:
    """Return JSON in which letters of any script are literal, and unprintable ones are escaped."""
    return escape_json(json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False))


def _validate_gates(results: Results) -> None:
    """Raise ValueError for the inconsistencies that field types cannot express."""
    for index, gate in enumerate(results.gates):
        if not gate.checks and not gate.error:
            raise ValueError(f"`$.gates[{index}]` has neither `checks` nor an `error`")
        for result in gate.checks:
            if result.measurement not in results.measurements:
                raise ValueError(
                    f"`$.gates[{index}]` refers to the measurement {result.measurement!r}, "
                    "which is not a key of `$.measurements`"
                )
