"""Count the torch operators of detection and preprocessing. Each is a kernel launch or a view."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_leakage.models import MTCNN
from pytest_leakage.models.devices import DeviceRequest, use_device
from pytest_leakage.models.preprocessing import Preprocessor
from pytest_leakage.models.regions import pack_images

VIT_PREPROCESSOR = Preprocessor((224, 224), (127.5,) * 3, (127.5,) * 3, (224, 224))


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **(kwargs or {}))


def count_operators(images):
    """Return the operator calls from `images` to ViT's input, on one thread."""
    detector, request = MTCNN(), DeviceRequest("cpu", thread_count=1)
    detector.load_model(request)
    with use_device(request), torch.inference_mode(), OperatorCounter() as counter:
        regions = pack_images(images, "cpu")
        faces = zip(detector(regions), regions, strict=True)
        crops = [face.crop_image(region) for face, region in faces if face]
        VIT_PREPROCESSOR.compute_inputs(crops, "cpu")
    return counter.count
