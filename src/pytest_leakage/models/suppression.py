"""Greedy non-maximum suppression in many groups of boxes at once, on any torch device.

torchvision's `batched_nms` either loops over the groups or shifts each by an offset, whose rounding
makes one group's result depend on the others.
"""

from itertools import pairwise
from typing import Any

import torch

MAX_PAIRS_PER_STEP = 2_000_000
COORDINATE_RANGE = 2.0**20  # pixels


def suppress_overlaps(
    boxes: Any, scores: Any, groups: Any, threshold: float, *, by_smaller_area: bool = False
) -> Any:
    """Return the indices of the boxes to keep, by descending score and then by index.

    A box is dropped if it overlaps a kept box of its group with a higher score by more than
    `threshold`. The overlap is the intersection over the union or, if `by_smaller_area`, over the
    smaller of the two areas.
    """
    order = scores.argsort(descending=True, stable=True)
    if not len(order):
        return order
    higher, lower = _find_overlapping_pairs(boxes[order], groups[order], threshold, by_smaller_area)
    # The greedy result is the only fixed point, and each iteration settles one more link of the
    # longest chain of overlaps.
    zeros = torch.zeros_like(order)
    is_kept = torch.ones_like(order)
    while not is_kept.equal(updated := (zeros.index_add(0, lower, is_kept[higher]) == 0).long()):
        is_kept = updated
    return order[is_kept.bool()]


def _find_overlapping_pairs(
    boxes: Any, groups: Any, threshold: float, by_smaller_area: bool
) -> tuple[Any, Any]:
    """Return the smaller and the larger index of each pair whose overlap exceeds `threshold`.

    A sweep along x enumerates only the pairs that can, in steps of bounded memory.
    """
    starts, order = (groups.double() * COORDINATE_RANGE + boxes[:, 0]).sort()
    boxes = boxes[order]
    sides = boxes[:, 2:] - boxes[:, :2]
    areas = sides.prod(1)
    # An intersection over union is at most the common fraction of either box's width.
    max_offsets = sides[:, 0] * (1 if by_smaller_area else 1 - threshold) + 1
    positions = torch.arange(1, len(boxes) + 1, device=boxes.device)
    counts = (torch.searchsorted(starts, starts + max_offsets) - positions).clamp_(min=0)
    ends = counts.cumsum(0)
    shifts = positions - ends + counts
    pairs = []
    for start, stop in pairwise([*range(0, total := int(ends[-1]), MAX_PAIRS_PER_STEP), total]):
        pair_indices = torch.arange(start, stop, device=boxes.device)
        left = torch.searchsorted(ends, pair_indices, right=True)
        right = pair_indices + shifts[left]
        first, second = boxes.index_select(0, left), boxes.index_select(0, right)
        corners = first.maximum(second)[:, :2], first.minimum(second)[:, 2:]
        common = (corners[1] - corners[0]).clamp_(min=0).prod(1)
        if by_smaller_area:
            overlaps = common / areas[left].minimum(areas[right])
        else:
            overlaps = common / (areas[left] + areas[right] - common)
        pairs.append(torch.stack([left, right])[:, overlaps > threshold])
    return tuple(order[torch.cat([order.new_empty(2, 0), *pairs], 1)].aminmax(dim=0))
