from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import zoo
from cue_envs import Cue
from fake_ray import use_fake_ray
from support import StopAt, have_same_weights, run_to_completion, start_loop, train_tiny
from toy_envs import UNIT, Noise
from zoo.nn import ImageEncoder, Task
from zoo_ddpg.encoders import GridEncoder

QUICK_PPO = {"steps": 1024, "n_envs": 8, "rollout_steps": 16, "batch_size": 64, "epochs": 4, "gamma": 0.5}
QUICK_PPO |= {"learning_rate": 3e-3, "eval_every": 1024, "eval_episodes": 1, "final_episodes": 5}


def make_board_task(space, first, second):
    """The cue is which of two cells in the last row holds `second`."""

    def encode(cue, rng):
        reporter = np.full(space.shape, first)
        reporter[-1, -1 - cue] = second
        return reporter

    return partial(Cue, space, encode)


def make_timestamp_task(dtype=np.float64, **options):
    space = spaces.Box(0, 2e9, (1,), dtype)
    return partial(Cue, space, lambda cue, rng: [1_700_000_000 + 10 * cue], **options)


def get_normalizer_scale(encode, space):
    with start_loop("td3", partial(Cue, space, encode, is_continuous=True), steps=1000, warmup_steps=1001) as loop:
        run_to_completion(loop).statistics.update_from_buffer(loop.sampler.buffer)
        return loop.policy.preprocessor.normalizers["obs"].scale.numpy()


def assert_every_pixel_is_read(network, shape):
    """With positive weights no ReLU is off, so a pixel's gradient is positive exactly where a kernel covers it."""
    image = torch.ones(1, *shape, requires_grad=True)
    output = image
    for layer in (layer for layer in network.modules() if isinstance(layer, nn.Conv2d)):
        output = nn.functional.conv2d(output, torch.ones(1, 1, *layer.kernel_size), None, layer.stride, layer.padding)
    assert torch.autograd.grad(output.sum(), image)[0].all(), shape


def test_every_pixel_reaches_the_default_encoder_at_every_size():
    sides = np.arange(16, 131)
    for shape in [*zip(sides, sides), *zip(sides, np.random.default_rng(0).permutation(sides))]:  # noqa: B905
        with torch.device("meta"):
            encoder = Task(spaces.Box(0, 255, shape, np.uint8), UNIT).encoder()
        assert_every_pixel_is_read(encoder, (1, *shape))


def test_every_row_reaches_the_grid_encoder():
    for height in range(1, 40):
        assert_every_pixel_is_read(GridEncoder(spaces.Box(0, 1, (1, height, 3))), (1, height, 3))


def test_atari_frames_need_no_padding():
    assert {layer.padding for layer in ImageEncoder((4, 84, 84)) if isinstance(layer, nn.Conv2d)} == {(0, 0)}


@pytest.mark.parametrize(
    "env",
    [
        make_board_task(spaces.Box(0, 1, (19, 19), np.uint8), 0, 1),
        make_board_task(spaces.Box(0, 255, (20, 20), np.uint8), 0, 2),
        make_board_task(spaces.Box(-1e10, 1e10, (16, 16, 1)), 5, 6),
    ],
    ids=["last row", "codes in 0-255", "placeholder bounds"],
)
@pytest.mark.slow
def test_ppo_learns_a_cue_in_an_image(env):
    run = train_tiny("ppo", env, **QUICK_PPO | {"learning_rate": 1e-3})
    assert run.score.mean_return == zoo.evaluate(run.path, env, episodes=5).mean_return == 20


