"""Xu et al.'s three approaches on CelebA's "Smiling". Prints the tables of docs/remedies.md.

    python benchmarks/remedies_celeba.py CELEBA_DIRECTORY WORK_DIRECTORY

CELEBA_DIRECTORY contains img_align_celeba/, list_attr_celeba.txt and identity_CelebA.txt. Of the
first 20,000 images, those that are present are used.
"""

import itertools
import sys
from pathlib import Path

import numpy as np
from transformers import AutoImageProcessor, AutoModel

from pytest_leakage import Embeddings, ProbeSet, embed, measure_accuracy_parity
from pytest_leakage.models import HuggingFace
from pytest_leakage.remedies import augment, fit_head

MODEL = "facebook/dinov2-small"
MAX_IMAGES = 20_000
COPIES = 2
SPLIT_COUNT = 10
APPROACHES = ("baseline", "attribute-aware", "disentangled")
MINORITY_GROUPS = {"gender": "male", "age": "old"}
# Training images per class: (minority group, majority group).
GROUP_SIZES = {"balanced": (230, 230), "skewed": (23, 437)}
HEAD_OPTIONS = {"width": 64, "steps": 300}
LABELS = {
    "smiling": ("Smiling", "smiling", "not smiling"),
    "gender": ("Male", "male", "female"),
    "age": ("Young", "young", "old"),
}


def read_celeba(directory):
    _, header, *lines = (directory / "list_attr_celeba.txt").read_text().splitlines()
    images, columns = directory / "img_align_celeba", header.split()
    rows = [row for row in map(str.split, lines[:MAX_IMAGES]) if (images / row[0]).exists()]
    identities = dict(map(str.split, (directory / "identity_CelebA.txt").read_text().splitlines()))
    labels = {
        name: [positive if row[columns.index(column) + 1] == "1" else negative for row in rows]
        for name, (column, positive, negative) in LABELS.items()
    }
    return ProbeSet([images / row[0] for row in rows], labels, [identities[row[0]] for row in rows])


def load_small_input_model(work_directory):
    """Load MODEL at 126 px, a third of the cost of 224 px. CelebA's faces are about 110 px wide."""
    directory = work_directory / "dinov2-small-126px"
    if not directory.exists():
        sizes = {"size": {"shortest_edge": 150}, "crop_size": {"height": 126, "width": 126}}
        AutoImageProcessor.from_pretrained(MODEL, **sizes).save_pretrained(directory)
        AutoModel.from_pretrained(MODEL).save_pretrained(directory)
    return HuggingFace(directory, normalize=True)


def load_or_embed(celeba_directory, work_directory):
    """Return the stored arrays, embedding on first use. Originals precede their copies."""
    file = work_directory / "celeba.npz"
    if not file.exists():
        faces = augment(read_celeba(celeba_directory), COPIES)
        embeddings = embed(faces, load_small_input_model(work_directory), cache_dir=work_directory)
        assert all(check.status != "failed" for check in embeddings.provenance.checks)
        columns = {"identity": embeddings.identity, **embeddings.labels}
        np.savez(file, vectors=embeddings.vectors, **columns)
    return dict(np.load(file))


def select_rows(data, rows):
    labels = {name: data[name][rows] for name in LABELS}
    return Embeddings(data["vectors"][rows], labels, data["identity"][rows])


