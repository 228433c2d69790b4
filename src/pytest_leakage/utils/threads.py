"""Thread pools for work that releases the GIL, such as decoding and resizing images."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

from pytest_leakage.utils.arrays import get_cpu_count

MAX_THREADS = 8


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    with create_pool() as pool:
        return list(pool.map(function, items))


@contextmanager
def create_pool(max_threads: int = MAX_THREADS) -> Iterator[Executor]:
    """Yield a thread pool that drops its waiting jobs on exit, as after an error."""
    pool = ThreadPoolExecutor(min(get_cpu_count(), max_threads))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
