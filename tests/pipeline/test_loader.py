"""How often the loader reads and hashes a file, and files that change during a run."""

import hashlib
import os
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import toys

from pytest_leakage import LeakageError, ProbeSet, embed
from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.pipeline.loader import BatchLoader

FILE_COUNT = 6


@pytest.fixture
def paths(tmp_path):
    """Uncompressed images, so that all files have the same size."""
    paths = [tmp_path / f"{index}.bmp" for index in range(FILE_COUNT)]
    for index, path in enumerate(paths):
        toys.generate_image(index).save(path)
    return paths


@pytest.fixture
def call_counts(paths, monkeypatch):
    """The number of file reads and of hash computations, with file hashes memoized at once."""
    monkeypatch.setattr("pytest_leakage.utils.files.MIN_FILE_AGE_NS", -1e9)
    counts = Counter()

    def count_calls(owner, attribute, counter_name):
        function = getattr(owner, attribute)

        def call_and_count(*args, **kwargs):
            counts[counter_name] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, call_and_count)

    count_calls(Path, "open", "reads")
    local_hashlib = SimpleNamespace(**vars(hashlib))  # so that other libraries' calls do not count
    monkeypatch.setattr("pytest_leakage.utils.files.hashlib", local_hashlib)
    count_calls(local_hashlib, "sha256", "hashes")
    count_calls(local_hashlib, "file_digest", "hashes")
    return counts


def create_loader(paths):
    return BatchLoader(paths, True, DeviceRequest("cpu"))


def load_pixels(loader):
    return [image.tobytes() for batch in loader.iter_batches(loader.keys) for image in batch.items]


@pytest.mark.parametrize(("buffer_size", "reads_per_file"), [(1_000_000, 1), (0, 2)])
def test_file_is_hashed_once_and_read_once_if_buffered(
    paths, call_counts, monkeypatch, buffer_size, reads_per_file
):
    monkeypatch.setattr("pytest_leakage.pipeline.loader.MAX_BUFFERED_BYTES", buffer_size)
    expected = [toys.generate_image(index).tobytes() for index in range(FILE_COUNT)]
    call_counts.clear()  # under xdist, the plugin hashes each fixture's origin
    assert load_pixels(create_loader(paths)) == expected
    assert call_counts == {"reads": reads_per_file * FILE_COUNT, "hashes": FILE_COUNT}


def test_second_loader_computes_keys_without_reading_files(paths, call_counts):
    expected = create_loader(paths).keys
    call_counts.clear()
    assert create_loader(paths).keys == expected
    assert not call_counts


@pytest.mark.parametrize("min_file_age_ns", [-1e9, 1e12])
@pytest.mark.parametrize("buffer_size", [1_000_000, 0])
def test_file_rewritten_after_hashing_is_an_error(paths, monkeypatch, buffer_size, min_file_age_ns):
    monkeypatch.setattr("pytest_leakage.pipeline.loader.MAX_BUFFERED_BYTES", buffer_size)
    monkeypatch.setattr("pytest_leakage.utils.files.MIN_FILE_AGE_NS", min_file_age_ns)
    loader, original_stat = create_loader(paths), paths[0].stat()
    time.sleep(0.02)
    toys.generate_image(99).save(paths[0])
    os.utime(paths[0], ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    with pytest.raises(LeakageError, match="changed during the run"):
        load_pixels(loader)


def test_error_in_a_model_does_not_wait_for_the_hashing(paths, monkeypatch):
    hashed_indices = []

    def read_slowly(item, index):
        hashed_indices.append(index)
        time.sleep(0.01)

    monkeypatch.setattr("pytest_leakage.pipeline.loader.read_unhashed_item", read_slowly)
    with pytest.raises(LeakageError, match="must be a function"):
        embed(ProbeSet(paths * 200, {"group": ["any"] * 200 * FILE_COUNT}), "no model")
    assert len(hashed_indices) < 600
