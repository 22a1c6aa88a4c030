"""The settings that algorithms share. A plugin subclasses one of these and adds its own."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from zoo.config.fields import (
    Auto,
    Category,
    Count,
    Fraction,
    Layers,
    Maybe,
    NonNegative,
    Positive,
    Range,
    parse_count,
    setting,
)
from zoo.config.run_size import RunSize
from zoo.config.schedules import Schedule

if TYPE_CHECKING:
    from zoo.nn.task import Task

RUN, EVALUATION, LOGGING = Category.RUN, Category.EVALUATION, Category.LOGGING
OPTION, FIXED = Category.OPTION, Category.FIXED
DEFAULT_BURN_IN = 6
# A batched environment keeps the default rollout's size, within these limits.
MIN_BATCHED_ROLLOUT_STEPS, MAX_BATCHED_MINIBATCHES = 32, 16


class Settings(BaseModel):
    """The settings of every algorithm, as a frozen pydantic model. Subclass it directly only with a sampler or a
    runner of your own.

    The class variable `defaults` changes the defaults of inherited settings, and keeps their help and limits. A
    value there may be a function, which takes the run's `RunSize` and returns the default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, allow_inf_nan=False, defer_build=True)
    defaults: ClassVar[Mapping[str, Any]] = {}

    steps: Positive = setting(100_000, "Environment steps to train for, over all environments.", category=OPTION)
    seed: Count = setting(0, "Seeds every random generator of the run.", category=OPTION)
    goal: Maybe[float] = setting(None, "Stop once the mean return reaches this.", category=OPTION)

    gamma: Fraction = setting(0.99, "The discount of a reward for each step of delay.", (0.95, 0.98, 0.99, 0.995))
    learning_rate: Schedule = setting(1e-3, "Adam's step size.", Range(1e-4, 1e-2, log=True))
    hidden: Layers = setting((64, 64), "The widths of the hidden layers.", category=FIXED)
    activation: Literal["relu", "tanh", "elu", "silu"] = setting(
        "relu", "The hidden layers' activation.", category=FIXED
    )
    encoder: Maybe[str] = setting(None, "The name of a registered encoder for observations.", category=FIXED)
    pad_images: bool = setting(
        True, "Pad strided convolutions where they would otherwise skip an image's last rows.", category=FIXED
    )

    n_envs: Positive = setting(1, "Environments stepped in parallel.", le=2**20, category=FIXED)
    env_workers: Count = setting(
        0, "Processes that share the environments; 0 steps them in this one.", le=256, category=RUN
    )
    vector_entry_point: bool = setting(
        True, "Train on the id's vector_entry_point where it has both kinds and that loses nothing.", category=RUN
    )
    frame_stack: Positive = setting(1, "How many recent observations the agent sees.", le=128, category=FIXED)
    action_mask: bool = setting(
        False, "Choose only the actions that info['action_mask'] or action_masks() allows.", category=FIXED
    )
    normalize_observations: bool = setting(
        True, "Standardise real-valued observations as training goes.", category=FIXED
    )
    observation_scaling: Literal["robust", "plain"] = setting(
        "robust",
        "robust also suits sparse, noisy and float64 features and loose image bounds; plain is mean and std.",
        category=FIXED,
    )
    observation_clip: float = setting(10.0, "The limit on a standardised observation.", gt=0)
    normalize_rewards: bool = setting(False, "Divide rewards by the std of the discounted return.", category=FIXED)
    reward_scale: Auto[Annotated[float, Field(gt=0)]] = setting(
        None, "Multiplies rewards for learning; auto brings their size to 1. Reported returns stay raw."
    )
    reward_clip: Maybe[NonNegative] = setting(None, "The limit on a reward's size for learning, before scaling.")

    actor_warmup_updates: Auto[Count] = setting(
        None, "With --from: updates that leave the actor as it is, while the critics fit.", category=RUN
    )
    actor_ramp_updates: Auto[Count] = setting(
        None, "With --from: updates after those, over which the actor's step grows to full size.", category=RUN
    )

    eval_every: Auto[Count] = setting(None, "Steps between evaluations; 0 turns evaluation off.", category=EVALUATION)
    eval_episodes: Positive = setting(10, "Episodes in each periodic evaluation.", le=100_000, category=EVALUATION)
    final_episodes: Auto[Annotated[Positive, Field(le=100_000)]] = setting(
        None, "Episodes behind the final score: 100 on Gymnasium's simulators, else eval_episodes.", category=EVALUATION
    )
    log_every: Auto[Positive] = setting(None, "Steps between rows of metrics.", category=LOGGING)
    checkpoint_every: Auto[Count] = setting(
        None, "Steps between checkpoints; auto goes by time, and 0 saves only when the run stops.", category=LOGGING
    )
    keep_checkpoints: Positive = setting(2, "How many of the newest checkpoints are kept.", category=LOGGING)

    engine: Literal["auto", "eager", "compiled"] = setting(
        "auto", "How updates run; auto compiles long runs.", category=OPTION
    )
    precision: Literal["fp32", "bf16"] = setting(
        "fp32", "The precision of matmuls between hidden layers.", category=RUN
    )
    device: str = setting(
        "auto", "The torch device that learns; auto is the CPU, and says where a GPU suits.", category=OPTION
    )
    threads: Auto[Annotated[Positive, Field(le=1024)]] = setting(
        None, "Threads for torch; auto suits the networks.", category=RUN
    )

    @classmethod
    def get_names(cls, category: Category) -> set[str]:
        """Return the names of the settings that this class or a base declares with `category`."""
        fields = [item for base in cls.__mro__ if issubclass(base, Settings) for item in base.model_fields.items()]
        return {
            name for name, field in fields for each in field.metadata if isinstance(each, Category) and category in each
        }

    @classmethod
    def get_derived_names(cls) -> set[str]:
        """Return the names of the settings whose defaults follow the `RunSize`."""
        return {name for name, value in cls._get_class_defaults().items() if callable(value)}

    @property
    def default_sampler(self) -> str | None:
        """The `module:Class` of the sampler to use where the `Algorithm` names none."""
        return None

    def adapt_to_run(self, allows_one_env: bool, chosen: Collection[str]) -> Self:
        """Return these settings as the run will record them. Override it to resolve an `auto` before anything is built.

        Args:
            allows_one_env: Whether the run has promised to make only one instance of the environment.
            chosen: The names of the settings that the user gave.
        """
        return self.model_copy(update={"n_envs": 1}) if allows_one_env and "n_envs" not in chosen else self

    def adapt_to_env_count(self, env_count: int, chosen: Collection[str]) -> Self:
        """Return these settings for a batched environment. Override it to scale defaults with the batch.

        Args:
            env_count: The environment's `num_envs`, which becomes `n_envs`.
            chosen: The names of the settings that the user, a preset or the start agent gave.
        """
        return self.model_copy(update={"n_envs": env_count})

    def adapt_to_task(self, task: Task) -> Self:
        """Return these settings as the learner and `build_actor` will see them.

        Override it to resolve an `auto` that depends on the spaces or on another setting. Files keep the `auto`.
        """
        return self

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        defaults = cls._get_class_defaults()
        size = RunSize(steps=cls.model_fields["steps"].default, n_envs=1)
        for name in RunSize._fields:
            default = defaults.get(name, cls.model_fields[name].default)
            with suppress(ValueError):  # The field's own validation reports an invalid value.
                count = parse_count(values.get(name, default(size) if callable(default) else default))
                size = size._replace(**{name: max(count, 1)})
        return {name: value(size) if callable(value) else value for name, value in defaults.items()} | values

    @classmethod
    def _get_class_defaults(cls) -> dict[str, Any]:
        return {name: value for base in reversed(cls.__mro__) for name, value in vars(base).get("defaults", {}).items()}


