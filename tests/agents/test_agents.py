import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import zoo
from support import train_tiny
from zoo.envs.space_json import space_from_json, space_to_json

FAST_SETTINGS = settings(
    max_examples=80, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(scope="module")
def agent_path(tmp_path_factory):
    return train_tiny("td3", "Pendulum-v1", frame_stack=2, out=tmp_path_factory.mktemp("run")).path / "agent"


@pytest.fixture
def directory(agent_path):
    return Path(shutil.copytree(agent_path, "agent"))


def edit_config(directory, key_path, value):
    config = inner = json.loads((directory / "config.json").read_text())
    *parents, last = key_path
    for key in parents:
        inner = inner[key]
    inner[last] = value
    (directory / "config.json").write_text(json.dumps(config))


def test_act_matches_evaluated_return(agent_path):
    agent, env = zoo.load(agent_path), gym.make("Pendulum-v1")
    for seed in (5, 6):
        agent.reset()
        (observation, _), total_reward, done = env.reset(seed=seed), 0, False
        while not done:
            observation, reward, _, done, _ = env.step(agent.act(observation))
            total_reward += reward
        assert total_reward == pytest.approx(zoo.evaluate(agent_path, episodes=1, seed=seed).mean_return)


def test_batched_act_matches_single_rows_after_row_reset(agent_path):
    first, second = np.random.default_rng(0).normal(size=(2, 3, 3))
    batched, single = zoo.load(agent_path), zoo.load(agent_path)
    batched.act(first)
    batched.reset(rows=[1])
    actions = batched.act(second)
    for row in range(3):
        single.reset()
        if row != 1:
            single.act(first[row])
        assert single.act(second[row]) == pytest.approx(actions[row], abs=1e-6)


def test_distribution_uses_environment_units(agent_path):
    agent, observation = zoo.load(agent_path), np.zeros(3)
    parameters = agent.distribution(observation)
    assert parameters["std"] == pytest.approx([0.2]) and parameters["mean"] == pytest.approx(agent.act(observation))
    discrete = zoo.load(train_tiny("ppo", "CartPole-v1").path)
    probabilities = discrete.distribution(np.ones(4))["probabilities"]
    assert probabilities.sum() == pytest.approx(1) and probabilities.argmax() == discrete.act(np.ones(4))


def test_act_rejects_wrong_observation_shape(agent_path):
    with pytest.raises(zoo.ZooError, match=r"shape \(4,\).*takes \(3,\)"):
        zoo.load(agent_path).act(np.zeros(4))


def test_checkpoints_store_own_normalizer_statistics():
    run = train_tiny("ppo", "Pendulum-v1", checkpoint_every=64, keep_checkpoints=9)
    means = [
        zoo.load(path).policy.preprocessor.normalizers["obs"].mean.tolist() for path in run.path.glob("checkpoints/*")
    ]
    assert len(means) == 5 and len(set(map(tuple, means))) == 4  # Steps 192 and 200 follow the same rollout.


def test_evaluate_reports_retired_id_and_accepts_env_override(directory):
    edit_config(directory, ["environment", "id"], "Pendulum-v0")
    with pytest.raises(zoo.ZooError, match="newest version is Pendulum-v1"):
        zoo.evaluate(directory, episodes=1)
    assert zoo.evaluate(directory, "Pendulum-v1", episodes=1).mean_length == 200
    with pytest.raises(zoo.ZooError, match="The agent observes"):
        zoo.evaluate(directory, "MountainCarContinuous-v0", episodes=1)


def test_load_accepts_bom_and_crlf_config(directory):
    path, expected = directory / "config.json", zoo.load(directory).config
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert zoo.load(directory).config == expected


def make_nested_space(depth):
    return {"type": "Tuple", "spaces": [make_nested_space(depth - 1)] if depth else []}


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        (["format_version"], 3, "Upgrade zoo"),
        (["algorithm", "name"], "untrusted", "The algorithm 'untrusted' is missing"),
        (["settings", "hidden"], [17], r"is torch.float32 \[16\], where torch.float32 \[17\] is expected"),
        (["settings", "hidden"], [16384] * 64, "larger network than its weights"),
        (["settings", "hidden"], [10**9], "less than or equal to"),
        (["settings", "frame_stack"], 10**9, "less than or equal to"),
        (["settings", "encoder"], "untrusted:Encoder", "Unknown encoder"),
        (["observation_space", "shape"], [10**6, 10**6], "more than 16,777,216 entries"),
        (["observation_space", "dtype"], "object", "malformed"),
        (["observation_space"], make_nested_space(40), "nested more than 16 deep"),
        (["observation_space"], make_nested_space(150), "not valid UTF-8 JSON"),
        (["environment", "id"], "untrusted:Pendulum-v1", "names a module"),
        (["environment", "id"], "\x1b[2J", "malformed"),
        (["environment", "imports"], ["untrusted"], "pass imports with untrusted"),
        (["environment", "wrappers"], ["untrusted:Wrapper"], "pass wrappers with untrusted:Wrapper"),
        (["environment", "kwargs"], {"xml_file": "./model.xml"}, "pass env_kwargs with xml_file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_untrusted_config_is_rejected_without_imports(directory, monkeypatch, key_path, value, message):
    Path("untrusted.py").write_text("Wrapper = Encoder = None")
    monkeypatch.syspath_prepend(".")
    edit_config(directory, key_path, value)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.evaluate(directory, episodes=1)
    assert "untrusted" not in sys.modules


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda array: array * np.nan, "not finite"),
        (lambda array: array[:1], "where"),
        (lambda array: array.astype(np.float64), "is torch.float64"),
    ],
)
def test_load_rejects_invalid_weights(directory, change, message):
    arrays = load_file(directory / "model.safetensors")
    save_file(arrays | {"actor.mlp.bias0": change(arrays["actor.mlp.bias0"])}, directory / "model.safetensors")
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(directory)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("length", [0, 5, 100, -3])
def test_load_rejects_truncated_files(directory, name, length):
    (directory / name).write_bytes((directory / name).read_bytes()[:length])
    with pytest.raises(zoo.ZooError, match=name):
        zoo.load(directory)


