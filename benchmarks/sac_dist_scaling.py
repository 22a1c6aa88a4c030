"""How collection on Ray scales with workers, and what it sends: python benchmarks/sac_dist_scaling.py

Ray runs inside a network namespace with no route out, so this needs Linux.
"""

import pickle
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym

import zoo
from zoo.distributed.roles import LearnerRole, RolloutWorkerRole
from zoo.envs.episodes import Episode
from zoo.training.launch import resolve_plan
from zoo.training.run_config import RunConfig
from zoo.utils.torch_state import borrowed_process

STEP_DELAY_SECONDS = 0.005
MEASUREMENT_SECONDS = 8
UPDATES_PER_STEP = 0.25


class DelayedStep(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        time.sleep(STEP_DELAY_SECONDS)
        return super().step(action)


class ThroughputRecorder(zoo.Callback):
    """Starts once every rollout worker has finished an episode, which excludes start-up."""

    def __init__(self, worker_count: int) -> None:
        self.pending_workers = set(range(worker_count))
        self.samples: list[tuple[float, int]] = []

    def on_episode(self, run: zoo.Run, episode: Episode) -> None:
        self.pending_workers.discard(episode.env_index)

    def on_metrics(self, run: zoo.Run, metrics: dict[str, Any]) -> None:
        if not self.pending_workers and metrics["train/updates"]:
            self.samples.append((time.monotonic(), run.step))
            if self.samples[-1][0] - self.samples[0][0] > MEASUREMENT_SECONDS:
                run.stop()


def measure_steps_per_second(worker_count: int) -> float:
    recorder = ThroughputRecorder(worker_count)
    settings = {"actors": worker_count, "updates_per_step": UPDATES_PER_STEP, "warmup_steps": 200, "engine": "eager"}
    settings |= {"steps": 10**6, "eval_every": 0, "checkpoint_every": 0, "log_every": 200}
    with TemporaryDirectory() as directory:
        options: dict[str, Any] = {
            "ray": "local",
            "wrappers": [DelayedStep],
            "callbacks": [recorder],
            "progress": False,
        }
        zoo.train("sac-dist", "Pendulum-v1", out=Path(directory, "run"), config=settings, **options)
    (start_time, first), (end_time, last) = recorder.samples[0], recorder.samples[-1]
    return (last - first) / (end_time - start_time)


def report_traffic(env: str) -> None:
    """Print pickled sizes, and the CPU time that a learner spends on a step and on an eager update."""
    plan = resolve_plan(
        RunConfig.from_arguments("sac-dist", env, engine="eager", warmup_steps=2000, threads=1), ExitStack()
    )
    with borrowed_process(0), plan.env_config.make() as sample_env:
        task = plan.make_task(sample_env.observation_space, sample_env.action_space)
        worker = RolloutWorkerRole(plan, task, noise=0.0)
        snapshot = worker.learner_state.create_snapshot()
        learner = LearnerRole(plan, task, snapshot)
        chunks = [worker.collect(worker.settings.chunk_steps, None) for _ in range(50)]
        seconds_per_step = []
        for chunk_group in (chunks[:40], chunks[40:]):
            start_time = time.process_time()
            learner.learn(chunk_group)
            seconds_per_step.append((time.process_time() - start_time) / sum(chunk.steps for chunk in chunk_group))
    step_bytes = sum(len(pickle.dumps(chunk)) for chunk in chunks) / sum(chunk.steps for chunk in chunks)
    sync_bytes, snapshot_bytes = (
        len(pickle.dumps(arrays)) for arrays in (worker.learner_state.select_acting_arrays(snapshot), snapshot)
    )
    print(
        f"{env}: {step_bytes:,.0f} B per step, {sync_bytes:,} B per sync, {snapshot_bytes:,} B per snapshot; ", end=""
    )
    store_ms, total_ms = (seconds * 1e3 for seconds in seconds_per_step)
    print(f"{store_ms:.3f} ms to store a step, {total_ms - store_ms:.2f} ms per update")


def main() -> None:
    for env in ("Pendulum-v1", "PendulumNoVelocity-v1"):
        report_traffic(env)
    speed_1, speed_4 = measure_steps_per_second(1), measure_steps_per_second(4)
    print(f"With a delay of {STEP_DELAY_SECONDS * 1e3:.0f} ms per step: ", end="")
    print(f"1 worker {speed_1:.0f} steps/s, 4 workers {speed_4:.0f} steps/s, {speed_4 / speed_1:.2f}x")


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        main()
    else:
        sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "helpers"))
        from ray_isolation import Sandbox  # type: ignore[import-not-found]

        with Sandbox() as sandbox:
            print(sandbox.run([sys.executable, __file__, "--inside"]).stdout, end="")
