"""The batched resize, suppression and preprocessing, against the libraries that they replace."""

import numpy as np
import pytest
from PIL import Image

from pytest_leakage.models.preprocessing import Preprocessor, reproduce_processor
from pytest_leakage.models.regions import group_by_size, pack_images
from pytest_leakage.models.resampling import FILTERS

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")


def generate_images(rng, count, max_side=200):
    shapes = rng.integers(4, max_side, (count, 2))
    return [Image.fromarray(rng.integers(256, size=(*shape, 3), dtype="u1")) for shape in shapes]


@pytest.mark.parametrize("resample", FILTERS)
@pytest.mark.parametrize("seed", range(3))
def test_crop_and_resize_equal_pillow_exactly(resample, seed):
    rng = np.random.default_rng(seed)
    images, size = generate_images(rng, 12), tuple(rng.integers(1, 90, 2).tolist())
    boxes = [(*rng.integers(3, size=2).tolist(), im.width - seed % 2, im.height) for im in images]
    regions = [x.crop(box) for x, box in zip(pack_images(images, "cpu"), boxes, strict=True)]
    actual = Preprocessor(size, (0,) * 3, (1,) * 3, size, resample).compute_inputs(regions, "cpu")
    expected = [x.crop(box).resize(size, resample) for x, box in zip(images, boxes, strict=True)]
    assert np.array_equal(actual.permute(0, 2, 3, 1), expected)


def test_shrinking_with_pillow_first_changes_no_pixel():
    preprocessor, images = (
        Preprocessor((24, 24), (0,) * 3, (1,) * 3, 27, 3),
        generate_images(np.random.default_rng(0), 8),
    )
    expected, actual = (
        preprocessor.compute_inputs(pack_images(batch, "cpu"), "cpu")
        for batch in (images, [preprocessor.shrink_image(image) for image in images])
    )
    assert torch.equal(expected, actual)


def create_timm_processor(**config):
    config |= {"input_size": (3, 32, 32), "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    return transformers.TimmWrapperImageProcessor(pretrained_cfg=config)


@pytest.mark.parametrize(
    "create_processor",
    [
        lambda: transformers.ViTImageProcessorPil(size={"height": 30, "width": 40}),
        lambda: transformers.ViTImageProcessorPil(size=32, do_normalize=False, do_rescale=False),
        lambda: transformers.DeiTImageProcessorPil(size=37, crop_size=32),
        lambda: transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        lambda: transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}),
        lambda: create_timm_processor(crop_pct=0.9, interpolation="bicubic"),
        lambda: create_timm_processor(crop_pct=0.9, interpolation="bilinear", crop_mode="squash"),
    ],
)
def test_preprocessor_equals_the_processor(create_processor):
    processor, images = create_processor(), generate_images(np.random.default_rng(1), 20)
    actual = reproduce_processor(processor).compute_inputs(pack_images(images, "cpu"), "cpu")
    expected = processor(images=images, return_tensors="pt")["pixel_values"]
    assert torch.allclose(actual, expected.float(), atol=1e-5)


@pytest.mark.parametrize(
    "create_processor",
    [
        lambda: transformers.MobileViTImageProcessorPil(),  # flips the channels
        lambda: transformers.EfficientNetImageProcessorPil(size=32, resample=3),  # divides twice
        lambda: transformers.DetrImageProcessorPil(),  # has a maximum side
        lambda: transformers.ViTImageProcessorPil(resample=0),
        lambda: transformers.ViTImageProcessorPil(do_resize=False),
        lambda: transformers.CLIPImageProcessorPil(size={"shortest_edge": 20}, crop_size=32),
        lambda: create_timm_processor(crop_mode="border"),
    ],
)
def test_processor_with_any_other_step_is_not_replaced(create_processor):
    assert reproduce_processor(create_processor()) is None


@pytest.mark.parametrize("max_padding", [0, 0.1, 2])
def test_groups_partition_the_regions_within_the_padding_limit(max_padding):
    regions = pack_images(generate_images(np.random.default_rng(0), 60, max_side=12), "cpu")
    groups = group_by_size(regions, max_padding)
    assert sorted(index for group in groups for index in group) == list(range(60))
    assert len(groups) < 60
    for sizes in (np.array([regions[index].size for index in group]) for group in groups):
        assert sizes.max(axis=0).prod() * len(sizes) <= (1 + max_padding) * sizes.prod(axis=1).sum()


@pytest.mark.parametrize("by_smaller_area", [False, True])
@pytest.mark.parametrize(("seed", "box_count"), list(enumerate([0, 1, 5, 300, 300])))
def test_suppression_equals_the_greedy_loop(seed, box_count, by_smaller_area, monkeypatch):
    from pytest_leakage.models import suppression

    monkeypatch.setattr(suppression, "MAX_PAIRS_PER_STEP", 1000)
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-20, 40, (box_count, 2))
    boxes = torch.tensor(np.c_[corners, corners + rng.uniform(10, 40, corners.shape)]).float()
    scores, groups = (torch.tensor(rng.integers(high, size=box_count)) for high in (20, 3))
    overlaps = torchvision.ops.box_iou(boxes, boxes)
    if by_smaller_area:
        areas = torchvision.ops.box_area(boxes)
        overlaps *= (areas + areas[:, None]) / (1 + overlaps) / areas.minimum(areas[:, None])
    conflicts, expected = (overlaps > 0.5) & (groups == groups[:, None]), []
    for index in scores.argsort(descending=True, stable=True).tolist():
        if not conflicts[index, expected].any():
            expected.append(index)
    kept = suppression.suppress_overlaps(
        boxes, scores, groups, 0.5, by_smaller_area=by_smaller_area
    )
    assert kept.tolist() == expected
