"""The functions of the Python API, which the commands also call."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from zoo.agents import playback
from zoo.agents.agent import Agent
from zoo.agents.evaluation import FIRST_SCORE_SEED, SCORE_EPISODES, Evaluator, format_truncation_warning
from zoo.envs.config import EnvSource
from zoo.envs.episodes import Episode
from zoo.hub.locate import AgentName, locate_agent
from zoo.storage.agent_config import Score
from zoo.storage.environment.restoring import EnvOptions, import_user_modules, load_env_config, to_list
from zoo.storage.run_directory import RunDirectory
from zoo.training.launch import resume_run, start_run
from zoo.training.progress import make_progress_callback
from zoo.training.run import Callback, Run
from zoo.training.run_config import Config, PathLike, RunConfig
from zoo.utils.errors import ZooError
from zoo.utils.torch_state import borrowed_process

if TYPE_CHECKING:
    from zoo.hub.push import Upload

logger = logging.getLogger("zoo")


def train(
    algorithm: str,
    env: EnvSource,
    *,
    config: Config = None,
    out: PathLike | None = None,
    start_from: AgentName | None = None,
    callbacks: Iterable[Callback] = (),
    progress: bool = True,
    render: bool = False,
    ray: str | None = None,
    **options: Any,
) -> Run:
    """Train an agent, and save the run to a directory.

    Args:
        algorithm: A registered algorithm's name, such as `"ppo"`.
        env: A Gymnasium id, `"module:id"` to import the module first, a `gymnasium.vector.VectorEnv`, or a
            function that returns an environment of either kind.
        config: A YAML file or a dict of settings. Keyword settings override it.
        out: The run directory, which must be empty or absent. By default, a new one under `runs/`.
        start_from: An agent whose weights initialise the networks.
        callbacks: `Callback` objects to notify during training.
        progress: Whether to show progress on stderr.
        render: Whether to show the training environment in a window.
        ray: The address of a Ray cluster, or `"local"`, for an algorithm that runs on Ray.
        **options: Settings, such as `steps` and `seed`, and the environment's options: `imports` (modules to
            import), `env_kwargs` (constructor arguments), `wrappers` (callables or `"module:Name"` strings) and
            `max_episode_steps`.

    Returns:
        The run, with its `path` and `score`.
    """
    run_config = RunConfig.from_arguments(algorithm, env, config, start_from, **options)
    render_mode = playback.choose_window_mode(run_config.env_config) if render else None
    run_config = replace(run_config, ray_address=ray, render_mode=render_mode)
    return start_run(run_config, None if out is None else Path(out), _make_callbacks(callbacks, progress))


def resume(
    run: PathLike,
    *,
    steps: int | None = None,
    checkpoint: int | None = None,
    env: EnvSource | None = None,
    ray: str | None = None,
    callbacks: Iterable[Callback] = (),
    progress: bool = True,
    **options: Unpack[EnvOptions],
) -> Run:
    """Continue a run from a checkpoint.

    Args:
        run: The run directory.
        steps: A new total number of steps. By default, the run's own.
        checkpoint: The step of the checkpoint to resume from. By default, the newest valid one.
        env: The environment's factory, if training used one.
        ray: The address of a Ray cluster, or `"local"`, for an algorithm that runs on Ray.
        callbacks: `Callback` objects to notify during training.
        progress: Whether to show progress on stderr.
        **options: `imports`, `env_kwargs`, `wrappers` and `max_episode_steps`, as in `train`. Code and withheld
            arguments are never taken from a file, so they must be passed again.

    Returns:
        The run, with its `path` and `score`.
    """
    callbacks = _make_callbacks(callbacks, progress)
    return resume_run(RunDirectory(Path(run)), steps, checkpoint, callbacks, env, ray, **options)


def load(agent: AgentName, env: str | None = None, *, imports: Sequence[str] = ()) -> Agent:
    """Load an agent, without constructing its environment.

    Args:
        agent: A run or agent directory, a Hub address such as `"hf://user/name"` or, with `env`, an algorithm's name.
        env: An environment id. Selects the newest finished run of that algorithm on it, or else the bundled agent.
        imports: Modules to import first, which register the agent's algorithm or encoder.

    Returns:
        The agent.
    """
    import_user_modules(imports)
    return Agent(locate_agent(agent, env))


def evaluate(
    agent: Agent | AgentName,
    env: EnvSource | None = None,
    *,
    episodes: int = SCORE_EPISODES,
    seed: int = FIRST_SCORE_SEED,
    stochastic: bool = False,
    **options: Unpack[EnvOptions],
) -> Score:
    """Measure an agent's return.

    Args:
        agent: An `Agent`, a run or agent directory, a Hub address, or `"ALGO ENV"`.
        env: An environment id or factory to use instead of the recorded one. Required if training used a factory.
        episodes: The number of episodes, at least 1.
        seed: The environment seed of the first episode. The others use `seed + 1`, `seed + 2` and so on.
        stochastic: Whether to sample actions instead of acting deterministically.
        **options: `imports`, `env_kwargs`, `wrappers` and `max_episode_steps`, as in `train`. Code and withheld
            arguments are never taken from a file, so they must be passed again.

    Returns:
        The statistics of the episodes' returns.
    """
    if episodes < 1:
        raise ZooError(f"episodes must be at least 1, got {episodes}.")
    agent = _ensure_agent(agent, options)
    env_config = load_env_config(agent.config.environment, env, **options)
    evaluator = Evaluator(env_config, vector_size=agent.config.parse_settings().n_envs)
    with borrowed_process(seed), closing(evaluator):
        score = evaluator.score(agent.policy, episodes, seed, stochastic)
    if score.cut_episodes:
        logger.warning(format_truncation_warning(score))
    return score


def enjoy(
    agent: Agent | AgentName,
    env: EnvSource | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    stochastic: bool = False,
    video: PathLike | None = None,
    on_episode: Callable[[Episode], object] | None = None,
    **options: Unpack[EnvOptions],
) -> list[Episode]:
    """Play an agent in a window, or record it to a video file.

    Args:
        agent: An `Agent`, a run or agent directory, a Hub address, or `"ALGO ENV"`.
        env: An environment id or factory to use instead of the recorded one. Required if training used a factory.
        episodes: The number of episodes. By default 3, or 1 with `video`.
        seed: The environment seed of the first episode. The others use consecutive seeds.
        stochastic: Whether to sample actions instead of acting deterministically.
        video: An .mp4 or .gif file to write instead of opening a window. It needs no display.
        on_episode: A function that is called with each finished `Episode`.
        **options: `imports`, `env_kwargs`, `wrappers` and `max_episode_steps`, as in `train`. Code and withheld
            arguments are never taken from a file, so they must be passed again.

    Returns:
        The finished episodes.
    """
    if episodes is not None and episodes < 1:
        raise ZooError(f"episodes must be at least 1, got {episodes}.")
    agent = _ensure_agent(agent, options)
    env_config = load_env_config(agent.config.environment, env, **options)
    seeds = range(seed, seed + (episodes or (1 if video else 3)))
    results = []
    episode_iterator = playback.play(agent, env_config, seeds, stochastic, Path(video) if video else None)
    with borrowed_process(seed), closing(episode_iterator):
        for episode in episode_iterator:
            results.append(episode)
            if on_episode:
                on_episode(episode)
    return results


def export(
    agent: Agent | AgentName,
    path: PathLike,
    format: str | None = None,
    *,
    opset: int | None = None,
    force: bool = False,
    imports: Sequence[str] = (),
) -> Path:
    """Write an agent's policy as a file that runs without zoo, after checking that it gives the same actions.

    Args:
        agent: An `Agent`, a run or agent directory, a Hub address, or `"ALGO ENV"`.
        path: The file to write.
        format: `"onnx"` or `"pt2"`. By default, the suffix of `path` if it is one of these, and else `"onnx"`.
        opset: The ONNX operator set, from 15 to 23. By default, 20.
        force: Whether to replace an existing file of another format.
        imports: Modules to import first, which register the agent's algorithm or encoder.

    Returns:
        `path`.
    """
    from zoo.interop.export import export_agent

    export_agent(_ensure_agent(agent, {"imports": imports}), Path(path), format, opset, force)
    return Path(path)


def push(
    agent: Agent | AgentName,
    repo: str,
    *,
    public: bool = False,
    dry_run: bool = False,
    force: bool = False,
    publish_kwargs: Sequence[str] = (),
    env: EnvSource | None = None,
    **options: Unpack[EnvOptions],
) -> "Upload":  # noqa: UP037  # inspect.signature would evaluate it.
    """Upload an agent, with its model card and a replay video, to the Hugging Face Hub in one commit.

    Args:
        agent: An `Agent`, a run or agent directory, a Hub address, or `"ALGO ENV"`.
        repo: The repository: `"user/name"`, or `"name"` for one of the token's owner.
        public: Whether a new repository is public. An existing one keeps its visibility.
        dry_run: Whether to only list the files, without any request to the Hub.
        force: Whether to replace contents other than a zoo agent for the same environment.
        publish_kwargs: Environment arguments to publish. A custom environment's text arguments are otherwise withheld.
        env: The environment id or factory for recording the replay. By default, the recorded environment.
        **options: `imports`, `env_kwargs`, `wrappers` and `max_episode_steps`, as in `train`. Code and withheld
            arguments are never taken from a file, so they must be passed again.

    Returns:
        The repository, the uploaded files and the published environment record.
    """
    from zoo.hub.push import push_agent

    agent, names = _ensure_agent(agent, options), to_list(publish_kwargs)
    return push_agent(agent, repo, env, options, public=public, dry_run=dry_run, force=force, publish_kwargs=names)


def pull(
    repo: str,
    out: PathLike | None = None,
    *,
    revision: str | None = None,
    force: bool = False,
    imports: Sequence[str] = (),
) -> Path:
    """Download an agent from the Hugging Face Hub, and copy it to a directory after checking that it loads.

    Args:
        repo: The repository: `"user/name"`, `"hf://user/name@revision"` or its URL.
        out: The output directory. By default, the repository's name in the working directory.
        revision: A branch, tag or commit. By default, the main branch.
        force: Whether to replace contents other than an unmodified earlier pull of this repository.
        imports: Modules to import first, which register the agent's algorithm or encoder.

    Returns:
        The output directory.
    """
    from zoo.hub.pull import pull_agent

    import_user_modules(imports)
    return pull_agent(repo, revision, None if out is None else Path(out), force)


def _ensure_agent(agent: Agent | AgentName, options: EnvOptions) -> Agent:
    return agent if isinstance(agent, Agent) else load(agent, imports=options.get("imports", ()))


def _make_callbacks(callbacks: Iterable[Callback], progress: bool) -> list[Callback]:
    user_callbacks: list[Callback] = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
    return [make_progress_callback(), *user_callbacks] if progress else user_callbacks
