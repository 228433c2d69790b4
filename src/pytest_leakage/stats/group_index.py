"""One attribute of labelled items as arrays: each item's group, identity and duplicates."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any, Protocol

import msgspec
import numpy as np

from pytest_leakage.data.embeddings import Embeddings, get_kept_mask, revalidate_embeddings
from pytest_leakage.data.labels import Column, list_groups, resolve_attribute
from pytest_leakage.data.private_names import assign_aliases, find_private_labels
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.data.roles import find_references, read_roles
from pytest_leakage.errors import join_names
from pytest_leakage.stats.sample import FOLD_COUNT, Sample, assign_stratified_ranks
from pytest_leakage.utils.arrays import Bools, Ints, encode_labels
from pytest_leakage.utils.files import hash_json

ALL_ROWS = slice(None)
MAX_DUPLICATES = 10  # a vector shared by more items than this is a model's fallback value


class LabelledData(Protocol):
    """The attributes that `Embeddings` and `Predictions` have in common."""

    labels: dict[str, Column]
    identity: Column | None
    provenance: Provenance


class GroupIndex:
    """The items of `data` that have a label for `attribute`, sorted by key if they have keys.

    Attributes:
        group_labels: The groups as the data spells them. `groups` holds each item's index into
            them. A label may be a person's name, so messages and results use `group_names`.
        rows: Each item's row in `data`. Every other array is indexed like this one.
        kept_mask: Whether the pipeline kept each item.
        identified_mask: Whether each item has a value in the identity column.
        declared_identity_ids: The identity column as integers, unique where it is missing.
        digest: A hash of the items' keys, groups and identities.
    """

    def __init__(
        self, data: LabelledData, attribute: str | Sequence[str] | None, kept: Bools | None = None
    ) -> None:
        self.provenance, self.has_identity = data.provenance, data.identity is not None
        self._labels = data.labels
        self.attribute, column = resolve_attribute(data.labels, attribute)
        self.group_labels = list_groups(column)
        keys = data.provenance.item_keys
        keys = keys if keys and len(keys) == len(column) else None
        identity = data.identity or (None,) * len(column)
        rows = [row for row, group in enumerate(column) if group]
        if keys:
            rows.sort(key=lambda row: (keys[row], column[row], identity[row] or ""))
        self.rows: Ints = np.array(rows, dtype=np.intp)
        self.unlabelled_count = len(column) - len(rows)
        self.digest = hash_json([(keys and keys[row], column[row], identity[row]) for row in rows])

        group_ids = {name: group for group, name in enumerate(self.group_labels)}
        self.groups: Ints = np.array([group_ids[column[row] or ""] for row in rows], dtype=np.intp)
        self.kept_mask: Bools = np.ones(len(rows), dtype=bool) if kept is None else kept[self.rows]
        self.declared_identity_ids = _assign_ids([identity[row] for row in rows])
        self.identified_mask = np.array([identity[row] is not None for row in rows], dtype=bool)
        self._key_ids = _assign_ids([keys[row] if keys else None for row in rows])

    @cached_property
    def group_names(self) -> list[str]:
        """`group_labels`, with an alias for each that may be a person's name."""
        return assign_aliases(self.group_labels, self._private_labels)

    @cached_property
    def reference_mask(self) -> Bools | None:
        """Whether each item is a reference and not a probe. None without a role column."""
        roles = read_roles(self._labels)
        return None if roles is None else roles[self.rows]

    @cached_property
    def duplicate_ids(self) -> Ints:
        """An id per item, shared with its exact duplicates."""
        return self._key_ids

    @cached_property
    def identity_ids(self) -> Ints:
        """An id per item, shared by items that are linked by identity or as duplicates."""
        return find_connected_components(self.declared_identity_ids, self.duplicate_ids)

    @cached_property
    def measured_indices(self) -> Ints:
        """The indices of the kept items, without duplicates."""
        return self._deduplicate_rows(np.flatnonzero(self.kept_mask), self.duplicate_ids)

    @cached_property
    def identity_distinct_indices(self) -> Ints:
        """Like `measured_indices`, but equal vectors of two different identities both remain.

        Of an item that is listed in both roles, the reference remains.
        """
        duplicate_ids, is_identified = self.duplicate_ids, self.identified_mask
        rows: Ints = np.flatnonzero(self.kept_mask & is_identified)
        if (roles := find_references(self._labels)) is not None:
            rows = rows[np.argsort(~roles[self.rows[rows]], kind="stable")]
        rows = self._deduplicate_rows(rows, self._key_ids)
        combined_ids = duplicate_ids * len(self.groups) + self.declared_identity_ids
        rows = self._deduplicate_rows(rows, combined_ids)
        anonymous = self.measured_indices[~is_identified[self.measured_indices]]
        return np.union1d(rows, anonymous[~np.isin(duplicate_ids[anonymous], duplicate_ids[rows])])

    def count_items(self, rows: Bools | Ints | slice = ALL_ROWS) -> dict[str, int]:
        """Return the number of items in `rows`, by group name."""
        counts = np.bincount(self.groups[rows], minlength=len(self.group_names))
        return dict(zip(self.group_names, counts.tolist(), strict=True))

    def count_identities(self, mask: Bools | slice = ALL_ROWS) -> dict[str, int]:
        """Return the number of identities that have an item in `mask`, by group name."""
        rows = np.arange(len(self.groups))[mask]
        return self.count_items(self._deduplicate_rows(rows, self.identity_ids))

    def assign_ranks(self, seed: int) -> Ints:
        """Return each item's rank, for folds and blocks. No output of a model affects it."""
        identity_ids = find_connected_components(self.declared_identity_ids, self._key_ids)
        labels = Sample(np.empty((0, 0)), self.groups, identity_ids, len(self.group_names))
        return assign_stratified_ranks(labels, np.random.default_rng(seed))

    def describe_aliases(self) -> str:
        """Return the label behind each alias, for the terminal only. Empty if there is none."""
        by_reason: defaultdict[str, list[str]] = defaultdict(list)
        for label, name in zip(self.group_labels, self.group_names, strict=True):
            if label != name:
                by_reason[self._private_labels[label]].append(f"{name} is {label!r}")
        return "\n  ".join(
            f"in {self.attribute}, {join_names(entries)} (not named in reports: {reason})"
            for reason, entries in by_reason.items()
        )

    def restore_labels[Metrics](self, metrics: Metrics) -> Metrics:
        """Return the record `metrics` with labels for aliases, for a caller and not a report."""
        if self.group_names == self.group_labels:
            return metrics
        labels = dict(zip(self.group_names, self.group_labels, strict=True))

        def restore_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {restore_value(key): restore_value(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(restore_value, value))
            return labels.get(value, value)

        fields = msgspec.to_builtins(metrics, enc_hook=lambda scalar: scalar.item())
        return msgspec.convert(restore_value(fields), type(metrics))

    @cached_property
    def _private_labels(self) -> dict[str, str]:
        def count_ids(rows: Ints, ids: Ints) -> dict[str, int]:
            groups = self.groups[self._deduplicate_rows(rows, ids)]
            counts = np.bincount(groups, minlength=len(self.group_labels))
            return dict(zip(self.group_labels, counts.tolist(), strict=True))

        return find_private_labels(
            count_ids(np.arange(len(self.groups)), self.identity_ids),
            count_ids(np.flatnonzero(self.identified_mask), self.declared_identity_ids),
            self.provenance.source,
        )

    def _deduplicate_rows(self, rows: Ints, ids: Ints) -> Ints:
        """Return the first of `rows` for each combination of id and group."""
        first = np.unique((ids * len(self.group_labels) + self.groups)[rows], return_index=True)[1]
        return np.asarray(rows[np.sort(first)])


class EmbeddingGroupIndex(GroupIndex):
    """A `GroupIndex` of embeddings, in which items with equal vectors are also duplicates."""

    def __init__(self, embeddings: Embeddings, attribute: str | Sequence[str] | None) -> None:
        self.embeddings = embeddings = revalidate_embeddings(embeddings)
        super().__init__(embeddings, attribute, embeddings.kept)
        self._vector_rows = (np.cumsum(get_kept_mask(embeddings)) - 1)[self.rows]

    @cached_property
    def collision_mask(self) -> Bools:
        """Whether each item's vector is shared by more than `MAX_DUPLICATES` distinct items."""
        return np.asarray(
            self._count_items_per_vector(self._key_ids)[self._vector_ids] > MAX_DUPLICATES
        )

    @cached_property
    def duplicate_ids(self) -> Ints:
        """An id per item, shared with the items that have its key or its vector."""
        # Coarsely quantized vectors collide by chance, and then also across groups.
        shared_count = int((self._count_items_per_vector(self._key_ids) > 1).sum())
        is_coarse = (self._count_items_per_vector(self.groups) > 1).sum() >= max(
            5, 0.1 * shared_count
        )
        unique_ids = self._vector_ids.max(initial=0) + 1 + np.arange(len(self.groups))
        vector_ids = np.where(self.collision_mask | is_coarse, unique_ids, self._vector_ids)
        return find_connected_components(self._key_ids, vector_ids)

    @property
    def distinct_item_count(self) -> int:
        """The number of distinct keys among the kept items."""
        return len(np.unique(self._key_ids[self.kept_mask]))

    @cached_property
    def sample(self) -> Sample:
        """The sample of `measured_indices`."""
        return self.create_sample(self.measured_indices, self.identity_ids)

    def assign_sample_ranks(self, seed: int) -> Ints:
        """Return the ranks of `sample`, which stay the same when other items are rejected.

        If that would leave a group out of a fold, the measured items are ranked by themselves.
        """
        first_rows = np.unique(self.identity_ids, return_index=True)[1]
        ranks = self.assign_ranks(seed)[first_rows[self.identity_ids[self.measured_indices]]]
        cells = np.unique(self.sample.groups * FOLD_COUNT + ranks % FOLD_COUNT)
        if len(cells) == FOLD_COUNT * len(self.group_names):
            return ranks
        return assign_stratified_ranks(self.sample, np.random.default_rng(seed))

    def create_sample(self, rows: Ints, identity_ids: Ints) -> Sample:
        """Return the sample of the kept items `rows`. `identity_ids` covers all items."""
        vectors, groups = self.embeddings.vectors[self._vector_rows[rows]], self.groups[rows]
        return Sample(vectors, groups, encode_labels(identity_ids[rows]), len(self.group_names))

    @cached_property
    def _vector_ids(self) -> Ints:
        """An id per item, shared with the items that have an equal vector."""
        rows = (row + 0.0 for row in self.embeddings.vectors)  # adding 0.0 turns -0.0 into 0.0
        first_equal_rows = _assign_ids(blake2b(row, digest_size=16).digest() for row in rows)
        vector_ids = len(first_equal_rows) + np.arange(len(self.groups))
        vector_ids[self.kept_mask] = first_equal_rows[self._vector_rows[self.kept_mask]]
        return vector_ids

    def _count_items_per_vector(self, ids: Ints) -> Ints:
        """Return, by vector id, the number of distinct `ids` among the items with that vector."""
        id_count = ids.max(initial=0) + 1
        return np.bincount(np.unique(self._vector_ids * id_count + ids) // id_count)


def find_connected_components(*keys: Ints) -> Ints:
    """Return a component id per row, linking rows that share a value in any one of `keys`.

    Components are numbered in the order of their first rows. The folds depend on that.

    scipy's `connected_components` is no faster (8 ms against 6 ms for 70,000 rows), and importing
    it would add about 0.7 s to a cached run, which otherwise loads no scipy.
    """
    labels = np.arange(len(keys[0]))
    while True:
        previous_labels = labels
        for key in keys:
            min_labels = np.full(key.max(initial=0) + 1, len(labels))
            np.minimum.at(min_labels, key, labels)
            labels = min_labels[key]
        labels = labels[labels]
        if np.array_equal(labels, previous_labels):
            return encode_labels(labels)


def _assign_ids(values: Iterable[Hashable]) -> Ints:
    """Return the index of each value's first occurrence. A missing value gets its own index."""
    first_rows: dict[Hashable, int] = {}
    ids = [first_rows.setdefault(value, row) if value else row for row, value in enumerate(values)]
    return np.array(ids, dtype=np.intp)
