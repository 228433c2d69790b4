"""The check `dispersed`: whether vectors have collapsed to one point, in any framework.

A network whose pixels were scaled twice receives a nearly uniform image. Its vectors then differ
little from their common offset, and they vary in proportion to the image's contrast. An intact
network may have a large offset too, but it is far more sensitive to low contrast than to high.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pytest_leakage.errors import LeakageError
from pytest_leakage.pipeline.batch import ImageBatch, VectorBatch
from pytest_leakage.results import PipelineCheck
from pytest_leakage.utils.arrays import Floats, select_evenly_spaced

# Each is a spread, as a fraction of the common offset.
MIN_SPREAD = 0.03
MIN_SHALLOW_MODEL_SPREAD = 0.05
MIN_DEEP_MODEL_SPREAD = 0.08
"""Times the cube of the nonlinearity: a gain of 1 is normal only for a shallow model."""
MAX_REQUIRED_SPREAD = 0.5
SUFFICIENT_SPREAD = 0.3  # passes without probe images

MAX_HEAD_DIMENSIONS = 8
MAX_SAMPLED_ROWS = 512
OFFSET_QUANTILE = 0.98
PROBE_STRIDE = 3  # each selected image gives four probe images
CONTRAST_DIVISOR = 16
MIN_CONTRAST_GAIN = 2.0
MAX_ROUNDING_NONLINEARITY = 0.02
COLLAPSE_HINT = (
    "Check that pixels are scaled and normalised once, including inside an exported graph, and "
    "that trained weights are loaded."
)

type RunModel = Callable[[ImageBatch], VectorBatch]


class ContrastResponse(NamedTuple):
    """A model's response to images that span the whole pixel range.

    Attributes:
        spread: The spread of their vectors, as a fraction of the common offset.
        gain: The sensitivity at low contrast, divided by that at full contrast.
        nonlinearity: The deviation from an affine function, as a fraction of the spread.
    """

    spread: float
    gain: float
    nonlinearity: float


def check_vector_dispersion(vectors: Floats) -> PipelineCheck:
    """Check finite `vectors` of a model that cannot be probed."""
    if vectors.shape[1] <= MAX_HEAD_DIMENSIONS or len(vectors) < 2:
        return PipelineCheck("dispersed", "passed", "there are too few values to detect a collapse")
    spread = compute_relative_spread(vectors[select_evenly_spaced(len(vectors), MAX_SAMPLED_ROWS)])
    return PipelineCheck.from_condition(
        "dispersed",
        spread >= MIN_SPREAD,
        "the vectors have not collapsed to one point",
        "the vectors have collapsed: their spread is {spread:.2%} of their common offset (expected "
        "at least {minimum:.0%}), which hides what the gate measures. " + COLLAPSE_HINT + " If the "
        "offset is intended, waive this check.",
        spread=spread,
        minimum=MIN_SPREAD,
    )


def check_model_dispersion(
    run_model: RunModel, images: Sequence[Image.Image], vectors: Floats, has_valid_input: bool
) -> PipelineCheck | None:
    """Check the model that gave `vectors` for `images`. Return None if it cannot be probed.

    `has_valid_input` means that its first layer was observed to receive a valid pixel range.
    """
    if not np.isfinite(vectors).all():
        return None
    if compute_relative_spread(vectors) >= SUFFICIENT_SPREAD:
        return PipelineCheck("dispersed", "passed", "the vectors have not collapsed to one point")
    if (response := measure_contrast_response(run_model, images[::PROBE_STRIDE])) is None:
        return None
    is_head, minimum = vectors.shape[1] <= MAX_HEAD_DIMENSIONS, MIN_SPREAD
    if not (is_head or has_valid_input):
        minimum = MIN_DEEP_MODEL_SPREAD * response.nonlinearity**3
        minimum = min(max(minimum, MIN_SHALLOW_MODEL_SPREAD), MAX_REQUIRED_SPREAD)
    is_affine_head = is_head and response.nonlinearity <= MAX_ROUNDING_NONLINEARITY
    return PipelineCheck.from_condition(
        "dispersed",
        response.spread >= minimum or response.gain >= MIN_CONTRAST_GAIN or is_affine_head,
        "the vectors have a large common offset, but have not collapsed to one point",
        "the vectors have collapsed: over black, white and full-contrast images, their spread is "
        "{spread:.2%} of their common offset (expected at least {minimum:.0%}), and it is "
        "proportional to the contrast, as when pixels are scaled twice. " + COLLAPSE_HINT,
        spread=response.spread,
        minimum=minimum,
        gain=response.gain,
    )


def measure_contrast_response(
    run_model: RunModel, images: Sequence[Image.Image]
) -> ContrastResponse | None:
    """Return None if the model rejects a probe image, or gives them all the same vector."""
    # Stretched and inverted, even dark or similar images differ over the whole pixel range.
    stretched = [ImageOps.autocontrast(image) for image in images]
    full = [*stretched, *map(ImageOps.invert, stretched)]
    faint = [image.point(lambda level: 120 + level // CONTRAST_DIVISOR) for image in full]
    uniform = [Image.new("RGB", images[0].size, color) for color in ("black", "white")]
    batches = []
    for probes in (full, faint, uniform):
        try:
            batch = run_model(ImageBatch.from_items(probes))
        except LeakageError:
            return None
        if not (batch.kept.all() and np.isfinite(batch.vectors).all()):
            return None
        batches.append(batch.vectors.astype(float))
    full_vectors, faint_vectors, (black, white) = batches
    if not (radius := _compute_radius(full_vectors)):
        return None
    # For an affine model, an image and its inverse sum to black plus white.
    residuals = np.sum(np.split(full_vectors, 2), axis=0) - black - white
    extent = max(radius, float(np.linalg.norm(white - black)) / 2)
    return ContrastResponse(
        spread=_divide_by_offset(extent, full_vectors),
        gain=CONTRAST_DIVISOR * _compute_radius(faint_vectors) / radius,
        nonlinearity=float(np.median(np.linalg.norm(residuals, axis=1))) / (2 * extent),
    )


def compute_relative_spread(vectors: Floats) -> float:
    """Return the vectors' typical distance from their center, divided by their common offset."""
    vectors = vectors.astype(float)
    return _divide_by_offset(_compute_radius(vectors), vectors)


def _compute_radius(vectors: Floats) -> float:
    """Return the median distance from the center, among the vectors that are not at the center."""
    distances = np.linalg.norm(vectors - np.median(vectors, axis=0), axis=1)
    return float(np.median(distances[distances > 0])) if distances.any() else 0.0


def _divide_by_offset(distance: float, vectors: Floats) -> float:
    """Return `distance` as a fraction of the norm of the vectors' center, up to 1.

    A collapsed network's center has a different value in every column. So a constant that all
    columns share does not count, nor do a few extreme columns, such as a dominant probability.
    """
    center = np.median(vectors[:, vectors.any(axis=0)], axis=0)
    if not len(center):
        return 1.0
    offsets = np.abs(center - np.quantile(center, 0.5, method="lower"))
    offsets = np.minimum(offsets, np.quantile(offsets, OFFSET_QUANTILE, method="lower"))
    norm = float(np.linalg.norm(offsets))
    return distance / norm if distance < norm else 1.0
