"""Comparing an environment with the one that a record describes."""

import logging
from collections.abc import Mapping
from typing import Any

from zoo.envs.config import EnvConfig
from zoo.storage.agent_config import EnvRecord, Fingerprint
from zoo.storage.environment.fingerprints import compute_fingerprint
from zoo.storage.environment.literals import format_literal, is_literal
from zoo.storage.environment.recording import describe_env_config
from zoo.storage.environment.redaction import is_storable
from zoo.storage.environment.wrappers import split_wrapper
from zoo.utils.errors import ZooError

FINE_TUNE_REMEDY = (
    "To train on another environment, start a new run from this agent with `zoo train ALGO ENV --from RUN`."
)

logger = logging.getLogger("zoo")


def require_same_environment(saved: EnvRecord, env_config: EnvConfig, remedy: str = FINE_TUNE_REMEDY) -> EnvRecord:
    """Raise `ZooError` unless `env_config` is the recorded environment. Return the record to continue with.

    A withheld value may change, since files move and tokens expire. The returned record then has `was_changed` set,
    so that reports don't group the run with others.
    """
    given, stored = describe_env_config(env_config), saved.fingerprint
    fingerprint = compute_fingerprint(env_config, includes_all_code=True)
    difference = _find_difference(saved, given, env_config)
    if not difference and stored and (keys := _find_changed_keys(stored.required, fingerprint.required)):
        difference = f"the code or the arguments of {keys[0].split()[0]} differ from those recorded"
    if difference:
        raise ZooError(f"The environment can't change once training has begun: {difference}.\n{remedy}")
    if stored is None:
        # Format 1 stored a tuple as a list, and the user may have given the tuple again.
        retyped = {key: given.kwargs.get(key, value) for key, value in saved.kwargs.items()}
        return saved.model_copy(update={"kwargs": retyped})
    if keys := _find_changed_keys(stored.advisory, fingerprint.advisory):
        logger.warning("Continuing, although %s changed since training began. %s", ", ".join(keys), remedy)
        updated = stored.model_copy(update={"advisory": fingerprint.advisory, "was_changed": True})
        return saved.model_copy(update={"fingerprint": updated})
    return saved


def find_changed_code(saved: EnvRecord, env_config: EnvConfig) -> str:
    """Name the wrappers, or the factory of the same name, that differ from the recorded ones. Empty if none do."""
    if saved.wrappers and not _has_same_wrappers(saved, describe_env_config(env_config)):
        return "its wrappers"
    if saved.fingerprint is None or not (saved.wrappers or saved.factory):
        return ""
    keys = _find_changed_keys(saved.fingerprint.advisory, compute_fingerprint(env_config).advisory)
    is_same_name = env_config.name == saved.factory
    return ", ".join(key for key in keys if key.startswith("wrappers[") or (key == "env" and is_same_name))


def is_same_factory(saved: EnvRecord, env_config: EnvConfig) -> bool:
    if isinstance(env_config.source, str) or env_config.name != saved.factory:
        return False
    if saved.fingerprint is None or "<lambda>" not in env_config.name:
        return True
    required = compute_fingerprint(env_config, includes_all_code=True).required
    return not any(key.startswith("env") for key in _find_changed_keys(saved.fingerprint.required, required))


def is_recorded_value(saved: EnvRecord, name: str, value: Any) -> bool:
    """Return False if the fingerprint shows that the withheld argument `name` had a different value."""
    stored, given = saved.fingerprint or Fingerprint(), compute_fingerprint(EnvConfig(saved.name, {name: value}))
    digests = stored.advisory | stored.secret
    return name not in digests or digests[name] == (given.advisory | given.secret).get(name)


def may_be_same_environment(first: EnvRecord, second: EnvRecord) -> bool:
    """Whether two published records agree in every value that both of them contain."""
    outlines = [(env.name, env.max_episode_steps, {*env.kwargs, *env.withheld_kwargs}) for env in (first, second)]
    wrapper_names = [[split_wrapper(text)[0] for text in env.wrappers] for env in (first, second)]
    if outlines[0] != outlines[1] or wrapper_names[0] != wrapper_names[1]:
        return False
    keywords = ([env.kwargs, *(split_wrapper(text)[1] for text in env.wrappers)] for env in (first, second))
    pairs = ((left[key], right[key]) for left, right in zip(*keywords, strict=True) for key in left if key in right)
    return all(left is ... or right is ... or _is_equal(left, right, is_typed=False) for left, right in pairs)


def _find_difference(saved: EnvRecord, given: EnvRecord, env_config: EnvConfig) -> str | None:
    if saved.id != given.id:
        return f"it was {saved.name}, and is now {given.name}"
    default_limit = env_config.spec.max_episode_steps if env_config.spec else None
    saved_limit, limit = (each.max_episode_steps or default_limit for each in (saved, given))
    if saved_limit != limit:
        return f"max_episode_steps was {saved_limit}, and is now {limit}"
    ignored = {*saved.withheld_kwargs, "render_mode"}
    for name in (name for name in {**saved.kwargs, **env_config.kwargs} if name not in ignored):
        if name not in saved.kwargs or name not in env_config.kwargs:
            return f"the argument {name} was {'removed' if name in saved.kwargs else 'added'}"
        if not _is_equal(saved.kwargs[name], env_config.kwargs[name], is_typed=saved.fingerprint is not None):
            return f"the argument {name} was {format_literal(saved.kwargs[name])[:200]}"
    if not _has_same_wrappers(saved, given):
        return f"its wrappers were {', '.join(saved.wrappers) or 'none'}"
    return None


def _has_same_wrappers(saved: EnvRecord, given: EnvRecord) -> bool:
    """Compare the wrappers' text. Format 1 recorded no keywords, and the fingerprint covers what text can't."""
    if len(saved.wrappers) != len(given.wrappers):
        return False
    for saved_text, given_text in zip(saved.wrappers, given.wrappers, strict=True):
        (saved_name, saved_keywords), (name, keywords) = split_wrapper(saved_text), split_wrapper(given_text)
        if saved_name != name and "<" not in saved_name:
            return False
        for key, value in saved_keywords.items():
            if key not in keywords or (is_storable(key, value) and not _is_equal(value, keywords[key])):
                return False
    return True


def _is_equal(saved: Any, given: Any, is_typed: bool = True) -> bool:
    """Compare two literals. If `is_typed` is False, a tuple equals the list that JSON converted it to."""
    if type(saved) is dict and type(given) is dict:
        return saved.keys() == given.keys() and all(_is_equal(saved[key], given[key], is_typed) for key in saved)
    if type(saved) in (list, tuple) and type(given) in (list, tuple):
        is_same_shape = len(saved) == len(given) and (type(saved) is type(given) or not is_typed)
        return is_same_shape and all(_is_equal(*pair, is_typed) for pair in zip(saved, given, strict=True))
    if isinstance(saved, int | float | str) and isinstance(given, int | float | str) and saved == given:
        return True
    return is_literal(given) and format_literal(saved) == format_literal(given)


def _find_changed_keys(saved: Mapping[str, str], given: Mapping[str, str]) -> list[str]:
    return [key for key, digest in saved.items() if given.get(key, digest) != digest]
