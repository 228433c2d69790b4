"""Align a face on five landmarks, as insightface's `norm_crop` does."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from pytest_leakage.data.images import Face
from pytest_leakage.errors import UsageError

TEMPLATE_SIDE = 112
PADDED_TEMPLATE_SIDE = 128
MIN_LANDMARK_RADIUS = 0.75  # in pixels. Landmarks given as fractions stay below it
TEMPLATE = np.array(
    [
        *(38.2946 + 51.6963j, 73.5318 + 51.5014j),  # eyes
        56.0252 + 71.7366j,  # nose
        *(41.5493 + 92.3655j, 70.7299 + 92.2041j),  # corners of the mouth
    ]
)
"""ArcFace's landmark positions in a crop of `TEMPLATE_SIDE` pixels, as x + iy."""


def align_face(
    image: Image.Image, landmarks: Sequence[tuple[float, float]], size: tuple[int, int]
) -> Image.Image:
    """Return a crop of `size` in which `landmarks` are closest to the template.

    As in insightface, the warp is bilinear without anti-aliasing, and the outside is black.
    """
    # As complex numbers, a similarity transform is z -> factor * z + offset, so its least-squares
    # fit is a linear regression.
    source, target = np.array([complex(*point) for point in landmarks]), _get_template(size)
    centered = source - source.mean()
    covariance = np.vdot(centered, target - target.mean())
    if np.abs(centered).max() < MIN_LANDMARK_RADIUS or not covariance:
        raise UsageError(
            "Face landmarks must be five distinct points in pixels, not fractions: both eyes, the "
            "nose and both corners of the mouth. Pass landmarks=None if the detector finds none."
        )
    factor = np.vdot(centered, centered) / covariance  # inverted: Pillow maps output to input
    # Landmarks index pixels, whose centres are at 0.5 in Pillow's coordinates.
    offset = source.mean() + (0.5 + 0.5j) - factor * (target.mean() + (0.5 + 0.5j))
    return _warp_image(image, complex(factor), complex(offset), size)


def reduce_for_alignment(
    image: Image.Image, face: Face, side: int | None
) -> tuple[Image.Image, Face]:
    """Reduce `image` and `face` by the largest integer that leaves the face `side` pixels."""
    left, top, right, bottom = face.clip_box(image.size)
    factor = min(right - left, bottom - top) // side if side else 1
    if factor < 2 or len(face.landmarks or ()) != len(TEMPLATE):
        return image, face
    return image.reduce(factor), face.rescale((factor, factor), (1, 1))


def _warp_image(
    image: Image.Image, factor: complex, offset: complex, size: tuple[int, int]
) -> Image.Image:
    """Return the image that has at each position z the colour of `image` at factor * z + offset.

    The result is within one grey level of OpenCV's, and nearly always equal. That takes a black
    border to interpolate with, and float bands: on 8-bit bands Pillow truncates instead of
    rounding. Without the two, MobileFaceNet's vectors fall to a cosine of .997 to insightface's.
    """
    width, height = size
    corners = factor * np.array([0, width, height * 1j, width + height * 1j]) + offset
    points = np.column_stack([corners.real, corners.imag]).clip(0, image.size).astype(int)
    if not np.ptp(points, axis=0).all():
        raise UsageError(f"Face landmarks are outside the {image.width}x{image.height} image.")
    left, top, right, bottom = np.r_[points.min(axis=0) - 1, points.max(axis=0) + 2].tolist()
    offset -= complex(left, top)
    matrix = factor.real, -factor.imag, offset.real, factor.imag, factor.real, offset.imag
    bands = [
        band.convert("F").transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        for band in image.crop((left, top, right, bottom)).split()
    ]
    return Image.fromarray(np.dstack([np.asarray(x) for x in bands]).round().astype(np.uint8))


def _get_template(size: tuple[int, int]) -> np.ndarray:
    """Scale the template to the height and centre it, which gives SphereFace's at 96 x 112."""
    width, height = size
    is_padded = height % TEMPLATE_SIDE and not height % PADDED_TEMPLATE_SIDE
    scale = height / (PADDED_TEMPLATE_SIDE if is_padded else TEMPLATE_SIDE)
    return np.asarray(TEMPLATE * scale + (width - TEMPLATE_SIDE * scale) / 2)
