"""Task heads on a frozen embedder: the three approaches of Xu et al. (arXiv 2007.10075)."""

from typing import Any

import numpy as np

from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.labels import Attribute, find_name
from pytest_leakage.errors import LeakageError, UsageError, suggest_name
from pytest_leakage.remedies.network import ClassificationLayer, Layer, Network
from pytest_leakage.remedies.remedy import Head
from pytest_leakage.remedies.training import Target, TrainingSet, seed_torch
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.validation import validate_integer, validate_positive, validate_seed

APPROACHES = ("baseline", "attribute-aware", "disentangled")
MAX_WIDTH = 1024
MAX_STEPS = 1_000_000
HIDDEN_SIZE = 64
BATCH_SIZE = 128
MAX_DROPOUT = 0.5
LEARNING_RATE = 1e-3
REFERENCE_INPUT_SIZE = 768  # the input size at which the dropout and learning rate were tuned
WEIGHT_DECAY = 1.0
ADVERSARY_LEARNING_RATE = 1e-2
CONFUSION_WEIGHT = 3.0
WHITENING_RIDGE = 1e-2  # relative to the mean variance


def fit_head(
    training: Embeddings,
    task: str,
    approach: str = "baseline",
    *,
    attribute: Attribute | None = None,
    width: int | None = None,
    strength: float = 1.0,
    steps: int = 600,
    seed: int = 0,
) -> Head:
    """Fit a small network that predicts `task` through a low-dimensional representation.

    Args:
        training: Embeddings of identities that are not in the probe set.
        task: The label to predict.
        approach: `baseline` ignores the groups. `attribute-aware` conditions the output layer on
            each item's group. `disentangled` adds a confusion loss against an adversary that
            predicts the group from the representation.
        attribute: The protected label. Required by every approach except `baseline`.
        width: The dimension count of the representation, from 1 to 1,024. The default is the
            class count minus 1.
        strength: The weight of the confusion loss.
        steps: The number of optimiser steps.
        seed: The seed for initialisation, batches and dropout.
    """
    if approach not in APPROACHES:
        hint = suggest_name(str(approach), APPROACHES)
        raise UsageError(f"unknown approach {approach!r}. {hint}")
    if not isinstance(task, str):
        raise UsageError(f"task must be one label name such as 'age', not a {type(task).__name__}.")
    if (approach == "baseline") != (attribute is None):
        requirement = "requires attribute=" if attribute is None else "does not accept attribute="
        raise UsageError(f"approach {approach!r} {requirement}.")
    data = TrainingSet(training, task, *([] if attribute is None else [attribute]))
    target, *protected = data.targets
    class_count = len(target.groups)
    width = class_count - 1 if width is None else validate_integer("width", width, 1, MAX_WIDTH)
    strength = validate_positive("strength", strength)
    steps = validate_integer("steps", steps, 1, MAX_STEPS)
    with seed_torch(validate_seed(seed)):
        (hidden, bottleneck, output), offsets = _train_head(data, approach, width, strength, steps)
    # Fold the standardisation into the first layer.
    weight = hidden.weight / data.scale
    network = Network((Layer(weight, hidden.bias - data.mean @ weight, has_relu=True), bottleneck))
    representation = network(data.vectors)
    if not np.isfinite(representation).all() or (representation == representation[0]).all():
        raise LeakageError(
            "the head collapsed in training: its representation is constant or not finite. Lower "
            f"strength (now {strength:g}), and check that the vectors predict {target.name}."
        )

    conditioning: tuple[str, ...] = ()
    if approach == "attribute-aware":
        names = [attribute] if isinstance(attribute, str) else attribute or training.labels
        conditioning = tuple(find_name(name, training.labels, "attribute") for name in names)
    task, classes, groups = target.name, target.groups, protected[0].groups if conditioning else ()
    classifier = ClassificationLayer(task, classes, output, conditioning, groups, offsets)
    prefix = f"{protected[0].name}, " if protected else ""
    name = f"{approach} {task} head ({prefix}width {width})"
    return Head(name, network, data.create_record(network), classifier)


