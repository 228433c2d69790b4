"""The identification gate: whether the error rates of 1:N search are equal across groups."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

from pytest_leakage.config.request import ComparatorArgument, GateRequest, require_identity
from pytest_leakage.config.specs import IDENTIFICATION
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.gates.evaluator import EmbeddingEvaluator, GateContext
from pytest_leakage.gates.matcher import (
    MAX_GATE_FMR,
    MatcherEvaluator,
    RateSpec,
    compute_growth_factors,
    list_role_caveats,
    to_nullable_estimate,
)
from pytest_leakage.gates.recorder import assert_gate, create_measurement_request
from pytest_leakage.gates.verdicts import MetricResult, find_deciding_factor
from pytest_leakage.metrics.data_checks import MIN_SKILL, check_identity_coverage
from pytest_leakage.metrics.gallery_search import search_gallery, split_items
from pytest_leakage.metrics.identification import SearchErrorRates
from pytest_leakage.results import (
    Estimate,
    IdentificationParity,
    LimitResult,
    PipelineCheck,
    rank_groups,
)
from pytest_leakage.utils.arrays import Ints
from pytest_leakage.utils.validation import MAX_PAIRS, validate_count

MIN_GALLERY_FRACTION = 0.9
MIN_ENROLLED_PER_GROUP = 20  # on BFW, the FPIR's upper bound covers 88% with 10, 97% with 20
"""Of the operational gallery's size, as NIST SP 800-63A requires."""


def assert_identification_parity(embeddings: Embeddings, *args: Any, **kwargs: Any) -> None:
    """Evaluate the marker as a function, with the same entry in the report.

    Args:
        embeddings: Vectors with `identity`, several per person, and optionally a label `role`.
        *args: Optionally, the attribute.
        **kwargs: The marker's arguments, such as `fpir` and `threshold`.

    Raises:
        AssertionError: If the gate does not pass.
    """
    __tracebackhide__ = True
    assert_gate(IDENTIFICATION, [embeddings], args, kwargs)


def measure_identification_parity(
    embeddings: Embeddings,
    attribute: str | Sequence[str] | None = None,
    *,
    at_fpir: float | None = None,
    threshold: float | None = None,
    comparator: ComparatorArgument = "cosine",
    waive: Sequence[str] = (),
) -> IdentificationParity:
    """Measure each group's false positive and false negative identification rates in 1:N search.

    Args:
        embeddings: Vectors with `identity`. The label `role` divides them into the gallery and
            the probes. Without it, one vector of each identity is enrolled.
        attribute: A label's name, or several for their intersection.
        at_fpir: The overall false positive identification rate that sets the threshold.
        threshold: Instead of `at_fpir`, the lowest similarity of a match, or the highest distance.
        comparator: "cosine", "euclidean", or a function from two matrices of vectors, the
            references and the probes, to the matrix of their similarities.
        waive: The names of pipeline checks to ignore.

    Raises:
        LeakageError: If a pipeline check fails. No FPIR is too high for a measurement.
    """
    request = create_measurement_request(
        IDENTIFICATION,
        attribute=attribute,
        at_fpir=at_fpir,
        threshold=threshold,
        comparator=comparator,
        waive=waive,
    )
    evaluator = IdentificationEvaluator(request, GateContext(), embeddings, max_fpir=1.0)
    return evaluator.require_valid_metrics(evaluator.parity)


