"""The verification gate on `PairScores`."""

from typing import Any

import numpy as np

from pytest_leakage.config.request import GateRequest, validate_threshold
from pytest_leakage.data.embeddings import get_kept_mask
from pytest_leakage.data.pair_scores import PairScores
from pytest_leakage.errors import UsageError
from pytest_leakage.gates.baseline import BaselineEntry
from pytest_leakage.gates.error_rates import VerificationEvaluator
from pytest_leakage.gates.evaluator import NOTABLE_KEEP_RATE, GateContext
from pytest_leakage.metrics.comparators import STORED_DISTANCES, STORED_SCORES, Comparator
from pytest_leakage.metrics.data_checks import (
    check_embeddings,
    check_finite_outputs,
    check_kept_subset,
)
from pytest_leakage.metrics.keep_rates import record_scored_fractions
from pytest_leakage.metrics.pairs import PairSample, score_listed_pairs
from pytest_leakage.results import MeasuredModel, PipelineCheck
from pytest_leakage.stats.changes import RecordedMetric, assign_blocks
from pytest_leakage.stats.group_index import EmbeddingGroupIndex
from pytest_leakage.stats.pair_index import LabelLoss, PairIndex
from pytest_leakage.utils.arrays import Bools, Floats, Ints, encode_labels
from pytest_leakage.utils.files import hash_bytes


