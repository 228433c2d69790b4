"""One group's scored pairs: all pairs of its vectors, or those in a list.

A genuine pair is two images of one identity, and an impostor pair is of two identities. Scores are
similarities, so a pair matches if its score is at least the threshold.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pytest_leakage.metrics.comparators import Comparator
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Bools, Floats, Ints

PAIRS_PER_BLOCK = 1_000_000
MAX_STORED_SCORES_PER_ROW = 100
"""A group's genuine scores are computed once if there are no more, and else in every pass."""


@dataclass(frozen=True)
class PairCounts:
    """Errors and pairs, in total and by identity. An impostor pair counts for both identities."""

    error_count: int
    pair_count: int
    errors_by_identity: Ints
    pairs_by_identity: Ints
    partner_counts: Ints
    """For each identity, the number of identities that it is paired with, and at least 1."""


class GroupPairs(Protocol):
    genuine_count: int
    impostor_count: int
    identity_rows: Ints
    """For each identity, an index into the sample's rows or identities, to look up its block."""
    is_exhaustive: bool
    """Whether the impostor pairs grow with the square of the number of identities."""

    def iter_genuine_scores(self) -> Iterator[Floats]: ...

    def iter_impostor_scores(self) -> Iterator[Floats]:
        """Yield arrays that the caller may overwrite. An entry of -inf is no pair."""

    def count_errors(self, threshold: float) -> tuple[PairCounts, PairCounts]:
        """Return the false non-matches and the false matches."""


@dataclass(frozen=True)
class PairSample:
    """Listed pairs, with a group from 0 to `group_count - 1` for each.

    Attributes:
        identity_ids: Of shape (2, pairs). The two are equal in a genuine pair, and in an impostor
            pair that is assumed to be independent of all others.
    """

    scores: Floats
    is_genuine: Bools
    groups: Ints
    identity_ids: Ints
    group_count: int


def split_pairs_by_group(sample: Sample | PairSample, comparator: Comparator) -> list[GroupPairs]:
    rows = (np.flatnonzero(sample.groups == group) for group in range(sample.group_count))
    if isinstance(sample, PairSample):
        return [ListedPairs(sample, group_rows) for group_rows in rows]
    return [VectorPairs(sample, group_rows, comparator) for group_rows in rows]


def score_listed_pairs(vectors: Floats, item_indices: Ints, comparator: Comparator) -> Floats:
    """Return the similarity of each pair of rows in `item_indices`, of shape (2, pairs)."""
    compute_similarities, (references, probes) = comparator.create_scorer(vectors), item_indices
    order = np.argsort(references, kind="stable")
    runs = np.split(order, np.flatnonzero(np.diff(references[order])) + 1)
    scores = np.concatenate([compute_similarities(references[x[:1]], probes[x])[0] for x in runs])
    return np.asarray(scores[np.argsort(order)])


def estimate_side_identities(pairs_by_identity: Ints) -> float:
    """Return the effective number of identities on the smaller side of some impostor pairs.

    It is about k if k identities are each paired with many others, in either order. Satterthwaite's
    degrees of freedom give that, but understate it if one identity has a minority of the pairs and
    all others very few. Kish's sample size is then the larger.
    """
    squared_fractions = (2 * pairs_by_identity / pairs_by_identity.sum()) ** 2
    total = squared_fractions.sum()
    return float(max(total**2 / (squared_fractions**2).sum(), 1 / total))


