"""Ablations of sac-dist's components. Each `measure_` function takes a seed and returns its measurements.

The tests assert on these figures, and benchmarks/sac_dist_demos.py prints them for several seeds.
"""

import math
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch
from gymnasium import spaces

from fake_ray import use_fake_ray
from sac_dist_support import advance_until, open_cluster_runner, open_window_loop
from sac_dist_tasks import (
    UNIT,
    Bandit,
    Chain,
    Corridor,
    Grid,
    PointMass,
    Recall,
    make_hybrid_bandit,
    make_quadratic_bandit,
)
from support import run_to_completion
from toy_envs import Reach
from zoo.agents.evaluation import Evaluator
from zoo.data.samplers.windows import read_windows
from zoo_sac_dist.critics import compute_squared_errors

# The thresholds and the documented figures are for raw rewards, so `reward_scale=auto` must not rescale them.
SMALL = {"hidden": [32], "batch_size": 64, "learning_rate": 1e-2, "tau": 0.1, "warmup_steps": 100, "reward_scale": 1}


@contextmanager
def open_trained_loop(env, seed, updates, **settings):
    settings = SMALL | settings
    steps = settings["warmup_steps"] + round(updates / settings.get("updates_per_step", 1))
    with open_window_loop(env, seed=seed, steps=steps, **settings) as loop:
        yield run_to_completion(loop)


def evaluate_policy(loop, episodes=100):
    with closing(Evaluator(loop.plan.env_config)) as evaluator:
        return evaluator.score(loop.policy, episodes, 10_000).mean_return


def read_all_windows(loop):
    settings, sampler = loop.learner.settings, loop.sampler
    raw = read_windows(sampler.buffer, np.arange(len(sampler.buffer)), settings.burn_in_steps, settings.n_step)
    return sampler.make_batch(sampler.to_tensors(raw))


def compute_action_values(learner, obs, action=None):
    """Return the outputs of the first ensemble of critics, for a feedforward agent."""
    return learner.critics[0](learner.actor.perception.step(obs, None)[0], action).detach()


def measure_memory(seed):
    """Return the fraction of cues recalled."""
    results = {}
    for name, settings in {"on": {"recurrent": True, "burn_in": 5, "state_size": 16}, "off": {}}.items():
        with open_trained_loop(Recall, seed, 300, updates_per_step=0.5, **settings) as loop:
            results[name] = evaluate_policy(loop, 200)
    return results


def measure_n_step(seed):
    """Return the value of the chain's first state after 80 updates. The true value is 0.99^19 = 0.83."""
    results = {}
    cases = {"on": {"n_step": 10}, "off": {}, "lambda 0": {"n_step": 10, "trace_lambda": 0}}
    for name, settings in cases.items():
        settings = {"trace_lambda": 1, "rho_cap": 10, "c_cap": 10, "noise": 1, "tau": 0.05} | settings
        with open_trained_loop(Chain, seed, 80, **settings, temperature=0.001, learn_temperature=False) as loop:
            results[name] = compute_action_values(loop.learner, {"obs": torch.tensor([0])}).mean().item()
    return results


def measure_vtrace(seed):
    """Return the target's bias from the exact soft Q, with untrained critics and a policy far from the behaviour."""
    settings = {"n_step": 3, "trace_lambda": 1, "rho_cap": 1e6, "c_cap": 1e6, "gamma": 0.9, "temperature": 0.1}
    settings |= {"n_envs": 50, "steps": 600, "warmup_steps": 601, "reward_scale": 1}
    with open_window_loop(partial(Chain, 3, rewards_action=True), seed=seed, **settings) as loop:
        learner, batch = run_to_completion(loop).learner, read_all_windows(loop)
    with torch.no_grad():
        learner.actor.discrete_head.bias1[1] += 2  # The behaviour was uniform.
        policy = learner.actor({"obs": torch.tensor([1, 2])})
        gains = policy.log_probs.exp()[:, 0, 1] + 0.1 * policy.entropy()
        exact = batch.reward[0] + 0.9 * gains[0] + 0.81 * gains[1]
        states = learner.actor.perception.compute_states(batch, 0, 4)
        as_if_on_policy = {"log_prob": learner.actor.compute_branches(states[:3], {}).discrete.log_prob(batch.action)}
    # Each of the eight episodes is equally likely, so one window of each gives the exact expectation.
    starts = {tuple(batch.action[:, row, 0].tolist()): row for row in range(600) if batch.obs["obs"][0, row] == 0}
    assert len(starts) == 8
    windows = {"on": batch, "off": batch._replace(extras=as_if_on_policy)}
    errors = {name: learner.compute_returns(each, states, states)[0] - exact for name, each in windows.items()}
    return {name: abs(error[list(starts.values())].mean().item()) for name, error in errors.items()}


