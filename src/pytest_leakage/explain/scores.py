"""Call an image classifier, validate its output, and convert scores between scales."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from PIL import Image
from scipy.special import expit, logsumexp

from pytest_leakage.data.embeddings import to_float_array
from pytest_leakage.errors import LeakageError, UsageError
from pytest_leakage.models.devices import get_device_request
from pytest_leakage.pipeline.batch import ImageBatch, VectorBatch
from pytest_leakage.pipeline.stage import ModelRole, call_model
from pytest_leakage.utils.arrays import Floats, Ints

type ImageClassifier = Callable[[list[Image.Image]], Any]

INPUT_HINT = "It must accept a list of RGB PIL images, including partly masked ones."
OUTPUT_HINT = "Return one row of class scores per image, in input order, with the same columns."


class NonFiniteScoreError(LeakageError):
    """A score is NaN or infinite."""


class ScoreBatch(VectorBatch):
    """One row of class scores per image. A classifier cannot reject an image."""

    @classmethod
    def from_output(cls, output: Any, keys: Sequence[str]) -> Self:
        return cls(keys, np.ones(len(keys), dtype=bool), _to_matrix(output, len(keys)))


CLASSIFIER = ModelRole("classifier", "scores", ScoreBatch, INPUT_HINT)


def score_batches(classifier: ImageClassifier, batches: Iterable[list[Image.Image]]) -> Floats:
    """Return a finite score matrix with one row per image and one column per class."""
    inputs, request = map(ImageBatch.from_items, batches), get_device_request()
    matrices = [call_model(CLASSIFIER, classifier, batch, request).vectors for batch in inputs]
    if len(class_counts := sorted({matrix.shape[1] for matrix in matrices})) > 1:
        raise UsageError(
            f"the classifier's column count differs between batches: {class_counts}. {OUTPUT_HINT}"
        )
    scores = np.concatenate(matrices, dtype=np.float64)
    if not np.isfinite(scores).all():
        raise NonFiniteScoreError(
            "the classifier returned a NaN or infinite score. Check for a division by zero, the "
            "logarithm of 0, or an overflow in half precision (--leakage-precision=float32)."
        )
    return scores


def score_image(classifier: ImageClassifier, image: Image.Image) -> Floats:
    """Return a one-row score matrix. The classifier gets a copy, since it may modify its input."""
    return score_batches(classifier, [[image.copy()]])


def predict_class(classifier: ImageClassifier, image: Image.Image) -> int:
    return int(get_top_classes(score_image(classifier, image))[0])


def get_top_classes(scores: Floats) -> Ints:
    """Return each row's top class. A single column is binary: 0 is positive and 1 negative."""
    classes = scores.argmax(axis=1) if scores.shape[1] > 1 else to_probability(scores, 0) < 0.5
    return np.asarray(classes, dtype=np.intp)


def are_rounded(scores: Floats) -> bool:
    """Return whether all scores have at most 3 decimals, which includes saturation at 0 and 1."""
    return np.allclose(scores, scores.round(3), rtol=1e-6, atol=0)


def are_probabilities(scores: Floats) -> bool:
    """Return whether all scores are in [0, 1] and, given several columns, each row sums to 1."""
    is_in_range = bool(((scores >= 0) & (scores <= 1)).all())
    return is_in_range and (scores.shape[1] == 1 or np.allclose(scores.sum(axis=1), 1, atol=0.02))


def to_log_odds(scores: Floats, classes: Iterable[int]) -> Floats:
    """Return the one-vs-rest log-odds of `classes`, which are equal for logits and softmax."""
    logits = scores
    if scores.shape[1] == 1:
        logits = np.hstack([scores, 1 - scores if are_probabilities(scores) else 0 * scores])
    if are_probabilities(scores):
        # A 0 is an underflow or a zero vote count. Floor it at half the smallest positive value.
        logits = np.log(np.maximum(logits, max(float(logits[logits > 0].min() / 2), 1e-300)))
    return np.column_stack(
        [logits[:, index] - logsumexp(np.delete(logits, index, 1), axis=1) for index in classes]
    )


def to_probability(scores: Floats, class_index: int) -> Floats:
    """Return one class's probability per row, from either probabilities or logits."""
    if are_probabilities(scores):
        return scores[:, class_index]
    return np.asarray(expit(to_log_odds(scores, [class_index])[:, 0]))


def _to_matrix(output: Any, image_count: int) -> Floats:
    if isinstance(output, Mapping | str) or not np.iterable(output):
        raise UsageError(f"the classifier returned a {type(output).__name__}. {OUTPUT_HINT}")
    is_sequence = isinstance(output, list | tuple)
    if is_sequence and any(row is None for row in output):
        raise UsageError(f"the classifier returned None for an image. {OUTPUT_HINT}")
    try:
        matrix = to_float_array([to_float_array(row) for row in output] if is_sequence else output)
    except UsageError as error:
        message = f"the classifier's output is not a numeric matrix. {OUTPUT_HINT}"
        raise UsageError(message, error.private) from None
    if image_count == 1 and matrix.ndim == 1 and len(matrix) > 1:  # the batch axis was squeezed
        matrix = matrix[None]
    if matrix.ndim != 2 or len(matrix) != image_count or not matrix.size:
        raise UsageError(
            f"the classifier returned an array of shape {matrix.shape}; expected "
            f"({image_count}, class count). {OUTPUT_HINT}"
        )
    return matrix
