"""Small ONNX graphs whose output is known, in the formats of embedders, SCRFD and YuNet."""

import numpy as np
import onnx
from PIL import Image, ImageDraw

STRIDES = (8, 16, 32)
LANDMARK_OFFSETS = np.array([(-0.6, -0.5), (0.6, -0.5), (0, 0), (-0.5, 0.7), (0.5, 0.7)])
"""From the centre of a detected box, in units of half its side."""


def save_model(path, source, **weights):
    """Save the graph in ONNX's text format `source`, with `weights` as its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> graph {source}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def save_channel_means(path, shape="N, 3, 112, 112", dtype="float", axes=(2, 3)):
    """Save an embedder that outputs the mean of each input channel."""
    source = f"""({dtype}[{shape}] x) => (float[N, C] y) {{
        values = Cast <to = 1> (x)
        y = ReduceMean <axes = {list(axes)}, keepdims = 0> (values)
    }}"""
    return save_model(path, source)


def save_pooling_embedder(path):
    """Save an embedder that outputs the mean colours of a 7 x 7 grid."""
    source = """(float[N, 3, 112, 112] x) => (float[N, 147] y) {
        cells = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (x)
        y = Flatten (cells)
    }"""
    return save_model(path, source)


def save_scrfd(path, side="S", has_landmarks=True):
    """Save a detector of red squares of about 32 pixels, which like SCRFD misses larger ones."""
    heads = {"score": None, "box": np.full(4, 2.0)}
    if has_landmarks:
        heads["landmarks"] = 2 * LANDMARK_OFFSETS.ravel()
    return _save_detector(path, side, heads, red_channel=0, pixel_range=2, anchor_count=2)


def save_yunet(path):
    """Save a detector of the same squares in YuNet's format. It takes BGR from 0 to 255."""
    box = np.array([0, 0, np.log(4), np.log(4)])
    heads = {"cls": None, "obj": None, "bbox": box, "kps": 2 * LANDMARK_OFFSETS.ravel()}
    return _save_detector(path, "S", heads, red_channel=2, pixel_range=255, anchor_count=1)


def draw_squares(size, *boxes):
    """Return a black image with a red square in each of `boxes`."""
    image = Image.new("RGB", size)
    for left, top, right, bottom in boxes:
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), "red")
    return image


def _save_detector(path, side, heads, red_channel, pixel_range, anchor_count):
    """Each head is one convolution per stride. A head's value is constant, or None for a score.

    The score is the redness of the 32 pixels around an anchor, less that of the ring around them.
    """
    nodes, outputs = [], []
    cell_kernel = np.zeros((1, 3, 8, 8), np.float32)
    cell_kernel[0, red_channel], cell_kernel[0, 1] = 1, -1
    score_kernel = np.pad(np.full((4, 4), 1 / 16), 1, constant_values=-1 / 10)
    weights = {"cell_kernel": cell_kernel / 64 / pixel_range}
    for head, values in heads.items():
        for stride in STRIDES:
            name, step = f"{head}_{stride}", stride // 8
            bias = np.tile(0 if values is None else values, anchor_count).astype(np.float32)
            kernel = np.zeros((len(bias), 1, 6, 6), np.float32)
            if values is None and stride == 8:
                kernel[0, 0] = score_kernel
            width = len(bias) // anchor_count
            weights |= {f"w{name}": kernel, f"b{name}": bias, f"s{name}": np.array([1, -1, width])}
            outputs.append(f"float[1, anchors{stride}, {width}] {name}")
            nodes.append(f"""
                c{name} = Conv <pads = [3, 3, 2, 2], strides = [{step}, {step}]>
                    (cells, w{name}, b{name})
                t{name} = Transpose <perm = [0, 2, 3, 1]> (c{name})
                {name} = Reshape (t{name}, s{name})""")
    height = "T" if side == "S" else side
    source = f"""(float[1, 3, {height}, {side}] input) => ({", ".join(outputs)}) {{
        cells = Conv <strides = [8, 8]> (input, cell_kernel) {"".join(nodes)}
    }}"""
    return save_model(path, source, **weights)
