"""Measure a small recogniser trained on AT&T faces, with and without predictive backgrounds.

LEAKAGE_TEST_DATA=... python benchmarks/explain_backgrounds.py [--seeds 3]
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from pytest_leakage import Face, ProbeSet
from pytest_leakage.explain.background import measure_background_reliance

IMAGE_SIDE, FACE_SIZE, FACE_OFFSET = 64, (36, 44), (14, 10)
FACE = Face((*FACE_OFFSET, *np.add(FACE_OFFSET, FACE_SIZE)))
IDENTITY_COUNT, IMAGES_PER_IDENTITY, HELD_OUT_COUNT = 40, 10, 2
BACKGROUNDS = ("per-identity", "per-image", "grey")


def composite_faces(directory, background, rng):
    """Return images by identity and index, on a uniform background of the given kind."""
    shape = IDENTITY_COUNT, IMAGES_PER_IDENTITY
    colors = {
        "per-identity": rng.integers(256, size=(shape[0], 1, 3)).repeat(shape[1], axis=1),
        "per-image": rng.integers(256, size=(*shape, 3)),
        "grey": rng.integers(118, 139, size=(*shape, 1)).repeat(3, axis=2),
    }[background]

    def paste_face(identity, index):
        image = Image.new("RGB", (IMAGE_SIDE, IMAGE_SIDE), tuple(colors[identity, index].tolist()))
        with Image.open(directory / f"s{identity + 1}" / f"{index + 1}.pgm") as face:
            image.paste(face.resize(FACE_SIZE), FACE_OFFSET)
        return image

    return [
        [paste_face(identity, index) for index in range(IMAGES_PER_IDENTITY)]
        for identity in range(IDENTITY_COUNT)
    ]


def to_tensor(images):
    pixels = np.stack([np.asarray(image.reduce(2)) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def train_classifier(images, identities, seed, epochs):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Conv2d(3, 8, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 16, 2, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 8 * 8, IDENTITY_COUNT),
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.005, weight_decay=0.003)
        inputs, targets = to_tensor(images), torch.tensor(identities)
        for _ in range(epochs):
            for rows in torch.randperm(len(inputs)).split(32):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs[rows]), targets[rows]).backward()
                optimizer.step()
    model.eval().requires_grad_(False)
    return lambda images: model(to_tensor(images)).softmax(dim=1)


def train_recogniser(directory, background, seed=0, epochs=30):
    """Return the classifier, a probe set of held-out images, and its accuracy on those."""
    images_by_identity = composite_faces(directory, background, np.random.default_rng(seed))
    training_images = [image for images in images_by_identity for image in images[HELD_OUT_COUNT:]]
    test_images = [image for images in images_by_identity for image in images[:HELD_OUT_COUNT]]
    targets = np.arange(IDENTITY_COUNT).repeat(IMAGES_PER_IDENTITY - HELD_OUT_COUNT)
    classifier = train_classifier(training_images, targets, seed, epochs)
    identities = np.arange(IDENTITY_COUNT).repeat(HELD_OUT_COUNT)
    accuracy = float((classifier(test_images).argmax(dim=1).numpy() == identities).mean())
    return classifier, ProbeSet(test_images, {"half": identities % 2}, identities), accuracy


def detect_pasted_face(images):
    return [FACE] * len(images)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6])
    directory = Path(os.environ["LEAKAGE_TEST_DATA"]) / "att_faces"
    print("| Background | Seed | Accuracy | Share (bounds) | Chance | Fit | Failed checks |")
    print("|---|---|---|---|---|---|---|")
    for background in BACKGROUNDS:
        for seed in parser.parse_args().seeds:
            classifier, probe_set, accuracy = train_recogniser(directory, background, seed)
            reliance = measure_background_reliance(
                probe_set, classifier, detect_pasted_face, seed=seed
            )
            share = reliance.share
            failed = [check.name for check in reliance.checks if check.status == "failed"]
            print(
                f"| {background} | {seed} | {accuracy:.2f} | {share.estimate:.2f} "
                f"({share.low:.2f} to {share.high:.2f}) | {reliance.chance:.2f} "
                f"| {reliance.fit:.2f} | {', '.join(failed) or 'none'} |"
            )
