"""The file format of a remedy: plain arrays in an .npz archive, described by a JSON header.

The string keys in this module define format 1. They are independent of the dataclass field names.
The header key "signatures" and its two arrays are optional.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from pytest_leakage.errors import LeakageError, UsageError, format_exception
from pytest_leakage.remedies.network import ClassificationLayer, Layer, Network
from pytest_leakage.remedies.overlap import GRID_AXIS_COUNT, SignatureRecord, TrainingRecord
from pytest_leakage.utils.files import write_file_atomically
from pytest_leakage.utils.validation import validate_count

FORMAT_VERSION = 1
MAX_UNCOMPRESSED_BYTES = 1_000_000_000

type Components = tuple[str, Network, TrainingRecord, ClassificationLayer | None]


def write_remedy(path: Path, components: Components) -> None:
    """Write a remedy's name, network, training record and classification layer to `path`."""
    name, network, record, classifier = components
    header = {
        "remedy_format": FORMAT_VERSION,
        "name": name,
        "rectify": [layer.has_relu for layer in network.layers],
        "adds_input": network.is_residual,
        "salt": record.salt,
        "has_people": record.has_identities,
        "has_content_keys": record.has_content_keys,
        "classifier": None,
    }
    arrays: dict[str, Any] = {"names": record.name_hashes, "cells": record.cell_hashes}
    arrays["grid"] = record.grid
    for index, layer in enumerate(network.layers):
        arrays |= {f"weight_{index}": layer.weight, f"bias_{index}": layer.bias}
    if classifier:
        header["classifier"] = {
            "task": classifier.task,
            "classes": classifier.classes,
            "attribute": classifier.conditioning_attributes,
            "groups": classifier.groups,
        }
        arrays |= {"weight_last": classifier.layer.weight, "bias_last": classifier.layer.bias}
        arrays["offsets"] = classifier.group_offsets
    if signatures := record.signatures:
        header["signatures"] = {"step_size": signatures.step_size}
        arrays["image_hashes"] = signatures.image_hashes
        arrays["vector_hashes"] = signatures.vector_hashes
    buffer = io.BytesIO()
    np.savez(buffer, header=np.array(json.dumps(header)), **arrays)
    try:
        write_file_atomically(path, buffer.getvalue())
    except OSError as error:
        raise LeakageError(
            "the remedy cannot be saved. path must be in a writable directory with free space.",
            f"{path}: {format_exception(error)}",
        ) from None


def read_remedy(path: Path) -> Components:
    """Read and validate the components that `write_remedy` wrote to `path`."""
    try:
        return _decode_components(_read_arrays(path))
    except LeakageError as error:
        raise UsageError(error.public, str(path)) from None
    except FileNotFoundError:
        raise UsageError("path does not exist. Call remedy.save(path) first.", str(path)) from None
    except Exception as error:  # zipfile, zlib, json and numpy have no common base class
        raise UsageError(
            "the file at path is corrupt or not a saved remedy. Restore it, or refit and save it.",
            f"{path}: {format_exception(error)}",
        ) from None


def _read_arrays(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
        validate_count(size, MAX_UNCOMPRESSED_BYTES, "bytes", "Check that path is a saved remedy.")
        # Reading a member completely verifies its checksum.
        return {
            name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
            for name in archive.namelist()
        }


def _decode_components(arrays: dict[str, Any]) -> Components:
    header = json.loads(arrays["header"].item())
    if (version := header["remedy_format"]) != FORMAT_VERSION:
        raise UsageError(
            f"the remedy was saved in format {int(version)}, but this version reads format "
            f"{FORMAT_VERSION}. Upgrade pytest-leakage, or refit the remedy."
        )

    def get_floats(key: str, *shape: int) -> Any:
        array = arrays[key]
        is_valid = array.shape == shape and array.dtype.kind == "f" and np.isfinite(array).all()
        _require_valid_value(is_valid, key)
        return array

    def get_hashes(key: str) -> Any:
        _require_valid_value(arrays[key].ndim == 1 and arrays[key].dtype == np.int64, key)
        return arrays[key]

    def decode_layer(suffix: int | str, input_size: int, has_relu: bool = False) -> Layer:
        output_size = len(arrays[f"bias_{suffix}"])
        weight = get_floats(f"weight_{suffix}", input_size, output_size)
        return Layer(weight, get_floats(f"bias_{suffix}", output_size), has_relu)

    input_size = width = len(arrays["weight_0"])
    layers = []
    for index, has_relu in enumerate(header["rectify"]):
        layers.append(decode_layer(index, width, bool(has_relu)))
        width = len(layers[-1].bias)
    network = Network(tuple(layers), bool(header["adds_input"]))
    _require_valid_value(bool(layers) and width > 0, "the last layer")
    _require_valid_value(width == input_size or not network.is_residual, "the residual layer")

    names, cells = get_hashes("names"), get_hashes("cells")
    _require_valid_value(len(cells) > 0, "cells")
    _require_valid_value(len(bytes.fromhex(header["salt"])) == 16, "salt")
    grid = get_floats("grid", input_size, GRID_AXIS_COUNT if arrays["grid"].size else 0)
    flags = bool(header["has_people"]), bool(header["has_content_keys"])
    signatures = None
    if fields := header.get("signatures"):
        step_size = fields["step_size"]
        _require_valid_value(step_size is None or 0 < step_size < np.inf, "step_size")
        hashes = get_hashes("image_hashes"), get_hashes("vector_hashes")
        signatures = SignatureRecord(*hashes, step_size)
    record = TrainingRecord(header["salt"], names, cells, grid, *flags, signatures)

    classifier = None
    if fields := header["classifier"]:
        classes, attributes, groups = (
            tuple(map(str, fields[key])) for key in ("classes", "attribute", "groups")
        )
        layer, offsets = decode_layer("last", width), get_floats("offsets", len(groups), width)
        _require_valid_value(len(layer.bias) == len(classes), "classes")
        _require_valid_value(bool(attributes) == bool(groups), "groups")
        task = str(fields["task"])
        classifier = ClassificationLayer(task, classes, layer, attributes, groups, offsets)
    return str(header["name"]), network, record, classifier


def _require_valid_value(is_valid: bool, field_name: str) -> None:
    if not is_valid:
        raise ValueError(f"{field_name} has an invalid shape, type or value")
