"""Measure how often `held_out` recognises altered training images, and matches different ones.

Usage: python benchmarks/remedies_overlap.py IMAGE_DIRECTORY|drawn
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pytest_leakage import ProbeSet, embed
from pytest_leakage.remedies import fit_leace

COPY_COUNT = 500
DRAWN_PER_GROUP = 2000


def encode_image(image, format_name, **options):
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return Image.open(buffer).convert("RGB")


def scale_image(image, factor):
    return ImageOps.scale(image, factor, Image.Resampling.BILINEAR)


ALTERATIONS = {
    "PNG": lambda image: encode_image(image, "PNG"),
    "JPEG 95": lambda image: encode_image(image, "JPEG", quality=95),
    "JPEG 70": lambda image: encode_image(image, "JPEG", quality=70),
    "JPEG 50": lambda image: encode_image(image, "JPEG", quality=50),
    "twice the size": lambda image: scale_image(image, 2),
    "half the size": lambda image: scale_image(image, 0.5),
    "half the size, JPEG 75": lambda image: encode_image(scale_image(image, 0.5), "JPEG"),
    "mirrored": ImageOps.mirror,
}


def embed_thumbnails(images):
    return np.stack([np.ravel(image.resize((4, 4))) for image in images])


def embed_items(items):
    groups = np.arange(len(items)) % 2
    return embed(ProbeSet(items, {"group": groups}), embed_thumbnails)


def main(source):
    if source == "drawn":
        items = ProbeSet.drawn_faces(DRAWN_PER_GROUP).items
    else:
        items = sorted(path for path in Path(source).rglob("*") if path.suffix == ".jpg")
    training = items[::2]
    record = fit_leace(embed_items(training)).record

    def count_matches(probe):
        embeddings = embed_items(probe)
        embeddings.vectors += 1000  # so that only the images can match
        return int(record.check_held_out(embeddings, "")[1].sum())

    print(f"other images: {count_matches(items[1::2])} of {len(items[1::2])}")
    originals = [
        item if isinstance(item, Image.Image) else Image.open(item).convert("RGB")
        for item in training[:: len(training) // COPY_COUNT][:COPY_COUNT]
    ]
    for name, alter_image in ALTERATIONS.items():
        print(f"{name}: {count_matches(list(map(alter_image, originals)))} of {len(originals)}")


if __name__ == "__main__":
    main(sys.argv[1])
