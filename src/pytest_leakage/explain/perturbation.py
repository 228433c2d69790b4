"""Generate perturbed images, in which a fill image replaces the hidden superpixels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from pytest_leakage.data.images import to_image, to_upright_rgb
from pytest_leakage.errors import UsageError, suggest_name
from pytest_leakage.explain.segmentation import compute_segment_means, limit_size
from pytest_leakage.models.devices import get_device_request
from pytest_leakage.utils.arrays import Bools, Floats, Ints
from pytest_leakage.utils.validation import MAX_PIXELS, validate_count

MAX_IMAGE_SIDE = 1024
FILL_MODES = ("mean", "shifted")
# Both distances are the root mean square over the channels, in 8-bit levels.
COLOR_SHIFT = 64
MIN_FILL_DISTANCE = 24
SOFT_MASK_OPACITY = 0.5
SOFT_MASK_SIGMA = 0.06  # relative to the face's width
SOFT_MASK_MAX_SIDE = 128


class SoftMask:
    """An alpha mask that hides superpixels at partial opacity, with feathered edges.

    Deep networks respond more to hard mask edges than to the hidden content, which a linear
    surrogate cannot fit. Feathering never crosses the boundary of `face_mask`, so the weights of
    the face and of the background stay independent.
    """

    def __init__(self, segments: Ints, face_mask: Bools | None = None) -> None:
        face_mask = np.ones(segments.shape, dtype=bool) if face_mask is None else face_mask
        self._face_mask = Image.fromarray(face_mask)
        size = limit_size(self._face_mask.size, SOFT_MASK_MAX_SIDE)
        sigma = SOFT_MASK_SIGMA * np.sqrt(face_mask.mean() * size[0] * size[1])
        indices = np.arange(segments.max() + 1)
        masks = [Image.fromarray((segments == index).astype(np.float32)) for index in indices]
        downscaled = np.array([mask.resize(size, Image.Resampling.BOX) for mask in masks])
        blurred = gaussian_filter(downscaled, (0, sigma, sigma))
        is_face = np.isin(indices, segments[face_mask])
        # The axes are region (face, background), superpixel, row and column.
        weights = np.array([blurred * region[:, None, None] for region in (is_face, ~is_face)])
        self._weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)

    def render_alpha(self, visibility: Bools) -> Image.Image:
        """Return the original image's alpha, from 0 to 255, given which superpixels are visible."""
        hidden_weights = self._weights[:, ~visibility].sum(axis=1)
        alphas = (255 * (1 - SOFT_MASK_OPACITY * hidden_weights)).round().astype(np.uint8)
        face_alpha, background_alpha = (
            Image.fromarray(alpha).resize(self._face_mask.size, Image.Resampling.BILINEAR)
            for alpha in alphas
        )
        return Image.composite(face_alpha, background_alpha, self._face_mask)


@dataclass(frozen=True, eq=False)
class ImagePerturber:
    """Composites `image` over `fill_image` by superpixel. Without a `soft_mask`, edges are hard."""

    image: Image.Image
    segments: Ints
    fill_image: Image.Image
    soft_mask: SoftMask | None = None

    def iter_batches(self, visibility: Bools) -> Iterator[list[Image.Image]]:
        """Yield a new image per row of `visibility`, in batches of bounded total pixel count."""
        batch_size = get_device_request().batch_limit.get_batch_size(self.segments.size)
        return map(list, batched(map(self._render_image, visibility), batch_size, strict=False))

    def _render_image(self, visibility: Bools) -> Image.Image:
        if self.soft_mask:
            alpha = self.soft_mask.render_alpha(visibility)
        else:
            alpha = Image.fromarray(visibility.take(self.segments))
        return Image.composite(self.image, self.fill_image, alpha)


def prepare_image(image: Any) -> tuple[Image.Image, tuple[int, int]]:
    """Return `image` as upright RGB of at most `MAX_IMAGE_SIDE`, and its size before resizing."""
    image = to_image(image)
    validate_count(image.width * image.height, MAX_PIXELS, "pixels", "Downscale the image.")
    if not image.width * image.height:
        raise UsageError(f"image has size {image.size}; expected at least 1 pixel.")
    image = to_upright_rgb(image)
    return image.resize(limit_size(image.size, MAX_IMAGE_SIDE), reducing_gap=2), image.size


def create_fill_image(image: Image.Image, segments: Ints, fill: Any) -> Image.Image:
    """Return the image that replaces hidden superpixels. `fill` is a fill mode or an image."""
    if isinstance(fill, str) and fill not in FILL_MODES:
        raise UsageError(f"unknown fill {fill!r}. {suggest_name(fill, FILL_MODES)}")
    pixels = np.asarray(image, dtype=np.float32)
    colors = _compute_channel_means(pixels, segments)
    if isinstance(fill, str):
        colors = _shift_colors(colors, COLOR_SHIFT) if fill == "shifted" else colors
        return _paint_segments(colors, segments)
    fill_image = to_upright_rgb(to_image(fill)).resize(image.size)
    squared_errors = _compute_channel_means(np.square(pixels - np.asarray(fill_image)), segments)
    # Content that both images have, such as a backdrop or a watermark, must be perturbed too.
    is_similar = np.sqrt(squared_errors.mean(axis=1)) < MIN_FILL_DISTANCE
    shifted_image = _paint_segments(_shift_colors(colors, MIN_FILL_DISTANCE), segments)
    return Image.composite(shifted_image, fill_image, Image.fromarray(is_similar[segments]))


def align_fill_image(image: Image.Image, source_mask: Bools, target_mask: Bools) -> Image.Image:
    """Warp `image` piecewise linearly, mapping the box `source_mask` to the box `target_mask`."""

    def map_coordinates(axis: int) -> Any:
        target_edges, source_edges = (_get_edges(mask, axis) for mask in (target_mask, source_mask))
        centers = np.arange(target_mask.shape[axis]) + 0.5
        coordinates = np.interp(centers, target_edges, source_edges).astype(np.intp)
        return coordinates.clip(0, source_mask.shape[axis] - 1)

    return Image.fromarray(np.asarray(image)[map_coordinates(0)][:, map_coordinates(1)])


def _get_edges(box_mask: Bools, axis: int) -> list[int]:
    """Return the coordinates of the image's and the box's edges along `axis`, in order."""
    box_indices = np.flatnonzero(box_mask.any(axis=1 - axis))
    return [0, box_indices[0], box_indices[-1] + 1, box_mask.shape[axis]]


def _compute_channel_means(pixels: Floats, segments: Ints) -> Floats:
    channels = pixels.reshape(-1, 3).T
    return np.column_stack([compute_segment_means(segments, channel) for channel in channels])


def _paint_segments(colors: Floats, segments: Ints) -> Image.Image:
    return Image.fromarray(colors.round().clip(0, 255).astype(np.uint8)[segments])


def _shift_colors(colors: Floats, distance: float) -> Floats:
    """Move each color by `distance` towards mid-gray, and past it if it is closer than that.

    A mean color leaves a uniform region unchanged, and a constant color can match a background.
    A fixed distance changes every region, and changes dark and light skin equally.
    """
    direction = 127.4999 - colors
    norms = np.sqrt((direction**2).mean(axis=1, keepdims=True))
    return np.asarray(colors + distance * direction / norms)
