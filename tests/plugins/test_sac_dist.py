"""sac-dist in one process."""

import logging
import math
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import zoo
from sac_dist_demonstrations import compute_action_values, open_trained_loop, read_all_windows
from sac_dist_support import open_window_loop
from sac_dist_tasks import PointMass
from support import StopAt, have_same_weights, run_to_completion, train_tiny
from toy_envs import UNIT, Constant, Noise
from zoo.interop.export_check import STATE
from zoo.utils.errors import ZooError
from zoo_sac_dist.critics import Critics
from zoo_sac_dist.pendulum import PendulumNoVelocity
from zoo_sac_dist.prediction import sum_aligned_gradients

ACTIONS = {
    "continuous": spaces.Box(np.float32([0, -5]), np.float32([1, 20])),
    "discrete": spaces.Discrete(3, start=-1),
    "hybrid": spaces.Dict(arms=spaces.MultiDiscrete([2, 3]), setting=UNIT),
}
MULTIMODAL_SPACE = spaces.Dict(camera=spaces.Box(0, 255, (16, 16, 1), np.uint8), cell=spaces.Discrete(4), wind=UNIT)
ALL_COMPONENTS = {"recurrent": True, "burn_in": 2, "state_size": 8, "n_step": 3, "critics": 3, "critic_clip": 1.0}
ALL_COMPONENTS |= {
    "prediction": True,
    "curiosity": True,
    "rnd": True,
    "rnd_candidates": 3,
    "noise": 0.1,
    "target_every": 2,
}
SHORT_RUN = {"steps": 40, "warmup_steps": 30, "batch_size": 4, "threads": 1}


class Masked(Noise):
    """Masks one action in each step, in rotation."""

    def __init__(self):
        super().__init__(action_space=spaces.Discrete(3))

    def get_info(self):
        return {"action_mask": np.arange(3) != self.time % 3}

    def reset(self, **options):
        return super().reset(**options)[0], self.get_info()

    def step(self, action):
        assert action != self.time % 3
        return *super().step(action)[:4], self.get_info()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, ALL_COMPONENTS) for kind in ACTIONS),
        ("discrete", {"q_learning": True}),
        ("hybrid", ALL_COMPONENTS | {"q_learning": True}),
        ("hybrid", {"joint_critic": False, "n_step": 2, "frame_stack": 2, "prediction": True, "batch_size": 1}),
    ],
)
def test_all_spaces_and_components_train_load_and_act(kind, settings):
    run = train_tiny(
        "sac-dist", partial(Noise, MULTIMODAL_SPACE, ACTIONS[kind]), extra_data=["wind"], **SHORT_RUN | settings
    )
    agent = zoo.load(run.path)
    assert all(ACTIONS[kind].contains(agent.act(MULTIMODAL_SPACE.sample())) for _ in range(3))


@pytest.mark.parametrize("settings", [ALL_COMPONENTS, {"replay": False}])
def test_resumed_run_equals_uninterrupted_run(settings):
    settings = settings | {
        "steps": 90,
        "warmup_steps": 40,
        "log_every": 30,
        "batch_size": 4,
        "learning_rate": "1e-2..0",
    }
    uninterrupted = train_tiny("sac-dist", "Pendulum-v1", **settings)
    stopped = train_tiny("sac-dist", "Pendulum-v1", callbacks=[StopAt(60)], **settings)
    assert stopped.step == 60 and not have_same_weights(stopped, uninterrupted)
    assert have_same_weights(zoo.resume(stopped.path, progress=False), uninterrupted)


