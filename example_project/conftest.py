import front_desk
import pytest

from pytest_leakage import ProbeSet
from pytest_leakage.models import MTCNN, HuggingFace


def pytest_addoption(parser):
    parser.addoption("--fairface", action="store_true", help="test ViT on 7,000 FairFace images")


@pytest.fixture(scope="session")
def leakage_probe_set(pytestconfig):
    # One attribute each, so the markers need not name it.
    if pytestconfig.option.fairface:
        return select_race_label(ProbeSet.fairface().balanced("race", per_group=1000))
    return ProbeSet.drawn_faces()


@pytest.fixture(scope="session")
def training_faces(pytestconfig):
    """Disjoint from the probe set: a remedy fitted on probe images makes the gate invalid."""
    if pytestconfig.option.fairface:
        return select_race_label(ProbeSet.fairface("train").balanced("race", per_group=300))
    return ProbeSet.drawn_faces(per_group=200, seed=1)


def select_race_label(faces):
    return ProbeSet(faces.items, {"race": faces.labels["race"]}, source=faces.source)


@pytest.fixture(scope="session")
def leakage_detector():
    return MTCNN()


@pytest.fixture(scope="session")
def leakage_embedder(pytestconfig):
    vit = "google/vit-base-patch16-224-in21k"
    return HuggingFace(vit if pytestconfig.option.fairface else front_desk.MODEL)
