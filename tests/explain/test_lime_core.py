import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax
from scipy.stats import spearmanr

from pytest_leakage import Face, LeakageError
from pytest_leakage.errors import UsageError
from pytest_leakage.explain import deletion_auc, explain_image, load_image
from pytest_leakage.explain.scores import to_log_odds
from pytest_leakage.explain.surrogate import build_design, fit_surrogate

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 48, 3), dtype=np.uint8))
GRID = np.arange(36).reshape(6, 6).repeat(8, axis=0).repeat(8, axis=1)
FACE = Face((13, 11, 35, 39))


def measure_contrast(images, box):
    left, top, right, bottom = box
    return np.stack(images)[:, top:bottom, left:right].std(axis=(1, 2, 3)) / 10


def create_box_classifier(box, gain=1):
    return lambda images: measure_contrast(images, box)[:, None] * [gain, 0, -gain]


def create_cell_classifier(function):
    """Return a classifier that applies `function` to the visibility of the cells of GRID."""
    return lambda images: function(
        np.stack(images)[..., 0].reshape(-1, 6, 8, 6, 8).std(axis=(2, 4)).reshape(-1, 36) > 1
    )


@pytest.mark.parametrize("segments", [None, GRID])
def test_weights_concentrate_on_the_scored_region(segments):
    explanation = explain_image(
        IMAGE, create_box_classifier((32, 8, 48, 24)), segments=segments, samples=200
    )
    overlapping = np.unique(explanation.segments[8:24, 32:48])
    assert explanation.classes == (0, 1, 2)
    assert explanation.weights[0, overlapping].sum() > 0.8 * np.abs(explanation.weights[0]).sum()
    assert explanation.weights[2] == pytest.approx(-explanation.weights[0])
    assert explanation.fit[0] > 0.8
    assert not explanation.weights[1].any()
    assert explanation.fit[1] == 0


def test_top_classes_reuse_one_seeded_set_of_perturbations():
    slopes, sizes = np.random.default_rng(1).normal(size=(36, 10)), []

    def score_cells(visibility):
        sizes.append(len(visibility))
        return np.tanh(visibility @ slopes / 4)

    def explain_with_seed(seed):
        return explain_image(
            IMAGE, create_cell_classifier(score_cells), segments=GRID, samples=100, seed=seed
        )

    first = explain_with_seed(0)
    assert sum(sizes) == 101
    assert first.weights.shape == (6, 36)
    assert first.scores == pytest.approx(np.sort(np.tanh(slopes.sum(axis=0) / 4))[:-7:-1])
    assert np.array_equal(first.weights, explain_with_seed(0).weights)
    assert not np.array_equal(first.weights, explain_with_seed(1).weights)


def test_weights_agree_with_the_lime_package():
    from lime.lime_image import LimeImageExplainer

    rng = np.random.default_rng(2)
    hidden = rng.normal(size=(36, 8)) * rng.exponential(size=(36, 1))
    output = rng.normal(size=(8, 4))
    classifier = create_cell_classifier(
        lambda visibility: softmax(np.tanh((visibility - 0.5) @ hidden / 8) @ output, axis=1)
    )
    explanation = explain_image(IMAGE, classifier, segments=GRID)
    reference = LimeImageExplainer(random_state=0).explain_instance(
        np.asarray(IMAGE), classifier, segmentation_fn=lambda image: GRID
    )
    for label, weights in zip(explanation.classes, explanation.weights, strict=True):
        top_indices, expected = zip(*reference.local_exp[label][:10], strict=True)
        assert spearmanr(weights[list(top_indices)], expected).statistic >= 0.9


def test_saturated_softmax_has_the_same_weights_as_its_logits():
    box_classifier = create_box_classifier((16, 16, 32, 32), gain=3)

    def compute_logits(images):
        return box_classifier(images) + np.array([40, 0, 0])

    def compute_softmax(images):
        return softmax(compute_logits(images), axis=1).astype(np.float32)

    assert (compute_softmax([IMAGE, Image.new("RGB", IMAGE.size)])[:, 0] == 1).all()
    options = {"segments": GRID, "samples": 100, "top": 1}
    expected = explain_image(IMAGE, compute_logits, log_odds=True, **options).weights
    assert expected.max() > 1
    assert explain_image(IMAGE, compute_softmax, **options).weights == pytest.approx(
        expected, abs=1e-3
    )


