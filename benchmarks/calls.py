"""Times start-up, acting, playback, checkpoints and eager training, through the command and through Python."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import click
from whole_runs import BENCHMARKS_DIRECTORY, run_command

import zoo
from zoo.storage.metrics import SECONDS, STEP, read_metrics
from zoo.storage.run_directory import RunDirectory

Measurements = Iterator[tuple[str, str]]


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_command(line: str) -> float:
    return time_call(lambda: run_command([sys.executable, "-m", "zoo", *line.split()], "."))


def measure_start_up(peers: str) -> Measurements:
    for line in ("--help", "list", "list agents", "info ppo"):
        yield f"zoo {line}", f"{median(time_command(line) for _ in range(5)):.2f} s"
    peer = partial(run_command, [peers, "-m", "rl_zoo3.train", "--help"], ".")
    yield "rl-zoo3's train --help", f"{median(time_call(peer) for _ in range(3)):.2f} s"


def measure_acting(peers: str) -> Measurements:
    pythons = {"zoo": sys.executable, "sb3": peers}
    repeats = [
        [
            run_command([python, BENCHMARKS_DIRECTORY / "acting.py", tool], ".").splitlines()
            for tool, python in pythons.items()
        ]
        for _ in range(3)
    ]
    for row, line in enumerate(repeats[0][0]):
        zoo_time, sb3_time = (median(float(repeat[tool][row].split()[-1]) for repeat in repeats) for tool in range(2))
        yield (
            line.rpartition(" ")[0],
            f"act {zoo_time:.0f} us, SB3's predict {sb3_time:.0f} us, {sb3_time / zoo_time:.1f}x",
        )


def measure_playing(peers: str) -> Measurements:
    for names in (("td3", "Pendulum-v1"), ("ppo", "LunarLander-v3")):
        agent, arguments = zoo.load(*names), " ".join(names)
        calls: dict[str, Callable[[], object]] = {
            f"eval {arguments}": partial(zoo.evaluate, agent),
            f"enjoy {arguments} --video a.mp4": partial(zoo.enjoy, agent, video="b.mp4"),
            f"export {arguments} -o a.onnx": partial(zoo.export, agent, "b.onnx"),
        }
        for line, call in calls.items():
            call()  # Warm-up: import time counts only towards the command's time.
            yield f"zoo {line}", f"{time_command(line):.1f} s, and {time_call(call):.2f} s in Python"


def measure_checkpoints(peers: str) -> Measurements:
    class CheckpointTimer(zoo.Callback):
        """At a run's end, the last row of metrics is followed by a checkpoint, and then by progress."""

        def on_metrics(self, run: zoo.Run, metrics: dict[str, Any]) -> None:
            self.row_time = time.perf_counter()

        def on_progress(self, run: zoo.Run) -> None:
            self.progress_time = time.perf_counter()

    timer, size = CheckpointTimer(), 1_000_000
    settings = {"steps": size, "warmup_steps": size - 16, "n_envs": 16, "eval_every": 0, "checkpoint_every": 0}
    run = zoo.train("sac", "HalfCheetah-v5", config=settings | {"engine": "eager"}, callbacks=[timer], progress=False)
    megabytes = sum(path.stat().st_size for path in run.path.glob(f"checkpoints/{size}/*")) / 2**20
    yield f"Checkpoint of 1M HalfCheetah steps, {megabytes:.0f} MiB", f"{timer.progress_time - timer.row_time:.2f} s"
    python_seconds = time_call(lambda: zoo.resume(run.path, progress=False))
    yield (
        "zoo resume of it, to the end",
        f"{time_command(f'resume {run.path}'):.1f} s, and {python_seconds:.1f} s in Python",
    )


def measure_training(peers: str) -> Measurements:
    rollouts = "--set rollout_steps={} --set batch_size=256 --set epochs=4 --steps 40960"
    lines = [f"ppo CartPole-v1 --set n_envs={n} {rollouts.format(2048 // n)}" for n in (1, 4, 16, 64, 256)]
    lines += [
        "a2c CartPole-v1 --steps 40k --set n_envs=16",
        "a3c CartPole-v1 --steps 80k",
        "sac-dist PendulumNoVelocity-v1 --steps 2500",
        "ppo ALE/Pong-v5 --steps 3072",
        "dqn ALE/Pong-v5 --steps 2000 --set warmup_steps=500",
    ]
    for index, line in enumerate(lines):
        time_command(f"train {line} --engine eager --set eval_every=0 --set log_every=1024 --out train-{index}")
        rows = read_metrics(RunDirectory(Path(f"train-{index}")).metrics)
        first, last = rows[(len(rows) - 1) // 3], rows[-1]
        yield f"zoo train {line}", f"{(last[STEP] - first[STEP]) / (last[SECONDS] - first[SECONDS]):,.0f} steps/s"


GROUPS = {
    "start-up": measure_start_up,
    "acting": measure_acting,
    "playing": measure_playing,
    "checkpoints": measure_checkpoints,
    "training": measure_training,
}


@click.command(help=__doc__)
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
@click.option("--peers", default=sys.executable, help="The Python that has rl-zoo3.")
def main(groups: Sequence[str], peers: str) -> None:
    with TemporaryDirectory() as directory, chdir(directory):
        for group in groups or GROUPS:
            for name, measurement in GROUPS[group](peers):
                click.echo(f"{name}: {measurement}")


if __name__ == "__main__":
    main()
