"""Measure the background share: the fraction of a classifier's LIME weight outside the face."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.data.images import Face
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.errors import UsageError
from pytest_leakage.explain import background_checks, perturbation, sampling, scores, segmentation
from pytest_leakage.explain.background_checks import ImageResult
from pytest_leakage.explain.lime import Explanation, explain_image
from pytest_leakage.explain.perturbation import MAX_IMAGE_SIDE, ImagePerturber, prepare_image
from pytest_leakage.explain.scores import ImageClassifier, NonFiniteScoreError, predict_class
from pytest_leakage.explain.segmentation import create_face_mask, limit_size
from pytest_leakage.explain.surrogate import MIN_R_SQUARED, validate_sample_count
from pytest_leakage.metrics.data_checks import check_groups
from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.pipeline.checks import CHECK_SAMPLE_SIZE
from pytest_leakage.pipeline.engine import Engine
from pytest_leakage.pipeline.inference import DetectionPipeline
from pytest_leakage.pipeline.loader import BatchLoader
from pytest_leakage.results import Estimate, GroupCounts, GroupReliance, ModelInfo, PipelineCheck
from pytest_leakage.stats.group_index import GroupIndex
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.validation import validate_integer

MAX_IMAGES = 10_000
DEFAULT_ATTRIBUTE, DEFAULT_GROUP = "background", "all"
SWAP_OVERRIDE_MARGIN = 0.2  # within this margin, the maximum of two estimates only adds noise
SWAP_DESIGN = np.array(list(product((False, True), repeat=2)))  # columns: background, face
BACKGROUND_SWAPPED_ROW, UNPERTURBED_ROW = 1, 3


@dataclass(frozen=True)
class BackgroundReliance:
    """The result of `measure_background_reliance`.

    Attributes:
        share: The mean over identities of the background share. None if no image was explained.
        chance: The mean fraction of the image area that is background.
        fit: The median surrogate R², including poor fits.
        samples: The maximum number of perturbations per image.
        by_group: The share, with its `chance`, of each group that has an explained image. Empty
            without an attribute.
        counts: By group, or under "all": the images sampled (`tried`) and explained (`kept`), and
            the identities sampled (`people`).
        identity_count: The number of identities with an explained image.
        detector: The detector's name and settings.
        checks: The validity checks, each with `name`, `status` and `detail`. If any has the status
            "failed", the gate would be invalid.
        index: The probe set's groups and content digest, for the report.
        undetected_keys: The content keys of the sampled images that have no face.
    """

    share: Estimate | None
    chance: float | None
    fit: float | None
    samples: int
    by_group: dict[str, GroupReliance]
    counts: dict[str, GroupCounts]
    identity_count: int
    detector: ModelInfo
    checks: tuple[PipelineCheck, ...]
    index: GroupIndex = field(repr=False, compare=False)
    undetected_keys: frozenset[str] = field(repr=False, compare=False)


@dataclass(frozen=True)
class SampledImage:
    """An image that can be explained: it has a face, a background and finite scores."""

    key: str
    result: ImageResult
    face: Face
    top_class: int


def measure_background_reliance(
    probe_set: ProbeSet,
    classifier: ImageClassifier,
    detector: Any,
    attribute: str | Sequence[str] | None = None,
    *,
    images: int = 100,
    samples: int = 192,
    seed: int = 0,
    engine: Engine | None = None,
) -> BackgroundReliance:
    """Compute the metric of `assert_background_reliance_below`, without applying a limit.

    Args:
        probe_set: Uncropped images, with identities if a person appears more than once.
        classifier: A callable from a list of RGB PIL images to one row of class scores per image.
        detector: A callable from a list of RGB PIL images to a `Face` or None per image.
        attribute: The label, or labels, by which to stratify the sample and report groups.
        images: The number of images to sample, from 1 to 10,000.
        samples: The maximum number of perturbations per image, from 32 to 20,000.
        seed: The seed of the image sample and the perturbations.
        engine: The pytest session's engine, which supplies the device, the detector's cache and
            the progress display. By default, nothing is cached or displayed.
    """
    if not isinstance(probe_set, ProbeSet):
        raise UsageError(f"probe_set must be a ProbeSet, not a {type(probe_set).__name__}.")
    if detector is None:
        raise UsageError(
            "background reliance needs a detector to locate the face, but detector is None. Set "
            "leakage_detector = mtcnn, or return one from the fixture leakage_detector."
        )
    images = validate_integer("images", images, 1, MAX_IMAGES)
    samples = validate_sample_count(samples)
    segmentation.require_segmentation_extra()
    engine, task = engine or Engine(), "explaining the classifier"
    with engine.open_detection_pipeline(probe_set.items, detector) as (pipeline, request):
        loader, rng = pipeline.loader, np.random.default_rng(seed)
        index = _create_index(probe_set, attribute, loader.keys)
        selection = sampling.select_images(index, loader.keys, images, rng)

        engine.observer.report_progress(task, 0, len(selection))
        usable, results = _screen_images(pipeline, request, selection, classifier)
        top_classes = [image.top_class for image in usable]
        identity_ids = [image.result.identity_id for image in usable]
        # This generator is lazy, so its draws from `rng` alternate with those of the seeds.
        fill_indices = sampling.select_fill_images(top_classes, identity_ids, rng)
        for image, fill_index in zip(usable, fill_indices, strict=True):
            fill, image_seed = usable[fill_index], int(rng.integers(2**63))
            results.append(_measure_image(loader, image, fill, classifier, samples, image_seed))
            engine.observer.report_progress(task, len(results), len(selection))
        engine.observer.report_progress(task, len(selection), len(selection))

        check_sample = usable[:CHECK_SAMPLE_SIZE]
        check_images = [prepare_image(loader.load_item(image.key))[0] for image in check_sample]
        classifier_checks = background_checks.check_classifier(classifier, check_images, request)

    assert pipeline.detector is not None
    sampled = {
        name: [result for result in results if result.group == name] for name in index.group_names
    }
    explained = {name: _filter_explained_results(members) for name, members in sampled.items()}
    checks = [
        *background_checks.check_image_results(results, samples),
        check_groups(
            None if attribute is None else index.attribute,
            {name: _count_identities(members) for name, members in explained.items()},
            {name: _count_identities(members) for name, members in sampled.items()},
            "explained",
            "Increase images, add people, or merge groups with regroup().",
        ),
        *background_checks.check_predictions(top_classes),
        *classifier_checks,
    ]
    fits = [result.r_squared for result in results if not np.isnan(result.r_squared)]
    labels = dict(zip(index.group_names, index.group_labels, strict=True))
    return BackgroundReliance(
        share=_estimate_share(results),
        chance=_compute_chance_level(results) if fits else None,
        fit=float(np.median(fits)) if fits else None,
        samples=samples,
        by_group={
            labels[name]: GroupReliance(**vars(share), chance=_compute_chance_level(members))
            for name, members in sampled.items()
            if attribute is not None and (share := _estimate_share(members))
        },
        counts={
            labels[name]: GroupCounts(
                len(members), len(explained[name]), _count_identities(members)
            )
            for name, members in sampled.items()
        },
        identity_count=_count_identities(_filter_explained_results(results)),
        detector=pipeline.detector.info,
        checks=tuple({check.name: check for check in checks}.values()),
        index=index,
        undetected_keys=frozenset(key for key in selection if pipeline.faces[key] is None),
    )


def _create_index(
    probe_set: ProbeSet, attribute: str | Sequence[str] | None, keys: tuple[str, ...]
) -> GroupIndex:
    """Without an `attribute`, all items are in `DEFAULT_GROUP`."""
    default_labels = {DEFAULT_ATTRIBUTE: (DEFAULT_GROUP,) * len(probe_set)}
    data = SimpleNamespace(
        labels=default_labels if attribute is None else probe_set.labels,
        identity=probe_set.identity,
        provenance=Provenance(probe_set.source, item_keys=keys),
    )
    index = GroupIndex(data, attribute)
    if attribute is None:
        index.group_names = [DEFAULT_GROUP]  # not a label, so it is public at any size
    return index


def _screen_images(
    pipeline: DetectionPipeline,
    request: DeviceRequest,
    selection: dict[str, tuple[str, int]],
    classifier: ImageClassifier,
) -> tuple[list[SampledImage], list[ImageResult]]:
    """Return the selected images that can be explained, and the final results of the others."""

    def screen_image(key: str, image: Image.Image) -> SampledImage | ImageResult:
        group, identity_id = selection[key]
        if (face := pipeline.faces[key]) is None:
            return ImageResult(group, identity_id, "no_face")
        try:
            fraction = 1 - float(create_face_mask(face, image.size, image.size[::-1]).mean())
        except UsageError as error:  # the box is invalid, so name the image
            raise UsageError(error.public, pipeline.loader.describe_item(key)) from None
        if fraction < background_checks.MIN_BACKGROUND_FRACTION:  # its share of 0 would be a bias
            return ImageResult(group, identity_id, "no_background")
        try:
            top_class = predict_class(classifier, image)
        except NonFiniteScoreError:
            return ImageResult(group, identity_id, "nonfinite")
        result = ImageResult(group, identity_id, "pending", fraction)
        return SampledImage(key, result, face, top_class)

    outcomes: list[SampledImage | ImageResult] = []
    for batch in pipeline.iter_sources(list(selection), request):
        images = (source.load_full_image() for source in batch.items)
        outcomes += map(screen_image, batch.keys, images, strict=True)
    usable = [outcome for outcome in outcomes if isinstance(outcome, SampledImage)]
    return usable, [outcome for outcome in outcomes if isinstance(outcome, ImageResult)]


def _measure_image(
    loader: BatchLoader,
    target: SampledImage,
    fill_source: SampledImage,
    classifier: ImageClassifier,
    samples: int,
    seed: int,
) -> ImageResult:
    """Return the background share of `target`, with `fill_source` behind its hidden superpixels."""
    result, face, image = target.result, target.face, loader.load_item(target.key)
    fill, fill_size = prepare_image(loader.load_item(fill_source.key))
    fill = perturbation.align_fill_image(
        fill,
        create_face_mask(fill_source.face, fill_size, fill.size[::-1]),
        create_face_mask(face, image.size, limit_size(image.size, MAX_IMAGE_SIDE)[::-1]),
    )
    try:
        is_downscaled = fill.size != image.size
        if is_downscaled and predict_class(classifier, prepare_image(image)[0]) != target.top_class:
            return replace(result, status="class_changed")
        explanation = explain_image(
            image, classifier, top=1, samples=samples, seed=seed, face=face, fill=fill, soft=True
        )
        swap_share = _compute_swap_share(explanation, face, fill, classifier)
    except NonFiniteScoreError:
        return replace(result, status="nonfinite")
    result = replace(result, r_squared=float(explanation.fit[0]))
    if not explanation.weights.any():
        return replace(result, status="empty")
    if result.r_squared < MIN_R_SQUARED:
        is_rounded = scores.are_rounded(scores.score_image(classifier, explanation.perturber.image))
        return replace(result, status="rounded" if is_rounded else "poor_fit")
    share = explanation.background_share(face)
    share = swap_share if swap_share > share + SWAP_OVERRIDE_MARGIN else share
    return replace(result, status="explained", share=share)


def _compute_swap_share(
    explanation: Explanation, face: Face, fill: Image.Image, classifier: ImageClassifier
) -> float:
    """Return the background's fraction of the effect of swapping the whole face or background.

    This detects decision thresholds that a soft mask does not cross. The explanation's fill image
    is painted over where it resembles the image, which erases low-contrast cues. So the unmodified
    `fill` is scored too, and is used if its background changes the top class.
    """
    image = explanation.perturber.image
    regions = create_face_mask(face, explanation.size, image.size[::-1]).astype(np.intp)
    painted = ImagePerturber(image, regions, explanation.perturber.fill_image)
    painted_scores = scores.score_batches(classifier, painted.iter_batches(SWAP_DESIGN))
    raw = replace(painted, fill_image=fill)
    raw_scores = scores.score_batches(classifier, raw.iter_batches(SWAP_DESIGN))
    share = _compute_background_effect(painted_scores, explanation.classes[0])
    top_classes = scores.get_top_classes(raw_scores)
    if top_classes[BACKGROUND_SWAPPED_ROW] == top_classes[UNPERTURBED_ROW]:
        return share
    return max(share, _compute_background_effect(raw_scores, explanation.classes[0]))


def _compute_background_effect(swap_scores: Floats, class_index: int) -> float:
    """Return the background's fraction of the absolute log-odds changes in the 2x2 swap design."""
    log_odds = scores.to_log_odds(swap_scores, [class_index]).reshape(2, 2)
    background, face = (np.abs(np.diff(log_odds, axis=axis)).sum() for axis in (0, 1))
    return float(background / (background + face)) if background else 0.0


def _count_identities(results: Sequence[ImageResult]) -> int:
    return len({result.identity_id for result in results})


def _filter_explained_results(results: Sequence[ImageResult]) -> list[ImageResult]:
    return [result for result in results if result.status == "explained"]


def _estimate_share(results: Sequence[ImageResult]) -> Estimate | None:
    """Estimate the mean share. Failed explanations are missing values, which widen the interval."""
    failed = [result for result in results if result.status in background_checks.FAILURE_MESSAGES]
    attempted = _filter_explained_results(results) + failed
    identity_ids = np.array([result.identity_id for result in attempted], dtype=np.intp)
    mean = sampling.estimate_mean(np.array([result.share for result in attempted]), identity_ids)
    return mean.compute_interval() if mean else None


def _compute_chance_level(results: Sequence[ImageResult]) -> float:
    return float(np.nanmean([result.background_fraction for result in results]))