def test_image_scaler_follows_each_loose_channel_and_keeps_tight_bounds():
    def encode(cue, rng):
        return np.broadcast_to([2 * cue, 30 + 200 * cue, 9], (16, 16, 3))

    env = partial(Cue, spaces.Box(0, 255, (16, 16, 3), np.uint8), encode)
    with start_loop("dqn", env, steps=60, frame_stack=2) as loop:
        scaler = run_to_completion(loop).policy.preprocessor.image_scalers["obs"]
    pixels = torch.tensor([2.0, 230, 9, 1, 30, 9]).reshape(1, 6, 1, 1)
    assert scaler.scale_pixels(pixels).ravel() == pytest.approx([1, 230 / 255, 9 / 255, 0.5, 30 / 255, 9 / 255])
    assert loop.learner.target.network.encoder._image_scalers["obs"] is scaler


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_ppo_learns_small_differences_in_large_observations(dtype):
    assert train_tiny("ppo", make_timestamp_task(dtype), frame_stack=2, **QUICK_PPO).score.mean_return == 20


def test_export_keeps_small_differences_in_float64_observations():
    run = train_tiny("ppo", make_timestamp_task(), **QUICK_PPO)
    session = onnxruntime.InferenceSession(zoo.export(run.path, "agent.onnx"))
    assert session.run(None, {"obs": np.array([[1.7e9], [1.7e9 + 10]])})[0].tolist() == [0, 1]


def test_float64_observations_are_stored_as_float32_and_resume_exactly():
    env = make_timestamp_task()
    with start_loop("dqn", env, steps=40) as loop:
        frames = run_to_completion(loop).sampler.buffer.frames["obs"]
    assert frames.dtype == np.float32 and np.ptp(frames) == 10
    stopped = train_tiny("dqn", env, steps=100, log_every=10, callbacks=[StopAt(70)])
    assert have_same_weights(zoo.resume(stopped.path, env=env, progress=False), train_tiny("dqn", env, steps=100))


def test_ray_actors_share_the_origin_of_float64_observations():
    with use_fake_ray():
        run = train_tiny("sac-dist", make_timestamp_task(), ray="local", chunk_steps=10, updates_per_step=0.1)
    assert zoo.load(run.path).policy.preprocessor.normalizers["obs"].scale.item() == pytest.approx(1 / 5, rel=0.2)


@pytest.mark.parametrize(("inactive", "active"), [(0, 1), (-1, 1), (1, 0), (0, 1e6)])
def test_one_hot_features_are_not_amplified(inactive, active):
    def encode(cue, rng):
        return np.where(np.arange(50) == rng.integers(50), active, inactive)

    scale = get_normalizer_scale(encode, spaces.Box(-np.inf, np.inf, (50,)))
    assert scale * abs(active - inactive) == pytest.approx(1, abs=0.05)


def test_numerical_noise_is_not_amplified_but_small_units_are():
    unbounded = spaces.Box(-np.inf, np.inf, (3,))
    stds = np.array([1, 1e-6, 1e-8])
    assert get_normalizer_scale(lambda cue, rng: stds * rng.normal(size=3), unbounded) * stds == pytest.approx(
        [1, 1, 0], abs=0.1
    )
    tiny = get_normalizer_scale(lambda cue, rng: 1e-12 * rng.normal(size=3), unbounded)
    assert tiny * 1e-12 == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("is_action", [False, True])
def test_huge_discrete_space_is_refused_with_its_one_hot_size(is_action):
    huge = spaces.Discrete(3**20)
    env = partial(Noise, UNIT, huge) if is_action else partial(Noise, huge, spaces.Discrete(2))
    with pytest.raises(zoo.ZooError, match=r"Discrete\(3486784401\).*one-hot of 3,486,784,401.*MultiDiscrete"):
        train_tiny("dqn", env)


def test_informative_features_in_tiny_units_are_scaled_beside_large_ones():
    def encode(cue, rng):
        return [rng.normal(), 1e-9 * cue, 1e-9 * (5 + rng.normal())]

    scale = get_normalizer_scale(encode, spaces.Box(-np.inf, np.inf, (3,)))
    assert scale[1:] * 1e-9 == pytest.approx([2, 1], rel=0.15)
