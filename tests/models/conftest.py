import pytest
from tiny_models import CPU_FLOAT32, save_vit

from pytest_leakage.models.devices import DeviceRequest, use_device


@pytest.fixture
def cpu_float32():
    with use_device(DeviceRequest(**CPU_FLOAT32)):
        yield


@pytest.fixture
def tf32_enabled():
    """As training code does for matrix products. cuDNN's convolutions use TF32 by default."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vit")
    return directory, *save_vit(directory)
