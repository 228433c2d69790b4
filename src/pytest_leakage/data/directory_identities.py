"""Infer each file's identity from the subdirectories in `root/<group>/`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from statistics import median

from pytest_leakage.data.directory_names import (
    INVARIANT_ATTRIBUTE_WORDS,
    PERSON_WORDS,
    is_non_person_name,
    is_partition_name,
    is_person_attribute,
    split_words,
)
from pytest_leakage.errors import UsageError

MIN_PEOPLE_PER_GROUP = 5
MAX_CATEGORIES_PER_GROUP = 50
MIN_SHARD_SIZE = 100
MAX_FILES_PER_PERSON = 1000
MAX_SHARED_FRACTION = 0.1
MIN_NAME_FRACTION = 0.8
_ID_PATTERN = re.compile(r"((face|v)[ _-]?)?\d{1,6}", re.IGNORECASE)
"""Ids that also read as a year, a month, a version or a storage term."""
_PREFIXED_ID_PATTERN = re.compile(r"face[ _-]?\d+|v[ _-]?\d{3,}", re.IGNORECASE)

type Level = Counter[tuple[str, str]]
"""The number of files in each (group, subdirectory) at one depth."""


def infer_identities(paths: Sequence[PurePath], attribute: str) -> list[str | None] | None:
    """Return each file's person, or None if no subdirectories are people. Raise if ambiguous.

    `paths` are relative to the root. Levels that are not people, such as genders or shards, are
    skipped. A file outside the people's subdirectories has no identity.
    """
    if is_person_attribute(attribute):
        return None
    is_invariant = not INVARIANT_ATTRIBUTE_WORDS.isdisjoint(split_words(attribute))
    rows = [(path.parts[0], path.parts[1:-1]) for path in paths]
    while level := Counter((group, names[0]) for group, names in rows if names):
        is_last_level = all(len(names) < 2 for _, names in rows)
        if not _may_be_numbered_people(level, is_last_level) and (
            skipped := _find_non_person_directories(level, is_invariant)
        ):
            rows = [
                (group, names[1:] if names and (group, names[0]) in skipped else names)
                for group, names in rows
            ]
        elif level.total() == len({name for _, name in level}):
            break  # one file per name, which is what no identity means
        else:
            is_shared = _is_shared_between_groups(level)
            _require_people(level, is_shared, is_invariant)
            # With a shared name, each group numbers its own people.
            return [
                (f"{group}/{names[0]}" if is_shared else names[0]) if names else None
                for group, names in rows
            ]
    return None


def _may_be_numbered_people(level: Level, is_last_level: bool) -> bool:
    """Return whether names such as `2000` are distributed like ids: many, each in one group."""
    group_count = len({group for group, _ in level})
    if group_count < 2 or len(level) < MIN_PEOPLE_PER_GROUP * group_count or _is_shard_sized(level):
        return False
    if all(_PREFIXED_ID_PATTERN.fullmatch(name) for _, name in level):
        return True
    # Without its group's name, `black_batch1` recurs in the other groups.
    suffixes = Counter(
        (group, " ".join(word for word in split_words(name) if word not in split_words(group)))
        for group, name in level
    )
    return not _is_shared_between_groups(suffixes) and all(
        _ID_PATTERN.fullmatch(name) or (is_last_level and is_partition_name(name))
        for _, name in level
    )


def _is_shard_sized(level: Level) -> bool:
    size, sizes = median(level.values()), Counter(level.values())
    return size >= MAX_FILES_PER_PERSON or (
        size >= MIN_SHARD_SIZE and 2 * sizes.most_common(1)[0][1] > len(level)
    )


def _find_non_person_directories(level: Level, is_invariant: bool) -> set[tuple[str, str]]:
    names_by_group = defaultdict(list)
    for group, name in level:
        names_by_group[group].append(name)
    directories: set[tuple[str, str]] = set()
    for group, names in names_by_group.items():
        matches = [name for name in names if is_non_person_name(name, group)]
        if 2 * len(matches) >= len(names):  # among people, a rare match is a name such as June
            directories.update((group, name) for name in matches)
    if directories:
        return directories
    is_wrapper = len(level) == len(names_by_group) and not all(
        _is_numbered_person(name) for _, name in level
    )
    # A person has one race, so a word that recurs in the groups of race is another attribute.
    is_category = (
        is_invariant
        and _is_shared_between_groups(level)
        and len({name for _, name in level}) <= MAX_CATEGORIES_PER_GROUP
        and not any(character.isdigit() for _, name in level for character in name)
        and all(count > 1 for count in Counter(name for _, name in level).values())
    )
    return set(level) if is_wrapper or is_category else set()


def _is_shared_between_groups(level: Level) -> bool:
    group_counts = Counter(name for _, name in level)
    shared_count = sum(count > 1 for count in group_counts.values())
    return shared_count > MAX_SHARED_FRACTION * len(group_counts)


def _is_numbered_person(name: str) -> bool:
    words = split_words(name)
    return any(map(str.isdigit, words)) and not PERSON_WORDS.isdisjoint(words)


def _require_people(level: Level, is_shared: bool, is_invariant: bool) -> None:
    """Raise unless the names and sizes of the subdirectories show that each is one person."""
    names = sorted({name for _, name in level})
    count_per_group = len(level) / len({group for group, _ in level})
    # An id has a number, and a full name has several words. A single word may be a country.
    word_lists = [split_words(name) for name in names]
    name_count = sum(len(words) > 1 or "".join(words).isdigit() for words in word_lists)
    are_ids = is_invariant and all(map(_ID_PATTERN.fullmatch, names))  # years are nested in ages
    if not are_ids and 2 * sum(map(is_partition_name, names)) >= len(names):
        are_people = False
    elif all(map(_is_numbered_person, names)):
        are_people = is_invariant or not is_shared
    else:
        are_people = (
            not (is_shared or _is_shard_sized(level))
            and count_per_group >= MIN_PEOPLE_PER_GROUP
            and (
                name_count >= MIN_NAME_FRACTION * len(names)
                or count_per_group > MAX_CATEGORIES_PER_GROUP
            )
        )
    if not are_people:
        raise UsageError(
            f"the groups have {len(level):,} subdirectories, which may or may not be people. In "
            "the fixture leakage_probe_set, return ProbeSet.from_folders(root, attribute, "
            "identity=...) with `lambda path: path.parent` if each subdirectory is another person, "
            "`lambda path: path.parent.name` if equal names are one person, or None if they are "
            "not people. Or use a label table.",
            f"the subdirectories: {', '.join(names[:5])}",
        )
