"""Windows of replay, and the segments that carry steps to a learner."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sac_dist_support import open_window_loop
from support import make_plan, make_tiny_settings, run_to_completion
from toy_envs import Counter, Noise
from zoo.data.samplers.windows import REPEATED, read_windows
from zoo.distributed.roles import LearnerRole, RolloutWorkerRole
from zoo.nn import Gru, compute_vtrace_correction

HYBRID = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])])


@pytest.mark.parametrize("buffer_size", [1000, 14])
def test_window_stays_within_episode_and_buffer(buffer_size):
    lengths = iter([3, 5])
    settings = {"n_envs": 2, "steps": 46, "buffer_size": buffer_size}
    with open_window_loop(lambda: Counter(next(lengths)), **settings) as loop:
        buffer = run_to_completion(loop).sampler.buffer
    steps = np.arange(buffer.oldest_time * 2, 46)
    window = read_windows(buffer, steps, burn_in=2, n_step=3)
    for row, (time, env_index) in enumerate(divmod(step, 2) for step in steps):
        length = (3, 5)[env_index]
        count = time % length
        before, after = min(2, count, time - buffer.oldest_time), min(3, length - count, 23 - time)
        assert window["valid"][:, row].tolist() == [-before <= offset < after for offset in range(-2, 3)]
        assert window["obs"][:, row, 0].tolist() == (count + np.clip(np.arange(-2, 4), -before, after)).tolist()
        assert window["terminated"][-1, row] == (count + after == length)


@pytest.mark.parametrize("burn_in", [0, 3])
def test_window_reproduces_recurrent_states_of_acting(burn_in):
    """Warm-up, an episode's first steps and the previous action all take part."""
    settings = {"recurrent": True, "burn_in": burn_in, "state_size": 8, "n_step": 2, "steps": 40, "frame_stack": 2}
    settings |= {"warmup_steps": 20, "learning_rate": 0, "normalize_observations": False}
    with open_window_loop(partial(Noise, action_space=HYBRID), **settings) as loop:
        sampler = run_to_completion(loop).sampler
        window = sampler.make_batch(sampler.to_tensors(read_windows(sampler.buffer, np.arange(38), burn_in, 2)))
        hidden = loop.learner.actor.perception.compute_states(window, burn_in, 2)[..., -8:].detach().numpy()
    recorded = sampler.buffer.records["extra.memory"][:, :8]
    goes_on = np.arange(39) % 7 != 6
    assert not recorded[:40:7].any()
    np.testing.assert_allclose(hidden[0, goes_on[:-1]], recorded[1:39][goes_on[:-1]], atol=1e-6)
    twice = goes_on[:-1] & goes_on[1:]
    np.testing.assert_allclose(hidden[1, twice], recorded[2:40][twice], atol=1e-6)


def test_gradients_cross_burn_in_but_not_padding():
    with open_window_loop(Noise, recurrent=True, burn_in=3, steps=10) as loop:
        sampler = run_to_completion(loop).sampler
        window = sampler.make_batch(sampler.to_tensors(read_windows(sampler.buffer, np.array([9]), 3, 1)))
        window.obs["obs"].requires_grad_()
        loop.learner.actor.perception.compute_states(window, 3, 1).sum().backward()
    assert (window.obs["obs"].grad.flatten() != 0).tolist() == [False, True, True, True, False]


def test_segments_preserve_windows():
    settings = {"recurrent": True, "burn_in": 2, "frame_stack": 3, "chunk_steps": 100, "warmup_steps": 1000}
    plan = make_plan("sac-dist", partial(Noise, length=9), **make_tiny_settings("sac-dist", **settings))
    task = plan.make_task(Noise().observation_space, Noise().action_space)
    actor = RolloutWorkerRole(plan, task, noise=0.0)
    learner = LearnerRole(plan, task, actor.learner_state.create_snapshot())
    learner.learn([actor.collect(rows, None) for rows in (1, 5, 3, 7, 2, 12)])
    fresh = np.flatnonzero(~learner.sampler.buffer.records[REPEATED][: learner.sampler.buffer.time])
    actual, expected = (
        read_windows(learner.sampler.buffer, fresh, 2, 1),
        read_windows(actor.buffer, np.arange(30), 2, 1),
    )
    assert learner.sampler.buffer.time > 30
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name)
    sampled = np.concatenate([learner.sampler.sample()["obs"][2] for _ in range(40)])
    np.testing.assert_array_equal(np.unique(sampled, axis=0), np.unique(expected["obs"][2], axis=0))


def test_window_sampler_without_replay_shuffles_each_step_once():
    seen = []
    with open_window_loop(partial(Counter, 1000), replay=False, n_step=3, steps=131) as loop:
        loop.scheduler.update = lambda raw: seen.append(raw)
        run_to_completion(loop)
    firsts = torch.cat([raw["obs"][0, :, 0] for raw in seen]).tolist()
    assert firsts != sorted(firsts) == list(range(128))
    assert all(raw["valid"].all() for raw in seen)


def test_gru_matches_torch():
    actual, expected = Gru(3, 4), torch.nn.GRUCell(3, 4)
    expected.weight_ih, expected.bias_ih, expected.weight_hh, expected.bias_hh = actual.parameters()
    x, state = torch.randn(5, 3), torch.randn(5, 4)
    torch.testing.assert_close(actual(x, state), expected(x, state))


def test_vtrace_correction_matches_manual_sum():
    errors, ratio = torch.tensor([1.0, 10.0, 100.0]), torch.tensor([3.0, 0.5, 4.0])
    expected = 0.5 * 2 * 1 + 0.5**2 * 1 * 0.5 * 10 + 0.5**3 * (1 * 0.5) * 2 * 100
    assert compute_vtrace_correction(errors, ratio, 0.5, rho_cap=2, c_cap=1).item() == expected