@given(st.integers(0, 2**32), st.integers(2, 9), st.floats(0.1, 30))
def test_log_odds_are_equal_for_logits_and_probabilities(seed, classes, scale):
    logits = np.random.default_rng(seed).normal(size=(8, classes)) * scale
    expected = to_log_odds(logits, range(classes))
    assert to_log_odds(softmax(logits, axis=1), range(classes)) == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 12), st.integers(56, 200))
def test_ignored_region_has_zero_weights_despite_noise_in_the_other(
    seed, face_count, background_count, samples
):
    rng = np.random.default_rng(seed)
    is_face = rng.permutation(np.arange(face_count + background_count) < face_count)
    design = build_design(is_face, samples, rng)
    pattern_ids = design.matrix[:, is_face] @ 2 ** np.arange(face_count)
    random_scores = rng.normal(size=2**face_count)[pattern_ids]
    weights = fit_surrogate(design, random_scores[:, None]).weights[0]
    assert len(design.matrix) <= samples
    assert np.abs(weights[~is_face]).max() < 1e-9


def test_fit_is_not_inflated_by_a_small_sample():
    rng = np.random.default_rng(3)

    def generate_random_scores(images):
        return rng.normal(size=(len(images), 6))

    assert explain_image(IMAGE, generate_random_scores, segments=GRID, samples=80).fit.max() < 0.1


@pytest.mark.parametrize("segments", [None, GRID])
def test_superpixels_do_not_cross_the_face_box(segments):
    def compute_background_share(box):
        explanation = explain_image(
            IMAGE, create_box_classifier(box), face=FACE, segments=segments, samples=200
        )
        return explanation.background_share(FACE)

    assert compute_background_share((13, 11, 35, 39)) == pytest.approx(0, abs=1e-9)
    assert compute_background_share((0, 0, 13, 48)) == pytest.approx(1)


def test_background_share_splits_a_crossing_superpixel_by_area():
    explanation = explain_image(
        IMAGE, create_box_classifier((8, 16, 16, 24)), segments=GRID, samples=96
    )
    assert explanation.background_share(FACE) == pytest.approx(5 / 8, abs=0.02)


@pytest.mark.parametrize("color", [(0, 0, 0), (127, 127, 127), (128, 128, 128), (20, 200, 90)])
def test_shifted_fill_perturbs_a_uniform_background_of_any_color(color):
    image = Image.new("RGB", IMAGE.size, color)

    def score_images(images):
        return np.stack(images)[:, :8].mean(axis=(1, 2)) / 20 * [3, 1, -1] + [100, 0, 0]

    explanation = explain_image(image, score_images, face=FACE, samples=64)
    assert explanation.background_share(FACE) == pytest.approx(1)
    with pytest.raises(LeakageError, match="empty"):
        explain_image(image, score_images, fill="mean", samples=64).background_share(FACE)


@pytest.mark.parametrize("segments", [None, GRID])
def test_keep_background_leaves_background_pixels_unchanged(segments):
    def score_images(images):
        assert (np.stack(images)[:, :, :13] == np.asarray(IMAGE)[:, :13]).all()
        return create_box_classifier((0, 0, 48, 48))(images)

    options = {"face": FACE, "keep_background": True, "segments": segments, "samples": 64}
    explanation = explain_image(IMAGE, score_images, **options)
    assert explanation.background_share(FACE) == 0
    assert np.count_nonzero(explanation.weights[0]) > 5
    assert deletion_auc(IMAGE, score_images, explanation).auc > 0


def test_deletion_auc_ranks_a_correct_explanation_above_an_inverted_one():
    def score_images(images):
        return create_box_classifier((16, 16, 32, 32), 2)(images) - [10, 0, 0]

    correct, inverted = (
        deletion_auc(IMAGE, score_images, explain_image(IMAGE, model, segments=GRID, samples=96))
        for model in (
            score_images,
            lambda images: (
                create_box_classifier((16, 16, 32, 32), -1)(images) + np.array([99, 0, 0])
            ),
        )
    )
    assert correct.auc < 0.1 < correct.random_auc < 0.8 < inverted.auc
    assert correct.gain > 0 > inverted.gain


