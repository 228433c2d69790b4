"""Decide a gate's baseline limits, and prepare its new entry."""

from collections.abc import Callable, Collection, Iterator, Mapping
from copy import replace

from pytest_leakage.config.specs import METRICS, RECORDED_METRICS, SCORED_FRACTIONS
from pytest_leakage.errors import UsageError
from pytest_leakage.gates.baseline import (
    Baseline,
    BaselineEntry,
    BaselineUpdate,
)
from pytest_leakage.gates.entry_comparison import compare_entries, iter_replacements, rename_groups
from pytest_leakage.gates.verdicts import MetricResult, count_required_digits, set_headline
from pytest_leakage.models.base import get_library_versions
from pytest_leakage.results import (
    BaselineAucs,
    BaselineComparison,
    Change,
    Estimate,
    GroupEstimate,
    LimitResult,
    rank_groups,
)
from pytest_leakage.stats.changes import RecordedMetric

ACCEPT_HINT = "if the change is intended, accept it with pytest --leakage-update-baseline"
UPDATE_HINT = "Run pytest --leakage-update-baseline on the main branch, and commit the file."
MAX_LISTED_GROUPS = 2
MIN_AUC_COLLAPSE = 0.05
AUC_COLLAPSE_FRACTION = 1 / 3
"""An AUC has collapsed if it has lost this much of its excess over 0.5, and `MIN_AUC_COLLAPSE`."""
IDENTITY_LOSS_RANGE = (0.01, 0.05)
"""Identity is lost if its FNMR has risen by its own baseline value, clipped to this range."""
NOTABLE_SCORED_DECREASE = 0.01


class RegressionCheck:
    """One gate's comparison with the baseline.

    Args:
        baseline: None outside pytest.
        current: The gate's entry, without metrics and versions.
        group_names: By label, each group's public name.
        limits: The names of the gate's limits.
        record_metrics: As `GateEvaluator.record_metrics`. Called only if there is a use for them.
        is_updating: Whether the gate is to be recorded.

    Attributes:
        comparison: None unless the baseline has a comparable entry.
        update: What to record, if the measurement proves valid.
    """

    def __init__(
        self,
        baseline: Baseline | None,
        current: BaselineEntry,
        group_names: Mapping[str, str],
        limits: Collection[str],
        record_metrics: Callable[[BaselineEntry | None], dict[str, RecordedMetric]],
        is_updating: bool,
    ) -> None:
        self._current, self._limits = current, limits
        self.comparison: BaselineComparison | None = None
        self.update: BaselineUpdate | None = None
        stored, self._mismatch_reason = self._find_stored_entry(baseline)
        self._stored = stored = stored and rename_groups(stored, group_names)
        if is_updating or not self._mismatch_reason:
            current = replace(current, versions=get_library_versions())
        if stored and not self._mismatch_reason and (metrics := record_metrics(stored)):
            self.comparison = compare_entries(stored, replace(current, metrics=metrics))
        if is_updating and (metrics := record_metrics(None)):
            replaced_key = stored.key if stored and stored.test == current.test else None
            self.update = BaselineUpdate(replace(current, metrics=metrics), replaced_key)

    def apply_limit(self, result: LimitResult, measured: MetricResult) -> None:
        """Fill in the values, verdict and text of `result`, for a baseline limit."""
        name, comparison = METRICS[result.metric].recorded_metric, self.comparison
        label = RECORDED_METRICS[name]
        if self.update:
            entry = self.update.entry
            apply_baseline_limit(result, compare_entries(entry, entry), measured.group_sizes)
            value = entry.metrics[name].overall.estimate
            result.details = [f"{label} {value:.{result.digits}f}, measured for the new baseline"]
        elif comparison and comparison.metrics[name].is_recorded:
            apply_baseline_limit(result, comparison, measured.group_sizes)
            if name == "auc":
                apply_signs_of_defect(result, comparison)
            elif name in ("fnmr", "fmr"):
                _apply_scored_fractions(result, comparison)
            if result.verdict != "pass":
                result.details += _describe_differences(comparison)
            result.caveats += self._iter_caveats(comparison, name, result.verdict == "pass")
        else:
            reason = self._mismatch_reason or f"the {label} is not recorded in the baseline"
            result.headline = f"{result.attribute} cannot be compared with the baseline"
            result.details = [f"{reason}. {UPDATE_HINT}"]
        if result.verdict in ("pass", "inconclusive"):
            result.caveats += measured.caveats

    def get_stored_aucs(self) -> BaselineAucs | None:
        aucs = self.comparison.metrics.get("auc") if self.comparison else None
        if not (self._stored and aucs) or aucs.overall.before is None:
            return None
        model = self._stored.models.get("model")
        by_group = {name: x.before for name, x in aucs.by_group.items() if x.before is not None}
        return BaselineAucs(model.name if model else None, aucs.overall.before, by_group)

    def _find_stored_entry(
        self, baseline: Baseline | None
    ) -> tuple[BaselineEntry | None, str | None]:
        required_by = [name for name in self._limits if METRICS[name].recorded_metric]
        if baseline is None and required_by:
            raise UsageError(f"{required_by[0]} needs pytest, for the setting leakage_baseline.")
        try:
            return (
                baseline.find_entry(self._current) if baseline else (None, "there is no baseline")
            )
        except UsageError:
            if required_by:
                raise
            return None, "the baseline cannot be read"  # it would only have been displayed

    def _iter_caveats(
        self, comparison: BaselineComparison, name: str, is_passed: bool
    ) -> Iterator[str]:
        """Yield what qualifies the gate's baseline limits, for the first of them."""
        limited = [metric for x in self._limits if (metric := METRICS[x].recorded_metric)]
        if name != limited[0] or (stored := self._stored) is None:
            return
        if stored.test != self._current.test:
            yield f"compared with the entry of {stored.test}, which no longer exists"
        if is_passed:  # otherwise the details list all differences
            yield from iter_replacements(stored, self._current)
            if "identity_fnmr" in comparison.metrics and (
                text := _describe_breach(comparison, "identity_fnmr", IDENTITY_LOSS_RANGE[0])
            ):
                yield f"{text}. Gate that with fnmr_increase"
        if stored.method == 1:
            attackers = ", ".join(stored.options["attackers"])
            yield f"the baseline has format 1, so only {attackers} were compared. Update it"
        for metric, changes in comparison.metrics.items():
            if changes.overall.change is None:
                yield f"the {RECORDED_METRICS[metric]} is not recorded in the baseline"
        for limit_name, spec in METRICS.items():
            metric, limit = spec.recorded_metric, spec.limit.example
            is_unlimited = metric in comparison.metrics and metric not in limited
            if is_unlimited and (
                text := _describe_breach(comparison, metric, limit, spec.is_decrease)
            ):
                yield f"{text}. Gate that with {limit_name}"


