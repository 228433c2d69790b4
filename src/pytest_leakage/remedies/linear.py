"""Affine remedies: least-squares concept erasure (LEACE) and a low-dimensional projection."""

import numpy as np

from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.labels import Attribute
from pytest_leakage.errors import UsageError
from pytest_leakage.remedies.network import Layer, Network
from pytest_leakage.remedies.remedy import Remedy
from pytest_leakage.remedies.training import Target, TrainingSet, seed_torch
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.validation import validate_integer, validate_positive

LEACE_MIN_RELATIVE_VARIANCE = 1e-12
LEACE_MIN_CORRELATION = 1e-6
LEACE_MIN_SHRINKAGE = 1e-12  # keeps the covariance invertible

MAX_WIDTH = 256
MIN_COMPONENT_COUNT = 128
COVARIANCE_PENALTY = 0.3
MAX_VARIANCE_REWARD = 0.08  # so that variance alone cannot outweigh a direction's leakage
STEP_COUNT = 200
LEARNING_RATE = 0.02


def fit_leace(training: Embeddings, attribute: Attribute | None = None) -> Remedy:
    """Fit the smallest affine change that gives every group the same mean (Belrose et al., 2023).

    Other differences between the groups, such as in covariance, remain.

    Args:
        training: Embeddings of identities that are not in the probe set.
        attribute: The label to erase. May be omitted if `training` has only one.
    """
    # Neither is needed to apply a remedy.
    from scipy.linalg import qr
    from sklearn.covariance import ledoit_wolf_shrinkage

    data = TrainingSet(training, attribute)
    (target,) = data.targets
    values = data.standardize_vectors(np.float64)
    # The rank is determined at unit column variance, so that a small column is not dropped.
    covariance, scales = _compute_second_moment(values), values.std(axis=0)
    scales[np.ptp(values, axis=0) == 0] = 1
    variances, axes = np.linalg.eigh(covariance / np.outer(scales, scales))
    is_nonzero = variances > LEACE_MIN_RELATIVE_VARIANCE * variances[-1]
    axes, deviations = axes[:, is_nonzero], np.sqrt(variances[is_nonzero])

    # With unit variances, LEACE_MIN_CORRELATION is independent of group size.
    one_hot = np.eye(len(target.groups))[target.codes]
    one_hot = (one_hot - one_hot.mean(axis=0)) / one_hot.std(axis=0)
    correlations = (axes / deviations).T @ ((values / scales).T @ one_hot / len(values))
    directions, singular_values, _ = np.linalg.svd(correlations, full_matrices=False)
    directions = directions[:, singular_values > LEACE_MIN_CORRELATION]

    # With sorted rows and pivoting, QR is accurate relative to the scale of each row.
    shifts, order = scales[:, None] * (axes * deviations) @ directions, np.argsort(-scales)
    basis = qr(shifts[order], mode="economic", pivoting=True)[0][np.argsort(order)]

    # Regress the vectors on those directions by generalized least squares, and subtract the fit.
    # Without shrinkage, about as many rows as dimensions would greatly distort new vectors.
    shrinkage = max(ledoit_wolf_shrinkage(values, assume_centered=True), LEACE_MIN_SHRINKAGE)
    shrunk = (1 - shrinkage) * covariance + shrinkage * np.eye(len(covariance))  # mean variance 1
    weighted = np.linalg.solve(shrunk, basis)
    encoder, decoder = weighted @ np.linalg.inv(basis.T @ weighted), -basis.T
    layers = Layer(encoder, -data.mean @ encoder), Layer(decoder, np.zeros(len(encoder)))
    network = Network(layers, is_residual=True)
    return Remedy(f"LEACE of {target.name}", network, data.create_record(network))


