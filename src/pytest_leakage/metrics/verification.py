"""A matcher's false match rate (FMR) and false non-match rate (FNMR), by group."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytest_leakage.metrics.comparators import COSINE, Comparator
from pytest_leakage.metrics.pairs import PairCounts, PairSample, split_pairs_by_group
from pytest_leakage.metrics.score_histograms import (
    ScoreHistograms,
    compute_det_curve,
    compute_error_curves,
)
from pytest_leakage.results import Estimate, GroupRates, VerificationParity
from pytest_leakage.stats import intervals
from pytest_leakage.stats.changes import (
    RecordedEstimate,
    RecordedMetric,
    record_estimate,
    sum_blocks,
)
from pytest_leakage.stats.intervals import Proportion, RelativeRate
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Floats, Ints

FMR_METRICS = ("fmr", "fmr_ratio", "relative_fmr", "overall_fmr")
FNMR_METRICS = ("fnmr", "fnmr_gap", "relative_fnmr", "overall_fnmr")


class JackknifeTerms(NamedTuple):
    """The arguments of `Proportion.from_jackknife`."""

    rate: float
    changes: Floats
    weight: float


@dataclass(frozen=True)
class PooledRate:
    """The FMR or FNMR of one group, or of the pairs of several.

    Attributes:
        groups: The group ids.
        shift: The change in an FNMR over one standard error of an estimated threshold.
        pair_variance: The part of 1 / effective sample size that is inversely proportional to the
            square of the number of identities.
        independent_count: The effective sample size at a given threshold.
    """

    groups: list[int]
    proportion: Proportion
    shift: float
    pair_variance: float
    independent_count: float

    def project_proportion(self, factors: Floats, pair_counts: Ints) -> Proportion:
        """Return the proportion expected if each group's size is multiplied by its factor."""
        factor = float(np.average(factors[self.groups], weights=pair_counts[self.groups]))
        variance = 1 / self.proportion.effective_sample_size
        variance = (variance - self.pair_variance * (1 - 1 / factor)) / factor
        return replace(self.proportion, effective_sample_size=1 / variance)


@dataclass(frozen=True)
class RateEstimates:
    """One kind of error: in each group, in all groups but each one, and overall."""

    by_group: list[PooledRate]
    complements: list[PooledRate]
    overall: PooledRate
    pair_counts: Ints

    def estimate_metric(
        self, metric: str, factors: Floats | None = None, common_rate: float | None = None
    ) -> Estimate:
        """Return the metric, or the estimate expected from other data.

        Args:
            metric: One of `FMR_METRICS` or `FNMR_METRICS`.
            factors: By group, the factor by which its sample size would grow.
            common_rate: The rate that every group would have.
        """

        def get_proportion(rate: PooledRate) -> Proportion:
            proportion = rate.proportion
            if factors is not None:
                proportion = rate.project_proportion(factors, self.pair_counts)
            return proportion if common_rate is None else replace(proportion, value=common_rate)

        rates = list(map(get_proportion, self.by_group))
        match metric:
            case "fnmr_gap":
                return intervals.estimate_max_difference(rates)
            case "fmr_ratio":
                return intervals.estimate_max_ratio(rates)
            case "overall_fmr" | "overall_fnmr":
                return get_proportion(self.overall).compute_interval()
            case "relative_fmr" | "relative_fnmr":
                complements = map(get_proportion, self.complements)
                relative = list(
                    map(RelativeRate, rates, complements, self.pair_fractions, strict=True)
                )
                return intervals.estimate_max_relative_rate(relative)
        return intervals.estimate_maximum(rates)

    def estimate_relative_rate(self, group: int) -> Estimate:
        rate, complement = self.by_group[group].proportion, self.complements[group].proportion
        return RelativeRate(rate, complement, self.pair_fractions[group]).compute_interval()

    @property
    def independent_counts(self) -> Ints:
        """By group, the number of independent pairs that would give the same variance."""
        counts = np.ceil([rate.independent_count for rate in self.by_group]).astype(np.intp)
        return np.minimum(counts, self.pair_counts)

    @property
    def pair_fractions(self) -> list[float]:
        return list(map(float, self.pair_counts / self.pair_counts.sum()))


