"""The error rates of 1:N search, by the probe's group, in one gallery that holds all groups.

The false positive identification rate (FPIR) is the fraction of non-mated searches that return any
identity. The false negative identification rate (FNIR) is the fraction of mated searches that do
not return the probe's identity at rank 1.
"""

from collections.abc import Sequence
from copy import replace

import numpy as np

from pytest_leakage.metrics.comparators import COSINE, Comparator
from pytest_leakage.metrics.gallery_search import NO_REFERENCE, Searches, SearchItems
from pytest_leakage.metrics.score_histograms import compute_det_curve
from pytest_leakage.metrics.verification import add_variance, compute_fnmr_shift
from pytest_leakage.results import Estimate, IdentificationParity, SearchRates
from pytest_leakage.stats import intervals
from pytest_leakage.stats.intervals import Proportion
from pytest_leakage.utils.arrays import Bools, Floats, Ints


class SearchErrorRates:
    """The error rates at one threshold.

    Args:
        searches: The best candidates of every probe.
        threshold: In the comparator's unit, or None if `at_fpir` is given.
        at_fpir: The overall FPIR that determines the threshold, or None if `threshold` is given.
        comparator: How `searches` were scored.
    """

    def __init__(
        self,
        searches: Searches,
        threshold: float | None,
        at_fpir: float | None,
        comparator: Comparator = COSINE,
    ) -> None:
        if threshold is None:
            assert at_fpir is not None
            threshold = comparator.convert_threshold(searches.find_threshold(at_fpir))
        self.searches, self._comparator = searches, comparator
        self._threshold, self._at_fpir = threshold, at_fpir
        items, similarity = searches.items, comparator.convert_threshold(threshold)
        self.is_false_positive = searches.find_false_positives(similarity)
        self.is_false_negative = searches.find_false_negatives(similarity)
        # Each list has an entry per group, and then one for all groups.
        masks = [items.probes.groups == group for group in range(items.probes.group_count)]
        self._masks = masks = [*masks, np.ones(len(items.probes), dtype=bool)]
        causes = np.where(self.is_false_positive, searches.non_mates.indices, NO_REFERENCE)
        self._fpirs = [_estimate_rate(items, x, self.is_false_positive, causes) for x in masks]
        is_outranked = self.is_false_negative & (searches.mates.scores >= similarity)
        causes = np.where(is_outranked, searches.non_mates.indices, NO_REFERENCE)
        self._fnirs = [
            _estimate_rate(items, x & items.is_mated, self.is_false_negative, causes) for x in masks
        ]
        if at_fpir is not None and self._fpirs[-1].value:  # the threshold is itself an estimate
            for index, mask in enumerate(masks):
                shift = compute_fnmr_shift(self._fpirs[-1], *self._count_scores(mask, masks[-1]))
                self._fnirs[index] = add_variance(self._fnirs[index], shift)

    def estimate_metric(self, metric: str, factors: Floats | None = None) -> Estimate:
        """Return "fpir", "fnir", "fpir_ratio" or "overall_fpir".

        With `factors`, return what is expected if each group's probes grow by its factor.
        """
        rates = self._fnirs if metric == "fnir" else self._fpirs
        if factors is not None:
            factors = np.append(factors, factors[self.searches.items.probes.groups].mean())
            rates = [
                replace(rate, effective_sample_size=rate.effective_sample_size * factor)
                for rate, factor in zip(rates, factors.tolist(), strict=True)
            ]
        if metric == "overall_fpir":
            return rates[-1].compute_interval()
        if metric == "fpir_ratio":
            return intervals.estimate_max_ratio(rates[:-1])
        return intervals.estimate_maximum(rates[:-1])

    def summarize_parity(self, names: Sequence[str]) -> IdentificationParity:
        """Return the rates and their disparity. `names` are the group names, by group id."""
        items = self.searches.items
        references = items.references
        return IdentificationParity(
            threshold=self._threshold,
            at_fpir=self._at_fpir,
            comparator=self._comparator.name,
            score_name=self._comparator.score_name,
            gallery_size=len(np.unique(references.identity_ids)),
            references=len(references),
            fpir=self.estimate_metric("fpir"),
            fnir=self.estimate_metric("fnir"),
            fpir_ratio=self.estimate_metric("fpir_ratio"),
            overall_fpir=self.estimate_metric("overall_fpir"),
            overall_fnir=self._fnirs[-1].compute_interval(),
            by_group={
                name: SearchRates(
                    fpir=self._fpirs[group].compute_interval(),
                    fnir=self._fnirs[group].compute_interval(),
                    enrolled=len(np.unique(references.identity_ids[references.groups == group])),
                    non_mated_searches=int(mask.sum()),
                    false_positives=int(self.is_false_positive[mask].sum()),
                    mated_searches=int(items.is_mated[mask].sum()),
                    false_negatives=int(self.is_false_negative[mask].sum()),
                    det=self._compute_det_curve(mask),
                )
                for group, (name, mask) in enumerate(zip(names, self._masks[:-1], strict=True))
            },
        )

    def _compute_det_curve(self, mask: Bools) -> list[list[float]]:
        mated, non_mated = self._count_scores(mask, mask)
        min_fnir = float(f"{mated[-1] / mated.sum():.4g}")  # no threshold finds an outranked mate
        return [[fpir, max(fnir, min_fnir)] for fpir, fnir in compute_det_curve(mated, non_mated)]

    def _count_scores(self, mated_mask: Bools, non_mated_mask: Bools) -> tuple[Ints, Ints]:
        """Return histograms of mated and of non-mated searches, from the highest score to -inf."""
        searches = self.searches
        mated = searches.identifying_scores[mated_mask & searches.items.is_mated]
        non_mated = searches.non_mates.scores[non_mated_mask]
        edges = np.unique(np.concatenate([-mated, -non_mated, [np.inf]]))
        counts = (np.searchsorted(edges, -scores) for scores in (mated, non_mated))
        mated_counts, non_mated_counts = (np.bincount(x, minlength=len(edges)) for x in counts)
        return mated_counts, non_mated_counts


