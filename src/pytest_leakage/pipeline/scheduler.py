"""Overlap decoding, model loading, detection, embedding and cache writes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, pairwise

from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.pipeline.inference import EmbeddingPipeline


def process_keys(
    pipeline: EmbeddingPipeline,
    keys: Sequence[str],
    acquire_device: Callable[[], AbstractContextManager[DeviceRequest]],
    report_progress: Callable[[], None],
) -> None:
    """Detect and embed the items with `keys`. On return, even by an error, results are cached.

    `acquire_device` is entered for each batch, which divides the cores among the workers again.
    """
    detector = pipeline.detector if any(key not in pipeline.faces for key in keys) else None
    embedder = pipeline.embedder
    with acquire_device():
        decoder = pipeline.create_decoder((detector or embedder).model)
    with _write_in_background(pipeline), pipeline.loader.open_batches(keys, decoder) as batches:
        # A user's callable may rely on the state of its thread, or on torch's global settings.
        if not (detector and detector.is_built_in and embedder.is_built_in):
            for batch in batches:
                with acquire_device() as request:
                    pipeline.detect_faces(batch, request)
                    pipeline.embed_faces(batch, request)
                report_progress()
            return
        with acquire_device() as request:
            detector.model.load_model(request)  # imports in two threads at once can deadlock
        with ThreadPoolExecutor(1) as executor:
            for detected, undetected in pairwise(chain([None], batches, [None])):
                with acquire_device() as request:
                    detection = undetected and executor.submit(
                        pipeline.detect_faces, undetected, request
                    )
                    if detected:
                        pipeline.embed_faces(detected, request)
                    else:
                        embedder.model.load_model(request)
                    if detection:
                        detection.result()
                report_progress()


@contextmanager
def _write_in_background(pipeline: EmbeddingPipeline) -> Iterator[None]:
    submit_write = pipeline.submit_write
    futures: list[Future[None]] = []
    with ThreadPoolExecutor(1) as writer:
        pipeline.submit_write = lambda write: futures.append(writer.submit(write))
        try:
            yield
        finally:
            pipeline.submit_write = submit_write
    for future in futures:
        future.result()
