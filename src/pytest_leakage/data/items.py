"""The items of a probe set: their types, content keys and read errors."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from pytest_leakage.errors import LeakageError, format_exception
from pytest_leakage.utils.arrays import select_evenly_spaced
from pytest_leakage.utils.files import (
    hash_bytes,
    hash_file,
    hash_json,
    is_file_hashed,
    read_and_hash_file,
)
from pytest_leakage.utils.validation import MAX_PIXELS

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".gif", ".bmp"}
    | {".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm", ".jp2"}
)
FORMAT_SAMPLE_SIZE = 9
_RUN_ID = os.urandom(8).hex()


class Text(str):
    """An item that is text, even if it equals the name of a file."""

    __slots__ = ()


@dataclass(frozen=True, order=True)
class EmbeddedImage:
    """An encoded image inside a table, read on demand."""

    table: Path
    row: int
    read_bytes: Callable[[], bytes] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.table}, row {self.row + 1}"


def is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and not isinstance(item, Text)


def to_path(item: Any) -> Path:
    """Return `item` as a path. A copy of one would parse and format its text again."""
    return item if isinstance(item, Path) else Path(item)


def has_image_suffix(item: Any) -> bool:
    return is_path(item) and to_path(item).suffix.lower() in IMAGE_SUFFIXES


def are_images(items: Sequence[Any]) -> bool:
    """Return whether at least half of `items` are images, by type, suffix or else file header.

    With a majority rule, one non-image file is reported as unreadable, not embedded as text.
    """
    object_count = sum(isinstance(item, Image.Image | EmbeddedImage) for item in items)
    if 2 * (object_count + sum(map(has_image_suffix, items))) >= len(items):
        return True
    sample = [items[index] for index in select_evenly_spaced(len(items), FORMAT_SAMPLE_SIZE)]
    return 2 * sum(map(_has_image_header, filter(_is_file, sample))) >= len(sample)


def describe_item(item: Any, index: int) -> str:
    """Return the item's path, or its index and text. This is private: keep it out of reports."""
    if isinstance(item, os.PathLike | EmbeddedImage) or _is_file(item):
        return str(item)
    if isinstance(item, ImageFile.ImageFile) and item.filename:
        return f"item {index}: {os.fsdecode(item.filename)}"
    if isinstance(item, str):
        return f"item {index}: {item if len(item) < 200 else item[:200] + '...'}"
    return f"item {index}"


def compute_content_key(item: Any, index: int) -> str:
    """Hash the item's content, independently of its location. Baselines depend on the values."""
    with wrap_item_errors(item, index):
        return _hash_item(item, index)


def read_encoded_item(item: Any) -> tuple[bytes, str]:
    """Return the bytes of a file or an `EmbeddedImage`, and their content key."""
    if isinstance(item, EmbeddedImage):
        return (data := item.read_bytes()), hash_bytes(data)
    return read_and_hash_file(to_path(item))


def read_unhashed_item(item: Any, index: int) -> tuple[bytes, str] | None:
    """Return `read_encoded_item(item)`, or None if the item's key needs no bytes to be read."""
    with wrap_item_errors(item, index):
        if isinstance(item, EmbeddedImage) or (
            _is_file(item) and not is_file_hashed(to_path(item))
        ):
            return read_encoded_item(item)
    return None


@contextmanager
def wrap_item_errors(item: Any, index: int) -> Iterator[None]:
    """Convert a failure to read `item` into a `LeakageError` that names it privately."""
    try:
        yield
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        message = f"an image is over the limit of {MAX_PIXELS:,} pixels. Downscale or remove it."
        raise LeakageError(message, describe_item(item, index)) from None
    except Exception as error:  # the errors of Pillow's decoders and pyarrow have no common base
        if type(error) is LeakageError:  # already wrapped, for a part of a list or dict item
            raise
        problem = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
        raise LeakageError(
            f"an item of the probe set {problem}. Restore it, or remove it from the probe set.",
            f"{describe_item(item, index)} ({format_exception(error)})",
        ) from None


def _is_file(item: Any) -> bool:
    # Not Path.is_file(), which would normalize a text such as "photo/" to the name of a file.
    return is_path(item) and os.path.isfile(item)  # noqa: PTH113


def _has_image_header(path: Any) -> bool:
    try:
        with Image.open(path):
            return True
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        return True
    except OSError, ValueError:
        return False


def _hash_item(item: Any, index: int) -> str:
    if isinstance(item, os.PathLike) or _is_file(item):
        return hash_file(to_path(item))
    if isinstance(item, EmbeddedImage):
        return hash_bytes(item.read_bytes())
    if isinstance(item, str):
        return hash_json("text", item)
    if isinstance(item, Image.Image):
        if item.width * item.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        pixel_hash = hash_bytes(item.tobytes())
        orientation = item.getexif().get(ExifTags.Base.Orientation)
        return hash_json(item.mode, item.size, item.getpalette(), orientation, pixel_hash)
    if isinstance(item, list | tuple):
        return hash_json([compute_content_key(part, index) for part in item])
    if isinstance(item, dict):
        return hash_json({str(key): compute_content_key(part, index) for key, part in item.items()})
    if hasattr(item, "detach"):  # a torch tensor
        item = item.detach().cpu().double().numpy()
    if isinstance(item, np.ndarray) and item.dtype != object:
        return hash_json(item.dtype.str, item.shape, hash_bytes(item.tobytes()))
    try:
        return hash_bytes(pickle.dumps(item))  # hashed, never unpickled
    except Exception:
        # The content is unknown, so the key must be unique to this item and this run.
        return f"{index:09}-{_RUN_ID}-{id(item)}"
