"""Simulate the coverage of the identification gate's one-sided 95% bounds.

    python benchmarks/identification_bounds.py [--runs 200]

Prints the table of docs/identification.md. Every run is seeded. A true rate is the mean over new
probes and new galleries of the same size, so the bounds must allow for who was enrolled too.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from bounds import (
    COVERAGE,
    format_group_sizes,
    generate_rows,
    parse_run_count,
    print_table,
    run_simulation,
)
from parity_bounds import Scenario, generate_vectors

from pytest_leakage.metrics.comparators import Comparator
from pytest_leakage.metrics.gallery_search import SearchItems, search_gallery
from pytest_leakage.metrics.identification import SearchErrorRates
from pytest_leakage.stats.sample import Sample

POPULATION_PROBES = 400_000


@dataclass(frozen=True)
class SearchScenario(Scenario):
    """Every identity has one reference, and `mean_images` probes. `at_fmr` is the overall FPIR.

    Attributes:
        is_fixed: Whether the gate gets the true threshold of that FPIR, instead of `at_fpir`.
    """

    is_fixed: bool = False

    def __str__(self):
        point = f"{'threshold' if self.is_fixed else 'at_fpir'}, {self.at_fmr}"
        parity = "equal" if self.first_parameters == self.other_parameters else "unequal"
        return f"{format_group_sizes(self.group_sizes)} | {self.mean_images} | {point} | {parity}"


SCENARIOS = (
    SearchScenario((200,) * 2, 1, (0.5, 1), (0.5, 1), at_fmr=0.1),
    SearchScenario((200,) * 2, 1, (0.5, 1), (0.5, 1), at_fmr=0.1, is_fixed=True),
    SearchScenario((100,) * 4, 4, (0.6, 2.5), (0.4, 1), at_fmr=0.05),
    SearchScenario((100,) * 4, 4, (0.6, 2.5), (0.4, 1), at_fmr=0.05, is_fixed=True),
    SearchScenario((25,) * 2, 12, (0.5, 2), (0.3, 1), at_fmr=0.1, is_fixed=True),
    SearchScenario((500,) * 3, 2, (0.2, 2), (0.15, 1), at_fmr=0.01, is_fixed=True),
    SearchScenario((600, 60), 3, (0.4, 1), (0.6, 3), at_fmr=0.02),
    SearchScenario((50,) * 7, 4, (0.3, 1), (0.3, 1), at_fmr=0.3, is_fixed=True),
    SearchScenario((1500,) * 2, 1, (0.4, 2), (0.3, 1), at_fmr=0.001, is_fixed=True),
)


def generate_items(scenario, rng):
    groups, identity_ids = generate_rows(scenario.group_sizes, scenario.mean_images, rng)
    first_rows = np.unique(identity_ids, return_index=True)[1]
    groups, identity_ids = (np.concatenate([x[first_rows], x]) for x in (groups, identity_ids))
    vectors = generate_vectors(scenario, groups, identity_ids, rng)
    sample = Sample(vectors, groups, identity_ids, len(scenario.group_sizes))
    rows = np.split(np.arange(len(sample)), [len(first_rows)])
    return SearchItems(*map(sample.select_rows, rows), *rows)


@cache
def sample_population_scores(scenario):
    """Return the true threshold, and by group the sorted non-mate scores and rank-1 mate scores.

    They are computed without the code under test, from many independent galleries.
    """
    rng, parts = np.random.default_rng(0), []
    for _ in range(POPULATION_PROBES // (sum(scenario.group_sizes) * scenario.mean_images)):
        items = generate_items(scenario, rng)
        probes, rows = items.probes, np.arange(len(items.probes))
        scores = probes.vectors.astype("f4") @ items.references.vectors.astype("f4").T
        mates = scores[rows, probes.identity_ids]
        scores[rows, probes.identity_ids] = -np.inf
        non_mates = scores.max(axis=1)
        parts.append((non_mates, np.where(mates > non_mates, mates, -np.inf), probes.groups))
    non_mates, mates, groups = map(np.concatenate, zip(*parts, strict=True))
    # Groups with the same parameters have the same true rates, so they are pooled.
    kinds = np.unique(scenario.group_parameters, axis=0, return_inverse=True)[1]
    masks = [kinds[groups] == kind for kind in kinds]
    threshold = float(np.quantile(non_mates, 1 - scenario.at_fmr))
    return threshold, *([np.sort(x[mask]) for mask in masks] for x in (non_mates, mates))


def simulate_identification(scenario, rng):
    """Yield (metric, estimate, true value).

    The true FNIR is at the true threshold, and the true FPIR at the one that the gate used.
    """
    threshold, non_mates, mates = sample_population_scores(scenario)
    searches = search_gallery(generate_items(scenario, rng), Comparator())
    operating_point = (threshold, None) if scenario.is_fixed else (None, scenario.at_fmr)
    names = list(map(str, range(len(scenario.group_sizes))))
    result = SearchErrorRates(searches, *operating_point).summarize_parity(names)
    used_threshold = np.float32(result.threshold)
    fpirs = np.array([1 - np.searchsorted(x, used_threshold) / len(x) for x in non_mates])
    fnirs = np.array([np.searchsorted(x, np.float32(threshold)) / len(x) for x in mates])
    yield "fpir", result.fpir, fpirs.max()
    yield "fnir", result.fnir, fnirs.max()
    yield "fpir_ratio", result.fpir_ratio, fpirs.max() / fpirs.min()
    yield "overall_fpir", result.overall_fpir, np.average(fpirs, weights=scenario.group_sizes)
    for rates, fpir, fnir in zip(result.by_group.values(), fpirs, fnirs, strict=True):
        yield "each FPIR", rates.fpir, fpir
        yield "each FNIR", rates.fnir, fnir


def main():
    run_count = parse_run_count(__doc__)
    results = {row: run_simulation(row, run_count, [simulate_identification]) for row in SCENARIOS}
    print_table("People | Probes | Operating point, FPIR | Groups", results, COVERAGE)


if __name__ == "__main__":
    main()
