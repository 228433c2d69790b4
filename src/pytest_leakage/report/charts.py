"""Compute the geometry of the SVG charts: axes, curves, and the contours of a grid.

A grid is square. Each row is a string of digits, and each digit is one cell's level.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import NamedTuple

from pytest_leakage.report.formatting import format_decimal
from pytest_leakage.results import Curve, Estimate, LimitResult

type Grid = list[str]
type Point = tuple[int, int]

CURVE_SIZE = 200
MAP_SIZE = 400
"""The side lengths of the SVG viewBox of a curve and of a map."""
_AXIS_SPANS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0)
_ATTRIBUTION_LEVELS = (0.15, 0.3, 0.5, 0.75)
"""Fractions of the largest weight in any group's attribution map."""
_VERTICES_PER_SEGMENT = 4


class PointEstimate(NamedTuple):
    """An estimate without confidence bounds."""

    estimate: float
    low: None = None
    high: None = None


@dataclass(frozen=True)
class Axis:
    """A linear axis. Positions are percentages, so a chart can stretch without scaling its text."""

    start: float
    end: float

    def to_fraction(self, value: float) -> float:
        return min(max((value - self.start) / (self.end - self.start), 0), 1)

    def format_position(self, value: float) -> str:
        return f"{100 * self.to_fraction(value):.4g}%"

    def format_distance(self, first: float, second: float) -> str:
        return f"{100 * abs(self.to_fraction(second) - self.to_fraction(first)):.4g}%"

    def format_label(self, value: float) -> str:
        return format_decimal(value)

    def get_text_anchor(self, value: float) -> str:
        """Return the alignment that keeps a label at `value` inside the chart."""
        fraction = self.to_fraction(value)
        return "start" if fraction < 0.2 else "end" if fraction > 0.8 else "middle"

    def is_plottable(self, value: float | None) -> bool:
        """Return whether `value` has a position. None means unbounded."""
        return value is not None


class LogAxis(Axis):
    """A logarithmic axis, on which 0 has no position."""

    def to_fraction(self, value: float) -> float:
        return Axis(log10(self.start), log10(self.end)).to_fraction(log10(max(value, self.start)))

    def format_label(self, value: float) -> str:
        return f"1e{round(log10(value))}" if value < 0.005 else format_decimal(value)

    def is_plottable(self, value: float | None) -> bool:
        return bool(value)

    def list_ticks(self, max_count: int = 4) -> list[float]:
        """Return up to `max_count` powers of ten, in descending order."""
        first, last = round(log10(self.start)), round(log10(self.end))
        step = ceil((last - first + 1) / max_count)
        return [10.0**exponent for exponent in range(last, first - 1, -step)]


def list_values(estimates: Iterable[Estimate | PointEstimate | LimitResult]) -> list[float]:
    """Return all point estimates and confidence bounds that are not None."""
    values = (value for item in estimates for value in (item.estimate, item.low, item.high))
    return [value for value in values if value is not None]


def create_auc_axis(values: Iterable[float]) -> Axis:
    """Return an axis from 0.5 to 1, extended downwards if a value is below 0.5."""
    return Axis(min(0.5, floor(min(values) * 10) / 10), 1)


def create_axis_to_one(values: Iterable[float]) -> Axis:
    return Axis(round(1 - _choose_axis_span(1 - min(values)), 3), 1)


def create_axis_from_zero(values: Iterable[float]) -> Axis:
    return Axis(0, _choose_axis_span(max(values)))


def create_log_axis(values: Iterable[float]) -> LogAxis:
    """Return an axis of whole decades. It starts below every value, so its edge represents 0."""
    exponents = [log10(value) for value in values if value > 0] or [0]
    return LogAxis(10.0 ** (ceil(min(exponents)) - 1), 10.0 ** ceil(max(exponents)))


def create_limit_axis(results: Sequence[LimitResult]) -> Axis:
    """Return an axis for the estimates and limits of `results`, which have the same metric."""
    scale = results[0].spec.scale
    values = [*list_values(results), *(result.limit for result in results)]
    if scale == "auc":
        return create_auc_axis(list_values(results))
    if scale == "unit":
        return Axis(0, 1)
    if scale == "log":
        return LogAxis(1, create_log_axis([1.5 * max(values)]).end)
    if results[0].is_floor:
        return create_axis_to_one(values)
    end = max(_choose_axis_span(max(map(abs, values))), ceil(max(values)) * (max(values) > 1))
    return Axis(-end if scale == "signed" else 0, end)


