"""One attribute of listed pairs as arrays. Its items are pairs, not images."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytest_leakage.data.labels import (
    Attribute,
    find_attribute_names,
    list_groups,
    resolve_attribute,
)
from pytest_leakage.data.pair_scores import PairScores
from pytest_leakage.data.private_names import find_private_labels
from pytest_leakage.errors import UsageError
from pytest_leakage.stats.group_index import ALL_ROWS, GroupIndex, find_connected_components
from pytest_leakage.stats.sample import FOLD_COUNT, Sample, assign_stratified_ranks
from pytest_leakage.utils.arrays import Bools, Ints, encode_labels
from pytest_leakage.utils.files import hash_bytes, hash_json

HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class LabelLoss(NamedTuple):
    """A label that only one side has in `lost_count` of its `genuine_count` genuine pairs."""

    attribute: str
    lost_count: int
    genuine_count: int
    pair_number: int


class PairIndex(GroupIndex):
    """The pairs that have a label for `attribute`. `kept_mask` marks those that have a score.

    Args:
        duplicate_ids: By file, an id that it shares with its exact duplicates, if they are known.
            Each is less than twice the number of files.

    Attributes:
        label_loss: Set if a label loses most of its genuine pairs because their sides disagree.
        pair_identity_ids: Of shape (2, pairs), as in `PairSample`. Without an identity, images
            that genuine pairs link are one person, and a pair without files is one on its own.
        identified_mask: Whether the identity of both of a pair's images is known.
    """

    def __init__(
        self,
        pairs: PairScores,
        attribute: Attribute | None,
        kept: Bools,
        duplicate_ids: Ints | None = None,
    ) -> None:
        self.provenance, self.has_identity = pairs.provenance, pairs.identity is not None
        self.attribute, column = resolve_attribute(pairs.labels, attribute)
        self.group_labels = list_groups(column)
        group_ids = {None: -1} | {name: group for group, name in enumerate(self.group_labels)}
        groups = np.fromiter(map(group_ids.__getitem__, column), np.intp, len(column))
        attribute_names = find_attribute_names(pairs.labels, attribute)
        losses = (_find_label_loss(pairs, x) for x in attribute_names if x in pairs.side_labels)
        self.label_loss = next(filter(None, losses), None)
        if not pairs.side_labels.keys() >= set(attribute_names):
            groups[_find_cross_group_pairs(pairs, groups)] = -1
        self.rows = rows = np.flatnonzero(groups >= 0)
        self.groups, self.unlabelled_count = groups[rows], len(groups) - len(rows)
        self.kept_mask, self.is_genuine = kept[rows], pairs.is_genuine[rows]
        missing = np.full((2, len(rows)), -1)
        self._declared_ids = ids = pairs.identity.codes[:, rows] if pairs.identity else missing
        self._validate_identities()
        ids = np.where(self.is_genuine, ids.max(axis=0), ids)
        self.identified_mask = (ids >= 0).all(axis=0)
        files = pairs.files.codes[:, rows] if pairs.files else missing
        # File names such as 1.jpg may repeat between people.
        offsets = (ids + 1) * 2 * (len(pairs.files.names) if pairs.files else 0)
        self._file_ids: Ints = np.where(files < 0, -1, offsets + files)
        self.image_ids = self._file_ids if duplicate_ids is None else offsets + duplicate_ids[files]
        if not self.identified_mask.all():
            ids = np.where(ids < 0, ids.max(initial=0) + 1 + self._link_images(), ids)
        self.pair_identity_ids: Ints = encode_labels(ids)
        row_hashes = np.zeros(len(rows), "<u8")  # sorted below, to ignore the order of the rows
        for column_codes in (self.groups, self.is_genuine, *self._declared_ids, *files):
            row_hashes = (row_hashes + column_codes.astype("<u8")) * np.uint64(HASH_MULTIPLIER)
        names = [self.group_labels, *(x and x.names for x in (pairs.identity, pairs.files))]
        self.digest = hash_json(hash_bytes(np.sort(row_hashes)), names)

    def count_identities(self, mask: Bools | slice = ALL_ROWS) -> dict[str, int]:
        """Return the number of identities that are in a pair of `mask`, by group name."""
        counts = self._count_distinct(self.pair_identity_ids[:, mask], self.groups[mask])
        return dict(zip(self.group_names, counts, strict=True))

    def assign_ranks(self, seed: int) -> Ints:
        """Return each identity's rank, for blocks. No score affects it."""
        ids = np.unique(self.pair_identity_ids * len(self.group_labels) + self.groups)
        ids, groups = np.divmod(ids, len(self.group_labels))
        labels = Sample(np.empty((0, 0)), groups, ids, len(self.group_labels))
        ranks = assign_stratified_ranks(labels, np.random.default_rng(seed))
        return ranks[np.unique(ids, return_index=True)[1]]

    @cached_property
    def _private_labels(self) -> dict[str, str]:
        counts = (
            dict(zip(self.group_labels, self._count_distinct(ids, self.groups), strict=True))
            for ids in (self.pair_identity_ids, self._declared_ids)
        )
        return find_private_labels(next(counts), next(counts), self.provenance.source)

    def _count_distinct(self, ids: Ints, groups: Ints) -> list[int]:
        """Return the number of distinct `ids` in each group, without the missing ones."""
        group_count = len(self.group_labels)
        # With return_counts numpy sorts, which is ten times as fast here as its hash table.
        cells, _ = np.unique((ids * group_count + groups)[ids >= 0], return_counts=True)
        return list(map(int, np.bincount(cells % max(group_count, 1), minlength=group_count)))

    def _link_images(self) -> Ints:
        """Return an id for each side of each pair, shared by those known to be one person."""
        pair_count = len(self.rows)
        pair_ids = np.arange(pair_count)
        images = np.where(self._file_ids < 0, -1 - pair_ids, self._file_ids)
        links = np.stack([pair_ids, pair_ids + pair_count * ~self.is_genuine])
        return find_connected_components(encode_labels(images.ravel()), links.ravel()).reshape(
            2, -1
        )

    def _validate_identities(self) -> None:
        first, second = self._declared_ids
        is_wrong = (first >= 0) & (second >= 0) & ((first == second) != self.is_genuine)
        if is_wrong.any():
            raise UsageError(
                f"is_genuine contradicts identity in {is_wrong.sum():,} of {len(first):,} pairs "
                f"(the first is pair {self.rows[is_wrong][0] + 1:,}). A pair is genuine if and "
                "only if its two identities are equal. Check their spelling, and that 1 means "
                "the same person."
            )


