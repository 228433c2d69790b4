"""Shared by the `fit_*` functions: the training set and torch seeding."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import compress

import numpy as np

from pytest_leakage.data.embeddings import Embeddings, get_kept_mask
from pytest_leakage.data.labels import Attribute, list_groups, resolve_attribute
from pytest_leakage.errors import UsageError, require_extra
from pytest_leakage.remedies.network import Network
from pytest_leakage.remedies.overlap import TrainingRecord
from pytest_leakage.remedies.remedy import validate_embeddings
from pytest_leakage.utils.arrays import Floats, Ints

MIN_GROUP_SIZE = 5


@dataclass(frozen=True)
class Target:
    """An encoded label: `codes` holds each training row's index into `groups`."""

    name: str
    groups: tuple[str, ...]
    codes: Ints


class TrainingSet:
    """The kept items that have a label for all `attributes`, with one target per attribute."""

    def __init__(self, embeddings: Embeddings, *attributes: Attribute | None) -> None:
        self._embeddings = embeddings = validate_embeddings("training", embeddings)
        is_kept = get_kept_mask(embeddings)
        columns = dict(resolve_attribute(embeddings.labels, name) for name in attributes)
        if len(columns) < len(attributes):
            raise UsageError(f"task and attribute must differ, but both are {', '.join(columns)}.")
        is_labeled = np.all([list(map(bool, column)) for column in columns.values()], axis=0)
        self.vectors: Floats = embeddings.vectors[is_labeled[is_kept]]
        self.targets = [
            _encode_target(name, list_groups(column), compress(column, is_labeled & is_kept))
            for name, column in columns.items()
        ]
        if nonfinite_count := int((~np.isfinite(embeddings.vectors).all(axis=1)).sum()):
            raise UsageError(
                f"{nonfinite_count:,} training vectors contain NaN or infinity. Remove them."
            )
        if (self.vectors == self.vectors[0]).all():
            raise UsageError("the training vectors are all equal. Check the embedder's input.")
        self.mean: Floats = self.vectors.mean(axis=0, dtype=np.float64)
        self.scale = float(np.sqrt(self.vectors.var(axis=0, dtype=np.float64).mean()))

    def standardize_vectors(self, dtype: type) -> Floats:
        """Return the centred vectors divided by one scalar, which preserves their geometry."""
        return np.asarray((self.vectors - self.mean) / self.scale, dtype=dtype)

    def create_record(self, network: Network) -> TrainingRecord:
        return TrainingRecord.from_embeddings(self._embeddings, salt=network.digest)


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Run torch on the CPU with `seed` and gradients enabled, then restore the caller's state."""
    require_extra("remedies", "fitting this remedy", "torch")
    import torch

    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        # A device context slows every torch call, so it is entered only if needed.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(seed)
        yield


def _encode_target(name: str, groups: list[str], labels: Iterable[str | None]) -> Target:
    indices: dict[str | None, int] = {group: index for index, group in enumerate(groups)}
    codes = np.array([indices[label] for label in labels], dtype=np.intp)
    if len(groups) < 2:
        raise UsageError(f"{name} needs at least 2 groups in training, but has {len(groups)}.")
    sizes = zip(groups, np.bincount(codes, minlength=len(groups)), strict=True)
    if undersized := [f"{group!r} has {size}" for group, size in sizes if size < MIN_GROUP_SIZE]:
        raise UsageError(
            f"each group of {name} needs at least {MIN_GROUP_SIZE} training vectors, but "
            f"{len(undersized)} of {len(groups)} groups have fewer. Add items, or merge "
            "groups with regroup().",
            ", ".join(undersized),
        )
    return Target(name, tuple(groups), codes)
