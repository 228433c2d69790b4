"""Listed pairs from vectors, and a direct computation of their error rates."""

import csv

import numpy as np

from pytest_leakage import Embeddings, PairScores


def compute_cosines(first, second):
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (first, second))
    return first @ second.T


def compute_negated_distances(first, second):
    return -np.linalg.norm(first[:, None] - second, axis=2)


def add_roles(embeddings, roles):
    labels = {**embeddings.labels, "role": np.resize(roles, len(embeddings))}
    return Embeddings(embeddings.vectors, labels, embeddings.identity)


def list_pairs(embeddings, compute_similarities=compute_cosines):
    """Return the columns of the pairs that the gate forms from `embeddings`."""
    races, identity = np.array(embeddings.labels["race"]), np.array(embeddings.identity)
    is_listed = np.triu(np.ones((len(races),) * 2, bool), 1)
    if "role" in embeddings.labels:
        is_reference = np.array(embeddings.labels["role"]) == "reference"
        is_listed = is_reference[:, None] & ~is_reference
    first, second = np.nonzero(is_listed & (races[:, None] == races))
    return {
        "score": compute_similarities(embeddings.vectors, embeddings.vectors)[first, second],
        "is_genuine": identity[first] == identity[second],
        "race": races[first],
        "identity1": identity[first],
        "identity2": identity[second],
    }


def create_pair_scores(columns, has_identity=True, **kwargs):
    identity = (columns["identity1"], columns["identity2"]) if has_identity else None
    labels = {"race": columns["race"]}
    return PairScores(columns["score"], columns["is_genuine"], labels, identity, **kwargs)


def generate_pair_columns(per_group=300, genuine_means=(3.0, 3.0), seed=0):
    """Return `per_group` genuine and as many impostor pairs a group, each of new identities."""
    count = 2 * per_group * len(genuine_means)
    groups, is_genuine = np.arange(count) // (2 * per_group), np.arange(count) % 2 == 0
    noise = np.random.default_rng(seed).standard_normal(count)
    return {
        "score": (noise + is_genuine * np.array(genuine_means)[groups]).round(4),
        "is_genuine": is_genuine,
        "race": np.array([f"g{group}" for group in groups]),
        "identity1": np.arange(count),
        "identity2": np.arange(count) + count * ~is_genuine,
    }


def write_table(path, columns, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [list(columns), *zip(*columns.values(), strict=True)]
        )
    return path
