"""Observe the array that a callable passes to its torch, onnxruntime or OpenCV DNN model."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from pytest_leakage.data.embeddings import to_float_array
from pytest_leakage.models.torch_backend import capture_first_layer_input
from pytest_leakage.utils.arrays import Floats

OBSERVABLE_LIBRARIES = ("torch", "onnxruntime", "cv2.dnn")


class ModelInput(NamedTuple):
    values: Floats
    device: str | None
    """The device of a torch tensor. None for other libraries."""


@contextmanager
def capture_model_input(scale: float = 1) -> Iterator[list[ModelInput]]:
    """Yield a list that receives the first input to a model of `OBSERVABLE_LIBRARIES`.

    Every floating-point input to that model is multiplied by `scale`.
    """
    with ExitStack() as stack:
        captured = stack.enter_context(
            capture_first_layer_input(
                lambda tensor: ModelInput(to_float_array(tensor), str(tensor.device)), scale
            )
        )
        if onnxruntime := sys.modules.get("onnxruntime"):
            stack.enter_context(
                _capture_session_input(onnxruntime.InferenceSession, captured, scale)
            )
        if dnn := sys.modules.get("cv2.dnn"):
            # The class is immutable in builds without Python's limited API, and absent in old ones.
            with suppress(TypeError, AttributeError):
                stack.enter_context(_capture_network_input(dnn.Net, captured, scale))
        yield captured


@contextmanager
def _capture_session_input(
    session_type: Any, captured: list[ModelInput], scale: float
) -> Iterator[None]:
    """Wrap `run`, since onnxruntime has no hooks. Of several inputs, the largest is the image."""
    from unittest.mock import patch

    original_run, first_sessions = session_type.run, []

    def run_session(
        session: Any, output_names: Any, input_feed: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        sizes = {name: x.size for name, x in input_feed.items() if isinstance(x, np.ndarray)}
        if sizes:
            pixels = input_feed[name := max(sizes, key=sizes.__getitem__)]
            if not captured:
                first_sessions.append(session)
                captured.append(ModelInput(to_float_array(pixels), None))
            if scale != 1 and session in first_sessions and pixels.dtype.kind == "f":
                input_feed = {**input_feed, name: pixels * scale}
        return original_run(session, output_names, input_feed, *args, **kwargs)

    with patch.object(session_type, "run", run_session):
        yield


@contextmanager
def _capture_network_input(
    network_type: Any, captured: list[ModelInput], scale: float
) -> Iterator[None]:
    """Wrap OpenCV's `setInput`, which multiplies `blob` by `scalefactor`."""
    from unittest.mock import patch

    original_set_input, first_networks = network_type.setInput, []

    def set_input(
        network: Any, blob: Any, name: str = "", scalefactor: float = 1, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(blob, np.ndarray) and not captured:
            captured.append(ModelInput(to_float_array(blob) * scalefactor, None))
            first_networks.append(network)
        scalefactor *= scale if network in first_networks else 1
        return original_set_input(network, blob, name, scalefactor, *args, **kwargs)

    with patch.object(network_type, "setInput", set_input):
        yield
