"""The MTCNN face detector: our batched cascade on facenet-pytorch's networks and weights."""

from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from pytest_leakage.data.images import Face, downscale_image
from pytest_leakage.errors import UsageError
from pytest_leakage.models.devices import DeviceRequest, ResolvedDevice
from pytest_leakage.models.regions import Region, gather_pixels, get_sizes, pack_images
from pytest_leakage.models.state_dicts import load_state_dict
from pytest_leakage.models.torch_backend import TorchAdapter, create_batch_sizer, run_on_regions

# By device kind. On a CPU, padding costs time, and activations should stay in the cache.
MAX_BATCH_PIXELS = {"cpu": 8_000_000, "cuda": 32_000_000}
MAX_CHUNK_PIXELS = {"cpu": 150_000, "cuda": 4_800_000}
MAX_PADDING = {"cpu": 0.1, "cuda": 1.0}
TABLE_BYTES_PER_PIXEL, PYRAMID_BYTES_PER_PIXEL, CHUNK_BYTES_PER_PIXEL = 20, 150, 300


class MTCNN(TorchAdapter):
    """A detector that returns the largest face in each image, with five landmarks.

    Args:
        min_face_size: The side of the smallest face to detect, in pixels after downscaling.
        thresholds: The minimum score of a candidate in each of the three networks.
        max_side: An image with a longer side is downscaled to this length for detection.
    """

    name = "MTCNN"
    modules = ("torch", "torchvision", "facenet_pytorch")
    distributions = ("torch", "torchvision", "facenet-pytorch")

    def __init__(
        self,
        *,
        min_face_size: int = 20,
        thresholds: tuple[float, float, float] = (0.6, 0.7, 0.7),
        max_side: int = 1024,
    ) -> None:
        if not 0 < min_face_size < max_side:
            raise UsageError(
                f"MTCNN's min_face_size must be above 0 and below max_side ({max_side} pixels), "
                f"not {min_face_size}."
            )
        if len(thresholds) != 3 or not all(0 < threshold < 1 for threshold in thresholds):
            raise UsageError(
                "MTCNN's thresholds must be three numbers between 0 and 1, one per network, "
                f"not {thresholds}."
            )
        self.min_face_size, self.thresholds, self.max_side = min_face_size, thresholds, max_side

    def get_settings(self) -> dict[str, Any]:
        return {
            "min_face_size": self.min_face_size,
            "thresholds": list(self.thresholds),
            "max_side": self.max_side,
        }

    def get_weight_files(self) -> list[Path]:
        return _find_weight_files()

    def resolve_device(self, request: DeviceRequest) -> ResolvedDevice:
        # Reduced precision would move scores across the thresholds, and MPS has no float64.
        name = super().resolve_device(request).name
        return ResolvedDevice("cpu" if name == "mps" else name, "float32")

    def get_detection_size(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = min(self.max_side / max(size), 1)
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def _load_model(self, device: ResolvedDevice) -> Any:
        import torch

        from pytest_leakage.models.mtcnn_cascade import WINDOW_SIDE, Cascade, Network

        networks = [Network(network) for network in load_networks(device.name)]
        chunks = create_batch_sizer(device, MAX_CHUNK_PIXELS[device.kind], CHUNK_BYTES_PER_PIXEL)
        cascade = Cascade(networks, self.min_face_size, tuple(self.thresholds), chunks)
        pyramid_bytes = PYRAMID_BYTES_PER_PIXEL * (WINDOW_SIDE / self.min_face_size) ** 2
        sizer = create_batch_sizer(
            device, MAX_BATCH_PIXELS[device.kind], TABLE_BYTES_PER_PIXEL + pyramid_bytes
        )
        stream = None
        if device.kind == "cuda":
            # The cascade synchronizes often, and on one stream each time would await the embedder.
            stream = torch.cuda.Stream(device.name, priority=-1)
            stream.wait_stream(torch.cuda.current_stream(device.name))
        return cascade, sizer, stream

    def _run_model(self, model: Any, images: list[Any], device: ResolvedDevice) -> Any:
        cascade, sizer, stream = model

        def detect_faces(regions: list[Region]) -> Any:
            with stream or nullcontext():
                pixels = gather_pixels(regions, device.name)
                return cascade.detect_largest_faces(pixels, get_sizes(regions))

        downscaled = {
            index: downscale_image(image, size)
            for index, image in enumerate(images)
            if min(size := self.get_detection_size(image.size)) > self.min_face_size
        }
        faces: list[Face | None] = [None] * len(images)
        if not downscaled:
            return faces
        indices, regions = list(downscaled), pack_images(list(downscaled.values()), device.name)
        order, parts = run_on_regions(
            detect_faces, regions, sizer, device, MAX_PADDING[device.kind]
        )
        for position, row in zip(order, np.concatenate(parts).tolist(), strict=True):
            if not np.isnan(row[0]):
                index, face = (
                    indices[position],
                    Face(row[:4], zip(row[4::2], row[5::2], strict=True)),
                )
                faces[index] = face.rescale(regions[position].size, images[index].size)
        return faces


def load_networks(device: str) -> Any:
    """Return the three networks. The library's `MTCNN` class cannot load them on current torch."""
    import torch
    from facenet_pytorch import ONet, PNet, RNet

    networks = torch.nn.ModuleList(network(pretrained=False) for network in (PNet, RNet, ONet))
    for network, path in zip(networks, _find_weight_files(), strict=True):
        network.load_state_dict(load_state_dict(path))
    return networks.eval().requires_grad_(False).to(device)


def _find_weight_files() -> list[Path]:
    """Return the weights of the three networks, in order, without importing torch."""
    package = find_spec("facenet_pytorch")
    assert package is not None
    directory = Path(str(package.origin)).parent / "data"
    return [directory / f"{name}.pt" for name in ("pnet", "rnet", "onet")]