def apply_baseline_limit(
    result: LimitResult, comparison: BaselineComparison, group_sizes: Mapping[str, int]
) -> None:
    """Fill in `result`, whose metric the baseline must have recorded.

    It fails if the overall change, or a group's, exceeds the limit and is significant. A change
    that exceeds it within noise is inconclusive overall, unless the vectors are known to be the
    same, and only a caveat for a group.
    """
    spec, limit = METRICS[result.metric], result.limit
    changes = comparison.metrics[spec.recorded_metric]
    overall = _orient_change(changes.overall, spec.is_decrease)
    by_group = {
        name: _orient_change(change, spec.is_decrease) for name, change in changes.by_group.items()
    }
    result.estimate, result.low, result.high = overall.estimate, overall.low, overall.high
    result.by_group = {
        name: GroupEstimate(change.estimate, change.low, change.high, group_sizes[name])
        for name, change in by_group.items()
    }
    ranking = rank_groups(by_group)
    exceeding = [name for name in ranking if by_group[name].estimate > limit]
    failed = [name for name in exceeding if by_group[name].low > 0]
    result.digits = digits = max(
        count_required_digits(limit, overall.estimate, *(by_group[n].estimate for n in failed)),
        changes.digits,
    )

    def describe_groups(names: list[str]) -> str:
        listed = names[:MAX_LISTED_GROUPS]
        texts = [f"{name} {describe_change(changes.by_group[name], digits)}" for name in listed]
        omitted_count = len(names) - len(listed)
        return "; ".join(texts) + f"; and {omitted_count} more" * bool(omitted_count)

    label = RECORDED_METRICS[spec.recorded_metric]
    signed_limit = f"{'-' if spec.is_decrease else '+'}{limit:.{digits}f}"
    result.details = [f"{label} {describe_change(changes.overall, digits)}, limit {signed_limit}"]
    is_exceeded = overall.estimate > limit
    if failed or (is_exceeded and overall.low > 0):
        result.verdict = "fail"
        result.details += [f"over the limit: {describe_groups(failed)}"] if failed else []
    elif is_exceeded and changes.has_same_vectors:
        result.verdict = "pass"
        result.caveats.append(
            "the vectors are those of the baseline, apart from rounding and a few rejected items, "
            "so the change is noise from refitting the attackers"
        )
    elif is_exceeded:
        result.verdict = "inconclusive"
        result.details.append("the change exceeds the limit, but noise could explain it")
    else:
        result.verdict = "pass"
    noisy = [name for name in exceeding if name not in failed]
    if noisy and result.verdict != "fail" and not changes.has_same_vectors:
        result.caveats.append(
            f"over the limit, but within noise: {label} of {describe_groups(noisy)}"
        )
    set_headline(result, next(iter(failed or ranking), ""))


