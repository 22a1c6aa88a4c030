"""The actor of sac-dist."""

from torch import Tensor

from zoo.nn import LOG_STD_LIMITS, Actor, Distribution, Mlp, Observation, SquashedGaussian, Task
from zoo.plugin import ZooError
from zoo_sac_dist import SacDistSettings
from zoo_sac_dist.actions import Branches, make_greedy_categorical
from zoo_sac_dist.critics import Critics
from zoo_sac_dist.state_encoder import StateEncoder


class BranchedActor(Actor):
    """Has a head for each kind of action. With `q_learning`, the first critic replaces the discrete head."""

    def __init__(self, task: Task, settings: SacDistSettings) -> None:
        super().__init__()
        if settings.q_learning and not task.choices:
            raise ZooError(f"q_learning is for discrete actions, and this environment has {task.actions.space}.")
        self.task, self.perception = task, StateEncoder(task, settings)
        self.memory_size, size = self.perception.memory_size, self.perception.size

        def make_head(outputs: int) -> Mlp | None:
            return Mlp(size, settings.hidden, outputs, settings.activation) if outputs else None

        self.continuous_head = make_head(2 * task.continuous)
        self.discrete_head = None if settings.q_learning else make_head(sum(task.choices))
        self.choice_values = Critics(size, 0, task.choices, settings) if settings.q_learning else None

    def forward(self, obs: Observation) -> Distribution:
        return self.step(obs, Tensor())[0]

    def step(self, obs: Observation, memory: Tensor) -> tuple[Distribution, Tensor]:
        state, memory = self.perception.step(obs, memory)
        return self.compute_branches(state, obs).to_distribution(), memory

    def remember(self, memory: Tensor, action: Tensor) -> Tensor:
        return self.perception.remember(memory, action)

    def compute_branches(self, state: Tensor, obs: Observation) -> Branches:
        """Return the policy for `state`, `[..., perception.size]`. `obs` is read only for its action mask."""
        continuous = discrete = None
        if self.continuous_head:
            mean, log_std = self.continuous_head.forward(state).chunk(2, -1)
            continuous = SquashedGaussian(mean, log_std.clamp(*LOG_STD_LIMITS))
        if self.discrete_head:
            discrete = self.task.categorical(self.discrete_head.forward(state), obs)
        elif self.choice_values:
            discrete = make_greedy_categorical(self.task.categorical(self.choice_values.forward(state, copy=0), obs))
        return Branches(continuous, discrete)
