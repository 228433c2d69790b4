"""--leakage-save-errors: write a gate's error cases as a table and a page of thumbnails.

The files show faces and name people, so they are for local use only.
"""

import base64
import csv
import io
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import ImageDraw

from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.images import Face, LazyImage
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.errors import LeakageError, UsageError, escape_unprintable, format_exception
from pytest_leakage.gates.error_cases import CaseItem, ErrorCase, ItemRegistry, list_error_cases
from pytest_leakage.gates.evaluator import GateEvaluator
from pytest_leakage.pipeline.engine import Engine
from pytest_leakage.utils.arrays import get_cpu_count, select_evenly_spaced
from pytest_leakage.utils.files import hash_json

TABLE_NAME, PAGE_NAME = "errors.csv", "errors.html"
ITEM_COLUMNS = ("item", "identity", "group", "row")
ITEM_PREFIXES = ("", "other_", "returned_")
THUMBNAIL_SIDE = 144
MAX_SECTION_CASES = 12
MAX_PAGE_CASES = 600
MAX_DECODER_THREADS = 4
FACE_COLOR = "#00e676"
FORMULA_PREFIXES = tuple("=+-@\t\r")


class ErrorExporter:
    """Each evaluation has its own subdirectory, so that parallel workers share no file."""

    def __init__(self, directory: Path, report_directory: Path) -> None:
        if directory.resolve().is_relative_to(report_directory.resolve()):
            raise UsageError(
                "leakage_save_errors is inside the directory leakage_report, which is meant to be "
                "published, but the errors show faces and names. Choose another directory."
            )
        self._directory = directory
        self._registry: ItemRegistry = {}
        self._detectors: dict[object, Any] = {}
        """By the content keys of the items, and the detector's description."""

    def record_items(
        self, embeddings: Embeddings, probe_set: ProbeSet, detector: Any = None
    ) -> None:
        """Remember the images of `embeddings`, and of vectors that a remedy derives from them."""
        self._registry[embeddings.provenance.item_keys] = probe_set.items
        self._detectors[_get_detector_key(embeddings.provenance)] = detector

    def save_errors(self, evaluator: GateEvaluator, data: Any, test: str, number: int) -> None:
        """Replace the files of evaluation `number` of `test`."""
        if (cases := list_error_cases(evaluator, data, self._registry)) is None:
            return
        slug = re.sub(r"\W+", "-", test.rpartition("::")[2], flags=re.ASCII).strip("-")[:60]
        directory = self._directory / f"{slug}-{hash_json(test, number)[:8]}"
        files, detector = {}, self._detectors.get(_get_detector_key(evaluator.index.provenance))
        if cases:
            files = {
                TABLE_NAME: _format_table(cases),
                PAGE_NAME: _render_page(cases, evaluator, test, detector),
            }
        paths = [directory / name for name, text in files.items() if text]
        subject = f"{test}, {evaluator.request.spec.key} by {evaluator.index.attribute}"
        outcome = str(paths[-1]) if paths else "none"
        try:
            for name in (TABLE_NAME, PAGE_NAME):
                (directory / name).unlink(missing_ok=True)
            for path in paths:
                self._write_private_file(path, files[path.name])
        except OSError as error:  # the verdict does not depend on these files
            outcome = f"cannot be saved ({format_exception(error)})"
        evaluator.context.engine.observer.add_terminal_message(f"errors of {subject}: {outcome}")

    def _write_private_file(self, path: Path, text: str) -> None:
        # An existing directory, such as the project's, must not become ignored as a whole.
        for directory in (self._directory, path.parent):
            if directory == path.parent or not directory.exists():
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                (directory / ".gitignore").write_text("*\n")
        path.touch(mode=0o600)
        # Excel needs the byte order mark to read UTF-8.
        path.write_text(text, "utf-8-sig", errors="backslashreplace", newline="")


def _get_detector_key(provenance: Provenance) -> object:
    return provenance.item_keys, repr(provenance.detector)


