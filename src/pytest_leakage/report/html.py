"""Render index.html: one self-contained file, with as much detail as fits in MAX_PAGE_BYTES.

Everything specific to a gate type is in its `GateSpec` and in templates/<spec.key>.html, which
defines the following. Only `render_evidence` is required.

- `render_evidence(metrics, section, page_limits, is_charted)`: its panels. `metrics` is its field
  of a `Measurement`. If the gate has operating points, an element must have `section.anchor` as id.
- `render_details(metrics, page_limits)`: large panels, which follow the table of group sizes.
- `has_charts`: true if it omits anything unless `is_charted`, as it does with `render_details`.
- `render_operating_point(metrics)`: a phrase that qualifies a model in a ranking.
- `render_advice(failed_metrics)`: list items for "What to try next", if any of its limits failed.
- `limitations`: (title, text) pairs for "Limits of the measurement". Duplicates are shown once.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pytest_leakage.config.specs import GATES, LEAKAGE
from pytest_leakage.report import (
    changes,
    charts,
    formatting,
    messages,
    overview,
    requirements,
    sections,
)
from pytest_leakage.report.regulation import find_regulations
from pytest_leakage.results import JPEG_DATA_URI, Results, rank_groups


class PageLimits(NamedTuple):
    """Maximum counts. The page shows the worst items first, and states how many it omits."""

    cards: int
    """Gates shown in full. Each of the others gets one line."""
    lines: int
    sections: int
    charted_sections: int
    groups: int
    """Rows in a table of groups."""
    tiles: int
    """Groups with an individual chart, such as a ROC curve or a map."""


MAX_PAGE_BYTES = 1_900_000
DETAIL_LEVELS = (
    PageLimits(cards=100, lines=1000, sections=100, charted_sections=100, groups=200, tiles=21),
    PageLimits(cards=100, lines=1000, sections=100, charted_sections=12, groups=200, tiles=14),
    PageLimits(cards=60, lines=1000, sections=60, charted_sections=6, groups=20, tiles=14),
    PageLimits(cards=40, lines=500, sections=40, charted_sections=3, groups=8, tiles=7),
    PageLimits(cards=10, lines=100, sections=10, charted_sections=1, groups=5, tiles=5),
    PageLimits(cards=3, lines=20, sections=1, charted_sections=0, groups=3, tiles=0),
)


def render_page(results: Results) -> str:
    """Return the contents of index.html, at the first of DETAIL_LEVELS that fits."""
    template = _create_environment().get_template("page.html")
    gates, all_sections = overview.sort_gates(results), sections.build_sections(results)
    checks = [result for gate in gates for result in gate.checks]
    measurements = [results.measurements[result.measurement] for result in checks]
    regulations = find_regulations(
        [item.attribute for item in measurements if item.gate_spec is LEAKAGE],
        [item.attribute for item in measurements if item.has_attribute],
    )

    def generate_chunks(page_limits: PageLimits) -> Iterator[str]:
        visible_sections = all_sections[: page_limits.sections]
        return template.generate(
            results=results,
            page_limits=page_limits,
            gates=gates,
            checks=checks,
            regulations=regulations,
            sections=visible_sections,
            section_count=len(all_sections),
            section_by_measurement=sections.index_sections(visible_sections),
            leakage_rankings=sections.rank_by_leakage(visible_sections),
            metric_rankings=sections.rank_by_metric(visible_sections),
            probe_sets=sections.group_probe_sets(visible_sections),
        )

    pages = (_join_within_size_limit(generate_chunks(limits)) for limits in DETAIL_LEVELS[:-1])
    return next(filter(None, pages), None) or "".join(generate_chunks(DETAIL_LEVELS[-1]))


def _join_within_size_limit(chunks: Iterator[str]) -> str | None:
    """Return the joined `chunks`, or None as soon as they exceed MAX_PAGE_BYTES."""
    page = bytearray()
    for chunk in chunks:
        page += chunk.encode()
        if len(page) > MAX_PAGE_BYTES:
            return None
    return page.decode()


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_sanitize_output,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        GATES=GATES,
        LEAKAGE=LEAKAGE,
        changes=changes,
        charts=charts,
        messages=messages,
        overview=overview,
        requirements=requirements,
    )
    environment.filters.update(
        capital=formatting.capitalize_text,
        counted=formatting.format_count,
        decimal=formatting.format_decimal,
        digits=formatting.choose_digits,
        distinct=sections.deduplicate_values,
        duration=formatting.format_duration,
        fixed=formatting.format_fixed,
        gate_template=lambda spec: environment.get_template(f"{spec.key}.html").module,
        jpeg_uris=_filter_jpeg_uris,
        percent=formatting.format_percent,
        ranked=rank_groups,
        remedy_columns=sections.build_remedy_columns,
        sentence=formatting.format_sentence,
        settings=formatting.format_settings,
        signed=formatting.format_signed,
        svg_path=Markup.escape,  # exempts a long path from the truncation of text
        timestamp=formatting.format_timestamp,
    )
    return environment


def _filter_jpeg_uris(uris: list[str]) -> list[Markup]:
    """Return only the JPEG data URIs, since a stored results.json may contain any string."""
    return [Markup(uri) for uri in uris if re.fullmatch(JPEG_DATA_URI, uri)]


def _sanitize_output(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return formatting.sanitize_text(str(value)) if is_text else value