def test_local_training_does_not_require_ray(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    cli("train sac-dist PendulumNoVelocity-v1 --steps 30 --set warmup_steps=25 --set eval_every=0 --out run")
    assert zoo.load("run").act(np.float32([1, 0])).shape == (1,)
    assert "ray extra" in cli("train sac-dist Pendulum-v1 --ray local", status=1).output


@pytest.mark.parametrize("n_step", [1, 3])
def test_truncation_bootstraps(n_step):
    settings = {"gamma": 0.9, "tau": 0.5, "temperature": 1e-6, "learn_temperature": False, "learning_rate": "3e-2..0"}
    with open_trained_loop(partial(Constant, spaces.Discrete(1)), 0, 250, n_step=n_step, **settings) as loop:
        assert compute_action_values(loop.learner, {"obs": torch.zeros(1, 1)}).mean().item() == pytest.approx(
            10, abs=0.2
        )


@pytest.mark.parametrize("settings", [{}, {"q_learning": True}, {"rnd": True, "noise": 1}])
def test_action_mask_applies_in_warmup_and_under_noise(settings):
    with open_window_loop(Masked, action_mask=True, n_step=2, **SHORT_RUN | {"steps": 70} | settings) as loop:
        recorded = run_to_completion(loop).sampler.buffer.records["extra.log_prob"]
    np.testing.assert_allclose(recorded[:30], math.log(1 / 2), rtol=1e-6)


def test_recorded_log_prob_includes_noise():
    """Importance weights average 1 only if the recorded probability is the behaviour policy's."""
    with open_window_loop(partial(Noise, action_space=ACTIONS["hybrid"]), noise=0.8) as loop, torch.no_grad():
        loop.learner.actor.discrete_head.bias1[0] += 3
        obs = {"obs": torch.zeros(50_000, 1)}
        choice = loop.learner.explore(obs, torch.zeros(50_000, 0))
        ratio = (loop.learner.actor(obs).log_prob(choice.action) - choice.extras["log_prob"]).exp()
    assert ratio.mean().item() == pytest.approx(1, abs=0.02)
    assert ratio.std() > 0.5


def test_saturated_action_reaches_bound_with_finite_log_prob():
    with open_window_loop(Noise, noise=0.1) as loop, torch.no_grad():
        loop.learner.actor.continuous_head.bias1[0] = 20
        choice = loop.learner.explore({"obs": torch.zeros(1, 1)}, torch.zeros(1, 0))
        assert loop.learner.actor({"obs": torch.zeros(1, 1)}).mode().item() == 1
    assert choice.extras["log_prob"].isfinite()


def test_zero_trace_lambda_gives_one_step_target():
    with open_window_loop(
        partial(Noise, action_space=ACTIONS["discrete"]), n_step=4, trace_lambda=0, **SHORT_RUN
    ) as loop:
        learner, long = run_to_completion(loop).learner, read_all_windows(loop)
    states = learner.actor.perception.compute_states(long, 0, 5)
    first = {name: getattr(long, name)[:1] for name in ("action", "reward", "terminated", "valid")}
    short = long._replace(obs={"obs": long.obs["obs"][:2]}, **first)
    torch.testing.assert_close(
        learner.compute_returns(long, states, states), learner.compute_returns(short, states[:2], states[:2])
    )


def test_curiosity_does_not_mutate_batch_rewards():
    with open_window_loop(Noise, curiosity=True, **SHORT_RUN) as loop:
        batch = read_all_windows(run_to_completion(loop))
        rewards = batch.reward.clone()
        assert loop.learner.update(batch)["curiosity_bonus"] > 0
    assert torch.equal(batch.reward, rewards)


def test_sum_aligned_gradients_drops_opposed_gradients():
    main, aligned, opposed = torch.tensor([[1.0, 0.0], [1.0, 5.0], [-0.1, 7.0]])
    assert sum_aligned_gradients(main, [aligned, opposed]).tolist() == [2, 5]


def test_mean_equalizer_preserves_action_values():
    with open_window_loop(Noise) as loop:
        critics, state = Critics(1, 0, (2, 3), loop.learner.settings), torch.randn(4, 1)
    equalized, raw = critics(state), critics.mlp(state)
    torch.testing.assert_close(*(each[..., :2, None] + each[..., None, 2:] for each in (equalized, raw)))
    torch.testing.assert_close(equalized[..., :2].mean(-1), equalized[..., 2:].mean(-1))


def test_extra_data_masks_vector_index():
    agent = zoo.load(train_tiny("sac-dist", "Pendulum-v1", extra_data=["2"], prediction=True, **SHORT_RUN).path)
    assert agent.act(np.float32([1, 0, -5])) == agent.act(np.float32([1, 0, 5])) != agent.act(np.float32([0, 1, 5]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_subset": 3}, "more than the 2 critics"),
        ({"burn_in": 4}, "needs recurrent=true"),
        ({"q_learning": True}, "for discrete actions"),
        ({"noise": 2}, "at most 1"),
        ({"extra_data": ["rain"]}, "can name: position, wind"),
        ({"extra_data": ["wind", "position"]}, "hides the whole observation"),
        ({"replay": False, "buffer_size": 20}, "two batches"),
        ({"learners": 3}, "Set actors=3"),
        ({"draws": ["tau between 0 1"]}, "NAME uniform LOW HIGH"),
        ({"draws": ["tau uniform 0.5 0.1"]}, "LOW at most HIGH"),
        ({"draws": ["tau uniform 0 2"]}, "tau can give 2.0"),
        ({"draws": ["n_step uniform 1 5"]}, "whole number"),
        ({"draws": ["hidden choice 8 16"]}, "can't draw 'hidden'"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ZooError, match=message):
        train_tiny("sac-dist", PointMass, **settings)


def test_ray_settings_without_ray_log_warning(caplog):
    with caplog.at_level(logging.WARNING, "zoo"), open_window_loop(Noise, actors=4):
        assert "Without ray=" in caplog.text


@pytest.mark.slow
def test_traced_components_equal_eager(monkeypatch):
    """The traced graphs replace their compiled forms, which take minutes to build."""

    def run_graph(traced, inputs, name):
        graph = torch.no_grad()(traced.graph.forward)
        return lambda inputs: dict(zip(traced.outputs, graph(*traced.state, *inputs.values()), strict=True))

    monkeypatch.setattr("zoo.compiler.pipeline.compile_trace", run_graph)
    env, metrics = partial(Noise, action_space=ACTIONS["hybrid"]), {}
    settings = SHORT_RUN | ALL_COMPONENTS | {"target_every": 1, "burn_in": 1, "n_step": 2, "steps": 34}
    for engine in ("eager", "compiled"):
        with open_window_loop(env, engine=engine, **settings) as loop:
            assert run_to_completion(loop).engine_name == engine
            metrics[engine] = loop.engine.metrics
    assert metrics["compiled"] == pytest.approx(metrics["eager"], rel=1e-3)


@pytest.mark.slow
def test_bundled_recurrent_agent_scores_equally_in_onnx():
    import onnxruntime

    agent, envs = zoo.load("sac-dist", "PendulumNoVelocity-v1"), [PendulumNoVelocity() for _ in range(100)]
    session = onnxruntime.InferenceSession(zoo.export(agent, "agent.onnx"))
    obs = [env.reset(seed=10_000 + number)[0] for number, env in enumerate(envs)]
    memory, total = np.zeros((100, agent.policy.actor.memory_size), np.float32), 0
    for _ in range(200):
        actions, memory = session.run(None, {"obs": np.stack(obs), STATE + "memory": memory})
        obs, rewards, *_ = zip(*(env.step(action) for env, action in zip(envs, actions, strict=True)), strict=True)
        total += np.mean(rewards)
    assert total == pytest.approx(agent.config.score.mean_return, abs=5) and total > -170
