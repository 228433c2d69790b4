"""The check `input_range`: whether a model receives pixels in the range that it was trained on."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pytest_leakage.errors import LeakageError
from pytest_leakage.models.devices import DeviceRequest, use_device
from pytest_leakage.pipeline.batch import ImageBatch
from pytest_leakage.pipeline.dispersion import RunModel, compute_relative_spread
from pytest_leakage.pipeline.distances import compute_relative_distances
from pytest_leakage.pipeline.input_capture import OBSERVABLE_LIBRARIES, capture_model_input
from pytest_leakage.results import PipelineCheck
from pytest_leakage.utils.arrays import Floats

# From black to white. Scaling to 1 or standardizing spans 1 to about 7; raw pixels span 255.
VALID_INPUT_SPANS = ((0.2, 12), (100, 300))
SCALING_HINT = "Scale and normalise once: a transformers processor expects PIL images or 0 to 255."

# With its input scaled by this, a model that expects 0 to 255 collapses to a spread of 0.2 or less.
UNIT_RANGE_SCALE = 1 / 127.5
MIN_RESCALED_SPREAD = 0.75
MIN_IMPROVEMENT_RATIO = 4 / 3


def check_input_range(
    model: Callable[[list[Any]], Any], image_size: tuple[int, int], request: DeviceRequest
) -> tuple[PipelineCheck, str | None]:
    """Check the pixel range that an observable model receives. Also return a torch device.

    Only differences between test patterns are used, so the tensor's layout and each channel's
    offset do not matter.
    """
    width, height = image_size
    pattern = np.zeros((height, width), dtype=np.uint8)
    pattern[:, width // 2 :] = 255
    original, device = _capture_input(model, pattern, request)
    inverted = None if original is None else _capture_input(model, 255 - pattern, request)[0]
    if original is None or inverted is None or original.shape != inverted.shape:
        detail = "only the input of a torch, onnxruntime or OpenCV DNN model can be inspected"
        return PipelineCheck("input_range", "unchecked", detail), device
    difference = np.abs(original - inverted)
    span = float(difference.max())
    coverage = float((difference > span / 2).mean())  # below 1 if the image is padded
    if not span or (original.ndim < 4 and (difference.size < 64 or coverage < 0.4)):
        detail = "the first layer does not receive pixels"
        return PipelineCheck("input_range", "unchecked", detail), device

    def is_clipped(grey_level: int, extreme_level: int) -> bool:
        shaded = pattern.copy()
        top_half = shaded[: height // 2]
        top_half[top_half == extreme_level] = grey_level
        captured = _capture_input(model, shaded, request)[0]
        if captured is None or captured.shape != original.shape:
            return False
        # Resampling changes a few pixels at the edges even if the level is clipped.
        return bool((np.abs(captured - original) > span / 50).mean() < 0.03 * coverage)

    is_valid_span = any(low <= span <= high for low, high in VALID_INPUT_SPANS)
    for tone, levels in (("dark", (64, 0)), ("light", (192, 255))):
        if is_valid_span and is_clipped(*levels):
            detail = f"{tone} grey is clipped before the first layer. {SCALING_HINT}"
            return PipelineCheck("input_range", "failed", detail, {"tone": tone}), device
    template = "from black to white, the first layer's input spans {span}"
    failure = f"{template} (expected 1 to 7, or 255), so pixels are scaled twice. {SCALING_HINT}"
    # The span is passed as text, because it may be NaN, which JSON cannot hold.
    return PipelineCheck.from_condition(
        "input_range", is_valid_span, template, failure, span=f"{span:.3g}"
    ), device


def _capture_input(
    model: Callable[[list[Any]], Any], pattern: Any, request: DeviceRequest
) -> tuple[Floats | None, str | None]:
    """Return the first layer's input for the greyscale `pattern`, and its device."""
    if sys.modules.keys().isdisjoint(OBSERVABLE_LIBRARIES):
        return None, None
    # A model that requires a face may raise on a test pattern.
    with capture_model_input() as captured, use_device(request), suppress(Exception):
        model([Image.fromarray(pattern).convert("RGB")])
    return captured[0] if captured else (None, None)


def check_unscaled_input(
    run_model: RunModel, images: Sequence[Image.Image], input_range: PipelineCheck
) -> PipelineCheck:
    """Return `input_range`, or a failure if a model that receives a span of 255 expects about 2.

    Such a model works clearly better once its input is scaled down: its vectors are more spread
    out, or closer to those of the mirrored images.
    """
    if (
        input_range.status != "passed"
        or float(input_range.values["span"]) < VALID_INPUT_SPANS[1][0]
    ):
        return input_range

    def measure_quality(margin: int) -> tuple[float, float]:
        # Each call has its own margin, in case the callable memoizes its results by content.
        crops = [image.crop((margin, 0, image.width + margin, image.height)) for image in images]
        mirrored = list(map(ImageOps.mirror, crops))
        first, second = (run_model(ImageBatch.from_items(items)) for items in (crops, mirrored))
        is_distinct = len(np.unique(first.vectors, axis=0)) == len(crops)
        if not (is_distinct and np.isfinite(first.vectors).all()):
            return np.nan, np.nan
        distances = compute_relative_distances(first, second)
        return compute_relative_spread(first.vectors), float(np.median(distances))

    try:
        with capture_model_input(UNIT_RANGE_SCALE):
            rescaled_spread, rescaled_distance = measure_quality(margin=1)
        if not rescaled_spread >= MIN_RESCALED_SPREAD:
            return input_range
        spread, distance = measure_quality(margin=-1)
    except LeakageError:
        return input_range
    ratio = MIN_IMPROVEMENT_RATIO
    if not (rescaled_spread > ratio * spread or distance > ratio * rescaled_distance):
        return input_range
    detail = (
        "the first layer's input spans 255, but the model works better on a span of 2, so its "
        "pixels are not scaled. Scale them as in training, such as (pixel - 127.5) / 127.5."
    )
    return PipelineCheck("input_range", "failed", detail, input_range.values)
