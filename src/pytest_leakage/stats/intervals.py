"""One-sided confidence bounds on proportions, and on their extremes, differences and ratios.

A rate or an AUC is first reduced to a `Proportion`, whose effective sample size accounts for the
correlation within identities. The `estimate_*` functions combine several into one `Estimate`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from math import hypot, inf, prod, sqrt
from statistics import NormalDist
from typing import NamedTuple, Protocol, Self

import numpy as np

from pytest_leakage.results import Estimate
from pytest_leakage.utils.arrays import Floats, Ints

ALPHA = 0.05


class Statistic(Protocol):
    """A value with one-sided confidence bounds at any level."""

    @property
    def value(self) -> float: ...

    def compute_interval(self, alpha: float = ALPHA) -> Estimate: ...


@dataclass(frozen=True)
class Proportion:
    """A value from 0 to 1, with the variance of a binomial proportion.

    Attributes:
        effective_sample_size: The number of independent trials that gives the same variance.
        continuity_correction: Set for discrete counts. Without it, bounds near 100% cover 83%.
    """

    value: float
    effective_sample_size: float
    continuity_correction: bool = False

    @classmethod
    def from_jackknife(cls, rate: float, changes: Floats, weight: float) -> Self:
        """Return `rate` with the variance of its leave-one-identity-out `changes`.

        `weight` is that of a typical identity in `rate`.
        """
        sample_size = _compute_effective_sample_size(rate, float(changes @ changes), weight)
        return cls(float(rate), float(sample_size), continuity_correction=True)

    def shift_value(self, offset: float) -> Self:
        """Return a copy with `offset` added to the value, clipped to the range 0 to 1."""
        return replace(self, value=min(max(self.value + offset, 0.0), 1.0))

    def compute_interval(self, alpha: float = ALPHA) -> Estimate:
        """Return Wilson's score bounds, each one-sided at level `alpha`."""
        low, high = _compute_wilson_bounds(
            self.value, self.effective_sample_size, self.continuity_correction, alpha
        )
        return Estimate(self.value, float(low), float(high))


@dataclass(frozen=True)
class ProportionArray:
    """Many `Proportion`s with a continuity correction. NaN marks one that has no trials."""

    values: Floats
    effective_sample_sizes: Floats

    @classmethod
    def from_counts(
        cls, successes: Ints, trials: Ints, indices: Ints, shape: tuple[int, ...]
    ) -> Self:
        """Return what `Proportion.from_jackknife` would for each element of an array of `shape`.

        The other arguments have one entry per identity and element. `indices` are flat.
        """

        def sum_by_element(terms: Floats | Ints) -> Floats:
            return np.bincount(indices, terms, minlength=prod(shape))

        totals = sum_by_element(trials)
        with np.errstate(invalid="ignore"):  # 0 / 0 in elements with no trials
            rates = sum_by_element(successes) / totals
            weights = trials / totals[indices]
            typical_weights = sum_by_element(weights**3) / sum_by_element(weights**2)
        changes = compute_jackknife_changes(successes, trials, rates[indices], totals[indices])
        sizes = _compute_effective_sample_size(rates, sum_by_element(changes**2), typical_weights)
        return cls(rates.reshape(shape), sizes.reshape(shape))

    def compute_bounds(self, alpha: float = ALPHA) -> tuple[Floats, Floats]:
        """Return Wilson's lower and upper bounds, each one-sided at level `alpha`."""
        return _compute_wilson_bounds(self.values, self.effective_sample_sizes, True, alpha)


@dataclass(frozen=True)
class RelativeRate:
    """A group's `rate` divided by the pooled rate, of whose trials it has the fraction `weight`.

    The pooled rate includes the group, so the bounds come from the group's ratio to the rate of
    the `others`, which is independent of it. Without any event, the value is 1.
    """

    rate: Proportion
    others: Proportion
    weight: float

    @property
    def value(self) -> float:
        pooled = self.weight * self.rate.value + (1 - self.weight) * self.others.value
        return self.rate.value / pooled if pooled else 1.0

    def compute_interval(self, alpha: float = ALPHA) -> Estimate:
        ratio = compute_ratio_interval(*_compute_intervals([self.rate, self.others], alpha))
        low, high = (
            1 / (self.weight + (1 - self.weight) * _compute_reciprocal(bound))
            for bound in (ratio.low, ratio.high)
        )
        return Estimate(self.value, min(low, self.value), max(high, self.value))


