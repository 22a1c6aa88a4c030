"""Building an `EnvConfig` from a user's options, alone or combined with a saved record."""

import copy
import logging
import re
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from zoo.envs.config import EnvConfig, EnvSource, Wrapper
from zoo.registry.plugins import get_registry
from zoo.storage.agent_config import EnvRecord
from zoo.storage.commands import PLACEHOLDER, get_all_options, get_rebuild_options
from zoo.storage.environment.comparison import find_changed_code, is_same_factory
from zoo.storage.environment.literals import format_literal
from zoo.storage.environment.redaction import is_trusted
from zoo.storage.environment.wrappers import describe_wrapper, parse_wrapper, split_wrapper
from zoo.utils.errors import ZooError, is_command_line, name_option
from zoo.utils.imports import import_module

logger = logging.getLogger("zoo")


class EnvOptions(TypedDict, total=False):
    """The keyword forms of `--import`, `--env-kwarg`, `--wrapper` and `--max-episode-steps`."""

    imports: Sequence[str]
    env_kwargs: Mapping[str, Any]
    wrappers: Sequence[Wrapper]
    max_episode_steps: int | None


def import_user_modules(names: Sequence[str]) -> None:
    """Import modules that may register environments and encoders, and register their hook implementations."""
    for name in to_list(names):
        get_registry().register_module(import_module(name))


def to_list(items: Any) -> list[Any]:
    """Convert an iterable to a list, and a single str or callable to a list of one element."""
    return [items] if isinstance(items, str) or callable(items) else list(items)


def make_env_config(env: EnvSource, verbatim: Collection[str] = (), /, **options: Unpack[EnvOptions]) -> EnvConfig:
    """Build and resolve a config. The str arguments named in `verbatim` are never converted to bool."""
    if unknown := options.keys() - EnvOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    imports = to_list(options.get("imports", ()))
    if isinstance(env, str) and ":" in env:
        module, _, env = env.rpartition(":")
        imports.append(module)
    import_user_modules(imports)
    wrappers = list(map(parse_wrapper, to_list(options.get("wrappers", ()))))
    env_config = EnvConfig(
        env, dict(options.get("env_kwargs", {})), wrappers, imports, options.get("max_episode_steps")
    )
    return env_config.resolve(get_registry().get_environment, verbatim)


def load_env_config(saved: EnvRecord, env: EnvSource | None = None, **options: Unpack[EnvOptions]) -> EnvConfig:
    """Restore the recorded environment for playback, with the user's overrides. Warn if its code differs."""
    env_config = restore_env_config(saved, env, options, is_resuming=False)
    if changed := find_changed_code(saved, env_config):
        logger.warning("This environment differs from that of training in %s, so returns may differ.", changed)
    return env_config


def restore_env_config(
    saved: EnvRecord, env: EnvSource | None, options: EnvOptions, is_resuming: bool = True
) -> EnvConfig:
    """Combine the record with the code and withheld arguments in `options`, which only the user may supply."""
    import_user_modules(options.get("imports", ()))
    if env is None and saved.id is None:
        remedy = "Pass env=FUNCTION in Python" + ", or --env ID with its --import" * is_command_line.get()
        raise ZooError(f"This agent's environment came from the function {saved.name}. {remedy}.")
    if env is None and ":" in saved.name:
        remedy = f"If you trust it, pass it as {name_option('env')}."
        raise ZooError(f"The saved environment id {saved.name!r} names a module. {remedy}")
    # Arguments are specific to the constructor that took them, and a function can't be compared with a name.
    is_same_constructor = (
        env is None or (saved.id is None and not isinstance(env, str)) or _is_same_family(env, saved.id)
    )
    usable, withheld = _split_kwargs(saved) if is_same_constructor else ({}, [])
    given = options.get("env_kwargs", {})
    lacks_imports = env is None and any(name not in sys.modules for name in saved.imports)
    if _lacks_wrappers(saved, to_list(options.get("wrappers", ()))) or _lacks_kwargs(withheld, given) or lacks_imports:
        raise ZooError(f"This environment {_format_option_request(saved)}")
    limit = options.get("max_episode_steps") or saved.max_episode_steps
    merged: EnvOptions = {**options, "env_kwargs": {**usable, **given}, "max_episode_steps": limit}
    # Format 1 trained with the text "no" where the parameter is a bool.
    verbatim = [key for key, value in usable.items() if type(value) is str and (is_resuming or key not in given)]
    return make_env_config(env or saved.name, verbatim, **merged)


