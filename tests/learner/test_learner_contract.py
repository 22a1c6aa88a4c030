"""The `Learner` contract, in eager and compiled execution."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from support import run_to_completion, start_loop
from toy_envs import UNIT, Noise
from zoo.compiler import pipeline
from zoo.learner.optimizers import check_optimizers
from zoo.learner.precision import enable_bf16
from zoo.nn import Actor, Gaussian, Task
from zoo.plugin import Adam, Learner, ZooError
from zoo.training.engine import Engine


class LinearActor(Actor):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 1))

    def forward(self, obs):
        return Gaussian(self.layers(obs["obs"]), torch.zeros(1))


class Regression(Learner):
    """Learns to output 1. `before_step(self)` runs in each update."""

    def __init__(self, before_step=lambda self: None):
        super().__init__(Task(UNIT, UNIT), SimpleNamespace())
        self.optimizer, self.before_step = Adam(self.actor, 0.01), before_step

    @staticmethod
    def build_actor(task, settings):
        return LinearActor()

    def update(self, batch):
        self.before_step(self)
        loss = (self.actor(batch).mean - 1).square().mean()
        self.optimizer.minimize(loss)
        return {"loss": loss}


class MatmulRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("addmm", "baddbmm"):
            self.dtypes.add(result.dtype)
        return result


def train_regression(learner, update_count=60):
    engine = Engine(learner, compiled=False)
    update = engine.make_updater(dict)
    for _ in range(update_count):
        update({"obs": torch.linspace(-1, 1, 64)[:, None]})
    return engine.metrics["loss"]


def rebind_parameters(learner):
    for parameter in learner.actor.parameters():
        parameter.data = parameter.data.clamp(-5, 5)


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_every_follows_update_count_in_compiled_functions(monkeypatch):
    def interpret(traced, inputs, name):
        return lambda inputs: dict(zip(traced.outputs, traced.graph(*traced.state, *inputs.values()), strict=True))

    monkeypatch.setattr(pipeline, "compile_trace", interpret)
    engine = Engine(learner := Regression(), compiled=True)
    explore = engine.accelerate(lambda inputs: {"y": inputs["x"] + learner.every(3)}, "acting")
    results = [explore({"x": torch.zeros(())})["y"].item() for learner.update_counter.updates in range(6)]
    assert engine.compiled and results == [0, 0, 1, 0, 0, 1]


def test_parameters_rebound_in_constructor_keep_values_and_train():
    learner = Regression()
    learner.actor.layers[-1].bias.data = torch.tensor([-1.0])
    rebind_parameters(learner)
    check_optimizers(learner)
    assert learner.optimizer.weights.read()[-1] == -1 and train_regression(learner) < 0.01


def test_parameters_rebound_in_each_update_train():
    assert train_regression(Regression(rebind_parameters)) < 0.01


def test_parameter_rebound_to_another_dtype_is_rejected():
    with pytest.raises(ZooError, match=r"rebound from torch\.float32 .* to torch\.float64"):
        check_optimizers(Regression().double())


def test_layer_replaced_after_adam_is_rejected():
    learner = Regression()
    learner.actor.layers[0] = nn.Linear(1, 32)
    with pytest.raises(ZooError, match=r"Regression\.optimizer .* actor\.layers\.0\.weight would never train"):
        check_optimizers(learner)


def test_bf16_applies_to_linear_layers():
    enable_bf16(learner := Regression())
    with MatmulRecorder() as recorder:
        train_regression(learner, update_count=1)
    assert recorder.dtypes == {torch.float32, torch.bfloat16} and train_regression(learner) < 0.01


def test_bf16_is_rejected_without_supported_layer():
    with pytest.raises(ZooError, match=r"precision=bf16 .* GRUCell has none"):
        enable_bf16(nn.GRUCell(2, 2))


def test_bf16_setting_approximates_fp32_with_float32_weights():
    losses, dtypes = {}, {}
    for precision in ("fp32", "bf16"):
        settings = {"precision": precision, "hidden": [32, 32], "batch_size": 64, "steps": 54}
        with start_loop("sac", Noise, **settings) as loop, MatmulRecorder() as recorder:
            losses[precision], dtypes[precision] = (
                run_to_completion(loop).engine.metrics["critic_loss"],
                recorder.dtypes,
            )
    assert dtypes == {"fp32": {torch.float32}, "bf16": {torch.float32, torch.bfloat16}}
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.02)
    assert {parameter.dtype for parameter in loop.learner.parameters()} == {torch.float32}


def test_decoder_stays_on_cpu_if_device_lacks_float64(monkeypatch):
    monkeypatch.setattr("zoo.nn.policy.FLOAT32_ONLY_DEVICES", {"meta"})
    space = spaces.Box(-1, 1, (2,), np.float64)
    with start_loop("td3", partial(Noise, space, space)) as loop:
        learner, policy = loop.plan.changed(device="meta").make_learner(loop.policy.task)
    on_device = [tensor for module in (learner, policy) for tensor in module.buffers() if tensor.is_meta]
    assert policy.device.type == "meta" and torch.float64 not in {tensor.dtype for tensor in on_device}
