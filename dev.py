"""Run one task in .venv: python3 dev.py example|test|lint [pytest options]

uv creates .venv with the interpreter in .python-version, whichever Python runs this script.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
UV_ENVIRONMENT = ROOT / ".uv"
# For each task: the extra to install, and the commands to run.
TASKS = {
    "example": ("faces", ["pytest example_project"]),
    "test": ("dev", ["pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder"]),
    "lint": ("dev", ["ruff check", "ruff format --check", "mypy", "lint-imports", "mkdocs build"]),
}


def run_command(*command):
    if exit_code := subprocess.call(command, cwd=ROOT):
        sys.exit(exit_code)


def ensure_uv():
    """Return the path of uv, installing it into UV_ENVIRONMENT if it is not on PATH."""
    scripts = UV_ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
    if uv := shutil.which("uv") or shutil.which("uv", path=scripts):
        return uv
    venv.create(UV_ENVIRONMENT, clear=True, with_pip=True)
    run_command(scripts / "python", "-m", "pip", "install", "--quiet", "uv")
    return scripts / "uv"


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, commands = TASKS[sys.argv[1]]
    if sys.argv[1] == "test":  # the xdist workers already use every core
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    for command in commands:
        run_command(ensure_uv(), "run", "--extra", extra, *command.split(), *sys.argv[2:])
