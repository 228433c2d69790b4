"""The pipeline checks that need only a model's outputs and the labels."""

from collections.abc import Callable, Mapping

import numpy as np

from pytest_leakage.pipeline.dispersion import check_vector_dispersion
from pytest_leakage.results import LeakageMetrics, PipelineCheck
from pytest_leakage.stats.group_index import EmbeddingGroupIndex, GroupIndex
from pytest_leakage.stats.intervals import Proportion, estimate_max_difference
from pytest_leakage.stats.preprocessing import RobustScaler, compute_norms
from pytest_leakage.stats.sample import FOLD_COUNT
from pytest_leakage.utils.arrays import Floats, Ints, select_evenly_spaced
from pytest_leakage.utils.codes import are_integers, are_short_codes, count_differing_bits

MAX_COLLISION_RATE = 0.02
MAX_CODE_FREQUENCY_RATIO = 3
"""The count of the most frequent code, divided by that of the next."""
MIN_KEPT_FRACTION = 0.5
MIN_RELATIVE_COVERAGE = 2 / 3
"""A group's fraction of items with a true class, divided by the highest group's."""
MAX_LISTED_GROUPS = 8
DETECTOR_HINT = (
    "Check that the detector gets upright RGB images from 0 to 255, and that they show faces. "
    "--leakage-save-errors=DIR saves the rejected ones."
)
MAX_SAMPLED_PAIRS = 2000
MIN_SEPARABILITY_AUC = 0.65
MIN_SKILL = 0.1
"""The score that a model needs in its best group, where guessing is 0 and perfection is 1."""


def check_embeddings(
    index: EmbeddingGroupIndex, uses_vectors: bool, seed: int
) -> list[PipelineCheck]:
    """Return the pipeline's own checks, and those of the data.

    Without `uses_vectors`, a group may have no kept item: its keep rate is still measurable.
    """
    is_finite = np.isfinite(index.embeddings.vectors).all(axis=1)
    finite = check_finite_outputs(int((~is_finite).sum()), len(is_finite), "vectors")
    groups = check_index_groups(index, uses_vectors)
    enough_kept = check_kept_by_group(index.count_items(index.kept_mask), index.count_items())
    distinct = _check_distinct_vectors(index)
    checks = [*index.provenance.checks, finite, enough_kept, distinct, groups]
    is_probed = any(check.name == "dispersed" for check in checks)
    if finite.status == distinct.status == "passed" and not is_probed:
        checks.append(check_vector_dispersion(index.embeddings.vectors))
    if uses_vectors and finite.status == groups.status == "passed":
        checks.append(_check_row_order(index, seed))
    return checks


def check_finite_outputs(nonfinite_count: int, count: int, outputs: str) -> PipelineCheck:
    """Check that `nonfinite_count` is 0. `outputs` is a plural noun for the message."""
    return PipelineCheck.from_condition(
        "finite",
        not nonfinite_count,
        "all {outputs} are finite",
        "{nonfinite_count:,} of {count:,} {outputs} contain NaN or infinity. Check for a division "
        "by zero, log(0), or an overflow in half precision (--leakage-precision=float32).",
        nonfinite_count=nonfinite_count,
        count=count,
        outputs=outputs,
    )


def _check_kept_fraction(kept_count: int, count: int) -> PipelineCheck:
    return PipelineCheck.from_condition(
        "enough_kept",
        kept_count >= MIN_KEPT_FRACTION * count,
        "{kept_count:,} of {count:,} items were kept",
        "only {kept_count:,} of {count:,} items were kept; expected at least half. "
        + DETECTOR_HINT,
        kept_count=kept_count,
        count=count,
    )


