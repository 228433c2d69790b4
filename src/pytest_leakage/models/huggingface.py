"""An embedder for any image backbone that transformers loads."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from pytest_leakage.data.images import Face
from pytest_leakage.errors import LeakageError, UsageError, format_exception, suggest_name
from pytest_leakage.models.devices import ResolvedDevice
from pytest_leakage.models.hub import WEIGHT_PATTERNS, download_model, has_weights
from pytest_leakage.models.preprocessing import Preprocessor, reproduce_processor
from pytest_leakage.models.torch_backend import move_to_device
from pytest_leakage.models.torch_embedder import TorchEmbedder
from pytest_leakage.models.transformers_backend import Checkpoint, load_checkpoint, load_processor

POOLINGS = ("auto", "cls", "mean", "pooler")
CLS_MODELS = ("vit", "deit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers", "dinov3_vit")


class HuggingFace(TorchEmbedder):
    """An embedder from the Hugging Face Hub or a local directory.

    Args:
        name: A repository name, or a directory written by `save_pretrained()`.
        pooling: "cls" (the first token), "mean" (over tokens or positions) or "pooler" (the
            model's pooled output, after its projection and before its classifier). "auto" is "cls"
            for ViT and DINO, and "pooler" for the others.
        normalize: Whether to scale vectors to length 1.
        crop_size: Resize each detected face to this square before the model's preprocessing, as
            a pipeline that stores small crops would.
        revision: A branch, tag or commit of the repository.
    """

    modules = ("torch", "transformers")
    distributions = ("torch", "torchvision", "transformers", "timm")

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        pooling: str = "auto",
        normalize: bool = False,
        crop_size: int | None = None,
        revision: str | None = None,
    ) -> None:
        if pooling not in POOLINGS:
            raise UsageError(f"unknown pooling {pooling!r}. {suggest_name(pooling, POOLINGS)}")
        text, path = os.fspath(name), Path(name)
        is_local = not isinstance(name, str) or text.startswith((".", "~")) or path.is_absolute()
        self._location = path.expanduser().absolute() if is_local or path.is_dir() else text
        self.name = self._location.name if isinstance(self._location, Path) else text
        self.pooling, self.normalize, self.crop_size = pooling, normalize, crop_size
        self._revision = revision

    def get_settings(self) -> dict[str, Any]:
        return {"pooling": self._pooling, "normalize": self.normalize, "crop_size": self.crop_size}

    def get_weight_files(self) -> list[Path]:
        patterns = ("*.json", *WEIGHT_PATTERNS)
        return sorted(path for pattern in patterns for path in self._directory.glob(pattern))

    def crop(self, image: Image.Image, face: Face) -> Image.Image:
        crop, size = face.crop_image(image), self.crop_size
        return crop.resize((size, size), Image.Resampling.BILINEAR) if size else crop

    @property
    def accepts_regions(self) -> bool:
        return not self.crop_size and super().accepts_regions

    def _get_preprocessor(self) -> Preprocessor | None:
        return self._processors[1]

    @cached_property
    def _processors(self) -> tuple[Any, Preprocessor | None]:
        """The checkpoint's image processor, and our equivalent."""
        with self._wrap_load_errors():
            processor = load_processor(self._directory)
            return processor, reproduce_processor(processor)

    def _supports_bfloat16(self) -> bool:
        return self._model_type in ("vit", "dinov2")

    @property
    def _pooling(self) -> str:
        if self.pooling != "auto":
            return self.pooling
        return "cls" if self._model_type in CLS_MODELS else "pooler"

    @cached_property
    def _model_type(self) -> str:
        config_path = self._directory / "config.json"
        try:
            return str(json.loads(config_path.read_bytes()).get("model_type"))
        except (OSError, ValueError) as error:
            raise LeakageError(
                f"{self.name} has no readable config.json. Save it again with save_pretrained().",
                f"{config_path}: {format_exception(error)}",
            ) from None

    @cached_property
    def _directory(self) -> Path:
        location = self._location
        directory = (
            location if isinstance(location, Path) else download_model(location, self._revision)
        )
        if not has_weights(directory):
            raise LeakageError(
                f"there are no weights for {self.name}. Its directory must contain the files that "
                "save_pretrained() writes for the model and for its image processor.",
                str(directory),
            )
        return directory

    def _load_network(self, device: ResolvedDevice) -> Any:
        import torch

        uses_pooler = self._pooling == "pooler"
        checkpoint = load_checkpoint(self._directory, is_pooled=uses_pooler)
        missing = [key for key in checkpoint.missing_keys if uses_pooler or "pooler" not in key]
        if missing:
            raise LeakageError(
                f"the checkpoint of {self.name} lacks {len(missing)} weights, such as "
                f"{min(missing)}, which would be random. If they are the pooler's, pass "
                "pooling='cls' or 'mean'."
            )
        if checkpoint.custom_keys and self.pooling == "auto":
            raise LeakageError(
                f"{self.name} was saved from a class that transformers does not define, and its "
                f"backbone does not use {min(checkpoint.custom_keys)}. If that layer computes the "
                "embedding, use a callable as the embedder. To measure the backbone, pass "
                f"pooling={self._pooling!r}."
            )
        if self._pooling == "cls" and self._model_type in CLS_MODELS:
            _skip_unused_tokens(checkpoint.network)
        network = move_to_device(checkpoint.network, device)
        processor, preprocessor = self._processors

        def compute_vectors(batch: Any) -> Any:
            inputs = {"pixel_values": batch}
            if preprocessor is None:
                inputs = processor(images=list(batch), return_tensors="pt").to(device.name)
            if self._model_type == "vit_mae":  # it shuffles patches by `noise`, even unmasked
                order = torch.arange(network.embeddings.patch_embeddings.num_patches)
                inputs["noise"] = order.to(device.name).expand(len(batch), -1)
            # A copy, since a view of one token would keep all the others in memory.
            return self._compute_pooled_output(checkpoint, inputs).clone()

        return compute_vectors

    def _compute_pooled_output(self, checkpoint: Checkpoint, inputs: Any) -> Any:
        network = checkpoint.network
        # Image-text models, such as CLIP, have a separate method for images.
        outputs = getattr(network, "get_image_features", network)(**inputs, return_dict=True)
        hidden, pooled = outputs.get("last_hidden_state"), outputs.get(checkpoint.embedding_key)
        if self._pooling == "pooler" and pooled is not None:
            return pooled.flatten(1)
        if self._pooling == "cls" and hidden.ndim == 3:
            return hidden[:, 0]
        if self._pooling == "mean":
            # timm's Swin returns channels last. Other feature maps have them on axis 1.
            layout = getattr(getattr(network, "timm_model", None), "output_fmt", None)
            if hidden.ndim == 3 or layout == "NHWC":
                return hidden.flatten(1, -2).mean(1)
            return hidden.flatten(2).mean(2)
        raise UsageError(
            f"{self.name} has no output for pooling={self._pooling!r}. Pass pooling='mean'."
        )


def _skip_unused_tokens(network: Any) -> None:
    """Run the last block's per-token MLP on the first token only, which is all that is read."""
    mlps = [module for name, module in network.named_modules() if name.endswith(".mlp")]
    if mlps:
        mlps[-1].register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :1],))
