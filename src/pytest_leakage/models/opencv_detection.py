"""What the two detectors that depend on OpenCV share."""

from importlib import import_module
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.data.images import MIN_CROP_SIDE, Face
from pytest_leakage.errors import LeakageError, UsageError, format_exception


def import_opencv() -> Any:
    """Return `cv2`, or raise an error that names the system libraries that it lacks."""
    try:
        return import_module("cv2")
    except ImportError as error:
        raise LeakageError(
            "OpenCV cannot be imported. On a server, it needs the system's libGL and GLib: "
            "apt-get install libgl1 libglib2.0-0.",
            format_exception(error),
        ) from None


def validate_threshold(name: str, threshold: Any) -> float:
    """Return the parameter `name` as a float. Raise unless it is between 0 and 1."""
    if not (isinstance(threshold, Real) and 0 < float(threshold) < 1):
        raise UsageError(f"{name} must be a number between 0 and 1, not {threshold!r}.")
    return float(threshold)


def resize_to_fit(image: Image.Image, side: int) -> tuple[Image.Image, np.ndarray]:
    """Return `image` with a longer side of `side`, and the x and y factors that undo that."""
    width, height = (max(round(length * side / max(image.size)), 1) for length in image.size)
    resized = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
    return resized, np.divide(image.size, resized.size)


def to_bgr_array(image: Image.Image) -> np.ndarray:
    """Return the pixels of an RGB image in OpenCV's channel order."""
    pixels = np.frombuffer(image.tobytes("raw", "BGR"), np.uint8)
    return pixels.reshape(image.height, image.width, 3)


def select_largest_face(points: np.ndarray, image_size: tuple[int, int]) -> Face | None:
    """Return the largest face that is inside the image by enough pixels to be cropped.

    Args:
        points: Faces x points x 2: the top left and bottom right corners, then any landmarks.
        image_size: The image's width and height.
    """
    corners = points[:, :2].clip(0, image_size).astype(int)
    points = points[(corners[:, 1] - corners[:, 0]).min(axis=1) >= MIN_CROP_SIDE]
    if not len(points):
        return None
    largest = points[np.argmax((points[:, 1] - points[:, 0]).prod(axis=1))]
    return Face(largest[:2].ravel(), largest[2:])
