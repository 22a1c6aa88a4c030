"""SAC (Haarnoja et al. 2018) on replayed sequences, with discrete actions as in Christodoulou 2019."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.distributed import Window, WindowLearner
from zoo.nn import Observation, Task, compute_vtrace_correction, masked_mean, n_step_returns
from zoo.plugin import Adam, Choice, Target, add_temperature_loss, make_log_temperature
from zoo_sac_dist import SacDistSettings
from zoo_sac_dist.actions import Branches, make_uniform_categorical
from zoo_sac_dist.actor import BranchedActor
from zoo_sac_dist.critics import Critics, compute_squared_errors
from zoo_sac_dist.exploration import Curiosity, RandomNetworkDistillation
from zoo_sac_dist.prediction import Prediction, sum_aligned_gradients

# Keeps an importance weight finite, whatever its caps are.
MAX_LOG_RATIO = 20.0


class PolicySample(NamedTuple):
    """The policy's continuous sample, the probability of each choice, and the entropy of each kind of action."""

    sample: Tensor | None
    probabilities: Tensor | None
    entropies: dict[str, Tensor]


class SacDist(WindowLearner[SacDistSettings]):
    actor: BranchedActor
    acting_modules = ("actor", "novelty")

    def __init__(self, task: Task, settings: SacDistSettings) -> None:
        super().__init__(task, settings)
        actor, perception, rate = self.actor, self.actor.perception, self.scalars.learning_rate
        self.codec, sizes = perception.codec, (perception.size, perception.codec.size)

        choices = () if settings.q_learning else task.choices
        shapes = [(task.continuous, choices)] if settings.joint_critic else [(task.continuous, ()), (0, choices)]
        self.critics = [Critics(perception.size, *shape, settings) for shape in shapes if any(shape)]
        self.critics += [actor.choice_values] if actor.choice_values else []
        self.targets = [Target(critics) for critics in self.critics]
        self.networks = nn.ModuleList([*self.critics, *self.targets])
        self.target_perception = Target(perception)
        self.critic_optimizer = Adam(self.critics, rate)
        self.encoder_optimizer = Adam(perception, rate) if perception.is_trained else None

        heads = {"continuous": actor.continuous_head, "discrete": actor.discrete_head}
        kinds = [kind for kind, head in heads.items() if head]
        self.log_temperatures = nn.ParameterDict({kind: make_log_temperature(settings) for kind in kinds})
        trained = [*filter(None, heads.values()), *self.log_temperatures.values()]
        self.actor_optimizer = Adam(trained, rate) if trained else None

        self.prediction = Prediction(task, perception, settings, rate) if settings.prediction else None
        self.curiosity = Curiosity(*sizes, settings, rate) if settings.curiosity else None
        self.novelty = RandomNetworkDistillation(*sizes, settings) if settings.rnd else None
        self.novelty_optimizer = Adam(self.novelty, rate) if self.novelty else None

    @staticmethod
    def build_actor(task: Task, settings: SacDistSettings) -> BranchedActor:
        return BranchedActor(task, settings)

    def explore(self, obs: Observation, memory: Tensor) -> Choice:
        state, next_memory = self.actor.perception.step(obs, memory)
        noise = torch.maximum(self.scalars.noise, self.actor_noise)
        probability = torch.maximum(noise, self.scalars.epsilon) if self.settings.q_learning else noise
        behaviour = (
            self.actor.compute_branches(state, obs).add_noise(noise, probability, self.task, obs).to_distribution()
        )
        action = behaviour.sample()
        if self.novelty:
            others = [behaviour.sample() for _ in range(self.settings.rnd_candidates - 1)]
            candidates = torch.stack([action, *others])
            most_novel = self.novelty.forward(state, self.codec.forward(candidates)).argmax(0)
            action = candidates.take_along_dim(most_novel[None, :, None], 0)[0]
        return self.make_choice(action, behaviour.log_prob(action), memory, next_memory)

    def follow(self, obs: Observation, memory: Tensor, action: Tensor) -> Choice:
        log_prob = torch.full((len(action),), -math.log(2) * self.task.continuous, device=action.device)
        if self.task.choices:
            log_prob = log_prob - make_uniform_categorical(self.task, obs, action.unsqueeze(-1)).entropy()
        next_memory = self.actor.perception.step(obs, memory)[1] if self.memory_size else memory
        return self.make_choice(action, log_prob, memory, next_memory)

    def make_choice(self, action: Tensor, log_prob: Tensor, memory: Tensor, next_memory: Tensor) -> Choice:
        extras = {"log_prob": log_prob, "memory": memory} if self.memory_size else {"log_prob": log_prob}
        return Choice(action, self.actor.remember(next_memory, action), extras)

    def update(self, batch: Window) -> dict[str, Tensor]:
        settings, burn_in = self.settings, self.settings.burn_in_steps
        if self.every(settings.target_every):
            self.target_perception.update(self.scalars.tau)
            for target in self.targets:
                target.update(self.scalars.tau)

        steps, state_count = batch.after(burn_in), settings.n_step + 1
        action = self.codec.forward(steps.action)
        states = self.actor.perception.compute_states(
            batch, burn_in, state_count if self.prediction or settings.q_learning else 1
        )
        target_states = self.target_perception.network.compute_states(batch, burn_in, state_count)
        state, metrics, reward = states[0].detach(), {}, steps.reward
        if self.curiosity:
            bonus = self.scalars.curiosity_strength * self.curiosity.learn(target_states, action, steps.valid)
            reward, metrics["curiosity_bonus"] = reward + bonus, masked_mean(bonus, steps.valid)

        returns = self.compute_returns(steps._replace(reward=reward), states, target_states)
        metrics["critic_loss"] = critic_loss = self.compute_critic_loss(states[0], target_states[0], action[0], returns)
        prediction_losses = {}
        if self.prediction:
            prediction_losses = self.prediction.compute_losses(
                steps, action, states, target_states, self.scalars.transition_kl
            )
        self.update_critics(critic_loss, list(prediction_losses.values()))

        if self.actor_optimizer:
            loss, actor_metrics = self.compute_actor_loss(
                state, {name: values[0] for name, values in steps.obs.items()}
            )
            self.actor_optimizer.minimize(loss)
            metrics |= actor_metrics
        if self.novelty and self.novelty_optimizer:
            metrics["rnd_loss"] = self.novelty.forward(state, action[0]).mean()
            self.novelty_optimizer.minimize(metrics["rnd_loss"])
        return metrics | prediction_losses

    @torch.no_grad()
    def compute_returns(self, steps: Window, states: Tensor, target_states: Tensor) -> list[Tensor]:
        """Return the regression target of the first step, `[batch]`, for each ensemble of critics."""
        next_states, next_obs = target_states[1:], {name: values[1:] for name, values in steps.obs.items()}
        policy = self.actor.compute_branches(next_states, next_obs)
        policy_sample, gamma = self.sample_policy(policy), self.scalars.gamma
        if is_multistep := len(steps.action) > 1:
            log_probs = self.compute_log_probs(policy, steps.action[1:])
            ratio = (sum(log_probs.values()) - steps.extras["log_prob"][1:]).clamp_max(MAX_LOG_RATIO).exp()
            ratio, decay = ratio * steps.valid[1:], gamma * self.scalars.trace_lambda
        returns = []
        for critics, target in zip(self.critics, self.targets, strict=True):
            if critics is self.actor.choice_values:
                returns.append(
                    self.compute_double_q_return(steps, critics, target.network, states[-1], target_states[-1])
                )
                continue
            value = self.compute_soft_value(target.network, next_states, policy_sample)
            one_step = steps.reward + gamma * value * ~steps.terminated
            returns.append(one_step[0])
            if is_multistep:
                errors = one_step[1:] - self.weight_by_temperature(critics, log_probs) - value[:-1]
                correction = compute_vtrace_correction(errors, ratio, decay, self.scalars.rho_cap, self.scalars.c_cap)
                returns[-1] = one_step[0] + correction
        return returns

    def compute_double_q_return(
        self, steps: Window, critics: Critics, target: Critics, state: Tensor, target_state: Tensor
    ) -> Tensor:
        """Return the Double DQN target: each critic selects, and its target evaluates (van Hasselt et al. 2016)."""
        last_obs = {name: values[-1] for name, values in steps.obs.items()}
        best = self.codec.one_hot(self.task.categorical(critics.forward(state), last_obs).mode())
        value = critics.compute_subset_minimum(critics.compute_expectation(target.forward(target_state), best))
        is_last = ~torch.cat([steps.valid[1:], torch.zeros_like(steps.valid[:1])])
        return n_step_returns(steps.reward, value, steps.terminated, is_last, self.scalars.gamma)[0]

    def compute_critic_loss(self, state: Tensor, target_state: Tensor, action: Tensor, returns: list[Tensor]) -> Tensor:
        losses = []
        for critics, target, expected_return in zip(self.critics, self.targets, returns, strict=True):
            value, target_value = critics.compute_expectation(critics.forward(state, action), action), None
            if self.settings.critic_clip and critics.continuous:
                target_value = critics.compute_expectation(target.network.forward(target_state, action), action)
            losses.append(compute_squared_errors(value, expected_return, target_value, self.scalars.critic_clip).mean())
        return sum(losses[1:], losses[0])

    def update_critics(self, loss: Tensor, prediction_losses: list[Tensor]) -> None:
        encoder = self.encoder_optimizer
        if not (encoder and self.prediction):
            Adam.minimize_together([self.critic_optimizer, *filter(None, [encoder])], loss)
            return
        main, *others = (encoder.gradient(each, retain_graph=True) for each in (loss, *prediction_losses))
        Adam.minimize_together([self.critic_optimizer, self.prediction.optimizer], sum(prediction_losses, loss))
        encoder.step(sum_aligned_gradients(main, others))

    def compute_actor_loss(self, state: Tensor, obs: Observation) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the sum of the policy loss and the temperature losses, and the metrics to log."""
        policy_sample = self.sample_policy(self.actor.compute_branches(state, obs))
        values = [
            self.compute_soft_value(each, state, policy_sample)
            for each in self.critics
            if each is not self.actor.choice_values
        ]
        loss = -sum(values[1:], values[0]).mean()
        metrics = {"actor_loss": loss}
        for kind, entropies in policy_sample.entropies.items():
            entropy, temperature = entropies.detach().mean(), self.log_temperatures[kind].exp()
            loss = add_temperature_loss(loss, temperature, entropy, self.compute_target_entropy(kind, state, obs))
            metrics |= {f"{kind}_entropy": entropy, f"{kind}_temperature": temperature}
        return loss, metrics

    def compute_target_entropy(self, kind: str, state: Tensor, obs: Observation) -> Tensor:
        if kind == "continuous":
            return self.scalars.target_entropy
        # Under a mask, the maximum entropy is that of the allowed choices.
        return (
            self.scalars.choice_entropy * make_uniform_categorical(self.task, obs, state.unsqueeze(-1)).entropy().mean()
        )

    def sample_policy(self, policy: Branches) -> PolicySample:
        sample, probabilities, entropies = None, None, {}
        if policy.continuous:
            sample, log_prob = policy.continuous.sample_with_log_prob()
            entropies["continuous"] = -log_prob
        if policy.discrete and self.actor.discrete_head:
            probabilities, entropies["discrete"] = (
                self.codec.flatten_probabilities(policy.discrete),
                policy.discrete.entropy(),
            )
        return PolicySample(sample, probabilities, entropies)

    def compute_soft_value(self, critics: Critics, state: Tensor, policy_sample: PolicySample) -> Tensor:
        """Return E[min Q - temperature * log pi]: exact over choices, and from one sample of continuous actions."""
        minimum = critics.compute_subset_minimum(critics.forward(state, policy_sample.sample))
        return critics.compute_expectation(minimum, policy_sample.probabilities) + self.weight_by_temperature(
            critics, policy_sample.entropies
        )

    def weight_by_temperature(self, critics: Critics, terms: dict[str, Tensor]) -> Tensor:
        """Return the sum of temperature times term, over the kinds of action that `critics` evaluate."""
        kinds = ["continuous"] * bool(critics.continuous) + ["discrete"] * bool(critics.choices)
        weighted_terms: list[Tensor] = [self.log_temperatures[kind].detach().exp() * terms[kind] for kind in kinds]
        return sum(weighted_terms[1:], weighted_terms[0])

    def compute_log_probs(self, policy: Branches, action: Tensor) -> dict[str, Tensor]:
        """Return log pi(action) for each kind of action. `policy` has one extra time step, which has no action."""
        padded, size = torch.cat([action, action[-1:]]), self.task.continuous
        log_probs = {}
        if policy.continuous:
            log_probs["continuous"] = policy.continuous.log_prob(padded[..., :size])[:-1]
        if policy.discrete:
            log_probs["discrete"] = policy.discrete.log_prob(padded[..., size:].long())[:-1]
        return log_probs
