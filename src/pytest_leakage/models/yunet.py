"""The YuNet face detector of OpenCV."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.data.images import Face
from pytest_leakage.errors import LeakageError
from pytest_leakage.models.base import Adapter
from pytest_leakage.models.devices import DeviceRequest, ResolvedDevice
from pytest_leakage.models.onnx_graph import read_graph
from pytest_leakage.models.opencv_detection import (
    import_opencv,
    resize_to_fit,
    select_largest_face,
    to_bgr_array,
    validate_threshold,
)
from pytest_leakage.utils.validation import validate_integer

OUTPUT_NAMES = {f"{x}_{stride}" for x in ("cls", "obj", "bbox", "kps") for stride in (8, 16, 32)}
MAX_FACE_SIDE = 450  # for a larger face, the network may return a box on part of it, or none
LARGE_FACE_SEARCH_SIDE = 224  # at 320, a face that fills the image is still missed at times
MIN_IOU = 0.7  # with the large face's box, for the first search to have found the whole face


class YuNet(Adapter):
    """A detector that returns the largest face that `cv2.FaceDetectorYN` finds, on the CPU.

    Args:
        path: The `.onnx` file, in the format of face_detection_yunet_2023mar.onnx.
        threshold: The minimum score of a face, which OpenCV calls `score_threshold`.
        max_side: An image with a longer side is downscaled to this length for detection.
    """

    extra = "yunet"
    modules = ("cv2",)
    distributions = (
        *("opencv-python", "opencv-python-headless"),
        *("opencv-contrib-python", "opencv-contrib-python-headless"),
    )

    def __init__(
        self, path: str | os.PathLike[str], *, threshold: float = 0.6, max_side: int = 1024
    ) -> None:
        self._path = Path(path).expanduser().absolute()
        self.name = f"YuNet {self._path.stem}"
        self.threshold = validate_threshold("YuNet's threshold", threshold)
        self.max_side = validate_integer("YuNet's max_side", max_side, 32)

    def get_settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold, "max_side": self.max_side}

    def get_weight_files(self) -> list[Path]:
        graph = read_graph(self._path)
        if not {output.name for output in graph.outputs} >= OUTPUT_NAMES:
            raise LeakageError(
                f"{self.name} lacks the outputs that cv2.FaceDetectorYN reads, such as cls_8 and "
                "kps_32. Use face_detection_yunet_2023mar.onnx or a later export. For SCRFD, use "
                "scrfd:<file>."
            )
        return [self._path, *graph.data_files]

    def resolve_device(self, request: DeviceRequest) -> ResolvedDevice:
        return ResolvedDevice("cpu", "float32")  # OpenCV's wheels are built without CUDA

    def _load_model(self, device: ResolvedDevice) -> Any:
        path, size = str(self.get_weight_files()[0]), (LARGE_FACE_SEARCH_SIDE,) * 2
        return import_opencv().FaceDetectorYN.create(path, "", size, self.threshold)

    def _run_model(self, model: Any, images: list[Image.Image], device: ResolvedDevice) -> Any:
        return [self._detect_face(model, image) for image in images]

    def _detect_face(self, model: Any, image: Image.Image) -> Face | None:
        searched, scale = resize_to_fit(image, min(self.max_side, max(image.size)))
        face = select_largest_face(_detect_faces(model, searched) * scale, image.size)
        if max(searched.size) <= MAX_FACE_SIDE:
            return face
        thumbnail, thumbnail_scale = resize_to_fit(searched, LARGE_FACE_SEARCH_SIDE)
        points = _detect_faces(model, thumbnail) * thumbnail_scale
        large_points = points[(points[:, 1] - points[:, 0]).max(axis=1) > MAX_FACE_SIDE]
        large_face = select_largest_face(large_points * scale, image.size)
        if face and large_face and _compute_iou(face, large_face) >= MIN_IOU:
            return face
        return large_face or face


def _compute_iou(first: Face, second: Face) -> float:
    """Return the area of the intersection of two boxes, divided by that of their union."""
    starts, ends = np.reshape([first.box, second.box], (2, 2, 2)).swapaxes(0, 1)
    intersection = (ends.min(axis=0) - starts.max(axis=0)).clip(min=0).prod()
    return float(intersection / ((ends - starts).prod(axis=1).sum() - intersection))


def _detect_faces(model: Any, image: Image.Image) -> np.ndarray:
    """Return the points that `select_largest_face` takes."""
    model.setInputSize(image.size)
    _, rows = model.detect(to_bgr_array(image))  # left, top, width, height, landmarks, score
    points = np.empty((0, 7, 2)) if rows is None else rows[:, :14].reshape(-1, 7, 2)
    points[:, 1] += points[:, 0]
    return points
