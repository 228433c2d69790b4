"""Convert what a user's detector or embedder returns to one face or vector per item."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_leakage.data.embeddings import to_float_array
from pytest_leakage.data.images import Face
from pytest_leakage.errors import UsageError
from pytest_leakage.utils.arrays import Floats
from pytest_leakage.utils.validation import validate_dimension_count


def split_output(output: Any, item_count: int, role_name: str) -> list[Any]:
    """Return a model's `output` for a batch of `item_count` items as one result per item."""
    if not isinstance(output, Mapping) and hasattr(output, "to_numpy"):
        output = output.to_numpy()
    if isinstance(output, Mapping | str) or not np.iterable(output):
        hint = "It receives a list of items, and must return a list or an array."
        if isinstance(output, Mapping):
            hint = "Return the entry that holds the results."
        raise UsageError(
            f"the {role_name} must return one result per item, not a {type(output).__name__}. "
            f"{hint}",
            f"its keys are {list(output)!r:.200}" if isinstance(output, Mapping) else "",
        )
    rows = list(output)
    if len(rows) != item_count:
        hint = "Return one result per item, in input order, with None for a rejected item."
        if rows and np.shape(rows[0] if hasattr(rows[0], "shape") else ())[:1] == (item_count,):
            hint = (
                "The first has a row per item, as when a model has several outputs or a "
                "session's run() returns a list. Return one of them, such as outputs[0]."
            )
        raise UsageError(
            f"the {role_name} returned {len(rows)} results for {item_count} items. {hint}"
        )
    return rows


def to_face(result: Any) -> Face | None:
    """Return the face in a detector's `result` for one image. Of several, return the largest."""
    if _is_empty(result):
        return None
    faces = map(_convert_face, result if isinstance(result, list | tuple) else [result])
    return max(faces, key=lambda face: (face.box[2] - face.box[0]) * (face.box[3] - face.box[1]))


def to_vector(result: Any) -> Floats | None:
    """Return the vector in an embedder's `result` for one item, or None if it was rejected."""
    if _is_empty(result):
        return None
    if isinstance(result, list | tuple) and isinstance(result[0], Mapping):
        if len(result) > 1:
            raise UsageError(
                f"the embedder returned {len(result)} faces for one item. Return the embedding "
                "of one, such as the largest."
            )
        (result,) = result
    # A face of insightface or DeepFace is a mapping.
    if isinstance(result, Mapping) and (result := result.get("embedding")) is None:
        raise UsageError(
            "the embedder returned a mapping with no 'embedding' for one item. Return the "
            "vector. insightface sets that entry only if its recognition model is loaded."
        )
    if isinstance(result, Face):
        raise UsageError("the embedder returned a Face, not a vector. Pass it as the detector.")
    vector = to_float_array(result)
    if not vector.size or vector.size != max(vector.shape, default=1):
        raise UsageError(
            f"the embedder returned an array of shape {vector.shape} for one item. If it has a row "
            "per face, return one row. If it holds tokens or a feature map, pool or flatten it."
        )
    validate_dimension_count(vector.size)
    return vector.ravel()


def _is_empty(result: Any) -> bool:
    """Return whether `result` is None, or a list or array of zero faces."""
    if isinstance(result, list | tuple):
        return not result
    return result is None or (getattr(result, "shape", None) or ())[:1] == (0,)


def _convert_face(value: Any) -> Face:
    if isinstance(value, Face):
        return value
    packages = [base.__module__.partition(".")[0] for base in type(value).__mro__]
    if isinstance(value, Mapping) and "insightface" in packages:
        return Face(value.get("bbox"), value.get("kps"))
    type_name = f"{packages[0]}.{type(value).__name__}".removeprefix("builtins.")
    raise UsageError(
        "the detector must return a Face, a list of them or None for each image, but its result "
        f"contains a {type_name}. Libraries order a box's coordinates differently, so wrap it: "
        "pytest_leakage.Face((left, top, right, bottom), landmarks)."
    )
