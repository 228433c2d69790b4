import random
from collections import Counter
from pathlib import Path

import pytest
from input_files import assert_rejected, encode_grey_png, write_table

from pytest_leakage import ProbeSet

SIZES = {"Black": 30, "East Asian": 20, "White": 10, None: 15}
ROWS = [(f"{race}/{n}.jpg", race) for race, size in SIZES.items() for n in range(size)]


def create_probe_set(rows=ROWS, root="/nowhere", path_type=Path):
    """Return a probe set of nonexistent files, so that opening one fails the test."""
    return ProbeSet(
        [path_type(f"{root}/{row[0]}") for row in rows], {"race": [row[1] for row in rows]}
    )


def get_item_names(sample):
    return ["/".join(Path(item).parts[-2:]) for item in sample.items]


def create_files(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("labels.csv", {"race": ["x"]}), "from_table"),
        (({"a", "b"}, {"race": ["x", "y"]}), "in the order of labels"),
        (([], {"race": []}), "items is empty"),
        ((["a"], ["x"]), "labels must map"),
        ((["a"], {}), "labels must map"),
        ((["a", "b"], {"race": ["x"]}), "1 values for 2 items"),
        ((["a"], {"race": ["x"]}, [1, 2]), "identity has 2 values"),
    ],
)
def test_probe_set_rejects_invalid_arguments(arguments, message):
    assert_rejected(ProbeSet, *arguments, match=message)


@pytest.mark.parametrize(("per_group", "expected"), [(None, 10), (4, 4)])
def test_balanced_returns_equal_groups_with_matching_labels(per_group, expected):
    sample = create_probe_set().balanced("race", per_group)
    assert Counter(sample.labels["race"]) == dict.fromkeys(list(SIZES)[:3], expected)
    assert tuple(item.parent.name for item in sample.items) == sample.labels["race"]
    assert sample.source.notes == (
        f"took {expected} of each race, from 75 items, of which 15 have no race",
    )


def test_balanced_rejects_invalid_per_group():
    assert_rejected(create_probe_set().balanced, "race", 11, match="'White' has only 10")
    for invalid_count in (0, -1, 2.5, True, "5"):
        assert_rejected(create_probe_set().balanced, "race", invalid_count, match="an integer")


def test_at_most_keeps_every_group_and_counts_unlabelled_items():
    sample = create_probe_set().at_most("race", 12)
    assert Counter(sample.labels["race"]) == {"Black": 12, "East Asian": 12, "White": 10, None: 12}
    assert "46 of 75" in sample.source.notes[0]
    assert "15 that have none" in sample.source.notes[0]


@pytest.mark.parametrize("method", ["balanced", "at_most"])
@pytest.mark.parametrize("path_type", [Path, str])
def test_sample_is_independent_of_row_order_root_and_duplicates(method, path_type):
    expected = get_item_names(getattr(create_probe_set(), method)("race", 5))
    shuffled = random.Random(0).sample(ROWS * 3, 3 * len(ROWS))
    for root in ("/else/where", "relative", "/a/../b", ""):
        assert (
            get_item_names(getattr(create_probe_set(shuffled, root, path_type), method)("race", 5))
            == expected
        )


def test_sample_is_deterministic_across_runs():
    assert get_item_names(create_probe_set().balanced("race", 1)) == [
        "Black/15.jpg",
        "East Asian/1.jpg",
        "White/9.jpg",
    ]


def test_in_memory_items_are_sampled_by_content():
    texts, races = [f"text {n}" for n in range(40)], ["x", "y"] * 20
    forward = ProbeSet(texts, {"race": races}).balanced("race", 3)
    backward = ProbeSet(texts[::-1], {"race": races[::-1]}).balanced("race", 3)
    assert forward.items == backward.items


def test_sample_takes_every_identity_before_a_second_image():
    identities = [0] * 30 + list(range(1, 11))
    items = [Path(f"{n}.jpg") for n in range(40)]
    sample = ProbeSet(items, {"race": ["x"] * 40}, identities).balanced("race", 11)
    assert sorted(map(int, sample.identity)) == list(range(11))
    assert [identities[int(item.stem)] for item in sample.items] == list(map(int, sample.identity))


def test_balanced_equalizes_groups_of_an_intersection():
    labels = {"race": list("xxxxxyyyy"), "sex": list("fffmmffmm")}
    sample = ProbeSet(range(9), labels).balanced(("race", "sex"))
    assert list(Counter(zip(*sample.labels.values(), strict=True)).values()) == [2] * 4


