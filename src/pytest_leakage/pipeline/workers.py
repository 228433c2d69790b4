"""Coordinate the workers of one run with file locks, which are released if their holder dies."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from threadpoolctl import threadpool_limits

from pytest_leakage.models.devices import DeviceRequest, count_cuda_devices
from pytest_leakage.utils.arrays import get_cpu_count
from pytest_leakage.utils.files import hash_json

POLL_SECONDS = 0.1


class WorkerCoordinator:
    """One worker's view of the locks in `lock_directory`. With None, there is a single worker."""

    def __init__(self, lock_directory: Path | None) -> None:
        self._lock_directory = lock_directory

    @property
    def has_other_workers(self) -> bool:
        return self._lock_directory is not None

    def acquire_lock(self, name: str) -> AbstractContextManager[object]:
        """Return a context that blocks until no other worker holds the lock `name`."""
        return self._create_lock(name) if self.has_other_workers else nullcontext()

    def claim_shards(self, job_id: str, shards: Iterable[Sequence[str]]) -> Iterator[Sequence[str]]:
        """Yield every shard once, under its lock. Shards locked by other workers come last."""
        if not self.has_other_workers:
            yield from shards
            return
        pending_shards = list(shards)
        while pending_shards:
            for shard in list(pending_shards):
                with self._try_lock(hash_json(job_id, shard)) as is_acquired:
                    if is_acquired:
                        pending_shards.remove(shard)
                        yield shard
            time.sleep(POLL_SECONDS if pending_shards else 0)

    @contextmanager
    def acquire_device_slot(self, request: DeviceRequest) -> Iterator[DeviceRequest]:
        """Hold an unused GPU or, without GPUs, a core. Yield `request` with that GPU's index."""
        slots = _list_device_slots(request) if self.has_other_workers else {}
        while slots:
            for name, slot_request in slots.items():
                with self._try_lock(name) as is_acquired:
                    if is_acquired:
                        yield slot_request
                        return
            time.sleep(POLL_SECONDS)
        yield request

    @contextmanager
    def limit_threads(self, request: DeviceRequest) -> Iterator[DeviceRequest]:
        """Divide the cores among the slot holders. Yield `request` with its thread count."""
        if not self.has_other_workers:
            yield request
            return
        holder_count = 0
        for name in _list_device_slots(request):
            with self._try_lock(name) as is_acquired:
                holder_count += not is_acquired
        thread_count = max(get_cpu_count() // max(holder_count, 1), 1)
        with ExitStack() as stack:
            if "torch" in sys.modules:
                torch = import_module("torch")  # waits if a loader's thread is still importing it
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(thread_count)
            stack.enter_context(threadpool_limits(thread_count))
            yield replace(request, thread_count=thread_count)

    def _create_lock(self, name: str) -> BaseFileLock:
        assert self._lock_directory is not None
        self._lock_directory.mkdir(mode=0o700, exist_ok=True)
        return FileLock(self._lock_directory / f"{name}.lock")

    @contextmanager
    def _try_lock(self, name: str) -> Iterator[bool]:
        with ExitStack() as stack:
            try:
                stack.enter_context(self._create_lock(name).acquire(blocking=False))
                is_acquired = True
            except Timeout:
                is_acquired = False
            yield is_acquired


def _list_device_slots(request: DeviceRequest) -> dict[str, DeviceRequest]:
    """Return the request that applies in each slot, by the name of the slot's lock."""
    if not request.may_use_gpu:
        return {f"core-{index}": request for index in range(get_cpu_count())}
    # There is one slot if the GPU is explicit, is Apple's, or is visible only to onnxruntime.
    gpu_count = max(count_cuda_devices(), 1) if request.device in ("auto", "cuda") else 1
    return {f"gpu-{i}": replace(request, default_gpu_index=i) for i in range(gpu_count)}
