"""Simulate the coverage of the two parity gates' one-sided 95% bounds.

    python benchmarks/parity_bounds.py [--runs 200]

Prints the tables of docs/method.md. Every run is seeded.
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

from pytest_leakage.metrics.accuracy import PredictionArrays, measure_accuracy
from pytest_leakage.metrics.pairs import PairSample
from pytest_leakage.metrics.verification import ErrorRates
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import rank_within_groups


@dataclass(frozen=True)
class Scenario:
    """One row of the tables.

    Attributes:
        group_sizes: The number of identities in each group.
        mean_images: The mean number of images per identity.
        first_parameters: The first group's recall by class, or its (noise, common offset).
        other_parameters: The same for the other groups.
        pairing: "all" pairs; "roles", with one reference per identity; "list", a sparse list of
            each image with its identity's next one and with `IMPOSTORS_PER_IMAGE` others; or
            "anonymous", a list without identities in which nobody is in two pairs.
        is_threshold_fixed: Whether the true threshold of `at_fmr` is given, and not estimated.
    """

    group_sizes: tuple[int, ...]
    mean_images: int
    first_parameters: tuple[float, ...]
    other_parameters: tuple[float, ...]
    class_priors: tuple[float, ...] = ()
    at_fmr: float = 0.01
    dimensions: int = 24
    pairing: str = "all"
    is_threshold_fixed: bool = False

    @property
    def group_parameters(self):
        other_count = len(self.group_sizes) - 1
        return np.array([self.first_parameters, *[self.other_parameters] * other_count])

    def __str__(self):
        setting = ":".join(f"{100 * prior:g}" for prior in self.class_priors) or self.at_fmr
        if (class_count := len(self.class_priors)) > 3:
            setting = f"{class_count} x {100 / class_count:g}"
        if not self.class_priors:
            setting = f"{self.pairing}, {setting}" + ", fixed" * self.is_threshold_fixed
        parity = "equal" if self.first_parameters == self.other_parameters else "unequal"
        return f"{format_group_sizes(self.group_sizes)} | {self.mean_images} | {setting} | {parity}"


ACCURACY_SCENARIOS = (
    Scenario((100,) * 2, 1, (0.8, 0.8), (0.8, 0.8), (0.5, 0.5)),
    Scenario((500,) * 7, 1, (0.75, 0.85), (0.85, 0.9), (0.5, 0.5)),
    Scenario((300,) * 3, 1, (0.99, 0.99, 0.4), (0.99, 0.99, 0.7), (0.6, 0.36, 0.04)),
    Scenario((200,) * 2, 1, (0.97, 0.99), (0.995, 0.995), (0.5, 0.5)),
    Scenario((40,) * 4, 20, (0.7, 0.8, 0.9), (0.85, 0.9, 0.9), (0.2, 0.3, 0.5)),
    Scenario((2000, 100), 3, (0.9, 0.95), (0.8, 0.9), (0.2, 0.8)),
    Scenario((1000,) * 3, 1, (0.5,) * 100, (0.5,) * 100, (0.01,) * 100),
    Scenario((1000,) * 2, 3, (0.3, *[0.9] * 19), (0.9,) * 20, (0.05,) * 20),
)
VERIFICATION_SCENARIOS = (
    Scenario((100,) * 2, 4, (0.6, 1), (0.6, 1)),
    Scenario((100,) * 4, 4, (0.8, 2.5), (0.6, 1)),
    Scenario((25,) * 2, 8, (0.7, 2), (0.5, 1)),
    Scenario((200,) * 3, 2, (0.5, 2), (0.4, 1), at_fmr=0.001),
    Scenario((300, 40), 3, (0.5, 1), (0.7, 2), at_fmr=0.001),
    Scenario((50,) * 7, 4, (0.3, 1), (0.3, 1)),
    Scenario((300,) * 2, 3, (0.75, 1.6), (0.7, 1), is_threshold_fixed=True),
    Scenario((150,) * 3, 4, (0.8, 2), (0.6, 1), pairing="roles"),
    Scenario((400, 60), 2, (0.6, 1), (0.7, 2), pairing="roles", is_threshold_fixed=True),
    Scenario((500,) * 4, 3, (0.8, 2), (0.6, 1), pairing="list"),
    Scenario((40,) * 2, 25, (0.7, 2.5), (0.6, 1), pairing="list", is_threshold_fixed=True),
    Scenario((300,) * 3, 2, (0.6, 1), (0.6, 1), at_fmr=0.002, pairing="list"),
    Scenario((6000,) * 2, 2, (0.8, 2), (0.7, 1), pairing="anonymous"),
)
IMPOSTORS_PER_IMAGE = 3


def simulate_accuracy(scenario, rng):
    """Yield (metric, estimate, true value), with errors correlated within an identity."""
    groups, identity_ids = generate_rows(scenario.group_sizes, scenario.mean_images, rng)
    recalls, row_count = scenario.group_parameters, len(groups)
    classes = rng.choice(len(scenario.class_priors), row_count, p=scenario.class_priors)
    is_correlated = rng.random(row_count) < 0.7
    identity_draws = rng.random(identity_ids.max() + 1)[identity_ids]
    draws = np.where(is_correlated, identity_draws, rng.random(row_count))
    predictions = PredictionArrays(draws < recalls[groups, classes], groups, classes, identity_ids)
    result, _ = measure_accuracy(predictions, list(map(str, range(len(recalls)))), {})
    true_recalls = recalls.mean(axis=1)
    yield "ratio", result.ratio, true_recalls.min() / true_recalls.max()
    yield "gap", result.gap, np.ptp(true_recalls)
    yield "recall_gap", result.recall_gap, np.ptp(recalls, axis=0).max()
    yield "min_accuracy", result.min_accuracy, true_recalls.min()
    for estimate, true_recall in zip(result.by_group.values(), true_recalls, strict=True):
        yield "each group's recall", estimate, true_recall


def generate_vectors(scenario, groups, identity_ids, rng):
    """Return unit vectors whose noise level varies log-normally between identities."""
    noise, offset = scenario.group_parameters.T
    centers = rng.standard_normal((identity_ids.max() + 1, scenario.dimensions))[identity_ids]
    centers[:, 0] += offset[groups]
    scales = noise[groups] * rng.lognormal(0, 0.3, identity_ids.max() + 1)[identity_ids]
    vectors = centers + scales[:, None] * rng.standard_normal(centers.shape)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@cache
def sample_population_cosines(parameters, identity_count=400_000):
    """Return the sorted genuine and impostor cosines of a large group with these `parameters`."""
    identity_ids, rng = np.repeat(np.arange(identity_count), 2), np.random.default_rng(0)
    scenario = Scenario((identity_count,), 2, parameters, parameters)
    vectors = generate_vectors(scenario, np.zeros_like(identity_ids), identity_ids, rng)
    genuine, *impostor = (
        np.einsum("ij,ij->i", vectors[::2], np.roll(vectors[1::2], shift, axis=0))
        for shift in range(11)
    )
    return np.sort(genuine), np.sort(np.concatenate(impostor))


def generate_verification_sample(scenario, rng):
    """Return the vectors or the listed pairs of one run."""
    sizes, pairing = scenario.group_sizes, scenario.pairing
    groups, identity_ids = generate_rows(sizes, scenario.mean_images, rng)
    if pairing == "anonymous":  # of every three identities, one is a genuine pair
        groups = np.repeat(np.arange(len(sizes)), 4 * np.array(sizes) // 3)
        identity_ids = np.cumsum(np.arange(len(groups)) % 4 != 1)
    vectors = generate_vectors(scenario, groups, identity_ids, rng)
    if pairing in ("all", "roles"):
        is_reference = rank_within_groups(identity_ids) == 0 if pairing == "roles" else None
        return Sample(vectors, groups, identity_ids, len(sizes), is_reference)
    if pairing == "anonymous":
        rows = np.arange(len(groups)).reshape(-1, 2).T
    else:
        linked = np.flatnonzero(identity_ids[:-1] == identity_ids[1:])
        first = np.repeat(np.arange(len(groups)), IMPOSTORS_PER_IMAGE)
        second = rng.integers(
            *(np.searchsorted(groups, groups[first], x) for x in ("left", "right"))
        )
        impostors = np.stack([first, second])[:, identity_ids[first] != identity_ids[second]]
        rows = np.hstack([[linked, linked + 1], impostors])
    scores, ids = np.einsum("ij,ij->i", *vectors[rows]), identity_ids[rows]
    units = ids[[0, 0]] if pairing == "anonymous" else ids
    return PairSample(scores, ids[0] == ids[1], groups[rows[0]], units, len(sizes))


def simulate_verification(scenario, rng):
    """Yield (metric, estimate, true value).

    The true FNMR is at the true threshold of `at_fmr`, and the true FMR at the threshold used.
    """
    sizes = np.array(scenario.group_sizes)
    impostor_weights = sizes**2 if scenario.pairing in ("all", "roles") else sizes
    cosines = [sample_population_cosines(tuple(x)) for x in scenario.group_parameters]
    grid = np.linspace(0, 1, 2001)
    fmr_curves = [1 - np.searchsorted(impostor, grid) / len(impostor) for _, impostor in cosines]
    pooled_curve = np.average(fmr_curves, axis=0, weights=impostor_weights)
    threshold = float(np.interp(-scenario.at_fmr, -pooled_curve, grid))
    point = (threshold, None) if scenario.is_threshold_fixed else (None, scenario.at_fmr)
    error_rates = ErrorRates(generate_verification_sample(scenario, rng), *point)
    result = error_rates.summarize_parity(list(map(str, range(len(sizes)))))
    fnmrs = np.array([np.searchsorted(genuine, threshold) / len(genuine) for genuine, _ in cosines])
    fmrs = np.array([np.interp(result.threshold, grid, curve) for curve in fmr_curves])
    yield "fnmr_gap", result.fnmr_gap, np.ptp(fnmrs)
    yield "fmr_ratio", result.fmr_ratio, fmrs.max() / fmrs.min()
    for name, rates, weights in (("fnmr", fnmrs, sizes), ("fmr", fmrs, impostor_weights)):
        overall = np.average(rates, weights=weights)
        yield name, getattr(result, name), rates.max()
        yield f"relative_{name}", getattr(result, f"relative_{name}"), max(rates.max() / overall, 1)
        yield f"overall_{name}", getattr(result, f"overall_{name}"), overall
        for group, rate in zip(result.by_group.values(), rates, strict=True):
            yield f"each {name.upper()}", getattr(group, name), rate


def main():
    run_count = parse_run_count(__doc__)
    for setting, scenarios, simulator in (
        ("Classes, %", ACCURACY_SCENARIOS, simulate_accuracy),
        ("Pairs, FMR", VERIFICATION_SCENARIOS, simulate_verification),
    ):
        results = {row: run_simulation(row, run_count, [simulator]) for row in scenarios}
        print_table(f"People | Images | {setting} | Groups", results, COVERAGE)


if __name__ == "__main__":
    main()
