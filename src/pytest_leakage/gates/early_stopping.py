"""--leakage-fail-fast: embed growing balanced samples until one fails a gate. None can pass it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pytest_leakage.config.request import GateRequest
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.labels import resolve_attribute
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.data.provenance import EarlyStop, apply_waivers
from pytest_leakage.gates.evaluator import GateSettings
from pytest_leakage.metrics.data_checks import check_embeddings
from pytest_leakage.metrics.keep_rates import compute_keep_proportions
from pytest_leakage.stats.auc import compute_reweighted_auc_changes
from pytest_leakage.stats.group_index import EmbeddingGroupIndex
from pytest_leakage.stats.intervals import (
    Proportion,
    estimate_max_difference,
    estimate_maximum,
    estimate_minimum,
)

ITEMS_PER_GROUP_BY_STAGE = (32, 64, 128, 256, 512, 1024, 2048)
STOPPING_LIMITS = ("auc", "group_auc", "keep_rate_gap", "min_keep_rate")
FALSE_STOP_RATE = 0.001
"""Over all stages and limits of one test."""


def embed_until_failure(
    probe_set: ProbeSet,
    embed: Callable[[ProbeSet], Embeddings],
    requests: Sequence[GateRequest],
    settings: GateSettings,
) -> Embeddings | None:
    """Return the first sample that fails a limit, or None if the whole probe set is needed."""
    limit_count = sum(len(request.limits) for request in requests)
    alpha = FALSE_STOP_RATE / len(ITEMS_PER_GROUP_BY_STAGE) / limit_count
    for per_group in ITEMS_PER_GROUP_BY_STAGE:
        for request in requests:
            name, column = resolve_attribute(probe_set.labels, request.attribute)
            sizes = Counter(filter(None, column))
            is_worthwhile = 1.5 * per_group <= max(sizes.values(), default=0)
            if not is_worthwhile or request.limits.keys().isdisjoint(STOPPING_LIMITS):
                continue
            sample = embed(probe_set.at_most(request.attribute or name, per_group))
            if failed_limits := _find_failed_limits(sample, request, settings, sizes, alpha):
                stop = EarlyStop(len(sample), len(probe_set), request, tuple(failed_limits))
                note = f"stopped early, after {len(sample):,} of {len(probe_set):,} items"
                source = replace(probe_set.source, notes=(*probe_set.source.notes, note))
                sample.provenance = replace(sample.provenance, source=source, early_stop=stop)
                return sample
    return None


def _find_failed_limits(
    sample: Embeddings,
    request: GateRequest,
    settings: GateSettings,
    full_sizes: Mapping[str, int],
    alpha: float,
) -> list[str]:
    """Return the limits that the full probe set, with these group sizes, could not pass."""
    index, limits = EmbeddingGroupIndex(sample, request.attribute), request.limits
    needs_auc = "auc" in limits or "group_auc" in limits
    checks = apply_waivers(check_embeddings(index, needs_auc, settings.seed), request.waivers)
    failed_checks = {check.name for check in checks if check.status == "failed"}
    if failed_checks & {"finite", *(check.name for check in sample.provenance.checks)}:
        return list(limits)
    # The small sample may be their cause. A breach remains valid if items were rejected.
    if failed_checks - {"enough_kept"}:
        return []

    rates = compute_keep_proportions(index.kept_mask, index.groups, index.identity_ids)
    is_failed = {
        "keep_rate_gap": estimate_max_difference(rates, alpha).low > limits.get("keep_rate_gap", 1),
        "min_keep_rate": estimate_minimum(rates, alpha).high < limits.get("min_keep_rate", 0),
    }
    if needs_auc:
        from pytest_leakage.attackers.cross_fitting import cross_fit_attackers

        (fit,) = cross_fit_attackers(
            index.sample, request.options["attackers"], settings.added_attackers, settings.seed
        )
        # A one-vs-rest AUC depends on the mix of the rest, which differs in a balanced sample.
        sizes = np.array([full_sizes[label] for label in index.group_labels])
        macro_aucs: list[Proportion] = []
        group_aucs: list[Proportion] = []
        for name, scores in fit.scores.items():
            changes = compute_reweighted_auc_changes(scores, index.sample, fit.folds, sizes)
            decreases = np.minimum(changes, 0)
            macro_aucs.append(fit.macro_auc[name].shift_value(decreases.mean()))
            group_aucs += map(Proportion.shift_value, fit.by_group[name], decreases, strict=True)
        for metric, aucs in (("auc", macro_aucs), ("group_auc", group_aucs)):
            is_failed[metric] = estimate_maximum(aucs, alpha).low > limits.get(metric, 1)
    return [metric for metric in limits if is_failed.get(metric)]
