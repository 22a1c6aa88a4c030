"""Counts the seeds on which each classic control preset reaches its reference score, within noise."""

import math
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import click

import zoo

# From rl-baselines3-zoo's benchmark.md.
REFERENCES = {
    "ppo:CartPole-v1": 500,
    "ppo:Acrobot-v1": -74,
    "ppo:MountainCar-v0": -110,
    "ppo:Pendulum-v1": -172,
    "ppo:MountainCarContinuous-v0": 88,
    "sac:Pendulum-v1": -157,
    "sac:MountainCarContinuous-v0": 95,
    "td3:Pendulum-v1": -152,
    "td3:MountainCarContinuous-v0": 93,
    "dqn:CartPole-v1": 500,
    "dqn:Acrobot-v1": -77,
    "dqn:MountainCar-v0": -101,
}
SEED_COUNT = 10


@click.command(help=__doc__)
@click.argument("pairs", nargs=-1, type=click.Choice(list(REFERENCES)))
@click.option("--first-seed", default=200, show_default=True)
def main(pairs: Sequence[str], first_seed: int) -> None:
    for pair in pairs or REFERENCES:
        algorithm, env = pair.split(":")
        scores = [train_and_score(algorithm, env, seed) for seed in range(first_seed, first_seed + SEED_COUNT)]
        pass_count = sum(is_within_noise(score, REFERENCES[pair]) for score in scores)
        returns = " ".join(f"{score.mean_return:.1f}±{score.std_return:.1f}" for score in scores)
        click.echo(f"{pair:30}{pass_count:2} of {SEED_COUNT} reach {REFERENCES[pair]}: {returns}")


def train_and_score(algorithm: str, env: str, seed: int) -> zoo.Score:
    with TemporaryDirectory() as directory:
        run = zoo.train(algorithm, env, seed=seed, eval_every=2**62, out=f"{directory}/run", progress=False)
    assert run.score is not None
    return run.score


def is_within_noise(score: zoo.Score, reference: float) -> bool:
    """Allow two standard errors of the difference, taking the reference's error as equal to that of `score`."""
    return score.mean_return >= reference - 2 * score.std_return * math.sqrt(2 / score.episodes)


if __name__ == "__main__":
    main()
