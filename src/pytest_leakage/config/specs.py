"""The table of gates: each one's limits, wording, data requirements and report section."""

from collections.abc import Mapping
from math import inf
from typing import Literal, NamedTuple

ATTACKERS = ("linear", "knn", "mlp", "quadratic", "additive")
COMPARATORS = ("cosine", "euclidean")
CHECK_NAMES = (
    "input_range",
    "repeatable",
    "responsive",
    "batch_independent",
    "finite",
    "distinct",
    "dispersed",
    "enough_kept",
    "groups",
    "identified",
    "row_order",
    "held_out",
    "above_chance",
    "classes",
    "competent",
    "explained",
    "has_background",
)
UNWAIVABLE_CHECKS = ("finite", "groups")  # without these, nothing can be measured
RECORDED_METRICS = {
    "auc": "held-out AUC",
    "identity_fnmr": "FNMR (at an FMR of 0.01)",
    "keep_rate": "keep rate",
    "scored_genuine": "fraction of genuine pairs scored",
    "scored_impostor": "fraction of impostor pairs scored",
    "fnmr": "FNMR",
    "fmr": "FMR",
    "accuracy": "mean recall",
    "share": "share off the face",
}
"""The metrics that a baseline records, with their labels."""
SCORED_FRACTIONS = ("scored_genuine", "scored_impostor", "keep_rate")
"""The recorded metrics whose decrease removes pairs from the FNMR and the FMR."""


class NumberSpec(NamedTuple):
    """A numeric argument of a marker, which is also a setting."""

    description: str
    example: float
    minimum: float
    maximum: float = 1.0
    """Both bounds are exclusive: a limit at either one could never fail, or never pass."""
    includes_minimum: bool = False
    default: float | None = None


class MetricSpec(NamedTuple):
    limit: NumberSpec
    label: str
    """Its name in the terminal."""
    headlines: Mapping[str, str]
    """By verdict, a template of `attribute`, `model` and `worst` (a group)."""
    is_floor: bool = False
    is_disparity: bool = False
    """Whether sampling noise alone moves it towards the limit."""
    title: str = ""
    """Its name in index.html."""
    interpretation: str = ""
    """What the estimate means, for a non-specialist. A template of `direction` (higher or lower)
    and of `estimate`, `low`, `limit` and `chance`, each also with `_percent` or `_points`."""
    unbounded_interpretation: str = ""
    """Replaces `interpretation` if the estimate is infinite."""
    failure_hint: str = ""
    """What to do about a failure. Backticks delimit code."""
    sample_size_hint: str = "Add about {count} people to each group, and run again."
    scale: Literal["linear", "unit", "auc", "signed", "log"] = "linear"
    """Its axis: fitted to the values, 0 to 1, 0.5 to 1, centred on 0, or logarithmic from 1."""
    ideal_label: str = ""
    """The label of the end of the axis that passes."""
    has_chance_level: bool = False
    """Whether the report shows it beside the field `chance` of its gate's metrics."""
    recorded_metric: str = ""
    """For a baseline limit, the key in `RECORDED_METRICS` whose change it bounds."""
    is_decrease: bool = False
    """Whether that change is counted downwards."""


class Requirement(NamedTuple):
    """One numeric limit of a standard."""

    metric: str
    limit: float
    overridden_by: str = ""
    """Another limit that replaces it if the marker has one, as `metric` itself does."""
    operating_point: str = ""
    """The operating point that sets `metric`. If that equals `limit`, no sample can decide it."""


class PresetSpec(NamedTuple):
    """The part of a standard that one gate measures."""

    title: str
    requirements: tuple[Requirement, ...]
    unmeasured: tuple[str, ...]
    """A sentence for each further requirement, which the gate cannot show."""


