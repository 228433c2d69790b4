from xml.etree import ElementTree

import pytest

from pytest_leakage.config.settings import SETTINGS

GATES = """
    def test_search(leakage_embeddings):
        assert_identification_parity(leakage_embeddings, "race", fnir=0.2{identification})

    @pytest.mark.assert_verification_parity(fnmr=0.2)
    def test_check(): ...
"""


def test_failure_reaches_every_output(project):
    project.write_fixtures(embeddings="toys.generate_identity_embeddings(likeness=(0, 5))")
    project.write(
        "test_gate",
        """
        @pytest.mark.assert_identification_parity(
            preset="nist-sp-800-63a", fnir=0.5, fpir_ratio=2, threshold=0.7
        )
        def test_search(): ...
        """,
    )
    result = project.run("--junit-xml=junit.xml")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*misidentifies people of the race group g1 more often*"])
    assert project.measurement["identification"]["gallery_size"] == 200
    assert project.measurement["identification"]["fpir_ratio"]["high"] is None
    properties = ElementTree.parse(project.path / "junit.xml").iter("property")
    values = {item.get("name"): item.get("value") for item in properties}
    assert values["leakage.race.overall_fpir.verdict"] == "fail"
    assert values["leakage.race.overall_fpir.limit"] == "0.001"
    page, summary = ((project.report / x).read_text("utf-8") for x in ("index.html", "summary.md"))
    assert "Searching a gallery of 200 people at a cosine of 0.7000" in page
    for text in (page, summary):
        assert "searches among 200 identities" in text
        assert "90% of the operational size" in text
        assert "--leakage-save-errors=DIR" in text


@pytest.mark.parametrize(
    ("identification", "options", "expected"),
    [
        (", at_fpir=0.05", [], {"identification": 0.05, "verification": None}),
        ("", ["--leakage-at-fmr=0.001"], {"identification": None, "verification": 0.001}),
    ],
)
def test_gates_share_threshold_setting(project, identification, options, expected):
    project.write_settings(threshold=0.6)
    project.write_fixtures(embeddings="toys.generate_identity_embeddings()")
    project.write("test_gate", GATES.format(identification=identification))
    project.run(*options).assert_outcomes(passed=2)
    rates = {
        key: measurement[key][name]
        for measurement in project.results["measurements"].values()
        for key, name in (("identification", "at_fpir"), ("verification", "at_fmr"))
        if key in measurement
    }
    assert rates == expected


@pytest.mark.parametrize(("settings", "gallery_size"), [({}, 40), ({"per_group": 20}, 20)])
def test_probe_set_is_sampled_only_on_request(project, monkeypatch, settings, gallery_size):
    """A smaller gallery has fewer false positives."""
    monkeypatch.setitem(SETTINGS, "per_group", SETTINGS["per_group"]._replace(default="12"))
    rows = [f"text {n},{'ab'[n // 40]},p{n // 2}" for n in range(80)]
    (project.path / "labels.csv").write_text("\n".join(["text,race,identity", *rows]))
    project.write_settings(probe_set="labels.csv", **settings)
    project.write_fixtures(
        "vectors = toys.generate_identity_embeddings(people=20, images=2).vectors",
        embedder="lambda texts: [vectors[int(text[5:])] for text in texts]",
    )
    project.write("test_gate", GATES.format(identification=", threshold=0.6"))
    project.run("-k", "search")
    assert project.measurement["identification"]["gallery_size"] == gallery_size
