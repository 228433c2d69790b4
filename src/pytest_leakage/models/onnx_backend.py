"""Run ONNX graphs in onnxruntime, on the device and at the precision that the results report."""

import re
from abc import abstractmethod
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pytest_leakage.errors import LeakageError
from pytest_leakage.models.base import Adapter
from pytest_leakage.models.devices import DeviceRequest, ResolvedDevice, select_device
from pytest_leakage.models.onnx_graph import Graph

PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "mps": "CoreMLExecutionProvider",
}
PROVIDER_OPTIONS = {
    "cpu": {},
    # TF32 keeps 10 bits of the mantissa. The default search benchmarks every new batch size.
    "cuda": {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"},
    # The default format may compute a float32 graph in float16.
    "mps": {"ModelFormat": "MLProgram"},
}
COMPUTE_OPERATION = re.compile("Conv|Gemm|MatMul|Attention")  # also fused and quantized ones
# The graph `y = Conv(x, w)` with the 1 x 1 kernel w = 2. The CUDA provider starts without cuDNN,
# and only a convolution shows that it is missing.
PROBE_MODEL = bytes.fromhex(
    "08083a690a110a01780a01771201792204436f6e763a00120570726f62652a130801080108010801100122040000"
    "00404201775a1b0a017812160a14080112100a0208010a0208010a0208040a020804621b0a017912160a14080112"
    "100a0208010a0208010a0208040a02080442040a001011"
)


class OnnxAdapter(Adapter):
    """An adapter whose model is one ONNX graph."""

    modules: ClassVar[tuple[str, ...]] = ("onnxruntime",)
    distributions: ClassVar[tuple[str, ...]] = ("onnxruntime", "onnxruntime-gpu")

    @property
    @abstractmethod
    def _graph(self) -> Graph:
        """The graph that `_load_model` loads."""

    def resolve_device(self, request: DeviceRequest) -> ResolvedDevice:
        """Return a GPU only if it runs most of the graph. Core ML is used only if requested."""
        library, hint = "onnxruntime", "Replace onnxruntime with onnxruntime-gpu, and install cuDNN"
        name = select_device(request, library, _is_gpu_usable, hint, auto_kinds=["cuda"])
        if name != "cpu":
            hint = f"It assigns most operations of {self.name} to the CPU: export the model again"
            is_assigned = partial(_is_graph_assigned, self._graph.path)
            with self._wrap_load_errors():
                name = select_device(request, library, is_assigned, hint, auto_kinds=["cuda"])
        thread_count = request.thread_count if name == "cpu" else None
        return ResolvedDevice(name, self._graph.precision, thread_count)


class CheckedSession:
    """An `InferenceSession` that raises if a float16 graph overflows. Errors use `model_name`."""

    def __init__(self, graph: Graph, device: ResolvedDevice, model_name: str) -> None:
        self._session = _create_session(graph.path, device)
        self._precision, self._model_name = graph.precision, model_name
        if not _uses_provider(self._session, device):
            raise LeakageError(f"onnxruntime fell back from the device {device.name} to the CPU.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(self, output_names: list[str], inputs: dict[str, Any]) -> Any:
        outputs = self._session.run(output_names, inputs)
        if self._precision == "float16" and not all(np.isfinite(x).all() for x in outputs):
            raise LeakageError(
                f"{self._model_name} returned NaN or infinity. Its graph computes in float16, "
                "which overflows above 65,504, and --leakage-precision does not apply to an ONNX "
                "graph. Check the scaling of its pixels, or export the model in float32."
            )
        return outputs


def _create_session(model: Path | bytes, device: ResolvedDevice) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # many exports declare an output batch of 1, and warn per call
    options.intra_op_num_threads = device.thread_count or 0
    # Spinning threads would compete with the detector for the cores between batches.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider_options = PROVIDER_OPTIONS[device.kind]
    if device.kind == "cuda":
        provider_options = provider_options | {"device_id": device.name.partition(":")[2]}
    providers = [(PROVIDERS[device.kind], provider_options)]
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


def _uses_provider(session: Any, device: ResolvedDevice) -> bool:
    """Return whether the provider of `device` runs most convolutions and matrix products.

    `get_providers` also lists one that was assigned no node. Shape operations run on the CPU under
    every provider, so other nodes count only in a graph that has nothing else.
    """
    assignments = [
        (node.op_type, subgraph.ep_name == PROVIDERS[device.kind])
        for subgraph in session.get_provider_graph_assignment_info()
        for node in subgraph.get_nodes()
    ]
    compute_nodes = [row for row in assignments if COMPUTE_OPERATION.search(row[0])]
    is_assigned = [is_on_device for _, is_on_device in compute_nodes or assignments]
    return device.kind == "cpu" or 2 * sum(is_assigned) > len(is_assigned)


@cache
def _is_graph_assigned(path: Path, device_name: str) -> bool:
    device = ResolvedDevice(device_name, "float32")
    return _uses_provider(_create_session(path, device), device)


@cache
def _is_gpu_usable(device_name: str) -> bool:
    """Run `PROBE_MODEL`, because onnxruntime also lists providers that it cannot start."""
    import onnxruntime

    device = ResolvedDevice(device_name, "float32")
    if PROVIDERS[device.kind] not in onnxruntime.get_available_providers():
        return False
    if device.kind == "cuda":
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN in NVIDIA's wheels
    try:
        session = _create_session(PROBE_MODEL, device)
        session.run(None, {"x": np.ones((1, 1, 4, 4), np.float32)})
    except Exception:  # onnxruntime's exception types have no common base class
        return False
    return _uses_provider(session, device)