def measure_ensemble(seed):
    """Return the mean of the minimum over subsets of ten critics, on a bandit whose reward is pure noise."""
    with open_trained_loop(partial(Bandit, UNIT, lambda _, rng: rng.normal()), seed, 30, critics=10) as loop:
        critics, results = loop.learner.critics[0], {}
        outputs = compute_action_values(loop.learner, {"obs": torch.zeros(50, 1)}, torch.linspace(-1, 1, 50)[:, None])
        for critics.subset in (1, 2, 10):
            results[f"subset {critics.subset}"] = np.mean(
                [critics.compute_subset_minimum(outputs).mean() for _ in range(300)]
            ).item()
    return results


def measure_temperature(seed):
    """Return the entropy's distance from its target, for each kind of action."""
    space, results = spaces.Tuple([UNIT, spaces.Discrete(4)]), {}
    bandit = partial(Bandit, space, lambda action, _: -((action[0][0] - 0.3) ** 2) + 0.05 * action[1])
    for name, learns in {"on": True, "off": False}.items():
        settings = {"learn_temperature": learns, "temperature": 0.2, "learning_rate": "3e-2..3e-3"}
        with open_trained_loop(bandit, seed, 600 if learns else 150, **settings) as loop, torch.no_grad():
            policy = loop.learner.actor({"obs": torch.zeros(4000, 1)})
            results[f"continuous {name}"] = abs(policy.continuous.entropy().mean().item() + 1)
            results[f"discrete {name}"] = abs(policy.discrete.entropy().mean().item() - 0.5 * math.log(4))
    return results


def measure_clipping(seed):
    """Return the gradient towards a target of 10, for values 0.1 and 0.3 from the target network's, at clip 0.2."""
    target_value, results = torch.randn(1, generator=torch.Generator().manual_seed(seed)), {}
    for name, reference in {"on": target_value, "off": None}.items():
        value = (target_value + torch.tensor([0.1, 0.3])).requires_grad_()
        compute_squared_errors(value, target_value + 10, reference, torch.tensor(0.2)).sum().backward()
        results[f"within {name}"], results[f"past {name}"] = value.grad.abs().tolist()
    return results


def measure_hybrid(seed):
    """Return the episode return, at most 1, with one critic for both kinds of action and with a head for each.

    In the last case the best continuous action is the same for every arm.
    """
    results = {}
    cases = {"joint": (True, -0.5), "separate": (False, -0.5), "separate, one setting": (False, 0.5)}
    for name, (is_joint, other) in cases.items():
        with open_trained_loop(
            partial(make_hybrid_bandit, other), seed, 300, joint_critic=is_joint, warmup_steps=300
        ) as loop:
            results[name] = evaluate_policy(loop, 1)
    return results


def measure_q_learning(seed):
    """Return the maximum distance of an action value from value iteration's."""
    exact = np.zeros((9, 4))
    for _ in range(10):
        for cell, action in np.ndindex(8, 4):
            reached = Grid.move(cell, action)
            exact[cell, action] = 1 if reached == 8 else 0.9 * exact[reached].max()
    results = {}
    for name, is_on in {"on": True, "off": False}.items():
        with open_trained_loop(
            Grid, seed, 300, q_learning=is_on, gamma=0.9, warmup_steps=500, learn_temperature=False
        ) as loop:
            results[name] = (
                np.abs(compute_action_values(loop.learner, {"obs": torch.arange(8)}).numpy() - exact[:8]).max().item()
            )
    return results


def _evaluate_prediction(loop):
    learner, batch = loop.learner, read_all_windows(loop)
    with torch.no_grad():
        states = learner.actor.perception.compute_states(batch, 0, 2)
        losses = learner.prediction.compute_losses(batch, batch.action, states, states, torch.tensor(0.0))
        std = learner.prediction.predict_next_state(states, batch.action, batch.obs).log_std.exp().mean()
    return {name: loss.item() for name, loss in losses.items()} | {"std": std.item()}


def measure_prediction(seed):
    """Return the decoders' errors before and after training, and the predicted std with and without the KL term."""
    measured = {}
    for name, (updates, weight) in {"before": (1, 0.8), "after": (120, 0.8), "no KL": (120, 0.0)}.items():
        with open_trained_loop(PointMass, seed, updates, prediction=True, state_size=4, transition_kl=weight) as loop:
            measured[name] = _evaluate_prediction(loop)
    errors = {
        f"{key} {when}": measured[when][f"{key}_loss"]
        for key in ("reward", "observation")
        for when in ("before", "after")
    }
    return errors | {"std with KL": measured["after"]["std"], "std without": measured["no KL"]["std"]}


def measure_extra_data(seed):
    """Return the transition model's negative log-likelihood with and without the wind, and its effect on actions."""
    results = {}
    for name, is_given in {"on": True, "off": False}.items():
        settings = {"prediction": True, "state_size": 4, "transition_kl": 0, "predict_extra_data": is_given}
        with open_trained_loop(
            partial(PointMass, 0.8), seed, 150, extra_data=["wind"], warmup_steps=400, **settings
        ) as loop:
            results[name] = _evaluate_prediction(loop)["transition_loss"]
            winds = {"obs.position": torch.full((2, 1), 0.3), "obs.wind": torch.tensor([[-1.0], [1.0]])}
            results["effect on actions"] = loop.policy(winds, {})[0][0].diff(dim=0).abs().item()
    return results


