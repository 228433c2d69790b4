"""Batches, precision and overlap in the pipeline of the built-in torch models."""

import threading

import numpy as np
import pytest
import toys
from gate_helpers import create_engine
from PIL import Image
from tiny_models import CPU_FLOAT32, compute_cosines, save_overflowing_vit

from pytest_leakage import LeakageError, ProbeSet
from pytest_leakage.models import MTCNN, ONNX, HuggingFace
from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.pipeline.cache import ModelCache

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("facenet_pytorch")
pytestmark = pytest.mark.usefixtures("cpu_float32")


@pytest.fixture(scope="module")
def faces():
    """Drawn faces of odd and even sizes, and images that have no face."""
    drawn = ProbeSet.drawn_faces(per_group=3).items
    images = [image.resize((100 + 3 * index, 121 - index)) for index, image in enumerate(drawn)]
    return to_probe_set([*images, Image.new("RGB", (90, 90)), Image.new("RGB", (9, 9))])


def to_probe_set(items):
    return ProbeSet(items, {"group": ["any"] * len(items)})


def test_results_do_not_depend_on_the_batch_size_or_on_padding(faces, vit, monkeypatch):
    monkeypatch.setattr("pytest_leakage.models.mtcnn.MAX_PADDING", {"cpu": 10})
    detector = MTCNN()
    assert detector(faces.items) == [detector([image])[0] for image in faces.items]
    results = []
    for batch_size in (1, 4, 256):
        monkeypatch.setattr("pytest_leakage.pipeline.loader.MAX_BATCH_SIZE", batch_size)
        results.append(create_engine(**CPU_FLOAT32).embed(faces, HuggingFace(vit[0]), detector))
    for result in results:
        assert result.kept.tolist() == [True] * 9 + [False] * 2
        assert np.allclose(result.vectors, results[0].vectors, atol=1e-5)


def test_crops_on_the_device_give_the_vectors_of_pillow_and_the_processor(faces, vit):
    directory, model, processor = vit

    def embed_images(images):
        assert all(isinstance(image, Image.Image) for image in images)
        return model(**processor(images=images, return_tensors="pt")).last_hidden_state[:, 0]

    actual, expected = (
        create_engine(**CPU_FLOAT32).embed(faces, embedder, MTCNN()).vectors
        for embedder in (HuggingFace(directory), embed_images)
    )
    assert np.allclose(actual, expected, atol=1e-5)


def test_operator_count_hardly_grows_with_the_batch():
    from operators import count_operators

    images = ProbeSet.drawn_faces(per_group=6).items[:16]
    small, large = count_operators(images[:4]), count_operators(images * 2)
    assert 500 < small < large < min(1.5 * small, 2500)


def test_detection_overlaps_with_embedding_and_cache_writes_block_neither(faces, vit, monkeypatch):
    monkeypatch.setattr("pytest_leakage.pipeline.loader.MAX_BATCH_SIZE", 4)
    calls, barrier, is_embedded = [], threading.Barrier(2, timeout=30), threading.Event()

    def intercept(owner, name, callback):
        original = getattr(owner, name)

        def run_intercepted(*arguments):
            calls.append(owner)
            callback(calls.count(owner))
            return original(*arguments)

        monkeypatch.setattr(owner, name, run_intercepted)

    intercept(MTCNN, "_run_model", lambda count: count == 2 and barrier.wait())
    intercept(HuggingFace, "_run_model", lambda n: barrier.wait() if n == 1 else is_embedded.set())
    intercept(ModelCache, "put_batch", lambda _: is_embedded.wait(30) or pytest.fail("blocked"))
    assert create_engine(**CPU_FLOAT32).embed(faces, HuggingFace(vit[0]), MTCNN()).kept.sum() == 9


