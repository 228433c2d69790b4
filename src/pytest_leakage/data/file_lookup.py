"""Resolve the file names in a label table to paths."""

from collections.abc import Sequence
from pathlib import Path

from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import select_evenly_spaced

SAMPLE_SIZE = 9
IMPLIED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".JPG", ".JPEG", ".PNG")


def locate_files(names: Sequence[str], table_path: Path, directory: Path | None) -> list[Path]:
    """Return the path of each name, relative to `directory` or by default to the table.

    If no sampled name exists there, the names may omit a suffix or, without `directory`, up to
    two levels of subdirectories. Files that are still missing are reported when they are read.
    """
    base = directory or (table_path if table_path.is_dir() else table_path.parent)
    sample = [names[index] for index in select_evenly_spaced(len(names), SAMPLE_SIZE)]
    suffix = ""
    if not any((base / name).is_file() for name in sample):
        matches = _find_locations(sample, [base])
        if not matches and directory is None:
            parents = [table_path.parent] if table_path.is_dir() else []
            subdirectories = [*base.glob("[!.]*/"), *base.glob("[!.]*/[!.]*/")]
            matches = _find_locations(sample, parents + subdirectories)
        if len(matches) > 1:
            raise UsageError(
                f"the table's file names match in {len(matches):,} locations. Give complete paths "
                "in the table, or pass ProbeSet.from_table(path, directory=...).",
                ", ".join(f"{parent / sample[0]}{suffix}" for parent, suffix in matches[:5]),
            )
        base, suffix = matches[0] if matches else (base, "")
    return [base / (name + suffix) for name in names]


def _find_locations(sample: list[str], directories: list[Path]) -> list[tuple[Path, str]]:
    """Return each (directory, suffix) with which all names in `sample` exist."""
    locations: dict[tuple[Path, str], tuple[Path, str]] = {}
    for directory in sorted(directories):
        for suffix in ("", *IMPLIED_SUFFIXES):
            if all((directory / (name + suffix)).is_file() for name in sample):
                # A symlink, or a file system that ignores case, repeats a location.
                locations.setdefault((directory.resolve(), suffix.lower()), (directory, suffix))
    return list(locations.values())
