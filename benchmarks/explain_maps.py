"""Compute the averaged maps of docs/explanations.md, and their split-half stability.

FAIRFACE_DIR=... python benchmarks/explain_maps.py [--per-group 8] [--cache-dir .leakage-cache]
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pytest_leakage import ProbeSet, embed, measure_leakage
from pytest_leakage.explain.attacker_maps import (
    DEFAULT_IDENTITIES_PER_MAP,
    compute_face_fraction,
    explain_attacker,
)
from pytest_leakage.explain.visualization import PANEL_SIDE, Panel, draw_grid, tint_image
from pytest_leakage.models import MTCNN, HuggingFace
from pytest_leakage.pipeline.engine import Engine, Observer

MODEL = "google/vit-base-patch16-224-in21k"
RESAMPLE_COUNT = 200


class ProgressPrinter(Observer):
    def report_progress(self, task, done, total):
        print(f"{task}: {done} of {total}", flush=True)


def bootstrap_face_fraction(face_maps, rng):
    """Return the 90% bootstrap interval of the fraction of weight on the face."""
    fractions = [
        compute_face_fraction(rng.choice(face_maps, len(face_maps))) for _ in range(RESAMPLE_COUNT)
    ]
    return np.quantile(fractions, [0.05, 0.95])


def draw_maps(result):
    cx, cy, rx, ry = (PANEL_SIDE * result["outline"][key] for key in ("cx", "cy", "rx", "ry"))
    panels = []
    for name, group in result["groups"].items():
        cells = Image.fromarray(np.array(group["map"], dtype=np.float32))
        intensity = np.asarray(cells.resize((PANEL_SIDE, PANEL_SIDE), Image.Resampling.BILINEAR))
        image = tint_image(
            Image.new("RGB", (PANEL_SIDE, PANEL_SIDE), "whitesmoke"), 1.5 * intensity
        )
        ImageDraw.Draw(image).ellipse((cx - rx, cy - ry, cx + rx, cy + ry), outline="gray", width=2)
        subtitle = f"fit {group['fit']:.2f}, stability {group['stability']:.2f}"
        panels.append(Panel(image, name, subtitle))
    return draw_grid(panels, max_columns=4)


def report_maps(probe_set, embedder, detector, embeddings, per_group, output):
    attacker = measure_leakage(embeddings, "race").strongest
    maps = explain_attacker(
        *(probe_set, embedder, detector, embeddings, "race", attacker, {}),
        per_group=per_group,
        engine=Engine(observer=ProgressPrinter()),
    )
    result, by_group = maps.compute_averages(), maps.by_group
    output.with_suffix(".json").write_text(json.dumps(result))
    draw_maps(result).save(output.with_suffix(".png"))
    rng = np.random.default_rng(0)
    print(f"attacker: {attacker}\n\n| Group | On the face | Face's area | Fit | Stability | Net |")
    print("|---" * 6 + "|")
    for name, group in result["groups"].items():
        low, high = bootstrap_face_fraction(by_group[name], rng)
        densities = [face.face_density + face.background_density for face in by_group[name]]
        positive_count = sum(density.sum() > 0 for density in densities)
        print(
            f"| {name} | {group['on_face']:.2f} ({low:.2f} to {high:.2f}) "
            f"| {group['face_area']:.2f} | {group['fit']:.2f} "
            f"| {group['stability']:.2f} | {positive_count} of {group['images']} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-group", type=int, default=DEFAULT_IDENTITIES_PER_MAP)
    parser.add_argument("--cache-dir")
    parser.add_argument("--output", type=Path, default=Path("maps"))
    options = parser.parse_args()
    probe_set = ProbeSet.fairface().at_most("race", 1000)
    models = HuggingFace(MODEL, normalize=True), MTCNN()
    embeddings = embed(probe_set, *models, cache_dir=options.cache_dir)
    report_maps(probe_set, *models, embeddings, options.per_group, options.output)
