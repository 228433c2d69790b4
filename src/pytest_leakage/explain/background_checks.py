"""The validity checks of a background reliance measurement."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image

from pytest_leakage.explain.scores import (
    CLASSIFIER,
    ImageClassifier,
    NonFiniteScoreError,
    are_probabilities,
    score_batches,
)
from pytest_leakage.explain.surrogate import MIN_R_SQUARED
from pytest_leakage.metrics.data_checks import check_finite_outputs, check_kept_by_group
from pytest_leakage.models.devices import DeviceRequest, require_device
from pytest_leakage.pipeline.batch import ImageBatch, VectorBatch
from pytest_leakage.pipeline.checks import MIN_SAMPLE_SIZE, check_model_behavior
from pytest_leakage.pipeline.input_range import check_input_range
from pytest_leakage.results import PipelineCheck
from pytest_leakage.stats.sample import FOLD_COUNT
from pytest_leakage.utils.arrays import Floats

type FailureStatus = Literal["empty", "poor_fit", "rounded", "class_changed", "nonfinite"]
type ImageStatus = Literal["pending", "explained", "no_face", "no_background"] | FailureStatus

MIN_BACKGROUND_FRACTION = 0.05
MAX_FAILURE_RATE = 0.25
MAX_GROUP_FAILURE_RATE = 0.5
CHECKED_CLASSES_PER_IMAGE = 6
# Templates of the check `explained`. The value named after a status is its image count.
FAILURE_MESSAGES: dict[ImageStatus, str] = {
    "empty": "{empty} are empty, since no perturbation changed the top score. Return scores, not "
    "a label.",
    "poor_fit": "{poor_fit} have a surrogate R² below {min_r_squared}. Increase samples (now "
    "{samples}), although no value is enough for a strongly nonlinear network.",
    "rounded": "{rounded} have a surrogate R² below {min_r_squared}, with rounded or saturated "
    "scores. Return logits.",
    "class_changed": "{class_changed} are of large images whose top class changed on downscaling. "
    "Use smaller images.",
    "nonfinite": "{nonfinite} have NaN or infinite scores.",
}


@dataclass(frozen=True)
class ImageResult:
    """The outcome for one sampled image. A metric that was not computed is NaN."""

    group: str
    identity_id: int
    status: ImageStatus
    background_fraction: float = np.nan
    share: float = np.nan
    r_squared: float = np.nan


def check_classifier(
    classifier: ImageClassifier, images: list[Image.Image], request: DeviceRequest
) -> list[PipelineCheck]:
    """Run the embedder's behavior and input range checks on the classifier's scores."""
    if len(images) < MIN_SAMPLE_SIZE:
        return []
    input_range_check, device = check_input_range(classifier, images[0].size, request)
    require_device(request, "the classifier", device)
    try:
        return [*_check_behavior(classifier, images), input_range_check]
    except NonFiniteScoreError as error:
        return [PipelineCheck("finite", "failed", error.public), input_range_check]


def check_predictions(top_classes: Sequence[int]) -> list[PipelineCheck]:
    """Check that predictions vary. Without true classes, that is the only test of competence."""
    if len(top_classes) < FOLD_COUNT:  # other checks fail on so small a sample
        return []
    check = PipelineCheck.from_condition(
        "competent",
        len(set(top_classes)) > 1,
        "{image_count:,} images have {class_count:,} distinct top classes; accuracy is unknown",
        "all {image_count:,} images have the same top class, so no fill image can change the "
        "prediction. Check that trained weights are loaded, and add images of other classes. If "
        "the score is a regression output, waive this check.",
        image_count=len(top_classes),
        class_count=len(set(top_classes)),
    )
    return [check]


def check_image_results(results: Sequence[ImageResult], samples: int) -> list[PipelineCheck]:
    """Check that enough images were explained."""
    status_counts = Counter(result.status for result in results)
    sampled_counts = Counter(result.group for result in results)
    detected_counts = Counter(result.group for result in results if result.status != "no_face")
    return [
        check_finite_outputs(status_counts["nonfinite"], detected_counts.total(), "images' scores"),
        check_kept_by_group(detected_counts, sampled_counts),
        _check_background(results, detected_counts),
        _check_failure_rate(results, samples),
    ]


def _check_background(
    results: Sequence[ImageResult], detected_counts: Counter[str]
) -> PipelineCheck:
    cropped_counts = Counter(item.group for item in results if item.status == "no_background")
    failing_groups = [
        repr(name) for name, count in cropped_counts.items() if 2 * count > detected_counts[name]
    ]
    return PipelineCheck.from_condition(
        "has_background",
        not failing_groups,
        "{with_background_count:,} of {detected_count:,} images have a background",
        "the face box leaves under {min_fraction:.0%} background in {no_background_count:,} of "
        "{detected_count:,} images"
        + (", including most in {groups}" if len(detected_counts) > 1 else "")
        + "; expected at most half. Use uncropped images, and a detector that locates faces.",
        with_background_count=detected_counts.total() - cropped_counts.total(),
        no_background_count=cropped_counts.total(),
        detected_count=detected_counts.total(),
        min_fraction=MIN_BACKGROUND_FRACTION,
        groups=", ".join(failing_groups),
    )


def _check_failure_rate(results: Sequence[ImageResult], samples: int) -> PipelineCheck:
    failed = [result for result in results if result.status in FAILURE_MESSAGES]
    failure_counts = Counter(result.group for result in failed)
    explained_counts = Counter(result.group for result in results if result.status == "explained")
    attempt_counts = explained_counts + failure_counts
    failing_groups = [
        repr(name)
        for name, failure_count in failure_counts.items()
        if failure_count > MAX_GROUP_FAILURE_RATE * attempt_counts[name]
    ]
    status_counts = dict(Counter(result.status for result in failed).most_common())
    return PipelineCheck.from_condition(
        "explained",
        not failing_groups and len(failed) <= MAX_FAILURE_RATE * attempt_counts.total(),
        "{explained_count:,} of {attempt_count:,} explanations are usable"
        + (", and the confidence bounds assume the worst case for the others" if failed else ""),
        "{failure_count:,} of {attempt_count:,} explanations are unusable"
        + (", including most in {groups}. " if failing_groups and len(attempt_counts) > 1 else ". ")
        + " ".join(FAILURE_MESSAGES[status] for status in status_counts),
        explained_count=explained_counts.total(),
        failure_count=len(failed),
        attempt_count=attempt_counts.total(),
        groups=", ".join(failing_groups),
        min_r_squared=MIN_R_SQUARED,
        samples=samples,
        **status_counts,
    )


def _check_behavior(classifier: ImageClassifier, images: list[Image.Image]) -> list[PipelineCheck]:
    unbatched_scores = score_batches(classifier, ([image.copy()] for image in images))
    classes = np.unique(np.argsort(-unbatched_scores, axis=1)[:, :CHECKED_CLASSES_PER_IMAGE])
    use_log_scale = are_probabilities(unbatched_scores)  # near 0, only the exponents differ
    inputs = ImageBatch.from_items(images)

    def to_vectors(scores: Floats) -> VectorBatch:
        vectors = np.log(np.maximum(scores, 1e-37)) if use_log_scale else scores
        return VectorBatch.from_output(vectors[:, classes], inputs.keys)

    def score_inputs(batch: ImageBatch) -> VectorBatch:
        return to_vectors(score_batches(classifier, [list(batch.items)]))

    repeatable, batch_independent, responsive = check_model_behavior(
        CLASSIFIER, score_inputs, inputs, to_vectors(unbatched_scores)
    )
    if repeatable.status == "passed" and batch_independent.status == "failed":
        repeatable = replace(batch_independent, name=repeatable.name)
    return [repeatable, responsive]
