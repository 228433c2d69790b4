"""Recognise a remedy's outputs for its own training data in `Embeddings` that were built by hand.

An array has no provenance, so this process keeps a hash of each such output row.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from pytest_leakage.data.provenance import Provenance
from pytest_leakage.results import PipelineCheck
from pytest_leakage.utils.arrays import Floats

CONTINUOUS_COLUMN_BITS = 22
MAX_FALSE_ALARM_RATE = 1e-6

_remedy_names: defaultdict[int, dict[int, str]] = defaultdict(dict)
"""By dimension count, then by the hash of an output row."""


def record_training_outputs(remedy_name: str, inputs: Floats, outputs: Floats) -> None:
    """Record the `outputs` of a remedy for `inputs` that overlap its training set."""
    # A row that the remedy left unchanged is also an untransformed vector, which a gate may judge.
    hashes = set(_hash_rows(outputs)) - set(_hash_rows(inputs))
    _remedy_names[outputs.shape[1]] |= dict.fromkeys(hashes, remedy_name)


def check_training_outputs(provenance: Provenance, vectors: Floats) -> Provenance:
    """Return `provenance`, with a failed `held_out` check if `vectors` contain recorded outputs."""
    names_by_hash = _remedy_names.get(vectors.shape[1])
    if not names_by_hash or any(check.name == "held_out" for check in provenance.checks):
        return provenance
    shared_hashes = names_by_hash.keys() & _hash_rows(vectors)
    # Scalar scores are sometimes equal by chance. This bounds the Poisson tail of that count.
    count, entropy = len(shared_hashes), CONTINUOUS_COLUMN_BITS * math.log(2) * vectors.shape[1]
    if not count:
        return provenance
    log_expected_count = math.log(len(vectors) * len(names_by_hash)) - entropy
    if count * log_expected_count - math.lgamma(count + 1) > math.log(MAX_FALSE_ALARM_RATE):
        return provenance
    remedy_name = ", ".join(sorted({names_by_hash[row_hash] for row_hash in shared_hashes}))
    detail = (
        f"{remedy_name} was fitted on the data behind {count:,} of these vectors, so the metrics "
        "do not apply to unseen identities. Use remedy.apply(embeddings) on a disjoint probe set."
    )
    check = PipelineCheck("held_out", "failed", detail, {"remedy": remedy_name})
    return replace(provenance, checks=(*provenance.checks, check))


def _hash_rows(vectors: Floats) -> list[int]:
    with np.errstate(over="ignore"):
        return [hash(row.astype(np.float32).tobytes()) for row in vectors]
