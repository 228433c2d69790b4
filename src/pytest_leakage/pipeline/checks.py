"""Check that a model is deterministic, preserves order, and receives and uses its input."""

from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.errors import LeakageError
from pytest_leakage.models.devices import GPU_KINDS, DeviceRequest, may_have_gpu
from pytest_leakage.models.torch_backend import capture_first_layer_input
from pytest_leakage.pipeline.batch import Detections, ImageBatch, VectorBatch
from pytest_leakage.pipeline.dispersion import RunModel, check_model_dispersion
from pytest_leakage.pipeline.distances import compute_relative_distances
from pytest_leakage.pipeline.inference import EmbeddingPipeline
from pytest_leakage.pipeline.input_range import check_input_range, check_unscaled_input
from pytest_leakage.pipeline.stage import EMBEDDER, ModelRole
from pytest_leakage.results import PipelineCheck
from pytest_leakage.utils.arrays import select_evenly_spaced
from pytest_leakage.utils.files import hash_bytes, hash_json

CHECK_SAMPLE_SIZE = 10
MIN_SAMPLE_SIZE = 3  # with fewer items, the checks of the data fail
MAX_SAMPLE_PIXELS = 100_000_000

# Each is a fraction of the distance between the vectors of two different items.
MAX_REPEAT_DISTANCE = 0.05
MAX_BATCH_DISTANCE = 0.15
MAX_PERTURBED_DISTANCE = 0.6
PERTURBATION_WEIGHTS = (0.03, 0.005)
"""The second applies if the first fails: a quantizer's codes change by arbitrary amounts."""
MIN_STABLE_BOX_FRACTION = 0.7


@dataclass(frozen=True)
class ModelCheckResults:
    checks: tuple[PipelineCheck, ...] = ()
    device: str | None = None
    """The device on which a torch model was observed to run."""


class ModelChecker:
    """Runs and caches the checks of a finished pipeline's models, on a sample of its items."""

    def __init__(self, pipeline: EmbeddingPipeline) -> None:
        self._pipeline, keys = pipeline, pipeline.kept_keys
        self._sample = [keys[index] for index in select_evenly_spaced(len(keys), CHECK_SAMPLE_SIZE)]
        vectors_hash = hash_bytes(pipeline.get_vectors(self._sample).vectors.tobytes())
        detector_id = pipeline.detector and pipeline.detector.cache.namespace.name
        self._key = hash_json("checks", self._sample, vectors_hash, detector_id, may_have_gpu())

    def get_cached_results(self, request: DeviceRequest) -> ModelCheckResults | None:
        if len(self._sample) < MIN_SAMPLE_SIZE:
            return ModelCheckResults()
        if (cached := self._pipeline.embedder.cache.get_json(self._key)) is None:
            return None
        checks, device = cached
        if device == "cpu" and request.kind in GPU_KINDS:
            return None  # the model may have been moved since
        return ModelCheckResults(tuple(PipelineCheck(*fields) for fields in checks), device)

    def run_checks(self, request: DeviceRequest) -> ModelCheckResults:
        pipeline, inputs = self._pipeline, self._load_inputs()
        run_embedder = partial(pipeline.run_embedder, request=request)
        earlier = pipeline.get_vectors(inputs.keys)
        with capture_first_layer_input(lambda tensor: str(tensor.device)) as devices:
            checks = check_model_behavior(EMBEDDER, run_embedder, inputs, earlier)
        if pipeline.loader.decodes_images:
            image_size = inputs.items[0].size
            input_range, device = check_input_range(pipeline.embedder.model, image_size, request)
            input_range = check_unscaled_input(run_embedder, inputs.items, input_range)
            # An ONNX graph may scale its input again before its first layer.
            has_valid_input = input_range.status == "passed" and device is not None
            dispersed = check_model_dispersion(
                run_embedder, inputs.items, earlier.vectors, has_valid_input
            )
            checks += filter(None, [input_range, dispersed])
        if not self._is_detector_batch_independent(request):
            detail = (
                "the detector returns different boxes for the same images in another batch, so "
                "crops may not contain the face. Return results in input order."
            )
            checks.append(PipelineCheck("batch_independent", "failed", detail))
        last_by_name = {check.name: check for check in checks}
        results = ModelCheckResults(tuple(last_by_name.values()), next(iter(devices), None))
        pipeline.embedder.cache.put_json(self._key, astuple(results))
        return results

    def _load_inputs(self) -> ImageBatch:
        batches, pixel_count = [], 0
        for batch in self._pipeline.iter_inputs(self._sample):
            batches.append(batch)
            if self._pipeline.loader.decodes_images:
                pixel_count += sum(image.width * image.height for image in batch.items)
            if pixel_count > MAX_SAMPLE_PIXELS and sum(map(len, batches)) >= MIN_SAMPLE_SIZE:
                break
        return ImageBatch.concatenate(batches)

    def _is_detector_batch_independent(self, request: DeviceRequest) -> bool:
        pipeline, detector = self._pipeline, self._pipeline.detector
        if detector is None or detector.is_built_in:
            return True
        key = hash_json("batch_independent", sorted(pipeline.faces))
        if not detector.cache.get_json(key):
            earlier = Detections.from_rows({item: pipeline.faces[item] for item in self._sample})
            if not _are_boxes_stable(earlier, pipeline.redetect_faces(self._sample, request)):
                return False
            detector.cache.put_json(key, True)
        return True


