"""The scores of sac-dist's presets, over 100 episodes from the seeds 10000 to 10099.

python benchmarks/sac_dist_scores.py [--seeds 3,4,5] [CASE]...
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import zoo

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "pendulum": ("Pendulum-v1", {}),
    "cartpole": ("CartPole-v1", {}),
    "recurrent": ("PendulumNoVelocity-v1", {"engine": "compiled"}),
    "memoryless": ("PendulumNoVelocity-v1", {"recurrent": False, "burn_in": 0}),
}


def train_and_score(case: str, seed: int) -> float:
    env, settings = CASES[case]
    with TemporaryDirectory() as directory:
        # Evaluating only at the end changes no weight.
        run = zoo.train(
            "sac-dist", env, seed=seed, out=Path(directory, "run"), progress=False, eval_every=10**6, **settings
        )
    assert run.score
    return run.score.mean_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--seeds", default="3,4,5")
    options = parser.parse_args()
    for case in options.cases or CASES:
        for seed in map(int, options.seeds.split(",")):
            print(f"{case}, seed {seed}: {train_and_score(case, seed):.1f}", flush=True)


if __name__ == "__main__":
    main()
