"""Segment an image into superpixels, none of which crosses the boundary of the face mask.

A `segments` array holds each pixel's superpixel index, numbered from 0 without gaps. A `size` is
(width, height) as in Pillow, and a `shape` is (height, width) as in NumPy.
"""

from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt

from pytest_leakage.data.images import Face
from pytest_leakage.errors import UsageError, require_extra
from pytest_leakage.utils.arrays import Bools, Floats, Ints, encode_labels

MAX_SUPERPIXELS = 50
SLIC_MAX_SIDE = 160
SLIC_COMPACTNESS = 20
MIN_RELATIVE_AREA = 0.25  # of the mean superpixel area


def require_segmentation_extra() -> None:
    require_extra("explain", "an explanation", "skimage")


def limit_size(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    """Return `size`, scaled down if necessary so that neither side exceeds `max_side`."""
    scale = min(max_side / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def create_face_mask(face: Face, original_size: tuple[int, int], shape: tuple[int, ...]) -> Bools:
    """Return the mask of `face.box`, after resizing its image from `original_size` to `shape`."""
    if not isinstance(face, Face):
        raise UsageError(f"face must be a Face(box), not a {type(face).__name__}.")
    scale = np.divide(shape[::-1], original_size)
    edges = np.rint(np.reshape(face.box, (2, 2)) * scale).clip(0, shape[::-1])
    left, top, right, bottom = edges.astype(int).ravel()
    if min(right - left, bottom - top) < 2:
        raise UsageError(
            f"face.box covers {right - left}x{bottom - top} pixels at a resolution of "
            f"{shape[1]}x{shape[0]}; expected at least 2x2. Give the box in pixels, not as "
            "fractions of the image size, or crop the image closer to the face."
        )
    mask = np.zeros(shape, dtype=bool)
    mask[top:bottom, left:right] = True
    return mask


def segment_image(image: Image.Image, superpixel_count: int) -> Ints:
    """Return approximately `superpixel_count` SLIC superpixels."""
    require_segmentation_extra()
    from skimage.segmentation import slic

    pixels = np.asarray(image.resize(limit_size(image.size, SLIC_MAX_SIDE), Image.Resampling.BOX))
    segments = slic(pixels, superpixel_count, compactness=SLIC_COMPACTNESS, sigma=1, start_label=0)
    if segments.max() + 1 < superpixel_count / 2:  # SLIC collapses on noise, so use a grid
        segments = slic(np.zeros_like(pixels), superpixel_count, start_label=0)
    return resize_segments(segments, image.size)


def segment_face(image: Image.Image, face_mask: Bools, superpixel_count: int) -> Ints:
    """Segment only the rectangular `face_mask`. The background is one additional segment."""
    crop = image.crop(Image.fromarray(face_mask).getbbox())
    segments = np.zeros(face_mask.shape, dtype=np.intp)
    segments[face_mask] = segment_image(crop, superpixel_count).ravel() + 1
    return _renumber_segments(segments)


def validate_segments(segments: Any, size: tuple[int, int]) -> Ints:
    """Return the user's `segments`, renumbered from 0."""
    labels = np.asarray(segments)
    if labels.shape != size[::-1] or labels.dtype.kind not in "iub":
        raise UsageError(
            f"segments must be an integer array of shape {size[::-1]}, with one label per pixel, "
            f"not {labels.dtype} of shape {labels.shape}."
        )
    return encode_labels(labels)


def resize_segments(segments: Ints, size: tuple[int, int]) -> Ints:
    label_image = Image.fromarray(segments.astype(np.int32))
    return _renumber_segments(np.asarray(label_image.resize(size, Image.Resampling.NEAREST)))


def split_segments(segments: Ints, face_mask: Bools) -> Ints:
    """Split every superpixel that crosses the boundary of `face_mask` in two."""
    return _renumber_segments(2 * segments + face_mask)


def merge_small_segments(
    segments: Ints, face_mask: Bools, max_counts: tuple[int, int], valid_mask: Bools | None = None
) -> Ints:
    """Merge the smallest segments into the nearest one on the same side of `face_mask`.

    `max_counts` limits the segments in the background and in the face. Only pixels in `valid_mask`
    count towards an area, so that padding never forms a separate segment.
    """
    areas = np.bincount(segments.ravel(), None if valid_mask is None else valid_mask.ravel())
    merged, min_area = segments.copy(), MIN_RELATIVE_AREA * areas[areas > 0].mean()
    for region, max_count in zip((~face_mask, face_mask), max_counts, strict=True):
        candidates = np.flatnonzero(np.bincount(segments[region]))
        largest = candidates[np.argsort(-areas[candidates], kind="stable")[:max_count]]
        retained = [*largest[:1], *largest[areas[largest] >= min_area]]
        unassigned = region & ~np.isin(segments, retained)
        if unassigned.any():
            nearest = distance_transform_edt(
                ~region | unassigned, return_distances=False, return_indices=True
            )
            merged[unassigned] = segments[nearest[0][unassigned], nearest[1][unassigned]]
    return _renumber_segments(merged)


def compute_segment_means(segments: Ints, values: Floats | Bools) -> Floats:
    """Return the mean of per-pixel `values` in each segment. For a mask, that is its coverage."""
    return np.bincount(segments.ravel(), values.ravel()) / np.bincount(segments.ravel())


def _renumber_segments(labels: Ints) -> Ints:
    return np.asarray((np.cumsum(np.bincount(labels.ravel()) > 0) - 1)[labels])
