"""What attackers are fitted on and predict from: raw vectors, and shared features on demand."""

import threading
from functools import cached_property

import numpy as np

from pytest_leakage.attackers.feature_selection import FeatureSelector, ReducedFeatures
from pytest_leakage.stats.preprocessing import Features, Whitener
from pytest_leakage.stats.sample import Sample
from pytest_leakage.utils.arrays import Floats, Ints, rank_within_groups


class FittedTransformers:
    """The transformers of one `TrainingSet`. Each is set only if an attacker needed it to fit."""

    whitener: Whitener
    selector: FeatureSelector


class AttackerInputs:
    """Raw `vectors` and their features, each computed once. Attackers must not modify them."""

    def __init__(self, vectors: Floats, transformers: FittedTransformers) -> None:
        self.vectors, self.transformers = vectors, transformers

    @cached_property
    def features(self) -> Features:
        return self.transformers.whitener.transform(self.vectors)

    @cached_property
    def reduced_features(self) -> ReducedFeatures:
        return self.transformers.selector.transform(self.features)


class TrainingSet(AttackerInputs):
    """Inputs with the labels of `sample`. The first use of a feature fits its transformer.

    Attackers may use it from several threads.
    """

    def __init__(self, sample: Sample, rng: np.random.Generator) -> None:
        super().__init__(sample.vectors, FittedTransformers())
        self.sample, self._rng = sample, rng
        self._whitener_lock, self._selector_lock = threading.Lock(), threading.Lock()

    @cached_property
    def features(self) -> Features:
        with self._whitener_lock:
            if not hasattr(self.transformers, "whitener"):
                self.transformers.whitener = Whitener(self.vectors)
            return super().features

    @cached_property
    def reduced_features(self) -> ReducedFeatures:
        with self._selector_lock:
            if not hasattr(self.transformers, "selector"):
                self.transformers.selector = FeatureSelector(self.features, self.sample, self._rng)
            return super().reduced_features


def select_balanced_rows(sample: Sample, max_count: int, rng: np.random.Generator) -> Ints:
    """Return up to `max_count` shuffled row indices. Omitted rows come from the largest groups."""
    shuffled = rng.permutation(len(sample))
    order = np.argsort(rank_within_groups(sample.groups[shuffled]), kind="stable")
    return shuffled[np.sort(order[:max_count])]
