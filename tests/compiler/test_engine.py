import itertools
import os
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sac_dist_support import open_window_loop
from support import have_same_weights, run_to_completion, start_loop, train_tiny
from toy_envs import UNIT
from zoo.compiler import cache, cpu_graphs, inductor, matmul_rewrite, operator_rewrite, pipeline
from zoo.nn import DeterministicActor, Task
from zoo.plugin import Adam, Learner
from zoo.training.engine import Engine
from zoo.utils.torch_state import borrowed_process

CALLS = [0]


class ScaledTargetLearner(Learner):
    """Regresses to the target `gamma * scale(self)`."""

    class_counter = 0

    def __init__(self, scale, gamma=0.9):
        super().__init__(Task(UNIT, UNIT), SimpleNamespace(gamma=gamma))
        self.scale, self.optimizer = scale, Adam(self.actor, 0.01)
        self.n, self.total, self.history = 0, torch.zeros(()), {"calls": []}
        self.iterator, self.generator = itertools.count(), np.random.default_rng(0)

    @staticmethod
    def build_actor(task, settings):
        return DeterministicActor(task, [4], "tanh", 0.1)

    def update(self, batch):
        loss = (self.actor(batch).mean - self.scalars.gamma * self.scale(self)).square().mean()
        self.optimizer.minimize(loss)
        return {"loss": loss}


def train_engine(scale, compiled, updates=6, **options):
    with borrowed_process(0):
        CALLS[0] = ScaledTargetLearner.class_counter = 0
        engine = Engine(ScaledTargetLearner(scale, **options), compiled)
        update = engine.make_updater(dict)
        for _ in range(updates):
            update({"obs": torch.rand(4, 1)})
    return engine


def read_parameters(engine):
    return engine.learner.optimizer.weights.read()


def increment_attribute(self):
    self.n += 1
    return self.n % 2


def increment_attribute_with_late_effect(self):
    self.n += 1
    return float(self.n >= 5)


def increment_class_attribute(self):
    type(self).class_counter += 1
    return float(self.class_counter >= 5)


def increment_global(self):
    CALLS[0] += 1
    return float(CALLS[0] >= 5)


def rebind_tensor(self):
    self.total = self.total + 0.1
    return self.total


def append_to_list(self):
    self.history["calls"].append(0)
    return float(len(self.history["calls"]) >= 5)


UNTRACEABLE_REASONS = {
    increment_attribute: "learner.n",
    increment_attribute_with_late_effect: "learner.n",
    increment_class_attribute: "class_counter",
    increment_global: "CALLS",
    rebind_tensor: "learner.total",
    append_to_list: "history.calls",
    (lambda self: float(self.update_counter.updates >= 4)): "update_counter",
    (lambda self: float(next(self.iterator) >= 4)): "iterator",
    (lambda self: float(self.generator.random() > 0.9)): "generator",
    (lambda self: float(np.random.rand() > 0.9)): "NumPy's random state",
    (lambda self: float(random.random() > 0.9)): "random module",
    (lambda self: 1.0 if self.updates >= 4 else 0.0): "reads a tensor's value",
    (lambda self: self.updates.item() / 10): "reads a tensor's value",
    (lambda self: float(self.updates.numpy())): "reads a tensor's value",
    (lambda self: torch.ones(8)[torch.rand(8) > 0.3].mean()): "a shape depends",
}


@pytest.mark.parametrize(("scale", "reason"), UNTRACEABLE_REASONS.items(), ids=range(len(UNTRACEABLE_REASONS)))
def test_untraceable_update_falls_back_to_eager_with_reason(scale, reason, caplog):
    engine = train_engine(scale, compiled=True)
    (warning,) = [record.message for record in caplog.records if record.name == "zoo"]
    assert "Running eagerly" in warning and reason in warning
    assert not engine.compiled
    assert torch.equal(read_parameters(engine), read_parameters(train_engine(scale, compiled=False)))


def test_nondeterministic_trace_falls_back_to_eager(caplog):
    assert not train_engine(lambda self: int.from_bytes(os.urandom(3)) / 2**24, compiled=True).compiled
    assert "two traces of it differ" in caplog.text


def compute_digest(scale, **options):
    learner = ScaledTargetLearner(scale, **options)
    return pipeline.trace_with_checks(learner.update, {"obs": torch.rand(4, 1)}, {"learner": learner}).digest


