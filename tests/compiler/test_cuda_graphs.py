from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from support import make_plan, run_to_completion, start_loop
from toy_envs import UNIT, Noise
from zoo.compiler import cuda_graphs, fusion, pipeline
from zoo.compiler.tracing import TensorSnapshot
from zoo.training import engine as engine_module

IMAGE = spaces.Box(0, 255, (84, 84), np.uint8)
WIDE = {"hidden": [256, 256], "batch_size": 256, "updates_per_step": 1}
parametrize_runs = pytest.mark.parametrize(
    ("algorithm", "env"),
    [("td3", "Pendulum-v1"), ("sac", "Pendulum-v1"), ("dqn", "CartPole-v1"), ("ppo", "CartPole-v1")],
)


def train_parameters(algorithm, env, engine):
    with start_loop(algorithm, env, engine=engine, steps=96) as loop:
        run_to_completion(loop)
        return torch.cat([each.detach().ravel() for each in loop.learner.parameters()]), loop.engine_name


def record_on_cpu(function, device):
    """Emulate a CUDA graph: run `function` to record it, and write each replay's results to the same tensors."""
    results = function()

    @torch.no_grad()
    def replay():
        for result, new_result in zip(results, function(), strict=True):
            result.copy_(new_result)

    return replay, results


@pytest.fixture
def emulated_cuda(monkeypatch):
    """Take the CUDA path with CPU tensors."""
    monkeypatch.setattr(pipeline, "is_on_cuda", lambda inputs: True)
    monkeypatch.setattr(engine_module, "is_on_host", lambda learner: False)
    monkeypatch.setattr(cuda_graphs, "record_graph", record_on_cpu)


@pytest.fixture
def missing_triton(monkeypatch):
    def fail(graph, example):
        raise RuntimeError("Cannot find a working triton installation.")

    monkeypatch.setattr(fusion, "fuse_graph", fail)


@parametrize_runs
def test_unfused_graph_replay_equals_eager(algorithm, env, emulated_cuda, missing_triton, caplog):
    (replayed, engine), (eager, _) = (train_parameters(algorithm, env, engine) for engine in ("compiled", "eager"))
    assert engine == "compiled" and torch.equal(replayed, eager)
    assert "Capturing the update unfused, because fusing its kernels failed (RuntimeError: Cannot" in caplog.text


@pytest.mark.slow
def test_fused_graph_replay_equals_eager(emulated_cuda, monkeypatch, caplog):
    monkeypatch.setitem(fusion.OPTIONS, "cpp.vec_isa_ok", True)
    monkeypatch.setitem(fusion.OPTIONS, "cpp_cache_precompile_headers", False)
    monkeypatch.setitem(fusion.OPTIONS, "cpp.simdlen", 1)  # Scalar C++ compiles several times faster.
    monkeypatch.setattr("zoo.training.loop.should_compile_acting", lambda settings: False)
    (fused, engine), (eager, _) = (train_parameters("sac", "Pendulum-v1", name) for name in ("compiled", "eager"))
    assert engine == "compiled" and "unfused" not in caplog.text
    assert (fused - eager).abs().quantile(0.99) < 1e-4


def test_hoisted_random_operators_draw_eager_values():
    def function(inputs):
        x = inputs["x"]
        return {"y": torch.randn_like(x.mT).mT + 2 * torch.rand(5, 4) + 3 * torch.randn_like(x[:, :1])}

    inputs = {"x": torch.zeros(5, 4)}
    graph, snapshot = pipeline.trace_with_checks(function, inputs, {}).graph, TensorSnapshot([])
    draws, _ = fusion._hoist_random_operators(graph)
    (actual,) = graph(*[draw() for draw in draws], inputs["x"])
    snapshot.restore()
    assert len(draws) == 3 and torch.equal(actual, function(inputs)["y"])


def test_data_dependent_draw_prevents_hoisting():
    def function(inputs):
        return {"y": torch.bernoulli(inputs["x"]) + torch.rand(3)}

    graph = pipeline.trace_with_checks(function, {"x": torch.rand(3)}, {}).graph
    assert fusion._hoist_random_operators(graph) == ([], [])


