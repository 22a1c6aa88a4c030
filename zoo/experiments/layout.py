"""The directory layout of a multi-seed experiment or a search. Reading one needs neither torch nor Gymnasium."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from zoo.storage.run_directory import LOCK, RunDirectory
from zoo.utils.errors import ZooError, name_option

SEEDS_RECORD, TUNING_RECORD = "experiment.json", "tuning.json"


def get_seed_directory(experiment: Path, seed: int) -> Path:
    return experiment / f"seed-{seed}"


def require_empty_directory(path: Path) -> None:
    if (path / SEEDS_RECORD).exists() or (path / TUNING_RECORD).exists():
        raise ZooError(f"{path} already holds an experiment. Choose another {name_option('out')}, or use `zoo resume`.")
    RunDirectory(path).require_empty_directory()


def remove_created_files(path: Path, names: Iterable[str], keeps_directory: bool) -> None:
    """Remove what an experiment wrote before it was rejected, so that the corrected command can use `path`."""
    for created in (path / name for name in (*names, LOCK)):
        with suppress(OSError):
            shutil.rmtree(created) if created.is_dir() else created.unlink()
    if not keeps_directory:
        with suppress(OSError):
            path.rmdir()
