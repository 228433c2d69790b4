"""Compare the leakage and utility of embeddings under several remedies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

from pytest_leakage.config.request import validate_waivers
from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.labels import Attribute, find_name, normalize_name, resolve_attribute
from pytest_leakage.errors import LeakageError, UsageError
from pytest_leakage.gates.accuracy import measure_accuracy_parity
from pytest_leakage.gates.active_recorder import get_active_recorder
from pytest_leakage.gates.leakage import measure_leakage
from pytest_leakage.gates.verification import measure_verification_parity
from pytest_leakage.metrics.data_checks import check_above_chance
from pytest_leakage.remedies.heads import fit_head
from pytest_leakage.remedies.remedy import Head, Remedy, validate_embeddings
from pytest_leakage.report.markdown import format_remedy_table
from pytest_leakage.results import AccuracyParity, Estimate, RemedyComparison
from pytest_leakage.utils.validation import validate_seed

UNTREATED_ROW_NAME = "untreated"
BASELINE_HEAD_WIDTH = 64


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Its repr is a Markdown table.

    Attributes:
        rows: One plain dict per remedy, after one for the untransformed embeddings, with the keys
            `name`, `dimensions`, `auc`, `accuracy`, `ratio`, `fnmr` and `problem`.
    """

    attribute: str
    task: str | None
    model: str
    at_fmr: float | None
    rows: list[dict[str, Any]]

    def __repr__(self) -> str:
        fields = {**asdict(self), "test": "", "probe_set": {}, "waivers": []}
        return format_remedy_table(msgspec.convert(fields, RemedyComparison))


def compare(
    embeddings: Embeddings,
    remedies: Sequence[Remedy] | Mapping[str, Remedy],
    attribute: Attribute | None = None,
    *,
    task: str | None = None,
    training: Embeddings | None = None,
    at_fmr: float | None = None,
    waive: Sequence[str] = (),
    seed: int = 0,
) -> Comparison:
    """Measure `embeddings` without and with each remedy. In a test, add the table to the report.

    Args:
        embeddings: The untransformed probe embeddings.
        remedies: Fitted remedies, as a list or as a dict keyed by row name.
        attribute: The protected label. May be omitted if `embeddings` has only one.
        task: A label whose accuracy is measured. A row that is not a head for it gets a baseline
            head, fitted on the transformed `training`.
        training: The untransformed training embeddings. Required with `task`.
        at_fmr: The false match rate at which each row is measured as a cosine matcher.
        waive: Names of checks whose failure is ignored.
        seed: The seed for the attackers and the baseline heads.
    """
    embeddings = validate_embeddings("embeddings", embeddings)
    remedies_by_name = _index_remedies(remedies)
    attribute_name = resolve_attribute(embeddings.labels, attribute)[0]
    if (task is None) != (training is None):
        raise UsageError(
            f"task and training must be passed together, but {'training' if task else 'task'} is "
            "None. The head for task is fitted on training."
        )
    task = None if task is None else find_name(task, embeddings.labels, "attribute")
    waivers, seed = validate_waivers(waive), validate_seed(seed)
    evaluator = _RemedyEvaluator(embeddings, attribute, task, training, at_fmr, waivers, seed)
    rows = [evaluator.compute_row(UNTREATED_ROW_NAME, None)]
    if rows[0]["auc"] and embeddings.identity is not None:
        # The first row has verified the order, and a remedy may remove identity information.
        evaluator.waivers += ("row_order",)
    rows += [evaluator.compute_row(name, remedy) for name, remedy in remedies_by_name.items()]
    at_fmr = None if at_fmr is None else float(at_fmr)
    comparison = Comparison(attribute_name, task, embeddings.provenance.embedder.name, at_fmr, rows)
    if recorder := get_active_recorder():
        for detail in dict.fromkeys(evaluator.private_details):
            recorder.context.engine.observer.add_terminal_message(
                f"{recorder.record.test}: {detail}"
            )
        context = {"probe_set": asdict(embeddings.provenance.source), "waivers": sorted(waivers)}
        recorder.add_comparison(asdict(comparison) | context)
    return comparison


