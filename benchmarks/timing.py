"""Measure the wall time and peak memory of a subprocess."""

import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from pytest_leakage.models.devices import count_cuda_devices, cpu_has_bfloat16
from pytest_leakage.utils.arrays import get_cpu_count


class ProcessResult(NamedTuple):
    seconds: float
    gigabytes: float
    """The peak resident memory of the process, or of its largest child."""
    output: str


def run_python(*arguments, cwd=None, **environment) -> ProcessResult:
    """Run the interpreter with `arguments`, and exit with its output if it crashes."""
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    # pytest exits with 1 when a gate fails, which most of these runs are expected to do.
    if os.waitstatus_to_exitcode(status) not in (0, 1) or re.search("INVALID|Traceback", output):
        sys.exit(output)
    return ProcessResult(time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9, output)


def run_pytest(project, *options, **environment) -> ProcessResult:
    return run_python("-m", "pytest", *options, cwd=project, **environment)


def describe_hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model_name = re.search(r"model name\s*: (.*)", cpuinfo)
    bfloat16 = "with" if cpu_has_bfloat16() else "without"
    cpu_name = model_name[1] if model_name else platform.machine()
    return f"{get_cpu_count()} cores of {cpu_name} {bfloat16} bfloat16, {count_cuda_devices()} GPUs"
