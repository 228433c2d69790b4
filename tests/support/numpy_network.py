"""A small network in plain numpy, whose input no check can observe."""

import numpy as np

rng = np.random.default_rng(0)
LAYERS = [
    (rng.standard_normal((size, 64)) * (2 / size) ** 0.5, rng.standard_normal(64) / 2)
    for size in (48, 64, 64)
]


def to_pixels(images):
    return np.array([np.ravel(image.resize((4, 4))) for image in images], dtype=np.float32)


def normalize_pixels(pixels):
    return (pixels - 127.5) / 127.5


def apply_relu(values):
    return np.maximum(values, 0)


def run_network(values, activation=apply_relu):
    for weights, bias in LAYERS:
        values = activation(values @ weights + bias)
    return values


def embed_images(images):
    return run_network(normalize_pixels(to_pixels(images)))
