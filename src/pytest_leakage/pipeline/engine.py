"""Run the pipeline for a session, sharing models, caches and devices between gates and workers."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import batched
from pathlib import Path
from threading import Event
from typing import Any

from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.items import are_images
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.errors import UsageError
from pytest_leakage.models.base import Adapter
from pytest_leakage.models.callables import (
    TransformedEmbedder,
    to_transformed_embedder,
    track_transform_use,
)
from pytest_leakage.models.devices import (
    DeviceRequest,
    get_device_request,
    require_device,
    use_device,
)
from pytest_leakage.pipeline.batch import ResultBatch, stack_vectors
from pytest_leakage.pipeline.cache import Cache, CacheNamespace, CacheScope
from pytest_leakage.pipeline.checks import ModelChecker, ModelCheckResults
from pytest_leakage.pipeline.contact_sheet import save_contact_sheet
from pytest_leakage.pipeline.inference import DetectionPipeline, EmbeddingPipeline
from pytest_leakage.pipeline.loader import BatchLoader
from pytest_leakage.pipeline.scheduler import process_keys
from pytest_leakage.pipeline.stage import DETECTOR, EMBEDDER, ModelRole, Stage
from pytest_leakage.pipeline.workers import WorkerCoordinator
from pytest_leakage.results import ModelInfo

BATCHES_PER_SHARD = 8

type GetOrigin = Callable[[Any], str | None]


class Observer:
    """Receives progress and messages. This base class discards them."""

    def report_progress(self, task: str, done: int, total: int) -> None:
        """Report progress. The first call has `done` 0, and the last `done` equal to `total`."""

    def add_report_notice(self, message: str) -> None:
        """Add a message to the terminal summary and the report."""

    def add_terminal_message(self, message: str) -> None:
        """Add a message to the terminal summary only."""


class Engine:
    """Runs models on probe sets, computing each result once.

    To prevent deadlock, locks are acquired in this order: the measurement lock, a device slot, and
    then one of the verification, shard and check locks.
    """

    def __init__(
        self,
        cache: Cache | None = None,
        workers: WorkerCoordinator | None = None,
        device_request: DeviceRequest | None = None,
        observer: Observer | None = None,
        save_inputs: Path | None = None,
        *,
        is_caching: bool = True,
    ) -> None:
        self._is_caching = is_caching
        self.observer, self._save_inputs = observer or Observer(), save_inputs
        self._cache = cache or Cache(None, None, self.observer.add_report_notice)
        self._workers = workers or WorkerCoordinator(None)
        self._request = device_request or get_device_request()
        self._slot_request: DeviceRequest | None = None
        self._stages: list[Stage[Any]] = []
        self._transformed_embedders: dict[Any, TransformedEmbedder] = {}

    def embed(
        self,
        probe_set: ProbeSet,
        embedder: Any,
        detector: Any = None,
        get_origin: GetOrigin = lambda model: None,
    ) -> Embeddings:
        """Return the embeddings of `probe_set`, with the results of the models' checks.

        `get_origin` returns the ID of the fixture that created a model, or None.
        """
        if transformed := to_transformed_embedder(embedder):
            # Reuse the first conversion, because stages are looked up by object identity.
            transformed = self._transformed_embedders.setdefault(embedder, transformed)

            def get_inner_origin(model: Any) -> str | None:
                is_inner = model is transformed.embedder
                return get_origin(model) or (get_origin(embedder) if is_inner else None)

            embeddings = self.embed(probe_set, transformed.embedder, detector, get_inner_origin)
            return transformed.remedy.apply(embeddings)
        with track_transform_use() as remedies:
            embeddings = self._compute_embeddings(probe_set, embedder, detector, get_origin)
        for remedy in remedies:
            embeddings = remedy.record_provenance(embeddings)
        return embeddings

    def get_or_compute(
        self, key: str, compute: Callable[[], bytes], *, is_persistent: bool
    ) -> bytes:
        """Return a cached measurement, or compute it. Only a persistent one outlives the run."""
        scope = CacheScope.PERSISTENT if is_persistent else CacheScope.RUN
        namespace = CacheNamespace("measurements", scope)
        # One at a time: a measurement uses every core, and the next worker may need the same one.
        with self._workers.acquire_lock("measurement"):
            value = self._cache.get_entries(namespace, [key]).get(key) or compute()
            self._cache.put_entries(namespace, {key: value})
        return value

    @contextmanager
    def acquire_device(self) -> Iterator[DeviceRequest]:
        """Hold a device slot while the caller runs models directly. Calls may be nested."""
        with (
            self._acquire_slot() as slot_request,
            self._workers.limit_threads(slot_request) as request,
            use_device(request),
        ):
            yield request

    @contextmanager
    def open_detection_pipeline(
        self, images: Sequence[Any], detector: Any
    ) -> Iterator[tuple[DetectionPipeline, DeviceRequest]]:
        """Hold a device slot, and yield a pipeline for `images` with its cached faces loaded."""
        require_device(self._request)
        stage = None if detector is None else self._get_stage(DETECTOR, detector, None)
        pipeline = DetectionPipeline(BatchLoader(images, True, self._request), stage)
        with self.acquire_device() as request, self._activate_stages(pipeline, request):
            yield pipeline, request

    def _compute_embeddings(
        self, probe_set: ProbeSet, embedder: Any, detector: Any, get_origin: GetOrigin
    ) -> Embeddings:
        if not isinstance(probe_set, ProbeSet):
            raise UsageError(f"probe_set must be a ProbeSet, not a {type(probe_set).__name__}.")
        require_device(self._request)
        start_time = time.perf_counter()
        has_detector, items = detector is not None, probe_set.items
        decodes_images = has_detector or isinstance(embedder, Adapter) or are_images(items)
        # A fingerprint hashes the weights and, on a machine with a GPU, imports torch.
        with ThreadPoolExecutor(1) as executor, ExitStack() as stack:
            stack.callback((cancellation := Event()).set)  # or an error would wait for the hashing
            loader = executor.submit(
                BatchLoader, items, decodes_images, self._request, cancellation
            )
            stages = (
                self._get_stage(EMBEDDER, embedder, get_origin(embedder)),
                self._get_stage(DETECTOR, detector, get_origin(detector)) if has_detector else None,
            )
            pipeline = EmbeddingPipeline(loader.result(), *stages)
        check_results = self._run_pipeline(pipeline)
        info = pipeline.embedder.info
        require_device(self._request, info.name, check_results.device)
        if not pipeline.embedder.is_built_in:
            info = replace(info, device=check_results.device)
        for name in pipeline.get_overflows():
            info = replace(info, precision="float16, and float32 on overflow")
            self.observer.add_report_notice(
                f"{name} overflows in float16 on some images, so those were computed in float32. "
                "To skip the first attempt, pass --leakage-precision=bfloat16 or float32"
            )
        for notice in pipeline.get_embedder_notices():
            self.observer.add_report_notice(notice)
        if self._save_inputs and decodes_images:
            path = save_contact_sheet(pipeline, probe_set.labels, self._save_inputs)
            self.observer.add_terminal_message(f"inputs of {info.name}: {path}")

        rows = [pipeline.vectors[key] for key in pipeline.loader.keys]
        kept = [row is not None for row in rows]
        can_reject = has_detector or getattr(embedder, "can_reject", False) or not all(kept)
        provenance = Provenance(
            source=probe_set.source,
            embedder=self._record_alignment(pipeline, info),
            detector=pipeline.detector.info if pipeline.detector else None,
            checks=check_results.checks,
            item_keys=pipeline.loader.keys,
            alignment="embedded from the labelled items",
            seconds=time.perf_counter() - start_time,
            embedded_count=pipeline.embedded_count,
            image_signatures=tuple(map(pipeline.image_signatures.get, pipeline.loader.keys)),
        )
        return Embeddings(
            stack_vectors([row for row in rows if row is not None]),
            probe_set.labels,
            probe_set.identity,
            kept if can_reject else None,
            provenance=provenance,
        )

    def _record_alignment(self, pipeline: EmbeddingPipeline, info: ModelInfo) -> ModelInfo:
        """Add the counts of aligned and unaligned faces to `info`, if the embedder aligns."""
        keys = [key for key in pipeline.loader.keys if pipeline.vectors[key] is not None]
        if (aligned_count := pipeline.count_aligned_faces(keys)) is None:
            return info
        if unaligned_count := len(keys) - aligned_count:
            cause = "no detector is set"
            if pipeline.detector:
                cause = f"the detector {pipeline.detector.info.name} did not give five landmarks"
            self.observer.add_report_notice(
                f"{aligned_count:,} of {len(keys):,} faces were aligned for {info.name}. The other "
                f"{unaligned_count:,} were only resized, because {cause}. Unless the images are "
                "already aligned, that raises error rates and can lower the measured leakage. Use "
                "a detector that returns Face(box, landmarks), such as MTCNN"
            )
        counts = {"aligned_faces": aligned_count, "unaligned_faces": unaligned_count}
        return replace(info, settings=info.settings | counts)

    def _run_pipeline(self, pipeline: EmbeddingPipeline) -> ModelCheckResults:
        """Finish every item and check the models. A full cache hit takes no device slot."""
        for stage in pipeline.stages:
            stage.cache.mark_namespace_used()
        if (
            all(stage.is_built_in for stage in pipeline.stages)
            and not pipeline.get_pending_keys(pipeline.loader.unique_keys)
            and (results := ModelChecker(pipeline).get_cached_results(self._request))
        ):
            return results
        with self._acquire_slot() as slot_request, self._activate_stages(pipeline, slot_request):
            self._process_shards(pipeline)
            # Other workers may have embedded everything, but only a call reveals a hidden remedy.
            is_uncalled = not pipeline.embedder.is_built_in and not pipeline.embedded_count
            if is_uncalled and self._workers.has_other_workers:
                for inputs in pipeline.iter_inputs(pipeline.kept_keys[:1]):
                    pipeline.run_embedder(inputs, slot_request)
            checker = ModelChecker(pipeline)
            with self._workers.acquire_lock("checks"), self.acquire_device() as request:
                return checker.get_cached_results(request) or checker.run_checks(request)

    def _process_shards(self, pipeline: EmbeddingPipeline) -> None:
        task, keys = f"embedding with {pipeline.embedder.info.name}", pipeline.loader.unique_keys
        total = len(pipeline.get_pending_keys(keys))
        cached_count = len(pipeline.vectors)

        def report_progress() -> None:
            self.observer.report_progress(task, len(pipeline.vectors) - cached_count, total)

        report_progress()
        shard_size = len(keys)
        if self._workers.has_other_workers:
            shard_size = self._request.batch_limit.max_items * BATCHES_PER_SHARD
        shards = batched(keys, shard_size, strict=False)
        for shard in self._workers.claim_shards(pipeline.embedder.cache.namespace.name, shards):
            if pending_keys := pipeline.get_pending_keys(shard):
                process_keys(pipeline, pending_keys, self.acquire_device, report_progress)
        self.observer.report_progress(task, total, total)

    @contextmanager
    def _acquire_slot(self) -> Iterator[DeviceRequest]:
        """Hold a device slot, reusing the current one: waiting for a second could deadlock."""
        if self._slot_request:
            yield self._slot_request
            return
        with self._workers.acquire_device_slot(self._request) as request, use_device(request):
            self._slot_request = request
            try:
                yield request
            finally:
                self._slot_request = None

    @contextmanager
    def _activate_stages(
        self, pipeline: DetectionPipeline, request: DeviceRequest
    ) -> Iterator[None]:
        """Verify the stages' caches on the slot's device, and release their models afterwards."""
        with ExitStack() as stack:
            for stage in pipeline.stages:
                stack.callback(stage.release_model, request)
                if stage.is_built_in:
                    stage.refresh_info(request)  # the slot determines the GPU index
            with self._workers.acquire_lock("verification"):
                pipeline.verify_caches(request)
            yield

    def _get_stage[Batch: ResultBatch[Any]](
        self, role: ModelRole[Batch], model: Any, origin: str | None
    ) -> Stage[Batch]:
        """Return this engine's one stage for `model` in `role`, with an up-to-date fingerprint."""
        # Each access to a bound method creates a new, but equal, object.
        is_method = hasattr(model, "__self__")
        matches = [
            stage
            for stage in self._stages
            if stage.role is role and (stage.model is model or (is_method and stage.model == model))
        ]
        add_notice = self.observer.add_report_notice
        stage = matches[0] if matches else Stage(role, model, self._cache, add_notice)
        if self._workers.has_other_workers:
            stage.origin = stage.origin or origin
        stage.refresh_info(self._request)
        if not matches:
            self._stages.append(stage)
            if self._is_caching and stage.cache.namespace.scope != CacheScope.PERSISTENT:
                add_notice(
                    f"the {role.name} {stage.info.name} is recomputed in every run. To cache it, "
                    'wrap it: pytest_leakage.declare(function, files=["weights.pt"], version="1")'
                )
        return stage
