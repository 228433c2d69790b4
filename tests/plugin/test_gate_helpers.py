"""A gate behind a helper blocks if it is skipped, and a test with no gate never does."""

import pytest

HELPERS = """
PREDICTIONS = toys.generate_predictions()
def check(path="."):
    os.stat(path)
    assert_accuracy_parity(PREDICTIONS, ratio=0.8)
def train(audit=False):
    if audit:
        check()
class Audit:
    def run(self): self.measure()
    def measure(self): check()
    def load(self): pass
class Base:
    def test_inherited(self): check()
"""
CONFTEST = """
from support import helpers
@pytest.fixture
def checker(): return helpers.check
@pytest.fixture
def audit(): yield helpers.Audit()
"""
IMPORTS = """
import subprocess, support.helpers
from unittest import mock
from support import helpers, exported
from support.helpers import Audit, train
"""
TESTS = """
def test_gate_module(): helpers.check()
def test_gate_dotted(): support.helpers.check()
def test_gate_exported(): exported()
def test_gate_local_import():
    from support.helpers import check as alias
    alias()
def test_gate_fixture(checker): checker()
def test_gate_fixture_method(audit): audit.run()
def test_gate_method(): Audit().run()
def test_gate_variable():
    instance = Audit()
    instance.run()

def test_same_name(audit):
    audit.load()
    subprocess.run(["true"])
@pytest.mark.parametrize("exported", [print])
def test_shadowed_name(exported): exported()
def test_other_class(): Loader().run()
class Loader(Audit):
    def run(self): self.run()
"""
IMPORTORSKIP = "pytest.importorskip('no_such_model')\n"
BLOCKED = ("invalid", "failed")


@pytest.fixture(autouse=True)
def write_helpers(project):
    (project.path / "support").mkdir()
    for index in range(8):  # a search must end in spite of cyclic star imports
        project.write(f"support/module_{index}", "from . import *")
    star_imports = "".join(f"from .module_{index} import *\n" for index in range(8))
    project.write("support/__init__", f"{star_imports}from .helpers import check as exported")
    project.write("support/helpers", HELPERS)
    project.write("conftest", CONFTEST)


@pytest.mark.parametrize(
    "skip",
    [IMPORTORSKIP, f"@pytest.fixture(autouse=True)\ndef require_model(): {IMPORTORSKIP}"],
    ids=["module", "autouse"],
)
def test_skip_blocks_only_the_tests_that_reach_a_gate(project, skip):
    project.write("test_gate", skip + IMPORTS + TESTS)
    assert project.run().ret == 1
    assert list(project.gates.values()) == [BLOCKED] * 8, project.gates
    assert all(name.startswith("test_gate_") for name in project.gates)


def test_skipped_module_with_a_base_class_or_an_optional_gate(project):
    tests = """
class TestGate(helpers.Base): pass
class TestAudit(Audit):
    def test_load(self): self.load()
def test_train(): train(), train(audit=False)
def test_audited(): train(audit=True)
"""
    project.write("test_gate", IMPORTORSKIP + IMPORTS + tests)
    project.run()
    assert project.gates == {"TestGate": BLOCKED, "test_audited": BLOCKED}


def test_body_that_does_not_reach_its_helper_blocks(project):
    tests = """
def test_import():
    pytest.importorskip("no_such_model")
    from support.helpers import check
    check()
def test_return():
    if not os.path.exists("weights.pt"):
        return
    helpers.check()
def test_loop():
    for path in []:
        exported(path)

def test_optional_gate():
    for _ in range(2):
        train()
def test_reference(): assert callable(helpers.check)
def test_exception():
    for path in ["missing"]:
        with pytest.raises(OSError):
            helpers.check(path)
@pytest.fixture
def disable_gate(monkeypatch): monkeypatch.setattr(helpers, "assert_accuracy_parity", mock.Mock())
def test_mocked(disable_gate): helpers.check()
"""
    project.write("test_gate", IMPORTS + tests)
    project.run().assert_outcomes(failed=3, passed=4)
    assert project.gates == dict.fromkeys(["test_import", "test_return", "test_loop"], BLOCKED)


@pytest.mark.parametrize(
    ("options", "passed", "failed"),
    [((), 6, 3), (("-n1", "-kFalse"), 3, 1), (("test_gate.py::test_if[False]",), 1, 0)],
    ids=["all", "xdist", "node_id"],
)
def test_case_may_leave_the_gate_to_another_case(project, options, passed, failed):
    tests = """
@pytest.mark.parametrize("is_public", [True, False])
class TestCases:
    def test_return(self, is_public):
        if not is_public:
            return
        helpers.check()
    def test_missing_file(self, is_public):
        if is_public == True:
            if os.path.exists("weights.pt"):
                helpers.check()

@pytest.mark.parametrize("is_public", [True, False])
def test_if(is_public):
    if is_public:
        assert_accuracy_parity(helpers.PREDICTIONS, ratio=0.8)

@pytest.mark.parametrize("is_public", [False])
def test_no_case(is_public):
    if is_public:
        assert_accuracy_parity(helpers.PREDICTIONS, ratio=0.8)

@pytest.mark.parametrize("path", [".", "missing"])
def test_call_in_condition(path):
    if os.path.exists(path):
        assert_accuracy_parity(helpers.PREDICTIONS, ratio=0.8)
"""
    project.write("test_gate", IMPORTS + tests)
    project.run(*options).assert_outcomes(passed=passed, failed=failed)
    if not options:
        assert project.results["not_run"] == []
