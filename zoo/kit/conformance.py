"""Runs the conformance suite on an algorithm."""

import tempfile
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zoo.config.parsing import SettingsSource
from zoo.kit.checks import CHECKS, CheckFailed, CheckSkipped
from zoo.kit.tasks import ENV_IDS
from zoo.kit.trial import Trial
from zoo.registry.plugins import format_exception_line, get_registry
from zoo.storage.run_directory import RunDirectory
from zoo.training.run import Interrupted
from zoo.utils.errors import ZooError, match_name

__all__ = ["Result", "check_algorithm"]


@dataclass(frozen=True)
class Result:
    """The outcome of one check, for one algorithm and one kind of action."""

    algorithm: str
    check: str
    actions: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    """What the check measured, or why it failed or was skipped."""
    traceback: str = ""
    """The formatted traceback, if the algorithm's code raised an exception."""


def check_algorithm(
    name: str, only: Iterable[str] = (), settings: Sequence[SettingsSource] = (), out: Path | None = None
) -> Iterator[Result]:
    """Run the conformance suite, and yield each `Result` as its check finishes.

    Args:
        name: The name of a registered algorithm.
        only: The names of the checks to run. By default, all run.
        settings: `(source, values)` pairs that override the suite's settings and the algorithm's presets.
        out: A directory in which to keep the runs. By default, they are deleted.
    """
    algorithm = get_registry().get_algorithm(name)
    selected = {match_name(each, CHECKS, "check", f"The checks are: {', '.join(CHECKS)}.") for each in only}
    with tempfile.TemporaryDirectory(prefix="zoo-check-") as temporary_directory:
        directory = Path(out or temporary_directory, algorithm.name)
        RunDirectory(directory).require_empty_directory()
        trials = [Trial(algorithm, kind, directory / kind, settings) for kind in ENV_IDS if kind in algorithm.actions]
        for check in (each for each in CHECKS if each in (selected or CHECKS)):
            # Compiling is slow, so it is checked for the last action kind only: hybrid includes both others.
            for trial in trials[-1:] if check == "compiles" else trials:
                yield _run_check(check, trial)


def _run_check(check: str, trial: Trial) -> Result:
    subject = trial.algorithm.name, check, trial.kind
    try:
        with get_registry().suppress_callbacks():
            return Result(*subject, "passed", CHECKS[check](trial))
    except Interrupted:
        raise KeyboardInterrupt from None  # `Interrupted` would suggest resuming a run that is about to be deleted.
    except CheckSkipped as reason:
        return Result(*subject, "skipped", str(reason))
    except (CheckFailed, ZooError) as reason:
        return Result(*subject, "failed", str(reason))
    except Exception as error:
        return Result(*subject, "failed", format_exception_line(error), traceback.format_exc())
