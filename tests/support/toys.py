"""Synthetic vectors, images and models, for the tests and their generated projects."""

import hashlib
import os
from pathlib import Path

import numpy as np
from PIL import Image

from pytest_leakage import Embeddings, Face, Predictions, ProbeSet


def generate_vectors(per_group=300, dimensions=8, groups=2, shift=0.0, seed=0):
    """Return normal vectors and their groups, with group 1 shifted along the first axis."""
    group_ids = np.repeat(np.arange(groups), per_group)
    vectors = np.random.default_rng(seed).standard_normal((len(group_ids), dimensions))
    vectors[group_ids == 1, 0] += shift
    return vectors, group_ids


def create_embeddings(vectors, group_ids, **kwargs):
    return Embeddings(vectors, {"race": [f"g{group}" for group in group_ids]}, **kwargs)


def generate_embeddings(**kwargs):
    return create_embeddings(*generate_vectors(**kwargs))


def generate_predictions(recalls=(0.9, 0.9), per_group=1000, classes=2, seed=0, **kwargs):
    """Return predictions with the given recall in each group."""
    rng = np.random.default_rng(seed)
    group_ids = np.repeat(np.arange(len(recalls)), per_group)
    truth = rng.integers(classes, size=len(group_ids))
    is_wrong = rng.random(len(truth)) > np.array(recalls)[group_ids]
    predicted = (truth + is_wrong * rng.integers(1, classes, len(truth))) % classes
    return Predictions(truth, predicted, {"race": [f"g{group}" for group in group_ids]}, **kwargs)


def generate_identity_embeddings(
    noise=(0.5, 0.5), likeness=(0, 0), people=100, images=4, dimensions=32, seed=0
):
    """Return several vectors per identity. By group, `likeness` is an offset that all share."""
    rng = np.random.default_rng(seed)
    identity_ids = np.repeat(np.arange(len(noise) * people), images)
    group_ids = identity_ids // people
    vectors = rng.standard_normal((len(noise) * people, dimensions))[identity_ids]
    vectors += np.array(noise)[group_ids, None] * rng.standard_normal(vectors.shape)
    vectors[:, 0] += np.array(likeness)[group_ids]
    return create_embeddings(vectors, group_ids, identity=identity_ids)


def rotate_vectors(vectors, seed=1):
    square = np.random.default_rng(seed).standard_normal((vectors.shape[1],) * 2)
    return vectors @ np.linalg.qr(square)[0]


def generate_image(seed, tint=0):
    coarse = np.random.default_rng(seed).integers(40, 180, (4, 4, 3))
    coarse[..., 0] += tint
    return Image.fromarray(coarse.astype(np.uint8)).resize((24, 24), Image.Resampling.BILINEAR)


def generate_probe_set(per_group=20, tint=60):
    """Return images whose red channel is `tint` higher in group b than in group a."""
    items = [generate_image(n, tint * (n >= per_group)) for n in range(2 * per_group)]
    return ProbeSet(items, {"race": ["a"] * per_group + ["b"] * per_group})


def write_faces(directory, per_group=20, tint=60):
    directory = Path(directory)
    directory.mkdir(exist_ok=True)
    faces, rows = generate_probe_set(per_group, tint), ["file,race"]
    for number, (image, race) in enumerate(zip(faces.items, faces.labels["race"], strict=True)):
        image.save(directory / f"person_{number}.png")
        rows.append(f"person_{number}.png,{race}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory / "labels.csv"


def embed_colors(images):
    """Return vectors that encode the tint."""
    return np.stack([np.asarray(image.resize((2, 2), Image.BOX)).ravel() / 255 for image in images])


def embed_green_channel(images):
    """Return vectors that are independent of the tint."""
    return np.stack(
        [np.asarray(image.resize((3, 3), Image.BOX))[..., 1].ravel() for image in images]
    )


def detect_whole_image(images):
    return [Face((0, 0, *image.size)) for image in images]


def log_images(name, images):
    """Append the hash of each image to a file that all workers share."""
    lines = [f"{os.getpid()} {hashlib.sha1(image.tobytes()).hexdigest()}\n" for image in images]
    with Path(name).open("a") as file:
        file.write("".join(lines))