def test_read_only_storage_is_a_graph_input_and_is_not_copied():
    class Storage:
        def __init__(self):
            self.frames = torch.zeros(10, 2)

        @property
        def read_only_tensors(self):
            return [self.frames]

    storage, inputs = Storage(), {"index": torch.tensor([3])}
    traced = pipeline.trace_with_checks(lambda x: {"y": storage.frames[x["index"]]}, inputs, {"storage": storage})
    storage.frames[3] = 7
    assert not traced.mutable_state and traced.graph(*traced.state, *inputs.values())[0].tolist() == [[7, 7]]


def test_record_graph_warms_up_on_side_stream_then_captures_once(monkeypatch):
    """Runs `record_graph` against a fake of `torch.cuda` that logs its calls."""
    events = []

    @contextmanager
    def log_block(name, *arguments, **keywords):
        events.append((name, *arguments, *keywords.values()))
        yield
        events.append((f"end {name}",))

    graph = SimpleNamespace(replay=object())
    fake = SimpleNamespace(CUDAGraph=lambda: graph, Stream=lambda device: f"stream of {device}")
    fake.synchronize = lambda: events.append(("synchronize",))
    vars(fake).update({name: partial(log_block, name) for name in ("device", "stream", "graph")})
    monkeypatch.setattr(cuda_graphs, "torch", SimpleNamespace(cuda=fake))
    replay, results = cuda_graphs.record_graph(lambda: events.append(("work",)) or [len(events)], "gpu")
    warm_up = [("stream", "stream of gpu"), *[("work",)] * cuda_graphs.WARM_UP_CALLS, ("end stream",)]
    capture = [("graph", graph, "stream of gpu"), ("work",), ("end graph",)]
    assert events == [("device", "gpu"), ("synchronize",), *warm_up, *capture, ("end device",)]
    assert replay is graph.replay and results == [len(events) - 2]


def test_capture_failure_restores_state_and_falls_back_to_eager(emulated_cuda, missing_triton, monkeypatch, caplog):
    def fail(function, device):
        function()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graphs, "record_graph", fail)
    weights, engine = train_parameters("td3", "Pendulum-v1", "compiled")
    assert engine == "eager" and "capturing it as a CUDA graph failed" in caplog.text
    assert torch.equal(weights, train_parameters("td3", "Pendulum-v1", "eager")[0])


@pytest.mark.parametrize(
    ("algorithm", "settings", "observations", "expected"),
    [
        ("sac", WIDE, UNIT, True),
        ("sac", {**WIDE, "device": "cpu"}, UNIT, False),
        ("sac", {**WIDE, "steps": 2000}, UNIT, False),
        ("sac", {"hidden": [64, 64]}, UNIT, False),
        ("ppo", {}, UNIT, False),
        ("ppo", {}, IMAGE, True),
        ("a3c", {"engine": "eager"}, IMAGE, False),
    ],
)
def test_auto_device_is_cpu_and_suggests_gpu_for_large_workloads(
    algorithm, settings, observations, expected, monkeypatch, caplog
):
    resolve = partial(make_plan, algorithm, partial(Noise, observations), **{"steps": 10**6} | settings)
    monkeypatch.setattr("zoo.training.auto_settings.has_gpu", lambda: False)
    assert resolve().settings.device == "cpu" and not caplog.text
    monkeypatch.setattr("zoo.training.auto_settings.has_gpu", lambda: True)
    assert resolve().settings.device == "cpu" and ("device='cuda'" in caplog.text) == expected


@pytest.mark.parametrize(("steps", "expected"), [(1500, "eager"), (10**6, "compiled")])
def test_auto_engine_on_cuda_captures_long_runs(steps, expected, monkeypatch):
    monkeypatch.setattr("zoo.training.auto_settings.find_device", torch.device)
    assert make_plan("sac", Noise, steps=steps, device="cuda").settings.engine == expected
