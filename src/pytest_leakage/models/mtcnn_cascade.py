"""The MTCNN cascade as tensor operations on a whole batch, with facenet-pytorch's networks.

Its arithmetic follows the library's `detect_face`, with which tests compare it on real faces.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pytest_leakage.models.batching import BatchSizer
from pytest_leakage.models.suppression import suppress_overlaps
from pytest_leakage.models.torch_backend import pad_batch
from pytest_leakage.utils.arrays import Floats, Ints

PYRAMID_SCALE_FACTOR = 0.709
WINDOW_SIDE, WINDOW_STRIDE = 12, 2
LEVEL_OVERLAP_THRESHOLD, OVERLAP_THRESHOLD = 0.5, 0.7
MIN_CROP_BATCH_SIZE = 8
MAX_CROP_PIXELS = 8_000_000
MAX_SMALL_INPUT_VALUES = 40_000  # torch convolves one such input by a kernel that rounds otherwise

# The levels above this size cost most of a large image's search, and find only small faces.
MAX_COARSE_LEVEL_PIXELS = 256 * 256
MAX_FACE_TO_WINDOW_RATIO = 4


class Candidates(NamedTuple):
    """Tensors with a row per box."""

    image_indices: Any
    boxes: Any
    scores: Any
    outputs: Any
    """The network's offsets of the four edges and, from the last network, the landmarks."""

    def select(self, rows: Any) -> Candidates:
        return Candidates(*(column.index_select(0, rows) for column in self))


