"""Map each column to integer levels: its codes, its distinct values, or its quantile bins.

Vectors arrive as floats whatever their stored type, so codes are recognized by their values.
"""

import numpy as np

from pytest_leakage.utils.arrays import Bools, Floats, Ints, select_evenly_spaced

BYTE_VALUES = 256
MAX_TOTAL_LEVELS = 2**18  # over all columns. It permits codes above a byte in narrow vectors
MAX_LEVELS = 4096
MAX_BINNING_ROWS = 8192
MIN_ROWS_PER_QUANTILE_BIN = 12
GRID_TOLERANCE = 0.2  # in steps. Bytes that were scaled in float16 are up to 0.125 off


class ColumnBinner:
    """Fitted to the columns of `vectors`.

    Attributes:
        level_count: The largest number of levels in any column.
        is_grid: By column, whether its values are equally spaced, with one level for each step.
        first_codes: By column, the integer that level 0 of a grid stands for.
    """

    def __init__(self, vectors: Floats) -> None:
        rows = select_evenly_spaced(len(vectors), MAX_BINNING_ROWS)
        ordered = np.sort(np.ascontiguousarray(vectors[rows].T))
        max_levels = int(np.clip(MAX_TOTAL_LEVELS // len(ordered), BYTE_VALUES, MAX_LEVELS))
        self._origins = ordered[:, 0].astype(np.float64)
        self._step_counts = _count_grid_steps(ordered, max_levels)
        self._steps = (ordered[:, -1] - self._origins) / np.maximum(self._step_counts, 1)
        self.is_grid = self._step_counts > 0
        self.first_codes = _find_first_codes(self._origins, self._steps, self.is_grid)

        bin_count = min(len(rows) // MIN_ROWS_PER_QUANTILE_BIN + 2, BYTE_VALUES)
        self._edges = list(ordered[:, select_evenly_spaced(len(rows), bin_count + 1)[1:-1]])
        is_run_end = ordered[:, :-1] < ordered[:, 1:]
        is_discrete = np.count_nonzero(is_run_end, axis=1) < min(max_levels, len(rows) // 2)
        for column in np.flatnonzero(is_discrete & ~self.is_grid):
            self._edges[column] = ordered[column, :-1][is_run_end[column]]
        edge_counts = np.where(self.is_grid, self._step_counts, list(map(len, self._edges)))
        self.level_count = int(edge_counts.max()) + 1

    def transform(self, vectors: Floats, columns: Ints) -> Ints:
        """Return the level of each row of `vectors` in each of `columns`."""
        levels = np.empty((len(columns), len(vectors)), dtype=np.int32)
        for index, (column, values) in enumerate(zip(columns, vectors.T[columns], strict=True)):
            if self.is_grid[column]:
                steps = (values - self._origins[column]) / self._steps[column] + 0.5
                levels[index] = np.minimum(np.maximum(steps, 0), self._step_counts[column])
            else:
                levels[index] = self._edges[column].searchsorted(values)
        return np.ascontiguousarray(levels.T)


def _count_grid_steps(ordered: Floats, max_levels: int) -> Ints:
    """Return the number of steps in the grid that holds each sorted row, or 0 if there is none."""
    step_counts = np.zeros(len(ordered), dtype=np.intp)
    gaps = np.diff(ordered / 4)  # a quarter prevents overflow
    min_gaps = np.where(gaps > 0, gaps, np.inf).min(axis=1, initial=np.inf)
    max_spans = 2.0 * max_levels * min_gaps.astype(np.float64)
    candidates = np.flatnonzero(np.isfinite(min_gaps) & (gaps.sum(axis=1) < max_spans))
    gaps = gaps[candidates] / min_gaps[candidates, None]
    # Rounding errors make the smallest gap too small, so the step is the mean of the single steps.
    is_single_step = (gaps > 0) & (gaps < 1.5)
    gaps /= ((gaps * is_single_step).sum(axis=1) / is_single_step.sum(axis=1))[:, None]
    offsets, indices = gaps.cumsum(axis=1), np.rint(gaps).cumsum(axis=1)
    counts = indices.max(axis=1, initial=0)
    errors = np.abs(offsets * (counts / gaps.sum(axis=1))[:, None] - indices).max(axis=1, initial=0)
    step_counts[candidates] = counts * ((counts < max_levels) & (errors < GRID_TOLERANCE))
    return step_counts


def _find_first_codes(origins: Floats, steps: Floats, is_grid: Bools) -> Ints:
    """Return each origin as a multiple of its step if that is a signed or unsigned byte, or 0."""
    multiples = np.divide(origins, steps, out=np.zeros_like(origins), where=is_grid)
    codes = np.rint(multiples)
    is_byte = (abs(multiples - codes) < 0.01) & (codes >= -BYTE_VALUES / 2) & (codes < BYTE_VALUES)
    return np.where(is_byte, codes, 0).astype(np.intp)
