"""Read a probe set's directory: its label table, or else one subdirectory per group."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pytest_leakage.data.directory_identities import infer_identities
from pytest_leakage.data.directory_names import is_partition_name, validate_group_names
from pytest_leakage.data.items import has_image_suffix
from pytest_leakage.data.labels import to_label_string
from pytest_leakage.data.private_names import DIRECTORY_SOURCE_NAME
from pytest_leakage.data.readers.parquet_parts import list_parts
from pytest_leakage.data.readers.space_delimited import CELEBA_TABLE_STEM
from pytest_leakage.errors import UsageError, format_exception
from pytest_leakage.results import Source
from pytest_leakage.utils.validation import validate_row_count

type IdentityRule = Callable[[PurePosixPath], Any] | Literal["auto"] | None

IGNORED_NAMES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"})
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".parquet")
LABEL_TABLE_STEMS = ("labels", "metadata", CELEBA_TABLE_STEM)


def find_label_table(directory: Path) -> Path | None:
    """Return the directory's table, itself if it holds Parquet parts, or None if it has groups."""
    entries = sorted(directory.glob("[!.~]*"))  # ~$name.xlsx is Excel's lock file
    tables = [
        path
        for path in entries
        if path.suffix.lower() in TABLE_SUFFIXES or path.name == f"{CELEBA_TABLE_STEM}.txt"
    ]
    matches = ([path for path in tables if path.stem.lower() == stem] for stem in LABEL_TABLE_STEMS)
    if len(named_tables := next(filter(None, matches), [])) == 1:
        return named_tables[0]
    names = [path.name for path in entries if path.is_dir() and path not in tables]
    names = [name for name in names if name.lower() not in IGNORED_NAMES]
    if all(is_partition_name(name) or "=" in name for name in names):  # none can be a group
        if len(tables) == 1:
            return tables[0]
        if all(path.suffix.lower() == ".parquet" for path in tables) and list_parts(directory):
            return directory
    if tables:
        raise UsageError(
            "the labels could be the subdirectories of leakage_probe_set, or a table in it. Give "
            "the table as leakage_probe_set, or move it out of the directory.",
            f"{directory} holds {', '.join(table.name for table in tables[:5])}",
        )
    return None


def read_group_directories(
    root: Path, attribute: str, identity: IdentityRule
) -> tuple[list[Path], list[str], list[Any] | None, Source]:
    """Return the files in `root/<group>/`, their groups and identities, and the description."""
    if not (identity is None or callable(identity) or (type(identity), identity) == (str, "auto")):
        raise UsageError(
            'identity must be "auto", None, or a function from a file\'s path to its person, '
            f"not a {type(identity).__name__}."
        )
    root = root.absolute()
    if not root.is_dir():
        raise UsageError("root does not exist, or is not a directory.", str(root))
    entries = _list_entries(root)
    groups = [entry.name for entry in entries if entry.is_dir()]
    validate_group_names(groups, attribute)
    files = {path: group for group in groups for path in _list_files(root / group)}
    validate_row_count(len(files))
    # If there is no image at all, the files are another type of item, such as audio.
    selected = {path: group for path, group in files.items() if has_image_suffix(path)} or files
    empty_groups = sorted(set(groups) - set(selected.values()))
    if empty_groups or not groups:
        raise UsageError(
            "root (or leakage_probe_set) needs a subdirectory of images for each group, but has "
            f"{len(groups):,} subdirectories, of which {len(empty_groups):,} have no image.",
            f"{root}: none in {', '.join(empty_groups)}" if empty_groups else str(root),
        )
    notes = []
    if ignored_count := len(files) - len(selected) + sum(entry.is_file() for entry in entries):
        notes.append(f"ignored {ignored_count:,} files that are not images in a group's directory")
    root_depth = len(root.parts)
    paths = [PurePosixPath(*path.parts[root_depth:]) for path in selected]
    identities = None
    if callable(identity):
        identities = [to_label_string(identity(path)) for path in paths]
    elif identity and (identities := infer_identities(paths, attribute)):
        notes.append(f"took {len(set(identities) - {None}):,} subdirectories as people")
    source = Source(DIRECTORY_SOURCE_NAME, notes=tuple(notes))
    return list(selected), list(selected.values()), identities, source


def _list_entries(directory: Path) -> list[Path]:
    """Return the directory's sorted entries, without hidden and operating system files."""
    try:
        entries = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
        entries = [path for path in entries if path.name.lower() not in IGNORED_NAMES]
        for entry in entries:
            entry.stat()  # raises for a dangling symlink, which may be an entire group
    except OSError as error:
        message = "the probe set's directory has a broken link, or an entry that cannot be read."
        raise UsageError(message, format_exception(error)) from None
    return entries


def _list_files(directory: Path) -> Iterator[Path]:
    for entry in _list_entries(directory):
        yield from _list_files(entry) if entry.is_dir() else [entry]
