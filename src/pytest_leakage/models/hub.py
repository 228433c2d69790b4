"""Get a model's files from the Hugging Face Hub, or from its cache when the hub is unreachable."""

from functools import partial
from pathlib import Path

from pytest_leakage.errors import LeakageError, format_exception
from pytest_leakage.utils.downloads import retry_download

CONFIG_PATTERNS = ("config.json", "*processor_config.json", "adapter_config.json", "*.index.json")
WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")


def download_model(repository: str, revision: str | None) -> Path:
    """Return the directory of a snapshot with the configuration and one format of the weights."""
    from huggingface_hub.errors import IncompleteSnapshotError

    try:
        return retry_download(partial(_download_or_raise, repository, revision))
    except Exception as error:  # from the hub's client or its HTTP library
        # transformers caches only the files that it loads, and reports any that it lacks.
        if isinstance(error, IncompleteSnapshotError) and has_weights(Path(error.snapshot_path)):
            return Path(error.snapshot_path)
        raise LeakageError(
            f"{repository} could not be downloaded. Check its name and the network, set "
            "HF_TOKEN if it is private, or pass the path of a local directory.",
            format_exception(error),
        ) from None


def has_weights(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in WEIGHT_PATTERNS)


def _download_or_raise(repository: str, revision: str | None) -> Path:
    from huggingface_hub import model_info

    directory = _download_snapshot(repository, revision)
    if has_weights(directory):
        return directory
    # After an HTTP error, snapshot_download may return a partial snapshot. This call raises it.
    model_info(repository, revision=revision)
    return _download_snapshot(repository, revision)


def _download_snapshot(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    for pattern in WEIGHT_PATTERNS:
        directory = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=[*CONFIG_PATTERNS, pattern],
            ignore_patterns=["*/*"],
        )
        if has_weights(Path(directory)):
            break
    return Path(directory)
