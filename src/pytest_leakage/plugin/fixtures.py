"""The default fixtures. Each reads the settings, and a conftest.py may override any of them."""

from typing import TYPE_CHECKING, Any

import pytest

from pytest_leakage.errors import UsageError
from pytest_leakage.plugin.calls import list_called_gates
from pytest_leakage.plugin.markers import PAIR_FIXTURE, list_spec_fixtures
from pytest_leakage.plugin.state import STATE

if TYPE_CHECKING:
    from collections.abc import Callable

    from pytest_leakage.config.request import GateRequest
    from pytest_leakage.data.embeddings import Embeddings
    from pytest_leakage.data.pair_scores import PairScores
    from pytest_leakage.data.predictions import Predictions
    from pytest_leakage.data.probe_set import ProbeSet

EXAMPLE_VALUES = {
    "probe_set": "faces/labels.csv",
    "embedder": "hf:google/vit-base-patch16-224-in21k",
    "predictions": "predictions.csv",
    "classifier": "mypackage.model:classify",
}


@pytest.fixture(scope="session")
def leakage_probe_set(pytestconfig: pytest.Config) -> ProbeSet | None:
    """The labelled items that gates run the model on. By default, the setting leakage_probe_set."""
    state = pytestconfig.stash[STATE]
    if state.read_source_setting("probe_set"):
        return state.session.probe_set.default
    if not state.settings.get_text("embeddings"):
        raise _create_missing_error("probe_set")
    return None


@pytest.fixture(scope="session")
def leakage_detector(pytestconfig: pytest.Config) -> Any:
    """Images in, a Face or None each out. By default, the setting leakage_detector, else none."""
    return _load_model(pytestconfig, "detector")


@pytest.fixture(scope="session")
def leakage_embedder(pytestconfig: pytest.Config) -> Any:
    """Images or texts in, a vector each out. By default, the setting leakage_embedder."""
    settings = pytestconfig.stash[STATE].settings
    if settings.get_text("embedder") and settings.get_text("embeddings"):
        raise UsageError("leakage_embedder and leakage_embeddings are both set. Keep one.")
    if not settings.get_text("embedder") and not settings.get_text("embeddings"):
        raise _create_missing_error("embedder")
    return _load_model(pytestconfig, "embedder")


@pytest.fixture(scope="session")
def leakage_embed(pytestconfig: pytest.Config) -> Callable[..., Embeddings]:
    """A function (probe_set, embedder, detector=None) that embeds each combination once."""
    return pytestconfig.stash[STATE].session.embed


@pytest.fixture
def leakage_embeddings(
    request: pytest.FixtureRequest,
    leakage_probe_set: ProbeSet | None,
    leakage_detector: Any,
    leakage_embedder: Any,
    leakage_embed: Callable[..., Embeddings],
) -> Embeddings:
    """What the gates evaluate: the probe set run through the models, or the stored vectors."""
    state = request.config.stash[STATE]
    if leakage_embedder is None and state.read_source_setting("embeddings"):
        return state.session.load_embeddings()
    if (probe_set := leakage_probe_set) is None:
        raise _create_missing_error("probe_set")
    requests = state.parse_markers(request.node)
    requests = [
        gate_request
        for gate_request in requests
        if PAIR_FIXTURE not in list_spec_fixtures(gate_request.spec, request.node)
        or request.getfixturevalue(PAIR_FIXTURE) is None
    ]
    embedding_requests = [r for r in requests if request.fixturename in r.spec.fixtures]
    is_configured = "probe_set" in state.used_sources and state.settings.get_text("probe_set")
    if is_configured and probe_set is (configured := state.session.probe_set).default:
        for gate_request in requests:
            configured.validate_attribute(gate_request.attribute)
        specs = [*(r.spec for r in requests), *list_called_gates(request.node)]
        probe_set = configured.sample_for_gates(
            [spec for spec in specs if request.fixturename in spec.fixtures]
        )
    if hasattr(probe_set, "labels"):
        _validate_labels(probe_set, embedding_requests)

    def embed_items(items: ProbeSet) -> Embeddings:
        return leakage_embed(items, leakage_embedder, leakage_detector)

    if "fail_fast" in state.settings.flags and _can_stop_early(request, requests):
        from pytest_leakage.gates.early_stopping import embed_until_failure

        settings = state.session.context.settings
        if (sample := embed_until_failure(probe_set, embed_items, requests, settings)) is not None:
            return sample
    return embed_items(probe_set)


