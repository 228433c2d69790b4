"""Run each recipe of docs/recipes.md verbatim in an empty directory, and check its verdict."""

import csv
import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pytest
import toys
from PIL import Image

from pytest_leakage import ProbeSet

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
MAX_RECIPE_LINES = 15
MAX_EMBEDDER_LINES = 10
PACK_TITLE = "A whole insightface pack"


def parse_files(title):
    return dict(re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", SECTIONS[title], re.M | re.S))


def parse_commands(title):
    return re.search(r"^```sh\n(.*?)^```", SECTIONS[title], re.M | re.S)[1].splitlines()


class RecipeProject:
    """A pytester directory that contains only one recipe's files."""

    def __init__(self, pytester, title):
        self.pytester = pytester
        for name, text in parse_files(title).items():
            Path(name).write_text(text)

    def run_command(self, command="pytest"):
        program, *arguments = shlex.split(command)
        if program == "python":
            return runpy.run_path(*arguments)
        result = self.pytester.runpytest(*arguments)
        assert Path("leakage-report/index.html").exists()
        self.results = json.loads(Path("leakage-report/results.json").read_bytes())
        self.verdicts = [gate["verdict"] for gate in self.results["gates"]]
        self.checks = [check for gate in self.results["gates"] for check in gate["checks"]]
        assert result.ret == (set(self.verdicts) != {"pass"})
        return result

    @property
    def embedded_count(self):
        """The number of cache misses in the last run."""
        measurement = self.results["measurements"][self.checks[0]["measurement"]]
        return measurement["timings"]["items_embedded"]


def replace_in_file(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def test_recipes_are_within_the_line_limit():
    assert len(SECTIONS) == 8
    for title in SECTIONS:
        sources = [text for name, text in parse_files(title).items() if name != "model.py"]
        line_count = sum(bool(line) for text in sources for line in text.splitlines())
        assert 0 < line_count <= (MAX_EMBEDDER_LINES if len(sources) == 1 else MAX_RECIPE_LINES)


def test_hub_model_recipe_detects_leakage(pytester):
    pytest.importorskip("transformers")
    pytest.importorskip("facenet_pytorch")
    project = RecipeProject(pytester, "A hub model and a directory of photos")
    faces = ProbeSet.drawn_faces(per_group=10)
    for index, (image, tone) in enumerate(zip(faces.items, faces.labels["skin_tone"], strict=True)):
        Path("photos", tone).mkdir(parents=True, exist_ok=True)
        image.save(f"photos/{tone}/{index}.jpg")
    result = project.run_command()
    assert [
        (check["metric"], check["attribute"], check["verdict"]) for check in project.checks
    ] == [
        ("auc", "race", "fail"),
        ("keep_rate_gap", "race", "inconclusive"),
    ]
    result.stdout.fnmatch_lines(["race is recoverable from the embeddings of *resnet-18"])


def write_squares_project(pytester):
    """Return the pack's recipe, with 40 images of a red square and 2 without, in two groups."""
    onnx_models = pytest.importorskip("onnx_models")
    project = RecipeProject(pytester, PACK_TITLE)
    pack = Path.home() / ".insightface/models/buffalo_l"  # pytester's temporary home
    onnx_models.save_scrfd(pack / "detector.onnx", side=128)
    onnx_models.save_pooling_embedder(pack / "recognizer.onnx")
    Path("faces").mkdir()
    rows = ["file,race"]
    for index in range(42):
        image = toys.generate_image(index).resize((128, 128)).point(lambda value: value // 4)
        if index >= 2:
            image.paste((255, 0, 200 * (index % 2)), (48, 48, 80, 80))
        image.save(f"faces/{index}.png")
        rows.append(f"{index}.png,{'ab'[index % 2]}")
    Path("faces/labels.csv").write_text("\n".join(rows))
    return project


def run_embedder_recipe(project, title):
    Path("embedder.py").write_text(parse_files(title)["embedder.py"])
    project.run_command("pytest --leakage-detector=none --leakage-embedder=embedder:embed")
    return project.checks


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pack_settings_and_face_analysis_recipe_give_the_same_metrics(pytester):
    pytest.importorskip("insightface")
    project = write_squares_project(pytester)
    project.run_command()
    assert (project.verdicts, project.embedded_count) == (["fail"], 40)
    expected = [(check["estimate"], check["verdict"]) for check in project.checks]
    checks = run_embedder_recipe(project, "A FaceAnalysis function")
    assert [(check["estimate"], check["verdict"]) for check in checks] == expected


class FakeRectangle:
    def area(self):
        return 32 * 32


def test_dlib_recipe_rejects_images_without_a_face(pytester, monkeypatch):
    """dlib has no wheel of its own, so a fake has its interface. The next test runs dlib itself."""
    network = SimpleNamespace(compute_face_descriptor=lambda pixels, _: pixels[44:52, 64].ravel())
    dlib = SimpleNamespace(
        rectangle=FakeRectangle,
        get_frontal_face_detector=lambda: lambda x, _: [FakeRectangle()] * int(np.max(x) > 200),
        shape_predictor=lambda path: lambda pixels, box: box,
        face_recognition_model_v1=lambda path: network,
    )
    monkeypatch.setitem(sys.modules, "dlib", dlib)
    project = write_squares_project(pytester)
    Path("models").mkdir()
    Path("models/weights.dat").touch()
    checks = run_embedder_recipe(project, "A dlib function")
    assert [check["verdict"] for check in checks] == ["fail", "inconclusive"]
    groups = project.results["measurements"][checks[0]["measurement"]]["groups"]
    assert [(group["tried"], group["kept"]) for group in groups.values()] == [(21, 20)] * 2


def test_dlib_recipe_separates_real_identities(pytester, face_data):
    if not (directory := os.environ.get("LEAKAGE_TEST_MODELS")):
        pytest.skip("set LEAKAGE_TEST_MODELS to a directory with trained models")
    pytest.importorskip("dlib")
    RecipeProject(pytester, "A dlib function")
    Path("models").symlink_to(directory)
    people = [sorted((face_data / f"att_faces/s{number}").iterdir())[:2] for number in (1, 2)]
    images = [Image.open(path).convert("RGB") for paths in people for path in paths]
    *vectors, blank = runpy.run_path("embedder.py")["embed"]([*images, Image.new("RGB", (99, 99))])
    assert blank is None
    distances = np.linalg.norm(np.array(vectors)[:, None] - vectors, axis=2)
    assert max(distances[0, 1], distances[2, 3]) < distances[:2, 2:].min()


def test_torch_module_recipe_reuses_the_cache_across_checkouts(pytester, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torchvision")
    project = RecipeProject(pytester, "Your own torch module")
    toys.write_faces("faces")

    def save_weights(seed):
        torch.manual_seed(seed)
        torch.save(runpy.run_path("model.py")["build"]().state_dict(), "weights.pt")

    save_weights(0)
    project.run_command()
    assert (project.verdicts, project.embedded_count) == (["fail"], 40)
    first_checks = project.checks

    monkeypatch.chdir(shutil.copytree(".", tmp_path / "checkout", copy_function=shutil.copy))
    project.run_command()
    assert (project.checks, project.embedded_count) == (first_checks, 0)

    save_weights(1)
    project.run_command()
    assert project.embedded_count == 40

    replace_in_file("model.py", "Normalize(0.5, 0.5)", "Normalize(0, 255)")
    project.run_command().stdout.fnmatch_lines(["*input_range*"])
    assert project.verdicts == ["invalid"]


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (2, "fail")])
def test_database_recipe_joins_spreadsheet_labels(pytester, shift, verdict):
    title = "Vectors from a database and labels in a spreadsheet"
    project = RecipeProject(pytester, title)
    vectors, groups = toys.generate_vectors(shift=shift)
    with closing(sqlite3.connect("faces.db")) as database, database:
        database.execute("CREATE TABLE faces (user_id INTEGER, embedding TEXT)")
        rows = enumerate(map(json.dumps, vectors.tolist()))
        database.executemany("INSERT INTO faces VALUES (?, ?)", rows)
    workbook = openpyxl.Workbook()
    survey_rows = [(user, "ab"[groups[user]]) for user in sorted(range(len(groups)), key=str)]
    for row in [("Customer survey",), ("User ID", "Ethnicity"), *survey_rows]:
        workbook.active.append(row)
    workbook.save("survey.xlsx")
    for command in parse_commands(title):
        project.run_command(command)
    assert project.verdicts == [verdict]


def test_baseline_recipe_blocks_after_a_model_change(pytester):
    pytest.importorskip("transformers")
    pytest.importorskip("timm")
    title = "Choosing a model and blocking merges"
    project = RecipeProject(pytester, title)
    toys.write_faces("faces", tint=40)
    compare_command, baseline_command = parse_commands(title)

    project.run_command(compare_command)
    assert len({check["estimate"] for check in project.checks}) == 2
    assert "invalid" not in project.verdicts
    expected_auc = project.checks[0]["estimate"]

    project.run_command(baseline_command)
    (entry,) = json.loads(Path("leakage-baseline.json").read_bytes())["entries"]
    assert entry["metrics"]["auc"]["overall"]["estimate"] == pytest.approx(expected_auc, abs=1e-6)
    project.run_command()
    assert (project.verdicts, project.embedded_count) == (["pass"], 0)

    replace_in_file("pytest.ini", "hf:microsoft/resnet-18", "toys:embed_green_channel")
    project.run_command().stdout.fnmatch_lines(["*AUC collapsed*", "*changed: the model was *"])
    assert project.verdicts == ["inconclusive"]


def test_text_model_recipe_detects_leakage_and_reuses_the_cache(pytester):
    pytest.importorskip("sentence_transformers")
    project = RecipeProject(pytester, "A text model")
    jobs, cities = ("nurse", "pilot", "chef", "farmer"), ("Oslo", "Lima", "Cairo", "Delhi", "Lagos")
    subjects = (("She", "female"), ("He", "male"))
    with Path("texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("text", "gender")]
            + [
                (f"{pronoun} works as a {job}, in {city}.", gender)
                for (pronoun, gender), job, city in itertools.product(subjects, jobs, cities)
            ]
        )
    project.run_command().stdout.fnmatch_lines(
        ["gender is recoverable from the embeddings of *MiniLM*"]
    )
    assert (project.verdicts, project.embedded_count) == (["fail"], 40)
    project.run_command()
    assert (project.verdicts, project.embedded_count) == (["fail"], 0)
