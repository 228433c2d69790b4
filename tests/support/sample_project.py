"""A user's project, written and run through pytester."""

import json
import shutil
import textwrap
from pathlib import Path

IMPORTS = """\
import os, numpy as np, pytest, toys
from pytest_leakage import *
"""
CHECK_ITEMS = 60  # the maximum that the model checks and cache verification may add


class Project:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        shutil.copy(Path(__file__).with_name("toys.py"), self.path)
        self.write_settings()

    def write(self, name, source):
        (self.path / f"{name}.py").write_text(IMPORTS + textwrap.dedent(source))
        shutil.rmtree(self.path / "__pycache__", ignore_errors=True)

    def write_settings(self, **values):
        lines = [f"leakage_{name} = {value}" for name, value in values.items()]
        header = ["[pytest]", "pythonpath = .", "required_plugins = pytest-leakage"]
        (self.path / "pytest.ini").write_text("\n".join(header + lines))

    def write_fixtures(self, preamble="", **values):
        """Write a conftest.py whose session fixtures leakage_<name> return these expressions."""
        definitions = [
            f"@pytest.fixture(scope='session')\ndef leakage_{name}():\n    return {value}\n"
            for name, value in values.items()
        ]
        self.write("conftest", "\n".join([textwrap.dedent(preamble), *definitions]))

    def write_gates(self, *arguments, above=""):
        tests = [
            f"{above}\n@pytest.mark.assert_leakage_below({text})\ndef test_{number}(): pass\n"
            for number, text in enumerate(arguments)
        ]
        self.write("test_gate", "\n".join(tests))

    def run(self, *options):
        return self.pytester.runpytest(*options)

    def run_subprocess(self, *options):
        return self.pytester.runpytest_subprocess(*options, timeout=900)

    @property
    def report(self):
        return self.path / "leakage-report"

    @property
    def results(self):
        return json.loads((self.report / "results.json").read_bytes())

    @property
    def verdicts(self):
        return [gate["verdict"] for gate in self.results["gates"]]

    @property
    def gates(self):
        """By test name, the gate's verdict and the test's outcome."""
        return {
            gate["test"].rpartition("::")[2]: (gate["verdict"], gate["outcome"])
            for gate in self.results["gates"]
        }

    @property
    def checks(self):
        return [check for gate in self.results["gates"] for check in gate["checks"]]

    @property
    def measurement(self):
        return self.results["measurements"][self.checks[0]["measurement"]]

    def pop_log(self, name="embedded.log"):
        """Return the (process, image) pairs that toys.log_images wrote since the last call."""
        file = self.path / name
        lines = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return [tuple(line.split()) for line in lines]
