"""Read the pair lists of LFW and RFW, whose lines are `name n1 n2` or `name1 n1 name2 n2`."""

import re
from pathlib import Path

from pytest_leakage.data.readers.columns import Table
from pytest_leakage.data.readers.text import read_text
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.validation import validate_row_count

MAX_LIST_BYTES = 20_000_000
RFW_RACES = ("African", "Asian", "Caucasian", "Indian")
_RFW_NAMES = {f"{race}_pairs.txt": race for race in RFW_RACES}
_PAIR = re.compile(r"([^\s,;]+)[\s,;]+(\d+)[\s,;]+(?:([^\s,;]+)[\s,;]+)?(\d+)[\s,;]*")
_HEADER = re.compile(r"(\d+)(?:\s+(\d+))?|name[,;]imagenum1[,;]imagenum2[,;]?")
"""The number of folds and of genuine pairs in each, or the header of LFW's CSV copy."""


def find_rfw_lists(path: Path) -> list[Path]:
    """Return RFW's lists in its root directory, in `txts`, or in a flat copy of that."""
    patterns = ("*_pairs.txt", "*/*_pairs.txt", "txts/*/*_pairs.txt") if path.is_dir() else ()
    return sorted(x for pattern in patterns for x in path.glob(pattern) if x.name in _RFW_NAMES)


def is_pair_list(path: Path) -> bool:
    """Return whether the file starts with two pairs, or with a list's header and a pair."""
    if path.suffix.lower() not in (".txt", ".csv") or path.stat().st_size > MAX_LIST_BYTES:
        return False
    lines = list(filter(None, map(str.strip, read_text(path)[:2000].splitlines())))
    if len(lines) < 2 or not _PAIR.fullmatch(lines[1]):
        return False
    return bool(_HEADER.fullmatch(lines[0]) or _PAIR.fullmatch(lines[0]))


def read_rfw_lists(paths: list[Path]) -> Table:
    """Return the columns of all lists, with each list's race. RFW reuses ids across races."""
    table: Table = {}
    for path in paths:
        race = _RFW_NAMES[path.name]
        columns = {k: [f"{race}/{x}" for x in cells] for k, cells in read_pair_list(path).items()}
        columns["race"] = [race] * len(columns["file1"])
        for name, cells in columns.items():
            table.setdefault(name, []).extend(cells)
    return table


def read_pair_list(path: Path) -> Table:
    """Return the columns identity1, identity2, file1 and file2. The files have no suffix."""
    lines = [(n, x.strip()) for n, x in enumerate(read_text(path).splitlines(), 1) if x.strip()]
    if header := lines and _HEADER.fullmatch(lines[0][1]):
        del lines[0]
    validate_row_count(len(lines))
    table: Table = {name: [] for name in ("identity1", "file1", "identity2", "file2")}
    for line_number, line in lines:
        if not (match := _PAIR.fullmatch(line)):
            raise UsageError(
                f"line {line_number:,} of the pair list is neither `name n1 n2` nor "
                "`name1 n1 name2 n2`.",
                path.name,
            )
        for side, name, number in ((1, match[1], match[2]), (2, match[3] or match[1], match[4])):
            table[f"identity{side}"].append(name)
            table[f"file{side}"].append(f"{name}/{name}_{int(number):04}")
    if header and header[1] and len(lines) != (count := 2 * int(header[1]) * int(header[2] or 1)):
        raise UsageError(
            f"the pair list has {len(lines):,} pairs, but its first line announces {count:,}. "
            "Restore the file, or delete that line."
        )
    return table
