"""Compute the content keys of a probe set's items, and load the distinct items in batches."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from contextlib import closing, contextmanager
from itertools import batched, chain, pairwise, repeat, takewhile
from threading import Event
from typing import Any

from pytest_leakage.data.images import LazyImage
from pytest_leakage.data.items import (
    Text,
    compute_content_key,
    describe_item,
    is_path,
    read_unhashed_item,
)
from pytest_leakage.models.devices import MAX_BATCH_PIXELS, BatchLimit, DeviceRequest
from pytest_leakage.pipeline.batch import ImageBatch
from pytest_leakage.utils.arrays import get_cpu_count
from pytest_leakage.utils.threads import MAX_THREADS, create_pool

MAX_BUFFERED_BYTES = 64_000_000
ITEMS_PER_HASHING_JOB = 32
MAX_BATCH_SIZE, CPU_BATCH_SIZE_PER_CORE = 256, 16
GPU_PREFETCH_COUNT = 6  # batches, which are decoded while the models load

type DecodingFutures = dict[str, Future[Any]]


class ImageDecoder:
    """What the loader's threads make of each image. This base class makes upright RGB images."""

    def count_pixels(self, image: LazyImage) -> int:
        """Return the number of pixels that count towards the limit of a batch."""
        return image.pixel_count

    def decode_image(self, image: LazyImage) -> Any:
        return image.decode()

    def finish_batch(self, images: list[Any]) -> list[Any]:
        return images


class BatchLoader:
    """Loads items by content key: as images if `decodes_images`, and otherwise unchanged.

    The encoded images that it reads to compute `keys` are kept for decoding, up to
    `MAX_BUFFERED_BYTES`. The others are read when they are decoded. If another thread constructs
    the loader, setting `cancellation` stops that.
    """

    def __init__(
        self,
        items: Sequence[Any],
        decodes_images: bool,
        request: DeviceRequest,
        cancellation: Event | None = None,
    ) -> None:
        self._items, self.decodes_images = items, decodes_images
        self._cancellation = cancellation or Event()
        is_gpu = request.may_use_gpu
        max_items = MAX_BATCH_SIZE if is_gpu else CPU_BATCH_SIZE_PER_CORE * get_cpu_count()
        self._limit = BatchLimit(min(max_items, MAX_BATCH_SIZE), MAX_BATCH_PIXELS)
        self._prefetch_count = GPU_PREFETCH_COUNT if is_gpu else 1
        # A table is fastest to read in order, and an object may not be thread-safe.
        self._reads_in_parallel = decodes_images and all(map(is_path, items))
        self._buffers: dict[str, bytes] = {}
        self._buffered_bytes = 0
        jobs = batched(range(len(items)), ITEMS_PER_HASHING_JOB, strict=False)
        with create_pool() as pool:
            map_jobs = pool.map if self._reads_in_parallel else map
            self.keys = tuple(chain.from_iterable(map_jobs(self._compute_keys, jobs)))
        self.index_by_key: dict[str, int] = {}
        """The index of the first item with each key."""
        for index, key in enumerate(self.keys):
            self.index_by_key.setdefault(key, index)
        self.unique_keys = list(self.index_by_key)

    def describe_item(self, key: str) -> str:
        """Return the item's description, for the private part of an error."""
        return describe_item(self._get_item(key), self.index_by_key[key])

    def load_item(self, key: str) -> Any:
        return self._open_image(key).decode() if self.decodes_images else self._get_raw_item(key)

    def iter_batches(
        self, keys: Sequence[str], decoder: ImageDecoder | None = None
    ) -> Iterator[ImageBatch]:
        with self.open_batches(keys, decoder or ImageDecoder()) as batches:
            yield from batches

    @contextmanager
    def open_batches(
        self, keys: Sequence[str], decoder: ImageDecoder
    ) -> Iterator[Iterator[ImageBatch]]:
        """Yield the batches for `keys`. Threads start on them now, and stay ahead of the caller."""
        if not self.decodes_images:
            groups = batched(keys, self._limit.max_items, strict=False)
            yield (self._create_batch(group, map(self._get_raw_item, group)) for group in groups)
            return
        with closing(self._decode_batches(keys, decoder)) as batches, create_pool(1) as producer:
            prefetched = producer.map(
                next, repeat(batches), repeat(None), buffersize=self._prefetch_count
            )
            yield takewhile(lambda batch: batch is not None, prefetched)

    def _compute_keys(self, indices: Sequence[int]) -> list[str]:
        keys = []
        for index in indices:
            if self._cancellation.is_set():
                raise CancelledError
            can_buffer = self.decodes_images and self._buffered_bytes < MAX_BUFFERED_BYTES
            if can_buffer and (content := read_unhashed_item(self._items[index], index)):
                data, key = content
                self._buffers[key] = data
                self._buffered_bytes += len(data)
            else:
                key = compute_content_key(self._items[index], index)
            keys.append(key)
        return keys

    def _decode_batches(self, keys: Sequence[str], decoder: ImageDecoder) -> Generator[ImageBatch]:
        with create_pool() as pool:
            for futures, _next in pairwise(chain(self._submit_batches(pool, keys, decoder), [{}])):
                images = [future.result() for future in futures.values()]
                yield self._create_batch(list(futures), decoder.finish_batch(images))

    def _submit_batches(
        self, pool: Executor, keys: Sequence[str], decoder: ImageDecoder
    ) -> Iterator[DecodingFutures]:
        """Start decoding batches within the limits on items and pixels, which bounds memory."""
        futures: DecodingFutures = {}
        pixel_count, limit = 0, self._limit
        images: Iterable[LazyImage] = map(self._open_image, keys)
        if self._reads_in_parallel and not all(key in self._buffers for key in keys):
            images = pool.map(self._open_image, keys, buffersize=2 * MAX_THREADS)
        for key, image in zip(keys, images, strict=True):
            pixel_count += (image_pixels := decoder.count_pixels(image))
            if futures and (len(futures) == limit.max_items or pixel_count > limit.max_pixels):
                yield futures
                futures, pixel_count = {}, image_pixels
            futures[key] = pool.submit(decoder.decode_image, image)
        if futures:
            yield futures

    def _open_image(self, key: str) -> LazyImage:
        return LazyImage(self._get_item(key), self.index_by_key[key], key, self._buffers.get(key))

    def _get_raw_item(self, key: str) -> Any:
        return str(item) if isinstance(item := self._get_item(key), Text) else item

    def _get_item(self, key: str) -> Any:
        return self._items[self.index_by_key[key]]

    def _create_batch(self, keys: Sequence[str], items: Iterable[Any]) -> ImageBatch:
        return ImageBatch(keys, list(items), [self.describe_item(key) for key in keys])
