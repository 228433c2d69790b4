"""Find a table's identity column, by its name and by how its values are nested in the groups."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pytest_leakage.data.directory_identities import MIN_SHARD_SIZE
from pytest_leakage.data.directory_names import (
    DEMOGRAPHIC_WORDS,
    INVARIANT_ATTRIBUTE_WORDS,
    TIME_ATTRIBUTE_WORDS,
    split_words,
)
from pytest_leakage.data.labels import MAX_NUMERIC_GROUPS, normalize_name, to_label_string
from pytest_leakage.data.readers.columns import Table, find_column
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.validation import MAX_GROUPS

IDENTITY_COLUMNS = ("identity", "person_id", "subject_id", "speaker_id")
MAX_DISTINCT_FRACTION = 0.9
MAX_CONFLICT_RATIO = 0.25
MAX_NAMED_CONFLICT_RATIO = 0.5
"""For a column whose name suggests people, which leaves room for noisy labels."""
_FLAG_VALUES = frozenset({"true", "false", "yes", "no", "y", "n", "0", "1", "-1"})
_PERSON_STEMS = (
    *("identity", "person", "subject", "subj", "speaker", "participant", "patient"),
    *("individual", "celebrity", "celeb", "user"),
)
_IDENTITY_ALIASES = (
    *(
        f"{stem}{suffix}"
        for suffix in (" id", "id", "", " name", "name", " number", " no")
        for stem in _PERSON_STEMS
    ),
    *("identities", "subjects", "person ids", "subject ids", "pid"),
)
_GENERIC_ALIASES = ("name", "full name", "id", "face id", "client id")
"""Names that as often identify an item."""
_ROLES = "customer|client|employee|student|member|actor|candidate|applicant|volunteer|donor|player"
_ID_SUFFIXES = "id|uid|uuid|guid|idx|index|code|key|hash|number|num|no"
_PERSON_PATTERN = re.compile(rf"({'|'.join(_PERSON_STEMS)}|{_ROLES}) ?({_ID_SUFFIXES}|name)?")
_ID_PATTERN = re.compile(rf"(.* )?({_ID_SUFFIXES}|.?id|guid)")
_SEX_WORDS = frozenset({"gender", "sex", "male", "female"})
_ATTRIBUTE_WORDS = {
    *(DEMOGRAPHIC_WORDS | TIME_ATTRIBUTE_WORDS),
    *("country", "region", "state", "city", "zip", "postal", "site", "language", "dialect"),
    *("accent", "occupation", "ita", "shard", "batch", "fold", "camera"),
    *("width", "height", "size"),
}
"""Attributes that may have many values, each within one group of another attribute."""

type Cells = Sequence[str | None]


def split_identity(table: Table) -> tuple[Table, Any]:
    """Return the attribute columns, and the identity column or None. `table` has no others."""
    name = find_column(table, *IDENTITY_COLUMNS) or infer_identity_column(table)
    identity = None if name is None else table.pop(name)
    if not table:
        raise UsageError(
            "the table needs a column for an attribute, such as race, but has only item, "
            "identity, key or vector columns."
        )
    return table, identity


def infer_identity_column(
    table: Table, joined_labels: Table | None = None, keys: Cells = ()
) -> str | None:
    """Return the column of `table` whose values are people, or None. Raise if it is ambiguous.

    `joined_labels` are the same rows' attributes from another table. If `keys` repeat, they are
    the identity unless a column is named for people.
    """
    columns = table | (joined_labels or {})
    if len(table) + len(joined_labels or ()) < 2:  # the only column is the attribute
        return None
    names = {normalize_name(name): name for name in table}
    aliases = [alias for alias in (*_IDENTITY_ALIASES, *_GENERIC_ALIASES) if alias in names]
    for alias in dict.fromkeys([*aliases, *filter(_PERSON_PATTERN.fullmatch, names)]):
        name = names[alias]
        attributes = {other: cells for other, cells in columns.items() if other != name}
        if _holds_people(alias, _to_cells(table[name]), attributes):
            return name
    if _has_repeats(keys):
        return None
    counts = {name: len(set(map(str, cells))) for name, cells in columns.items()}
    attributes = {name: columns[name] for name in columns if counts[name] <= MAX_NUMERIC_GROUPS}
    candidates = [
        name
        for name in table
        if name not in attributes
        and _ATTRIBUTE_WORDS.isdisjoint(split_words(name))
        and _is_distributed_like_people(_to_cells(table[name]), attributes)
    ]
    ids = [name for name in candidates if _is_id(name, table[name], counts[name])]
    if ids and len({counts[name] for name in candidates}) == 1:  # others are the same people
        return ids[0]
    if candidates:
        raise _create_ambiguity_error(candidates)
    return None


def _holds_people(alias: str, cells: Cells, attributes: Table) -> bool:
    """Return False for a flag, a topic called `subject`, an annotator, or an item's `id`."""
    values = set(filter(None, cells))
    is_flag = all(normalize_name(value) in _FLAG_VALUES for value in values)
    is_topic = (
        alias == "subject"
        and len(values) <= MAX_GROUPS
        and not any(character.isdigit() for value in values for character in value)
    )
    if alias in _IDENTITY_ALIASES and not (is_flag or is_topic or alias.startswith("user")):
        return True
    if alias not in _IDENTITY_ALIASES and (
        is_flag or len(values) == len(cells) - cells.count(None)
    ):
        return False
    ratios = _compute_conflict_ratios(cells, attributes)
    has_many_values = len(values) > MAX_NUMERIC_GROUPS
    if is_flag or is_topic or alias in _GENERIC_ALIASES:
        is_nested = min(ratios.values(), default=1) <= MAX_CONFLICT_RATIO
        return is_nested and (has_many_values or alias not in _GENERIC_ALIASES)
    # A role such as `user` may be the person in the image, or whoever labelled it.
    invariant_ratios = _select_columns(ratios, INVARIANT_ATTRIBUTE_WORDS | _SEX_WORDS)
    is_nested = min((invariant_ratios or ratios).values(), default=0) <= MAX_NAMED_CONFLICT_RATIO
    if invariant_ratios and not is_nested:
        return False
    if not has_many_values and (not is_nested or len(cells) > MIN_SHARD_SIZE * len(values)):
        raise _create_ambiguity_error([alias])
    return True


