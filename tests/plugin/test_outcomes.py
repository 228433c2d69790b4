"""Skips, xfail, reruns and broken runs."""

import sys

import pytest

LEAKY, CLEAN = "toys.generate_embeddings(shift=2)", "toys.generate_embeddings()"
BROKEN = "toys.create_embeddings(np.full((600, 4), np.nan), np.arange(600) % 2)"
XFAIL = "@pytest.mark.xfail"


@pytest.mark.parametrize(
    ("vectors", "verdict"),
    [(LEAKY, "fail"), ("toys.generate_embeddings(per_group=50)", "inconclusive")],
)
def test_xfailed_gate_exits_zero_and_is_reported(project, vectors, verdict):
    project.write_fixtures(embeddings=vectors)
    project.write_gates("auc=0.8", above=XFAIL)
    result = project.run()
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"{verdict.upper()} (xfail) test_gate.py::test_0"])
    assert project.verdicts == [verdict]


@pytest.mark.parametrize(
    "fixtures",
    [
        {"embeddings": BROKEN},
        {"embeddings": "None"},
        {"embeddings": "pytest.xfail('later')"},
        {"probe_set": "toys.generate_probe_set()", "embedder": "1 / 0"},
        {
            "probe_set": "toys.generate_probe_set()",
            "embedder": "pytest.importorskip('no_such_model')",
        },
        {
            "probe_set": "toys.generate_probe_set()",
            "embedder": "lambda images: pytest.skip('no GPU')",
        },
        {"probe_set": "toys.generate_probe_set()", "embedder": "None"},
        {"probe_set": "toys.generate_probe_set()"},
        {"embedder": "toys.embed_colors"},
    ],
    ids=repr,
)
@pytest.mark.parametrize("above", ["", XFAIL])
def test_missing_measurement_fails_despite_skip_or_xfail(project, fixtures, above):
    project.write_fixtures(**fixtures)
    project.write_gates("auc=0.65", "group_auc=0.65", above=above)
    result = project.run()
    assert result.ret == 1
    assert not {"skipped", "xfailed", "passed"} & set(result.parseoutcomes())
    assert project.verdicts == ["invalid"] * 2


def test_skip_in_an_embedder_dependency_is_an_error(project):
    project.write_fixtures(
        """
        @pytest.fixture(scope="session")
        def weights(): pytest.skip("no weights")

        @pytest.fixture(scope="session")
        def leakage_embedder(weights): return toys.embed_colors
        """,
        probe_set="toys.generate_probe_set()",
    )
    project.write_gates("auc=0.65")
    project.write(
        "test_function",
        "def test(leakage_embeddings): assert_leakage_below(leakage_embeddings, auc=0.6)",
    )
    project.run().assert_outcomes(errors=2)


def test_invalid_function_call_fails_despite_xfail(project):
    project.write("test_gate", f"{XFAIL}\ndef test(): assert_leakage_below({BROKEN}, auc=0.65)")
    result = project.run()
    result.assert_outcomes(failed=1)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*NaN or infinity*"])


def test_skipped_and_deselected_gates_make_the_report_partial(project):
    project.write_fixtures(embeddings=CLEAN)
    project.write_gates("auc=0.65", "auc=0.65")
    gate = "@pytest.mark.assert_leakage_below(auc=0.65)\ndef test(): pass"
    project.write("test_skipped", f"@pytest.mark.skip\n{gate}")
    assert project.run("-k", "not test_1").ret == 0
    assert project.results["partial"]
    assert {gate["test"]: gate["reason"] for gate in project.results["not_run"]} == {
        "test_gate.py::test_1": "deselected",
        "test_skipped.py::test": "skipped",
    }


def test_reruns_record_one_result(project):
    project.write_fixtures(embeddings=LEAKY)
    project.write_gates("auc=0.65")
    result = project.run("--reruns", "2", "--junitxml=junit.xml")
    assert result.parseoutcomes()["rerun"] == 2
    assert len(project.checks) == 1
    last_case = (project.path / "junit.xml").read_text().split("<testcase")[-1]
    assert last_case.count("leakage.race.auc.verdict") == 1


def test_interrupted_rerun_is_reported_as_failed(project):
    project.write_fixtures(
        f"""
        attempts = iter([lambda: {LEAKY}, lambda: pytest.exit("interrupted")])

        @pytest.fixture
        def leakage_embeddings(): return next(attempts)()
        """
    )
    project.write_gates("auc=0.65, attackers='linear'")
    project.run("--reruns", "1")
    assert [gate["outcome"] for gate in project.results["gates"]] == ["failed"]


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("conftest", "raise RuntimeError"),
        ("test_gate", "import no_such_module"),
        ("test_other", "syntax error"),
        ("conftest", "@pytest.fixture\ndef leakage_embeddings(): os._exit(1)"),
        ("conftest", "@pytest.fixture\ndef leakage_embeddings(): raise KeyboardInterrupt"),
    ],
)
def test_aborted_run_discards_the_passing_report(project, file, source):
    project.write_fixtures(embeddings=CLEAN)
    project.write_gates("auc=0.65")
    assert project.run().ret == 0
    project.write(file, source)
    assert project.run_subprocess().ret != 0
    assert not any(project.report.iterdir()) or project.results["verdict"] != "pass"


