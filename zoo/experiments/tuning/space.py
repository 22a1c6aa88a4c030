"""The search space: the ranges that an algorithm declares, and the user's overrides."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from zoo.config.fields import Range, Search, parse_count
from zoo.config.parsing import SettingsSource, parse_yaml
from zoo.config.schedules import Schedule
from zoo.experiments.config import ExperimentConfig
from zoo.utils.errors import ZooError, match_name, name_option

Dimension = Range | tuple[Any, ...]

RANGE_SYNTAX = "LOW..HIGH, log:LOW..HIGH, or choices such as 64,128"
# A trial that varied these would not be comparable with the others.
UNSEARCHABLE_SETTINGS = frozenset({"seed", "goal", "eval_every", "eval_episodes", "final_episodes"})
SIGNIFICANT_DIGITS = 3


class SearchSpace:
    """An Optuna distribution for each searched setting. Optuna's choices must be scalars, so they are JSON strings."""

    def __init__(self, config: ExperimentConfig, dimensions: Mapping[str, Dimension]) -> None:
        self.config, self._base = config, config.get_settings()
        self.distributions = {name: self._create_distribution(name, entry) for name, entry in dimensions.items()}

    @classmethod
    def create(cls, config: ExperimentConfig, pinned: Collection[str], ranges: Mapping[str, Any]) -> SearchSpace:
        """Combine the declared ranges, apart from those of `pinned` settings, with the user's `ranges`."""
        fields, base = config.algorithm.settings.model_fields, config.get_settings()
        dimensions = {
            name: _widen_dimension(annotation.space, getattr(base, name))
            for name, field in fields.items()
            for annotation in field.metadata
            if isinstance(annotation, Search) and name.lower() not in pinned
        }
        for key, value in ranges.items():
            name = match_name(key, fields, "setting", "`zoo info ALGO` lists the settings.")
            if name in UNSEARCHABLE_SETTINGS:
                raise ZooError(f"{name} can't be searched, since every trial is scored in the same way.")
            if name.lower() in pinned:
                raise ZooError(f"{name} is both set and searched. Drop one of the two.")
            dimensions[name] = _parse_dimension(name, value)
        if not dimensions:
            search, fixed = name_option("search", "--search KEY=RANGE"), name_option("fixed", "--set")
            raise ZooError(f"There is nothing to search. Add {search}, or drop a {fixed}.")
        return cls(config, dimensions)

    def to_record(self) -> dict[str, str | list[Any]]:
        """Return the ranges in the form that `create` takes as `ranges`."""
        return {name: _format_distribution(entry) for name, entry in self.distributions.items()}

    def get_untuned_params(self) -> dict[str, Any]:
        """The settings that a run has without tuning, as far as they lie in the space."""
        params: dict[str, Any] = {}
        for name, entry in self.distributions.items():
            value = _get_initial_value(getattr(self._base, name))
            if isinstance(entry, CategoricalDistribution):
                choices = {text: self._rescale_schedule(name, json.loads(str(text))) for text in entry.choices}
                matches = [text for text, choice in choices.items() if self._merge_value(name, choice) == self._base]
                params |= {name: matches[0]} if matches else {}
            elif isinstance(entry, FloatDistribution | IntDistribution) and isinstance(value, int | float):
                params |= {name: value} if entry.low <= value <= entry.high else {}
        return params

    def get_settings_at(self, params: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for name, entry in self.distributions.items():
            value = json.loads(params[name]) if isinstance(entry, CategoricalDistribution) else params[name]
            if isinstance(entry, FloatDistribution) and value != _get_initial_value(getattr(self._base, name)):
                value = min(max(_round_number(value), entry.low), entry.high)
            values[name] = self._rescale_schedule(name, value)
        return values

    def _rescale_schedule(self, name: str, value: Any) -> Any:
        """A number for a schedule, such as 1e-3..0, is its start, or its end if it starts at 0. It keeps its shape."""
        base = getattr(self._base, name)
        if not (isinstance(base, Schedule) and (base.start or base.end) and isinstance(value, int | float)):
            return value
        if not base.start:
            return replace(base, end=float(value)).serialize()
        if value == base.start:
            return base.serialize()
        end = value if base.end == base.start else _round_number(base.end * value / base.start)
        return replace(base, start=float(value), end=float(end)).serialize()

    def _merge_value(self, name: str, value: Any) -> Any:
        """Validate `value`, and return the settings with it applied."""
        return self.config.get_settings(SettingsSource(name_option("search"), {name: value}))

    def _create_distribution(self, name: str, dimension: Dimension) -> BaseDistribution:
        if not isinstance(dimension, Range):
            choices = (self._merge_value(name, choice).model_dump(mode="json")[name] for choice in dimension)
            return CategoricalDistribution(list(dict.fromkeys(map(json.dumps, choices))))
        if isinstance(getattr(self._base, name), bool | str | tuple):
            raise ZooError(f"{name_option('search')}: {name} is not a number, so give it choices, such as A,B.")
        bounds = (self._rescale_schedule(name, bound) for bound in (dimension.low, dimension.high))
        low, high = (_get_initial_value(getattr(self._merge_value(name, bound), name)) for bound in bounds)
        if not low < high or (dimension.log and low <= 0):
            raise ZooError(f"{name_option('search')}: {name} needs LOW below HIGH, and above 0 on a log scale.")
        distribution_class = IntDistribution if isinstance(low, int) else FloatDistribution
        return distribution_class(low, high, log=dimension.log)


def _parse_dimension(name: str, value: Any) -> Dimension:
    if isinstance(value, Range):
        return value
    usage = f"{name_option('search')}: write {name} as {RANGE_SYNTAX}, not {value!r}."
    if isinstance(value, str) and ".." in value and "," not in value:
        low, _, high = value.removeprefix("log:").partition("..")
        try:
            return Range(_parse_number(low), _parse_number(high), log=value.startswith("log:"))
        except ValueError:
            raise ZooError(usage) from None
    choices = parse_yaml(f"[{value}]", f"{name_option('search')} {name}") if isinstance(value, str) else value
    if not isinstance(choices, list | tuple) or len(choices) < 2:
        raise ZooError(f"{usage} For one value, use {name_option('fixed', '--set')}.")
    return tuple(choices)


def _format_distribution(distribution: BaseDistribution) -> str | list[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return [json.loads(str(choice)) for choice in distribution.choices]
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    return f"{'log:' * distribution.log}{distribution.low}..{distribution.high}"


def _widen_dimension(dimension: Dimension, untuned: Any) -> Dimension:
    """Extend a declared range to include the untuned value, which a preset may have put outside it."""
    initial = _get_initial_value(untuned)
    if not isinstance(dimension, Range):
        has_schedules = any(isinstance(choice, str) for choice in dimension)
        return (*dimension, untuned if has_schedules else initial)
    if not isinstance(initial, int | float) or (dimension.log and initial <= 0):
        return dimension
    return replace(dimension, low=min(dimension.low, initial), high=max(dimension.high, initial))


def _get_initial_value(value: Any) -> Any:
    return (value.start or value.end) if isinstance(value, Schedule) else value


def _parse_number(text: str) -> float:
    return parse_count(text) if text.lower().endswith(("k", "m")) else float(text)


def _round_number(number: float) -> float:
    """Round to significant digits. For a discount such as 0.9987, round its distance from 1 instead."""
    if 0.9 < number < 1:
        return round(1 - float(f"{1 - number:.{SIGNIFICANT_DIGITS - 1}g}"), 15)
    return float(f"{number:.{SIGNIFICANT_DIGITS}g}")
