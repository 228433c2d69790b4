"""An invalid gate does not discredit a valid one on the same vectors."""

import re

import msgspec

from pytest_leakage.report.sections import build_sections, rank_by_leakage
from pytest_leakage.results import Results


def test_valid_leakage_gate_stays_ranked_beside_invalid_verification_gate(project):
    project.write(
        "test_gate",
        """
        @pytest.fixture(params=[0, 1])
        def leakage_embeddings(request):
            return toys.generate_identity_embeddings(people=20, dimensions=8, seed=request.param)

        @pytest.mark.assert_leakage_below(auc=0.99, attackers="linear")
        def test_leakage(): pass

        def test_verification(leakage_embeddings, request):
            threshold = 0.9999 if request.node.callspec.id == "0" else 0.6
            assert_verification_parity(leakage_embeddings, fnmr=0.9, threshold=threshold)
        """,
    )
    project.write_settings(min_per_group=10)
    project.run()
    assert project.verdicts == ["pass", "pass", "invalid", "pass"]

    sections = build_sections(msgspec.convert(project.results, Results))
    assert [(s.verdict, s.is_valid, [spec.key for spec in s.gate_specs]) for s in sections] == [
        ("invalid", False, ["verification"]),
        ("pass", True, ["leakage"]),
        ("pass", True, ["leakage", "verification"]),
    ]
    assert set(rank_by_leakage(sections)["race"]) == set(sections[1:])
    assert "invalid: verification parity" in sections[0].qualifier

    page = (project.report / "index.html").read_text(encoding="utf-8")
    articles = re.findall(r'<article class="sheet" id="evidence.*?</article>', page, re.DOTALL)
    assert "Models side by side" in page
    assert ["Not to be trusted" in article for article in articles] == [True, False, False]
    assert ["Who is exposed" in article for article in articles] == [False, True, True]
