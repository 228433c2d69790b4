"""Read a directory of identities, and split each identity's images 80:10:10."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from pytest_leakage import LeakageError, ProbeSet
from pytest_leakage.explain import load_image

from .files import hash_file, hash_json

MIN_IMAGES_PER_IDENTITY = 3  # one per split


@dataclass(frozen=True)
class ImageRecord:
    path: Path
    digest: str
    class_index: int

    def load_image(self) -> Image.Image:
        if _hash_image(self.path) != self.digest:
            raise LeakageError(f"{self.path} changed during the run. Run the command again.")
        return load_image(self.path)


@dataclass(frozen=True)
class Dataset:
    class_names: list[str]
    train: list[ImageRecord]
    validation: list[ImageRecord]
    test: list[ImageRecord]
    duplicate_count: int

    @property
    def fingerprint(self) -> str:
        splits = self.train, self.validation, self.test
        return hash_json([[(row.digest, row.class_index) for row in split] for split in splits])


def iter_images(records: list[ImageRecord]) -> Iterator[Image.Image]:
    return (record.load_image() for record in records)


def load_dataset(directory: Path, min_images: int, seed: int) -> Dataset:
    """Return the splits. Duplicate files are dropped, since they would leak test images."""
    probe_set = ProbeSet.from_folders(directory, "person")
    file_counts = Counter(probe_set.labels["person"])
    paths_by_name: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    first_seen: dict[str, tuple[str, Path]] = {}
    for path, name in zip(probe_set.items, probe_set.labels["person"], strict=True):
        if name and file_counts[name] >= min_images:
            digest = _hash_image(path)
            first_name, first_path = first_seen.setdefault(digest, (name, path))
            if first_name != name:
                raise LeakageError(
                    f"{first_path} and {path} are the same image under two identities. Remove one."
                )
            paths_by_name[name][digest] = first_path

    names = sorted(name for name, paths in paths_by_name.items() if len(paths) >= min_images)
    if len(names) < 2:
        raise LeakageError(
            f"expected at least 2 identities with {min_images} or more distinct images, but "
            f"{directory} has {len(names)}. Add images, or lower --min-images."
        )

    train, validation, test = [], [], []
    for class_index, name in enumerate(names):
        digests = sorted(paths_by_name[name], key=lambda digest: hash_json(seed, digest))
        records = [ImageRecord(paths_by_name[name][key], key, class_index) for key in digests]
        held_out_count = max(1, round(len(records) / 10))
        test += records[:held_out_count]
        validation += records[held_out_count : 2 * held_out_count]
        train += records[2 * held_out_count :]
    duplicate_count = sum(file_counts[name] - len(paths_by_name[name]) for name in names)
    return Dataset(names, train, validation, test, duplicate_count)


def _hash_image(path: Path) -> str:
    try:
        return hash_file(path)
    except OSError as error:
        raise LeakageError(f"an image cannot be read. Restore or remove it.\n  {error}") from None
