"""Read a table of pairs: find its score, its two sides' columns, and its attributes."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from pytest_leakage.data.items import has_image_suffix
from pytest_leakage.data.labels import Column, find_name, normalize_name, to_label_string
from pytest_leakage.data.pair_columns import (
    EncodedColumn,
    encode_column,
    encode_sides,
    normalize_identity,
    to_genuine_mask,
)
from pytest_leakage.data.readers import pair_lists
from pytest_leakage.data.readers.columns import (
    FILE_COLUMN_ALIASES,
    FILE_COLUMNS,
    LongTableOptions,
    Table,
    pop_column,
    select_scalar_columns,
)
from pytest_leakage.data.readers.formats import read_table, wrap_table_errors
from pytest_leakage.data.readers.identity_columns import IDENTITY_COLUMNS
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Bools
from pytest_leakage.utils.validation import MAX_GROUPS, MAX_LISTED_PAIRS

SIMILARITY_COLUMNS = (
    *("score", "scores", "similarity", "similarity score", "match score", "comparison score"),
    *("cosine", "cosine similarity", "sim", "confidence"),
)
DISTANCE_COLUMNS = ("distance", "dist", "euclidean distance", "l2 distance", "cosine distance")
GENUINE_COLUMNS = (
    *("is genuine", "genuine", "is same", "issame", "same", "same person", "is mated", "mated"),
    *("label", "truth", "ground truth", "target"),
)
"""Not `match`, which is as often the matcher's own decision."""
FILE_STEMS = (*map(normalize_name, FILE_COLUMNS), *FILE_COLUMN_ALIASES, "p", "template")
IDENTITY_STEMS = (*map(normalize_name, IDENTITY_COLUMNS), "person", "subject", "speaker")
AMBIGUOUS_STEMS = ("id", "name", "")
"""These identify a person in some tables, and an image in others."""
SIDE_NAMES = (
    *(("1", "2"), ("a", "b"), ("left", "right"), ("first", "second"), ("x", "y")),
    *((first, "probe") for first in ("reference", "ref", "gallery")),
    *(("reference", "query"), ("gallery", "query"), ("enrol", "test"), ("document", "selfie")),
)
_DISTANCE = r"distance|dissimilarity|\bdist\b"
_SIMILARITY = r"similarity|cosine|confidence|\bsim\b"
_OTHER_MEASURE = r"quality|liveness|spoof|detect|blur|\b(det|pad|pose|age|gender|race|skin)\b"
"""In the name of a score that is not the matcher's."""
_SELECTION_HINT = (
    "Select the matcher's column with the setting leakage_pair_score_column, or with "
    "from_table(path, score=...)."
)
BFW_COLUMNS = ("p1", "p2", "label", "id1", "id2", "att1", "att2")


class PairTable(NamedTuple):
    scores: Any
    score_name: str
    """The normalized name of the column of scores, or ""."""
    is_genuine: Bools
    labels: dict[str, Any]
    side_labels: dict[str, EncodedColumn]
    identity: EncodedColumn | None
    files: EncodedColumn | None
    source_name: str
    base: Path
    """The path that `locate_files` resolves relative file names against."""

    @property
    def is_distance(self) -> bool:
        return bool(re.search(_DISTANCE, self.score_name))

    @property
    def is_similarity(self) -> bool:
        """False for a name such as `score`, which gives no direction."""
        return not self.is_distance and bool(re.search(_SIMILARITY, self.score_name))


def read_pair_table(path: Path, score: str | None, labels_path: Path | None) -> PairTable:
    """`score` names the column of scores, and `labels_path` is a label table to join."""
    table, source_name, base = _read_columns(path, score)
    with wrap_table_errors(path):
        if not (count := max(map(len, table.values()), default=0)):
            raise UsageError("the table has no rows.")
        scores, score_name = _pop_scores(table, score)
        flags, sides = pop_column(table, *GENUINE_COLUMNS), _pop_sides(table)
        is_genuine = None if flags is None else to_genuine_mask(flags, count)
        identity, files = _pop_keys(sides, count, is_genuine)
        if is_genuine is None:
            is_genuine = _compare_identities(identity)
        if identity is None and (cells := pop_column(table, *IDENTITY_STEMS)) is not None:
            codes, names = encode_column(cells, count, "identity", normalize_identity)
            identity = EncodedColumn(np.stack([codes, np.where(is_genuine, codes, -1)]), names)
        if scores is None and (files is None or (files.codes < 0).any()):
            raise UsageError(
                "the table needs a column called score or distance, or two files in every row, "
                f"as file1 and file2. {_SELECTION_HINT}"
            )
        labels = {name: cells for name, cells in table.items() if _is_categorical(cells)}
        side_labels = {
            stem: encode_sides(cells, count, stem)
            for stem, cells in sides.items()
            if _is_categorical(cells[0])
        }
    if source_name == "BFW":
        side_labels = _split_bfw_subgroups(side_labels["att"])
    if labels_path:
        side_labels |= _join_labels(labels_path, identity, files)
    side_labels = {name: _merge_spellings(column) for name, column in side_labels.items()}
    labels |= {name: _merge_sides(column) for name, column in side_labels.items()}
    if not labels:
        raise UsageError(
            "the pairs have no attribute. Add a column such as race, or give a label table with "
            "the setting leakage_pair_labels or from_table(path, labels=...).",
            str(path),
        )
    return PairTable(
        scores, score_name, is_genuine, labels, side_labels, identity, files, source_name, base
    )


