"""Build one attribution map per group for a leakage attacker, through the embedder it attacked.

Each map averages the explanations of several identities, so that it identifies none of them.
"""

import base64
import io
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from pytest_leakage.attackers.cross_fitting import AddedAttackers, cross_fit_attackers
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.items import are_images
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.errors import LeakageError
from pytest_leakage.explain import segmentation
from pytest_leakage.explain.perturbation import ImagePerturber, SoftMask, prepare_image
from pytest_leakage.explain.sampling import select_rows_by_group
from pytest_leakage.explain.scores import to_log_odds
from pytest_leakage.explain.surrogate import (
    Design,
    Surrogate,
    build_design,
    fit_surrogate,
    validate_sample_count,
)
from pytest_leakage.explain.visualization import draw_overlay
from pytest_leakage.models.callables import to_transformed_embedder
from pytest_leakage.models.devices import DeviceRequest
from pytest_leakage.pipeline.batch import ImageBatch, stack_vectors
from pytest_leakage.pipeline.engine import Engine
from pytest_leakage.pipeline.inference import DetectionPipeline
from pytest_leakage.pipeline.stage import EMBEDDER, call_model
from pytest_leakage.stats.group_index import EmbeddingGroupIndex
from pytest_leakage.stats.sample import FOLD_COUNT, Sample
from pytest_leakage.utils.arrays import Bools, Floats, Ints
from pytest_leakage.utils.validation import validate_integer

DEFAULT_IDENTITIES_PER_MAP = 8
MIN_IDENTITIES_PER_MAP = FOLD_COUNT
MAX_IDENTITIES_PER_MAP = 1000
MAX_RELATIVE_DISTANCE = 0.5  # of the mean distance to the other items' vectors
MAX_RELATIVE_WEIGHT = 1.5  # times the median image's total absolute weight
FACE_MAP_SIDE = 96
MEAN_MAP_SIDE = 24
MEAN_MAP_SIGMA = 1.0  # in cells of the mean map
THUMBNAIL_SIDE = 128
MAX_THUMBNAILS_PER_GROUP = 4
STABILITY_SPLITS = 50
UNEXPLAINED_HINT = (
    "For the others, the embedder rejected most perturbations or the score was constant."
)


@dataclass(frozen=True, eq=False)
class FaceMap:
    """One image's explanation, resampled to a square of `FACE_MAP_SIDE` cells.

    Attributes:
        face_density: The weight per unit area on the face, and 0 elsewhere.
        background_density: The weight per unit area off the face, and 0 elsewhere.
        face_coverage: The fraction of each cell that is on the face.
        r_squared: The surrogate's cross-validated R².
        thumbnail: The crop with its weights overlaid, if requested.
        valid_fraction: The fraction of the crop that is not alignment padding.
    """

    face_density: Floats
    background_density: Floats
    face_coverage: Floats
    r_squared: float
    thumbnail: Image.Image | None
    valid_fraction: float = 1.0


@dataclass(frozen=True)
class AttackerMaps:
    """The per-image explanations of one attacker, by group."""

    attacker: str
    samples: int
    by_group: dict[str, list[FaceMap]]

    def compute_averages(self) -> dict[str, Any]:
        """Return the mean face outline, and each group's mean map and metrics, as JSON data."""
        mean_maps = {name: compute_mean_map(maps) for name, maps in self.by_group.items()}
        scale = max(np.abs(mean_map).max() for mean_map in mean_maps.values())
        groups = {
            name: _summarize_group(maps, mean_maps[name].astype(float) / scale)
            for name, maps in self.by_group.items()
        }
        coverages = [face.face_coverage for maps in self.by_group.values() for face in maps]
        return {
            "attacker": self.attacker,
            "samples": self.samples,
            "outline": _fit_ellipse(np.mean(coverages, axis=0)),
            "groups": groups,
        }


class Crop(NamedTuple):
    """The embedder's input. `valid_mask` is false on padding that an alignment added."""

    image: Image.Image
    face_mask: Bools
    valid_mask: Bools


