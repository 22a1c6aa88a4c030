"""Checkpoints: an agent directory plus the remaining state that is needed to resume a run."""

import json
import logging
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from zoo.nn.policy import Policy
from zoo.storage.agent_config import CONFIG, CRITIC, WEIGHTS, AgentConfig
from zoo.storage.agent_directory import save_agent
from zoo.storage.best_agent import copy_agent
from zoo.storage.documents import Document, require_file
from zoo.storage.run_directory import BEST, RunDirectory
from zoo.storage.weights import read_arrays, write_arrays
from zoo.utils.errors import ZooError
from zoo.utils.files import sync_to_disk, write_text
from zoo.utils.mapped_arrays import map_arrays
from zoo.utils.state import State, nested

ARRAYS, VALUES, MANIFEST = "state.safetensors", "state.json", "checksums.json"
PARTIAL = ".partial"
REQUIRED_FILES = (WEIGHTS, CONFIG, ARRAYS, VALUES)
BEST_FILES = [f"{BEST}/{name}" for name in (WEIGHTS, CRITIC, CONFIG)]

logger = logging.getLogger("zoo")


class Manifest(Document):
    crc32: dict[str, int]


def save_checkpoint(run: RunDirectory, config: AgentConfig, policy: Policy, state: State, keep: int) -> None:
    """Write a checkpoint atomically, then delete all but the newest `keep` checkpoints."""
    partial, final = run.checkpoints / PARTIAL, run.checkpoints / str(config.steps_trained)
    shutil.rmtree(partial, ignore_errors=True)
    arrays = {name: np.asarray(value) for name, value in state.items() if isinstance(value, np.ndarray | np.generic)}
    try:
        save_agent(partial, config, policy)
        write_arrays(partial / ARRAYS, arrays)
        write_text(partial / VALUES, json.dumps({name: state[name] for name in state if name not in arrays}))
        if (run.best / CONFIG).is_file():
            copy_agent(run.best, partial / BEST)
        names = [*REQUIRED_FILES, *(name for name in BEST_FILES if (partial / name).exists())]
        Manifest(crc32={name: _compute_crc32(partial / name) for name in names}).write(partial / MANIFEST)
        sync_to_disk(partial)
        partial.rename(final)
        sync_to_disk(run.checkpoints)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for step in run.list_checkpoint_steps()[:-keep]:
        # Renaming first ensures that a killed process leaves no incomplete checkpoint under a step's name.
        shutil.rmtree((run.checkpoints / str(step)).rename(partial))


def load_checkpoint(run: RunDirectory, step: int | None = None) -> tuple[int, State] | None:
    """Load the checkpoint at `step`, or else the newest valid one. The policy's weights have the prefix `policy`."""
    steps = run.list_checkpoint_steps()
    if step is not None:
        if step not in steps:
            raise ZooError(f"{run.path} has no checkpoint at step {step}. It has: {', '.join(map(str, steps))}.")
        return step, _read_state(run.checkpoints / str(step))
    for candidate in reversed(steps):
        try:
            return candidate, _read_state(run.checkpoints / str(candidate))
        except ZooError as error:
            if candidate == steps[0]:
                raise ZooError(f"{error} No valid checkpoint is left.") from None
            logger.warning("%s Using the checkpoint before it.", error)
    return None


def archive_newer_checkpoints(run: RunDirectory, step: int) -> None:
    """Rename the checkpoints after `step` to names that pruning ignores."""
    for saved_step in run.list_checkpoint_steps():
        if saved_step > step:
            run.archive(run.checkpoints / str(saved_step))


def _read_state(directory: Path) -> State:
    expected = Manifest.read(directory / MANIFEST).crc32
    for name in (*REQUIRED_FILES, *(name for name in BEST_FILES if name in expected)):
        if _compute_crc32(directory / name) != expected.get(name):
            raise ZooError(f"{directory / name} is damaged.")
    try:
        values: dict[str, Any] = json.loads((directory / VALUES).read_text(encoding="utf-8"))
        arrays = map_arrays(directory / ARRAYS)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ZooError(f"{directory} is damaged: {str(error)[:200]}.") from None
    return values | arrays | nested("policy", read_arrays(directory / WEIGHTS))


def _compute_crc32(path: Path) -> int:
    require_file(path)
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum
