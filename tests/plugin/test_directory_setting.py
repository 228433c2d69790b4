"""A directory as leakage_probe_set: which labels are read, and which layouts are rejected."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toys
from PIL import Image


@pytest.fixture
def photos(project):
    """Two subdirectories that have nothing to do with race, and the rows of a table that has it."""
    rows = ["file,race"]
    for number in range(40):
        file = project.path / "photos" / f"part{number % 2}" / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        toys.generate_image(number, 60 * (number >= 20)).save(file)
        rows.append(f"{file.parent.name}/{file.name},{'ab'[number >= 20]}")
    project.write_settings(probe_set="photos", embedder="toys:embed_colors", attribute="race")
    project.write_gates("attribute='race', auc=0.65")
    return project.path / "photos", "\n".join(rows)


def rename_shards(directory, *names):
    for index, name in reversed(list(enumerate(names))):
        (directory / f"part{index}").rename(directory / name)


def assert_rejected(project, expected_message, *options):
    assert expected_message in project.run(*options).stdout.str()
    assert project.verdicts == ["invalid"]


def test_label_table_takes_priority_over_subdirectories(project, photos):
    directory, table = photos
    (directory / "Labels.TSV").write_text(table.replace(",", "\t"))
    (directory / "notes.csv").touch()
    project.run()
    assert project.verdicts == ["fail"]
    assert set(project.checks[0]["by_group"]) == {"a", "b"}


@pytest.mark.parametrize("name", ["metadata.csv", "survey.csv"])
def test_only_table_beside_shards_is_the_label_table(project, photos, name):
    directory, table = photos
    (directory / name).write_text(table.replace("file,", "file_name,"))
    project.run()
    assert project.verdicts == ["fail"]
    assert set(project.checks[0]["by_group"]) == {"a", "b"}


@pytest.mark.parametrize("names", [["survey.csv"], ["labels.csv", "labels.tsv"]])
def test_ambiguous_table_beside_groups_is_rejected(project, photos, names):
    directory, table = photos
    rename_shards(directory, "light", "dark")
    for name in names:
        (directory / name).write_text(table)
    assert_rejected(project, "Give the table as leakage_probe_set")


@pytest.mark.parametrize("names", [("part1", "part2"), ("dev", "test"), ("Train", "dark")])
def test_shards_and_splits_are_rejected_as_groups(project, photos, names):
    rename_shards(photos[0], *names)
    assert_rejected(project, "look like splits, shards or dates, not groups of race")


def test_directory_of_parquet_parts_is_a_probe_set(project, photos):
    directory, table = photos
    rows = [line.split(",") for line in table.splitlines()[1:]]
    (project.path / "dataset/data").mkdir(parents=True)
    for part in range(2):
        records = [
            {"image": {"bytes": None, "path": str(directory / name)}, "race": race}
            for name, race in rows[part::2]
        ]
        path = project.path / f"dataset/data/test-0000{part}-of-00002.parquet"
        pq.write_table(pa.Table.from_pylist(records), path)
    project.run("--leakage-probe-set=dataset")
    assert project.verdicts == ["fail"]
    assert project.checks[0]["by_group"]["a"]["n"] == 20


def test_person_subdirectories_prevent_a_failure_without_group_signal(project):
    rng = np.random.default_rng(0)
    for person in range(400):
        directory = project.path / "photos" / "ab"[person % 2] / f"n{person:06}"
        directory.mkdir(parents=True)
        appearance = rng.normal(128, 25, (4, 4, 3))
        for index in range(3):
            pixels = rng.normal(appearance, 5).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / f"{index}.png")
    project.write("model", "def embed(images): return [np.ravel(image) / 255 for image in images]")
    project.write_settings(probe_set="photos", embedder="model:embed", attribute="race")
    project.write_gates("auc=0.65")
    project.run()
    assert project.verdicts == ["pass"]


def test_labels_setting_without_stored_vectors_is_rejected(project, photos):
    assert_rejected(project, "leakage_labels is for stored vectors", "--leakage-labels=labels.csv")


def test_directory_attribute_must_come_from_the_setting(project, photos):
    directory, _ = photos
    rename_shards(directory, "light", "dark")
    for filename in ("~$labels.xlsx", "._labels.csv", "README.txt"):
        (directory / filename).touch()
    project.write_settings(probe_set="photos", embedder="toys:embed_colors")
    assert_rejected(project, "set leakage_attribute = race")
    project.write_gates("auc=0.65")
    project.run()
    assert set(project.checks[0]["by_group"]) == {"light", "dark"}
