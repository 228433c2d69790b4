"""The verification marker with pair scores, comparators and the preset, through pytest."""

import json
import xml.etree.ElementTree as ET

import numpy as np
import pair_data
import pytest
import toys
from PIL import Image


def write_gate(project, arguments, name="test_gate", above=""):
    marker = f"@pytest.mark.assert_verification_parity({arguments})"
    project.write(name, f"{above}\n{marker}\ndef {name}(): pass")


def test_preset_on_a_score_table_reaches_every_output_under_xdist(project):
    columns = pair_data.generate_pair_columns()
    columns["identity1"], columns["identity2"] = (
        [f"Jane Doe {number}" for number in columns[name]] for name in ("identity1", "identity2")
    )
    pair_data.write_table(project.path / "scores.csv", columns)
    project.write_settings(pair_scores="scores.csv")
    write_gate(project, 'preset="nist-sp-800-63a", threshold=1.5, fnmr=0.2')
    project.run("-n1", "--junitxml=junit.xml").assert_outcomes(failed=1)
    assert {check["metric"]: check["verdict"] for check in project.checks} == {
        "overall_fmr": "fail",
        "relative_fmr": "inconclusive",
        "relative_fnmr": "inconclusive",
        "fnmr": "pass",
    }
    properties = {x.get("name") for x in ET.parse(project.path / "junit.xml").iter("property")}
    assert "leakage.race.relative_fmr.high" in properties
    requirements = project.measurement["standard"]["requirements"]
    assert [(x["limit"], x["verdict"]) for x in requirements][:2] == [
        (1e-4, "fail"),
        (0.01, "fail"),
    ]
    for name in ("summary.md", "index.html"):
        text = (project.report / name).read_text()
        assert "not a certification" in text
        assert "requires independent testing" in text
        assert "such pairs of new people" in text
        assert "fnmr=0.2" in text
    assert not any("Jane" in path.read_text() for path in project.report.iterdir())


def test_baseline_of_pair_scores_ignores_row_order_and_blocks_a_regression(project):
    def write_scores(**kwargs):
        columns = pair_data.generate_pair_columns(**kwargs)
        order = np.random.default_rng(len(kwargs)).permutation(1200)
        pair_data.write_table(project.path / "x.csv", {k: x[order] for k, x in columns.items()})

    project.write_settings(pair_scores="x.csv")
    write_gate(project, "threshold=1.8, fnmr_increase=0, fmr_increase=0")
    write_scores()
    project.run("--leakage-update-baseline").assert_outcomes(passed=1)
    write_scores(seed=0)
    project.run().assert_outcomes(passed=1)
    write_scores(genuine_means=(3, 2.5))
    project.run().stdout.fnmatch_lines(["*over the limit: g1 *"])
    assert [check["verdict"] for check in project.checks] == ["fail", "pass"]


