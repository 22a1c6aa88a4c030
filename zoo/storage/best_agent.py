"""Keeping `best/` on the branch of training that a run resumes from.

Each checkpoint holds a copy of the best agent at its step, except those of format 1 and those before any evaluation.
"""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from zoo.storage.agent_config import AGENT_FILES, CURVE, REPLAY, WEIGHTS, AgentConfig
from zoo.storage.run_directory import BEST, RunDirectory
from zoo.utils.errors import ZooError
from zoo.utils.files import sync_to_disk, write_atomically

logger = logging.getLogger("zoo")


def copy_agent(source: Path, destination: Path) -> None:
    """Copy an agent, without its curve and replay, to the new directory `destination`."""
    destination.mkdir()
    for name in AGENT_FILES:
        if name not in (CURVE, REPLAY) and (source / name).is_file():
            with write_atomically(destination / name) as partial:
                shutil.copyfile(source / name, partial)
    sync_to_disk(destination)


def restore_best_agent(run: RunDirectory, step: int) -> None:
    """Restore `best/` from the checkpoint at `step`, archiving the agent that it replaces."""
    saved = run.checkpoints / str(step) / BEST
    if run.best.exists():
        if _is_current(run.best, saved, step):
            return
        archived = run.archive(run.best)
        logger.info("%s was saved after step %s, and is now %s.", run.best, f"{step:,}", archived)
    if saved.is_dir():
        copy_agent(saved, run.best)


def _is_current(best: Path, saved: Path, step: int) -> bool:
    with suppress(ZooError, FileNotFoundError):  # A killed process left `best` incomplete.
        best_step = AgentConfig.from_directory(best).steps_trained
        if not saved.is_dir():
            return best_step <= step
        has_same_weights = (best / WEIGHTS).read_bytes() == (saved / WEIGHTS).read_bytes()
        return has_same_weights and best_step == AgentConfig.from_directory(saved).steps_trained
    return False
