"""A session owns the cache, models and gate context of one run. It does not depend on pytest."""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pytest_leakage.config.settings import Settings, SettingValue
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.errors import escape_line, escape_lines, require_extra
from pytest_leakage.gates.baseline import Baseline
from pytest_leakage.gates.evaluator import GateContext, GateSettings
from pytest_leakage.models.devices import DeviceRequest, get_device_request
from pytest_leakage.pipeline.cache import STORE_ERRORS, Cache, Store, open_persistent_store
from pytest_leakage.pipeline.engine import Engine, Observer
from pytest_leakage.pipeline.workers import WorkerCoordinator
from pytest_leakage.resolvers import ConfiguredProbeSet


class Session:
    """Validates the settings when it is constructed, and loads data on first use.

    Args:
        settings: The run's settings.
        observer: Receives progress and messages.
        added_attackers: By name, functions that return an unfitted classifier.
        shared_directory: Where the processes of a parallel run share results and locks.
        get_origin: Returns a name for a callable that is equal in all those processes, or None.
        device_request: Overrides the settings leakage_device and leakage_precision.
        failure_footer: The last line of a failed gate's message.
    """

    def __init__(
        self,
        settings: Settings,
        observer: Observer,
        *,
        added_attackers: Mapping[str, Any] | None = None,
        shared_directory: Path | None = None,
        get_origin: Callable[[Any], str | None] = lambda model: None,
        device_request: DeviceRequest | None = None,
        failure_footer: str | None = None,
        is_test_deleted: Callable[[str], bool] = lambda test: False,
    ) -> None:
        self._settings, self._get_origin = settings, get_origin
        self._max_cache_bytes = settings.get_integer("cache_mb") * 1e6
        self._store = open_persistent_store(settings.get_path("cache_dir"))
        is_caching = self._max_cache_bytes > 0
        cache = Cache(
            self._store if is_caching else None,
            Store(shared_directory) if shared_directory else None,
            observer.add_report_notice,
        )
        device, precision = settings.get_text("device"), settings.get_text("precision")
        request = device_request or DeviceRequest(device, precision)
        save_inputs = settings.get_optional_path("save_inputs")
        workers = WorkerCoordinator(shared_directory)
        engine = Engine(cache, workers, request, observer, save_inputs, is_caching=is_caching)
        if settings.get_choice("map") == "umap":
            require_extra("umap", "leakage_map = umap", "umap")
        gate_settings = GateSettings(
            defaults=settings.get_defaults(added_attackers or ()),
            seed=settings.get_integer("seed"),
            map_method=settings.get_choice("map"),
            added_attackers=added_attackers or {},
            min_per_group=settings.get_integer("min_per_group"),
            allow_inconclusive=settings.get_choice("inconclusive") == "warn",
            is_updating_baseline="update_baseline" in settings.flags,
            failure_footer=failure_footer,
        )
        explainer = None
        if settings.flags & {"explain", "explain_faces"}:
            from pytest_leakage.gates.explainer import AttackerExplainer

            per_group = settings.get_integer("explain_per_group")
            with_faces = "explain_faces" in settings.flags
            explainer = AttackerExplainer(engine, gate_settings, per_group, with_faces)
        baseline = Baseline(settings.get_path("baseline"), is_test_deleted)
        error_exporter = None
        if error_directory := settings.get_optional_path("save_errors"):
            from pytest_leakage.gates.error_export import ErrorExporter

            error_exporter = ErrorExporter(error_directory, settings.get_path("report"))
        self.context = GateContext(gate_settings, engine, baseline, explainer, error_exporter)

    @cached_property
    def probe_set(self) -> ConfiguredProbeSet:
        return ConfiguredProbeSet(self._settings)

    def embed(self, probe_set: ProbeSet, embedder: Any, detector: Any = None) -> Embeddings:
        embeddings = self.context.engine.embed(probe_set, embedder, detector, self._get_origin)
        if self.context.explainer:
            self.context.explainer.record_inputs(embeddings, probe_set, embedder, detector)
        if self.context.error_exporter:
            self.context.error_exporter.record_items(embeddings, probe_set, detector)
        return embeddings

    def load_embeddings(self) -> Embeddings:
        """Return a copy of the stored vectors, so that one test cannot alter another's."""
        result = copy.copy(self._stored_embeddings)
        result.vectors, result.kept = result.vectors.copy(), copy.copy(result.kept)
        result.labels = dict(result.labels)
        return result

    def trim_cache(self) -> None:
        with suppress(*STORE_ERRORS):  # a cache that cannot be written cannot have grown
            self._store.trim_to_size(self._max_cache_bytes)

    @cached_property
    def _stored_embeddings(self) -> Embeddings:
        settings = self._settings
        labels, key = settings.get_optional_path("labels"), settings.get_text("key") or None
        return Embeddings.from_table(settings.get_path("embeddings"), labels, key)


def embed(
    probe_set: ProbeSet,
    embedder: Any,
    detector: Any = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Embeddings:
    """Embed a probe set outside pytest, as the fixture leakage_embed does.

    Args:
        probe_set: The labelled items.
        embedder: A built-in model, or a function from a list of items to a vector for each.
        detector: A face detector, whose crops the embedder then receives.
        cache_dir: Where to cache the vectors. By default, nothing is written to disk.
    """
    name, text = ("cache_mb", "0") if cache_dir is None else ("cache_dir", str(Path(cache_dir)))
    settings = Settings({name: SettingValue(text)})
    with tqdm(unit=" items", delay=2, disable=None, leave=False) as bar:
        session = Session(settings, _ConsoleObserver(bar), device_request=get_device_request())
        return session.embed(probe_set, embedder, detector)


class _ConsoleObserver(Observer):
    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def report_progress(self, task: str, done: int, total: int) -> None:
        self._bar.desc, self._bar.total = escape_line(task), total
        self._bar.update(done - self._bar.n)

    def add_report_notice(self, message: str) -> None:
        self.add_terminal_message(message)

    def add_terminal_message(self, message: str) -> None:
        self._bar.write(escape_lines(message))