def _estimate_rate(items: SearchItems, mask: Bools, is_error: Bools, causes: Ints) -> Proportion:
    """Return the error rate of the probes in `mask`, with both probes and gallery as a sample.

    An identity affects the rate through its own probes, and as the reference that `causes` other
    probes' errors. Two similar people cause each other's, so leaving one out must remove both.
    """
    probes, references = items.probes, items.references
    id_count = 1 + max(probes.identity_ids[-1], references.identity_ids[-1])
    probe_ids, groups, is_error = probes.identity_ids[mask], probes.groups[mask], is_error[mask]
    search_counts = np.bincount(probe_ids, minlength=id_count)
    # Group sizes are fixed by design, so both effects are centered within groups.
    probe_effects = np.bincount(probe_ids, _center_by_group(is_error, groups), minlength=id_count)
    probe_effects /= np.maximum(len(probe_ids) - search_counts, 1)

    has_cause = causes[mask] != NO_REFERENCE
    cause_ids = references.identity_ids[causes[mask][has_cause]]
    enrolled_ids, first_references = np.unique(references.identity_ids, return_index=True)
    caused_counts = np.bincount(cause_ids, minlength=id_count)[enrolled_ids]
    effects = probe_effects.copy()
    effects[enrolled_ids] += _center_by_group(
        caused_counts / len(probe_ids), references.groups[first_references]
    )
    # The sum over identities counts the errors between two of them twice.
    low_ids, high_ids = np.sort([probe_ids[has_cause], cause_ids], axis=0)
    pair_effects = np.unique(low_ids * id_count + high_ids, return_counts=True)[1] / len(probe_ids)
    variance = max(effects @ effects - pair_effects @ pair_effects, probe_effects @ probe_effects)
    weight = intervals.compute_typical_weight(search_counts / len(probe_ids))
    return Proportion.from_jackknife(is_error.mean(), np.sqrt([variance]), weight)


def _center_by_group(values: Floats | Bools, groups: Ints) -> Floats:
    means = np.bincount(groups, values) / np.maximum(np.bincount(groups), 1)
    return np.asarray(values - means[groups])
