"""Which directories are accepted as groups, and which subdirectories are read as people."""

from pathlib import PurePosixPath
from string import ascii_lowercase

import pytest
from input_files import assert_rejected

from pytest_leakage import ProbeSet
from pytest_leakage.data.directory_identities import infer_identities
from pytest_leakage.data.directory_names import validate_group_names

PARTITIONS = [
    "part1 part2 part3", "Part_A Part_B", "partI partII", "utk_part1 utk_part2", "dev test",
    "train2017 val2017", "testSet trainSet", "test-clean test-other", "black white test",
    "black_train white_train", "gallery probe", "shard-00001 shard-00002", "batch_1 batch_2",
    "fold0 fold1", "set1 set2", "session1 session2", "first_half second_half", "v1 v2",
    "2024-01-05 2024-02-11", "20240105 20240211", "05.01.2024 11.02.2024", "2023 2024",
    "2024-01 2024-02", "2024Q1 2024Q2", "january february", "2024-01-05_studio 2024-02-11_street",
    "00000 01000 02000", "000 001", "0-999 1000-1999", "images annotations", "raw aligned",
    "images_001 images_002", "img_align_celeba2 img_align_celeba3", "utkface1 utkface2",
    "100APPLE 101APPLE", "3fa85f64 9b2c11de", " ".join(f"{n:02x}" for n in range(16)),
    "images_a images_b", "dataset_a dataset_b dataset_c", "A_faces B_faces", "siteA siteB",
    "p1 p2 p3", "s1 s2", "00 01", "01 02 03", "chunkaa chunkab", "xaa xab xac",
    "drive_one drive_two",
    "photos_I photos_II", " ".join(f"x{a}{b}" for a in "ab" for b in ascii_lowercase),
    "public private", "real fake", "labeled unlabeled", "lfw celeba", "CelebA-HQ FFHQ ours",
    "VGGFace2 MS1M", "lfw_funneled casia_webface", "img_align_celeba img_celeba",
]  # fmt: skip
GROUPS = [
    ("race", "Black White East_Asian Latino_Hispanic part_Hawaiian other"),
    ("race", "0 1 2 3 4"), ("race", "race0 race1"), ("race", "group_1 group_2"),
    ("race", "a b c"), ("race", "g0 g1"), ("race", "black_faces white_faces"),
    ("age", "0-2 3-9 10-19 20-29 70+"), ("age", "20s 30s 40s"), ("age", "age_20_29 age_30_39"),
    ("age", "001 018 065"), ("age", "20to29 30to39"), ("age", "1950-1959 1960-1969"),
    ("age", "1980s 1990s"), ("age_group", "under18 over65"), ("birth_year", "1980 1990"),
    ("skin_tone", "type1 type2 type6"), ("fitzpatrick", "I II III IV V VI"),
    ("fitzpatrick", "type_I type_V type_VI"), ("group", "FST1 FST2"), ("group", "MST-01 MST-10"),
    ("skin_tone", "monk_01 monk_10"), ("monk", "01 02 10"), ("gender", "m f"),
    ("hair", "3a 3b 4c"), ("site", "hospital1 hospital2"), ("income", "0-999 1000-1999"),
    ("split", "train test"), ("batch", "batch1 batch2"), ("person", "Val_Kilmer Dev_Patel"),
    ("race", "Hmong Karen Mande Nande"), ("race", "黑人 白人"), ("race", "blanco negro indígena"),
    ("race", "group_a group_b"), ("race", "grupo_a grupo_b"), ("race", "组1 组2"),
    ("race", "lfw_hmong lfw_karen"), ("race", "rfw_african fairface_white"), ("gender", "0 1"),
    ("race", "Black White private"), ("gender", "faces_f faces_m"), ("gender", "latina latino"),
    ("ethnicity", "eth1 eth2"), ("skin_tone", "F1 F2 F6"), ("skin_tone", "01 02 10"),
    ("group", "00-09 10-19"), ("age", "05 10"), ("source", "lfw celeba"), ("site", "site_a site_b"),
    ("insurance", "public private"), ("dataset", "dataset_a dataset_b"),
    ("race", "r1 r2"), ("generation", "1980 1990"),
]  # fmt: skip


def create_paths(directories, file_count=3, groups=("x", "y")):
    """Return paths under each of `directories`, in which {group} is replaced."""
    return [
        PurePosixPath(group, directory.format(group=group), f"{index}.jpg")
        for group in groups
        for directory in directories
        for index in range(file_count)
    ]


def format_series(pattern, count=6):
    return [pattern.replace("#", f"{number:03}") for number in range(count)]


