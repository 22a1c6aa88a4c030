"""REINFORCE: "Simple Statistical Gradient-Following Algorithms for Connectionist RL" (Williams 1992)."""

from torch import Tensor

from zoo.nn import StochasticActor, Task, discounted_sums, masked_mean, standardize
from zoo.plugin import Adam, Learner, Rollout
from zoo_reinforce import ReinforceSettings


class Reinforce(Learner[ReinforceSettings]):
    actor: StochasticActor

    def __init__(self, task: Task, settings: ReinforceSettings) -> None:
        super().__init__(task, settings)
        self.optimizer = Adam(self.actor, self.scalars.learning_rate)

    @staticmethod
    def build_actor(task: Task, settings: ReinforceSettings) -> StochasticActor:
        return StochasticActor(task, settings.hidden, settings.activation, settings.initial_std, settings.embedding)

    def update(self, batch: Rollout) -> dict[str, Tensor]:
        # With no critic to bootstrap from, a return ends at a time limit too.
        returns = discounted_sums(batch.reward, self.scalars.gamma * ~batch.ended)
        if self.settings.standardize_returns:
            returns = standardize(returns, batch.valid)

        # Each term is summed over an episode's steps, and averaged over the episodes.
        weight = batch.valid / (batch.ended & batch.valid).sum()
        policy = self.actor.forward(batch.obs)
        policy_loss = -(weight * returns * policy.log_prob(batch.action)).sum()
        entropy = policy.entropy()
        self.optimizer.minimize(policy_loss - self.scalars.entropy_bonus * (weight * entropy).sum())
        return {"policy_loss": policy_loss, "entropy": masked_mean(entropy.detach(), batch.valid)}
