"""Time the baseline recipe and whole pytest processes, and print the ratios. Linux only.

    FAIRFACE_DIR=... python benchmarks/speed.py WORK_DIRECTORY

The directory receives the report, and the vectors for benchmarks/real_vectors.py. If it exists from
an earlier run, only the rows that need no model are timed.
"""

import csv
import json
import re
import shutil
import sys
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import recipe
import timing
from huggingface_hub import snapshot_download
from PIL import Image

RECIPE_SAMPLE_SIZE = 300
EXPORT_SOURCE = """
import sys, numpy as np

def test_export(leakage_embeddings, leakage_probe_set):
    arrays = {"vectors": leakage_embeddings.vectors, "kept": leakage_embeddings.kept}
    keys = [str(item) for item in leakage_probe_set.items]
    np.savez("vit.npz", **arrays, key=keys, **leakage_embeddings.labels)
    print("torch imported:", "torch" in sys.modules)
"""
MEASURE_SOURCE = """
import sys, time, pytest_leakage
from pytest_leakage.stats.group_index import EmbeddingGroupIndex
from pytest_leakage.config.specs import ATTACKERS
from pytest_leakage.attackers.cross_fitting import cross_fit_attackers
embeddings = pytest_leakage.Embeddings.from_table(sys.argv[1])
start_time = time.perf_counter()
if sys.argv[2] == "attackers":  # with confidence bounds and learning curves
    sample = EmbeddingGroupIndex(embeddings, "race").sample
    results = cross_fit_attackers(sample, ATTACKERS, {}, 0, (1, 4, 16))
    aucs = [result.auc for result in results]
else:
    pytest_leakage.measure_leakage(embeddings, "race")
print(time.perf_counter() - start_time)
"""


def read_first_measurement(project):
    results = json.loads((project / "leakage-report/results.json").read_bytes())
    return results["measurements"][results["gates"][0]["checks"][0]["measurement"]]


