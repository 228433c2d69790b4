"""Describe a limit result for a non-specialist, using the wording in its `MetricSpec`."""

from pytest_leakage.report.formatting import (
    capitalize_text,
    format_count,
    format_fixed,
    format_percent,
    format_sentence,
    format_signed,
)
from pytest_leakage.results import LimitResult, Measurement


def format_value(result: LimitResult, value: float | None) -> str:
    """Format the estimate, a bound or the limit of `result` exactly as the terminal does."""
    if value is None:
        return "unbounded"
    return (format_signed if result.spec.scale == "signed" else format_fixed)(value, result.digits)


def format_headline(result: LimitResult) -> str:
    """Return the capitalized headline. A leading model identifier keeps its case."""
    starts_with_identifier = result.headline.startswith(result.model) and " " not in result.model
    return result.headline if starts_with_identifier else capitalize_text(result.headline)


def get_chance_level(result: LimitResult, measurement: Measurement) -> float | None:
    """Return the chance level that must accompany the estimate, if its metric has one."""
    metrics = measurement.get_metrics(measurement.gate_spec)
    return metrics.chance if metrics and result.spec.has_chance_level else None


def format_interpretation(result: LimitResult, measurement: Measurement) -> str:
    """Return what the estimate means in practice, or "" if there is no estimate or wording."""
    spec, estimate = result.spec, result.estimate
    template = spec.unbounded_interpretation if estimate is None else spec.interpretation
    if not result.has_estimate or not template:
        return ""
    chance = get_chance_level(result, measurement)
    numbers = {"estimate": estimate, "low": result.low, "limit": result.limit, "chance": chance}
    values = {"direction": "lower" if ((estimate or 0) < 0) != spec.is_decrease else "higher"}
    for name, number in numbers.items():
        percent = format_percent(number or 0, result.digits)
        values[name] = format_value(result, number)
        values |= {f"{name}_percent": percent, f"{name}_points": percent.strip("-%")}
    text = template.format_map(values)
    if result.verdict == "inconclusive" and spec.is_disparity and _violates_limit(result):
        text += " Chance alone sets groups apart, so this fails only if its whole range does."
    return text


def list_findings(result: LimitResult, omit_estimate: bool = False) -> list[str]:
    """Return the details as sentences, or verbatim if the result is invalid.

    `omit_estimate` drops the first detail if it only repeats the estimate and its interval.
    """
    if result.verdict == "invalid":
        return result.details
    start = int(omit_estimate and result.low is not None and not result.spec.recorded_metric)
    return [format_sentence(detail) for detail in result.details[start:] if detail.strip()]


def list_hints(results: list[LimitResult]) -> list[str]:
    """Return each result's hint, or "" if it has none or repeats one. Backticks delimit code."""
    hints = list(map(_get_hint, results))
    return ["" if hint in hints[:index] else hint for index, hint in enumerate(hints)]


def _violates_limit(result: LimitResult) -> bool:
    if result.estimate is None:
        return False
    return result.estimate < result.limit if result.is_floor else result.estimate > result.limit


def _get_hint(result: LimitResult) -> str:
    match result.verdict:
        case "pass":
            return ""
        case "fail":
            return result.spec.failure_hint
        case "invalid":
            return "Fix the cause above and run again. Until then nothing is known either way."
    if result.spec.recorded_metric:
        return result.spec.failure_hint
    if result.more_pairs:
        count = format_count(result.more_pairs)
        return f"Add about {count} such pairs of new people to each group, and run again."
    if result.more_people:
        return result.spec.sample_size_hint.format(count=format_count(result.more_people))
    return "Improve the model, or agree on a limit that is clear of the figure."
