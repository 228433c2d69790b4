"""Explain a recogniser's predictions on the test split, with pytest_leakage.explain."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage import ProbeSet
from pytest_leakage.explain import (
    Explanation,
    deletion_auc,
    explain_image,
    measure_background_reliance,
)
from pytest_leakage.models import MTCNN

from .dataset import Dataset, ImageRecord
from .networks import Recogniser


@dataclass(frozen=True)
class ExplanationConfig:
    images: int
    samples: int
    seed: int
    fill: str  # not used for background reliance, which fills with another image


def draw_examples(
    recogniser: Recogniser,
    dataset: Dataset,
    predictions: list[int],
    config: ExplanationConfig,
    output_directory: Path,
) -> dict[str, Any]:
    """Save right.png and wrong.png, if the test split has such a prediction. Return their names."""
    examples = {}
    pairs = list(zip(dataset.test, predictions, strict=True))
    for kind, is_correct in (("right", True), ("wrong", False)):
        path = output_directory / f"{kind}.png"
        path.unlink(missing_ok=True)  # it may be stale output of an earlier run
        records = [record for record, label in pairs if (label == record.class_index) == is_correct]
        for record in _sample_records(records, 1, config.seed):
            names = list(dataset.class_names)
            names[record.class_index] = f"(true) {names[record.class_index]}"
            explanation = _explain_image(record.load_image(), recogniser, config, names)
            explanation.picture().save(path)
            examples[kind] = {
                "truth": dataset.class_names[record.class_index],
                "predicted": dataset.class_names[explanation.classes[0]],
            }
    return examples


def measure_deletion(
    recogniser: Recogniser, dataset: Dataset, config: ExplanationConfig
) -> dict[str, list[float]]:
    """Return per-image deletion metrics. All networks get the same images and perturbations."""
    metrics: dict[str, list[float]] = {"auc": [], "random_auc": [], "fit": []}
    for record in _sample_records(dataset.test, config.images, config.seed):
        image = record.load_image()
        explanation = _explain_image(image, recogniser, config, dataset.class_names)
        deletion = deletion_auc(image, recogniser, explanation, seed=config.seed)
        metrics["auc"].append(deletion.auc)
        metrics["random_auc"].append(deletion.random_auc)
        metrics["fit"].append(float(explanation.fit[0]))
    return metrics


def measure_reliance(
    recogniser: Recogniser, dataset: Dataset, config: ExplanationConfig
) -> dict[str, Any]:
    """Return the background gate's metrics, with the checks that would invalidate it."""
    names = [dataset.class_names[record.class_index] for record in dataset.test]
    paths = [record.path for record in dataset.test]
    probe_set = ProbeSet(paths, {"person": names}, identity=names)
    result = measure_background_reliance(
        probe_set,
        recogniser,
        MTCNN(),
        images=config.images,
        samples=config.samples,
        seed=config.seed,
    )
    return {
        "share": asdict(result.share) if result.share else None,
        "chance": result.chance,
        "fit": result.fit,
        "tried": sum(counts.tried for counts in result.counts.values()),
        "explained": sum(counts.kept for counts in result.counts.values()),
        "failed": {check.name: check.detail for check in result.checks if check.status == "failed"},
    }


def _explain_image(
    image: Image.Image, recogniser: Recogniser, config: ExplanationConfig, class_names: list[str]
) -> Explanation:
    return explain_image(
        image,
        recogniser,
        samples=config.samples,
        seed=config.seed,
        class_names=class_names,
        fill=config.fill,
        log_odds=True,
    )


def _sample_records(records: list[ImageRecord], count: int, seed: int) -> list[ImageRecord]:
    return [records[row] for row in np.random.default_rng(seed).permutation(len(records))[:count]]
