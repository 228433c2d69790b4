"""Fitted remedies, which transform vectors, embeddings or an embedder's output."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_leakage.config.request import validate_waivers
from pytest_leakage.data.embeddings import (
    Embeddings,
    revalidate_embeddings,
    to_float_array,
    to_matrix,
)
from pytest_leakage.data.labels import Column, find_name, normalize_name
from pytest_leakage.data.predictions import Predictions
from pytest_leakage.data.provenance import Provenance, apply_waivers
from pytest_leakage.data.training_outputs import record_training_outputs
from pytest_leakage.errors import LeakageError, UsageError
from pytest_leakage.models.callables import TransformedEmbedder, record_transform_use
from pytest_leakage.remedies.network import ClassificationLayer, Network
from pytest_leakage.remedies.overlap import TrainingRecord
from pytest_leakage.remedies.serialization import read_remedy, write_remedy
from pytest_leakage.results import PipelineCheck
from pytest_leakage.utils.arrays import Bools, Floats
from pytest_leakage.utils.files import hash_json

TRAINING_ROW_LIMIT = 100  # above the pipeline's batch size, below any sample that can pass a gate


@dataclass(frozen=True, eq=False, repr=False)
class Remedy:
    """A fitted transform of vectors, as returned by `load` and the `fit_*` functions."""

    name: str
    network: Network
    record: TrainingRecord

    @property
    def dimensions(self) -> int:
        """The dimension count of the output vectors."""
        return self.network.output_size

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.name}>"

    def __call__(self, vectors: Any, *, allow_training_rows: bool = False) -> Floats:
        """Return the transformed `vectors`. For a gate, use `apply` or `wrap`.

        Args:
            vectors: One vector, or a matrix with one row per vector.
            allow_training_rows: Accept 100 or more training vectors in one call. By default they
                raise, because a gate in another process could not see the overlap.
        """
        if isinstance(vectors, Embeddings):
            raise UsageError("vectors must be an array, not Embeddings. Use remedy.apply().")
        is_single = _is_single_vector(vectors)
        matrix = to_matrix(to_float_array(vectors)[None] if is_single else vectors)
        matrix = self._validate_shape(matrix)
        is_shared = self.record.match_vectors(matrix)
        if (
            overlap_count := int(is_shared.sum())
        ) >= TRAINING_ROW_LIMIT and not allow_training_rows:
            raise UsageError(
                f"{self.name} was fitted on {overlap_count:,} of these vectors, so a gate "
                "could pass on them falsely. For a gate, call remedy.apply(embeddings) on "
                "held-out data. For any other use, pass allow_training_rows=True."
            )
        transformed = self._transform_matrix(matrix, is_shared)
        return transformed[0] if is_single else transformed

    def apply(self, embeddings: Embeddings) -> Embeddings:
        """Return a transformed copy of `embeddings`.

        Args:
            embeddings: Untransformed embeddings. If they overlap the training set, the check
                `held_out` fails and a gate on the result is invalid.
        """
        embeddings = validate_embeddings("embeddings", embeddings)
        embeddings.vectors = self._validate_shape(embeddings.vectors)
        check, is_shared = self.record.check_held_out(embeddings, self.name)
        embeddings.vectors = self._transform_matrix(embeddings.vectors, is_shared)
        embeddings.provenance = self._extend_provenance(embeddings.provenance, check)
        return embeddings

    def wrap(self, embedder: Any) -> TransformedEmbedder:
        """Return an embedder whose output is transformed by this remedy.

        Args:
            embedder: The inner embedder, whose cache the result shares.
        """
        if not callable(embedder) or isinstance(embedder, type | Remedy):
            raise UsageError(
                f"wrap() takes an embedder, not a {type(embedder).__name__}. For Embeddings use "
                "apply(), and for two remedies second.wrap(first.wrap(embedder))."
            )
        return TransformedEmbedder(embedder, self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the remedy as an .npz archive, without pickle.

        Args:
            path: The output file, for `load`. Missing parent directories are created.
        """
        classifier = self.classifier if isinstance(self, Head) else None
        write_remedy(Path(path), (self.name, self.network, self.record, classifier))

    def record_provenance(self, embeddings: Embeddings) -> Embeddings:
        """Return a copy of already transformed `embeddings` whose provenance names this remedy."""
        check, _ = self.record.check_held_out(embeddings, self.name, is_transformed=True)
        embeddings = revalidate_embeddings(embeddings)
        embeddings.provenance = self._extend_provenance(embeddings.provenance, check)
        return embeddings

    def _validate_shape(self, matrix: Floats) -> Floats:
        expected_size = self.network.input_size
        if len(matrix) and matrix.shape[1] != expected_size:
            raise UsageError(
                f"{self.name} was fitted on vectors of {expected_size:,} dimensions, but these "
                f"have {matrix.shape[1]:,}. Pass untransformed vectors from the same embedder."
            )
        return matrix.reshape(len(matrix), expected_size)

    def _transform_matrix(self, matrix: Floats, is_shared: Bools) -> Floats:
        """Run the network. `is_shared` marks the rows that overlap the training set."""
        record_transform_use(self)
        transformed = self.network(matrix)
        if self.record.grid.size:  # otherwise, other items may have equal vectors
            record_training_outputs(self.name, matrix[is_shared], transformed[is_shared])
        return transformed

    def _extend_provenance(self, provenance: Provenance, held_out: PipelineCheck) -> Provenance:
        other_checks = [check for check in provenance.checks if check.name != held_out.name]
        # Stacked remedies share one `held_out` check, which fails if it fails for any of them.
        stacked = [check for check in (*provenance.checks, held_out) if check.name == held_out.name]
        stacked = [check for check in stacked if check.status == "failed"] or stacked
        details = dict.fromkeys(check.detail for check in stacked)
        merged = replace(stacked[0], detail=" | ".join(details))
        model = provenance.embedder
        fingerprint = model.fingerprint and hash_json(model.fingerprint, self.network.digest)
        model = replace(model, name=f"{model.name} + {self.name}", fingerprint=fingerprint)
        return replace(provenance, embedder=model, checks=(*other_checks, merged))


