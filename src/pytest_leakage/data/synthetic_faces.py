"""Generated portraits, which differ between groups in skin tone alone."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SKIN_TONES = {"light": (232, 194, 168), "medium": (190, 138, 100), "dark": (122, 82, 58)}
IMAGE_SIZE = 112
OVERSAMPLING = 2


def generate_faces(per_group: int, seed: int) -> tuple[list[Image.Image], list[str]]:
    """Return `per_group` portraits of each skin tone, and the name of each portrait's tone."""
    tones = [tone for tone in SKIN_TONES for _ in range(per_group)]
    images = [
        _draw_portrait(SKIN_TONES[tone], np.random.default_rng([seed, index]))
        for index, tone in enumerate(tones)
    ]
    return images, tones


def _draw_portrait(tone: tuple[int, int, int], rng: np.random.Generator) -> Image.Image:
    """Draw one face. The order of the calls to `rng` determines the image, and must not change."""
    side = IMAGE_SIZE * OVERSAMPLING
    skin = np.array(tone) * rng.uniform(0.9, 1.08) + rng.uniform(-5, 5, 3)
    hair = np.array([1.0, 0.75, 0.55]) * rng.uniform(15, 75)
    image = Image.new("RGB", (side, side), tuple(rng.integers(110, 240, 3).tolist()))
    draw = ImageDraw.Draw(image)
    center_x, center_y = side * rng.uniform(0.46, 0.54, 2)
    half_width = side * rng.uniform(0.23, 0.28)
    half_height = half_width * rng.uniform(1.25, 1.4)

    def draw_ellipse(x: float, y: float, width: float, height: float, color: object) -> None:
        """Draw in units of the face's half-width and half-height, relative to its center."""
        left, right = (center_x + (x + offset) * half_width for offset in (-width, width))
        top, bottom = (center_y + (y + offset) * half_height for offset in (-height, height))
        fill = tuple(int(value) for value in np.clip(np.asarray(color), 0, 255))
        draw.ellipse((left, top, right, bottom), fill=fill)

    # These shapes are blurred, since a detector responds to shading, not to outlines.
    eyes_x, eyes_y = rng.uniform(0.38, 0.46), rng.uniform(-0.2, -0.12)
    nose_y, mouth_y = rng.uniform(0.2, 0.27), rng.uniform(0.5, 0.57)
    draw_ellipse(0, -0.15, rng.uniform(1.08, 1.25), rng.uniform(1.0, 1.12), hair)
    draw_ellipse(0, 1.0, 0.55, 0.6, skin * 0.7)
    draw_ellipse(0, 1.75, 1.7, 0.55, rng.integers(20, 230, 3))
    draw_ellipse(0, 0, 1, 1, skin * 0.85)
    draw_ellipse(0, -0.02, 0.86, 0.9, skin)
    draw_ellipse(0, -0.92, 0.8, rng.uniform(0.15, 0.3), hair)
    for side_sign in (-1, 1):
        draw_ellipse(side_sign * eyes_x, eyes_y - 0.02, 0.29, 0.14, skin * 0.68)
        draw_ellipse(side_sign * 0.48, 0.18, 0.24, 0.14, skin * 1.1)
    draw_ellipse(0, nose_y + 0.02, 0.25, 0.09, skin * 0.68)
    draw_ellipse(0, nose_y - 0.2, 0.1, 0.22, skin * 1.15)
    image.paste(image.filter(ImageFilter.GaussianBlur(side / 70)))

    brow_height, iris = rng.uniform(0.025, 0.045), rng.uniform(15, 70) * np.array([1, 0.8, 0.6])
    for side_sign in (-1, 1):
        x = side_sign * eyes_x
        draw_ellipse(x, eyes_y - 0.18, 0.25, brow_height, hair * 0.7)
        draw_ellipse(x, eyes_y - 0.015, 0.2, 0.07, (30, 20, 18))
        draw_ellipse(x, eyes_y, 0.17, 0.055, (215, 208, 200))
        draw_ellipse(x, eyes_y, 0.09, 0.062, iris)
        draw_ellipse(side_sign * 0.12, nose_y + 0.02, 0.06, 0.025, skin * 0.3)
    mouth_width = rng.uniform(0.3, 0.42)
    draw_ellipse(
        0, mouth_y, mouth_width, rng.uniform(0.06, 0.1), skin * np.array([0.82, 0.55, 0.58])
    )
    draw_ellipse(0, mouth_y, mouth_width, 0.015, skin * 0.25)
    angle, background = rng.uniform(-6, 6), image.getpixel((0, 0))
    return image.rotate(angle, Image.Resampling.BILINEAR, fillcolor=background).reduce(OVERSAMPLING)
