"""Combine the tests' records into the contents of results.json."""

import platform
import subprocess
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from pytest_leakage.gates.recorder import GateRecord
from pytest_leakage.models.base import get_installed_version, get_library_versions
from pytest_leakage.results import (
    GateResult,
    Measurement,
    Results,
    RunInfo,
    SkippedGate,
    get_worst_verdict,
)


def create_results(
    entries: Iterable[GateRecord | SkippedGate], notices: list[str], root_directory: Path
) -> Results:
    gates, skipped, comparisons = [], [], []
    measurements: dict[str, Measurement] = {}
    for entry in entries:
        if isinstance(entry, SkippedGate):
            skipped.append(entry)
            continue
        comparisons += entry.comparisons
        if entry.has_expected_error:
            notices = [*notices, f"{entry.test} expects an invalid gate, which is not counted"]
        if entry.results or entry.error:
            verdicts = (result.verdict for result in entry.results)
            verdict = "invalid" if entry.error else get_worst_verdict(verdicts)
            gates.append(GateResult(entry.test, verdict, entry.outcome, entry.error, entry.results))
            for key, measurement in entry.measurements.items():
                measurements.setdefault(key, measurement)
        elif not entry.has_expected_error and (entry.is_collected_gate or not entry.comparisons):
            reason = "skipped" if entry.outcome == "skipped" else "it ended before its gate"
            skipped.append(SkippedGate(entry.test, reason))
    return Results(
        format=1,
        generator=f"pytest-leakage {get_installed_version('pytest-leakage')}",
        verdict=get_worst_verdict(gate.verdict for gate in gates) if gates else None,
        partial=bool(skipped),
        gates=gates,
        not_run=skipped,
        notices=notices,
        measurements=measurements,
        remedies=comparisons,
        provenance=_get_run_info(root_directory),
    )


def _get_run_info(root_directory: Path) -> RunInfo:
    changes = _run_git(root_directory, "status", "--porcelain", "--untracked-files=no")
    return RunInfo(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        commit=_run_git(root_directory, "rev-parse", "HEAD"),
        uncommitted_changes=None if changes is None else bool(changes),
        platform=f"{platform.system()} {platform.machine()}",
        versions=get_library_versions(),
    )


def _run_git(directory: Path, *arguments: str) -> str | None:
    try:
        process = subprocess.run(
            ["git", *arguments], cwd=directory, capture_output=True, timeout=10, check=True
        )
    except OSError, subprocess.SubprocessError:
        return None
    return process.stdout.decode(errors="replace").strip()
