"""A group that may be one person is named on the terminal only."""

import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

from pytest_leakage import (
    Embeddings,
    Predictions,
    ProbeSet,
    measure_accuracy_parity,
    measure_leakage,
    measure_verification_parity,
)
from pytest_leakage.data.private_names import DIRECTORY_SOURCE_NAME, assign_aliases
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.errors import UsageError
from pytest_leakage.results import Source
from pytest_leakage.stats.group_index import EmbeddingGroupIndex

OUTPUT_OPTIONS = (
    *("--junitxml=junit.xml", "-o", "junit_logging=all", "--html=tests.html"),
    *("--leakage-update-baseline", "--showlocals"),
)
CATEGORY_LABELS = [
    *("Black", "East Asian", "Latino_Hispanic", "Middle Eastern", "asian_females", "Caucasian"),
    *("Native Hawaiian or Other Pacific Islander", "20-29", "more than 70", "Type IV", "GroupA"),
    *("g0", "b", "no_glasses", "dark", "White \u00d7 Female"),
]
PERSON_LABELS = ["Jane Doe", "Jane_Doe", "DOE, Jane", "JaneDoe", "Li Na", "Mark White", "Éva Nagy"]


def create_index(labels, item_count=30, identity_count=None, is_directory=False):
    column = np.repeat(labels, item_count)
    vectors = np.random.default_rng(0).standard_normal((len(column), 2))
    identity = identity_count and [f"{x}{row % identity_count}" for row, x in enumerate(column)]
    provenance = Provenance(Source(DIRECTORY_SOURCE_NAME) if is_directory else Source())
    embeddings = Embeddings(vectors, {"race": column}, identity, provenance=provenance)
    return EmbeddingGroupIndex(embeddings, "race")


def is_public(label, **options):
    index = create_index([label], **options)
    assert (repr(label) in index.describe_aliases()) == (index.group_names != [label])
    return index.group_names == [label]


def list_files_with(project, text):
    """Return the names of the files that a run wrote, and that contain `text`."""
    paths = [*project.report.iterdir(), *project.path.glob("*.json")]
    paths += [project.path / "junit.xml", project.path / "tests.html"]
    return [path.name for path in paths if text in path.read_text(encoding="utf-8")]


def test_label_is_public_from_five_people():
    assert not is_public("Black", item_count=4)
    assert not is_public("Black", item_count=400, identity_count=4)
    assert is_public("Black", item_count=5)
    assert is_public("Black", item_count=400, identity_count=5)


def test_duplicate_rows_count_as_one_person():
    index = EmbeddingGroupIndex(Embeddings(np.ones((8, 2)), {"race": ["jane"] * 8}), "race")
    assert index.count_identities() == {"unnamed group 1": 1}


@pytest.mark.parametrize("is_directory", [False, True])
def test_category_labels_are_public_without_identity(is_directory):
    assert all(is_public(label, is_directory=is_directory) for label in CATEGORY_LABELS)


def test_directory_without_identity_is_private_at_any_size():
    for label in [*PERSON_LABELS, "alice", "jane-doe", "李娜"]:
        assert not is_public(label, item_count=500, is_directory=True)
    subjects = create_index([f"s{number}" for number in range(40)], 10, is_directory=True)
    assert set(subjects.group_names).isdisjoint(subjects.group_labels)
    assert subjects.describe_aliases().count("unnamed group") == 14


def test_full_name_is_private_unless_its_people_are_known_or_many():
    for label in PERSON_LABELS:
        assert not is_public(label)
        assert not is_public(label, identity_count=6, is_directory=True)
    assert is_public("New York", identity_count=6)
    assert is_public("New York", item_count=200)
    assert is_public("Hmong")
    assert is_public("Hmong", identity_count=6, is_directory=True)


@given(st.lists(st.sampled_from(["a", "b", "unnamed group 1", "unnamed group 2"]), unique=True))
def test_aliases_differ_from_all_labels(labels):
    private_labels = labels[::2]
    names = assign_aliases(labels, private_labels)
    assert names[1::2] == labels[1::2]
    assert len({*names, *labels}) == len(labels) + len(private_labels)


def test_no_gate_writes_the_name_of_a_small_group(project):
    project.write(
        "test_gate",
        """
        from pytest_leakage.remedies import compare

        def add_name(labels):
            return {"race": ["Jane " + "Doe"] * 2 + list(labels["race"][2:])}

        @pytest.fixture
        def leakage_embeddings():
            data = toys.generate_identity_embeddings(people=10, images=2)
            return Embeddings(data.vectors, add_name(data.labels), data.identity)

        @pytest.mark.assert_leakage_below(auc=0.6)
        def test_leakage(): pass

        @pytest.mark.assert_verification_parity(fnmr=0.5, threshold=0.5)
        def test_verification(): pass

        def test_accuracy():
            data = toys.generate_predictions(per_group=20)
            predictions = Predictions(data.truth, data.predicted, add_name(data.labels))
            assert_accuracy_parity(predictions, ratio=0.8)

        def test_background():
            faces = toys.generate_probe_set(7)
            assert_background_reliance_below(
                ProbeSet(faces.items, add_name(faces.labels)),
                toys.embed_colors,
                lambda images: [Face((6, 6, 18, 18))] * len(images),
                "race", share=0.5, images=3, samples=32,
            )

        def test_measurement(leakage_embeddings):
            measure_leakage(leakage_embeddings)

        def test_comparison(leakage_embeddings):
            print(compare(leakage_embeddings, []))
        """,
    )
    result = project.run(*OUTPUT_OPTIONS)
    result.assert_outcomes(failed=5, passed=1)
    assert project.verdicts == ["invalid"] * 5
    assert "'unnamed group 1' has 1" in project.results["remedies"][0]["rows"][0]["problem"]
    assert result.stdout.str().count("unnamed group 1 is 'Jane Doe'") == 6
    assert list_files_with(project, "Jane Doe") == []
    assert len(list_files_with(project, "unnamed group 1")) == 5


