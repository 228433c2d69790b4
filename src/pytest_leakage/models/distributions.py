"""Tell first-party source files from those of the standard library and installed distributions."""

import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib.metadata import Distribution, distributions
from pathlib import Path

from pytest_leakage.utils.files import hash_json

PLUGIN_DIRECTORY = Path(__file__).resolve().parents[1]
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# A line of RECORD that lies under a top-level module, which excludes scripts and metadata.
RECORD_LINE = re.compile(r"^(\w+)((?:[/.][^,\n]*)?,\w+=.*)$", re.MULTILINE)
# These contain the path of the environment or of the checkout.
ENVIRONMENT_FILE = re.compile(r"^_+editable|\.(pyc|pth),")


def is_first_party(path: Path) -> bool:
    """Return whether the resolved `path` is outside Python, this plugin and every `RECORD`.

    The source of an editable install is in no `RECORD`.
    """
    is_standard = path.is_relative_to(STANDARD_LIBRARY) and "site-packages" not in path.parts
    return not (is_standard or path.is_relative_to(PLUGIN_DIRECTORY) or _find_owners(path))


def hash_distributions(paths: Iterable[Path]) -> list[str]:
    """Hash the content of the distributions that installed `paths`, as their `RECORD` states it.

    A version would not do, since `pip install .` keeps it when the code changes. The requirements
    of a distribution installed from a path or URL count too, as they may be the team's own.
    """
    pending = list({owner for path in paths for owner in _find_owners(path)})
    hashes, visited_requirements = set(), set[str]()
    while pending:
        distribution = pending.pop()
        hashes.add(_hash_record(distribution))
        for name in _get_local_requirements(distribution) - visited_requirements:
            visited_requirements.add(name)
            pending += distributions(name=name)
    return sorted(hashes)


def _find_owners(path: Path) -> list[Distribution]:
    """Return the distributions that installed the top-level module that contains `path`."""
    for top_level in (path, *path.parents):
        if (directory := top_level.parent).is_dir():
            owners = _index_distributions(directory, directory.stat().st_mtime_ns)
            if match := owners.get(top_level.name.partition(".")[0]):
                return match
    return []


@cache
def _index_distributions(directory: Path, mtime_ns: int) -> dict[str, list[Distribution]]:
    """Index the distributions in `directory` by top-level name. `mtime_ns` expires the memo."""
    owners = defaultdict[str, list[Distribution]](list)
    for metadata_directory in directory.glob("*.dist-info"):
        distribution = Distribution.at(metadata_directory)
        for name in {name for name, _ in _read_record(distribution)}:
            owners[name].append(distribution)
    return dict(owners)


def _read_record(distribution: Distribution) -> list[tuple[str, str]]:
    lines = RECORD_LINE.findall(distribution.read_text("RECORD") or "")
    return [(name, rest) for name, rest in lines if not ENVIRONMENT_FILE.search(name + rest)]


def _hash_record(distribution: Distribution) -> str:
    return hash_json(sorted(_read_record(distribution)))


def _get_local_requirements(distribution: Distribution) -> set[str]:
    if not distribution.read_text("direct_url.json"):
        return set()
    requirements = [text for text in distribution.requires or () if "extra ==" not in text]
    return {re.split(r"[^\w.-]", text)[0] for text in requirements}
