"""`Algorithm`: the description of an algorithm that a plugin registers."""

import pkgutil
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

from zoo.config.settings import Settings

if TYPE_CHECKING:
    from zoo.data.samplers.base import Sampler
    from zoo.learner.base import Learner

ActionKind = Literal["discrete", "continuous", "hybrid"]


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """An algorithm's name, settings and components, which a plugin passes to `register`.

    `learner`, `sampler` and the runners are written `module:Class`, so that listing algorithms never imports torch.
    """

    name: str
    """The `ALGO` of the commands."""
    summary: str
    """One line for `zoo list`."""
    settings: type[Settings]
    """The settings class."""
    learner: str
    """The `Learner` subclass."""
    actions: tuple[ActionKind, ...]
    """The supported action kinds: `"discrete"`, `"continuous"` and `"hybrid"`."""
    paper: str = ""
    """A citation or URL for `zoo info`."""
    presets: Path | None = None
    """A YAML file that maps environment ids, or patterns such as `ALE/*`, to settings."""
    needs_bounded_actions: bool = False
    """Whether a `Box` action space with infinite bounds is rejected."""
    sampler: str | None = None
    """A `Sampler` to use in place of the default of the settings class."""
    runner: str | None = None
    """A `Runner` to use in place of the default loop."""
    ray_runner: str | None = None
    """The `Runner` for a run on Ray."""
    reproducible: bool = True
    """Whether a seed fixes the weights."""
    tested_on_gpu: bool = False
    """Whether `--device auto` suggests a GPU for a heavy run of the default loop."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_+-]*", self.name):
            raise ValueError(f"name should be letters, digits and hyphens, not {self.name!r}")
        if not (isinstance(self.settings, type) and issubclass(self.settings, Settings)):
            raise TypeError(f"settings should be a subclass of Settings, not {self.settings!r}")
        if not (isinstance(self.learner, str) and isinstance(self.sampler, str | None)):
            raise TypeError("learner and sampler must be strings of the form 'module:Class'")
        if not self.actions or not set(self.actions) <= set(get_args(ActionKind)):
            raise ValueError(f"actions should be a tuple of values from {get_args(ActionKind)}, not {self.actions!r}")

    def load_learner_class(self) -> type[Learner[Any]]:
        """Import and return the class that `learner` names."""
        return cast("type[Learner[Any]]", pkgutil.resolve_name(self.learner))

    def load_sampler_class(self, settings: Settings) -> type[Sampler[Any]] | None:
        """Import and return the class that `sampler` names, else the default of `settings`, if it has one."""
        name = self.sampler or settings.default_sampler
        return pkgutil.resolve_name(name) if name else None

    def supports_actions(self, action_kind: str, is_bounded: bool) -> bool:
        """Return whether the algorithm supports an action space of this kind, with or without finite bounds."""
        return action_kind in self.actions and (is_bounded or not self.needs_bounded_actions)
