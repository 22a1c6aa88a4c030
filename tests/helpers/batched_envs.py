"""Gymnasium vector environments in each autoreset mode, of NumPy arrays or torch tensors."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from torch.utils._pytree import tree_map_only

from toy_envs import UNIT

PAGE = Path(__file__).parents[2] / "docs" / "batched-environments.md"

parametrize_modes = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)
parametrize_devices = pytest.mark.parametrize("device", [None, "cpu"], ids=["numpy", "torch"])


class TensorWrapper(VectorWrapper):
    """Takes and returns only tensors, apart from Gymnasium's object arrays."""

    def __init__(self, env, device):
        super().__init__(env)
        self.device = device

    def reset(self, *, seed=None, options=None):
        return self.to_tensors(self.env.reset(seed=seed, options=options and self.to_arrays(options)))

    def step(self, actions):
        return self.to_tensors(self.env.step(self.to_arrays(actions)))

    def to_arrays(self, values):
        tree_map_only(np.ndarray, lambda _: pytest.fail("got a NumPy array"), values)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.numpy(force=True), values)

    def to_tensors(self, values):
        def convert(array):
            return array if array.dtype == object else torch.as_tensor(array, device=self.device)

        return tree_map_only(np.ndarray, convert, values)


def make_batched(factories, mode, device=None):
    """`copy=False` makes it reuse its observation arrays."""
    env = SyncVectorEnv(factories, copy=False, autoreset_mode=mode)
    return TensorWrapper(env, device) if device else env


class BatchedWalk(VectorEnv):
    """Random walks of tensors, with a time limit of 5. It saves its state, and reads no value on the host."""

    single_observation_space = UNIT

    def __init__(self, num_envs=4, mode=AutoresetMode.SAME_STEP, device="cpu", action_space=UNIT):
        self.num_envs, self.device, self.single_action_space = num_envs, device, action_space
        self.metadata, self.mode = {"autoreset_mode": mode}, mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options is None:
            self.position = self.time = torch.zeros(self.num_envs, device=self.device)
            self.ended = self.time == 0
        self.restart(self.ended if options is None else options["reset_mask"])
        self.ended = self.ended & False
        return self.position[:, None], {}

    def step(self, actions):
        self.position = self.position + 0.1 * actions.reshape(-1) + 0.5 * self.sample_noise()
        self.time = self.time + 1
        if self.mode is AutoresetMode.NEXT_STEP:
            self.restart(self.ended)
        final, terminated, truncated = self.position[:, None], self.position.abs() > 1, self.time == 5
        reward, self.ended = -self.position.abs() * (self.time > 0), terminated | truncated
        if self.mode is AutoresetMode.SAME_STEP:
            self.restart(self.ended)
        return self.position[:, None], reward, terminated, truncated, {"final_obs": final, "is_success": truncated}

    def restart(self, rows):
        self.position, self.time = torch.where(rows, self.sample_noise(), self.position), self.time * ~rows

    def sample_noise(self):
        noise = torch.tensor(self.np_random.uniform(-1, 1, self.num_envs), dtype=torch.float32)
        return noise.to(self.device, non_blocking=True)

    def save_state(self):
        return {"position": self.position, "time": self.time, "ended": self.ended}

    def load_state(self, state):
        vars(self).update(state)


@cache
def read_example():
    """The source of point_mass.py, from the docs."""
    return re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
