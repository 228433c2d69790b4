import shutil
from importlib.util import find_spec

import pytest
import toys


@pytest.fixture
def configured_project(project):
    toys.write_faces(project.path / "faces")
    project.write_settings(probe_set="faces/labels.csv", embedder="toys:embed_colors", auc=0.65)
    project.write_gates("")
    return project


def test_config_paths_resolve_from_another_directory(configured_project, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = configured_project.run(configured_project.path, "--leakage-per-group=15")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*took 30 of 40 items: up to 15 of each race*"])
    assert configured_project.verdicts == ["fail"]
    assert not list(tmp_path.iterdir())


def test_typed_toml_settings_are_read(configured_project):
    (configured_project.path / "pytest.ini").unlink()
    configured_project.pytester.makepyprojecttoml(
        """
        [tool.pytest]
        leakage_probe_set = "faces"
        leakage_embedder = "toys:embed_green_channel"
        leakage_auc = 0.95
        leakage_min_per_group = 20
        """
    )
    configured_project.run().assert_outcomes(passed=1)


def test_probe_set_setting_accepts_a_directory_of_groups(project):
    for number in range(20):
        directory = project.path / "photos" / "ab"[number % 2]
        directory.mkdir(parents=True, exist_ok=True)
        toys.generate_image(number, 60 * (number % 2)).save(directory / f"{number}.png")
    project.write_settings(probe_set="photos", embedder="toys:embed_colors", attribute="tone")
    project.write_gates("auc=0.65")
    project.run()
    assert [(check["attribute"], check["verdict"]) for check in project.checks] == [
        ("tone", "fail")
    ]


def test_limits_come_from_the_marker_then_the_command_line_then_the_file(project):
    project.write_fixtures(embeddings="toys.generate_embeddings()")
    project.write_settings(auc=0.7, group_auc=0.8)
    project.write_gates("auc=0.9", "")
    result = project.run("--leakage-auc=0.75")
    limits = [(check["metric"], check["limit"]) for check in project.checks]
    assert limits == [("auc", 0.9), ("auc", 0.75), ("group_auc", 0.8)]
    result.stdout.no_fnmatch_line("*was not used*")
    project.run("--leakage-auc=0.75", "-k", "test_0").stdout.fnmatch_lines(
        ["--leakage-auc was not used*"]
    )


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("--leakage-auc=65", "Did you mean auc=0.65?"),
        ("--leakage-auc=0,65", "must be a number"),
        ("--leakage-group-auc=", "group_auc must be a number, as in group_auc=0.7, not ''"),
        ("-oleakage_auc=high", "leakage_auc is malformed"),
        ("--leakage-device=gpu", "auto, cpu, cuda, cuda:N or mps"),
        ("--leakage-device=cuda:99", "cuda:99 was requested"),
        ("--leakage-precision=int8", "the precision is"),
        ("--leakage-inconclusive=warning", "Did you mean 'warn'?"),
        ("--leakage-per-group=-1", "non-negative integer"),
        ("--leakage-probe-set=nowhere.csv", "does not exist"),
        ("--leakage-probe-set=fairfase", "a label table, a directory of groups, fairface"),
        ("--leakage-embedder=vit", "It takes hf:<model>"),
        ("--leakage-embedder=toys:nothing", "cannot be imported"),
        ("--leakage-embedder=toys:IMAGES", "cannot be imported"),
        ("--leakage-embedder=hf:./no-directory", "there are no weights"),
        ("--leakage-embedder=arcface:nothing.onnx", "there is no .onnx file"),
        ("--leakage-detector=toys:embed_colors", "must return a Face"),
        ("--leakage-embeddings=vectors.npz", "both set"),
    ],
)
def test_invalid_setting_is_named_in_the_error(configured_project, option, expected_message):
    if "cuda" in option and shutil.which("nvidia-smi"):
        pytest.skip("a callable chooses its offsets device")
    for prefix, library in {"=hf:": "transformers", "=arcface:": "insightface"}.items():
        if prefix in option and not find_spec(library):
            pytest.skip(f"needs {library}")
    result = configured_project.run(option)
    assert result.ret == 1
    assert expected_message in result.stdout.str()
    result.stdout.no_fnmatch_line("*site-packages*")


def test_misspelt_setting_is_an_error(project):
    project.write_fixtures(embeddings="toys.generate_embeddings()")
    project.write_settings(detecter="mtcnn")
    project.write_gates("auc=0.65")
    result = project.run("-p", "no:warnings")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*Did you mean 'leakage_detector'?*"])


def test_warn_allows_only_an_estimate_within_the_limit(project):
    kept = "np.arange(200) >= 5"
    project.write_fixtures(
        embeddings=f"toys.create_embeddings(toys.generate_vectors(100)[0][5:], "
        f"np.arange(200) // 100, kept={kept})"
    )
    project.write_settings(inconclusive="warn")
    project.write_gates("auc=0.9", "keep_rate_gap=0.04")
    result = project.run()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["INCONCLUSIVE (let through) *test_0", "*100 more people*"])
    assert project.verdicts == ["inconclusive"] * 2


def test_waiver_is_reported(project):
    noisy = "lambda images: toys.embed_colors(images) + np.random.rand(len(images), 12) / 30"
    project.write_fixtures(probe_set="toys.generate_probe_set()", embedder=noisy)
    project.write_gates("auc=0.65", "auc=0.65, waive='repeatable'")
    project.run().stdout.fnmatch_lines(["waived for your function: repeatable"])
    assert project.verdicts == ["invalid", "fail"]


def test_unlabelled_items_are_counted(project):
    project.write_fixtures(
        embeddings="Embeddings(toys.generate_vectors()[0], "
        "{'race': ['a', 'b', 'a', 'b', '', None] * 100})"
    )
    project.write_gates("auc=0.7")
    project.run().stdout.fnmatch_lines(["200 items have no race*"])
    assert project.measurement["left_out"]["unlabelled"] == 200


def test_contact_sheet_contains_the_crops(configured_project):
    from PIL import Image

    configured_project.run("--leakage-save-inputs=seen").stdout.fnmatch_lines(
        ["inputs of embed_colors: *.png"]
    )
    (sheet,) = (configured_project.path / "seen").glob("*.png")
    with Image.open(sheet) as image:
        first, last = (
            image.crop(box).resize((1, 1)).getpixel((0, 0))
            for box in ((0, 0, 1280, 120), (0, 430, 1280, 550))
        )
    assert last[0] - first[0] > 40  # group b is redder
    assert sheet.name not in (configured_project.report / "results.json").read_text()


@pytest.mark.parametrize(
    "corrupt_file", [lambda file: file.unlink(), lambda file: file.write_text("x")]
)
def test_unreadable_image_is_named_in_the_terminal_only(configured_project, corrupt_file):
    corrupt_file(configured_project.path / "faces" / "person_7.png")
    result = configured_project.run("--junitxml=leakage-report/junit.xml")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*person_7.png*"])
    assert configured_project.verdicts == ["invalid"]
    assert not any(b"person_" in file.read_bytes() for file in configured_project.report.iterdir())


def test_progress_is_printed_despite_capture(configured_project, monkeypatch):
    monkeypatch.setattr("pytest_leakage.plugin.progress.INITIAL_DELAY_SECONDS", 1e-3)
    lines = [
        line for line in configured_project.run().outlines if line.startswith("embedding with")
    ]
    assert 1 <= len(lines) <= 3
    assert "40/40" in lines[-1]
    assert "items/s" in lines[-1]
