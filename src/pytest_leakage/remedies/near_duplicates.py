"""Recognise near-duplicates of training items from one 64-bit salted hash per item.

A signature has 128 values. The parity of each one's floor is a bit, which separates aligned faces
better than its sign would, and only a one-way hash of the bits is stored. A query tries every
value of its least reliable bits (multi-probe locality-sensitive hashing).
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from pytest_leakage.pipeline.image_signature import SIGNATURE_LENGTH
from pytest_leakage.utils.arrays import Bools, Floats, Ints, select_evenly_spaced

UNRELIABLE_BIT_COUNT = 12
CHECKSUM_BITS = 24
ROWS_PER_BLOCK = 256

NEIGHBOR_DISTANCE = 16  # bits
MAX_NEIGHBOR_COUNT = 7
MAX_REFERENCE_ROWS = 8192

VECTOR_STEP_SIZE = 2.5  # in robust standard deviations
MIN_EFFECTIVE_DIMENSIONS = 16


def hash_values(values: Iterable[bytes], salt: str) -> Ints:
    """Return a keyed 64-bit hash of each of `values`."""
    key = salt.encode()
    hashes = (hashlib.blake2b(value, digest_size=8, key=key).digest() for value in values)
    return np.frombuffer(b"".join(hashes), dtype="<i8")


def hash_signatures(signatures: Floats, identity_ids: Ints, salt: str) -> Ints:
    """Return the sorted hashes of the distinctive `signatures`.

    A signature that is close to those of many other `identity_ids`, as when images share a
    template, would also match unrelated items, so it is omitted.
    """
    bits = _to_soft_bits(signatures) > 0
    signs = np.where(bits, np.float32(1), np.float32(-1))
    reference_rows = select_evenly_spaced(len(signs), MAX_REFERENCE_ROWS)
    reference_signs, reference_ids = signs[reference_rows], identity_ids[reference_rows]
    is_distinctive = np.empty(len(signs), dtype=bool)
    for start in range(0, len(signs), ROWS_PER_BLOCK):
        rows = slice(start, start + ROWS_PER_BLOCK)
        is_neighbor = signs[rows] @ reference_signs.T >= SIGNATURE_LENGTH - 2 * NEIGHBOR_DISTANCE
        is_neighbor &= identity_ids[rows, None] != reference_ids
        is_distinctive[rows] = is_neighbor.sum(axis=1) <= MAX_NEIGHBOR_COUNT
    return np.unique(_hash_bits(bits[is_distinctive], salt))


def match_signatures(signatures: Floats, hashes: Ints, salt: str) -> Bools:
    """Return a mask of the `signatures` that are near-duplicates of one in `hashes`."""
    is_stored_checksum = np.zeros(1 << CHECKSUM_BITS, dtype=bool)
    is_stored_checksum[hashes & (len(is_stored_checksum) - 1)] = True
    words, is_match = _generate_checksum_words(salt), np.zeros(len(signatures), dtype=bool)
    for start in range(0, len(signatures), ROWS_PER_BLOCK):
        block = _to_soft_bits(signatures[start : start + ROWS_PER_BLOCK])
        unreliable = np.argsort(np.abs(block), axis=1, kind="stable")[:, :UNRELIABLE_BIT_COUNT]
        # Column c is the checksum after flipping the unreliable bits that are set in c.
        checksums = _compute_checksums(block > 0, words)[:, None]
        for word in words[unreliable].T:
            checksums = np.hstack([checksums, checksums ^ word[:, None]])
        rows, flips = np.nonzero(is_stored_checksum[checksums])
        candidates = block[rows] > 0
        is_flipped = (flips[:, None] >> np.arange(UNRELIABLE_BIT_COUNT)) % 2 == 1
        candidates[np.arange(len(rows))[:, None], unreliable[rows]] ^= is_flipped
        is_match[start + rows[np.isin(_hash_bits(candidates, salt), hashes)]] = True
    return is_match


def compute_vector_signatures(vectors: Floats, step_size: float, salt: str) -> Floats:
    """Return random projections of `vectors`, in units of `step_size`."""
    with np.errstate(invalid="ignore", over="ignore"):  # reported by the `finite` check
        return _project_vectors(vectors, salt) / step_size


def estimate_step_size(vectors: Floats, salt: str) -> float | None:
    """Return the step size, or None if `vectors` span so few dimensions that they would collide."""
    sample = vectors[select_evenly_spaced(len(vectors), MAX_REFERENCE_ROWS)]
    projected = _project_vectors(sample, salt)
    projected -= np.median(projected, axis=0)
    if not (robust_std := float(np.median(np.abs(projected))) / 0.6745):
        return None
    covariance = np.cov(projected.T / robust_std)
    participation_ratio = np.trace(covariance) ** 2 / np.square(covariance).sum()
    has_enough_dimensions = participation_ratio >= MIN_EFFECTIVE_DIMENSIONS
    return VECTOR_STEP_SIZE * robust_std if has_enough_dimensions else None


def find_dense_rows(vectors: Floats) -> Bools:
    """Return a mask of the rows with enough nonzero values not to resemble others by chance."""
    return np.asarray(np.count_nonzero(vectors, axis=1) >= MIN_EFFECTIVE_DIMENSIONS)


def _project_vectors(vectors: Floats, salt: str) -> Floats:
    # SHAKE, because numpy's random streams may change between releases.
    data = hashlib.shake_128(salt.encode()).digest(vectors.shape[1] * SIGNATURE_LENGTH)
    axes = np.frombuffer(data, dtype=np.int8).reshape(-1, SIGNATURE_LENGTH) + 0.5
    return np.asarray(vectors @ (axes / np.linalg.norm(axes, axis=0)))


def _to_soft_bits(signatures: Floats) -> Floats:
    """Return values that are positive where the floor is even, and small near an integer."""
    return np.sin(np.pi * np.nan_to_num(signatures, posinf=0, neginf=0))


def _hash_bits(bits: Bools, salt: str) -> Ints:
    """Hash each row. The low bits are a linear checksum, which rejects most candidates cheaply."""
    digests = hash_values(map(bytes, np.packbits(bits, axis=1)), salt)
    return (digests << CHECKSUM_BITS) | _compute_checksums(bits, _generate_checksum_words(salt))


def _generate_checksum_words(salt: str) -> Ints:
    words = hash_values((bytes([index]) for index in range(SIGNATURE_LENGTH)), salt)
    return (words & ((1 << CHECKSUM_BITS) - 1)).astype(np.int32)


def _compute_checksums(bits: Bools, words: Ints) -> Ints:
    return np.asarray(np.bitwise_xor.reduce(bits * words, axis=1))
