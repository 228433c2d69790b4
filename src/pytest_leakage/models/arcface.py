"""An embedder for insightface's ArcFace packs and for compatible ONNX files."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_leakage.errors import LeakageError
from pytest_leakage.models.insightface_pack import Pack, PackModel
from pytest_leakage.models.onnx_embedder import ONNX
from pytest_leakage.models.onnx_graph import Graph
from pytest_leakage.models.pixel_scaling import Scaling, parse_scaling
from pytest_leakage.models.scrfd import SCRFD
from pytest_leakage.utils.files import hash_file


class ArcFace(ONNX):
    """An embedder that aligns faces on five landmarks, or resizes the box if there are none.

    insightface's packs are for non-commercial research only.

    Args:
        model: The name or directory of an insightface pack, or the path of one `.onnx` file.
        normalize: Whether to scale vectors to length 1.
        scaling: The (mean, std) applied to pixels from 0 to 255. By default, insightface's.
        root: The directory under which packs are downloaded.
    """

    extra = "arcface"

    def __init__(
        self,
        model: str | os.PathLike[str] = "buffalo_l",
        *,
        normalize: bool = False,
        scaling: tuple[float, float] | None = None,
        root: str | os.PathLike[str] = "~/.insightface",
    ) -> None:
        self._pack = Pack(model, root, "ArcFace")
        super().__init__(self._pack.path, align=True, normalize=normalize)
        self.name = self._pack.name
        self.scaling = None if scaling is None else parse_scaling(scaling, "ArcFace's scaling")

    def get_settings(self) -> dict[str, Any]:
        return {
            "alignment": "five landmarks, else the box",
            "normalize": self.normalize,
            "scaling": list(self.scaling) if self.scaling else "insightface's",
        }

    def get_weight_files(self) -> list[Path]:
        return self._pack.get_files()

    def get_notices(self, detector: Any, detector_name: str | None) -> list[str]:
        """Return a notice if the pack contains a detector, and `detector` is not that one."""
        hashes = set()
        with suppress(LeakageError), self._wrap_load_errors():  # it may be absent or unreadable
            hashes = {hash_file(model.graph.path) for model in self._pack.find_models("detection")}
        if not hashes or (isinstance(detector, SCRFD) and detector.hash_graph() in hashes):
            return []
        cause = f"the detector is {detector_name}" if detector_name else "no detector is set"
        setting = self._pack.path.name if self._pack.is_named else "<the pack's directory>"
        return [
            f"the pack of {self.name} has its own detector, but {cause}. Keep rates, alignment and "
            "vectors can differ from those of insightface's FaceAnalysis. To measure the whole "
            f"pack, set leakage_detector = scrfd:{setting}"
        ]

    @cached_property
    def _pack_model(self) -> PackModel:
        with self._wrap_load_errors():
            return self._pack.get_model("recognition")

    @cached_property
    def _graph(self) -> Graph:
        return self._pack_model.graph

    def _get_input_size(self) -> tuple[int, int]:
        (width, height), default_size = self._input.size, self._pack_model.default_size
        return width or default_size[0], height or default_size[1]

    def _get_stated_scaling(self) -> Scaling | None:
        if self.scaling or not self._pack_model.scaling:
            return self.scaling
        source = f"the preprocessing in the manifest of {self.name}"
        return parse_scaling(self._pack_model.scaling, source)

    def _format_scaling(self, mean: float, std: float) -> str:
        return f"scaling=({mean}, {std})"
