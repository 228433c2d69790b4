"""Invalidation, corruption and eviction of the result cache."""

import inspect
import os
import sqlite3
import stat
import time
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import toys
from gate_helpers import RecordingObserver, create_engine
from sample_project import CHECK_ITEMS

from pytest_leakage import Face, ProbeSet, declare
from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.models.torch_backend import capture_first_layer_input
from pytest_leakage.pipeline.batch import Detections, VectorBatch
from pytest_leakage.pipeline.cache import Cache, CacheNamespace, CacheScope, ModelCache, Store
from pytest_leakage.pipeline.stage import EMBEDDER, PIPELINE_SOURCE, Stage
from pytest_leakage.utils.files import hash_file, hash_package_source

ITEM_COUNT = 200
MODEL_SOURCE = """
    def embed_images(images):
        toys.log_images("embedded.log", images)
        return toys.embed_colors(images) * float(os.environ.get("HIDDEN_SCALE", 1))
"""
DECLARED_EMBEDDER = (
    "declare(embed_images, files=['weights.bin'], version=os.environ.get('MODEL_VERSION', '1'))"
)


@pytest.fixture
def cached_project(project):
    """A project that has run once, so that its cache is full."""
    toys.write_faces(project.path / "faces", ITEM_COUNT // 2, tint=15)
    (project.path / "weights.bin").write_bytes(b"1")
    project.write_settings(probe_set="faces/labels.csv")
    project.write_fixtures(MODEL_SOURCE, embedder=DECLARED_EMBEDDER)
    project.write_gates("auc=0.55")
    project.run().assert_outcomes(failed=1)
    assert len(project.pop_log()) >= ITEM_COUNT
    project.initial_checks = project.checks
    project.database_path = project.path / ".leakage_cache/pytest-leakage/entries.sqlite"
    return project


def test_unchanged_run_embeds_only_the_verification_sample_and_reuses_metrics(
    cached_project, monkeypatch
):
    monkeypatch.delattr("pytest_leakage.metrics.leakage.compute_leakage_metrics")
    cached_project.run()
    assert 0 < len(cached_project.pop_log()) <= 10
    assert cached_project.checks == cached_project.initial_checks


def test_changed_image_is_the_only_item_recomputed(cached_project):
    toys.generate_image(9999).save(cached_project.path / "faces/person_3.png")
    cached_project.run()
    assert cached_project.measurement["timings"]["items_embedded"] == 1
    assert len(cached_project.pop_log()) <= CHECK_ITEMS


@pytest.mark.parametrize(
    "change",
    [
        lambda project, patch: (project.path / "weights.bin").write_bytes(b"2"),
        lambda project, patch: patch.setenv("MODEL_VERSION", "2"),
        lambda project, patch: project.write_fixtures(
            MODEL_SOURCE + "        # edited", embedder=DECLARED_EMBEDDER
        ),
        lambda project, patch: patch.setenv("HIDDEN_SCALE", "1.01"),
        lambda project, patch: patch.setenv("PYTEST_ADDOPTS", "--leakage-cache-clear"),
        lambda project, patch: project.database_path.write_bytes(b"not a database" * 999),
        lambda project, patch: project.database_path.write_bytes(
            project.database_path.read_bytes()[:9000]
        ),
    ],
    ids=[
        "weights",
        "version",
        "source",
        "undeclared change",
        "cleared",
        "overwritten",
        "truncated",
    ],
)
def test_invalidated_cache_is_recomputed_and_refilled(cached_project, monkeypatch, change):
    change(cached_project, monkeypatch)
    cached_project.run().assert_outcomes(failed=1)
    assert len(cached_project.pop_log()) >= ITEM_COUNT
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    cached_project.run()
    assert len(cached_project.pop_log()) <= 10


def test_undeclared_callable_is_not_cached_and_summary_suggests_declare(cached_project):
    cached_project.write_fixtures(MODEL_SOURCE, embedder="embed_images")
    for _ in range(2):
        cached_project.run().stdout.fnmatch_lines(["*To cache it*declare(*"])
        assert len(cached_project.pop_log()) >= ITEM_COUNT


def test_entry_with_invalid_checksum_is_recomputed(cached_project):
    with closing(sqlite3.connect(cached_project.database_path)) as database, database:
        database.execute("UPDATE entries SET value = zeroblob(length(value)) WHERE rowid % 4 = 0")
    cached_project.run()
    assert cached_project.checks[0]["estimate"] == cached_project.initial_checks[0]["estimate"]
    assert cached_project.measurement["timings"]["items_embedded"] == pytest.approx(
        ITEM_COUNT / 4, abs=2
    )


def test_cache_has_owner_only_permissions_and_a_gitignore(cached_project):
    assert stat.S_IMODE(cached_project.database_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(cached_project.database_path.parent.stat().st_mode) == 0o700
    assert (cached_project.database_path.parent / ".gitignore").read_text() == "*\n"


def test_uncreatable_cache_directory_adds_a_notice_and_preserves_metrics(cached_project):
    cached_project.run("--leakage-cache-dir=weights.bin").stdout.fnmatch_lines(
        ["the cache could not be written*"]
    )
    assert cached_project.checks[0]["estimate"] == cached_project.initial_checks[0]["estimate"]


def test_cache_size_zero_deletes_the_database(cached_project):
    cached_project.run("--leakage-cache-mb=0").assert_outcomes(failed=1)
    assert not cached_project.database_path.exists()


class RestrictedStore(Store):
    """A real database whose `pragma` simulates a full or read-only disk."""

    pragma = "query_only = OFF"

    @contextmanager
    def _open_transaction(self):
        with super()._open_transaction() as database:
            database.execute(f"PRAGMA {self.pragma}")
            yield database


def create_scaled_embedder(scale):
    """Return a declared embedder whose fingerprint does not depend on `scale`."""
    opaque_container = deque([scale])
    return declare(lambda images: toys.embed_colors(images) * opaque_container[0], version=1)


def test_full_disk_preserves_completed_entries(tmp_path):
    store, faces, observer = (
        RestrictedStore(tmp_path),
        toys.generate_probe_set(300),
        RecordingObserver(),
    )
    store.pragma = "max_page_count = 20"
    embeddings = create_engine(store, observer).embed(faces, create_scaled_embedder(1))
    assert np.array_equal(embeddings.vectors, toys.embed_colors(faces.items))
    assert "disk is full" in observer.messages[0]
    assert (
        0
        < create_engine(Store(tmp_path))
        .embed(faces, create_scaled_embedder(1))
        .provenance.embedded_count
        < 600
    )


def test_read_only_cache_is_used_unless_stale(tmp_path):
    store, faces = RestrictedStore(tmp_path), toys.generate_probe_set()
    create_engine(store).embed(faces, create_scaled_embedder(1))
    store.pragma = "query_only = ON"
    assert (
        create_engine(store).embed(faces, create_scaled_embedder(1)).provenance.embedded_count == 0
    )
    assert np.array_equal(
        create_engine(store).embed(faces, create_scaled_embedder(2)).vectors,
        2 * toys.embed_colors(faces.items),
    )


def test_verification_detects_one_stale_entry_from_another_writer(tmp_path):
    faces, store = toys.generate_probe_set(200), Store(tmp_path)
    for rows, scale in ((slice(0, 1), 1), (slice(1, None), 2)):
        create_engine(store).embed(
            ProbeSet(faces.items[rows], {"race": faces.labels["race"][rows]}),
            create_scaled_embedder(scale),
        )
    assert np.array_equal(
        create_engine(store).embed(faces, create_scaled_embedder(2)).vectors,
        2 * toys.embed_colors(faces.items),
    )


def test_verification_detects_a_change_in_a_low_variance_dimension(tmp_path):
    faces, store = toys.generate_probe_set(), Store(tmp_path)
    for first_scale in (0, 1e-4):
        embeddings = create_engine(store).embed(
            faces, create_scaled_embedder(np.array([first_scale] + [1] * 11))
        )
        assert embeddings.provenance.embedded_count == 40


def test_verification_detects_cached_vectors_of_different_lengths(tmp_path):
    faces, store = toys.generate_probe_set(), Store(tmp_path)
    dimension_count = deque([0])
    model = declare(lambda images: toys.embed_colors(images)[:, : dimension_count[0]], version=1)
    for rows, dimension_count[0] in ((slice(0, 20), 6), (slice(20, None), 12), (slice(None), 12)):
        probe_set = ProbeSet(faces.items[rows], {"race": faces.labels["race"][rows]})
        embeddings = create_engine(store).embed(probe_set, model)
    assert np.array_equal(embeddings.vectors, toys.embed_colors(faces.items))


@pytest.mark.parametrize("dtypes", [(np.float64, np.float32), (np.float32, np.float64)])
def test_verification_detects_a_changed_dtype(tmp_path, dtypes):
    faces, dtype = toys.generate_probe_set(), deque([None])
    model = declare(
        lambda images: (toys.embed_colors(images).astype(float) / 7).astype(dtype[0]), version=1
    )
    for dtype[0] in dtypes:
        embeddings = create_engine(Store(tmp_path)).embed(faces, model)
        np.testing.assert_array_equal(embeddings.vectors, model(faces.items), strict=True)


def test_verification_accepts_float32_rows_that_were_cached_as_float64():
    row = np.float32([0.1, 0.7])
    promoted = VectorBatch.from_rows({"key": row.astype(np.float64)})
    assert promoted.is_close(VectorBatch.from_rows({"key": row}), promoted)


def test_first_verification_of_each_namespace_uses_the_full_sample():
    stage = Stage(EMBEDDER, toys.embed_colors, Cache(None, None, pytest.fail), pytest.fail)
    keys, sample_sizes = list(map(str, range(20))), []

    def create_batch(batch_keys):
        return VectorBatch.from_rows(dict.fromkeys(batch_keys, np.ones(2)))

    def recompute_sample(sample):
        sample_sizes.append(len(sample))
        return create_batch(sample)

    for stage.origin in (None, None, "fixture", "fixture"):
        stage.refresh_info(DeviceRequest())
        stage.cache.put_batch(create_batch(keys))
        stage.verify_cache(keys, recompute_sample)
    assert sample_sizes == [8, 2, 8, 2]


@pytest.mark.parametrize("dependency", [capture_first_layer_input, DeviceRequest, Face, Stage])
def test_pipeline_source_covers_the_code_that_affects_cached_results(dependency):
    path = Path(inspect.getfile(inspect.unwrap(dependency)))
    assert any(path.match(pattern) for pattern in PIPELINE_SOURCE)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cached_vectors_keep_their_dtype_and_values(tmp_path, dtype):
    faces = toys.generate_probe_set()
    model = declare(lambda images: toys.embed_colors(images).astype(dtype), version=1)
    for expected_count in (40, 0):
        embeddings = create_engine(Store(tmp_path)).embed(faces, model)
        assert embeddings.provenance.embedded_count == expected_count
        np.testing.assert_array_equal(embeddings.vectors, model(faces.items), strict=True)


def test_cached_detections_keep_any_number_of_landmarks(tmp_path):
    faces = {
        f"{count} points": Face((0.1, 0, 9, 9), np.arange(2 * count).reshape(-1, 2) / 3)
        for count in (5, 0, 68)
    } | {"no face": None}
    cache = ModelCache(Cache(Store(tmp_path), None, pytest.fail), Detections)
    cache.set_namespace(CacheNamespace("detector", CacheScope.PERSISTENT))
    cache.put_batch(Detections.from_rows(faces))
    detections = cache.get_batch([*faces, "not cached"])
    assert detections.to_rows() == faces
    assert detections.kept.tolist() == [True, True, True, False]
    assert (detections.boxes.shape, detections.landmarks.shape) == ((3, 4), (3, 68, 2))


def test_changed_box_invalidates_the_cached_vector(tmp_path):
    faces, store = toys.generate_probe_set(), Store(tmp_path)
    for right, expected_count in ((24, 40), (24, 0), (12, 40)):
        detector = declare(lambda x, right=right: [Face((0, 0, right, 24))] * len(x), version=1)
        assert (
            create_engine(store)
            .embed(faces, create_scaled_embedder(1), detector)
            .provenance.embedded_count
            == expected_count
        )


def test_trim_evicts_the_least_recently_used_namespace_first(tmp_path):
    store, entries = Store(tmp_path), {str(key): bytes(3000) for key in range(200)}
    for namespace in ("used again", "old", "new"):
        store.put_entries(namespace, entries)
    store.put_entries("used again", {})
    store.trim_to_size(1.9e6)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 1.9e6 + 10
    entry_counts = [
        len(store.get_entries(namespace, list(entries)))
        for namespace in ("used again", "new", "old")
    ]
    assert entry_counts[:2] == [200, 200]
    assert entry_counts[2] < 100


@dataclass
class Options:
    threshold: float


@pytest.mark.parametrize("create_container", [lambda x: {"threshold": x}, lambda x: [{x}], Options])
def test_fingerprint_includes_captured_settings(create_container):
    def compute_fingerprint(threshold):
        settings = create_container(threshold)
        return declare(lambda images: settings, version=1).compute_fingerprint()

    assert compute_fingerprint(0.5) == compute_fingerprint(0.5) != compute_fingerprint(0.6)


def test_state_changed_by_the_model_itself_does_not_invalidate_the_cache():
    batch_sizes = []

    def embed_images(images):
        batch_sizes.append(len(images))
        return toys.embed_colors(images)

    engine, faces = create_engine(), toys.generate_probe_set()
    model = declare(embed_images, version=1)
    assert [engine.embed(faces, model).provenance.embedded_count for _ in range(3)] == [40, 0, 0]


def test_hash_file_detects_a_rewrite_with_restored_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_leakage.utils.files.MIN_FILE_AGE_NS", 0)
    (file := tmp_path / "weights").write_bytes(b"1")
    original_hash, original_stat = hash_file(file), file.stat()
    time.sleep(0.02)
    file.write_bytes(b"2")
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert hash_file(file) != original_hash


def test_hash_package_source_rejects_a_pattern_without_matches():
    with pytest.raises(FileNotFoundError, match=r"moved/\*\.py"):
        hash_package_source("errors.py", "moved/*.py")