def evaluate_split(data, seed):
    """Return accuracy and accuracy ratio by attribute, group sizes, augmentation and approach."""
    rng, image_count = np.random.default_rng(seed), len(data["vectors"]) // (COPIES + 1)
    originals = {name: column[:image_count] for name, column in data.items()}
    identities = rng.permutation(np.unique(originals["identity"]))
    is_training = np.isin(originals["identity"], identities[: len(identities) // 2])
    probe, metrics = select_rows(data, np.flatnonzero(~is_training)), []
    for (attribute, minority), sizes in itertools.product(
        MINORITY_GROUPS.items(), GROUP_SIZES.values()
    ):
        is_minority = originals[attribute] == minority
        cells = [
            (np.flatnonzero(is_training & in_group & (originals["smiling"] == label)), size)
            for in_group, size in zip((is_minority, ~is_minority), sizes, strict=True)
            for label in LABELS["smiling"][1:]
        ]
        rows = np.concatenate([rng.choice(cell, size, replace=False) for cell, size in cells])
        for copies, approach in itertools.product((0, COPIES), APPROACHES):
            copy_rows = [rows + index * image_count for index in range(copies + 1)]
            training = select_rows(data, np.concatenate(copy_rows))
            protected = None if approach == "baseline" else attribute
            head = fit_head(
                training, "smiling", approach, attribute=protected, seed=seed, **HEAD_OPTIONS
            )
            parity = measure_accuracy_parity(head.predict(probe), attribute)
            metrics.append((parity.accuracy, parity.ratio.estimate))
    return np.reshape(metrics, (len(MINORITY_GROUPS), len(GROUP_SIZES), 2, len(APPROACHES), 2))


def print_metrics(metrics):
    """Print each metric's mean and standard deviation over the splits."""
    for index, attribute in enumerate(MINORITY_GROUPS):
        print(f"\n| By {attribute} | Augmented | Balanced: accuracy | Ratio | Skewed | Ratio |")
        for (approach, name), augmented in itertools.product(enumerate(APPROACHES), (0, 1)):
            columns = metrics[:, index, :, augmented, approach].reshape(len(metrics), -1).T
            cells = [f"{values.mean():.3f} \u00b1 {values.std(ddof=1):.3f}" for values in columns]
            print(f"| {name} | {'yes' if augmented else 'no'} | {' | '.join(cells)} |")


def print_paired_differences(metrics):
    """Print differences paired by split. One is conclusive if 90% of splits agree on its sign."""
    accuracy, ratio = np.moveaxis(metrics, -1, 0)  # split, attribute, sizes, augmented, approach
    ratio_gains = ratio[..., 1, 1:] - ratio[..., 1, :1]
    accuracy_gains = accuracy[..., 1, 1:] - accuracy[..., 1, :1]
    claims = {
        "Augmentation lifts accuracy": (accuracy[..., 1, 0] - accuracy[..., 0, 0]).mean(2),
        "Augmentation lifts the ratio": (ratio[..., 1, 0] - ratio[..., 0, 0]).mean(2),
        "Attribute-aware over baseline, accuracy": accuracy_gains[..., 0].mean(2),
        "Attribute-aware over baseline, ratio": ratio_gains[..., 0].mean(2),
        "Disentangled over baseline, accuracy": accuracy_gains[..., 1].mean(2),
        "Disentangled over baseline, ratio": ratio_gains[..., 1].mean(2),
        "Disentangled over attribute-aware, ratio": np.diff(ratio_gains)[..., 0].mean(2),
        "Gain in ratio, skewed over balanced": np.diff(ratio_gains, axis=2)[:, :, 0].mean(2),
    }
    print(f"\n| Difference | {' | '.join(f'By {name}' for name in MINORITY_GROUPS)} |")
    for claim, differences in claims.items():
        cells = []
        for values in differences.T:
            wins, losses, min_count = (values > 0).sum(), (values < 0).sum(), 0.9 * len(values)
            conclusion = "yes" if wins >= min_count else "no" if losses >= min_count else "?"
            summary = f"{values.mean():+.3f} \u00b1 {values.std(ddof=1):.3f}"
            cells.append(f"{summary}, {wins} up: {conclusion}")
        print(f"| {claim} | {' | '.join(cells)} |")


def main(celeba_directory, work_directory):
    data = load_or_embed(celeba_directory, work_directory)
    print(f"{len(data['vectors']) // (COPIES + 1):,} images, {len(set(data['identity'])):,} people")
    metrics = np.stack([evaluate_split(data, seed) for seed in range(SPLIT_COUNT)])
    np.save(work_directory / "metrics.npy", metrics)
    print_metrics(metrics)
    print_paired_differences(metrics)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