def _find_label_loss(pairs: PairScores, attribute: str) -> LabelLoss | None:
    """A few stray values are ignored: they have too few pairs to be a group."""
    codes, names = pairs.side_labels[attribute]
    is_lost = pairs.is_genuine & (codes[0] != codes[1])
    lost_counts, kept_counts = (
        np.bincount(values[values >= 0], minlength=len(names))
        for values in (codes[:, is_lost], codes[0, pairs.is_genuine & ~is_lost])
    )
    is_mostly_lost = (lost_counts > kept_counts) & (lost_counts >= FOLD_COUNT)
    if not is_mostly_lost.any():
        return None
    code = np.argmax(lost_counts * is_mostly_lost)
    first_row = int(np.argmax(is_lost & (codes == code).any(axis=0)))
    lost_count = int(lost_counts[code])
    return LabelLoss(attribute, lost_count, lost_count + int(kept_counts[code]), first_row + 1)


def _find_cross_group_pairs(pairs: PairScores, groups: Ints) -> Bools:
    """Mark each impostor pair with a person who has genuine pairs, but none in the pair's group.

    A side with no identity is looked up by its file. `groups` is -1 for a pair with no label.
    """
    is_cross_group, is_unresolved = np.zeros(len(groups), bool), np.ones((2, len(groups)), bool)
    for codes, _ in filter(None, (pairs.identity, pairs.files)):
        cells = codes * (groups.max() + 2) + groups + 1
        is_genuine = pairs.is_genuine & (codes >= 0)
        is_known = np.isin(codes, codes[is_genuine])
        is_foreign = is_unresolved & is_known & ~np.isin(cells, cells[is_genuine])
        is_cross_group |= is_foreign.any(axis=0) & (codes[0] != codes[1])
        is_unresolved &= codes < 0
    return is_cross_group & ~pairs.is_genuine
