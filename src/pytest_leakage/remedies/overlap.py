"""The `held_out` check: detect overlap between a remedy's training set and a probe set.

Items and identities are matched by salted hash. Vectors are matched by the hash of their cell in
a randomly projected grid, so that most still match after rounding. Images that were saved
again or resized are matched by their signatures, or by their vectors' if either set has no images.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from pytest_leakage.data.embeddings import Embeddings, get_kept_mask
from pytest_leakage.data.training_outputs import CONTINUOUS_COLUMN_BITS
from pytest_leakage.pipeline.image_signature import SIGNATURE_LENGTH, compute_signature_variants
from pytest_leakage.remedies.near_duplicates import (
    compute_vector_signatures,
    estimate_step_size,
    find_dense_rows,
    hash_signatures,
    hash_values,
    match_signatures,
)
from pytest_leakage.results import PipelineCheck
from pytest_leakage.utils.arrays import Bools, Floats, Ints, encode_labels

GRID_AXIS_COUNT = 16
CELL_SIZES = (2.0**-3, 2.0**-8, 2.0**-13, 2.0**-18)  # in robust standard deviations
CELL_SIZE_MARGIN = 8  # collisions are counted in cells this many times larger
MAX_COLLISION_RATE = 0.002
MIN_ENTROPY_BITS = 40
MAX_LISTED_INDICES = 10


@dataclass(frozen=True, eq=False)
class SignatureRecord:
    """The hashes by which near-duplicates of the training items are recognised.

    Attributes:
        step_size: For the vectors' signatures. None if they cannot tell items apart.
    """

    image_hashes: Ints
    vector_hashes: Ints
    step_size: float | None


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """Salted hashes of a remedy's training set.

    Attributes:
        name_hashes: Hashes of item keys and identities, in one set because the identity of an
            augmented copy may be the key of its original.
        cell_hashes: Hashes of the cells of `grid` that contain a training vector.
        grid: The projection matrix. It has no columns if the vectors of different items may be
            equal by chance.
        signatures: None for a remedy whose file has no such entries.
    """

    salt: str
    name_hashes: Ints
    cell_hashes: Ints
    grid: Floats
    has_identities: bool
    has_content_keys: bool
    signatures: SignatureRecord | None

    @classmethod
    def from_embeddings(cls, training: Embeddings, salt: str) -> Self:
        """Hash the item keys, identities and vectors of `training` with `salt`."""
        keys, identities = _get_keys_and_identities(training)
        grid = _build_grid(training.vectors, salt)
        sources = enumerate(zip(identities, keys, strict=True))
        identity_ids = encode_labels([name or key or f"row {row}" for row, (name, key) in sources])
        has_image, signatures = _get_image_signatures(training)
        image_hashes = hash_signatures(signatures, identity_ids[has_image], salt)
        vector_hashes: Ints = np.empty(0, dtype=np.int64)
        if step_size := estimate_step_size(training.vectors, salt) if grid.size else None:
            is_dense = find_dense_rows(training.vectors)
            signatures = compute_vector_signatures(training.vectors[is_dense], step_size, salt)
            vector_hashes = hash_signatures(signatures, identity_ids[is_dense], salt)
        return cls(
            salt,
            np.unique(_hash_names(filter(None, keys + identities), salt)),
            np.unique(_hash_cells(training.vectors, grid, salt)),
            grid,
            has_identities=bool(set(identities) - {None, *keys}),
            has_content_keys=_has_content_keys(training, keys),
            signatures=SignatureRecord(image_hashes, vector_hashes, step_size),
        )

    def match_vectors(self, vectors: Floats) -> Bools:
        """Return a mask of the rows of `vectors` that are training vectors."""
        if not self.grid.size:
            return np.zeros(len(vectors), dtype=bool)
        hashes = _hash_cells(vectors, self.grid, self.salt).tolist()
        return np.array([cell_hash in self._cell_hash_set for cell_hash in hashes], dtype=bool)

    def check_held_out(
        self, embeddings: Embeddings, remedy_name: str, *, is_transformed: bool = False
    ) -> tuple[PipelineCheck, Bools]:
        """Check that `embeddings` share no item or identity with the training set.

        Also return a mask of the vectors whose item or identity is shared. If `is_transformed`,
        the vectors are the remedy's output, so only names and images are compared.
        """
        keys, identities = _get_keys_and_identities(embeddings)
        has_shared_key, has_shared_identity = self._match_names(keys), self._match_names(identities)
        is_copy = self._match_near_duplicates(embeddings, is_transformed)
        if not is_transformed:
            is_copy |= self.match_vectors(embeddings.vectors)
        is_copy &= ~has_shared_key
        shared_identities = set(compress(identities, has_shared_identity))
        if item_count := int((has_shared_key | is_copy).sum()):
            shared_identities -= set(keys)  # an identity that is a key is counted as an item
        has_content_keys = self.has_content_keys and _has_content_keys(embeddings, keys)
        is_passed, values = False, {"remedy": remedy_name}
        if item_count or shared_identities:
            values["overlap"] = _format_overlap(item_count, len(shared_identities))
            template = (
                "{remedy} was fitted on {overlap} of this probe set, so the metrics do not apply "
                "to unseen identities. Fit it on a disjoint training set."
            )
            if is_copy.any():
                indices = np.flatnonzero(get_kept_mask(embeddings))[is_copy]
                values["indices"] = ", ".join(map(str, indices[:MAX_LISTED_INDICES]))
                template += (
                    " These indices of the probe set hold copies of training items, possibly saved "
                    "again or resized: {indices}"
                )
                template += ", ..." if len(indices) > MAX_LISTED_INDICES else "."
            else:
                template += (
                    " If the two sets only reuse keys or identities for different people, add a "
                    "prefix to those of one set."
                )
        elif is_transformed and not has_content_keys:
            template = (
                "the embedder calls {remedy} directly, so its vectors cannot be compared with the "
                "training vectors. Use remedy.wrap(embedder)."
            )
        elif not has_content_keys and not self.grid.size:
            template = (
                "the vectors are too coarsely quantised to detect overlap with the training set of "
                "{remedy}. Embed both sets from their items, or waive this check if they are "
                "disjoint."
            )
        else:
            is_passed, template = True, "{remedy} was fitted on other items"
            if self.has_identities and any(identities):
                template += " and other identities"
            else:
                template += "; identities were not compared, which needs identity in both sets"
            if not self.signatures:
                template += "; its file has no hashes of near-duplicates, which a refit adds"
        check = PipelineCheck.from_condition("held_out", is_passed, template, template, **values)
        return check, has_shared_key | is_copy | has_shared_identity

    @cached_property
    def _cell_hash_set(self) -> frozenset[int]:
        return frozenset(self.cell_hashes.tolist())

    def _match_near_duplicates(self, embeddings: Embeddings, is_transformed: bool) -> Bools:
        """Compare each row's image, or its vector if either side has no image signature."""
        is_match = np.zeros(len(embeddings.vectors), dtype=bool)
        if not (record := self.signatures):
            return is_match
        has_image, signatures = _get_image_signatures(embeddings)
        uses_vector = ~has_image if record.image_hashes.size else np.ones_like(has_image)
        if not uses_vector.all():
            for variant in compute_signature_variants(signatures):
                is_match[has_image] |= match_signatures(variant, record.image_hashes, self.salt)
        if record.step_size and uses_vector.any() and not is_transformed:
            vectors = embeddings.vectors[uses_vector]
            signatures = compute_vector_signatures(vectors, record.step_size, self.salt)
            is_match[uses_vector] = match_signatures(signatures, record.vector_hashes, self.salt)
        return is_match

    def _match_names(self, names: Sequence[str | None]) -> Bools:
        return np.isin(_hash_names((name or "" for name in names), self.salt), self.name_hashes)


