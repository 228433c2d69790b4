"""Train, evaluate and explain one network, reusing the output of an earlier run if it is valid."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytest_leakage import explain

from . import explanations
from .dataset import Dataset, iter_images
from .explanations import ExplanationConfig
from .files import hash_file, hash_json, write_file_atomically
from .networks import Network
from .training import compute_metrics, load_or_train


def run_experiment(
    network: Network, dataset: Dataset, epochs: int, config: ExplanationConfig, directory: Path
) -> dict[str, Any]:
    """Write the network's weights, images and results.json to `directory`. Return the results."""
    directory.mkdir(parents=True, exist_ok=True)
    write_file_atomically(directory / ".gitignore", b"# Faces, and weights trained on them.\n*\n")
    weights_path, results_path = directory / "weights.pt", directory / "results.json"
    print(f"{network.title}: training", flush=True)
    recogniser, accuracies = load_or_train(network, dataset, epochs, config.seed, weights_path)

    library_sources = sorted(Path(explain.__file__).parent.glob("*.py"))
    dependencies = weights_path, Path(__file__), Path(explanations.__file__), *library_sources
    cache_key = hash_json(list(map(hash_file, dependencies)), dataset.class_names, asdict(config))
    results: dict[str, Any] = json.loads(results_path.read_bytes()) if results_path.exists() else {}
    if results.get("recipe") == cache_key:
        return results

    print(f"{network.title}: explaining", flush=True)
    results_path.unlink(missing_ok=True)  # the images that it describes are replaced next
    predictions = recogniser(iter_images(dataset.test)).argmax(axis=1).tolist()
    results = {
        "recipe": cache_key,
        "network": network.title,
        "validation_accuracy": accuracies,
        "scores": compute_metrics([record.class_index for record in dataset.test], predictions),
        "pictures": explanations.draw_examples(recogniser, dataset, predictions, config, directory),
        "reliance": explanations.measure_reliance(recogniser, dataset, config),
        "deletion": explanations.measure_deletion(recogniser, dataset, config),
    }
    write_file_atomically(results_path, json.dumps(results, indent=1).encode())
    return results
