"""A group's true positive rate (TPR) at a fixed false positive rate, from cross-fitted scores."""

from dataclasses import dataclass
from math import hypot

import numpy as np

from pytest_leakage.results import Estimate
from pytest_leakage.stats.intervals import ALPHA, Proportion, compute_kish_sample_size
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class TruePositiveRate:
    """One point of an ROC curve. Its interval includes the uncertainty of the threshold.

    Attributes:
        min_fprs: For each positive, the false positive rate (FPR) from which it may be detected.
        max_fprs: The FPR from which it always is. The range spans its ties and one more negative.
        fpr: The requested FPR, with the effective number of negatives.
        positive_count: The effective number of positives.
    """

    min_fprs: Floats
    max_fprs: Floats
    fpr: Proportion
    positive_count: float

    @property
    def value(self) -> float:
        return self._compute_tpr(self.fpr.value)

    def compute_interval(self, alpha: float = ALPHA) -> Estimate:
        """Return one-sided bounds, from the margins of the positives and of the threshold."""
        value, fpr = self.value, self.fpr.compute_interval(alpha)
        tpr = Proportion(value, self.positive_count, continuity_correction=True)
        bounds = tpr.compute_interval(alpha)
        low = value - hypot(value - bounds.low, value - self._compute_tpr(fpr.low))
        high = value + hypot(bounds.high - value, self._compute_tpr(fpr.high) - value)
        return Estimate(value, max(low, 0.0), min(high, 1.0))

    def _compute_tpr(self, fpr: float) -> float:
        """Interpolate linearly, so that uninformative scores have an expected TPR of `fpr`."""
        return float(np.clip((fpr - self.min_fprs) / (self.max_fprs - self.min_fprs), 0, 1).mean())


def compute_cross_fitted_tprs(
    scores: Floats, sample: Sample, folds: Ints, fpr: float
) -> list[TruePositiveRate]:
    """Return each group's one-vs-rest TPR at `fpr`.

    One fold has too few negatives to resolve a low `fpr`, so the folds are pooled, after each is
    standardized by its own negatives.
    """
    rates = []
    for group in range(sample.group_count):
        is_member, column = sample.groups == group, scores[:, group].astype(np.float64)
        for fold in np.unique(folds):
            in_fold = folds == fold
            if len(reference := column[in_fold & ~is_member]):
                column[in_fold] = (column[in_fold] - reference.mean()) / (reference.std() or 1)
        positives, negatives = column[is_member], np.sort(column[~is_member])
        rank_count = len(negatives) + 1
        min_ranks = len(negatives) - np.searchsorted(negatives, positives, "right")
        max_ranks = rank_count - np.searchsorted(negatives, positives, "left")
        positive_count, negative_count = (
            compute_kish_sample_size(sample.identity_ids[mask]) for mask in (is_member, ~is_member)
        )
        fpr_proportion = Proportion(fpr, negative_count, continuity_correction=True)
        rates.append(
            TruePositiveRate(
                min_ranks / rank_count, max_ranks / rank_count, fpr_proportion, positive_count
            )
        )
    return rates