def test_out_of_memory_halves_the_batches_of_both_models(faces, vit, monkeypatch):
    from pytest_leakage.models import regions

    expected = create_engine(**CPU_FLOAT32).embed(faces, HuggingFace(vit[0]), MTCNN())
    refused = set()
    for module in ("mtcnn", "preprocessing"):

        def gather_few_pixels(batch, device, module=module):
            if len(batch) > 1:
                refused.add(module)
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return regions.gather_pixels(batch, device)

        monkeypatch.setattr(f"pytest_leakage.models.{module}.gather_pixels", gather_few_pixels)
    actual = create_engine(**CPU_FLOAT32).embed(faces, HuggingFace(vit[0]), MTCNN())
    assert len(refused) == 2
    assert np.allclose(actual.vectors, expected.vectors, atol=1e-5)


@pytest.mark.parametrize(("free_bytes", "expected"), [(80e9, 256), (4e9, 64), (1e6, 1)])
def test_batch_size_follows_the_free_memory(monkeypatch, free_bytes, expected):
    from pytest_leakage.models.devices import ResolvedDevice
    from pytest_leakage.models.torch_backend import create_batch_sizer

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 80e9))
    assert create_batch_sizer(ResolvedDevice("cuda:0", "float16"), 256, 15e6).max_size == expected


def test_callable_is_retried_on_unmodified_images_after_running_out_of_memory():
    def embed_and_erase(images, max_count=3):
        vectors = toys.embed_colors(images)
        for image in images:
            image.paste(0, (0, 0, *image.size))
        if len(images) > max_count:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return vectors

    probe_set = toys.generate_probe_set(8)
    embeddings = create_engine().embed(probe_set, embed_and_erase)
    assert np.array_equal(
        embeddings.vectors, create_engine().embed(probe_set, toys.embed_colors).vectors
    )
    assert not any(check.status == "failed" for check in embeddings.provenance.checks)
    with pytest.raises(LeakageError, match="ran out of memory"):
        create_engine().embed(probe_set, lambda images: embed_and_erase(images, 0))


def test_float16_overflow_is_recomputed_for_those_images_alone(tmp_path):
    save_overflowing_vit(tmp_path)
    images = [Image.new("RGB", (32, 32), (127, 128, 127)), toys.generate_image(0)]
    half, full = (
        HuggingFace(tmp_path).process_images(images, DeviceRequest("cpu", precision))
        for precision in ("float16", "float32")
    )
    assert compute_cosines(half, full).min() > 0.999
    assert np.allclose(half, full, atol=1e-5, rtol=0) is False
    assert np.allclose(half[1], full[1], atol=1e-5)


def test_float16_overflow_is_reported_also_by_a_cached_run(project):
    save_overflowing_vit(project.path / "vit")
    project.write_settings(
        probe_set="drawn_faces", per_group=20, embedder="hf:./vit", detector="none"
    )
    project.write_gates("auc=0.6")
    for embedded_count in (60, 0):
        result = project.run("--leakage-precision=float16", "--leakage-device=cpu")
        result.stdout.fnmatch_lines(["*vit overflows in float16*"])
        assert project.measurement["timings"]["items_embedded"] == embedded_count
        assert "float32 on overflow" in project.measurement["model"]["precision"]
        assert project.verdicts == ["fail"]


