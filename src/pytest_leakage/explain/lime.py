"""LIME for one image (Ribeiro, Singh and Guestrin, 2016), and the deletion metric that rates it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pytest_leakage.data.images import Face, LazyImage
from pytest_leakage.data.items import compute_content_key
from pytest_leakage.errors import LeakageError, UsageError
from pytest_leakage.explain import perturbation, segmentation
from pytest_leakage.explain.perturbation import ImagePerturber, SoftMask, prepare_image
from pytest_leakage.explain.scores import (
    ImageClassifier,
    are_probabilities,
    score_batches,
    score_image,
    to_log_odds,
    to_probability,
)
from pytest_leakage.explain.segmentation import compute_segment_means, create_face_mask
from pytest_leakage.explain.surrogate import build_design, fit_surrogate, validate_sample_count
from pytest_leakage.explain.visualization import draw_class_panel, draw_grid
from pytest_leakage.utils.arrays import Bools, Floats, Ints, select_evenly_spaced
from pytest_leakage.utils.validation import validate_integer

MAX_TOP_CLASSES = 100
MAX_RANDOM_ORDERS = 100
DELETION_STEPS = 20


@dataclass(frozen=True, eq=False)
class Explanation:
    """The LIME weights of one image's top classes, in descending order of score.

    Attributes:
        classes: Column indices into the classifier's scores.
        names: The name of each class.
        scores: The classifier's scores for the unperturbed image.
        weights: What a visible superpixel adds to a score, indexed by class and superpixel.
        fit: The surrogate's R² on held-out samples for each class, from 0 to 1.
        in_log_odds: Whether the weights are in log-odds, as opposed to the classifier's scale.
        size: The image's width and height, before any downscaling.
        perturber: The generator of the perturbed images.
        is_perturbed: For each superpixel, whether any sample hides it.
    """

    classes: tuple[int, ...]
    names: tuple[str, ...]
    scores: Floats
    weights: Floats = field(repr=False)
    fit: Floats
    in_log_odds: bool
    size: tuple[int, int]
    perturber: ImagePerturber = field(repr=False)
    is_perturbed: Bools = field(repr=False)

    @property
    def segments(self) -> Ints:
        """The superpixel index of each pixel."""
        return self.perturber.segments

    def background_share(self, face: Face) -> float:
        """Return the fraction of the top class's absolute weight that is outside the face.

        Args:
            face: The face in the original image. A superpixel across its box is split by area.

        Raises:
            LeakageError: If all weights of the top class are 0.
        """
        background_mask = ~create_face_mask(face, self.size, self.segments.shape)
        background_fractions = compute_segment_means(self.segments, background_mask)
        magnitudes = np.abs(self.weights[0])
        if not magnitudes.any():
            raise LeakageError(
                "the explanation is empty: no perturbation changed the top score. Return logits "
                "from the classifier, and check that it uses its input image."
            )
        return min(float(magnitudes @ background_fractions / magnitudes.sum()), 1.0)

    def picture(self) -> Image.Image:
        """Return a panel per class, with positive weights in green and negative in hatched red."""
        titles = [f"{rank}. {name}" for rank, name in enumerate(self.names, start=1)]
        rows = zip(titles, self.scores, self.fit, self.weights, strict=True)
        image = self.perturber.image
        return draw_grid([draw_class_panel(image, self.segments, *row) for row in rows])


@dataclass(frozen=True)
class Deletion:
    """Areas under the curve of the top class's probability against the hidden area fraction.

    Attributes:
        auc: With superpixels hidden in descending order of weight per pixel. Lower is better.
        random_auc: The mean over random orders, which is an uninformative explanation's `auc`.
    """

    auc: float
    random_auc: float

    @property
    def gain(self) -> float:
        """`random_auc - auc`. Higher is better."""
        return self.random_auc - self.auc


def load_image(path: str | os.PathLike[str]) -> Image.Image:
    """Decode an image file as the gates do: EXIF-rotated, in 8-bit RGB, and never truncated.

    Args:
        path: The image file.

    Raises:
        LeakageError: If the file is missing, corrupt or over the pixel limit.
    """
    return LazyImage(Path(path), 0, compute_content_key(Path(path), 0)).decode()


def explain_image(
    image: Any,
    classifier: ImageClassifier,
    *,
    top: int = 6,
    samples: int = 500,
    seed: int = 0,
    segments: Any = None,
    face: Face | None = None,
    keep_background: bool = False,
    class_names: Sequence[Any] | None = None,
    fill: Any = None,
    log_odds: bool | None = None,
    soft: bool = False,
) -> Explanation:
    """Explain the top classes of one image, all from one set of perturbed images.

    Args:
        image: A PIL image or a uint8 array. A side over 1,024 pixels is downscaled to that.
        classifier: A callable from a list of RGB PIL images to one row of class scores per image.
        top: The number of classes to explain.
        samples: The maximum number of perturbed images, from 32 to 20,000.
        seed: The seed of the perturbations.
        segments: An integer superpixel label per pixel. By default, about 50 SLIC superpixels.
        face: If given, superpixels are split at its box.
        keep_background: Whether to perturb only the box of `face`.
        class_names: One name per score column.
        fill: What replaces a hidden superpixel: "mean" for its mean color, "shifted" for that
            color moved towards gray, or another image. The default is "mean", or "shifted" with
            a `face`, so that a uniform background is perturbed too.
        log_odds: Whether to explain one-vs-rest log-odds, which do not saturate, instead of the
            raw scores. By default true for probabilities, or with a `face`.
        soft: Whether to hide superpixels at half opacity with feathered edges, which improves the
            fit for deep networks.
    """
    samples, top = validate_sample_count(samples), validate_integer("top", top, 1, MAX_TOP_CLASSES)
    rng = _create_rng(seed)
    if keep_background and face is None:
        raise UsageError("keep_background=True needs face=Face(box) to locate the background.")
    if fill is None:
        fill = "mean" if face is None else "shifted"

    image, size = prepare_image(image)
    [original_scores] = score_image(classifier, image)
    classes = np.argsort(-original_scores, kind="stable")[:top].tolist()
    names = _get_class_names(class_names, classes, len(original_scores))

    face_mask = None if face is None else create_face_mask(face, size, image.size[::-1])
    if segments is None:
        segments = _create_default_segments(image, face_mask, keep_background, samples)
    else:
        segments = segmentation.validate_segments(segments, size)
        segments = segmentation.resize_segments(segments, image.size)
        if face_mask is not None:
            segments = segmentation.split_segments(segments, face_mask)
    is_face = np.ones(segments.max() + 1, dtype=bool)
    if face_mask is not None:
        is_face = compute_segment_means(segments, face_mask) > 0
    is_perturbed = is_face | (not keep_background)

    design = build_design(is_face[is_perturbed], samples, rng)
    visibility = np.ones((len(design.matrix), len(is_perturbed)), dtype=bool)
    visibility[:, is_perturbed] = design.matrix
    soft_mask = SoftMask(segments, face_mask) if soft else None
    fill_image = perturbation.create_fill_image(image, segments, fill)
    perturber = ImagePerturber(image, segments, fill_image, soft_mask)
    scores = score_batches(classifier, perturber.iter_batches(visibility))
    if scores.shape[1] != len(original_scores):
        raise UsageError(
            f"the classifier returned {len(original_scores)} scores for a single image, but "
            f"{scores.shape[1]} per image for a batch. The count must not depend on the batch size."
        )

    if log_odds is None:
        log_odds = face is not None or are_probabilities(scores)
    targets = to_log_odds(scores, classes) if log_odds else scores[:, classes]
    surrogate = fit_surrogate(design, targets)
    weights = np.zeros((len(classes), len(is_perturbed)))
    weights[:, is_perturbed] = surrogate.weights
    return Explanation(
        classes=tuple(classes),
        names=names,
        scores=original_scores[classes],
        weights=weights,
        fit=surrogate.r_squared,
        in_log_odds=log_odds,
        size=size,
        perturber=perturber,
        is_perturbed=is_perturbed,
    )


def deletion_auc(
    image: Any,
    classifier: ImageClassifier,
    explanation: Explanation,
    *,
    seed: int = 0,
    random_orders: int = 5,
) -> Deletion:
    """Measure how fast the top class's probability falls as top-weighted superpixels are hidden.

    Args:
        image: The image that was explained.
        classifier: A callable from a list of RGB PIL images to one row of class scores per image.
        explanation: The result of `explain_image`, whose superpixels and fill are reused.
        seed: The seed of the random orders.
        random_orders: The number of orders that `random_auc` averages, from 1 to 100.
    """
    image, size = prepare_image(image)
    if size != explanation.size:
        raise UsageError(f"image has size {size}, but explanation.size is {explanation.size}.")
    rng = _create_rng(seed)
    random_orders = validate_integer("random_orders", random_orders, 1, MAX_RANDOM_ORDERS)
    perturber = replace(explanation.perturber, image=image)
    areas = np.bincount(explanation.segments.ravel()) * explanation.is_perturbed
    indices = np.flatnonzero(explanation.is_perturbed)
    permutations = [rng.permutation(indices) for _ in range(random_orders)]
    # Ties are broken randomly, so that an empty explanation gains nothing from the index order.
    density = explanation.weights[0, permutations[0]] / areas[permutations[0]]
    orders = [permutations[0][np.argsort(-density, kind="stable")], *permutations]

    hidden_counts = select_evenly_spaced(len(indices) + 1, DELETION_STEPS + 1)
    visibility = np.ones((len(orders), len(hidden_counts), len(areas)), dtype=bool)
    for steps, order in zip(visibility, orders, strict=True):
        steps[:, order] = np.arange(len(order)) >= hidden_counts[:, None]
    scores = score_batches(classifier, perturber.iter_batches(visibility.reshape(-1, len(areas))))
    curves = to_probability(scores, explanation.classes[0]).reshape(len(orders), -1)
    aucs = np.asarray(np.trapezoid(curves, ~visibility @ areas / areas.sum()))
    return Deletion(float(aucs[0]), float(aucs[1:].mean()))


def _create_rng(seed: int) -> np.random.Generator:
    return np.random.default_rng(validate_integer("seed", seed, 0, 2**64))


def _create_default_segments(
    image: Image.Image, face_mask: Bools | None, keep_background: bool, sample_count: int
) -> Ints:
    """Return no more superpixels than `sample_count` samples can estimate weights for."""
    superpixel_count = min(segmentation.MAX_SUPERPIXELS, sample_count // 6)
    if face_mask is None:
        return segmentation.segment_image(image, superpixel_count)
    if keep_background:
        return segmentation.segment_face(image, face_mask, superpixel_count)
    segments = segmentation.segment_image(image, superpixel_count)
    segments = segmentation.split_segments(segments, face_mask)
    return segmentation.merge_small_segments(segments, face_mask, (sample_count // 8,) * 2)


def _get_class_names(
    class_names: Sequence[Any] | None, classes: list[int], class_count: int
) -> tuple[str, ...]:
    if class_names is None:
        return tuple(f"class {index}" for index in classes)
    if isinstance(class_names, str) or len(class_names) != class_count:
        raise UsageError(
            f"class_names must be a list of {class_count:,} names, one per score column, not a "
            f"{type(class_names).__name__} of length {len(class_names):,}."
        )
    return tuple(str(class_names[index]) for index in classes)
