import base64
import csv
import io
import shutil
import stat
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import toys
from PIL import Image
from search_reference import compute_cosines, generate_gallery

from pytest_leakage.gates import error_cases

OPTION = "--leakage-save-errors=errors"
MARKUP_NAME = "=<img src=x>\u00e9"
MODELS = """
    def detect(images):
        faces = toys.detect_whole_image(images)
        return [face if image.getbbox() else None for image, face in zip(images, faces)]

    def embed(images):
        return np.stack([np.asarray(x.resize((4, 4)), float).ravel() - 110 for x in images])
"""
GATES = """
    @pytest.mark.assert_verification_parity(attribute="race", fmr=0.001, threshold=0.9)
    def test_check(): ...

    @pytest.mark.assert_identification_parity(attribute="race", fpir=0.001, threshold=0.9)
    def test_search(): ...
"""


def read_table(project, test):
    (path,) = project.path.glob(f"errors/{test}-*/errors.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_files(project):
    return {path: path.read_bytes() for path in project.path.glob("errors/*/errors.*")}


def list_image_sources(page):
    parser, sources = HTMLParser(), []
    parser.handle_starttag = lambda tag, pairs: tag == "img" and sources.append(dict(pairs)["src"])
    parser.feed(page)
    return sources


@pytest.fixture
def face_project(project):
    """Person 1 has the face of person 0, 9_2.png is mislabelled, and 10_2.png is black."""
    rng, rows = np.random.default_rng(0), [["file", "race", "identity", "role"]]
    for person in range(16):
        for number in range(3):
            seed = 99 if (person, number) == (9, 2) else person * (person != 1)
            pixels = np.asarray(toys.generate_image(seed)) + rng.integers(9, size=(24, 24, 3))
            pixels *= (person, number) != (10, 2)
            Image.fromarray(pixels.astype(np.uint8)).save(project.path / f"{person}_{number}.png")
            name, role = f"{MARKUP_NAME}{person}", "probe" if number else "reference"
            rows.append([f"{person}_{number}.png", "ab"[person // 8], name, role])
    with (project.path / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    project.write_settings(probe_set="labels.csv")
    project.write_fixtures(
        MODELS, detector="declare(detect, version='1')", embedder="declare(embed, version='1')"
    )
    project.write("test_gate", GATES)
    return project


def test_planted_errors_are_saved_privately(face_project):
    project = face_project
    result = project.run(OPTION, "--junit-xml=junit.xml")
    result.stdout.fnmatch_lines(["errors of *test_search, identification by race: *errors.html"])
    for test, kinds in (
        ("test_check", ("false_match", "false_non_match")),
        ("test_search", ("false_positive", "false_negative")),
    ):
        rejected, match, *twins, non_match = read_table(project, test)
        assert [x["error"] for x in (rejected, match, non_match)] == ["rejected", *kinds]
        assert (Path(rejected["item"]).name, rejected["group"]) == ("10_2.png", "b")
        names = {match["identity"], match["other_identity"]}
        assert names == {f"'{MARKUP_NAME}0", f"'{MARKUP_NAME}1"}
        files = {Path(non_match[column]).name for column in ("item", "other_item")}
        assert files == {"9_0.png", "9_2.png"}
        (page,) = project.path.glob(f"errors/{test}-*/errors.html")
        sources = list_image_sources(page.read_text("utf-8"))
        assert [source[:27] for source in sources] == ["data:image/jpeg;base64,/9j/"] * (
            5 + 3 * len(twins)
        )
        thumbnails = [Image.open(io.BytesIO(base64.b64decode(x[23:]))) for x in sources]
        # The detector's green box surrounds each image, except the rejected one.
        assert sum(image.getpixel((70, 0))[1] < 200 for image in thumbnails) == 1
    for path in (project.path / "junit.xml", *project.report.iterdir()):
        assert "9_2.png" not in path.read_text("utf-8")
    if sys.platform != "win32":
        assert {stat.S_IMODE(path.stat().st_mode) for path in read_files(project)} == {0o600}
        assert stat.S_IMODE(page.parent.stat().st_mode) == 0o700


def test_cached_run_in_xdist_worker_saves_same_files(face_project):
    project = face_project
    project.run(OPTION)
    expected = read_files(project)
    shutil.rmtree(project.path / "errors")
    project.run(OPTION, "-n1", "-p", "no:hypothesispytest").stdout.fnmatch_lines(
        ["errors of *test_check, *"]
    )
    assert read_files(project) == expected
    assert len(expected) == 4


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_ignores_errors_but_not_rest_of_existing_directory(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings()")
    project.write("test_gate", GATES)
    (project.path / "errors").mkdir()
    (project.path / "errors/notes.txt").touch()
    project.run(OPTION)
    subprocess.run(["git", "init", "-q"], check=True)
    status = subprocess.check_output(["git", "status", "-s", "-uall", "errors"], text=True)
    assert (status, len(read_files(project))) == ("?? errors/notes.txt\n", 2)


@pytest.mark.parametrize("comparator", ["cosine", "euclidean"])
def test_stored_vectors_list_worst_pairs_by_key(project, monkeypatch, comparator):
    monkeypatch.setattr(error_cases, "MAX_CASES", 5)
    monkeypatch.setattr("pytest_leakage.metrics.pairs.PAIRS_PER_BLOCK", 1)
    data = generate_gallery(people=30, dimensions=8)
    vectors = data.vectors / np.linalg.norm(data.vectors, axis=1, keepdims=True)
    identity, groups = np.array(data.identity), np.array(data.labels["race"])
    keys = [f"photo {row}" for row in range(len(data))]
    np.savez(project.path / "v.npz", vectors=vectors, key=keys, race=groups, identity=identity)
    project.write_settings(embeddings="v.npz", comparator=comparator)
    project.write("test_gate", GATES.replace("0.9", "0.7"))
    project.run(OPTION, "-k", "check")
    assert [path.name for path in read_files(project)] == ["errors.csv"]
    cosines, rows = compute_cosines(vectors, vectors), read_table(project, "test_check")
    scores = cosines if comparator == "cosine" else np.sqrt(np.maximum(2 - 2 * cosines, 0))
    for kind, sign in (("false_match", -1), ("false_non_match", 1)):
        is_pair = np.triu((identity[:, None] == identity) == (sign > 0), 1)
        pairs = np.argwhere(is_pair & (groups[:, None] == "g1") & (groups == "g1"))
        worst = {}
        for pair in sorted(map(tuple, pairs), key=lambda pair: sign * cosines[pair]):
            worst.setdefault(tuple(identity[list(pair)]), pair)
        actual = [row for row in rows if (row["error"], row["group"]) == (kind, "g1")]
        for row, pair in zip(actual, list(worst.values())[:5], strict=True):
            assert {row["item"], row["other_item"]} == {keys[index] for index in pair}
            assert row["item"] == keys[int(row["row"]) - 1]
            assert float(row["score"]) == pytest.approx(scores[pair], abs=1e-4)


def test_false_negative_names_identity_returned_instead(project):
    preamble = """
        data = toys.generate_identity_embeddings(noise=(0.1, 0.1), people=10)
        data.vectors[1] = data.vectors[8] + 0.01
    """
    project.write_fixtures(preamble, embeddings="data")
    project.write("test_gate", GATES)
    project.run(OPTION, "-k", "search")
    *_, row = read_table(project, "test_search")
    columns = ("error", "row", "other_row", "returned_row")
    assert [row[column] for column in columns] == ["false_negative", "2", "1", "9"]


def test_score_table_lists_worst_and_unscored_pairs(project):
    lines = ["file_1,file_2,identity_1,identity_2,race,score"]
    for person in range(20):
        group, scores = "ab"[person // 10], {3: (0.2, 0.1), 14: (0.99, 0.95), 7: ("", 0.1)}
        for other, score in zip((person, person ^ 1), scores.get(person, (0.99, 0.1)), strict=True):
            lines.append(f"{person}a.jpg,{other}b.jpg,p{person},p{other},{group},{score}")
    (project.path / "pairs.csv").write_text("\n".join(lines))
    project.write_settings(pair_scores="pairs.csv")
    project.write("test_gate", GATES)
    project.run(OPTION, "-k", "check")
    columns = ("error", "score", "item", "other_item", "other_identity", "group", "row")
    assert [[row[x] for x in columns] for row in read_table(project, "test_check")] == [
        ["rejected", "", "7a.jpg", "7b.jpg", "p7", "a", "15"],
        ["false_non_match", "0.2", "3a.jpg", "3b.jpg", "p3", "a", "7"],
        ["false_match", "0.95", "14a.jpg", "15b.jpg", "p15", "b", "30"],
    ]
    assert len(read_files(project)) == 1


def test_listed_files_have_thumbnails(face_project):
    project, lines = face_project, ["file_1,file_2,identity_1,identity_2,race"]
    for person in range(16):
        group = "ab"[person // 8]
        lines += [f"{person}_0.png,{x}_2.png,p{person},p{x},{group}" for x in (person, person ^ 1)]
    (project.path / "pairs.csv").write_text("\n".join(lines))
    project.write_settings(pair_scores="pairs.csv")
    project.run(OPTION, "-k", "check")
    rows = read_table(project, "test_check")
    assert [(row["error"], Path(row["item"]).name) for row in rows] == [
        ("rejected", "10_2.png"),
        ("false_match", "0_0.png"),
        ("false_non_match", "9_0.png"),
    ]
    (page,) = project.path.glob("errors/*/errors.html")
    assert len(list_image_sources(page.read_text("utf-8"))) == 5


def test_invalid_gate_names_option_and_rerun_removes_old_files(project):
    toys.write_faces(project.path / "faces", tint=0)
    project.write_settings(probe_set="faces/labels.csv", embedder="toys:embed_colors")
    project.write_fixtures(detector="lambda images: [None] * len(images)")
    project.write_gates("auc=0.9")
    project.run(OPTION).stdout.fnmatch_lines(["*enough_kept: *--leakage-save-errors=DIR*"])
    assert [row["error"] for row in read_table(project, "test_0")] == ["rejected"] * 40
    project.write_fixtures(detector="toys.detect_whole_image")
    project.run(OPTION).stdout.fnmatch_lines(["errors of *test_0, leakage by race: none"])
    assert not read_files(project)


def test_background_gate_saves_images_without_face(project):
    pytest.importorskip("skimage")
    project.write_fixtures(
        probe_set="toys.generate_probe_set(per_group=3)",
        detector="lambda images: [None] * len(images)",
        classifier="toys.embed_colors",
    )
    project.write(
        "test_gate", "@pytest.mark.assert_background_reliance_below(share=0.3)\ndef test(): ..."
    )
    project.run(OPTION).stdout.fnmatch_lines(["*enough_kept: *--leakage-save-errors=DIR*"])
    assert [row["row"] for row in read_table(project, "test")] == list("123456")
    assert len(read_files(project)) == 2


def test_unusable_directories(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings()")
    project.write("test_gate", GATES)
    result = project.run("--leakage-save-errors=leakage-report/errors")
    result.stdout.fnmatch_lines(["*leakage_save_errors is inside the directory leakage_report*"])
    assert not (project.report / "errors").exists()
    project.run()
    expected = project.gates
    (project.path / "errors").touch()
    project.run(OPTION).stdout.fnmatch_lines(["errors of *: cannot be saved (*"])
    assert project.gates == expected
