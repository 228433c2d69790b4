"""Decode a probe set's images into the forms that the detector and the embedder take."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from pytest_leakage.data.images import Face, LazyImage, downscale_image
from pytest_leakage.models.base import Adapter
from pytest_leakage.models.regions import MAX_REGION_PIXELS, Region, pack_images
from pytest_leakage.pipeline.image_signature import compute_image_signature
from pytest_leakage.pipeline.loader import ImageDecoder
from pytest_leakage.pipeline.stage import is_built_in
from pytest_leakage.utils.arrays import Floats

MIN_FACE_SIDE = 200  # so that truncating a box to whole pixels hardly moves it
MAX_PIXEL_REDUCTION = 4  # a batch's crops, which are at full resolution, must fit in memory too


@dataclass
class SourceImage:
    size: tuple[int, int]
    """At full resolution, to which a `Face` refers."""
    decoded_image: Image.Image
    """Smaller than `size` if it is a JPEG file that the detector downscales."""
    decode_full_image: Callable[[], Image.Image]
    searched_image: Image.Image
    """At the resolution at which the detector searches it."""
    signature: Floats | None
    region: Region | None = None
    """The pixels of `searched_image`."""

    def load_full_image(self) -> Image.Image:
        return (
            self.decoded_image if self.decoded_image.size == self.size else self.decode_full_image()
        )

    def select_resolution(
        self, face: Face | None, embedder: Any
    ) -> tuple[Image.Image, Face | None]:
        """Return the image that `embedder` crops, and the position of `face` in that image.

        A second decoding is skipped if the first has all the detail that the embedder uses.
        """
        if face and self.decoded_image.size != self.size and is_built_in(embedder):
            reduced = face.rescale(self.size, self.decoded_image.size)
            left, top, right, bottom = reduced.box
            min_side = max(embedder.input_side or math.inf, MIN_FACE_SIDE)
            if min(right - left, bottom - top) >= min_side:
                return self.decoded_image, reduced
        return self.load_full_image(), face


@dataclass(frozen=True)
class SourceDecoder(ImageDecoder):
    """Makes a `SourceImage` of each image."""

    detector: Adapter | None
    """None for a user's callable, which takes images at full resolution."""
    region_device: str | None
    """The device of a model that accepts regions, if there is one."""

    def count_pixels(self, image: LazyImage) -> int:
        is_reduced = image.can_decode_reduced and self._get_scale(image) <= 0.5
        return image.pixel_count // (MAX_PIXEL_REDUCTION if is_reduced else 1)

    def decode_image(self, image: LazyImage) -> SourceImage:
        decoded, size = image.decode_reduced(self._get_scale(image))
        searched_size = self._get_searched_size(size)
        if decoded.size == size or decoded.width <= searched_size[0]:
            searched = downscale_image(decoded, searched_size)
        else:  # the decoder has filtered it already, and this is twice as fast as bicubic
            searched = decoded.resize(searched_size, Image.Resampling.BILINEAR)
        return SourceImage(size, decoded, image.decode, searched, compute_image_signature(searched))

    def finish_batch(self, images: list[SourceImage]) -> list[SourceImage]:
        if self.region_device:
            small = [x for x in images if math.prod(x.searched_image.size) <= MAX_REGION_PIXELS]
            regions = pack_images([image.searched_image for image in small], self.region_device)
            for image, region in zip(small, regions, strict=True):
                image.region = region
        return images

    def _get_searched_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return self.detector.get_detection_size(size) if self.detector else size

    def _get_scale(self, image: LazyImage) -> float:
        return max(self._get_searched_size(image.size)) / max(*image.size, 1)