def test_regroup_merges_groups_and_adds_a_note():
    original = create_probe_set()
    merged = original.regroup("race", {("black", "east_asian"): "Other", "Indian": "Other"})
    assert Counter(merged.labels["race"]) == {"Other": 50, "White": 10, None: 15}
    assert merged.source.notes == ("regrouped race from 3 values into 2",)
    assert Counter(original.labels["race"]) == SIZES


@pytest.mark.parametrize(
    "mapping",
    [lambda age: "young" if age < 40 else "old", {range(40): "young", range(40, 99): "old"}],
)
def test_regroup_bins_numeric_groups(mapping):
    ages = ProbeSet(range(4), {"age": ["9", "39.0", 40, None]})
    assert ages.regroup("age", mapping).labels["age"] == ("young", "young", "old", None)


def test_regroup_note_counts_removed_labels():
    regrouped = create_probe_set().regroup("race", {"Black": "B", "White": "W"}.get)
    assert "left 20 more items with no race" in regrouped.source.notes[0]


def test_regroup_rejects_misspelled_key_and_non_numeric_value():
    misspelled_mapping = {"Black": "x", "East Asain": "x"}
    assert_rejected(
        create_probe_set().regroup,
        "race",
        misspelled_mapping,
        match="no group",
        private="mean 'East Asian'",
    )
    ages = ProbeSet(range(2), {"age": [9, "unknown"]})
    assert_rejected(ages.regroup, "age", lambda age: age < 40, match="a number", private="unknown")


def test_without_excludes_groups_and_adds_a_note():
    remaining = create_probe_set().without("race", "white", "Black")
    assert Counter(remaining.labels["race"]) == {"East Asian": 20, None: 15}
    assert remaining.source.notes == ("left out 40 items whose race is White or Black",)
    assert_rejected(
        remaining.without, "race", "East", match="no race group 'East'", private="East Asian"
    )


def test_from_folders_ignores_hidden_and_system_files(tmp_path):
    create_files(tmp_path, "x/a.JPG", "x/deep/b.pgm", "y/c.webp", "y/notes.txt", "x/.DS_Store")
    create_files(
        tmp_path, "x/Thumbs.db", "y/._c.jpg", "__MACOSX/x/a.jpg", ".git/d.jpg", ".DS_Store"
    )
    probe_set = ProbeSet.from_folders(tmp_path, "race")
    assert [item.name for item in probe_set.items] == ["a.JPG", "b.pgm", "c.webp"]
    assert probe_set.labels == {"race": ("x", "x", "y")}
    assert probe_set.source.notes == ("ignored 1 files that are not images in a group's directory",)


def test_from_folders_reads_other_files_if_there_is_no_image(tmp_path):
    create_files(tmp_path, "x/a.wav", "y/b.wav")
    assert len(ProbeSet.from_folders(tmp_path, "accent")) == 2


def test_from_folders_rejects_missing_empty_or_unreadable_directories(tmp_path):
    assert_rejected(
        ProbeSet.from_folders, tmp_path / "missing", "race", match="not exist", private="missing"
    )
    assert_rejected(ProbeSet.from_folders, tmp_path, "race", match="a subdirectory")
    create_files(tmp_path, "x/a.jpg", "y/b.jpg", "zipped/all.zip")
    assert_rejected(
        ProbeSet.from_folders, tmp_path, "race", match="a subdirectory", private="zipped"
    )
    create_files(tmp_path, "zipped/c.jpg")
    (tmp_path / "linked").symlink_to(tmp_path / "unmounted")
    assert_rejected(ProbeSet.from_folders, tmp_path, "race", match="broken link", private="linked")


def test_embedded_images_are_read_on_demand(tmp_path):
    columns = {"image": [encode_grey_png(level) for level in range(10)], "race": list("xy" * 5)}
    probe_set = ProbeSet.from_table(write_table(tmp_path / "l.parquet", columns))
    assert [item.read_bytes() for item in probe_set.items[:5]] == columns["image"][:5]
    write_table(tmp_path / "l.parquet", {name: cells[::-1] for name, cells in columns.items()})
    assert_rejected(
        probe_set.balanced, "race", match="cannot be read", private="changed during the run"
    )


def test_drawn_faces_are_deterministic_distinct_and_synthetic():
    faces, repeated = (ProbeSet.drawn_faces(per_group=3) for _ in range(2))
    assert Counter(faces.labels["skin_tone"]) == {"light": 3, "medium": 3, "dark": 3}
    assert faces.items == repeated.items
    assert len({image.tobytes() for image in faces.items}) == 9
    assert faces.balanced("skin_tone", 2).without("skin_tone", "dark").source.synthetic
