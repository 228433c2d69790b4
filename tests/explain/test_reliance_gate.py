import pytest

MODELS = """
def detect_center(images):
    return [Face((6, 6, 18, 18)) for _ in images]

def create_classifier(rows, columns):
    def score_region(images):
        pixels = np.stack([np.asarray(image, dtype=float)[rows, columns] for image in images])
        return pixels.mean(axis=(1, 2)) / 20
    return score_region

score_face = create_classifier(slice(7, 17), slice(7, 17))
score_background = create_classifier(slice(0, 5), slice(None))
"""
ARGUMENTS = "share=0.3, images=24, samples=48"


def test_marker_gives_one_verdict_per_parametrized_classifier(project):
    project.write_fixtures(
        MODELS
        + """
@pytest.fixture(params=[score_face, score_background, lambda images: np.ones((len(images), 3))])
def leakage_classifier(request):
    return request.param
""",
        probe_set="toys.generate_probe_set()",
        detector="detect_center",
    )
    marker = f"@pytest.mark.assert_background_reliance_below(attribute='race', {ARGUMENTS})"
    project.write("test_gate", f"@pytest.mark.xfail\n{marker}\ndef test(): pass")
    result = project.run()
    result.assert_outcomes(xpassed=1, xfailed=1, failed=1)
    assert project.verdicts == ["pass", "fail", "invalid"]
    assert set(project.checks[1]["by_group"]) == {"a", "b"}
    assert project.measurement["groups"]["a"] == {"tried": 12, "kept": 12, "people": 12}
    assert project.measurement["reliance"]["chance"] == pytest.approx(0.75)
    result.stdout.fnmatch_lines(["*off the face*the background is 0.750 of the image*"])


def test_function_form_needs_no_attribute_or_embedder(project):
    project.write(
        "test_gate",
        MODELS
        + f"""
def test():
    probe_set = toys.generate_probe_set()
    assert_background_reliance_below(probe_set, score_background, detect_center, {ARGUMENTS})
""",
    )
    result = project.run()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*score_region relies on the background"])
    assert (project.verdicts, project.checks[0]["by_group"]) == (["fail"], {})


@pytest.mark.parametrize(
    ("settings", "expected_hint"),
    [
        ({"classifier": "toys:embed_colors"}, "*needs a detector*"),
        ({"detector": "toys:detect_whole_image"}, "*Set leakage_classifier*"),
        (
            {"classifier": "toys:embed_colors", "detector": "toys:detect_whole_image"},
            "*has_background:*",
        ),
    ],
)
def test_gate_is_invalid_without_detector_classifier_or_background(
    project, settings, expected_hint
):
    project.write_settings(**settings)
    project.write_fixtures(probe_set="toys.generate_probe_set()")
    marker = f"@pytest.mark.assert_background_reliance_below({ARGUMENTS})"
    project.write("test_gate", f"@pytest.mark.xfail\n{marker}\ndef test(): pass")
    result = project.run()
    assert (result.ret, project.verdicts) == (1, ["invalid"])
    result.stdout.fnmatch_lines([expected_hint])


def test_probe_set_digest_depends_on_the_images_and_not_their_order(project):
    project.write(
        "test_gate",
        MODELS
        + """
@pytest.mark.parametrize("attribute", [{}, {"attribute": "race"}])
@pytest.mark.parametrize("seeds", [range(12), range(11, -1, -1), range(12, 24)])
def test(seeds, attribute):
    labels = {"race": ["ab"[seed % 2] for seed in seeds]}
    probe_set = ProbeSet(map(toys.generate_image, seeds), labels)
    assert_background_reliance_below(
        probe_set, score_face, detect_center, share=0.9, images=2, samples=32, **attribute
    )
""",
    )
    project.run()
    measurements = [project.results["measurements"][c["measurement"]] for c in project.checks]
    for attribute in ("background", "race"):
        original, reordered, other = (
            item["probe_set"]["digest"] for item in measurements if item["attribute"] == attribute
        )
        assert original == reordered != other


@pytest.mark.parametrize(
    ("face", "lost_count", "expected_verdict", "expected_text"),
    [
        ("None", 14, "inconclusive", "30% for 'b' (6 of 20)"),
        ("Face((0, 0, 24, 24))", 14, "invalid", "including most in 'b'"),
        ("None", 4, "pass", "explained 36 images"),
    ],
)
def test_gate_does_not_pass_if_most_of_one_group_is_not_explained(
    project, face, lost_count, expected_verdict, expected_text
):
    project.write_fixtures(
        MODELS
        + f"""
FACES = toys.generate_probe_set()
LOST = {{image.tobytes() for image in FACES.items[-{lost_count}:]}}

def detect_faces(images):
    return [{face} if image.tobytes() in LOST else Face((6, 6, 18, 18)) for image in images]
""",
        probe_set="FACES",
        detector="detect_faces",
        classifier="score_face",
    )
    arguments = "attribute='race', share=0.5, images=40, samples=32"
    marker = f"@pytest.mark.assert_background_reliance_below({arguments})"
    project.write("test_gate", f"{marker}\ndef test(): pass")
    result = project.run()
    assert (project.verdicts, result.ret) == ([expected_verdict], expected_verdict != "pass")
    assert expected_text in " ".join(project.checks[0]["details"])
