"""Simulate the coverage and power of the leakage gate's one-sided 95% bounds.

    python benchmarks/bounds.py [--runs 200]

Prints the tables of docs/method.md. Every run is seeded.
"""

import argparse
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.metrics import roc_curve

from pytest_leakage import Embeddings, assert_leakage_below
from pytest_leakage.attackers.cross_fitting import cross_fit_attackers, run_in_threads
from pytest_leakage.config.specs import ATTACKERS
from pytest_leakage.metrics.keep_rates import measure_keep_rates
from pytest_leakage.metrics.leakage import estimate_tprs
from pytest_leakage.stats.auc import compute_group_auc
from pytest_leakage.stats.sample import Sample

AT_FPR = 0.01
CLEAN_RUN_COUNT = 200
MARGIN = 0.05  # power is the fraction of bounds within this distance of the true value
COVERAGE, POWER = slice(0, 2), slice(2, 4)  # of the rates from `run_simulation`


@dataclass(frozen=True)
class Scenario:
    """One row of the tables.

    Attributes:
        group_sizes: The number of identities in each group.
        mean_images: The mean number of images per identity.
        leak: `none`, `shift` (of every mean), `one` (of a single group's mean) or `spread`.
        keep_rates: The keep rate of the first group, and of the others.
    """

    group_sizes: tuple[int, ...]
    dimensions: int
    mean_images: int
    leak: str
    strength: float
    keep_rates: tuple[float, float]

    def __str__(self) -> str:
        sizes = format_group_sizes(self.group_sizes)
        return f"{sizes} | {self.dimensions} | {self.mean_images} | {self.leak}"


SCENARIOS = (
    Scenario((200,) * 2, 8, 1, "none", 0, (0.97, 0.97)),
    Scenario((200,) * 2, 8, 1, "shift", 2.2, (0.90, 0.97)),
    Scenario((200,) * 2, 768, 1, "shift", 1.3, (0.995, 0.995)),
    Scenario((200,) * 2, 32, 8, "none", 0, (0.95, 0.95)),
    Scenario((200,) * 4, 16, 4, "shift", 0.6, (0.85, 0.95)),
    Scenario((500,) * 2, 16, 1, "spread", 1.8, (0.7, 0.8)),
    Scenario((300,) * 7, 64, 1, "none", 0, (0.974, 0.974)),
    Scenario((200,) * 7, 128, 1, "shift", 1.2, (0.95, 0.98)),
    Scenario((200,) * 14, 16, 1, "one", 1.5, (0.9, 0.97)),
    Scenario((3800, 200), 16, 1, "none", 0, (0.97, 0.97)),
    Scenario((3800, 200), 8, 1, "shift", 0.7, (0.98, 0.93)),
    Scenario((5000,) * 2, 8, 1, "shift", 0.15, (0.96, 0.97)),
)


def generate_rows(group_sizes, mean_images, rng):
    """Return each row's group and identity id. An identity has 1 to 2 * mean_images - 1 rows."""
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    identity_ids = np.repeat(np.arange(len(groups)), rng.integers(1, 2 * mean_images, len(groups)))
    return groups[identity_ids], identity_ids


def generate_sample(scenario, group_sizes, mean_images, rng) -> Sample:
    """Return normal vectors with the leak of `scenario`."""
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    centers = rng.standard_normal((len(groups), scenario.dimensions), dtype=np.float32)
    if scenario.leak == "spread":
        centers[np.arange(len(groups)), groups] *= scenario.strength
    elif scenario.leak != "none":
        shifted = np.flatnonzero((groups == 0) | (scenario.leak == "shift"))
        centers[shifted, groups[shifted]] += scenario.strength
    row_groups, identity_ids = generate_rows(group_sizes, mean_images, rng)
    vectors = centers[identity_ids]
    if scenario.mean_images > 1:
        vectors += 0.4 * rng.standard_normal(vectors.shape, dtype=np.float32)
    return Sample(vectors, row_groups, identity_ids, len(group_sizes))


def compute_auc_and_tpr(scores, groups, group):
    fprs, tprs, _ = roc_curve(groups == group, scores[:, group])
    return compute_group_auc(scores, groups, group), np.interp(AT_FPR, fprs, tprs)


