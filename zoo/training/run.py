"""A run as its caller and its callbacks see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zoo.config.settings import Settings
from zoo.envs.episodes import Episode
from zoo.storage.agent_config import Score
from zoo.storage.commands import format_command


@dataclass
class Run:
    """A training run, as `zoo.train` returns it and as callbacks receive it while it is in progress."""

    path: Path
    """The run directory."""
    algorithm: str
    env: str
    """The environment's id, or the name of its factory."""
    settings: Settings
    step: int = 0
    """Environment steps taken so far, over all environments."""
    seconds: float = 0.0
    """Time spent training, over all resumes."""
    recent_return: float | None = None
    """The mean return of the last ten training episodes."""
    score: Score | None = None
    """The latest evaluation; once the run has ended, its final score."""
    reached_goal: bool = False
    is_stopping: bool = False
    env_options: list[str] | None = field(default_factory=list, repr=False)
    """None where no command line rebuilds the environment."""
    ray_address: str | None = None

    def stop(self) -> None:
        """End the run after this step. It is scored and saved as usual, and can be resumed."""
        self.is_stopping = True

    def command(self, verb: str) -> str:
        """Return the shell command that applies `verb` to this run, such as `zoo enjoy runs/1`.

        Where no command rebuilds the environment, the text names the Python function to call.
        """
        cluster = ["--ray", self.ray_address] if self.ray_address and verb == "resume" else []
        return format_command(verb, self.path, self.env_options, *cluster)


class Callback:
    """Receives a run's events. Subclass it and override any method. A callback can't affect training's random state."""

    def on_start(self, run: Run) -> None:
        """Called before the first step, of a resumed run too."""

    def on_episode(self, run: Run, episode: Episode) -> None:
        """Called after each training episode."""

    def on_evaluation(self, run: Run, score: Score) -> None:
        """Called after each periodic evaluation."""

    def on_metrics(self, run: Run, metrics: dict[str, Any]) -> None:
        """Called with each new row of metrics.csv, by column name."""

    def on_progress(self, run: Run) -> None:
        """Called about ten times a second."""

    def on_end(self, run: Run) -> None:
        """Called once the run has ended, whether it finished, stopped or failed."""

    def _on_heartbeat(self, run: Run) -> None:
        """Internal: called about ten times a second during an evaluation."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, SIGTERM or SIGHUP ended the run, after it had been saved. It has `run` and `signal_number`."""

    def __init__(self, run: Run, signal_number: int) -> None:
        super().__init__(f"Saved at step {run.step:,}. To go on: {run.command('resume')}")
        self.run, self.signal_number = run, signal_number