def test_baseline_compares_a_new_comparator_but_not_new_roles(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings()")
    write_gate(project, "at_fmr=0.01, fnmr_increase=0.1")
    project.run("--leakage-update-baseline").assert_outcomes(passed=1)
    project.run("--leakage-comparator=euclidean").assert_outcomes(passed=1)
    assert "comparator was cosine, and is euclidean" in project.checks[0]["caveats"]
    with_roles = "pair_data.add_roles(toys.generate_identity_embeddings(), ['reference', 'probe'])"
    project.write_fixtures("import pair_data", embeddings=with_roles)
    project.run().stdout.fnmatch_lines(["*measured on another probe set*"])


def test_pairs_of_files_are_scored_by_each_embedder(project):
    rng, rows = np.random.default_rng(0), []
    for person in range(20):
        for number in range(2):
            pixels = np.asarray(toys.generate_image(person)) + rng.integers(5, size=(24, 24, 3))
            pixels += number  # so that no two images have one vector, which is a duplicate
            Image.fromarray(pixels.astype(np.uint8)).save(project.path / f"{person}_{number}.png")
        others = range(person % 2, 20, 2)
        rows += [(f"{person}_0.png", f"{x}_1.png", person, x, "ab"[person % 2]) for x in others]
    names = "file1", "file2", "identity1", "identity2", "race"
    pair_data.write_table(
        project.path / "pairs.csv", dict(zip(names, zip(*rows, strict=True), strict=True))
    )
    project.write_settings(pair_scores="pairs.csv")
    fixture = (
        "@pytest.fixture(params=[toys.embed_colors, lambda x: np.ones((len(x), 4))])\n"
        "def leakage_embedder(request): return request.param"
    )
    write_gate(project, 'comparator="euclidean", threshold=0.05, fnmr=0.5', above=fixture)
    project.run().assert_outcomes(passed=1, failed=1)
    assert project.verdicts == ["pass", "invalid"]
    assert project.checks[0]["by_group"]["a"]["n"] == 10


def test_pair_scores_replace_embeddings_unless_the_module_defines_those(project):
    pairs = "pair_data.create_pair_scores(pair_data.generate_pair_columns(), name='vendor')"
    project.write_fixtures("import pair_data", pair_scores=pairs, embeddings="1 / 0")
    write_gate(project, "threshold=1.8, fnmr=0.3", "test_a")
    embeddings = (
        "@pytest.fixture\ndef leakage_embeddings(): return toys.generate_identity_embeddings()"
    )
    write_gate(project, "threshold=0.4, fnmr=0.3", "test_b", embeddings)
    parameter = "@pytest.mark.parametrize('leakage_pair_scores', [PAIRS])"
    above = (
        f"import pair_data\nPAIRS = {pairs.replace('vendor', 'other')}\n{embeddings}\n{parameter}"
    )
    write_gate(project, "threshold=1.8, fnmr=0.3", "test_c", above)
    project.run().assert_outcomes(passed=3)
    assert [check["model"] for check in project.checks] == ["vendor", "your model", "other"]


def test_baseline_tells_apart_two_comparators_of_one_name(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings(people=50)")
    limits = "at_fmr=0.01, fnmr_increase=0, comparator=lambda a, b:"
    above = f"@pytest.mark.assert_verification_parity({limits} a @ b.T)"
    write_gate(project, f"{limits} a[:, :8] @ b[:, :8].T", above=above)
    project.run("--leakage-update-baseline").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
    assert [check["estimate"] for check in project.checks] == [0, 0]


def test_baseline_blocks_a_decrease_in_scored_pairs(project):
    columns = pair_data.generate_pair_columns()
    project.write_settings(pair_scores="x.csv", pair_score_column="vendor")
    write_gate(project, "threshold=1.8, fnmr_increase=0.01")

    def run_without(mask, *arguments):
        scores = np.where(mask, np.nan, columns["score"])
        pair_data.write_table(project.path / "x.csv", columns | {"vendor": scores})
        return project.run(*arguments)

    run_without(False, "--leakage-update-baseline").assert_outcomes(passed=1)
    run_without(np.arange(1200) == 0).assert_outcomes(passed=1)
    result = run_without(columns["is_genuine"] & (columns["score"] < 2.2))
    result.stdout.fnmatch_lines(["*fraction of genuine pairs scored 1.000 before and 0.7*"])
    assert project.verdicts == ["fail"]


def test_baseline_blocks_rejected_references_that_barely_change_the_keep_rate(project):
    source = (
        "import numpy as np, pair_data\nfrom pytest_leakage import Embeddings\n"
        "full = toys.generate_identity_embeddings(people=50, images=12)\n"
        "full = pair_data.add_roles(full, ['reference', *['probe'] * 11])\n"
        "kept = np.arange(1200) % 48 > 0"
    )
    project.write_fixtures(source, embeddings="full")
    write_gate(project, "threshold=0.45, fnmr_increase=0.05")
    project.run("--leakage-update-baseline").assert_outcomes(passed=1)
    rejected = "Embeddings(full.vectors[kept], full.labels, full.identity, kept)"
    project.write_fixtures(source, embeddings=rejected)
    project.run().stdout.fnmatch_lines(["*genuine pairs scored 1.000 before and 0.750 now*"])
    assert project.verdicts == ["fail"]
    path = project.path / "leakage-baseline.json"
    baseline = json.loads(path.read_text())
    del baseline["entries"][0]["metrics"]["scored_genuine"]  # as in an older file
    path.write_text(json.dumps(baseline))
    project.run().stdout.fnmatch_lines(["*genuine pairs scored 1.000 before and 0.750 now*"])


@pytest.mark.parametrize("name", ["embedder", "detector"])
def test_model_override_that_stored_scores_would_ignore_is_an_error(project, name):
    pair_data.write_table(project.path / "x.csv", pair_data.generate_pair_columns(100))
    project.write_settings(pair_scores="x.csv")
    project.write_fixtures(**{name: "toys.embed_colors"})  # the project's model, for other gates
    override = f"@pytest.fixture\ndef leakage_{name}(): return toys.embed_colors"
    local_pairs = (
        "\n@pytest.fixture\ndef leakage_pair_scores(leakage_pair_scores):"
        " return leakage_pair_scores"
    )
    for test, above in (("test_a", ""), ("test_b", override + local_pairs), ("test_c", override)):
        write_gate(project, "threshold=1.8, fnmr=0.3", test, above)
    project.run().stdout.fnmatch_lines([f"*leakage_{name} is overridden for this test*"])
    assert project.verdicts == ["pass", "pass", "invalid"]


def test_comparator_that_is_edited_between_runs_is_measured_again(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings(people=30)")
    for offset, verdict in (("", "pass"), (" - 0.4", "fail")):
        above = f"import pair_data\ndef score(a, b): return pair_data.compute_cosines(a, b){offset}"
        write_gate(project, "threshold=0.4, fnmr=0.2, comparator=score", above=above)
        project.run()
        assert project.verdicts == [verdict]