def fit_projection(
    training: Embeddings,
    attribute: Attribute | None = None,
    *,
    width: int = 8,
    task: str | None = None,
    strength: float = 1.0,
) -> Remedy:
    """Fit a high-variance projection in which the groups have equal means and similar covariances.

    Args:
        training: Embeddings of identities that are not in the probe set.
        attribute: The label to hide. May be omitted if `training` has only one.
        width: The output dimension count, from 1 to 256.
        task: A label to preserve. Directions that separate its classes take priority.
        strength: The weight of the groups' covariance differences against the variance retained.
    """
    width = validate_integer("width", width, 1, MAX_WIDTH)
    penalty = COVARIANCE_PENALTY * validate_positive("strength", strength)
    data = TrainingSet(training, attribute, *([] if task is None else [task]))
    target, *task_targets = data.targets
    values, group_count = data.standardize_vectors(np.float64), len(target.groups)
    axes, variances = _fit_whitening(values, max(MIN_COMPONENT_COUNT, 2 * width) + group_count)

    # In whitened space, LEACE is the projection onto the null space of the group means.
    _, singular_values, directions = np.linalg.svd(_compute_group_means(values @ axes, target))
    null_space = directions[min(int((singular_values > 1e-8).sum()), group_count - 1) :].T
    if (rank := null_space.shape[1]) < width:
        raise UsageError(
            f"width is {width}, but the training vectors have rank {rank} after erasing "
            f"{target.name}. Decrease width, or fit on more vectors or more dimensions."
        )
    axes = axes @ null_space
    values = values @ axes
    explained_variance = null_space.T * (variances / variances.sum()) @ null_space
    max_variance = np.linalg.eigvalsh(explained_variance)[-1]
    objective = explained_variance * min(1, MAX_VARIANCE_REWARD / max_variance)
    objective += sum(_compute_between_class_scatter(values, labels) for labels in task_targets)
    moments = [_compute_second_moment(values[target.codes == code]) for code in range(group_count)]
    basis = _optimize_basis(objective, np.stack(moments) - np.eye(rank), width, penalty)

    # Restore the variance that each direction had before whitening.
    fractions, rotation = np.linalg.eigh(basis.T @ explained_variance @ basis)
    weight = axes @ basis @ (rotation * np.sqrt(fractions * variances.sum()))[:, ::-1]
    network = Network((Layer(weight, -data.mean @ weight),))
    suffix = "".join(f" for {labels.name}" for labels in task_targets)
    name = f"projection to {width} hiding {target.name}{suffix}"
    return Remedy(name, network, data.create_record(network))


def _compute_second_moment(values: Floats) -> Floats:
    return values.T @ values / len(values)


def _fit_whitening(centered: Floats, max_components: int) -> tuple[Floats, Floats]:
    """Return the leading principal axes, scaled to unit variance, and their original variances."""
    variances, axes = np.linalg.eigh(_compute_second_moment(centered))
    leading = np.flatnonzero(variances > 1e-9 * variances[-1])[::-1][:max_components]
    return axes[:, leading] / np.sqrt(variances[leading]), variances[leading]


def _compute_group_means(values: Floats, target: Target) -> Floats:
    return np.stack([values[target.codes == code].mean(0) for code in range(len(target.groups))])


def _compute_between_class_scatter(values: Floats, target: Target) -> Floats:
    means = _compute_group_means(values, target)
    return np.asarray(means.T * (np.bincount(target.codes) / len(values)) @ means)


def _optimize_basis(objective: Floats, differences: Floats, width: int, penalty: float) -> Floats:
    """Return `width` orthonormal columns that maximise the trace of the projected `objective`.

    The mean squared norm of the projected covariance `differences` is weighted by `penalty` and
    subtracted.
    """
    with seed_torch(0):
        import torch

        reward_matrix, cost_matrices = torch.from_numpy(objective), torch.from_numpy(differences)
        columns = torch.linalg.eigh(reward_matrix)[1][:, -width:].clone().requires_grad_()
        optimizer = torch.optim.Adam([columns], LEARNING_RATE)
        for _ in range(STEP_COUNT):
            basis = torch.linalg.qr(columns)[0]
            cost = (basis.T @ cost_matrices @ basis).square().sum() / len(cost_matrices)
            optimizer.zero_grad()
            (penalty * cost - torch.trace(basis.T @ reward_matrix @ basis)).backward()
            optimizer.step()
        return np.asarray(torch.linalg.qr(columns.detach())[0].numpy())
