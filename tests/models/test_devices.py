"""The device and precision of the torch adapters."""

import numpy as np
import pytest
from tiny_models import IMAGES, compute_cosines

from pytest_leakage import LeakageError
from pytest_leakage.models import MTCNN, FaceNet, HuggingFace
from pytest_leakage.models.devices import DeviceRequest, cpu_has_bfloat16, use_device

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("facenet_pytorch")
pytestmark = pytest.mark.usefixtures("cpu_float32")


def test_bfloat16_vectors_are_close_to_float32(vit):
    float32_vectors = HuggingFace(vit[0])(IMAGES)
    with use_device(DeviceRequest("cpu", "bfloat16")):
        bfloat16_vectors = HuggingFace(vit[0])(IMAGES)
    assert not np.array_equal(float32_vectors, bfloat16_vectors)
    assert compute_cosines(float32_vectors, bfloat16_vectors).min() > 0.999


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("avx2 f16c", "float32"), ("avx2 avx512_bf16", "bfloat16"), ("amx_bf16", "bfloat16")],
)
def test_auto_precision_is_bfloat16_only_for_vit_with_cpu_support(
    vit, tmp_path, monkeypatch, flags, expected
):
    (tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
    monkeypatch.setattr(
        "pytest_leakage.models.torch_backend.cpu_has_bfloat16",
        lambda: cpu_has_bfloat16(tmp_path / "cpuinfo"),
    )
    models = HuggingFace(vit[0]), FaceNet(), MTCNN()
    precisions = [model.resolve_device(DeviceRequest("cpu")).precision for model in models]
    assert precisions == [expected, "float32", "float32"]


def test_auto_selects_a_gpu_and_an_unavailable_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr("pytest_leakage.models.torch_backend.count_cuda_devices", lambda: 2)
    monkeypatch.setattr("pytest_leakage.models.devices.may_have_gpu", lambda: True)
    device = FaceNet().resolve_device(DeviceRequest(default_gpu_index=1))
    assert (device.name, device.precision) == ("cuda:1", "float16")
    with pytest.raises(LeakageError, match="would run on the CPU"):
        FaceNet().resolve_device(DeviceRequest("cuda:2"))
