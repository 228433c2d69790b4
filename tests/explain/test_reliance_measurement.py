from collections import deque
from functools import partial

import numpy as np
import pytest
from explain_bounds import POPULATIONS, SAMPLINGS, simulate_coverage
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax

from pytest_leakage import Face, ProbeSet, declare
from pytest_leakage.errors import LeakageError, UsageError
from pytest_leakage.explain import measure_background_reliance
from pytest_leakage.explain.perturbation import SoftMask, align_fill_image
from pytest_leakage.explain.sampling import estimate_mean, shuffle_stratified
from pytest_leakage.models.devices import DeviceRequest, use_device
from pytest_leakage.pipeline.cache import Cache, Store
from pytest_leakage.pipeline.engine import Engine, Observer
from pytest_leakage.results import GroupCounts

FACE = Face((8, 8, 24, 24))


def generate_probe_set(count=12, background_level=None):
    """Return images with dark backgrounds in group a and light ones in group b."""
    rng, images = np.random.default_rng(0), []
    for index in range(count):
        pixels = np.full(
            (32, 32, 3), background_level or 40 + 160 * (index % 2) + index, dtype=np.uint8
        )
        pixels[8:24, 8:24] = rng.integers(200, size=3) + rng.integers(56, size=(16, 16, 3))
        images.append(Image.fromarray(pixels))
    return ProbeSet(images, {"group": ["a", "b"] * (count // 2)})


def detect_face(images):
    return [FACE] * len(images)


def score_face(images):
    return np.stack(images)[:, 8:24, 8:24].mean(axis=(1, 2)) / 20


def score_background(images):
    return (np.stack(images)[:, :8].mean(axis=(1, 2, 3))[:, None] - 128) * [0.1, -0.1]


def measure_reliance(
    classifier, probe_set=None, detector=detect_face, attribute=("group",), **options
):
    return measure_background_reliance(
        probe_set or generate_probe_set(), classifier, detector, attribute, samples=48, **options
    )


def get_check_values(reliance, name):
    return next(check.values for check in reliance.checks if check.name == name)


def get_failed_checks(reliance):
    return {check.name: check.detail for check in reliance.checks if check.status == "failed"}


def test_recogniser_trained_on_predictive_backgrounds_has_high_share(face_data):
    from explain_backgrounds import detect_pasted_face, train_recogniser

    def measure_interval(background):
        classifier, probe_set, accuracy = train_recogniser(
            face_data / "att_faces", background, epochs=15
        )
        reliance = measure_background_reliance(
            probe_set, classifier, detect_pasted_face, images=40, samples=64
        )
        assert accuracy > 0.85
        assert {check.status for check in reliance.checks} == {"passed"}
        return reliance.share

    assert measure_interval("grey").high < 0.3 < measure_interval("per-identity").low


def test_detector_results_are_cached_and_verified_by_the_engine(tmp_path):
    probe_set, state = generate_probe_set(40), deque([FACE, 0])  # a deque is not fingerprinted

    @declare(version=1)
    def detect_and_count(images):
        state[1] += len(images)
        return [state[0]] * len(images)

    def measure_with_cache(face):
        state[0], state[1] = face, 0
        engine = Engine(Cache(Store(tmp_path), None, pytest.fail))
        return measure_reliance(score_face, probe_set, detect_and_count, engine=engine), state[1]

    expected, cold_count = measure_with_cache(FACE)
    cached, warm_count = measure_with_cache(FACE)
    assert (cached, cold_count) == (expected, 40)
    assert 0 < warm_count <= 9
    assert measure_with_cache(Face((0, 0, 32, 16)))[0].chance == 0.5


def test_share_is_zero_for_face_classifier_and_one_for_background_classifier():
    steps, observer = [], Observer()
    observer.report_progress = lambda task, *step: steps.append(step)
    face_only = measure_reliance(score_face, engine=Engine(observer=observer))
    assert not get_failed_checks(face_only)
    assert face_only.share.estimate == pytest.approx(0, abs=1e-9)
    assert face_only.by_group["a"].high > face_only.share.high > 0
    assert face_only.chance == 0.75
    assert {name: group.chance for name, group in face_only.by_group.items()} == {
        "a": 0.75,
        "b": 0.75,
    }
    assert face_only.counts == dict.fromkeys("ab", GroupCounts(tried=6, kept=6, people=6))
    assert get_check_values(face_only, "enough_kept")["kept_count"] == 12
    assert get_check_values(face_only, "finite")["nonfinite_count"] == 0
    assert (face_only.identity_count, steps[0], steps[-1]) == (12, (0, 12), (12, 12))

    background_only = measure_reliance(score_background, attribute=None)
    assert not get_failed_checks(background_only)
    assert background_only.share.estimate == pytest.approx(1)
    assert (background_only.by_group, background_only.counts) == (
        {},
        {"all": GroupCounts(12, 12, 12)},
    )


def test_background_common_to_all_images_is_still_perturbed():
    def score_both_regions(images):
        return score_face(images)[:, :2] / 10 + score_background(images)

    reliance = measure_reliance(score_both_regions, generate_probe_set(background_level=255))
    assert reliance.share.estimate > 0.6


def test_binary_score_uses_fill_image_of_the_opposite_class():
    def score_binary(images):
        is_light = np.stack(images)[:, :8].mean(axis=(1, 2, 3)) > 128
        return score_face(images)[:, :1] / 100 + 4 * is_light[:, None] - 2

    reliance = measure_reliance(score_binary)
    assert min(share.estimate for share in reliance.by_group.values()) > 0.9


def create_step_classifier(threshold):
    """Return a classifier whose score jumps where the background level crosses `threshold`."""

    def score_images(images):
        is_light = np.stack(images)[:, :8].mean(axis=(1, 2, 3)) > threshold
        return score_face(images)[:, :2] / 50 + np.outer(is_light - 0.5, [5, -5])

    return score_images


def test_low_contrast_backgrounds_are_swapped_unmodified():
    images = (
        generate_probe_set(background_level=240).items[:10]
        + generate_probe_set(background_level=250).items[10:]
    )
    reliance = measure_reliance(
        create_step_classifier(245), ProbeSet(images, generate_probe_set().labels)
    )
    assert not get_failed_checks(reliance)
    assert reliance.share.estimate > 0.9


def test_constant_prediction_fails_competent_check():
    probe_set = generate_probe_set(background_level=240)
    reliance = measure_reliance(create_step_classifier(128), probe_set)
    assert set(get_failed_checks(reliance)) == {"competent"}


def test_unavailable_gpu_raises(monkeypatch):
    monkeypatch.setattr("pytest_leakage.models.devices.may_have_gpu", lambda: False)
    with use_device(DeviceRequest("cuda")), pytest.raises(LeakageError, match="no GPU driver"):
        measure_reliance(score_face)


def test_soft_mask_has_half_opacity_and_feathers_only_within_its_region():
    segments = np.arange(4).repeat(16) * np.ones((48, 1), dtype=int)
    soft_mask = SoftMask(segments, face_mask=segments < 2)

    def render_row(*visibility):
        return np.asarray(soft_mask.render_alpha(np.array(visibility, dtype=bool)))[24].astype(int)

    assert set(render_row(1, 1, 1, 1)) == {255}
    assert set(render_row(0, 0, 0, 0)) <= {127, 128}
    for alpha, same_region, other_region in (
        (render_row(1, 0, 1, 1), np.s_[:32], np.s_[32:]),
        (render_row(1, 1, 0, 1), np.s_[:31:-1], np.s_[:32]),
    ):
        assert set(alpha[other_region]) == {255}
        steps = np.diff(alpha[same_region])
        assert (alpha[same_region][0], steps.max()) == (255, 0)
        assert steps.min() > -32
        assert alpha[same_region][-1] in (127, 128)


def test_image_whose_class_changes_on_downscaling_is_not_explained():
    def score_by_size(images):
        widths = [image.width for image in images]
        return score_face(images) + np.array([[0, 0, 99 * (width > 1024)] for width in widths])

    large_image = Image.new("RGB", (1100, 32), "red")
    reliance = measure_reliance(score_by_size, ProbeSet([large_image], {"group": ["a"]}))
    assert "changed on downscaling" in get_failed_checks(reliance)["explained"]


def test_result_is_independent_of_row_order_and_duplicate_rows():
    def score_both_regions(images):
        return score_face(images)[:, :2] + score_background(images) / 5

    original = generate_probe_set(20)
    rows = [*np.random.default_rng(0).permutation(20), 3, 3, 4]
    shuffled = ProbeSet(
        [original.items[row] for row in rows],
        {"group": [original.labels["group"][row] for row in rows]},
    )
    measure_four = partial(measure_reliance, score_both_regions, images=4)
    assert measure_four(original) == measure_four(shuffled)
    assert measure_four(original).share != measure_four(original, seed=1).share


def score_with_noise(images, rng=np.random.default_rng(0)):  # noqa: B008
    return score_face(images) + rng.normal(size=(len(images), 3))


def score_by_hash(images):
    return [np.random.default_rng(list(image.tobytes()[::7])).normal(size=3) for image in images]


def score_nan_if_perturbed(images):
    is_perturbed = np.stack(images)[:, :8].std(axis=(1, 2, 3)) > 0
    return np.where(is_perturbed[:, None], np.nan, score_face(images))


def score_double_scaled(images):
    import torch

    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255 / 255
    return score_face(images) + 0 * torch.nn.Conv2d(3, 1, 1)(pixels).sum().item()


@pytest.mark.parametrize(
    ("classifier", "checks"),
    [
        (score_with_noise, {"repeatable"}),
        (lambda images: score_face(images)[::-1], {"repeatable"}),
        (score_by_hash, {"responsive", "explained"}),
        (score_nan_if_perturbed, {"finite"}),
        (score_double_scaled, {"input_range"}),
    ],
)
def test_faulty_classifier_fails_expected_checks(classifier, checks):
    assert checks <= set(get_failed_checks(measure_reliance(classifier, images=6)))


def test_nonfinite_count_is_the_number_of_images_with_nonfinite_scores():
    reliance = measure_reliance(score_nan_if_perturbed, images=4)
    assert get_check_values(reliance, "finite")["nonfinite_count"] == 4


def test_group_names_are_not_interpreted_as_templates():
    probe_set = ProbeSet(generate_probe_set(10).items, {"group": ["{a}", "{b"] * 5})
    details = get_failed_checks(measure_reliance(score_by_hash, probe_set, images=2))
    assert "'{a}' has 0 explained of 1, '{b' has 0 explained of 1" in details["groups"]
    assert "'{a}'" in details["explained"]


@pytest.mark.parametrize(("decimals", "is_rounded"), [(2, True), (15, False)])
def test_logits_hint_appears_only_for_rounded_scores(decimals, is_rounded):
    reliance = measure_reliance(
        lambda images: softmax(score_by_hash(images), axis=1).round(decimals), images=2
    )
    assert ("logits" in get_failed_checks(reliance)["explained"]) == is_rounded


def test_empty_explanations_give_no_share():
    reliance = measure_reliance(lambda images: [[0.9, 0.1]] * len(images), images=6)
    assert reliance.share is None
    assert "6 are empty" in get_failed_checks(reliance)["explained"]


def test_missed_faces_or_missing_background_fail_checks():
    def detect_whole_image(images):
        return [Face((-5, 0, 40, 32))] * len(images)

    def detect_group_a(images):
        return [FACE if image.getpixel((0, 0))[0] < 128 else None for image in images]

    cropped = measure_reliance(score_background, detector=detect_whole_image)
    assert cropped.share is None
    assert "has_background" in get_failed_checks(cropped)
    assert "enough_kept" in get_failed_checks(
        measure_reliance(score_face, detector=lambda images: [None] * len(images))
    )
    group_b_missed = measure_reliance(score_face, detector=detect_group_a)
    assert "'b' has 0" in get_failed_checks(group_b_missed)["groups"]
    assert get_check_values(group_b_missed, "enough_kept")["kept_count"] == 6
    assert [counts.kept for counts in group_b_missed.counts.values()] == [6, 0]
    with pytest.raises(UsageError, match="needs a detector"):
        measure_reliance(score_face, detector=None)


def test_fractional_box_error_names_the_image_in_private_message():
    with pytest.raises(UsageError, match="covers 1x1 pixels") as error_info:
        measure_reliance(
            score_face, detector=lambda images: [Face((0.2, 0.2, 0.7, 0.7))] * len(images)
        )
    assert error_info.value.private


def test_attribute_without_labels_fails_groups_check():
    probe_set = ProbeSet(generate_probe_set().items, {"group": [None] * 12})
    reliance = measure_reliance(score_face, probe_set)
    assert reliance.share is None
    assert "group has no labelled item" in get_failed_checks(reliance)["groups"]


def test_images_of_one_identity_count_once():
    probe_set = generate_probe_set()
    reliance = measure_reliance(
        score_face, ProbeSet(probe_set.items, probe_set.labels, [1, 2] * 6), attribute=None
    )
    assert reliance.identity_count == 2
    assert reliance.share.high > 0.5
    assert "groups" in get_failed_checks(reliance)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=40), st.integers(1, 10))
def test_upper_bound_covers_worst_case_of_missing_values(known_values, missing_count):
    identity_ids = np.arange(len(known_values) + missing_count)
    estimate = estimate_mean(np.array(known_values + [np.nan] * missing_count), identity_ids)
    worst_case = estimate_mean(np.array(known_values + [1.0] * missing_count), identity_ids)
    assert estimate.value == pytest.approx(np.mean(known_values))
    assert estimate.compute_interval().high >= worst_case.value - 1e-6


@pytest.mark.parametrize("population", POPULATIONS)
def test_bounds_have_nominal_coverage_and_small_margin(population):
    for sampling in SAMPLINGS:
        low, high, upper_margin = simulate_coverage(
            population, sampling, identity_count=100, runs=200
        )
        assert min(low, high) >= 0.92
        if (population, sampling) == ("low", "one image"):
            assert upper_margin < 0.04


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6)), min_size=1, max_size=40))
def test_shuffle_stratified_visits_all_groups_and_identities_before_repeats(rows):
    groups, identity_ids = np.array(rows).T
    order = shuffle_stratified(groups, identity_ids, np.random.default_rng(0))
    assert sorted(order) == list(range(len(rows)))
    assert set(groups[order[: len(set(groups))]]) == set(groups)
    for group in set(groups):
        group_identities = identity_ids[order[groups[order] == group]]
        assert set(group_identities[: len(set(group_identities))]) == set(group_identities)


def test_align_fill_image_maps_source_box_to_target_box():
    source, target = np.zeros((20, 30), bool), np.zeros((50, 40), bool)
    source[2:9, 15:28], target[20:45, 5:18] = True, True
    assert np.array_equal(align_fill_image(Image.fromarray(source), source, target), target)
