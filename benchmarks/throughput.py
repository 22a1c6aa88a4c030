"""One tool training on one job: python throughput.py TOOL JOB THREADS [subprocess].

After each line of input, it trains for one interval and prints its steps per second.
The first interval covers warm-up and compiling.
"""

import importlib
import os
import sys
import time
from typing import Any

from jobs import (
    IMAGE_FEATURES,
    LIBRARIES,
    POINT_MASS,
    THROUGHPUT_JOBS,
    ZOO_VARIANTS,
    Job,
    make_peer_arguments,
    make_peer_atari_envs,
    make_peer_envs,
    read_example,
)

SECONDS_PER_INTERVAL = 1.5
WARMUP_STEPS = 500
MAX_STRIDES = 10_000


class IntervalTimer:
    def __init__(self, stride: int) -> None:
        self._stride = stride
        self._wait_for_input(step=0)

    def record_step(self, step: int) -> None:
        if step % self._stride or step < max(WARMUP_STEPS, 2 * self._stride):
            return
        if (seconds := time.perf_counter() - self._time) > SECONDS_PER_INTERVAL:
            print((step - self._step) / seconds, flush=True)
            self._wait_for_input(step)

    def _wait_for_input(self, step: int) -> None:
        if not sys.stdin.readline():
            sys.exit()
        self._step, self._time = step, time.perf_counter()


def train_zoo(variant: str, job: Job, threads: str, timer: IntervalTimer) -> None:
    import zoo

    class TimerCallback(zoo.Callback):
        def on_metrics(self, run: zoo.Run, metrics: dict[str, Any]) -> None:
            timer.record_step(run.step)

    settings = job.settings | {
        "engine": "compiled",
        "device": "cpu",
        "threads": threads,
        "steps": MAX_STRIDES * job.stride,
    }
    # By default checkpoints follow wall time, which also passes between intervals.
    settings |= {"eval_every": 0, "checkpoint_every": 0, "log_every": job.stride} | ZOO_VARIANTS[variant]
    options: dict[str, Any] = {"out": f"run-{os.getpid()}", "progress": False, "callbacks": [TimerCallback()]}
    if job.env == POINT_MASS:
        exec(read_example("batched-environments.md"), {"__name__": "point_mass"})
        options["env_kwargs"] = {"device": settings["device"]}
    zoo.train(job.algorithm, job.env, config=settings, **options)


def train_peer(library: str, job: Job, threads: int, uses_subprocesses: bool, timer: IntervalTimer) -> None:
    if not uses_subprocesses:
        # JAX sizes its pool by the cores that the process may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    import torch

    torch.set_num_threads(threads)
    module = importlib.import_module(LIBRARIES[library])
    arguments, steps = make_peer_arguments(job.settings), MAX_STRIDES * job.stride
    if job.is_atari:
        envs = make_peer_atari_envs(job.env, job.settings["n_envs"], job.settings["frame_stack"], uses_subprocesses)
        arguments["policy_kwargs"]["features_extractor_kwargs"] = {"features_dim": IMAGE_FEATURES}
    else:
        envs = make_peer_envs(job.env, job.settings["n_envs"])
    if "buffer_size" in job.settings:
        arguments["buffer_size"] = job.settings["buffer_size"]
    if job.algorithm == "dqn":
        arguments["exploration_fraction"] = WARMUP_STEPS / steps  # Then its network acts, as zoo's does.
    policy = "CnnPolicy" if job.is_atari else "MlpPolicy"
    model = getattr(module, job.algorithm.upper())(policy, envs, seed=0, **arguments)

    def on_step(*_: object) -> bool:
        timer.record_step(model.num_timesteps)
        return True

    model.learn(steps, callback=on_step)


if __name__ == "__main__":
    tool, job, threads = sys.argv[1], THROUGHPUT_JOBS[sys.argv[2]], sys.argv[3]
    if tool in ZOO_VARIANTS:
        train_zoo(tool, job, threads, IntervalTimer(job.stride))
    else:
        train_peer(tool, job, int(threads), "subprocess" in sys.argv[4:], IntervalTimer(job.stride))
