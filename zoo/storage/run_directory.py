"""The layout of a run directory. Reading one imports neither torch nor Gymnasium."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from zoo.storage.agent_config import CONFIG, CURVE, RUN_RECORD, AlgorithmRecord, EnvRecord, Score
from zoo.storage.documents import Document
from zoo.storage.migrations import add_format_1_settings
from zoo.utils.errors import ZooError, name_option
from zoo.utils.files import make_directory_name

RUNS = Path("runs")
LOCK, BEST = ".lock", "best"
# Readers hold the lock briefly to test whether a run is alive.
LOCK_TIMEOUT_SECONDS = 0.25


class RunRecord(Document):
    """The contents of run.json. A killed run leaves the status `training`, which is read back as `failed`."""

    algorithm: AlgorithmRecord
    environment: EnvRecord
    started_from_agent: bool = False
    inherited_steps: int = 0
    was_extended: bool = False
    status: Literal["training", "interrupted", "stopped", "finished", "failed"] = "training"
    step: int = 0
    seconds: float = 0.0
    reached_goal: bool = False
    score: Score | None = None


@dataclass(unsafe_hash=True)
class RunDirectory:
    """The paths in a run directory, with its record and its lock."""

    path: Path

    def __post_init__(self) -> None:
        self.config = self.path / "config.yaml"
        self.agent = self.path / "agent"
        self.best = self.path / BEST
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.csv"
        self.episodes = self.path / "episodes.csv"
        self.curve = self.path / CURVE

    @classmethod
    def create(cls, out: Path | None, algorithm: str, env_name: str) -> RunDirectory:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            return cls(out)
        parent = RUNS / make_directory_name(algorithm, env_name)
        parent.mkdir(parents=True, exist_ok=True)
        number = max((int(path.name) for path in parent.iterdir() if path.name.isdecimal()), default=0)
        while True:
            number += 1
            with suppress(FileExistsError):  # A concurrent run has taken this number.
                (parent / str(number)).mkdir()
                return cls(parent / str(number))

    @property
    def exists(self) -> bool:
        return (self.path / RUN_RECORD).is_file()

    def read_record(self) -> RunRecord:
        if not self.exists:
            raise ZooError(
                f"{self.path} is not a run directory: it has no {RUN_RECORD}. `zoo list runs` shows the runs."
            )
        record = RunRecord.read(self.path / RUN_RECORD)
        if record.status != "training" or self._is_locked():
            return record
        record = RunRecord.read(self.path / RUN_RECORD)  # The run may have ended since the first read.
        return record.model_copy(update={"status": "failed"}) if record.status == "training" else record

    def read_settings(self) -> dict[str, Any]:
        from zoo.config.parsing import read_mapping  # `zoo list` must not import the YAML parser.

        return add_format_1_settings(read_mapping(self.config), self.read_record().algorithm.name)

    def write_record(self, record: RunRecord) -> None:
        record.write(self.path / RUN_RECORD)

    def list_checkpoint_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal())

    def archive(self, path: Path) -> Path:
        """Move a checkpoint or an agent to `checkpoints/NAME.set-aside-N`, which pruning ignores."""
        candidates = (self.checkpoints / f"{path.name}.set-aside-{number}" for number in itertools.count(1))
        return path.rename(next(candidate for candidate in candidates if not candidate.exists()))

    def find_playable_agent(self) -> Path:
        """Return the final agent's directory, or the newest checkpoint of a run that is in progress or was killed."""
        newest = [self.checkpoints / str(step) for step in self.list_checkpoint_steps()[-1:]]
        order = [*newest, self.agent] if self.read_record().status in ("training", "failed") else [self.agent, *newest]
        for directory in [*order, self.best]:
            if (directory / CONFIG).is_file():
                return directory
        raise ZooError(f"The run {self.path} has not saved an agent yet.")

    def require_empty_directory(self) -> None:
        if self.exists:
            raise ZooError(
                f"{self.path} already holds a run. Choose another {name_option('out')}, or use `zoo resume`."
            )
        if self.path.exists() and (self.path.is_file() or any(path.name != LOCK for path in self.path.iterdir())):
            raise ZooError(f"{self.path} is not an empty directory. Choose another {name_option('out')}.")

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the directory's lock. The operating system releases it when the process exits, even on a crash."""
        from filelock import FileLock, Timeout

        try:
            lock = FileLock(self.path / LOCK).acquire(timeout=LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise ZooError(f"Another process is training in {self.path}.") from None
        with lock:
            yield

    def _is_locked(self) -> bool:
        """Test the lock without writing to the directory, which may be read-only or another user's."""
        try:
            with (self.path / LOCK).open("rb") as file:
                if sys.platform == "win32":
                    import msvcrt

                    msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                else:
                    import fcntl

                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


def find_local_runs(root: Path = RUNS) -> list[RunDirectory]:
    """Return the runs under `root`, newest first. A depth of 3 includes the seeds of an experiment."""
    records = [path for depth in (1, 2, 3) for path in root.glob("*/" * depth + RUN_RECORD)]
    return [RunDirectory(path.parent) for path in sorted(records, key=lambda path: path.stat().st_mtime, reverse=True)]
