"""Run the GPU tests and every GPU timing, offline, on a ViT-B with random weights. Linux only.

    FAIRFACE_DIR=... python benchmarks/gpu.py [IMAGES_PER_GROUP [DEVICE]]

`python benchmarks/gpu.py 30 cpu` tries the script without a GPU.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import timing

from pytest_leakage import ProbeSet, embed
from pytest_leakage.models import MTCNN, HuggingFace
from pytest_leakage.models.devices import DeviceRequest, use_device
from pytest_leakage.pipeline.engine import Engine, Observer

RECIPE_SAMPLE_SIZE = 300
ALTERNATIVE_BATCH_SIZES = (64, 256)
GATE_SOURCE = "import pytest\n@pytest.mark.assert_leakage_below(auc=0.65)\ndef test_race(): pass\n"


class ProgressLog(Observer):
    def __init__(self):
        self.time_by_count = {}

    def report_progress(self, task, done, total):
        self.time_by_count.setdefault(done, time.perf_counter())


def run_in_process(function, *arguments):
    """Call `function` in a new process, so that no timing inherits another's warm state."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def save_random_vit(directory):
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.ViTModel(transformers.ViTConfig()).save_pretrained(directory)
    transformers.ViTImageProcessor().save_pretrained(directory)


def time_pipeline(probe_set, model_directory, device):
    """Return the images a second from files to vectors with loaded models, and the embeddings."""
    models = HuggingFace(model_directory, normalize=True), MTCNN()
    with use_device(request := DeviceRequest(device)):
        embeddings = embed(probe_set, *models)
    for model in models:
        model.load_model(request)
    log, start_time = ProgressLog(), time.perf_counter()
    Engine(device_request=request, observer=log).embed(probe_set, *models)
    seconds = log.time_by_count[max(log.time_by_count)] - start_time
    return len(probe_set) / seconds, embeddings.vectors, embeddings.kept


def time_alternative(paths, model_directory, device):
    """Return the images a second of the batched alternative, warm and at its best batch size."""
    from batched import BatchedRecipe

    alternative, rates = BatchedRecipe(model_directory, device), []
    paths = paths[:: max(len(paths) // 2048, 1)]
    for batch_size in ALTERNATIVE_BATCH_SIZES:
        alternative.embed_images(paths[:batch_size], batch_size)
        start_time = time.perf_counter()
        alternative.embed_images(paths, batch_size)
        rates.append(len(paths) / (time.perf_counter() - start_time))
    return max(rates)


def time_recipe(paths, model_directory, device, vectors, groups):
    """Return the plain recipe's seconds, scaled up from a sample of `paths`."""
    start_time = time.perf_counter()
    import recipe

    sample = paths[:: max(len(paths) // RECIPE_SAMPLE_SIZE, 1)]
    recipe_vectors, _, embed_seconds = recipe.embed_images(sample, device, model_directory)
    assert any(vector is not None for vector in recipe_vectors)
    probe_start_time = time.perf_counter()
    recipe.compute_probe_auc(vectors, groups)
    probe_seconds = time.perf_counter() - probe_start_time
    extra_seconds = embed_seconds * (len(paths) / len(sample) - 1)
    return time.perf_counter() - start_time + extra_seconds, probe_seconds


def main(per_group="1000", device="cuda"):
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(run_in_process(timing.describe_hardware), flush=True)
    tests = timing.run_pytest(Path(__file__).parents[1], "-q", "tests/models/test_gpu.py")
    print(tests.output, flush=True)
    probe_set = ProbeSet.fairface().balanced("race", int(per_group))
    paths = list(probe_set.items)
    with tempfile.TemporaryDirectory() as directory:
        project, vit = Path(directory), Path(directory, "vit")
        run_in_process(save_random_vit, vit)
        rate, vectors, kept = run_in_process(time_pipeline, probe_set, vit, device)
        alternative_rate = run_in_process(time_alternative, paths, vit, device)
        print("| Work | Ours | Alternative | Ratio |\n|---|---|---|---|")
        cells = f"{rate:,.0f} | {alternative_rate:,.0f}, batched | {rate / alternative_rate:.1f}x"
        print(f"| Images a second, models loaded | {cells} |", flush=True)

        (project / "test_gate.py").write_text(GATE_SOURCE)
        (project / "pytest.ini").write_text(
            "[pytest]\nrequired_plugins = pytest-leakage\nleakage_probe_set = fairface\n"
            f"leakage_attribute = race\nleakage_per_group = {per_group}\nleakage_detector = mtcnn\n"
            f"leakage_embedder = hf:{vit}\nleakage_device = {device}\n"
        )
        cold, rerun = timing.run_pytest(project), timing.run_pytest(project)
        groups = np.array(probe_set.labels["race"])[kept]
        seconds, probe_seconds = run_in_process(time_recipe, paths, vit, device, vectors, groups)
        cells = f"{cold.seconds:.1f} s | {seconds:.0f} s, of which {probe_seconds:.0f} s probe"
        print(f"| Cold run, {len(paths):,} images | {cells} | {seconds / cold.seconds:.1f}x |")
        print(f"| Unchanged rerun | {rerun.seconds:.1f} s | | |")
    return "failed" in tests.output


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
