"""Read the inputs, outputs and operations of an ONNX file, without the `onnx` package.

A fingerprint needs them before onnxruntime is imported. The file is a Protocol Buffers message,
and the field numbers are those of onnx.proto.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_leakage.errors import LeakageError

DTYPE_NAMES = {1: "float32", 2: "uint8", 10: "float16", 11: "float64"}
VARINT, FIXED_64, LENGTH_DELIMITED, FIXED_32 = 0, 1, 2, 5
LFS_POINTER_PREFIX = b"version https://git-lfs"

type Message = defaultdict[int, list[Any]]


class Tensor(NamedTuple):
    name: str
    dtype: str | None
    """None for a type that cannot hold pixels."""
    shape: tuple[int, ...]
    """0 for a dynamic axis. Empty if the graph declares no shape."""


class Node(NamedTuple):
    name: str
    operation: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Graph:
    """The structure of one ONNX file."""

    path: Path
    inputs: list[Tensor]
    outputs: list[Tensor]
    nodes: list[Node]
    """In topological order."""
    data_files: list[Path]
    """The separate weight files, which torch's exporter writes by default."""
    precision: str

    @property
    def scales_input(self) -> bool:
        """Whether the first operation on the pixels is arithmetic."""
        unscaled_names = {self.inputs[0].name}
        for node in self.nodes:
            if unscaled_names.intersection(node.inputs):
                if node.operation in ("Sub", "Div", "Mul", "Add"):
                    return True
                if node.operation in ("Identity", "Cast", "Transpose"):
                    unscaled_names.update(node.outputs)
        return False


def read_graph(path: Path) -> Graph:
    """Return the graph in `path`. The file is memory-mapped, so its weights are not read."""
    if not path.is_file():
        raise LeakageError("there is no .onnx file at the model's path. Check the path.", str(path))
    data = np.memmap(path, mode="r").data
    if data[: len(LFS_POINTER_PREFIX)] == LFS_POINTER_PREFIX:
        raise LeakageError(
            "an .onnx file is a Git LFS pointer, not a model. Run git lfs pull, or enable LFS in "
            "the CI job's checkout.",
            str(path),
        )
    graph = _parse_child(_parse_message(data), 7)
    if not (graph[11] and graph[12]):
        raise ValueError("the file contains no ONNX graph with an input and an output")
    nodes, initializers = _parse_children(graph, 1), _parse_children(graph, 5)
    attributes = [attribute for node in nodes for attribute in _parse_children(node, 5)]
    weights = initializers + [_parse_child(attribute, 5) for attribute in attributes]
    entries = [entry for weight in weights for entry in _parse_children(weight, 13)]
    locations = {_get_text(entry, 2) for entry in entries if _get_text(entry, 1) == "location"}
    # Old exports list the weights as inputs too.
    weight_names = {_get_text(weight, 8) for weight in initializers}
    inputs = [_to_tensor(value) for value in _parse_children(graph, 11)]
    dtypes = {DTYPE_NAMES.get(code) for weight in weights for code in weight[2]}
    return Graph(
        path,
        [tensor for tensor in inputs if tensor.name not in weight_names],
        [_to_tensor(value) for value in _parse_children(graph, 12)],
        [
            Node(_get_text(node, 3), _get_text(node, 4), _get_texts(node, 1), _get_texts(node, 2))
            for node in nodes
        ],
        [path.parent / location for location in sorted(locations)],
        "float16" if "float16" in (*dtypes, inputs[0].dtype) else "float32",
    )


def _to_tensor(value_info: Message) -> Tensor:
    tensor_type = _parse_child(_parse_child(value_info, 2), 1)
    lengths = [sum(axis[1]) for axis in _parse_children(_parse_child(tensor_type, 2), 1)]
    shape = tuple(length if length < 2**63 else 0 for length in lengths)  # some exports write -1
    return Tensor(_get_text(value_info, 1), DTYPE_NAMES.get(sum(tensor_type[1])), shape)


def _parse_children(message: Message, field_number: int) -> list[Message]:
    return [_parse_message(data) for data in message[field_number]]


def _parse_child(message: Message, field_number: int) -> Message:
    return (_parse_children(message, field_number) or [defaultdict(list)])[-1]


def _get_texts(message: Message, field_number: int) -> list[str]:
    return [str(data, "utf-8", "replace") for data in message[field_number]]


def _get_text(message: Message, field_number: int) -> str:
    return "".join(_get_texts(message, field_number))


def _parse_message(data: memoryview) -> Message:
    """Return the integers and byte ranges of a serialized message, by field number."""
    message: Message = defaultdict(list)
    offset = 0
    while offset < len(data):
        tag, offset = _parse_varint(data, offset)
        field_number, wire_type = divmod(tag, 8)
        if not field_number or wire_type not in (VARINT, FIXED_64, LENGTH_DELIMITED, FIXED_32):
            raise ValueError(f"invalid Protocol Buffers tag {tag}")
        if wire_type in (FIXED_64, FIXED_32):
            offset += 8 if wire_type == FIXED_64 else 4
            continue
        value, offset = _parse_varint(data, offset)
        if wire_type == VARINT:
            message[field_number].append(value)
        else:
            message[field_number].append(data[offset : offset + value])
            offset += value
    if offset > len(data):
        raise ValueError(f"the last field lacks {offset - len(data):,} bytes")
    return message


def _parse_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the integer at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("unterminated Protocol Buffers integer")
