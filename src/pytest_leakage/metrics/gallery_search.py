"""Divide items into a gallery and probes, and search the gallery for every probe."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from pytest_leakage.data.labels import find_role_column
from pytest_leakage.metrics.comparators import Comparator
from pytest_leakage.stats.group_index import EmbeddingGroupIndex
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Bools, Floats, Ints, rank_within_groups

BLOCK_SIZE = 512
"""References and probes per block. A block of scores fits in a core's cache."""
THRESHOLD_MARGIN = 1e-6
"""Above float32 rounding, so that a float64 matcher makes the same decisions at the threshold."""
NO_REFERENCE = -1


@dataclass(frozen=True)
class SearchItems:
    """The references and the probes, each sorted by identity, with common identity ids.

    A reference with no label has the group `group_count`. The rows are those of the embeddings.
    """

    references: Sample
    probes: Sample
    reference_rows: Ints
    probe_rows: Ints

    @cached_property
    def is_mated(self) -> Bools:
        """Whether each probe's identity is in the gallery."""
        return np.isin(self.probes.identity_ids, self.references.identity_ids)

    def count_identities(self, mask: Bools | slice) -> Ints:
        """Return, for each group, the number of identities among the probes in `mask`."""
        group_count = self.probes.group_count
        cells = np.unique(self.probes.cell_ids[mask])
        return np.bincount(cells % group_count, minlength=group_count)


@dataclass(frozen=True)
class Candidates:
    """For each probe, one reference's index and score. `NO_REFERENCE` and -inf if it has none."""

    indices: Ints
    scores: Floats

    @classmethod
    def create_empty(cls, probe_count: int) -> Self:
        return cls(np.full(probe_count, NO_REFERENCE), np.full(probe_count, -np.inf))

    def update_best(self, block: Floats, first_reference: int, first_probe: int) -> None:
        """Replace each candidate that a row of `block`, of shape (references, probes), beats."""
        best_scores = block.max(axis=0)  # argmax along this axis is 10x slower, and rarely needed
        columns = np.flatnonzero(best_scores > self.scores[first_probe:][: block.shape[1]])
        self.scores[first_probe + columns] = best_scores[columns]
        self.indices[first_probe + columns] = first_reference + block[:, columns].argmax(axis=0)


@dataclass(frozen=True)
class Searches:
    """Each probe's best reference of its own identity (`mates`), and of any other identity."""

    items: SearchItems
    mates: Candidates
    non_mates: Candidates

    @cached_property
    def identifying_scores(self) -> Floats:
        """The mate's score at rank 1, else -inf. With ties at rank 1, a constant would identify."""
        return np.where(self.mates.scores > self.non_mates.scores, self.mates.scores, -np.inf)

    def find_false_positives(self, threshold: float) -> Bools:
        """Return whether each probe matches a gallery that omits its own identity."""
        return self.non_mates.scores >= threshold

    def find_false_negatives(self, threshold: float) -> Bools:
        """Return whether each probe has a mate that is under `threshold` or not alone at rank 1."""
        return self.items.is_mated & (self.identifying_scores < threshold)

    def find_threshold(self, fpir: float) -> float:
        """Return the lowest threshold at which at most `fpir` of the non-mated searches match."""
        scores = self.non_mates.scores
        highest_rejected = np.sort(scores)[::-1][int(fpir * len(scores) + 1e-6)]
        all_scores = np.concatenate([scores, self.mates.scores])
        gap = all_scores[all_scores > highest_rejected].min(initial=np.inf) - highest_rejected
        margin = THRESHOLD_MARGIN * max(abs(highest_rejected), 1)
        threshold = highest_rejected + min(margin, gap / 2)
        return float(max(threshold, np.nextafter(highest_rejected, np.inf)))


def split_items(index: EmbeddingGroupIndex) -> SearchItems:
    """Split the distinct kept items by role. Without roles, each identity's first is enrolled.

    An item with no label is never a probe. It still enlarges the gallery, and so raises the FPIR.
    """
    group_count, groups = len(index.group_names), np.full(len(index.embeddings), -1)
    groups[index.rows] = index.groups
    groups[groups < 0] = group_count
    if index.unlabelled_count:
        embeddings, labels = copy(index.embeddings), index.embeddings.labels
        # An index omits items with no label, so they get the first group's.
        embeddings.labels = {"group": tuple(f"group {x % group_count}" for x in groups)}
        if role_column := find_role_column(labels):
            embeddings.labels[role_column] = labels[role_column]
        index = EmbeddingGroupIndex(embeddings, "group")
    groups, identity_ids = groups[index.rows], index.declared_identity_ids
    # As in verification, equal vectors do not merge two identities: they are a false positive.
    indices = index.identity_distinct_indices
    indices = indices[np.argsort(identity_ids[indices], kind="stable")]
    if index.reference_mask is None:
        is_reference = rank_within_groups(identity_ids[indices]) == 0
    else:
        is_reference = index.reference_mask[indices]
    # One image that is listed in two groups must not be its own mate.
    image_ids = (index.duplicate_ids * len(groups) + identity_ids)[indices]
    is_probe = ~np.isin(image_ids, image_ids[is_reference]) & (groups[indices] < group_count)
    sample = index.create_sample(indices, identity_ids)
    sample = Sample(sample.vectors, groups[indices], sample.identity_ids, group_count)
    rows = index.rows[indices]
    return SearchItems(
        sample.select_rows(is_reference),
        sample.select_rows(is_probe),
        rows[is_reference],
        rows[is_probe],
    )


def search_gallery(items: SearchItems, comparator: Comparator) -> Searches:
    """Score every probe against every reference, in blocks, and keep only the best candidates."""
    references, probes = items.references, items.probes
    compute_scores = comparator.create_scorer(np.concatenate([references.vectors, probes.vectors]))
    mates, non_mates = (Candidates.create_empty(len(probes)) for _ in range(2))
    starts = (range(0, len(sample), BLOCK_SIZE) for sample in (probes, references))
    for first_probe, first_reference in product(*starts):
        probe_ids = probes.identity_ids[first_probe:][:BLOCK_SIZE]
        reference_ids = references.identity_ids[first_reference:][:BLOCK_SIZE]
        probe_offset = len(references) + first_probe
        block = compute_scores(
            slice(first_reference, first_reference + len(reference_ids)),
            slice(probe_offset, probe_offset + len(probe_ids)),
        )
        if reference_ids[0] <= probe_ids[-1] and probe_ids[0] <= reference_ids[-1]:
            is_mate = reference_ids[:, None] == probe_ids
            mates.update_best(np.where(is_mate, block, -np.inf), first_reference, first_probe)
            block[is_mate] = -np.inf
        non_mates.update_best(block, first_reference, first_probe)
    # In the scores' own precision, a score that equals the threshold is a match.
    rounded = (Candidates(x.indices, x.scores.astype(block.dtype)) for x in (mates, non_mates))
    return Searches(items, *rounded)