class CropEmbedder:
    """Reproduces the crops of the measured run, and embeds their perturbations."""

    def __init__(self, pipeline: DetectionPipeline, request: DeviceRequest, embedder: Any) -> None:
        self._pipeline, self._request, self._embedder = pipeline, request, embedder
        # The innermost embedder determines how faces are cropped.
        while wrapper := to_transformed_embedder(embedder):
            embedder = wrapper.embedder
        self._inner_embedder = embedder
        deque(pipeline.iter_sources(pipeline.loader.unique_keys, request), maxlen=0)

    def load_crop(self, key: str) -> Crop:
        """Return the embedder's input for `key`, with its masks.

        The box fills a crop, so the face mask is the box's inscribed ellipse, cropped or aligned
        like the image. Without a detector, the box is the whole image.
        """
        (batch,) = self._pipeline.iter_sources([key], self._request)
        embedder = self._inner_embedder
        original, face = self._pipeline.select_resolution(embedder, key, batch.items[0])
        left, top, right, bottom = face.box if face else (0, 0, *original.size)
        ellipse = Image.new("RGB", original.size)
        ImageDraw.Draw(ellipse).ellipse((left, top, right - 1, bottom - 1), fill="white")
        image, *masks = (
            prepare_image(self._pipeline.crop_face(embedder, key, source, face))[0]
            for source in (original, ellipse, Image.new("RGB", ellipse.size, "white"))
        )
        return Crop(image, *(np.asarray(mask.convert("L")) > 127 for mask in masks))

    def embed_batches(self, key: str, batches: Iterable[list[Image.Image]]) -> tuple[Floats, Bools]:
        """Return the finite vectors of one item's perturbations, and the mask of those kept."""
        name = self._pipeline.loader.describe_item(key)
        outputs = [
            call_model(EMBEDDER, self._embedder, ImageBatch.from_items(images, name), self._request)
            for images in batches
        ]
        kept_mask = np.concatenate([output.kept for output in outputs])
        vectors = stack_vectors([vector for output in outputs for vector in output.vectors])
        is_finite = np.isfinite(vectors).all(axis=1)
        kept_mask[kept_mask] = is_finite
        return vectors[is_finite], kept_mask


def explain_attacker(
    probe_set: ProbeSet,
    embedder: Any,
    detector: Any,
    embeddings: Embeddings,
    attribute: str | Sequence[str] | None,
    attacker: str,
    added_attackers: AddedAttackers,
    *,
    seed: int = 0,
    per_group: int = DEFAULT_IDENTITIES_PER_MAP,
    samples: int = 48,
    with_faces: bool = False,
    engine: Engine | None = None,
) -> AttackerMaps:
    """Explain the true group's log-odds for `per_group` identities in each group.

    Each image is explained from `samples` perturbations, with the cross-fitted `attacker` for which
    its identity was held out. `with_faces` adds thumbnails of real faces to the result. `engine`
    supplies the device, the detector's cache and the progress display.
    """
    per_group = validate_integer(
        "per_group", per_group, MIN_IDENTITIES_PER_MAP, MAX_IDENTITIES_PER_MAP
    )
    samples = validate_sample_count(samples)
    _require_source_images(probe_set, embeddings, detector)
    index = EmbeddingGroupIndex(embeddings, attribute)
    sample = index.sample
    # The second half are replacements for images that cannot be explained.
    group_rows = select_rows_by_group(sample, 2 * per_group, np.random.default_rng(seed))
    for name, rows in zip(index.group_names, group_rows, strict=True):
        _require_identities(name, len(rows), "Add identities, or merge groups with regroup().")
    all_rows = np.concatenate(group_rows)
    items = [probe_set.items[row] for row in index.rows[index.measured_indices[all_rows]]]
    task, total = "explaining the attacker", per_group * len(group_rows)
    engine = engine or Engine()
    engine.observer.report_progress(task, 0, total)
    by_group: dict[str, list[FaceMap]] = {}
    with engine.open_detection_pipeline(items, detector) as (pipeline, request):
        model = CropEmbedder(pipeline, request, embedder)
        row_keys = zip(all_rows, pipeline.loader.keys, strict=True)
        if not (keys := {row: key for row, key in row_keys if pipeline.is_detected(key)}):
            raise LeakageError(
                f"the detector found no face in any of {len(items):,} previously embedded images."
            )
        mean_face = _compute_mean_face(map(model.load_crop, keys.values()))
        [cross_fit] = cross_fit_attackers(sample, [attacker], added_attackers, seed)

        def explain_row(row: int, key: str) -> FaceMap | None:
            crop = image, _, valid_mask = model.load_crop(key)
            vectors, _ = model.embed_batches(key, [[image.copy()]])
            _require_same_vector(vectors, sample, row, all_rows)
            predict = cross_fit.fitted_attackers[cross_fit.folds[row]].predict_scores
            segments = _segment_crop(crop, samples)
            fill = Image.composite(mean_face.resize(image.size), image, Image.fromarray(valid_mask))
            single_region = np.zeros(segments.max() + 1, dtype=bool)
            design = build_design(single_region, samples, np.random.default_rng([seed, row]))
            # Under strong leakage a soft mask may change no k-NN vote, so try a hard mask next.
            for soft_mask in (SoftMask(segments), None):
                perturber = ImagePerturber(image, segments, fill, soft_mask)
                vectors, kept_mask = model.embed_batches(key, perturber.iter_batches(design.matrix))
                if kept_mask.mean() < 0.5:
                    return None
                scores = np.zeros((len(kept_mask), 1))
                attacker_scores = predict(vectors)[attacker].astype(float)
                scores[kept_mask] = to_log_odds(attacker_scores, [sample.groups[row]])
                weights = design.kernel_weights * kept_mask.reshape(design.kernel_weights.shape)
                surrogate = fit_surrogate(Design(design.visibility, weights), scores)
                if surrogate.weights.any():
                    return _create_face_map(crop, segments, surrogate, with_faces)
            return None

        for name, rows in zip(index.group_names, group_rows, strict=True):
            face_maps = by_group[name] = []
            for row in rows:
                is_needed = len(face_maps) < per_group and row in keys
                if is_needed and (face_map := explain_row(row, keys[row])):
                    face_maps.append(face_map)
                    engine.observer.report_progress(task, sum(map(len, by_group.values())), total)
            _require_identities(name, len(face_maps), UNEXPLAINED_HINT)
    engine.observer.report_progress(task, total, total)
    return AttackerMaps(attacker, samples, by_group)


