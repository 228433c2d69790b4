"""Download an insightface pack, and find its detector and its recognition model."""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import msgspec

from pytest_leakage.errors import LeakageError, format_exception, require_extra
from pytest_leakage.models.alignment import TEMPLATE_SIDE
from pytest_leakage.models.onnx_embedder import parse_image_input
from pytest_leakage.models.onnx_graph import Graph, read_graph
from pytest_leakage.models.opencv_detection import import_opencv
from pytest_leakage.utils.downloads import retry_download

MANIFEST_VERSION = 2  # insightface ignores all others
MIN_RECOGNITION_SIDE = 96
AUXILIARY_INPUT_SIZES = ((96, 96), (192, 192))  # insightface's attribute and landmark models
SCRFD_OUTPUT_COUNTS = (6, 9, 10, 15)
DEFAULT_SCALINGS = {"detection": (127.5, 128.0), "recognition": (127.5, 127.5)}
FORMAT_HINTS = {
    "detection": "SCRFD has one input of batch x 3 x height x width, and 6, 9, 10 or 15 outputs. "
    "For YuNet, use yunet:<file>.",
    "recognition": "ArcFace has one input of batch x 3 x height x width, and one output. For a "
    "model with channels last, or with several outputs as AdaFace has, use models.ONNX.",
}

type Task = Literal["detection", "recognition"]


class ManifestScaling(msgspec.Struct):
    mean: float
    std: float


class ManifestEntry(msgspec.Struct):
    file: str
    sha256: str | None = None
    preprocessing: ManifestScaling | Literal["embedded"] | None = None
    input_size: tuple[int, int] = (TEMPLATE_SIDE, TEMPLATE_SIDE)


@dataclass(frozen=True)
class PackModel:
    """One model of a pack, with what the pack's manifest states about it."""

    graph: Graph
    scaling: tuple[float, float] | None = None
    default_size: tuple[int, int] = (TEMPLATE_SIDE, TEMPLATE_SIDE)
    sha256: str | None = None