def _read_columns(path: Path, score: str | None) -> tuple[Table, str, Path]:
    """Return the columns, the probe set's name, and where relative file names start."""
    with wrap_table_errors(path):
        if lists := pair_lists.find_rfw_lists(path):
            return (
                pair_lists.read_rfw_lists(lists),
                "RFW",
                path.parent if path.name == "txts" else path,
            )
        if pair_lists.is_pair_list(path):
            return pair_lists.read_pair_list(path), "a pair list", path
    names = [*SIMILARITY_COLUMNS, *DISTANCE_COLUMNS, *GENUINE_COLUMNS, *filter(None, [score])]
    expected = "a column called score, or the columns file1 and file2"

    def is_needed(name: str, header: Collection[str]) -> bool:
        """BFW's other columns abbreviate att, or are the scores of its four models."""
        is_bfw = all(column in header for column in BFW_COLUMNS)
        return not is_bfw or name in (*BFW_COLUMNS, normalize_name(score or ""))

    table = read_table(
        path,
        names,
        lambda row: bool(_find_sides(row)),
        expected,
        LongTableOptions(MAX_LISTED_PAIRS, is_needed),
    )
    table = select_scalar_columns(table)
    pop_column(table, "fold")
    if not table.keys() >= set(BFW_COLUMNS):
        return table, "a table of pairs", path
    return {x: table[x] for x in table if is_needed(normalize_name(x), table)}, "BFW", path


def _split_bfw_subgroups(subgroups: EncodedColumn) -> dict[str, EncodedColumn]:
    parts = [name.removesuffix("s").partition("_") for name in subgroups.names]
    return {
        "subgroup": subgroups,
        "ethnicity": subgroups._replace(names=[part[0] for part in parts]),
        "gender": subgroups._replace(names=[part[2] for part in parts]),
    }


def _pop_scores(table: Table, score: str | None) -> tuple[Any, str]:
    """Remove and return the scores or None, and their column's normalized name."""
    candidates = [
        name
        for name in table
        if re.search(f"score|{_SIMILARITY}|{_DISTANCE}", normalize_name(name))
        and not re.search(_OTHER_MEASURE, normalize_name(name))
    ]
    if score is not None:
        name = find_name(score, table, "column")
    elif not candidates:
        return None, ""
    elif len(candidates) > 1:
        raise UsageError(
            f"the table has {len(candidates)} columns that may hold the scores: "
            f"{', '.join(map(repr, candidates))}. {_SELECTION_HINT}"
        )
    elif normalize_name(name := candidates[0]) not in (*SIMILARITY_COLUMNS, *DISTANCE_COLUMNS):
        # Otherwise a column such as `vendor_score` would be ignored, and the files scored instead.
        raise UsageError(
            f"the table has no column called score or distance, but has {name!r}. "
            f"{_SELECTION_HINT} To score the table's files, remove it."
        )
    columns = {x: table.pop(x) for x in {name, *candidates}}
    return columns[name], normalize_name(name)


def _find_sides(names: Any) -> dict[str, tuple[str, str]]:
    """Return, by stem, the two `names` that differ only in a side, as file1 and file2 do."""
    columns = {normalize_name(name): name for name in names}
    sides: dict[str, tuple[str, str]] = {}
    for first, second in SIDE_NAMES:
        gap = " ?" if first.isdigit() else " "
        for text, name in columns.items():
            match = re.fullmatch(rf"(?:(.+?){gap}|^){first}(?: (.+))?", text)
            if not match:
                continue
            start = text.index(first, match.end(1) if match[1] else 0)
            if other := columns.get(text[:start] + second + text[start + len(first) :]):
                sides.setdefault(" ".join(filter(None, match.groups())), (name, other))
    return sides


