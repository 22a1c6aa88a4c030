"""Parses settings from YAML and KEY=VALUE text, and merges them by precedence."""

import ast
import inspect
import json
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from pydantic import ValidationError

from zoo.config.settings import Settings
from zoo.utils.errors import ZooError, match_name

MAX_FILE_BYTES = 2**18
MAX_DEPTH = 16
SETTINGS_HINT = "`zoo info ALGO` lists the settings."


class SettingsSource(NamedTuple):
    """Setting values, with a description of their origin for error messages."""

    source: str
    values: Mapping[str, Any]


class _TextLoader(yaml.BaseLoader):
    """Loads every scalar as a string for its setting to parse, so that `1e-3` is a number and `no` can be a name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            keys.add(str(key.value))
        return dict(super().construct_mapping(node, deep))


@lru_cache(maxsize=32)  # Each model card reads the presets again. Callers must not mutate the result.
def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        _check_structure(text)
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ZooError(f"{source}{line}: {' '.join(filter(None, [error.context, error.problem]))}.") from None
    except yaml.YAMLError as error:
        raise ZooError(f"{source} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None


def _check_structure(text: str | bytes) -> None:
    """Reject deep nesting, which overflows the stack, and many aliases, which can expand to billions of values."""
    depth, aliases = 0, 0
    for event in yaml.parse(text, _TextLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH or aliases > 2 * MAX_DEPTH:
            problem = f"more than {MAX_DEPTH} levels of nesting or {2 * MAX_DEPTH} aliases"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=cast(yaml.Mark, event.start_mark))


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ZooError(f"{path} can't be read: {error.strerror}.") from None
    if len(text) > MAX_FILE_BYTES:
        raise ZooError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB, which is too large for settings.")
    # Text pasted from a web page has no-break spaces.
    values = parse_yaml(text.replace("\N{NO-BREAK SPACE}".encode(), b" "), str(path)) or {}
    if not isinstance(values, dict):
        raise ZooError(f"{path} should hold lines such as 'gamma: 0.98', with a space after the colon.")
    return values


def split_assignments(assignments: Iterable[str], option: str) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise ZooError(f"Write {option} as KEY=VALUE, not {assignment!r}.")
        values[key.strip()] = value.strip()
    return values


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `--set KEY=VALUE` arguments. Only lists and quoted strings are parsed here; settings parse the rest."""
    return {
        key: parse_yaml(text, f"--set {key}") if text.startswith(("[", "'", '"')) else text
        for key, text in split_assignments(assignments, "--set").items()
    }


def merge_settings(schema: type[Settings], sources: Iterable[SettingsSource]) -> Settings:
    """Merge and validate `sources`, of which later ones take precedence. An error names the source of the value."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for source in sources:
        names = _resolve_names(schema, source)
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ZooError(f"{source.source}: the key {repeated[0]!r} is repeated.")
        values.update(zip(names, source.values.values(), strict=True))
        origins.update(dict.fromkeys(names, source.source))
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
        if not first["loc"]:
            raise ZooError(f"{reason}.") from None
        name = str(first["loc"][0])
        prefix = f"{origins[name]}: " if name in origins else ""
        raise ZooError(f"{prefix}{name} is {reprlib.repr(values.get(name, first['input']))}: it {reason}.") from None


def get_setting_names(sources: Iterable[SettingsSource]) -> set[str]:
    """Return the keys of all `sources`, in lower case."""
    return {str(key).lower() for source in sources for key in source.values}


def check_setting_names(schema: type[Settings], sources: Iterable[SettingsSource]) -> None:
    """Raise `ZooError` if a key of `sources` is not a setting of `schema`."""
    for source in sources:
        _resolve_names(schema, source)


def _resolve_names(schema: type[Settings], source: SettingsSource) -> list[str]:
    try:
        return [match_name(str(key), schema.model_fields, "setting", SETTINGS_HINT) for key in source.values]
    except ZooError as error:
        raise ZooError(f"{source.source}: {error}") from None


def describe_settings(schema: type[Settings]) -> list[tuple[str, Any, str]]:
    """Return each setting's name, default and help. The algorithm's own come first."""
    defaults = schema().model_dump(mode="json")
    names = [name for base in schema.__mro__ for name in inspect.get_annotations(base) if name in defaults]
    return [(name, defaults[name], schema.model_fields[name].description or "") for name in dict.fromkeys(names)]


def format_setting_value(value: Any) -> str:
    """Format a setting's JSON value as it is written after `--set KEY=`."""
    if isinstance(value, str) and value.isprintable():
        return value
    return "none" if value is None else json.dumps(value, separators=(",", ":"))


def format_assignments(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={format_setting_value(value)}" for name, value in values.items())


def format_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, default_flow_style=None, allow_unicode=True)


def parse_literal(text: str) -> Any:
    """Parse a value with no declared type, such as an environment's argument: JSON, a Python literal, or a string."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = parse(text)
            return text if value is ... else value
    if text.startswith(("[", "{")) and text.endswith(("]", "}")):
        return _parse_scalars(parse_yaml(text, text))
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _parse_scalars(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _parse_scalars(item) for key, item in value.items()}
    return [_parse_scalars(item) for item in value] if isinstance(value, list) else parse_literal(value)