def _train_head(
    data: TrainingSet, approach: str, width: int, strength: float, steps: int
) -> tuple[list[Layer], Floats]:
    """Return the hidden, bottleneck and output layers, and the group offsets."""
    import torch
    from torch import nn

    target, *protected = data.targets
    inputs = torch.from_numpy(data.standardize_vectors(np.float32))
    classes = torch.tensor(target.codes)
    input_size, hidden_size = inputs.shape[1], max(HIDDEN_SIZE, width)
    hidden, bottleneck = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, width)
    output = nn.Linear(width, len(target.groups))
    # With a large initial bias or a small weight, a narrow layer may only ever predict one class.
    nn.init.orthogonal_(output.weight)
    nn.init.zeros_(output.bias)
    # A small input is less redundant, and each of its weights needs larger updates.
    dropout = min(MAX_DROPOUT, 2 * input_size / REFERENCE_INPUT_SIZE)
    learning_rate = LEARNING_RATE * min((REFERENCE_INPUT_SIZE / input_size) ** 0.5, 10)
    encoder = nn.Sequential(hidden, nn.ReLU(), bottleneck).float()
    offset_count = len(protected[0].groups) if approach == "attribute-aware" else 0
    offsets = torch.zeros(offset_count, width, dtype=torch.float32, requires_grad=True)
    adversary = _Adversary(protected[0], width) if approach == "disentangled" else None
    parameter_groups = [
        {"params": [*encoder.parameters(), *output.float().parameters()]},
        # An offset gets gradients from its group's rows only, so it needs a higher learning rate.
        {"params": [offsets], "lr": 10 * learning_rate, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(
        parameter_groups, learning_rate, weight_decay=WEIGHT_DECAY, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        rows = torch.randint(len(inputs), (BATCH_SIZE,))
        batch = inputs[rows]
        features = encoder(batch * (torch.rand_like(batch) > dropout) / (1 - dropout))
        if offset_count:
            features = features + offsets[protected[0].codes[rows.numpy()]]
        loss = nn.functional.cross_entropy(output(features), classes[rows])
        if adversary:
            # No dropout here: its noise would mask group information that remains at inference.
            whitened = _whiten_features(encoder(batch))
            loss = loss + CONFUSION_WEIGHT * strength * adversary.compute_confusion(whitened, rows)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if adversary:
            adversary.update_weights(whitened.detach(), rows)
    modules = hidden, bottleneck, output
    layers = [Layer(_to_numpy(module.weight).T, _to_numpy(module.bias)) for module in modules]
    return layers, _to_numpy(offsets)


class _Adversary:
    """An MLP that predicts the group. Its training loss is not propagated to the encoder."""

    def __init__(self, target: Target, width: int) -> None:
        import torch
        from torch import nn

        self._codes = torch.tensor(target.codes)
        # Balanced, so that an uninformed adversary predicts uniformly even on imbalanced data.
        self._class_weights = 1 / torch.bincount(self._codes).float()
        hidden, output = nn.Linear(width, HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, len(target.groups))
        self._model = nn.Sequential(hidden, nn.ReLU(), output).float()
        parameters = self._model.parameters()
        self._optimizer = torch.optim.Adam(parameters, ADVERSARY_LEARNING_RATE, fused=True)

    def compute_confusion(self, features: Any, rows: Any) -> Any:
        """Return the cross-entropy with the uniform distribution, minus that with the true groups.

        The first term is independent of the groups, so alone it could only shrink the logits.
        """
        logits = self._model(features)
        group_loss = self._compute_loss(logits, rows)
        return -logits.log_softmax(1).mean() - group_loss

    def update_weights(self, features: Any, rows: Any) -> None:
        self._optimizer.zero_grad()
        self._compute_loss(self._model(features), rows).backward()
        self._optimizer.step()

    def _compute_loss(self, logits: Any, rows: Any) -> Any:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, self._codes[rows], self._class_weights)


def _whiten_features(features: Any) -> Any:
    """Whiten a batch as the gate's attackers do, so that rescaling cannot reduce the loss."""
    import torch

    centered = (features - features.mean(0)).double()
    covariance = centered.T @ centered / len(centered)
    ridge = WHITENING_RIDGE * covariance.diagonal().mean().detach() + 1e-12
    factor = torch.linalg.cholesky_ex(covariance + ridge * torch.eye(len(covariance)))[0]
    return torch.linalg.solve_triangular(factor, centered.T, upper=False).T.float()


def _to_numpy(parameter: Any) -> Floats:
    return np.asarray(parameter.detach().double().numpy())