class ErrorRates:
    """The error rates at one threshold, on pairs within groups, where impostors are closest.

    Args:
        sample: Vectors with their labels, or listed pairs with their similarities.
        threshold: In the comparator's unit, or None if `at_fmr` is given.
        at_fmr: The overall FMR that determines the threshold, or None if `threshold` is given.
        comparator: How the vectors are, or the pairs were, scored.
    """

    def __init__(
        self,
        sample: Sample | PairSample,
        threshold: float | None,
        at_fmr: float | None,
        comparator: Comparator = COSINE,
    ) -> None:
        self._at_fmr, self._comparator = at_fmr, comparator
        self.groups = split_pairs_by_group(sample, comparator)
        self._histograms = ScoreHistograms(self.groups)
        if threshold is None:
            assert at_fmr is not None
            threshold = comparator.convert_threshold(self._histograms.find_threshold(at_fmr))
        self._threshold, similarity = threshold, comparator.convert_threshold(threshold)
        errors = [pairs.count_errors(similarity) for pairs in self.groups]
        self._non_matches, self._matches = zip(*errors, strict=True)

    @cached_property
    def fmrs(self) -> RateEstimates:
        return self._estimate_rates(self._matches, is_fmr=True)

    @cached_property
    def fnmrs(self) -> RateEstimates:
        return self._estimate_rates(self._non_matches, is_fmr=False)

    @property
    def impostor_pairs_by_identity(self) -> list[Ints]:
        """By group, the number of impostor pairs that each identity is in."""
        return [counts.pairs_by_identity for counts in self._matches]

    def summarize_parity(self, names: Sequence[str]) -> VerificationParity:
        """Return the rates and their disparities. `names` are the group names, by group id."""
        fmrs, fnmrs, histograms = self.fmrs, self.fnmrs, self._histograms
        fmr_values, fnmr_values = (
            np.array([rate.proportion.value for rate in rates.by_group]) for rates in (fmrs, fnmrs)
        )
        return VerificationParity(
            threshold=self._threshold,
            at_fmr=self._at_fmr,
            fnmr=fnmrs.estimate_metric("fnmr"),
            fnmr_gap=fnmrs.estimate_metric("fnmr_gap"),
            relative_fnmr=fnmrs.estimate_metric("relative_fnmr"),
            overall_fnmr=fnmrs.estimate_metric("overall_fnmr"),
            fmr=fmrs.estimate_metric("fmr"),
            fmr_ratio=fmrs.estimate_metric("fmr_ratio"),
            relative_fmr=fmrs.estimate_metric("relative_fmr"),
            overall_fmr=fmrs.estimate_metric("overall_fmr"),
            by_group={
                name: GroupRates(
                    fnmr=fnmrs.by_group[group].proportion.compute_interval(),
                    fmr=fmrs.by_group[group].proportion.compute_interval(),
                    relative_fnmr=fnmrs.estimate_relative_rate(group),
                    relative_fmr=fmrs.estimate_relative_rate(group),
                    genuine_pairs=self._non_matches[group].pair_count,
                    impostor_pairs=self._matches[group].pair_count,
                    false_non_matches=self._non_matches[group].error_count,
                    false_matches=self._matches[group].error_count,
                    det=compute_det_curve(histograms.genuine[group], histograms.impostor[group]),
                )
                for group, name in enumerate(names)
            },
            max_over_geomean={
                "fmr": compute_max_over_geomean(fmr_values),
                "fnmr": compute_max_over_geomean(fnmr_values),
            },
            garbe=compute_garbe(fmr_values, fnmr_values),
            comparator=self._comparator.name,
            score_name=self._comparator.score_name,
        )

    def record_metrics(self, names: Sequence[str], blocks: Ints) -> dict[str, RecordedMetric]:
        """Return the FNMRs and FMRs for the baseline.

        `blocks` has the block of each row of a `Sample`, or of each identity of a `PairSample`.
        """
        members = [blocks[pairs.identity_rows] for pairs in self.groups]
        all_members, overall_fmr = np.concatenate(members), self.fmrs.overall.proportion
        fmr_changes = _decompose_error_rate(self._matches).changes
        fmr_sums = sum_blocks(-fmr_changes, all_members, all_members)

        def record_rate(rate: PooledRate, name: str) -> RecordedEstimate:
            counts = self._matches if name == "fmr" else self._non_matches
            terms = _decompose_error_rate([counts[group] for group in rate.groups])
            member_blocks = np.concatenate([members[group] for group in rate.groups])
            sums = sum_blocks(-terms.changes, member_blocks, member_blocks)
            if sums is not None and fmr_sums is not None and self._is_threshold_estimated:
                # An excess of false matches raises the threshold, and so changes every rate.
                slope = -rate.proportion.value
                if name == "fnmr":
                    slope = rate.shift / _compute_relative_error(overall_fmr)
                sums = sums + slope / overall_fmr.value * fmr_sums
            return record_estimate(rate.proportion.compute_interval(), sums, terms.weight)

        return {
            name: RecordedMetric(
                record_rate(rates.overall, name),
                {x: record_rate(rate, name) for x, rate in zip(names, rates.by_group, strict=True)},
            )
            for name, rates in (("fnmr", self.fnmrs), ("fmr", self.fmrs))
        }

    @property
    def _is_threshold_estimated(self) -> bool:
        return self._at_fmr is not None and self.fmrs.overall.proportion.value > 0

    def _estimate_rates(self, counts: Sequence[PairCounts], is_fmr: bool) -> RateEstimates:
        histograms, ids = self._histograms, list(range(len(counts)))
        pair_counts = np.array([item.pair_count for item in counts])

        def pool_groups(groups: list[int]) -> PooledRate:
            terms = _decompose_error_rate([counts[group] for group in groups])
            proportion, shift, pair_variance = Proportion.from_jackknife(*terms), 0.0, 0.0
            independent_count = proportion.effective_sample_size
            if is_fmr and self.groups[0].is_exhaustive:
                # The jackknife counts the binomial variance of the pairs once for each identity.
                pair_variance = max(2 / pair_counts[groups].sum(), terms.weight)
                pair_variance = min(pair_variance, 1 / proportion.effective_sample_size)
            if not is_fmr and self._is_threshold_estimated:
                genuine, impostor = histograms.genuine[groups].sum(0), histograms.impostor.sum(0)
                shift = compute_fnmr_shift(self.fmrs.overall.proportion, genuine, impostor)
                proportion = add_variance(proportion, shift)
            return PooledRate(groups, proportion, shift, pair_variance, independent_count)

        complements = [ids[:group] + ids[group + 1 :] for group in ids]
        return RateEstimates(
            [pool_groups([group]) for group in ids],
            [pool_groups(groups) for groups in complements if groups],
            pool_groups(ids),
            pair_counts,
        )


