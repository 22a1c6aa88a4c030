import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import zoo
from cue_envs import Cue
from support import StopAt, have_same_weights, make_plan, run_to_completion, start_loop, train_tiny
from zoo.hub.locate import BUNDLED_DIRECTORY
from zoo.storage.agent_config import AgentConfig

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


def copy_weights(module):
    return torch.cat([parameter.detach().ravel() for parameter in module.parameters()])


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [("td3", 4000), ("ppo", 5000), *(pytest.param(name, None, marks=pytest.mark.slow) for name in ("sac", "ddpg"))],
)
def test_fine_tuning_keeps_a_bundled_agents_score(algorithm, steps):
    """The last checkpoint is scored, since `agent/` would fall back to the best policy."""
    agent = BUNDLED_DIRECTORY / f"{algorithm}-Pendulum-v1"
    run = zoo.train(algorithm, "Pendulum-v1", start_from=agent, steps=steps, eval_every=0, progress=False)
    before, after = (zoo.evaluate(path, episodes=50) for path in (agent, run.path / f"checkpoints/{run.step}"))
    assert after.mean_return >= 1.1 * before.mean_return


@pytest.mark.slow
def test_fine_tuning_improves_a_half_trained_agent():
    half = zoo.train("td3", "Pendulum-v1", steps=4500, seed=1, progress=False)
    tuned = zoo.train("td3", "Pendulum-v1", start_from=half.path, progress=False)
    assert half.score.mean_return < -400 and tuned.score.mean_return > -200


@pytest.mark.parametrize("algorithm", ["td3", "sac", "ppo", "a2c"])
def test_actor_is_held_while_the_critics_fit(algorithm):
    env = partial(Cue, is_continuous=True)
    agent = train_tiny(algorithm, env, steps=64).path
    settings = {"start_from": agent, "steps": 200, "actor_warmup_updates": 4, "actor_ramp_updates": 1}
    with start_loop(algorithm, env, **settings) as loop:
        actor, learner = copy_weights(loop.learner.actor), copy_weights(loop.learner)
        while loop.learner.update_counter.updates < 4:
            loop.advance()
        assert copy_weights(loop.learner.actor).equal(actor) and not copy_weights(loop.learner).equal(learner)
        assert copy_weights(loop.policy.actor).equal(actor)
        while loop.learner.update_counter.updates < 6:
            loop.advance()
        assert not copy_weights(loop.learner.actor).equal(actor)


@pytest.mark.parametrize("source", ["agent", "checkpoints/100"])
def test_critics_temperature_and_reward_statistics_are_restored(source):
    env = partial(Cue, reward=50, is_continuous=True)
    run = train_tiny("sac", env, steps=100)
    shutil.copytree(run.path / source, "alone")
    state = load_file(run.path / "checkpoints/100/state.safetensors")
    with start_loop("sac", env, start_from="alone", seed=1) as loop:
        for name in ("critics.mlp.weight0", "log_temperature"):
            assert np.array_equal(loop.learner.state_dict()[name], state[f"runner.learner.{name}"])
        assert copy_weights(loop.learner.target_critics).equal(copy_weights(loop.learner.critics))
        assert loop.statistics.get_arrays()["reward.mean"] == state["runner.statistics.reward.mean"] > 10
        assert loop.statistics.get_arrays()["reward.max_magnitude"] == 50


@pytest.mark.parametrize("algorithm", ["sac", "td3", "dqn"])
def test_averaged_actor_is_saved_and_starts_the_trained_actor(algorithm):
    env = partial(Cue, is_continuous=algorithm != "dqn")
    run = train_tiny(algorithm, env, steps=100, learning_rate=0.01)
    state, saved = load_file(run.path / "checkpoints/100/state.safetensors"), zoo.load(run.path).policy.actor
    assert not np.array_equal(saved.mlp.weight0, state["runner.learner.actor.mlp.weight0"])
    with start_loop(algorithm, env, start_from=run.path, seed=1) as loop:
        assert copy_weights(loop.learner.actor).equal(copy_weights(saved))
        assert copy_weights(loop.policy.actor).equal(copy_weights(saved))


