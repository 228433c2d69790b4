"""Labelled vectors, and their assignment to folds by identity."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pytest_leakage.utils.arrays import Bools, Floats, Ints, encode_labels, rank_within_groups

FOLD_COUNT = 5


@dataclass(frozen=True)
class Sample:
    """Vectors, with a group from 0 to `group_count - 1` and an identity id for each.

    `is_reference` divides a matcher's rows into references and probes, if they have roles.
    """

    vectors: Floats
    groups: Ints
    identity_ids: Ints
    group_count: int
    is_reference: Bools | None = None

    def __len__(self) -> int:
        return len(self.groups)

    def select_rows(self, rows: Ints | Bools) -> Sample:
        """Return the subset `rows`, given as indices or as a mask."""
        vectors, groups = self.vectors[rows], self.groups[rows]
        roles = None if self.is_reference is None else self.is_reference[rows]
        return Sample(vectors, groups, self.identity_ids[rows], self.group_count, roles)

    def count_repeated_identities(self) -> Ints:
        """Return, for each group, the number of identities that have a genuine pair in it."""
        cells, sizes = np.unique(self.cell_ids, return_counts=True)
        cells = cells[sizes > 1]
        if (roles := self.is_reference) is not None:
            cells = np.intersect1d(self.cell_ids[roles], self.cell_ids[~roles])
        return np.bincount(cells % self.group_count, minlength=self.group_count)

    @property
    def cell_ids(self) -> Ints:
        """An id per row for its combination of identity and group."""
        return self.identity_ids * self.group_count + self.groups

    @cached_property
    def one_hot_groups(self) -> Floats:
        return np.eye(self.group_count, dtype=np.float32)[self.groups]

    @cached_property
    def group_sizes(self) -> Ints:
        return np.bincount(self.groups, minlength=self.group_count)

    @cached_property
    def balancing_weights(self) -> Floats:
        """Row weights with mean 1 and the same total in every group."""
        weights = 1 / self.group_sizes[self.groups]
        return np.asarray(weights / weights.mean(), dtype=np.float32)


def assign_stratified_ranks(sample: Sample, rng: np.random.Generator) -> Ints:
    """Shuffle the identities within each group, and return the rank of each row's identity.

    `ranks % k` splits the identities into k stratified folds. The ranks do not depend on the
    vectors, so two models on one probe set get the same folds.
    """
    identity_ids = encode_labels(sample.identity_ids)
    # An identity in several groups, such as two age bands, is ranked in the smallest of them.
    order = np.argsort(sample.group_sizes[sample.groups], kind="stable")
    first_rows = order[np.unique(identity_ids[order], return_index=True)[1]]
    shuffled = rng.permutation(len(first_rows))
    ranks = np.empty(len(first_rows), dtype=np.intp)
    ranks[shuffled] = rank_within_groups(sample.groups[first_rows][shuffled])
    return ranks[identity_ids]
