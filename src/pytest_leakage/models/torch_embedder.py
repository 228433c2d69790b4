"""The base class of the torch embedders: from images or regions to float32 vectors."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.models.batching import BatchSizer
from pytest_leakage.models.devices import MAX_BATCH_PIXELS, ResolvedDevice, record_overflow
from pytest_leakage.models.preprocessing import Preprocessor
from pytest_leakage.models.regions import MAX_REGION_PIXELS, pack_images
from pytest_leakage.models.torch_backend import (
    TorchAdapter,
    create_batch_sizer,
    pad_batch,
    run_inference,
    run_on_regions,
)
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.threads import map_in_threads

DEFAULT_INPUT_PIXELS = 384 * 384  # assumed if the model's own processor decides
CPU_BATCH_PIXELS = 4 * 224 * 224  # larger batches no longer fit in the cache
GPU_BATCH_PIXELS = 256 * 224 * 224
NETWORK_BYTES_PER_PIXEL = 300  # an estimate; an out-of-memory error halves the batch
RESIZE_BYTES_PER_PIXEL = 50
MAX_CROP_PADDING = 2.0
CPU_IMAGES_PER_STEP = 256


@dataclass
class LoadedEmbedder:
    network: Callable[[Any], Any]
    preprocessor: Preprocessor | None
    network_sizer: BatchSizer
    resize_sizer: BatchSizer
    float32_fallback: LoadedEmbedder | None = None


class TorchEmbedder(TorchAdapter):
    """Recomputes in float32 every image whose vector overflows in float16."""

    normalize: bool

    @property
    def accepts_regions(self) -> bool:
        return self._get_preprocessor() is not None

    @property
    def input_side(self) -> int | None:
        preprocessor = self._get_preprocessor()
        return int(np.max(preprocessor.resized_size)) if preprocessor else None

    @abstractmethod
    def _get_preprocessor(self) -> Preprocessor | None:
        """Return None if the network does its own preprocessing."""

    @abstractmethod
    def _load_network(self, device: ResolvedDevice) -> Callable[[Any], Any]:
        """Return a function to vectors from the preprocessor's tensor, or else from PIL images."""

    def _load_model(self, device: ResolvedDevice) -> LoadedEmbedder:
        network = self._load_network(device)
        max_pixels = CPU_BATCH_PIXELS if device.kind == "cpu" else GPU_BATCH_PIXELS
        return LoadedEmbedder(
            network,
            self._get_preprocessor(),
            create_batch_sizer(device, max_pixels, NETWORK_BYTES_PER_PIXEL),
            create_batch_sizer(device, MAX_BATCH_PIXELS, RESIZE_BYTES_PER_PIXEL),
        )

    def _run_model(self, model: LoadedEmbedder, images: list[Any], device: ResolvedDevice) -> Any:
        # A step's preprocessed inputs are all in memory at once.
        input_pixels = math.prod(model.preprocessor.output_size) if model.preprocessor else 1
        batch_size = model.network_sizer.get_item_count(input_pixels)
        step_size = CPU_IMAGES_PER_STEP if device.kind == "cpu" else batch_size
        steps = batched(images, step_size, strict=False)
        vectors = np.concatenate([_compute_vectors(model, step, device) for step in steps])
        (overflowed,) = np.nonzero(~np.isfinite(vectors).all(axis=1))
        if device.precision == "float16" and len(overflowed):
            device = replace(device, precision="float32")
            model.float32_fallback = model.float32_fallback or self._load_model(device)
            retried = [images[index] for index in overflowed]
            recomputed = self._run_model(model.float32_fallback, retried, device)
            if np.isfinite(recomputed).all(axis=1).any():
                record_overflow(self.name)
            vectors[overflowed] = recomputed
        if self.normalize:
            with np.errstate(invalid="ignore"):  # the check `finite` reports NaN and infinity
                lengths = np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
                vectors /= np.maximum(lengths, 1e-12)
        return vectors


def _compute_vectors(
    model: LoadedEmbedder, images: Sequence[Any], device: ResolvedDevice
) -> Floats:
    import torch

    compute_vectors, preprocessor = model.network, model.preprocessor
    if preprocessor is None:
        groups = [(images, DEFAULT_INPUT_PIXELS)]
        outputs = run_inference(compute_vectors, groups, model.network_sizer, device)
        return np.asarray(torch.cat(outputs).float().cpu())

    images = list(images)
    large_indices = [
        index
        for index, image in enumerate(images)
        if isinstance(image, Image.Image) and image.width * image.height > MAX_REGION_PIXELS
    ]
    shrunk = map_in_threads(preprocessor.shrink_image, [images[index] for index in large_indices])
    for index, image in zip(large_indices, shrunk, strict=True):
        images[index] = image
    # The resize relies on integer kernels and overlapping views that MPS is not known to support.
    resize_device = ResolvedDevice("cpu" if device.kind == "mps" else device.name, "float32")
    order, parts = run_on_regions(
        partial(preprocessor.compute_inputs, device=resize_device.name),
        pack_images(images, resize_device.name),
        model.resize_sizer,
        resize_device,
        MAX_CROP_PADDING,
        preprocessor.output_size,
    )
    inputs = (parts[0] if len(parts) == 1 else torch.cat(parts)).to(device.name)

    def embed_rows(rows: Sequence[int]) -> Any:
        return compute_vectors(pad_batch(inputs[rows[0] : rows[-1] + 1]))[: len(rows)]

    width, height = preprocessor.output_size
    groups = [(range(len(order)), width * height)]
    outputs = run_inference(embed_rows, groups, model.network_sizer, device)
    return np.asarray(torch.cat(outputs).float().cpu())[np.argsort(order)]
