"""Paired confidence bounds on a metric's change, from summaries that describe no single person.

The identities are split into fixed blocks. A metric's sampling error is, to first order, the sum of
the identities' influences, so the variance of a change follows from the differences between the
blocks' sums before and after. This is the linearized delete-a-group jackknife.
"""

from math import hypot, sqrt
from statistics import NormalDist
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from pytest_leakage.results import Estimate
from pytest_leakage.stats.intervals import ALPHA
from pytest_leakage.stats.sample import FOLD_COUNT
from pytest_leakage.utils.arrays import Floats, Ints

BLOCK_COUNT = 10
MIN_IDENTITIES_PER_BLOCK = 5

type _Rate = Annotated[float, Meta(ge=0, le=1)]
_ONE_PER_BLOCK = Meta(min_length=BLOCK_COUNT, max_length=BLOCK_COUNT)


class RecordedEstimate(Struct, frozen=True, omit_defaults=True):
    """A metric as the baseline stores it. Field names are the file's keys.

    Attributes:
        low: Like `high`, a one-sided 95% bound. Format 1 stored none.
        blocks: The sum of the influences in each block. None if a block has too few identities.
        resolution: For a count of events, the change that one identity's events can cause.
    """

    estimate: _Rate
    low: _Rate | None = None
    high: _Rate | None = None
    blocks: Annotated[list[float], _ONE_PER_BLOCK] | None = None
    resolution: float = 0.0


class Checksums(Struct, frozen=True):
    """For each block, its number of vectors, and a randomly signed sum of their standard scores."""

    counts: Annotated[list[int], _ONE_PER_BLOCK]
    sums: Annotated[list[float], _ONE_PER_BLOCK]


class RecordedMetric(Struct, frozen=True, omit_defaults=True):
    """`checksums` are given for a metric that refitting alone can change."""

    overall: RecordedEstimate
    by_group: dict[str, RecordedEstimate]
    checksums: Checksums | None = None


def assign_blocks(ranks: Ints) -> Ints:
    """Return the block of each rank. Every block spans all folds, within which AUCs are centred."""
    return ranks // FOLD_COUNT % BLOCK_COUNT


def are_blocks_private(members: Ints) -> bool:
    """Return whether every block is large enough to store. `members` has each identity's block."""
    return bool(np.bincount(members, minlength=BLOCK_COUNT).min() >= MIN_IDENTITIES_PER_BLOCK)


def sum_blocks(influences: Floats, blocks: Ints, members: Ints) -> Floats | None:
    """Return the sum of `influences` in each of their `blocks`, or None if one is too small.

    `members` has the block of each identity that the metric describes.
    """
    if not are_blocks_private(members):
        return None
    return np.bincount(blocks, influences, minlength=BLOCK_COUNT)


def list_identity_blocks(blocks: Ints, identity_ids: Ints) -> Ints:
    """Return the block of each distinct identity, in the order of their ids."""
    return np.asarray(blocks[np.unique(identity_ids, return_index=True)[1]])


def record_estimate(
    estimate: Estimate, block_sums: Floats | None = None, resolution: float = 0.0
) -> RecordedEstimate:
    """Round to the stored precision, so that an unchanged metric has a change of exactly 0."""
    return RecordedEstimate(
        round_significant(estimate.estimate, 6),
        round_significant(estimate.low, 6),
        round_significant(estimate.high, 6),
        None if block_sums is None else [round_significant(x, 3) for x in block_sums.round(12)],
        0.0 if block_sums is None else round_significant(resolution, 2),
    )


def estimate_change(
    before: RecordedEstimate, after: RecordedEstimate, alpha: float = ALPHA
) -> Estimate:
    """Return `after` minus `before`, with one-sided bounds at level `alpha`.

    Without blocks the two are treated as independent, which gives wider bounds.
    """
    change = round(after.estimate - before.estimate, 12)
    if before.blocks and after.blocks:
        from scipy.special import stdtrit  # slow to import, and only a baseline needs it

        variance = BLOCK_COUNT * np.var(np.subtract(after.blocks, before.blocks), ddof=1)
        # A few events understate their own variance, so one is added in each direction.
        variance += 2 * max(before.resolution, after.resolution) ** 2
        lower_margin = upper_margin = float(stdtrit(BLOCK_COUNT - 1, 1 - alpha)) * sqrt(variance)
    else:  # Newcombe's method
        factor = NormalDist().inv_cdf(1 - alpha) / NormalDist().inv_cdf(1 - ALPHA)
        after_below, after_above = _get_margins(after) or (0, 0)
        before_below, before_above = _get_margins(before) or (after_below, after_above)
        lower_margin = factor * hypot(after_below, before_above)
        upper_margin = factor * hypot(after_above, before_below)
    return Estimate(change, max(change - lower_margin, -1.0), min(change + upper_margin, 1.0))


def _get_margins(value: RecordedEstimate) -> tuple[float, float] | None:
    if value.low is None or value.high is None:
        return None
    return value.estimate - value.low, value.high - value.estimate


def round_significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}") + 0.0  # adding 0.0 turns -0.0 into 0.0