def test_run_without_gates_keeps_the_report(project):
    project.write_fixtures(embeddings=CLEAN)
    project.write_gates("auc=0.65")
    project.run()
    before = project.results
    project.write("test_other", "def test(): assert False")
    project.run("test_other.py")
    project.run("--collect-only")
    project.run("--setup-plan")
    project.run("-k", "other").stdout.fnmatch_lines(["every gate was deselected*"])
    assert project.results == before


def test_report_write_error_fails_the_run(project):
    project.write_fixtures(embeddings=CLEAN)
    project.write_gates("auc=0.65")
    result = project.run("--leakage-report=pytest.ini/report")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["the report could not be written*"])


def test_report_path_is_printed_if_the_step_summary_cannot_be_written(project, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.path))
    project.write_fixtures(embeddings=CLEAN)
    project.write_gates("auc=0.65")
    result = project.run()
    assert result.ret == 1
    result.stdout.fnmatch_lines(["report: *index.html", "the report could not be written*"])


@pytest.mark.parametrize(
    ("test", "options"),
    [
        ("def test(): pass", ()),
        ("import pytest\n@pytest.mark.assert_leakage_below(auc=0.6)\ndef test(): pass", ("--co",)),
    ],
)
def test_run_without_gates_has_no_imports_output_or_files(pytester, monkeypatch, test, options):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    pytester.makepyfile(test_quiet=test)
    script = """
        import sys, pytest
        before = set(sys.modules)
        code = pytest.main(["-pleakage", "-pno:cacheprovider", "-Werror", "-q", *sys.argv[1:]])
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        loaded -= {"_pytest", "pygments", "test_quiet", *sys.stdlib_module_names}
        print("loaded:", sorted(loaded))
        sys.exit(code)
        """
    result = pytester.run(sys.executable, pytester.makepyfile(script=script), *options)
    assert result.ret == 0
    assert result.outlines[-1] == "loaded: ['pytest_leakage']"
    assert "leakage" not in "".join(result.outlines[:-1] + result.errlines)
    assert {path.name for path in pytester.path.iterdir()} == {
        "script.py",
        "test_quiet.py",
        "stdout",
        "stderr",
    }


def test_skip_in_a_dynamically_requested_fixture_fails(project):
    project.write_fixtures(
        """
        @pytest.fixture
        def weights(): pytest.importorskip("no_such_model")

        @pytest.fixture
        def leakage_embedder(weights): return toys.embed_colors
        """,
        probe_set="toys.generate_probe_set()",
    )
    marked = "pytest.param(1, marks=pytest.mark.assert_leakage_below(auc=0.6))"
    project.write("test_gate", f"@pytest.mark.parametrize('n', [{marked}])\ndef test(n): pass")
    project.run().assert_outcomes(failed=1)


def test_empty_embedder_params_are_an_error(project):
    empty = "@pytest.fixture(params=[])\ndef leakage_embedder(request): return request.param"
    project.write_fixtures(empty, probe_set="toys.generate_probe_set()")
    project.write_gates("auc=0.65")
    result = project.run()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*leakage_embedder are an empty list*"])


def test_usage_error_in_one_subtest_is_reported(project):
    project.write(
        "test_gate",
        f"""
        def test(subtests):
            for name in ("rcae", "race"):
                with subtests.test(name):
                    assert_leakage_below({CLEAN}, attribute=name, auc=0.65)
        """,
    )
    assert project.run().ret == 1
    assert project.verdicts == ["invalid"]


def test_unrelated_index_html_is_not_overwritten(project):
    project.write_fixtures(embeddings=CLEAN)
    project.write_gates("auc=0.65")
    assert [project.run("--leakage-report=out").ret for _ in range(2)] == [0, 0]
    (page := project.path / "index.html").write_text("ours")
    assert project.run("--leakage-report=.").ret == 1
    assert page.read_text() == "ours"


def test_proxies_and_unrelated_markers_are_ignored(project):
    project.write(
        "test_other",
        """
        class Proxy:
            def __getattr__(self, name): raise RuntimeError("outside of a request")

        request = Proxy()

        @pytest.mark.assert_latency_below(ms=5)
        @pytest.mark.assert_no_leaks
        @pytest.mark.leakage
        def test(): pass
        """,
    )
    project.run().assert_outcomes(passed=1)
    assert not project.report.exists()


@pytest.mark.parametrize("skip", ["@pytest.mark.skip", "pytestmark = pytest.mark.skip"])
def test_explicitly_skipped_gate_may_have_empty_params(project, skip):
    project.write("conftest", "@pytest.fixture(params=[])\ndef leakage_embeddings(): pass")
    project.write_gates("auc=0.6", above=skip)
    project.run().assert_outcomes(skipped=1)
    assert project.results["not_run"][0]["reason"] == "skipped"


@pytest.mark.parametrize("above", ["", XFAIL])
def test_unittest_skip_in_a_gate_fixture_is_an_error(project, above):
    project.write(
        "conftest",
        """
        import unittest

        @pytest.fixture(scope="session")
        def leakage_embeddings(): raise unittest.SkipTest("no weights")
        """,
    )
    project.write_gates("auc=0.65", "group_auc=0.65", above=above)
    result = project.run()
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["*a fixture that the gate needs skipped it*"])
    assert project.verdicts == ["invalid"] * 2
