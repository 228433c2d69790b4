import os
from pathlib import Path

import pytest
from hypothesis import settings
from inner_runs import DISABLED_PLUGIN_OPTIONS, keep_libraries_loaded
from sample_project import Project
from skips import UnexpectedSkipPlugin

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure(config):
    if os.environ.get("CI"):
        config.pluginmanager.register(UnexpectedSkipPlugin())


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GITHUB_STEP_SUMMARY", "FAIRFACE_DIR"):
            patch.delenv(name, raising=False)
        patch.setenv("PYTEST_ADDOPTS", DISABLED_PLUGIN_OPTIONS)
        keep_libraries_loaded(patch, tmp_path_factory.getbasetemp())
        yield


@pytest.fixture
def pytester(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", DISABLED_PLUGIN_OPTIONS)  # pytester has just removed it
    return pytester


@pytest.fixture(scope="session")
def face_data():
    """A directory that holds fairface/ and att_faces/, each with a labels.csv."""
    directory = os.environ.get("LEAKAGE_TEST_DATA")
    if not directory:
        pytest.skip("set LEAKAGE_TEST_DATA to a directory with real faces")
    return Path(directory).resolve()


@pytest.fixture
def project(pytester):
    return Project(pytester)
