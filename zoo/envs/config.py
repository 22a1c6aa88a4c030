"""The user's description of an environment, and building instances from it."""

import importlib.util
import inspect
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from zoo.envs.batched_env import BatchedEnv, BatchedEnvAdapter, adapt_if_batched
from zoo.envs.capabilities import Capabilities
from zoo.envs.kwargs import accepts_keyword, convert_booleans, get_parameters
from zoo.envs.specs import find_newest_version, find_spec
from zoo.envs.wrappers import AnyEnv, apply_wrapper, is_call_error, refuse_running_statistics
from zoo.utils.errors import ZooError, missing_extra, name_option, runs_user_code
from zoo.utils.imports import add_cwd_to_import_path, get_import_path, import_module

Env = gym.Env[Any, Any]
EnvFactory = Callable[..., AnyEnv]
EnvSource = str | EnvFactory | BatchedEnv
Wrapper = str | Callable[[Any], AnyEnv]

EXTRAS = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}
MAKE_PARAMETERS = ("id", "max_episode_steps", "disable_env_checker")
ENV_COUNT = "num_envs"

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame prints a banner to stdout.


@dataclass(frozen=True)
class EnvConfig:
    """An environment id, factory or batched instance, with its keyword arguments, wrappers, imports and time limit."""

    source: EnvSource
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Wrapper] = ()
    imports: Sequence[str] = ()
    max_episode_steps: int | None = None
    # Included so that a worker process can build an id that only its parent registered.
    spec: EnvSpec | None = None
    # Set for a new run. A stored run or agent may have been trained with such a wrapper.
    refuses_running_statistics: bool = False

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else get_import_path(self.load_creator())

    @property
    def is_instance(self) -> bool:
        """Whether `source` is a batched environment that the caller owns, so that no second one can be built."""
        return isinstance(self.source, gym.vector.VectorEnv)

    @property
    def is_always_batched(self) -> bool:
        """Whether `build` is known to return a batched environment. Only calling a function shows what it returns."""
        if self.spec:
            return self.spec.entry_point is None
        creator = self.load_creator()
        return self.is_instance or gym.vector.VectorEnv in getattr(getattr(creator, "func", creator), "__mro__", ())

    @property
    def has_both_entry_points(self) -> bool:
        return bool(self.spec and self.spec.entry_point and self.spec.vector_entry_point)

    @property
    def is_builtin(self) -> bool:
        """Whether only Gymnasium's own simulators run, with no code of the user's."""
        has_wrappers = self.wrappers or (self.spec and self.spec.additional_wrappers)
        return not has_wrappers and self._entry_point_path.startswith("gymnasium.envs.")

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(self.is_instance, has_cheap_instances=self.is_builtin, has_episode_seeds=self.is_builtin)

    @property
    def retains_episode_state(self) -> bool:
        """Whether a seed fixes an episode only in a new instance. Box2D's world keeps state from earlier episodes."""
        return self.is_builtin and self._entry_point_path.startswith("gymnasium.envs.box2d")

    @property
    def _entry_point_path(self) -> str:
        """The spec's `module:name` entry point, or an empty string for a callable."""
        return self.spec.entry_point if self.spec and isinstance(self.spec.entry_point, str) else ""

    @runs_user_code
    def resolve(
        self, find_plugin_spec: Callable[[str], EnvSpec | None] = lambda _: None, verbatim: Collection[str] = ()
    ) -> EnvConfig:
        """Import the user's modules, look the id up, and convert text such as `no` where the parameter is a bool.

        `find_plugin_spec` returns the spec of a plugin's id. Kwargs named in `verbatim` are not converted.
        """
        if isinstance(self.source, gym.Env) and isinstance(batched := adapt_if_batched(self.source), BatchedEnvAdapter):
            return replace(self, source=batched).resolve()
        if isinstance(self.source, gym.Env):
            raise ZooError("Pass a function that makes the environment, such as `lambda: MyEnv()`, or its id.")
        if self.is_instance and self.kwargs:
            raise ZooError("env_kwargs can't be applied to an instance. Pass its class or a function that makes it.")
        env_config = replace(self, imports=tuple(dict.fromkeys(import_module(name).__name__ for name in self.imports)))
        if isinstance(self.source, str):
            spec = find_plugin_spec(self.source) or find_spec(self.source)
            if spec.additional_wrappers and not spec.entry_point:
                raise ZooError(f"{spec.id} has additional_wrappers, which can't be applied to its vector_entry_point.")
            env_config = replace(env_config, source=spec.id, spec=spec)
        if texts := {key: value for key, value in self.kwargs.items() if type(value) is str and key not in verbatim}:
            registered_kwargs = env_config.spec.kwargs if env_config.spec else {}
            booleans = convert_booleans(texts, env_config.load_creator(), registered_kwargs)
            env_config = replace(env_config, kwargs={**self.kwargs, **booleans})
        return env_config

    def make(self, render_mode: str | None = None) -> Env:
        """Build and wrap a new single environment."""
        if isinstance(env := self.build(render_mode), gym.Env):
            return env
        env.close()
        raise self.make_env_workers_error()

    def make_env_workers_error(self) -> ZooError:
        return ZooError(f"{self.name} is a vector environment, which steps its own copies. Set env_workers=0.")

    @runs_user_code
    def build(
        self, render_mode: str | None = None, env_count: int = 1, uses_vector_entry_point: bool = False
    ) -> AnyEnv:
        """Build and wrap a single or a batched environment. A creator with a `num_envs` parameter gets `env_count`."""
        kwargs = {**self.kwargs, **({"render_mode": render_mode} if render_mode else {})}
        with add_cwd_to_import_path(), self._explain_build_errors():
            if self.spec and (uses_vector_entry_point or self.is_always_batched):
                kwargs = {ENV_COUNT: env_count} | self.get_vector_entry_point_kwargs() | kwargs
                env = self.load_creator(uses_vector_entry_point=True)(**kwargs)
            else:
                env = adapt_if_batched(self._instantiate(kwargs, env_count))
        if not isinstance(env, gym.Env | gym.vector.VectorEnv):
            raise ZooError(f"{self.name} returned a {type(env).__name__}, which is not a gymnasium.Env or a VectorEnv.")
        try:
            if self.max_episode_steps and not self.spec:
                env = self._limit_episodes(env)
            for wrapper in self.wrappers:
                env = apply_wrapper(wrapper, env)
            self._check_attributes(env)
            if self.refuses_running_statistics:
                refuse_running_statistics(env)
        except ZooError:
            if not self.is_instance:
                env.close()
            raise
        return env

    def get_vector_entry_point_kwargs(self) -> dict[str, Any]:
        """Return the arguments that `gymnasium.make_vec` would pass, apart from `num_envs`."""
        assert self.spec is not None
        limit = self.max_episode_steps or self.spec.max_episode_steps
        registered = {name: value for name, value in self.spec.kwargs.items() if name != ENV_COUNT}
        return {**registered, **({"max_episode_steps": limit} if limit else {}), **self.kwargs}

    def get_default_env_count(self) -> int | None:
        """Return the `num_envs` that the spec or the creator's signature gives by default."""
        parameter = get_parameters(self.load_creator()).get(ENV_COUNT)
        default = (self.spec.kwargs if self.spec else {}).get(ENV_COUNT, parameter and parameter.default)
        return default if isinstance(default, int) else None

    @runs_user_code
    def get_render_modes(self) -> list[str]:
        """Return the render modes, from the class if it lists any, since a simulator may allow only one instance."""
        creator = self.load_creator()
        if self.is_instance or not accepts_keyword(creator, "render_mode"):
            return []
        # It is a property on a Wrapper subclass, and may be set only in `__init__`.
        metadata = getattr(creator, "metadata", None)
        if isinstance(metadata, Mapping) and metadata.get("render_modes"):
            return list(metadata["render_modes"])
        with closing(self.build()) as env:
            return list(env.metadata.get("render_modes", []))

    def load_creator(self, uses_vector_entry_point: bool = False) -> EnvFactory:
        """Return the class or function that builds the environment. For an instance, it is its class."""
        creator: Any = self.source
        if isinstance(creator, gym.vector.VectorEnv):
            base = creator.unwrapped
            creator = type(base.env.unwrapped if isinstance(base, BatchedEnvAdapter) else base)
        if spec := self.spec:
            creator = spec.vector_entry_point if uses_vector_entry_point or not spec.entry_point else spec.entry_point
        if isinstance(creator, str):
            with add_cwd_to_import_path(), self._explain_build_errors():
                creator = load_env_creator(creator)
        return cast(EnvFactory, creator)

    def _limit_episodes(self, env: AnyEnv) -> AnyEnv:
        assert self.max_episode_steps
        if isinstance(env, gym.Env):
            return gym.wrappers.TimeLimit(env, self.max_episode_steps)
        raise ZooError(
            f"{name_option('max_episode_steps')} can't reset part of the vector environment {self.name}. "
            "Give the time limit to its constructor."
        )

    def _check_attributes(self, env: AnyEnv) -> None:
        prefix = "" if isinstance(env, gym.Env) else "single_"
        for name in (f"{prefix}observation_space", f"{prefix}action_space"):
            if not isinstance(getattr(env, name, None), gym.Space):
                raise ZooError(f"{self.name} has no valid {name}. Set it to one of gymnasium.spaces in __init__.")
        if prefix and not getattr(env, ENV_COUNT, 0):
            raise ZooError(f"{self.name} has no valid {ENV_COUNT}. Set it to a positive integer in __init__.")

    def _instantiate(self, kwargs: dict[str, Any], env_count: int) -> AnyEnv:
        if isinstance(self.source, gym.vector.VectorEnv):
            return self.source
        if not isinstance(self.source, str):
            is_single = gym.Env in getattr(self.source, "__mro__", ())
            takes_count = not is_single and ENV_COUNT in get_parameters(self.source)
            return self.source(**({ENV_COUNT: env_count} | kwargs if takes_count else kwargs))
        assert self.spec is not None, "resolve() comes before build()"
        # `gym.make` has parameters of these names, so the constructor's go through the spec.
        shadowed = {name: kwargs.pop(name) for name in MAKE_PARAMETERS if name in kwargs}
        for name in shadowed:
            if name not in get_parameters(self.load_creator()):
                raise self._make_unknown_argument_error(name)
        spec = replace(self.spec, kwargs=self.spec.kwargs | shadowed) if shadowed else self.spec
        with _suppress_mujoco_warnings(self._entry_point_path), warnings.catch_warnings():
            # Gymnasium reads only the class's metadata.
            warnings.filterwarnings("ignore", ".*that is not in the possible render_modes")
            return gym.make(spec, self.max_episode_steps, disable_env_checker=True, **kwargs)

    @contextmanager
    def _explain_build_errors(self) -> Iterator[None]:
        """Convert missing dependencies and signature mismatches to `ZooError`. Errors in user code propagate."""
        try:
            yield
        except gym.error.DependencyNotInstalled as error:
            extra = EXTRAS.get(".".join(self._entry_point_path.split(".")[:3]))
            raise (missing_extra(self.name, extra) if extra else ZooError(str(error))) from None
        except ImportError as error:
            if self.spec is None:
                raise
            newest = find_newest_version(self.name)
            remedy = f"Its newest version is {newest}." if newest not in (None, self.name) else "Install what it needs."
            reason = " ".join(str(error).split()).rstrip(".")
            raise ZooError(f"{self.name} can't be built: {reason}. {remedy}") from None
        except TypeError as error:
            # `gym.make` raises the constructor's error again, with the values of all kwargs in the message.
            original = error
            while is_call_error(original, gym.make) and isinstance(original.__cause__, TypeError):
                original = original.__cause__
            for name in (*self.kwargs, "render_mode"):
                if f"unexpected keyword argument {name!r}" in str(original):
                    raise self._make_unknown_argument_error(name) from None
            if not is_call_error(original, gym.make, self._instantiate, inspect.unwrap(self.build)):
                raise
            option = name_option("env_kwargs", "--env-kwarg KEY=VALUE")
            remedy = f" Give it with {option}." if "required" in str(original) else ""
            raise ZooError(f"{self.name} can't be built: {str(original).rstrip('.')}.{remedy}") from None

    def _make_unknown_argument_error(self, name: str) -> ZooError:
        remedy = f" For a time limit, use {name_option(name)}." if name == "max_episode_steps" else ""
        return ZooError(f"{self.name} takes no argument {name!r}.{remedy}")


@contextmanager
def _suppress_mujoco_warnings(entry_point: str) -> Iterator[None]:
    """MuJoCo warns of old syntax in Gymnasium's models for every copy, on stderr and in a stray log file."""
    if not (entry_point.startswith("gymnasium.envs.mujoco") and importlib.util.find_spec("mujoco")):
        yield
        return
    mujoco = importlib.import_module("mujoco")
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)
