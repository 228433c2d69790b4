"""Compare explain_image with the lime package, both at their defaults: time and agreement.

    python benchmarks/explain_lime.py [--models small large]

Both get the same classifier. Runs alternate, and are measured in CPU time and wall time.
"""

import argparse
import contextlib
import io
import time
from collections import defaultdict

import numpy as np
import torch
from lime.lime_image import LimeImageExplainer
from PIL import Image
from scipy.stats import spearmanr
from skimage import data
from skimage.segmentation import quickshift
from torch import nn

from pytest_leakage.explain import explain_image
from pytest_leakage.explain.scores import to_log_odds

IMAGE_NAMES = ("astronaut", "chelsea", "coffee")
CLASS_COUNT = 5
TOP_SUPERPIXEL_COUNT = 10


def build_small_model():
    """Return a LeNet on a 32-pixel thumbnail, with seeded random weights."""
    torch.manual_seed(0)
    layers = [nn.AvgPool2d(7), nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 40))
    for weights in model.parameters():
        if weights.ndim > 1:
            nn.init.kaiming_normal_(weights)
    return model


def load_large_model():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def to_classifier(model):
    model = model.eval().to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def score_images(images):
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        return model((pixels - 114.0) / 57.6).softmax(dim=1).numpy()

    return score_images


def run_lime(image, classifier, seed, segments=None, samples=1000):
    """Return the lime package's weights, one row per top class, and its segments."""
    with contextlib.redirect_stderr(io.StringIO()):
        explanation = LimeImageExplainer(random_state=seed).explain_instance(
            np.asarray(image),
            classifier,
            num_samples=samples,
            segmentation_fn=None if segments is None else lambda _: segments,
        )
    rows = [sorted(explanation.local_exp[label]) for label in explanation.top_labels]
    return np.array([[weight for _, weight in row] for row in rows]), explanation.segments


def compute_agreement(weights, reference):
    """Return each class's rank correlation on the top-weighted superpixels of `reference`."""
    top_indices = np.argsort(-np.abs(reference), axis=1)[:, :TOP_SUPERPIXEL_COUNT]
    rows = zip(weights, reference, top_indices, strict=False)
    return np.array([spearmanr(left[top], right[top]).statistic for left, right, top in rows])


def replay_as_log_odds(recorded):
    """Return a classifier that replays the `recorded` scores as log-odds."""
    scores = np.concatenate(recorded)
    rows = iter(to_log_odds(scores.astype(float), np.argsort(-scores[0])[:CLASS_COUNT]))
    return lambda images: [next(rows) for _ in images]


@contextlib.contextmanager
def record_time(times):
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    yield
    times.append((time.process_time() - cpu_start, time.perf_counter() - wall_start))


def compare_explainers(image, classifier, correlations, times):
    # lime's default segmentation, which its first, timed run recomputes.
    segments = quickshift(np.asarray(image), kernel_size=4, max_dist=200, ratio=0.2)
    lime_runs, package_runs, lime_log_odds_runs = [], [], []
    for seed in (0, 1):
        recorded = []

        def record_scores(images, recorded=recorded):
            recorded.append(classifier(images))
            return recorded[-1]

        with record_time(times["lime"] if seed == 0 else []):
            weights, segments = run_lime(image, record_scores, seed, segments if seed else None)
        lime_runs.append(weights)
        lime_log_odds_runs.append(run_lime(image, replay_as_log_odds(recorded), seed, segments)[0])
        if seed == 0:
            with record_time(times["explain_image"]):
                explain_image(image, classifier)
        package_runs.append(explain_image(image, classifier, seed=seed, segments=segments).weights)
    for name, first, second in (
        ("explain_image against lime", package_runs, lime_runs),
        ("explain_image against lime on log-odds", package_runs, lime_log_odds_runs),
        ("explain_image against itself", package_runs, package_runs),
        ("lime against itself", lime_runs, lime_runs),
        ("lime on log-odds against itself", lime_log_odds_runs, lime_log_odds_runs),
    ):
        correlations[name] += [
            compute_agreement(first[seed], second[1 - seed])[:CLASS_COUNT] for seed in (0, 1)
        ]


if __name__ == "__main__":
    models = {"small": build_small_model, "large": load_large_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    for name in parser.parse_args().models:
        classifier = to_classifier(models[name]())
        correlations, times = defaultdict(list), defaultdict(list)
        for image_name in IMAGE_NAMES:
            image = Image.fromarray(getattr(data, image_name)()).resize((224, 224))
            explain_image(image, classifier, samples=32)  # warm-up run
            compare_explainers(image, classifier, correlations, times)
        for explainer, seconds in times.items():
            cpu_time, wall_time = np.mean(seconds, axis=0)
            print(f"{name}, {explainer}: {cpu_time:.2f} s of CPU, {wall_time:.2f} s")
        for key, rows in correlations.items():
            print(f"{name}, {key}: {np.mean(rows):.3f}, top class {np.mean(rows, axis=0)[0]:.3f}")