def test_picture_distinguishes_weight_signs_in_grayscale():
    image = Image.new("RGB", IMAGE.size, "gray")

    def render_patch(sign):
        def score_images(images):
            return sign * np.stack(images)[:, 16:32, 16:32].mean(axis=(1, 2, 3))[:, None]

        segments = np.pad(np.ones((16, 16), int), 16)
        explanation = explain_image(
            image, score_images, segments=segments, fill="shifted", samples=32
        )
        return explanation.picture().crop((120, 164, 160, 204))

    green, red = render_patch(1), render_patch(-1)
    assert np.asarray(green).mean(axis=(0, 1)).argmax() == 1
    assert np.asarray(red).mean(axis=(0, 1)).argmax() == 0
    assert np.asarray(green.convert("L")).std() < 1
    assert np.asarray(red.convert("L")).std() > 20


def test_large_image_is_downscaled_with_its_face_box():
    large_image, face, sizes = IMAGE.resize((3000, 600)), Face((1500, 0, 3000, 600)), set()

    def score_images(images):
        sizes.update(image.size for image in images)
        return [[image.getpixel((900, 100))[0], 0] for image in images]

    explanation = explain_image(large_image, score_images, face=face, samples=32)
    assert sizes == {(1024, 205)}
    assert explanation.background_share(face) == pytest.approx(0, abs=1e-9)


def test_classifier_may_mutate_its_inputs_and_return_tensors():
    import torch

    def score_and_mutate(images):
        scores = torch.tensor(create_box_classifier((0, 0, 16, 16))(images), requires_grad=True)
        for image in images:
            image.paste("black", (0, 0, 48, 48))
        return scores.squeeze()

    expected = explain_image(IMAGE, create_box_classifier((0, 0, 16, 16)), samples=33).weights
    assert explain_image(IMAGE, score_and_mutate, samples=33).weights == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 5}, "samples must be"),
        ({"samples": 10**9}, "samples must be"),
        ({"top": 0}, "top must be"),
        ({"segments": GRID, "samples": 40}, "at least 76"),
        ({"segments": GRID[:5]}, r"of shape \(48, 48\)"),
        ({"keep_background": True}, "needs face="),
        ({"face": Face((0.1, 0.1, 0.9, 0.9))}, "in pixels"),
        ({"face": (1, 1, 20, 20)}, "must be a Face"),
        ({"class_names": ["one"]}, "3 names"),
        ({"fill": "meen"}, "Did you mean 'mean'"),
    ],
)
def test_invalid_argument_raises_usage_error(options, message):
    with pytest.raises(UsageError, match=message):
        explain_image(IMAGE, create_box_classifier((0, 0, 8, 8)), **options)


@pytest.mark.parametrize(
    ("classifier", "message"),
    [
        (lambda images: [3] * len(images), "shape"),
        (lambda images: [[0, 1]], "shape"),
        (lambda images: ["cat"] * len(images), "not a numeric matrix"),
        (lambda images: [None] * len(images), "returned None"),
        (lambda images: {"logits": 1}, "returned a dict"),
        (lambda images: [[np.nan, 1]] * len(images), "NaN"),
        (lambda images: 1 / 0, "raised ZeroDivisionError"),
        ("resnet", "must be a function"),
    ],
)
def test_invalid_classifier_raises_descriptive_error(classifier, message):
    with pytest.raises(LeakageError, match=message):
        explain_image(IMAGE, classifier, segments=GRID)


def test_load_image_scales_16_bit_to_rgb_and_rejects_missing_file(tmp_path):
    Image.fromarray(np.full((4, 4), 100 * 257, dtype=np.uint16)).save(tmp_path / "gray.png")
    assert load_image(str(tmp_path / "gray.png")).getpixel((0, 0)) == (100, 100, 100)
    with pytest.raises(LeakageError, match=r"absent\.png"):
        load_image(str(tmp_path / "absent.png"))


def test_missing_extra_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("pytest_leakage.errors.find_spec", lambda name: None)
    with pytest.raises(LeakageError, match=r"pytest-leakage\[explain\]"):
        explain_image(IMAGE, create_box_classifier((0, 0, 8, 8)))