class Network(nn.Module):  # type: ignore[misc]
    """One of the library's three networks. Its output is the score, offsets and any landmarks.

    The layers after the convolutions run in float64. In float32, their rounding depends on the
    batch size, and moves a box by a pixel wherever the next stage truncates it.
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        layers = list(source.children())
        head_start = [type(layer) for layer in layers].index(nn.Softmax) - 1
        heads = [layer for layer in layers[head_start:] if not isinstance(layer, nn.Softmax)]
        self.has_dense_layer = isinstance(heads[0], nn.Linear)
        dense_start = head_start - 2 * self.has_dense_layer
        self.convolutions = nn.Sequential(*layers[:dense_start])
        self.dense = nn.Sequential(*layers[dense_start:head_start]).double()
        self.weight = nn.Buffer(torch.cat([head.weight.flatten(1) for head in heads]).double())
        self.bias = nn.Buffer(torch.cat([head.bias for head in heads]).double())
        self.convolutions.to(torch.float32, memory_format=torch.channels_last)

    def forward(self, inputs: Any, is_outside: Any = None) -> Any:
        """`is_outside` masks the first convolution's outputs that have read an image's padding."""
        if len(inputs) == 1 and inputs.numel() < MAX_SMALL_INPUT_VALUES:
            return self(torch.cat([inputs, inputs]), is_outside)[:1]
        features = inputs
        for index, layer in enumerate(self.convolutions):
            if index == 2 and is_outside is not None:  # pooling covers a partial last window
                features = layer(features.masked_fill_(is_outside, -torch.inf)).nan_to_num_(0, 0, 0)
            else:
                features = layer(features)
        if self.has_dense_layer:
            features = self.dense(features.permute(0, 3, 2, 1).flatten(1).double())
        else:
            features = features.permute(0, 2, 3, 1).double()
        return nn.functional.linear(features, self.weight, self.bias)


class SummedAreaTable:
    """The cumulative sums of uint8 images [count, height, width, 3], which average any box."""

    def __init__(self, pixels: Any, sizes: Ints) -> None:
        count, height, width, channel_count = pixels.shape
        table = pixels.new_zeros(count, height + 1, width + 1, channel_count, dtype=torch.int32)
        table[:, 1:, 1:] = pixels
        # An overflow cancels in the differences.
        self._rows = table.cumsum_(1).cumsum_(2).view(-1, channel_count)
        self._height, self._width = height + 1, width + 1
        self.device = pixels.device
        self.sizes = torch.as_tensor(sizes, device=self.device)

    def resize_boxes(self, boxes: Any, size: Sequence[int]) -> Any:
        """Return the networks' input for boxes, resized as by `adaptive_avg_pool2d`.

        A row of `boxes` is the image's index, the left and top, the width and height, and the same
        after resizing. The result is padded to `size`.
        """
        image_indices, starts, lengths, output_sizes = boxes[..., None].split([1, 2, 2, 2], 1)
        cells = torch.arange(max(size), device=self.device).minimum(output_sizes - 1)
        lows = starts + cells * lengths // output_sizes
        highs = starts - (-1 - cells) * lengths // output_sizes
        edges = torch.stack([highs, lows]).int()
        columns, rows = edges[:, :, 0, None, : size[0]], edges[:, :, 1, : size[1], None]
        row_offsets = (rows + image_indices.int() * self._height) * self._width
        (right, left), (bottom, top) = columns, row_offsets

        def get_sums(row: Any, column: Any) -> Any:
            return self._rows.index_select(0, (row + column).view(-1))

        sums = get_sums(bottom, right).sub_(get_sums(top, right))
        sums.sub_(get_sums(bottom, left)).add_(get_sums(top, left))
        means = sums.float().view(-1, size[1], size[0], 3)
        means /= ((rows[0] - rows[1]).float() * (right - left).float())[..., None]
        return means.sub_(127.5).div_(128).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Cascade:
    networks: Sequence[Network]
    min_face_size: int
    thresholds: Sequence[float]
    chunk_sizer: BatchSizer
    """Limits the pixels that a network takes at once."""

    def detect_largest_faces(self, pixels: Any, sizes: Ints) -> Floats:
        """Return the box and then the five (x, y) landmarks of each image's largest face, or NaN.

        Args:
            pixels: uint8 [count, height, width, 3], with each image at the top left of its slice.
            sizes: The width and height of each image.
        """
        table = SummedAreaTable(pixels, sizes)
        scales = self._compute_scales(int(sizes.min(axis=1).max()))
        is_level = sizes.min(axis=1)[:, None] * scales >= WINDOW_SIDE
        is_fine = is_level & (sizes.prod(axis=1)[:, None] * scales**2 > MAX_COARSE_LEVEL_PIXELS)
        faces = self._search_levels(table, sizes, scales, is_level & ~is_fine)
        # The fine levels matter only if one of their windows can grow to the face that was found.
        windows = (is_fine * WINDOW_SIDE / scales).max(axis=1, initial=0)
        is_large = (faces[:, 2:4] - faces[:, :2]).min(axis=1) >= MAX_FACE_TO_WINDOW_RATIO * windows
        if (is_pending := is_fine.any(axis=1) & ~is_large).any():
            found = self._search_levels(table, sizes, scales, is_level & is_pending[:, None])
            faces[is_pending] = found[is_pending]
        return faces

    def _compute_scales(self, side: int) -> Floats:
        """Return the scale of each level of the pyramid, for an image with this shorter side."""
        factors = [WINDOW_SIDE / self.min_face_size, *[PYRAMID_SCALE_FACTOR] * 64]
        return np.array([*takewhile(lambda s: s * side >= WINDOW_SIDE, np.cumprod(factors))])

    def _search_levels(
        self, table: SummedAreaTable, sizes: Ints, scales: Floats, is_searched: Any
    ) -> Floats:
        """Run the three stages on the levels that the mask [image, level] selects."""
        faces = np.full((len(sizes), 14), np.nan)
        if not is_searched.any():
            return faces
        candidates = self._propose_boxes(table, sizes, scales, is_searched)
        for stage, side in ((1, 24), (2, 48)):
            candidates = candidates.select(
                suppress_overlaps(
                    candidates.boxes, candidates.scores, candidates.image_indices, OVERLAP_THRESHOLD
                )
            )
            if not len(candidates.boxes):
                return faces
            # The library counts both edges in a box's side, except for the first stage's boxes.
            boxes = _make_square(_apply_offsets(candidates, is_inclusive=stage == 2))
            candidates = self._score_boxes(table, candidates.image_indices, boxes, stage, side)
        image_indices, results = _finish_faces(candidates)
        areas = np.prod(results[:, 2:4] - results[:, :2], axis=1)
        by_area = np.argsort(-areas, kind="stable")
        found_indices, largest = np.unique(image_indices[by_area], return_index=True)
        faces[found_indices] = results[by_area[largest]]
        return faces

    def _propose_boxes(
        self, table: SummedAreaTable, sizes: Ints, scales: Floats, is_searched: Any
    ) -> Candidates:
        """Return the windows that the first network accepts, suppressed within each level."""
        parts = [
            self._scan_level(table, np.flatnonzero(mask), sizes[mask], scale)
            for scale, mask in zip(scales, is_searched.T, strict=True)
            if mask.any()
        ]
        image_indices, cells, outputs = map(torch.cat, zip(*parts, strict=True))
        levels = np.repeat(np.flatnonzero(is_searched.any(axis=0)), [len(p[0]) for p in parts])
        corners = cells.flip(1) * WINDOW_STRIDE
        divisors = torch.as_tensor(scales[levels, None], dtype=torch.float32, device=table.device)
        boxes = (torch.cat([corners + 1, corners + WINDOW_SIDE], 1) / divisors).floor_()
        candidates = Candidates(image_indices, boxes, *_split_outputs(outputs))
        groups = image_indices * len(scales) + torch.as_tensor(levels, device=table.device)
        kept = suppress_overlaps(boxes, candidates.scores, groups, LEVEL_OVERLAP_THRESHOLD)
        return candidates.select(kept)

    def _scan_level(
        self, table: SummedAreaTable, image_indices: Ints, sizes: Ints, scale: float
    ) -> tuple[Any, Any, Any]:
        """Return the image index, the (row, column) and the outputs of each accepted window."""
        level_sizes = (sizes * scale + 1).astype(int)
        width, height = size = level_sizes.max(axis=0).tolist()
        arguments = np.column_stack([image_indices, 0 * sizes, sizes, level_sizes])
        boxes = torch.as_tensor(arguments, device=table.device)
        inputs = [table.resize_boxes(boxes, size)]
        if (level_sizes != size).any():
            inputs.append(_mask_outside(boxes[:, 5:] - 2, width - 2, height - 2)[:, None])
        chunk_size = self.chunk_sizer.get_item_count(width * height)
        chunks = (tensor.split(chunk_size) for tensor in inputs)
        outputs = torch.cat(list(map(self.networks[0], *chunks, strict=True)))
        logit_threshold = np.log(self.thresholds[0] / (1 - self.thresholds[0]))
        is_accepted = outputs[..., 1] - outputs[..., 0] >= logit_threshold
        if len(inputs) > 1:
            window_counts = (boxes[:, 5:] - WINDOW_SIDE + 1) // WINDOW_STRIDE + 1
            is_accepted &= ~_mask_outside(window_counts, *is_accepted.shape[:0:-1])
        cells = is_accepted.nonzero()
        coordinates = cells.unbind(1)
        return boxes[coordinates[0], 0], cells[:, 1:], outputs[coordinates]

    def _score_boxes(
        self, table: SummedAreaTable, image_indices: Any, boxes: Any, stage: int, side: int
    ) -> Candidates:
        """Return the boxes that the network of `stage` accepts. It takes crops of this `side`."""
        sizes, corners = table.sizes[image_indices], boxes.long()
        # Coordinates count from 1. A box outside its image keeps a pixel; the library would crash.
        starts = corners[:, :2].clamp(min=1).minimum(sizes) - 1
        lengths = (corners[:, 2:].minimum(sizes) - starts).clamp_(min=1)
        crops = torch.cat(
            [image_indices[:, None], starts, lengths, torch.full_like(starts, side)], 1
        )
        chunk_size = self.chunk_sizer.get_item_count(side * side)
        outputs: list[Any] = []
        for part in crops.split(MAX_CROP_PIXELS // side**2):
            *chunks, last = table.resize_boxes(part, (side, side)).split(chunk_size)
            outputs += map(self.networks[stage], chunks)
            outputs.append(self.networks[stage](pad_batch(last, MIN_CROP_BATCH_SIZE))[: len(last)])
        candidates = Candidates(image_indices, boxes, *_split_outputs(torch.cat(outputs)))
        return candidates.select((candidates.scores > self.thresholds[stage]).nonzero()[:, 0])


def _split_outputs(outputs: Any) -> tuple[Any, Any]:
    """Return the probability of a face, and the other outputs."""
    outputs = outputs.float()
    return outputs[:, :2].softmax(1)[:, 1], outputs[:, 2:]


def _mask_outside(sizes: Any, width: int, height: int) -> Any:
    """Return [count, height, width], true outside the top left rectangle of each of `sizes`."""
    is_beyond = torch.arange(max(width, height), device=sizes.device) >= sizes[..., None]
    return is_beyond[:, 0, None, :width] | is_beyond[:, 1, :height, None]


def _apply_offsets(candidates: Candidates, *, is_inclusive: bool) -> Any:
    boxes = candidates.boxes
    sides = boxes[:, 2:] - boxes[:, :2] + int(is_inclusive)
    return boxes + candidates.outputs[:, :4] * sides.repeat(1, 2)


def _make_square(boxes: Any) -> Any:
    sides = boxes[:, 2:] - boxes[:, :2]
    longer_sides = sides.amax(1, keepdim=True)
    corners = boxes[:, :2] + sides * 0.5 - longer_sides * 0.5
    return torch.cat([corners, corners + longer_sides], 1)


def _finish_faces(candidates: Candidates) -> tuple[Ints, Floats]:
    """Return the image index, and the box with its landmarks, of each face after the last stage."""
    # Scores often saturate. The library breaks those ties by numpy's unstable sort of one image's
    # scores, and a stable sort would select another box for 2% of faces.
    image_indices, scores = candidates.image_indices.cpu().numpy(), candidates.scores.cpu().numpy()
    ranks, by_image = np.empty_like(image_indices), np.argsort(image_indices, kind="stable")
    for rows in np.split(by_image, np.flatnonzero(np.diff(image_indices[by_image])) + 1):
        ranks[rows[np.argsort(scores[rows])]] = np.arange(len(rows))
    corners, boxes = candidates.boxes[:, None, :2], _apply_offsets(candidates, is_inclusive=True)
    sides = candidates.boxes[:, None, 2:] - corners + 1
    landmarks = sides * candidates.outputs[:, 4:].unflatten(1, (2, 5)).mT + corners - 1
    inclusive_boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + 1], 1)
    kept = suppress_overlaps(
        inclusive_boxes,
        torch.as_tensor(ranks, device=boxes.device),
        candidates.image_indices,
        OVERLAP_THRESHOLD,
        by_smaller_area=True,
    )
    results = torch.cat([boxes, landmarks.flatten(1)], 1)
    return image_indices[kept.cpu().numpy()], results[kept].cpu().numpy()
