"""Draw seeded samples of images by group and identity, and estimate a mean from such a sample."""

from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np

from pytest_leakage.results import Estimate
from pytest_leakage.stats.group_index import GroupIndex
from pytest_leakage.stats.intervals import ALPHA, Proportion
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Floats, Ints, encode_labels, rank_within_groups

EXTREME_PSEUDO_COUNT = 2  # identities assumed at 0 or 1, since a sample can miss rare extremes
DESIGN_EFFECT = 2  # an image is also another's fill image, which at most doubles the variance


def shuffle_stratified(groups: Ints, identity_ids: Ints, rng: np.random.Generator) -> Ints:
    """Return a round-robin order over groups, with all of a group's identities before a repeat."""
    order = rng.permutation(len(groups))
    pair_ids = encode_labels(identity_ids[order] * (groups.max(initial=0) + 1) + groups[order])
    # One sort key per identity, so that its probability does not depend on its image count.
    sort_keys = rng.random(int(identity_ids.max(initial=0)) + 1)[identity_ids[order]]
    order = order[np.lexsort((sort_keys, rank_within_groups(pair_ids)))]
    return order[np.argsort(rank_within_groups(groups[order]), kind="stable")]


def select_rows_by_group(sample: Sample, max_count: int, rng: np.random.Generator) -> list[Ints]:
    """Return up to `max_count` rows per group, each of a different identity."""
    order = shuffle_stratified(sample.groups, sample.identity_ids, rng)
    group_rows = [order[sample.groups[order] == group] for group in range(sample.group_count)]
    return [rows[: min(max_count, len(set(sample.identity_ids[rows])))] for rows in group_rows]


def select_images(
    index: GroupIndex, keys: Sequence[str], max_count: int, rng: np.random.Generator
) -> dict[str, tuple[str, int]]:
    """Return the group name and identity id of up to `max_count` labelled images, by content key.

    The selection does not depend on the row order, or on duplicate rows.
    """
    rows = np.sort(np.unique(index.duplicate_ids, return_index=True)[1])
    rows = rows[shuffle_stratified(index.groups[rows], index.identity_ids[rows], rng)[:max_count]]
    return {
        keys[index.rows[row]]: (index.group_names[index.groups[row]], int(index.identity_ids[row]))
        for row in rows
    }


def select_fill_images(
    top_classes: Sequence[int], identity_ids: Sequence[int], rng: np.random.Generator
) -> Iterator[int]:
    """Yield the index of each image's fill image: of another class and identity, if there is one.

    A uniform color may be out of distribution, and an image of the same class may have the same
    predictive background. The least used candidate is preferred, to limit any image's influence.
    """
    classes, identities = np.array(top_classes), np.array(identity_ids)
    image_count = len(classes)
    use_counts = np.zeros(image_count)
    for top_class, identity_id in zip(classes, identities, strict=True):
        penalties = (2 * (classes == top_class) + (identities == identity_id)) * (image_count + 1)
        fill_index = int(np.argmin(penalties + use_counts + rng.random(image_count)))
        use_counts[fill_index] += 1
        yield fill_index


def estimate_mean(values: Floats, identity_ids: Ints) -> Proportion | None:
    """Estimate the mean over identities of `values` in [0, 1], or return None if all are NaN.

    NaN marks a missing value. It is excluded from the point estimate, but the confidence bounds
    hold even if all missing values are 0, or all are 1.
    """
    is_known = ~np.isnan(values)
    if not is_known.any():
        return None
    mean = float(_average_by_identity(values[is_known], identity_ids[is_known]).mean())
    low = _compute_interval(np.nan_to_num(values, nan=0), identity_ids, extreme=0).low
    high = _compute_interval(np.nan_to_num(values, nan=1), identity_ids, extreme=1).high
    # The largest sample size whose Wilson interval contains both bounds.
    z = NormalDist().inv_cdf(1 - ALPHA)
    bounds = [bound for bound in (low, high) if abs(bound - mean) > 1e-9]
    size = min(z**2 * max(bound * (1 - bound), 1e-9) / (bound - mean) ** 2 for bound in bounds)
    return Proportion(mean, size)


def _average_by_identity(values: Floats, identity_ids: Ints) -> Floats:
    identity_ids = encode_labels(identity_ids)
    return np.asarray(np.bincount(identity_ids, values) / np.bincount(identity_ids))


def _compute_interval(values: Floats, identity_ids: Ints, extreme: float) -> Estimate:
    """Return a Wilson interval scaled to the sample variance, with pseudo-counts at `extreme`."""
    identity_means = _average_by_identity(values, identity_ids)
    identity_count, mean = len(identity_means), float(identity_means.mean())
    sum_of_squares = DESIGN_EFFECT * np.square(identity_means - mean).sum()
    sum_of_squares += EXTREME_PSEUDO_COUNT * (extreme - mean) ** 2
    size = mean * (1 - mean) * identity_count**2 / max(float(sum_of_squares), 1e-12)
    size = max(size, identity_count / DESIGN_EFFECT)
    return Proportion(mean, size, continuity_correction=True).compute_interval()
