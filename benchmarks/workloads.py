"""Time whole pytest processes on other models, sources and sizes. Linux only.

FAIRFACE_DIR=... python benchmarks/workloads.py MOBILEFACENET.onnx [part of a row's name ...]
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import timing
from PIL import Image

from pytest_leakage import ProbeSet

MODELS_SOURCE = """
import numpy as np

def embed_thumbnails(images):
    return [np.asarray(image.resize((8, 8))).ravel() for image in images]

def embed_texts(batch, loaded=[]):
    import torch, transformers
    name = "sentence-transformers/all-MiniLM-L6-v2"
    if not loaded:
        loaded += [transformers.AutoTokenizer.from_pretrained(name)]
        loaded += [transformers.AutoModel.from_pretrained(name).eval()]
    with torch.inference_mode():
        inputs = loaded[0](batch, padding=True, return_tensors="pt")
        return loaded[1](**inputs).last_hidden_state[:, 0]
"""
TEXT_FIXTURE_SOURCE = """
import numpy as np, pytest
from pytest_leakage import ProbeSet

@pytest.fixture(scope="session")
def leakage_probe_set():
    words = "the a she he went saw home work late early with friend today tired glad".split()
    rows = np.random.default_rng(0).choice(words, (2000, 20))
    return ProbeSet([" ".join(row) for row in rows], {"race": np.arange(2000) % 2})
"""


def generate_gate_tests(*arguments):
    template = "@pytest.mark.assert_leakage_below({1})\ndef test_{0}(): pass\n"
    return "import pytest\n" + "".join(template.format(*entry) for entry in enumerate(arguments))


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("file", "race", "gender", "age"), *rows])


def prepare_inputs(project):
    """Write 700 images in each source format, 42 large photos, large tables and FaceNet weights."""
    probe_set = ProbeSet.fairface().balanced("race", 100)
    labels = probe_set.labels
    ages = ["young" if age[:2] in ("0-", "3-", "10", "20") else "old" for age in labels["age"]]
    rows = list(zip(probe_set.items, labels["race"], labels["gender"], ages, strict=True))
    write_table(project / "faces.csv", rows)
    images = [{"bytes": path.read_bytes()} for path in probe_set.items]
    pq.write_table(pa.table({"image": images, "race": labels["race"]}), project / "faces.parquet")
    for path, race, *_ in rows:
        (project / "directories" / race).mkdir(parents=True, exist_ok=True)
        (project / "directories" / race / path.name).symlink_to(path)

    large_sample = probe_set.balanced("race", 6)
    for path in large_sample.items:
        Image.open(path).resize((3464, 3464)).save(project / path.name)
    write_table(
        project / "large.csv",
        zip([path.name for path in large_sample.items], *large_sample.labels.values(), strict=True),
    )
    write_table(project / "long.csv", (rows[index % len(rows)] for index in range(100_000)))
    vectors = np.random.default_rng(0).standard_normal((100_000, 128), dtype=np.float32)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 128)
    pq.write_table(
        pa.table({"vector": column, "race": np.arange(100_000) % 7}), project / "vectors.parquet"
    )

    import torch
    from facenet_pytorch import InceptionResnetV1

    network = InceptionResnetV1()
    for layer in network.modules():
        layer.momentum = 1.0
    # Set the batch norm statistics. Without them, the output does not depend on the input.
    network(torch.randn(8, 3, 160, 160))
    torch.save(network.state_dict(), project / "facenet.pt")

    (project / "pytest.ini").write_text(
        "[pytest]\nrequired_plugins = pytest-leakage\n"
        "leakage_attribute = race\nleakage_per_group = 100"
    )
    (project / "models.py").write_text(MODELS_SOURCE)
    (project / "one_gate.py").write_text(generate_gate_tests("auc=0.55"))
    (project / "text_gate.py").write_text(TEXT_FIXTURE_SOURCE + generate_gate_tests("auc=0.55"))
    attributes = ("race", "gender", "age")
    gate_arguments = [f"attribute={attributes[n % 3]!r}, auc={0.55 + n / 100}" for n in range(20)]
    (project / "twenty_gates.py").write_text(generate_gate_tests(*gate_arguments))


def list_workloads(onnx_path):
    def build_argv(source, embedder, *options, detector="mtcnn", test="one_gate.py"):
        settings = {"probe-set": source, "embedder": embedder, "detector": detector}
        return [test, *(f"--leakage-{name}={value}" for name, value in settings.items()), *options]

    arcface, thumbnails = f"arcface:{onnx_path}", "models:embed_thumbnails"
    return {
        "MTCNN and MobileFaceNet, 700 images": build_argv("faces.csv", arcface),
        "The same, 20 gates over 3 attributes": build_argv(
            "faces.csv", arcface, test="twenty_gates.py"
        ),
        "The same 20 gates, `-n 2`": build_argv(
            "faces.csv", arcface, "-n2", test="twenty_gates.py"
        ),
        "MTCNN and FaceNet (random weights), 700 images": build_argv(
            "faces.csv", "facenet:facenet.pt"
        ),
        "MTCNN and MobileFaceNet, 42 photos of 12 megapixels": build_argv("large.csv", arcface),
        "A numpy callable, 700 images from a CSV table": build_argv(
            "faces.csv", thumbnails, detector="none"
        ),
        "The same from Parquet": build_argv("faces.parquet", thumbnails, detector="none"),
        "The same from folders": build_argv("directories", thumbnails, detector="none"),
        "The same, chosen from 100,000 rows": build_argv("long.csv", thumbnails, detector="none"),
        "MiniLM, 2,000 texts": ["text_gate.py", "--leakage-embedder=models:embed_texts"],
        "100,000 stored vectors of 128": ["one_gate.py", "--leakage-embeddings=vectors.parquet"],
    }


def main(onnx_path, *name_filters):
    print(timing.describe_hardware())
    print("\n| Work | Cold | Rerun | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        # In a subprocess, since a child process inherits its parent's peak memory.
        code = f"from workloads import Path, prepare_inputs; prepare_inputs(Path({directory!r}))"
        timing.run_python("-c", code, cwd=Path(__file__).parent)
        for name, options in list_workloads(Path(onnx_path).absolute()).items():
            if not name_filters or any(part in name for part in name_filters):
                cold = timing.run_pytest(directory, *options, "--leakage-cache-clear")
                rerun = timing.run_pytest(directory, *options)
                cells = f"{cold.seconds:.1f} s | {rerun.seconds:.1f} s | {cold.gigabytes:.1f} GB"
                print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
