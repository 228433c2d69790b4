"""Cross-fit built-in and added attackers by identity, through one protocol and one registry.

To add a built-in attacker, write a module with a class that implements `Attacker` and is built as
`cls(training, rng)`. Append it to `BUILT_IN_ATTACKERS`, and its name to `config.specs.ATTACKERS`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, product
from operator import call
from typing import Any, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from pytest_leakage.attackers.additive import AdditiveAttacker
from pytest_leakage.attackers.inputs import AttackerInputs, TrainingSet
from pytest_leakage.attackers.linear import LinearAttacker
from pytest_leakage.attackers.mlp import MLPAttacker
from pytest_leakage.attackers.neighbors import NeighborsAttacker
from pytest_leakage.attackers.quadratic import QuadraticAttacker
from pytest_leakage.errors import LeakageError
from pytest_leakage.results import Estimate
from pytest_leakage.stats.auc import compute_cross_fitted_auc
from pytest_leakage.stats.intervals import Proportion, estimate_maximum
from pytest_leakage.stats.sample import FOLD_COUNT, Sample, assign_stratified_ranks
from pytest_leakage.utils.arrays import Floats, Ints, get_cpu_count, rank_within_groups

type Registry = Mapping[str, Callable[[TrainingSet, np.random.Generator], Attacker]]
type AddedAttackers = Mapping[str, Callable[[], Any]]

# An entry's index selects its random stream, so reordering the entries changes the metrics.
# Stream 0 is also the feature selector's, which is safe since `linear` draws nothing.
BUILT_IN_ATTACKERS: Registry = {
    "linear": LinearAttacker,
    "knn": NeighborsAttacker,
    "mlp": MLPAttacker,
    "quadratic": QuadraticAttacker,
    "additive": AdditiveAttacker,
}
MAX_ROWS_PER_IDENTITY = 50  # more add little, and the linear attacker's tuning is cubic in it
MAX_VALUES_FOR_ALL_CORES = (
    20_000_000  # a larger sample is fitted on one thread per fold, for memory
)
_THREAD_POOLS = ThreadpoolController()


class Attacker(Protocol):
    """A fitted classifier of groups. It must not keep its `TrainingSet`, which is large."""

    def predict_scores(self, inputs: AttackerInputs) -> Floats:
        """Return a score per vector and group, higher where the group is more likely.

        Only the features of `inputs` that the attacker used in fitting are available.
        """


class ClassifierAttacker:
    """Adapts an added scikit-learn classifier to `Attacker`, and fits it on the scaled vectors.

    `rng` is unused: the author of `create_classifier` seeds it.
    """

    def __init__(
        self, create_classifier: Callable[[], Any], training: TrainingSet, rng: np.random.Generator
    ) -> None:
        self._is_present = training.sample.group_sizes > 0
        self._classifier = create_classifier()
        self._classifier.fit(_stack_features(training), training.sample.groups)

    def predict_scores(self, inputs: AttackerInputs) -> Floats:
        """Return the class probabilities, with 0 for a group absent from the training set."""
        scores = np.zeros((len(inputs.vectors), len(self._is_present)))
        scores[:, self._is_present] = self._classifier.predict_proba(_stack_features(inputs))
        return scores


class FittedAttackers:
    """The attackers `names` of `registry`, fitted on one sample.

    Each has a separate random stream, so its scores do not depend on the other `names`.
    """

    def __init__(
        self,
        sample: Sample,
        names: Sequence[str],
        registry: Registry,
        seed: Sequence[int],
        thread_count: int = 1,
    ) -> None:
        is_excess = rank_within_groups(sample.identity_ids) >= MAX_ROWS_PER_IDENTITY
        sample = sample.select_rows(~is_excess) if is_excess.any() else sample
        training = TrainingSet(sample, np.random.default_rng([*seed, 0]))
        self._transformers = training.transformers
        jobs = {
            name: partial(fit_attacker, training, np.random.default_rng([*seed, index]))
            for index, (name, fit_attacker) in enumerate(registry.items())
            if name in names
        }
        with ThreadPoolExecutor(thread_count) as pool:
            self._attackers = dict(zip(jobs, pool.map(call, jobs.values()), strict=True))

    def predict_scores(self, vectors: Floats) -> dict[str, Floats]:
        """Return each attacker's scores for `vectors`."""
        inputs, scores = AttackerInputs(vectors, self._transformers), {}
        for name, attacker in self._attackers.items():
            scores[name] = attacker.predict_scores(inputs)
            if not np.isfinite(scores[name]).all():
                raise LeakageError(f"attacker {name!r} returned scores that are not finite")
        return scores


