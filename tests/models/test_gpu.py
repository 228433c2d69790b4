"""What only a CUDA GPU can show. `benchmarks/gpu.py` runs these tests too."""

import numpy as np
import pytest
from gate_helpers import create_engine
from tiny_models import CPU_FLOAT32, IMAGES, compute_cosines, save_overflowing_vit

from pytest_leakage import ProbeSet
from pytest_leakage.models import MTCNN, HuggingFace
from pytest_leakage.models.devices import DeviceRequest, track_overflows
from pytest_leakage.models.preprocessing import Preprocessor
from pytest_leakage.models.regions import pack_images

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("facenet_pytorch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_gpu_results_match_cpu_results(vit):
    drawn = ProbeSet.drawn_faces(per_group=8)
    images = [image.resize((100 + 7 * index, 150)) for index, image in enumerate(drawn.items)]
    cpu, gpu = (
        create_engine(**options).embed(ProbeSet(images, drawn.labels), HuggingFace(vit[0]), MTCNN())
        for options in (CPU_FLOAT32, {})
    )
    assert gpu.provenance.embedder.device == gpu.provenance.detector.device == "cuda:0"
    assert cpu.kept.any()
    assert np.array_equal(cpu.kept, gpu.kept)
    assert compute_cosines(cpu.vectors, gpu.vectors).min() > 0.999


def test_preprocessing_is_identical_to_the_cpu_and_reads_pinned_memory():
    preprocessor = Preprocessor((24, 24), (0,) * 3, (1,) * 3, 30, resample=3)
    regions = pack_images(IMAGES, "cuda:0")
    assert regions[0].buffer.host_tensor.is_pinned()
    cpu, gpu = (preprocessor.compute_inputs(regions, device) for device in ("cpu", "cuda:0"))
    assert torch.equal(cpu, gpu.cpu())


@pytest.mark.usefixtures("tf32_enabled")
def test_float32_is_not_tf32_even_if_the_user_enabled_that(vit):
    cpu, gpu = (
        HuggingFace(vit[0]).process_images(IMAGES, DeviceRequest(device, "float32"))
        for device in ("cpu", "cuda")
    )
    assert np.abs(cpu - gpu).max() < 2e-5  # TF32 gives about 1e-3
    assert torch.backends.cuda.matmul.allow_tf32


def test_float16_overflow_falls_back_to_float32(tmp_path):
    save_overflowing_vit(tmp_path)
    with track_overflows() as names:
        gpu = HuggingFace(tmp_path).process_images(IMAGES, DeviceRequest("cuda"))
    cpu = HuggingFace(tmp_path).process_images(IMAGES, DeviceRequest(**CPU_FLOAT32))
    assert names == {tmp_path.name}
    assert compute_cosines(cpu, gpu).min() > 0.999


def test_batches_are_halved_when_the_gpu_runs_out_of_memory():
    images, request = ProbeSet.drawn_faces(per_group=85).items, DeviceRequest("cuda")
    detector = MTCNN()
    expected = detector.process_images(images, request)
    torch.cuda.empty_cache()
    error_count = torch.cuda.memory_stats()["num_ooms"]
    limit = torch.cuda.memory_reserved() + 100e6
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        faces = detector.process_images(images, request)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > error_count
    boxes, expected_boxes = ([face.box for face in side if face] for side in (faces, expected))
    assert np.allclose(boxes, expected_boxes, atol=0.01)
