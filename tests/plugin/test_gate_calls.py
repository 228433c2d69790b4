"""The exit status and the report agree, wherever a test calls a gate function."""

import pytest

PREAMBLE = """
import contextlib, threading, unittest
FAIR, UNFAIR = toys.generate_predictions(), toys.generate_predictions((0.9, 0.6))
RANDOM = toys.generate_predictions((0.5, 0.5))

def check(predictions, **arguments): assert_accuracy_parity(predictions, ratio=0.8, **arguments)
"""


@pytest.mark.parametrize("options", [(), ("-n1",)], ids=["serial", "xdist"])
def test_failed_subtest_blocks_in_the_report(project, options):
    tests = """
class TestModels(unittest.TestCase):
    def test_unittest(self):
        for index, predictions in enumerate((UNFAIR, FAIR)):
            with self.subTest(index):
                check(predictions)

def test_fixture(subtests):
    for predictions in (UNFAIR, FAIR):
        with subtests.test():
            check(predictions)

@pytest.mark.xfail
def test_xfail(subtests):
    for predictions in (UNFAIR, FAIR):
        with subtests.test():
            check(predictions)

def test_fair(subtests):
    with subtests.test():
        check(FAIR)
"""
    project.write("test_gate", PREAMBLE + tests)
    assert project.run(*options).ret == 1
    assert project.gates == {
        "test_unittest": ("fail", "failed"),
        "test_fixture": ("fail", "failed"),
        "test_xfail": ("fail", "xfailed"),
        "test_fair": ("pass", "passed"),
    }
    assert "2 of 4 gates block the merge" in (project.report / "summary.md").read_text("utf-8")


def test_swallowed_error_blocks(project):
    tests = """
def test_invalid():
    with pytest.raises(ZeroDivisionError):
        1 / 0
    try:
        check(RANDOM)
    except AssertionError:
        pass

def test_usage_error():
    with contextlib.suppress(Exception):
        check(FAIR, attribute="rcae")

def test_breach():
    with contextlib.suppress(Exception):
        check(UNFAIR)

@pytest.mark.filterwarnings("ignore")
def test_thread():
    thread = threading.Thread(target=check, args=[UNFAIR])
    thread.start()
    thread.join()

def test_invalid_then_xfail():
    try:
        check(RANDOM)
    except AssertionError:
        pytest.xfail()

def test_other_message():
    with pytest.raises(AssertionError, match="less accurate"):
        check(RANDOM)

@pytest.fixture
def final_check():
    yield
    check(UNFAIR)

def test_teardown(final_check): pass
"""
    project.write("test_gate", PREAMBLE + tests)
    result = project.run()
    result.assert_outcomes(failed=6, errors=1, passed=1)
    assert project.gates == {
        "test_invalid": ("invalid", "failed"),
        "test_usage_error": ("invalid", "failed"),
        "test_breach": ("fail", "failed"),
        "test_thread": ("fail", "failed"),
        "test_invalid_then_xfail": ("invalid", "failed"),
        "test_other_message": ("invalid", "failed"),
        "test_teardown": ("fail", "failed"),
    }
    result.stdout.fnmatch_lines(["*did not reach pytest*use pytest.raises*"])


def test_expected_error_does_not_block(project):
    tests = """
def test_invalid():
    with pytest.raises(AssertionError):
        check(RANDOM)
    check(FAIR)

def test_usage_error():
    with pytest.raises(LeakageError, match="rcae"):
        assert_accuracy_parity(FAIR, ratio=0.8, attribute="rcae")

def test_breach_then_xfail():
    try:
        check(UNFAIR)
    except AssertionError:
        pytest.xfail()

class TestModels(unittest.TestCase):
    def test_callable_form(self): self.assertRaises(AssertionError, check, RANDOM)

    @unittest.expectedFailure
    def test_expected_failure(self): check(UNFAIR)
"""
    project.write("test_gate", PREAMBLE + tests)
    result = project.run()
    assert result.ret == 0
    assert project.gates == {
        "test_invalid": ("pass", "passed"),
        "test_breach_then_xfail": ("fail", "xfailed"),
        "test_expected_failure": ("fail", "xfailed"),
    }
    assert (len(project.results["notices"]), project.results["not_run"]) == (3, [])
    assert len(project.results["measurements"]) == 2
    result.stdout.fnmatch_lines(["*::test_invalid expects an invalid gate, which is not counted"])