def format_polyline(curve: Curve, x_axis: Axis, y_axis: Axis) -> str:
    """Return the distinct SVG coordinates of `curve`, in a square of side CURVE_SIZE."""
    fractions = ((x_axis.to_fraction(x), 1 - y_axis.to_fraction(y)) for x, y in curve)
    points = (f"{CURVE_SIZE * x:.0f},{CURVE_SIZE * y:.0f}" for x, y in fractions)
    return " ".join(dict.fromkeys(points))


def find_nearest_indices(curve: Curve, x_values: Iterable[float]) -> list[int]:
    """Return the sorted, distinct indices of the points of `curve` nearest to `x_values`."""
    indices = range(len(curve))
    return sorted({min(indices, key=lambda index: abs(curve[index][0] - x)) for x in x_values})


def format_contour(grids: Iterable[Grid], level: int) -> str:
    """Return an SVG path, in a square of side MAP_SIZE, around cells where any grid has `level`."""
    grids = list(grids)
    cells = {cell for grid in grids for cell in _find_cells(grid, level)}
    cell_size = MAP_SIZE / len(grids[0])
    return "".join(_smooth_polygon(polygon, cell_size) for polygon in _trace_boundaries(cells))


def format_attribution_contours(weights: list[list[float]], sign: int) -> list[str]:
    """Return SVG paths around the `weights` that have `sign`, from the lowest level up."""
    levels = ((bisect_right(_ATTRIBUTION_LEVELS, sign * value) for value in row) for row in weights)
    grid = ["".join(map(str, row)) for row in levels]
    return [format_contour([grid], level + 1) for level in range(int(max("".join(grid))))]


def compute_area(grid: Grid, level: int) -> float:
    """Return the fraction of cells at or above `level`."""
    return len(_find_cells(grid, level)) / len(grid) ** 2


def format_centroid(grid: Grid) -> str:
    """Return "x, y" of the centroid of the highest level, from 0 to 100 rightwards and upwards."""
    cells = _find_cells(grid, int(max("".join(grid))))
    x, y = ((mean + 0.5) / len(grid) for mean in _compute_centroid(cells))
    return f"{100 * x:.0f}, {100 * (1 - y):.0f}"


def _choose_axis_span(value: float) -> float:
    """Return the smallest round span that exceeds `value` by 15%, up to 1."""
    return next((span for span in _AXIS_SPANS if span >= 1.15 * value), 1.0)


def _find_cells(grid: Grid, level: int) -> list[Point]:
    minimum = str(level)
    return [(x, y) for y, row in enumerate(grid) for x, digit in enumerate(row) if digit >= minimum]


def _compute_centroid(points: list[Point], scale: float = 1) -> list[float]:
    return [scale * sum(coordinates) / len(points) for coordinates in zip(*points, strict=True)]


def _trace_boundaries(cells: set[Point]) -> Iterator[list[Point]]:
    """Yield the vertices of each closed boundary of `cells`, holes included."""
    successors = defaultdict(list)
    for x, y in sorted(cells):
        corners = [(x, y), (x + 1, y), (x + 1, y + 1), (x, y + 1)]
        for side, neighbor in enumerate([(x, y - 1), (x + 1, y), (x, y + 1), (x - 1, y)]):
            if neighbor not in cells:
                successors[corners[side]].append(corners[(side + 1) % 4])
    for vertex in list(successors):
        polygon = []
        while successors[vertex]:
            polygon.append(vertex)
            vertex = successors[vertex].pop()
        if polygon:
            yield polygon


def _smooth_polygon(polygon: list[Point], scale: float) -> str:
    """Return a closed SVG path of quadratic Bézier segments that approximates `polygon`."""
    segment_count = max(len(polygon) // _VERTICES_PER_SEGMENT, 4)
    controls = []
    for index in range(segment_count):
        start, stop = (edge * len(polygon) // segment_count for edge in (index, index + 1))
        # Even coordinates give exact midpoints, about which the T command reflects control points.
        x, y = (2 * round(mean / 2) for mean in _compute_centroid(polygon[start:stop], scale))
        controls.append((x, y))
    pairs = zip(controls, controls[1:] + controls[:1], strict=True)
    midpoints = [f"{(x1 + x2) // 2} {(y1 + y2) // 2}" for (x1, y1), (x2, y2) in pairs]
    x, y = controls[0]
    return f"M{midpoints[-1]}Q{x} {y} {midpoints[0]}T{' '.join(midpoints[1:])}Z"