@dataclass(frozen=True, eq=False, repr=False)
class Head(Remedy):
    """A task head. As a remedy, it returns the representation that `classifier` reads."""

    classifier: ClassificationLayer

    def classify(self, embeddings: Embeddings) -> Column:
        """Return the predicted class of each item, or None for a rejected item.

        Args:
            embeddings: Untransformed embeddings. They need no true classes.
        """
        return self.classifier.predict_classes(self.apply(embeddings))

    def predict(self, embeddings: Embeddings, *, waive: Sequence[str] = ()) -> Predictions:
        """Return the predicted and true classes, for the accuracy gate.

        Args:
            embeddings: Untransformed embeddings that have the task's label.
            waive: Names of checks whose failure is ignored.

        Raises:
            LeakageError: A check such as `held_out` failed and is not waived.
        """
        transformed = self.apply(embeddings)
        checks = apply_waivers(transformed.provenance.checks, validate_waivers(waive))
        if failed_checks := [check for check in checks if check.status == "failed"]:
            raise LeakageError("\n".join(map(str, failed_checks)))
        labels = transformed.labels
        truth = labels[find_name(self.classifier.task, labels, "attribute")]
        # The training set and the probe set may differ in a class's canonical spelling.
        spellings = {normalize_name(name): name for name in set(truth) if name}
        predicted = [
            name and spellings.get(normalize_name(name), name)
            for name in self.classifier.predict_classes(transformed)
        ]
        predictions = Predictions(truth, predicted, labels, transformed.identity)
        predictions.provenance = replace(transformed.provenance, checks=tuple(checks))
        return predictions


def load(path: str | os.PathLike[str]) -> Remedy:
    """Read a saved remedy. A task head is returned as a `Head`.

    Args:
        path: A file written by `Remedy.save`.
    """
    name, network, record, classifier = read_remedy(Path(path))
    return Head(name, network, record, classifier) if classifier else Remedy(name, network, record)


def validate_embeddings(name: str, value: Any) -> Embeddings:
    """Return a validated copy of `value`, the argument of the parameter `name`."""
    if not isinstance(value, Embeddings):
        raise UsageError(
            f"{name} must be Embeddings(vectors, labels), not a {type(value).__name__}. "
            "For a probe set, call embed() or the fixture leakage_embed first."
        )
    return revalidate_embeddings(value)


def _is_single_vector(vectors: Any) -> bool:
    if isinstance(vectors, list | tuple):
        return bool(vectors) and vectors[0] is not None and not to_float_array(vectors[0]).ndim
    return getattr(vectors, "ndim", None) == 1 and vectors.dtype != object
