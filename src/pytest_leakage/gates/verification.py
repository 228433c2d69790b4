"""The verification gate: whether a matcher's error rates are equal across groups."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_leakage.config.request import ComparatorArgument, GateRequest, require_identity
from pytest_leakage.config.specs import VERIFICATION
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.pair_scores import PairScores
from pytest_leakage.gates.baseline import BaselineEntry
from pytest_leakage.gates.error_rates import VerificationEvaluator
from pytest_leakage.gates.evaluator import NOTABLE_KEEP_RATE, EmbeddingEvaluator, GateContext
from pytest_leakage.gates.listed_pairs import PairEvaluator
from pytest_leakage.gates.matcher import MAX_GATE_FMR, list_role_caveats
from pytest_leakage.gates.recorder import assert_gate, create_measurement_request
from pytest_leakage.metrics.data_checks import check_identity_coverage
from pytest_leakage.metrics.keep_rates import record_scored_fractions
from pytest_leakage.results import VerificationParity
from pytest_leakage.stats.changes import RecordedMetric, assign_blocks
from pytest_leakage.utils.arrays import Bools, Ints
from pytest_leakage.utils.validation import MAX_PAIRS, validate_count

MAX_MEASURED_FMR = 0.5
"""Above this, a group's FNMR is meaningless even as a measurement."""


def assert_verification_parity(
    embeddings: Embeddings | PairScores, *args: Any, **kwargs: Any
) -> None:
    """Evaluate the marker as a function, with the same entry in the report.

    Args:
        embeddings: Vectors with `identity`, several per person, or `PairScores`.
        *args: Optionally, the attribute.
        **kwargs: The marker's arguments, such as `fnmr` and `at_fmr`.

    Raises:
        AssertionError: If the gate does not pass.
    """
    __tracebackhide__ = True
    assert_gate(VERIFICATION, [embeddings], args, kwargs)


def measure_verification_parity(
    embeddings: Embeddings | PairScores,
    attribute: str | Sequence[str] | None = None,
    *,
    at_fmr: float | None = None,
    threshold: float | None = None,
    comparator: ComparatorArgument = "cosine",
    waive: Sequence[str] = (),
) -> VerificationParity:
    """Measure each group's false match and false non-match rates, without a limit.

    Args:
        embeddings: Vectors with `identity`, several per person, or `PairScores`.
        attribute: A label's name, or several for their intersection.
        at_fmr: The overall false match rate that sets the threshold.
        threshold: Instead of `at_fmr`, the lowest similarity of a match, or the highest distance.
        comparator: "cosine", "euclidean", or a function from two matrices of vectors, the
            references and the probes, to the matrix of their similarities.
        waive: The names of pipeline checks to ignore.

    Raises:
        LeakageError: If a pipeline check fails. A group's FMR fails one only above 0.5.
    """
    request = create_measurement_request(
        VERIFICATION,
        attribute=attribute,
        at_fmr=at_fmr,
        threshold=threshold,
        comparator=comparator,
        waive=waive,
    )
    evaluator = create_evaluator(request, GateContext(), embeddings, MAX_MEASURED_FMR)
    return evaluator.require_valid_metrics(evaluator.parity)


def create_evaluator(
    request: GateRequest, context: GateContext, data: Any, max_fmr: float = MAX_GATE_FMR
) -> VerificationEvaluator:
    """`max_fmr` is the highest FMR of a group that passes `competent` without an `fmr` limit."""
    evaluator_class = PairEvaluator if isinstance(data, PairScores) else VectorEvaluator
    return evaluator_class(request, context, data, max_fmr)


class VectorEvaluator(VerificationEvaluator, EmbeddingEvaluator):
    """Scores all pairs within each group, or with roles, each reference against each probe."""

    def __init__(
        self, request: GateRequest, context: GateContext, embeddings: Embeddings, max_fmr: float
    ) -> None:
        super().__init__(request, context, embeddings, uses_vectors=True)
        index = self.index
        require_identity(request.spec, index.has_identity)
        roles, sizes = index.reference_mask, index.count_items(index.kept_mask).values()
        pair_count = sum(n * (n - 1) // 2 for n in sizes)
        if roles is not None:
            references = index.count_items(index.kept_mask & roles).values()
            pair_count = sum(r * (n - r) for r, n in zip(references, sizes, strict=True))
        validate_count(pair_count, MAX_PAIRS, "pairs", "Take a sample of the people.")
        if self.failed_checks:
            return
        self.add_checks(check_identity_coverage(index))
        # Unlike in the folds, equal vectors do not merge two identities: they are a false match.
        rows = index.identity_distinct_indices
        sample = index.create_sample(rows, index.declared_identity_ids)
        criterion = "with two or more different images"
        if roles is not None:
            sample = replace(sample, is_reference=roles[rows])
            criterion = "with a reference and a different probe"
            # Losing most references loses most genuine pairs, however many probes are kept.
            self.check_kept_subset("references", roles)
            self.check_kept_subset("probes", ~roles)
        counts = dict(
            zip(index.group_names, sample.count_repeated_identities().tolist(), strict=True)
        )
        if self.check_group_sizes(counts, criterion, "Add images."):
            pairing = "all" if roles is None else "roles"
            self.measure_rates(sample, self.comparator, max_fmr, pairing=pairing)

    def get_blocks(self) -> Ints:
        index = self.index
        return assign_blocks(
            index.assign_ranks(self.settings.seed)[index.identity_distinct_indices]
        )

    def record_metrics(self, stored: BaselineEntry | None) -> dict[str, RecordedMetric]:
        metrics = super().record_metrics(stored) | EmbeddingEvaluator.record_metrics(self, stored)
        return metrics | ({"scored_genuine": self._record_scored_genuine()} if self.parity else {})

    def list_caveats(self, is_first_limit: bool) -> list[str]:
        index, caveats = self.index, self.list_rejection_caveats()
        if not is_first_limit:
            return caveats
        kept = index.count_items(index.kept_mask)
        identified = index.count_items(index.kept_mask & index.identified_mask)
        name = min(kept, key=lambda name: identified[name] / kept[name])
        if identified[name] < NOTABLE_KEEP_RATE * kept[name]:
            caveats.append(
                f"items with no identity are in no genuine pair, and only {identified[name]:,} of "
                f"{kept[name]:,} have one in {name}"
            )
        return caveats + list_role_caveats(index, "all pairs were scored")

    def get_measurement_fields(self) -> dict[str, Any]:
        return EmbeddingEvaluator.get_measurement_fields(self) | super().get_measurement_fields()

    def _record_scored_genuine(self) -> RecordedMetric:
        """One rejected reference loses all its pairs, so the keep rate can understate the loss."""
        index, roles = self.index, self.index.reference_mask
        keys = index.declared_identity_ids * len(index.group_names) + index.groups
        _, first_rows, cells = np.unique(keys, return_index=True, return_inverse=True)

        def count_pairs(mask: Bools) -> Ints:
            sides = (mask, mask) if roles is None else (mask & roles, mask & ~roles)
            references, probes = (np.bincount(cells[x], minlength=len(first_rows)) for x in sides)
            return references * (probes - 1) // 2 if roles is None else references * probes

        counts = count_pairs(index.kept_mask), count_pairs(np.ones_like(index.kept_mask))
        blocks = assign_blocks(index.assign_ranks(self.settings.seed))[first_rows]
        return record_scored_fractions(*counts, index.groups[first_rows], index.group_names, blocks)
