"""Compare the attackers with scikit-learn's classifiers on the same folds, for docs/attackers.md.

    python benchmarks/attackers.py WORK_DIRECTORY VIT.npz MOBILEFACENET.npz [--rows REGEX]

Each file holds FairFace vectors, as benchmarks/speed.py writes them. The inputs and the reference
classifiers' scores are cached in WORK_DIRECTORY. Exits with 1 if a row is behind by over 0.03.
"""

import argparse
import re
import sys
import warnings

import numpy as np
from attacker_inputs import ROWS
from joblib import Memory
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from pytest_leakage.attackers.cross_fitting import BUILT_IN_ATTACKERS, cross_fit_attackers
from pytest_leakage.stats.auc import compute_cross_fitted_auc
from pytest_leakage.stats.sample import Sample

MAX_DEFICIT = 0.03
REFERENCE_NAMES = ("Logistic", "One-hot", "Bits", "QDA", "SVC", "Boosting", "MLP")


def list_references(vectors):
    """Return each reference's input and its candidate classifiers, of which the best counts."""
    scaled = StandardScaler().fit_transform(vectors.astype(np.float32))
    logistic = [LogisticRegression(alpha=alpha) for alpha in (1, 10, 100, 1000)]
    quadratic = [
        QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=shrinkage, tol=0)
        for shrinkage in (0.1, 0.5, 0.9)
    ]
    references = {
        "Logistic": (scaled, logistic),
        "QDA": (scaled, quadratic),
        "SVC": (scaled, [SVC()]),
        "Boosting": (scaled, [HistGradientBoostingClassifier(early_stopping=True, random_state=0)]),
        "MLP": (scaled, [MLPClassifier((512,), early_stopping=True, random_state=0)]),
    }
    if vectors.dtype == np.uint8:
        encoder = OneHotEncoder(handle_unknown="ignore")
        references["One-hot"] = vectors, [make_pipeline(encoder, model) for model in logistic]
        references["Bits"] = np.unpackbits(vectors, axis=1).astype(np.float32), logistic
    return references


def predict_held_out(classifier, inputs, groups, folds):
    """Return a cross-fitted score per row and group."""
    method = "predict_proba" if hasattr(classifier, "predict_proba") else "decision_function"
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        scores = cross_val_predict(
            classifier, inputs, groups, cv=PredefinedSplit(folds), method=method
        )
    return scores if scores.ndim == 2 else np.column_stack([-scores, scores])


def create_input(title, files, seed):
    return ROWS[title](files, np.random.default_rng(seed))


def measure_row(vectors, groups, memory):
    """Return the attackers' AUCs and the reference classifiers' AUCs, by name."""
    sample = Sample(vectors.astype(np.float32), groups, np.arange(len(groups)), groups.max() + 1)
    (result,) = cross_fit_attackers(sample, list(BUILT_IN_ATTACKERS), {}, seed=0)

    def compute_auc(classifier, inputs):
        scores = memory.cache(predict_held_out)(classifier, inputs, groups, result.folds)
        return compute_cross_fitted_auc(scores, sample, result.folds)[0].value

    reference_aucs = {
        name: max(compute_auc(classifier, inputs) for classifier in classifiers)
        for name, (inputs, classifiers) in list_references(vectors).items()
    }
    return {name: auc.value for name, auc in result.macro_auc.items()}, reference_aucs


def format_auc(auc):
    return "" if auc is None else f"{auc:.3f}".removeprefix("0")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("work_directory", "vit", "mobilefacenet"):
        parser.add_argument(name)
    parser.add_argument("--rows", default="", help="a regular expression that selects titles")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    memory = Memory(arguments.work_directory, verbose=0)
    files = {"ViT": arguments.vit, "MobileFaceNet": arguments.mobilefacenet}

    attacker_titles = [f"`{name}`" for name in BUILT_IN_ATTACKERS]
    header = ["Input", "Shape", *attacker_titles, *REFERENCE_NAMES, "Margin"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    margins = []
    for title in filter(re.compile(arguments.rows).search, ROWS):
        vectors, groups = memory.cache(create_input)(title, files, arguments.seed)
        aucs, reference_aucs = measure_row(vectors, groups, memory)
        margins.append(max(aucs.values()) - max(reference_aucs.values()))
        cells = map(format_auc, [*aucs.values(), *map(reference_aucs.get, REFERENCE_NAMES)])
        shape = "{:,} x {}".format(*vectors.shape)
        print(f"| {title} | {shape} | {' | '.join(cells)} | {margins[-1]:+.3f} |", flush=True)
    return min(margins) < -MAX_DEFICIT


if __name__ == "__main__":
    sys.exit(main())