class PairEvaluator(VerificationEvaluator):
    """Evaluates listed pairs, with their stored scores or with those of their files' vectors."""

    index: PairIndex

    def __init__(
        self, request: GateRequest, context: GateContext, pairs: PairScores, max_fmr: float
    ) -> None:
        super().__init__(request, context)
        self._embeddings, self.comparator = pairs.embeddings, _select_comparator(request, pairs)
        scores, duplicate_ids = self._compute_similarities(pairs)
        self.scores = scores
        self.index = index = PairIndex(pairs, request.attribute, ~np.isnan(scores), duplicate_ids)
        scores, is_genuine, kept = scores[index.rows], index.is_genuine, index.kept_mask
        self.measured_mask = is_measured = kept & ~self._find_duplicates(scores)
        if pairs.embeddings is None:
            self.add_checks(
                check_finite_outputs(int(np.isinf(scores).sum()), len(scores), "scores"),
                check_kept_subset("pairs", index.count_items(kept), index.count_items()),
            )
        if loss := index.label_loss:
            self.pipeline_checks = [x for x in self.pipeline_checks if x.name != "groups"]
            self.add_checks(_create_label_loss_check(loss))
        if self.failed_checks:
            return
        self.check_kept_subset("genuine pairs", is_genuine)
        self.check_kept_subset("impostor pairs", ~is_genuine)
        for kind, mask in (("an impostor", ~is_genuine), ("a genuine", is_genuine)):
            counts = index.count_identities(mask & is_measured)
            if not self.check_group_sizes(counts, f"in {kind} pair with a score", "Add pairs."):
                return
        sample = PairSample(
            scores[is_measured],
            is_genuine[is_measured],
            index.groups[is_measured],
            index.pair_identity_ids[:, is_measured],
            len(index.group_names),
        )
        independent_count = int((is_measured & ~index.identified_mask).sum())
        self.measure_rates(
            sample, self.comparator, max_fmr, pairing="listed", independent_pairs=independent_count
        )

    def get_blocks(self) -> Ints:
        return assign_blocks(self.index.assign_ranks(self.settings.seed))

    def record_metrics(self, stored: BaselineEntry | None) -> dict[str, RecordedMetric]:
        if not (metrics := super().record_metrics(stored)):
            return metrics
        index, blocks, names = self.index, self.get_blocks(), self.index.group_names
        keys = index.pair_identity_ids[0] * len(names) + index.groups
        keys, cells = np.unique(keys, return_inverse=True)
        identity_ids, groups = np.divmod(keys, len(names))
        for kind, mask in (("genuine", index.is_genuine), ("impostor", ~index.is_genuine)):
            scored_counts, pair_counts = (
                np.bincount(cells[x], minlength=len(keys)) for x in (mask & index.kept_mask, mask)
            )
            metrics[f"scored_{kind}"] = record_scored_fractions(
                scored_counts, pair_counts, groups, names, blocks[identity_ids]
            )
        return metrics

    def get_baseline_key_fields(self) -> tuple[str, dict[str, Any]]:
        digest, options = super().get_baseline_key_fields()
        return digest, options | self.comparator.baseline_options

    def list_caveats(self, is_first_limit: bool) -> list[str]:
        index, parity, caveats = self.index, self.parity, []
        if parity and parity.independent_pairs:
            subject = f"{parity.independent_pairs:,} pairs lack an identity"
            caveats.append(
                f"{subject if index.has_identity else 'the pairs have no identity'}, so the bounds "
                "assume that they are independent. They are too narrow if a person is in several"
            )
        for kind, mask in (("genuine", index.is_genuine), ("impostor", ~index.is_genuine)):
            total_counts, scored_counts = map(index.count_items, (mask, mask & index.kept_mask))
            name = min(total_counts, key=lambda name: scored_counts[name] / total_counts[name])
            if is_first_limit and scored_counts[name] < NOTABLE_KEEP_RATE * total_counts[name]:
                caveats.append(
                    f"pairs with no score are not measured, and only {scored_counts[name]:,} of "
                    f"{total_counts[name]:,} {kind} pairs have one in {name}"
                )
        return caveats

    def count_duplicates(self) -> int:
        return int((self.index.kept_mask & ~self.measured_mask).sum())

    def get_measurement_fields(self) -> dict[str, Any]:
        dimension_count = 0 if self._embeddings is None else self._embeddings.vectors.shape[1]
        return super().get_measurement_fields() | {
            "embeddings": hash_bytes(np.sort(self.scores))[:12],
            "model": MeasuredModel(
                **vars(self.index.provenance.embedder), dimensions=dimension_count
            ),
            "item_name": "pair",
        }

    def _compute_similarities(self, pairs: PairScores) -> tuple[Floats, Ints | None]:
        """Return each pair's similarity or NaN, and for vectors, `duplicate_ids` by file.

        Vectors are checked first, as in other gates.
        """
        if pairs.scores is not None:
            return -pairs.scores if self.comparator.is_distance else pairs.scores, None
        if pairs.embeddings is None or pairs.files is None:
            raise UsageError(
                "the pairs have no scores. To score their files, pass "
                "pairs.with_embeddings(embed(pairs.probe_set, embedder))."
            )
        validate_threshold(self.request)
        images = EmbeddingGroupIndex(pairs.embeddings, self.request.attribute)
        self.add_checks(*check_embeddings(images, True, self.settings.seed))
        kept, vectors = get_kept_mask(images.embeddings), images.embeddings.vectors
        is_scored, scores = kept[pairs.files.codes].all(axis=0), np.zeros(0, np.float32)
        if is_scored.any() and np.isfinite(vectors).all():
            rows = (np.cumsum(kept) - 1)[pairs.files.codes[:, is_scored]]
            scores = score_listed_pairs(vectors, rows, self.comparator)
        similarities = np.full(len(pairs), np.nan, scores.dtype)
        similarities[is_scored] = scores if len(scores) else 0
        duplicate_ids = len(kept) + np.arange(len(kept))
        duplicate_ids[images.rows] = images.duplicate_ids
        return similarities, duplicate_ids

    def _find_duplicates(self, scores: Floats) -> Bools:
        """Mark each repetition of a pair of images with one score, and an image with itself."""
        index, (first, second) = self.index, np.sort(self.index.image_ids, axis=0)
        is_duplicate = index.is_genuine & (first == second) & (first >= 0)
        # A table may give a selfie and its document one name, from two directories.
        if self._embeddings is None and 2 * is_duplicate.sum() > index.is_genuine.sum():
            is_duplicate[:] = False
        # Only pairs whose hash repeats are compared in full.
        hashes = encode_labels(first * (second.max(initial=0) + 1) + second)
        rows = np.flatnonzero((first >= 0) & (np.bincount(hashes)[hashes] > 1))
        keys = [key[rows] for key in (2 * index.groups + index.is_genuine, second, first)]
        if self._embeddings is None:  # equal vectors have one score, apart from rounding
            keys.insert(0, scores[rows])
        order = np.lexsort(keys)
        is_repeated = np.all([key[order[1:]] == key[order[:-1]] for key in keys], axis=0)
        is_duplicate[rows[order[1:]][is_repeated]] = True
        return np.asarray(is_duplicate)


def _create_label_loss_check(loss: LabelLoss) -> PipelineCheck:
    """The label is omitted, since it may be a person's name."""
    detail = (
        "a value of {attribute} is on only one side of {lost_count:,} of its {genuine_count:,} "
        "genuine pairs (the first is pair {pair_number:,}), so they are in no group. Give both "
        "sides of a genuine pair the same label, or keep one column for the attribute."
    )
    return PipelineCheck("groups", "failed", detail.format(**loss._asdict()), loss._asdict())


def _select_comparator(request: GateRequest, pairs: PairScores) -> Comparator:
    if pairs.scores is None:
        return Comparator(request.comparator)
    if callable(request.comparator):
        raise UsageError("comparator is a function of vectors, but the pairs have scores already.")
    if pairs.is_similarity and request.comparator == "euclidean":
        raise UsageError(
            'comparator="euclidean" means that lower scores are closer, but the table\'s column is '
            'named as a similarity. Pass comparator="cosine", or rename the column to distance.'
        )
    is_distance = pairs.is_distance or request.comparator == "euclidean"
    return Comparator(STORED_DISTANCES if is_distance else STORED_SCORES)
