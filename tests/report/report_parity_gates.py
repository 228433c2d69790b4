"""The tests of the project "parity": the other gate types, with injection strings as names."""

import numpy as np
import toys
from report_runs import INJECTION_STRINGS

from pytest_leakage import (
    Face,
    Predictions,
    ProbeSet,
    assert_accuracy_parity,
    assert_background_reliance_below,
    assert_leakage_below,
    assert_verification_parity,
)
from pytest_leakage.gates.active_recorder import get_active_recorder

GROUP_NAMES = {
    "g0": INJECTION_STRINGS[0],
    "g1": INJECTION_STRINGS[4],
    "a": INJECTION_STRINGS[1],
    "b": "items",
}
BACKGROUND_OPTIONS = {"share": 0.3, "images": 12, "samples": 48}


def rename_groups(labels):
    return {"race": [GROUP_NAMES[group] for group in labels["race"]]}


def create_predictions(recalls, name):
    toy = toys.generate_predictions(recalls, per_group=1500, classes=30)
    classes = dict(zip(map(str, range(30)), [*INJECTION_STRINGS[:6], *range(24)], strict=True))
    truth, predicted = ([classes[name] for name in column] for column in (toy.truth, toy.predicted))
    return Predictions(truth, predicted, rename_groups(toy.labels), name=name)


def create_identity_embeddings(**options):
    embeddings = toys.generate_identity_embeddings(people=30, dimensions=16, **options)
    embeddings.labels = rename_groups(embeddings.labels)
    return embeddings


def create_probe_set():
    probe_set = toys.generate_probe_set(20)
    return ProbeSet(probe_set.items, rename_groups(probe_set.labels))


def detect_center(images):
    return [Face((6, 6, 18, 18)) for _ in images]


def classify_background(images):
    return np.stack([np.asarray(image)[:5] for image in images]).mean(axis=(1, 2)) / 20


def test_unequal_accuracy_fails():
    assert_accuracy_parity(
        create_predictions((0.95, 0.6), INJECTION_STRINGS[5]),
        ratio=0.9,
        gap=0.1,
        recall_gap=0.1,
        min_accuracy=0.8,
    )


def test_equal_accuracy_passes():
    assert_accuracy_parity(create_predictions((0.9, 0.9), "even-net"), ratio=0.9)


def test_chance_accuracy_is_invalid():
    assert_accuracy_parity(toys.generate_predictions((0.5, 0.5), 100), ratio=0.9)


def test_verification_at_fmr_is_reported():
    vectors = create_identity_embeddings(noise=(0.5, 0.9), likeness=(0, 3))
    assert_verification_parity(vectors, at_fmr=0.01, fnmr=0.1, fnmr_gap=0.05, fmr_ratio=2)


def test_matcher_leakage_is_reported():
    assert_leakage_below(
        create_identity_embeddings(noise=(0.5, 0.9), likeness=(0, 3)), auc=0.6, attackers="linear"
    )


def test_unbounded_fmr_ratio_is_reported():
    vectors = create_identity_embeddings(noise=(0.5, 0.9), likeness=(0, 3))
    assert_verification_parity(vectors, threshold=0.85, fnmr=0.99, fmr=0.05, fmr_ratio=2)


def test_background_reliance_is_reported():
    assert_background_reliance_below(
        create_probe_set(), classify_background, detect_center, **BACKGROUND_OPTIONS
    )


def test_background_reliance_is_reported_by_race():
    assert_background_reliance_below(
        create_probe_set(),
        classify_background,
        detect_center,
        attribute="race",
        **BACKGROUND_OPTIONS,
    )


def test_attacker_explanation_is_reported(leakage_embed):
    assert_leakage_below(
        leakage_embed(create_probe_set(), toys.embed_colors), auc=0.6, attackers="linear"
    )


def test_remedy_comparison_is_reported():
    """Record fixed rows, since `compare` takes seconds per row."""

    def create_row(name, auc, accuracy, fnmr, problem=None):
        values = {"auc": auc, "ratio": 0.93, "fnmr": fnmr}
        estimates = {
            key: value and {"estimate": value, "low": value - 0.01, "high": value + 0.02}
            for key, value in values.items()
        }
        return {"name": name, "dimensions": 8, "accuracy": accuracy, "problem": problem} | estimates

    rows = [
        create_row("untreated", 0.9, 0.8, 0.05),
        create_row(INJECTION_STRINGS[1], 0.6, 0.7, 0.4),
        create_row("a|b", 0.512, 0.987, None, f"competent: {INJECTION_STRINGS[5]}"),
    ]
    comparison = {
        "attribute": INJECTION_STRINGS[0],
        "task": INJECTION_STRINGS[4],
        "model": INJECTION_STRINGS[5],
        "at_fmr": 1e-5,
    }
    source = {"name": "made-up rows", "credit": None, "synthetic": False, "notes": []}
    get_active_recorder().add_comparison(
        comparison | {"rows": rows, "probe_set": source, "waivers": []}
    )
