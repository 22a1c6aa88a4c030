"""Train the bundled agents, and write them to hub_cards/.

    python scripts/rebuild_hub_cards.py                        every agent
    python scripts/rebuild_hub_cards.py td3-Pendulum-v1 'ppo-*'    those whose directory names match
    python scripts/rebuild_hub_cards.py --cards-only           rewrite the cards, and train nothing

Every run takes the default seed, so no agent is the best of several seeds.
"""

import shlex
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from zoo.storage.agent_config import CRITIC, AgentConfig
from zoo.storage.card import write_card
from zoo.utils.files import make_directory_name

HUB_CARDS = Path(__file__).parents[1] / "hub_cards"

SHORT_ROLLOUTS = "--set n_envs=16 --set rollout_steps=64 --set batch_size=256 --set learning_rate=3e-3..0"
# The arguments of `zoo train`. Settings are given only where there is no preset.
RUNS = [
    "td3 Pendulum-v1",
    "ddpg Pendulum-v1",
    "sac Pendulum-v1",
    "sac-v Pendulum-v1",
    "ppo Pendulum-v1",
    *(
        f"{algorithm} {env}"
        for algorithm in ("ppo", "sac", "td3")
        for env in ("MountainCarContinuous-v0", "LunarLanderContinuous-v3", "BipedalWalker-v3", "HalfCheetah-v5")
    ),
    *(
        f"{algorithm} {env}"
        for algorithm in ("ppo", "dqn")
        for env in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3")
    ),
    "ppo InvertedPendulum-v5 --steps 50k",
    "ppo Hopper-v5",
    "ppo Walker2d-v5",
    "a2c CartPole-v1",
    "a3c CartPole-v1",
    "reinforce CartPole-v1",
    "sac-dist PendulumNoVelocity-v1 --engine compiled",
    "dqn Taxi-v4",
    "dqn FrozenLake-v1",
    f"ppo FrozenLake-v1 --steps 200k {SHORT_ROLLOUTS} --set entropy_bonus=0.01",
    f"ppo Blackjack-v1 --steps 150k {SHORT_ROLLOUTS} --set entropy_bonus=0.01 --set epochs=4 --set final_episodes=5000",
    f"ppo Taxi-v4 --steps 300k {SHORT_ROLLOUTS} --set entropy_bonus=0.01 --set action_mask=true",
    "dqn CliffWalking-v1 --steps 30k --max-episode-steps 200 --set hidden=[64] --set n_step=1"
    " --set learning_rate=3e-3..0",
]


def train_agent(arguments: list[str], directory: Path) -> None:
    with TemporaryDirectory() as temporary_directory:  # MuJoCo leaves a log in the working directory.
        subprocess.run(
            [sys.executable, "-m", "zoo", "train", *arguments, "--out", "run"], cwd=temporary_directory, check=True
        )
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(Path(temporary_directory, "run", "agent"), directory, ignore=shutil.ignore_patterns(CRITIC))


@click.command(help=__doc__.partition("\n")[0])
@click.argument("patterns", nargs=-1)
@click.option("--cards-only", is_flag=True, help="Rewrite the cards, and train nothing.")
def main(patterns: tuple[str, ...], cards_only: bool) -> None:
    runs = {make_directory_name(*arguments[:2]): arguments for arguments in map(shlex.split, RUNS)}
    if unknown := [pattern for pattern in patterns if not any(fnmatch(name, pattern) for name in runs)]:
        raise click.UsageError(f"Nothing matches {unknown[0]}. The agents are: {', '.join(runs)}.")
    for name, arguments in runs.items():
        if any(fnmatch(name, pattern) for pattern in patterns or ["*"]):
            directory = HUB_CARDS / name
            if not cards_only:
                train_agent(arguments, directory)
            write_card(directory, AgentConfig.from_directory(directory), names=arguments[:2])


if __name__ == "__main__":
    main()