def _format_overlap(item_count: int, identity_count: int) -> str:
    terms = ((item_count, "item", "items"), (identity_count, "identity", "identities"))
    return " and ".join(
        f"{count:,} {singular if count == 1 else plural}"
        for count, singular, plural in terms
        if count
    )


def _get_keys_and_identities(embeddings: Embeddings) -> tuple[list[str | None], list[str | None]]:
    """Return the item key and the identity of each vector, with None where unknown."""
    keys = _select_kept_rows(embeddings, embeddings.provenance.item_keys)
    return keys, _select_kept_rows(embeddings, embeddings.identity)


def _get_image_signatures(embeddings: Embeddings) -> tuple[Bools, Floats]:
    """Return a mask of the vectors whose image has a signature, and those signatures."""
    rows = _select_kept_rows(embeddings, embeddings.provenance.image_signatures)
    signatures = np.reshape([row for row in rows if row is not None], (-1, SIGNATURE_LENGTH))
    return np.array([row is not None for row in rows], dtype=bool), signatures


def _select_kept_rows[T](
    embeddings: Embeddings, column: Sequence[T | None] | None
) -> list[T | None]:
    if column is None or len(column) != len(embeddings):
        return [None] * len(embeddings.vectors)
    return list(column if embeddings.kept is None else compress(column, embeddings.kept))


def _has_content_keys(embeddings: Embeddings, keys: Iterable[str | None]) -> bool:
    """Return whether `keys` are content hashes. In a stored table, an item may have many keys."""
    return embeddings.provenance.embedded_count is not None and all(keys)


def _hash_names(names: Iterable[str], salt: str) -> Ints:
    return hash_values((name.encode(errors="backslashreplace") for name in names), salt)


def _hash_cells(vectors: Floats, grid: Floats, salt: str) -> Ints:
    with np.errstate(invalid="ignore", over="ignore"):
        cells = np.floor(vectors @ grid + 0.5).astype("<f8") + 0.0  # converts -0.0 to 0.0
    return hash_values((cell.tobytes() for cell in cells), salt)


def _build_grid(vectors: Floats, salt: str) -> Floats:
    """Return random axes, scaled to the largest cell size at which `vectors` rarely collide."""
    rng = np.random.default_rng(list(salt.encode()))
    axes = rng.standard_normal((vectors.shape[1], GRID_AXIS_COUNT))
    projected = np.unique(vectors @ axes, axis=0)
    robust_std = np.median(np.abs(projected - np.median(projected, axis=0))) / 0.6745
    if robust_std > 0 and _estimate_entropy_bits(vectors) >= MIN_ENTROPY_BITS:
        for cell_size in CELL_SIZES:
            cells = np.floor(projected / (robust_std * cell_size * CELL_SIZE_MARGIN))
            if len(np.unique(cells, axis=0)) >= (1 - MAX_COLLISION_RATE) * len(projected):
                return np.asarray(axes / (robust_std * cell_size))
    return np.empty((vectors.shape[1], 0))


def _estimate_entropy_bits(vectors: Floats) -> float:
    """Estimate the entropy of one vector. Short codes and scalar scores collide by chance."""
    sample = np.sort(vectors[:: len(vectors) // 1000 + 1], axis=0)
    distinct_counts = 1 + (np.diff(sample, axis=0) != 0).sum(axis=0)
    is_continuous = distinct_counts > len(sample) / 2
    return float(np.where(is_continuous, CONTINUOUS_COLUMN_BITS, np.log2(distinct_counts)).sum())
