"""Formatting of `zoo` command lines for users to copy, with every option that the environment needs."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo.config.fields import Category
from zoo.config.parsing import format_setting_value, get_setting_names
from zoo.config.settings import Settings
from zoo.registry.plugins import get_registry
from zoo.storage.agent_config import AgentConfig, EnvRecord
from zoo.storage.environment.literals import format_argument, is_literal, parse_call
from zoo.storage.environment.redaction import is_private_setting, is_secret, is_trusted

PLACEHOLDER = "..."
FUNCTION_NAMES = {"eval": "evaluate"}
PYTHON_ARGUMENTS_HINT = "with the env, wrappers and env_kwargs of training"


def join_command(*words: object) -> str:
    """Join `words` into a `zoo` command. A path that starts with a dash gets `./`, so it isn't parsed as an option."""
    texts = (f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word) for word in words)
    return shlex.join(["zoo", *texts])


def format_command(verb: str, target: Path | str | Sequence[str], options: Sequence[str] | None, *extra: object) -> str:
    """Format the command for a run or an agent, or a Python call if `options` is None (no command can rebuild it)."""
    words = [target] if isinstance(target, Path | str) else list(target)
    if options is not None:
        return join_command(verb, *words, *options, *extra)
    name = json.dumps(" ".join(map(str, words)), ensure_ascii=False)
    return f"in Python, zoo.{FUNCTION_NAMES.get(verb, verb)}({name}, ...) {PYTHON_ARGUMENTS_HINT}"


def format_train_command(
    algorithm: str, env: EnvRecord, *extra: object, known_kwargs: Mapping[str, Any] | None = None
) -> str:
    if get_rebuild_options(env) is None:
        options = f", as with {shlex.join(map(str, extra))}" if extra else ""
        return f"in Python, zoo.train({json.dumps(algorithm)}, ...) {PYTHON_ARGUMENTS_HINT}{options}"
    return join_command("train", algorithm, env.name, *extra, *get_all_options(env, known_kwargs))


def get_rebuild_options(env: EnvRecord, known_kwargs: Mapping[str, Any] | None = None) -> list[str] | None:
    """Return `get_required_options`, or None if the environment needs a factory, a lambda or another object."""
    return None if env.id is None or needs_objects(env) else get_required_options(env, known_kwargs)


def needs_objects(env: EnvRecord) -> bool:
    """Whether a wrapper or an argument has no text form. Format 1 lacks `needs_python`, so names are checked too."""
    return env.needs_python or any(re.search(r"<|^__main__:|:.*\.", parse_call(each)[0]) for each in env.wrappers)


def get_required_options(env: EnvRecord, known_kwargs: Mapping[str, Any] | None = None) -> list[str]:
    """Return the options that the user must pass again, because their values are never taken from a file."""
    untrusted = {key: value for key, value in env.kwargs.items() if not is_trusted(key, value)}
    known = {**untrusted, **(known_kwargs or {})}
    printable = {key: value for key, value in known.items() if is_literal(value) and not is_secret(key, value)}
    kwargs = [format_assignment(key, printable.get(key, PLACEHOLDER)) for key in (*env.withheld_kwargs, *untrusted)]
    code_options = repeat_option("--import", env.imports) + repeat_option("--wrapper", env.wrappers)
    return code_options + repeat_option("--env-kwarg", kwargs)


def get_all_options(env: EnvRecord, known_kwargs: Mapping[str, Any] | None = None) -> list[str]:
    """Return the options that construct the same environment in a new run."""
    limit = ["--max-episode-steps", str(env.max_episode_steps)] if env.max_episode_steps else []
    kwargs = [format_assignment(key, value) for key, value in env.kwargs.items() if is_trusted(key, value)]
    return [*get_required_options(env, known_kwargs), *repeat_option("--env-kwarg", kwargs), *limit]


def get_public_settings(config: AgentConfig) -> dict[str, Any]:
    return {key: PLACEHOLDER if is_private_setting(key, value) else value for key, value in config.settings.items()}


def get_reproduction_settings(config: AgentConfig) -> dict[str, Any]:
    """Return the settings that repeat the agent's run. Preset and derived values are explicit: they may change."""
    algorithm = config.algorithm.get_installed()
    defaults = algorithm.settings().model_dump(mode="json")
    presets = get_registry().get_preset_sources(algorithm, config.environment.name)
    explicit_names = {"steps", "seed", *get_setting_names(presets), *algorithm.settings.get_derived_names()}
    if config.settings.get("eval_every") == 0:
        explicit_names.add("n_envs")  # If omitted, it would resolve to 1.
    if config.settings.get("reward_scale", "auto") != "auto":
        explicit_names.add("normalize_rewards")  # If omitted, it might resolve to false.
    newer_than_agent = {
        key: value for key, value in defaults.items() if key in explicit_names and key not in config.settings
    }
    explicit_names |= {key for key, value in config.settings.items() if value != defaults.get(key)}
    names = explicit_names.difference(algorithm.settings.get_names(Category.LOGGING))
    return newer_than_agent | {key: value for key, value in get_public_settings(config).items() if key in names}


def format_reproduction_command(config: AgentConfig) -> str:
    """Format the `zoo train` command that repeats the agent's run."""
    settings, option_names = get_reproduction_settings(config), Settings.get_names(Category.OPTION)
    options = {key: value for key, value in settings.items() if key in option_names and value is not None}
    words = [word for key, value in options.items() for word in (f"--{key}", value)]
    words += repeat_option(
        "--set", [f"{key}={_format_set_value(value)}" for key, value in settings.items() if key not in options]
    )
    env = config.environment
    return join_command("train", config.algorithm.name, env.name, *get_all_options(env), *words)


def format_env_arguments(env: EnvRecord) -> dict[str, str]:
    """Map each argument's name to its `KEY=VALUE` text, with the placeholder for a withheld value."""
    arguments = env.kwargs | dict.fromkeys(env.withheld_kwargs, PLACEHOLDER)
    return {key: format_assignment(key, value) for key, value in arguments.items()}


def format_assignment(key: str, value: Any) -> str:
    return f"{key}={format_argument(value)}"


def _format_set_value(value: Any) -> str:
    needs_quotes = isinstance(value, str) and (value.startswith(("[", "'", '"')) or value != value.strip())
    return json.dumps(value) if needs_quotes else format_setting_value(value)


def repeat_option(option: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (option, value)]