def describe_change(change: Change, digits: int = 3) -> str:
    """Return the values before and after, and their difference with its bounds."""
    difference = change.change
    assert difference is not None
    return (
        f"{change.before:.{digits}f} before and {change.after:.{digits}f} now, a change of "
        f"{difference.estimate:+.{digits}f} ({difference.low:+.{digits}f} to "
        f"{difference.high:+.{digits}f})"
    )


def _describe_differences(comparison: BaselineComparison) -> list[str]:
    """Return the closing lines of a result that blocks."""
    if not comparison.differences:
        cause = "no recorded model, setting or library differs: check unfingerprinted code"
        return [cause, ACCEPT_HINT]
    return [*(f"changed: {difference}" for difference in comparison.differences), ACCEPT_HINT]


def apply_signs_of_defect(result: LimitResult, comparison: BaselineComparison) -> None:
    """Fail `result` if the vectors have clearly lost information, which also lowers an AUC."""
    signs, aucs = [], comparison.metrics["auc"]
    for name, auc in [("", aucs.overall), *aucs.by_group.items()]:
        if auc.change and _is_collapsed(auc) and auc.change.high < 0:
            scope = f" of {name}" * bool(name)
            signs.append(f"the held-out AUC{scope} collapsed: {describe_change(auc)}")
            break
    if (fnmr := comparison.metrics.get("identity_fnmr")) and fnmr.overall.before is not None:
        limit = min(max(fnmr.overall.before, IDENTITY_LOSS_RANGE[0]), IDENTITY_LOSS_RANGE[1])
        if text := _describe_breach(comparison, "identity_fnmr", limit):
            signs.append(f"the vectors tell people apart less well: {text}")
    if signs and result.verdict != "fail":
        result.verdict = "fail"
        result.headline = f"{result.model} may be broken: its vectors have lost information"
    elif result.verdict == "pass" and _is_collapsed(aucs.overall) and not aucs.has_same_vectors:
        result.verdict = "inconclusive"
        result.headline = f"it is not clear whether {result.model} is broken"
        signs.append("the held-out AUC collapsed, but with so few people noise could explain it")
    result.details += signs


def _apply_scored_fractions(result: LimitResult, comparison: BaselineComparison) -> None:
    """Block `result` if fewer pairs have a score. Each may hide an error, up to its fraction."""
    notable_decrease = max(result.limit, NOTABLE_SCORED_DECREASE)
    limit = result.limit if result.spec.recorded_metric == "fnmr" else notable_decrease
    names = [name for name in SCORED_FRACTIONS if name in comparison.metrics]
    breaches = (_describe_breach(comparison, name, limit, is_decrease=True) for name in names)
    if text := next(filter(None, breaches), None):
        if result.verdict != "fail":
            result.verdict = "fail"
            result.headline = f"{result.model} scores fewer pairs than in the baseline"
        result.details.append(f"pairs with no score are in neither error rate: {text}")
        return
    for name in names:
        overall = comparison.metrics[name].overall
        is_decreased = overall.change and -overall.change.estimate > notable_decrease
        if is_decreased and result.verdict == "pass":
            result.verdict = "inconclusive"
            result.headline = f"it is not clear whether {result.model} scores fewer pairs"
            result.details.append(f"{RECORDED_METRICS[name]} {describe_change(overall)}")


def _is_collapsed(auc: Change) -> bool:
    before = auc.before or 0
    return before - auc.after > max(AUC_COLLAPSE_FRACTION * (before - 0.5), MIN_AUC_COLLAPSE)


def _describe_breach(
    comparison: BaselineComparison, metric: str, limit: float, is_decrease: bool = False
) -> str | None:
    """Describe a change in `metric` that would fail `limit`: overall, or else in a group."""
    changes = comparison.metrics[metric]
    groups = ((f" of {name}", change) for name, change in changes.by_group.items())
    for scope, change in [("", changes.overall), *groups]:
        oriented = _orient_change(change, is_decrease) if change.change else None
        if oriented and oriented.estimate > limit and oriented.low > 0:
            return f"{RECORDED_METRICS[metric]}{scope} {describe_change(change, changes.digits)}"
    return None


def _orient_change(change: Change, is_decrease: bool) -> Estimate:
    """Return the change with the sign at which positive is worse."""
    difference = change.change
    assert difference is not None
    if is_decrease:
        return Estimate(0.0 - difference.estimate, 0.0 - difference.high, 0.0 - difference.low)
    return difference
