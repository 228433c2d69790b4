"""The FaceNet adapter, and the checkpoints that it reads."""

import inspect
import os
import pickle
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from tiny_models import (
    IMAGES,
)

from pytest_leakage import LeakageError
from pytest_leakage.models import FaceNet
from pytest_leakage.models.state_dicts import load_state_dict

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
facenet_pytorch = pytest.importorskip("facenet_pytorch")
pytestmark = pytest.mark.usefixtures("cpu_float32")

WEIGHT = torch.ones(2)


def test_facenet_matches_the_library(tmp_path):
    torch.manual_seed(0)
    model = facenet_pytorch.InceptionResnetV1(classify=True, num_classes=3)
    images = [image.resize((160, 160)) for image in IMAGES[:3]]
    batch = facenet_pytorch.fixed_image_standardization(
        torch.tensor(np.array(images)).permute(0, 3, 1, 2)
    )
    for layer in model.modules():
        layer.momentum = 1.0
    model(batch)  # gives the random network batch statistics, without which it ignores its input
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.eval().classify = False
    vectors = FaceNet(tmp_path / "weights.pt")(images)
    assert np.allclose(vectors, model(batch).detach(), atol=1e-3)
    assert vectors[0] @ vectors[1] < 0.99


def test_facenet_rejects_and_deletes_a_truncated_download(tmp_path, monkeypatch):
    def download_truncated_file(url, destination):
        assert destination.startswith(str(tmp_path / "checkpoints"))
        Path(destination).write_bytes(b"PK")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("torch.hub.download_url_to_file", download_truncated_file)
    with pytest.raises(LeakageError, match="could not be downloaded"):
        FaceNet()(IMAGES)
    assert not list((tmp_path / "checkpoints").iterdir())


def test_facenet_downloads_a_legacy_checkpoint_once(tmp_path, monkeypatch):
    state, urls = facenet_pytorch.InceptionResnetV1().state_dict(), []

    def download_checkpoint(url, destination):
        urls.append(url)
        torch.save(state, destination, _use_new_zipfile_serialization=False)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("torch.hub.download_url_to_file", download_checkpoint)
    assert FaceNet()(IMAGES[:1]).shape == FaceNet()(IMAGES[:1]).shape == (1, 512)
    (url,) = urls
    assert url in inspect.getsource(facenet_pytorch.models.inception_resnet_v1.load_weights)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [Path(url).name]


@pytest.mark.parametrize("is_zip", [False, True])
def test_checkpoint_loads_tensors_and_never_executes_code(tmp_path, is_zip):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    path, state = tmp_path / "weights.pt", torch.nn.BatchNorm1d(3).state_dict()
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(load_state_dict(path), state, rtol=0, atol=0)
    torch.save({"weight": CreatesDirectory()}, path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        load_state_dict(path)
    assert not (tmp_path / "executed").exists()


@pytest.fixture
def state(monkeypatch):
    """The weights of a small network that replaces InceptionResnetV1."""

    class InceptionResnetV1(torch.nn.Sequential):
        def __init__(self):
            layers = torch.nn.Conv2d(3, 4, 160), torch.nn.BatchNorm2d(4), torch.nn.Flatten()
            super().__init__(*layers)

    monkeypatch.setattr(facenet_pytorch, "InceptionResnetV1", InceptionResnetV1)
    return InceptionResnetV1().state_dict()


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: add_prefix("module.", state),
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {
            "state_dict": add_prefix("model._orig_mod.", state | {"loss.weight": WEIGHT})
        },
        lambda state: {"net": add_prefix("module.", state), "optimizer": {0: {"step": WEIGHT}}},
        lambda state: {"model": state, "ema": state},
        lambda state: {
            "model_state_dict": state,
            "arguments": Namespace(output=Path("runs")),
            "accuracy": np.float64(0.9),
            "history": np.zeros(2, np.float32),
        },
    ],
    ids=["parallel", "wrapper", "compiled", "optimizer", "equal copies", "metadata"],
)
def test_training_checkpoint_gives_the_vectors_of_its_state_dict(tmp_path, state, wrap, is_zip):
    torch.save(state, tmp_path / "plain.pt")
    torch.save(wrap(state), tmp_path / "wrapped.pt", _use_new_zipfile_serialization=is_zip)
    wrapped, plain = (FaceNet(tmp_path / name)(IMAGES) for name in ("wrapped.pt", "plain.pt"))
    assert np.array_equal(wrapped, plain)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda state: {"conv.weight": WEIGHT}, "lacks 6 of the 6 weights"),
        (lambda state: {"a": state, "b": {k: v + 1 for k, v in state.items()}}, "'a.' and 'b.'"),
        (lambda state: {"backbone": state, "projection": {"weight": WEIGHT}}, "projection.weight"),
        (lambda state: torch.nn.Linear(1, 1), "Save only the weights"),
        (lambda state: dict.fromkeys(state, WEIGHT), "size mismatch"),
    ],
)
def test_unusable_checkpoint_is_kept_and_its_error_is_short(tmp_path, state, wrap, message):
    torch.save(wrap(state), path := tmp_path / "weights.pt")
    with pytest.raises(LeakageError, match=message) as raised:
        FaceNet(path)(IMAGES)
    assert len(str(raised.value)) < 700
    assert "delete" not in str(raised.value)
    assert path.exists()


def test_complete_download_is_kept_although_it_cannot_be_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(
        "torch.hub.download_url_to_file", lambda url, path: torch.save(torch.nn.ReLU(), path)
    )
    with pytest.raises(LeakageError, match="could not be loaded"):
        FaceNet()(IMAGES)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
