"""Compare a measured metric with its limit: the verdict, its text, and the sample size needed."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import ceil, floor, inf, isclose, isfinite, log10

from pytest_leakage.config.specs import METRICS
from pytest_leakage.results import Estimate, GroupEstimate, LimitResult, Verdict

MAX_SUGGESTED_IDENTITIES = 100_000
MAX_SUGGESTED_PAIRS = 1_000_000_000
MIN_DIGITS = 3
ROUNDING_ERROR = 1e-13  # relative: in floating point, 1 - 19/20 exceeds 0.05


@dataclass
class MetricResult:
    estimate: Estimate
    by_group: Mapping[str, Estimate]
    group_sizes: dict[str, int]
    worst_group: str
    identity_count: int
    """In the smallest group."""
    sample_scope: str = "per group"
    """Where more identities would have to be added."""
    reference: str = ""
    """The value to read the estimate against, as a clause."""
    details: list[str] = field(default_factory=list)
    failure_details: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    """Shown unless the verdict is fail."""
    inconclusive_reasons: dict[str, float] = field(default_factory=dict)
    """Each prevents a pass, and maps to the identity count that would remove it."""
    project: Callable[[float], Estimate] | None = None
    """Returns the estimate expected if the smallest group grows by a factor, and the others by as
    many identities. By default, the interval shrinks with the square root of the factor."""
    pair_count: int = 0
    """For listed pairs, the smallest group's effective sample size. Sizes are then in pairs."""
    pair_name: str = "pairs"


def compute_verdict(
    estimate: Estimate, limit: float, is_floor: bool = False, is_disparity: bool = False
) -> Verdict:
    """Pass if the whole interval is within the limit, and fail if the point estimate is not.

    Noise alone increases a disparity, so that fails only if its whole interval is outside.
    """
    worst, best = (estimate.low, estimate.high) if is_floor else (estimate.high, estimate.low)
    if _is_within_limit(worst, limit, is_floor):
        return "pass"
    is_possible = _is_within_limit(best if is_disparity else estimate.estimate, limit, is_floor)
    return "inconclusive" if is_possible else "fail"


def apply_limit(result: LimitResult, metric: MetricResult, allow_inconclusive: bool) -> None:
    """Fill in the values, verdict and text of `result`."""
    estimate, limit, spec = metric.estimate, result.limit, METRICS[result.metric]
    values = estimate.estimate, estimate.low, estimate.high
    result.estimate, result.low, result.high = (x if isfinite(x) else None for x in values)
    result.by_group = {
        name: GroupEstimate(value.estimate, value.low, value.high, metric.group_sizes[name])
        for name, value in metric.by_group.items()
    }
    result.verdict = compute_verdict(estimate, limit, spec.is_floor, spec.is_disparity)
    # Two significant digits of the upper bound, or a false match rate would read as 0.000.
    min_digits = 1 - floor(log10(estimate.high)) if 0 < estimate.high < 0.01 else MIN_DIGITS
    digits = count_required_digits(limit, *filter(isfinite, values), min_digits=min_digits)
    result.digits = digits
    point, low, high = (f"{value:.{digits}f}" for value in values)
    interval = f"{point} ({low} to {high})" if isfinite(estimate.high) else f"at least {low}"
    summary = f"{spec.label} {interval}, {'floor' if spec.is_floor else 'limit'} {limit:.{digits}f}"
    result.details = ["; ".join(filter(None, [summary, metric.reference])), *metric.details]
    if result.verdict == "fail":
        result.details += metric.failure_details
    else:
        result.caveats = metric.caveats
        _apply_inconclusive_reasons(result, metric)
    if result.verdict == "inconclusive" and allow_inconclusive:
        result.tolerated = _is_within_limit(estimate.estimate, limit, spec.is_floor)
    set_headline(result, metric.worst_group)


def set_headline(result: LimitResult, worst_group: str) -> None:
    template = METRICS[result.metric].headlines[result.verdict]
    result.headline = template.format(
        attribute=result.attribute, model=result.model, worst=worst_group
    )


def count_required_digits(limit: float, *values: float, min_digits: int = MIN_DIGITS) -> int:
    """Return enough decimals to distinguish each of `values` from `limit`."""
    distinct_values = [
        value for value in values if not isclose(value, limit, rel_tol=ROUNDING_ERROR)
    ]
    for digits in range(min_digits, 17):
        rounded = round(limit, digits)
        are_distinct = all(round(value, digits) != rounded for value in distinct_values)
        if are_distinct and (rounded == limit or digits >= 6):
            return digits
    return 17


def find_deciding_factor(project: Callable[[float], Estimate], limit: float) -> float:
    """Return the least factor, to 2%, at which the interval of `project` excludes `limit`."""

    def is_decided(exponent: int) -> bool:
        estimate = project(1.02**exponent)
        return estimate.high <= limit or estimate.low > limit

    return float(1.02 ** bisect_left(range(1024), True, key=is_decided))


def round_count_up(count: float) -> int:
    """Round up to two significant digits, and to a multiple of 10."""
    count = max(ceil(count), 1)
    step: int = 10 ** max(len(str(count)) - 2, 1)
    return ceil(count / step) * step


def estimate_required_sample_size(metric: MetricResult, limit: float) -> float:
    """Return the identity count at which the interval would exclude `limit`."""
    if metric.project:
        return metric.identity_count * find_deciding_factor(metric.project, limit)
    estimate = metric.estimate
    bound = estimate.high if estimate.estimate <= limit else estimate.low
    margin = abs(limit - estimate.estimate)
    return metric.identity_count * ((bound - estimate.estimate) / margin) ** 2 if margin else inf


def _is_within_limit(value: float, limit: float, is_floor: bool) -> bool:
    """False for NaN."""
    is_within = value >= limit if is_floor else value <= limit
    return is_within or isclose(value, limit, rel_tol=ROUNDING_ERROR)


def _apply_inconclusive_reasons(result: LimitResult, metric: MetricResult) -> None:
    sizes = list(metric.inconclusive_reasons.values())
    if result.verdict == "inconclusive" and result.high is not None:
        sizes.append(estimate_required_sample_size(metric, result.limit))
    if not sizes:
        return
    result.verdict = "inconclusive"
    result.details += metric.inconclusive_reasons
    pair_count = metric.pair_count * (max(sizes) / metric.identity_count - 1)
    if metric.pair_count and pair_count <= MAX_SUGGESTED_PAIRS:
        result.more_pairs = count = round_count_up(pair_count)
        sample = f"{metric.pair_name} of new people {metric.sample_scope}"
        result.details.append(f"about {count:,} more {sample} would decide it")
    elif not metric.pair_count and max(sizes) <= MAX_SUGGESTED_IDENTITIES:
        result.more_people = count = round_count_up(ceil(max(sizes)) - metric.identity_count)
        result.details.append(f"about {count:,} more people {metric.sample_scope} would decide it")
    else:
        result.details.append("the estimate is too close to the limit for more people to decide it")
