"""Write summary.md and the chart of validation accuracy."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binomtest

from .dataset import Dataset
from .files import write_file_atomically
from .networks import NETWORKS

type Results = dict[str, dict[str, Any]]  # by network name, which is also its directory's name

ALPHA = 0.05  # of each one-sided confidence bound
RESAMPLE_COUNT = 2000


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:.2f} ({self.low:.2f} to {self.high:.2f})"


def write_summary(results: Results, dataset: Dataset, output_directory: Path) -> str:
    """Write summary.md and validation.png, and return the Markdown."""
    _plot_accuracy(results, output_directory / "validation.png")
    sections = [
        f"# Recognisers of {len(dataset.class_names):,} people",
        f"{len(dataset.train):,} training, {len(dataset.validation):,} validation and "
        f"{len(dataset.test):,} test images, after dropping {dataset.duplicate_count:,} exact "
        "copies. Brackets hold one-sided 95% bounds.",
        "## Recognition",
        _format_recognition(results, len(dataset.test)),
        "![Validation accuracy by epoch](validation.png)",
        "## Weight on the background",
        *_format_background(results),
        "## Explanations, ranked by the deletion test",
        _format_ranking(results),
        "The order depends on how superpixels are hidden: compare both values of `--fill`.",
        "## Pictures",
        "\n".join(_format_links(name, result) for name, result in results.items()),
    ]
    text = "\n\n".join(sections) + "\n"
    write_file_atomically(output_directory / "summary.md", text.encode(errors="backslashreplace"))
    return text


def estimate_deletion_gain(deletion: dict[str, list[float]]) -> Interval:
    """Return the relative reduction of the AUC from random order, with bootstrap bounds.

    The AUC alone would favor a network whose probabilities are always low.
    """
    aucs, random_aucs = np.array(deletion["auc"]), np.array(deletion["random_auc"])
    rows = np.random.default_rng(0).integers(len(aucs), size=(RESAMPLE_COUNT, len(aucs)))
    resampled = 1 - aucs[rows].sum(axis=1) / random_aucs[rows].sum(axis=1)
    low, high = np.quantile(resampled, [ALPHA, 1 - ALPHA])
    return Interval(1 - aucs.sum() / random_aucs.sum(), low, high)


def _format_recognition(results: Results, image_count: int) -> str:
    rows = []
    for name, result in results.items():
        network, scores = NETWORKS[name], result["scores"]
        test = binomtest(round(scores["accuracy"] * image_count), image_count)
        bounds = test.proportion_ci(1 - 2 * ALPHA, method="wilsoncc")
        rows.append(
            [
                network.title,
                f"{network.input_side} px",
                "pretrained, frozen" if network.pretrained else "from scratch",
                str(Interval(scores["accuracy"], *bounds)),
                *(f"{scores[metric]:.2f}" for metric in ("precision", "recall", "f1")),
            ]
        )
    return _format_table(
        ["Network", "Input", "Weights", "Accuracy", "Precision", "Recall", "F1"], rows
    )


def _format_background(results: Results) -> list[str]:
    rows, notes = [], []
    for result in results.values():
        reliance, title = result["reliance"], result["network"]
        is_valid = reliance["share"] and not reliance["failed"]
        rows.append(
            [
                title,
                str(Interval(**reliance["share"])) if is_valid else "cannot be trusted",
                "" if reliance["chance"] is None else f"{reliance['chance']:.2f}",
                f"{reliance['explained']} of {reliance['tried']}",
            ]
        )
        notes += [f"{title} failed `{name}`: {text}" for name, text in reliance["failed"].items()]
    return [_format_table(["Network", "Share", "Chance", "Images explained"], rows), *notes]


def _format_ranking(results: Results) -> str:
    gains = [(estimate_deletion_gain(result["deletion"]), result) for result in results.values()]
    gains.sort(key=lambda entry: -entry[0].estimate)
    rows = [
        [
            f"{rank}. {result['network']}",
            str(gain),
            f"{np.mean(result['deletion']['auc']):.2f}",
            f"{np.mean(result['deletion']['random_auc']):.2f}",
            f"{np.median(result['deletion']['fit']):.2f}",
            str(len(result["deletion"]["auc"])),
        ]
        for rank, (gain, result) in enumerate(gains, start=1)
    ]
    return _format_table(
        ["Network", "Gain", "Area", "In random order", "Median fit", "Images"], rows
    )


def _format_links(name: str, result: dict[str, Any]) -> str:
    links = (
        f"[a {kind} prediction]({name}/{kind}.png)"
        if kind in result["pictures"]
        else f"no {kind} prediction among the test images"
        for kind in ("right", "wrong")
    )
    return f"- {result['network']}: {', '.join(links)}"


def _plot_accuracy(results: Results, path: Path) -> None:
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    for result, line_style in zip(results.values(), ("-", "--", "-.", ":"), strict=False):
        accuracies = result["validation_accuracy"]
        epochs = range(1, len(accuracies) + 1)
        axes.plot(epochs, accuracies, line_style, marker=".", label=result["network"])
    axes.set(xlabel="Epoch", ylabel="Validation accuracy", ylim=(0, 1.02))
    axes.legend()
    figure.savefig(path)


def _format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