def compute_mean_map(face_maps: Sequence[FaceMap]) -> Floats:
    """Return the mean weight density, downsampled to `MEAN_MAP_SIDE` and blurred."""
    face_density, background_density = _compute_mean_densities(face_maps)
    density = _resize_to_square(face_density + background_density, MEAN_MAP_SIDE)
    return np.asarray(gaussian_filter(density, MEAN_MAP_SIGMA))


def compute_face_fraction(face_maps: Sequence[FaceMap]) -> float:
    """Return the fraction of absolute weight on the face, after averaging to cancel noise."""
    face_weight, background_weight = np.abs(_compute_mean_densities(face_maps)).sum(axis=(1, 2))
    return float(face_weight / (face_weight + background_weight))


def compute_stability(face_maps: Sequence[FaceMap]) -> float:
    """Return the mean split-half correlation of the mean map. Near 0, the map is noise."""
    rng, correlations = np.random.default_rng(0), []
    for _ in range(STABILITY_SPLITS):
        halves = np.array_split(rng.permutation(len(face_maps)), 2)
        maps = [compute_mean_map([face_maps[index] for index in half]).ravel() for half in halves]
        correlations.append(np.min(np.corrcoef(maps)) if all(map(np.ptp, maps)) else 0.0)
    return float(np.mean(correlations))


def _require_source_images(probe_set: ProbeSet, embeddings: Embeddings, detector: Any) -> None:
    if detector is None and not are_images(probe_set.items):
        item_type = type(probe_set.items[0]).__name__
        raise LeakageError(f"only images can be explained, but probe_set has {item_type} items.")
    if len(probe_set) != len(embeddings):
        raise LeakageError(
            f"embeddings has {len(embeddings):,} items, but probe_set has {len(probe_set):,}. "
            "Only embeddings that were computed from probe_set can be explained."
        )
    segmentation.require_segmentation_extra()


def _require_identities(group: str, identity_count: int, hint: str) -> None:
    if identity_count < MIN_IDENTITIES_PER_MAP:
        raise LeakageError(
            f"a map must average at least {MIN_IDENTITIES_PER_MAP} identities to be anonymous, but "
            f"group {group!r} has {identity_count} that can be explained. {hint}"
        )


def _require_same_vector(recomputed: Floats, sample: Sample, row: int, all_rows: Ints) -> None:
    """Raise if `recomputed` differs from the measured vector. It is empty for a rejected image."""
    measured = sample.vectors[row]
    mean_distance = np.linalg.norm(sample.vectors[all_rows] - measured, axis=1).mean()
    if not len(recomputed):
        return
    is_same_shape = recomputed[0].shape == measured.shape
    distance = np.linalg.norm(recomputed[0] - measured) if is_same_shape else np.inf
    if distance > (tolerance := MAX_RELATIVE_DISTANCE * mean_distance):
        raise LeakageError(
            f"the embedder does not reproduce the measured vectors (distance {distance:.3g}, "
            f"maximum {tolerance:.3g}). Pass the probe_set, embedder and detector that computed "
            "embeddings."
        )


