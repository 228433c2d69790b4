import numpy as np
import pytest
import regression
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_leakage.metrics.keep_rates import record_keep_rates
from pytest_leakage.stats.changes import assign_blocks, estimate_change
from pytest_leakage.stats.checksums import are_vectors_equal, compute_checksums
from pytest_leakage.stats.group_index import EmbeddingGroupIndex

SEEDED = settings(max_examples=25, derandomize=True, deadline=None)


def create_index(vectors, groups, rejected=()):
    kept = ~np.isin(np.arange(len(groups)), list(rejected))
    return EmbeddingGroupIndex(toys.create_embeddings(vectors[kept], groups, kept=kept), "race")


def record_keep_rate(kept):
    ids = np.arange(len(kept))
    return record_keep_rates(kept, 0 * ids, ids, ["a"], assign_blocks(ids)).overall


@SEEDED
@given(st.sets(st.integers(0, 399), max_size=100), st.integers(0, 9))
def test_rejections_leave_the_other_items_ranks_unchanged(rejected, seed):
    data = toys.generate_vectors(per_group=200)
    index = create_index(*data, rejected)
    expected = create_index(*data).assign_sample_ranks(seed)[index.kept_mask]
    assert np.array_equal(index.assign_sample_ranks(seed), expected)


@SEEDED
@given(st.integers(0, 1000), st.integers(10, 500))
def test_change_is_antisymmetric_and_zero_for_equal_inputs(seed, size):
    before, after = map(record_keep_rate, np.random.default_rng(seed).random((2, size)) < 0.8)
    forward, backward = estimate_change(before, after), estimate_change(after, before)
    assert forward.low < forward.estimate < forward.high
    assert (forward.estimate, forward.low) == pytest.approx((-backward.estimate, -backward.high))
    assert estimate_change(before, before).estimate == 0


def test_blocks_are_stored_only_if_each_has_five_identities():
    assert record_keep_rate(np.ones(49, bool)).blocks is None
    assert len(record_keep_rate(np.ones(50, bool)).blocks) == 10


def test_paired_bounds_cover_the_true_change_and_are_narrower_than_unpaired_ones():
    rngs = map(np.random.default_rng, range(100))
    runs = [x for rng in rngs for _, x in regression.simulate_rates(100, 2, 0.9, -0.02, rng)]
    assert np.mean(runs, axis=0).min() >= 0.92
    value = record_keep_rate(np.arange(1000) % 3 == 0)
    assert estimate_change(value, value).high < (value.high - value.estimate) / 5


@SEEDED
@given(st.sets(st.integers(0, 399), max_size=6), st.integers(0, 1000))
def test_checksums_ignore_rounding_and_rejections_but_not_a_changed_column(rejected, seed):
    vectors, groups = toys.generate_vectors(per_group=200, dimensions=256, seed=seed)
    vectors[:, (seed + 1) % 256] *= 1000
    before = compute_checksums(create_index(vectors, groups), 0)
    rounded = create_index(vectors.astype(np.float16), groups, rejected)
    assert are_vectors_equal(before, compute_checksums(rounded, 0))
    vectors[groups == 1, seed % 256] += 0.3
    changed = create_index(vectors, groups, rejected)
    assert not are_vectors_equal(before, compute_checksums(changed, 0))


def test_a_few_rejected_items_rarely_block():
    runs = range(0, 30, 3)
    assert sum(regression.simulate_harmless_change(regression.SMALL, x)[1] for x in runs) <= 1
