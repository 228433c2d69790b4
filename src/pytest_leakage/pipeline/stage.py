"""Call a model, and associate it with the cached results that belong to it."""

import random
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_leakage.errors import LeakageError, UsageError, format_exception
from pytest_leakage.models.base import Adapter
from pytest_leakage.models.batching import BatchSizer, is_out_of_memory, run_in_batches
from pytest_leakage.models.callables import DeclaredModel, get_callable_name
from pytest_leakage.models.devices import DeviceRequest, use_device
from pytest_leakage.pipeline.batch import Detections, ImageBatch, ResultBatch, VectorBatch
from pytest_leakage.pipeline.cache import Cache, CacheNamespace, CacheScope, ModelCache
from pytest_leakage.results import ModelInfo
from pytest_leakage.utils.files import hash_json, hash_package_source

VERIFICATION_SAMPLE_SIZE = 8
REVERIFICATION_SAMPLE_SIZE = 2  # for each later gate, in case a test has modified the model
REFERENCE_SAMPLE_SIZE = 200
MAX_WRITERS = 24
PIPELINE_SOURCE = ("pipeline/*.py", "models/*.py", "data/images.py")
REJECTION_HINT = "Fix the error, or return None for an item that it should reject."


@dataclass(frozen=True)
class ModelRole[Batch: ResultBatch[Any]]:
    """What a model is used as: the type of its output, and the terms that messages use for it."""

    name: str
    output_name: str
    batch_type: type[Batch]
    error_hint: str = REJECTION_HINT


class OutOfMemoryError(LeakageError):
    """A model could not allocate memory for a batch."""


DETECTOR = ModelRole("detector", "boxes", Detections)
EMBEDDER = ModelRole("embedder", "vectors", VectorBatch)


def call_model[Batch: ResultBatch[Any]](
    role: ModelRole[Batch], model: Any, batch: ImageBatch, request: DeviceRequest
) -> Batch:
    """Return the validated output of `model` for `batch`, without caching.

    An exception becomes an error that names the failing item. It never counts as a rejection.
    """
    validate_model(role, model)

    def run_model(items: Sequence[Any]) -> Any:
        return model.process_images(items, request) if is_built_in(model) else model(list(items))

    with use_device(request):  # for the adapters inside a user's callable
        try:
            return role.batch_type.from_output(run_model(batch.items), batch.keys)
        except LeakageError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            detail = f"{format_exception(error)} ({frame.filename}:{frame.lineno})"
            name = _get_model_name(model)
            if is_out_of_memory(error):
                raise OutOfMemoryError(
                    f"the {role.name} {name} ran out of memory. Free memory on its device, or use "
                    "smaller images.",
                    f"on {', '.join(batch.names)}\n  {detail}" if batch.names else detail,
                ) from None
            if batch.names:
                detail = f"on {', '.join(_find_failing_items(run_model, batch))}\n  {detail}"
            raise LeakageError(
                f"the {role.name} {name} raised {type(error).__name__}. {role.error_hint}", detail
            ) from None


def validate_model(role: ModelRole[Any], model: Any) -> None:
    """Raise unless `model` is a callable instance or a function."""
    if not callable(model) or isinstance(model, type):
        raise UsageError(
            f"the {role.name} must be a function, or an instance of a model, that takes a list of "
            f"items. It is a {type(model).__name__}."
        )


def is_built_in(model: Any) -> bool:
    """Return whether `model` is one of our adapters. A user's subclass may override anything."""
    return isinstance(model, Adapter) and type(model).__module__.startswith("pytest_leakage.")


