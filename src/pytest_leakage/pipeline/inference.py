"""Detect, crop and embed the items of one loader, computing only results that are not cached."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_leakage.data.images import Face
from pytest_leakage.errors import UsageError
from pytest_leakage.models.alignment import reduce_for_alignment
from pytest_leakage.models.base import Adapter
from pytest_leakage.models.callables import DeclaredModel
from pytest_leakage.models.devices import DeviceRequest, get_device_request, track_overflows
from pytest_leakage.models.mtcnn import MTCNN
from pytest_leakage.models.torch_backend import TorchAdapter
from pytest_leakage.pipeline.batch import Detections, ImageBatch, VectorBatch
from pytest_leakage.pipeline.image_signature import compute_image_signature
from pytest_leakage.pipeline.loader import BatchLoader
from pytest_leakage.pipeline.source_images import SourceDecoder, SourceImage
from pytest_leakage.pipeline.stage import Stage, is_built_in
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.files import hash_json
from pytest_leakage.utils.threads import map_in_threads
from pytest_leakage.utils.validation import MAX_PIXELS

SIGNATURE_KEY_PREFIX = "signature:"
OVERFLOWS_KEY = "overflows"


class DetectionPipeline:
    """Loads items and finds their faces. Without a detector, `faces` stays empty."""

    def __init__(self, loader: BatchLoader, detector: Stage[Detections] | None) -> None:
        self.loader, self.detector = loader, detector
        self.stages: list[Stage[Any]] = [detector] if detector else []
        self.faces: dict[str, Face | None] = {}
        """By item key, for every image detected so far. None if it has no face."""
        self.submit_write: Callable[[Callable[[], None]], object] = lambda write: write()
        """Runs a write to the cache, now or in the background."""

    def create_decoder(self, region_model: Any = None) -> SourceDecoder:
        """Return a decoder for `SourceImage`, which packs regions if `region_model` takes them."""
        detector = self.detector.model if self.detector and self.detector.is_built_in else None
        if is_built_in(region_model) and isinstance(region_model, TorchAdapter):
            return SourceDecoder(detector, region_model.resolve_device(get_device_request()).name)
        return SourceDecoder(detector, None)

    def iter_sources(self, keys: Sequence[str], request: DeviceRequest) -> Iterator[ImageBatch]:
        """Yield batches of `SourceImage` for `keys`, after detecting their faces."""
        for batch in self.loader.iter_batches(keys, self.create_decoder()):
            self.detect_faces(batch, request)
            yield batch

    def verify_caches(self, request: DeviceRequest) -> None:
        """Discard the cached results that are stale, and load the remaining faces."""
        if self.detector:
            keys = self.loader.unique_keys
            self.detector.verify_cache(keys, lambda sample: self.redetect_faces(sample, request))
            self.faces = self.detector.cache.get_batch(keys).to_rows()

    def detect_faces(self, batch: ImageBatch, request: DeviceRequest) -> list[str]:
        """Add the missing entries of `batch` to `faces` and to the cache, and return their keys."""
        if not (self.detector and (pending := batch.exclude_keys(self.faces))):
            return []
        detections = self._run_detector(pending, request)
        self.submit_write(partial(self.detector.cache.put_batch, detections))
        self.faces |= detections.to_rows()
        return list(pending.keys)

    def redetect_faces(self, keys: Sequence[str], request: DeviceRequest) -> Detections:
        """Return new detections for `keys`, bypassing the cache."""
        batches = self.loader.iter_batches(keys, self.create_decoder())
        return Detections.concatenate(self._run_detector(batch, request) for batch in batches)

    def is_detected(self, key: str) -> bool:
        """Return whether the item can be embedded: it has a face, or there is no detector."""
        return not self.detector or self.faces.get(key) is not None

    def select_resolution(
        self, embedder: Any, key: str, source: SourceImage
    ) -> tuple[Any, Face | None]:
        """Return the image that `embedder` crops for the item with `key`, and the face in it."""
        model = _unwrap_declarations(embedder)
        image, face = source.select_resolution(self.faces.get(key), model)
        if face and self.reduces_large_faces and isinstance(model, Adapter) and model.aligns_faces:
            return reduce_for_alignment(image, face, model.input_side)
        return image, face

    @property
    def reduces_large_faces(self) -> bool:
        """Whether to anti-alias an alignment, so that a reduced JPEG decoding hardly changes it.

        With any other detector, the alignment equals insightface's, which does not anti-alias.
        """
        return isinstance(self.detector and _unwrap_declarations(self.detector.model), MTCNN)

    def crop_face(self, embedder: Any, key: str, image: Any, face: Face | None) -> Any:
        """Return the input of `embedder` for an image or a region. Errors name the item `key`."""
        if face is None:
            return image
        model = _unwrap_declarations(embedder)
        try:
            return model.crop(image, face) if isinstance(model, Adapter) else face.crop_image(image)
        except UsageError as error:  # the box is invalid
            raise UsageError(error.public, self.loader.describe_item(key)) from None

    def _run_detector(self, batch: ImageBatch, request: DeviceRequest) -> Detections:
        assert self.detector is not None
        sources: Sequence[SourceImage] = batch.items
        takes_regions = self.detector.is_built_in and self.detector.model.accepts_regions
        inputs = [(takes_regions and source.region) or source.searched_image for source in sources]
        detections = self.detector.run_model(replace(batch, items=inputs), request)
        if all(source.searched_image.size == source.size for source in sources):
            return detections
        rows = zip(detections.to_rows().items(), sources, strict=True)
        return Detections.from_rows(
            {
                key: face and face.rescale(source.searched_image.size, source.size)
                for (key, face), source in rows
            }
        )


class EmbeddingPipeline(DetectionPipeline):
    """Also crops the faces and embeds them."""

    def __init__(
        self, loader: BatchLoader, embedder: Stage[VectorBatch], detector: Stage[Detections] | None
    ) -> None:
        super().__init__(loader, detector)
        self.embedder = embedder
        self.stages.append(embedder)
        self.vectors: dict[str, Floats | None] = {}
        """By item key, for every finished item. None if either model rejected it."""
        self.image_signatures: dict[str, Floats | None] = {}
        """By item key, for every item that the embedder received."""
        self.embedded_count = 0

    @property
    def kept_keys(self) -> list[str]:
        return sorted(key for key, vector in self.vectors.items() if vector is not None)

    def verify_caches(self, request: DeviceRequest) -> None:
        super().verify_caches(request)
        item_keys = self._index_by_input_key(self.loader.unique_keys)

        def reembed_sample(input_keys: list[str]) -> VectorBatch:
            batches = self.iter_inputs([item_keys[key] for key in input_keys])
            return VectorBatch.concatenate(self.run_embedder(batch, request) for batch in batches)

        self.embedder.verify_cache(list(item_keys), reembed_sample)

    def count_aligned_faces(self, keys: Sequence[str]) -> int | None:
        """Count the items in `keys` that were aligned. Return None if the embedder never aligns."""
        model = _unwrap_declarations(self.embedder.model)
        if not (isinstance(model, Adapter) and model.aligns_faces):
            return None
        return sum(len(face.landmarks or ()) == 5 for face in map(self.faces.get, keys) if face)

    def get_embedder_notices(self) -> list[str]:
        """Return what a built-in embedder reports about its settings and about the detector."""
        if not isinstance(model := _unwrap_declarations(self.embedder.model), Adapter):
            return []
        if not self.detector:
            return model.get_notices(None, None)
        return model.get_notices(_unwrap_declarations(self.detector.model), self.detector.info.name)

    def get_vectors(self, keys: Sequence[str]) -> VectorBatch:
        """Return the results for `keys`, which must be distinct and finished."""
        return VectorBatch.from_rows({key: self.vectors[key] for key in keys})

    def get_pending_keys(self, keys: Sequence[str]) -> list[str]:
        """Load new cache entries for `keys`, and return the keys that are still unfinished."""
        keys = [key for key in keys if key not in self.vectors]
        if self.detector:
            undetected_keys = [key for key in keys if key not in self.faces]
            self.faces |= self.detector.cache.get_batch(undetected_keys).to_rows()
        self._load_cached_vectors(keys)
        return [key for key in keys if key not in self.vectors]

    def detect_faces(self, batch: ImageBatch, request: DeviceRequest) -> list[str]:
        """Also load the cached vectors of the new faces."""
        if detected_keys := super().detect_faces(batch, request):
            self._load_cached_vectors(detected_keys)
        return detected_keys

    def embed_faces(self, batch: ImageBatch, request: DeviceRequest) -> None:
        """Add the missing entries of a detected `batch` to `vectors` and to the cache."""
        if not (pending := batch.exclude_keys(self.vectors)):
            return
        if self.loader.decodes_images:
            signatures = [source.signature for source in pending.items]
            inputs = self._crop_sources(pending)
        else:
            signatures, inputs = list(map(compute_image_signature, pending.items)), pending
        vectors, cache = self.run_embedder(inputs, request), self.embedder.cache

        def write_results() -> None:
            input_keys = list(self._index_by_input_key(pending.keys))
            rows = zip(_to_signature_keys(input_keys), signatures, strict=True)
            cache.put_batch(VectorBatch.from_rows(dict(rows)))
            cache.put_batch(replace(vectors, keys=input_keys))

        self.submit_write(write_results)
        self.image_signatures |= zip(pending.keys, signatures, strict=True)
        self.vectors |= vectors.to_rows()
        self.embedded_count += len(pending)

    def iter_inputs(self, keys: Sequence[str]) -> Iterator[ImageBatch]:
        """Yield the embedder's inputs for `keys`, all of which the detector must have kept."""
        batches = self.loader.iter_batches(keys, self.create_decoder())
        return map(self._crop_sources, batches) if self.loader.decodes_images else batches

    def run_embedder(self, inputs: ImageBatch, request: DeviceRequest) -> VectorBatch:
        """Return the vectors of `inputs`, bypassing the cache."""
        with track_overflows() as names:
            vectors = self.embedder.run_model(inputs, request)
        if names:
            self.embedder.cache.put_json(OVERFLOWS_KEY, sorted(names.union(self.get_overflows())))
        return vectors

    def get_overflows(self) -> list[str]:
        """Return the names of the adapters that overflowed in float16, also in a cached run."""
        return self.embedder.cache.get_json(OVERFLOWS_KEY) or []

    def _crop_sources(self, batch: ImageBatch) -> ImageBatch:
        """Return the embedder's inputs: regions of the packed images if possible, or PIL images."""
        model, sources = self.embedder.model, dict(zip(batch.keys, batch.items, strict=True))
        crops = {}
        if self.embedder.is_built_in and model.accepts_regions:
            crops = {
                key: self.crop_face(model, key, source.region, self.faces.get(key))
                for key, source in sources.items()
                if source.region and source.region.size == source.size
            }
        adapter, keys = _unwrap_declarations(model), [key for key in sources if key not in crops]
        # A subclass's `crop` may not be thread-safe.
        is_subclass = isinstance(adapter, Adapter) and not is_built_in(adapter)

        def crop_image(key: str) -> Any:
            return self.crop_face(model, key, *self.select_resolution(model, key, sources[key]))

        images = (map if is_subclass else map_in_threads)(crop_image, keys)
        crops |= zip(keys, images, strict=True)
        return replace(batch, items=[crops[key] for key in batch.keys])

    def _load_cached_vectors(self, keys: Sequence[str]) -> None:
        self.vectors |= {key: None for key in keys if key in self.faces and not self.faces[key]}
        item_keys = self._index_by_input_key(keys)
        vectors = self.embedder.cache.get_batch(list(item_keys)).to_rows()
        signatures = self.embedder.cache.get_batch(_to_signature_keys(vectors)).to_rows()
        # A vector whose signature was evicted counts as a cache miss.
        for signature_key, signature in signatures.items():
            key = signature_key.removeprefix(SIGNATURE_KEY_PREFIX)
            self.vectors[item_keys[key]] = vectors[key]
            self.image_signatures[item_keys[key]] = signature

    def _index_by_input_key(self, keys: Sequence[str]) -> dict[str, str]:
        """Map vector cache keys to item keys. A vector depends on the face, not on its detector."""

        # A detector's size limit determines the resolution from which a large JPEG is cropped.
        detector = self.create_decoder().detector
        decoding = (
            self.loader.decodes_images,
            self.reduces_large_faces,
            detector and detector.get_detection_size((MAX_PIXELS, 1)),
        )

        def compute_input_key(key: str) -> str:
            face = self.faces.get(key)
            return hash_json(key, decoding, face and (face.box, face.landmarks))

        return {compute_input_key(key): key for key in keys if self.is_detected(key)}


def _to_signature_keys(input_keys: Iterable[str]) -> list[str]:
    return [SIGNATURE_KEY_PREFIX + key for key in input_keys]


def _unwrap_declarations(model: Any) -> Any:
    return _unwrap_declarations(model.function) if isinstance(model, DeclaredModel) else model
