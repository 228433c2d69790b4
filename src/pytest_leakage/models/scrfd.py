"""The SCRFD face detector of insightface's packs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.data.images import Face
from pytest_leakage.errors import UsageError
from pytest_leakage.models.devices import DeviceRequest, ResolvedDevice
from pytest_leakage.models.insightface_pack import (
    DEFAULT_SCALINGS,
    Pack,
    PackModel,
    import_insightface,
)
from pytest_leakage.models.onnx_backend import CheckedSession, OnnxAdapter
from pytest_leakage.models.onnx_graph import Graph
from pytest_leakage.models.opencv_detection import (
    resize_to_fit,
    select_largest_face,
    to_bgr_array,
    validate_threshold,
)
from pytest_leakage.models.pixel_scaling import parse_scaling
from pytest_leakage.utils.files import hash_file
from pytest_leakage.utils.validation import validate_integer

MAX_STRIDE = 32
MAX_INPUT_SIDE = 4096


class SCRFD(OnnxAdapter):
    """A detector that returns the largest face that insightface finds, with five landmarks.

    insightface's packs are for non-commercial research only.

    Args:
        model: The name or directory of an insightface pack, or the path of one `.onnx` file.
        threshold: The minimum score of a face, which insightface calls `det_thresh`.
        input_sizes: The sides of the squares at which an image is searched: its `det_size`. A
            graph with a fixed input is searched at that size, and at each smaller one by padding.
        root: The directory under which packs are downloaded.
    """

    extra = "arcface"
    modules = ("insightface", "onnxruntime")
    distributions = (
        *OnnxAdapter.distributions,
        *("insightface", "opencv-python", "opencv-python-headless"),
    )

    def __init__(
        self,
        model: str | os.PathLike[str] = "buffalo_l",
        *,
        threshold: float = 0.5,
        input_sizes: int | Sequence[int] = (128, 640),
        root: str | os.PathLike[str] = "~/.insightface",
    ) -> None:
        self._pack = Pack(model, root, "SCRFD")
        self.name = self._pack.name
        self.threshold = validate_threshold("SCRFD's threshold", threshold)
        sides = {
            validate_integer("each of SCRFD's input_sizes", side, MAX_STRIDE, MAX_INPUT_SIDE)
            for side in (input_sizes if isinstance(input_sizes, Sequence) else [input_sizes])
        }
        if not sides or any(side % MAX_STRIDE for side in sides):
            raise UsageError(
                f"SCRFD's input_sizes must be multiples of {MAX_STRIDE}, not {input_sizes!r}."
            )
        self.input_sizes = sorted(sides)

    def get_settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold, "input_sizes": list(self.input_sizes)}

    def get_weight_files(self) -> list[Path]:
        return self._pack.get_files()

    def hash_graph(self) -> str:
        """Return the content hash of the detector's `.onnx` file."""
        return hash_file(self._graph.path)

    def resolve_device(self, request: DeviceRequest) -> ResolvedDevice:
        # According to insightface, Core ML can terminate the process on a dynamic input size.
        is_core_ml = request.kind == "mps"
        return super().resolve_device(replace(request, device="cpu") if is_core_ml else request)

    @cached_property
    def _pack_model(self) -> PackModel:
        with self._wrap_load_errors():
            return self._pack.get_model("detection")

    @property
    def _graph(self) -> Graph:
        return self._pack_model.graph

    def _load_model(self, device: ResolvedDevice) -> Any:
        import_insightface("SCRFD")
        from insightface import model_zoo

        # Without `model_file`, insightface creates no sessions of its own, with other options.
        model = model_zoo.SCRFD(session=CheckedSession(self._graph, device, self.name))
        model.det_thresh, model.input_dtype = self.threshold, self._graph.inputs[0].dtype
        model.input_mean, model.input_std = parse_scaling(
            self._pack_model.scaling or DEFAULT_SCALINGS["detection"],
            f"the preprocessing in the manifest of {self.name}",
        )
        return model

    def _run_model(self, model: Any, images: list[Image.Image], device: ResolvedDevice) -> Any:
        return [self._detect_face(model, image) for image in images]

    def _detect_face(self, model: Any, image: Image.Image) -> Face | None:
        if not (fixed_size := model.static_input_size):
            points, _ = _detect_faces(model, image, [(side, side) for side in self.input_sizes])
            return select_largest_face(points, image.size)
        points, scores = _detect_faces(model, image, [fixed_size])
        # insightface enlarges a tight crop to a fixed input, where the face is too large to detect.
        for side in [side for side in reversed(self.input_sizes) if side < min(fixed_size)]:
            resized, scale = resize_to_fit(image, side)
            padded = resized.crop((0, 0, fixed_size[0], fixed_size[1]))
            new_points, new_scores = _detect_faces(model, padded, [fixed_size])
            points = np.concatenate([points, new_points * scale])
            # Of two boxes on one face, suppression then keeps the earlier one: insightface's.
            scores = np.concatenate([scores + 1, new_scores])
        kept = model.nms(np.column_stack([points[:, :2].reshape(-1, 4), scores]))
        return select_largest_face(points[kept], image.size)


def _detect_faces(
    model: Any, image: Image.Image, sizes: list[tuple[int, int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points that `select_largest_face` takes, and the scores."""
    # insightface raises if the shorter side is resized to 0 pixels.
    sizes = [size for size in sizes if min(size) * min(image.size) > max(image.size)]
    if not sizes:
        return np.empty((0, 7 if model.use_kps else 2, 2)), np.empty(0)
    boxes, landmarks = model.detect(to_bgr_array(image), sizes)
    corners = boxes[:, :4].reshape(-1, 2, 2)
    return corners if landmarks is None else np.hstack([corners, landmarks]), boxes[:, 4]