def test_digest_depends_on_graph_and_not_on_scalars():
    plain = compute_digest(lambda self: 1.0)
    assert compute_digest(lambda self: 1.0, gamma=0.5) == plain
    others = [lambda self: 2.0, lambda self: torch.tensor(1.0), lambda self: torch.tensor(2.0), lambda self: self.total]
    assert len({plain, *map(compute_digest, others)}) == 5


def test_missing_compiler_warns_and_falls_back_to_eager(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path / "cache"))
    run = train_tiny("td3", "Pendulum-v1", engine="compiled")
    assert caplog.messages == ["Running eagerly: acting is not compiled, because no C++ compiler is installed."]
    assert "engine: eager" in (run.path / "config.yaml").read_text()
    assert have_same_weights(run, train_tiny("td3", "Pendulum-v1"))


def test_cache_evicts_oldest_packages(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "MAX_BYTES", 25)
    for age, name in enumerate("abcd"):
        (tmp_path / f"{name}.pt2").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}.pt2", (1000 - age, 1000 - age))
    cache._evict_packages(tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("*.pt2")) == ["a", "b"]


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shape", [(4, 3, 16), (1, 32, 16), (4, 32, 16), (32, 3, 16), (32, 16, 1), (32, 16, 3), (32, 16, 6), (256, 128, 128)]
)
def test_rewritten_matmul_equals_default(shape, transposed, batch, monkeypatch):
    monkeypatch.setattr(matmul_rewrite, "prefers_onednn", torch.backends.mkldnn.is_available)
    rows, inner, columns = shape
    left = torch.randn(*batch, inner, rows).mT if transposed else torch.randn(*batch, rows, inner)
    right, bias = torch.randn(*batch, inner, columns), torch.randn(columns)
    result = matmul_rewrite.rewrite_matmul(left, right, bias)
    torch.testing.assert_close(result, left @ right + bias, atol=1e-4, rtol=1e-4, check_stride=shape[2] > 1)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("shape", [(1, 64, 16), (128, 23, 128), (128, 64, 128)])
def test_rewritten_gpu_matmul_equals_default(shape, batch):
    rows, inner, columns = shape
    left, right, bias = torch.randn(*batch, inner, rows).mT, torch.randn(*batch, inner, columns), torch.randn(columns)
    result = matmul_rewrite.rewrite_gpu_matmul(left, right, bias)
    assert result.is_contiguous()
    torch.testing.assert_close(result, left @ right + bias, atol=1e-4, rtol=1e-4)


