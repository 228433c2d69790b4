"""The checks of users' torch models."""

import numpy as np
import pytest
import toys
from gate_helpers import create_engine, evaluate_gate, get_check_statuses, get_failed_checks

from pytest_leakage import LeakageError, ProbeSet

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("facenet_pytorch")
pytestmark = pytest.mark.usefixtures("cpu_float32")


def to_tensor(images):
    pixels = np.array([image.resize((32, 32)) for image in images])
    return torch.tensor(pixels).permute(0, 3, 1, 2).float()


def normalize_imagenet(batch):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (batch - mean) / std


@pytest.mark.parametrize(
    ("preprocess", "status"),
    [
        (lambda x: x / 255, "passed"),
        (lambda x: x - 120, "passed"),
        (lambda x: normalize_imagenet(x / 255), "passed"),
        (lambda x: (x - x.mean((1, 2, 3), True)) / x.std((1, 2, 3), keepdim=True), "passed"),
        (lambda x: x / 255 / 255, "failed"),
        (lambda x: normalize_imagenet(x / 255 / 255), "failed"),
        (lambda x: normalize_imagenet(normalize_imagenet(x / 255)), "failed"),
        (normalize_imagenet, "failed"),
        (lambda x: ((x - 127.5) / 128 * 255).clamp(0, 255) / 255, "failed"),
    ],
)
@pytest.mark.parametrize("first_layer", ["convolution", "linear"])
def test_input_range_check_detects_incorrect_preprocessing(preprocess, status, first_layer):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 3, 1)] * (first_layer == "convolution")
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(3072, 8))
    embeddings = create_engine().embed(
        toys.generate_probe_set(6), lambda images: model(preprocess(to_tensor(images)))
    )
    assert get_check_statuses(embeddings)["input_range"] == status


def test_input_range_is_unchecked_for_non_pixel_features():
    head = torch.nn.Linear(768, 8)
    embeddings = create_engine().embed(
        toys.generate_probe_set(6),
        lambda x: head(torch.tensor([image.histogram() for image in x]) / 1e5),
    )
    assert get_check_statuses(embeddings)["input_range"] == "unchecked"


def test_prescaled_input_to_a_transformers_processor_is_invalid(vit):
    _, model, processor = vit

    def embed_images(images):
        inputs = processor(
            images=[np.asarray(image) / 255 for image in images], return_tensors="pt"
        )
        return model(**inputs).last_hidden_state[:, 0]

    check = evaluate_gate(create_engine().embed(toys.generate_probe_set(), embed_images), auc=0.99)
    assert check.verdict == "invalid"
    assert "scaled twice" in str(check)


def test_model_in_training_mode_fails_the_repeatability_check():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 8), torch.nn.Dropout(0.2))
    assert "repeatable" in get_failed_checks(
        create_engine().embed(toys.generate_probe_set(), lambda x: model(to_tensor(x) / 255))
    )


def test_cuda_request_is_an_error_if_a_callable_runs_on_the_cpu(vit, monkeypatch):
    monkeypatch.setattr("pytest_leakage.models.devices.may_have_gpu", lambda: True)
    with pytest.raises(LeakageError, match="runs its torch model on the CPU"):
        create_engine(device="cuda").embed(
            toys.generate_probe_set(4), lambda x: vit[1](to_tensor(x) / 255)[0][:, 0]
        )
    table, texts = torch.nn.Embedding(9, 4), ProbeSet(["a", "bb", "ccc"], {"g": list("xyx")})
    with pytest.raises(LeakageError, match="runs its torch model on the CPU"):
        create_engine(device="cuda").embed(texts, lambda x: table(torch.tensor(list(map(len, x)))))
