import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import zoo
from sharing_plugin import Masked, train_layers
from support import train_tiny
from toy_envs import Noise
from zoo.envs.spaces import Layout
from zoo.hub.locate import list_bundled_agents

pytestmark = pytest.mark.usefixtures("fresh_registry")

PAGE = Path(__file__).parents[2] / "docs" / "export.md"
FORMATS = ["onnx", "pt2"]
ASYMMETRIC = spaces.Box(np.float32([0, -5]), np.float32([1, 20]))
NESTED = spaces.Dict(
    [
        ("z", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])),
        ("a", spaces.Box(990, 1010, (2,), np.float64)),
        ("camera view", spaces.Box(0, 255, (16, 16, 3), np.uint8)),
    ]
)
HYBRID = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    grid=spaces.Box(-2, 3, (2, 2), np.float64),
    level=spaces.Box(0, 9, (1,), np.int32),
    lights=spaces.MultiBinary(2),
    pair=spaces.MultiDiscrete([[2], [4]]),
)


def load_exported(path):
    """Load the file as a function from named arrays to named arrays."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))
    module = torch.export.load(path).module()

    def run_module(inputs):
        tensors = {name: torch.from_numpy(array) for name, array in sorted(inputs.items())}
        outputs = module(tensors if len(tensors) > 1 else tensors["obs"])
        named = outputs if isinstance(outputs, dict) else {"action": outputs}
        return {name: tensor.numpy(force=True) for name, tensor in named.items()}

    return run_module


def assert_acts_as_agent(path, agent, state_shapes=None):
    """Compare actions over several steps, passing the file's state outputs back as inputs, starting from zeros."""
    run, observed = load_exported(path), Layout(agent.observation_space, "obs")
    agent.observation_space.seed(0)
    for rows in (1, 7):
        agent.reset()
        state = {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in (state_shapes or {}).items()}
        for _ in range(4):
            samples = [agent.observation_space.sample() for _ in range(rows)]
            arrays = {leaf.name: np.stack([leaf.get_value(each) for each in samples]) for leaf in observed.leaves}
            outputs, actions = run(arrays | state), agent.act(observed.nest(list(arrays.values())))
            for leaf in Layout(agent.action_space, "action").leaves:
                np.testing.assert_allclose(outputs[leaf.name], leaf.get_value(actions), atol=1e-4, strict=True)
            state = {name: outputs[f"next_{name}"] for name in state}


def train_layers_agent(kind):
    return zoo.load(train_layers(layers=kind).path)


@pytest.mark.parametrize("format", FORMATS)
def test_export_keeps_normalization_and_asymmetric_bounds(format):
    agent = zoo.load(train_tiny("td3", partial(Noise, spaces.Box(990, 1010, (3,)), ASYMMETRIC)).path)
    path = zoo.export(agent, f"new/agent.{format}")
    assert_acts_as_agent(path, agent)
    assert str(Path(zoo.__file__).parent).encode() not in path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_export_nested_stacked_observations_and_hybrid_actions(format):
    agent = zoo.load(train_tiny("ppo", partial(Noise, NESTED, HYBRID), frame_stack=3, steps=64).path)
    state = {
        "state.frames.obs.z.0": ((2,), np.int64),
        "state.frames.obs.z.1": ((2, 2), np.uint8),
        "state.frames.obs.a": ((2, 2), np.float32),
        "state.frames.obs.camera view": ((2, 16, 16, 3), np.uint8),
        "state.started": ((), np.float32),
    }
    assert_acts_as_agent(zoo.export(agent, f"agent.{format}"), agent, state)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_export_takes_action_mask_input(format):
    path = zoo.export(train_tiny("ppo", Masked, action_mask=True, steps=64).path, f"agent.{format}")
    outputs = load_exported(path)({"obs": np.zeros((5, 1), np.float32), "action_mask": np.eye(5, dtype=np.int8)})
    assert outputs["action"].tolist() == [-2, -1, 0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["conv", "norms", "gru", "cell", "lstm"])
def test_export_plugin_layers(kind, format):
    agent = train_layers_agent(kind)
    size = agent.policy.actor.memory_size
    state = {"state.memory": ((size,), np.float32)} if size else {}
    assert_acts_as_agent(zoo.export(agent, f"agent.{format}"), agent, state)


@pytest.mark.parametrize(("kind", "reason"), [("noisy", "gave another action"), ("branching", "data-dependent")])
def test_failed_export_keeps_existing_file(kind, reason, capfd):
    Path("agent.pt2").write_text("old")
    with pytest.raises(zoo.ZooError, match=reason):
        zoo.export(train_layers_agent(kind), "agent.pt2", force=True)
    assert [path.name for path in Path().glob("*agent.*")] == ["agent.pt2"]
    assert Path("agent.pt2").read_text() == "old"
    assert capfd.readouterr() == ("", "")