def check_model_behavior(
    role: ModelRole[Any], run_model: RunModel, inputs: ImageBatch, earlier: VectorBatch
) -> list[PipelineCheck]:
    """Return the checks `repeatable`, `batch_independent` and `responsive`.

    `earlier` is the output for `inputs` in other batches. `role` supplies the messages' terms.
    """
    are_images = all(isinstance(item, Image.Image) for item in inputs.items)
    first, second = (run_model(inputs.copy_images()) for _ in range(2))
    repeat_distances = compute_relative_distances(first, second)
    batch_distances = compute_relative_distances(earlier, first)
    is_batch_independent = (
        np.median(batch_distances) <= MAX_BATCH_DISTANCE + 2 * np.median(repeat_distances)
        and batch_distances.max() <= 0.5 + 3 * repeat_distances.max()
    )
    values = {"role": role.name, "outputs": role.output_name, "item_count": len(inputs)}
    return [
        PipelineCheck.from_condition(
            "repeatable",
            bool(repeat_distances.max() <= MAX_REPEAT_DISTANCE),
            "{item_count} items gave the same {outputs} twice",
            "the {role} returns different {outputs} for the same items, and that noise hides what "
            "the gate measures. Call model.eval(), and disable random augmentation.",
            **values,
        ),
        PipelineCheck.from_condition(
            "batch_independent",
            bool(is_batch_independent),
            "{item_count} items gave the same {outputs} in another batch and order",
            "the {role}'s output for an item depends on the rest of its batch, so {outputs} may be "
            "assigned to the wrong items. Return results in input order, and call model.eval().",
            **values,
        ),
        _check_responsiveness(role, run_model, inputs, first)
        if are_images
        else PipelineCheck("responsive", "unchecked", "only images can be perturbed"),
    ]


def _check_responsiveness(
    role: ModelRole[Any], run_model: RunModel, inputs: ImageBatch, original: VectorBatch
) -> PipelineCheck:
    def create_unchecked_result(reason: str) -> PipelineCheck:
        detail = f"the {role.name} {reason}"
        return PipelineCheck("responsive", "unchecked", detail, {"role": role.name})

    pairs = list(zip(inputs.items, [*inputs.items[1:], inputs.items[0]], strict=True))
    for weight in PERTURBATION_WEIGHTS:
        images = [_perturb_image(image, target, weight) for image, target in pairs]
        try:
            perturbed = run_model(replace(inputs, items=images))
        except LeakageError:
            return create_unchecked_result("raised an error on perturbed images")
        kept_in_both = original.kept & perturbed.kept
        if kept_in_both.sum() < MIN_SAMPLE_SIZE:
            return create_unchecked_result("rejected the perturbed images")
        distance = np.median(compute_relative_distances(original, perturbed)[kept_in_both])
        if distance <= MAX_PERTURBED_DISTANCE:
            break
    is_constant = len({row.tobytes() for row in original.vectors[kept_in_both[original.kept]]}) == 1
    return PipelineCheck.from_condition(
        "responsive",
        not is_constant and bool(distance <= MAX_PERTURBED_DISTANCE),
        "slightly perturbed images gave {outputs} close to their originals'",
        "a slightly perturbed image is no closer to its original than other images are, so the "
        "{role} ignores its input or returns noise. Check the model's preprocessing.",
        role=role.name,
        outputs=role.output_name,
    )


def _perturb_image(image: Image.Image, target: Image.Image, weight: float) -> Image.Image:
    """Blend `image` towards `target`. Unlike a fixed offset, this is small for dark images too."""
    pixels = np.asarray(image, dtype=np.float32)
    step = weight * (np.asarray(target.resize(image.size)) - pixels)
    perturbed = np.rint(pixels + step).astype(np.uint8)
    if np.array_equal(perturbed, np.asarray(image)):
        perturbed[image.height // 2, image.width // 2] ^= 1
    return Image.fromarray(perturbed)


def _are_boxes_stable(before: Detections, after: Detections) -> bool:
    """Return whether most images have the same box, within a pixel plus 2%, in both batches."""
    is_stable, kept_in_both = before.kept == after.kept, before.kept & after.kept
    old, new = (side.boxes[kept_in_both[side.kept]] for side in (before, after))
    is_stable[kept_in_both] = np.abs(old - new).max(axis=1) <= 1 + 0.02 * np.ptp(old, axis=1)
    return bool(is_stable.mean() >= MIN_STABLE_BOX_FRACTION)
