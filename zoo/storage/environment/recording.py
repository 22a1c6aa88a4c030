"""Converting an `EnvConfig` to the `EnvRecord` that is saved."""

import copy

from zoo.envs.config import EnvConfig
from zoo.storage.agent_config import EnvRecord
from zoo.storage.environment.fingerprints import compute_fingerprint, is_builtin, is_builtin_spec
from zoo.storage.environment.literals import encode_json, is_literal, parse_call
from zoo.storage.environment.redaction import is_public, is_storable
from zoo.storage.environment.wrappers import describe_wrapper
from zoo.utils.imports import get_import_path


def make_env_record(env_config: EnvConfig) -> EnvRecord:
    return describe_env_config(env_config).model_copy(update={"fingerprint": compute_fingerprint(env_config)})


def describe_env_config(env_config: EnvConfig) -> EnvRecord:
    """Build the record without its fingerprint, which is slow to compute."""
    kwargs = env_config.kwargs
    stored = {key: value for key, value in kwargs.items() if is_storable(key, value)}
    wrappers = list(map(describe_wrapper, env_config.wrappers))
    entry_point = (env_config.spec.entry_point or env_config.spec.vector_entry_point) if env_config.spec else None
    is_registered = isinstance(env_config.source, str)
    # Without an import of its own, an id that a script registers is unknown to a command.
    entry_path = get_import_path(entry_point) if callable(entry_point) else str(entry_point)
    is_from_script = is_registered and not env_config.imports and entry_path.startswith("__main__:")
    has_text_form = all(is_rebuildable for _, is_rebuildable in wrappers) and all(map(is_literal, kwargs.values()))
    is_default_limit = env_config.spec is not None and env_config.max_episode_steps == env_config.spec.max_episode_steps
    record = EnvRecord(
        id=env_config.name if is_registered else None,
        factory=None if is_registered else env_config.name,
        kwargs={key: copy.deepcopy(encode_json(value)) for key, value in stored.items()},
        withheld_kwargs=tuple(key for key in kwargs if key not in stored),
        wrappers=tuple(text for text, _ in wrappers),
        imports=tuple(env_config.imports),
        max_episode_steps=None if is_default_limit else env_config.max_episode_steps,
        needs_python=is_from_script or not has_text_form,
    )
    return record.model_copy(update={"local_names": find_private_names(record, is_builtin_spec(env_config.spec))})


def find_private_names(record: EnvRecord, is_builtin_env: bool) -> tuple[str, ...]:
    """Return the recorded arguments, of the environment and its wrappers, that are published only on request."""
    calls = [(is_builtin_env, record.kwargs)]
    calls += [(is_builtin(path), keywords) for path, keywords in map(parse_call, record.wrappers)]
    arguments = [(name, value, builtin) for builtin, keywords in calls for name, value in keywords.items()]
    names = (name for name, value, builtin in arguments if value is not ... and not is_public(name, value, builtin))
    return tuple(dict.fromkeys(names))
