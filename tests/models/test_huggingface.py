"""The HuggingFace adapter, on small random checkpoints."""

import shutil

import numpy as np
import pytest
import toys
from gate_helpers import create_engine
from tiny_models import IMAGES, TINY_CONFIG, TINY_VISION_CONFIG, save_vit

from pytest_leakage import LeakageError
from pytest_leakage.models import HuggingFace
from pytest_leakage.pipeline.cache import Store

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("facenet_pytorch")
pytestmark = pytest.mark.usefixtures("cpu_float32")

TWO_TOWERS = {"text_config": TINY_CONFIG, "vision_config": TINY_VISION_CONFIG}
PROJECTED = {**TINY_VISION_CONFIG, "projection_dim": 12}


def test_pooling_and_normalization_match_the_library(vit):
    directory, model, processor = vit
    hidden = model(**processor(images=IMAGES, return_tensors="pt")).last_hidden_state.detach()
    default = HuggingFace(directory)
    assert default.get_settings() == {"pooling": "cls", "normalize": False, "crop_size": None}
    assert np.allclose(default(IMAGES), hidden[:, 0], atol=1e-5)
    assert np.allclose(
        HuggingFace(directory, pooling="mean", normalize=True)(IMAGES),
        torch.nn.functional.normalize(hidden.mean(1)),
        atol=1e-5,
    )


def test_clip_returns_its_image_features(tmp_path):
    config = transformers.CLIPConfig(
        text_config=TINY_CONFIG, vision_config=TINY_VISION_CONFIG, projection_dim=12
    )
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    transformers.CLIPImageProcessorPil(size=32, crop_size=32).save_pretrained(tmp_path)
    assert HuggingFace(tmp_path)(IMAGES).shape == (6, 12)


def test_mae_is_deterministic_and_ignores_return_dict_false(vit, tmp_path):
    model = transformers.ViTMAEModel(
        transformers.ViTMAEConfig(**TINY_VISION_CONFIG, return_dict=False)
    )
    model.save_pretrained(tmp_path)
    vit[2].save_pretrained(tmp_path)
    adapter = HuggingFace(tmp_path)
    assert np.array_equal(adapter(IMAGES), adapter(IMAGES))


def test_mean_pooling_of_channels_last_features_averages_positions(tmp_path):
    pytest.importorskip("timm")
    shape = {"img_size": 32, "embed_dim": 12, "depths": [1], "num_heads": [1], "window_size": 4}
    config = transformers.TimmWrapperConfig(
        architecture="swin_tiny_patch4_window7_224",
        model_args=shape,
        pretrained_cfg={"input_size": [3, 32, 32]},
    )
    transformers.TimmWrapperModel(config).save_pretrained(tmp_path)
    mean = HuggingFace(tmp_path, pooling="mean")(IMAGES)
    assert mean.shape == (6, 12)
    assert np.allclose(mean, HuggingFace(tmp_path)(IMAGES), atol=1e-5)


def test_missing_pooler_weights_are_an_error(vit):
    with pytest.raises(LeakageError, match="would be random"):
        HuggingFace(vit[0], pooling="pooler")(IMAGES)


def test_adapter_accepts_uint8_arrays_and_rejects_floats(vit):
    adapter = HuggingFace(vit[0])
    assert np.array_equal(adapter([np.asarray(IMAGES[0])]), adapter(IMAGES[:1]))
    for scaled in (np.asarray(IMAGES[0]) / 255, torch.zeros(3, 24, 24)):
        with pytest.raises(LeakageError, match="uint8"):
            adapter([scaled])


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (lambda directory: (directory / "model.safetensors").unlink(), "no weights"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"partial"), "truncated"),
        (lambda directory: (directory / "config.json").write_text("{"), "config.json"),
        (
            lambda directory: (directory / "preprocessor_config.json").unlink(),
            "could not be loaded",
        ),
    ],
)
def test_corrupt_model_directory_raises_a_specific_error(vit, tmp_path, corrupt_directory, message):
    corrupt_directory(directory := shutil.copytree(vit[0], tmp_path / "model"))
    with pytest.raises(LeakageError, match=message):
        create_engine().embed(toys.generate_probe_set(), HuggingFace(directory))


def test_failed_download_and_missing_extra_raise_specific_errors(monkeypatch):
    def raise_network_error(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_network_error)
    with pytest.raises(LeakageError, match="could not be downloaded"):
        create_engine().embed(toys.generate_probe_set(), HuggingFace("some/model"))
    monkeypatch.setattr("pytest_leakage.errors.find_spec", lambda name: None)
    with pytest.raises(LeakageError, match=r"pytest-leakage\[faces\]"):
        create_engine().embed(toys.generate_probe_set(), HuggingFace("some/model"))


