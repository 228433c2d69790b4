"""The table of settings, and their immutable values for one run."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from pytest_leakage.config.specs import COMPARATORS, METRICS, NUMBERS, OPERATING_POINTS
from pytest_leakage.errors import UsageError, suggest_name

if TYPE_CHECKING:
    from pytest_leakage.config.request import Defaults


class Setting(NamedTuple):
    metavar: str
    help: str
    default: str = ""
    type: Literal["string", "int", "float", "linelist"] = "string"


_DETECTORS = "mtcnn, scrfd[:<pack or .onnx>], yunet:<file>, none or package.module:function"
_EMBEDDERS = (
    "hf:<model>, onnx:<file>, arcface[:<pack or .onnx>], facenet[:<weights>] or "
    "package.module:function"
)
SETTINGS = {
    "probe_set": Setting("SOURCE", "a label table, a directory of groups, fairface or drawn_faces"),
    "detector": Setting("MODEL", _DETECTORS),
    "embedder": Setting("MODEL", _EMBEDDERS),
    "embeddings": Setting("FILE", "stored vectors (a table or .npz), instead of the three above"),
    "labels": Setting("FILE", "a label table to join to the stored vectors"),
    "key": Setting("COLUMN", "the column to join stored vectors and labels on"),
    "predictions": Setting("FILE", "a table with the columns truth, predicted and the attributes"),
    "pair_scores": Setting("FILE", "for verification: pairs with a score, or with two files each"),
    "pair_labels": Setting("FILE", "a label table to join to those pairs"),
    "pair_score_column": Setting("COLUMN", "the column of those pairs that has the scores"),
    "classifier": Setting("MODEL", "package.module:function, from whole images to class scores"),
    "attribute": Setting(
        "NAME", "the attribute, if a marker names none; a,b for an intersection", type="linelist"
    ),
    "per_group": Setting("N", "the maximum number of items per group", "1000", "int"),
    **{
        name: Setting("LIMIT", f"if a marker has no limit: {spec.limit.description}", type="float")
        for name, spec in METRICS.items()
    },
    **{
        name: Setting("NUMBER", f"if a marker has none: {spec.description}", type="float")
        for name, spec in OPERATING_POINTS.items()
    },
    "comparator": Setting("|".join(COMPARATORS), "if a marker has none: the score", "cosine"),
    "min_per_group": Setting("N", "people per group required to pass an AUC limit", "200", "int"),
    "inconclusive": Setting("fail|warn", "warn allows an estimate within the limit", "fail"),
    "waive": Setting("NAMES", "pipeline checks to waive, separated by commas", type="linelist"),
    "seed": Setting("N", "the seed of the folds and attackers", "0", "int"),
    "device": Setting("auto|cpu|cuda[:N]|mps", "the device of built-in models", "auto"),
    "precision": Setting("auto|float32|bfloat16|float16", "of built-in torch embedders", "auto"),
    "report": Setting("DIR", "the report's directory", "leakage-report"),
    "map": Setting("pca|umap", "the projection of the report's map", "pca"),
    "baseline": Setting(
        "FILE", "the baseline of limits such as auc_increase", "leakage-baseline.json"
    ),
    "cache_dir": Setting("DIR", "the cache's directory", ".leakage_cache"),
    "cache_mb": Setting("MB", "the cache's maximum size; 0 disables it", "2000", "int"),
    "explain_per_group": Setting("N", "people in each map of --leakage-explain", "8", "int"),
    "save_inputs": Setting("DIR", "save a contact sheet of the embedder's inputs (it shows faces)"),
    "save_errors": Setting("DIR", "save the rejected and worst matched images (it shows faces)"),
}
SOURCE_NAMES = (
    "probe_set",
    "detector",
    "embedder",
    "embeddings",
    "predictions",
    "classifier",
    "pair_scores",
)
FLAGS = {
    "fail_fast": "embed in stages, and fail a gate as soon as it certainly exceeds a limit",
    "explain": "show in the report where the attacker of a failed gate looks, averaged over faces",
    "explain_faces": "the same, and put some real faces in the report",
    "update_baseline": "record the metrics of the gates that run in the baseline",
    "cache_clear": "empty the cache before the run",
}


def to_option_name(name: str) -> str:
    return f"--leakage-{name.replace('_', '-')}"


class SettingValue(NamedTuple):
    text: str
    directory: Path = Path()
    """The base of a relative path."""
    is_option: bool = False
    """Whether it comes from the command line."""
    error: str | None = None
    """Why the config file's value could not be read."""
    names: tuple[str, ...] | None = None
    """The items of a TOML list. Unlike `text`, they may contain commas."""