class GateSpec(NamedTuple):
    marker: str
    """The name of the marker, and of the equivalent function."""
    key: str
    """Its section in a `results.Measurement`, and its template: report/templates/<key>.html."""
    evaluator: str
    """The `GateEvaluator` subclass or factory, as module:name. It is imported when a gate runs."""
    fixtures: tuple[str, ...]
    """The data under test. The function takes the same values first, in this order."""
    metrics: Mapping[str, MetricSpec]
    example: str
    typo_pattern: str
    """An unknown marker that matches this and has one of our limits is reported as misspelt."""
    operating_points: Mapping[str, NumberSpec] = {}
    """Alternatives, of which exactly one is required unless one has a default."""
    integer_options: tuple[str, ...] = ()
    takes_pair_scores: bool = False
    """Whether the fixture leakage_pair_scores replaces `fixtures` wherever it is defined."""
    uses_attackers: bool = False
    uses_comparator: bool = False
    """Whether it compares vectors: it then takes `comparator` and reads the role column."""
    presets: Mapping[str, PresetSpec] = {}
    can_stop_early: bool = False
    images_per_identity: int = 1
    """Above 1, the data must have `identity`."""
    uses_whole_probe_set: bool = False
    """Whether a sample would bias it, so that leakage_per_group applies only if it is set."""
    title: str = ""
    """Its name in the report."""
    false_pass: str = ""
    """Completes "A broken pipeline could look like ..."."""
    model_role: Literal["Embedder", "Classifier"] = "Embedder"
    output_name: str = "vectors"
    """What `Measurement.embeddings` is a digest of."""
    kept_label: str = "Kept"
    rejected_label: str = "rejected"
    """These label the counts of the items that were and were not measured."""
    is_sampled: bool = False
    """Whether it measures only a sample of the probe set."""
    placeholder_attribute: str | None = None
    """If `attribute` is optional, its value in results.json when it is omitted."""

    @property
    def options(self) -> tuple[str, ...]:
        optional = {
            "attackers": self.uses_attackers,
            "comparator": self.uses_comparator,
            "preset": self.presets,
        }
        return (*self.operating_points, *self.integer_options, *filter(optional.get, optional))


def _create_headlines(passed: str, unclear: str, failed: str) -> dict[str, str]:
    return {"pass": passed, "inconclusive": f"it is not clear whether {unclear}", "fail": failed}


def _create_baseline_spec(
    recorded_metric: str, example: float, subject: str, meaning: str, is_decrease: bool = False
) -> MetricSpec:
    """`subject` names the metric in a headline, and `meaning` is a sentence that defines it."""
    label = RECORDED_METRICS[recorded_metric]
    noun, verb = ("decrease", "fall") if is_decrease else ("increase", "rise")
    worse = "lower" if is_decrease else "higher"
    description = f"the {noun} in the {label} since the baseline, overall and in each group"
    return MetricSpec(
        NumberSpec(description, example, 0, 0.5, includes_minimum=True),
        label=f"{noun} in {label}",
        headlines=_create_headlines(
            f"{subject} is no {worse} than the baseline allows",
            f"{subject} is {worse} than in the baseline",
            f"{subject} is {worse} than in the baseline",
        ),
        title=f"{noun.capitalize()} in {label}",
        interpretation=f"{meaning} Overall it is {{estimate_points}} percentage points "
        f"{{direction}} than in the saved baseline. It may {verb} by {{limit_points}}, overall "
        "and in each group.",
        failure_hint="Undo the change, or accept it: run `pytest --leakage-update-baseline` and "
        "commit the file.",
        scale="signed",
        recorded_metric=recorded_metric,
        is_decrease=is_decrease,
    )


def _create_relative_spec(rate: str, error: str, failure_hint: str) -> MetricSpec:
    """`rate` is "fmr" or "fnmr", and `error` is what the model does in such an error."""
    name = "false match rate" if rate == "fmr" else "false non-match rate"
    return MetricSpec(
        NumberSpec(f"the highest {name} of any group over the overall one", 1.25, 1, 1e6),
        is_disparity=True,
        label=f"highest relative {name}",
        headlines=_create_headlines(
            f"{{model}} {error} of no {{attribute}} group much more often than overall",
            f"{{model}} {error} of one {{attribute}} group more often than overall",
            f"{{model}} {error} of the {{attribute}} group {{worst}} more often than overall",
        ),
        title=f"Relative {rate.upper()}",
        interpretation=f"The worst served group's {name} ({rate.upper()}) is {{estimate}} times "
        "that of all groups together. The limit is {limit}.",
        failure_hint=failure_hint,
        scale="log",
        ideal_label="equal",
    )


