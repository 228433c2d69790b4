"""--leakage-explain: trace a failed gate's vectors back to their images and models."""

from typing import Any

import msgspec

from pytest_leakage.config.request import Attribute
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.errors import LeakageError
from pytest_leakage.explain.attacker_maps import (
    MAX_IDENTITIES_PER_MAP,
    MIN_IDENTITIES_PER_MAP,
    explain_attacker,
)
from pytest_leakage.gates.evaluator import GateSettings
from pytest_leakage.gates.recorder import to_json
from pytest_leakage.pipeline.engine import Engine
from pytest_leakage.results import AttackerExplanation
from pytest_leakage.utils.files import hash_bytes, hash_json, hash_package_source
from pytest_leakage.utils.validation import validate_integer


class AttackerExplainer:
    def __init__(
        self, engine: Engine, settings: GateSettings, per_group: int, with_faces: bool
    ) -> None:
        self._engine, self._settings, self._with_faces = engine, settings, with_faces
        self._per_group = validate_integer(
            "leakage_explain_per_group", per_group, MIN_IDENTITIES_PER_MAP, MAX_IDENTITIES_PER_MAP
        )
        self._inputs: dict[str, tuple[ProbeSet, Any, Any]] = {}

    def record_inputs(
        self, embeddings: Embeddings, probe_set: ProbeSet, embedder: Any, detector: Any
    ) -> None:
        self._inputs[hash_bytes(embeddings.vectors)] = probe_set, embedder, detector

    def explain_attacker(
        self, embeddings: Embeddings, attribute: Attribute, attacker: str
    ) -> AttackerExplanation | msgspec.UnsetType:
        """Return the averaged maps. An error becomes a notice, since the gate already failed."""
        try:
            encoded = self._get_or_compute(embeddings, attribute, attacker)
        except LeakageError as error:
            observer = self._engine.observer
            observer.add_report_notice(f"--leakage-explain gave no map: {error.public}")
            if error.private:
                observer.add_terminal_message(error.private)
            return msgspec.UNSET
        return msgspec.json.decode(encoded, type=AttackerExplanation)

    def _get_or_compute(self, embeddings: Embeddings, attribute: Attribute, attacker: str) -> bytes:
        settings, engine, digest = self._settings, self._engine, hash_bytes(embeddings.vectors)
        if digest not in self._inputs:
            raise LeakageError(
                "leakage_embed did not return these vectors, so there are no images to explain."
            )

        def compute_maps() -> bytes:
            maps = explain_attacker(
                *self._inputs[digest],
                embeddings,
                attribute,
                attacker,
                settings.added_attackers,
                seed=settings.seed,
                per_group=self._per_group,
                with_faces=self._with_faces,
                engine=engine,
            )
            return to_json(maps.compute_averages()).encode()

        fingerprint = embeddings.provenance.embedder.fingerprint
        key = hash_json(
            (digest, embeddings.provenance.item_keys, embeddings.labels, embeddings.identity),
            (fingerprint, attribute, attacker, settings.seed, self._per_group, self._with_faces),
            hash_package_source("explain/*.py", "attackers/*.py", "stats/*.py", "results.py"),
        )
        # Faces must not outlive the run, even in the cache.
        is_temporary = not fingerprint or attacker in settings.added_attackers or self._with_faces
        return engine.get_or_compute(key, compute_maps, is_persistent=not is_temporary)