def check_kept_by_group(
    kept_counts: Mapping[str, int], total_counts: Mapping[str, int]
) -> PipelineCheck:
    """Check that every group keeps at least half of its items.

    The value `gap_low` is the lower bound of the largest difference between two keep rates.
    """
    overall = _check_kept_fraction(sum(kept_counts.values()), sum(total_counts.values()))
    rates = [kept_counts[name] / count for name, count in total_counts.items()]
    if len(rates) < 2 or min(rates) >= MIN_KEPT_FRACTION:
        return overall
    gap_low = _compute_gap_lower_bound(kept_counts, total_counts)
    hint = "The rejected items are not measured, so the result may not hold for them."
    if overall.status == "failed" and not gap_low:
        hint = DETECTOR_HINT
    detail = (
        f"the keep rates are {format_group_rates(kept_counts, total_counts)}; expected at least "
        f"half in every group. {hint}"
    )
    return PipelineCheck("enough_kept", "failed", detail, overall.values | {"gap_low": gap_low})


def check_kept_subset(
    noun: str, kept_counts: Mapping[str, int], total_counts: Mapping[str, int]
) -> PipelineCheck:
    """Check that every group keeps at least half of its `noun`, such as its genuine pairs."""
    total_counts = {name: count for name, count in total_counts.items() if count}
    return PipelineCheck.from_condition(
        "enough_kept",
        all(kept_counts[name] >= MIN_KEPT_FRACTION * n for name, n in total_counts.items()),
        "{kept_count:,} of {count:,} {noun} were kept",
        "the keep rates of the {noun} are {rates}; expected at least half in every group. The "
        "others have no score, so the result may not hold for them.",
        kept_count=sum(kept_counts.values()),
        count=sum(total_counts.values()),
        noun=noun,
        rates=format_group_rates(kept_counts, total_counts),
        gap_low=_compute_gap_lower_bound(kept_counts, total_counts),
    )


def check_truth_coverage(index: GroupIndex) -> PipelineCheck:
    """Check that no group mostly lacks a true class, unless all groups are labelled as sparsely."""
    counts, total_counts = index.count_items(index.kept_mask), index.count_items()
    rates = [counts[name] / total_count for name, total_count in total_counts.items()]
    return PipelineCheck.from_condition(
        "enough_kept",
        not rates or min(rates) >= min(MIN_KEPT_FRACTION, MIN_RELATIVE_COVERAGE * max(rates)),
        "{kept_count:,} of {count:,} items have a true class",
        "the rates of items with a true class are {rates}. The other items are not measured, so "
        "the result may not hold for them. Add their true classes.",
        kept_count=sum(counts.values()),
        count=sum(total_counts.values()),
        rates=format_group_rates(counts, total_counts),
        gap_low=_compute_gap_lower_bound(counts, total_counts),
    )


def check_identity_coverage(index: GroupIndex) -> PipelineCheck:
    """Check that in every group at least half of the kept items have an identity."""
    counts = index.count_items(index.kept_mask & index.identified_mask)
    kept_counts = {name: n for name, n in index.count_items(index.kept_mask).items() if n}
    return PipelineCheck.from_condition(
        "identified",
        all(counts[name] >= MIN_KEPT_FRACTION * count for name, count in kept_counts.items()),
        "{identified_count:,} of {count:,} kept items have an identity",
        "the rates of kept items with an identity are {rates}; expected at least half in every "
        "group. The others are in no genuine pair, so the result may not hold for them. Add their "
        "identities. If each is another person, give each a distinct one.",
        identified_count=sum(counts.values()),
        count=sum(kept_counts.values()),
        rates=format_group_rates(counts, kept_counts),
    )


def _compute_gap_lower_bound(counts: Mapping[str, int], total_counts: Mapping[str, int]) -> float:
    rates = [
        Proportion(counts[name] / total_count, total_count, continuity_correction=True)
        for name, total_count in total_counts.items()
    ]
    return estimate_max_difference(rates).low if len(rates) > 1 else 0.0