class ColumnDifference(NamedTuple):
    """A largest difference, and the indices of the two elements that give its lower bound."""

    estimate: Estimate
    column: int
    higher_row: int
    lower_row: int


def compute_jackknife_changes(
    successes: Ints, trials: Ints, rate: Floats | float, total_trials: Floats | Ints | int
) -> Floats:
    """Return the change in `rate` when each identity's `successes` and `trials` are left out."""
    return np.asarray((rate * trials - successes) / np.maximum(total_trials - trials, 1))


def compute_kish_sample_size(identity_ids: Ints) -> float:
    """Return Kish's effective sample size of items with these `identity_ids`.

    It is exact if outcomes within an identity are perfectly correlated, and conservative otherwise.
    """
    item_counts = np.bincount(identity_ids).astype(float)
    return float(item_counts.sum() ** 2 / (item_counts**2).sum())


def compute_typical_weight(weights: Floats) -> float:
    """Return the mean of the identities' `weights` in a rate, weighted by their squares."""
    return float((weights**3).sum() / (weights**2).sum())


def compute_newcombe_interval(first: Estimate, second: Estimate) -> Estimate:
    """Return Newcombe's bounds on `first - second`, at the level of the given bounds."""
    difference = first.estimate - second.estimate
    lower_margin = hypot(first.estimate - first.low, second.high - second.estimate)
    upper_margin = hypot(first.high - first.estimate, second.estimate - second.low)
    return Estimate(difference, difference - lower_margin, difference + upper_margin)


def compute_ratio_interval(first: Estimate, second: Estimate) -> Estimate:
    """Return Donner and Zou's bounds on `first / second`. Any x / 0 is infinite, even 0 / 0."""

    def compute_lower_bound(dividend: Estimate, divisor: Estimate) -> float:
        product = dividend.estimate * divisor.estimate
        constant = dividend.low * (2 * dividend.estimate - dividend.low)
        discriminant = product**2 - constant * divisor.high * (2 * divisor.estimate - divisor.high)
        return constant / (product + sqrt(max(discriminant, 0))) if constant else 0.0

    ratio = first.estimate / second.estimate if second.estimate else inf
    high = _compute_reciprocal(compute_lower_bound(second, first))
    return Estimate(ratio, compute_lower_bound(first, second), high)


def estimate_maximum(proportions: Sequence[Statistic], alpha: float = ALPHA) -> Estimate:
    """Return the largest of `proportions`, with bounds.

    Only the lower bound needs a Bonferroni correction, since noise alone raises a maximum.
    """
    return Estimate(
        max(proportion.value for proportion in proportions),
        max(interval.low for interval in _compute_intervals(proportions, alpha / len(proportions))),
        max(interval.high for interval in _compute_intervals(proportions, alpha)),
    )


def estimate_minimum(proportions: Sequence[Proportion], alpha: float = ALPHA) -> Estimate:
    """Return the smallest of `proportions`, with bounds."""
    complements = [replace(proportion, value=1 - proportion.value) for proportion in proportions]
    maximum = estimate_maximum(complements, alpha)
    value = min(proportion.value for proportion in proportions)
    return Estimate(value, min(1 - maximum.high, value), max(1 - maximum.low, value))


def estimate_max_difference(proportions: Sequence[Proportion], alpha: float = ALPHA) -> Estimate:
    """Return the largest of `proportions` minus the smallest, with bounds."""
    return _estimate_pairwise_maximum(proportions, compute_newcombe_interval, 0.0, alpha)


