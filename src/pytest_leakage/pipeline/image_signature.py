"""A perceptual signature of an image, which compression and resizing hardly change.

Saved remedies contain hashes of signatures, so the constants and the arithmetic must not change.
"""

from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.data.images import to_image
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Floats

SIGNATURE_LENGTH = 128
THUMBNAIL_SIDE = 32
MIN_IMAGE_SIDE = 16
MIN_MEDIAN_COEFFICIENT = 0.1  # below it, the signs are rounding errors
BLUR_ATTENUATION = 2.5e-4  # per squared frequency, by bilinear downscaling to about 60 pixels

_ROWS, _COLUMNS = np.array(
    sorted(np.ndindex(THUMBNAIL_SIDE, THUMBNAIL_SIDE), key=lambda pair: pair[0] ** 2 + pair[1] ** 2)
)[1 : SIGNATURE_LENGTH + 1].T
_DCT_MATRIX = np.sqrt(2 / THUMBNAIL_SIDE) * np.cos(
    np.outer(np.arange(THUMBNAIL_SIDE), np.arange(THUMBNAIL_SIDE) + 0.5) * np.pi / THUMBNAIL_SIDE
)
_DCT_MATRIX[0] /= np.sqrt(2)
# JPEG's errors and a resampling filter's are largest at the lowest frequencies.
_STEP_SIZES = 48 * (1 + 4 / np.hypot(_ROWS, _COLUMNS))


def compute_image_signature(item: Any) -> Floats | None:
    """Return the low DCT coefficients in quantisation steps, or None if `item` has no detail."""
    try:
        image = to_image(item)
    except UsageError:
        return None
    if min(image.size) < MIN_IMAGE_SIDE:
        return None
    size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
    thumbnail = image.convert("L").convert("F").resize(size, Image.Resampling.BILINEAR)
    coefficients = (_DCT_MATRIX @ np.asarray(thumbnail) @ _DCT_MATRIX.T)[_ROWS, _COLUMNS]
    # np.median is ten times slower, and holds the GIL for which the loader's threads compete.
    lower, upper = np.sort(np.abs(coefficients))[SIGNATURE_LENGTH // 2 - 1 :][:2].tolist()
    if (lower + upper) / 2 < MIN_MEDIAN_COEFFICIENT:
        return None
    return np.asarray(coefficients / _STEP_SIZES, dtype=np.float32)


def compute_signature_variants(signatures: Floats) -> list[Floats]:
    """Return `signatures`, and those of the same images mirrored, sharpened and blurred."""
    gains = 1 + BLUR_ATTENUATION * (_ROWS**2 + _COLUMNS**2)
    mirrored = np.where(_COLUMNS % 2, -signatures, signatures)
    return [signatures, mirrored, signatures * gains, signatures / gains]