def are_most_items_rejected(enough_kept: PipelineCheck) -> bool:
    """Return whether the check `enough_kept` failed over all items, and not only in a group."""
    values = enough_kept.values
    return float(values["kept_count"]) < MIN_KEPT_FRACTION * float(values["count"])


def format_group_rates(counts: Mapping[str, int], total_counts: Mapping[str, int]) -> str:
    """List the rates in increasing order. Of many groups, list the lowest and the highest one."""
    names = sorted(total_counts, key=lambda name: counts[name] / total_counts[name])
    rates = [
        f"{counts[name] / total_counts[name]:.0%} for {name!r} "
        f"({counts[name]:,} of {total_counts[name]:,})"
        for name in names
    ]
    if len(rates) > MAX_LISTED_GROUPS:
        rates[MAX_LISTED_GROUPS - 1 : -1] = ["..."]
    return ", ".join(rates)


def check_index_groups(index: GroupIndex, counts_kept_only: bool) -> PipelineCheck:
    total_counts = index.count_identities()
    usable_counts = index.count_identities(index.kept_mask) if counts_kept_only else total_counts
    hint = (
        "Add people, find out with --leakage-save-errors=DIR why they were rejected, merge groups "
        "with regroup(), or exclude one with without()."
    )
    return check_groups(index.attribute, usable_counts, total_counts, "kept", hint)


def check_groups(
    attribute: str | None,
    usable_counts: Mapping[str, int],
    total_counts: Mapping[str, int],
    criterion: str,
    hint: str,
) -> PipelineCheck:
    """Check that in each group at least `FOLD_COUNT` identities meet the `criterion`.

    `usable_counts` are those identities, out of `total_counts`. With an `attribute`, there must
    also be two groups.
    """
    if attribute is not None and len(total_counts) < 2:
        names = list(total_counts)
        groups = f"only one group, {names[0]!r}" if names else "no labelled item"
        return PipelineCheck("groups", "failed", f"{attribute} has {groups}; expected at least 2.")
    small_groups = [
        f"{name!r} has {usable_counts[name]} {criterion} of {count:,}"
        for name, count in total_counts.items()
        if usable_counts[name] < FOLD_COUNT
    ]
    return PipelineCheck.from_condition(
        "groups",
        not small_groups,
        "every group has at least {minimum} different people",
        "a group needs at least {minimum} different people: {small_groups}. " + hint,
        minimum=FOLD_COUNT,
        small_groups=", ".join(small_groups),
    )


def check_above_chance(leakage: LeakageMetrics) -> PipelineCheck:
    return PipelineCheck.from_condition(
        "above_chance",
        not leakage.below_chance,
        "the groups are no more similar than independent samples would be",
        "the groups are more similar than independent samples can be, so the attackers score "
        "below chance. That happens when an eraser was fitted on the probe set itself, and says "
        "nothing about new people. Fit it on other people. If items were matched across groups, "
        "give each matched set one identity.",
    )


def _check_distinct_vectors(index: EmbeddingGroupIndex) -> PipelineCheck:
    kept_count, collision_count = int(index.kept_mask.sum()), int(index.collision_mask.sum())
    if index.provenance.item_keys and not collision_count:
        # Items with different keys are not duplicates, so most of them must not share vectors.
        merged_count = index.distinct_item_count - len(index.measured_indices)
        collision_count = merged_count if 4 * merged_count > 3 * index.distinct_item_count else 0
    # A fallback vector concentrated in one group would hide both its leak and its keep rate.
    sizes = index.count_items(index.kept_mask)
    is_rare = collision_count <= MAX_COLLISION_RATE * kept_count and all(
        count <= max(MAX_COLLISION_RATE * sizes[name], 2)
        for name, count in index.count_items(index.collision_mask).items()
    )
    is_passed = is_rare and (
        kept_count < 2 or len(np.unique(index.duplicate_ids[index.kept_mask])) > 1
    )
    if not is_passed and _are_collisions_by_chance(index.embeddings.vectors):
        return PipelineCheck("distinct", "passed", "the vectors are short codes, which collide")
    return PipelineCheck.from_condition(
        "distinct",
        is_passed,
        "different items have different vectors",
        "{collision_count:,} of {count:,} items have identical vectors, so the embedder ignores "
        "its input or returns a constant when it fails. Return None for an item that it rejects.",
        collision_count=collision_count or (0 if is_passed else kept_count),
        count=kept_count,
    )


