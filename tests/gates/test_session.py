"""Sessions and gate contexts outside a pytest run."""

from types import SimpleNamespace

import toys
from msgspec import UNSET

from pytest_leakage import embed
from pytest_leakage.config.request import Defaults, parse_request
from pytest_leakage.config.specs import LEAKAGE
from pytest_leakage.gates import evaluator
from pytest_leakage.gates.recorder import GateRecorder
from pytest_leakage.models.devices import DeviceRequest, get_device_request, use_device


def test_embed_inherits_the_active_gpu_index_and_thread_count():
    expected, requests = DeviceRequest("cpu", default_gpu_index=1, thread_count=1), set()

    def embed_and_record(images):
        requests.add(get_device_request())
        return toys.embed_colors(images)

    with use_device(expected):
        embed(toys.generate_probe_set(5), embed_and_record)
    assert requests == {expected}


def test_measuring_seconds_excludes_the_explanation(monkeypatch):
    times = [0.0]
    monkeypatch.setattr(evaluator, "perf_counter", lambda: times[-1])

    def explain_attacker(*arguments):
        times.append(60.0)
        return UNSET

    context = evaluator.GateContext(explainer=SimpleNamespace(explain_attacker=explain_attacker))
    recorder = GateRecorder("test", context)
    request = parse_request(LEAKAGE, (), {"auc": 0.6, "attackers": "linear"}, Defaults())
    recorder.evaluate_request(request, toys.generate_embeddings(shift=2, per_group=50))
    (measurement,) = recorder.record.measurements.values()
    assert times == [0, 60]
    assert measurement.timings.measuring_seconds == 0
