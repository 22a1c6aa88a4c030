import sys
from contextlib import closing

import av
import gymnasium as gym
import numpy as np
import pytest

import zoo
from support import load_weights, make_plan, start_loop
from toy_envs import Noise
from zoo.storage.atari_migration import add_atari_kwargs
from zoo.storage.environment.restoring import make_env_config
from zoo.training.run_config import RunConfig


@pytest.fixture
def atari():
    pytest.importorskip("ale_py")


def test_standard_preprocessing(atari):
    env = make_env_config("ale/pong-v5").make()
    first, info = env.reset(seed=1)
    assert (first.shape, first.dtype) == ((84, 84), np.uint8)
    assert 1 <= info["episode_frame_number"] - 8 <= 30  # No-ops, then two steps of FIRE.
    assert env.step(0)[-1]["episode_frame_number"] == info["episode_frame_number"] + 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "dqn"])
def test_presets_stack_frames_and_clip_rewards(algorithm, atari):
    settings = RunConfig.from_arguments(algorithm, "ALE/Breakout-v5").merge_settings()
    assert (settings.frame_stack, settings.reward_clip) == (4, 1)


def test_misspelt_game_suggests_nearest_id(atari):
    with pytest.raises(zoo.ZooError, match="Did you mean 'ALE/Pong-v5'"):
        make_plan("ppo", "ALE/Pog-v5")


@pytest.mark.parametrize("module", ["ale_py", "cv2"])
def test_missing_extra_error(module, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, module, None)
    assert "ALE/Pong-v5 needs the atari extra" in cli("train ppo ALE/Pong-v5", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", "--set n_envs=2 --set rollout_steps=16"), ("dqn", "--set warmup_steps=48")]
)
def test_pong_trains_and_plays(algorithm, settings, atari, cli):
    cli(f"train {algorithm} ALE/Pong-v5 --steps 64 --set eval_every=0 --max-episode-steps 200 --out run {settings}")
    assert zoo.evaluate("run", episodes=1).mean_length <= 200 / 4
    assert zoo.load("run").act(np.zeros((84, 84), np.uint8)) in range(6)


def play_frames(env, seed):
    frames = [env.reset(seed=seed)[0]]
    return np.stack(frames + [env.step(action)[0] for action in [2, 3, 0, 3, 2] * 8])


@pytest.mark.parametrize(("env_id", "repeat_probability"), [("PongNoFrameskip-v4", 0), ("pong-v0", 0.25)])
def test_legacy_id_gets_standard_preprocessing_and_presets(env_id, repeat_probability, atari):
    plan = make_plan("ppo", env_id, n_envs=1)
    env = plan.env_config.make()
    frame, info = env.reset(seed=1)
    assert (frame.shape, plan.settings.frame_stack, plan.env_config.name.lower()) == ((84, 84), 4, env_id.lower())
    assert env.step(0)[-1]["episode_frame_number"] == info["episode_frame_number"] + 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == repeat_probability


def test_custom_env_keeps_legacy_id(monkeypatch):
    monkeypatch.setitem(gym.registry, "Tennis-v0", gym.envs.registration.EnvSpec("Tennis-v0", Noise))
    plan = make_plan("ppo", "Tennis-v0")
    assert isinstance(plan.env_config.make().unwrapped, Noise) and plan.settings.frame_stack == 1


def test_breakout_terminates_without_fire_action(atari):
    env = make_env_config("ALE/Breakout-v5").make()
    env.reset(seed=0)
    assert any(env.step(0)[2] for _ in range(300))


def test_seeded_reset_does_not_reload_rom(atari, monkeypatch):
    first, second = (make_env_config("ALE/Breakout-v5").make() for _ in range(2))
    monkeypatch.setattr("ale_py.env.AtariEnv.load_game", lambda self: pytest.fail("The ROM was loaded again."))
    expected = play_frames(first, 1)
    play_frames(second, 2)
    assert np.array_equal(play_frames(second, 1), expected)
    # Without the wrappers' no-ops, only sticky actions depend on the seed.
    assert not np.array_equal(play_frames(first.unwrapped, 1), play_frames(first.unwrapped, 2))


@pytest.mark.parametrize("env_id", ["ALE/Breakout-v5", "BreakoutNoFrameskip-v4", "Breakout-v0"])
def test_format_1_record_keeps_protocol(env_id, atari):
    document = {"environment": {"id": env_id, "kwargs": {}, "imports": ["ale_py"]}}
    add_atari_kwargs(document)
    actual = make_env_config(env_id, env_kwargs=document["environment"]["kwargs"]).make()
    is_legacy = not env_id.startswith("ALE/")
    expected = gym.make(env_id) if is_legacy else gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
    assert np.array_equal(play_frames(actual, 3), play_frames(expected, 3))


