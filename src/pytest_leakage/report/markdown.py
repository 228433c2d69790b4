"""Render summary.md, sized for a pull-request comment, and escape text for GitHub's Markdown."""

import re
from collections.abc import Iterable, Iterator

from pytest_leakage.report import charts, messages, overview
from pytest_leakage.report.changes import (
    COLUMN_TITLES,
    OVERALL_LABEL,
    ChangeTable,
    find_change_table,
)
from pytest_leakage.report.formatting import (
    capitalize_text,
    format_count,
    format_fixed,
    format_sentence,
    format_timestamp,
    sanitize_text,
)
from pytest_leakage.report.requirements import (
    DISCLAIMER,
    REQUIREMENT_COLUMNS,
    build_requirement_rows,
)
from pytest_leakage.report.sections import RemedyColumn, build_remedy_columns
from pytest_leakage.results import (
    LimitResult,
    Measurement,
    RemedyComparison,
    Results,
    StandardEvidence,
)

# In total, a little over half of the 65,536 characters that GitHub allows in a comment.
MAX_GATES_LENGTH = 24_000
MAX_REMEDIES_LENGTH = 5_000
MAX_LIST_LENGTH = 3_000
MAX_GROUP_ROWS = 14
MAX_REMEDY_ROWS = 12
VERDICT_ICONS = {"pass": "✅", "inconclusive": "⚠️", "fail": "❌", "invalid": "🚫"}
_SAFE_WORD = re.compile(
    r"""
    [-+]?\d+([.,]\d+)*%?                   # a number
    | (?!GH-\d)[^\W_]+([-_'/][^\W_]+)*\+?  # a word, which may be a compound
    | \u00d7 |
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PUNCTUATED_WORD = re.compile(r"""([('"]*)(.*?)([)'".,:;?…]*)""")


def render_summary(results: Results) -> str:
    """Return the contents of summary.md."""
    title = f"{overview.get_subject(results)}: {overview.format_title(results).lower()}"
    notes = (
        f"**{label}:** {escape_text(text)}" for label, text in overview.list_report_notes(results)
    )
    not_run = (f"{format_code(gate.test)}: {escape_text(gate.reason)}" for gate in results.not_run)
    blocks = [
        f"## {VERDICT_ICONS[overview.get_title_verdict(results)]} {title}",
        _format_list(notes),
        *_truncate_blocks(_iter_gate_blocks(results), MAX_GATES_LENGTH),
        *_truncate_blocks(_iter_comparison_blocks(results), MAX_REMEDIES_LENGTH),
        "### Not run" * bool(results.not_run),
        _format_list(not_run),
        "---",
        _format_list(dict.fromkeys(map(_describe_probe_set, results.measurements.values()))),
        _format_footer(results),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def format_remedy_table(comparison: RemedyComparison) -> str:
    """Return a caption, an aligned Markdown table of `comparison`, and its rows' problems."""
    caption = f"Remedies for {escape_text(comparison.attribute)}. {_format_legend(comparison)}"
    return "\n\n".join([caption, *_iter_remedy_blocks(comparison, len(comparison.rows))])


def escape_text(text: str) -> str:
    """Return Markdown that displays `text` literally, also at a line's start or in a table cell.

    Backslashes are not enough: GitHub detects @mentions, #references, URLs and :emoji: after it
    has removed them. It ignores code spans, so every word that is not known to be safe becomes one.
    """
    words = sanitize_text(text).strip().split(" ")
    line = " ".join(r"\|".join(map(_escape_word, word.split("|"))) for word in words)
    line = re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)  # or it would start a numbered list
    return re.sub(" (?= )", "\N{NO-BREAK SPACE}", line)  # or a run of spaces would collapse


def format_code(text: str) -> str:
    """Return `text` as a code span. It is not safe in a table cell, which "|" would end."""
    text = sanitize_text(text).strip()
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def _escape_word(word: str) -> str:
    match = _PUNCTUATED_WORD.fullmatch(word)
    assert match is not None
    prefix, stem, suffix = match.groups()
    if _SAFE_WORD.fullmatch(stem):
        return word
    if "(" in stem and suffix.startswith(")"):
        stem, suffix = stem + ")", suffix[1:]
    return prefix + format_code(stem) + suffix


def _truncate_blocks(blocks: Iterable[str], max_length: int) -> Iterator[str]:
    """Yield `blocks` up to a total of `max_length` characters, then a truncation notice."""
    length = 0
    for block in blocks:
        length += len(block) + 2
        if length > max_length:
            yield "\n*Cut short to fit a comment. The rest is in `index.html`.*"
            return
        yield block


def _format_list(items: Iterable[str]) -> str:
    return "\n".join(_truncate_blocks((f"- {item}" for item in items), MAX_LIST_LENGTH))


def _iter_gate_blocks(results: Results) -> Iterator[str]:
    for gate in overview.sort_gates(results):
        icon = VERDICT_ICONS[gate.verdict]
        yield f"### {icon} {gate.verdict.capitalize()}: {format_code(gate.test)}"
        if outcome := overview.describe_outcome(gate):
            yield f"*{outcome}*"
        if gate.error:
            yield f"**The gate could not be measured.** {escape_text(format_sentence(gate.error))}"
        for result, hint in zip(gate.checks, messages.list_hints(gate.checks), strict=True):
            prefix = f"{result.verdict.capitalize()}: " * (result.verdict != gate.verdict)
            yield from _iter_limit_blocks(result, prefix, results.measurements[result.measurement])
            if hint:
                yield f"**What to do:** {hint}"
        for key in dict.fromkeys(result.measurement for result in gate.checks):
            if standard := results.measurements[key].standard:
                yield from _iter_requirement_blocks(standard)


def _iter_requirement_blocks(standard: StandardEvidence) -> Iterator[str]:
    title, point = escape_text(standard.title), format_code(standard.operating_point)
    yield f"**Requirements of {title},** at {point}. {DISCLAIMER}"
    lines = [f"| {' | '.join(REQUIREMENT_COLUMNS)} |", "|:--|--:|--:|--:|:--|"]
    for row in build_requirement_rows(standard):
        evidence = escape_text(". ".join(filter(None, [row.evidence, row.note])))
        cells = [escape_text(row.title), *row.cells, f"{VERDICT_ICONS[row.verdict]} {evidence}"]
        lines.append(f"| {' | '.join(cells)} |")
    yield "\n".join(lines)
    unmeasured = " ".join(map(escape_text, standard.unmeasured))
    yield f"The standard asks for more than this gate can show. {unmeasured}"


def _iter_limit_blocks(result: LimitResult, prefix: str, measurement: Measurement) -> Iterator[str]:
    headline = f"**{prefix}{escape_text(messages.format_headline(result))}.**"
    is_passed = result.verdict == "pass"
    interpretation = "" if is_passed else messages.format_interpretation(result, measurement)
    yield f"{headline} {interpretation}".strip()
    items = list(map(escape_text, messages.list_findings(result)))
    items += [f"**Keep in mind:** {escape_text(format_sentence(text))}" for text in result.caveats]
    yield "\n".join(f"- {item}" for item in items)
    if table := find_change_table(result, measurement):
        yield "\n".join(_iter_change_rows(table))


def _iter_change_rows(table: ChangeTable) -> Iterator[str]:
    yield f"| {capitalize_text(table.label)} | {' | '.join(COLUMN_TITLES)} |"
    yield "|:--" + "|--:" * len(COLUMN_TITLES) + "|"
    yield f"| **{OVERALL_LABEL}** | {' | '.join(table.overall)} |"
    groups = list(table.by_group.items())
    for name, cells in groups[:MAX_GROUP_ROWS]:
        yield f"| {escape_text(name)} | {' | '.join(cells)} |"
    if omitted_groups := groups[MAX_GROUP_ROWS:]:
        yield f"| *{format_count(len(omitted_groups))} more in `index.html`* |"


def _iter_comparison_blocks(results: Results) -> Iterator[str]:
    for comparison in results.remedies:
        attribute, model = escape_text(comparison.attribute), escape_text(comparison.model)
        yield f"### Remedies for {attribute} in {model}"
        yield f"From {format_code(comparison.test)}. {_format_legend(comparison)}"
        yield from _iter_remedy_blocks(comparison, MAX_REMEDY_ROWS)


def _format_legend(comparison: RemedyComparison) -> str:
    return escape_text(" ".join(c.legend for c in build_remedy_columns(comparison) if c.legend))


def _iter_remedy_blocks(comparison: RemedyComparison, max_rows: int) -> Iterator[str]:
    """Yield the table of the first `max_rows` rows, then a list item for each row's problem."""
    columns, rows = build_remedy_columns(comparison), comparison.rows[:max_rows]

    def format_cell(column: RemedyColumn, index: int) -> str:
        if not (estimate := column.estimates[index]):
            return "not trusted" if rows[index].problem else "not measured"
        values = charts.list_values([estimate])
        point, *bounds = (format_fixed(value, column.digits) for value in values)
        return f"{point} ({' to '.join(bounds)})" if bounds else point

    table = [["Remedy", "Dimensions", *(column.title for column in columns)]]
    for index, row in enumerate(rows):
        cells = [format_cell(column, index) for column in columns]
        table.append([escape_text(row.name), format_count(row.dimensions), *cells])
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    table.insert(1, [":".ljust(name_width, "-"), *(":".rjust(width, "-") for width in widths)])
    lines = [
        f"| {name.ljust(name_width)} | {' | '.join(map(str.rjust, cells, widths, strict=True))} |"
        for name, *cells in table
    ]
    if omitted_rows := comparison.rows[max_rows:]:
        lines.append(f"| *{format_count(len(omitted_rows))} more in `index.html`* |")
    yield "\n".join(lines)
    for row in rows:
        if row.problem:
            name, problem = escape_text(row.name), escape_text(row.problem)
            yield f"- {VERDICT_ICONS['invalid']} {name}: {problem}"


def _describe_probe_set(measurement: Measurement) -> str:
    source = measurement.probe_set
    count = format_count(source.items, measurement.item_name)
    facts = [source.name, count, *["synthetic"] * source.synthetic]
    parts = [f"probe set: {', '.join(facts)}", *source.notes, source.credit]
    return " ".join(escape_text(format_sentence(part)) for part in parts if part)


def _format_footer(results: Results) -> str:
    run = results.provenance
    facts = [results.generator, format_timestamp(run.date)]
    if run.commit:
        suffix = " with uncommitted changes" if run.uncommitted_changes else ""
        facts.append(f"commit {run.commit[:10]}{suffix}")
    return f"Charts and every group's figures are in `index.html`. {format_code(', '.join(facts))}"
