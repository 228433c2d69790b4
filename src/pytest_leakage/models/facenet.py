"""The InceptionResnetV1 face embedder of facenet-pytorch."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pytest_leakage.errors import LeakageError, format_exception
from pytest_leakage.models.devices import ResolvedDevice
from pytest_leakage.models.preprocessing import Preprocessor
from pytest_leakage.models.state_dicts import (
    UnsupportedObjectError,
    extract_weights,
    load_state_dict,
)
from pytest_leakage.models.torch_backend import move_to_device
from pytest_leakage.models.torch_embedder import TorchEmbedder
from pytest_leakage.utils.downloads import retry_download

RELEASE_URL = "https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9"
CHECKPOINTS = {
    "vggface2": "20180402-114759-vggface2.pt",
    "casia-webface": "20180408-102900-casia-webface.pt",
}
INPUT_SIZE = (160, 160)
PREPROCESSOR = Preprocessor(INPUT_SIZE, mean=(127.5,) * 3, std=(128,) * 3, resized_size=INPUT_SIZE)


class FaceNet(TorchEmbedder):
    """An embedder whose vectors have length 1.

    Args:
        weights: "vggface2", "casia-webface", or the path of a state dict or training checkpoint.
    """

    modules = ("torch", "torchvision", "facenet_pytorch")
    distributions = ("torch", "facenet-pytorch")
    normalize = True  # again in float32, so that reduced precision does not affect the length

    def __init__(self, weights: str | os.PathLike[str] = "vggface2") -> None:
        self._weights = weights if weights in CHECKPOINTS else Path(weights).expanduser().absolute()
        self.name = f"FaceNet {Path(weights).stem}"

    def get_settings(self) -> dict[str, Any]:
        return {"crop_size": INPUT_SIZE[0], "normalize": True}

    def get_weight_files(self) -> list[Path]:
        return [self._checkpoint_path]

    @cached_property
    def _checkpoint_path(self) -> Path:
        if isinstance(self._weights, Path):
            if not self._weights.is_file():
                raise LeakageError(
                    f"FaceNet's weights must be {', '.join(CHECKPOINTS)} or an existing file.",
                    str(self._weights),
                )
            return self._weights
        # The library's download directory. Querying the library would import torch.
        cache_home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
        torch_home = Path(os.environ.get("TORCH_HOME", cache_home / "torch")).expanduser()
        path = torch_home / "checkpoints" / CHECKPOINTS[str(self._weights)]
        if not path.exists():
            self._download_checkpoint(path)
        return path

    def _download_checkpoint(self, destination: Path) -> None:
        from torch.hub import download_url_to_file

        destination.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=destination.parent) as directory:
            download = Path(directory, destination.name)
            try:
                url = f"{RELEASE_URL}/{destination.name}"
                retry_download(lambda: download_url_to_file(url, str(download)))
                # torch does not detect a truncated download. These two errors do not indicate one.
                with suppress(UnsupportedObjectError, MemoryError):
                    load_state_dict(download)
            except Exception as error:  # from urllib, pickle or torch
                raise LeakageError(
                    f"{self.name} could not be downloaded from facenet-pytorch's GitHub releases. "
                    "Check the network, or pass a local path as weights.",
                    format_exception(error),
                ) from None
            download.replace(destination)

    def _get_preprocessor(self) -> Preprocessor:
        return PREPROCESSOR

    def _load_network(self, device: ResolvedDevice) -> Any:
        from facenet_pytorch import InceptionResnetV1

        try:
            checkpoint = load_state_dict(self._checkpoint_path)
        except UnsupportedObjectError as error:
            raise LeakageError(f"{self.name} could not be loaded: {error}.") from None
        model = InceptionResnetV1()
        model.load_state_dict(extract_weights(checkpoint, model, self.name))
        return move_to_device(model, device)
