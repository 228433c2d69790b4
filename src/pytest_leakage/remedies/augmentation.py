"""Random augmentation of training images."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from pytest_leakage.data.images import LazyImage
from pytest_leakage.data.items import EmbeddedImage, are_images, compute_content_key
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.validation import validate_integer, validate_row_count, validate_seed

MAX_COPIES = 100
MAX_ROTATION_DEGREES = 15
MIN_CROP_SCALE = 0.85
MAX_COLOR_JITTER = 0.2


def augment(probe_set: ProbeSet, copies: int = 2, *, seed: int = 0) -> ProbeSet:
    """Return the images, followed by randomly rotated, cropped, flipped and colour-jittered copies.

    A copy has the labels and identity of its original. An image without an identity gets its
    content key as one. Copies are rendered on access, so they use no memory.

    Args:
        probe_set: A set of images.
        copies: The number of copies per image, from 1 to 100.
        seed: The seed for the random transforms.
    """
    if not isinstance(probe_set, ProbeSet) or not are_images(probe_set.items):
        actual = probe_set.items[0] if isinstance(probe_set, ProbeSet) else probe_set
        raise UsageError(
            f"probe_set must be a ProbeSet of images, but found {type(actual).__name__}. Call "
            "augment() before embedding."
        )
    copies, seed = validate_integer("copies", copies, 1, MAX_COPIES), validate_seed(seed)
    validate_row_count(len(probe_set) * (copies + 1))
    items = probe_set.items
    keys = [compute_content_key(item, row) for row, item in enumerate(items)]
    augmented = [
        EmbeddedImage(
            Path(f"copy {index + 1}"), row, partial(_render_copy, item, row, keys[row], seed, index)
        )
        for index in range(copies)
        for row, item in enumerate(items)
    ]
    identities = probe_set.identity or (None,) * len(items)
    note = f"added {copies} augmented {'copy' if copies == 1 else 'copies'} of each image"
    return ProbeSet(
        [*items, *augmented],
        {name: column * (copies + 1) for name, column in probe_set.labels.items()},
        [identity or key for identity, key in zip(identities, keys, strict=True)] * (copies + 1),
        source=replace(probe_set.source, notes=(*probe_set.source.notes, note)),
    )


def _render_copy(item: Any, row: int, content_key: str, seed: int, copy_index: int) -> bytes:
    """Return one augmented copy of `item`, encoded as PPM."""
    # Seeded by content, so that the copy and its cache key are independent of the row order.
    rng = np.random.default_rng([seed, copy_index, *content_key.encode()])
    buffer = io.BytesIO()
    _transform_image(LazyImage(item, row, content_key).decode(), rng).save(buffer, "PPM")
    return buffer.getvalue()


def _transform_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    size = np.array(image.size)
    rotated = image.rotate(
        rng.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES),
        Image.Resampling.BICUBIC,
        fillcolor=image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0)),
    )
    crop_size = size * rng.uniform(MIN_CROP_SCALE, 1)
    origin = (size - crop_size) * rng.random(2)
    (left, top), (right, bottom) = origin, np.minimum(origin + crop_size, size)
    image = rotated.resize(image.size, Image.Resampling.BICUBIC, box=(left, top, right, bottom))
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    brightness, contrast = 1 + rng.uniform(-MAX_COLOR_JITTER, MAX_COLOR_JITTER, 2)
    image = ImageEnhance.Brightness(image).enhance(brightness)
    return ImageEnhance.Contrast(image).enhance(contrast)