class OffPolicySettings(Settings):
    """For an update that takes `Transitions` from replay."""

    defaults: ClassVar = {"hidden": (128, 128)}

    batch_size: Positive = setting(128, "Transitions in each update.", (64, 128, 256), le=2**20)
    buffer_size: Positive = setting(1_000_000, "The most steps that replay holds.", le=2**30)
    replay_recency: float = setting(
        0.0,
        "Replay draws a step in proportion to its rank, from the oldest, to this power; 0 is uniform.",
        ge=0,
        le=100,
    )
    warmup_steps: Count = setting(1_000, "Steps of uniformly random actions before learning starts.")
    warmup_hold: Auto[Positive] = setting(
        1, "Steps for which a warm-up action is held, on average; auto holds it only while no reward is positive."
    )
    updates_per_step: float = setting(1.0, "Updates for each environment step; 0.25 is one in four.", gt=0)
    update_every: Positive = setting(1, "Steps of each environment between rounds of updates.")
    n_step: Positive = setting(1, "Rewards summed before a target bootstraps.", (1, 3, 5), le=1000)

    @property
    def default_sampler(self) -> str:
        return "zoo.plugin:ReplaySampler"


class SequenceSettings(OffPolicySettings):
    """For an update that takes a `Window` of consecutive steps from replay."""

    recurrent: bool = setting(False, "Give the agent a memory of its observations and actions.", category=FIXED)
    burn_in: Auto[Count] = setting(
        None, f"Earlier steps that refresh the memory in an update; auto is {DEFAULT_BURN_IN}."
    )
    replay: bool = setting(True, "Sample from replay; without it, each step is learned from once.")

    @property
    def default_sampler(self) -> str:
        return "zoo.plugin:WindowSampler"

    @property
    def burn_in_steps(self) -> int:
        """`burn_in` with `auto` resolved; 0 without `recurrent`."""
        if not self.recurrent:
            return 0
        return DEFAULT_BURN_IN if self.burn_in is None else self.burn_in

    @property
    def overlap(self) -> int:
        """How many earlier steps an update reads with each step."""
        return self.burn_in_steps + self.frame_stack - 1

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if self.burn_in and not self.recurrent:
            raise ValueError("burn_in refreshes a memory, so it needs recurrent=true")
        if self.burn_in_steps > 1000:
            raise ValueError("burn_in should be at most 1000")
        if not self.replay and self.buffer_size < 2 * (self.batch_size + self.n_step * self.n_envs):
            raise ValueError("Without replay, buffer_size should hold at least two batches. Raise it")
        return self


