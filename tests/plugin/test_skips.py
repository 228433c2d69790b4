"""Only a skip marker or deselection excuses a gate."""

import pytest

PREAMBLE = """
import unittest
from unittest import mock
GATE = pytest.mark.assert_accuracy_parity(ratio=0.8)
PREDICTIONS = toys.generate_predictions()

@pytest.fixture
def leakage_predictions(): return PREDICTIONS
"""
IMPORTORSKIP = "pytest.importorskip('no_such_model')\n"
BLOCKED = ("invalid", "failed")


def list_not_run(project):
    return {gate["test"]: gate["reason"] for gate in project.results["not_run"]}


def test_imperative_skip_before_a_gate_blocks(project):
    project.write("helpers", "def check_parity(data): assert_accuracy_parity(data, ratio=0.8)")
    tests = """
import helpers
from pytest_leakage import assert_accuracy_parity as alias

class TestAutouse:
    @pytest.fixture(autouse=True)
    def require_gpu(self): pytest.skip("no GPU")
    @GATE
    def test_autouse_marker(self): pass
    def test_autouse_call(self): assert_accuracy_parity(PREDICTIONS, ratio=0.8)
    def test_unrelated(self): pass

class TestSetupMethod:
    def setup_method(self): pytest.importorskip("no_such_model")
    @GATE
    def test_setup_method(self): pass

class TestSetUpClass(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise unittest.SkipTest("no weights")
    @GATE
    def test_set_up_class(self): pass

class TestSetUp(unittest.TestCase):
    def setUp(self): self.skipTest("no weights")
    def check(self): assert_accuracy_parity(PREDICTIONS, ratio=0.8)
    def test_set_up(self): self.check()

class TestSubTest(unittest.TestCase):
    def test_sub_test(self):
        for has_weights in (True, False):
            with self.subTest(has_weights):
                if not has_weights:
                    self.skipTest("no weights")
                assert_accuracy_parity(PREDICTIONS, ratio=0.8)

@GATE
def test_hook(): pass

@mock.patch("os.getcwd")
def test_body(getcwd):
    pytest.importorskip("no_such_model")
    assert_accuracy_parity(PREDICTIONS, ratio=0.8)

def test_alias():
    pytest.xfail("later")
    alias(PREDICTIONS, ratio=0.8)

def test_helper():
    pytest.skip()
    helpers.check_parity(PREDICTIONS)

def test_second_gate():
    assert_accuracy_parity(PREDICTIONS, ratio=0.8)
    pytest.skip()
    assert_accuracy_parity(PREDICTIONS, gap=0.2)

def test_early_return():
    if "NO_SUCH_VARIABLE" in os.environ:
        assert_accuracy_parity(PREDICTIONS, ratio=0.8)

@pytest.mark.xfail
def test_xfail_hides_an_import_error():
    import no_such_model
    assert_accuracy_parity(PREDICTIONS, ratio=0.8)

@pytest.mark.parametrize("checkpoint", [])
def test_no_params(checkpoint): assert_accuracy_parity(PREDICTIONS, ratio=0.8)

@GATE
@pytest.mark.skipif(False, reason="")
def test_hook_with_false_condition(): pass
"""
    project.write("test_gate", PREAMBLE + tests)
    project.write(
        "conftest", "def pytest_runtest_setup(item): 'hook' in item.name and pytest.skip()"
    )
    result = project.run()
    assert result.ret == 1
    assert list(project.gates.values()) == [BLOCKED] * 15, project.gates
    assert "test_unrelated" not in project.gates
    result.stdout.fnmatch_lines(["*skipped before its gate ran*mark it with skip or skipif*"])


def test_skip_marker_or_a_skip_after_the_gate_is_allowed(project):
    tests = """
@GATE
@pytest.mark.skipif("True")
def test_skipif(): pass

@GATE
@pytest.mark.xfail(run=False)
def test_xfail_not_run(): pass

def test_marked_by_hook(): assert_accuracy_parity(PREDICTIONS, ratio=0.8)

@unittest.skip("later")
class TestSkippedClass(unittest.TestCase):
    @GATE
    def test_class(self): pass

class TestSkippedMethod(unittest.TestCase):
    @unittest.skipIf(True, "later")
    @GATE
    def test_method(self): pass

    @unittest.skip("later")
    def test_call(self): assert_accuracy_parity(PREDICTIONS, ratio=0.8)

@GATE
def test_skip_after_marker(): pytest.skip()

def test_skip_after_call():
    assert_accuracy_parity(PREDICTIONS, ratio=0.8)
    pytest.skip()

def test_subtest_before_call(subtests):
    with subtests.test():
        pass
    assert_accuracy_parity(PREDICTIONS, ratio=0.8)
"""
    project.write("test_gate", PREAMBLE + tests)
    project.write("test_no_gate", f"{IMPORTORSKIP}def test(): print('assert_accuracy_parity')")
    project.write(
        "conftest",
        "def pytest_itemcollected(item): 'hook' in item.name and item.add_marker('skip')",
    )
    assert project.run().ret == 0
    assert project.verdicts == ["pass"] * 3
    assert len(list_not_run(project)) == 6


