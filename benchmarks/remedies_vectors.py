"""Measure remedies' leakage and utility on real vectors. Prints the tables of docs/remedies.md.

    python benchmarks/remedies_vectors.py fairface WORK_DIRECTORY/vit.npz
    python benchmarks/remedies_vectors.py widths WORK_DIRECTORY/vit.npz
    python benchmarks/remedies_vectors.py matcher WORK_DIRECTORY/bfw.npz

benchmarks/speed.py writes vit.npz. If bfw.npz is missing, it is built from two more arguments:
BFW_DIRECTORY, laid out as <ethnicity>_<gender>/<person>/<image>, and MOBILEFACENET.onnx.
"""

import sys
from pathlib import Path

import numpy as np

from pytest_leakage import Embeddings, ProbeSet, assert_leakage_below, embed, measure_leakage
from pytest_leakage.remedies import compare, fit_head, fit_leace, fit_projection

AUC_LIMIT = 0.62
WIDTHS = (2, 4, 8, 16, 32, 64)
AGE_BINS = {"0-2": "0-19", "3-9": "0-19", "10-19": "0-19", "20-29": "20-39", "30-39": "20-39"}


def load_kept_rows(file, *names):
    stored = np.load(file)
    return stored["vectors"], {name: stored[name][stored["kept"]] for name in names}


def split_fairface(file):
    """Return the even rows for training and the odd rows as probe set, without duplicates."""
    vectors, labels = load_kept_rows(file, "race", "gender", "age")
    labels["age"] = np.array([AGE_BINS.get(age, "40+") for age in labels["age"]])
    rows = np.sort(np.unique(vectors, axis=0, return_index=True)[1])
    return [
        Embeddings(vectors[half], {name: column[half] for name, column in labels.items()})
        for half in (rows[0::2], rows[1::2])
    ]


def evaluate_gate(embeddings):
    try:
        assert_leakage_below(embeddings, "race", auc=AUC_LIMIT)
    except AssertionError:
        return "blocks"
    return "passes"


def measure_accuracy(head, probe):
    predictions = head.predict(probe)
    return np.mean(np.equal(predictions.truth, predictions.predicted))


def benchmark_fairface(file):
    training, probe = split_fairface(file)
    print(f"{len(training):,} training and {len(probe):,} probe images")
    remedies = [
        fit_leace(training, "race"),
        fit_head(training, "age"),
        fit_head(training, "age", "attribute-aware", attribute="race"),
        fit_head(training, "age", "disentangled", attribute="race"),
        fit_projection(training, "race", task="age"),
    ]
    print(compare(probe, remedies, "race", task="age", training=training))
    for remedy in remedies:
        print(f"{remedy.name} {evaluate_gate(remedy.apply(probe))} auc={AUC_LIMIT}")
    for seed in range(1, 4):
        wide = fit_head(training, "age", width=64, seed=seed)
        head = fit_head(training, "age", "disentangled", attribute="race", seed=seed)
        transformed = head.apply(probe)
        auc = measure_leakage(transformed, "race").auc.estimate
        print(
            f"seed {seed}: wide baseline {measure_accuracy(wide, probe):.3f}, disentangled "
            f"{measure_accuracy(head, probe):.3f}, AUC {auc:.3f} {evaluate_gate(transformed)}"
        )


def format_auc_cell(transformed):
    """Format the AUC and the smallest limit at which the gate passes."""
    leakage = measure_leakage(transformed, "race")
    return f"{leakage.auc.estimate:.3f} ({max(leakage.auc.high, leakage.projected['auc']):.3f})"


def benchmark_widths(file):
    training, probe = split_fairface(file)
    print("| Width | Baseline head | Disentangled head |")
    for width in WIDTHS:
        baseline = fit_head(training, "age", width=width)
        disentangled = fit_head(training, "age", "disentangled", attribute="race", width=width)
        cells = [format_auc_cell(head.apply(probe)) for head in (baseline, disentangled)]
        print(f"| {width} | {' | '.join(cells)} |")
    gender_head = fit_head(training, "gender", width=64)
    print(f"gender, untreated: {measure_accuracy(gender_head, probe):.3f}")
    print("| Width | Projection | Age | Gender |")
    for width in WIDTHS:
        remedy = fit_projection(training, "race", width=width, task="age", strength=6)
        heads = (fit_head(remedy.apply(training), task, width=64) for task in ("age", "gender"))
        transformed = remedy.apply(probe)
        scores = " | ".join(f"{measure_accuracy(head, transformed):.3f}" for head in heads)
        print(f"| {width} | {format_auc_cell(transformed)} | {scores} |")


def embed_bfw(file, directory, model):
    from pytest_leakage.models import MTCNN, ArcFace

    paths = sorted(Path(directory).glob("*/*/*.jpg"))
    labels = {"ethnicity": [path.parts[-3].partition("_")[0] for path in paths]}
    identities = ["/".join(path.parts[-3:-1]) for path in paths]
    embeddings = embed(ProbeSet(paths, labels, identities), ArcFace(model), MTCNN())
    np.savez(file, vectors=embeddings.vectors, kept=embeddings.kept, identity=identities, **labels)


def benchmark_matcher(file, *sources):
    if not Path(file).exists():
        embed_bfw(file, *sources)
    vectors, labels = load_kept_rows(file, "ethnicity", "identity")
    identities = labels.pop("identity")
    is_training = np.isin(identities, np.unique(identities)[0::2])
    training, probe = (
        Embeddings(vectors[half], {"ethnicity": labels["ethnicity"][half]}, identities[half])
        for half in (is_training, ~is_training)
    )
    for name, half in (("training", training), ("probe", probe)):
        print(f"{name}: {len(set(half.identity))} people, {len(half):,} images")
    projections = [fit_projection(training, width=width) for width in (64, 32, 16, 8)]
    print(compare(probe, [fit_leace(training), *projections], at_fmr=0.001))


if __name__ == "__main__":
    benchmarks = {
        "fairface": benchmark_fairface,
        "widths": benchmark_widths,
        "matcher": benchmark_matcher,
    }
    benchmarks[sys.argv[1]](*sys.argv[2:])
