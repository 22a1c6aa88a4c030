"""Resuming after the run's config.yaml has been edited."""

import re
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

import zoo
from support import StopAt, run_to_completion, start_loop, train_tiny
from toy_envs import Noise
from zoo.data.batches import read_transitions
from zoo.data.buffer import Buffer


def edit_setting(run, name, value):
    path = run.path / "config.yaml"
    path.write_text(re.sub(rf"(?m)^{name}: .*$", f"{name}: {value}", path.read_text()))


def read_newest_steps(buffer, row_count):
    index = buffer.index(np.arange(buffer.time - row_count, buffer.time)[:, None], np.arange(buffer.n_envs))
    return read_transitions(buffer, index.ravel(), gamma=0.9, n_step=2)


@pytest.mark.parametrize("steps", [30, 46, 48, 200])
@pytest.mark.parametrize("rows", [7, 20, 21, 33, 500])
def test_restored_buffer_of_another_size_keeps_the_newest_steps(steps, rows):
    settings = {"n_envs": 2, "steps": 200, "warmup_steps": 500, "buffer_size": 40, "frame_stack": 3}
    with start_loop("td3", partial(Noise, length=4), **settings) as loop:
        while loop.step < steps:
            loop.advance()
    saved, restored, restored_again = (
        loop.sampler.buffer,
        *(Buffer(loop.policy.task.leaves, 2, rows, 3) for _ in range(2)),
    )
    restored.load_state_dict(saved.state_dict())
    restored_again.load_state_dict(restored.state_dict())
    row_count = min(steps // 2, 20, rows)
    for buffer in (restored, restored_again):
        loop.sampler.buffer = buffer
        assert len(buffer) == 2 * row_count
        for name, expected in read_newest_steps(saved, row_count).items():
            np.testing.assert_array_equal(read_newest_steps(buffer, row_count)[name], expected, name)
        assert all(loop.sampler.sample()["reward"].all() for _ in range(30))


@pytest.mark.parametrize(("buffer_size", "expected_count"), [(20, 20), (150, 140)])
def test_resume_with_an_edited_buffer_size_fills_replay_with_real_steps(buffer_size, expected_count):
    run = train_tiny("td3", "Pendulum-v1", buffer_size=40, log_every=10, callbacks=[StopAt(100)])
    edit_setting(run, "buffer_size", buffer_size)
    zoo.resume(run.path, progress=False)
    state = load_file(run.path / "checkpoints/200/state.safetensors")
    with start_loop("td3", "Pendulum-v1", buffer_size=buffer_size, warmup_steps=500) as loop:
        prefix, buffer = "runner.collector.buffer.", run_to_completion(loop).sampler.buffer
    buffer.load_state_dict(
        {name.removeprefix(prefix): array for name, array in state.items() if name.startswith(prefix)}
    )
    assert len(buffer) == expected_count and read_newest_steps(buffer, expected_count)["reward"].all()


@pytest.mark.parametrize(("name", "value"), [("n_envs", 2), ("frame_stack", 2), ("hidden", [9]), ("activation", "elu")])
def test_resume_refuses_an_edit_that_the_checkpoint_cannot_follow(name, value):
    run = train_tiny("td3", "Pendulum-v1", steps=60)
    edit_setting(run, name, value)
    with pytest.raises(zoo.ZooError, match=rf"{name} is .* in config\.yaml, but .* was trained with"):
        zoo.resume(run.path, progress=False)