@pytest.fixture(scope="session")
def leakage_predictions(pytestconfig: pytest.Config) -> Predictions:
    """What assert_accuracy_parity evaluates. By default, the table in the setting of this name."""
    from pytest_leakage.data.predictions import Predictions

    state = pytestconfig.stash[STATE]
    if not state.read_source_setting("predictions"):
        raise _create_missing_error("predictions")
    return Predictions.from_table(state.settings.get_path("predictions"))


@pytest.fixture(scope="session")
def leakage_pair_scores(pytestconfig: pytest.Config) -> PairScores | None:
    """What assert_verification_parity evaluates, if not None. By default, the setting's table."""
    from pytest_leakage.data.pair_scores import PairScores

    state = pytestconfig.stash[STATE]
    if not state.read_source_setting("pair_scores"):
        return None
    labels = state.settings.get_optional_path("pair_labels")
    score = state.settings.get_text("pair_score_column") or None
    return PairScores.from_table(state.settings.get_path("pair_scores"), score=score, labels=labels)


@pytest.fixture(scope="session")
def leakage_classifier(pytestconfig: pytest.Config) -> Any:
    """Whole images in, a row of class scores each out. By default, the setting of this name."""
    if not pytestconfig.stash[STATE].settings.get_text("classifier"):
        raise _create_missing_error("classifier")
    return _load_model(pytestconfig, "classifier")


def _validate_labels(probe_set: ProbeSet, requests: list[GateRequest]) -> None:
    """Raise the gates' usage errors before any model loads."""
    from pytest_leakage.config.request import require_identity, validate_threshold
    from pytest_leakage.data.labels import resolve_attribute
    from pytest_leakage.data.roles import read_roles

    for request in requests:
        resolve_attribute(probe_set.labels, request.attribute)
        require_identity(request.spec, probe_set.identity is not None)
        validate_threshold(request)
        if request.spec.uses_comparator:
            read_roles(probe_set.labels)


def _can_stop_early(fixture_request: pytest.FixtureRequest, requests: list[GateRequest]) -> bool:
    # A user's fixture of the same name may transform the vectors afterwards. And under xfail, an
    # early failure would excuse whatever is invalid in the remaining items.
    node, manager = fixture_request.node, fixture_request.session._fixturemanager
    return (
        {request.spec.can_stop_early for request in requests} == {True}
        and len(manager.getfixturedefs("leakage_embeddings", node) or ()) == 1
        and not node.get_closest_marker("xfail")
    )


def _load_model(config: pytest.Config, role: str) -> Any:
    from pytest_leakage.resolvers import resolve_model

    state = config.stash[STATE]
    if not (text := state.read_source_setting(role)):
        return None
    prefix, _, name = text.partition(":")
    model = config.hook.pytest_leakage_model(prefix=prefix, name=name, config=config)
    return resolve_model(state.settings, role) if model is None else model


def _create_missing_error(name: str) -> UsageError:
    message = (
        f"the gate has no {name.replace('_', ' ')}. Set leakage_{name} = {EXAMPLE_VALUES[name]} in "
        f"the config file, or define a fixture leakage_{name} in conftest.py."
    )
    if name in ("probe_set", "embedder"):
        message += " If you already have vectors, set or define leakage_embeddings instead."
    return UsageError(message)