def simulate_auc(scenario, rng):
    """Yield (metric, estimate, true value). The truth is measured on 5x as many new identities."""
    sample = generate_sample(scenario, scenario.group_sizes, scenario.mean_images, rng)
    (result,) = cross_fit_attackers(sample, ATTACKERS, {}, seed=0)
    groups = range(sample.group_count)
    test_sizes = (max(sum(scenario.group_sizes), 2000) // len(groups),) * len(groups)

    def compute_test_metrics(attackers, test_sample):
        return [
            [compute_auc_and_tpr(scores, test_sample.groups, group) for group in groups]
            for scores in attackers.predict_scores(test_sample.vectors).values()
        ]

    jobs = [
        partial(compute_test_metrics, attackers, generate_sample(scenario, test_sizes, 1, rng))
        for attackers in result.fitted_attackers
    ]
    true_aucs, true_tprs = np.moveaxis(np.mean(run_in_threads(jobs), axis=0), -1, 0)
    yield "auc", result.auc, true_aucs.mean(axis=1).max()
    yield "group_auc", result.worst_group_auc, true_aucs.max()
    yield "group_tpr", estimate_tprs(result, sample, AT_FPR)[0], true_tprs.max()
    for group in groups:
        yield "each group's AUC", result.estimate_group_auc(group), true_aucs[:, group].max()


def simulate_keep_rates(scenario, rng):
    """Yield (metric, estimate, true value), with outcomes correlated within an identity."""
    sample = generate_sample(scenario, scenario.group_sizes, scenario.mean_images, rng)
    true_rates = np.repeat(scenario.keep_rates, (1, sample.group_count - 1))
    identity_draws = rng.random(sample.identity_ids.max() + 1)[sample.identity_ids]
    draws = np.where(rng.random(len(sample)) < 0.8, identity_draws, rng.random(len(sample)))
    kept, names = draws < true_rates[sample.groups], list(map(str, range(sample.group_count)))
    result = measure_keep_rates(kept, sample.groups, sample.identity_ids, names)
    yield "keep_rate_gap", result.gap, np.ptp(true_rates)
    yield "min_keep_rate", result.worst, true_rates.min()
    for estimate, true_rate in zip(result.by_group.values(), true_rates, strict=True):
        yield "each keep rate", estimate, true_rate


def run_simulation(scenario, run_count, simulators) -> dict[str, np.ndarray]:
    """Return, by metric, the coverage of the low and the high bound, then the power of each."""
    outcomes = defaultdict(list)
    for run in range(run_count):
        seed = [*scenario.group_sizes, scenario.dimensions, scenario.mean_images, run]
        for simulator in simulators:
            for metric, bounds, true_value in simulator(scenario, np.random.default_rng(seed)):
                is_covered = bounds.low <= true_value, true_value <= bounds.high
                is_tight = true_value - bounds.low <= MARGIN, bounds.high - true_value <= MARGIN
                outcomes[metric].append((*is_covered, *is_tight))
    return {metric: np.mean(rows, axis=0) for metric, rows in outcomes.items()}


def measure_clean_pass_rate(run_count: int, dimensions: int = 64) -> float:
    """Return how often the whole gate passes auc=0.55 on 7 groups of 300 with no leak."""
    pass_count = 0
    for run in range(run_count):
        vectors = np.random.default_rng([7, run]).standard_normal((2100, dimensions))
        with suppress(AssertionError):
            assert_leakage_below(Embeddings(vectors, {"g": np.arange(2100) % 7}), auc=0.55)
            pass_count += 1
    return pass_count / run_count


def format_group_sizes(sizes) -> str:
    return f"{len(sizes)} x {sizes[0]}" if len(set(sizes)) == 1 else ":".join(map(str, sizes))


def print_table(header, results, statistic) -> None:
    """Print `COVERAGE` or `POWER` in Markdown. `header` names a scenario's four columns."""
    by_scenario = list(results.values())
    overall = {name: np.mean([row[name] for row in by_scenario], axis=0) for name in by_scenario[0]}
    print(f"\n| {header} |", " | ".join(overall), "|")
    print("|---" * (4 + len(overall)) + "|")
    for scenario, by_metric in {**results, "**All** | | |": overall}.items():
        pairs = (100 * rates[statistic] for rates in by_metric.values())
        print(f"| {scenario} |", " | ".join(f"{low:.1f} / {high:.1f}" for low, high in pairs), "|")


def parse_run_count(description) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=200)
    return parser.parse_args().runs


def main() -> None:
    run_count, simulators = parse_run_count(__doc__), (simulate_auc, simulate_keep_rates)
    results = {scenario: run_simulation(scenario, run_count, simulators) for scenario in SCENARIOS}
    for title, statistic in (("Coverage", COVERAGE), (f"Power at a margin of {MARGIN}", POWER)):
        print(f"\n{title}, low / high, in % of {run_count} runs")
        print_table("People | Dimensions | Images | Leak", results, statistic)
    pass_rate = measure_clean_pass_rate(CLEAN_RUN_COUNT)
    print(f"\nA clean model with 7 groups of 300 passes auc=0.55 in {pass_rate:.1%}")


if __name__ == "__main__":
    main()
