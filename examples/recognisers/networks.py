"""The four networks, scaled to train in minutes on a CPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from pytest_leakage import LeakageError

BATCH_SIZE = 32
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Network:
    title: str
    input_side: int
    build_model: Callable[[int, int], nn.Module]  # from the feature count and the class count
    pretrained: str | None = None  # the timm name of a frozen backbone
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


def build_lenet5(_: int, class_count: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, class_count)),
    )


def build_alexnet(_: int, class_count: int) -> nn.Module:
    """Return torchvision's convolutions (256 features at 64 pixels) with narrower dense layers."""
    from torchvision.models import AlexNet  # type: ignore[import-untyped]

    return nn.Sequential(
        *(AlexNet().features, nn.Flatten()),
        *(nn.Dropout(), nn.Linear(256, 512), nn.ReLU()),
        *(nn.Dropout(), nn.Linear(512, 512), nn.ReLU()),
        nn.Linear(512, class_count),
    )


def build_linear_head(feature_count: int, class_count: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.LayerNorm(feature_count), nn.Linear(feature_count, class_count)
    )


NETWORKS = {
    "lenet5": Network("LeNet-5", 32, build_lenet5),
    "alexnet": Network("AlexNet", 64, build_alexnet),
    "inception_v3": Network("Inception-V3", 107, build_linear_head, "inception_v3.tv_in1k"),
    "vgg16": Network("VGG16", 48, build_linear_head, "vgg16.tv_in1k", IMAGENET_MEAN, IMAGENET_STD),
}


class Recogniser:
    """A classifier for pytest-leakage: maps RGB images to one row of probabilities per image."""

    def __init__(self, network: Network, class_count: int) -> None:
        self.network = network
        self._backbone = _load_backbone(network.pretrained) if network.pretrained else nn.Identity()
        feature_count = self.extract_features([Image.new("RGB", (1, 1))]).numel()
        self.model = network.build_model(feature_count, class_count)

    def __call__(self, images: Iterable[Image.Image]) -> Any:
        return self.compute_logits(self.extract_features(images)).double().softmax(dim=1).numpy()

    def extract_features(self, images: Iterable[Image.Image]) -> torch.Tensor:
        """Return the inputs of `model`. The backbone is frozen, so training computes them once."""
        batches = map(
            np.stack, batched(map(self._preprocess_image, images), BATCH_SIZE, strict=False)
        )
        tensors = (torch.from_numpy(batch).permute(0, 3, 1, 2) for batch in batches)
        with torch.no_grad():
            return torch.cat([self._backbone(tensor) for tensor in tensors])

    def compute_logits(self, inputs: torch.Tensor) -> torch.Tensor:
        self.model.eval()
        with torch.no_grad():
            return torch.cat([self.model(batch) for batch in inputs.split(BATCH_SIZE)])

    def _preprocess_image(self, image: Image.Image) -> Any:
        # Resize without cropping, so that the network sees the background.
        pixels = np.asarray(image.resize((self.network.input_side,) * 2, Image.Resampling.BILINEAR))
        return ((pixels / 255 - self.network.mean) / self.network.std).astype(np.float32)


def _load_backbone(name: str) -> Any:
    import timm

    try:
        model: Any = timm.create_model(name, pretrained=True)
    except Exception as error:  # the hub client and its HTTP library raise many types
        raise LeakageError(
            f"the weights of timm/{name} failed to load. Check the connection to the Hugging Face "
            "hub, or exclude this network with --networks.",
            f"{type(error).__name__}: {error}",
        ) from None
    if name.startswith("vgg"):
        # On a 3x3 map, the last pooling would drop the right and bottom thirds of the image.
        del model.features[-1]
    return model.eval().to(memory_format=torch.channels_last).forward_features
