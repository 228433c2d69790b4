"""LIME's linear surrogate: the design matrix of perturbations, and the weighted ridge fit.

The design is orthogonal and antithetic, so it needs far fewer samples than Bernoulli sampling.
"""

from dataclasses import dataclass
from itertools import count, product
from math import isqrt

import numpy as np

from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Bools, Floats, Ints, encode_labels
from pytest_leakage.utils.validation import validate_integer

MIN_SAMPLES = 32
MAX_SAMPLES = 20_000
MAX_SEGMENTS = 2000
KERNEL_WIDTH = 0.25
RIDGE_PENALTY = 0.05
RELATIVE_TOLERANCE = 1e-6  # float32 rounding alone can change a score by this fraction
MIN_R_SQUARED = 0.3  # below this, a surrogate's weights are treated as noise


@dataclass(frozen=True, eq=False)
class Design:
    """Perturbations, in blocks whose samples are complements of each other.

    Attributes:
        visibility: Whether a superpixel is visible, indexed by block, sample and superpixel.
        kernel_weights: The regression weights, indexed by block and sample.
    """

    visibility: Bools
    kernel_weights: Floats

    @property
    def matrix(self) -> Bools:
        """`visibility` with one row per sample."""
        return self.visibility.reshape(-1, self.visibility.shape[2])


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A linear model for each score column.

    Attributes:
        weights: The coefficients, indexed by score column and superpixel.
        r_squared: The cross-validated R², clipped at 0. It is 0 for a constant score.
    """

    weights: Floats
    r_squared: Floats


def validate_sample_count(samples: int) -> int:
    return validate_integer("samples", samples, MIN_SAMPLES, MAX_SAMPLES)


def build_design(regions: Ints | Bools, sample_count: int, rng: np.random.Generator) -> Design:
    """Return at most `sample_count` samples. `regions` assigns superpixels to one or two regions.

    Each sample is paired with its complement, which cancels pairwise interactions from the weights.
    With two regions, each is also complemented separately. A region that the model ignores then
    gets weights of exactly 0, with no noise from the other region.
    """
    regions = encode_labels(regions)
    region_sizes = np.bincount(regions)
    inversions = np.array(list(product((False, True), repeat=len(region_sizes))))[:, regions]
    block_count, min_block_count = sample_count // len(inversions), region_sizes.max() + 2
    if len(regions) > MAX_SEGMENTS:
        raise UsageError(f"segments has {len(regions):,} labels; the limit is {MAX_SEGMENTS:,}.")
    if block_count < min_block_count:
        raise UsageError(
            f"samples={sample_count} is too small for {len(regions)} superpixels. Increase samples "
            f"to at least {min_block_count * len(inversions)}, or pass fewer segments."
        )
    patterns = np.empty((block_count, len(regions)), dtype=bool)
    for region, size in enumerate(region_sizes):
        patterns[:, regions == region] = _sample_hadamard_columns(block_count, int(size), rng)
    visibility = patterns[:, None] ^ inversions
    # LIME's exponential kernel, on the cosine distance from the unperturbed image.
    distances = 1 - np.sqrt(visibility.mean(axis=-1))
    kernel_weights = np.exp(-0.5 * (distances / KERNEL_WIDTH) ** 2)
    if len(region_sizes) > 1:  # unequal weights in a block would transfer noise between regions
        kernel_weights[:] = kernel_weights.mean(axis=1, keepdims=True)
    return Design(visibility, kernel_weights)


def fit_surrogate(design: Design, scores: Floats) -> Surrogate:
    """Regress `scores`, one row per sample, on `design`. Samples of weight 0 are ignored."""
    block_shape = (*design.visibility.shape[:2], -1)
    kernel_weights = design.kernel_weights.ravel()
    centered_scores = scores - np.average(scores, axis=0, weights=kernel_weights)
    used_scores = scores[kernel_weights > 0]
    is_varying = np.ptp(used_scores, axis=0) > RELATIVE_TOLERANCE * np.abs(used_scores).max(axis=0)
    row_scales = np.sqrt(kernel_weights)[:, None]
    targets = row_scales * centered_scores * is_varying
    inputs = row_scales * np.column_stack([design.matrix - 0.5, np.ones(len(row_scales))])
    solver = np.linalg.solve(inputs.T @ inputs + RIDGE_PENALTY * np.eye(inputs.shape[1]), inputs.T)
    weights = solver @ targets

    # Leave-one-block-out errors in closed form. The samples of a block are not independent.
    leverage = inputs.reshape(block_shape) @ solver.T.reshape(block_shape).mT
    residuals = (targets - inputs @ weights).reshape(block_shape)
    held_out_residuals = np.linalg.solve(np.eye(block_shape[1]) - leverage, residuals)
    errors, totals = np.square(held_out_residuals).sum(axis=(0, 1)), np.square(targets).sum(axis=0)
    unexplained_fraction = np.divide(errors, totals, out=np.ones_like(totals), where=totals > 0)
    return Surrogate(weights[:-1].T, np.maximum(1 - unexplained_fraction, 0))


def _sample_hadamard_columns(row_count: int, column_count: int, rng: np.random.Generator) -> Bools:
    """Return random columns of a Paley Hadamard matrix, truncated to `row_count` rows."""
    prime = next(
        number
        for number in count(row_count - 1)
        if number % 4 == 3 and all(number % factor for factor in range(3, isqrt(number) + 1))
    )
    is_residue = np.zeros(prime, dtype=bool)
    is_residue[np.arange(1, prime) ** 2 % prime] = True
    offsets = rng.permutation(prime)[:column_count]
    circulant = is_residue[(np.arange(prime)[:, None] + offsets) % prime]
    matrix = np.vstack([circulant, np.ones(column_count, dtype=bool)])
    return np.asarray(rng.permutation(matrix)[:row_count] ^ (rng.random(column_count) < 0.5))
