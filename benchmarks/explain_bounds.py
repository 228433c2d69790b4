"""Simulate the coverage of the confidence bounds on background reliance.

python benchmarks/explain_bounds.py [--runs 2000]
"""

import argparse

import numpy as np

from pytest_leakage.explain.sampling import estimate_mean

# A sampler of per-identity shares, and their true mean.
POPULATIONS = {
    "low": (lambda rng, size: rng.beta(2, 18, size), 0.1),
    "high variance": (lambda rng, size: rng.beta(2, 2, size), 0.5),
    "binary": (lambda rng, size: (rng.random(size) < 0.3) * 1.0, 0.3),
    "5% outliers": (lambda rng, size: np.where(rng.random(size) < 0.05, 1, 0.1), 0.145),
}
SAMPLINGS = ("one image", "five images", "correlated with fill image", "top decile missing")


def simulate_coverage(population, sampling, identity_count, runs, seed=0):
    """Return the coverage of the lower and upper bounds, and the mean upper margin."""
    draw_shares, true_mean = POPULATIONS[population]
    rng, results = np.random.default_rng(seed), []
    for _ in range(runs):
        shares, identity_ids = draw_shares(rng, identity_count), np.arange(identity_count)
        if sampling == "five images":
            shares, identity_ids = shares.repeat(5), identity_ids.repeat(5)
        elif sampling == "correlated with fill image":
            shares = (shares + np.roll(shares, 1)) / 2
        elif sampling == "top decile missing":
            shares[np.argsort(shares)[-(identity_count // 10) :]] = np.nan
        interval = estimate_mean(shares, identity_ids).compute_interval()
        upper_margin = interval.high - interval.estimate
        results.append((interval.low <= true_mean, true_mean <= interval.high, upper_margin))
    return np.mean(results, axis=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    print("| Shares | Identities | Lower coverage | Upper coverage | Upper margin |\n" + "|---" * 5)
    for population in POPULATIONS:
        for size in (14, 40, 100):
            rows = np.array([simulate_coverage(population, name, size, runs) for name in SAMPLINGS])
            low, high = rows[:, :2].min(axis=0)
            print(f"| {population} | {size} | {low:.3f} | {high:.3f} | {rows[0, 2]:.3f} |")
