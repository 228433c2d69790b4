"""Read torch checkpoints without executing them, and find a network's weights inside."""

import io
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from pytest_leakage.errors import LeakageError

# torch resolves its own storage types before it calls `find_class`.
TENSOR_GLOBALS = ("collections.OrderedDict", "torch._utils._rebuild_tensor_v2", "_codecs.encode")
# Inert values that training loops save beside the weights.
METADATA_GLOBALS = (
    *("argparse.Namespace", "pathlib.PosixPath", "numpy.dtype", "numpy.ndarray"),
    *("numpy._core.multiarray.scalar", "numpy._core.multiarray._reconstruct"),
    *("numpy.core.multiarray.scalar", "numpy.core.multiarray._reconstruct"),
)
# DataParallel and torch.compile add these to the keys.
WRAPPER_SEGMENT = re.compile(r"\b(module|_orig_mod)\.")
TRAINING_HEAD = re.compile(
    r"logits|classifier|loss|criterion|margin|arcface|metric|optimi[sz]er|n_averaged|rng|schedul"
)


class UnsupportedObjectError(pickle.UnpicklingError):
    """A checkpoint refers to a class or function that is not safe to load."""


def load_state_dict(path: Path) -> Any:
    """Return the content of `path`, with its tensors on the CPU.

    facenet-pytorch's weights are in the legacy format, which `weights_only=True` rejects.
    """
    import torch

    if zipfile.is_zipfile(path):
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
            _require_allowed_global(name)
        allowed = [(_resolve_global(name), name) for name in METADATA_GLOBALS]
        dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
        with torch.serialization.safe_globals([*allowed, *dtypes]):
            return torch.load(path, map_location="cpu", weights_only=True)
    restricted = SimpleNamespace(
        __name__=__name__, Unpickler=_StateDictUnpickler, load=_load_restricted_pickle
    )
    # Given a real file, torch would first try its tar format, which extracts to disk.
    buffer = io.BytesIO(path.read_bytes())
    return torch.load(buffer, map_location="cpu", weights_only=False, pickle_module=restricted)


def extract_weights(checkpoint: Any, network: Any, model_name: str) -> dict[str, Any]:
    """Return the state dict of `network` from `checkpoint`, under any wrappers and key prefix."""
    import torch

    expected = {key for key in network.state_dict() if not key.endswith("num_batches_tracked")}
    first_key, tensors = min(expected), dict(_iter_tensors(checkpoint))
    prefixes = [
        key.removesuffix(first_key) for key in tensors if f".{key}".endswith(f".{first_key}")
    ]
    prefix = prefixes[0] if prefixes else ""
    if missing := sorted(key for key in expected if prefix + key not in tensors):
        raise LeakageError(
            f"the checkpoint of {model_name} lacks {len(missing)} of the {len(expected)} weights "
            f"of {type(network).__name__}, such as {missing[0]}. For another architecture, use a "
            "callable as the embedder."
        )
    weights = {key: tensors[prefix + key] for key in expected}
    for other in prefixes[1:]:
        if not all(torch.equal(tensors.get(other + k, v), v) for k, v in weights.items()):
            raise LeakageError(
                f"the checkpoint of {model_name} holds different networks, under {prefix!r} and "
                f"{other!r}. Save the state dict of the one that you deploy in a file of its own."
            )
    used_keys = {start + key for start in prefixes for key in expected}
    layer_keys = [key for key in tensors if key.endswith(".weight") and key not in used_keys]
    if unused := [key for key in layer_keys if not TRAINING_HEAD.search(key.lower())]:
        raise LeakageError(
            f"the checkpoint of {model_name} has layers that {type(network).__name__} lacks, such "
            f"as {unused[0]}. If they compute the embedding, use a callable as the embedder. If "
            "not, save the network's state dict in a file of its own."
        )
    return weights


def _iter_tensors(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the tensors in nested mappings, by dotted key."""
    import torch

    for key, item in value.items() if isinstance(value, Mapping) else ():
        if torch.is_tensor(item):
            yield WRAPPER_SEGMENT.sub("", f"{prefix}{key}"), item
        else:
            yield from _iter_tensors(item, f"{prefix}{key}.")


def _require_allowed_global(name: str) -> None:
    if name not in (*TENSOR_GLOBALS, *METADATA_GLOBALS):
        raise UnsupportedObjectError(
            f"the checkpoint refers to {name}, and loading that could execute code. Save only the "
            "weights: torch.save(model.state_dict(), path)"
        )


def _resolve_global(name: str) -> Any:
    return resolve_name(name.replace("numpy.core.", "numpy._core."))  # numpy 1 wrote the former


class _StateDictUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        _require_allowed_global(f"{module}.{name}")
        return _resolve_global(f"{module}.{name}")


def _load_restricted_pickle(file: IO[bytes], **options: Any) -> Any:
    return _StateDictUnpickler(file, **options).load()
