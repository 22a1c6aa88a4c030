"""The schema of an agent's config.json. Reading it imports neither torch nor Gymnasium."""

import operator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainSerializer

from zoo.config.parsing import SettingsSource, merge_settings
from zoo.config.settings import Settings
from zoo.registry.algorithm import Algorithm
from zoo.registry.plugins import get_registry
from zoo.storage.documents import Document, Record
from zoo.storage.environment.literals import decode_json, encode_json, format_call, parse_call
from zoo.storage.migrations import add_inherited_settings
from zoo.utils.errors import ZooError, name_option
from zoo.utils.formatting import format_number

CONFIG, WEIGHTS, CARD, CURVE = "config.json", "model.safetensors", "README.md", "curve.png"
CRITIC, REPLAY, RUN_RECORD = "critic.safetensors", "replay.mp4", "run.json"
# In the order of writing: a directory counts as an agent once it has a config.
AGENT_FILES = (WEIGHTS, CRITIC, CARD, CURVE, REPLAY, CONFIG)
MAX_WRAPPER_LENGTH = 4096
PRINTABLE = r"^[^\x00-\x1f\x7f-\x9f]*$"

# Names are printed in terminals and cards, so they are short and contain no control characters.
Name = Annotated[str, Field(max_length=256, pattern=PRINTABLE)]
Names = Annotated[tuple[Name, ...], Field(max_length=256)]
Argument = Annotated[Any, AfterValidator(decode_json), PlainSerializer(encode_json, when_used="json")]
NormalizeCall = AfterValidator(lambda text: format_call(*parse_call(text)))
WrapperText = Annotated[str, Field(max_length=MAX_WRAPPER_LENGTH, pattern=PRINTABLE), NormalizeCall]


class AlgorithmRecord(Record):
    """An algorithm's name, with the distribution and version of the plugin that provided it."""

    name: Name
    distribution: Name
    version: Name

    @classmethod
    def from_algorithm(cls, algorithm: Algorithm) -> AlgorithmRecord:
        plugin, _ = get_registry().get_provider(algorithm.name)
        return cls(name=algorithm.name, distribution=plugin.distribution, version=plugin.version)

    def get_installed(self) -> Algorithm:
        """Look up the algorithm in the plugin registry, or raise `ZooError` if its plugin is missing."""
        if self.name not in get_registry().get_algorithm_names():
            is_local = self.version == "local"
            remedy = (
                f"Add its {name_option('imports', '--import')} option" if is_local else "Install it, if you trust it"
            )
            raise ZooError(f"The algorithm {self.name!r} is missing. It came from {self.distribution!r}. {remedy}.")
        return get_registry().get_algorithm(self.name)


class Fingerprint(Record):
    """Digests of what an `EnvRecord` can't store. They are saved in run.json, never in an agent directory."""

    required: dict[Name, Name] = Field(default_factory=dict)
    """Digests of code and its storable arguments. A run resumes only if they match."""
    advisory: dict[Name, Name] = Field(default_factory=dict)
    """Digests of withheld values and captured state, which may change legitimately, as when a file moves."""
    secret: dict[Name, Name] = Field(default_factory=dict)
    was_changed: bool = False
    """Whether the run was resumed with different `advisory` digests."""


class EnvRecord(Record):
    """How the environment was constructed. Loading uses only `kwargs`, the time limit and a registered `id`."""

    id: Name | None
    factory: Name | None = None
    kwargs: dict[Name, Argument] = Field(default_factory=dict)
    withheld_kwargs: Names = ()
    wrappers: Annotated[tuple[WrapperText, ...], Field(max_length=256)] = ()
    """Each is `module:Name` or `module:Name(key=literal, ...)`, with `...` for a withheld value."""
    imports: Names = ()
    max_episode_steps: Annotated[int, Field(ge=1)] | None = None
    needs_python: bool = False
    """Whether an argument, a wrapper or the entry point is an object that no command line can name."""
    local_names: Annotated[Names, Field(exclude_if=operator.not_)] = ()
    """The arguments, of the environment or a wrapper, whose values are in a run's record but not in its agents."""
    fingerprint: Annotated[Fingerprint | None, Field(exclude_if=operator.not_)] = None

    def __eq__(self, other: object) -> bool:
        # NumPy arrays and nan don't compare with ==.
        return isinstance(other, EnvRecord) and self.model_dump(mode="json") == other.model_dump(mode="json")

    @property
    def name(self) -> str:
        return self.id or self.factory or "custom"

    @property
    def is_modified(self) -> bool:
        """Whether its scores are incomparable with those of the standard environment of this name."""
        arguments = {*self.kwargs, *self.withheld_kwargs} - {"render_mode"}
        return bool(arguments or self.wrappers or self.max_episode_steps)

    @property
    def label(self) -> str:
        return f"{self.name} (modified)" if self.is_modified else self.name

    def redact(self) -> EnvRecord:
        """Return the record for an agent directory: without the values of `local_names` and the fingerprint."""
        wrappers = tuple(
            format_call(path, keywords | {name: ... for name in keywords if name in self.local_names})
            for path, keywords in map(parse_call, self.wrappers)
        )
        kwargs = {name: value for name, value in self.kwargs.items() if name not in self.local_names}
        withheld = (*self.withheld_kwargs, *(name for name in self.kwargs if name not in kwargs))
        changes = {"kwargs": kwargs, "withheld_kwargs": withheld, "wrappers": wrappers}
        return self.model_copy(update={**changes, "local_names": (), "fingerprint": None})


