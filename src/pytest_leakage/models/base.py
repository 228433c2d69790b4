"""The base class of the built-in detectors and embedders."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from textwrap import shorten
from typing import Any, ClassVar

from PIL import Image

from pytest_leakage.data.images import Face, to_image, to_upright_rgb
from pytest_leakage.errors import LeakageError, UsageError, format_exception, require_extra
from pytest_leakage.models.devices import DeviceRequest, ResolvedDevice, get_device_request
from pytest_leakage.models.regions import Region
from pytest_leakage.results import ModelInfo
from pytest_leakage.utils.files import hash_files, hash_json, hash_package_source

MAX_DETAIL_LENGTH = 500  # torch lists every mismatched key
LIBRARIES = (
    *("pytest-leakage", "pytest", "numpy", "scipy", "scikit-learn", "pillow", "torch"),
    *("transformers", "facenet-pytorch", "insightface", "onnxruntime", "onnxruntime-gpu"),
)


class Adapter(ABC):
    """A detector or embedder that loads on its first call, and has a fingerprint before that."""

    extra: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    """The modules that it imports, all of which `extra` installs."""
    distributions: ClassVar[tuple[str, ...]]
    """The packages whose versions can change its output."""
    name: str
    _model: Any = None
    _loaded_configuration: object = None

    def __call__(self, images: Sequence[Any]) -> Any:
        """Return one result per image, on the device that the current run's settings select.

        Args:
            images: PIL images, or uint8 arrays of height x width x RGB.
        """
        return self.process_images(images, get_device_request())

    def process_images(self, images: Sequence[Any], request: DeviceRequest) -> Any:
        """Return one result per image, on the device that `request` selects."""
        if isinstance(images, Image.Image):
            raise UsageError(f"images must be a list, but {self.name} received a single image.")
        rgb_images = [
            image if isinstance(image, Region) else to_upright_rgb(to_image(image))
            for image in images
        ]
        if not rgb_images:
            return []
        device = self.load_model(request)
        return self._run_model(self._model, rgb_images, device)

    def load_model(self, request: DeviceRequest) -> ResolvedDevice:
        """Load the model unless its device and settings are unchanged, and return the device."""
        self._require_extra()
        device = self.resolve_device(request)
        configuration = device, self.get_settings()
        if configuration != self._loaded_configuration:
            self.unload_model()
            with self._wrap_load_errors():
                self._model, self._loaded_configuration = self._load_model(device), configuration
        return device

    @property
    def accepts_regions(self) -> bool:
        """Whether it takes a `Region` for an image, and crops it on its device."""
        return False

    @property
    def input_side(self) -> int | None:
        """The side in pixels beyond which this embedder discards a face's detail, if known."""
        return None

    def get_detection_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the width and height to which this detector downscales an image of `size`."""
        return size

    def crop(self, image: Image.Image, face: Face) -> Image.Image:
        """Return this embedder's input for one detected face.

        Args:
            image: The whole upright RGB image.
            face: The detector's result for `image`.
        """
        return face.crop_image(image)

    @property
    def aligns_faces(self) -> bool:
        """Whether `crop` aligns a face that has five landmarks."""
        return False

    def get_notices(self, detector: Any, detector_name: str | None) -> list[str]:
        """Return this embedder's notices for the report, given the detector in use, if any."""
        return []

    def get_info(self, request: DeviceRequest) -> ModelInfo:
        """Return the fingerprint, settings and device, without loading the model."""
        self._require_extra()
        device, settings = self.resolve_device(request), self.get_settings()
        fingerprint = hash_json(
            type(self).__name__, settings, (device.kind, device.precision), self._dependencies
        )
        return ModelInfo(self.name, fingerprint, settings, device.name, device.precision)

    def unload_model(self) -> None:
        """Release the model's memory. The next call loads it again."""
        self._model = self._loaded_configuration = None

    @abstractmethod
    def get_settings(self) -> dict[str, Any]:
        """Return every setting that affects the output. The report shows them."""

    @abstractmethod
    def get_weight_files(self) -> Sequence[Path]:
        """Return the files that the model loads, downloading them if necessary."""

    @abstractmethod
    def resolve_device(self, request: DeviceRequest) -> ResolvedDevice:
        """Return the device and precision that this model uses for `request`."""

    @abstractmethod
    def _load_model(self, device: ResolvedDevice) -> Any:
        """Return the object that `_run_model` receives as `model`."""

    @abstractmethod
    def _run_model(self, model: Any, images: list[Any], device: ResolvedDevice) -> Any:
        """Return one result for each of `images`, which are upright and RGB."""

    @cached_property
    def _dependencies(self) -> list[Any]:
        versions = [get_installed_version(name) for name in self.distributions]
        with self._wrap_load_errors():
            weights_hash = hash_files(self.get_weight_files())
        return [weights_hash, versions, hash_package_source("models/*.py")]

    @contextmanager
    def _wrap_load_errors(self) -> Iterator[None]:
        try:
            yield
        except LeakageError:
            raise
        except Exception as error:
            raise LeakageError(
                f"{self.name} could not be loaded ({type(error).__name__}). A file may be "
                f"missing, truncated, or not in a format that {type(self).__name__} reads.",
                shorten(format_exception(error), MAX_DETAIL_LENGTH),
            ) from None

    def _require_extra(self) -> None:
        require_extra(self.extra, type(self).__name__, *self.modules)


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed libraries that can affect a metric."""
    versions = {name: found for name in LIBRARIES if (found := get_installed_version(name))}
    return {"python": platform.python_version(), **versions}


def get_installed_version(distribution: str) -> str | None:
    """Return the version of `distribution`, or None if it is not installed."""
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None
