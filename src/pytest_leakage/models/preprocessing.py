"""An embedder's resize, centre crop and normalisation, as tensor operations on its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.models.regions import Region, gather_pixels, get_sizes, pack_images
from pytest_leakage.models.resampling import FILTERS, resize_pixels
from pytest_leakage.utils.arrays import Ints

CONVNEXT_MAX_CROPPED_SIDE = 383
TEST_IMAGE_SIZES = ((45, 58), (331, 270), (97, 300))
MAX_GREY_LEVEL_ERROR = 0.01


@dataclass(frozen=True)
class Preprocessor:
    """Resizes, crops the centre, and computes (pixel - mean) / std on pixels from 0 to 255."""

    output_size: tuple[int, int]
    """Width and height."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resized_size: tuple[int, int] | int
    """The width and height before the crop, or the shorter side."""
    resample: int = Image.Resampling.BILINEAR
    rounds_crop_offset: bool = False
    """torchvision rounds the crop's offset half to even, and transformers rounds it down."""

    def shrink_image(self, image: Image.Image) -> Image.Image:
        """Apply the resize in Pillow. `compute_inputs` gives the same for the result."""
        width, height = self._compute_resized_sizes(np.array([image.size]))[0].tolist()
        return image.resize((width, height), self.resample)

    def _compute_resized_sizes(self, sizes: Ints) -> Ints:
        if isinstance(self.resized_size, int):
            return np.asarray(self.resized_size * sizes // sizes.min(axis=1, keepdims=True))
        return np.broadcast_to(self.resized_size, sizes.shape)

    def compute_inputs(self, regions: Sequence[Region], device: str) -> Any:
        """Return float32 [count, 3, height, width] for `regions` of one buffer."""
        import torch

        sizes = get_sizes(regions)
        resized_sizes = self._compute_resized_sizes(sizes)
        margins = (resized_sizes - self.output_size) / 2
        offsets = (np.round(margins) if self.rounds_crop_offset else margins).astype(int)
        geometry = sizes, resized_sizes, offsets, self.output_size
        pixels = resize_pixels(gather_pixels(regions, device), *geometry, self.resample)
        # Whole rows of constants vectorize on a CPU, and rows of three channels do not.
        rows = np.tile([self.mean, self.std], (1, self.output_size[0]))
        mean, std = torch.as_tensor(rows, dtype=torch.float32, device=device)
        return pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)


def reproduce_processor(processor: Any) -> Preprocessor | None:
    """Return the equivalent of a transformers image processor, or None if there is none.

    A processor's class can override any step, so the two are also compared on test images.
    """
    is_timm = hasattr(processor, "data_config")
    preprocessor = (
        _read_timm_config(processor.data_config) if is_timm else _read_settings(processor)
    )
    if preprocessor is None:
        return None
    is_padded = np.less(preprocessor.resized_size, preprocessor.output_size).any()
    if is_padded or preprocessor.resample not in FILTERS:
        return None
    rng = np.random.default_rng(0)
    for width, height in TEST_IMAGE_SIZES:
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        expected = processor(images=[image], return_tensors="pt")
        actual = preprocessor.compute_inputs(pack_images([image], "cpu"), "cpu")
        if list(expected) != ["pixel_values"] or expected["pixel_values"].shape != actual.shape:
            return None
        error = (actual - expected["pixel_values"]).abs().max() * max(preprocessor.std)
        if not error <= MAX_GREY_LEVEL_ERROR:
            return None
    return preprocessor


def _read_settings(processor: Any) -> Preprocessor | None:
    settings = processor.to_dict()
    resized_size = _read_size(settings.get("size")) if settings.get("do_resize") else None
    output_size = (
        _read_size(settings.get("crop_size")) if settings.get("do_center_crop") else resized_size
    )
    if isinstance(output_size, int) and (crop_fraction := settings.get("crop_pct")):
        side, output_size = output_size, (output_size, output_size)
        resized_size = (
            int(side / crop_fraction) if side <= CONVNEXT_MAX_CROPPED_SIDE else output_size
        )
    if resized_size is None or not isinstance(output_size, tuple):
        return None
    scale = settings["rescale_factor"] if settings.get("do_rescale") else 1
    mean, std = (
        tuple(
            np.broadcast_to(settings[name] if settings.get("do_normalize") else default, 3) / scale
        )
        for name, default in (("image_mean", 0), ("image_std", 1))
    )
    return Preprocessor(output_size, mean, std, resized_size, settings.get("resample"))


def _read_size(size: Any) -> tuple[int, int] | int | None:
    """Return (width, height) or the shorter side. Any other rule, such as a maximum, is None."""
    match (
        {key: value for key, value in size.items() if value} if isinstance(size, Mapping) else None
    ):
        case {"width": int(width), "height": int(height), **others} if not others:
            return width, height
        case {"shortest_edge": int(side), **others} if not others:
            return side
    return None


def _read_timm_config(config: Mapping[str, Any]) -> Preprocessor | None:
    channel_count, height, width = config["input_size"]
    if channel_count != 3 or height != width or config["crop_mode"] not in ("center", "squash"):
        return None
    side = int(width / config["crop_pct"])
    mean, std = (tuple(255 * value for value in config[name]) for name in ("mean", "std"))
    return Preprocessor(
        (width, height),
        mean,
        std,
        side if config["crop_mode"] == "center" else (side, side),
        Image.Resampling.__members__.get(config["interpolation"].upper(), -1),
        rounds_crop_offset=True,
    )
