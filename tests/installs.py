"""Install the last commit as a user would. Run by `tox -e install`: it downloads gigabytes."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GATE_SOURCE = """
import pytest

@pytest.mark.assert_leakage_below(auc=0.65)
def test_gate(): ...
"""
USER_MODEL_SOURCE = """
import numpy as np

def embed(images):
    return [np.ravel(image.resize((4, 4))) for image in images]

def classify(images):
    return [(probability, 1 - probability) for probability in np.mean(embed(images), axis=1) / 255]
"""
SCRIPT_PRELUDE = """
import numpy as np, user_model
from pytest_leakage import *
from pytest_leakage import explain, models, remedies

faces = ProbeSet.drawn_faces(per_group=20)
data = Embeddings(np.array(user_model.embed(faces.items)), faces.labels)
"""
OPTIONAL_FEATURES = [
    ("faces", "--leakage-embedder=hf:microsoft/resnet-18"),
    ("faces", "--leakage-embedder=facenet"),
    ("faces", "--leakage-detector=mtcnn"),
    ("arcface", "--leakage-embedder=arcface"),
    ("arcface", "--leakage-detector=scrfd"),
    ("onnx", "--leakage-embedder=onnx:model.onnx"),
    ("yunet", "--leakage-detector=yunet:model.onnx"),
    ("umap", "--leakage-map=umap"),
    ("explain", "--leakage-explain"),
    ("explain", "explain.explain_image(faces.items[0], user_model.classify)"),
    ("remedies", "remedies.fit_projection(data)"),
    ("remedies", "remedies.fit_head(data, 'skin_tone')"),
]
ILL_TYPED_SOURCE = """
from pytest_leakage import Embeddings, measure_leakage
from pytest_leakage.models import MTCNN

MTCNN(min_face_size="20")
wrong: str = measure_leakage(Embeddings([[0.0]], {"race": ["a"]}), "race").auc.estimate
"""


def run_command(*command, check=True):
    return subprocess.run(command, check=check, stdout=subprocess.PIPE, text=True).stdout


def run_uv(*arguments):
    run_command(sys.executable, "-m", "uv", "--quiet", *arguments)


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A built clone of the repository, with untracked files that must not be packaged."""
    directory = tmp_path_factory.mktemp("clone")
    run_command("git", "clone", "--quiet", ROOT, directory)
    for untracked in ("faces/1.jpg", "weights.pt", "src/pytest_leakage/.leakage_cache/vectors"):
        (directory / untracked).parent.mkdir(exist_ok=True)
        (directory / untracked).touch()
    run_uv("build", "--sdist", "--wheel", directory)
    return directory


@pytest.fixture(scope="session")
def urls(clone):
    (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{clone.as_uri()}"}


@pytest.fixture
def install_package(urls, tmp_path, monkeypatch):
    """A function that installs into a new project's virtualenv and returns its interpreter."""
    monkeypatch.chdir(tmp_path)
    Path("test_gate.py").write_text(GATE_SOURCE)
    Path("user_model.py").write_text(USER_MODEL_SOURCE)
    Path("pytest.ini").write_text(
        "[pytest]\nrequired_plugins = pytest-leakage\n"
        "leakage_probe_set = drawn_faces\nleakage_per_group = 20\n"
        "leakage_embedder = user_model:embed\n"
    )
    python = tmp_path / ".venv" / ("Scripts" if os.name == "nt" else "bin") / "python"

    def install_package(distribution, extras="", *packages):
        run_uv("venv", "--python", sys.executable)
        requirement = f"pytest-leakage{extras} @ {urls[distribution]}"
        run_uv("pip", "install", "--python", python, requirement, *packages)
        run_uv("pip", "check", "--python", python)
        return python

    yield install_package
    shutil.rmtree(".venv", ignore_errors=True)


def test_distributions_contain_only_the_package_and_metadata(clone):
    package = set(run_command("git", "-C", clone, "ls-files", "src").split())
    assert "src/pytest_leakage/py.typed" in package
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        assert {f"src/{name}" for name in wheel.namelist() if ".dist-info/" not in name} == package
    with tarfile.open(next(clone.glob("dist/*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    metadata = {".gitignore", "CHANGELOG.md", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    assert names == package | metadata


@pytest.mark.parametrize("extras", ["", "[all]"], ids=["bare", "all"])
@pytest.mark.parametrize("distribution", ["wheel", "sdist", "git"])
def test_installed_plugin_runs_a_gate_and_writes_reports(install_package, distribution, extras):
    models = ["--leakage-detector=mtcnn", "--leakage-embedder=hf:microsoft/resnet-18"]
    python = install_package(distribution, extras)
    output = run_command(python, "-m", "pytest", *(models if extras else []), check=False)
    assert "skin_tone is recoverable" in output, output
    assert json.loads(Path("leakage-report/results.json").read_bytes())["verdict"] == "fail"
    for page in ("index.html", "summary.md"):
        assert "recoverable" in Path("leakage-report", page).read_text(encoding="utf-8")


def test_optional_features_name_their_missing_extra(install_package):
    python = install_package("wheel")
    for extra, feature in OPTIONAL_FEATURES:
        if feature.startswith("--"):
            output = run_command(python, "-m", "pytest", feature, check=False)
        else:
            script = f"{SCRIPT_PRELUDE}try: {feature}\nexcept LeakageError as error: print(error)"
            output = run_command(python, "-c", script)
        assert f"pytest-leakage[{extra}]" in output, output
        assert "ModuleNotFoundError" not in output, output


def test_mypy_resolves_the_types_of_public_names(install_package):
    python = install_package("wheel", "", "mypy")
    lines = []
    for suffix in ("", ".models", ".remedies", ".explain"):
        module = f"pytest_leakage{suffix}"
        names = run_command(python, "-c", f"import {module}; print(*{module}.__all__)").split()
        lines += [f"import {module}", *(f"reveal_type({module}.{name})" for name in names)]
    Path("user.py").write_text("\n".join([ILL_TYPED_SOURCE, *lines]))
    output = run_command(python, "-m", "mypy", "--strict", "user.py", check=False)
    errors = [line.split()[-1] for line in output.splitlines() if ": error: " in line]
    assert errors == ["[arg-type]", "[assignment]"], output
    assert output.count("Revealed type is") == len(lines) - 4
    assert 'Revealed type is "Any"' not in output, output