class IdentificationEvaluator(MatcherEvaluator, EmbeddingEvaluator):
    """`max_fpir` is the highest FPIR of a group that passes `competent` without an `fpir` limit."""

    fmr_spec = RateSpec("fpir", "non-mated searches return someone", 0.02)
    fnmr_spec = RateSpec("fnir", "mated searches miss", 0.2)
    parity: IdentificationParity | None = None

    def __init__(
        self,
        request: GateRequest,
        context: GateContext,
        embeddings: Embeddings,
        max_fpir: float = MAX_GATE_FMR,
    ) -> None:
        super().__init__(request, context, embeddings, uses_vectors=True)
        index = self.index
        require_identity(request.spec, index.has_identity)
        roles = index.reference_mask
        if self.failed_checks:
            return
        items, criterion = split_items(index), "with two or more different images"
        pair_count = len(items.references) * len(items.probes)
        validate_count(pair_count, MAX_PAIRS, "pairs", "Take a sample of the probes.")
        if roles is None:
            self.add_checks(check_identity_coverage(index))
        else:
            criterion = "with a reference and a different probe"
            self.check_kept_subset("references", roles)
            self.check_kept_subset("probes", ~roles)
        mated_counts = items.count_identities(items.is_mated).tolist()
        counts = dict(zip(index.group_names, mated_counts, strict=True))
        if not self.check_group_sizes(counts, criterion, "Add images."):
            return
        threshold, at_fpir = map(request.options.get, ("threshold", "at_fpir"))
        searches = search_gallery(items, self.comparator)
        self.rates = SearchErrorRates(searches, threshold, at_fpir, self.comparator)
        self.parity = self.rates.summarize_parity(index.group_names)
        hint = (
            "a search that accepts so many has few false negatives. Check that the threshold is "
            "this model's, and is not one for 1:1 checks."
        )
        self.check_competence(self.parity, _check_above_chance(self.parity), max_fpir, hint)

    def compute_metric(self, metric: str, limit: float) -> MetricResult | None:
        if (parity := self.parity) is None:
            return None
        items, groups = self.rates.searches.items, parity.by_group.items()
        is_fnir = metric == "fnir"
        by_group = {name: rates.fnir if is_fnir else rates.fpir for name, rates in groups}
        worst, *_, best = rank_groups(by_group)
        sizes = items.count_identities(items.is_mated if is_fnir else slice(None))
        caveats = self.list_rejection_caveats()
        if metric == next(iter(self.request.limits)):  # once per gate
            caveats += self._list_caveats(parity)
        reasons = self._list_inconclusive_reasons(parity, metric, int(sizes.min()))
        project = partial(self._project_metric, metric, sizes)
        if metric == "fpir_ratio" and not isfinite(parity.fpir_ratio.high):
            # With no false positive at all, there is no rate to project.
            factor = find_deciding_factor(project, limit) if parity.fpir.estimate else 4
            name = min(by_group, key=lambda name: by_group[name].low)
            reasons[f"{name} has too few false positives to bound the ratio"] = factor * sizes.min()
        return MetricResult(
            getattr(parity, metric),
            by_group,
            {name: x.mated_searches if is_fnir else x.non_mated_searches for name, x in groups},
            worst,
            int(sizes.min()),
            reference=f"in a gallery of {parity.gallery_size:,} identities",
            details=[
                f"highest: {worst} {by_group[worst].estimate:.3g}",
                f"lowest: {best} {by_group[best].estimate:.3g}",
                f"threshold: {parity.describe_threshold()}, at which "
                f"{parity.overall_fpir.estimate:.3g} of non-mated searches among "
                f"{parity.gallery_size:,} identities return someone",
            ],
            caveats=caveats,
            inconclusive_reasons=reasons,
            project=project,
        )

    def get_invalidating_checks(self, result: LimitResult) -> list[PipelineCheck]:
        # A threshold that accepts many impostors only lowers the FNIR, so a failure remains valid.
        is_valid = result.verdict == "fail" and self.parity and _is_above_chance(self.parity)
        return [x for x in self.failed_checks if not is_valid or x.name == "identified"]

    def get_measurement_fields(self) -> dict[str, Any]:
        parity: IdentificationParity[Any] | None = self.parity
        if parity:
            parity = replace(parity, fpir_ratio=to_nullable_estimate(parity.fpir_ratio))
        return super().get_measurement_fields() | {"identification": parity}

    def _project_metric(self, metric: str, sizes: Ints, factor: float) -> Estimate:
        return self.rates.estimate_metric(metric, compute_growth_factors(sizes, factor))

    def _list_caveats(self, parity: IdentificationParity) -> list[str]:
        index, caveats = self.index, self.list_notable_rates(parity)
        if (roles := index.reference_mask) is not None and (
            anonymous_count := int((index.kept_mask & ~roles & ~index.identified_mask).sum())
        ):
            caveats.append(
                f"{anonymous_count:,} probes have no identity, so each is assumed to be another "
                "person, who is not in the gallery"
            )
        if self.request.preset:
            max_size = int(parity.gallery_size / MIN_GALLERY_FRACTION)
            caveats.append(f"it is evidence for an operational gallery of up to {max_size:,}")
        return caveats + list_role_caveats(index, "one image of each identity was enrolled")

    def _list_inconclusive_reasons(
        self, parity: IdentificationParity, metric: str, identity_count: int
    ) -> dict[str, float]:
        reasons: dict[str, float] = {}
        count = sum(rates.non_mated_searches for rates in parity.by_group.values())
        if factor := self.compute_threshold_deficit(count):
            reason = f"{count:,} non-mated searches are too few for at_fpir={parity.at_fpir:g}"
            reasons[reason] = identity_count * factor
        scope, enrolled_count, required_count = "the gallery", parity.gallery_size, 0
        if metric in ("fpir", "fpir_ratio"):  # most false positives are within a group
            scope = min(parity.by_group, key=lambda name: parity.by_group[name].enrolled)
            enrolled_count, required_count = parity.by_group[scope].enrolled, MIN_ENROLLED_PER_GROUP
        elif metric == "overall_fpir" or parity.at_fpir:
            required_count = 2 * MIN_ENROLLED_PER_GROUP
        if enrolled_count < required_count:
            reason = (
                f"{scope} has {enrolled_count} enrolled identities, and bounds on the FPIR need "
                f"{required_count}. Add references of other people"
            )
            reasons[reason] = identity_count + required_count - enrolled_count
        return reasons | self.list_borderline_reasons(parity, identity_count)


def _is_above_chance(parity: IdentificationParity) -> bool:
    """A matcher that guesses puts the mate at rank 1 in one search of `gallery_size`."""
    chance = 1 / parity.gallery_size
    return any(
        1 - rates.fnir.estimate >= chance + MIN_SKILL
        and 1 - min(rates.fnir.high, parity.overall_fnir.high) > chance
        for rates in parity.by_group.values()
    )


def _check_above_chance(parity: IdentificationParity) -> PipelineCheck:
    return PipelineCheck.from_condition(
        "competent",
        _is_above_chance(parity),
        "the search does better than guessing",
        f"at {parity.describe_threshold()} in a gallery of {{gallery_size:,}}, "
        "only {tpir:.1%} of mated searches return the right person first. A search that finds "
        "nobody is equally bad for all. Check the threshold, that the model is a face matcher, and "
        "that a comparator function gives closer images a higher score.",
        threshold=parity.threshold,
        gallery_size=parity.gallery_size,
        tpir=1 - parity.overall_fnir.estimate,
    )
