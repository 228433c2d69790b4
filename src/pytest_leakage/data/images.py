"""Image decoding to upright 8-bit RGB, and `Face`, a detected face's position in an image."""

import io
import math
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from pytest_leakage.data.items import (
    EmbeddedImage,
    Text,
    describe_item,
    is_path,
    read_encoded_item,
    to_path,
    wrap_item_errors,
)
from pytest_leakage.errors import LeakageError, UsageError, format_exception
from pytest_leakage.utils.files import hash_file
from pytest_leakage.utils.overrides import SharedOverride
from pytest_leakage.utils.validation import MAX_PIXELS

MIN_CROP_SIDE = 4
MIN_DRAFT_FRACTION = (
    0.97  # of the requested size: a quarter of a 4,000-pixel photo serves for 1,024
)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_HEIF_SIGNATURES = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")  # at byte 4
_ORIENTATION_INFO_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
# Training code often sets this process-wide flag, which pads truncated files with grey.
_TRUNCATION_GUARD = SharedOverride((ImageFile, "LOAD_TRUNCATED_IMAGES", False))


class Croppable(Protocol):
    @property
    def size(self) -> tuple[int, int]: ...

    def crop(self, box: tuple[int, int, int, int]) -> Self: ...


@dataclass(frozen=True, init=False)
class Face:
    """The position of a detected face.

    Args:
        box: Left, top, right and bottom, in pixels.
        landmarks: (x, y) pairs in pixels. ArcFace aligns on five: both eyes, the nose and both
            corners of the mouth, each pair starting from the image's left.
    """

    box: tuple[float, ...]
    landmarks: tuple[tuple[float, float], ...] | None

    def __init__(self, box: Any, landmarks: Any = None) -> None:
        try:
            left, top, right, bottom = edges = tuple(float(edge) for edge in box)
            points = () if landmarks is None else tuple((float(x), float(y)) for x, y in landmarks)
        except (TypeError, ValueError) as error:
            message = "Face box must be four numbers, and landmarks (x, y) pairs."
            raise UsageError(message, format_exception(error)) from None
        is_finite = math.isfinite(sum(edges) + sum(map(sum, points)))
        if not (is_finite and left < right and top < bottom):
            raise UsageError(
                f"Face box {edges} must be left, top, right, bottom, with left < right and "
                "top < bottom. box and landmarks must be finite."
            )
        object.__setattr__(self, "box", edges)
        object.__setattr__(self, "landmarks", points or None)

    def clip_box(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Return the box in whole pixels, clipped to an image of `size`."""
        left, top, right, bottom = (int(edge) for edge in self.box)
        return max(left, 0), max(top, 0), min(right, size[0]), min(bottom, size[1])

    def crop_image[Picture: Croppable](self, image: Picture) -> Picture:
        """Return the part of `image` inside the box, which is clipped to the image's bounds."""
        width, height = image.size
        box = self.clip_box(image.size)
        if min(box[2] - box[0], box[3] - box[1]) < MIN_CROP_SIDE:
            raise UsageError(
                f"Face box {self.box} covers under {MIN_CROP_SIDE} pixels per side of a "
                f"{width}x{height} image. Give it in pixels, not as fractions."
            )
        return image.crop(box)

    def rescale(self, size: tuple[int, int], new_size: tuple[int, int]) -> Face:
        """Return this face's position after its image is resized from `size` to `new_size`."""
        if size == new_size:
            return self
        scale = np.divide(new_size, size)
        return Face(np.tile(scale, 2) * self.box, self.landmarks and scale * self.landmarks)


class LazyImage:
    """An image whose header has been read, and whose pixels are decoded on demand.

    Args:
        item: An image path, an `EmbeddedImage`, a PIL image or a uint8 array.
        index: The item's index in the probe set, for error messages.
        key: The item's content key. Encoded bytes that no longer match it are an error.
        data: The encoded bytes from which `key` was computed, so that they are not read again.
    """

    def __init__(self, item: Any, index: int, key: str, data: bytes | None = None) -> None:
        if isinstance(item, Text):
            raise UsageError(
                "the probe set contains texts, but detectors and the built-in models take images. "
                "Set the embedder to a function from texts to vectors, and set no detector."
            )
        self._item, self._index = item, index
        with wrap_item_errors(item, index):
            self._content = _read_content(item, key, data)
            self._image: Image.Image | None = self._open_image()
            self.pixel_count = self._image.width * self._image.height
            if self.pixel_count > MAX_PIXELS:
                raise Image.DecompressionBombError
        self.size = self._image.size
        """As stored: the width and height of a rotated image are swapped."""

    @property
    def can_decode_reduced(self) -> bool:
        return isinstance(self._content, bytes) and self._content.startswith(_JPEG_SIGNATURE)

    def decode(self) -> Image.Image:
        """Return the pixels as a new upright RGB image."""
        return self.decode_reduced(1)[0]

    def decode_reduced(self, scale: float) -> tuple[Image.Image, tuple[int, int]]:
        """Return an upright RGB image at about `scale` or larger, and its size at scale 1.

        A JPEG file decodes several times faster at 1/2, 1/4 or 1/8. Anything else is at scale 1.
        """
        with wrap_item_errors(self._item, self._index), _TRUNCATION_GUARD:
            image, self._image = self._image or self._open_image(), None
            if scale < 1 and self.can_decode_reduced:
                width, height = (
                    max(int(side * scale * MIN_DRAFT_FRACTION), 1) for side in self.size
                )
                image.draft(None, (width, height))
            upright = to_upright_rgb(image)
            is_swapped = _get_orientation(image) in _SWAPPING_ORIENTATIONS
        if not self.can_decode_reduced:
            return upright, upright.size
        return upright, self.size[::-1] if is_swapped else self.size

    def _open_image(self) -> Image.Image:
        if not isinstance(data := self._content, bytes):
            return data
        try:
            return Image.open(io.BytesIO(data))
        except UnidentifiedImageError:
            if data.startswith(_HEIF_SIGNATURES, 4):
                raise LeakageError(
                    "an image is HEIC or HEIF, which Pillow does not decode. Convert the images to "
                    "JPEG or PNG, or install pillow-heif and call "
                    "pillow_heif.register_heif_opener() in conftest.py.",
                    describe_item(self._item, self._index),
                ) from None
            raise ValueError("the content is not an image in a format that Pillow reads") from None


def downscale_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Return `image` at the `size` at which a detector searches it, without a copy if it has it."""
    return image if image.size == size else image.resize(size, reducing_gap=2)


def to_image(item: Any) -> Image.Image:
    """Return `item` as a PIL image. Float arrays are rejected: their range may be 1 or 255."""
    if isinstance(item, Image.Image):
        return item
    is_uint8 = isinstance(item, np.ndarray) and item.dtype == np.uint8
    if is_uint8 and item.ndim > 1 and item.shape[2:] in ((), (3,), (4,)):
        return Image.fromarray(item)
    actual = f"{type(item).__name__} {getattr(item, 'dtype', '')} {getattr(item, 'shape', '')}"
    raise UsageError(
        f"an image must be a PIL image or a uint8 array of shape (height, width, 3), not "
        f"{actual.strip()}. Built-in models scale and normalise the pixels themselves."
    )


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Return a new 8-bit RGB image, with the EXIF orientation applied."""
    upright = _apply_orientation(image)
    if upright.mode.startswith("I") or upright.mode == "F":
        # convert("RGB") would clip these modes at 255 instead of scaling them.
        values = np.array(upright, dtype=np.float32)
        is_16_bit = upright.mode.startswith("I;16") or image.format == "PPM" or values.max() > 255
        if upright.mode == "F" and values.max() <= 1:
            values *= 255
        elif is_16_bit:
            values /= 257
        upright = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    if "transparency" in upright.info:
        upright = upright.convert("RGBA")
    return upright if upright.mode == "RGB" else upright.convert("RGB")


def _read_content(item: Any, key: str, data: bytes | None) -> Image.Image | bytes:
    if not (is_path(item) or isinstance(item, EmbeddedImage)):
        return to_image(item)
    if data is None:
        data, current_key = read_encoded_item(item)
    else:
        current_key = hash_file(to_path(item)) if is_path(item) else key
    if current_key != key:
        raise ValueError("the content changed during the run")
    return data


def _get_orientation(image: Image.Image) -> Any:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Return a copy that is transposed by its EXIF orientation, without that metadata.

    `ImageOps.exif_transpose` rewrites the other tags too, and fails if one has the wrong type.
    """
    image.load()  # loading a TIFF already applies its orientation
    method = _TRANSPOSE_BY_ORIENTATION.get(_get_orientation(image))
    upright = image.copy() if method is None else image.transpose(method)
    for key in _ORIENTATION_INFO_KEYS:
        upright.info.pop(key, None)
    return upright
