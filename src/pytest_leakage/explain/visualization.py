"""Draw explanations. Negative weights are hatched, so that color is never the only indicator."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import binary_erosion

from pytest_leakage.explain.surrogate import MIN_R_SQUARED
from pytest_leakage.utils.arrays import Floats, Ints

PANEL_SIDE, MARGIN, CAPTION_HEIGHT, LEGEND_HEIGHT = 256, 12, 44, 26
GREEN, RED, TEXT_COLOR = (0, 170, 80), (215, 30, 40), (25, 25, 25)
MAX_DRAWN_SEGMENTS = 10
MIN_DRAWN_WEIGHT = 0.2  # relative to the panel's largest absolute weight


class Panel(NamedTuple):
    image: Image.Image
    title: str
    subtitle: str


def draw_class_panel(
    image: Image.Image, segments: Ints, title: str, score: float, r_squared: float, weights: Floats
) -> Panel:
    """Return one class's panel. The weights of a poor fit are noise, and are not drawn."""
    fit_text = f"fit {r_squared:.2f}" + (" (too poor to show)" if r_squared < MIN_R_SQUARED else "")
    subtitle = f"score {score:.3g}, {fit_text if weights.any() else 'all weights are 0'}"
    overlay = draw_overlay(image, segments, weights * (r_squared >= MIN_R_SQUARED), PANEL_SIDE)
    return Panel(overlay, title, subtitle)


def draw_grid(panels: Sequence[Panel], max_columns: int = 3) -> Image.Image:
    """Return a grid of equally sized, captioned panels above a legend."""
    column_count = min(max_columns, len(panels))
    cell_width, cell_height = PANEL_SIDE + MARGIN, panels[0].image.height + CAPTION_HEIGHT + MARGIN
    height = ceil(len(panels) / column_count) * cell_height + LEGEND_HEIGHT + MARGIN
    canvas = Image.new("RGB", (column_count * cell_width + MARGIN, height), "white")
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        left, top = MARGIN + column * cell_width, MARGIN + row * cell_height
        _draw_text(canvas, (left, top), panel.title, 17)
        _draw_text(canvas, (left, top + 22), panel.subtitle, 14)
        canvas.paste(panel.image, (left, top + CAPTION_HEIGHT))
    for index, (sign, label) in enumerate(((1.0, "supports"), (-1.0, "opposes"))):
        left, top = MARGIN + 120 * index, height - LEGEND_HEIGHT
        swatch = tint_image(Image.new("RGB", (28, 18), "silver"), np.full((18, 28), sign))
        canvas.paste(swatch, (left, top))
        _draw_text(canvas, (left + 34, top), label, 14)
    return canvas


def draw_overlay(image: Image.Image, segments: Ints, weights: Floats, side: int) -> Image.Image:
    """Resize `image` to a longer side of `side`, and tint and outline its top-weighted segments."""
    scale = side / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    # In grayscale, since the image's red and green could be mistaken for weights.
    grayscale = image.resize(size).convert("L").convert("RGB")
    label_image = Image.fromarray(segments.astype(np.int32))
    labels = np.asarray(label_image.resize(size, Image.Resampling.NEAREST))
    normalized = weights / (np.abs(weights).max() or 1)
    top_segments = np.argsort(-np.abs(normalized), kind="stable")[:MAX_DRAWN_SEGMENTS]
    top_segments = top_segments[np.abs(normalized[top_segments]) >= MIN_DRAWN_WEIGHT]
    intensity = np.zeros(len(weights))
    intensity[top_segments] = (0.3 * np.sign(normalized) + 0.7 * normalized)[top_segments]
    pixels = np.array(tint_image(grayscale, intensity[labels]))
    for segment in top_segments:
        mask, color = labels == segment, GREEN if weights[segment] > 0 else RED
        pixels[mask & ~binary_erosion(mask, iterations=2)] = 255
        pixels[mask & ~binary_erosion(mask)] = np.multiply(color, 0.4)
    return Image.fromarray(pixels)


def tint_image(image: Image.Image, intensity: Floats) -> Image.Image:
    """Tint each pixel by its `intensity`, from -1 (hatched red) to 1 (green)."""
    pixels = np.asarray(image, dtype=np.float64)
    colors = np.where(intensity[..., None] > 0, GREEN, RED)
    pixels += 0.65 * np.abs(intensity)[..., None] * (colors - pixels)
    stripe_phase = np.indices(intensity.shape).sum(axis=0) % 9
    is_hatched = intensity <= -MIN_DRAWN_WEIGHT
    # A light line next to a dark line is visible on any background.
    pixels[is_hatched & (stripe_phase == 0)] = 255
    pixels[is_hatched & (stripe_phase == 1)] = np.multiply(RED, 0.4)
    return Image.fromarray(pixels.round().astype(np.uint8))


def _draw_text(canvas: Image.Image, position: tuple[int, int], text: str, font_size: int) -> None:
    font, text = ImageFont.load_default(font_size), " ".join(text[:200].split())
    while font.getlength(text) > PANEL_SIDE:
        text = text[:-4] + "..."
    ImageDraw.Draw(canvas).text(position, text, fill=TEXT_COLOR, font=font)