def write_modified_probe_set(project, paths, races):
    """Write a label table with every hundredth image re-encoded, and return its pytest option."""
    with (project / "changed.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "race"])
        for index, (path, race) in enumerate(zip(paths, races, strict=True)):
            if index % 100 == 0:
                Image.open(path).save(path := project / f"changed-{index}.jpg", quality=80)
            writer.writerow([path, race])
    return "--leakage-probe-set=changed.csv"


def write_synthetic_vectors(path, vectors, races):
    """Write 70,000 Gaussian vectors with the group means and pooled covariance of `vectors`."""
    names, groups = np.unique(races, return_inverse=True)
    means = np.stack([vectors[groups == group].mean(axis=0) for group in range(len(names))])
    factor = np.linalg.qr(vectors - means[groups], mode="r") / np.float32(len(vectors) ** 0.5)
    groups = np.arange(70_000) % len(names)
    noise = np.random.default_rng(0).standard_normal((len(groups), len(factor)), dtype=np.float32)
    np.savez(path, vectors=noise @ factor + means[groups], race=names[groups])


def measure_plugin_overhead(project, test_count):
    """Return the milliseconds that the plugin adds to a suite with no gate, as the best of 30."""
    (suite := project / f"plain-{test_count}").mkdir(exist_ok=True)
    (suite / "pytest.ini").touch()
    source = f"import pytest\n@pytest.mark.parametrize('n', range({test_count}))\ndef test(n): pass"
    (suite / "test_plain.py").write_text(source)
    runs = [
        [
            timing.run_pytest(suite, *plugin, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").seconds
            for plugin in (["-p", "pytest_leakage.plugin"], [])
        ]
        for _ in range(30)
    ]
    return 1000 * np.subtract(*np.min(runs, axis=0))


def time_probe(stored):
    """Return the run time in seconds and the AUC of the recipe's probe."""
    start_time = time.perf_counter()
    auc = recipe.compute_probe_auc(stored["vectors"], stored["race"][stored["kept"]])
    return time.perf_counter() - start_time, auc


def measure_model_runs(project):
    """Yield (name, goal, result) for the runs that embed images."""
    template = Path(__file__).with_name("fairface")
    shutil.copytree(template, project, ignore=shutil.ignore_patterns(".*"))
    snapshot_download(recipe.MODEL, allow_patterns=["*.json", "*.safetensors"])  # not timed

    fail_fast = timing.run_pytest(project, "--leakage-fail-fast", "-x", "--leakage-cache-mb=0")
    early_stop = read_first_measurement(project)["stopped_early"]
    cold = timing.run_pytest(project)
    shutil.copytree(project / "leakage-report", project / "cold-report")
    model = read_first_measurement(project)["model"]
    rerun = min(timing.run_pytest(project) for _ in range(3))
    (project / "export.py").write_text(EXPORT_SOURCE)
    export = timing.run_pytest(project, "-s", "export.py")
    imports = re.search("torch imported: .*", export.output)[0]

    stored = np.load(project / "vit.npz")
    paths, kept = stored["key"], stored["kept"]
    sample = np.linspace(0, len(paths) - 1, RECIPE_SAMPLE_SIZE).astype(int)
    with get_context("spawn").Pool(1) as pool:  # so that the recipe's time includes importing torch
        recipe_vectors, load_seconds, embed_seconds = pool.apply(
            recipe.embed_images, (paths[sample], model["device"])
        )
    recipe_seconds = load_seconds + embed_seconds * len(paths) / len(sample) + time_probe(stored)[0]
    is_same_kept = [vector is not None for vector in recipe_vectors] == kept[sample].tolist()
    plugin_vectors = stored["vectors"][(np.cumsum(kept) - 1)[sample]]
    min_cosine = min(
        a @ b for a, b in zip(recipe_vectors, plugin_vectors, strict=True) if a is not None
    )
    print(f"The recipe: {recipe_seconds:,.0f} s, at {len(sample) / embed_seconds:.2f} images/s")
    print(f"Against it: same images kept: {is_same_kept}, minimum cosine {min_cosine:.6f}")

    hardware = "cpu " + model["precision"] if model["device"] == "cpu" else "gpu"
    speedup = recipe_seconds / cold.seconds
    result = f"{speedup:.2f}x ({cold.seconds:,.0f} s, {cold.gigabytes:.1f} GB)"
    for name, goal, required_hardware in (
        ("Cold run, CPU with bfloat16", "4x the recipe", "cpu bfloat16"),
        ("Cold run, CPU without it", "1.3x the recipe", "cpu float32"),
        ("Cold run, GPU", "10x the recipe", "gpu"),
    ):
        yield name, goal, result if hardware == required_hardware else "not measured"
    speedup = recipe_seconds / fail_fast.seconds
    result = f"{speedup:.0f}x ({fail_fast.seconds:.0f} s, {early_stop['items']} images)"
    yield "Cold run to red, `--leakage-fail-fast -x`", "10x the recipe", result
    result = f"{cold.seconds / rerun.seconds:.0f}x ({rerun.seconds:.1f} s, {imports})"
    yield "Unchanged rerun", "50x the cold run, no torch", result
    timing.run_pytest(project, write_modified_probe_set(project, paths, stored["race"]))
    embedded_count = read_first_measurement(project)["timings"]["items_embedded"]
    yield "1% of the images changed", "only those", f"{embedded_count} of {len(paths):,} embedded"


def measure_vector_runs(project):
    """Yield (name, goal, result) for the runs that need only the stored vectors."""
    stored = np.load(project / "vit.npz")
    probe_seconds, auc = time_probe(stored)
    print(f"The recipe's probe: {probe_seconds:.0f} s, AUC {auc:.3f}")
    for name, goal, scope in (
        ("All attackers with bounds, 7,000 x 768", "2x the recipe's probe", "attackers"),
        ("The same with all the report's figures", "", "all"),
    ):
        seconds = min(
            float(timing.run_python("-c", MEASURE_SOURCE, project / "vit.npz", scope).output)
            for _ in range(3)
        )
        yield name, goal, f"{probe_seconds / seconds:.1f}x ({seconds:.1f} s)"
    synthetic_path = project / "synthetic.npz"
    write_synthetic_vectors(synthetic_path, stored["vectors"], stored["race"][stored["kept"]])
    large_run = timing.run_python("-c", MEASURE_SOURCE, synthetic_path, "all")
    seconds = float(large_run.output)
    ratio = seconds / probe_seconds
    result = f"{ratio:.1f}x its time ({seconds:.0f} s, {large_run.gigabytes:.1f} GB)"
    yield "All figures, 70,000 x 768", "at most 3x that probe's time, under 4 GB", result
    for test_count in (1, 100):
        overhead_ms = measure_plugin_overhead(project, test_count)
        yield f"A suite of {test_count} with no gate", "under 20 ms added", f"{overhead_ms:.0f} ms"


def main(project):
    print(timing.describe_hardware())
    rows = [
        *([] if project.exists() else measure_model_runs(project)),
        *measure_vector_runs(project),
    ]
    print("\n| Work | Goal | Measured |\n|---|---|---|")
    for row in rows:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
