"""Pillow's resize for a batch of images of different sizes, on any torch device.

It uses Pillow's fixed-point coefficients, so the pixels are identical to Pillow's on every device.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.utils.arrays import Floats, Ints

PRECISION_BITS = 22


def _evaluate_bicubic(x: Floats) -> Floats:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


FILTERS: dict[int, tuple[int, Callable[[Floats], Floats]]] = {
    Image.Resampling.BILINEAR: (1, lambda x: 1 - x),
    Image.Resampling.BICUBIC: (2, _evaluate_bicubic),
    Image.Resampling.LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}
"""Each filter's support, and its value at distances within that."""


def resize_pixels(
    pixels: Any,
    sizes: Ints,
    resized_sizes: Ints,
    crop_offsets: Ints,
    crop_size: tuple[int, int],
    resample: int,
) -> Any:
    """Resize each image, and return its crop as uint8 [count, crop height, crop width, 3].

    Args:
        pixels: uint8 [count, height, width, 3], with each image at the top left of its slice.
        sizes: The width and height of each image.
        resized_sizes: The same, after resizing.
        crop_offsets: The left and top of the crop in each resized image.
        crop_size: The width and height of every crop.
        resample: A key of `FILTERS`.
    """
    import torch

    # Pillow rounds after each pass, and starts with the axis that this rule selects.
    width_reductions, height_reductions = (sizes - resized_sizes).T
    is_vertical_first = height_reductions > np.maximum(2 * width_reductions, 0)
    geometry = np.stack([sizes, resized_sizes, crop_offsets], axis=2)
    resized = pixels.new_empty(len(pixels), *crop_size[::-1], pixels.shape[3])
    for mask, axes in ((~is_vertical_first, (0, 1)), (is_vertical_first, (1, 0))):
        if mask.any():
            rows = (
                slice(None)
                if mask.all()
                else torch.as_tensor(mask.nonzero()[0], device=pixels.device)
            )
            part = pixels[rows]
            for axis in axes:
                part = part.movedim(2 - axis, 1)
                part = _resample_rows(part, geometry[mask, axis], crop_size[axis], resample)
                part = part.movedim(1, 2 - axis)
            resized[rows] = part
    return resized


def _resample_rows(pixels: Any, geometry: Ints, length: int, resample: int) -> Any:
    """Resample axis 1 to `length`. A row of `geometry` begins the arguments of `_compute_taps`."""
    import torch

    distinct, inverse = np.unique(geometry, axis=0, return_inverse=True)
    tables = [_compute_taps(*row, length, resample) for row in distinct.tolist()]
    tap_count = max(table.shape[1] for table in tables)
    taps = np.zeros((2, tap_count, len(tables), length), np.int32)
    for index, table in enumerate(tables):
        taps[:, : table.shape[1], index] = table
    count, source_length, *row_shape = pixels.shape
    taps = taps[:, :, inverse]
    taps[0] += np.arange(count)[:, None] * source_length
    positions, weights = torch.as_tensor(taps.reshape(2, tap_count, -1), device=pixels.device)
    rows = pixels.reshape(count * source_length, -1)
    half = 1 << (PRECISION_BITS - 1)
    sums = rows.new_full((count * length, rows.shape[1]), half, dtype=torch.int32)
    for tap_positions, tap_weights in zip(positions, weights[..., None], strict=True):
        sums.addcmul_(rows.index_select(0, tap_positions), tap_weights)
    sums >>= PRECISION_BITS
    return sums.clamp_(0, 255).byte().view(count, length, *row_shape)


@lru_cache(maxsize=1024)
def _compute_taps(length: int, resized_length: int, start: int, count: int, resample: int) -> Ints:
    """Return the source positions and the weights of `count` outputs, as [2, taps, count]."""
    support, evaluate_filter = FILTERS[resample]
    scale = length / resized_length
    filter_scale = max(scale, 1)
    centers = (np.arange(start, start + count) + 0.5) * scale
    lows = np.maximum((centers - support * filter_scale + 0.5).astype(int), 0)
    highs = np.minimum((centers + support * filter_scale + 0.5).astype(int), length)
    positions = lows + np.arange((highs - lows).max())[:, None]
    distances = np.abs((positions - centers + 0.5) * (1 / filter_scale))
    weights = np.where((positions < highs) & (distances < support), evaluate_filter(distances), 0)
    weights = weights / weights.sum(axis=0) * (1 << PRECISION_BITS)
    rounded = (weights + np.copysign(0.5, weights)).astype(np.int32)
    return np.stack([np.minimum(positions, length - 1).astype(np.int32), rounded])
