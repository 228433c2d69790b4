"""Load a transformers checkpoint as the class that computes its image embedding.

`AutoModel` is a backbone: it drops a projection, and for a CLIP classifier it adds a text tower.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CLASSIFIER_HEADS = ("classifier", "classifier_distill", "head", "dist_head", "fc", "score")
# timm stores the projection of a CLIP image tower as a classifier with this many classes.
TIMM_PROJECTION_WIDTHS = (384, 512, 640, 768, 1024, 1152, 1280)


@dataclass(frozen=True)
class Checkpoint:
    network: Any
    embedding_key: str
    """The key of the pooled vector in the network's output."""
    missing_keys: list[str]
    custom_keys: list[str]
    """The unused weights of an architecture that transformers does not define."""


def load_processor(directory: Path) -> Any:
    # The top-level name requires torchvision even for the PIL backend.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with _suppress_loading_output():
        # The default backend varies by machine, and changes the vectors.
        return AutoImageProcessor.from_pretrained(directory, backend="pil", trust_remote_code=False)


def load_checkpoint(directory: Path, *, is_pooled: bool) -> Checkpoint:
    """Load the model in `directory`. Unless `is_pooled`, the network returns hidden states."""
    import torch
    import transformers

    with _suppress_loading_output():
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0
        architecture = (config.architectures or ["AutoModel"])[0]
        is_custom = not hasattr(transformers, architecture)
        class_name = _select_class_name(config, "" if is_custom else architecture, is_pooled)
        network, loading_info = getattr(transformers, class_name).from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,  # the default varies by checkpoint
            output_loading_info=True,
            trust_remote_code=False,
        )
    embedding_key = "pooler_output"
    if class_name != "AutoModel" and not is_pooled:
        network = network.vision_model
    elif class_name.endswith("WithProjection"):
        embedding_key = "image_embeds"
    elif class_name != "AutoModel":
        embedding_key = "logits"
        _remove_classifier(network)
    missing_keys = [
        key for key in loading_info["missing_keys"] if key.split(".")[0] not in CLASSIFIER_HEADS
    ]
    custom_keys = list(loading_info["unexpected_keys"]) if is_custom else []
    return Checkpoint(network, embedding_key, missing_keys, custom_keys)


def _select_class_name(config: Any, architecture: str, is_pooled: bool) -> str:
    if config.model_type == "timm_wrapper":
        name = f"{config.architecture}.{(config.to_dict().get('pretrained_cfg') or {}).get('tag')}"
        is_clip = "clip" in name or "pe_core" in name
        has_projection = is_pooled and is_clip and config.num_labels in TIMM_PROJECTION_WIDTHS
        return "TimmWrapperForImageClassification" if has_projection else "AutoModel"
    has_own_output = architecture.endswith(
        ("VisionModelWithProjection", "ForImageClassification", "ClassificationWithTeacher")
    )
    needs_tower = architecture.endswith("WithProjection") or hasattr(config, "vision_config")
    return architecture if has_own_output and (is_pooled or needs_tower) else "AutoModel"


def _remove_classifier(network: Any) -> None:
    """Make `logits` the features that the classifier reads. timm's nested projection stays."""
    import torch

    for name, child in list(network.named_children()):
        has_linear = any(isinstance(layer, torch.nn.Linear) for layer in child.modules())
        if name in CLASSIFIER_HEADS and has_linear:
            setattr(network, name, torch.nn.Identity())


@contextmanager
def _suppress_loading_output() -> Iterator[None]:
    """Hide transformers' progress bar and its table of unused weights."""
    from transformers.utils import logging

    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