def parse_file_value(name: str, value: object, directory: Path) -> SettingValue:
    """Convert a value of the config file: a string, or any TOML type."""
    accepts_list = SETTINGS[name].type == "linelist"
    if accepts_list and isinstance(value, str) and value.startswith("["):
        import tomllib

        with suppress(tomllib.TOMLDecodeError):  # a TOML list, written in an INI file
            value = tomllib.loads(f"value = {value}")["value"]
    if accepts_list and isinstance(value, list) and all(isinstance(x, str) for x in value):
        return SettingValue(",".join(value), directory, names=tuple(value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) in (str, int, float):
        return SettingValue(str(value), directory)
    expected = "a name or a list of names" if accepts_list else "one string or number"
    return SettingValue("", directory, error=f"it takes {expected}, not {value!r}.")


class Settings(NamedTuple):
    """Values are validated on access, so that one bad value does not prevent the report."""

    values: Mapping[str, SettingValue] = {}
    flags: frozenset[str] = frozenset()
    root_directory: Path = Path()

    def get_text(self, name: str) -> str:
        value = self.values.get(name, SettingValue(""))
        if value.error is not None:
            raise UsageError(f"the setting leakage_{name} is malformed: {value.error}")
        return value.text.strip() if value.text else SETTINGS[name].default

    def get_names(self, name: str) -> tuple[str, ...]:
        value, text = self.values.get(name, SettingValue("")), self.get_text(name)
        names = value.names or text.replace("\n", ",").split(",")
        return tuple(filter(None, map(str.strip, names)))

    def get_integer(self, name: str) -> int:
        text = self.get_text(name)
        if not text.isdecimal():
            raise UsageError(f"leakage_{name} must be a non-negative integer, not {text!r}.")
        return int(text)

    def get_choice(self, name: str) -> str:
        text, choices = self.get_text(name), SETTINGS[name].metavar.split("|")
        if text not in choices:
            raise UsageError(f"leakage_{name} cannot be {text!r}. {suggest_name(text, choices)}")
        return text

    def get_base_directory(self, name: str) -> Path:
        return self.values[name].directory if name in self.values else self.root_directory

    def get_path(self, name: str) -> Path:
        return self.get_base_directory(name) / Path(self.get_text(name)).expanduser()

    def get_optional_path(self, name: str) -> Path | None:
        return self.get_path(name) if self.get_text(name) else None

    def get_fairface_split(self) -> str | None:
        """Return None unless the probe set is FairFace. A directory of that name has priority."""
        prefix, _, split = self.get_text("probe_set").partition(":")
        is_fairface = prefix == "fairface" and not self.get_path("probe_set").exists()
        return (split or "validation") if is_fairface else None

    def get_attribute(self) -> tuple[str, ...]:
        return self.get_names("attribute") or (("race",) if self.get_fairface_split() else ())

    def get_defaults(self, added_attackers: Iterable[str]) -> Defaults:
        from pytest_leakage.config.request import Defaults, validate_waivers

        options = frozenset(name for name, value in self.values.items() if value.is_option)
        # An empty option, as from an unset variable, is an error: it must not drop a limit.
        names = [name for name in NUMBERS if name in options or self.get_text(name)]
        numbers = {name: self._get_number(name) for name in names}
        waivers = validate_waivers(self.get_names("waive"))
        attribute, comparator = self.get_attribute() or None, self.get_choice("comparator")
        return Defaults(attribute, numbers, waivers, tuple(added_attackers), comparator, options)

    def _get_number(self, name: str) -> float:
        from pytest_leakage.config.request import validate_number

        value: str | float = self.get_text(name)
        with suppress(ValueError):  # validate_number rejects the string
            value = float(value)
        try:
            return validate_number(name, value)
        except UsageError as error:
            raise UsageError(f"the setting leakage_{name} is malformed: {error}") from None