class Stage[Batch: ResultBatch[Any]]:
    """A model in one role, with its fingerprint and its cached results."""

    def __init__(
        self, role: ModelRole[Batch], model: Any, cache: Cache, add_notice: Callable[[str], None]
    ) -> None:
        validate_model(role, model)
        self.role, self.model, self.is_built_in = role, model, is_built_in(model)
        self.cache, self._add_notice = ModelCache(cache, role.batch_type), add_notice
        self.info = ModelInfo(_get_model_name(model))
        self.origin: str | None = None
        """The fixture that created the model. Workers share results by it, for this run only."""
        self._verified_namespace: CacheNamespace | None = None
        self._fingerprint_after_use: str | None = None
        self._sizer = BatchSizer(sys.maxsize, lambda error: isinstance(error, OutOfMemoryError))

    def run_model(self, batch: ImageBatch, request: DeviceRequest) -> Batch:
        """Return the model's output for `batch`, bypassing the cache."""
        if self.is_built_in:  # it sizes its own batches
            return call_model(self.role, self.model, batch, request)

        def run_rows(rows: Sequence[int]) -> Batch:
            # A callable may modify images in place, which a retry or the crop would then receive.
            return call_model(self.role, self.model, batch.select(rows).copy_images(), request)

        self._sizer.max_size = min(self._sizer.max_size, request.batch_limit.max_items)
        parts = run_in_batches(run_rows, range(len(batch)), self._sizer)
        return parts[0] if len(parts) == 1 else self.role.batch_type.concatenate(parts)

    def refresh_info(self, request: DeviceRequest) -> None:
        """Recompute `info` and the cache namespace, since settings or files may have changed."""
        if self.is_built_in:
            self.info = self.model.get_info(request)
        elif isinstance(self.model, DeclaredModel):
            # State that a model changes while it runs, such as lazily loaded weights, is ignored.
            fingerprint = _compute_fingerprint(self.model, request)
            if fingerprint != self._fingerprint_after_use:
                self.info, self._verified_namespace = ModelInfo(self.model.name, fingerprint), None
        model_id = self.info.fingerprint or self.origin
        name = hash_json(self.role.name, model_id, hash_package_source(*PIPELINE_SOURCE))
        scope = CacheScope.PERSISTENT if self.info.fingerprint else CacheScope.RUN
        self.cache.set_namespace(CacheNamespace(name, scope) if model_id else None)

    def release_model(self, request: DeviceRequest) -> None:
        """Record the model's state after use, and free its GPU memory for the next worker."""
        if isinstance(self.model, DeclaredModel):
            self._fingerprint_after_use = _compute_fingerprint(self.model, request)
        if request.may_use_gpu and isinstance(self.model, Adapter):
            self.model.unload_model()

    def verify_cache(self, keys: Sequence[str], recompute: Callable[[list[str]], Batch]) -> None:
        """Discard all cached results, with a notice, unless `recompute` reproduces a sample.

        The sample includes an entry of every writer, since the model may have differed in each run.
        """
        if self.is_built_in:  # its fingerprint covers everything that it depends on
            return
        is_verified = self._verified_namespace == self.cache.namespace
        size = REVERIFICATION_SAMPLE_SIZE if is_verified else VERIFICATION_SAMPLE_SIZE
        self._verified_namespace = self.cache.namespace
        if not (writer_ids := self.cache.get_writer_ids(keys)):
            return
        shuffled = random.SystemRandom().sample(list(writer_ids), len(writer_ids))
        key_by_writer = {writer_ids[key]: key for key in reversed(shuffled)}
        sample = list(dict.fromkeys([*shuffled[:size], *key_by_writer.values()]))
        try:
            cached = self.cache.get_batch(sample)
            reference = self.cache.get_batch(sample + shuffled[:REFERENCE_SAMPLE_SIZE])
        except UsageError:  # the cached vectors differ in length
            pass
        else:
            if len(key_by_writer) <= MAX_WRITERS and cached.is_close(recompute(sample), reference):
                return
        self.cache.discard_results()
        self._add_notice(
            f"the {self.role.name} {self.info.name} no longer reproduces its cached results, so "
            "they were discarded"
        )


def _compute_fingerprint(model: DeclaredModel, request: DeviceRequest) -> str | None:
    with use_device(request):  # for the adapters inside it
        return model.compute_fingerprint()


def _get_model_name(model: Any) -> str:
    """Return the name for the report. Any other object's `name` attribute may be a private path."""
    has_public_name = is_built_in(model) or isinstance(model, DeclaredModel)
    return str(model.name) if has_public_name else get_callable_name(model)


def _find_failing_items(run_model: Callable[[list[Any]], Any], batch: ImageBatch) -> Sequence[str]:
    """Return the name of the first item that fails alone, or all names if none does."""
    for item, name in zip(batch.items, batch.names, strict=True):
        try:
            run_model([item])
        except Exception:
            return [name]
    return batch.names
