"""The fraction of each group's items that the pipeline kept, and of its pairs that it scored."""

import numpy as np

from pytest_leakage.results import KeepRates
from pytest_leakage.stats.changes import (
    RecordedEstimate,
    RecordedMetric,
    list_identity_blocks,
    record_estimate,
    sum_blocks,
)
from pytest_leakage.stats.intervals import (
    Proportion,
    compute_jackknife_changes,
    compute_kish_sample_size,
    compute_typical_weight,
    estimate_max_difference,
    estimate_minimum,
)
from pytest_leakage.utils.arrays import Bools, Ints


def measure_keep_rates(kept: Bools, groups: Ints, identities: Ints, names: list[str]) -> KeepRates:
    """Return the keep rates of the groups `names`, their largest difference and their minimum."""
    rates = compute_keep_proportions(kept, groups, identities)
    by_group = {name: rate.compute_interval() for name, rate in zip(names, rates, strict=True)}
    return KeepRates(by_group, estimate_max_difference(rates), estimate_minimum(rates))


def record_keep_rates(
    kept: Bools, groups: Ints, identities: Ints, names: list[str], blocks: Ints
) -> RecordedMetric:
    """Return the overall keep rate and each group's, for the baseline."""

    def record(mask: Bools) -> RecordedEstimate:
        rate = _compute_keep_proportion(kept[mask], identities[mask])
        members = list_identity_blocks(blocks[mask], identities[mask])
        sums = sum_blocks((kept[mask] - rate.value) / mask.sum(), blocks[mask], members)
        return record_estimate(rate.compute_interval(), sums, 1 / rate.effective_sample_size)

    by_group = {name: record(groups == group) for group, name in enumerate(names)}
    return RecordedMetric(record(groups >= 0), by_group)


def record_scored_fractions(
    scored_counts: Ints, pair_counts: Ints, groups: Ints, names: list[str], blocks: Ints
) -> RecordedMetric:
    """Return the fraction of pairs with a score, overall and by group, for the baseline.

    Each array has one entry per combination of identity and group.
    """

    def record_fraction(mask: Bools) -> RecordedEstimate:
        scored, pairs, total = scored_counts[mask], pair_counts[mask], int(pair_counts[mask].sum())
        fraction, weight = scored.sum() / total, compute_typical_weight(pairs / total)
        changes = compute_jackknife_changes(scored, pairs, fraction, total)
        interval = Proportion.from_jackknife(fraction, changes, weight).compute_interval()
        return record_estimate(interval, sum_blocks(-changes, blocks[mask], blocks[mask]), weight)

    has_pairs = np.asarray(pair_counts > 0)
    by_group = {name: record_fraction(has_pairs & (groups == x)) for x, name in enumerate(names)}
    return RecordedMetric(record_fraction(has_pairs), by_group)


def compute_keep_proportions(kept: Bools, groups: Ints, identities: Ints) -> list[Proportion]:
    """Return the keep rate of each group id from 0. One identity counts as one trial."""
    masks = (groups == group for group in range(groups.max() + 1))
    return [_compute_keep_proportion(kept[mask], identities[mask]) for mask in masks]


def _compute_keep_proportion(kept: Bools, identities: Ints) -> Proportion:
    sample_size = compute_kish_sample_size(identities)
    return Proportion(float(kept.mean()), sample_size, continuity_correction=True)
