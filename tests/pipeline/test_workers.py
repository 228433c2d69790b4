"""Coordination between pytest-xdist workers, and recovery from killed processes."""

import subprocess
import sys
import threading
import time

import pytest
import toys
from sample_project import CHECK_ITEMS

from pytest_leakage.models.devices import DeviceRequest, get_device_request
from pytest_leakage.pipeline.engine import Engine
from pytest_leakage.pipeline.workers import WorkerCoordinator

MODEL_SOURCE = """
    import time

    def embed_images(images):
        toys.log_images("embedded.log", images)
        time.sleep(0.05)
        if os.path.exists("crash_flag") and len(open("embedded.log").readlines()) > 300:
            os.remove("crash_flag")
            os._exit(9)
        return toys.embed_colors(images)
"""
ITEM_COUNT = 600


@pytest.fixture
def slow_project(project):
    toys.write_faces(project.path / "faces", ITEM_COUNT // 2, tint=15)
    project.write_settings(probe_set="faces/labels.csv")
    project.write_fixtures(MODEL_SOURCE, embedder="embed_images")
    project.write_gates("auc=0.55", "group_auc=0.55")
    return project


def get_intervals(project):
    return [(check["estimate"], check["low"], check["high"]) for check in project.checks]


def test_two_workers_embed_each_image_once_and_give_the_same_metrics(slow_project):
    slow_project.run()
    expected, single_process_count = get_intervals(slow_project), len(slow_project.pop_log())
    slow_project.run_subprocess("-n2", "--leakage-cache-clear").assert_outcomes(failed=2)
    assert get_intervals(slow_project) == expected
    log = slow_project.pop_log()
    assert len(log) <= single_process_count + 12  # the second worker's cache verification
    assert len({image for _, image in log}) >= ITEM_COUNT
    assert len({process for process, _ in log}) == 2


def test_workers_without_a_shared_directory_give_the_same_metrics(slow_project):
    slow_project.run()
    expected = get_intervals(slow_project)
    unshare_hook = """
    @pytest.hookimpl(trylast=True)
    def pytest_configure_node(node):
        del node.workerinput["leakage_shared_directory"]
    """
    slow_project.write_fixtures(MODEL_SOURCE + unshare_hook, embedder="embed_images")
    slow_project.run_subprocess("-n2", "--leakage-cache-mb=0").assert_outcomes(failed=2)
    assert get_intervals(slow_project) == expected


def test_workers_cache_each_fixture_parameter_separately(slow_project):
    slow_project.write_fixtures(
        """
        @pytest.fixture(scope="session", params=[0, 1])
        def leakage_embedder(request):
            return lambda images: toys.embed_colors(images) * np.tile([request.param, 1, 1], 4)
        """
    )
    slow_project.write_gates("auc=0.65", "auc=0.66")
    slow_project.run_subprocess("-n2")
    verdicts = {(gate["test"][-2], gate["verdict"]) for gate in slow_project.results["gates"]}
    assert verdicts == {("0", "pass"), ("1", "fail")}


def test_shards_of_a_crashed_worker_are_completed_by_another(slow_project):
    (slow_project.path / "crash_flag").touch()
    assert slow_project.run_subprocess("-n2").ret == 1
    assert sorted(slow_project.verdicts) == ["fail", "invalid"]
    assert len(slow_project.pop_log()) <= ITEM_COUNT + 16 + CHECK_ITEMS


def test_controller_receives_deselected_gates_and_marker_errors(project):
    project.write_fixtures(embeddings="toys.generate_embeddings()")
    project.write_gates("auc=0.65", "acu=0.65", "auc=0.65")
    project.run_subprocess("-n2", "-k", "not test_2").assert_outcomes(passed=1, errors=1)
    assert sorted(project.verdicts) == ["invalid", "pass"]
    assert [gate["reason"] for gate in project.results["not_run"]] == ["deselected"]


def test_killed_run_resumes_from_the_cache(slow_project):
    slow_project.write_fixtures(MODEL_SOURCE, embedder="declare(embed_images, version=1)")
    (slow_project.path / "crash_flag").touch()
    assert slow_project.run_subprocess().ret == 9
    count_before_crash = len(slow_project.pop_log())
    # In this process, toys is imported from another path, which changes the model's fingerprint.
    slow_project.run_subprocess().assert_outcomes(failed=2)
    assert count_before_crash > 300
    assert count_before_crash + len(slow_project.pop_log()) <= ITEM_COUNT + 16 + CHECK_ITEMS


def test_concurrent_runs_on_one_cache_give_the_same_metrics(slow_project):
    slow_project.write_fixtures(MODEL_SOURCE, embedder="declare(embed_images, version=1)")
    command = [sys.executable, "-m", "pytest", "--leakage-report=other"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        slow_project.run_subprocess().assert_outcomes(failed=2)
        assert slow_project.checks[0]["details"][0] in process.communicate()[0]
    expected = get_intervals(slow_project)
    slow_project.run("--leakage-cache-clear")
    assert get_intervals(slow_project) == expected


@pytest.mark.parametrize("gpu_count", [1, 2])
def test_each_gpu_slot_is_held_by_one_worker_at_a_time(tmp_path, monkeypatch, gpu_count):
    monkeypatch.setattr("pytest_leakage.models.devices.may_have_gpu", lambda: True)
    monkeypatch.setattr("pytest_leakage.pipeline.workers.count_cuda_devices", lambda: gpu_count)
    held_gpus, snapshots = [], []

    def hold_device_slot():
        with WorkerCoordinator(tmp_path).acquire_device_slot(DeviceRequest()) as request:
            held_gpus.append(gpu := request.gpu_index)
            time.sleep(0.05)
            snapshots.append(sorted(held_gpus))
            held_gpus.remove(gpu)

    workers = [threading.Thread(target=hold_device_slot) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(snapshots) == 8
    assert all(len(set(snapshot)) == len(snapshot) for snapshot in snapshots)
    assert {gpu for snapshot in snapshots for gpu in snapshot} == set(range(gpu_count))


def test_thread_count_is_divided_among_occupied_slots(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_leakage.pipeline.workers.get_cpu_count", lambda: 8)
    first, second = (
        Engine(workers=WorkerCoordinator(tmp_path), device_request=DeviceRequest("cpu"))
        for _ in range(2)
    )
    with first.acquire_device() as request:
        assert request.thread_count == get_device_request().thread_count == 8
        with second.acquire_device() as request:
            assert request.thread_count == get_device_request().thread_count == 4


def test_nested_acquire_device_reuses_the_slot(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_leakage.pipeline.workers.get_cpu_count", lambda: 2)
    engine = Engine(workers=WorkerCoordinator(tmp_path), device_request=DeviceRequest("cpu"))
    with engine.acquire_device(), engine.acquire_device() as request:
        assert request.thread_count == 2


def test_callable_runs_under_the_engines_device_request():
    requests = set()

    def embed_images(images):
        requests.add(get_device_request())
        return toys.embed_colors(images)

    expected = DeviceRequest("cpu", "bfloat16")
    Engine(device_request=expected).embed(toys.generate_probe_set(), embed_images)
    assert requests == {expected}


@pytest.mark.parametrize("parameter_template", ["'{}'", "toys.{}"])
def test_workers_cache_each_indirect_parameter_separately(slow_project, parameter_template):
    slow_project.write_fixtures(
        """
        @pytest.fixture(scope="session")
        def leakage_embedder(request):
            model = request.param if callable(request.param) else getattr(toys, request.param)
            return lambda images: model(images)
        """
    )
    test_template = """
        @pytest.mark.parametrize("leakage_embedder", [{}], indirect=True)
        @pytest.mark.assert_leakage_below(auc=0.65)
        def test_{}(): pass
        """
    slow_project.write(
        "test_gate",
        "".join(
            test_template.format(parameter_template.format(name), name)
            for name in ("embed_colors", "embed_green_channel")
        ),
    )
    slow_project.run_subprocess("-n2")
    assert slow_project.verdicts == ["fail", "pass"]