def list_key_paths(data, path=()):
    children = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    return [each for key, child in children for each in [(*path, key), *list_key_paths(child, (*path, key))]]


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


@settings(FAST_SETTINGS, max_examples=250)
@given(st.data(), json_values)
def test_fuzzed_config_loads_or_raises_zoo_error(agent_path, directory, data, value):
    shutil.copy(agent_path / "config.json", directory)
    edit_config(
        directory,
        data.draw(st.sampled_from(list_key_paths(json.loads((directory / "config.json").read_text())))),
        value,
    )
    try:
        agent = zoo.load(directory)
    except zoo.ZooError as error:
        assert "\n" not in str(error)
    else:
        assert agent.action_space.contains(agent.act(np.zeros(3)))


shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@st.composite
def boxes(draw):
    shape, dtype = draw(shapes), draw(st.sampled_from([np.float32, np.float64, np.uint8, np.int64]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    low = np.asarray(rng.uniform(0, 100, shape), dtype)
    is_unbounded = np.issubdtype(dtype, np.floating) & (rng.random(shape) < 0.3)
    return spaces.Box(low, np.where(is_unbounded, np.inf, low + 9).astype(dtype), shape, dtype)


any_space = st.recursive(
    boxes()
    | st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-5, 5))
    | st.builds(spaces.MultiBinary, st.integers(1, 4) | st.just((2, 3)))
    | st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3)),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.text(max_size=3), inner, min_size=1, max_size=3).map(lambda d: spaces.Dict([*d.items()]))
    ),
    max_leaves=5,
)


@FAST_SETTINGS
@given(any_space)
def test_space_json_round_trip(space):
    text = json.dumps(space_to_json(space), allow_nan=False)
    rebuilt = space_from_json(json.loads(text))
    assert rebuilt == space and repr(rebuilt) == repr(space) and json.dumps(space_to_json(rebuilt)) == text
