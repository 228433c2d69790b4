"""Synthetic galleries, and 1:N search computed directly on the whole matrix of scores."""

import numpy as np
import toys

from pytest_leakage import Embeddings


def generate_gallery(reference_count=1, images=4, **kwargs):
    """Return `toys.generate_identity_embeddings`, with each identity's first images enrolled."""
    embeddings = toys.generate_identity_embeddings(images=images, **kwargs)
    roles = np.where(np.arange(len(embeddings)) % images < reference_count, "reference", "probe")
    return Embeddings(embeddings.vectors, embeddings.labels | {"role": roles}, embeddings.identity)


def compute_cosines(references, probes):
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (references, probes))
    return first @ second.T


def compute_search_rates(embeddings, attribute, threshold, compute_scores=compute_cosines):
    """Return each group's (FPIR, FNIR) in float64. `threshold` is a similarity."""
    vectors, identity = embeddings.vectors.astype(np.float64), np.array(embeddings.identity)
    is_reference = np.array(embeddings.labels["role"]) == "reference"
    groups = np.array(embeddings.labels[attribute])[~is_reference]
    scores = compute_scores(vectors[is_reference], vectors[~is_reference])
    is_mate = identity[is_reference, None] == identity[~is_reference]
    mates, non_mates = (np.where(mask, scores, -np.inf).max(axis=0) for mask in (is_mate, ~is_mate))
    is_found = (mates >= threshold) & (mates > non_mates)
    return {
        name: (
            (non_mates[groups == name] >= threshold).mean(),
            (~is_found[(groups == name) & is_mate.any(axis=0)]).mean(),
        )
        for name in set(groups) - {None}
    }


def get_search_rates(parity):
    return {name: (x.fpir.estimate, x.fnir.estimate) for name, x in parity.by_group.items()}