def test_export_command_infers_format_from_suffix(cli):
    run = train_tiny("ppo", "Blackjack-v1", steps=64)
    assert "checked" in cli(f"export {run.path} -o agent.pt2").stdout
    assert_acts_as_agent(Path("agent.pt2"), zoo.load(run.path))
    assert "End it in .onnx" in cli(f"export {run.path} --format onnx -o other.pt2", status=1).stderr
    assert "is a directory" in cli(f"export {run.path} -o runs", status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", sorted({config.algorithm.name for _, config in list_bundled_agents()}))
def test_export_every_bundled_algorithm(algorithm):
    directory = next(directory for directory, config in list_bundled_agents() if config.algorithm.name == algorithm)
    agent = zoo.load(directory)
    zeros = {f"state.{name}": tensor.numpy() for name, tensor in agent.policy.make_initial_state(1).items()}
    state = {name: (array.shape[1:], array.dtype) for name, array in zeros.items()}
    for format in FORMATS:
        assert_acts_as_agent(zoo.export(agent, f"agent.{format}"), agent, state)


def test_docs_example_reproduces_return_without_zoo_or_torch(cli):
    page = PAGE.read_text()
    cli(re.search(r"^zoo (export .*onnx)$", page, re.M)[1])
    example = re.search(r"```python\n(.*?)```", page, re.S)[1]
    block_imports = "import sys; sys.modules.update(zoo=None, torch=None)\n"
    process = subprocess.run(
        [sys.executable, "-c", block_imports + example], capture_output=True, text=True, check=True
    )
    expected = zoo.evaluate("td3 Pendulum-v1", episodes=10).mean_return
    assert float(process.stdout.split()[-1]) == pytest.approx(expected, abs=0.2)


@pytest.mark.slow
def test_docs_state_example_matches_agent():
    agent = zoo.load(train_tiny("td3", "Pendulum-v1", frame_stack=3).path)
    start, step = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1].split("# At each step:")
    names = {"np": np, "session": onnxruntime.InferenceSession(zoo.export(agent, "agent.onnx"))}
    exec(start, names)
    for names["obs"] in np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32):
        exec(step, names)
        np.testing.assert_allclose(names["actions"][0], agent.act(names["obs"]), atol=1e-5)


def test_export_replaces_only_its_own_format_without_force(cli):
    run = train_tiny("ppo", "CartPole-v1", steps=32)
    Path("user.py").write_text("print('user')")
    Path("notes.onnx").write_text("Notes")
    Path("link").symlink_to("user.py")
    for path in map(Path, ["user.py", "notes.onnx", "link", run.path / "agent/model.safetensors"]):
        original_content = path.read_bytes()
        assert "--force" in cli(f"export {run.path} -o {path}", status=1).stderr
        assert path.read_bytes() == original_content


@pytest.mark.slow
def test_export_follows_symlink(cli):
    run = train_tiny("ppo", "CartPole-v1", steps=32)
    Path("user.py").write_text("print('user')")
    Path("link").symlink_to("user.py")
    cli(f"export {run.path} -o link --format pt2 --force")
    cli(f"export {run.path} -o link --format pt2")
    assert Path("link").is_symlink()
    assert "--force" in cli(f"export {run.path} -o link --format onnx", status=1).stderr
    assert_acts_as_agent(Path("user.py").rename("user.pt2"), zoo.load(run.path))


@pytest.mark.slow
def test_export_writes_to_fifo():
    agent = zoo.load("ppo", "CartPole-v1")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    with ThreadPoolExecutor(1) as executor, os.fdopen(reader, "rb") as source:
        with Path("pipe").open("wb"):  # The reader sees no end of file while this is open.
            os.set_blocking(reader, True)
            content = executor.submit(source.read)
            zoo.export(agent, "pipe")
        Path("agent.onnx").write_bytes(content.result())
    assert Path("pipe").is_fifo()
    assert_acts_as_agent(Path("agent.onnx"), agent)
    assert onnx.load(zoo.export(agent, "agent.onnx", opset=17)).opset_import[0].version == 17


@pytest.mark.parametrize(("name", "opset"), [("agent.onnx", 14), ("agent.onnx", 24), ("agent.pt2", 18)])
def test_export_refuses_unsupported_opset(name, opset):
    with pytest.raises(zoo.ZooError, match="from 15 to 23"):
        zoo.export("ppo CartPole-v1", name, opset=opset)


@pytest.mark.slow
def test_opset_15_expands_layer_normalization_and_split():
    agent = train_layers_agent("lstm")
    path = zoo.export(agent, "agent.onnx", opset=15)
    assert onnx.load(path).opset_import[0].version == 15
    assert_acts_as_agent(path, agent, {"state.memory": ((16,), np.float32)})


@pytest.mark.slow
def test_uint8_is_only_cast_at_the_boundary():
    space = spaces.Dict(image=spaces.Box(0, 255, (16, 16, 3), np.uint8), flags=spaces.MultiBinary(2))
    agent = zoo.load(train_tiny("ppo", partial(Noise, space), frame_stack=2, steps=32).path)
    path = zoo.export(agent, "agent.onnx", opset=15)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    uint8_names = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8}
    frames = {f"{prefix}.frames.obs.{leaf}" for prefix in ("state", "next_state") for leaf in space}
    assert uint8_names == {"obs.image", *frames}
    assert {node.op_type for node in graph.node if uint8_names & {*node.input, *node.output}} == {"Cast"}
    zeros = {f"state.{name}": tensor.numpy() for name, tensor in agent.policy.make_initial_state(1).items()}
    assert_acts_as_agent(path, agent, {name: (array.shape[1:], array.dtype) for name, array in zeros.items()})
