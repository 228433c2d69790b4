"""`ProbeSet`: labelled model inputs, with deterministic sampling and regrouping."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pytest_leakage.data import sources
from pytest_leakage.data.directories import IdentityRule, read_group_directories
from pytest_leakage.data.items import EmbeddedImage, compute_content_key, has_image_suffix
from pytest_leakage.data.labels import (
    Attribute,
    Column,
    find_name,
    list_groups,
    normalize_labels,
    normalize_name,
    parse_number,
    resolve_attribute,
    to_column,
    to_label_string,
)
from pytest_leakage.data.pandas_index import validate_index_order
from pytest_leakage.data.private_names import find_private_groups
from pytest_leakage.data.roles import find_references
from pytest_leakage.data.synthetic_faces import generate_faces
from pytest_leakage.errors import UsageError, format_exception
from pytest_leakage.results import Source
from pytest_leakage.utils.arrays import encode_labels, rank_within_groups
from pytest_leakage.utils.files import hash_bytes
from pytest_leakage.utils.validation import validate_integer

type GroupMapping = Mapping[Any, Any] | Callable[[Any], Any]


class ProbeSet:
    """Labelled items to run a model on. Methods return a new probe set.

    Args:
        items: Image paths, PIL images, or any other input that the embedder takes.
        labels: Maps each attribute to one value per item.
        identity: The person of each item.
        source: The probe set's description in the report.
    """

    def __init__(
        self,
        items: Iterable[Any],
        labels: Mapping[str, Iterable[Any]],
        identity: Iterable[Any] | None = None,
        *,
        source: Source | None = None,
    ) -> None:
        if isinstance(items, str | os.PathLike):
            raise UsageError("items must be a sequence, not a path. Use ProbeSet.from_table(path).")
        if isinstance(items, Mapping | set | frozenset):
            raise UsageError("items must be a sequence in the order of labels, not a set or dict.")
        self.items = tuple(items)
        if not self.items:
            raise UsageError("items is empty, but a probe set needs at least one item.")
        self.labels = normalize_labels(labels, len(self))
        self.identity = None if identity is None else to_column(identity, len(self), "identity")
        validate_index_order(labels, items=items, identity=identity)
        self.source = source or Source()

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        return f"<ProbeSet: {len(self):,} items labelled with {', '.join(self.labels)}>"

    @classmethod
    def from_table(
        cls, path: str | os.PathLike[str], *, directory: str | os.PathLike[str] | None = None
    ) -> ProbeSet:
        """Read a label table.

        Args:
            path: A CSV, TSV, xlsx, JSON Lines or Parquet file with a column `file` or `text`,
                optionally `identity`, and one column per attribute. Or a directory of Parquet
                parts.
            directory: The base of relative file paths. By default, the table's directory, or else
                its only subdirectory that has the files.
        """
        base = None if directory is None else Path(directory).absolute()
        return cls(*sources.read_label_table(Path(path), base), source=Source("a label table"))

    @classmethod
    def from_folders(
        cls, root: str | os.PathLike[str], attribute: str, *, identity: IdentityRule = "auto"
    ) -> ProbeSet:
        """Read the files in `root/<group>/`, at any depth.

        Args:
            root: A directory with one subdirectory per group.
            attribute: The attribute whose groups the subdirectories are.
            identity: A function from a file's path, relative to `root`, to its person, or None
                if every file is another person. "auto" reads `root/<group>/<person>/`, and raises
                if it is ambiguous whether the subdirectories are people.
        """
        paths, groups, identities, source = read_group_directories(Path(root), attribute, identity)
        return cls(paths, {attribute: groups}, identities, source=source)

    @classmethod
    def fairface(
        cls,
        split: str = "validation",
        padding: float = 0.25,
        directory: str | os.PathLike[str] | None = None,
    ) -> ProbeSet:
        """Load FairFace, with the attributes `race`, `gender` and `age`.

        Args:
            split: "train" or "validation".
            padding: The margin around each face, 0.25 or 1.25.
            directory: A local copy. By default `FAIRFACE_DIR`, or else a download from the hub.
        """
        items, labels, source = sources.load_fairface(split, padding, directory)
        return cls(items, labels, source=source)

    @classmethod
    def drawn_faces(cls, per_group: int = 250, seed: int = 0) -> ProbeSet:
        """Generate portraits in three groups of `skin_tone`. They are not evidence about people.

        Args:
            per_group: The number of images per group.
            seed: The random seed.
        """
        images, tones = generate_faces(validate_integer("per_group", per_group), seed)
        return cls(images, {"skin_tone": tones}, source=Source("drawn faces", synthetic=True))

    def balanced(self, attribute: Attribute, per_group: int | None = None) -> ProbeSet:
        """Sample the same number of items from every group. Unlabelled items are excluded.

        Args:
            attribute: An attribute, or several for their intersection.
            per_group: The number of items per group. By default, the size of the smallest group.
        """
        name, column = resolve_attribute(self.labels, attribute)
        sizes = Counter(filter(None, column))
        if not sizes:
            raise UsageError(f"no item has a value for the attribute {name!r}.")
        min_size, smallest_group = min((size, group) for group, size in sizes.items())
        per_group = min_size if per_group is None else validate_integer("per_group", per_group)
        if per_group > min_size:
            is_private = smallest_group in find_private_groups(column, self.identity, self.source)
            group = f"one {name} group" if is_private else f"the {name} group {smallest_group!r}"
            raise UsageError(
                f"per_group is {per_group:,}, but {group} has only {min_size:,} items. Lower "
                "per_group, or exclude the group with without().",
                f"that group is {smallest_group!r}" if is_private else "",
            )
        note = f"took {per_group:,} of each {name}, from {len(self):,} items"
        if unlabelled_count := column.count(None):
            note += f", of which {unlabelled_count:,} have no {name}"
        rows = [row for row in _sample_rows(self, column, per_group) if column[row]]
        return self._select_rows(rows, note)

    def at_most(self, attribute: Attribute, per_group: int, *, images_each: int = 1) -> ProbeSet:
        """Sample up to `per_group` items from every group. Unlabelled items count as a group.

        Args:
            attribute: An attribute, or several for their intersection.
            per_group: The maximum number of items per group.
            images_each: How many images of a person are taken at a time. Verification needs 2 or
                more.
        """
        name, column = resolve_attribute(self.labels, attribute)
        max_size = validate_integer("per_group", per_group)
        rows = _sample_rows(self, column, max_size, validate_integer("images_each", images_each))
        note = f"took {len(rows):,} of {len(self):,} items: up to {per_group:,} of each {name}"
        if unlabelled_count := column.count(None):
            note += f", and of the {unlabelled_count:,} that have none"
        return self._select_rows(rows, note)

    def regroup(self, attribute: str, mapping: GroupMapping) -> ProbeSet:
        """Rename, merge or bin the groups of an attribute.

        Args:
            attribute: The attribute to relabel.
            mapping: Maps old groups to new ones, or to None to remove the label. A key may be a
                tuple or range of groups, and groups without a key are unchanged. A function is
                called with every group, as a number if all groups are numeric.
        """
        name = find_name(attribute, self.labels, "attribute")
        old_column = self.labels[name]
        groups = list_groups(old_column)
        if callable(mapping):
            new_names = _call_mapping(mapping, groups)
        else:
            new_names = _look_up_groups(mapping, groups)
        column = [group and to_label_string(new_names[group]) for group in old_column]
        group_count = len({normalize_name(group) for group in set(column) if group})
        note = f"regrouped {name} from {len(groups):,} values into {group_count:,}"
        if removed_count := column.count(None) - old_column.count(None):
            note += f", which left {removed_count:,} more items with no {name}"
        labels = {**self.labels, name: column}
        return ProbeSet(self.items, labels, self.identity, source=self._annotate_source(note))

    def without(self, attribute: str, *groups: Any) -> ProbeSet:
        """Exclude all items of the given groups.

        Args:
            attribute: The attribute that the groups belong to.
            *groups: The groups to exclude.
        """
        name = find_name(attribute, self.labels, "attribute")
        candidates, noun = list_groups(self.labels[name]), f"{name} group"
        excluded = [find_name(group, candidates, noun, is_private=True) for group in groups]
        rows = [row for row, group in enumerate(self.labels[name]) if group not in excluded]
        private_groups = find_private_groups(self.labels[name], self.identity, self.source)
        names = dict.fromkeys("an unnamed group" if x in private_groups else x for x in excluded)
        note = f"left out {len(self) - len(rows):,} items whose {name} is {' or '.join(names)}"
        return self._select_rows(rows, note) if excluded else self

    def _annotate_source(self, note: str) -> Source:
        return replace(self.source, notes=(*self.source.notes, note))

    def _select_rows(self, rows: Sequence[int], note: str) -> ProbeSet:
        return ProbeSet(
            [self.items[row] for row in rows],
            {name: [column[row] for row in rows] for name, column in self.labels.items()},
            None if self.identity is None else [self.identity[row] for row in rows],
            source=self._annotate_source(note),
        )


def _call_mapping(function: Callable[[Any], Any], groups: list[str]) -> dict[str, Any]:
    """Return each group's new name, from calling `function`."""
    numbers = [parse_number(group) for group in groups]
    values = groups if None in numbers else numbers
    try:
        return {group: function(value) for group, value in zip(groups, values, strict=True)}
    except TypeError as error:
        if None not in numbers or not any(numbers):
            raise
        raise UsageError(
            "regroup() passed strings to mapping, since not every value is a number. "
            "Exclude the non-numeric values with without(), or map them to None first.",
            f"{groups[numbers.index(None)]!r} is not a number ({format_exception(error)})",
        ) from None


