import pytest
from sample_project import CHECK_ITEMS

LOGGING = """
    def add_logging(name, model):
        def call_model(images):
            toys.log_images(name, images)
            return model(images)
        return call_model
"""


def test_gates_and_embedders_share_cached_results(project):
    project.write_fixtures(
        LOGGING
        + """
    @pytest.fixture(scope="session", params=["embed_colors", "embed_green_channel"])
    def leakage_embedder(request):
        return add_logging("embedded.log", getattr(toys, request.param))
    """,
        probe_set="toys.generate_probe_set(200)",
        detector="add_logging('detected.log', toys.detect_whole_image)",
    )
    project.write_gates("auc=0.65", "group_auc=0.7", "keep_rate_gap=0.05")
    project.run().assert_outcomes(passed=4, failed=2)
    assert 400 <= len(project.pop_log("detected.log")) <= 400 + CHECK_ITEMS
    assert 800 <= len(project.pop_log()) <= 800 + 2 * CHECK_ITEMS
    failed = {
        gate["test"].partition("::")[2]
        for gate in project.results["gates"]
        if gate["verdict"] == "fail"
    }
    assert failed == {"test_0[embed_colors]", "test_1[embed_colors]"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("scope", ["session", "module", "function"])
def test_each_module_uses_its_own_embedder(project, order, scope):
    project.write_fixtures(probe_set="toys.generate_probe_set(200)")
    for name in ("embed_colors", "embed_green_channel"):
        project.write(
            f"test_{name}",
            f"""
            @pytest.fixture(scope="{scope}")
            def leakage_embedder(): return lambda images: toys.{name}(images)

            @pytest.mark.assert_leakage_below(auc=0.65)
            def test(): pass
            """,
        )
    project.run(*["test_embed_colors.py", "test_embed_green_channel.py"][::order])
    assert project.verdicts == ["fail", "pass"][::order]


def test_mutated_model_is_recomputed(project):
    project.write_fixtures(
        """
        class Model:
            def __call__(self, images): return self.embed(images)

        model = Model()

        @pytest.fixture(params=[toys.embed_green_channel, toys.embed_colors])
        def leakage_embedder(request):
            model.embed = request.param
            return model
        """,
        probe_set="toys.generate_probe_set(200)",
    )
    project.write_gates("auc=0.65")
    project.run()
    assert project.verdicts == ["pass", "fail"]


def test_mutating_vectors_does_not_affect_the_next_test(project):
    project.write_fixtures(probe_set="toys.generate_probe_set()", embedder="toys.embed_colors")
    project.write_gates("auc=0.65")
    project.write("test_first", "def test(leakage_embeddings): leakage_embeddings.vectors[:] = 0")
    project.run()
    assert project.verdicts == ["fail"]


def test_direct_calls_of_leakage_embed_are_cached(project):
    project.write_fixtures(LOGGING + "\n    model = add_logging('embedded.log', toys.embed_colors)")
    project.write(
        "test_gate",
        """
        from conftest import model

        @pytest.mark.parametrize("again", range(2))
        def test(leakage_embed, again):
            faces = toys.generate_probe_set(100)
            assert np.allclose(leakage_embed(faces, model).vectors, toys.embed_colors(faces.items))
        """,
    )
    project.run().assert_outcomes(passed=2)
    assert len(project.pop_log()) <= 200 + CHECK_ITEMS


def test_marked_param_requires_naming_a_parametrised_fixture(project):
    project.write(
        "test_gate",
        """
        @pytest.fixture(params=[0, 2])
        def leakage_embeddings(request): return toys.generate_embeddings(shift=request.param)

        gate = pytest.mark.assert_leakage_below(auc=0.65)
        marked = pytest.mark.parametrize("n", [pytest.param(1, marks=gate)])

        @marked
        def test_named(n, leakage_embeddings): pass

        @marked
        def test_unnamed(n): pass
        """,
    )
    project.run().stdout.fnmatch_lines(["*Add leakage_embeddings to the test's arguments*"])
    assert project.verdicts == ["pass", "fail", "invalid"]


def test_hooks_add_an_attacker_and_a_prefix_and_receive_the_results(project):
    project.write_fixtures(
        """
        from sklearn.naive_bayes import GaussianNB

        def pytest_leakage_attackers(): return {"bayes": GaussianNB}

        def pytest_leakage_model(prefix, name):
            return getattr(toys, name) if prefix == "zoo" else None

        def pytest_leakage_results(results): print("received", results["verdict"])
        """,
        probe_set="toys.generate_probe_set()",
    )
    project.write_settings(embedder="zoo:embed_colors")
    project.write_gates("auc=0.65", "auc=0.65, attackers='bayes'")
    project.run().stdout.fnmatch_lines(["*received fail", "*strongest attacker: bayes"])
    assert list(project.measurement["leakage"]["by_attacker"]) == [
        "linear",
        "knn",
        "mlp",
        "quadratic",
        "additive",
        "bayes",
    ]


def test_pytest_html_links_to_the_report(project):
    project.write_fixtures(embeddings="toys.generate_embeddings()")
    project.write_gates("auc=0.65")
    project.run("--html=out/tests.html")
    assert 'href="../leakage-report/index.html"' in (project.path / "out/tests.html").read_text()


def test_model_mutated_by_another_fixture_is_recomputed(project):
    project.write_fixtures(
        "loaded = [None]",
        probe_set="toys.generate_probe_set(200)",
        embedder="lambda x: loaded[0](x)",
    )
    project.write(
        "test_gate",
        """
        from conftest import loaded

        @pytest.fixture(params=[toys.embed_green_channel, toys.embed_colors], autouse=True)
        def checkpoint(request): loaded[0] = request.param

        @pytest.mark.assert_leakage_below(auc=0.65)
        def test(): pass
        """,
    )
    project.run()
    assert project.verdicts == ["pass", "fail"]


def test_option_overridden_by_a_fixture_fails_the_run(project):
    project.write_fixtures(
        probe_set="toys.generate_probe_set(200)", embedder="toys.embed_green_channel"
    )
    project.write_gates("auc=0.65")
    result = project.run("--leakage-embedder=toys:embed_colors")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["INVALID *", "  --leakage-embedder was ignored*"])
    assert project.verdicts == ["invalid"]


def test_role_column_does_not_disable_sampling(project):
    rows = [f"text {n},{'ab'[n % 2]},{n},reference" for n in range(40)]
    (project.path / "table.csv").write_text("\n".join(["text,race,identity,role", *rows]))
    (project.path / "test_size.py").write_text(
        "def test_size(leakage_probe_set):\n    assert len(leakage_probe_set) == 10\n"
    )
    project.run("--leakage-probe-set=table.csv", "--leakage-per-group=5").assert_outcomes(passed=1)
