import re
import string
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pytest_leakage.report.formatting import sanitize_text
from pytest_leakage.report.markdown import escape_text, format_code, format_remedy_table
from pytest_leakage.results import Estimate, RemedyComparison, RemedyRow, Source

PARSER = MarkdownIt("gfm-like")
# Patterns that GitHub expands in text after parsing, except in code spans.
EXPANDED_PATTERN = re.compile(r"@\w|#\d|GH-\d|:\w+:|://|www\.|\$")
FRAGMENTS = [
    *string.punctuation,
    " ",
    "\n",
    "a",
    "1",
    "www",
    "http://",
    ".com",
    "&lt;",
    "GH-1",
    "\0",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join) | st.text(max_size=8)


def parse_inline_tokens(markdown):
    """Return the tokens of each paragraph, heading or table cell."""
    return [token.children for token in PARSER.parse(markdown) if token.type == "inline"]


def extract_text(markdown):
    lines = ("".join(token.content for token in line) for line in parse_inline_tokens(markdown))
    return [line.replace("\N{NO-BREAK SPACE}", " ") for line in lines]


def assert_no_markup(markdown, allowed=()):
    for token in (token for line in parse_inline_tokens(markdown) for token in line):
        assert token.type in ("text", "code_inline", *allowed)
        assert token.type != "text" or not EXPANDED_PATTERN.search(token.content)


@settings(max_examples=400)
@given(TEXTS.filter(str.strip))
@example("1. first")
@example("1.  a     b")
@example("a\\|b")
@example(":smile: $x$")
@example("a :a: :1:")
@example("_a_ *b* ~~c~~")
def test_escaped_text_is_literal_in_list_items_and_table_cells(value):
    for markdown in (
        f"- {escape_text(value)}",
        f"| {escape_text(value)} |\n|--|",
        format_code(value),
    ):
        assert extract_text(markdown) == [sanitize_text(value).strip()]
        assert_no_markup(markdown)


def test_escape_text_preserves_text_without_markup():
    words = "Latino_Hispanic 0.903 (-0.012 to +0.1), 1,000 of vit-base-16; 'Black' and 70+."
    assert escape_text(words) == words


def test_leakage_group_names_are_escaped(run_project):
    summary = run_project("injection").read_file("summary.md")
    assert_no_markup(summary, allowed=("strong_open", "strong_close", "em_open", "em_close"))
    assert "html_block" not in {token.type for token in PARSER.parse(summary)}
    cells = extract_text(summary)
    row = cells.index('"><img src=x onerror=console.error(1)>')
    assert re.fullmatch(r"\+0\.\d+", cells[row + 3])
    assert "\x1b" not in summary


def test_parity_and_remedy_names_are_escaped(run_project):
    summary = run_project("parity").read_file("summary.md")
    assert_no_markup(summary, allowed=("strong_open", "strong_close"))
    assert "html_block" not in {token.type for token in PARSER.parse(summary)}
    cells = extract_text(summary)
    assert cells[cells.index("a|b") + 5] == "not trusted"


def test_baseline_table_lists_previous_auc_current_auc_and_difference(run_project):
    report = run_project("mixed")
    check = report.get_check("test_auc_increase", "auc_increase")
    measurement = report.results["measurements"][check["measurement"]]
    lines = extract_text(report.read_file("summary.md"))
    row = lines.index("All groups")
    assert lines[row + 1 : row + 4] == [
        f"{measurement['baseline']['auc']:.3f}",
        f"{measurement['leakage']['auc']['estimate']:.3f}",
        f"{check['estimate']:+.3f}",
    ]
    assert any("higher than in the baseline" in line for line in lines[:row])
    assert any("pytest --leakage-update-baseline" in line for line in lines[row:])


@pytest.mark.parametrize(
    ("project", "title"),
    [
        ("passing", "✅ Leakage: the gate passed"),
        ("mixed", "🚫 Leakage: 7 of 10 gates block the merge"),
        ("tolerated", "⚠️ Leakage: 2 of 2 gates did not pass, but were let through"),
        ("nothing", "⚠️ Leakage: no gate ran"),
    ],
)
def test_title_states_the_run_outcome(run_project, project, title):
    assert extract_text(run_project(project).read_file("summary.md"))[0] == title


def test_partial_run_has_warning_icon(run_project, render_report):
    skipped = {"partial": True, "not_run": [{"test": "test_gate", "reason": "skipped"}]}
    lines = extract_text(
        render_report(run_project("passing").results | skipped).read_file("summary.md")
    )
    assert lines[0] == "⚠️ Leakage: 1 gate passed, 1 did not run"
    assert "test_gate: skipped" in lines


def test_notes_precede_verdicts(run_project):
    header = run_project("mixed").read_file("summary.md").partition("###")[0]
    assert re.findall(r"\*\*(\w+):", header) == ["Synthetic", "Partial", "Waived"]


def test_format_remedy_table_aligns_columns_and_lists_problems():
    auc = Estimate(0.9, 0.85, 0.95)
    rows = [
        RemedyRow("untreated", 1024, auc, None, None, None, None),
        RemedyRow("a|b", 8, None, None, None, None, "held_out: overlap"),
    ]
    comparison = RemedyComparison("test", "race", None, "model", None, rows, Source(), [])
    assert format_remedy_table(comparison).splitlines() == [
        "Remedies for race. An AUC of 0.5 is guessing.",
        "",
        "| Remedy    | Dimensions |          Leakage (AUC) |",
        "| :-------- | ---------: | ---------------------: |",
        "| untreated |      1,024 | 0.900 (0.850 to 0.950) |",
        r"| a\|b      |          8 |            not trusted |",
        "",
        r"- 🚫 a\|b: held_out: overlap",
    ]


def test_importing_markdown_does_not_import_jinja2():
    code = "import sys, pytest_leakage.report.markdown; assert 'jinja2' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