def _compute_mean_face(crops: Iterable[Crop]) -> Image.Image:
    """Return the fill image. A superpixel's mean color would preserve skin and hair color."""
    shape = FACE_MAP_SIDE, FACE_MAP_SIDE
    pixel_sums, weight_sums = np.zeros((*shape, 3)), np.zeros((*shape, 1))
    for crop in crops:
        weights = _resize_to_square(crop.valid_mask)[..., None]
        pixel_sums += weights * np.asarray(crop.image.resize(shape))
        weight_sums += weights
    return Image.fromarray((pixel_sums / np.maximum(weight_sums, 1e-9)).round().astype(np.uint8))


def _segment_crop(crop: Crop, sample_count: int) -> Ints:
    """Return superpixels, allocated to the face and the background in proportion to area."""
    image, face_mask, valid_mask = crop
    total = min(sample_count // 3, segmentation.MAX_SUPERPIXELS)
    background_count = int(np.clip(round(total * (~face_mask)[valid_mask].mean()), 4, total - 4))
    segments = segmentation.split_segments(segmentation.segment_image(image, total), face_mask)
    max_counts = background_count, total - background_count
    return segmentation.merge_small_segments(segments, face_mask, max_counts, valid_mask)


def _create_face_map(crop: Crop, segments: Ints, surrogate: Surrogate, with_face: bool) -> FaceMap:
    (image, face_mask, valid_mask), weights = crop, surrogate.weights[0]
    areas = np.maximum(np.bincount(segments.ravel(), valid_mask.ravel()), 1)
    density = (weights * segments.size / areas)[segments] * valid_mask
    thumbnail = draw_overlay(image, segments, weights, THUMBNAIL_SIDE) if with_face else None
    face, background, coverage = map(
        _resize_to_square, (density * face_mask, density * ~face_mask, face_mask)
    )
    r_squared, valid_fraction = float(surrogate.r_squared[0]), float(valid_mask.mean())
    return FaceMap(face, background, coverage, r_squared, thumbnail, valid_fraction)


def _resize_to_square(values: Any, side: int = FACE_MAP_SIDE) -> Floats:
    image = Image.fromarray(np.asarray(values, dtype=np.float32))
    return np.asarray(image.resize((side, side), Image.Resampling.BOX))


def _compute_mean_densities(face_maps: Sequence[FaceMap]) -> Floats:
    """Return the mean face and background densities. Weights are capped so no image dominates."""
    densities = np.array([(face.face_density, face.background_density) for face in face_maps])
    totals = np.abs(densities).sum(axis=(1, 2, 3))
    scales = np.minimum(MAX_RELATIVE_WEIGHT * np.median(totals) / totals, 1)
    return np.asarray(np.tensordot(scales, densities, axes=1) / len(face_maps))


def _summarize_group(face_maps: Sequence[FaceMap], scaled_map: Floats) -> dict[str, Any]:
    face_fraction = round(compute_face_fraction(face_maps), 3)
    face_area = np.mean([face.face_coverage / face.valid_fraction for face in face_maps])
    thumbnails = [face.thumbnail for face in face_maps[:MAX_THUMBNAILS_PER_GROUP]]
    return {
        "images": len(face_maps),
        "map": (scaled_map.round(2) + 0.0).tolist(),  # adding 0.0 turns -0.0 into 0.0
        "on_face": face_fraction,
        "off_face": round(1 - face_fraction, 3),
        "face_area": round(float(face_area), 3),
        "fit": round(float(np.mean([face.r_squared for face in face_maps])), 3),
        "stability": round(compute_stability(face_maps), 2),
        "faces": [_to_data_uri(thumbnail) for thumbnail in thumbnails if thumbnail],
    }


def _fit_ellipse(coverage: Floats) -> dict[str, float]:
    """Return the SVG ellipse with the moments of `coverage`. A radius is 2 standard deviations."""
    positions = (np.arange(len(coverage)) + 0.5) / len(coverage)
    ellipse: dict[str, float] = {}
    for axis, name in enumerate("xy"):
        marginal = coverage.sum(axis=axis)
        center = np.average(positions, weights=marginal)
        radius = 2 * np.sqrt(np.average((positions - center) ** 2, weights=marginal))
        ellipse |= {f"c{name}": round(float(center), 3), f"r{name}": round(float(radius), 3)}
    return ellipse


def _to_data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