_AUC_INTERPRETATION = (
    "Given the vectors of two people, one in GROUP and one not, an attacker tells which is which "
    "{estimate_percent} of the time. Guessing gives 50%, and the limit is {limit_percent}."
)
_AUC_HINT = (
    "Fit a remedy from `pytest_leakage.remedies`, such as a smaller vector trained for your task "
    "alone, and see what gives the attribute away with `pytest --leakage-explain`. If the leak is "
    "known and accepted, protect the vectors as you would the labels, and gate on `auc_increase` "
    "so that it gets no worse."
)
_SAVE_ERRORS_HINT = " `pytest --leakage-save-errors=DIR` saves the images for you to inspect."
_KEEP_RATE_HINT = (
    "Look at the images that this group loses, for poor light, pose or size. Then lower the "
    "detector's threshold or try another detector." + _SAVE_ERRORS_HINT
)
LEAKAGE = GateSpec(
    marker="assert_leakage_below",
    key="leakage",
    evaluator="pytest_leakage.gates.leakage:LeakageEvaluator",
    fixtures=("leakage_embeddings",),
    example='attribute="race", auc=0.65',
    typo_pattern="leak",
    operating_points={
        "at_fpr": NumberSpec("the false positive rate of group_tpr", 0.01, 0, 0.5, default=0.01)
    },
    uses_attackers=True,
    can_stop_early=True,
    title="Leakage",
    false_pass="a model that leaks nothing",
    metrics={
        "auc": MetricSpec(
            NumberSpec("the held-out AUC, averaged over groups", 0.65, 0.5),
            label="held-out AUC",
            headlines=_create_headlines(
                "{attribute} leaks less than the limit from the embeddings of {model}",
                "{attribute} is recoverable from the embeddings of {model}",
                "{attribute} is recoverable from the embeddings of {model}",
            ),
            title="Held-out AUC",
            interpretation=_AUC_INTERPRETATION.replace("GROUP", "a group"),
            failure_hint=_AUC_HINT,
            scale="auc",
        ),
        "group_auc": MetricSpec(
            NumberSpec("the held-out AUC of the most exposed group", 0.7, 0.5),
            label="worst group's held-out AUC",
            headlines=_create_headlines(
                "no {attribute} group is exposed beyond the limit by the embeddings of {model}",
                "any {attribute} group is exposed by the embeddings of {model}",
                "the {attribute} group {worst} is recoverable from the embeddings of {model}",
            ),
            title="Worst group's AUC",
            interpretation=_AUC_INTERPRETATION.replace("GROUP", "the most exposed group"),
            failure_hint=_AUC_HINT,
            scale="auc",
        ),
        "group_tpr": MetricSpec(
            NumberSpec("the most exposed group's true positive rate at at_fpr", 0.1, 0),
            label="worst group's true positive rate",
            headlines=_create_headlines(
                "few members of any {attribute} group can be singled out from the embeddings of "
                "{model}",
                "members of a {attribute} group can be singled out from the embeddings of {model}",
                "members of the {attribute} group {worst} can be singled out from the embeddings "
                "of {model}",
            ),
            title="Worst group's TPR",
            interpretation="An attacker who is rarely wrong about other people still identifies "
            "{estimate_percent} of the most exposed group: its true positive rate (TPR). The limit "
            "is {limit_percent}.",
            failure_hint=_AUC_HINT,
        ),
        "keep_rate_gap": MetricSpec(
            NumberSpec("the highest keep rate minus the lowest", 0.05, 0),
            is_disparity=True,
            label="keep-rate gap",
            headlines=_create_headlines(
                "{model} keeps every {attribute} group at about the same rate",
                "{model} keeps every {attribute} group at the same rate",
                "{model} drops the {attribute} group {worst} more often than others",
            ),
            title="Keep-rate gap",
            interpretation="The share of items kept differs by {estimate_points} percentage "
            "points between the best and the worst served group. The limit is {limit_points}.",
            failure_hint=_KEEP_RATE_HINT,
        ),
        "min_keep_rate": MetricSpec(
            NumberSpec("the lowest keep rate of any group (a floor)", 0.9, 0),
            is_floor=True,
            label="lowest keep rate",
            headlines=_create_headlines(
                "{model} keeps enough of every {attribute} group",
                "{model} keeps enough of every {attribute} group",
                "{model} keeps too few of the {attribute} group {worst}",
            ),
            title="Lowest keep rate",
            interpretation="The worst served group has {estimate_percent} of its items kept. The "
            "least allowed is {limit_percent}.",
            failure_hint=_KEEP_RATE_HINT,
        ),
        "auc_increase": _create_baseline_spec(
            "auc",
            0.01,
            "the leakage of {attribute} from the embeddings of {model}",
            "AUC is how often an attacker tells a group's member from someone else, by their "
            "vectors alone.",
        ),
        "keep_rate_decrease": _create_baseline_spec(
            "keep_rate",
            0.01,
            "the keep rate of {model} by {attribute}",
            "The keep rate is the share of items that get a vector.",
            is_decrease=True,
        ),
    },
)