@pytest.fixture
def skipped_modules(project):
    """A module, a class and a directory that skip themselves, and a test that passes."""
    tests = """
pytestmark = pytest.mark.filterwarnings(UNDEFINED)

@pytest.mark.slow
@GATE
def test_marker(): pass

class TestModel:
    @pytest.mark.slow
    def test_helper(self): check_parity(PREDICTIONS)

@pytest.mark.skip
@GATE
def test_skipped(): pass

def test_unrelated(): pass
"""
    project.write("helpers", "def check_parity(data): assert_accuracy_parity(data, ratio=0.8)")
    project.write("test_module", f"{IMPORTORSKIP}from helpers import check_parity{PREAMBLE}{tests}")
    gate = "@pytest.mark.slow\n@pytest.mark.assert_accuracy_parity(ratio=0.8)\n"
    (project.path / "faces/nested").mkdir(parents=True)
    project.write("faces/conftest", IMPORTORSKIP)
    project.write("faces/nested/test_directory", f"{gate}def test_nested(): pass")
    project.write(
        "test_class",
        f"{gate}class TestGenerated:\n"
        "    def pytest_generate_tests(self, metafunc): pytest.skip('no checkpoints')\n"
        "    def test_generated(self): pass\n"
        "def test_passes(): pass",
    )
    return project


@pytest.mark.parametrize("options", [("-prandomly",), ("-n1",)], ids=["randomly", "xdist"])
def test_skip_during_collection_blocks(skipped_modules, options):
    result = skipped_modules.run(*options)
    assert result.ret == 1
    assert result.parseoutcomes()["passed"] == 1
    assert {gate["test"]: gate["verdict"] for gate in skipped_modules.results["gates"]} == {
        "faces/nested/test_directory.py::test_nested": "invalid",
        "test_class.py::TestGenerated::test_generated": "invalid",
        "test_module.py::test_marker": "invalid",
        "test_module.py::TestModel::test_helper": "invalid",
    }
    assert list_not_run(skipped_modules) == {"test_module.py::test_skipped": "skipped"}
    result.stdout.fnmatch_lines(["*module was skipped during collection*", "*no_such_model*"])


@pytest.mark.parametrize(
    "options",
    [
        ("-m", "not slow"),
        ("-k", "passes"),
        ("--ignore=faces/nested", "--deselect=test_module.py", "--deselect=test_class.py::TestG"),
    ],
)
def test_gate_in_a_skipped_module_can_be_deselected(skipped_modules, options):
    assert skipped_modules.run(*options).ret == 0


def test_skip_in_the_root_conftest_does_not_exit_zero(project):
    project.write("conftest", IMPORTORSKIP)
    project.write_gates("auc=0.65")
    assert project.run_subprocess().ret != 0


def test_skip_marker_excuses_a_gate_in_a_skipped_module(project):
    gate = "@pytest.mark.assert_accuracy_parity(ratio=0.8)\ndef test(): pass"
    skipif = "pytest.mark.skipif({}, reason='')".format
    sources = {
        "skip": f"pytestmark = pytest.mark.skip\n{IMPORTORSKIP}",
        "skipif": f"pytestmark = {skipif('bool(os)')}\n{IMPORTORSKIP}",
        "string": f"IS_SLOW = True\npytestmark = [{skipif('"IS_SLOW"')}]\n{IMPORTORSKIP}",
        "decorator": f"{IMPORTORSKIP}@{skipif('bool(os)')}\n",
        "false": f"pytestmark = {skipif('not os')}\n{IMPORTORSKIP}",
        "undefined": f"{IMPORTORSKIP}import torch\n@{skipif('not torch')}\n",
    }
    for name, source in sources.items():
        project.write(f"test_{name}", source + gate)
    project.run()
    blocked = [gate["test"] for gate in project.results["gates"]]
    assert blocked == ["test_false.py::test", "test_undefined.py::test"]
    assert len(list_not_run(project)) == 4
