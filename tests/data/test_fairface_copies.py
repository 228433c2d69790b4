from unittest import mock

import pytest
from input_files import assert_rejected, encode_grey_png, write_table

from pytest_leakage import ProbeSet
from pytest_leakage.data.images import LazyImage
from pytest_leakage.data.items import compute_content_key

CLASS_NAMES = {
    "age": ["0-2", "3-9"],
    "gender": ["Male", "Female"],
    "race": ["Indian", "Black", "White"],
}
VALIDATION_SHARD = "0.25/validation-00000-of-00001-951dbd63c8724ee1.parquet"


def write_shard(path, levels, races=CLASS_NAMES["race"]):
    """Write a shard with the hub's schema. An image's race is its grey level modulo 3."""
    columns = {
        "image": [{"bytes": encode_grey_png(level), "path": None} for level in levels],
        "age": [level % 2 for level in levels],
        "gender": [level % 2 for level in levels],
        "race": [races.index(CLASS_NAMES["race"][level % 3]) for level in levels],
        "service_test": [True for _ in levels],
    }
    write_table(path, columns, {**CLASS_NAMES, "race": races})


def get_races_by_level(probe_set):
    images = [LazyImage(item, 0, compute_content_key(item, 0)).decode() for item in probe_set.items]
    levels = [image.getpixel((0, 0))[0] for image in images]
    return dict(zip(levels, probe_set.labels["race"], strict=True))


@pytest.fixture(autouse=True)
def mock_download(tmp_path):
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(tmp_path)) as mocked:
        yield mocked


def test_fairface_downloads_one_split_at_the_pinned_revision(tmp_path, mock_download):
    write_shard(tmp_path / VALIDATION_SHARD, range(9))
    probe_set = ProbeSet.fairface()
    mock_download.assert_called_once_with(
        "HuggingFaceM4/FairFace",
        repo_type="dataset",
        revision="54d573cdb8b5af490ba8da9da2799628f6e5c496",
        allow_patterns=["0.25/validation-*.parquet"],
    )
    assert get_races_by_level(probe_set) == {
        level: CLASS_NAMES["race"][level % 3] for level in range(9)
    }
    assert list(probe_set.labels) == ["race", "gender", "age"]
    assert "CC BY 4.0" in probe_set.balanced("race", 2).source.credit


def test_download_error_suggests_fairface_dir(mock_download):
    mock_download.side_effect = ConnectionError("no route")
    assert_rejected(ProbeSet.fairface, match="set FAIRFACE_DIR", private="no route")


def test_fairface_requires_every_shard_and_decodes_each_by_its_metadata(tmp_path, mock_download):
    write_shard(tmp_path / "1.25/train-00000-of-00002-aa.parquet", range(5))
    assert_rejected(ProbeSet.fairface, "train", 1.25, tmp_path, match="1 of this split's 2 files")
    write_shard(
        tmp_path / "1.25/train-00001-of-00002-b.parquet", range(5, 9), CLASS_NAMES["race"][::-1]
    )
    probe_set = ProbeSet.fairface("train", 1.25, tmp_path)
    assert get_races_by_level(probe_set) == {
        level: CLASS_NAMES["race"][level % 3] for level in range(9)
    }
    mock_download.assert_not_called()


def test_embedded_image_sample_is_independent_of_row_order(tmp_path):
    write_shard(tmp_path / "a" / VALIDATION_SHARD, range(30))
    write_shard(tmp_path / "b" / VALIDATION_SHARD, range(30)[::-1])
    forward, backward = (
        ProbeSet.fairface(directory=tmp_path / name).balanced("race", 3) for name in "ab"
    )
    assert get_races_by_level(forward) == get_races_by_level(backward)


@pytest.mark.parametrize("name", ["fairface_label_val.csv", "labels.csv"])
def test_fairface_reads_the_directory_in_fairface_dir(tmp_path, monkeypatch, mock_download, name):
    write_table(tmp_path / name, {"file": ["val/1.jpg"], "race": ["Black"], "service_test": [1]})
    monkeypatch.setenv("FAIRFACE_DIR", str(tmp_path))
    probe_set = ProbeSet.fairface()
    assert (probe_set.items, probe_set.labels) == ((tmp_path / "val/1.jpg",), {"race": ("Black",)})
    mock_download.assert_not_called()


def test_fairface_rejects_invalid_arguments_without_downloading(tmp_path, mock_download):
    assert_rejected(ProbeSet.fairface, "test", match="train and validation")
    assert_rejected(ProbeSet.fairface, "test", match="split='test' with padding=0.25")
    assert_rejected(ProbeSet.fairface, padding=0.5, match="0.25 or 1.25")
    assert_rejected(ProbeSet.fairface, directory=tmp_path / "gone", match="has no", private="gone")
    mock_download.assert_not_called()


def test_real_fairface_images_decode_at_224_pixels(face_data):
    probe_set = ProbeSet.fairface(directory=face_data / "fairface").balanced("race", 2)
    sizes = [
        LazyImage(item, 0, compute_content_key(item, 0)).decode().size for item in probe_set.items
    ]
    assert sizes == [(224, 224)] * 14
