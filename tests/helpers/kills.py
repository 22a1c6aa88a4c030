"""Kills runs at random moments, resumes them, and compares them with an uninterrupted run.

For a longer series than the tests': python tests/helpers/kills.py ALGO ENV KILLS [KEY=VALUE]...
"""

import multiprocessing
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SETTINGS = {"steps": 1200, "hidden": [16], "checkpoint_every": 100, "log_every": 50, "n_envs": 1, "batch_size": 32}
SETTINGS |= {"eval_every": 400, "eval_episodes": 1, "final_episodes": 1, "learning_rate": "1e-3..0"}
SETTINGS |= {"warmup_steps": 100, "rollout_steps": 64}


@dataclass
class KillStatistics:
    runs: int = 0
    kills: int = 0
    during_save: int = 0
    mismatches: int = 0


def train_or_resume(algorithm, env, settings, out, connection):
    import zoo
    from zoo.registry.plugins import get_registry

    class NotifyStart(zoo.Callback):
        def on_start(self, run):
            connection.send(True)

    if (out / "run.json").exists():
        zoo.resume(out, progress=False, callbacks=[NotifyStart()])
    else:
        fields = get_registry().get_algorithm(algorithm).settings.model_fields
        config = {name: value for name, value in settings.items() if name in fields}
        zoo.train(algorithm, env, config=config, out=out, progress=False, callbacks=[NotifyStart()])


def read_results(run):
    from zoo.storage.metrics import read_metrics

    files = [
        (run / name).read_bytes() for name in ("agent/model.safetensors", "best/model.safetensors", "episodes.csv")
    ]
    return files, [{**row, "seconds": 0} for row in read_metrics(run / "metrics.csv")]


def run_kill_series(algorithm, env, kills, directory, **settings):
    # Each process is forked from one that has already imported torch.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["zoo.api", "matplotlib.figure", "matplotlib.backends.backend_agg"])
    rng, statistics = random.Random(0), KillStatistics()

    def start_process(out):
        parent_connection, child_connection = context.Pipe()
        process = context.Process(
            target=train_or_resume, args=(algorithm, env, SETTINGS | settings, out, child_connection)
        )
        process.start()
        child_connection.close()
        parent_connection.recv()
        return process

    process, start_time = start_process(directory / "uninterrupted"), time.monotonic()
    process.join()
    assert process.exitcode == 0
    duration = time.monotonic() - start_time
    while statistics.kills < kills:
        statistics.runs += 1
        out = directory / str(statistics.runs)
        partial_checkpoint = out / "checkpoints/.partial"
        while True:
            process = start_process(out)
            if statistics.kills < kills:
                process.join(rng.uniform(0, duration / 4))
                waits_for_save = rng.random() < 0.4
                while waits_for_save and process.is_alive() and not partial_checkpoint.exists():
                    time.sleep(0.0005)
                process.kill()
            process.join()
            if process.exitcode >= 0:
                break
            statistics.kills += 1
            statistics.during_save += partial_checkpoint.exists()
        statistics.mismatches += process.exitcode != 0 or read_results(out) != read_results(directory / "uninterrupted")
    return statistics


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        overrides = dict(argument.split("=") for argument in sys.argv[4:])
        print(run_kill_series(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(temporary_directory), **overrides))
