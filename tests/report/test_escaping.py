"""Names from the user's data stay text in the terminal, in CI logs and in every file."""

import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_leakage.errors import LeakageError, escape_line, escape_lines

CONTROL_TEXT = "\x1b[2J\n::error::a\r::error::b\x85\u2028\u202e\x9b ##[error]c ##vso[task.d]"
CI_COMMAND = re.compile(r"^\s*::|##(vso|teamcity)?\[", re.MULTILINE)
CONTROL_CHARACTER = re.compile("[\x1b\r\x85\u2028\u202e\x9b]")


def assert_plain_log(text):
    assert not CONTROL_CHARACTER.search(text)
    assert not CI_COMMAND.search(text)


@given(st.lists(st.sampled_from([*":#[ \n\r\t\u00a0\u2003", "::", "vso"]) | st.text()).map("".join))
def test_escape_line_is_idempotent_and_leaves_no_command(text):
    line = escape_line(text)
    assert escape_line(line) == line
    assert not {"Cc", "Zl", "Zp"} & set(map(unicodedata.category, line))
    assert not CI_COMMAND.search(line)
    assert not CI_COMMAND.search(escape_lines(text))


@pytest.mark.parametrize(
    "text",
    ["test_a.py::test_b[1]", "## Title [1]", "C:\\faces", "Métis", "黒人", "عرب", "می\u200cشد"],
)
def test_escape_line_keeps_ordinary_text(text):
    assert escape_line(text) == text


def test_error_escapes_both_parts_and_keeps_line_breaks():
    error = LeakageError(f"first\nsecond {CONTROL_TEXT}", f"file{CONTROL_TEXT}.jpg")
    assert str(error).startswith("first\nsecond \\x1b[2J\n")
    for text in (str(error), error.public, error.private):
        assert_plain_log(text)


def test_names_with_control_characters_stay_text_in_every_output(project):
    project.write(
        "test_gate",
        f"""
        from pytest_leakage.data.provenance import Provenance
        from pytest_leakage.results import ModelInfo

        TEXT = {CONTROL_TEXT!r}
        GROUPS = np.repeat(["a", "b", "::error::" + TEXT], 30)

        @pytest.fixture
        def leakage_embeddings():
            vectors = toys.generate_vectors(30, groups=3)[0] + 3 * (np.arange(90) >= 60)[:, None]
            provenance = Provenance(embedder=ModelInfo("::error::" + TEXT, device="cpu"))
            return Embeddings(vectors, {{"::error::race": GROUPS}}, provenance=provenance)

        @pytest.mark.assert_leakage_below(group_auc=0.6, attackers="linear")
        def test_marker(): pass

        @pytest.mark.xfail
        def test_function(leakage_embeddings):
            assert_leakage_below(leakage_embeddings, auc=0.6, attackers="linear")

        def test_classes():
            truth = np.tile(["x", TEXT], 45)
            predicted = np.where(np.arange(90) >= 60, "x", truth)
            assert_accuracy_parity(Predictions(truth, predicted, {{TEXT: GROUPS}}), ratio=0.9)

        @pytest.mark.assert_leakage_below(auc=0.6, attribute="unknown")
        def test_usage_error(): pass

        def test_file_name():
            embed(ProbeSet([TEXT + ".jpg"], {{"race": ["a"]}}), toys.embed_colors)
        """,
    )
    result = project.run("--junitxml=junit.xml", "-rA", "--color=no")
    result.assert_outcomes(failed=4, xfailed=1)
    assert sorted(project.verdicts) == ["fail"] * 3 + ["invalid"] * 2
    log = result.stdout.str()
    assert_plain_log(log)
    assert r"most exposed: ::error::\x1b[2J\n::error::a\r::error::b" in log
    for path in (*project.report.iterdir(), project.path / "junit.xml"):
        assert not CONTROL_CHARACTER.search(path.read_bytes().decode()), path.name
    assert "::error::" + CONTROL_TEXT in project.measurement["groups"]
