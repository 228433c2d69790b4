"""Descriptive metrics of a sample of unit vectors. No verdict depends on them."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.utils.extmath import randomized_svd

from pytest_leakage.attackers.neighbors import MAX_REFERENCE_ROWS, iter_neighbors
from pytest_leakage.results import DensityMap
from pytest_leakage.stats.auc import compute_macro_auc
from pytest_leakage.stats.preprocessing import normalize_rows
from pytest_leakage.stats.sample import FOLD_COUNT, Sample
from pytest_leakage.utils.arrays import Floats, Ints, encode_labels, rank_within_groups

VOTING_NEIGHBORS = 5
CLUSTER_NEIGHBORS = 40
MAX_GAUSSIAN_ROWS = 3000
GRID_SIZE = 40
MAX_MAP_ROWS = 10_000
MIN_MAP_IDENTITIES = 30  # with fewer, a density peak could reveal one person
MASS_LEVELS = (0.9, 0.75, 0.5, 0.25)


def compute_mean_cosines(sample: Sample) -> tuple[float, list[float]]:
    """Return the cosine gap and each group's mean cosine, over all different-identity pairs."""

    def sum_cosines(set_ids: Ints) -> Floats:
        """Return two rows, by set id: the sum of the cosines of all pairs, and the pair count."""
        indicator = csr_array((np.ones(len(sample), np.float32), (set_ids, np.arange(len(sample)))))
        vector_sums = indicator @ sample.vectors
        cosine_sums = np.einsum("ij,ij->i", vector_sums, vector_sums, dtype=np.float64)
        return np.stack([cosine_sums, np.bincount(set_ids).astype(float) ** 2])

    cell_ids = encode_labels(sample.cell_ids)
    cell_groups = sample.groups[np.unique(cell_ids, return_index=True)[1]]
    same_identity = np.stack([np.bincount(cell_groups, row) for row in sum_cosines(cell_ids)])
    within_sums, within_counts = sum_cosines(sample.groups) - same_identity
    all_pairs = sum_cosines(np.zeros_like(sample.groups))[:, 0]
    total_sum, total_count = all_pairs - sum_cosines(sample.identity_ids).sum(axis=1)
    between_mean = (total_sum - within_sums.sum()) / (total_count - within_counts.sum())
    gap = within_sums.sum() / within_counts.sum() - between_mean
    return float(gap), (within_sums / within_counts).tolist()


def compute_knn_accuracy(sample: Sample, folds: Ints, seed: int) -> float:
    """Return the held-out accuracy of a majority vote of the `VOTING_NEIGHBORS` nearest rows."""
    rng, is_correct = np.random.default_rng(seed), []
    for fold in range(FOLD_COUNT):
        reference_rows = rng.permutation(np.flatnonzero(folds != fold))[:MAX_REFERENCE_ROWS]
        query_rows = rng.permutation(np.flatnonzero(folds == fold))
        reference = sample.select_rows(reference_rows)
        queries = sample.select_rows(query_rows[: MAX_REFERENCE_ROWS // FOLD_COUNT])
        blocks = iter_neighbors(queries.vectors, reference.vectors, VOTING_NEIGHBORS)
        votes = reference.one_hot_groups[np.concatenate([indices for indices, _ in blocks])]
        is_correct.append(votes.sum(axis=1).argmax(axis=1) == queries.groups)
    return float(np.concatenate(is_correct).mean())


def compute_in_sample_auc(sample: Sample) -> float:
    """Return the training AUC of a logistic regression per group, as in the reference study."""
    scores = []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for targets in sample.one_hot_groups.T:
            probe = LogisticRegression(max_iter=500).fit(sample.vectors, targets)
            scores.append(probe.decision_function(sample.vectors))
    return compute_macro_auc(np.column_stack(scores), sample.groups)


def has_tight_clusters(sample: Sample, seed: int) -> bool:
    """Return whether neighbors are much closer than in Gaussian data of the same covariance."""
    rng = np.random.default_rng(seed)
    vectors = sample.vectors[rng.permutation(len(sample))[:MAX_REFERENCE_ROWS]]
    if len(vectors) < 2 * CLUSTER_NEIGHBORS:
        return False
    vectors = vectors - vectors.mean(axis=0)
    basis, row_count = vectors[:1000], min(len(vectors), MAX_GAUSSIAN_ROWS)
    gaussian = rng.standard_normal((row_count, len(basis)), dtype=np.float32) @ basis
    return _compute_distance_ratio(vectors) < 0.7 * _compute_distance_ratio(gaussian)


def compute_density_map(sample: Sample, names: Sequence[str], method: str, seed: int) -> DensityMap:
    """Project one row per identity and group to 2D by `method`, and grid each group's density."""
    rows = np.random.default_rng(seed).permutation(len(sample))
    rows = rows[rank_within_groups(sample.cell_ids[rows]) == 0]
    rows = rows[rank_within_groups(sample.groups[rows]) < MAX_MAP_ROWS // len(names)]
    subset = sample.select_rows(rows)
    groups = [group for group, size in enumerate(subset.group_sizes) if size >= MIN_MAP_IDENTITIES]
    if not groups or sample.vectors.shape[1] < 2:
        return {"method": method, "groups": {}}
    points = (_project_umap if method == "umap" else _project_pca)(subset.vectors, seed)
    low, high = np.quantile(points, (0.005, 0.995), axis=0)
    margin = 0.15 * (high - low) + 1e-6
    extent = np.column_stack([low - margin, high + margin])
    grids = {names[group]: _build_grid(points[subset.groups == group], extent) for group in groups}
    return {"method": method, "groups": grids}


def _compute_distance_ratio(vectors: Floats) -> float:
    """Return the median ratio of squared distances to the nearest and the farthest neighbor."""
    vectors = normalize_rows(vectors)
    blocks = iter_neighbors(vectors[:300], vectors, CLUSTER_NEIGHBORS)
    ordered = np.sort(np.concatenate([distances for _, distances in blocks]), axis=1)
    return float(np.median(ordered[:, 1] / np.maximum(ordered[:, -1], 1e-12)))


def _project_pca(vectors: Floats, seed: int) -> Floats:
    left, singular_values, _ = randomized_svd(vectors - vectors.mean(axis=0), 2, random_state=seed)
    return np.asarray(left * singular_values)


def _project_umap(vectors: Floats, seed: int) -> Floats:
    # umap warns about optional packages, and that a seed disables its parallelism.
    with warnings.catch_warnings(action="ignore"):
        from umap import UMAP

        return np.asarray(UMAP(metric="cosine", random_state=seed).fit_transform(vectors))


def _build_grid(points: Floats, extent: Floats) -> list[str]:
    """Return rows of digits, each the number of `MASS_LEVELS` regions that contain the cell."""
    counts = np.histogram2d(points[:, 1], points[:, 0], GRID_SIZE, extent[::-1].tolist())[0][::-1]
    density = gaussian_filter(counts, GRID_SIZE / 7 * len(points) ** (-1 / 6), mode="constant")
    ordered = np.sort(density, axis=None)[::-1]
    cutoffs = ordered[np.searchsorted(np.cumsum(ordered), np.multiply(MASS_LEVELS, ordered.sum()))]
    return ["".join(map(str, row)) for row in (density[..., None] > cutoffs).sum(axis=-1)]
