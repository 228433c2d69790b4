"""Images packed into one buffer, which a device receives once and crops by indexing."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pytest_leakage.utils.arrays import Ints

CHANNEL_COUNT = 3
MAX_REGION_PIXELS = 1024 * 1024
"""Pillow shrinks a larger image faster than it can be packed, uploaded and resized."""


class PixelBuffer:
    """The rows of several RGB images, in memory that is pinned if `device` is a CUDA GPU."""

    def __init__(self, byte_count: int, device: str) -> None:
        import torch

        is_pinned = device.startswith("cuda")
        with torch.cuda.device(device if is_pinned else -1):  # pinning creates a CUDA context
            self.host_tensor = torch.empty(
                byte_count, dtype=torch.uint8, device="cpu", pin_memory=is_pinned
            )
        self._tensor_by_device: dict[str, Any] = {}

    def upload(self, device: str) -> Any:
        """Return the bytes on `device`, which only the first call copies there."""
        if device not in self._tensor_by_device:
            self._tensor_by_device[device] = self.host_tensor.to(device, non_blocking=True)
        return self._tensor_by_device[device]


class Region(NamedTuple):
    """A rectangle in a `PixelBuffer`, with a PIL image's `size` and `crop`."""

    buffer: PixelBuffer
    offset: int
    """Of the first pixel, in bytes."""
    stride: int
    """From one row to the next, in bytes."""
    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def crop(self, box: tuple[int, int, int, int]) -> Region:
        """Return the part inside `box`, which must lie within this region. Nothing is copied."""
        left, top, right, bottom = box
        offset = self.offset + top * self.stride + left * CHANNEL_COUNT
        return Region(self.buffer, offset, self.stride, right - left, bottom - top)


def pack_images(images: Sequence[Image.Image | Region], device: str) -> list[Region]:
    """Return a region for each of `images`. The RGB PIL images are copied into one new buffer."""
    sizes = [image.size for image in images if isinstance(image, Image.Image)]
    # `gather_pixels` reads every row at the width of the widest, so the end needs a margin.
    margin = max((width for width, _ in sizes), default=0)
    pixel_count = sum(width * height for width, height in sizes) + margin
    buffer = PixelBuffer(pixel_count * CHANNEL_COUNT, device)
    memory, regions, offset = buffer.host_tensor.numpy(), [], 0
    for image in images:
        if isinstance(image, Region):
            regions.append(image)
            continue
        data = np.frombuffer(image.tobytes(), np.uint8)
        memory[offset : offset + len(data)] = data
        regions.append(Region(buffer, offset, image.width * CHANNEL_COUNT, *image.size))
        offset += len(data)
    return regions


def group_by_size(regions: Sequence[Region], max_padding: float) -> list[list[int]]:
    """Partition the indices of `regions` into valid arguments of `gather_pixels`.

    Padding a group to its largest width and height adds at most the fraction `max_padding`.
    """
    indices_by_kind = defaultdict(list)
    for index, region in enumerate(regions):
        indices_by_kind[region.buffer, region.width > region.height].append(index)
    groups: list[list[int]] = []
    for indices in indices_by_kind.values():
        indices.sort(key=lambda index: (max(regions[index].size), min(regions[index].size)))
        groups.append([])
        width = height = area = 0
        for index in indices:
            region = regions[index]
            width, height = max(width, region.width), max(height, region.height)
            area += region.width * region.height
            if width * height * (len(groups[-1]) + 1) > (1 + max_padding) * area:
                groups.append([])
                width, height, area = *region.size, region.width * region.height
            groups[-1].append(index)
    return groups


def get_sizes(regions: Sequence[Region]) -> Ints:
    """Return an array with a row of width and height for each region."""
    return np.array([region.size for region in regions])


def gather_pixels(regions: Sequence[Region], device: str) -> Any:
    """Return `regions` of one buffer as uint8 [count, height, width, 3], at the largest size.

    Each is at the top left of its slice. The rest of the slice holds arbitrary values.
    """
    import torch

    offsets, strides, widths, heights = np.array([region[1:] for region in regions]).T
    rows = np.minimum(np.arange(heights.max()), heights[:, None] - 1)
    row_offsets = torch.as_tensor(offsets[:, None] + rows * strides[:, None], device=device)
    windows = regions[0].buffer.upload(device).unfold(0, int(widths.max()) * CHANNEL_COUNT, 1)
    return windows[row_offsets].unflatten(2, (-1, CHANNEL_COUNT))