@pytest.mark.usefixtures("tf32_enabled")
def test_tf32_is_off_during_inference_and_restored_afterwards(vit):
    owners, observed = (torch.backends.cuda.matmul, torch.backends.cudnn.conv), set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: observed.update(owner.fp32_precision for owner in owners)
    ):
        MTCNN()([toys.generate_image(0)])
        HuggingFace(vit[0])([toys.generate_image(0)])
    assert observed == {"ieee"}
    assert {owner.fp32_precision for owner in owners} == {"tf32"}
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("orientation", [1, 6])
def test_large_jpeg_is_searched_at_reduced_size_and_a_callable_gets_full_resolution(
    tmp_path, vit, monkeypatch, orientation
):
    photos, exif = [], Image.Exif()
    exif[0x0112] = orientation
    for index, (face, side) in enumerate(
        zip(ProbeSet.drawn_faces(1).items, (900, 900, 300), strict=True)
    ):
        photo = Image.new("RGB", (1200, 1000), "grey")
        photo.paste(face.resize((side, side)), (250, 50))
        photos.append(tmp_path / f"{index}.jpg")
        photo.rotate(90 * (orientation == 6), expand=True).save(photos[-1], exif=exif, quality=95)
    detector, crops = MTCNN(max_side=600), []
    expected = [face.box for face in detector([Image.open(path) for path in photos])]

    def embed_images(images):
        crops.extend(images)
        return HuggingFace(vit[0])(images)

    full = create_engine(**CPU_FLOAT32).embed(to_probe_set(photos), embed_images, detector)
    expected_sizes = np.diff(np.reshape(expected, (-1, 2, 2)), axis=1)[:, 0]
    assert np.allclose([crop.size for crop in crops[:3]], expected_sizes, rtol=0.1)

    decoded_sides, load_end = [], Image.open(photos[0]).__class__.load_end
    monkeypatch.setattr(
        "PIL.JpegImagePlugin.JpegImageFile.load_end",
        lambda image: decoded_sides.append(max(image.size)) or load_end(image),
    )
    monkeypatch.setattr("pytest_leakage.pipeline.checks.MIN_SAMPLE_SIZE", 4)
    reduced = create_engine(**CPU_FLOAT32).embed(
        to_probe_set(photos), HuggingFace(vit[0]), detector
    )
    assert sorted(decoded_sides) == [600, 600, 600, 1200]  # only the small face needs all pixels
    assert compute_cosines(full.vectors, reduced.vectors).min() > 0.999


def test_vector_from_a_reduced_crop_is_not_reused_for_another_detector(tmp_path, vit):
    ProbeSet.drawn_faces(1).items[0].resize((1200, 1200)).save(path := tmp_path / "photo.jpg")
    engine, embedder, detector = (
        create_engine(**CPU_FLOAT32),
        HuggingFace(vit[0]),
        MTCNN(max_side=600),
    )
    with engine.open_detection_pipeline([path], detector) as (pipeline, request):
        list(pipeline.iter_sources(pipeline.loader.keys, request))
    for model in (detector, lambda images: list(pipeline.faces.values())):
        assert engine.embed(to_probe_set([path]), embedder, model).provenance.embedded_count == 1


def test_alignment_of_a_large_face_is_anti_aliased_after_mtcnn_only(tmp_path):
    onnx_models = pytest.importorskip("onnx_models")
    path = onnx_models.save_model(
        tmp_path / "pixels.onnx", "(float[N, 3, 48, 48] x) => (float[N, D] y) { y = Flatten (x) }"
    )
    clean = ProbeSet.drawn_faces(1).items[0].resize((600, 600))
    checkerboard = np.indices((600, 600)).sum(axis=0)[..., None] % 2 * 40 - 20
    noisy = Image.fromarray((np.asarray(clean) + checkerboard).clip(0, 255).astype(np.uint8))
    embedder, roughness = ONNX(path, align=True), []
    for detector in (MTCNN(), lambda images: MTCNN()(images)):
        (vector,) = create_engine().embed(to_probe_set([noisy]), embedder, detector).vectors
        roughness.append(np.median(np.abs(np.diff(vector))))
    assert 2 * roughness[0] < roughness[1]


def test_small_face_in_a_large_image_is_found_by_the_fine_levels(monkeypatch):
    face, images = ProbeSet.drawn_faces(1).items[0], []
    for side in (36, 120, 500):
        images.append(Image.new("RGB", (900, 600), "grey"))
        images[-1].paste(face.resize((side, side)), (300, 50))
    faces = MTCNN()(images)
    monkeypatch.setattr("pytest_leakage.models.mtcnn_cascade.MAX_COARSE_LEVEL_PIXELS", np.inf)
    assert all(faces)
    assert faces == MTCNN()(images)
