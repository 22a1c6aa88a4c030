"""`zoo enjoy` and `zoo eval`."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import zoo
from zoo.cli.options import COUNT, PATH, POSITIVE, env_option, environment_options, find_agent, json_option
from zoo.cli.output import print_json, print_score
from zoo.utils.formatting import format_number

if TYPE_CHECKING:
    from zoo.envs.episodes import Episode

seed_option = partial(click.option, "--seed", type=COUNT, show_default=True, help="The first episode's seed.")
stochastic_option = click.option("--stochastic", is_flag=True, help="Sample actions from the policy.")


@click.command()
@click.argument("agent", nargs=-1, metavar="[AGENT]")
@click.option("--episodes", type=POSITIVE, help="Episodes to play.  [default: 3, or 1 with --video]")
@seed_option(default=0)
@stochastic_option
@click.option("--video", type=PATH, metavar="FILE", help="Record an .mp4 or a .gif instead.")
@env_option
@environment_options
def enjoy(agent: Sequence[str], env_options: dict[str, Any], **options: Any) -> None:
    """Watch AGENT play: a run or agent directory, hf://user/repo, or the two words ALGO ENV.

    Without AGENT, it plays the newest finished run, or else a bundled agent.
    """
    directory = find_agent(agent)

    episode_numbers = itertools.count(1)

    def print_episode(episode: Episode) -> None:
        suffix = ", truncated because the environment has no time limit" if episode.was_cut else ""
        total_reward = format_number(episode.total_reward)
        click.echo(f"Episode {next(episode_numbers)}: return {total_reward} in {episode.length:,} steps{suffix}")

    zoo.enjoy(directory, on_episode=print_episode, **options, **env_options)


@click.command("eval")
@click.argument("agent", nargs=-1, required=True, metavar="AGENT")
@click.option("--episodes", type=POSITIVE, default=100, show_default=True, help="Episodes to play.")
@seed_option(default=10_000)
@stochastic_option
@json_option
@env_option
@environment_options
def evaluate(agent: Sequence[str], as_json: bool, env_options: dict[str, Any], **options: Any) -> None:
    """Measure the mean return of AGENT."""
    directory = find_agent(agent)

    score = zoo.evaluate(directory, **options, **env_options)
    if as_json:
        print_json(score.model_dump(exclude={"source"}))
    else:
        print_score(score)


COMMANDS = [enjoy, evaluate]