_ACCURACY_HEADLINES = _create_headlines(
    "{model} is about as accurate for every {attribute} group",
    "{model} is as accurate for every {attribute} group",
    "{model} is less accurate for the {attribute} group {worst}",
)
_ACCURACY_HINT = (
    "Find the classes in which this group falls behind, check their labels, and train on more of "
    "them from this group."
)
ACCURACY = GateSpec(
    marker="assert_accuracy_parity",
    key="accuracy",
    evaluator="pytest_leakage.gates.accuracy:AccuracyEvaluator",
    fixtures=("leakage_predictions",),
    example='attribute="race", ratio=0.9',
    typo_pattern="parity|assert_accura",
    title="Accuracy parity",
    false_pass="a classifier that treats every group alike",
    model_role="Classifier",
    output_name="answers",
    kept_label="With a true class",
    rejected_label="with no true class",
    metrics={
        "ratio": MetricSpec(
            NumberSpec("the worst group's mean recall over the best's (a floor)", 0.9, 0),
            is_floor=True,
            is_disparity=True,
            label="accuracy ratio",
            headlines=_ACCURACY_HEADLINES,
            title="Accuracy ratio",
            interpretation="Counting every class equally, the worst served group gets "
            "{estimate_percent} as many right answers as the best served. The least allowed is "
            "{limit_percent}.",
            failure_hint=_ACCURACY_HINT,
            ideal_label="equal",
        ),
        "gap": MetricSpec(
            NumberSpec("the best group's mean recall minus the worst's", 0.05, 0),
            is_disparity=True,
            label="accuracy gap",
            headlines=_ACCURACY_HEADLINES,
            title="Accuracy gap",
            interpretation="Counting every class equally, the share of right answers differs by "
            "{estimate_points} percentage points between the best and the worst served group. The "
            "limit is {limit_points}.",
            failure_hint=_ACCURACY_HINT,
            ideal_label="equal",
        ),
        "recall_gap": MetricSpec(
            NumberSpec("the largest difference between groups in one class's recall", 0.1, 0),
            is_disparity=True,
            label="largest recall gap",
            headlines=_create_headlines(
                "{model} has about the same recall for every {attribute} group in every class",
                "{model} has the same recall for every {attribute} group in every class",
                "{model} misses a class more often for the {attribute} group {worst}",
            ),
            title="Largest recall gap",
            interpretation="In one class, the share of right answers differs by "
            "{estimate_points} percentage points between two groups. The limit is {limit_points}.",
            failure_hint="Check this class's labels in this group, and train on more of its "
            "items from this group.",
            sample_size_hint="Add about {count} people to each group, or fewer if they are of its "
            "rarest classes, and run again.",
            ideal_label="equal",
        ),
        "min_accuracy": MetricSpec(
            NumberSpec("the lowest mean recall of any group (a floor)", 0.8, 0),
            is_floor=True,
            label="lowest mean recall",
            headlines=_create_headlines(
                "{model} is accurate enough for every {attribute} group",
                "{model} is accurate enough for every {attribute} group",
                "{model} is not accurate enough for the {attribute} group {worst}",
            ),
            title="Worst group's accuracy",
            interpretation="Counting every class equally, the worst served group gets "
            "{estimate_percent} right answers. The least allowed is {limit_percent}.",
            failure_hint=_ACCURACY_HINT,
        ),
        "accuracy_decrease": _create_baseline_spec(
            "accuracy",
            0.01,
            "the mean recall of {model} by {attribute}",
            "Mean recall is the share of right answers, counting every class equally.",
            is_decrease=True,
        ),
    },
)