def _is_distributed_like_people(cells: Cells, attributes: Table) -> bool:
    """Return whether `cells` repeat, are no measurements, and have one sex or race each."""
    if not _has_repeats(cells) or any(
        re.fullmatch(r"-?\d*\.\d*[1-9]\d*", cell or "") for cell in set(cells)
    ):
        return False
    # Sex is tested first: a village has one ethnicity, but not one sex.
    sexes = _select_columns(attributes, _SEX_WORDS)
    for columns in (sexes, _select_columns(attributes, INVARIANT_ATTRIBUTE_WORDS), attributes):
        if ratios := _compute_conflict_ratios(cells, columns, min_expected_count=10):
            return min(ratios.values()) <= MAX_CONFLICT_RATIO
    return False


def _is_id(name: str, cells: Any, value_count: int) -> bool:
    """Return whether `name` is that of an id, or `cells` are too many codes for an attribute."""
    return bool(_ID_PATTERN.fullmatch(normalize_name(name))) or (
        value_count > MAX_GROUPS
        and all(re.search(r"[^\W\d_].*\d", cell) for cell in set(_to_cells(cells)) if cell)
    )


def _compute_conflict_ratios(
    cells: Cells, attributes: Table, min_expected_count: float = 0
) -> dict[str, float]:
    """Return, by attribute, how often rows with equal `cells` differ in it, relative to chance.

    0 means nested, and 1 independent. An attribute is omitted unless chance would give more than
    `min_expected_count` conflicts.
    """
    ratios = {}
    for name, labels in attributes.items():
        pairs: Counter[tuple[str, str]] = Counter()
        for (cell, label), count in Counter(zip(cells, _to_cells(labels), strict=True)).items():
            if cell and label:
                pairs[cell, normalize_name(label)] += count
        sizes = Counter(cell for cell, _ in pairs.elements())
        group_sizes = Counter(label for _, label in pairs.elements())
        row_count = pairs.total()
        chance = 1 - sum((size / row_count) ** 2 for size in group_sizes.values())
        expected_count = chance * sum(size for size in sizes.values() if size > 1)
        if expected_count > min_expected_count:
            ratios[name] = (
                sum(
                    count * (sizes[cell] - count) / max(sizes[cell] - 1, 1)
                    for (cell, _), count in pairs.items()
                )
                / expected_count
            )
    return ratios


def _select_columns(table: Table, words: frozenset[str]) -> Table:
    return {name: table[name] for name in table if not words.isdisjoint(split_words(name))}


def _has_repeats(cells: Cells) -> bool:
    values = list(filter(None, cells))
    return len(set(values)) < MAX_DISTINCT_FRACTION * len(values)


def _to_cells(values: Any) -> Cells:
    return list(map(to_label_string, values))


def _create_ambiguity_error(names: Sequence[str]) -> UsageError:
    return UsageError(
        "the table has no column called identity, but has one whose repeated values may or may "
        "not be people. Rename the column of people to identity (or copy it, to keep it as an "
        "attribute). If each row is another person, add a column identity with the row's number.",
        f"the candidates: {', '.join(names[:5])}",
    )
