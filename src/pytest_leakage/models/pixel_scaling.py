"""Validate the mean and std with which an ONNX model's pixels are scaled."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pytest_leakage.errors import UsageError

MAX_MULTIPLIER = 0.02  # above 1/58, the largest pixel multiplier in use, and below any std

type ChannelValues = float | tuple[float, ...]


class Scaling(NamedTuple):
    """The model receives `(pixel - mean) / std`, for pixels from 0 to 255."""

    mean: ChannelValues
    std: ChannelValues


IDENTITY_SCALING = Scaling(0.0, 1.0)
SYMMETRIC_SCALING = Scaling(127.5, 127.5)


def parse_scaling(scaling: Any, source: str) -> Scaling:
    """Return the pair `scaling`, of one or three numbers each. Errors name its `source`."""
    try:
        mean, std = map(_to_array, scaling)
    except TypeError, ValueError:
        raise UsageError(
            f"{source} must be two numbers, (mean, std), or two sequences of one number per "
            f"channel, not {scaling!r}."
        ) from None
    if not np.all((mean >= 0) & (mean <= 255) & (std > 0) & np.isfinite(std)):
        raise UsageError(
            f"{source} must have a mean from 0 to 255 and a positive std, not {_format(mean, std)}."
        )
    is_unit_mean = 0 < mean.max() <= 1
    if is_unit_mean or std.min() < 1:
        corrected_std = np.where(std < MAX_MULTIPLIER, 1 / std, np.where(std <= 1, 255 * std, std))
        raise UsageError(
            f"{source} is {_format(mean, std)}, which would give the model values from "
            f"{np.min((0 - mean) / std):g} to {np.max((255 - mean) / std):g}: it computes "
            "(pixel - mean) / std on pixels from 0 to 255. Use "
            f"{_format(255 * mean if is_unit_mean else mean, corrected_std)}."
        )
    return Scaling(*(x.item() if x.size == 1 else tuple(x.tolist()) for x in (mean, std)))


def _to_array(values: Any) -> np.ndarray:
    numbers = np.ravel(values).tolist()
    if len(numbers) not in (1, 3) or not all(isinstance(number, Real) for number in numbers):
        raise ValueError
    return np.array(numbers, dtype=float)


def _format(mean: np.ndarray, std: np.ndarray) -> str:
    texts = [", ".join(f"{number:g}" for number in values) for values in (mean, std)]
    return f"({', '.join(f'({text})' if ',' in text else text for text in texts)})"
