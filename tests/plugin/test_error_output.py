"""An error is printed once."""

import pytest


@pytest.mark.parametrize("option", ["--tb=auto", "--tb=line", "--tb=no", "-n1"])
def test_error_is_printed_once(project, monkeypatch, option):
    monkeypatch.setenv("CI", "true")  # pytest's short summary then has whole messages
    project.write(
        "test_gate",
        """
        @pytest.fixture
        def leakage_embeddings(): raise LeakageError("an image is unreadable", "ada.png")

        @pytest.mark.assert_leakage_below(acu=0.6)
        def test_argument(): pass

        @pytest.mark.parametrize("index", range(2))
        @pytest.mark.assert_leakage_below(auc=0.6)
        def test_private(index): pass

        def test_call(): assert_leakage_below(None, auc=60)
        """,
    )
    result = project.run(option, "--junitxml=junit.xml", "--html=tests.html")
    result.assert_outcomes(errors=3, failed=1)
    for text in ("has no argument 'acu'", "an image is unreadable", "ada.png", "must lie between"):
        assert result.stdout.str().count(text) == 1
    for file in ("junit.xml", "tests.html", "leakage-report/results.json"):
        text = (project.path / file).read_text("utf-8")
        assert "an image is unreadable" in text
        assert "ada.png" not in text
