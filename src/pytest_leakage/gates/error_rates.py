"""The verification gate's limits and checks, whether its pairs are formed or listed."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from math import isfinite, sqrt
from typing import Any

import numpy as np

from pytest_leakage.config.specs import COMPARATORS, METRICS
from pytest_leakage.gates.baseline import BaselineEntry
from pytest_leakage.gates.matcher import (
    MIN_SIDE_IDENTITIES,
    MatcherEvaluator,
    RateSpec,
    compute_growth_factors,
    to_nullable_estimate,
)
from pytest_leakage.gates.verdicts import (
    MetricResult,
    compute_verdict,
    find_deciding_factor,
    round_count_up,
)
from pytest_leakage.metrics.comparators import Comparator
from pytest_leakage.metrics.data_checks import (
    MIN_SKILL,
)
from pytest_leakage.metrics.pairs import PairSample, estimate_side_identities
from pytest_leakage.metrics.verification import FMR_METRICS, ErrorRates, RateEstimates
from pytest_leakage.results import (
    Estimate,
    LimitResult,
    PipelineCheck,
    VerificationParity,
    rank_groups,
)
from pytest_leakage.stats.changes import RecordedMetric
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Ints


class VerificationEvaluator(MatcherEvaluator):
    """A subclass checks its data, and then calls `check_group_sizes` and `measure_rates`."""

    fmr_spec = RateSpec("fmr", "impostor pairs match", 0.02)
    fnmr_spec = RateSpec("fnmr", "genuine pairs do not match", 0.2)
    parity: VerificationParity | None = None

    @abstractmethod
    def get_blocks(self) -> Ints:
        """Return the `blocks` of `ErrorRates.record_metrics`."""

    @abstractmethod
    def list_caveats(self, is_first_limit: bool) -> list[str]:
        """Describe what the rates omit or assume. Some are stated for the first limit only."""

    def measure_rates(
        self, sample: Sample | PairSample, comparator: Comparator, max_fmr: float, **fields: Any
    ) -> None:
        """Set `parity`, with these further `fields`, and check the matcher's competence."""
        threshold, at_fmr = map(self.request.options.get, ("threshold", "at_fmr"))
        self.rates = ErrorRates(sample, threshold, at_fmr, comparator)
        self.parity = replace(self.rates.summarize_parity(self.index.group_names), **fields)
        hint = (
            "a matcher that accepts so many has few false non-matches. Check that the threshold is "
            "this model's, and that the group's vectors differ."
        )
        self.check_competence(self.parity, _check_above_chance(self.parity), max_fmr, hint)

    def compute_metric(self, metric: str, limit: float) -> MetricResult | None:
        if (parity := self.parity) is None:
            return None
        name = METRICS[metric].recorded_metric or metric
        rate, groups = "fmr" if name in FMR_METRICS else "fnmr", parity.by_group.items()
        kind, is_relative = "impostor" if rate == "fmr" else "genuine", name == f"relative_{rate}"
        by_group: dict[str, Estimate] = {group: getattr(x, rate) for group, x in groups}
        worst, *_, best = rank_groups(by_group)
        overall = f"; overall {getattr(parity, f'overall_{rate}').estimate:.3g}" * is_relative
        is_first_limit = metric == next(iter(self.request.limits))
        caveats = self.list_caveats(is_first_limit)
        caveats += self.list_notable_rates(parity) * is_first_limit
        pair_counts = {group: getattr(x, f"{kind}_pairs") for group, x in groups}
        is_listed, rates = parity.pairing == "listed", getattr(self.rates, f"{rate}s")
        # A pair of new people is one independent trial, whereas one person's pairs are correlated.
        sizes = rates.independent_counts if is_listed else self._identity_counts
        result = MetricResult(
            getattr(parity, name),
            {group: getattr(x, name) for group, x in groups} if is_relative else by_group,
            pair_counts,
            worst,
            int(self._identity_counts.min()),
            reference="1 would be equal" if is_relative or name == "fmr_ratio" else "",
            details=[
                f"highest: {worst} {by_group[worst].estimate:.3g}{overall}",
                f"lowest: {best} {by_group[best].estimate:.3g}",
                f"threshold: {parity.describe_threshold()}, at which "
                f"{parity.overall_fmr.estimate:.3g} of impostor pairs match",
            ],
            caveats=caveats,
            inconclusive_reasons=self._list_inconclusive_reasons(parity, metric, rates),
            project=partial(_project_metric, rates, name, sizes, None),
            pair_count=int(sizes.min()) * is_listed,
            pair_name=f"{kind} pairs",
        )
        if is_relative and compute_verdict(result.estimate, limit, False, True) == "inconclusive":
            _explain_relative_rate(result, rates, name, sizes, limit)
        return result

    def get_invalidating_checks(self, result: LimitResult) -> list[PipelineCheck]:
        # Accepting a group's impostors only lowers its FNMR, so a failure remains valid. So does
        # one among the identified items, unless unidentified ones may have caused false matches.
        is_valid = result.verdict == "fail" and self.parity and _is_above_chance(self.parity)
        is_fmr = (result.spec.recorded_metric or result.metric) in FMR_METRICS
        if is_valid and not is_fmr and "threshold" in self.request.options:
            return []
        return [x for x in self.failed_checks if not is_valid or x.name == "identified"]

    def record_metrics(self, stored: BaselineEntry | None) -> dict[str, RecordedMetric]:
        if self.parity is None:
            return {}
        return self.rates.record_metrics(self.index.group_names, self.get_blocks())

    def get_measurement_fields(self) -> dict[str, Any]:
        parity: VerificationParity[Any] | None = self.parity
        if parity:
            parity = replace(parity, fmr_ratio=to_nullable_estimate(parity.fmr_ratio))
        return {"verification": parity}

    def _list_inconclusive_reasons(
        self, parity: VerificationParity, metric: str, rates: RateEstimates
    ) -> dict[str, float]:
        reasons: dict[str, float] = {}
        groups, identity_count = parity.by_group, int(self._identity_counts.min())
        pair_count = sum(group.impostor_pairs for group in groups.values())
        if factor := self.compute_threshold_deficit(pair_count):
            reason = f"{pair_count:,} impostor pairs are too few for at_fmr={parity.at_fmr:g}"
            # Listed pairs are added in units of `independent_counts`, but this counts every pair.
            scale = rates.pair_counts.min() / rates.independent_counts.min()
            factor = 1 + (factor - 1) * scale if parity.pairing == "listed" else sqrt(factor)
            reasons[reason] = identity_count * factor
        if metric == "fmr_ratio" and not isfinite(parity.fmr_ratio.high):
            name = min(groups, key=lambda name: groups[name].fmr.low)
            reasons[f"{name} has too few false matches to bound the ratio"] = 4 * identity_count
        reasons |= self._list_concentration_reasons(parity, metric, identity_count)
        return reasons | self.list_borderline_reasons(parity, identity_count)

    def _list_concentration_reasons(
        self, parity: VerificationParity, metric: str, identity_count: int
    ) -> dict[str, float]:
        """Return an inconclusive reason if a few identities are in most of the impostor pairs."""
        counts = dict(zip(parity.by_group, self.rates.impostor_pairs_by_identity, strict=True))
        if metric == "overall_fmr" or (metric not in FMR_METRICS and parity.at_fmr):
            counts = {"all groups": np.concatenate(list(counts.values()))}
        elif metric not in FMR_METRICS:
            return {}
        for name, pair_counts in counts.items():
            side_count = estimate_side_identities(pair_counts)
            # Few identities in all give few pairs of identities, which the bounds already reflect.
            required_count = min(MIN_SIDE_IDENTITIES, int(np.count_nonzero(pair_counts)) // 2)
            if round(side_count) < required_count:
                reason = (
                    f"the impostor pairs of {name} have about {round(side_count)} distinct "
                    f"people on one side, and bounds on the FMR need {MIN_SIDE_IDENTITIES} on each"
                )
                return {reason: identity_count * MIN_SIDE_IDENTITIES / side_count}
        return {}


def _project_metric(
    rates: RateEstimates, metric: str, sizes: Ints, common_rate: float | None, factor: float
) -> Estimate:
    """Return the estimate expected if every group gains what grows the smallest by `factor`."""
    return rates.estimate_metric(metric, compute_growth_factors(sizes, factor), common_rate)


def _explain_relative_rate(
    result: MetricResult, rates: RateEstimates, metric: str, sizes: Ints, limit: float
) -> None:
    """Add the sample size at which equal rates would pass. A few errors make a noisy estimate."""
    overall = rates.overall.proportion
    errors = "false matches" if metric in FMR_METRICS else "false non-matches"
    common_rate = overall.value or overall.compute_interval().high
    project = partial(_project_metric, rates, metric, sizes, common_rate)
    if not overall.value:
        result.project = project
        result.details.append(
            f"there are no {errors}, so their rates cannot be compared. The count below is a "
            "minimum: it assumes the highest rate that the data allows"
        )
        return
    if (factor := find_deciding_factor(project, limit)) > 1:
        counts = np.rint([x.proportion.value for x in rates.by_group] * rates.pair_counts)
        size = round_count_up(sizes.min() * factor)
        unit = result.pair_name if result.pair_count else "people"
        reason = (
            f"the groups have {counts.min():,.0f} to {counts.max():,.0f} {errors}. Even with equal "
            f"rates, a pass takes at least {size:,} {unit} per group"
        )
        result.inconclusive_reasons[reason] = result.identity_count * factor


def _is_above_chance(parity: VerificationParity) -> bool:
    """A matcher that guesses has error rates that sum to 1, at any threshold."""
    overall = parity.overall_fnmr.high + parity.overall_fmr.high
    return any(
        rates.fnmr.estimate + rates.fmr.estimate <= 1 - MIN_SKILL
        and min(rates.fnmr.high + rates.fmr.high, overall) < 1
        for rates in parity.by_group.values()
    )


def _check_above_chance(parity: VerificationParity) -> PipelineCheck:
    fnmr, fmr = parity.overall_fnmr.estimate, parity.overall_fmr.estimate
    failure = (
        "{tmr:.1%} of genuine pairs and {fmr:.1%} of impostor pairs match. That is hardly better "
        "than guessing, which is equally bad for all. Check the threshold, and that the model is "
        "a face matcher."
    )
    if parity.comparator not in COMPARATORS and fnmr + fmr > 1:
        direction = "lower" if parity.score_name == "distance" else "higher"
        failure += f" A {parity.score_name} must be {direction} for closer images."
    return PipelineCheck.from_condition(
        "competent",
        _is_above_chance(parity),
        "the matcher does better than guessing",
        f"at {parity.describe_threshold()}, {failure}",
        threshold=parity.threshold,
        tmr=1 - fnmr,
        fmr=fmr,
    )