def test_cache_is_invalidated_by_weights_settings_and_precision(tmp_path):
    directory, faces = tmp_path / "model", toys.generate_probe_set(4)
    save_vit(directory)

    def count_embedded_items(precision="float32", **settings):
        engine = create_engine(Store(tmp_path / "cache"), device="cpu", precision=precision)
        return engine.embed(faces, HuggingFace(directory, **settings)).provenance.embedded_count

    options = {}, {}, {"normalize": True}, {"precision": "bfloat16"}
    assert [count_embedded_items(**option) for option in options] == [8, 0, 8, 8]
    save_vit(directory, seed=1)
    assert count_embedded_items() == 8


def test_full_cache_hit_does_not_import_torch(project, vit):
    project.write_settings(
        probe_set="drawn_faces",
        per_group=8,
        detector="mtcnn",
        embedder=f"hf:{vit[0]}",
        device="cpu",
    )
    project.write_gates("auc=0.55")
    project.write(
        "test_imports", "import sys\ndef test(): assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    project.run().assert_outcomes(failed=2)
    expected = project.checks
    project.run_subprocess().assert_outcomes(failed=1, passed=1)
    assert project.checks == expected


def save_checkpoint(directory, class_name, options):
    """Save a random model, and return it with its inputs for `IMAGES`."""
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**options)).eval().requires_grad_(False)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor(images=IMAGES, return_tensors="pt")


@pytest.mark.parametrize("family", ["CLIP", "MetaClip2"])
def test_vision_model_with_projection_returns_its_image_embeds(tmp_path, family):
    model, inputs = save_checkpoint(tmp_path, f"{family}VisionModelWithProjection", PROJECTED)
    outputs = model(**inputs)
    np.testing.assert_allclose(HuggingFace(tmp_path)(IMAGES), outputs.image_embeds, atol=1e-5)
    first_tokens = HuggingFace(tmp_path, pooling="cls")(IMAGES)
    np.testing.assert_allclose(first_tokens, outputs.last_hidden_state[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("CLIP", TWO_TOWERS),
        ("Siglip", TWO_TOWERS),
        ("ViT", TINY_VISION_CONFIG),
        ("IJepa", TINY_VISION_CONFIG),
        ("ResNet", {"depths": [1], "hidden_sizes": [32]}),
    ],
)
def test_classifier_returns_the_features_that_its_head_reads(tmp_path, family, options):
    model, inputs = save_checkpoint(tmp_path, f"{family}ForImageClassification", options)
    vectors = HuggingFace(tmp_path)(IMAGES)
    assert vectors.shape == HuggingFace(tmp_path, pooling="mean")(IMAGES).shape == (6, 32)
    logits = model.classifier(torch.tensor(vectors))
    np.testing.assert_allclose(logits, model(**inputs).logits, atol=1e-5)


@pytest.mark.parametrize(("class_count", "expected_width"), [(512, 512), (7, 32)])
def test_timm_clip_keeps_its_projection_but_not_a_classifier(tmp_path, class_count, expected_width):
    pytest.importorskip("timm")
    config = transformers.TimmWrapperConfig(
        architecture="vit_base_patch16_clip_224",
        model_args={"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 1},
        pretrained_cfg={"input_size": [3, 32, 32]},
        num_labels=class_count,
    )
    transformers.TimmWrapperForImageClassification(config).save_pretrained(tmp_path)
    assert HuggingFace(tmp_path)(IMAGES).shape == (6, expected_width)


@pytest.mark.parametrize("has_projection", [False, True])
def test_custom_class_with_extra_layers_requires_explicit_pooling(vit, tmp_path, has_projection):
    class FaceEncoder(transformers.ViTPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.vit = transformers.ViTModel(config, add_pooling_layer=False)
            self.projection = torch.nn.Linear(32, 8) if has_projection else None

    FaceEncoder(transformers.ViTConfig(**TINY_VISION_CONFIG)).save_pretrained(tmp_path)
    vit[2].save_pretrained(tmp_path)
    if has_projection:
        with pytest.raises(LeakageError, match="does not use projection"):
            HuggingFace(tmp_path)(IMAGES)
    adapter = HuggingFace(tmp_path, pooling="cls" if has_projection else "auto")
    assert adapter(IMAGES).shape == (6, 32)
