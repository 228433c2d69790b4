"""Evaluate gates and run the pipeline without a pytest run."""

from pytest_leakage.config.request import Defaults, parse_request
from pytest_leakage.config.specs import LEAKAGE
from pytest_leakage.gates.evaluator import GateContext
from pytest_leakage.gates.recorder import GateRecorder
from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.pipeline.cache import Cache
from pytest_leakage.pipeline.engine import Engine
from pytest_leakage.pipeline.workers import WorkerCoordinator


def evaluate_gate(data, spec=LEAKAGE, **marker):
    """Return the result of the first limit."""
    request = parse_request(spec, (), marker, Defaults())
    return GateRecorder("test", GateContext()).evaluate_request(request, data)[0]


class RecordingObserver:
    def __init__(self):
        self.messages = []
        self.add_report_notice = self.add_terminal_message = self.messages.append

    def report_progress(self, task, done, total):
        assert 0 <= done <= total


def create_engine(store=None, observer=None, **device_options):
    observer = observer or RecordingObserver()
    return Engine(
        Cache(store, None, observer.add_report_notice),
        WorkerCoordinator(None),
        DeviceRequest(**device_options),
        observer,
    )


def get_check_statuses(embeddings):
    return {check.name: check.status for check in embeddings.provenance.checks}


def get_failed_checks(embeddings):
    return {name for name, status in get_check_statuses(embeddings).items() if status == "failed"}