@dataclass(frozen=True)
class CrossFitResult:
    """Held-out scores and AUCs by attacker name, each row's fold, and each fold's attackers."""

    folds: Ints
    fitted_attackers: Sequence[FittedAttackers]
    scores: Mapping[str, Floats]
    macro_auc: dict[str, Proportion]
    by_group: dict[str, list[Proportion]]

    @property
    def strongest_attacker(self) -> str:
        return max(self.macro_auc, key=lambda name: self.macro_auc[name].value)

    @property
    def auc(self) -> Estimate:
        return estimate_maximum(list(self.macro_auc.values()))

    @property
    def worst_group_auc(self) -> Estimate:
        return estimate_maximum(list(chain.from_iterable(self.by_group.values())))

    def estimate_group_auc(self, group: int) -> Estimate:
        """Return the highest AUC of any attacker for `group`."""
        return estimate_maximum([aucs[group] for aucs in self.by_group.values()])


def cross_fit_attackers(
    sample: Sample,
    names: Sequence[str],
    added_attackers: AddedAttackers,
    seed: int,
    subsample_factors: Sequence[int] = (1,),
    ranks: Ints | None = None,
) -> list[CrossFitResult]:
    """Score every row with attackers that were fitted without its identity.

    Args:
        sample: The vectors and their labels.
        names: The attackers to run, built in or added.
        added_attackers: By name, a function that returns an unfitted scikit-learn classifier.
        seed: The seed of the folds and the built-in attackers.
        subsample_factors: One result is returned per factor. A factor of 4 trains on a quarter of
            each fold's training identities.
        ranks: Each row's rank, which determines its fold. By default, assigned within `sample`.
    """
    added = {name: partial(ClassifierAttacker, create) for name, create in added_attackers.items()}
    registry: Registry = {**BUILT_IN_ATTACKERS, **added}
    if ranks is None:
        ranks = assign_stratified_ranks(sample, np.random.default_rng(seed))
    folds = ranks % FOLD_COUNT
    max_threads = get_cpu_count() if sample.vectors.size <= MAX_VALUES_FOR_ALL_CORES else FOLD_COUNT

    def fit_fold(factor: int, fold: int) -> tuple[FittedAttackers, dict[str, Floats]]:
        # Renumber the ranks without this fold. The offset by `fold` reduces the overlap between
        # subsampled training sets, and each of them has every group's first identity.
        new_ranks = ranks - (ranks - fold + FOLD_COUNT - 1) // FOLD_COUNT
        is_training, first_ranks = folds != fold, np.full(sample.group_count, ranks.max())
        np.minimum.at(first_ranks, sample.groups[is_training], new_ranks[is_training])
        is_first = new_ranks == first_ranks[sample.groups]
        rows = is_training & (((new_ranks + fold) % factor == 0) | is_first)
        thread_count = max(max_threads // (FOLD_COUNT * factor), 1)
        attackers = FittedAttackers(
            sample.select_rows(rows), names, registry, (seed, factor, fold), thread_count
        )
        return attackers, attackers.predict_scores(sample.vectors[folds == fold])

    def merge_folds(fits: Sequence[tuple[FittedAttackers, dict[str, Floats]]]) -> CrossFitResult:
        scores, macro_auc, by_group = {}, {}, {}
        for name in names:
            scores[name] = np.empty((len(sample), sample.group_count))
            for fold, (_, fold_scores) in enumerate(fits):
                scores[name][folds == fold] = fold_scores[name]
            macro_auc[name], by_group[name] = compute_cross_fitted_auc(scores[name], sample, folds)
        return CrossFitResult(folds, [fitted for fitted, _ in fits], scores, macro_auc, by_group)

    jobs = [partial(fit_fold, *job) for job in product(subsample_factors, range(FOLD_COUNT))]
    return [
        merge_folds(fits)
        for fits in batched(run_in_threads(jobs, max_threads), FOLD_COUNT, strict=True)
    ]


def run_in_threads[Result](
    jobs: Iterable[Callable[[], Result]], max_threads: int = FOLD_COUNT
) -> list[Result]:
    """Call `jobs` in threads, each on one BLAS thread so that no result depends on core count."""
    thread_count = min(get_cpu_count(), max_threads)
    with _THREAD_POOLS.limit(limits=1), ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(call, jobs))


def _stack_features(inputs: AttackerInputs) -> Floats:
    return np.hstack([inputs.features.columns, inputs.features.log_norms])
