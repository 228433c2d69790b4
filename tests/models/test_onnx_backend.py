"""Providers, float16 overflow and out-of-memory errors. A fake session stands in for a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from pytest_leakage import LeakageError
from pytest_leakage.models import ONNX, SCRFD, onnx_backend
from pytest_leakage.models.devices import DeviceRequest

onnxruntime = pytest.importorskip("onnxruntime")
onnx_models = pytest.importorskip("onnx_models")

IMAGES = [Image.new("RGB", (8, 8), (value, 0, 0)) for value in range(0, 250, 25)]
CPU, CUDA, CORE_ML = onnx_backend.PROVIDERS.values()


@pytest.fixture
def model(tmp_path):
    source = """(float[N, 3, 8, 8] x) => (float[N, 64] y) {
        features = Conv (x, w) rows = Flatten (features) negated = Neg (rows) y = Abs (negated)
    }"""
    weights = np.ones((1, 3, 1, 1), np.float32)
    return ONNX(onnx_models.save_model(tmp_path / "model.onnx", source, w=weights), mean=0, std=1)


@pytest.fixture
def available_gpu(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CORE_ML, CPU])
    monkeypatch.setattr("pytest_leakage.models.devices.may_have_gpu", lambda: True)
    onnx_backend._is_gpu_usable.cache_clear()
    yield
    onnx_backend._is_gpu_usable.cache_clear()


@pytest.fixture
def gpu(available_gpu, monkeypatch):
    """The state of a fake GPU, whose sessions compute on the CPU."""
    state = SimpleNamespace(
        providers=[], batch_sizes=[], cpu_operations=(), get_error=lambda _: None
    )

    class FakeSession(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **kwargs):
            super().__init__(model, options, [CPU], **kwargs)
            state.providers += providers
            self.provider, self.is_probe = providers[0][0], isinstance(model, bytes)

        def get_provider_graph_assignment_info(self):
            cpu_operations = () if self.is_probe else state.cpu_operations
            return [
                SimpleNamespace(
                    ep_name=CPU if node.op_type in cpu_operations else self.provider,
                    get_nodes=[node].copy,
                )
                for subgraph in super().get_provider_graph_assignment_info()
                for node in subgraph.get_nodes()
            ]

        def run(self, output_names, inputs):
            state.batch_sizes.append(len(inputs["x"]))
            if self.provider != CPU and (message := state.get_error(len(inputs["x"]))):
                raise RuntimeError(message)
            return super().run(output_names, inputs)

    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeSession)
    return state


def test_probe_model_is_a_convolution():
    session = onnxruntime.InferenceSession(onnx_backend.PROBE_MODEL, providers=[CPU])
    assert (session.run(None, {"x": np.ones((1, 1, 4, 4), np.float32)})[0] == 2).all()
    (node,) = onnx_models.onnx.load_from_string(onnx_backend.PROBE_MODEL).graph.node
    assert node.op_type == "Conv"


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(onnxruntime.get_device() != "CPU", reason="needs a CPU-only onnxruntime")
def test_listed_provider_that_does_not_start_is_not_reported(available_gpu, model):
    assert model.resolve_device(DeviceRequest()).name == "cpu"
    with pytest.raises(LeakageError, match="onnxruntime-gpu"):
        model.resolve_device(DeviceRequest("cuda"))


def test_cuda_sessions_disable_tf32_on_the_requested_gpu(gpu, model):
    model.process_images(IMAGES, DeviceRequest("cuda:1"))
    assert model.get_info(DeviceRequest("cuda:1")).device == "cuda:1"
    settings = {(name, x["use_tf32"], x["device_id"]) for name, x in gpu.providers}
    assert settings == {(CUDA, "0", "1")}


def test_gpu_without_cudnn_is_not_used(gpu, model):
    gpu.get_error = lambda batch_size: "cuDNN is unavailable"
    assert model.resolve_device(DeviceRequest()).name == "cpu"
    with pytest.raises(LeakageError, match="cuDNN"):
        model.resolve_device(DeviceRequest("cuda"))


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_provider_that_is_assigned_no_convolution_is_not_reported(gpu, model, device):
    gpu.cpu_operations = ("Conv",)
    assert model.get_info(DeviceRequest()).device == "cpu"
    with pytest.raises(LeakageError, match="assigns most operations of ONNX model to the CPU"):
        model.get_info(DeviceRequest(device))


def test_other_operations_may_run_on_the_cpu(gpu, model):
    gpu.cpu_operations = ("Flatten", "Neg", "Abs")
    assert model.get_info(DeviceRequest()).device == "cuda:0"


def test_scrfd_uses_cuda_but_not_core_ml(gpu, tmp_path):
    detector = SCRFD(onnx_models.save_scrfd(tmp_path / "detector.onnx"))
    names = [detector.resolve_device(DeviceRequest(device)).name for device in ("cuda", "mps")]
    assert names == ["cuda:0", "cpu"]


def test_batch_is_halved_only_after_an_out_of_memory_error(gpu, model):
    expected = model.process_images(IMAGES, DeviceRequest("cpu"))
    model.resolve_device(request := DeviceRequest("cuda"))
    gpu.batch_sizes.clear()
    message = "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer"
    gpu.get_error = lambda batch_size: batch_size > 3 and message
    assert np.array_equal(model.process_images(IMAGES, request), expected)
    assert gpu.batch_sizes == [10, 5, 2, 2, 2, 2, 2]
    gpu.get_error = lambda batch_size: batch_size > 1 and "invalid shape"
    with pytest.raises(RuntimeError, match="invalid shape"):
        model.process_images(IMAGES, request)


def test_overflow_in_a_float16_graph_is_an_error_that_names_float16(tmp_path):
    source = """(float[N, 3, 8, 8] x) => (float16[N, 3, 8, 8] y) {
        half = Cast <to = 10> (x) y = Mul (half, w)
    }"""
    path = onnx_models.save_model(tmp_path / "model.onnx", source, w=np.float16([1000]))
    assert ONNX(path, mean=0, std=255)(IMAGES).max() == pytest.approx(225_000 / 255, abs=1)
    with pytest.raises(LeakageError, match=r"computes in float16.*export the model in float32"):
        ONNX(path, mean=0, std=1)(IMAGES)
