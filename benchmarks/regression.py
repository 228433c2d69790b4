"""Simulate the baseline limits: false alarms, power, and the coverage of the paired bounds.

    python benchmarks/regression.py [--runs 200]

Prints the tables of docs/baseline.md. Every run is seeded.
"""

from collections import defaultdict
from copy import replace
from functools import cache, partial

import numpy as np
from bounds import parse_run_count
from scipy.special import ndtr

from pytest_leakage import Embeddings
from pytest_leakage.attackers.cross_fitting import cross_fit_attackers
from pytest_leakage.config.specs import ATTACKERS
from pytest_leakage.gates.baseline import BaselineEntry
from pytest_leakage.gates.entry_comparison import compare_entries
from pytest_leakage.gates.regression import (
    apply_baseline_limit,
    apply_signs_of_defect,
)
from pytest_leakage.metrics.accuracy import PredictionArrays, record_mean_recalls
from pytest_leakage.metrics.keep_rates import record_keep_rates
from pytest_leakage.metrics.leakage import record_aucs
from pytest_leakage.metrics.verification import ErrorRates
from pytest_leakage.results import LimitResult
from pytest_leakage.stats.auc import compute_group_auc
from pytest_leakage.stats.changes import assign_blocks, estimate_change
from pytest_leakage.stats.checksums import compute_checksums
from pytest_leakage.stats.group_index import EmbeddingGroupIndex
from pytest_leakage.stats.sample import Sample

LIMIT = 0.01
CHANGES_PER_BASELINE = 10
SMALL, LARGE = (2, 200, 64, 0.85), (7, 1000, 16, 1.3)
"""The number of groups, their size, the dimensions, and the shift of each group's own column."""
HARMLESS_CHANGES = ("1 to 5 rejected items", "float16", "a batch size's rounding")


def generate_vectors(shape, seed, extra_shifts=0.0, noise_seed=None):
    """Return vectors and groups. `noise_seed` makes a retrained model, correlated 0.9 with this."""
    group_count, size, dimensions, shift = shape
    groups = np.arange(group_count * size) % group_count
    vectors = np.random.default_rng(seed).standard_normal((len(groups), dimensions), np.float32)
    if noise_seed is not None:
        noise = np.random.default_rng(noise_seed).standard_normal(vectors.shape, np.float32)
        vectors = 0.9 * vectors + 0.19**0.5 * noise
    shifts = np.broadcast_to(np.add(shift, extra_shifts), group_count)
    vectors[np.arange(len(groups)), groups] += shifts[groups]
    return vectors, groups


def measure_aucs(vectors, groups, kept=None):
    """Return the AUCs as the gate records them, and the fitted attackers."""
    kept = np.ones(len(groups), bool) if kept is None else kept
    index = EmbeddingGroupIndex(Embeddings(vectors[kept], {"g": groups}, kept=kept), "g")
    ranks = index.assign_sample_ranks(0)
    (result,) = cross_fit_attackers(index.sample, ATTACKERS, {}, 0, ranks=ranks)
    aucs = record_aucs(result, index.sample, index.group_names, assign_blocks(ranks))
    return replace(aucs, checksums=compute_checksums(index, 0)), result.fitted_attackers