def _pop_sides(table: Table) -> dict[str, tuple[Any, Any]]:
    return {stem: (table.pop(a), table.pop(b)) for stem, (a, b) in _find_sides(table).items()}


def _pop_keys(
    sides: dict[str, tuple[Any, Any]], count: int, is_genuine: Bools | None
) -> tuple[EncodedColumn | None, EncodedColumn | None]:
    """Remove and return the columns of the two identities and of the two files."""
    identity = files = None
    for stem in dict.fromkeys([*IDENTITY_STEMS, *FILE_STEMS, *AMBIGUOUS_STEMS]):
        if stem not in sides:
            continue
        cells = sides.pop(stem)
        column = encode_sides(
            cells, count, stem, lambda x: normalize_identity(x).replace("\\", "/")
        )
        is_file = stem in FILE_STEMS
        if stem in AMBIGUOUS_STEMS:
            is_same = column.codes[0] == column.codes[1]
            is_person = is_genuine is None or 2 * is_same[is_genuine].sum() > is_genuine.sum()
            is_file = not is_person or has_image_suffix(cells[0][0])
        if is_file:
            files = files or column
        else:
            identity = identity or column
    return identity, files


def _compare_identities(identity: EncodedColumn | None) -> Bools:
    if identity is None or (identity.codes < 0).any():
        raise UsageError(
            "the table must say which pairs show one person: with a column is_genuine, or with "
            "identity1 and identity2 in every row."
        )
    return np.asarray(identity.codes[0] == identity.codes[1])


def _is_categorical(cells: Any) -> bool:
    """False for ids, timestamps and other scores, which are slow to convert and of no use."""
    return len(set(cells[: 20 * MAX_GROUPS])) <= 10 * MAX_GROUPS


def _merge_spellings(column: EncodedColumn) -> EncodedColumn:
    """Give all spellings of a label the code of the most frequent one."""
    names = list(map(normalize_name, column.names))
    counts = np.bincount(column.codes[column.codes >= 0], minlength=len(names))
    preferred = {names[code]: code for code in np.argsort(-counts, kind="stable")[::-1]}
    return column._replace(codes=np.array([*map(preferred.get, names), -1])[column.codes])


def _merge_sides(column: EncodedColumn) -> Column:
    """Return the label that both sides share, or None."""
    first, second = column.codes
    return column._replace(codes=np.where(first == second, first, -1)).decode_values()


def _join_labels(
    path: Path, identity: EncodedColumn | None, files: EncodedColumn | None
) -> dict[str, EncodedColumn]:
    """Return each side's attributes in the label table at `path`, by file or else by identity."""
    identity_names = (*IDENTITY_STEMS, "name", "id")
    table = select_scalar_columns(read_table(path, (*FILE_COLUMNS, *identity_names)))
    file_cells, identity_cells = (
        pop_column(table, *FILE_COLUMNS),
        pop_column(table, *identity_names),
    )
    candidates = [
        (files, file_cells, _remove_image_suffix),
        (identity, identity_cells, normalize_name),
        (files, file_cells, lambda name: PurePosixPath(_remove_image_suffix(name)).name),
    ]
    with wrap_table_errors(path):
        for keys, cells, normalize in candidates:
            if keys is None or cells is None:
                continue
            table_keys = [normalize(to_label_string(cell) or "") for cell in cells]
            pair_keys = list(map(normalize, keys.names))
            if set(pair_keys).isdisjoint(table_keys):
                continue
            labels = {}
            for name, column in table.items():
                if _is_categorical(column):
                    values = _look_up_labels(table_keys, column, pair_keys)
                    codes, names = encode_column([*values, None], len(values) + 1, name)
                    labels[name] = EncodedColumn(codes[keys.codes], names)
            return labels
        raise UsageError("the label table has no file and no identity that a pair has.")


def _look_up_labels(keys: list[str], cells: Any, requested: list[str]) -> list[Any]:
    """Return the label of each requested key. It is None if the key's rows disagree."""
    labels: dict[str, str | None] = {}
    for key, cell in zip(keys, map(to_label_string, cells), strict=True):
        previous = labels.setdefault(key, cell)
        if normalize_name(previous or "") != normalize_name(cell or ""):
            labels[key] = None
    return [labels.get(key) for key in requested]


def _remove_image_suffix(name: str) -> str:
    name = name.replace("\\", "/").removeprefix("./")
    return name.rpartition(".")[0] if has_image_suffix(name) else name
