from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import zoo
from support import run_to_completion, start_loop, train_tiny
from toy_envs import Constant, Counter, Noise
from zoo.data.batches import read_rollout, read_transitions
from zoo.data.device_frames import DeviceFrames


def make_counter_factory(*lengths):
    remaining = iter(lengths)
    return lambda: Counter(next(remaining))


def get_stored_indices(buffer):
    return buffer.index(np.arange(buffer.oldest_time, buffer.time)[:, None], np.arange(buffer.n_envs))


@pytest.mark.parametrize("capacity", [1000, 22])
@pytest.mark.parametrize("n_step", [1, 2, 4])
def test_n_step_transition_stops_at_reset_and_newest_step(n_step, capacity):
    with start_loop(
        "td3", make_counter_factory(3, 5), n_envs=2, steps=62, warmup_steps=100, buffer_size=capacity
    ) as loop:
        buffer = run_to_completion(loop).sampler.buffer
    for env_index, length in enumerate([3, 5]):
        batch = read_transitions(buffer, get_stored_indices(buffer)[:, env_index], gamma=0.5, n_step=n_step)
        for row, time in enumerate(range(buffer.oldest_time, buffer.time)):
            start = time % length
            span = min(n_step, length - start, buffer.time - time)
            assert (batch["obs"][row, 0], batch["next.obs"][row, 0]) == (start, start + span)
            assert batch["reward"][row] == sum(0.5**k * (start + k + 1) for k in range(span))
            assert batch["discount"][row] == (0 if start + span == length else 0.5**span)


@pytest.mark.parametrize(("capacity", "every"), [(1000, 1), (22, 1), (22, 3), (22, 40)])
def test_device_frames_give_the_same_batches(capacity, every):
    settings = {"n_envs": 2, "steps": 400, "warmup_steps": 500, "buffer_size": capacity, "frame_stack": 3}
    with start_loop("td3", partial(Noise, length=2), **settings) as loop:
        buffer = loop.sampler.buffer
        copy = DeviceFrames(buffer, torch.accelerator.current_accelerator(True) or torch.device("cpu"))
        while not loop.is_finished:
            loop.advance()
            if buffer.time % every == 0:
                copy.update_from_buffer()
                actual, expected = (
                    read_transitions(buffer, get_stored_indices(buffer).ravel(), 0.9, 2, t) for t in (copy.gather, None)
                )
                assert all(np.array_equal(actual[name].cpu(), expected[name]) for name in ("obs", "next.obs"))


def test_time_limit_ends_episode_without_termination():
    with start_loop("td3", Constant, steps=10, warmup_steps=100) as loop:
        buffer = run_to_completion(loop).sampler.buffer
    rollout = read_rollout(buffer, get_stored_indices(buffer))
    assert rollout["ended"].ravel().tolist() == ([False] * 4 + [True]) * 2
    assert not rollout["terminated"].any()


def test_stored_frame_stacks_match_acting():
    seen = []
    with start_loop("td3", partial(Counter, 4), steps=23, frame_stack=3, buffer_size=9, warmup_steps=100) as loop:
        while not loop.is_finished:
            raw = {"obs": torch.tensor(loop.envs.rows.arrays[0])}
            seen.append(loop.policy.observe(raw, loop.collector.policy_state)[0]["obs"].ravel().tolist())
            loop.advance()
    batch = read_transitions(loop.sampler.buffer, get_stored_indices(loop.sampler.buffer)[:, 0], gamma=1)
    assert seen[:5] == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 0]]
    assert batch["obs"][..., 0].tolist() == seen[-9:]
    assert batch["next.obs"][..., 0].tolist() == [[*stack[1:], stack[-1] + 1] for stack in seen[-9:]]


def test_each_update_draws_a_new_batch():
    batches = []
    with start_loop("td3", Noise, steps=51, updates_per_step=4) as loop:
        loop.scheduler.update = lambda raw: batches.append(raw["obs"].numpy().tobytes())
        run_to_completion(loop)
    assert len(set(batches)) == len(batches) == 4


def test_buffer_stores_each_image_once_as_uint8():
    env = partial(Noise, spaces.Box(0, 255, (36, 36, 4), np.uint8), length=100)
    with start_loop("td3", env, steps=2000, warmup_steps=2000, frame_stack=4) as loop:
        buffer = run_to_completion(loop).sampler.buffer
    arrays = [*buffer.frames.values(), *buffer.records.values(), buffer.reward, buffer.next_slot, buffer.age]
    assert sum(array.nbytes for array in arrays) < 1.05 * 2000 * 36 * 36 * 4


def test_buffer_capacity_is_bounded_by_steps_and_memory(tmp_path):
    env = partial(Noise, spaces.Box(0, 255, (500, 500, 3), np.uint8))
    with pytest.raises(zoo.ZooError, match=r"1,000,000,000 steps .* needs 698,508.7 GiB.*Lower buffer_size"):
        train_tiny("td3", env, steps=10**9, buffer_size=10**9)
    assert not list(tmp_path.iterdir())
    with start_loop("td3", Noise, steps=10, buffer_size=10**9) as loop:
        assert loop.sampler.buffer.rows == 10


def test_statistics_match_numpy():
    env = partial(Noise, spaces.Box(np.float32([1000, -1e-3, 5]), np.float32([1001, 1e-3, 5.0000001])))
    with start_loop("td3", env, steps=600, updates_per_step=0.01) as loop:
        run_to_completion(loop).statistics.update_from_buffer(loop.sampler.buffer)
    seen, normalizer = (
        loop.sampler.buffer.frames["obs"][:600].astype(float),
        loop.policy.preprocessor.normalizers["obs"],
    )
    assert normalizer.mean.numpy() == pytest.approx(seen.mean(0))
    assert normalizer.scale.numpy() == pytest.approx([*1 / seen.std(0)[:2], 1])
