"""A gate must never pass on a remedy's training data."""

import numpy as np
import pytest
import toys
from gate_helpers import create_engine, evaluate_gate, get_check_statuses, get_failed_checks
from hypothesis import given
from hypothesis import strategies as st
from sample_project import CHECK_ITEMS

from pytest_leakage import Embeddings, LeakageError, ProbeSet, declare
from pytest_leakage.errors import UsageError
from pytest_leakage.remedies import augment, fit_head, fit_leace, load
from pytest_leakage.remedies.overlap import TrainingRecord

pytest.importorskip("torch")


def create_faces(start, count=24, identity=None):
    items = [toys.generate_image(index, 60 * (index % 2)) for index in range(start, start + count)]
    return ProbeSet(items, {"race": ["a", "b"] * (count // 2)}, identity)


@pytest.fixture(scope="module")
def remedy():
    return fit_leace(create_engine().embed(create_faces(0, identity=range(24)), toys.embed_colors))


def test_gate_is_invalid_with_one_training_row_and_passes_without(tmp_path):
    training, probe = toys.generate_embeddings(shift=2), toys.generate_embeddings(shift=2, seed=1)
    fit_leace(training).save(tmp_path / "remedy.npz")
    remedy = load(tmp_path / "remedy.npz")
    assert evaluate_gate(remedy.apply(probe), auc=0.7).verdict == "pass"
    probe.vectors[7] = training.vectors[400]
    check = evaluate_gate(remedy.apply(probe), auc=0.65)
    assert check.verdict == "invalid"
    assert "fitted on 1 item of this probe set" in str(check)
    assert evaluate_gate(remedy.apply(probe), auc=0.7, waive="held_out").verdict == "pass"


@given(st.integers(2, 80), st.integers(1, 80), st.integers(20, 1500), st.integers(-4, 4))
def test_match_vectors_matches_only_training_vectors(dimensions, rank, count, power):
    rng = np.random.default_rng([dimensions, rank, count])
    mixing = rng.standard_normal((max(min(rank, dimensions), 2), dimensions)) * 10.0**power
    training, held_out_vectors = (rng.standard_normal((2, count, len(mixing))) @ mixing).astype(
        np.float32
    )
    record = TrainingRecord.from_embeddings(
        toys.create_embeddings(training, np.zeros(count)), "00" * 16
    )
    assert record.match_vectors(training.astype(np.float64)).all()
    assert not record.match_vectors(held_out_vectors).any()


def test_match_vectors_tolerates_rounding_to_float16():
    training = toys.generate_embeddings(dimensions=64)
    rounded = training.vectors.astype(np.float16)
    assert fit_leace(training).record.match_vectors(rounded).mean() > 0.9


def test_held_out_fails_for_binary_codes_without_content_keys():
    vectors, groups = toys.generate_vectors(dimensions=12, shift=1)
    training, probe = (
        toys.create_embeddings(vectors[index::2] > 0, groups[index::2]) for index in (0, 1)
    )
    (check,) = fit_leace(training).apply(probe).provenance.checks
    assert check.status == "failed"
    assert "too coarsely quantised" in check.detail


def test_held_out_fails_for_new_images_of_training_identities(remedy):
    overlapping, disjoint, anonymous = (
        create_engine().embed(create_faces(100, identity=identity), remedy.wrap(toys.embed_colors))
        for identity in (range(22, 46), range(24, 48), None)
    )
    assert "fitted on 2 identities" in overlapping.provenance.checks[-1].detail
    assert "other items and other identities" in disjoint.provenance.checks[-1].detail
    assert "identities were not compared" in anonymous.provenance.checks[-1].detail
    assert get_failed_checks(overlapping) == {"held_out"}
    assert get_failed_checks(disjoint) == get_failed_checks(anonymous) == set()


def embed_with_doubled_scale(images):
    return 2 * toys.embed_colors(images)


EMBEDDER_FACTORIES = {
    "wrapped": lambda remedy: remedy.wrap(toys.embed_colors),
    "another embedder": lambda remedy: remedy.wrap(embed_with_doubled_scale),
    "declared outside": lambda remedy: declare(remedy.wrap(toys.embed_colors), version=1),
    "declared inside": lambda remedy: remedy.wrap(declare(toys.embed_colors, version=1)),
    "declared twice": lambda remedy: declare(
        remedy.wrap(declare(embed_with_doubled_scale, version=1)), version=2
    ),
    "called": lambda remedy: lambda images: remedy(toys.embed_colors(images)) * 3,
    "wrapped and called": lambda remedy: lambda images: remedy.wrap(toys.embed_colors)(images),
}


@pytest.mark.parametrize("composition", EMBEDDER_FACTORIES)
def test_held_out_detects_one_shared_image_in_every_composition(remedy, composition):
    embedder, embed = EMBEDDER_FACTORIES[composition](remedy), create_engine().embed
    for _ in range(2):  # the second time, from the cache
        assert get_failed_checks(embed(create_faces(23), embedder)) == {"held_out"}
    disjoint = embed(create_faces(24), embedder)
    statuses = get_check_statuses(disjoint)
    assert statuses["held_out"] == statuses["responsive"] == "passed"
    assert disjoint.provenance.embedder.name.endswith(" + LEACE of race")


def test_held_out_fails_for_a_directly_called_remedy_without_content_keys():
    faces = create_faces(0)
    keyless = fit_leace(Embeddings(toys.embed_colors(faces.items), faces.labels))
    called_directly = create_engine().embed(
        faces, lambda images: keyless(toys.embed_colors(images))
    )
    wrapped = create_engine().embed(faces, keyless.wrap(toys.embed_colors))
    assert "Use remedy.wrap" in called_directly.provenance.checks[-1].detail
    assert get_failed_checks(called_directly) == get_failed_checks(wrapped) == {"held_out"}


@pytest.mark.parametrize(("start", "is_failed"), [(0, True), (50, True), (100, False)])
def test_held_out_covers_every_stacked_remedy(remedy, start, is_failed):
    second = fit_leace(create_engine().embed(create_faces(50), remedy.wrap(toys.embed_colors)))
    stacked = second.wrap(remedy.wrap(toys.embed_colors))
    embeddings = create_engine().embed(create_faces(start), stacked)
    (check,) = [check for check in embeddings.provenance.checks if check.name == "held_out"]
    assert (check.status == "failed") == is_failed
    np.testing.assert_allclose(embeddings.vectors, stacked(create_faces(start).items))


def test_call_rejects_training_rows_unless_allowed():
    training = toys.generate_embeddings(shift=2)
    remedy = fit_leace(training)
    with pytest.raises(UsageError, match="fitted on 600 of these vectors"):
        remedy(training.vectors)
    transformed = remedy(training.vectors, allow_training_rows=True)
    np.testing.assert_allclose(remedy(training.vectors[3].tolist()), transformed[3])


def test_predict_rejects_training_rows_unless_waived():
    training = toys.generate_embeddings(shift=2)
    head = fit_head(training, "race", steps=1)
    with pytest.raises(LeakageError, match="held_out"):
        head.predict(training)
    assert get_check_statuses(head.predict(training, waive=["held_out"])) == {"held_out": "waived"}


def test_wrap_reuses_the_cache_and_preserves_rejections(remedy):
    embedded_images = []

    def embed_or_reject(images):
        embedded_images.extend(images)
        return [None if row[0] > 0.6 else row for row in toys.embed_colors(images)]

    embed, probe = create_engine().embed, create_faces(100, 200)
    original = embed(probe, embed_or_reject)
    embedded_images.clear()
    transformed = embed(probe, remedy.wrap(embed_or_reject))
    assert len(embedded_images) <= CHECK_ITEMS
    assert 0 < transformed.kept.sum() < 200
    assert np.array_equal(transformed.vectors, remedy(original.vectors))
    outputs = remedy.wrap(embed_or_reject)(probe.items)
    assert [row is not None for row in outputs] == original.kept.tolist()


class FakeDataFrame:
    def __init__(self, values):
        self.shape, self.to_numpy = values.shape, lambda: values


@pytest.mark.parametrize("convert_output", [FakeDataFrame, lambda rows: rows[:, :, None, None]])
def test_wrapped_embedder_accepts_the_same_output_types_as_the_pipeline(remedy, convert_output):
    wrapped = remedy.wrap(lambda images: convert_output(toys.embed_colors(images)))
    probe = create_faces(100)
    np.testing.assert_allclose(wrapped(probe.items), create_engine().embed(probe, wrapped).vectors)


def test_wrapped_embedder_treats_an_empty_list_as_a_rejection(remedy):
    rows = remedy.wrap(lambda images: [[], [np.ones(12)]])([None, None])
    assert rows[0] is None
    np.testing.assert_allclose(rows[1], remedy(np.ones(12)))


def test_augment_creates_distinct_deterministic_copies_with_the_original_identity():
    augmented = augment(create_faces(0), copies=2)
    embeddings = create_engine().embed(augmented, toys.embed_colors)
    assert len(np.unique(embeddings.vectors, axis=0)) == 72
    assert embeddings.labels["race"] == create_faces(0).labels["race"] * 3
    assert embeddings.identity == embeddings.provenance.item_keys[:24] * 3
    for seed, is_equal in ((0, True), (1, False)):
        repeated = create_engine().embed(augment(create_faces(0), seed=seed), toys.embed_colors)
        assert np.array_equal(embeddings.vectors, repeated.vectors) == is_equal

    copies = ProbeSet(
        augmented.items[24:], {"race": augmented.labels["race"][24:]}, augmented.identity[24:]
    )
    remedy = fit_leace(create_engine().embed(copies, toys.embed_colors))
    originals = create_engine().embed(create_faces(0), remedy.wrap(toys.embed_colors))
    assert get_failed_checks(originals) == {"held_out"}
    with pytest.raises(UsageError, match="ProbeSet of images"):
        augment(ProbeSet(["some text", "other text"], {"race": ["a", "b"]}))
