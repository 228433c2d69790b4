import pytest


@pytest.fixture
def leaking_project(project):
    project.write_fixtures(probe_set="toys.generate_probe_set(30)", embedder="toys.embed_colors")
    project.write_gates("auc=0.6, attackers='linear'")
    return project


def test_report_contains_faces_only_with_explain_faces(leaking_project):
    leaking_project.run()
    expected_check = leaking_project.checks[0] | {"measurement": None}
    assert "explanation" not in leaking_project.measurement

    leaking_project.run("--leakage-explain").assert_outcomes(failed=1)
    assert leaking_project.checks[0] | {"measurement": None} == expected_check
    groups = leaking_project.measurement["explanation"]["groups"]
    assert [group["on_face"] + group["off_face"] for group in groups.values()] == pytest.approx(
        [1, 1], abs=0.01
    )
    assert not any("image/jpeg" in file.read_text() for file in leaking_project.report.iterdir())

    leaking_project.run("--leakage-explain-faces", "--leakage-explain-per-group=5")
    assert leaking_project.measurement["explanation"]["groups"]["a"]["images"] == 5
    assert "data:image/jpeg" in (leaking_project.report / "index.html").read_text()
    assert not any(
        b"image/jpeg" in file.read_bytes()
        for file in leaking_project.path.glob(".leakage_cache/*/*")
    )


def test_passing_gate_is_not_explained(leaking_project):
    leaking_project.write_fixtures(
        probe_set="toys.generate_probe_set(30)", embedder="toys.embed_green_channel"
    )
    leaking_project.write_gates("auc=0.9")
    leaking_project.run("--leakage-explain", "--leakage-min-per-group=30").assert_outcomes(passed=1)
    assert "explanation" not in leaking_project.measurement


def test_embeddings_without_images_keep_verdict_and_add_notice(leaking_project):
    leaking_project.write_fixtures(embeddings="toys.generate_embeddings(shift=2, per_group=50)")
    result = leaking_project.run("--leakage-explain")
    assert leaking_project.verdicts == ["fail"]
    result.stdout.fnmatch_lines(["--leakage-explain gave no map: *no images*"])
