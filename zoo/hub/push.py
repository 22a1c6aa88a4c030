"""Staging the publishable files of an agent, and uploading them."""

import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym

from zoo.agents.agent import Agent
from zoo.agents.playback import record_replay
from zoo.envs.config import EnvSource
from zoo.hub import client
from zoo.hub.client import Head, Repo
from zoo.storage.agent_config import AGENT_FILES, CARD, CONFIG, CRITIC, CURVE, REPLAY, WEIGHTS, AgentConfig, EnvRecord
from zoo.storage.card import write_card
from zoo.storage.card_edits import read_card
from zoo.storage.commands import PLACEHOLDER, format_assignment
from zoo.storage.environment.comparison import is_recorded_value, may_be_same_environment
from zoo.storage.environment.fingerprints import is_builtin_spec
from zoo.storage.environment.literals import is_literal, parse_call
from zoo.storage.environment.recording import find_private_names
from zoo.storage.environment.redaction import is_private_setting
from zoo.storage.environment.restoring import EnvOptions, load_env_config
from zoo.utils.errors import ZooError, is_command_line, match_name, name_option
from zoo.utils.torch_state import borrowed_process

# Files that a repository may hold before it holds a model.
DOCUMENTATION = re.compile(r"\.git\w+|(licen[cs]e|notice|copying)[\w-]*|.*\.(md|txt|png|jpe?g|gif|svg|mp4)", re.I)

logger = logging.getLogger("zoo")


@dataclass(frozen=True)
class Upload:
    """The result of `zoo.push`.

    Attributes:
        repo: The repository's id, `user/name`. After a dry run, it has a user only if one was given.
        files: The size in bytes of each uploaded file, by name.
        environment: The environment as published. Its `kwargs` holds the uploaded arguments, and its
            `withheld_kwargs` names the others.
        url: The repository's URL, or None after a dry run.
        is_private: Whether the repository is private, or None after a dry run.
    """

    repo: str
    files: dict[str, int]
    environment: EnvRecord
    url: str | None = None
    is_private: bool | None = None


def push_agent(
    agent: Agent,
    name: str,
    env: EnvSource | None,
    options: EnvOptions,
    *,
    public: bool,
    dry_run: bool,
    force: bool,
    publish_kwargs: Sequence[str],
) -> Upload:
    repo = Repo.parse_push_target(name)
    published = _select_published(agent.config.environment, publish_kwargs, options.get("env_kwargs", {}))
    # Private settings stay in this config, so that the card's command shows a placeholder for each.
    config = agent.config.model_copy(update={"environment": published})
    if not dry_run:
        client.require_push_access()
    with TemporaryDirectory(prefix="zoo-push-") as temporary:
        staged = Path(temporary)
        _stage_files(agent, config, staged)
        _add_replay(agent, staged / REPLAY, env, options)
        if dry_run:
            write_card(staged, config, [f"hf://{repo.id}"], remote_card="")
            return Upload(repo.id, _get_file_sizes(staged), published)
        with client.ensure_repo(repo, public) as repo:
            head = client.read_head(repo)
            remote = client.download_files(repo, head.commit, [CONFIG, CARD])
            conflict = _find_conflict(head, remote, published)
            if conflict and not force:
                visibility = "private" if head.is_private else "public"
                remedy = f"Choose another name, or replace it with {name_option('force')}."
                raise ZooError(f"The {visibility} repository {repo.id} holds {conflict}. {remedy}")
            write_card(staged, config, [f"hf://{repo.id}"], remote_card="" if conflict else read_card(remote))
            files = _get_file_sizes(staged)
            # A replay that can't be recorded again stays, unless it shows another model.
            replaced = set(AGENT_FILES) - (set() if conflict else {REPLAY})
            deletions = sorted(replaced.intersection(head.files).difference(files))
            message = f"Upload {config.algorithm.name} on {published.name} at step {config.steps_trained}"
            url = client.commit_files(repo, staged, head.commit, deletions, message)
    if REPLAY in head.files - {*files, *deletions}:
        logger.warning("The earlier %s stays in %s.", REPLAY, repo.id)
    if public and head.is_private:
        logger.warning("%s exists and stays private. Its settings on the Hub can change that.", repo.id)
    return Upload(repo.id, files, published, url, head.is_private)


