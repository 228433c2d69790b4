"""Check comparators, roles and score tables against numpy. Prints tables of docs/parity.md.

    python benchmarks/parity_pairs.py [BFW_DIRECTORY MOBILEFACENET.onnx [CACHE_DIRECTORY]]

BFW is laid out as <ethnicity>_<gender>/<person>/<image>.
"""

import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pandas as pd
from parity import time_call
from PIL import Image
from scipy.spatial.distance import cdist

from pytest_leakage import Embeddings, PairScores, ProbeSet, embed, measure_verification_parity
from pytest_leakage.metrics.verification import FMR_METRICS, FNMR_METRICS
from pytest_leakage.models import MTCNN, ArcFace
from pytest_leakage.utils.arrays import encode_labels, rank_within_groups

AT_FMR = 0.001


def benchmark_tables(pair_count=1_000_000, identity_count=20_000):
    """Print the time to read and measure a table of scores, with all bounds."""
    rng = np.random.default_rng(0)
    first, is_genuine = rng.integers(identity_count, size=pair_count), rng.random(pair_count) < 0.25
    offsets = 8 * rng.integers(1, identity_count // 8, pair_count) * ~is_genuine
    table = pd.DataFrame(
        {
            "score": rng.normal(0.5 * is_genuine, 0.1),
            "is_genuine": is_genuine.astype(int),
            "identity1": first,
            "identity2": (first + offsets) % identity_count,
            "race": np.array(list("abcdefgh"))[first % 8],
        }
    )
    with tempfile.TemporaryDirectory() as directory:
        for name, write in (("pairs.csv", table.to_csv), ("pairs.parquet", table.to_parquet)):
            write(path := Path(directory, name), index=False)
            pairs, read_seconds = time_call(PairScores.from_table, path)
            _, seconds = time_call(measure_verification_parity, pairs, at_fmr=AT_FMR)
            print(f"{pair_count:,} scores in {name}: {read_seconds + seconds:.1f} s")


def compute_manhattan_similarities(references, probes):
    return -cdist(references, probes, "cityblock")


def list_pairs(vectors, groups, is_reference, metric):
    """Return the two rows and the similarity of every pair within a group, in float64."""
    parts = []
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        mask = np.triu(np.ones((len(rows),) * 2, bool), 1)
        if is_reference is not None:
            mask = is_reference[rows, None] & ~is_reference[rows]
        similarities = (metric == "cosine") - cdist(vectors[rows], vectors[rows], metric)
        parts.append((*(rows[side] for side in np.nonzero(mask)), similarities[mask]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def find_matches(scores, is_genuine):
    impostor = np.sort(scores[~is_genuine])
    return scores > impostor[-1 - int(AT_FMR * len(impostor))]


def compute_metrics(scores, is_genuine, groups):
    """Return the eight metrics at `AT_FMR`."""
    is_error, metrics = find_matches(scores, is_genuine) != is_genuine, {}
    for name, mask in (("fmr", ~is_genuine), ("fnmr", is_genuine)):
        rates = np.bincount(groups[mask], is_error[mask]) / np.bincount(groups[mask])
        overall = is_error[mask].mean()
        metrics |= {name: rates.max(), f"overall_{name}": overall}
        metrics[f"relative_{name}"] = rates.max() / overall
        metrics |= {"fmr_ratio": rates.max() / rates.min()} if name == "fmr" and rates.all() else {}
    return metrics | {"fnmr_gap": np.ptp(rates)}


def compare_protocols(vectors, groups, identity_ids):
    """Print the largest relative differences from numpy, and between vectors and a score table."""
    ranks, group_ids = rank_within_groups(identity_ids), encode_labels(groups)
    print("\n| Protocol | Pairs | overall_fnmr | relative_fmr | relative_fnmr | numpy | Table |")
    for title, comparator, metric, max_images, has_roles in (
        ("cosine", "cosine", "cosine", 25, False),
        ("cosine, first image as reference", "cosine", "cosine", 25, True),
        ("euclidean, 5 images each", "euclidean", "euclidean", 5, False),
        ("a function, 5 images each, roles", compute_manhattan_similarities, "cityblock", 5, True),
    ):
        rows = ranks < max_images
        ids, is_reference = identity_ids[rows], ranks[rows] == 0 if has_roles else None
        labels = {"group": groups[rows]}
        labels |= {"role": np.where(is_reference, "reference", "probe")} if has_roles else {}
        embeddings = Embeddings(vectors[rows], labels, ids)
        actual = measure_verification_parity(embeddings, at_fmr=AT_FMR, comparator=comparator)
        first, second, scores = list_pairs(vectors[rows], groups[rows], is_reference, metric)
        is_genuine = ids[first] == ids[second]
        expected = compute_metrics(scores, is_genuine, group_ids[rows][first])
        error = max(abs(getattr(actual, name).estimate / x - 1) for name, x in expected.items())
        table_error = "over the limit"
        if len(scores) <= 10_000_000:
            columns = {"score": scores, "id1": ids[first], "id2": ids[second]}
            table_error = compare_with_table(actual, columns | {"group": groups[rows][first]})
        values = actual.overall_fnmr, actual.relative_fmr, actual.relative_fnmr
        cells = [f"{x.estimate:.3f} ({x.low:.3f} to {x.high:.3f})" for x in values]
        print(f"| {title} | {len(scores):,} | {' | '.join(cells)} | {error:.1g} | {table_error} |")


def compare_with_table(expected, columns):
    """Return the largest relative difference in any metric's estimate or bound."""
    with tempfile.TemporaryDirectory() as directory:
        pd.DataFrame(columns).to_parquet(path := Path(directory, "pairs.parquet"))
        actual = measure_verification_parity(PairScores.from_table(path), at_fmr=AT_FMR)
    first, second = (
        np.array([astuple(getattr(result, name)) for name in (*FMR_METRICS, *FNMR_METRICS)])
        for result in (actual, expected)
    )
    is_different = first != second
    return f"{np.abs(first[is_different] / second[is_different] - 1).max(initial=0):.1g}"


def explain_fnmr(vectors, groups, identity_ids, paths):
    """Print the FNMR of the pairs within subsets of the images, at the threshold of all images."""
    pixels = (np.asarray(Image.open(path).convert("L"), dtype=np.float32) for path in paths)
    black, sharpness = np.transpose(
        [((x < 8).mean(), np.abs(np.diff(x, 2, 0)).mean()) for x in pixels]
    )
    first, second, scores = list_pairs(vectors, groups, None, "cosine")
    is_genuine, ranks = (
        identity_ids[first] == identity_ids[second],
        rank_within_groups(identity_ids),
    )
    is_missed = ~find_matches(scores, is_genuine)[is_genuine]
    print("\n| Images | FNMR |")
    for title, mask in {
        "All": ranks >= 0,
        "Each person's first 5 files": ranks < 5,
        "Each person's files from the 21st": ranks >= 20,
        "The sharpest fifth": sharpness > np.quantile(sharpness, 0.8),
        "The most blurred fifth": sharpness < np.quantile(sharpness, 0.2),
        "Under half black": black < 0.5,
        "The least black fifth": black < np.quantile(black, 0.2),
    }.items():
        is_selected = (mask[first] & mask[second])[is_genuine]
        print(f"| {title} | {is_missed[is_selected].mean():.3f} |")


def benchmark_bfw(paths, embeddings, resized):
    """`embeddings` are of the aligned images, and `resized` of the images as they are."""
    rows = np.sort(np.unique(embeddings.vectors, axis=0, return_index=True)[1])
    paths = np.array(paths)[embeddings.kept][rows]
    groups = np.array([path.parts[-3] for path in paths])
    data = embeddings.vectors[rows], groups, encode_labels([str(path.parent) for path in paths])
    compare_protocols(*data)
    explain_fnmr(*data, paths)
    for title, source, at_fmr in (
        ("Not aligned", resized, AT_FMR),
        ("at_fmr=0.01", embeddings, 0.01),
    ):
        fnmr = measure_verification_parity(source, at_fmr=at_fmr).overall_fnmr
        print(f"| {title} | {fnmr.estimate:.3f} |")


def main(directory=None, model_path=None, cache_directory=None):
    benchmark_tables()
    if directory:
        paths = sorted(Path(directory).glob("*/*/*"))
        labels = {"group": [path.parts[-3] for path in paths]}
        probe_set, model = ProbeSet(paths, labels, [x.parent for x in paths]), ArcFace(model_path)
        detectors = MTCNN(), None
        benchmark_bfw(
            paths, *(embed(probe_set, model, x, cache_dir=cache_directory) for x in detectors)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
