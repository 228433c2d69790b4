"""Find the items behind a gate's errors: those rejected, and each group's worst wrong decisions."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from pytest_leakage.data.embeddings import Embeddings, get_kept_mask
from pytest_leakage.data.items import describe_item
from pytest_leakage.data.labels import resolve_attribute
from pytest_leakage.data.pair_scores import PairScores
from pytest_leakage.gates.background import BackgroundEvaluator
from pytest_leakage.gates.evaluator import EmbeddingEvaluator, GateEvaluator
from pytest_leakage.gates.identification import IdentificationEvaluator
from pytest_leakage.gates.listed_pairs import PairEvaluator
from pytest_leakage.gates.verification import VectorEvaluator
from pytest_leakage.metrics.gallery_search import Candidates
from pytest_leakage.metrics.pairs import VectorPairs
from pytest_leakage.utils.arrays import Bools, Floats, Ints

MAX_CASES = 100
"""Of each kind of wrong decision, per group."""

type ErrorKind = Literal[
    "rejected", "false_match", "false_non_match", "false_positive", "false_negative"
]
type ItemRegistry = dict[tuple[str, ...] | None, tuple[Any, ...]]
"""The items of each embedded probe set, by their content keys."""


class CaseItem(NamedTuple):
    """One image of a case. An unknown text is empty.

    Attributes:
        row: Its index in the probe set or the stored vectors, or that of its pair in a score table.
        source: The probe set's item, whose content key is `key`. None if it is not available.
    """

    row: int
    name: str
    identity: str
    group: str
    source: Any = None
    key: str = ""


class ErrorCase(NamedTuple):
    """A rejected item or pair, or a wrong decision with its score in the threshold's unit.

    Attributes:
        items: For a search: the probe, the reference that it should or should not have matched,
            and for a false negative, another identity's reference if that was returned first.
    """

    kind: ErrorKind
    items: tuple[CaseItem, ...]
    score: float | None = None


class ItemTable:
    """Describes the items of a `ProbeSet` or of `Embeddings`, by row."""

    def __init__(self, data: Any, evaluator: GateEvaluator, sources: tuple[Any, ...] | None):
        self._identity, self._sources = data.identity, sources
        self._provenance = evaluator.index.provenance
        if evaluator.request.attribute is None and evaluator.request.spec.placeholder_attribute:
            self._groups: tuple[str | None, ...] = (evaluator.index.group_labels[0],) * len(data)
        else:
            self._groups = resolve_attribute(data.labels, evaluator.request.attribute)[1]

    def get_item(self, row: int | np.integer[Any]) -> CaseItem:
        row, names, keys = int(row), self._provenance.item_names, self._provenance.item_keys
        identity, group = (self._identity and self._identity[row]) or "", self._groups[row] or ""
        if self._sources and keys:
            source = self._sources[row]
            return CaseItem(row, describe_item(source, row), identity, group, source, keys[row])
        name = names[row] if names and len(names) == len(self._groups) else None
        return CaseItem(row, name or "", identity, group)

    def list_rejected(self, rows: Iterable[int]) -> list[ErrorCase]:
        return [ErrorCase("rejected", (self.get_item(row),)) for row in rows if self._groups[row]]


def list_error_cases(
    evaluator: GateEvaluator, data: Any, registry: ItemRegistry
) -> list[ErrorCase] | None:
    """Return the cases of the gate's first argument `data`. None if such a gate has none."""
    keys = evaluator.index.provenance.item_keys

    def list_rejected(embeddings: Embeddings) -> tuple[ItemTable, list[ErrorCase]]:
        sources = registry.get(keys) if len(keys or ()) == len(embeddings) else None
        table = ItemTable(embeddings, evaluator, sources)
        return table, table.list_rejected(np.flatnonzero(~get_kept_mask(embeddings)))

    match evaluator:
        case BackgroundEvaluator():
            rows = [row for row, key in enumerate(keys or ()) if key in evaluator.undetected_keys]
            return ItemTable(data, evaluator, data.items).list_rejected(rows)
        case PairEvaluator() if data.embeddings is None:
            return list(_iter_listed_errors(evaluator, data, None))
        case PairEvaluator():
            table, cases = list_rejected(data.embeddings)
            return [*cases, *_iter_listed_errors(evaluator, data, table)]
        case EmbeddingEvaluator():
            table, cases = list_rejected(evaluator.index.embeddings)
            if isinstance(evaluator, VectorEvaluator):
                cases += _iter_pair_errors(evaluator, table)
            if isinstance(evaluator, IdentificationEvaluator):
                cases += _iter_search_errors(evaluator, table)
            return cases
    return None