def _select_published(env: EnvRecord, names: Sequence[str], given: Mapping[str, Any]) -> EnvRecord:
    """Return the record to upload. `names` are published too, with values from `given` if none were saved."""
    known = [*env.kwargs, *env.withheld_kwargs, *(name for each in env.wrappers for name in parse_call(each)[1])]
    hint = f"Its arguments are: {', '.join(known) or 'none'}."
    names = [match_name(name, known, "environment argument", hint) for name in names]
    supplied = {name: given.get(name, ...) for name in env.withheld_kwargs if name in names}
    for name, value in supplied.items():
        if value is ... or not is_literal(value) or not is_recorded_value(env, name, value):
            option = f"--env-kwarg {name}=VALUE" if is_command_line.get() else f"env_kwargs={{{name!r}: VALUE}}"
            raise ZooError(f"To publish {name}, which was not saved, give its value in training: {option}")
    # An older or edited file may hold anything, so its own list of local names is not enough.
    is_builtin_env = is_builtin_spec(gym.registry.get(env.name)) or env.name.startswith("ALE/")
    private = {*env.local_names, *find_private_names(env, is_builtin_env)}.difference(names)
    withheld = tuple(name for name in env.withheld_kwargs if name not in supplied)
    changes = {"kwargs": env.kwargs | supplied, "withheld_kwargs": withheld, "local_names": tuple(private)}
    return env.model_copy(update=changes).redact()


def _find_conflict(head: Head, remote: Path, env: EnvRecord) -> str | None:
    """Describe the repository's contents, or return None if it has no model or a zoo agent for the same `env`."""
    if CONFIG not in head.files:
        others = sorted(name for name in head.files if not DOCUMENTATION.fullmatch(name))
        return f"another model or other data ({others[0][:100]!r})" if others else None
    try:
        earlier = AgentConfig.read(remote / CONFIG).environment
    except ZooError:
        return "another model"
    return None if may_be_same_environment(earlier, env) else f"an agent for another environment, {earlier.label}"


def _get_file_sizes(directory: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(directory.iterdir())}


def _stage_files(agent: Agent, config: AgentConfig, staged: Path) -> None:
    for name in (WEIGHTS, CRITIC, CURVE):
        if (agent.path / name).is_file():
            shutil.copyfile(agent.path / name, staged / name)
    # A card of format 1 holds the values in its commands. If its marker line was deleted, those count as notes.
    card = read_card(agent.path)
    for name, value in agent.config.environment.kwargs.items():
        if name not in config.environment.kwargs:
            card = card.replace(format_assignment(name, value), format_assignment(name, PLACEHOLDER))
            card = card.replace(f"{name!r}: {value!r}", f"{name!r}: {PLACEHOLDER}")
    (staged / CARD).write_text(card, encoding="utf-8")
    settings = {key: value for key, value in config.settings.items() if not is_private_setting(key, value)}
    config.model_copy(update={"settings": settings}).write(staged / CONFIG)
    if omitted := ", ".join(sorted(config.settings.keys() - settings.keys())):
        logger.warning("Leaving out settings that look like a path or a secret: %s.", omitted)
        try:
            Agent(staged)
        except ZooError:
            raise ZooError(f"This agent can't be pushed, because it doesn't load without: {omitted}.") from None


def _add_replay(agent: Agent, replay: Path, env: EnvSource | None, options: EnvOptions) -> None:
    existing = agent.path / REPLAY
    # A replay that is older than the weights shows the agent as it was before a resume.
    if existing.is_file() and existing.stat().st_mtime >= (agent.path / WEIGHTS).stat().st_mtime:
        shutil.copyfile(existing, replay)
        return
    try:
        with borrowed_process(0):
            record_replay(agent, load_env_config(agent.config.environment, env, **options), replay)
    except ZooError as error:
        logger.warning("There will be no replay video. %s", error)
    except Exception as error:  # A rendering error must not prevent the push.
        logger.warning("There will be no replay video, because the environment raised %r.", error)
