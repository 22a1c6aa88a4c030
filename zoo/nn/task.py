"""The description of an environment's spaces from which networks are built."""

import copy

from torch import Tensor

from zoo.envs.spaces import ACTION_MASK, Layout, Space, get_observed_leaves
from zoo.nn.distributions import Categorical
from zoo.nn.encoders import Encoder, EncoderFactory, Observation
from zoo.nn.images import ImageScaler


class Task:
    """The sizes and encoders that networks need, for any observation and action space.

    An action is one tensor, `[..., action_size]`: `continuous` dimensions in [-1, 1], then one index for each element
    of `choices`, which holds the discrete dimensions' numbers of choices. It is int64 if it holds only indices, and
    float32 otherwise.

    Args:
        observation_space: The environment's observation space.
        action_space: The environment's action space.
        frame_stack: The number of stacked observations.
        action_mask: Whether observations include an action mask.
        encoder: A factory, `encoder(space)`, of custom networks to replace the default encoder.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        frame_stack: int = 1,
        action_mask: bool = False,
        encoder: EncoderFactory | None = None,
    ) -> None:
        self.observations, self.actions = Layout(observation_space, "obs"), Layout(action_space, "action")
        self.leaves = get_observed_leaves(observation_space, action_space, action_mask)
        self.frame_stack, self.custom_encoder = frame_stack, encoder
        self.continuous = sum(leaf.size for leaf in self.actions.leaves if not leaf.is_choice)
        self.choices = tuple(count for leaf in self.actions.leaves if leaf.is_choice for count in leaf.choices)
        self.image_scalers: dict[str, ImageScaler] = {}

    @property
    def action_kind(self) -> str:
        """`"continuous"`, `"discrete"` or `"hybrid"`."""
        return "hybrid" if self.continuous and self.choices else "continuous" if self.continuous else "discrete"

    @property
    def has_bounded_actions(self) -> bool:
        """Whether all continuous action dimensions have finite bounds."""
        return all(leaf.is_choice or leaf.bounded.all() for leaf in self.actions.leaves)

    @property
    def has_images(self) -> bool:
        """Whether any leaf of the observation is an image."""
        return any(leaf.kind == "image" for leaf in self.leaves)

    def encoder(self, embedding: int = 0) -> Encoder:
        """Return a new `Encoder`, with the custom network if there is one.

        Args:
            embedding: The embedding size for integer observations; 0 is one-hot.
        """
        return Encoder(self.observations, self.frame_stack, self.custom_encoder, embedding, self.image_scalers)

    def with_encoder(self, factory: EncoderFactory) -> Task:
        """Return a copy of this task whose encoders use the network `factory(space)`."""
        task = copy.copy(self)
        task.custom_encoder = factory
        return task

    def with_image_scalers(self, clip: float) -> Task:
        """Return a copy of this task with new image scalers, which its encoders share. They clip to [-clip, clip]."""
        task = copy.copy(self)
        task.image_scalers = {leaf.name: ImageScaler(leaf, clip) for leaf in self.leaves if leaf.kind == "image"}
        return task

    def categorical(self, logits: Tensor, obs: Observation) -> Categorical:
        """Return a `Categorical` over `choices`, masked if `obs` has an action mask.

        Args:
            logits: Shaped `[..., sum(choices)]`.
            obs: The observation, with the same leading axes.
        """
        return Categorical(logits, self.choices, obs.get(ACTION_MASK))
