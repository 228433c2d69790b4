"""Check and time the identification gate. Prints the figures of docs/identification.md.

    python benchmarks/identification.py
    python benchmarks/identification.py BFW_DIRECTORY MOBILEFACENET.onnx [CACHE_DIRECTORY]

BFW is laid out as <ethnicity>_<gender>/<person>/<image>. Times are CPU seconds on one thread.
"""

import resource
import sys
from pathlib import Path

import numpy as np
from parity import format_estimate, time_call
from threadpoolctl import threadpool_limits

from pytest_leakage import Embeddings, ProbeSet, embed, measure_identification_parity
from pytest_leakage.models import ArcFace

TIMING_REPEATS = 3


def find_neighbors(references, probes, metric):
    """Two neighbors suffice for both searches: at most one is the mate."""
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=2, algorithm="brute", metric=metric)
    return index.fit(references).kneighbors(probes)


def multiply_matrices(references, probes, block_size=500):
    """The least that an exact search in float32 can cost."""
    output = np.empty((block_size, len(references)), np.float32)
    for block in np.split(probes, len(probes) // block_size):
        np.matmul(block, references.T, out=output)


def benchmark_speed(identity_count=20_000, dimensions=512):
    """Print the time of the whole measurement, with its checks and bounds, and scikit-learn's."""
    rng, identity_ids = np.random.default_rng(0), np.tile(np.arange(identity_count), 2)
    vectors = rng.standard_normal((identity_count, dimensions), dtype=np.float32)[identity_ids]
    vectors += 1.5 * rng.standard_normal(vectors.shape, dtype=np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    labels = {"group": identity_ids % 8, "role": np.repeat(["reference", "probe"], identity_count)}

    def measure_parity(metric):
        embeddings = Embeddings(vectors, labels, identity_ids)
        return measure_identification_parity(embeddings, at_fpir=0.01, comparator=metric)

    metrics = "cosine", "euclidean"
    for metric in metrics:  # before scikit-learn raises the peak
        measure_parity(metric)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    print("| Comparator | Ours | scikit-learn | Ratio |\n|---|---|---|---|")
    for metric in metrics:
        calls = (measure_parity, metric), (find_neighbors, *np.split(vectors, 2), metric)
        times = [[time_call(*call)[1] for call in calls] for _ in range(TIMING_REPEATS)]
        ours, theirs = np.median(times, axis=0)
        print(f"| {metric} | {ours:.1f} s | {theirs:.1f} s | {theirs / ours:.1f}x |")
    print(
        f"The matrix product alone: {time_call(multiply_matrices, *np.split(vectors, 2))[1]:.1f} s"
    )


def compute_reference_rates(vectors, groups, identities, is_reference, at_fpir):
    """Return each group's (FPIR, FNIR) in float64, with every score in memory."""
    vectors = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    scores = vectors[~is_reference] @ vectors[is_reference].T
    is_mate, groups = (
        identities[~is_reference, None] == identities[is_reference],
        groups[~is_reference],
    )
    mates, non_mates = (np.where(mask, scores, -np.inf).max(axis=1) for mask in (is_mate, ~is_mate))
    cutoff = np.sort(non_mates)[-1 - int(at_fpir * len(non_mates))]
    errors = np.array([non_mates > cutoff, (mates <= cutoff) | (mates <= non_mates)])
    return {str(name): errors[:, groups == name].mean(axis=1) for name in np.unique(groups)}


def benchmark_bfw(directory, model_path, cache_directory=None, at_fpir=0.01):
    """Print the rates with each person's first file enrolled, and their error against numpy."""
    paths = sorted(Path(directory).glob("*/*/*"))
    groups, identities = np.array([path.parts[-3:-1] for path in paths]).T
    is_reference = np.r_[True, identities[1:] != identities[:-1]]
    labels = {"group": groups, "role": np.where(is_reference, "reference", "probe")}
    probe_set = ProbeSet(paths, labels, identities)
    embeddings = embed(probe_set, ArcFace(model_path), cache_dir=cache_directory)
    parity = measure_identification_parity(embeddings, at_fpir=at_fpir)

    # Of exact duplicates, keep the reference if there is one.
    order = np.argsort(~is_reference, kind="stable")
    rows = order[np.unique(embeddings.vectors[order], axis=0, return_index=True)[1]]
    arrays = embeddings.vectors, groups, identities, is_reference
    expected = compute_reference_rates(*(array[rows] for array in arrays), at_fpir)
    print(
        f"\n{len(rows):,} distinct, gallery {parity.gallery_size}, threshold {parity.threshold:.4f}"
    )
    print("| Group | FPIR, % | FNIR | Difference in FPIR, FNIR |\n|---|---|---|---|")
    for name, rates in parity.by_group.items():
        errors = np.abs(expected[name] - (rates.fpir.estimate, rates.fnir.estimate))
        fpir, fnir = format_estimate(rates.fpir, 100, 2), format_estimate(rates.fnir)
        print(f"| {name} | {fpir} | {fnir} | {errors[0]:.1g}, {errors[1]:.1g} |")
    for name in ("fpir_ratio", "overall_fpir", "overall_fnir"):
        print(name, format_estimate(getattr(parity, name)))


if __name__ == "__main__":
    if sys.argv[1:]:
        benchmark_bfw(*sys.argv[1:])
    else:
        with threadpool_limits(1):
            benchmark_speed()
