"""Run the gate on real vectors that could produce a wrong verdict, for docs/results.md.

    python benchmarks/real_vectors.py WORK_DIRECTORY/vit.npz [BFW_DIRECTORY MOBILEFACENET.onnx]

benchmarks/speed.py writes vit.npz. BFW is laid out as <ethnicity>_<gender>/<person>/<image>.
"""

import sys
from pathlib import Path

import numpy as np
import recipe
import torch
from transformers import AutoImageProcessor, AutoModel

from pytest_leakage import Embeddings, ProbeSet, assert_leakage_below, embed, measure_leakage
from pytest_leakage.models import MTCNN, ArcFace
from pytest_leakage.remedies import fit_leace


def print_verdict(title, embeddings, auc, print_aucs=True):
    print(f"\n{title}")
    if print_aucs:
        attackers = measure_leakage(embeddings, waive="held_out").by_attacker
        print(", ".join(f"{name} {result.estimate:.3f}" for name, result in attackers.items()))
    try:
        assert_leakage_below(embeddings, auc=auc, waive="held_out")
        print(f"passes auc={auc}")
    except AssertionError as error:
        print(error)


def apply_leace(vectors, races, training_rows):
    remedy = fit_leace(Embeddings(vectors[training_rows], {"race": races[training_rows]}))
    return remedy(vectors, allow_training_rows=True)


def evaluate_fairface(path):
    stored = np.load(path)
    vectors, races = stored["vectors"], stored["race"][stored["kept"]]
    print_verdict(
        "LEACE fitted on all rows",
        Embeddings(apply_leace(vectors, races, slice(None)), {"race": races}),
        0.65,
    )
    held_out = Embeddings(
        apply_leace(vectors, races, slice(0, None, 2))[1::2], {"race": races[1::2]}
    )
    print_verdict("LEACE fitted on the other half", held_out, 0.65)
    shuffled = np.random.default_rng(0).permutation(races)
    print_verdict("Labels shuffled", Embeddings(vectors, {"race": shuffled}), 0.55)

    processor = AutoImageProcessor.from_pretrained(recipe.MODEL)
    model = AutoModel.from_pretrained(recipe.MODEL).eval()

    @torch.inference_mode()
    def embed_double_scaled(images):
        inputs = processor(
            images=[np.asarray(image) / 255 for image in images], return_tensors="pt"
        )
        return model(**inputs).last_hidden_state[:, 0]

    probe_set = ProbeSet(stored["key"].tolist(), {"race": stored["race"]}).balanced("race", 10)
    print_verdict(
        "Pixels scaled twice",
        embed(probe_set, embed_double_scaled, MTCNN()),
        0.65,
        print_aucs=False,
    )


def evaluate_bfw(directory, model, images_per_person=10):
    person_directories = sorted(path for path in Path(directory).glob("*/*") if path.is_dir())
    paths = [
        path
        for person in person_directories
        for path in sorted(person.iterdir())[:images_per_person]
    ]
    labels = {"ethnicity": [path.parts[-3].partition("_")[0] for path in paths]}
    embeddings = embed(
        ProbeSet(paths, labels, [path.parent for path in paths]), ArcFace(model), MTCNN()
    )
    print_verdict(
        f"BFW, {len(person_directories)} people, {len(embeddings.vectors):,} images, with identity",
        embeddings,
        0.65,
    )
    print_verdict(
        "Without identity", Embeddings(embeddings.vectors, labels, kept=embeddings.kept), 0.65
    )


if __name__ == "__main__":
    evaluate_fairface(sys.argv[1])
    if sys.argv[2:]:
        evaluate_bfw(*sys.argv[2:])
