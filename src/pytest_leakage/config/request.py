"""Validate a marker's arguments, and fill in the settings' defaults."""

from collections.abc import Callable, Collection, Mapping
from math import inf
from numbers import Real
from typing import Any, NamedTuple

from pytest_leakage.config.specs import (
    ATTACKERS,
    CHECK_NAMES,
    COMPARATORS,
    GATES,
    NUMBERS,
    UNWAIVABLE_CHECKS,
    GateSpec,
    PresetSpec,
)
from pytest_leakage.errors import UsageError, suggest_name
from pytest_leakage.utils.validation import validate_integer

type Attribute = tuple[str, ...] | None
type ComparatorArgument = str | Callable[[Any, Any], Any]


class GateRequest(NamedTuple):
    spec: GateSpec
    attribute: Attribute
    limits: dict[str, float]
    defaulted_names: tuple[str, ...]
    """The limits and operating points that the marker leaves to the settings."""
    waivers: tuple[str, ...]
    options: dict[str, Any]
    comparator: ComparatorArgument = "cosine"
    preset: PresetSpec | None = None


class Defaults(NamedTuple):
    """The values of arguments that a marker omits."""

    attribute: Attribute = None
    numbers: Mapping[str, float] = {}
    waivers: tuple[str, ...] = ()
    added_attackers: tuple[str, ...] = ()
    comparator: str = "cosine"
    option_names: frozenset[str] = frozenset()
    """The settings that come from the command line."""

    def select_operating_points(self, spec: GateSpec) -> dict[str, float]:
        """A gate's operating points are alternatives, so an option replaces all of the file's."""
        names = spec.operating_points.keys() & self.option_names or spec.operating_points
        return {name: number for name, number in self.numbers.items() if name in names}


def parse_request(
    spec: GateSpec, args: tuple[Any, ...], kwargs: Mapping[str, Any], defaults: Defaults
) -> GateRequest:
    usage = f"{spec.marker}({spec.example})"
    if args:
        raise UsageError(f"{spec.marker} takes keyword arguments only, as in {usage}.")
    _validate_argument_names(spec, kwargs)
    preset = _get_preset(spec, kwargs["preset"]) if "preset" in kwargs else None
    limits = _get_numbers(spec.metrics, kwargs, Defaults() if preset else defaults)
    if not (limits or preset):
        metric = next(iter(spec.metrics))
        raise UsageError(
            f"{spec.marker} has no limit, and there is no default. Give one, as in {usage}, set "
            f"leakage_{metric} in the config file, or pass --leakage-{metric}."
        )
    point_defaults = Defaults(numbers=defaults.select_operating_points(spec))
    options: dict[str, Any] = _get_numbers(spec.operating_points, kwargs, point_defaults)
    options = options or {n: p.default for n, p in spec.operating_points.items() if p.default}
    if len(options) > 1 and options.keys().isdisjoint(kwargs):
        raise UsageError(
            f"{' and '.join(f'leakage_{name}' for name in options)} are both set, in the config "
            "file or on the command line. Keep one, or give one in the marker."
        )
    if spec.operating_points and len(options) != 1:
        raise UsageError(
            f"{spec.marker} needs either {' or '.join(spec.operating_points)}, as in {usage}. If "
            "your product has a threshold, give that."
        )
    for name in filter(kwargs.__contains__, spec.integer_options):
        options[name] = validate_integer(name, kwargs[name])
    if spec.uses_attackers:
        options["attackers"] = _validate_attackers(kwargs.get("attackers"), defaults)
    if preset:
        limits = _get_preset_limits(spec, preset, limits, options)
    attribute = kwargs.get("attribute")
    return GateRequest(
        spec=spec,
        attribute=defaults.attribute if attribute is None else _to_names(attribute, "attribute"),
        limits=limits,
        defaulted_names=list_defaulted_names(spec, kwargs),
        waivers=defaults.waivers + validate_waivers(kwargs.get("waive")),
        options=options,
        comparator=_validate_comparator(kwargs.get("comparator", defaults.comparator)),
        preset=preset,
    )


def list_defaulted_names(spec: GateSpec, keywords: Collection[str]) -> tuple[str, ...]:
    """Return all limits if `keywords` has none and no preset, and likewise operating points."""
    families = [spec.metrics.keys()] * ("preset" not in keywords) + [spec.operating_points.keys()]
    return tuple(name for names in families if names.isdisjoint(keywords) for name in names)


def require_identity(spec: GateSpec, has_identity: bool) -> None:
    if spec.images_per_identity > 1 and not has_identity:
        raise UsageError(
            f"{spec.marker} needs identity, to form genuine pairs. Add an identity "
            "column to the table, or pass identity=."
        )