class _RunEnvironment(Document):
    environment: EnvRecord


def format_return(mean: float, std: float, separator: str = "±") -> str:
    """Format `mean ± std`, giving `std` no more decimals than `mean`."""
    return f"{format_number(mean, abs(mean) or std)} {separator} {format_number(std, max(abs(mean), std))}"


class Score(Record):
    """Statistics of undiscounted episode returns, in the environment's reward units.

    Attributes:
        mean_return: The mean of the returns.
        std_return: Their standard deviation.
        episodes: The number of episodes.
        mean_length: The mean episode length, in steps.
        source: `"evaluation"`, or `"training"` for training episodes, which include exploration.
        first_seed: The environment seed of the first evaluation episode; the others use consecutive seeds.
            None for training episodes.
        cut_episodes: The number of episodes that evaluation truncated before they ended.
        info: The mean of each numeric entry of the episodes' `info`.
        is_repeatable: False if the environment was observed to ignore its seed.
    """

    mean_return: float
    std_return: float
    episodes: int
    mean_length: float
    source: Literal["evaluation", "training"] = "evaluation"
    first_seed: int | None = None
    cut_episodes: int = 0
    info: dict[Name, float] = Field(default_factory=dict)
    is_repeatable: Annotated[bool, Field(exclude_if=bool)] = True

    def summary(self) -> str:
        """Format the score as a phrase, such as `500.0 ± 0.0 over 100 episodes`."""
        noun = "training episode" if self.source == "training" else "episode"
        plural = "s" * (self.episodes != 1)
        truncated = f", {self.cut_episodes} truncated" if self.cut_episodes else ""
        return f"{format_return(self.mean_return, self.std_return)} over {self.episodes} {noun}{plural}{truncated}"

    def format_return(self) -> str:
        """Format the score for a table cell: `mean ± std`, marked if it is from training or truncated."""
        marks = ", ".join(["training"] * (self.source == "training") + ["truncated"] * bool(self.cut_episodes))
        return format_return(self.mean_return, self.std_return) + (f" ({marks})" if marks else "")


class AgentConfig(Document):
    """The contents of config.json: everything but the weights that is needed to rebuild a policy."""

    algorithm: AlgorithmRecord
    environment: EnvRecord
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    settings: dict[Name, Any]
    seed: int
    steps_trained: Annotated[int, Field(ge=0, lt=2**63)]
    started_from_agent: bool = False
    inherited_steps: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The `total_steps` of the agent that this one started from."""
    was_extended: bool = False
    score: Score | None = None
    versions: dict[Name, Name]

    @property
    def total_steps(self) -> int:
        return self.inherited_steps + self.steps_trained

    @classmethod
    def from_directory(cls, directory: Path) -> AgentConfig:
        """Read the config in `directory`. Inside a run directory, add the local arguments from its run.json."""
        config = cls.read(directory / CONFIG)
        for parent in directory.resolve().parents[:2]:  # RUN/agent, RUN/best or RUN/checkpoints/STEP
            with suppress(ZooError, OSError):
                if (local := _RunEnvironment.read(parent / RUN_RECORD).environment).redact() == config.environment:
                    return config.model_copy(update={"environment": local})
        return config

    def write(self, path: Path) -> None:
        """Write the config with a redacted environment, since an agent directory may be copied anywhere."""
        Document.write(self.model_copy(update={"environment": self.environment.redact()}), path)

    def parse_settings(self, source: str = CONFIG) -> Settings:
        schema = self.algorithm.get_installed().settings
        return merge_settings(schema, [SettingsSource(source, self.get_complete_settings())])

    def get_complete_settings(self) -> dict[str, Any]:
        """Return `settings`, with those that the plugin has inherited from zoo since the agent was saved."""
        return add_inherited_settings(self.settings, self.algorithm.get_installed().settings.model_fields)
