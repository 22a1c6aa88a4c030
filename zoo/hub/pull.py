"""Copying an agent from the Hub into a local directory."""

import filecmp
import shutil
from contextlib import ExitStack
from pathlib import Path

from zoo.agents.agent import Agent
from zoo.hub.client import Repo, download_agent, replace_cache_path_in_errors
from zoo.storage.agent_config import AGENT_FILES, CONFIG, AgentConfig
from zoo.utils.errors import ZooError, name_option
from zoo.utils.files import write_atomically


def pull_agent(name: str, revision: str | None, out: Path | None, force: bool) -> Path:
    repo = Repo.parse(name, revision)
    out = out or Path(repo.id.rpartition("/")[2])
    if out.exists() and not out.is_dir():
        raise ZooError(
            f"{out} exists, and is not an agent's directory. Choose another with {name_option('out', '-o')}."
        )
    cached = download_agent(repo, allows_stale=False)
    with replace_cache_path_in_errors(repo, cached):
        Agent(cached)
    if not force:
        _require_replaceable(out, repo, cached.parent)
    present = [file for file in AGENT_FILES if (cached / file).is_file()]
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as replacements:  # Nothing is replaced until everything has been copied.
        partials = {file: replacements.enter_context(write_atomically(out / file)) for file in reversed(present)}
        for file in present:
            shutil.copyfile(cached / file, partials[file])
    for file in set(AGENT_FILES).difference(present):
        (out / file).unlink(missing_ok=True)
    return out


def _require_replaceable(out: Path, repo: Repo, snapshots: Path) -> None:
    """Raise unless `out` is empty or an unmodified earlier pull, that is, equal to one of the cached `snapshots`."""
    if not out.is_dir() or not any(out.iterdir()):
        return
    remedy = f"Choose another with {name_option('out', '-o')}, or overwrite it with {name_option('force')}."
    try:
        AgentConfig.read(out / CONFIG)
    except ZooError:
        raise ZooError(f"{out} exists, and is not an agent's directory. {remedy}") from None
    names = [name for name in AGENT_FILES if (out / name).exists()]
    if not any(filecmp.cmpfiles(out, snapshot, names, shallow=False)[0] == names for snapshot in snapshots.iterdir()):
        raise ZooError(f"{out} holds an agent that is not an unmodified pull of {repo.id}. {remedy}")