def compute_true_aucs(fitted_attackers, shape, extra_shifts=0.0, noise_seed=None):
    """Return the overall AUC and each group's, on the same 10,000 new identities in every call."""
    test_shape = (shape[0], 10_000 // shape[0] // 5, *shape[2:])
    aucs = []
    for fold, attackers in enumerate(fitted_attackers):
        noise = None if noise_seed is None else [*noise_seed, fold]
        vectors, groups = generate_vectors(test_shape, [3, fold], extra_shifts, noise)
        by_attacker = attackers.predict_scores(vectors).values()
        aucs.append(
            [[compute_group_auc(x, groups, g) for g in range(shape[0])] for x in by_attacker]
        )
    means = np.mean(aucs, axis=0)
    return np.array([means.mean(axis=1).max(), *means.max(axis=0)])


@cache
def measure_baseline(shape, seed):
    aucs, fitted_attackers = measure_aucs(*generate_vectors(shape, seed))
    return aucs, compute_true_aucs(fitted_attackers, shape)


def is_blocked(before, after) -> bool:
    create_entry = partial(BaselineEntry, test="", gate="", attribute="", subject=0, options={})
    entries = (create_entry(probe_set="", seed=0, metrics={"auc": x}) for x in (before, after))
    result = LimitResult("auc_increase", "", "", LIMIT, "invalid", "")
    comparison = compare_entries(*entries)
    apply_baseline_limit(result, comparison, defaultdict(int))
    apply_signs_of_defect(result, comparison)
    return result.is_blocking


def list_coverage(before, after, true_changes):
    """Return whether the low and the high bound held: overall, and then for each group."""
    pairs = zip(
        *([metric.overall, *metric.by_group.values()] for metric in (before, after)), strict=True
    )
    changes = zip((estimate_change(*pair) for pair in pairs), true_changes, strict=True)
    return [(change.low <= truth, truth <= change.high) for change, truth in changes]


def simulate_harmless_change(shape, run):
    """Return the kind of change, and whether the gate blocked."""
    seed, kind, rng = run // CHANGES_PER_BASELINE, run % 3, np.random.default_rng([1, run])
    vectors, groups = generate_vectors(shape, seed)
    kept = np.ones(len(groups), bool)
    if kind == 0:
        kept[rng.choice(len(groups), rng.integers(1, 6), replace=False)] = False
    else:  # float16 also rounds the intermediate results
        vectors *= 1 + (3e-4, 1e-6)[kind - 1] * rng.standard_normal(vectors.shape, np.float32)
        vectors = vectors.astype(np.float16) if kind == 1 else vectors
    after, _ = measure_aucs(vectors, groups, kept)
    return HARMLESS_CHANGES[kind], is_blocked(measure_baseline(shape, seed)[0], after)


def simulate_retraining(shape, extra_shifts, run):
    """Return whether the gate blocked, the true changes, and the coverage."""
    seed, noise_seed = run // CHANGES_PER_BASELINE, [2, run]
    before, true_before = measure_baseline(shape, seed)
    after, attackers = measure_aucs(*generate_vectors(shape, seed, extra_shifts, noise_seed))
    true_changes = compute_true_aucs(attackers, shape, extra_shifts, noise_seed) - true_before
    return is_blocked(before, after), true_changes, list_coverage(before, after, true_changes)


def simulate_rates(size, images, rate, increase, rng):
    """Yield the coverage for a keep rate and a mean recall, correlated within an identity."""
    identity_ids = np.repeat(np.arange(4 * size), images)
    groups, names, blocks = identity_ids % 4, list("abcd"), assign_blocks(identity_ids // 4)
    latent = 0.8 * rng.standard_normal(4 * size)[identity_ids] + 0.6 * rng.standard_normal(
        len(groups)
    )
    new_latent = 0.95 * latent + (1 - 0.95**2) ** 0.5 * rng.standard_normal(len(groups))
    outcomes = ndtr(latent) < rate, ndtr(new_latent) < rate + increase
    classes = rng.choice(3, len(groups), p=[0.6, 0.3, 0.1])
    keep_rates = (record_keep_rates(x, groups, identity_ids, names, blocks) for x in outcomes)
    yield "keep rate", list_coverage(*keep_rates, [increase] * 5)
    arrays = (PredictionArrays(x, groups, classes, identity_ids) for x in outcomes)
    recalls = (record_mean_recalls(x, names, blocks) for x in arrays)
    yield "mean recall", list_coverage(*recalls, [increase] * 5)


def record_matchers(size, images, threshold, at_fmr, rng):
    """Return the error rates of a matcher and of a noisier one, on four groups."""
    identity_ids = np.repeat(np.arange(4 * size), images)
    noise_scales = rng.uniform(0.4, 1.0, 4 * size)[identity_ids, None]
    vectors = rng.standard_normal((4 * size, 24))[identity_ids]
    vectors += noise_scales * rng.standard_normal(vectors.shape)
    samples = (
        Sample(x, identity_ids % 4, identity_ids, 4)
        for x in (vectors, vectors + 0.3 * rng.standard_normal(vectors.shape))
    )
    blocks = assign_blocks(identity_ids // 4)
    return [ErrorRates(x, threshold, at_fmr).record_metrics(list("abcd"), blocks) for x in samples]


def simulate_matchers(size, images, threshold, at_fmr, run_count):
    """Yield the coverage for the FNMR and the FMR. The truth is the mean change over all runs."""
    runs = [
        record_matchers(size, images, threshold, at_fmr, np.random.default_rng([4, size, run]))
        for run in range(run_count)
    ]
    for name in ("fnmr", "fmr"):
        truth = np.mean([b[name].overall.estimate - a[name].overall.estimate for a, b in runs])
        for before, after in runs:
            yield name.upper(), list_coverage(before[name], after[name], [truth] * 5)


def print_coverage(metric, scenario, runs):
    rates = 100 * np.mean(runs, axis=0)
    cells = (f"{low:.1f} / {high:.1f}" for low, high in (rates[0], rates[1:].mean(axis=0)))
    print(f"| {metric} | {scenario} | {' | '.join(cells)} |", flush=True)


def print_rate_coverage(scenario, outcomes):
    by_metric = defaultdict(list)
    for metric, coverage in outcomes:
        by_metric[metric].append(coverage)
    for metric, runs in by_metric.items():
        print_coverage(metric, scenario, runs)


def main() -> None:
    runs = range(parse_run_count(__doc__))
    print("Coverage in %, low / high\n")
    print("| Change in | People | Overall | Each group |\n|---|---|---|---|")
    for size, images, *rates in ((30, 1, 0.9, -0.05), (200, 1, 0.97, 0), (200, 4, 0.9, -0.02)):
        outcomes = (
            simulate_rates(size, images, *rates, np.random.default_rng(run)) for run in runs
        )
        print_rate_coverage(f"4 x {size}, {images} images", (x for run in outcomes for x in run))
    for size, threshold, at_fmr in ((30, 0.45, None), (100, 0.45, None), (100, None, 0.001)):
        point = f"threshold={threshold}" if threshold else f"at_fmr={at_fmr}"
        outcomes = simulate_matchers(size, 4, threshold, at_fmr, len(runs))
        print_rate_coverage(f"4 x {size}, {point}", outcomes)

    rows = []
    for shape, name, extra_shifts, run_count in (
        (SMALL, "Retrained", 0.15, len(runs)),
        (LARGE, "Retrained, all groups more exposed", 0.155, len(runs) // 2),
        (
            LARGE,
            "Retrained, one group more exposed and the others less",
            [0.79] + [-0.11] * 6,
            len(runs) // 2,
        ),
    ):
        outcomes = (simulate_retraining(shape, extra_shifts, run) for run in range(run_count))
        blocked, changes, coverage = zip(*outcomes, strict=True)
        print_coverage("AUC", f"{shape[0]} x {shape[1]:,}, {name.lower()}", coverage)
        overall, first_group = np.mean(changes, axis=0)[:2]
        rows.append((shape, f"{name}: {overall:+.3f} overall, {first_group:+.3f} in one", blocked))
    for shape in (SMALL, LARGE):
        outcomes = [simulate_harmless_change(shape, run) for run in runs]
        rows += [(shape, x, [b for kind, b in outcomes if kind == x]) for x in HARMLESS_CHANGES]
    print(f"\n| People | Change | Blocked at auc_increase={LIMIT} |\n|---|---|---|")
    for shape, name, blocked in rows:
        print(f"| {shape[0]} x {shape[1]:,} | {name} | {sum(blocked)} of {len(blocked)} |")


if __name__ == "__main__":
    main()
