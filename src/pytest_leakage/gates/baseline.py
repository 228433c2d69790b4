"""The baseline file: its entries, the migration from format 1, lookups and updates."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NamedTuple

import msgspec
from filelock import FileLock

from pytest_leakage.config.specs import ATTACKERS, LEAKAGE
from pytest_leakage.errors import UsageError, escape_json, format_exception
from pytest_leakage.results import ModelInfo
from pytest_leakage.stats.changes import RecordedMetric
from pytest_leakage.utils.files import hash_json, write_file_atomically

FORMAT = 2
METHOD = 2
"""How AUCs are measured. Method 1 assigned folds to the kept items alone."""
METHOD_1_ATTACKERS = ("linear", "knn", "mlp")
_NUMBER = re.compile(r"(?<=[A-Za-z_])\d+(?=[\]-])")
"""The index in a parameter id that pytest generates."""
_EXPANDED_KEYS = ("entries", "models", "metrics", "by_group")


class EntryKey(NamedTuple):
    test: str
    gate: str
    attribute: str
    subject: int
    options: str


class BaselineEntry(msgspec.Struct, frozen=True, kw_only=True):
    """One gate's metrics on one subject. Field names are the file's keys.

    Attributes:
        gate: The `key` of its `GateSpec`.
        subject: Numbers the embeddings or predictions that one test evaluates.
        options: The gate's arguments that affect the metrics.
        probe_set: A digest of the items and their labels.
        models: By role, such as "detector".
        versions: By library.
    """

    test: str
    gate: str
    attribute: str
    subject: int
    options: dict[str, Any]
    probe_set: str
    seed: int
    method: int = METHOD
    models: dict[str, ModelInfo] = {}
    versions: dict[str, str] = {}
    metrics: dict[str, RecordedMetric] = {}

    @property
    def key(self) -> EntryKey:
        options = json.dumps(self.options, sort_keys=True)
        return EntryKey(self.test, self.gate, self.attribute, self.subject, options)


class BaselineUpdate(msgspec.Struct, frozen=True):
    """A new entry, and the key of the stored entry of the same test that it replaces."""

    entry: BaselineEntry
    replaced_key: EntryKey | None


def get_mismatch_reason(stored: BaselineEntry, current: BaselineEntry) -> str | None:
    """Return why the two entries cannot be compared, if they cannot."""
    if stored.probe_set != current.probe_set:
        return "the baseline was measured on another probe set"
    if stored.seed != current.seed:
        return "the baseline was measured with another seed"
    expected = dict(current.options)
    if stored.method == 1:
        newer = set(ATTACKERS) - set(METHOD_1_ATTACKERS)
        expected["attackers"] = [name for name in expected["attackers"] if name not in newer]
    # A threshold and a comparator belong to their model, so a new one is a change to be measured.
    expected.pop("comparator", None)
    if "comparator" in stored.options:
        expected["comparator"] = stored.options["comparator"]
    if "threshold" in expected and "threshold" in stored.options:
        expected["threshold"] = stored.options["threshold"]
    if stored.options == expected:
        return None
    arguments = ", ".join(f"{name}={value!r}" for name, value in stored.options.items())
    return f"the baseline was measured with {arguments or 'other arguments'}"


class Baseline:
    """The file at `path`. `is_deleted` tells whether a test id certainly no longer exists."""

    def __init__(self, path: Path, is_deleted: Callable[[str], bool] = lambda test: False) -> None:
        self.path, self._is_deleted = path, is_deleted

    def find_entry(self, current: BaselineEntry) -> tuple[BaselineEntry | None, str | None]:
        """Return the closest entry of this test or its former name, and any mismatch reason."""
        entries = [
            entry
            for entry, _ in self._read_entries().values()
            if (entry.gate, entry.attribute) == (current.gate, current.attribute)
        ]
        same_subject = [entry for entry in entries if entry.subject == current.subject]
        candidates = [entry for entry in same_subject if entry.test == current.test]
        if not (candidates := candidates or self._find_renamed(same_subject, current)):
            return None, "there is no baseline for this gate"
        comparable = [entry for entry in candidates if not get_mismatch_reason(entry, current)]
        if not comparable:
            return candidates[0], get_mismatch_reason(candidates[0], current)
        comparable = [x for x in comparable if x.options == current.options] or comparable
        if len({entry.key.options for entry in comparable}) > 1:
            return None, "the baseline has several thresholds for this test, but not this one"
        return comparable[0], self._get_displacement_reason(comparable[0], entries, current)

    def count_subjects(self, test: str, gate: str) -> int:
        """Return how many embeddings or predictions `test` had when it was recorded."""
        return len({key.subject for key in self._read_entries() if key[:2] == (test, gate)})

    def list_tests(self) -> set[str]:
        """Return the ids of the tests that have an entry."""
        return {key.test for key in self._read_entries()}

    def update_entries(self, updates: Iterable[BaselineUpdate], cleared: Collection[str]) -> int:
        """Store `updates`, and remove and count the other entries of the tests `cleared`."""
        entries: dict[EntryKey, dict[str, Any]] = {}
        replaced_keys = set()
        for update in updates:  # a test's markers may each record some metrics of one subject
            fields = msgspec.to_builtins(update.entry)
            entries.setdefault(update.entry.key, fields)["metrics"] |= fields["metrics"]
            replaced_keys |= {update.entry.key, update.replaced_key}
        # Two runs may update one file, each for its own gates.
        lock_name = f"pytest-leakage-{hash_json(str(self.path.resolve()))}.lock"
        with FileLock(Path(gettempdir(), lock_name)):
            others = {k: x for k, (_, x) in self._read_entries().items() if k not in replaced_keys}
            kept = {key: fields for key, fields in others.items() if key.test not in cleared}
            if entries:
                entries |= kept
                document = {"format": FORMAT, "entries": [entries[key] for key in sorted(entries)]}
                write_file_atomically(
                    self.path, escape_json(_format_json(document, depth=2)) + "\n"
                )
        return len(others) - len(kept)

    def _get_displacement_reason(
        self, stored: BaselineEntry, entries: list[BaselineEntry], current: BaselineEntry
    ) -> str | None:
        """Return why `stored` may be of another model in the same test function, if it may.

        Subjects, and pytest's ids such as model0, are positions, which shift when one is removed.
        """
        function = stored.test.partition("[")[0]
        siblings = [entry for entry in entries if entry.test.partition("[")[0] == function]
        for field in ("name", "fingerprint"):
            value = getattr(current.models["model"], field)
            owners = [x for x in siblings if getattr(x.models.get("model"), field, None) == value]
            if value and owners and stored not in owners:
                return f"the baseline has this model under another parameter or call of {function}"
        pattern = _NUMBER.split(stored.test)
        numbered = {entry.test for entry in siblings if _NUMBER.split(entry.test) == pattern}
        is_positional = {"0", "1"} <= set(_NUMBER.findall(" ".join(numbered)))
        if is_positional and stored.test == current.test and any(map(self._is_deleted, numbered)):
            return f"a numbered parameter of {function} was removed, so its ids may have shifted"
        return None

    def _find_renamed(
        self, entries: list[BaselineEntry], current: BaselineEntry
    ) -> list[BaselineEntry]:
        """Return the `entries` of the one deleted test that `current` can have been, if any."""
        name = current.models["model"].name
        entries = [
            entry
            for entry in entries
            if getattr(entry.models.get("model"), "name", name) == name
            and not get_mismatch_reason(entry, current)
            and self._is_deleted(entry.test)
        ]
        # A parameter usually selects the model, so another one is another test.
        function, _, parameters = current.test.rpartition("::")[2].partition("[")
        entries = [entry for entry in entries if entry.test.partition("[")[2] == parameters]
        moved = [x for x in entries if x.test.partition("[")[0].endswith(f"::{function}")]
        entries = moved or entries
        shared = {(name, repr(metric)) for x in entries for name, metric in x.metrics.items()}
        is_unambiguous = len(shared) == len(dict(shared)) or len({x.test for x in entries}) == 1
        entries.sort(key=lambda entry: -len(entry.metrics))
        return entries if is_unambiguous else []

    def _read_entries(self) -> dict[EntryKey, tuple[BaselineEntry, dict[str, Any]]]:
        """Return each validated entry with its stored fields, so an update keeps unknown keys."""
        if not self.path.exists():
            return {}
        try:
            document = json.loads(self.path.read_bytes())
            if document["format"] not in (1, FORMAT):
                raise UsageError(
                    f"the baseline has format {document['format']!r}, and this release reads "
                    f"formats up to {FORMAT}. Upgrade pytest-leakage."
                )
            entries = {}
            for fields in document["entries"]:
                fields = _migrate_format_1(fields) if document["format"] == 1 else fields
                entry = msgspec.convert(fields, BaselineEntry)
                entries[entry.key] = entry, fields
            if len(entries) < len(document["entries"]):
                raise ValueError("`entries` has a duplicate key")
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                "the file in leakage_baseline cannot be read. Resolve any merge conflict in it, or "
                "restore it from version control.",
                f"{self.path}: {format_exception(error)}",
            ) from None
        return entries


def _migrate_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Return an entry of format 1 in the current format, with all its values and unknown keys."""
    others = dict(fields)
    model, by_group = others.pop("model", None), others.pop("by_group")
    auc = {
        "overall": {"estimate": others.pop("auc")},
        "by_group": {name: {"estimate": value} for name, value in by_group.items()},
    }
    options = {"attackers": others.pop("attackers")}
    return {"test": others["test"], "gate": LEAKAGE.key, **others} | {
        "options": options,
        "method": 1,
        "models": {"model": {"name": model}} if model else {},
        "metrics": {"auc": auc},
    }


def _format_json(value: Any, depth: int, indent: str = "") -> str:
    """Return JSON with a line per item for `depth` levels, so each estimate has one line."""
    if depth <= 0 or not value or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _format_json(x, 1, inner) for x in value) + f"\n{indent}]"
    lines = []
    for key, item in value.items():
        item_depth = 2 if key == "metrics" else 1 if key in _EXPANDED_KEYS else depth - 1
        lines.append(f"{inner}{_format_json(key, 0)}: {_format_json(item, item_depth, inner)}")
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
