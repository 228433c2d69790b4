import ast
import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image, ImageEnhance

from pytest_leakage import LeakageError, ProbeSet

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = [f"pytest_leakage{suffix}" for suffix in ("", ".models", ".remedies", ".explain")]
IDENTITY_COUNT = 6
FAST_OPTIONS = ["--networks=lenet5", "--epochs=15", "--images=6", "--samples=64"]


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda module: import_module(f"examples.recognisers.{module}")


@pytest.fixture
def run_command(import_example):
    return lambda *arguments: import_example("__main__").main([*FAST_OPTIONS, *map(str, arguments)])


@pytest.fixture
def input_directory(tmp_path):
    """A directory of synthetic identities, each at ten brightness levels."""
    for identity, portrait in enumerate(ProbeSet.drawn_faces(IDENTITY_COUNT // 3).items):
        directory = tmp_path / "input" / f"person{identity}"
        directory.mkdir(parents=True)
        for index in range(10):
            ImageEnhance.Brightness(portrait).enhance(0.95 + index / 100).save(
                directory / f"{index}.bmp"
            )
    return tmp_path / "input"


def test_command_trains_explains_and_reuses_cached_results(
    run_command, import_example, input_directory, tmp_path, capsys
):
    # The twin has person0's pixels but fewer training images, so it is misclassified as person0.
    twin = input_directory / "twin"
    twin.mkdir()
    for index in range(3):
        with Image.open(input_directory / "person0" / f"{index}.bmp") as image:
            image.save(twin / f"{index}.png")
    output_directory = tmp_path / "out"
    run_command(input_directory, output_directory)

    results = json.loads((output_directory / "lenet5/results.json").read_text())
    assert len(results["validation_accuracy"]) == 15
    assert results["scores"] == pytest.approx(
        {"accuracy": 6 / 7, "precision": 5.5 / 7, "recall": 6 / 7, "f1": (5 + 2 / 3) / 7}
    )
    assert results["pictures"]["wrong"] == {"truth": "twin", "predicted": "person0"}
    assert results["pictures"]["right"]["truth"] == results["pictures"]["right"]["predicted"]
    for file_name in ("lenet5/right.png", "lenet5/wrong.png", "validation.png"):
        with Image.open(output_directory / file_name) as image:
            assert image.entropy() > 0
    assert import_example("summary").estimate_deletion_gain(results["deletion"]).low > 0
    reliance = results["reliance"]
    assert not reliance["failed"]
    summary = (output_directory / "summary.md").read_text()
    assert f"| LeNet-5 | {reliance['share']['estimate']:.2f} (" in summary
    assert f") | {reliance['chance']:.2f} | " in summary

    assert "explaining" in capsys.readouterr().out
    run_command(input_directory, output_directory)
    assert "explaining" not in capsys.readouterr().out
    assert (output_directory / "summary.md").read_text() == summary

    # Too few identities for a share, and a different epoch count.
    run_command(input_directory, output_directory, "--images=2", "--epochs=14", "--min-images=10")
    summary = (output_directory / "summary.md").read_text()
    assert "| LeNet-5 | cannot be trusted |" in summary
    assert "LeNet-5 failed `groups`" in summary
    assert "no wrong prediction" in summary
    assert not (output_directory / "lenet5/wrong.png").exists()
    results = json.loads((output_directory / "lenet5/results.json").read_text())
    assert len(results["validation_accuracy"]) == 14


def test_load_dataset_splits_each_identity_80_10_10_and_drops_duplicates(
    import_example, input_directory
):
    for index in range(10):
        shutil.copy(
            input_directory / f"person0/{index}.bmp", input_directory / f"person0/copy{index}.bmp"
        )
    dataset = import_example("dataset").load_dataset(input_directory, 3, seed=0)
    assert dataset.duplicate_count == 10
    for split, expected_count in ((dataset.train, 8), (dataset.validation, 1), (dataset.test, 1)):
        assert sorted(record.class_index for record in split) == sorted(
            [*range(IDENTITY_COUNT)] * expected_count
        )
    records = dataset.train + dataset.validation + dataset.test
    assert len({record.path.read_bytes() for record in records}) == len(records)
    assert import_example("dataset").load_dataset(input_directory, 3, seed=1).test != dataset.test


def test_deletion_gain_is_relative_to_the_random_auc(import_example):
    estimate_gain = import_example("summary").estimate_deletion_gain
    assert estimate_gain({"auc": [0.01, 0.02], "random_auc": [0.01, 0.02]}).estimate == 0
    assert estimate_gain({"auc": [0.2, 0.4], "random_auc": [0.8, 0.8]}).estimate == pytest.approx(
        0.625
    )


def test_command_exits_with_a_specific_error_for_invalid_input(
    run_command, input_directory, tmp_path
):
    def assert_exits(message, *arguments):
        with pytest.raises(SystemExit, match=message):
            run_command(*arguments)

    output_directory = tmp_path / "out"
    assert_exits("does not exist", tmp_path / "nowhere", output_directory)
    assert_exits(
        "2 identities with 11 or more", input_directory, output_directory, "--min-images=11"
    )
    assert_exits("--epochs must be", input_directory, output_directory, "--epochs=0")
    assert_exits("inside the input directory", input_directory, input_directory / "out")
    (tmp_path / "file").touch()
    assert_exits("cannot use the output directory", input_directory, tmp_path / "file")
    shutil.copy(input_directory / "person0/0.bmp", input_directory / "person1/stray.bmp")
    assert_exits("same image under two identities", input_directory, output_directory)
    (input_directory / "person1/stray.bmp").write_text("not an image")
    assert_exits(r"(?s)cannot be read.*stray\.bmp", input_directory, output_directory)


def test_split_is_stable_across_versions(import_example, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        for index in range(10):
            (tmp_path / name / f"{index}.pgm").write_text(f"P2 1 1 255 {index} # {name}")
    dataset = import_example("dataset").load_dataset(tmp_path, 3, seed=0)
    assert [record.path.stem for record in dataset.test + dataset.validation] == list("1366")


def test_image_modified_during_the_run_raises(import_example, input_directory):
    record = import_example("dataset").load_dataset(input_directory, 3, seed=0).test[0]
    Image.new("RGB", (8, 8)).save(record.path)
    with pytest.raises(LeakageError, match="changed during the run"):
        record.load_image()


def find_private_imports(source):
    """Return the imports from pytest_leakage that are neither public modules nor in `__all__`."""
    imports = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imports |= {f"{node.module}.{alias.name}" for alias in node.names}
    exports = {
        f"{module}.{name}" for module in PUBLIC_MODULES for name in import_module(module).__all__
    }
    package_imports = {name for name in imports if name.split(".")[0] == "pytest_leakage"}
    return package_imports - exports - set(PUBLIC_MODULES)


def test_examples_import_only_public_names():
    paths = list((ROOT / "examples").rglob("*.py"))
    assert paths
    for path in paths:
        assert not find_private_imports(path.read_text(encoding="utf-8")), path


@pytest.mark.parametrize(
    "source",
    [
        "import pytest_leakage.errors",
        "from pytest_leakage import errors",
        "from pytest_leakage.explain.lime import explain_image",
    ],
)
def test_find_private_imports_detects_private_modules(source):
    assert find_private_imports(source)
