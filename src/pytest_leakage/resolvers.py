"""Resolve the strings in the settings to probe sets and models."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from pytest_leakage.config.request import Attribute
from pytest_leakage.config.settings import SETTINGS, Settings
from pytest_leakage.config.specs import GateSpec
from pytest_leakage.data.directories import find_label_table
from pytest_leakage.data.labels import list_attributes
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.errors import LeakageError, UsageError, format_exception
from pytest_leakage.models import MTCNN, ONNX, SCRFD, ArcFace, FaceNet, HuggingFace, YuNet

DEFAULT_ATTRIBUTE = "group"
MODEL_PREFIXES: dict[str, dict[str, Callable[..., Any]]] = {
    "detector": {
        "mtcnn": MTCNN,
        "scrfd": SCRFD,
        "scrfd:": SCRFD,
        "yunet:": YuNet,
        "none": lambda: None,
    },
    "embedder": {
        "hf:": HuggingFace,
        "onnx:": ONNX,
        "arcface": ArcFace,
        "arcface:": ArcFace,
        "facenet": FaceNet,
        "facenet:": FaceNet,
    },
}
"""By role, the built-in models. A prefix that ends in a colon takes a name or a path."""


class ConfiguredProbeSet:
    """The probe set in the settings. `default` is sampled to leakage_per_group."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._full = settings, _load_probe_set(settings)
        self.default = self._sample_probe_set(images_per_identity=1)

    def sample_for_gates(self, specs: Sequence[GateSpec]) -> ProbeSet:
        """Return enough images per identity for every gate, with no gate losing identities."""
        is_limited = "per_group" in self._settings.values
        if not is_limited and any(spec.uses_whole_probe_set for spec in specs):
            return self._full
        counts = [spec.images_per_identity for spec in specs] or [1]
        if max(counts) == 1:
            return self.default
        return self._sample_probe_set(max(counts), size_factor=max(counts) // min(counts))

    def validate_attribute(self, attribute: Attribute) -> None:
        """Reject a marker that names the subdirectories, since two markers could disagree."""
        path = self._settings.get_path("probe_set")
        if not attribute or attribute == (DEFAULT_ATTRIBUTE,) or self._settings.get_attribute():
            return
        if path.is_dir() and not find_label_table(path):
            raise UsageError(
                "leakage_probe_set is a directory, but leakage_attribute is not set. If its "
                f"subdirectories are groups of {attribute[0]}, set leakage_attribute = "
                f"{attribute[0]} in the config file."
            )

    def _sample_probe_set(self, images_per_identity: int, size_factor: int = 1) -> ProbeSet:
        attribute = self._settings.get_attribute() or tuple(list_attributes(self._full.labels))
        if len(attribute) > 1 and not self._settings.get_attribute():
            return self._full
        per_group = size_factor * self._settings.get_integer("per_group")
        return self._full.at_most(attribute, per_group, images_each=images_per_identity)


def resolve_model(settings: Settings, role: str) -> Any:
    """Return the built-in model or the imported callable that the setting `role` names."""
    text, directory = settings.get_text(role), settings.get_base_directory(role)
    prefix, _, name = text.partition(":")
    factories = MODEL_PREFIXES.get(role, {})
    if not name and prefix.lower() in factories:
        return factories[prefix.lower()]()
    if not name:
        raise UsageError(f"leakage_{role} cannot be {text!r}. It takes {SETTINGS[role].help}.")
    if factory := factories.get(f"{prefix}:"):
        path = directory / Path(name).expanduser()
        is_path = path.exists() or name.startswith(".") or path.suffix in (".onnx", ".pt")
        return factory(path if is_path else name)
    if str(directory) not in sys.path:
        sys.path.append(str(directory))  # plain `pytest` does not add the project's directory
    try:
        return attrgetter(name)(import_module(prefix))
    except LeakageError:
        raise
    except Exception as error:
        raise UsageError(
            f"leakage_{role} names {text}, which cannot be imported. It takes "
            f"{SETTINGS[role].help}.",
            format_exception(error),
        ) from None


def _load_probe_set(settings: Settings) -> ProbeSet:
    path = settings.get_path("probe_set")
    if settings.get_text("labels") and not settings.get_text("embeddings"):
        raise UsageError(
            "leakage_labels is for stored vectors, and leakage_embeddings is not set. To label "
            "images or texts, set leakage_probe_set to the label table."
        )
    if split := settings.get_fairface_split():
        return ProbeSet.fairface(split)
    if settings.get_text("probe_set") == "drawn_faces" and not path.exists():
        return ProbeSet.drawn_faces()
    if path.is_dir():
        return _load_directory(path, settings.get_attribute())
    if path.suffix:
        return ProbeSet.from_table(path)
    raise UsageError(
        f"leakage_probe_set must be {SETTINGS['probe_set'].help}.", f"there is no directory {path}"
    )


def _load_directory(directory: Path, attribute: tuple[str, ...]) -> ProbeSet:
    if table := find_label_table(directory):
        return ProbeSet.from_table(table)
    return ProbeSet.from_folders(directory, attribute[0] if attribute else DEFAULT_ATTRIBUTE)
