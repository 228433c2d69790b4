"""Count torch operators, and time MTCNN on a CPU beside facenet-pytorch's batched detection.

FAIRFACE_DIR=... python benchmarks/detection.py
"""

import tempfile
import time
from itertools import batched
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timing
import torch
from batched import detect_boxes
from operators import count_operators
from PIL import Image

from pytest_leakage import ProbeSet, embed
from pytest_leakage.models import MTCNN, mtcnn

PHOTO_SIZE = 4032, 3024


def write_photos(directory, paths, face_side):
    """Write 12-megapixel JPEG files: a face of this side on a smooth background, with noise."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 4, (*PHOTO_SIZE[::-1], 1)).astype(np.int16)
    for index, path in enumerate(paths):
        photo = Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8))
        photo = photo.resize(PHOTO_SIZE)
        corner = [int(rng.integers(side - face_side)) for side in PHOTO_SIZE]
        photo.paste(Image.open(path).resize((face_side, face_side)), corner)
        pixels = (np.asarray(photo) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(output := directory / f"{face_side}-{index}.jpg", quality=90)
        yield output


def embed_thumbnails(images):
    return [np.asarray(image.resize((8, 8), reducing_gap=2)).ravel() for image in images]


def detect_with_library(networks, images):
    with torch.inference_mode():
        for batch in batched(images, 16, strict=False):
            detect_boxes(networks, torch.as_tensor(np.stack(batch)))


def print_timings(name, item_count, *functions):
    """Print the best of three alternating runs of ours and the library's, in CPU time."""
    seconds = np.zeros((3, 2))
    for run, side in np.ndindex(seconds.shape):
        start_time = time.process_time()
        functions[side]()
        seconds[run, side] = time.process_time() - start_time
    ours, theirs = 1000 * seconds.min(axis=0) / item_count
    print(f"| {name} | {ours:.0f} ms | {theirs:.0f} ms | {theirs / ours:.1f}x |", flush=True)


def main():
    print(timing.describe_hardware())
    torch.set_num_threads(1)
    paths = ProbeSet.fairface().balanced("race", 19).items[:128]
    images = [Image.open(path).convert("RGB") for path in paths]
    for device in ("cpu", "cuda"):
        sizes = {"cpu": mtcnn.MAX_CHUNK_PIXELS[device]}
        with patch.dict(mtcnn.MAX_CHUNK_PIXELS, sizes):
            counts = [count_operators(images[:count]) for count in (16, 128)]
        print(f"Operator calls for 16 and 128 images, in chunks for {device}: {counts}")

    detector, networks = MTCNN(), mtcnn.load_networks("cpu")
    print("\n| Work, per image | Ours | facenet-pytorch | Ratio |\n|---|---|---|---|")
    print_timings(
        "FairFace",
        len(images),
        lambda: [detector(batch) for batch in batched(images, 16, strict=False)],
        lambda: detect_with_library(networks, images),
    )
    with tempfile.TemporaryDirectory() as directory:
        for name, face_side in (("a portrait", 2000), ("a distant face", 400)):
            photos = list(write_photos(Path(directory), paths[:8], face_side))
            probe_set = ProbeSet(photos, {"race": ["any"] * len(photos)})

            def run_library(photos=photos):
                for image in map(Image.open, photos):
                    detect_with_library(networks, [image.resize((1024, 768), reducing_gap=2)])

            def run_ours(probe_set=probe_set):
                with patch("pytest_leakage.pipeline.checks.MIN_SAMPLE_SIZE", np.inf):
                    embed(probe_set, embed_thumbnails, detector)

            print_timings(f"12-megapixel JPEG of {name}", len(photos), run_ours, run_library)


if __name__ == "__main__":
    main()