class OnPolicySettings(Settings):
    """For an update that takes each `Rollout` once."""

    defaults: ClassVar = {"activation": "tanh", "normalize_rewards": True}

    rollout_steps: Positive = setting(2048, "Steps of each environment in a rollout.", le=2**24, category=FIXED)
    whole_episodes: bool = setting(
        False, "Learn from finished episodes, once they hold a rollout's steps.", category=FIXED
    )

    @property
    def default_sampler(self) -> str:
        return "zoo.plugin:EpisodeSampler" if self.whole_episodes else "zoo.plugin:RolloutSampler"

    @property
    def minibatches(self) -> tuple[int, int] | None:
        """`(epochs, batch_size)`, or None where each rollout is one update."""
        return None

    def adapt_to_run(self, allows_one_env: bool, chosen: Collection[str]) -> Self:
        adapted = super().adapt_to_run(allows_one_env, chosen)
        factor = 1 if "rollout_steps" in chosen else self.n_envs // adapted.n_envs  # Keeps the rollout's size.
        return adapted.model_copy(update={"rollout_steps": self.rollout_steps * factor})

    def adapt_to_env_count(self, env_count: int, chosen: Collection[str]) -> Self:
        adapted = super().adapt_to_env_count(env_count, chosen)
        if "rollout_steps" in chosen:
            return adapted
        default = type(self)(steps=self.steps)
        min_length = min(default.rollout_steps, MIN_BATCHED_ROLLOUT_STEPS)
        length = max(default.rollout_steps * default.n_envs // env_count, min_length)
        return adapted.model_copy(update={"rollout_steps": length})


class MinibatchSettings(OnPolicySettings):
    """For an update that takes shuffled `Minibatch`es of each rollout."""

    epochs: Positive = setting(10, "Passes over each rollout.", (4, 10, 20))
    batch_size: Positive = setting(64, "Steps in each minibatch.", (64, 128, 256))

    @property
    def minibatches(self) -> tuple[int, int]:
        return self.epochs, self.batch_size

    def adapt_to_env_count(self, env_count: int, chosen: Collection[str]) -> Self:
        adapted = super().adapt_to_env_count(env_count, chosen)
        batch_size = max(self.batch_size, adapted.rollout_steps * env_count // MAX_BATCHED_MINIBATCHES)
        return adapted if "batch_size" in chosen else adapted.model_copy(update={"batch_size": batch_size})