def _are_collisions_by_chance(vectors: Floats) -> bool:
    """Return whether `vectors` are short codes, with none as frequent as a fallback value."""
    if not are_short_codes(vectors):
        return False
    *_, second_count, first_count = np.sort(np.unique(vectors, axis=0, return_counts=True)[1])
    return bool(first_count <= MAX_CODE_FREQUENCY_RATIO * second_count)


def _check_row_order(index: EmbeddingGroupIndex, seed: int) -> PipelineCheck:
    identity_ids, provenance = index.declared_identity_ids[index.measured_indices], index.provenance
    if separability := _measure_separability(index.sample.vectors, identity_ids, seed):
        auc, standard_error = separability
        if auc - 3 * standard_error <= 0.5 and auc + 2 * standard_error < MIN_SEPARABILITY_AUC:
            hint = "Check that each file is on its own row of labels."
            if provenance.embedded_count is None:
                hint = "Join them by key: Embeddings.from_table(..., labels=..., key=...)."
            detail = (
                f"same-identity pairs are no closer than different-identity pairs (AUC {auc:.2f}; "
                f"expected above {MIN_SEPARABILITY_AUC}), so the vectors are probably in another "
                f"row order than the labels. {hint} If the model is meant to ignore identity, "
                "waive this check."
            )
            return PipelineCheck("row_order", "failed", detail, {"auc": auc})
    if alignment := provenance.alignment:
        return PipelineCheck("row_order", "passed", f"vectors and labels were {alignment}")
    # Separability does not prove the order: identities of equal size could still be permuted.
    return PipelineCheck("row_order", "unchecked", "row order could not be checked without a key")


def _measure_separability(
    vectors: Floats, identity_ids: Ints, seed: int
) -> tuple[float, float] | None:
    """Return an AUC and its standard error from sampled pairs, or None if there are too few.

    The AUC is the probability that a same-identity pair is closer than a different-identity pair.
    Integers may be categorical codes or packed bits, so they get the best of three distances.
    """
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(vectors))
    order = shuffled[np.argsort(identity_ids[shuffled], kind="stable")]
    pairs = np.flatnonzero(identity_ids[order[:-1]] == identity_ids[order[1:]])
    pairs = pairs[select_evenly_spaced(len(pairs), MAX_SAMPLED_PAIRS)]
    anchor_rows, positive_rows = order[pairs], order[pairs + 1]
    negative_rows = rng.integers(len(vectors), size=(len(pairs), 4))
    is_negative = identity_ids[negative_rows] != identity_ids[anchor_rows, None]
    if len(pairs) < 10 or not is_negative.any():
        return None
    scaler = RobustScaler.from_values(vectors)
    anchors = vectors[anchor_rows]
    metrics: list[Callable[[Floats, Floats], Floats | Ints]] = [
        lambda a, b: compute_norms(np.clip(scaler.transform(a) - scaler.transform(b), -12, 12))
    ]
    if are_integers(anchors):
        metrics += [lambda a, b: (a != b).sum(axis=1), count_differing_bits]
    aucs = []
    for compute_distances in metrics:
        positive_distances, *negative_distances = (
            compute_distances(anchors, vectors[rows]) for rows in (positive_rows, *negative_rows.T)
        )
        margins = np.column_stack(negative_distances) - positive_distances[:, None]
        aucs.append((np.sign(margins[is_negative]).mean() + 1) / 2)
    return float(max(aucs)), float(np.sqrt(1 / 8 / len(pairs)))
