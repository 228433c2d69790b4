"""Batch sizes after out-of-memory errors."""

import pytest

from pytest_leakage.models.batching import BatchSizer, run_in_batches


def create_sizer(max_size):
    return BatchSizer(max_size, lambda error: isinstance(error, MemoryError))


@pytest.mark.parametrize("item_size", [1, 100])
def test_batch_size_is_halved_until_it_fits_and_stays_halved(item_size):
    attempted_sizes, sizer = [], create_sizer(16 * item_size)

    def process_batch(batch):
        attempted_sizes.append(len(batch))
        if len(batch) > 5:
            raise MemoryError
        return list(batch)

    for _ in range(2):
        results = run_in_batches(process_batch, range(18), sizer, item_size)
        assert [item for batch in results for item in batch] == list(range(18))
    assert attempted_sizes == [16, 8, *[4, 4, 4, 4, 2] * 2]


@pytest.mark.parametrize(("error_type", "expected"), [(MemoryError, [4, 2, 1]), (ValueError, [4])])
def test_other_errors_and_an_item_that_never_fits_propagate(error_type, expected):
    attempted_sizes = []

    def process_batch(batch):
        attempted_sizes.append(len(batch))
        raise error_type

    with pytest.raises(error_type):
        run_in_batches(process_batch, range(8), create_sizer(4))
    assert attempted_sizes == expected
