"""The checks and limits that the gates on a matcher share: verification and identification."""

from dataclasses import astuple
from math import isfinite
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pytest_leakage.data.labels import normalize_name
from pytest_leakage.gates.evaluator import GateEvaluator
from pytest_leakage.metrics.data_checks import check_groups, check_kept_subset
from pytest_leakage.results import (
    Estimate,
    IdentificationParity,
    NullableEstimate,
    PipelineCheck,
    VerificationParity,
    rank_groups,
)
from pytest_leakage.stats.group_index import EmbeddingGroupIndex
from pytest_leakage.utils.arrays import Bools, Floats, Ints

MAX_GATE_FMR = 0.1
"""The highest FMR of a group that can pass without an `fmr` limit. Deployed matchers operate at
0.01 or less, and this leaves a factor of 10 for impostors within the worst group."""
MIN_FALSE_MATCHES = 10
"""To estimate a threshold from `at_fmr`."""
AT_FMR_FACTOR = 3
"""`at_fmr` is a deliberate choice, so a group's FMR may also be this multiple of it."""
MAX_IMPLIED_FMR = 0.25
"""The most that `at_fmr` allows in this way."""
MIN_SIDE_IDENTITIES = 10
"""On each side of a group's impostor pairs. Fewer cannot show how much people differ."""

type Parity = VerificationParity | IdentificationParity


class RateSpec(NamedTuple):
    """One of a matcher's two error rates.

    Attributes:
        metric: The name of its limit, and of its field in the results.
        outcome: The error, as a clause that follows "5% of".
        notable_rate: A gate with no limit on the rate states it if its lower bound is above this.
    """

    metric: str
    outcome: str
    notable_rate: float


class MatcherEvaluator(GateEvaluator):
    """In 1:N search, "FMR" means the FPIR, here and in the constants above."""

    fmr_spec: ClassVar[RateSpec]
    fnmr_spec: ClassVar[RateSpec]

    def check_group_sizes(self, counts: dict[str, int], criterion: str, hint: str) -> bool:
        """Return whether each group has enough identities. `counts` meet the `criterion`."""
        index, self._identity_counts = self.index, np.array(list(counts.values()))
        check = check_groups(index.attribute, counts, index.count_identities(), criterion, hint)
        self._replace_check(check)
        return check.status != "failed"

    def check_kept_subset(self, noun: str, mask: Bools) -> None:
        """Fail `enough_kept` if a group keeps under half of the items in `mask`."""
        counts = map(self.index.count_items, (mask & self.index.kept_mask, mask))
        check = check_kept_subset(noun, next(counts), next(counts))
        if check.status == "failed" and not self.failed_kept_check:
            self._replace_check(check)

    def _replace_check(self, check: PipelineCheck) -> None:
        self.pipeline_checks = [x for x in self.pipeline_checks if x.name != check.name]
        self.add_checks(check)

    def count_duplicates(self) -> int:
        return int(self.index.kept_mask.sum()) - len(self.index.identity_distinct_indices)

    def check_competence(
        self, parity: Parity, chance_check: PipelineCheck, default_max_fmr: float, hint: str
    ) -> None:
        """Add `chance_check`, or fail `competent` with `hint` if a group's FMR is too high."""
        metric, limits = self.fmr_spec.metric, self.request.limits
        at_fmr = self.request.options.get(f"at_{metric}") or 0
        implied_fmr = min(AT_FMR_FACTOR * at_fmr, MAX_IMPLIED_FMR)
        self._max_fmr = 1.0 if metric in limits else max(default_max_fmr, implied_fmr)
        check, fmr = chance_check, getattr(parity, metric)
        if check.status == "passed" and fmr.low > self._max_fmr:
            group = rank_groups(parity.by_group, metric)[0]
            detail = (
                f"at {parity.describe_threshold()}, {fmr.estimate:.1%} of {self.fmr_spec.outcome} "
                f"in {group!r}, and {hint} To allow over {self._max_fmr:.0%}, give the gate an "
                f"{metric} limit."
            )
            values = {metric: fmr.estimate, "group": group, f"max_{metric}": self._max_fmr}
            check = PipelineCheck(check.name, "failed", detail, check.values | values)
        self.add_checks(check)

    def compute_threshold_deficit(self, trial_count: int) -> float:
        """Return the factor by which `trial_count` must grow to estimate the threshold, or 0."""
        at_fmr = self.request.options.get(f"at_{self.fmr_spec.metric}")
        factor = MIN_FALSE_MATCHES / (at_fmr * trial_count) if at_fmr else 0.0
        return factor if factor > 1 else 0.0

    def list_borderline_reasons(self, parity: Parity, identity_count: int) -> dict[str, float]:
        """Return an inconclusive reason if only the FMR's estimate exceeds what is competent."""
        spec, max_fmr = self.fmr_spec, self._max_fmr
        fmr = getattr(parity, spec.metric)
        if "competent" in self.request.waivers or not fmr.low <= max_fmr < fmr.estimate:
            return {}
        rate = _describe_worst_rate(parity, spec)
        return {f"{rate}, and over {max_fmr:.0%} needs an {spec.metric} limit": 4 * identity_count}

    def list_notable_rates(self, parity: Parity) -> list[str]:
        """Describe the rates that have no limit, and whose whole interval is high."""
        return [
            f"{_describe_worst_rate(parity, spec)}. Gate that with {spec.metric}"
            for spec in (self.fmr_spec, self.fnmr_spec)
            if spec.metric not in self.request.limits
            and getattr(parity, spec.metric).low > spec.notable_rate
        ]


def _describe_worst_rate(parity: Parity, spec: RateSpec) -> str:
    worst = rank_groups(parity.by_group, spec.metric)[0]
    return f"{getattr(parity, spec.metric).estimate:.1%} of {spec.outcome} in {worst}"


def list_role_caveats(index: EmbeddingGroupIndex, consequence: str) -> list[str]:
    """State it if the label `role` exists, but does not divide references from probes."""
    has_role_label = "role" in map(normalize_name, index.embeddings.labels)
    if has_role_label and index.reference_mask is None and index.attribute.lower() != "role":
        return [f"no value of role is reference or probe, so {consequence}"]
    return []


def compute_growth_factors(sizes: Ints, factor: float) -> Floats:
    """Return each group's factor, if every group gains what grows the smallest by `factor`."""
    return np.asarray(1 + (factor - 1) * sizes.min() / sizes)


def to_nullable_estimate(estimate: Estimate) -> NullableEstimate:
    """JSON has no infinity."""
    values: list[Any] = [x if isfinite(x) else None for x in astuple(estimate)]
    return NullableEstimate(*values)
