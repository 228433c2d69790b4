"""Small projects on synthetic vectors, which generate the reports under test."""

import json
from dataclasses import dataclass
from pathlib import Path

STORED_RESULTS_PATH = Path(__file__).with_name("results_format_1.json")
INJECTION_STRINGS = (
    "<script>document.title='hacked'</script>",
    '"><img src=x onerror=console.error(1)>',
    "a|b",
    "=1+1",
    "`tick`` @octocat #12",
    "[link](https://example.invalid) www.example.invalid",
    "two\n\n# lines\x1b[31m\u202e",
    "items",
    "W" * 90,
)

CONFTEST = f"""
import os

import numpy as np
import pytest
from pytest_leakage import Embeddings
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.results import ModelInfo, PipelineCheck, Source

INJECTION_STRINGS = {INJECTION_STRINGS!r}
GROUPS = ("Amber", "Birch", "Cedar")
SOURCE = Source("random numbers", "Made for these tests.", True, ("equal groups",))


def create_embeddings(
    shift, group_size=220, groups=GROUPS, attribute="race", model=None, rejected_count=None,
    **provenance,
):
    codes = np.repeat(np.arange(len(groups)), group_size)
    vectors = np.random.default_rng(1).normal(size=(len(codes), 4))
    vectors[:, 0] += shift * (codes == 1)
    vectors[:, 1] += shift / 2 * (codes == 0)
    kept = None if rejected_count is None else np.arange(len(codes)) >= rejected_count
    if model:
        provenance["embedder"] = ModelInfo(model, "f00d", {{"pooling": "cls"}}, "cpu", "float32")
    return Embeddings(
        vectors if kept is None else vectors[kept],
        {{attribute: [groups[code] for code in codes]}},
        kept=kept,
        provenance=Provenance(**{{"source": SOURCE}} | provenance),
    )


def create_injected_embeddings():
    name = INJECTION_STRINGS[0] + INJECTION_STRINGS[4]
    source = Source(INJECTION_STRINGS[1], INJECTION_STRINGS[5], notes=INJECTION_STRINGS)
    shift = 3 * float(os.environ["DRIFT"])
    return create_embeddings(
        shift, 35, INJECTION_STRINGS, "<b>a|b</b>", name, rejected_count=1, source=source
    )


def create_centered_embeddings():
    embeddings = create_embeddings(0, 40, GROUPS[:2])
    halves = np.split(embeddings.vectors, 2)
    return Embeddings(np.vstack([half - half.mean(axis=0) for half in halves]), embeddings.labels)


def create_named_embeddings():
    embeddings = create_embeddings(3, 40)
    names = [f"secret-person-{{row}}" for row in range(len(embeddings))]
    provenance = Provenance(item_keys=tuple(f"{{name}}.jpg" for name in names))
    return Embeddings(embeddings.vectors + 7654, embeddings.labels, names, provenance=provenance)


DATA = {{
    "clean": lambda: create_embeddings(0, model="clean-net", rejected_count=0),
    "leaky": lambda: create_embeddings(
        3, model="leaky-net", rejected_count=60, detector=ModelInfo("finder")
    ),
    "drifting": lambda: create_embeddings(float(os.environ["DRIFT"]), 60, model="drift-net"),
    "small": lambda: create_embeddings(0, 20, attribute="gender"),
    "small_leaky": lambda: create_embeddings(4, 20, attribute="gender"),
    "broken": lambda: create_embeddings(np.nan, 20, model="broken-net"),
    "nonrepeatable": lambda: create_embeddings(
        0, 20, model="noisy-net", rejected_count=0,
        checks=(PipelineCheck("repeatable", "failed", "noise"),),
    ),
    "one_group": lambda: create_embeddings(0, 20, GROUPS[:1], rejected_count=0),
    "unlabelled": lambda: create_embeddings(0, 20, (None, None)),
    "none_kept": lambda: create_embeddings(0, 20, rejected_count=60),
    "erased": create_centered_embeddings,
    "injection": create_injected_embeddings,
    "secret": create_named_embeddings,
}}


@pytest.fixture
def leakage_embeddings(request):
    return DATA[request.param]()
"""