def _format_table(cases: list[ErrorCase]) -> str:
    """Return CSV. `row` counts from 1, and a spreadsheet runs no text as a formula."""
    prefixes = ITEM_PREFIXES[: max(len(case.items) for case in cases)]
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["error", "score", *(x + name for x in prefixes for name in ITEM_COLUMNS)])
    for case in cases:
        cells: list[object] = [case.kind, "" if case.score is None else f"{case.score:.7g}"]
        for item in case.items:
            texts = item.name, item.identity, item.group
            cells += [*("'" * x.startswith(FORMULA_PREFIXES) + x for x in texts), item.row + 1]
        writer.writerow(cells + [""] * len(ITEM_COLUMNS) * (len(prefixes) - len(case.items)))
    return text.getvalue()


def _render_page(cases: list[ErrorCase], evaluator: GateEvaluator, test: str, detector: Any) -> str:
    """Return HTML, or "" if no item is an image."""
    sections: defaultdict[tuple[str, str], list[ErrorCase]] = defaultdict(list)
    for case in cases:
        sections[case.items[0].group, case.kind].append(case)
    max_cases = min(max(MAX_PAGE_CASES // len(sections), 1), MAX_SECTION_CASES)
    groups: dict[str, list[Any]] = {label: [] for label in evaluator.index.group_labels}
    items: dict[str, CaseItem] = {}
    for (group, kind), members in sections.items():
        shown = members[:max_cases]
        if kind == "rejected":  # they have no order, and adjacent ones often show one person
            shown = [members[x] for x in select_evenly_spaced(len(members), 2 * max_cases)]
        groups.setdefault(group, []).append((kind, shown, len(members)))
        items |= {x.key: x for case in shown for x in case.items if x.source is not None}
    faces = _find_faces(items.values(), detector, evaluator.context.engine)
    with ThreadPoolExecutor(min(get_cpu_count(), MAX_DECODER_THREADS)) as pool:
        encoded = pool.map(_encode_thumbnail, items.values(), map(faces.get, items))
        thumbnails = dict(zip(items, encoded, strict=True))
    if not any(thumbnails.values()):
        return ""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    return environment.get_template(PAGE_NAME).render(
        test=test,
        attribute=evaluator.index.attribute,
        model=evaluator.index.provenance.embedder.name,
        parity=getattr(evaluator, "parity", None),
        groups={label: listed for label, listed in groups.items() if listed},
        thumbnails=thumbnails,
        has_faces=any(faces.values()),
        table_name=TABLE_NAME,
        side=THUMBNAIL_SIDE,
    )


def _find_faces(items: Iterable[CaseItem], detector: Any, engine: Engine) -> dict[str, Face | None]:
    """Return the faces by content key, from the cache if it has them."""
    if detector is None or not (sources := [item.source for item in items]):
        return {}
    try:
        with engine.open_detection_pipeline(sources, detector) as (pipeline, request):
            keys = [key for key in pipeline.loader.unique_keys if key not in pipeline.faces]
            deque(pipeline.iter_sources(keys, request), maxlen=0)
            return pipeline.faces
    except LeakageError:  # a file was removed after it was embedded
        return {}


def _encode_thumbnail(item: CaseItem, face: Face | None) -> str | None:
    """Return a JPEG in Base64. None if the item is no image, or has changed since it was read."""
    try:
        image = LazyImage(item.source, item.row, item.key).decode()
    except LeakageError:
        return None
    original_size, scale = image.size, THUMBNAIL_SIDE / max(image.size)
    width, height = (max(round(side * scale), 1) for side in original_size)
    image = image.resize((width, height), reducing_gap=2)
    if face:  # a wrong detection explains many errors that the image alone does not
        face, canvas = face.rescale(original_size, image.size), ImageDraw.Draw(image)
        canvas.rectangle(face.box, outline=FACE_COLOR)
        for point in face.landmarks or ():
            canvas.circle(point, 1.5, FACE_COLOR)
    image.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()
