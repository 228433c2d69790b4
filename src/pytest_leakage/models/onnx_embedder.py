"""An embedder for any image model that is exported to ONNX."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from pytest_leakage.data.images import Face
from pytest_leakage.errors import LeakageError, UsageError, join_names
from pytest_leakage.models.alignment import TEMPLATE_SIDE, align_face
from pytest_leakage.models.batching import BatchSizer, run_in_batches
from pytest_leakage.models.devices import ResolvedDevice
from pytest_leakage.models.onnx_backend import CheckedSession, OnnxAdapter
from pytest_leakage.models.onnx_graph import Graph, Tensor, read_graph
from pytest_leakage.models.pixel_scaling import (
    IDENTITY_SCALING,
    SYMMETRIC_SCALING,
    Scaling,
    parse_scaling,
)
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.validation import validate_integer

MAX_BATCH_SIZES = {"cpu": 4, "cuda": 128, "mps": 16}
MAX_INPUT_SIDE = 4096


@dataclass(frozen=True)
class ImageInput:
    """The layout of a graph's image input. A length of 0 is dynamic."""

    name: str
    dtype: str
    batch_size: int
    channel_count: int
    size: tuple[int, int]
    is_channels_last: bool


def parse_image_input(graph: Graph) -> ImageInput | None:
    """Return None unless the only input is a batch of images with one or three channels."""
    if len(graph.inputs) != 1 or len(graph.inputs[0].shape) != 4:
        return None
    name, dtype, (batch_size, *axes) = graph.inputs[0]
    is_channels_last = axes[2] in (1, 3)
    channel_count, height, width = (axes[2], *axes[:2]) if is_channels_last else axes
    if not dtype or channel_count not in (0, 1, 3):
        return None
    return ImageInput(
        name, dtype, batch_size, channel_count or 3, (width, height), is_channels_last
    )