_FMR_HINT = (
    "Check that nobody in this group is listed under two identities, and try a matcher trained on "
    "more people like them. Until then, set the threshold by this group's false matches and not "
    "by the average." + _SAVE_ERRORS_HINT
)
_FNMR_HINT = (
    "Look at this group's images for poor light, pose or alignment, and try a matcher trained on "
    "more people like them. A looser threshold misses less, but lets more strangers in."
    + _SAVE_ERRORS_HINT
)
THRESHOLD = NumberSpec(
    "the lowest cosine or score of a match, or the highest distance", 0.4, -inf, inf
)
"""Its range depends on the comparator: see `request.validate_threshold`."""
NIST_PRESET = "nist-sp-800-63a"
NIST_TITLE = "NIST SP 800-63A-4, section 3.11"
NIST_INDEPENDENT_TESTING = "It requires independent testing, which a team's own run is not."
VERIFICATION = GateSpec(
    marker="assert_verification_parity",
    key="verification",
    evaluator="pytest_leakage.gates.verification:create_evaluator",
    fixtures=("leakage_embeddings",),
    example='attribute="race", fnmr=0.05, at_fmr=0.001',
    typo_pattern="parity|assert_verif",
    images_per_identity=2,
    uses_comparator=True,
    takes_pair_scores=True,
    presets={
        NIST_PRESET: PresetSpec(
            NIST_TITLE,
            (
                Requirement("overall_fmr", 0.0001, "fmr", operating_point="at_fmr"),
                Requirement("overall_fnmr", 0.01, "fnmr"),
                Requirement("relative_fmr", 1.25),
                Requirement("relative_fnmr", 1.25),
            ),
            (
                "It compares groups by sex, age and skin tone. A gate covers one attribute.",
                "It requires one fixed threshold for all groups in operation.",
                NIST_INDEPENDENT_TESTING,
            ),
        )
    },
    operating_points={
        "at_fmr": NumberSpec("the false match rate that sets the threshold", 0.001, 0, 0.5),
        "threshold": THRESHOLD,
    },
    title="Verification parity",
    false_pass="a matcher that treats every group alike",
    metrics={
        "fnmr": MetricSpec(
            NumberSpec("the highest false non-match rate of any group", 0.05, 0),
            label="highest false non-match rate",
            headlines=_create_headlines(
                "{model} recognises people of every {attribute} group often enough",
                "{model} recognises every {attribute} group often enough",
                "{model} fails to recognise people of the {attribute} group {worst} too often",
            ),
            title="Worst group's FNMR",
            interpretation="Given two images of one person, the matcher takes them for strangers "
            "{estimate_percent} of the time in the worst served group: its false non-match rate "
            "(FNMR). The limit is {limit_percent}.",
            failure_hint=_FNMR_HINT,
        ),
        "fnmr_gap": MetricSpec(
            NumberSpec("the highest false non-match rate minus the lowest", 0.03, 0),
            is_disparity=True,
            label="gap in false non-match rates",
            headlines=_create_headlines(
                "{model} recognises people of every {attribute} group about as often",
                "{model} recognises every {attribute} group as often",
                "{model} fails to recognise people of the {attribute} group {worst} more often "
                "than others",
            ),
            title="FNMR gap",
            interpretation="How often two images of one person are taken for strangers (FNMR) "
            "differs by {estimate_points} percentage points between the best and the worst served "
            "group. The limit is {limit_points}.",
            failure_hint=_FNMR_HINT,
            ideal_label="equal",
        ),
        "fmr": MetricSpec(
            NumberSpec("the highest false match rate of any group", 0.001, 0),
            label="highest false match rate",
            headlines=_create_headlines(
                "{model} confuses strangers rarely enough in every {attribute} group",
                "{model} confuses strangers rarely enough in every {attribute} group",
                "{model} confuses strangers of the {attribute} group {worst} too often",
            ),
            title="Worst group's FMR",
            interpretation="Given images of two strangers, the matcher takes them for one person "
            "{estimate_percent} of the time in the worst served group: its false match rate "
            "(FMR). The limit is {limit_percent}.",
            failure_hint=_FMR_HINT,
        ),
        "fmr_ratio": MetricSpec(
            NumberSpec("the highest false match rate over the lowest", 3, 1, 1e6),
            is_disparity=True,
            label="ratio of false match rates",
            headlines=_create_headlines(
                "{model} confuses strangers about as rarely in every {attribute} group",
                "{model} confuses strangers of one {attribute} group more",
                "{model} confuses strangers of the {attribute} group {worst} more often than "
                "others",
            ),
            title="FMR ratio",
            interpretation="Two strangers are taken for one person (the false match rate, FMR) "
            "{estimate} times as often in the worst served group as in the best. The limit is "
            "{limit}.",
            unbounded_interpretation="In one group or more, no two strangers were taken for one "
            "person (a false match). So the ratio of the groups' false match rates (FMR) is only "
            "known to be at least {low}. The limit is {limit}.",
            failure_hint=_FMR_HINT,
            scale="log",
            ideal_label="equal",
        ),
        "relative_fnmr": _create_relative_spec("fnmr", "fails to recognise people", _FNMR_HINT),
        "relative_fmr": _create_relative_spec("fmr", "confuses strangers", _FMR_HINT),
        "overall_fnmr": MetricSpec(
            NumberSpec("the false non-match rate of all groups together", 0.01, 0),
            label="overall false non-match rate",
            headlines=_create_headlines(
                "{model} recognises people often enough overall",
                "{model} recognises people often enough overall",
                "{model} fails to recognise people too often overall",
            ),
            title="Overall FNMR",
            interpretation="Given two images of one person, the matcher takes them for strangers "
            "{estimate_percent} of the time: its false non-match rate (FNMR). The limit is "
            "{limit_percent}.",
            failure_hint="Look at the images for poor light, pose or alignment, and try a "
            "stronger matcher. A looser threshold misses less, but lets more strangers in."
            + _SAVE_ERRORS_HINT,
        ),
        "overall_fmr": MetricSpec(
            NumberSpec("the false match rate of all groups together", 0.0001, 0),
            label="overall false match rate",
            headlines=_create_headlines(
                "{model} confuses strangers rarely enough overall",
                "{model} confuses strangers rarely enough overall",
                "{model} confuses strangers too often overall",
            ),
            title="Overall FMR",
            interpretation="Given images of two strangers of one group, the matcher takes them "
            "for one person {estimate_percent} of the time: its false match rate (FMR). The limit "
            "is {limit_percent}.",
            failure_hint="Check that nobody is listed under two identities. Then make the "
            "threshold stricter, or try a stronger matcher." + _SAVE_ERRORS_HINT,
        ),
        "fnmr_increase": _create_baseline_spec(
            "fnmr",
            0.01,
            "the false non-match rate of {model} by {attribute}",
            "The false non-match rate (FNMR) is how often two images of one person are taken for "
            "strangers.",
        ),
        "fmr_increase": _create_baseline_spec(
            "fmr",
            0.0005,
            "the false match rate of {model} by {attribute}",
            "The false match rate (FMR) is how often two strangers are taken for one person.",
        ),
    },
)