def compute_max_over_geomean(rates: Floats) -> float | None:
    """Return the highest rate divided by the geometric mean, or None if a rate is 0."""
    return float(rates.max() / np.exp(np.log(rates).mean())) if rates.all() else None


def compute_garbe(fmrs: Floats, fnmrs: Floats) -> float | None:
    """Return the mean of the two Gini coefficients, or None if either rate is 0 in all groups."""

    def compute_gini(rates: Floats) -> float:
        return float(np.abs(rates[:, None] - rates).sum() / (2 * (len(rates) - 1) * rates.sum()))

    return (compute_gini(fmrs) + compute_gini(fnmrs)) / 2 if fmrs.any() and fnmrs.any() else None


def _decompose_error_rate(by_group: Sequence[PairCounts]) -> JackknifeTerms:
    """Return the pooled FMR of impostor pairs or FNMR of genuine pairs, with its jackknife."""
    total_pairs, changes = sum(counts.pair_count for counts in by_group), []
    for counts in by_group:
        # Group sizes are fixed by design, so each group is centered on its own rate.
        group_rate = counts.error_count / counts.pair_count
        group_changes = intervals.compute_jackknife_changes(
            counts.errors_by_identity, counts.pairs_by_identity, group_rate, counts.pair_count
        )
        changes.append(group_changes * (counts.pair_count / total_pairs))
    weights = np.concatenate([counts.pairs_by_identity for counts in by_group]) / total_pairs
    # For impostors, the pseudo-observation is a pair of identities, not one identity.
    partner_counts = np.concatenate([counts.partner_counts for counts in by_group])
    weight = float(np.average(weights / partner_counts, weights=weights * weights))
    rate = sum(counts.error_count for counts in by_group) / total_pairs
    return JackknifeTerms(rate, np.concatenate(changes), weight)


def _compute_relative_error(rate: Proportion) -> float:
    """Return the standard error of `rate`, divided by its value."""
    return float(np.sqrt((1 - rate.value) / (rate.value * rate.effective_sample_size)))


def compute_fnmr_shift(fmr: Proportion, genuine: Ints, impostor: Ints) -> float:
    """Return the change in the FNMR of the histogram `genuine` over one standard error of `fmr`."""
    log_error = _compute_relative_error(fmr)
    fmr_range = fmr.value * np.exp([-log_error, log_error])
    return float(np.ptp(np.interp(fmr_range, *compute_error_curves(genuine, impostor)))) / 2


def add_variance(fnmr: Proportion, change: float) -> Proportion:
    """Return `fnmr` with the square of `change` added to its variance."""
    smoothed = (fnmr.value * fnmr.effective_sample_size + 1) / (fnmr.effective_sample_size + 2)
    sample_size = 1 / (1 / fnmr.effective_sample_size + change**2 / (smoothed * (1 - smoothed)))
    return Proportion(fnmr.value, sample_size, continuity_correction=True)