def _index_remedies(remedies: Any) -> dict[str, Remedy]:
    """Validate the argument `remedies`, and return the remedies by row name."""
    is_mapping = isinstance(remedies, Mapping)
    values = list(remedies.values()) if is_mapping else remedies
    if not isinstance(values, Sequence) or not all(isinstance(value, Remedy) for value in values):
        message = "remedies must be a list of fitted remedies, or a dict of them by name."
        raise UsageError(message, f"received {remedies!r:.200}")
    names = list(map(str, remedies)) if is_mapping else [remedy.name for remedy in values]
    if len({UNTREATED_ROW_NAME, *names}) <= len(names):
        raise UsageError(
            f"remedies has a duplicate name, or the reserved name {UNTREATED_ROW_NAME!r}. Pass a "
            "dict with unique names: {'name': remedy, ...}.",
            f"the names are {names}",
        )
    return dict(zip(names, values, strict=True))


@dataclass
class _RemedyEvaluator:
    embeddings: Embeddings
    attribute: Attribute | None
    task: str | None
    training: Embeddings | None
    at_fmr: float | None
    waivers: tuple[str, ...]
    seed: int
    private_details: list[str] = field(default_factory=list)
    """The private parts of the rows' problems."""

    def compute_row(self, name: str, remedy: Remedy | None) -> dict[str, Any]:
        """Measure one remedy. A metric that raises is None, with the message in `problem`."""
        problems: list[str] = []

        def capture_errors[T](function: Callable[..., T], *arguments: Any) -> T | None:
            try:
                return function(*arguments)
            except LeakageError as error:
                if isinstance(error, UsageError) and remedy is None:
                    raise  # the arguments of compare() are invalid for every row
                problems.extend(error.public.splitlines())
                self.private_details += filter(None, [error.private])
                return None

        auc = parity = fnmr = None
        transformed = capture_errors(remedy.apply, self.embeddings) if remedy else self.embeddings
        if transformed is not None:
            if self.at_fmr is not None:
                fnmr = capture_errors(self._measure_fnmr, transformed)
            if self.task is not None:
                parity = capture_errors(self._measure_parity, transformed, remedy, self.task)
            auc = capture_errors(self._measure_auc, transformed)
        return {
            "name": name,
            "dimensions": remedy.dimensions if remedy else self.embeddings.vectors.shape[1],
            "auc": auc and _to_dict(auc),
            "accuracy": parity and float(parity.accuracy),
            "ratio": parity and _to_dict(parity.ratio),
            "fnmr": fnmr and _to_dict(fnmr),
            "problem": " ".join(dict.fromkeys(problems)) or None,
        }

    def _measure_auc(self, transformed: Embeddings) -> Estimate:
        leakage = measure_leakage(transformed, self.attribute, waive=self.waivers, seed=self.seed)
        check = check_above_chance(leakage)
        if check.status == "failed" and check.name not in self.waivers:
            raise LeakageError(str(check))
        return leakage.auc

    def _measure_parity(
        self, transformed: Embeddings, remedy: Remedy | None, task: str
    ) -> AccuracyParity:
        assert self.training is not None
        task_key = normalize_name(task)
        if isinstance(remedy, Head) and normalize_name(remedy.classifier.task) == task_key:
            predictions = remedy.predict(self.embeddings, waive=self.waivers)
        else:
            training = remedy.apply(self.training) if remedy else self.training
            head = fit_head(training, task, width=BASELINE_HEAD_WIDTH, seed=self.seed)
            predictions = head.predict(transformed, waive=self.waivers)
        return measure_accuracy_parity(predictions, self.attribute, waive=self.waivers)

    def _measure_fnmr(self, transformed: Embeddings) -> Estimate:
        options: dict[str, Any] = {"at_fmr": self.at_fmr, "waive": self.waivers}
        return measure_verification_parity(transformed, self.attribute, **options).fnmr


def _to_dict(estimate: Estimate) -> dict[str, float]:
    return {key: float(getattr(estimate, key)) for key in ("estimate", "low", "high")}
