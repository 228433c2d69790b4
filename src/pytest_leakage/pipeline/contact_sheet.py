"""Draw a grid of the embedder's inputs. It shows faces, so it is for local use only."""

import math
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from pytest_leakage.data.labels import Column
from pytest_leakage.pipeline.inference import EmbeddingPipeline
from pytest_leakage.utils.arrays import encode_labels, rank_within_groups
from pytest_leakage.utils.files import hash_json

TILE_SIDE = 128
TILE_HEIGHT = TILE_SIDE + 14  # with the caption
COLUMN_COUNT = 10
MAX_TILES = 70


def save_contact_sheet(
    pipeline: EmbeddingPipeline, labels: dict[str, Column], directory: Path
) -> Path:
    """Save captioned inputs, balanced over label combinations, and return the image's path."""
    kept_keys, indices = pipeline.kept_keys, pipeline.loader.index_by_key
    captions = {
        key: ", ".join(column[indices[key]] or "?" for column in labels.values())
        for key in kept_keys
    }
    order = np.argsort(rank_within_groups(encode_labels(list(captions.values()))), kind="stable")
    keys = sorted((kept_keys[index] for index in order[:MAX_TILES]), key=captions.__getitem__)
    row_count = max(math.ceil(len(keys) / COLUMN_COUNT), 1)
    sheet = Image.new("RGB", (COLUMN_COUNT * TILE_SIDE, row_count * TILE_HEIGHT), "white")
    images = (image for batch in pipeline.iter_inputs(keys) for image in batch.items)
    for index, (key, image) in enumerate(zip(keys, images, strict=True)):
        tile = Image.new("RGB", (TILE_SIDE, TILE_HEIGHT), "white")
        tile.paste(ImageOps.contain(image, (TILE_SIDE - 2, TILE_SIDE - 2)))
        ImageDraw.Draw(tile).text((0, TILE_SIDE), captions[key], fill="black")
        sheet.paste(tile, (index % COLUMN_COUNT * TILE_SIDE, index // COLUMN_COUNT * TILE_HEIGHT))

    if not directory.exists():
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        (directory / ".gitignore").write_text("*\n")
    model_name = re.sub(r"\W+", "-", pipeline.embedder.info.name)
    faces = [repr(pipeline.faces.get(key)) for key in keys]
    path = directory / f"{model_name}-{hash_json(keys, faces)[:8]}.png"
    path.touch(mode=0o600)
    sheet.save(path)
    return path
