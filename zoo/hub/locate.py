"""Resolving an agent's name, path or Hub address to a local directory."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from zoo.registry.plugins import get_registry
from zoo.storage.agent_config import CONFIG, WEIGHTS, AgentConfig
from zoo.storage.commands import join_command
from zoo.storage.run_directory import RunDirectory, RunRecord, find_local_runs
from zoo.utils.errors import ZooError

AgentName = str | os.PathLike[str]

HUB_PREFIXES = ("hf://", "https://", "http://")
# It needs no optional dependency, and a good policy is easy to recognise.
DEMO_ENV = "Pendulum-v1"

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel; beside it in a checkout.
BUNDLED_DIRECTORY = _PACKAGE / "hub_cards" if (_PACKAGE / "hub_cards").is_dir() else _PACKAGE.parent / "hub_cards"


def locate_agent(agent: AgentName, env: str | None = None) -> Path:
    """Return the directory of `agent`: a run or agent directory, a Hub address or, with `env`, an algorithm's name."""
    if env is None and _is_on_hub(agent):
        from zoo.hub.client import Repo, download_agent

        return download_agent(Repo.parse(str(agent)))
    path = Path(agent).expanduser()
    if env is None and not path.exists() and len(words := str(agent).split()) == 2 and os.sep not in words[0]:
        agent, env = words
    if env is not None:
        return _find_trained_agent(str(agent), env)
    if path.name in (CONFIG, WEIGHTS) and path.is_file():
        path = path.parent
    if RunDirectory(path).exists:
        return RunDirectory(path).find_playable_agent()
    if (path / CONFIG).is_file():
        return path
    if nested_runs := sorted(run.path for run in find_local_runs(path)):
        raise ZooError(f"{path} is a directory of runs. Name one, such as {nested_runs[0]}.")
    problem = f"holds neither a run nor an agent ({CONFIG})" if path.exists() else "does not exist"
    could_be_repo = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", str(agent)) and not path.parent.exists()
    hint = f"For the Hub, write hf://{agent}" if could_be_repo else "`zoo list agents` shows the agents here."
    raise ZooError(f"{path} {problem}. {hint}")


def describe_agent(directory: Path, name: str = "") -> str:
    """Describe the agent in `directory`, which `name` resolved to."""
    description = f"the bundled agent {directory.name}" if directory.parent == BUNDLED_DIRECTORY else str(directory)
    if _is_on_hub(name):
        description = f"{name} at commit {directory.name[:8]}"
    with suppress(ZooError):  # Loading the agent reports the error.
        if (env := AgentConfig.from_directory(directory).environment).is_modified:
            return f"{description}, trained on {env.label}"
    return description


def find_default_agent() -> Path:
    for run, _ in iterate_finished_runs():
        return run.find_playable_agent()
    scores = {path: config.score for path, config in list_bundled_agents() if config.environment.id == DEMO_ENV}
    demos = [(score.mean_return, path) for path, score in scores.items() if score]
    if not demos:
        raise ZooError("There is no finished run in runs/. Train one: zoo train ALGO ENV")
    return max(demos)[1]


def iterate_finished_runs() -> Iterator[tuple[RunDirectory, RunRecord]]:
    for run in find_local_runs():
        with suppress(ZooError):  # A corrupt run must not hide the others.
            if (record := run.read_record()).status == "finished":
                yield run, record


def list_bundled_agents() -> list[tuple[Path, AgentConfig]]:
    agents = [(path.parent, AgentConfig.read(path)) for path in BUNDLED_DIRECTORY.glob(f"*/{CONFIG}")]
    return sorted(agents, key=lambda agent: (agent[1].environment.name, agent[0]))


def _is_on_hub(agent: AgentName) -> bool:
    return isinstance(agent, str) and agent.startswith(HUB_PREFIXES)


def _iterate_agents() -> Iterator[tuple[RunDirectory | Path, RunRecord | AgentConfig]]:
    yield from iterate_finished_runs()
    yield from list_bundled_agents()


def _find_trained_agent(algorithm: str, env: str) -> Path:
    """Return the newest finished run's agent, or else the bundled one, preferring an unmodified environment."""
    env_name = env.rpartition(":")[2].lower()
    others = set()
    matches: list[RunDirectory | Path] = []
    for source, record in _iterate_agents():
        name = record.environment.name.lower()
        if env_name in (name, re.sub(r"-v\d+$", "", name)):
            others.add(record.algorithm.name)
            if record.algorithm.name.lower() == algorithm.lower():
                if not record.environment.is_modified:
                    matches = [source]
                    break
                matches.append(source)
    if matches:
        return matches[0] if isinstance(matches[0], Path) else matches[0].find_playable_agent()
    name = get_registry().get_algorithm(algorithm).name  # Raises with a suggestion if the name is misspelt.
    hint = f"It has agents from {', '.join(sorted(others))}" if others else "`zoo list agents` shows what there is"
    command = join_command("train", name, env)
    raise ZooError(f"There is no finished run or bundled agent of {name} on {env}. {hint}.\nTrain one: {command}")
