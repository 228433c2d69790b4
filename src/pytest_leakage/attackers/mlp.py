"""The `mlp` attacker: one hidden layer, with early stopping on held-out identities.

scikit-learn's MLPClassifier validates on a random split of rows, which rewards memorizing
identities, and scores that split by accuracy, which a 95% majority group satisfies untrained.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from pytest_leakage.attackers.inputs import AttackerInputs, TrainingSet
from pytest_leakage.stats.auc import compute_macro_auc
from pytest_leakage.stats.sample import Sample, assign_stratified_ranks
from pytest_leakage.utils.arrays import Floats, Ints

HIDDEN_UNITS = 64
# Half the units are ReLUs. Half take the absolute value, which detects unequal variance directly.
NEGATIVE_SLOPES = np.resize(np.array([0, -1], dtype=np.float32), HIDDEN_UNITS)
BATCH_SIZE = 128
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.3
STEPS_PER_ROUND = 20
MAX_ROUNDS = 60
MAX_ROUNDS_WITHOUT_IMPROVEMENT = 5
MAX_VALIDATION_ROWS = 2000


class MLPAttacker:
    """A network on the reduced features, with the weights of its best round by validation AUC."""

    def __init__(self, training: TrainingSet, rng: np.random.Generator) -> None:
        sample = replace(training.sample, vectors=_stack_features(training))
        is_held_out = assign_stratified_ranks(sample, rng) % 6 == 1
        validation_rows = np.flatnonzero(is_held_out if is_held_out.any() else ~is_held_out)
        validation = sample.select_rows(rng.permutation(validation_rows)[:MAX_VALIDATION_ROWS])
        self._split_index = sample.vectors.shape[1] * HIDDEN_UNITS

        weights = np.zeros(self._split_index + (HIDDEN_UNITS + 1) * sample.group_count, np.float32)
        weights[: self._split_index] = rng.standard_normal(self._split_index) * 0.1
        self._weights, best_auc, stalled_rounds = weights.copy(), -np.inf, 0
        for candidate in self._train_rounds(weights, sample.select_rows(~is_held_out), rng):
            scores = self._compute_scores(candidate, validation.vectors)
            auc = compute_macro_auc(scores, validation.groups)
            stalled_rounds = 0 if auc > best_auc + 1e-3 else stalled_rounds + 1
            if auc > best_auc:
                self._weights, best_auc = candidate, auc
            if stalled_rounds == MAX_ROUNDS_WITHOUT_IMPROVEMENT:
                break

    def predict_scores(self, inputs: AttackerInputs) -> Floats:
        """Return the log probability of each group."""
        return self._compute_scores(self._weights, _stack_features(inputs))

    def _split_layers(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return the two layers as views of `weights`. The output layer's last row is its bias."""
        hidden_layer, output_layer = np.split(weights, [self._split_index])
        return hidden_layer.reshape(-1, HIDDEN_UNITS), output_layer.reshape(HIDDEN_UNITS + 1, -1)

    def _compute_scores(self, weights: Floats, features: Floats) -> Floats:
        logits, _, _ = _run_forward_pass(features, *self._split_layers(weights))
        return np.asarray(log_softmax(logits, axis=1))

    def _train_rounds(
        self, weights: Floats, sample: Sample, rng: np.random.Generator
    ) -> Iterator[Floats]:
        """Update `weights` in place with AdamW, and yield their mean over each round."""
        gradient, first_moment, second_moment = (np.zeros_like(weights) for _ in range(3))
        hidden_layer, output_layer = self._split_layers(weights)
        hidden_gradient, output_gradient = self._split_layers(gradient)
        for round_index, batches in enumerate(_sample_balanced_batches(sample, rng)):
            weight_sum = np.zeros_like(weights)
            for step, rows in enumerate(batches, start=round_index * STEPS_PER_ROUND + 1):
                features = sample.vectors[rows]
                logits, hidden, slopes = _run_forward_pass(features, hidden_layer, output_layer)
                error = np.exp(np.clip(logits, -30, 30))
                error /= error.sum(axis=1, keepdims=True)
                error -= sample.one_hot_groups[rows]
                output_gradient[:-1], output_gradient[-1] = hidden.T @ error, error.sum(axis=0)
                hidden_gradient[:] = features.T @ ((error @ output_layer[:-1].T) * slopes)
                first_moment += 0.1 * (gradient - first_moment)
                second_moment += 0.01 * (gradient * gradient - second_moment)
                step_size = LEARNING_RATE * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
                weights *= 1 - LEARNING_RATE * WEIGHT_DECAY
                weights -= step_size * first_moment / (np.sqrt(second_moment) + 1e-6)
                weight_sum += weights
            yield weight_sum / STEPS_PER_ROUND


def _run_forward_pass(
    features: Floats, hidden_layer: Floats, output_layer: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the logits, the hidden activations and the activations' slopes."""
    preactivations = features @ hidden_layer
    slopes = NEGATIVE_SLOPES + (1 - NEGATIVE_SLOPES) * (preactivations > 0)
    activations = preactivations * slopes
    return activations @ output_layer[:-1] + output_layer[-1], activations, slopes


def _sample_balanced_batches(sample: Sample, rng: np.random.Generator) -> Iterator[Ints]:
    """Yield each round's batches of row indices, in which all groups are equally likely."""
    order = np.argsort(sample.groups, kind="stable")
    sizes = sample.group_sizes[sample.group_sizes > 0]
    starts = np.cumsum(sizes) - sizes
    for _ in range(MAX_ROUNDS):
        groups = rng.integers(len(sizes), size=(STEPS_PER_ROUND, BATCH_SIZE))
        yield order[starts[groups] + rng.integers(sizes[groups])]


def _stack_features(inputs: AttackerInputs) -> Floats:
    """Return the network's input matrix, whose last column is the constant 1."""
    leading, selected = inputs.reduced_features
    return np.hstack([2 * leading, 2 * selected, 2 * abs(selected), np.ones_like(leading[:, :1])])
