"""Compare the parity metrics with fairlearn and scikit-learn. Prints the tables of docs/parity.md.

    python benchmarks/parity.py [BFW_DIRECTORY MOBILEFACENET.onnx [CACHE_DIRECTORY]]

BFW is laid out as <ethnicity>_<gender>/<person>/<image>.
"""

import sys
import time
import tracemalloc
from dataclasses import astuple
from pathlib import Path

import numpy as np
from fairlearn.metrics import MetricFrame
from sklearn.metrics import balanced_accuracy_score, roc_curve
from sklearn.metrics.pairwise import cosine_similarity

from pytest_leakage import (
    Embeddings,
    Predictions,
    ProbeSet,
    embed,
    measure_accuracy_parity,
    measure_verification_parity,
)
from pytest_leakage.models import MTCNN, ArcFace

# A tenth of the usual number of resamples, which favors fairlearn in the timing.
BOOTSTRAP_OPTIONS = {"n_boot": 100, "ci_quantiles": [0.05, 0.95], "random_state": 0}


def time_call(function, *args, **kwargs):
    """Return the result of the call and its CPU seconds."""
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def compute_fairlearn_ratio(truth, predicted, groups, **bootstrap_options):
    return MetricFrame(
        metrics=balanced_accuracy_score,
        y_true=truth,
        y_pred=predicted,
        sensitive_features=groups,
        **bootstrap_options,
    ).ratio()


def compute_accuracy_ratio(truth, predicted, groups):
    return measure_accuracy_parity(Predictions(truth, predicted, {"group": groups})).ratio.estimate


def compute_reference_rates(vectors, groups, identity_ids, at_fmr):
    """Return the threshold and each group's (FMR, FNMR), with every pair in memory."""
    pairs = {}
    for name in np.unique(groups):
        mask = groups == name
        upper_triangle = np.triu_indices(mask.sum(), 1)
        is_genuine = (identity_ids[mask, None] == identity_ids[mask])[upper_triangle]
        pairs[str(name)] = is_genuine, cosine_similarity(vectors[mask])[upper_triangle]
    pooled = map(np.concatenate, zip(*pairs.values(), strict=True))
    fmrs, _, thresholds = roc_curve(*pooled, drop_intermediate=False)
    threshold = thresholds[np.searchsorted(fmrs, at_fmr, "right") - 1]
    return threshold, {
        name: ((scores[~is_genuine] >= threshold).mean(), (scores[is_genuine] < threshold).mean())
        for name, (is_genuine, scores) in pairs.items()
    }


def benchmark_accuracy(item_counts=(700, 7_000, 70_000)):
    """Print the difference from fairlearn's accuracy ratio, and both timings."""
    print("| Items | Difference in ratio | Ours | fairlearn | Ratio |\n|---|---|---|---|---|")
    for size in item_counts:
        rng = np.random.default_rng(size)
        groups, truth = rng.integers(7, size=size), rng.integers(5, size=size)
        predicted = np.where(rng.random(size) < 0.7 + 0.02 * groups, truth, rng.permutation(truth))
        data = truth, predicted, groups
        actual, seconds = time_call(compute_accuracy_ratio, *data)
        expected, reference_seconds = time_call(compute_fairlearn_ratio, *data, **BOOTSTRAP_OPTIONS)
        times = f"{seconds:.3f} s | {reference_seconds:.1f} s | {reference_seconds / seconds:.0f}x"
        print(f"| {size:,} | {abs(actual - expected):.1g} | {times} |")


def benchmark_memory(image_count=20_000, dimensions=512):
    """Print the time and peak memory of verification on two groups, which gives the most pairs."""
    rng, identity_ids = np.random.default_rng(0), np.arange(image_count) // 10
    vectors = rng.standard_normal((image_count // 10, dimensions), dtype=np.float32)[identity_ids]
    vectors += 2 * rng.standard_normal(vectors.shape, dtype=np.float32)
    tracemalloc.start()
    embeddings = Embeddings(vectors, {"group": identity_ids % 2}, identity_ids)
    _, seconds = time_call(measure_verification_parity, embeddings, at_fmr=0.001)
    peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    cost = f"{seconds:.1f} s, peak {peak_megabytes:.0f} MB"
    print(f"\n{image_count:,} images of {dimensions} dimensions: {cost}")


def benchmark_bfw(directory, model_path, cache_directory=None, at_fmr=0.001):
    """Print the verification rates on BFW, and their differences from the reference."""
    paths = sorted(Path(directory).glob("*/*/*"))
    labels = {"group": [path.parts[-3] for path in paths]}
    probe_set = ProbeSet(paths, labels, [path.parent for path in paths])
    embeddings = embed(probe_set, ArcFace(model_path), MTCNN(), cache_dir=cache_directory)
    parity, seconds = time_call(measure_verification_parity, embeddings, at_fmr=at_fmr)

    rows = np.unique(embeddings.vectors, axis=0, return_index=True)[1]
    groups = np.array(embeddings.labels["group"])[embeddings.kept][rows]
    identity_ids = np.unique(embeddings.identity, return_inverse=True)[1][embeddings.kept][rows]
    (threshold, expected), reference_seconds = time_call(
        compute_reference_rates, embeddings.vectors[rows], groups, identity_ids, at_fmr
    )
    times = f"{seconds:.1f} s, and {reference_seconds:.1f} s directly"
    print(f"\n{embeddings}, {len(rows):,} distinct. {times}")
    print(f"threshold {parity.threshold:.6f}, and {threshold:.6f} directly")
    print("| Group | FMR, per 1,000 | FNMR | Difference in FMR, FNMR |\n|---|---|---|---|")
    for name, rates in parity.by_group.items():
        errors = np.abs(np.subtract(expected[name], (rates.fmr.estimate, rates.fnmr.estimate)))
        fmr, fnmr = format_estimate(rates.fmr, 1000, 2), format_estimate(rates.fnmr)
        print(f"| {name} | {fmr} | {fnmr} | {errors[0]:.1g}, {errors[1]:.1g} |")
    for name in ("fnmr", "fnmr_gap", "fmr_ratio", "overall_fnmr"):
        print(name, format_estimate(getattr(parity, name)))
    print("max/geomean", parity.max_over_geomean, "GARBE", parity.garbe)


def format_estimate(estimate, scale=1, digits=3):
    point, low, high = (f"{scale * value:.{digits}f}" for value in astuple(estimate))
    return f"{point} ({low} to {high})"


if __name__ == "__main__":
    benchmark_accuracy()
    benchmark_memory()
    if sys.argv[1:]:
        benchmark_bfw(*sys.argv[1:])
