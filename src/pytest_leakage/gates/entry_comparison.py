"""Compare two baseline entries: their metrics, and the models and libraries behind them."""

from collections.abc import Collection, Iterator, Mapping
from copy import replace
from typing import Any

from pytest_leakage.data.private_names import assign_aliases
from pytest_leakage.gates.baseline import (
    BaselineEntry,
)
from pytest_leakage.results import (
    BaselineComparison,
    Change,
    MetricChanges,
)
from pytest_leakage.stats.changes import RecordedEstimate, RecordedMetric, estimate_change
from pytest_leakage.stats.checksums import are_vectors_equal
from pytest_leakage.stats.intervals import ALPHA


def compare_entries(stored: BaselineEntry, current: BaselineEntry) -> BaselineComparison:
    """Return the change of each metric of `current`. Groups' bounds hold for all groups at once."""

    def compare_estimates(
        before: RecordedEstimate | None, after: RecordedEstimate, alpha: float
    ) -> Change:
        if before is None:
            return Change(None, after.estimate, None)
        return Change(before.estimate, after.estimate, estimate_change(before, after, alpha))

    metrics = {}
    for name, after in current.metrics.items():
        before = stored.metrics.get(name)
        if name == "scored_genuine" and not before and "keep_rate" not in stored.metrics:
            # The entry would have a keep rate if any item could have been rejected.
            complete = RecordedEstimate(1.0, 1.0, 1.0)
            before = RecordedMetric(complete, dict.fromkeys(after.by_group, complete))
        groups, alpha = before.by_group if before else {}, ALPHA / max(len(after.by_group), 1)
        metrics[name] = MetricChanges(
            compare_estimates(before.overall if before else None, after.overall, ALPHA),
            {
                group: compare_estimates(groups.get(group), x, alpha)
                for group, x in after.by_group.items()
            },
            are_vectors_equal(before.checksums if before else None, after.checksums),
        )
    return BaselineComparison(metrics, list(_iter_differences(stored, current)))


def rename_groups(entry: BaselineEntry, group_names: Mapping[str, str]) -> BaselineEntry:
    """Give the groups today's public names. The entry may have aliases for other labels."""
    labels = list(group_names)
    stored_names = {name for metric in entry.metrics.values() for name in metric.by_group}
    old_names = assign_aliases(labels, set(labels) - stored_names)
    names = dict(zip(old_names, group_names.values(), strict=True))
    metrics = {
        name: replace(metric, by_group={names.get(g, g): x for g, x in metric.by_group.items()})
        for name, metric in entry.metrics.items()
    }
    return replace(entry, metrics=metrics)


def iter_replacements(stored: BaselineEntry, current: BaselineEntry) -> Iterator[str]:
    """Describe a model that has another name, and another threshold or comparator."""
    before, after = (_list_properties(entry, ()) for entry in (stored, current))
    for name in sorted(before.keys() & after.keys() - stored.versions.keys()):
        if before[name] != after[name]:
            yield f"{name} was {before[name]}, and is {after[name]}"


def _iter_differences(stored: BaselineEntry, current: BaselineEntry) -> Iterator[str]:
    """Describe each recorded property that differs. Method 1 recorded only the model's name."""
    # If a role has another model, all its properties differ, and its name says enough.
    names = [{role: x.name for role, x in entry.models.items()} for entry in (stored, current)]
    same_roles = {role for role, _ in names[0].items() & names[1].items()}
    before, after = (_list_properties(entry, same_roles) for entry in (stored, current))
    for name in before if stored.method == 1 else before | after:
        if before.get(name) != after.get(name):
            yield f"{name} was {before.get(name, 'absent')}, and is {after.get(name, 'absent')}"


def _list_properties(entry: BaselineEntry, detailed_roles: Collection[str]) -> dict[str, Any]:
    properties: dict[str, Any] = {
        "threshold": entry.options.get("threshold"),
        "comparator": entry.options.get("comparator", "cosine"),
    }
    for role, model in entry.models.items():
        fields = {
            "fingerprint": model.fingerprint and model.fingerprint[:12],
            "precision": model.precision,
            "device": model.device,
            **{f"setting {name}": repr(value) for name, value in model.settings.items()},
        }
        properties[f"the {role}"] = model.name
        if role in detailed_roles:
            properties |= {f"the {role}'s {name}": value for name, value in fields.items()}
    properties |= entry.versions
    return {name: value for name, value in properties.items() if value is not None}