class VectorPairs:
    """All pairs of the sample's `rows`, or with roles, all pairs of a reference and a probe.

    They are scored in blocks, and so are never all in memory.
    """

    is_exhaustive = True

    def __init__(self, sample: Sample, rows: Ints, comparator: Comparator) -> None:
        _, first_rows, ids = np.unique(sample.identity_ids[rows], True, True)
        self.identity_rows: Ints = rows[first_rows]
        self._has_roles = sample.is_reference is not None
        is_probe = np.zeros(len(rows), bool)
        if sample.is_reference is not None:
            is_probe = ~sample.is_reference[rows]
        order = np.lexsort((ids, is_probe))
        self._rows = rows[order]
        self._compute_similarities = comparator.create_scorer(sample.vectors[self._rows])
        # Without roles, every row is both a reference and a probe.
        self._ids, self._reference_count = ids[order], int((~is_probe).sum())
        self._first_probe = self._reference_count * self._has_roles
        references, probes = (
            np.bincount(side, minlength=len(first_rows))
            for side in (self._ids[: self._reference_count], self._ids[self._first_probe :])
        )
        self._probe_ends = self._first_probe + np.cumsum(probes)
        self._probe_starts = self._probe_ends - probes
        self._genuine_counts = references * probes
        self._impostor_counts = references * (probes.sum() - probes)
        if self._has_roles:
            self._impostor_counts += probes * (references.sum() - references)
        else:
            self._genuine_counts = (self._genuine_counts - references) // 2
        has_reference, has_probe = references > 0, probes > 0
        self._partner_counts = np.select(
            [has_reference & has_probe, has_reference],
            [len(first_rows) - 1, has_probe.sum()],
            has_reference.sum(),
        ).clip(1)
        self.genuine_count = int(self._genuine_counts.sum())
        self.impostor_count = int(self._impostor_counts.sum()) // 2
        self._genuine_blocks: list[tuple[slice, slice, Floats, Bools]] = []
        if self.genuine_count <= MAX_STORED_SCORES_PER_ROW * len(rows):
            self._genuine_blocks = list(self._iter_genuine_blocks())

    def iter_genuine_scores(self) -> Iterator[Floats]:
        return (scores[is_genuine] for *_, scores, is_genuine in self._iter_genuine_blocks())

    def iter_impostor_scores(self) -> Iterator[Floats]:
        return (scores.ravel() for *_, scores in self._iter_impostor_blocks())

    def count_errors(self, threshold: float) -> tuple[PairCounts, PairCounts]:
        identity_count = len(self.identity_rows)
        non_matches, matches = np.zeros((2, identity_count), np.int64)
        for references, _, scores, is_genuine in self._iter_genuine_blocks():
            error_counts = (is_genuine & (scores < threshold)).sum(axis=1)
            np.add.at(non_matches, self._ids[references], error_counts)
        matches_by_row = np.zeros(len(self._ids), np.int64)
        for references, probes, scores in self._iter_impostor_blocks():
            is_match = scores >= threshold
            matches_by_row[references] += is_match.sum(axis=1)
            matches_by_row[probes] += is_match.sum(axis=0)
        np.add.at(matches, self._ids, matches_by_row)
        genuine = non_matches, self._genuine_counts, np.ones_like(non_matches)
        impostor = matches, self._impostor_counts, self._partner_counts
        return (
            PairCounts(int(non_matches.sum()), self.genuine_count, *genuine),
            PairCounts(int(matches.sum()) // 2, self.impostor_count, *impostor),
        )

    def iter_errors(self, threshold: float, is_genuine: bool) -> Iterator[tuple[Ints, Floats]]:
        """Yield blocks of errors: the sample's rows, of shape (2, errors), and the scores."""
        if is_genuine:
            genuine = self._iter_genuine_blocks()
            blocks = ((a, b, x, mask & (x < threshold)) for a, b, x, mask in genuine)
        else:
            blocks = ((a, b, x, x >= threshold) for a, b, x in self._iter_impostor_blocks())
        for references, probes, scores, is_error in blocks:
            first, second = np.nonzero(is_error)
            rows = self._rows[references][first], self._rows[probes][second]
            yield np.stack(rows), scores[is_error]

    def _iter_reference_blocks(self) -> Iterator[tuple[slice, slice]]:
        """Yield each block of references, with the probes that hold its genuine pairs."""
        block_size = max(min(PAIRS_PER_BLOCK // len(self._ids), 256), 16)
        for start in range(0, self._reference_count, block_size):
            stop = min(start + block_size, self._reference_count)
            first = self._probe_starts[self._ids[start]] if self._has_roles else start
            yield slice(start, stop), slice(first, self._probe_ends[self._ids[stop - 1]])

    def _iter_genuine_blocks(self) -> Iterator[tuple[slice, slice, Floats, Bools]]:
        """Yield the rows of references and of probes, their scores, and which are genuine."""
        if self._genuine_blocks:
            yield from self._genuine_blocks
            return
        for references, probes in self._iter_reference_blocks():
            is_genuine = self._ids[references, None] == self._ids[probes]
            if not self._has_roles:
                is_genuine = np.triu(is_genuine, 1)
            if is_genuine.any():
                yield references, probes, self._compute_similarities(references, probes), is_genuine

    def _iter_impostor_blocks(self) -> Iterator[tuple[slice, slice, Floats]]:
        """Yield the rows of references and of probes, and their scores or -inf."""
        for references, genuine in self._iter_reference_blocks():
            first = self._first_probe if self._has_roles else references.start
            probes = slice(first, len(self._ids))
            scores = self._compute_similarities(references, probes)
            # Rows are sorted by identity. Without roles, those of a lower id are already counted.
            compare = np.equal if self._has_roles else np.greater_equal
            is_masked = compare(self._ids[references, None], self._ids[genuine])
            scores[:, genuine.start - first : genuine.stop - first][is_masked] = -np.inf
            yield references, probes, scores


class ListedPairs:
    """The `rows` of a list of pairs."""

    is_exhaustive = False

    def __init__(self, sample: PairSample, rows: Ints) -> None:
        self.identity_rows, ids = np.unique(sample.identity_ids[:, rows], return_inverse=True)
        is_genuine, scores = sample.is_genuine[rows], sample.scores[rows]
        self._genuine, self._genuine_ids = scores[is_genuine], ids[:, is_genuine]
        self._impostor, self._impostor_ids = scores[~is_genuine], ids[:, ~is_genuine]
        self.genuine_count, self.impostor_count = len(self._genuine), len(self._impostor)

    def iter_genuine_scores(self) -> Iterator[Floats]:
        yield self._genuine

    def iter_impostor_scores(self) -> Iterator[Floats]:
        yield self._impostor.copy()

    def count_errors(self, threshold: float) -> tuple[PairCounts, PairCounts]:
        return (
            self._count_pairs(self._genuine < threshold, self._genuine_ids),
            self._count_pairs(self._impostor >= threshold, self._impostor_ids),
        )

    def _count_pairs(self, is_error: Bools, ids: Ints) -> PairCounts:
        identity_count = len(self.identity_rows)

        def count_by_identity(first: Ints, second: Ints) -> Ints:
            return np.bincount(np.append(first, second[second != first]), minlength=identity_count)

        keys = ids.min(axis=0) * identity_count + ids.max(axis=0)
        distinct_pairs, _ = np.unique(keys, return_counts=True)  # sorts, which is faster
        return PairCounts(
            int(is_error.sum()),
            len(is_error),
            count_by_identity(*ids[:, is_error]),
            count_by_identity(*ids),
            count_by_identity(*np.divmod(distinct_pairs, identity_count)).clip(1),
        )