@pytest.mark.parametrize(
    ("env_id", "imports"), [("Tennis-v0", ["my_envs"]), ("HalfCheetah-v4", ["ale_py"]), (None, [])]
)
def test_format_1_record_of_other_env_is_unchanged(env_id, imports):
    record = {"id": env_id, "kwargs": {}, "imports": imports}
    add_atari_kwargs({"setup": {"environment": record}})
    assert record["kwargs"] == {}


@pytest.mark.slow
def test_video_frame_rate_and_clean_exit(atari, cli, spawn):
    cli("train dqn ALE/Pong-v5 --steps 8 --set eval_every=0 --max-episode-steps 200 --engine eager --out run")
    process = spawn("enjoy run --video play.mp4")
    _, stderr = process.communicate()
    assert process.returncode == 0 and "nanobind" not in stderr
    with av.open("play.mp4") as video:
        assert video.streams.video[0].average_rate == 60 / 4


def make_vector_game(env_id, num_envs, **kwargs):
    spec = make_env_config(env_id).spec
    creator = gym.envs.registration.load_env_creator(spec.vector_entry_point)
    return closing(creator(num_envs=num_envs, **spec.kwargs | kwargs))


@pytest.mark.parametrize(
    "env_id", ["BreakoutNoFrameskip-v4", pytest.param("MsPacmanNoFrameskip-v4", marks=pytest.mark.slow)]
)
def test_vector_game_matches_single_env(env_id, atari, monkeypatch):
    # No-ops and sticky actions come from different RNGs in the two, so both are off.
    for module in ("game", "vector"):
        monkeypatch.setattr(f"zoo_atari.{module}.MAX_NOOP_FRAMES", 0)
    single = make_env_config(env_id, env_kwargs={"reload_rom": True}).make()
    with make_vector_game(env_id, 2) as vector:
        assert vector.single_observation_space == single.observation_space
        assert vector.single_action_space == single.action_space
        assert np.array_equal(vector.reset(seed=0)[0][1], single.reset(seed=0)[0])
        vector.action_space.seed(0)
        has_ended = False
        while not has_ended:
            actions = vector.action_space.sample()
            frames, rewards, terminated, truncated, info = vector.step(actions)
            frame, reward, has_ended, _, _ = single.step(actions[1])
            assert np.array_equal((info["final_obs"] if has_ended else frames)[1], frame)
            assert (rewards[1], terminated[1], truncated[1]) == (reward, has_ended, False)
        assert np.array_equal(frames[1], single.reset()[0])


def play_vector_game(vector, step_count):
    steps = [vector.step(np.full(vector.num_envs, 2 + index % 2)) for index in range(step_count)]
    return np.stack([step[0] for step in steps]), np.stack([step[3] for step in steps])


@pytest.mark.slow
def test_vector_game_seed_and_state_fix_episodes(atari, monkeypatch):
    monkeypatch.setattr("zoo_atari.vector.MIN_STEPS_PER_SEED", 70)
    with (
        make_vector_game("ALE/Pong-v5", 2, max_num_frames_per_episode=200) as first,
        make_vector_game("ALE/Pong-v5", 2, max_num_frames_per_episode=200) as second,
    ):
        first.reset(seed=1), second.reset(seed=1)
        frames, truncated = play_vector_game(first, 170)
        assert np.array_equal(play_vector_game(second, 60)[0], frames[:60])
        assert not np.array_equal(frames[:, 0], frames[:, 1])
        assert truncated[:, 0].nonzero()[0].tolist() == [47, 95, 143]  # FIRE takes 2 of an episode's 50 steps.

        state = first.save_state()
        assert len(state["actions.0"]) < 100
        second.load_state(state)
        assert np.array_equal(play_vector_game(second, 90)[0], play_vector_game(first, 90)[0])
        with pytest.raises(ValueError, match="actions must be in"):
            first.step(np.array([0, 6]))


@pytest.mark.slow
def test_batched_run_resumes_exactly(atari):
    options = {"steps": 96, "n_envs": 2, "rollout_steps": 16, "batch_size": 16, "epochs": 1, "eval_every": 0}
    options |= {"learning_rate": 1e-4, "engine": "eager", "env_kwargs": {"max_num_frames_per_episode": 100}}
    expected = zoo.train("ppo", "ALE/Pong-v5", out="unbroken", progress=False, **options)
    zoo.train("ppo", "ALE/Pong-v5", out="resumed", progress=False, **options | {"steps": 64})
    actual = zoo.resume("resumed", steps=96, progress=False)
    np.testing.assert_equal(load_weights(actual), load_weights(expected))


@pytest.mark.slow
@pytest.mark.parametrize(("options", "is_batched"), [({}, True), ({"env_kwargs": {"obs_type": "ram"}}, False)])
def test_batched_env_is_used_unless_an_argument_is_unsupported(options, is_batched, atari):
    with start_loop("ppo", "ALE/Pong-v5", n_envs=2, **options) as loop:
        assert loop.envs.is_batched == is_batched