_FPIR_HINT = (
    "Check that nobody in this group is enrolled under two identities. Then set the threshold by "
    "this group's false positives, or try a matcher trained on more people like them."
    + _SAVE_ERRORS_HINT
)
_PROBE_COUNT_HINT = (
    "Add probes of about {count} more people to each group, and run again. Give them the role "
    "probe and no reference, since a larger gallery has more false positives."
)
IDENTIFICATION = GateSpec(
    marker="assert_identification_parity",
    key="identification",
    evaluator="pytest_leakage.gates.identification:IdentificationEvaluator",
    fixtures=("leakage_embeddings",),
    example='attribute="race", fnir=0.1, at_fpir=0.01',
    typo_pattern="parity|assert_identif",
    images_per_identity=2,
    uses_whole_probe_set=True,
    uses_comparator=True,
    presets={
        NIST_PRESET: PresetSpec(
            NIST_TITLE,
            (Requirement("overall_fpir", 0.001, "fpir", operating_point="at_fpir"),),
            (
                "It requires a gallery of at least 90% of the operational size.",
                NIST_INDEPENDENT_TESTING,
            ),
        )
    },
    operating_points={
        "at_fpir": NumberSpec("the overall FPIR that sets the threshold", 0.01, 0, 0.5),
        "threshold": THRESHOLD,
    },
    title="Identification parity",
    false_pass="a search that treats every group alike",
    metrics={
        "fpir": MetricSpec(
            NumberSpec("the highest false positive identification rate of any group", 0.01, 0),
            label="highest false positive identification rate",
            headlines=_create_headlines(
                "{model} misidentifies people rarely enough in every {attribute} group",
                "{model} misidentifies people rarely enough in every {attribute} group",
                "{model} misidentifies people of the {attribute} group {worst} too often",
            ),
            title="Worst group's FPIR",
            interpretation="A search for someone who is not in the gallery returns another "
            "person {estimate_percent} of the time in the worst served group: its false positive "
            "identification rate (FPIR). The limit is {limit_percent}.",
            failure_hint=_FPIR_HINT,
            sample_size_hint=_PROBE_COUNT_HINT,
        ),
        "fnir": MetricSpec(
            NumberSpec("the highest false negative identification rate of any group", 0.1, 0),
            label="highest false negative identification rate",
            headlines=_create_headlines(
                "{model} finds enrolled people of every {attribute} group often enough",
                "{model} finds enrolled people of every {attribute} group often enough",
                "{model} fails to find enrolled people of the {attribute} group {worst} too often",
            ),
            title="Worst group's FNIR",
            interpretation="A search for someone who is in the gallery does not return them first "
            "{estimate_percent} of the time in the worst served group: its false negative "
            "identification rate (FNIR). The limit is {limit_percent}.",
            failure_hint=_FNMR_HINT,
        ),
        "fpir_ratio": MetricSpec(
            NumberSpec("the highest false positive identification rate over the lowest", 3, 1, 1e6),
            is_disparity=True,
            label="ratio of false positive identification rates",
            headlines=_create_headlines(
                "{model} misidentifies people about as rarely in every {attribute} group",
                "{model} misidentifies people of one {attribute} group more",
                "{model} misidentifies people of the {attribute} group {worst} more often than "
                "others",
            ),
            title="FPIR ratio",
            interpretation="A search for someone who is not in the gallery returns another person "
            "(the false positive identification rate, FPIR) {estimate} times as often in the worst "
            "served group as in the best. The limit is {limit}.",
            unbounded_interpretation="In one group or more, no search returned another person (a "
            "false positive). So the ratio of the groups' false positive identification rates "
            "(FPIR) is only known to be at least {low}. The limit is {limit}.",
            failure_hint=_FPIR_HINT,
            sample_size_hint=_PROBE_COUNT_HINT,
            scale="log",
            ideal_label="equal",
        ),
        "overall_fpir": MetricSpec(
            NumberSpec("the false positive identification rate of all groups together", 0.001, 0),
            label="overall false positive identification rate",
            headlines=_create_headlines(
                "{model} misidentifies people rarely enough overall",
                "{model} misidentifies people rarely enough overall",
                "{model} misidentifies people too often overall",
            ),
            title="Overall FPIR",
            interpretation="A search for someone who is not in the gallery returns another "
            "person {estimate_percent} of the time: its false positive identification rate "
            "(FPIR). The limit is {limit_percent}.",
            failure_hint="Check that nobody is enrolled under two identities. Then make the "
            "threshold stricter, or try a stronger matcher." + _SAVE_ERRORS_HINT,
            sample_size_hint=_PROBE_COUNT_HINT,
        ),
    },
)