def test_rational_tanh_is_accurate_and_bounded():
    x = torch.cat(
        [torch.linspace(-12, 12, 100_001), torch.logspace(-30, 30, 601), torch.tensor([torch.inf, torch.nan])]
    )
    result = operator_rewrite.rewrite_tanh(x)
    torch.testing.assert_close(result.double(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)
    assert result[:-1].abs().max() == 1


@pytest.mark.slow
def test_compiled_function_updates_state_and_raises_kernel_errors(monkeypatch):
    """One graph has a constant, BatchNorm's statistics, draws, an operator with two results and an index check."""

    def make_function():
        norm = torch.nn.BatchNorm1d(3)

        @torch.no_grad()
        def function(inputs):
            x = norm(inputs["x"] * torch.tensor([1.0, -2.0, 3.0])) + torch.randn(20, 3)
            return {"y": x.cummax(0).values[inputs["index"]] + torch.rand(3) + torch.randint(9, (3,))}

        return norm, function

    calls = [{"x": torch.rand(20, 3), "index": torch.tensor([index])} for index in (0, 7, 19)]
    eager_norm, eager = make_function()
    with borrowed_process(0):
        expected = [eager(inputs)["y"] for inputs in calls]
    for max_copied_bytes in (cpu_graphs.MAX_COPIED_BYTES, 0):
        monkeypatch.setattr(cpu_graphs, "MAX_COPIED_BYTES", max_copied_bytes)
        norm, function = make_function()
        with borrowed_process(0):
            traced = pipeline.trace_with_checks(function, calls[0], {"norm": norm})
            compiled = pipeline.compile_trace(traced, calls[0], "the function")
            torch.testing.assert_close([compiled(inputs)["y"].clone() for inputs in calls], expected)
            torch.testing.assert_close(norm.state_dict(), eager_norm.state_dict())
            with pytest.raises(RuntimeError, match="index out of bounds"):
                compiled({"x": torch.rand(20, 3), "index": torch.tensor([20])})


def test_background_build_failure_falls_back_to_eager(monkeypatch, tmp_path, caplog):
    def fail(path):
        raise RuntimeError("C++ compile error")

    monkeypatch.setenv("ZOO_CACHE", str(tmp_path))
    monkeypatch.setattr(inductor, "has_compiler", lambda: True)
    monkeypatch.setattr(inductor, "generate_code", lambda graph, example: fail)
    for _ in range(2):  # The second would wait for ever if the first had kept the cache's lock.
        engine = train_engine(lambda self: 1.0, compiled=True)
    assert not engine.compiled and "compiling it failed (RuntimeError: C++ compile error)" in caplog.text
    assert torch.equal(read_parameters(engine), read_parameters(train_engine(lambda self: 1.0, compiled=False)))


def test_close_waits_for_background_build(monkeypatch, tmp_path):
    def build(path):
        time.sleep(0.05)
        path.write_bytes(b"package")

    monkeypatch.setenv("ZOO_CACHE", str(tmp_path))
    monkeypatch.setattr(inductor, "has_compiler", lambda: True)
    monkeypatch.setattr(inductor, "generate_code", lambda graph, example: build)
    train_engine(lambda self: 1.0, compiled=True, updates=1).close()
    assert len(cache.list_packages(cache.get_cache_directory())) == 1


@pytest.mark.slow
def test_cache_hit_on_scalar_change_and_miss_on_graph_change_or_corruption(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path))
    caplog.set_level("INFO", "zoo")

    def count_compilations(scale, **options):
        caplog.clear()
        engine = train_engine(scale, compiled=True, **options)
        assert engine.compiled
        torch.testing.assert_close(
            read_parameters(engine), read_parameters(train_engine(scale, compiled=False, **options))
        )
        return caplog.text.count("Compiling")

    assert count_compilations(lambda self: 1.0) == 1
    assert count_compilations(lambda self: 1.0, gamma=-0.5) == 0
    assert (
        count_compilations(lambda self: -1.0 if self.every(3) else 1.0) == 1
    )  # Two updates in three are the first graph.
    for package in cache.get_cache_directory().glob("*.zip"):
        corrupt = bytearray(package.read_bytes())
        corrupt[len(corrupt) // 2 : len(corrupt) // 2 + 64] = os.urandom(64)
        package.write_bytes(corrupt)
    assert count_compilations(lambda self: 1.0) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("td3", "Pendulum-v1", {"steps": 70, "hidden": [256, 256], "batch_size": 128, "policy_delay": 1}),
        ("ppo", "CartPole-v1", {"steps": 96, "learning_rate": "1e-3..0"}),
    ],
)
def test_compiled_equals_eager_and_is_deterministic_on_two_threads(algorithm, env, settings):
    def train_parameters(engine):
        with start_loop(algorithm, env, engine=engine, **settings) as loop:
            torch.set_num_threads(2)
            run_to_completion(loop)
            assert loop.engine_name == engine
            return torch.cat([each.detach().ravel() for each in loop.learner.parameters()]), loop.metrics()

    (eager, eager_losses), (first, losses), (second, _) = map(train_parameters, ["eager", "compiled", "compiled"])
    assert torch.equal(first, second)
    assert losses == pytest.approx(eager_losses, rel=1e-2, abs=1e-4)
    # Adam turns a gradient that rounds to either side of zero into a full step, so a few weights differ.
    assert (first - eager).abs().quantile(0.99) < 1e-4


@pytest.mark.slow
def test_compiled_recurrent_update_equals_eager():
    def train(engine):
        settings = {"recurrent": True, "burn_in": 1, "state_size": 4, "n_envs": 16, "warmup_steps": 64, "steps": 80}
        with open_window_loop("Pendulum-v1", engine=engine, **settings) as loop:
            initial = torch.cat([each.detach().ravel() for each in loop.learner.actor.perception.gru.parameters()])
            assert run_to_completion(loop).engine_name == engine
            return (
                torch.cat([each.detach().ravel() for each in loop.learner.actor.perception.gru.parameters()]) - initial
            )

    eager, compiled = train("eager"), train("compiled")
    assert eager.abs().median() > 1e-3 and (compiled - eager).abs().quantile(0.9) < 1e-4


@pytest.mark.slow
def test_concurrent_runs_share_compilations(spawn, tmp_path):
    command = (
        "train ppo CartPole-v1 --steps 64 --engine compiled --set n_envs=1 --set eval_every=0 --set rollout_steps=32"
    )
    processes = [spawn(f"{command} --out {name}", ZOO_CACHE=str(tmp_path / "cache")) for name in "ab"]
    stderr = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0], stderr
    assert stderr.count("Compiling") == 3 and "eagerly" not in stderr
    assert "CUDA" not in stderr and "leaked" not in stderr
    assert have_same_weights("a", "b")
