"""The groups' score distributions: DET curves, and the threshold of a given false match rate."""

from collections.abc import Iterable, Sequence
from itertools import chain
from math import ceil

import numpy as np

from pytest_leakage.metrics.pairs import GroupPairs
from pytest_leakage.utils.arrays import Floats, Ints

DET_CURVE_POINTS = 60
EDGE_COUNT = 8000
MAX_SAMPLED_SCORES = 4_000_000
"""The most genuine scores of one group that are held in memory, to choose the bins."""


class ScoreHistograms:
    """Histograms whose bins run from the highest scores to the lowest.

    The bins' edges are quantiles of the genuine scores, so they suit scores on any scale.

    Attributes:
        genuine: A row per group.
        impostor: Likewise.
    """

    def __init__(self, groups: Sequence[GroupPairs]) -> None:
        self._groups = groups
        quantiles = [_select_quantiles(pairs, EDGE_COUNT // len(groups)) for pairs in groups]
        self._edges = np.unique(np.concatenate(quantiles))[::-1]
        self.genuine: Ints = np.stack(
            [
                self._count_scores(map(np.copy, x.iter_genuine_scores()), x.genuine_count)
                for x in groups
            ]
        )
        self.impostor: Ints = np.stack(
            [self._count_scores(x.iter_impostor_scores(), x.impostor_count) for x in groups]
        )

    def find_threshold(self, fmr: float) -> float:
        """Return the lowest score at which at most `fmr` of all impostor pairs match."""
        histogram = self.impostor.sum(axis=0)
        max_matches = int(fmr * histogram.sum() + 1e-6)
        bin_index = int(np.searchsorted(np.cumsum(histogram), max_matches, "right"))
        upper, lower = np.r_[np.inf, self._edges, -np.inf].astype(self._edges.dtype)[bin_index:][:2]
        count = max_matches - int(histogram[:bin_index].sum()) + 1
        highest = self._edges[:0]
        for scores in chain.from_iterable(x.iter_impostor_scores() for x in self._groups):
            highest = np.append(highest, scores[(scores >= lower) & (scores < upper)])
            if len(highest) > count:
                highest = np.partition(highest, -count)[-count:]
                lower = np.nextafter(highest[0], upper)
        cutoff = highest.min()  # the score of the closest impostor pair that must not match
        # A score that occurs, so that scores of few digits give a threshold of as few digits.
        blocks = chain([highest], *(x.iter_genuine_scores() for x in self._groups))
        threshold = min(scores[scores > cutoff].min(initial=np.inf) for scores in blocks)
        if not max_matches or threshold == np.inf:
            threshold = np.nextafter(cutoff, np.inf)
        return float(str(threshold))  # the float32 nearest to 0.3 is reported as 0.3

    def _count_scores(self, blocks: Iterable[Floats], total: int) -> Ints:
        counts_above = np.zeros(len(self._edges), np.int64)
        for scores in blocks:
            scores.sort()  # with SIMD, far faster than a binary search for each score
            counts_above += len(scores) - np.searchsorted(scores, self._edges)
        return np.diff(counts_above, prepend=0, append=total)


def compute_error_curves(genuine: Ints, impostor: Ints) -> tuple[Floats, Floats]:
    """Return the FMR and the FNMR with the threshold at the end of each histogram bin."""
    return np.cumsum(impostor) / impostor.sum(), 1 - np.cumsum(genuine) / genuine.sum()


def compute_det_curve(genuine: Ints, impostor: Ints) -> list[list[float]]:
    """Return (FMR, FNMR) points from two histograms, evenly spaced on logarithmic axes."""
    fmrs, fnmrs = compute_error_curves(np.r_[0, genuine], np.r_[0, impostor])
    min_fmr, min_fnmr = 1 / impostor.sum(), 1 / genuine.sum()
    positions = np.log(np.maximum(fmrs, min_fmr)) - np.log(np.maximum(fnmrs, min_fnmr))
    targets = np.linspace(positions[0], positions[-1], DET_CURVE_POINTS)
    indices = np.searchsorted(positions, targets, "right") - 1
    # Where both rates are under one pair's, the position stays the same. Keep that corner.
    indices = np.union1d(indices, np.argmax(fnmrs == 0))
    return [[float(f"{rates[index]:.4g}") for rates in (fmrs, fnmrs)] for index in indices]


def _select_quantiles(pairs: GroupPairs, count: int) -> Floats:
    """Return up to `count` genuine scores: evenly spaced by rank, and denser among the lowest."""
    step = ceil(pairs.genuine_count / MAX_SAMPLED_SCORES)
    scores = np.sort(np.concatenate([x[::step].copy() for x in pairs.iter_genuine_scores()]))
    ranks = [space(1, len(scores), count // 2) for space in (np.linspace, np.geomspace)]
    return scores[np.rint(np.concatenate(ranks)).astype(np.intp) - 1]