def create_files(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


@pytest.mark.parametrize("names", PARTITIONS)
@pytest.mark.parametrize("attribute", ["race", "group"])
def test_partitions_are_rejected_as_groups(names, attribute):
    assert_rejected(validate_group_names, names.split(), attribute, match="splits, shards or dates")


@pytest.mark.parametrize(
    ("attribute", "names"),
    [("raza", "images_a images_b"), ("religion", "0001 0002"), ("gender", "0 1 2 3 4 5 6 7")],
)
def test_series_are_rejected_as_groups_of_other_attributes(attribute, names):
    assert_rejected(validate_group_names, names.split(), attribute, match="splits, shards or dates")


@pytest.mark.parametrize(("attribute", "names"), GROUPS)
def test_groups_are_accepted(tmp_path, attribute, names):
    create_files(tmp_path, [f"{name}/0.jpg" for name in names.split()])
    assert set(ProbeSet.from_folders(tmp_path, attribute).labels[attribute]) == set(names.split())


def test_rejected_directory_names_are_private(tmp_path):
    create_files(tmp_path, ["Dev_Patel/0.jpg", "Ann_Lee/0.jpg"])
    assert_rejected(ProbeSet.from_folders, tmp_path, "race", match="not groups", private="Patel")


@pytest.mark.parametrize(
    "directories",
    [
        format_series("n{group}#"),
        format_series("m.0{group}#"),
        format_series("person_#", 2),
        format_series("female/{group}#", 3) + format_series("male/{group}9#", 3),
        format_series("part1/20-29/{group}#"),
        format_series("{group}_images/{group}#"),
        [f"{name}_{{group}}son" for name in ("Val", "Dev", "June", "Ann", "Bo")],
    ],
    ids=lambda directories: directories[0],
)
def test_person_subdirectories_are_identities(directories):
    paths = create_paths(directories)
    identities = infer_identities(paths, "race")
    pairs = set(zip(identities, (path.parent for path in paths), strict=True))
    assert len(pairs) == len(set(identities) - {None}) == 2 * len(directories)


def test_sessions_of_a_person_share_an_identity_and_other_files_have_none():
    directories = format_series("{group}#/video1") + format_series("{group}#/video2")
    paths = [*create_paths(directories), PurePosixPath("x/0.jpg")]
    assert infer_identities(paths, "race") == [path.parts[1] for path in paths[:-1]] + [None]


def test_numeric_ids_are_identities_and_a_rare_shared_id_is_one_person():
    paths = create_paths(map(str, range(1890, 1901)), groups="x")
    paths += create_paths([str(number) for number in range(1880, 1891)], groups="y")
    assert infer_identities(paths, "race") == [path.parent.name for path in paths]


@pytest.mark.parametrize(
    "directories",
    [
        [""],
        ["male", "female"],
        ["{group}_men", "{group}_women"],
        ["0-2", "3-9", "10-19", "20-29", "30-39", "70+"],
        ["train", "test"],
        ["part1/male", "part2/female"],
        ["studio", "street", "webcam", "passport", "selfie"],
        ["unzipped_{group}"],
        format_series("shard_#"),
        format_series("2#"),
        format_series("{group}_batch#"),
        [f"2024-01-0{day}" for day in range(1, 8)],
    ],
    ids=lambda directories: directories[0],
)
def test_other_subdirectories_are_not_identities(directories):
    assert infer_identities(create_paths(directories), "race") is None


@pytest.mark.parametrize(
    ("directories", "file_count", "attribute"),
    [
        (format_series("#"), 3, "race"),
        (format_series("face#"), 3, "race"),
        (format_series("{group}#"), 100, "race"),
        (format_series("{group}#", 2), 3, "race"),
        (format_series("person#"), 3, "age"),
        (["ann", "bob", "cy"], 3, "age"),
        ([f"{{group}}{name}" for name in ("land", "stan", "ia", "ica", "ay")], 3, "race"),
        (format_series("{group}anna_session#"), 3, "race"),
    ],
)
def test_ambiguous_subdirectories_are_rejected(directories, file_count, attribute):
    paths = create_paths(directories, file_count)
    private = paths[0].parent.name
    assert_rejected(infer_identities, paths, attribute, match="identity=", private=private)


def create_numbered_paths(pattern, start, file_count=3):
    """Return paths in 8 subdirectories per group, numbered consecutively across the groups."""
    return [
        path
        for index, group in enumerate("xy")
        for path in create_paths(
            [pattern.format(start + 8 * index + offset) for offset in range(8)], file_count, group
        )
    ]


@pytest.mark.parametrize(
    ("pattern", "start"),
    [("{}", 2000), ("{}", 200101), ("face{}", 1), ("V{:03}", 1), ("{}/a", 1990)],
)
def test_ids_that_resemble_partitions_are_identities_if_nested_in_groups(pattern, start):
    paths = create_numbered_paths(pattern, start)
    assert infer_identities(paths, "race") == [path.parts[1] for path in paths]


@pytest.mark.parametrize(
    ("pattern", "attribute"), [("folder_{}", "race"), ("202401{}", "race"), ("19{}", "age")]
)
def test_partition_names_that_are_nested_in_groups_are_ambiguous(pattern, attribute):
    paths = create_numbered_paths(pattern, 10)
    assert_rejected(infer_identities, paths, attribute, match="identity=")


def test_shards_that_are_numbered_across_groups_are_skipped():
    assert infer_identities(create_numbered_paths("shard{}", 0, 100), "race") is None
    paths = create_numbered_paths("batch{0}/n{0}", 0)
    assert infer_identities(paths, "race") == [path.parent.name for path in paths]


def test_identity_argument_resolves_an_ambiguous_layout(tmp_path):
    create_files(tmp_path, create_paths(["1", "2"], 1))
    assert_rejected(ProbeSet.from_folders, tmp_path, "race", match="may or may not be people")
    assert ProbeSet.from_folders(tmp_path, "race", identity=None).identity is None
    probe_set = ProbeSet.from_folders(tmp_path, "race", identity=lambda path: path.parent)
    assert probe_set.identity == ("x/1", "x/2", "y/1", "y/2")
    assert_rejected(ProbeSet.from_folders, tmp_path, "race", identity=True, match="not a bool")


def test_inferred_identities_are_counted_in_the_notes(tmp_path):
    create_files(tmp_path, create_paths(format_series("{group}#"), 2))
    probe_set = ProbeSet.from_folders(tmp_path, "race")
    assert probe_set.identity == tuple(item.parent.name for item in probe_set.items)
    assert probe_set.source.notes == ("took 12 subdirectories as people",)
