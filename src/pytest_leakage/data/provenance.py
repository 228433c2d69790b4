"""The origin of vectors or predictions, and the pipeline checks that ran on them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from pytest_leakage.results import ModelInfo, PipelineCheck, Source
from pytest_leakage.utils.arrays import Floats


@dataclass(frozen=True)
class EarlyStop:
    """Embedding stopped after `item_count` items, since `failed_limits` of `request` had failed."""

    item_count: int
    total_item_count: int
    request: object
    failed_limits: tuple[str, ...]


@dataclass(frozen=True)
class Provenance:
    """The source and the models. No field that has an entry per item appears in a report."""

    source: Source = field(default_factory=Source)
    embedder: ModelInfo = field(default_factory=lambda: ModelInfo("your model"))
    detector: ModelInfo | None = None
    checks: tuple[PipelineCheck, ...] = ()
    item_keys: tuple[str, ...] | None = None
    """One per item, including rejected items. Equal keys mean the same item."""
    alignment: str | None = None
    """How vectors were matched with labels. None if only their order matches them."""
    early_stop: EarlyStop | None = None
    seconds: float | None = None
    embedded_count: int | None = None
    """The number of items that this process embedded. The others were cache hits."""
    image_signatures: tuple[Floats | None, ...] | None = field(
        default=None, compare=False, repr=False
    )
    """One per item, or None for an item that has none. Similar signatures mean the same image."""
    item_names: tuple[str | None, ...] | None = field(default=None, compare=False, repr=False)
    """For stored vectors, the key column as the file spells it."""


def apply_waivers(checks: Iterable[PipelineCheck], waive: Collection[str]) -> list[PipelineCheck]:
    """Return `checks`, with the failed ones that `waive` names marked as waived."""
    return [
        replace(check, status="waived")
        if check.status == "failed" and check.name in waive
        else check
        for check in checks
    ]