def measure_curiosity(seed):
    """Return the number of corridor cells visited, and the first cell's bonus before and after training."""
    results = {}
    for name, is_on in {"on": True, "off": False}.items():
        settings = {"curiosity": is_on, "temperature": 0.01, "learn_temperature": False, "gamma": 0.9, "n_step": 3}
        with open_window_loop(Corridor, seed=seed, steps=1000, max_episode_steps=50, **SMALL | settings) as loop:
            if is_on:
                results["first bonus"] = _compute_initial_cell_bonus(loop.learner)
            results[name] = len(np.unique(run_to_completion(loop).sampler.buffer.frames["obs"]))
            if is_on:
                results["last bonus"] = _compute_initial_cell_bonus(loop.learner)
    return results


def _compute_initial_cell_bonus(learner):
    start = torch.eye(Corridor.LENGTH)[:1]
    return 0.5 * (learner.curiosity.model(torch.cat([start, torch.eye(2)[:1]], 1)) - start).square().sum().item()


def measure_rnd(seed):
    """Return the fraction of positive actions, after training the predictor only on negative ones."""
    results = {}
    for name, settings in {"on": {"rnd": True}, "one candidate": {"rnd": True, "rnd_candidates": 1}, "off": {}}.items():
        with open_window_loop(make_quadratic_bandit, seed=seed, **SMALL, **settings) as loop:
            learner = loop.learner
            for _ in range(100 if learner.novelty else 0):
                learner.novelty_optimizer.minimize(learner.novelty(torch.zeros(1, 1), -torch.rand(64, 1)).mean())
            torch.manual_seed(seed)
            with torch.no_grad():
                action = learner.explore({"obs": torch.zeros(2000, 1)}, torch.zeros(2000, 0)).action
            results[name] = (action > 0).float().mean().item()
    return results


def measure_normalization(seed):
    """Return the mean absolute error for a target that is observed as target * 1000 + 5000."""
    results = {}
    for name, is_on in {"on": True, "off": False}.items():
        with open_trained_loop(partial(Reach, 1000, 5000), seed, 250, normalize_observations=is_on) as loop:
            results[name] = -evaluate_policy(loop)
    return results


def measure_actor_noise(seed):
    """Return each of three actors' rate of random actions: twice the rate of the action that its policy excludes."""
    bandit = partial(Bandit, spaces.Discrete(2), lambda *_: 0)
    settings = {"actors": 3, "actor_noise_step": 0.25, "actor_noise_limit": 0.4, "n_envs": 50, "steps": 10**6}
    with use_fake_ray() as ray, open_cluster_runner(bandit, seed=seed, warmup_steps=10**6, **settings) as runner:
        advance_until(runner, lambda: runner.step >= 2000)
        deterministic_weights = {"learner.actor.discrete_head.bias1": np.float32([50, 0])}
        chunks = [
            [ray.get_role(f"Actor {number}").collect(10, deterministic_weights) for _ in range(8)]
            for number in range(3)
        ]
    actions = [[segment.records["action"] for chunk in each for segment in chunk.segments] for each in chunks]
    return {f"noise {noise}": 2 * np.mean(taken).item() for noise, taken in zip((0, 0.25, 0.4), actions, strict=True)}


def measure_evolver(seed):
    """For a learner with a learning rate of 0, return its score with and without evolution, and when it retires."""
    settings = SMALL | {"learners": 3, "actors": 3, "draws": ["learning_rate choice 0 0.003"], "warmup_steps": 20}
    settings |= {
        "evolve_episodes": 2,
        "chunk_steps": 4,
        "sync_every": 1,
        "retire_behind": 1,
        "eval_episodes": 1,
        "steps": 3000,
        "learn_temperature": False,
        "temperature": 0.001,
    }
    # More is always better, so a learner that learns keeps gaining on one that has stopped.
    bandit, results = partial(Bandit, UNIT, lambda action, _: action[0]), {}
    for name, evolves in {"on": True, "off": False}.items():
        with use_fake_ray(), open_cluster_runner(bandit, seed=seed, evolve=evolves, **settings) as runner:
            runner.evolution["drawn"] = [{"learning_rate": rate} for rate in ("0", "0.003", "0.003")]
            stalled = runner.learners[0]
            while not runner.is_finished and stalled.service.start_count < 2 and (evolves or runner.step < 300):
                results[name] = stalled.score
                runner.advance()
            if evolves:
                results["retired in generation"] = (
                    runner.counts["generations"] if stalled.service.start_count > 1 else np.inf
                )
    return results


DEMONSTRATIONS = [function for name, function in list(globals().items()) if name.startswith("measure_")]