def select_worst(severities: Floats, identity_ids: Ints) -> Ints:
    """Return the indices of the `MAX_CASES` most severe errors, from the worst.

    Each pair of `identity_ids`, of shape (2, errors), counts once. Otherwise one person who is
    listed under two identities would fill the list.
    """
    order = np.argsort(-severities, kind="stable")
    low_ids, high_ids = np.sort(identity_ids[:, order], axis=0)
    first = np.unique(low_ids * (high_ids.max(initial=0) + 1) + high_ids, return_index=True)[1]
    return np.asarray(order[np.sort(first)[:MAX_CASES]])


def _iter_pair_errors(evaluator: VectorEvaluator, table: ItemTable) -> Iterator[ErrorCase]:
    if (parity := evaluator.parity) is None:
        return
    index, convert = evaluator.index, evaluator.comparator.convert_threshold
    indices, threshold = index.identity_distinct_indices, convert(parity.threshold)
    rows, identity_ids = index.rows[indices], index.declared_identity_ids[indices]
    kinds: dict[ErrorKind, int] = {"false_match": 1, "false_non_match": -1}
    for group in evaluator.rates.groups:
        assert isinstance(group, VectorPairs)
        for kind, sign in kinds.items():
            pairs, severities = np.empty((2, 0), np.intp), np.empty(0)
            # All pairs may be errors, so only the worst so far are kept.
            for block, scores in group.iter_errors(threshold, is_genuine=sign < 0):
                is_worse = sign * scores > (
                    severities[-1] if len(severities) == MAX_CASES else -np.inf
                )
                pairs = np.hstack([pairs, block[:, is_worse]])
                severities = np.append(severities, sign * scores[is_worse])
                worst = select_worst(severities, identity_ids[pairs])
                pairs, severities = pairs[:, worst], severities[worst]
            for pair, severity in zip(rows[pairs.T], severities, strict=True):
                yield ErrorCase(kind, tuple(map(table.get_item, pair)), convert(sign * severity))


def _iter_listed_errors(
    evaluator: PairEvaluator, pairs: PairScores, table: ItemTable | None
) -> Iterator[ErrorCase]:
    """`table` describes the pairs' files, if those were embedded."""
    index, convert = evaluator.index, evaluator.comparator.convert_threshold

    def get_items(position: int | np.integer[Any]) -> tuple[CaseItem, ...]:
        row, group = int(index.rows[position]), index.group_labels[index.groups[position]]
        if table and pairs.files:
            return tuple(table.get_item(x)._replace(group=group) for x in pairs.files.codes[:, row])
        names, identities = (
            [column.names[x] if x >= 0 else "" for x in column.codes[:, row]]
            if column
            else ["", ""]
            for column in (pairs.files, pairs.identity)
        )
        return tuple(CaseItem(row, *side, group) for side in zip(names, identities, strict=True))

    if table is None:
        yield from (ErrorCase("rejected", get_items(x)) for x in np.flatnonzero(~index.kept_mask))
    if (parity := evaluator.parity) is None:
        return
    scores, is_genuine = evaluator.scores[index.rows], index.is_genuine
    is_error = evaluator.measured_mask & ((scores >= convert(parity.threshold)) != is_genuine)
    severities = np.where(is_genuine, -scores, scores)
    kinds: dict[ErrorKind, Bools] = {"false_match": ~is_genuine, "false_non_match": is_genuine}
    for group in range(len(index.group_labels)):
        for kind, mask in kinds.items():
            errors = np.flatnonzero(is_error & mask & (index.groups == group))
            for x in errors[select_worst(severities[errors], index.pair_identity_ids[:, errors])]:
                yield ErrorCase(kind, get_items(x), convert(float(scores[x])))


def _iter_search_errors(
    evaluator: IdentificationEvaluator, table: ItemTable
) -> Iterator[ErrorCase]:
    if evaluator.parity is None:
        return
    rates, convert = evaluator.rates, evaluator.comparator.convert_threshold
    searches, items = rates.searches, rates.searches.items
    kinds: dict[ErrorKind, tuple[Bools, Candidates, int]] = {
        "false_positive": (rates.is_false_positive, searches.non_mates, 1),
        "false_negative": (rates.is_false_negative, searches.mates, -1),
    }
    is_misidentified = rates.is_false_positive & (
        searches.non_mates.scores >= searches.mates.scores
    )
    for group in range(items.probes.group_count):
        for kind, (is_error, candidates, sign) in kinds.items():
            errors = np.flatnonzero(is_error & (items.probes.groups == group))
            reference_ids = items.references.identity_ids[candidates.indices[errors]]
            identity_ids = np.stack([items.probes.identity_ids[errors], reference_ids])
            for probe in errors[select_worst(sign * candidates.scores[errors], identity_ids)]:
                references = [candidates.indices[probe]]
                if kind == "false_negative" and is_misidentified[probe]:
                    references.append(searches.non_mates.indices[probe])
                rows = items.probe_rows[probe], *items.reference_rows[references]
                score = convert(float(candidates.scores[probe]))
                yield ErrorCase(kind, tuple(map(table.get_item, rows)), score)