class Pack:
    """A pack's name or directory, or one `.onnx` file. Errors call it `name`."""

    def __init__(
        self, model: str | os.PathLike[str], root: str | os.PathLike[str], adapter_name: str
    ) -> None:
        path, packs_directory = Path(model).expanduser(), Path(root).expanduser() / "models"
        self.is_named = isinstance(model, str) and path.stem == model and not path.is_dir()
        self.path = (packs_directory / model if self.is_named else path).absolute()
        self.name = f"{adapter_name} {path.stem}"

    def get_files(self) -> list[Path]:
        """Return the graphs, their separate weight files and the manifests."""
        paths = [path for path in self._onnx_files if b"location" in path.read_bytes()]
        data_files = [file for path in paths for file in read_graph(path).data_files]
        return [*self._onnx_files, *data_files, *self._find_manifests()]

    def find_models(self, task: Task) -> list[PackModel]:
        """Return the models for `task`: those that a manifest names, or else by their shapes."""
        onnx_files = self._onnx_files  # downloads the manifests too
        if manifests := self._read_manifests():
            models = [
                _to_pack_model(directory, tasks[task], task)
                for directory, tasks in manifests.items()
                if task in tasks
            ]
            return [model for model in models if _is_compatible(model.graph, task)]
        graphs = [graph for graph in map(read_graph, onnx_files) if _is_compatible(graph, task)]
        if task == "recognition" and len(onnx_files) > 1:
            graphs = [graph for graph in graphs if not _is_auxiliary(graph)]
        return list(map(PackModel, graphs))

    def get_model(self, task: Task) -> PackModel:
        """Return the only model for `task`."""
        models = self.find_models(task)
        if len(models) > 1:
            raise LeakageError(
                f"{self.name} contains {len(models)} {task} models. Pass the path of the .onnx "
                "file that you deploy.",
                ", ".join(str(model.graph.path) for model in models[:5]),
            )
        if not models:
            message = f"{self.name} contains no {task} model. {FORMAT_HINTS[task]}"
            raise LeakageError(message, str(self.path))
        (model,) = models
        if model.sha256:
            with model.graph.path.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            if checksum != model.sha256:
                raise LeakageError(
                    f"the {task} model of {self.name} does not match the SHA-256 checksum in its "
                    "manifest.json. One of the two has changed.",
                    f"{model.graph.path} has {checksum}",
                )
        return model

    @cached_property
    def _onnx_files(self) -> list[Path]:
        if self.is_named and not self.path.exists():
            self._download_pack()
        paths = [self.path] if self.path.is_file() else sorted(self.path.rglob("*.onnx"))
        paths = [path for path in paths if not path.name.startswith("._")]  # macOS metadata
        if not paths:
            hint = "Check the path."
            if self.is_named and not any(self.path.iterdir()):
                hint = "The pack is empty: delete its directory, and it will be downloaded."
            raise LeakageError(f"there is no .onnx file for {self.name}. {hint}", str(self.path))
        return paths

    def _find_manifests(self) -> list[Path]:
        """Return the pack's manifests. Some archives unpack into a subdirectory."""
        return sorted(self.path.rglob("manifest.json"))

    def _read_manifests(self) -> dict[Path, dict[str, Any]]:
        """Return the tasks of each manifest by its directory. One at the top hides the others."""
        manifests = {}
        for path in self._find_manifests():
            try:
                document = msgspec.json.decode(path.read_bytes(), type=dict)
            except msgspec.DecodeError:  # insightface ignores it too
                continue
            if document.get("manifest_version") == MANIFEST_VERSION:
                manifests[path.parent] = document["tasks"]
        return {self.path: manifests[self.path]} if self.path in manifests else manifests

    def _download_pack(self) -> None:
        import_insightface(f"downloading {self.name}")
        from insightface.utils.storage import download

        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # insightface treats any existing directory as a complete download, so rename it last.
            with tempfile.TemporaryDirectory(dir=self.path.parent) as staging:
                download_pack = partial(download, "models", self.path.name, root=staging)
                # Its RuntimeError stands for any HTTP status.
                Path(retry_download(download_pack, retry_on=(RuntimeError,))).rename(self.path)
        except Exception as error:  # RuntimeError, or from requests or zipfile
            if self.path.exists():  # another worker's download finished first
                return
            raise LeakageError(
                f"{self.name} could not be downloaded from insightface's GitHub releases. Check "
                "its name and the network, or pass the path of an .onnx file.",
                format_exception(error),
            ) from None


def import_insightface(feature: str) -> None:
    """Import insightface, or raise an error that names what `feature` lacks."""
    require_extra("arcface", feature, "insightface")
    import_opencv()
    import_module("insightface")


def _to_pack_model(directory: Path, task_entry: Any, task: Task) -> PackModel:
    entry, scaling = msgspec.convert(task_entry, ManifestEntry), DEFAULT_SCALINGS[task]
    if isinstance(entry.preprocessing, ManifestScaling):
        scaling = entry.preprocessing.mean, entry.preprocessing.std
    elif entry.preprocessing:
        scaling = 0.0, 1.0
    return PackModel(read_graph(directory / entry.file), scaling, entry.input_size, entry.sha256)


def _is_compatible(graph: Graph, task: Task) -> bool:
    layout = parse_image_input(graph)
    if not layout or layout.is_channels_last or layout.channel_count != 3:
        return False
    return len(graph.outputs) in (SCRFD_OUTPUT_COUNTS if task == "detection" else (1,))


def _is_auxiliary(graph: Graph) -> bool:
    """Return whether a graph with one output is a landmark, attribute or other model."""
    size = tuple(side or TEMPLATE_SIDE for side in graph.inputs[0].shape[2:])
    outputs_vector = sum(length != 1 for length in graph.outputs[0].shape[1:]) <= 1
    return not outputs_vector or size in AUXILIARY_INPUT_SIZES or min(size) < MIN_RECOGNITION_SIDE