def validate_threshold(request: GateRequest) -> None:
    """Raise if the comparator cannot reach the threshold. Stored scores may have any scale."""
    if (threshold := request.options.get("threshold")) is None:
        return
    if request.comparator == "cosine" and not -1 < threshold < 1:
        hint = 'For a distance, add comparator="euclidean".'
        if 1 < threshold < 100:
            hint = f"It is not a percentage. Did you mean threshold={threshold / 100:g}? {hint}"
        raise UsageError(f"threshold={threshold:g} must lie between -1 and 1, as a cosine. {hint}")
    if request.comparator == "euclidean" and threshold <= 0:
        raise UsageError(f"threshold={threshold:g} must be above 0, as a Euclidean distance.")


def validate_number(name: str, value: Any) -> float:
    spec = NUMBERS[name]
    if isinstance(value, bool) or not isinstance(value, Real):
        raise UsageError(f"{name} must be a number, as in {name}={spec.example}, not {value!r}.")
    number = float(value)
    if spec.minimum < number < spec.maximum or (spec.includes_minimum and number == spec.minimum):
        return number
    hint = f"Try {name}={spec.example}."
    if spec.minimum == -inf:
        raise UsageError(f"{name}={value!r} must be finite. {hint}")
    if spec.minimum < number / 100 < spec.maximum <= 1 < number:
        hint = f"It is not a percentage. Did you mean {name}={number / 100:g}?"
    elif spec.minimum == 0.5 and number <= 0.5:
        hint = f"An AUC of 0.5 is chance level, so no model could pass. {hint}"
    raise UsageError(
        f"{name}={value!r} must lie between {spec.minimum} and {spec.maximum:g}. {hint}"
    )


def validate_waivers(waive: Any) -> tuple[str, ...]:
    waivable = [name for name in CHECK_NAMES if name not in UNWAIVABLE_CHECKS]
    return _validate_choices(waive, "waive", waivable) if waive else ()


def _validate_argument_names(spec: GateSpec, kwargs: Mapping[str, Any]) -> None:
    known = [*spec.metrics, "attribute", *spec.options, "waive"]
    for name in kwargs:
        if name not in known:
            markers = [other.marker for other in GATES.values() if name in other.metrics]
            hint = f"It is a limit of {markers[0]}." if markers else suggest_name(name, known)
            raise UsageError(f"{spec.marker} has no argument {name!r}. {hint}")


def _get_numbers(
    names: Collection[str], kwargs: Mapping[str, Any], defaults: Defaults
) -> dict[str, float]:
    # None is rejected too: a limit read from an unset variable must not be dropped.
    given = {name: validate_number(name, kwargs[name]) for name in names if name in kwargs}
    return given or {name: number for name, number in defaults.numbers.items() if name in names}


def _get_preset(spec: GateSpec, name: Any) -> PresetSpec:
    if not isinstance(name, str) or name not in spec.presets:
        raise UsageError(f"preset cannot be {name!r}. {suggest_name(str(name), spec.presets)}")
    return spec.presets[name]


def _get_preset_limits(
    spec: GateSpec, preset: PresetSpec, explicit: dict[str, float], options: Mapping[str, Any]
) -> dict[str, float]:
    """Return the preset's limits, overridden by the `explicit` ones."""
    limits = {
        requirement.metric: requirement.limit
        for requirement in preset.requirements
        if requirement.overridden_by not in explicit
        and options.get(requirement.operating_point) != requirement.limit
    }
    if not (limits or explicit):
        raise UsageError(
            f"{', '.join(options)} sets the only rate that the preset limits, so {spec.marker} "
            "has nothing to test. Give your product's threshold, or add a limit."
        )
    return limits | explicit


def _validate_comparator(value: Any) -> ComparatorArgument:
    if callable(value) or (isinstance(value, str) and value in COMPARATORS):
        return value  # type: ignore[no-any-return]
    raise UsageError(
        f"comparator cannot be {value!r}. {suggest_name(str(value), COMPARATORS)} Or pass a "
        "function from two matrices of vectors to a matrix of similarities."
    )


def _validate_attackers(attackers: Any, defaults: Defaults) -> tuple[str, ...]:
    known = (*ATTACKERS, *defaults.added_attackers)
    names = known if attackers is None else _validate_choices(attackers, "attackers", known)
    return tuple(name for name in known if name in names)


def _validate_choices(value: Any, argument: str, choices: Collection[str]) -> tuple[str, ...]:
    names = _to_names(value, argument)
    for name in names:
        if name not in choices:
            raise UsageError(f"{argument} cannot include {name!r}. {suggest_name(name, choices)}")
    return names


def _to_names(value: Any, argument: str) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if isinstance(names, tuple | list) and names and all(isinstance(name, str) for name in names):
        return tuple(dict.fromkeys(names))
    raise UsageError(f"{argument} must be a name or a tuple of names, not {value!r}.")