def inherit_environment(saved: EnvRecord, env_config: EnvConfig, has_chosen_wrappers: bool) -> EnvConfig:
    """Add the start agent's arguments and time limit to `env_config` as defaults, if the environment is the same.

    `has_chosen_wrappers` is whether the user passed wrappers, even an empty list.
    """
    if not (_is_same_family(env_config.source, saved.id) or is_same_factory(saved, env_config)):
        return env_config
    usable, withheld = _split_kwargs(saved)
    lacks_wrappers = _lacks_keywords(saved, env_config.wrappers) if has_chosen_wrappers else bool(saved.wrappers)
    if lacks_wrappers or _lacks_kwargs(withheld, env_config.kwargs):
        request = _format_option_request(saved.model_copy(update={"imports": ()}))
        option = "--wrapper none" if is_command_line.get() else "wrappers=[]"
        alternative = f"\nTo train without its wrappers, pass {option}." * lacks_wrappers
        raise ZooError(f"The start agent's environment {request}{alternative}")
    inherited = {key: value for key, value in usable.items() if key not in env_config.kwargs}
    limit = None if env_config.max_episode_steps else saved.max_episode_steps
    if inherited or limit:
        options = get_all_options(EnvRecord(id=None, max_episode_steps=limit).model_copy(update={"kwargs": inherited}))
        keywords = f"env_kwargs={format_literal(inherited)}" + f", max_episode_steps={limit}" * bool(limit)
        logger.info("Keeping the start agent's %s", shlex.join(options) if is_command_line.get() else keywords)
    limit = env_config.max_episode_steps or limit
    return replace(env_config, kwargs={**inherited, **env_config.kwargs}, max_episode_steps=limit)


def _split_kwargs(saved: EnvRecord) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments to take from the record, and the names of those that the user must pass."""
    # A file is not trusted to have withheld what it should have.
    kwargs = {key: value for key, value in saved.kwargs.items() if key != "render_mode"}
    usable = {key: copy.deepcopy(value) for key, value in kwargs.items() if is_trusted(key, value)}
    return usable, [*saved.withheld_kwargs, *(key for key in kwargs if key not in usable)]


def _format_option_request(saved: EnvRecord) -> str:
    """Format the end of an error message that lists the options, or Python keywords, that the user must pass."""
    problem = "needs options that zoo never takes from a file."
    if is_command_line.get() and (options := get_rebuild_options(saved)) is not None:
        return f"{problem} If you trust them, add: {shlex.join(options)}"
    names = {"imports": saved.imports, "wrappers": saved.wrappers, "env_kwargs": _split_kwargs(saved)[1]}
    keywords = "; ".join(f"{key} with {', '.join(values)}" for key, values in names.items() if values)
    return f"{problem} In Python, pass {keywords}, if you trust them."


def _lacks_kwargs(withheld: Sequence[str], given: Mapping[str, Any]) -> bool:
    for key in withheld:
        if given.get(key) is ... or (isinstance(given.get(key), str) and given[key] == PLACEHOLDER):
            raise ZooError(f"`{PLACEHOLDER}` stands for a value that was withheld. Give {key} its real value.")
    return any(key not in given for key in withheld)


def _is_same_family(env: object, saved_id: str | None) -> bool:
    """Compare two environment ids, ignoring module, version and letter case."""
    if not isinstance(env, str) or saved_id is None:
        return False
    return len({re.sub(r"-v\d+$", "", each.rpartition(":")[2]).lower() for each in (env, saved_id)}) == 1


def _lacks_wrappers(saved: EnvRecord, given: Sequence[Wrapper]) -> bool:
    """Whether a recorded wrapper is missing. Modules are ignored, since several may export one class."""
    wrappers = list(map(parse_wrapper, given))
    names = {split_wrapper(describe_wrapper(each)[0])[0] for each in wrappers}
    required = {name for name, _ in map(split_wrapper, saved.wrappers) if "<" not in name}
    return len(given) < len(saved.wrappers) or not required <= names or _lacks_keywords(saved, wrappers)


def _lacks_keywords(saved: EnvRecord, given: Sequence[Wrapper]) -> bool:
    """Whether a wrapper that is given again lacks an argument that it had in training."""
    unmatched = [split_wrapper(describe_wrapper(each)[0]) for each in given]
    for name, keywords in map(split_wrapper, saved.wrappers):
        matches = [index for index, (other, _) in enumerate(unmatched) if other == name]
        if matches and not keywords.keys() <= unmatched.pop(matches[0])[1].keys():
            return True
    return False
