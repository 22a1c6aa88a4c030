"""Tests that need a CUDA GPU."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch.utils._python_dispatch import TorchDispatchMode

import zoo
from batched_envs import BatchedWalk, make_batched
from support import StopAt, have_same_weights, load_weights, start_loop, train_tiny
from toy_envs import Noise
from zoo.data.device_frames import DeviceFrames
from zoo.training import auto_settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class ReplayableEnv(Noise):
    metadata = {"zoo_replay": True}  # noqa: RUF012


IMAGE = spaces.Box(0, 255, (84, 84), np.uint8)
FLOAT64 = spaces.Box(-1, 1, (2,), np.float64)
MIXED = spaces.Dict(place=spaces.Discrete(9), speed=spaces.Box(-1, 1, (2,)), keys=spaces.MultiBinary(3))
WALK, BATCHED = partial(BatchedWalk, device="cuda"), {"n_envs": 2, "rollout_steps": 16}
RUNS = {
    **{name: (name, "Pendulum-v1", {}) for name in ("td3", "ddpg", "sac", "sac-v", "ppo")},
    **{name: (name, "CartPole-v1", {}) for name in ("dqn", "a2c", "reinforce")},
    "recurrent": ("sac-dist", "PendulumNoVelocity-v1", {}),
    "masks": ("ppo", "Taxi-v4", {"action_mask": True}),
    "full replay": ("dqn", "FrozenLake-v1", {"buffer_size": 64, "embedding": 4}),
    "mixed": ("sac", partial(ReplayableEnv, MIXED), {"frame_stack": 2}),
    "float64": ("td3", partial(ReplayableEnv, FLOAT64, FLOAT64), {}),
    "replayed images": ("dqn", partial(ReplayableEnv, IMAGE, spaces.Discrete(3)), {"frame_stack": 4}),
    "images": ("ppo", partial(ReplayableEnv, IMAGE, spaces.MultiDiscrete([2, 3])), {}),
    **{f"tensors {mode.value}": ("ppo", partial(WALK, mode=mode), BATCHED) for mode in AutoresetMode},
    "replayed tensors": (
        "sac",
        partial(WALK, mode=AutoresetMode.NEXT_STEP),
        {"n_envs": 2, "n_step": 2, "frame_stack": 2},
    ),
    "tensors to host": ("reinforce", WALK, BATCHED),
}
parametrize_runs = pytest.mark.parametrize("name", RUNS)


def train(name, engine, **options):
    algorithm, env, settings = RUNS[name]
    return train_tiny(algorithm, env, device="cuda", engine=engine, **settings, **options)


@parametrize_runs
def test_cuda_graph_matches_eager(name, caplog):
    captured, eager = train(name, "compiled"), train(name, "eager")
    assert zoo.load(captured.path).config.settings["engine"] == "compiled" and "unfused" not in caplog.text
    for tensor, expected in load_weights(eager).items():
        np.testing.assert_allclose(load_weights(captured)[tensor], expected, atol=1e-5)


@parametrize_runs
@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_resume_is_exact(name, engine):
    stopped = train(name, engine, log_every=20, callbacks=[StopAt(110)])
    assert stopped.step < 200
    env = RUNS[name][1]
    resumed = zoo.resume(stopped.path, env=None if isinstance(env, str) else env, progress=False)
    assert have_same_weights(resumed, train(name, engine))


def test_device_without_float64_never_receives_one(monkeypatch):
    """CUDA simulates MPS, which has no float64."""

    class RejectFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert not (isinstance(result, torch.Tensor) and result.is_cuda and result.dtype == torch.float64), func
            return result

    monkeypatch.setattr("zoo.nn.policy.FLOAT32_ONLY_DEVICES", {"cuda"})
    with RejectFloat64():
        assert train("float64", "eager", eval_every=100, eval_episodes=1, final_episodes=1).score.episodes == 1


def test_fine_tuning_cuda_graph_matches_eager():
    agent = train("sac", "eager").path
    captured, eager = (
        train("sac", engine, start_from=agent, actor_ramp_updates=50) for engine in ("compiled", "eager")
    )
    assert zoo.load(captured.path).config.settings["engine"] == "compiled" and not have_same_weights(eager, agent)
    for tensor, expected in load_weights(eager).items():
        np.testing.assert_allclose(load_weights(captured)[tensor], expected, atol=1e-5)


def test_auto_device_suggests_the_gpu(monkeypatch, caplog):
    monkeypatch.setattr(auto_settings, "MIN_TOTAL_WORK_FOR_GPU", 0)
    assert train_tiny("sac", "Pendulum-v1", hidden=[1024, 1024], steps=60).settings.device == "cpu"
    assert "device='cuda'" in caplog.text


def test_replay_fallback_to_host_memory_gives_same_weights(monkeypatch):
    expected_run, update_from_buffer = train("replayed images", "compiled"), DeviceFrames.update_from_buffer

    def exhaust_memory(frames):
        if frames._time > 100:
            torch.empty(2**50, device="cuda")
        update_from_buffer(frames)

    monkeypatch.setattr(DeviceFrames, "update_from_buffer", exhaust_memory)
    assert have_same_weights(train("replayed images", "compiled"), expected_run)


@pytest.mark.parametrize("name", ["td3", "recurrent", "masks"])
def test_evaluation_preserves_weights_and_cpu_score_matches(name):
    run = train(name, "compiled", eval_every=100, eval_episodes=1, final_episodes=2)
    assert have_same_weights(run, train(name, "compiled"))
    assert zoo.evaluate(run.path, episodes=2).mean_return == pytest.approx(run.score.mean_return, rel=1e-2)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("algorithm", ["a2c", "sac"])
def test_steps_of_tensors_never_synchronize(algorithm, mode, monkeypatch):
    settings = {"rollout_steps": 2} if algorithm == "a2c" else {"warmup_steps": 8}
    with start_loop(algorithm, WALK(mode=mode), n_envs=4, engine="compiled", steps=400, **settings) as loop:
        loop.advance()
        modes, step = iter(["error"] * 15 + ["default"]), loop.envs.step
        monkeypatch.setattr(
            loop.envs, "step", lambda actions: torch.cuda.set_sync_debug_mode(next(modes)) or step(actions)
        )
        try:
            loop.advance()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loop.sampler.buffer.reward.is_cuda and loop.sampler.buffer.time == 32 and loop.engine_name == "compiled"


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_tensors_of_any_space_train_and_evaluate(device):
    space = spaces.Dict(image=spaces.Box(0, 255, (16, 16, 3), np.uint8), height=FLOAT64, **MIXED.spaces)
    env = partial(make_batched, [partial(Noise, space)] * 2, AutoresetMode.SAME_STEP, "cuda")
    run = train_tiny("ppo", env, device=device, eval_every=100, eval_episodes=2, **BATCHED)
    assert run.settings.device == ("cpu" if device == "auto" else "cuda") and run.score.mean_length == 7
