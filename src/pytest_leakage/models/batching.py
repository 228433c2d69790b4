"""Split a model's input into batches that fit in its device's memory."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# As torch, cuDNN, cuBLAS, onnxruntime, TensorFlow and JAX word it.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"out.?of.?memory|MemoryError|allocate memory|ALLOC(ATION)?_FAILED|resource.?exhausted"
    r"|is smaller than requested bytes|bad.alloc",
    re.I,
)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation. The libraries have no common type for that."""
    return bool(OUT_OF_MEMORY_PATTERN.search(f"{type(error).__name__} {error}"))


@dataclass
class BatchSizer:
    """One model's batch size, which stays halved after an out-of-memory error."""

    max_size: int
    """In items, or in the unit of the `item_size` that callers pass, such as pixels."""
    is_out_of_memory: Callable[[Exception], bool] = is_out_of_memory

    def get_item_count(self, item_size: int = 1) -> int:
        """Return how many items fit in a batch, and at least 1."""
        return max(self.max_size // item_size, 1)


def run_in_batches[Item, Result](
    process_batch: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    sizer: BatchSizer,
    item_size: int = 1,
) -> list[Result]:
    """Return `process_batch` of consecutive slices of `items`.

    An out-of-memory error propagates only if one item causes it.
    """
    results, start = [], 0
    while start < len(items):
        batch = items[start : start + sizer.get_item_count(item_size)]
        try:
            results.append(process_batch(batch))
            start += len(batch)
        except Exception as error:
            if len(batch) == 1 or not sizer.is_out_of_memory(error):
                raise
            sizer.max_size = min(sizer.max_size, len(batch) // 2 * item_size)
    return results