@pytest.mark.parametrize(("stored_warmup", "expected_warmup"), [(15_000, 1000), (7000, 7000)])
def test_derived_settings_follow_the_new_runs_length(stored_warmup, expected_warmup):
    env = partial(Cue, is_continuous=True)
    path = train_tiny("sac", env, steps=60).path / "agent"
    config = AgentConfig.from_directory(path)
    long_run = {"steps": 200_000, "warmup_steps": stored_warmup, "updates_per_step": 0.25}
    config.model_copy(update={"settings": config.settings | long_run}).write(path / "config.json")
    settings = make_plan("sac", env, start_from=path, steps=10_000).settings
    assert (settings.warmup_steps, settings.updates_per_step) == (expected_warmup, 1)


def test_critics_of_a_format_1_run_come_from_its_checkpoint():
    state = load_file(FORMAT_1 / "td3/checkpoints/100/state.safetensors")
    with start_loop("td3", "Pendulum-v1", start_from=FORMAT_1 / "td3", hidden=[8], seed=1) as loop:
        assert np.array_equal(loop.learner.critics.mlp.weight0.detach(), state["runner.learner.critics.mlp.weight0"])


def test_inherited_reward_statistics_are_dropped_when_the_units_change():
    agent = train_tiny("dqn", partial(Cue, reward=1e6), steps=100, normalize_rewards=False).path
    with start_loop("dqn", Cue, start_from=agent, steps=60) as loop:
        assert run_to_completion(loop).statistics.reward_factor == 1


def test_non_finite_critic_file_is_refused():
    agent = train_tiny("td3", "Pendulum-v1", steps=60).path / "agent"
    save_file({"learner.critics.mlp.weight0": np.float32([np.nan])}, agent / "critic.safetensors")
    with pytest.raises(zoo.ZooError, match=r"critic\.safetensors is not finite"):
        train_tiny("td3", "Pendulum-v1", start_from=agent)


def test_fine_tuning_resumes_exactly():
    options = {"start_from": train_tiny("td3", "Pendulum-v1", steps=60).path, "log_every": 10, "steps": 120}
    stopped = train_tiny("td3", "Pendulum-v1", callbacks=[StopAt(80)], **options)
    assert have_same_weights(zoo.resume(stopped.path, progress=False), train_tiny("td3", "Pendulum-v1", **options))


def test_fine_tuning_adapts_to_a_reversed_task():
    settings = {"steps": 1500, "warmup_steps": 100, "updates_per_step": 0.25, "eval_every": 1500, "eval_episodes": 2}
    agent = train_tiny("dqn", Cue, learning_rate=1e-2, gamma=0.5, **settings)
    tuned = train_tiny("dqn", partial(Cue, reward=-1), start_from=agent.path, **settings)
    assert (agent.score.mean_return, tuned.score.mean_return) == (20, 0)


def test_agent_from_step_0_of_a_fine_tuning_counts_its_inherited_steps():
    bundled = BUNDLED_DIRECTORY / "td3-Pendulum-v1"
    settings = {"steps": 32, "eval_every": 1000, "eval_episodes": 1, "final_episodes": 1, "progress": False}
    best = zoo.train("td3", "Pendulum-v1", start_from=bundled, **settings).path / "best"
    assert (zoo.load(best).config.steps_trained, zoo.load(best).config.total_steps) == (0, 12_800)
    expected, actual = (make_plan("td3", "Pendulum-v1", start_from=path).settings for path in (bundled, best))
    assert actual == expected and actual.actor_ramp_updates == 810


def test_config_of_a_fine_tuned_run_does_not_hold_a_new_actor():
    tuned = train_tiny("td3", "Pendulum-v1", start_from=train_tiny("td3", "Pendulum-v1").path)
    settings = zoo.train("td3", "Pendulum-v1", config=tuned.path / "config.yaml", progress=False).settings
    assert tuned.settings.actor_ramp_updates and not (settings.actor_ramp_updates or settings.actor_warmup_updates)