BACKGROUND = GateSpec(
    marker="assert_background_reliance_below",
    key="reliance",
    evaluator="pytest_leakage.gates.background:BackgroundEvaluator",
    fixtures=("leakage_probe_set", "leakage_classifier", "leakage_detector"),
    example="share=0.3",
    typo_pattern="assert_background|relian",
    integer_options=("images", "samples"),
    title="Background reliance",
    false_pass="a classifier that ignores the background",
    model_role="Classifier",
    output_name="explanations",
    kept_label="Explained",
    rejected_label="not explained",
    is_sampled=True,
    placeholder_attribute="background",
    metrics={
        "share": MetricSpec(
            NumberSpec("the fraction of a classifier's explanation outside the face", 0.3, 0),
            label="share of the explanation off the face",
            headlines=_create_headlines(
                "{model} relies on the background less than the limit",
                "{model} relies on the background",
                "{model} relies on the background",
            ),
            title="Off the face",
            interpretation="Of what moves the classifier's answer, {estimate_percent} lies "
            "outside the face. The background is {chance_percent} of the image, so looking "
            "everywhere alike would give that. The limit is {limit_percent}.",
            failure_hint="Crop to the face before classifying, or train on photos whose "
            "backgrounds vary within each class. `pytest_leakage.explain` shows what the "
            "classifier reads in one image.",
            sample_size_hint="Raise `images=` to explain about {count} more people.",
            scale="unit",
            has_chance_level=True,
        )
    },
)

GATES = {
    gate.marker: gate for gate in (LEAKAGE, VERIFICATION, IDENTIFICATION, ACCURACY, BACKGROUND)
}
METRICS = {name: metric for gate in GATES.values() for name, metric in gate.metrics.items()}
OPERATING_POINTS = {
    name: point for gate in GATES.values() for name, point in gate.operating_points.items()
}
NUMBERS = {name: metric.limit for name, metric in METRICS.items()} | OPERATING_POINTS
