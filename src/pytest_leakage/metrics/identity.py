"""How well vectors tell identities apart. A baseline uses it to recognize a broken model."""

from dataclasses import replace

import numpy as np

from pytest_leakage.metrics.verification import ErrorRates
from pytest_leakage.stats.changes import RecordedMetric, assign_blocks
from pytest_leakage.stats.group_index import EmbeddingGroupIndex
from pytest_leakage.stats.sample import FOLD_COUNT
from pytest_leakage.utils.arrays import encode_labels, rank_within_groups

AT_FMR = 0.01
MAX_ITEMS_PER_IDENTITY = 10
MAX_ITEMS_PER_GROUP = 2000  # the number of pairs is quadratic in it


def record_identity_fnmr(index: EmbeddingGroupIndex, seed: int) -> RecordedMetric | None:
    """Return the FNMR at `AT_FMR` on a fixed subset of the items, or None without enough pairs."""
    ranks, identity_ids = index.assign_ranks(seed), index.declared_identity_ids
    is_repeated = np.bincount(identity_ids)[identity_ids] > 1
    rows = np.flatnonzero(is_repeated & (rank_within_groups(identity_ids) < MAX_ITEMS_PER_IDENTITY))
    rows = rows[np.argsort(ranks[rows], kind="stable")]
    rows = rows[rank_within_groups(index.groups[rows]) < MAX_ITEMS_PER_GROUP]
    rows = np.intersect1d(rows, index.identity_distinct_indices)
    sample = index.create_sample(rows, identity_ids)
    groups = np.flatnonzero(sample.count_repeated_identities() >= FOLD_COUNT)
    if not len(groups):
        return None
    is_usable = np.isin(sample.groups, groups)
    sample = sample.select_rows(is_usable)
    sample = replace(sample, groups=encode_labels(sample.groups), group_count=len(groups))
    names, blocks = [index.group_names[g] for g in groups], assign_blocks(ranks[rows[is_usable]])
    return ErrorRates(sample, None, AT_FMR).record_metrics(names, blocks)["fnmr"]
