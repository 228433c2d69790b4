"""Train a recogniser or load its checkpoint, and compute classification metrics."""

import io
from copy import deepcopy
from pathlib import Path

import torch
from sklearn.metrics import accuracy_score, precision_recall_fscore_support
from torch.nn.functional import cross_entropy

from . import networks
from .dataset import Dataset, ImageRecord, iter_images
from .files import hash_file, hash_json, write_file_atomically
from .networks import BATCH_SIZE, Network, Recogniser

LEARNING_RATE = 0.001


def load_or_train(
    network: Network, dataset: Dataset, epochs: int, seed: int, weights_path: Path
) -> tuple[Recogniser, list[float]]:
    """Return the recogniser at its best epoch, and the validation accuracy of every epoch."""
    torch.manual_seed(seed)
    recogniser = Recogniser(network, len(dataset.class_names))
    source_digests = [hash_file(Path(file)) for file in (__file__, networks.__file__)]
    cache_key = hash_json(network.title, dataset.fingerprint, epochs, seed, source_digests)
    checkpoint = torch.load(weights_path, weights_only=True) if weights_path.exists() else {}
    if checkpoint.get("recipe") != cache_key:
        checkpoint = {"recipe": cache_key, **_train_model(recogniser, dataset, epochs)}
        torch.save(checkpoint, buffer := io.BytesIO())
        write_file_atomically(weights_path, buffer.getvalue())
    recogniser.model.load_state_dict(checkpoint["state"])
    return recogniser, checkpoint["curve"]


def compute_metrics(targets: list[int], predictions: list[int]) -> dict[str, float]:
    """Return accuracy and macro-averaged metrics. A class never predicted has a precision of 0."""
    precision, recall, f1, _ = precision_recall_fscore_support(
        targets, predictions, average="macro", zero_division=0
    )
    accuracy = accuracy_score(targets, predictions)
    return {"accuracy": accuracy, "precision": precision, "recall": recall, "f1": f1}


def _train_model(recogniser: Recogniser, dataset: Dataset, epochs: int) -> dict[str, object]:
    inputs, targets = _to_tensors(recogniser, dataset.train)
    validation_inputs, validation_targets = _to_tensors(recogniser, dataset.validation)
    model = recogniser.model
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    accuracies, best_score, best_state = [], (-1.0, 0.0), {}
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(len(targets)).split(BATCH_SIZE):
            optimizer.zero_grad()
            cross_entropy(model(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        logits = recogniser.compute_logits(validation_inputs)
        accuracies.append((logits.argmax(dim=1) == validation_targets).double().mean().item())
        # Accuracy often ties on a small validation split, so the loss is the tiebreaker.
        score = accuracies[-1], -cross_entropy(logits, validation_targets).item()
        if score > best_score:
            best_score, best_state = score, deepcopy(model.state_dict())
    return {"state": best_state, "curve": accuracies}


def _to_tensors(
    recogniser: Recogniser, records: list[ImageRecord]
) -> tuple[torch.Tensor, torch.Tensor]:
    targets = torch.tensor([record.class_index for record in records])
    return recogniser.extract_features(iter_images(records)), targets
