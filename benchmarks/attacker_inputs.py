"""The rows of benchmarks/attackers.py: ways in which vectors are stored or transformed."""

from functools import partial

import numpy as np
from remedies_vectors import AGE_BINS, load_kept_rows
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

from pytest_leakage import Embeddings
from pytest_leakage.remedies import fit_head, fit_leace, fit_projection
from pytest_leakage.utils.arrays import encode_labels, rank_within_groups

MAX_PROBE_ROWS_PER_GROUP = 400


def split_fairface(file, needs_training, rng):
    """Return a training set and a disjoint probe set of at most 400 rows per race."""
    vectors, labels = load_kept_rows(file, "race", "age")
    labels["age"] = np.array([AGE_BINS.get(age, "40+") for age in labels["age"]])
    rows = rng.permutation(np.unique(vectors, axis=0, return_index=True)[1])
    groups = encode_labels(labels["race"][rows])
    available = np.bincount(groups).min() // (2 if needs_training else 1)
    is_probe = rank_within_groups(groups) < min(available, MAX_PROBE_ROWS_PER_GROUP)
    return [
        Embeddings(vectors[part], {name: column[part] for name, column in labels.items()})
        for part in (rows[~is_probe] if needs_training else rows, rows[is_probe])
    ]


def quantize_int8(vectors, rng):
    return np.round(vectors * 127 / np.abs(vectors).max()).astype(np.int8)


def quantize_product(vectors, rng, byte_count, centroid_count=256):
    """Return the index of the nearest centroid in each of `byte_count` subspaces."""
    kmeans = KMeans(centroid_count, init="random", n_init=1, max_iter=10, random_state=0)
    codes = [kmeans.fit_predict(part) for part in np.split(vectors, byte_count, axis=1)]
    return np.column_stack(codes).astype(np.uint8)


def pack_signs(vectors, rng):
    return np.packbits(vectors > np.median(vectors, axis=0), axis=1)


def expand_sparse_relu(vectors, rng):
    """Return 256 random ReLU features, each active in a tenth of the rows."""
    projected = vectors @ rng.standard_normal((vectors.shape[1], 256))
    return np.maximum(projected - np.quantile(projected, 0.9, axis=0), 0)


def fit_null_space_projection(training, iteration_count=8):
    """Return iterative null-space projection (Ravfogel and others, 2020), as a function."""
    scaled = training.vectors / training.vectors.std()
    projection = np.eye(scaled.shape[1])
    for _ in range(iteration_count):
        classifier = LogisticRegression(alpha=100).fit(scaled @ projection, training.labels["race"])
        # The multinomial coefficients sum to 0, so one of them is redundant.
        basis = np.linalg.qr(classifier.coef_[1:].T)[0]
        projection -= projection @ basis @ basis.T
    return lambda vectors: vectors @ projection


def load_stored(model, convert, files, rng):
    _, probe = split_fairface(files[model], False, rng)
    return convert(probe.vectors, rng), encode_labels(probe.labels["race"])


def load_remedied(model, fit_remedy, files, rng):
    training, probe = split_fairface(files[model], True, rng)
    return fit_remedy(training)(probe.vectors), encode_labels(probe.labels["race"])


def generate_shifted(dimensions, distance, rng):
    """Return two normal groups of 1,000, whose means are `distance` apart."""
    groups, direction = np.arange(2000) % 2, rng.standard_normal(dimensions)
    offsets = np.outer(groups - 0.5, distance * direction / np.linalg.norm(direction))
    return rng.standard_normal(offsets.shape) + offsets, groups


def generate_product_codes(files, rng):
    vectors, groups = generate_shifted(64, 2.5, rng)
    return quantize_product(vectors, rng, 32, centroid_count=64), groups


def generate_packed_bits(files, rng):
    vectors, groups = generate_shifted(2048, 2, rng)
    return pack_signs(vectors, rng), groups


def generate_centered_relu(files, rng):
    """Return ReLU features minus each group's mean, which is estimated on other rows."""
    weights = rng.standard_normal((64, 128)) / 8
    groups = np.arange(12_000) % 2
    latent = rng.standard_normal((len(groups), 64))
    latent[:, 0] += 0.5 * groups
    features = np.maximum(latent @ weights, 0)
    means = np.stack([features[2000 + group :: 2].mean(axis=0) for group in range(2)])
    return (features - means[groups])[:2000], groups[:2000]


def generate_clusters(files, rng):
    """Return 30 clusters per group with equal group means, plus 100 high-variance directions."""
    groups, centers = np.arange(2000) % 2, 0.3 * rng.standard_normal((2, 30, 512))
    centers -= centers.mean(axis=1, keepdims=True)
    nuisance = 0.12 * rng.standard_normal((2000, 100)) @ rng.standard_normal((100, 512))
    noise = nuisance + rng.standard_normal((2000, 512))
    return centers[groups, rng.integers(30, size=2000)] + noise, groups


def generate_heavy_tails(files, rng):
    groups, vectors = np.arange(2000) % 2, rng.standard_t(1.5, (2000, 256))
    vectors[:, :32] += 0.4 * groups[:, None]
    return vectors, groups


def generate_xor(files, rng, dimensions, is_rotated):
    """Return 500 rows per group, where the group is the XOR of the signs of two directions."""
    vectors = rng.standard_normal((1000, dimensions))
    groups = np.arange(1000) % 2
    vectors[:, 1] = np.abs(vectors[:, 1]) * np.sign(vectors[:, 0]) * (2 * groups - 1)
    rotation = np.linalg.qr(rng.standard_normal((dimensions, dimensions)))[0]
    return vectors @ rotation if is_rotated else vectors, groups


STORAGE_FORMATS = {
    "float": lambda vectors, rng: vectors,
    "int8": quantize_int8,
    "PQ, 8 bytes": partial(quantize_product, byte_count=8),
    "PQ, 16 bytes": partial(quantize_product, byte_count=16),
    "PQ, 32 bytes": partial(quantize_product, byte_count=32),
    "packed bits": pack_signs,
    "sparse ReLU": expand_sparse_relu,
}
REMEDIES = {
    "LEACE": partial(fit_leace, attribute="race"),
    "null-space projection": fit_null_space_projection,
    "adversarial head": lambda training: fit_head(
        training, "age", "disentangled", attribute="race", width=64
    ),
    "head of width 8": lambda training: fit_head(training, "age", width=8),
    "`fit_projection`": partial(fit_projection, attribute="race", width=32),
}
# By title, a function from the files by model and a generator to the vectors and their groups.
ROWS = {
    "Normal, PQ with 64 centroids": generate_product_codes,
    "Normal, 2,048 packed bits": generate_packed_bits,
    "ReLU minus group means": generate_centered_relu,
    "30 clusters a group": generate_clusters,
    "Student's t, 32 of 256 shifted": generate_heavy_tails,
    "XOR of 2 columns of 256": partial(generate_xor, dimensions=256, is_rotated=False),
    "XOR of 2 directions of 256": partial(generate_xor, dimensions=256, is_rotated=True),
    "XOR of 2 directions of 64": partial(generate_xor, dimensions=64, is_rotated=True),
} | {
    f"{model}, {title}": partial(load, model, function)
    for model in ("MobileFaceNet", "ViT")
    for load, functions in ((load_stored, STORAGE_FORMATS), (load_remedied, REMEDIES))
    for title, function in functions.items()
}
