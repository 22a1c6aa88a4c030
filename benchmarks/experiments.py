"""Time `--seeds` against sequential runs, a report over 100 runs, and a search.

    python benchmarks/experiments.py [seeds] [report] [tune]

`seeds` and `report` are the default, and take under two minutes. Run them on an idle machine.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from jobs import read_example


def time_command(line: str, show_output: bool = False) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "zoo", *line.split()], check=True, capture_output=not show_output)
    return time.perf_counter() - start_time


def write_heater() -> None:
    Path("heater.py").write_text(read_example("own-environment.md"))


def time_seeds() -> None:
    """Time complete commands, start-up included. A custom environment gets a new process for each seed."""
    write_heater()
    time_command("train ppo CartPole-v1 --steps 1k")  # Fills the system's file cache.
    for job in ("td3 Pendulum-v1", "ppo heater:Heater-v0 --steps 20k"):
        sequential = sum(time_command(f"train {job} --seed {seed}") for seed in range(1, 5))
        parallel = time_command(f"train {job} --seeds 1-4")
        print(f"{job}: sequential {sequential:.1f} s, --seeds {parallel:.1f} s, ratio {parallel / sequential:.2f}")


def time_report() -> None:
    """Time a report over copies of one real run with 100 rows of metrics, relabelled as five groups of twenty seeds."""
    time_command("train ppo CartPole-v1 --steps 12800 --set log_every=128 --out original")
    for index in range(100):
        copy = shutil.copytree("original", f"many/{index}", ignore=shutil.ignore_patterns("checkpoints"))
        config = Path(copy, "config.yaml")
        text = re.sub(r"(?m)^seed: .*", f"seed: {index}", config.read_text())
        config.write_text(re.sub(r"(?m)^gamma: .*", f"gamma: 0.9{index % 5}", text))
    for output in ("-o report.html", "-o curves.png", ""):
        print(f"zoo report over 100 runs {output}: {time_command(f'report many {output}'):.1f} s")


def time_tuning() -> None:
    write_heater()
    print(f"The search took {time_command('tune ppo heater:Heater-v0 --steps 20k --jobs 1', show_output=True):.0f} s.")


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in sys.argv[1:] or ["seeds", "report"]:
        with TemporaryDirectory() as directory, chdir(directory):
            {"seeds": time_seeds, "report": time_report, "tune": time_tuning}[name]()