def estimate_max_column_difference(proportions: ProportionArray) -> ColumnDifference | None:
    """Return `estimate_max_difference` over the pairs within every column of a matrix.

    The lower bound is corrected for the pairs of all columns. None if there is no pair.
    """
    values = proportions.values
    row_counts = np.count_nonzero(~np.isnan(values), axis=0)
    if not (pair_count := int(row_counts @ (row_counts - 1))):
        return None
    lows, highs = proportions.compute_bounds()
    corrected_lows, corrected_highs = proportions.compute_bounds(ALPHA / pair_count)
    estimate, low, high, indices = -inf, -inf, -inf, (0, 0, 0)
    for row, row_values in enumerate(values):  # all pairs at once would take rows² x columns floats
        differences = row_values - values
        differences[row] = np.nan
        if np.isnan(differences).all():
            continue
        # Newcombe's bounds, as in compute_newcombe_interval.
        lower = differences - np.hypot(row_values - corrected_lows[row], corrected_highs - values)
        upper = differences + np.hypot(highs[row] - row_values, values - lows)
        estimate, high = max(estimate, np.nanmax(differences)), max(high, np.nanmax(upper))
        lower[differences < 0] = -inf  # so that higher_row never has the lower value
        lower_row, column = divmod(int(np.nanargmax(lower)), values.shape[1])
        if lower[lower_row, column] > low:
            low, indices = lower[lower_row, column], (column, row, lower_row)
    return ColumnDifference(Estimate(float(estimate), max(float(low), 0.0), float(high)), *indices)


def estimate_max_ratio(proportions: Sequence[Proportion]) -> Estimate:
    """Return the largest of `proportions` divided by the smallest, with bounds."""
    return _estimate_pairwise_maximum(proportions, compute_ratio_interval, 1.0, ALPHA)


def estimate_max_relative_rate(rates: Sequence[RelativeRate]) -> Estimate:
    """Return the largest of the `rates` of all groups, with bounds. It is at least 1."""
    maximum = estimate_maximum(rates)
    return Estimate(*(max(x, 1.0) for x in (maximum.estimate, maximum.low, maximum.high)))


def estimate_min_ratio(proportions: Sequence[Proportion]) -> Estimate:
    """Return the smallest of `proportions` divided by the largest, with bounds."""
    ratio = estimate_max_ratio(proportions)
    return Estimate(*map(_compute_reciprocal, (ratio.estimate, ratio.high, ratio.low)))


def _estimate_pairwise_maximum(
    proportions: Sequence[Proportion],
    compare_pair: Callable[[Estimate, Estimate], Estimate],
    value_if_equal: float,
    alpha: float,
) -> Estimate:
    """Return the maximum of `compare_pair` over all pairs, corrected as in `estimate_maximum`."""
    pairs = list(permutations(_compute_intervals(proportions, alpha), 2))
    corrected_pairs = permutations(_compute_intervals(proportions, alpha / len(pairs)), 2)
    comparisons = [compare_pair(*pair) for pair in pairs]
    return Estimate(
        max(comparison.estimate for comparison in comparisons),
        max(value_if_equal, *(compare_pair(*pair).low for pair in corrected_pairs)),
        max(comparison.high for comparison in comparisons),
    )


def _compute_effective_sample_size[T: (float, Floats)](rate: T, variance: T, weight: T) -> T:
    """Return the number of independent trials for a jackknife's `variance` of `rate`.

    At a rate of 0 or 1 that variance is 0. So two pseudo-identities of this `weight` are added,
    one with only successes and one with only failures.
    """
    smoothed_variance = variance + weight**2 * (rate**2 + (1 - rate) ** 2)
    return (rate + weight) * (1 - rate + weight) / smoothed_variance


def _compute_wilson_bounds(
    value: Floats | float, sample_size: Floats | float, continuity_correction: bool, alpha: float
) -> tuple[Floats, Floats]:
    z2_over_n = NormalDist().inv_cdf(1 - alpha) ** 2 / sample_size
    correction = 0.5 / sample_size if continuity_correction else 0.0

    def compute_bound(sign: int) -> Floats:
        shifted = np.clip(value + sign * correction, 0.0, 1.0)
        half_width = np.sqrt(z2_over_n * shifted * (1 - shifted) + z2_over_n * z2_over_n / 4)
        return np.asarray((shifted + z2_over_n / 2 + sign * half_width) / (1 + z2_over_n))

    return np.clip(compute_bound(-1), 0.0, value), np.clip(compute_bound(1), value, 1.0)


def _compute_intervals(proportions: Sequence[Statistic], alpha: float) -> list[Estimate]:
    return [proportion.compute_interval(alpha) for proportion in proportions]


def _compute_reciprocal(value: float) -> float:
    return 1 / value if value else inf
