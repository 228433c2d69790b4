import numpy as np
import toys
from PIL import Image


def test_different_gates_share_one_test_and_report(project):
    project.write_fixtures(
        predictions="toys.generate_predictions((0.9, 0.7))",
        embeddings="toys.generate_identity_embeddings()",
    )
    project.write(
        "test_gate",
        """
        pytestmark = pytest.mark.assert_verification_parity(fnmr=0.1, at_fmr=0.01)

        @pytest.mark.assert_leakage_below(auc=0.9)
        @pytest.mark.assert_accuracy_parity(ratio=0.9)
        def test_marked(): pass
        """,
    )
    project.write(
        "test_called",
        """
        def test_called(leakage_predictions, leakage_embeddings):
            assert_verification_parity(leakage_embeddings, "race", fmr_ratio=2, threshold=0.4)
            assert_accuracy_parity(leakage_predictions, gap=0.3)
        """,
    )
    result = project.run("--leakage-min-per-group=50")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "your classifier is less accurate for the race group g1",
            "  accuracy ratio 0.7*floor 0.900*",
        ]
    )
    assert {check["metric"]: check["verdict"] for check in project.checks} == {
        **dict.fromkeys(["fmr_ratio", "gap", "fnmr", "auc"], "pass"),
        "ratio": "fail",
    }


def test_predictions_and_limits_come_from_the_settings(project):
    result = toys.generate_predictions()
    rows = zip(result.truth, result.predicted, result.labels["race"], strict=True)
    lines = [f"{n}.jpg;{truth};{answer}.0;{race}" for n, (truth, answer, race) in enumerate(rows)]
    table = "\r\n".join(["Export", "File;Truth ;PREDICTED;Race", *lines])
    (project.path / "answers.csv").write_text(table, encoding="utf-16")
    project.write_settings(predictions="answers.csv", ratio=0.9, auc=0.6)
    project.write("test_gate", "@pytest.mark.assert_accuracy_parity\ndef test(): pass")
    result = project.run("--leakage-fnmr=0.1")
    result.assert_outcomes(passed=1)
    assert [check["metric"] for check in project.checks] == ["ratio"]
    result.stdout.fnmatch_lines(["--leakage-fnmr was not used*"])


def test_random_classifier_and_skipping_fixture_fail_despite_xfail(project):
    project.write(
        "test_gate",
        """
        @pytest.fixture(params=["guesses", "skips", "unfair"])
        def leakage_predictions(request):
            if request.param == "skips":
                pytest.importorskip("no_such_library")
            recalls = (0.5, 0.5) if request.param == "guesses" else (0.9, 0.6)
            return toys.generate_predictions(recalls)

        @pytest.mark.xfail
        @pytest.mark.assert_accuracy_parity(ratio=0.9)
        def test(): pass
        """,
    )
    project.run().assert_outcomes(failed=1, errors=1, xfailed=1)
    assert project.verdicts == ["invalid", "invalid", "fail"]


def test_default_probe_set_keeps_pairs_for_verification(project):
    """With more people than leakage_per_group, a leakage gate gets one image of each."""
    rows = ["file,race,identity"]
    for number in range(160):
        noise = np.random.default_rng(number).integers(0, 9, (24, 24, 3), dtype=np.uint8)
        Image.fromarray(toys.generate_image(number // 2) + noise).save(
            project.path / f"{number}.png"
        )
        rows.append(f"{number}.png,g{number // 80},p{number // 2}")
    (project.path / "labels.csv").write_text("\n".join(rows))
    project.write_settings(
        probe_set="labels.csv", embedder="toys:embed_green_channel", per_group=40, threshold=0.1
    )
    project.write(
        "test_gate",
        """
        @pytest.mark.assert_verification_parity(fnmr=0.3)
        def test_matching(leakage_embeddings):
            assert len(set(leakage_embeddings.identity)) == 40

        def test_by_call(leakage_embeddings):
            assert_verification_parity(leakage_embeddings, fnmr=0.3)

        @pytest.mark.assert_verification_parity(fnmr=0.3)
        @pytest.mark.assert_leakage_below(auc=0.9, attackers="linear")
        @pytest.mark.xfail(reason="too few people for an AUC")
        def test_both(): pass

        def test_others(leakage_embeddings):
            assert len(set(leakage_embeddings.identity)) == 80
        """,
    )
    options = "--leakage-fail-fast", "--leakage-at-fmr=0.05"
    project.run(*options).assert_outcomes(passed=3, xfailed=1)
    assert project.checks[0]["by_group"]["g0"]["n"] == 20
    assert project.checks[-1]["by_group"]["g0"]["n"] == 80


def test_worst_case_limits_come_from_settings_and_reach_junit(project):
    project.write_fixtures(
        predictions="toys.generate_predictions((0.9, 0.7))",
        embeddings="toys.generate_identity_embeddings()",
    )
    project.write_settings(recall_gap=0.1, min_accuracy=0.6, threshold=0.5)
    project.write(
        "test_gate",
        """
        @pytest.mark.assert_accuracy_parity
        @pytest.mark.assert_verification_parity
        def test(): pass
        """,
    )
    project.run("--leakage-fmr=0.01", "--junitxml=junit.xml").assert_outcomes(failed=1)
    junit = (project.path / "junit.xml").read_text(encoding="utf-8")
    for metric, verdict in {"recall_gap": "fail", "min_accuracy": "pass", "fmr": "pass"}.items():
        assert f'name="leakage.race.{metric}.verdict" value="{verdict}"' in junit


def test_passing_gate_states_its_worst_class_once_in_every_output(project):
    project.write(
        "test_gate",
        """
        @pytest.fixture
        def leakage_predictions():
            groups, truth = np.divmod(np.arange(4000) % 4, 2)
            is_wrong = np.random.default_rng(0).random(4000) < np.where(groups == truth, 0.45, 0.02)
            return Predictions(truth, truth ^ is_wrong, {"race": groups})

        @pytest.mark.assert_accuracy_parity(ratio=0.9, gap=0.1)
        def test(): pass
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=1)
    paths = project.report / "summary.md", project.report / "index.html"
    for text in (result.stdout.str(), *(path.read_text(encoding="utf-8") for path in paths)):
        assert text.count("Gate that with recall_gap") == 1
    assert project.measurement["accuracy"]["recall_gap"]["low"] > 0.3


def test_threshold_with_a_high_fmr_blocks_despite_xfail(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings()")
    project.write(
        "test_gate",
        """
        @pytest.mark.xfail
        @pytest.mark.assert_verification_parity(fnmr=0.1, fmr_ratio=3, threshold=0.08)
        def test_default(): pass

        @pytest.mark.assert_verification_parity(fnmr=0.1, fmr=0.4, threshold=0.08)
        def test_allowed(): pass
        """,
    )
    project.run().assert_outcomes(failed=1, passed=1)
    assert project.verdicts == ["invalid", "pass"]