def test_directory_for_each_person_is_not_named_in_report_or_baseline(project):
    for index, name in enumerate(["alice", "Jane_Doe"]):
        (directory := project.path / "faces" / name).mkdir(parents=True)
        for number in range(50):
            toys.generate_image(100 * index + number, 70 * index).save(directory / f"{number}.png")
    project.write_settings(probe_set="faces", attribute="race", embedder="toys:embed_colors")
    project.write_gates("auc=0.6, attackers='linear'")
    result = project.run(*OUTPUT_OPTIONS)
    result.stdout.fnmatch_lines(["*unnamed group 1 is 'alice', unnamed group 2 is 'Jane_Doe'*"])
    assert project.verdicts == ["fail"]
    assert list_files_with(project, "alice") == list_files_with(project, "Jane_Doe") == []
    assert "leakage-baseline.json" in list_files_with(project, "unnamed group 2")


def test_terminal_names_the_groups_once_and_briefly_for_a_pass(project):
    project.write(
        "test_gate",
        """
        @pytest.mark.parametrize("group_count", [2, 2, 20])
        def test(group_count):
            predictions = toys.generate_predictions([0.9] * group_count, per_group=100)
            assert_accuracy_parity(predictions, ratio=0.1)
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=3)
    assert [line for line in result.outlines if line.startswith("groups of")] == [
        "groups of race: g0, g1",
        f"groups of race: {', '.join(f'g{number}' for number in range(14))}, and 6 more",
    ]


def test_fail_fast_stops_on_groups_with_aliases(project):
    project.write_fixtures(
        "FACES = toys.generate_probe_set(60)",
        probe_set="ProbeSet(FACES.items, {'race': ['Jane Doe'] * 60 + ['b'] * 60})",
        embedder="toys.embed_colors",
    )
    project.write_gates("auc=0.55, attackers='linear'")
    project.run("--leakage-fail-fast")
    assert (project.verdicts, project.measurement["stopped_early"]["items"]) == (["fail"], 64)


def test_measure_functions_return_the_labels():
    data = toys.generate_identity_embeddings(people=10)
    labels = {"race": ["Jane Doe"] * 40 + ["b"] * 40}
    provenance = Provenance(Source(DIRECTORY_SOURCE_NAME))
    embeddings = Embeddings(data.vectors, labels, data.identity, provenance=provenance)
    predictions = Predictions([0, 1] * 40, [0, 1] * 40, labels)
    for metrics in (
        measure_leakage(embeddings, attackers=["linear"]),
        measure_verification_parity(embeddings, threshold=0.6),
        measure_accuracy_parity(predictions),
    ):
        assert set(metrics.by_group) == {"Jane Doe", "b"}
        assert "unnamed group" not in repr(metrics)


def test_gate_outside_pytest_prints_the_labels(project):
    project.write(
        "script",
        """
        labels = {"race": ["Jane Doe"] * 40 + ["b"] * 40}
        assert_accuracy_parity(Predictions([0, 1] * 40, [0, 1] * 40, labels), ratio=0.5)
        """,
    )
    result = project.pytester.runpython(project.path / "script.py")
    result.stderr.fnmatch_lines(["in race, unnamed group 1 is 'Jane Doe' (*"])


def test_probe_set_methods_keep_a_small_group_out_of_public_text():
    probe_set = ProbeSet(range(21), {"race": ["Jane Doe", *"ab" * 10]})
    assert probe_set.without("race", "Jane Doe", "a").source.notes == (
        "left out 11 items whose race is an unnamed group or a",
    )
    with pytest.raises(UsageError, match="Jane Doe") as raised:
        probe_set.balanced("race", 10)
    assert "Jane" not in raised.value.public


def test_error_at_collection_has_its_private_part_on_the_terminal_only(project):
    project.write(
        "test_gate",
        """
        FACES = ProbeSet(range(21), {"race": ["Jane " + "Doe", *"ab" * 10]}).balanced("race", 10)

        @pytest.mark.assert_leakage_below(auc=0.6)
        def test(): pass
        """,
    )
    result = project.run(*OUTPUT_OPTIONS)
    assert result.stdout.str().count("that group is 'Jane Doe'") == 1
    assert list_files_with(project, "Jane Doe") == []
    assert "junit.xml" in list_files_with(project, "one race group has only 1 items")