def _look_up_groups(mapping: Mapping[Any, Any], groups: list[str]) -> dict[str, Any]:
    """Return each group's new name, from `mapping`."""
    new_names = {
        normalize_name(to_label_string(old_name) or ""): new_name
        for key, new_name in mapping.items()
        for old_name in (key if isinstance(key, tuple | range | frozenset) else [key])
    }
    normalized = {normalize_name(group) for group in groups}
    unmapped = normalized - set(new_names)
    for old_name in sorted(set(new_names) - normalized):
        # A mapping may cover groups that this probe set lacks, but a close match is a typo.
        is_numeric = parse_number(old_name) is not None
        is_typo = not is_numeric and get_close_matches(old_name, unmapped, cutoff=0.85)
        if is_typo or unmapped == normalized:
            find_name(old_name, groups, "group", is_private=True)
    return {group: new_names.get(normalize_name(group), group) for group in groups}


def _sample_rows(
    probe_set: ProbeSet, column: Column, per_group: int, chunk_size: int = 1
) -> list[int]:
    """Return up to `per_group` row indices per group, independently of the order of the rows.

    Each identity's rows are split into chunks of `chunk_size`, which are taken round-robin across
    identities. Incomplete chunks come after all complete ones, and duplicate items come last.
    With a role column, an identity's rows alternate between references and probes.
    Baselines store a digest of the selected rows, so the selection must not change.
    """
    names = _compute_portable_names(probe_set.items)
    identity = probe_set.identity or (None,) * len(probe_set)
    # A hash shuffles the rows. Duplicate items are ordered by their labels, never by their index.
    sort_keys = [
        hash_bytes(name.encode(errors="backslashreplace")) + repr(tuple(row_labels))
        for name, *row_labels in zip(names, identity, *probe_set.labels.values(), strict=True)
    ]
    occurrence_counts: Counter[object] = Counter()
    image_counts: Counter[object] = Counter()
    # The key is (group, duplicate index, chunk index, owner key).
    chunks: defaultdict[tuple[str | None, int, int, object], list[int]] = defaultdict(list)
    order = sorted(range(len(probe_set)), key=sort_keys.__getitem__)
    if chunk_size > 1 and (roles := find_references(probe_set.labels)) is not None:
        owners = encode_labels([repr((column[row], identity[row] or row)) for row in order])
        ranks = rank_within_groups(2 * owners + roles[order])
        order = [order[index] for index in ranks.argsort(kind="stable")]
    for row in order:
        group = column[row]
        item_key, identity_key = (group, names[row]), (group, identity[row] or (names[row],))
        duplicate_index = occurrence_counts[item_key]
        occurrence_counts[item_key] += 1
        image_counts[identity_key] += not duplicate_index
        chunk_index = (image_counts[identity_key] - 1) // chunk_size
        owner_key = (row,) if duplicate_index else identity_key
        chunks[group, duplicate_index, chunk_index, owner_key].append(row)
    rows_by_group: defaultdict[str | None, list[int]] = defaultdict(list)
    for key in sorted(chunks, key=lambda key: (key[1], -len(chunks[key]), key[2])):
        rows_by_group[key[0]] += chunks[key]
    selected = [row for rows in rows_by_group.values() for row in rows[:per_group]]
    if isinstance(probe_set.items[0], EmbeddedImage):  # fastest to read in the table's order
        return sorted(selected)
    return sorted(selected, key=lambda row: (names[row], sort_keys[row]))


def _compute_portable_names(items: Sequence[Any]) -> list[str]:
    """Return a name per item that is independent of row order and of the checkout's location."""
    if not all(isinstance(item, os.PathLike) or has_image_suffix(item) for item in items):
        # The part of a content key after a dash differs between runs.
        return [compute_content_key(item, row).partition("-")[0] for row, item in enumerate(items)]
    paths = [os.path.abspath(item).replace(os.sep, "/") for item in items]  # noqa: PTH100
    prefix = os.path.commonpath(list({path.rpartition("/")[0] + "/" for path in paths}))
    return [unicodedata.normalize("NFC", path[len(prefix) :].lstrip("/")) for path in paths]