_PREAMBLE = """
import pytest

def mark_gate(data, **limits):
    parametrize = pytest.mark.parametrize("leakage_embeddings", [data], indirect=True)
    return lambda test: parametrize(pytest.mark.assert_leakage_below(**limits)(test))
"""
PROJECTS = {
    "passing": """
@mark_gate("clean", auc=0.7, min_keep_rate=0.9)
def test_auc_below_limit(): pass
""",
    "mixed": """
@mark_gate("clean", auc=0.7)
def test_auc_below_limit(): pass

@mark_gate("leaky", auc=0.60004, group_auc=0.7)
def test_race(): pass

@mark_gate("leaky", keep_rate_gap=0.05)
def test_keep_rate_gap(): pass

@mark_gate("leaky", auc=0.6, attackers=("linear",))
def test_linear_attacker(): pass

@mark_gate("drifting", auc_increase=0.01)
def test_auc_increase(): pass

@mark_gate("small", auc=0.9)
def test_small_sample(): pass

@pytest.mark.xfail
@mark_gate("small_leaky", auc=0.6)
def test_expected_failure(): pass

@mark_gate("broken", auc=0.6)
def test_nan_vectors(): pass

@mark_gate("missing", auc=0.6)
def test_fixture_error(): pass

@mark_gate("nonrepeatable", min_keep_rate=0.5, waive="repeatable")
def test_waived_check(): pass

@pytest.mark.skip
@mark_gate("clean", auc=0.7)
def test_skipped_gate(): pass
""",
    "tolerated": """
@mark_gate("small", auc=0.9)
def test_small_sample(): pass

@pytest.mark.xfail
@mark_gate("small_leaky", auc=0.6)
def test_expected_failure(): pass
""",
    "degenerate": """
@mark_gate("one_group", auc=0.6, keep_rate_gap=0.1)
def test_one_group(): pass

@mark_gate("unlabelled", auc=0.6)
def test_no_labels(): pass

@mark_gate("none_kept", auc=0.6, min_keep_rate=0.5)
def test_none_kept(): pass

@mark_gate("erased", auc=0.6)
def test_zero_group_means(): pass

@mark_gate("small_leaky", auc_increase=0)
def test_no_baseline(): pass
""",
    "nothing": """
@pytest.mark.skip
@mark_gate("clean", auc=0.7)
def test_skipped_gate(): pass
""",
    "injection": """
@mark_gate("injection", group_auc=0.6, auc_increase=0.01, keep_rate_gap=0.01)
def test_injected_names(): pass
""",
    "secret": """
@mark_gate("secret", auc=0.6)
def test_identity_privacy(): pass
""",
    "parity": "from report_parity_gates import *",
}
_BASELINE_TESTS = {"mixed": "test_auc_increase", "injection": "test_injected_names"}
_OPTIONS = {"tolerated": ["--leakage-inconclusive=warn"], "parity": ["--leakage-explain-faces"]}


@dataclass(frozen=True)
class Report:
    directory: Path
    terminal: str = ""

    def read_file(self, name):
        return (self.directory / name).read_text(encoding="utf-8")

    @property
    def results(self):
        return json.loads(self.read_file("results.json"))

    def get_check(self, test, metric):
        (gate,) = [gate for gate in self.results["gates"] if f"::{test}[" in gate["test"] + "["]
        return next(check for check in gate["checks"] if check["metric"] == metric)

    def select_tests(self, *tests):
        """Return the results restricted to `tests`."""
        results = self.results

        def filter_entries(entries):
            return [entry for entry in entries if entry["test"].partition("::")[2] in tests]

        gates = filter_entries(results["gates"])
        keys = [check["measurement"] for gate in gates for check in gate["checks"]]
        return results | {
            "gates": gates,
            "notices": [],
            "remedies": filter_entries(results["remedies"]),
            "measurements": {key: results["measurements"][key] for key in keys},
        }


def run_named_project(name, pytester, monkeypatch, directory):
    pytester.makeini("[pytest]")
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(test_gates=_PREAMBLE + PROJECTS[name])
    if name in _BASELINE_TESTS:
        monkeypatch.setenv("DRIFT", "0.5")
        pytester.runpytest("--leakage-update-baseline", "-k", _BASELINE_TESTS[name])
    monkeypatch.setenv("DRIFT", "2")
    result = pytester.runpytest(f"--leakage-report={directory}", *_OPTIONS.get(name, ()))
    return Report(directory, result.stdout.str())


def load_stored_results():
    return json.loads(STORED_RESULTS_PATH.read_text(encoding="utf-8"))


def create_large_results(gate_count, group_count):
    """Return copies of the stored failure, since measuring as many would take minutes."""
    results = load_stored_results()
    gate = next(gate for gate in results["gates"] if "test_race" in gate["test"])
    check = gate["checks"][0]
    names = [f"Group number {number}" for number in range(group_count)]

    def expand_groups(value):
        if not isinstance(value, dict):
            return value
        if "Birch" in value:
            return dict.fromkeys(names, expand_groups(value["Birch"]))
        return {key: expand_groups(child) for key, child in value.items()}

    measurement = expand_groups(results["measurements"][check["measurement"]])
    keys = [f"model-{number}" for number in range(gate_count)]
    return results | {
        "gates": [
            gate | {"test": f"test_gate[{key}]", "checks": [check | {"measurement": key}]}
            for key in keys
        ],
        "measurements": {key: measurement | {"embeddings": key} for key in keys},
    }