class ONNX(OnnxAdapter):
    """An embedder for an `.onnx` file whose only input is a batch of images, in either layout.

    Args:
        path: The `.onnx` file.
        mean: Subtracted from pixels of 0 to 255: one number, or three in `channel_order`.
        std: Divides the difference. Without both, pixels are scaled to -1 to 1, with a notice.
        channel_order: The order in which the model expects the channels.
        output: The name or index of the output that holds the vectors, if there are several.
        align: Whether to align faces on five landmarks. By default, if the input is 112 pixels
            high and 96 or 112 wide, as face recognition models' inputs are.
        size: The side, or the width and height, of the input if the graph does not fix them.
        normalize: Whether to scale vectors to length 1.
    """

    extra = "onnx"

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        channel_order: Literal["RGB", "BGR", "rgb", "bgr"] = "RGB",
        output: str | int | None = None,
        align: bool | None = None,
        size: int | tuple[int, int] | None = None,
        normalize: bool = False,
    ) -> None:
        if (mean is None) != (std is None):
            raise UsageError(f"ONNX needs both mean and std or neither, not {mean=} and {std=}.")
        if str(channel_order).upper() not in ("RGB", "BGR"):
            raise UsageError(f"ONNX's channel_order must be 'RGB' or 'BGR', not {channel_order!r}.")
        if align not in (None, True, False):
            raise UsageError(f"ONNX's align must be True, False or None, not {align!r}.")
        self._path = Path(path).expanduser().absolute()
        self.name = f"ONNX {self._path.stem}"
        self.scaling = None if mean is None else parse_scaling((mean, std), "ONNX's (mean, std)")
        self.channel_order, self.output = channel_order.upper(), output
        self.align, self.normalize = align, normalize
        self.size = None if size is None else _parse_size(size)

    @property
    def aligns_faces(self) -> bool:
        is_face_size = self._get_input_size() in ((96, 112), (112, 112))
        return is_face_size if self.align is None else bool(self.align)

    @property
    def input_side(self) -> int:
        return max(self._get_input_size())

    def get_settings(self) -> dict[str, Any]:
        mean, std = (np.array(values).tolist() for values in self._get_scaling())
        return {
            "mean": mean,
            "std": std,
            "channel_order": self.channel_order,
            "output": self._select_output().name,
            "align": self.aligns_faces,
            "size": list(self._get_input_size()),
            "normalize": self.normalize,
        }

    def get_weight_files(self) -> list[Path]:
        return [self._path, *self._graph.data_files]

    def get_notices(self, detector: Any, detector_name: str | None) -> list[str]:
        if self.scaling or self._input.dtype == "uint8":
            return []
        pixel_range = "0 to 255" if self._get_scaling() == IDENTITY_SCALING else "-1 to 1"
        return [
            f"{self.name} received {self.channel_order} pixels from {pixel_range}, because mean "
            "and std are not set. Other values than the model expects can lower the measured "
            "leakage. State them: ONNX(path, mean=..., std=..., channel_order=...)"
        ]

    def crop(self, image: Image.Image, face: Face) -> Image.Image:
        if self.aligns_faces and face.landmarks and len(face.landmarks) == 5:
            return align_face(image, face.landmarks, self._get_input_size())
        return face.crop_image(image)

    @cached_property
    def _graph(self) -> Graph:
        with self._wrap_load_errors():
            return read_graph(self._path)

    @cached_property
    def _input(self) -> ImageInput:
        if image_input := parse_image_input(self._graph):
            return image_input
        raise LeakageError(
            f"{self.name} must have one float or uint8 input of batch x channels x height x width, "
            f"or with channels last, but has {_describe_tensors(self._graph.inputs)}. For any "
            "other graph, use a callable as the embedder."
        )

    def _get_input_size(self) -> tuple[int, int]:
        fixed_width, fixed_height = self._input.size
        default_side = TEMPLATE_SIDE if self.align else 0
        width, height = self.size or (fixed_width or default_side, fixed_height or default_side)
        if not (width and height):
            raise UsageError(
                f"the graph of {self.name} does not fix its input size. Pass the size that the "
                "model was trained on, as in ONNX(path, size=224)."
            )
        if fixed_width not in (0, width) or fixed_height not in (0, height):
            raise UsageError(
                f"ONNX's size is {width} x {height}, but the input of {self.name} is "
                f"{_describe_tensors(self._graph.inputs)}. Omit size."
            )
        return width, height

    def _get_scaling(self) -> Scaling:
        """Return the stated scaling, or infer it if the graph's operations are consistent."""
        is_uint8 = self._input.dtype == "uint8"
        if scaling := self._get_stated_scaling():
            if is_uint8 and (np.any(scaling.mean) or np.max(scaling.std) != 1):
                raise UsageError(
                    f"{self.name} takes uint8 pixels, which cannot be scaled. Pass "
                    f"{self._format_scaling(0, 1)}."
                )
            if self._input.channel_count == 1 and np.broadcast(*scaling).size > 1:
                raise UsageError(f"{self.name} has one channel, so mean and std must be numbers.")
            return scaling
        if is_uint8:
            return IDENTITY_SCALING
        # insightface's rule for graphs converted from MXNet. Few exports keep these node names.
        names = [node.name for node in self._graph.nodes[:8]]
        has_scaling_nodes = all(
            any(name.startswith(prefixes) for name in names)
            for prefixes in (("Sub", "_minus"), ("Mul", "_mul"))
        )
        if has_scaling_nodes != self._graph.scales_input:
            raise LeakageError(
                f"{self.name}'s pixels would be scaled "
                f"{'not at all' if has_scaling_nodes else 'twice, since its graph scales them'}. "
                f"Pass {self._format_scaling(0, 1)} if it expects 0 to 255, "
                f"{self._format_scaling(0, 255)} for 0 to 1, or "
                f"{self._format_scaling(127.5, 127.5)} for -1 to 1."
            )
        return IDENTITY_SCALING if has_scaling_nodes else SYMMETRIC_SCALING

    def _get_stated_scaling(self) -> Scaling | None:
        return self.scaling

    def _format_scaling(self, mean: float, std: float) -> str:
        """Return the constructor's arguments for this scaling."""
        return f"({mean=}, {std=})"

    def _select_output(self) -> Tensor:
        outputs = self._graph.outputs
        if self.output is not None:
            matches = [x for index, x in enumerate(outputs) if self.output in (index, x.name)]
        else:  # one number per image, such as AdaFace's norm, is not an embedding
            matches = [x for x in outputs if len(outputs) == 1 or not _is_scalar_per_image(x)]
        if len(matches) != 1:
            raise UsageError(
                f"ONNX's output must be the name or index of the output of {self.name} that holds "
                f"the vectors, not {self.output!r}. Its outputs are {_describe_tensors(outputs)}."
            )
        return matches[0]

    def _load_model(self, device: ResolvedDevice) -> Any:
        scaling, output_name = self._get_scaling(), self._select_output().name
        session = CheckedSession(self._graph, device, self.name)
        embed_batch = partial(self._embed_batch, session, scaling, output_name)
        if fixed_size := self._input.batch_size:  # a smaller batch would be padded to it
            return embed_batch, BatchSizer(fixed_size, lambda error: False)
        # Dynamic quantization takes its range from the whole batch, so each image is run alone.
        if any(node.operation.startswith("DynamicQuantize") for node in self._graph.nodes):
            return embed_batch, BatchSizer(1)
        return embed_batch, BatchSizer(MAX_BATCH_SIZES[device.kind])

    def _run_model(self, model: Any, images: list[Image.Image], device: ResolvedDevice) -> Any:
        embed_batch, sizer = model
        vectors = np.concatenate(run_in_batches(embed_batch, images, sizer))
        if self.normalize:
            with np.errstate(invalid="ignore"):  # reported by the `finite` check
                vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def _embed_batch(
        self, session: Any, scaling: Scaling, output_name: str, images: Sequence[Image.Image]
    ) -> Floats:
        pixels = self._preprocess_batch(images, scaling)
        (outputs,) = session.run([output_name], {self._input.name: pixels})
        if len(pixels) > 1 and np.shape(outputs)[:1] != (len(pixels),):
            raise LeakageError(
                f"the output {output_name} of {self.name} has the shape {np.shape(outputs)} for "
                f"{len(pixels)} images. Export it with one row per image, or a batch size of 1."
            )
        return np.asarray(outputs, np.float32).reshape(len(pixels), -1)[: len(images)]

    def _preprocess_batch(self, images: Sequence[Image.Image], scaling: Scaling) -> np.ndarray:
        """Return the graph's input. The last image is repeated to fill a fixed batch size."""
        size, layout = self._get_input_size(), self._input
        if layout.channel_count == 1:
            images = [image.convert("L") for image in images]
        arrays = [np.asarray(image.resize(size, Image.Resampling.BILINEAR)) for image in images]
        arrays += arrays[-1:] * (layout.batch_size - len(arrays))
        pixels = np.stack(arrays).reshape(len(arrays), size[1], size[0], -1)
        if self.channel_order == "BGR":
            pixels = pixels[..., ::-1]
        mean, std = (np.array(values, np.float32, ndmin=1) for values in scaling)
        if not layout.is_channels_last:
            pixels, mean, std = (
                pixels.transpose(0, 3, 1, 2),
                mean[:, None, None],
                std[:, None, None],
            )
        values = np.subtract(pixels, mean, order="C")
        values /= std
        return np.asarray(values, layout.dtype)


def _parse_size(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    width, height = (validate_integer("ONNX's size", side, 4, MAX_INPUT_SIDE) for side in sides)
    return width, height


def _is_scalar_per_image(tensor: Tensor) -> bool:
    return bool(tensor.shape) and all(length == 1 for length in tensor.shape[1:])


def _describe_tensors(tensors: Sequence[Tensor]) -> str:
    shapes = [" x ".join(str(length or "?") for length in tensor.shape) for tensor in tensors]
    return join_names([f"{x.name} [{shape}]" for x, shape in zip(tensors, shapes, strict=True)])
