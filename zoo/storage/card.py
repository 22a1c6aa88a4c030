"""An agent's README.md: a model card rendered from card.md.jinja, with YAML metadata for the Hub."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from zoo.config.parsing import format_setting_value
from zoo.storage import commands
from zoo.storage.agent_config import CARD, CURVE, AgentConfig, format_return
from zoo.storage.card_edits import CardEdits, read_card
from zoo.storage.environment.literals import format_literal
from zoo.storage.environment.redaction import is_trusted
from zoo.utils.files import write_text
from zoo.utils.version import DISTRIBUTION

TASK = "reinforcement-learning"


def write_card(directory: Path, config: AgentConfig, names: Sequence[str] = (), remote_card: str | None = None) -> None:
    """Write the card, keeping the notes and metadata that users added to the existing one.

    A push passes `remote_card`, the text of the card on the Hub, whose edits are merged in.
    """
    edits, is_push = CardEdits.parse(read_card(directory)), remote_card is not None
    if remote_card is not None:
        edits = edits.merge(CardEdits.parse(remote_card))
    write_text(directory / CARD, render_card(config, (directory / CURVE).exists(), names, edits, is_push))


def render_card(
    config: AgentConfig,
    has_curve: bool,
    names: Sequence[str] = (),
    edits: CardEdits | None = None,
    is_push: bool = False,
) -> str:
    """Return the card's text. `names` is the AGENT argument of its commands, if one is valid on every machine."""
    env, plugin, edits = config.environment.redact(), config.algorithm, edits or CardEdits()
    config = config.model_copy(update={"environment": env})
    metadata = _make_metadata(config, edits.tags)
    if is_push:
        # Not for local cards: this import fixes HF_ENDPOINT and the cache paths for the rest of the process.
        from huggingface_hub import ModelCardData

        metadata = ModelCardData(**metadata).to_dict()  # type: ignore[no-untyped-call]
    options = commands.get_rebuild_options(env)
    time_limit = [f"max_episode_steps={env.max_episode_steps}"] if env.max_episode_steps else []
    return _compile_template()(
        metadata=yaml.safe_dump(metadata | edits.metadata, sort_keys=False, width=10_000),
        config=config,
        env=env,
        score=config.score,
        algorithm=plugin.get_installed(),
        modifications=[*commands.format_env_arguments(env).values(), *env.wrappers, *time_limit],
        has_curve=has_curve,
        names=names,
        # A card holds no path. User modules are imported from the working directory, which rules out `.` for them.
        agent=list(names) or ["." if options == [] else "AGENT"],
        options=options,
        settings=commands.get_public_settings(config),
        versions=config.versions
        | ({} if plugin.distribution == DISTRIBUTION else {plugin.distribution: plugin.version}),
        edits=edits,
    )


@functools.cache
def _compile_template() -> Callable[..., str]:
    """Return the render function. Markdown has no autoescaping: user text must pass `text`, `code` or `fence`."""
    import jinja2  # Loading an agent imports this module, but writes no card.

    jinja = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, optimized=False)
    jinja.filters.update(text=_escape_text, code=_format_code, fence=_format_fence, citation=_format_citation)
    jinja.filters.update(
        python=_format_python, setting=format_setting_value, cell=lambda text: text.replace("|", r"\|")
    )
    functions = commands.join_command, commands.needs_objects, commands.format_reproduction_command, _format_keywords
    source = Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")
    return jinja.from_string(source, {function.__name__: function for function in functions}).render


def _make_metadata(config: AgentConfig, user_tags: Sequence[str]) -> dict[str, Any]:
    """Build the generated metadata, in the layout of `ModelCardData.to_dict`."""
    algorithm, env, score = config.algorithm.name, config.environment.id, config.score
    tags = [*([env] if env else []), algorithm, TASK, f"deep-{TASK}", "gymnasium", *user_tags]
    metadata: dict[str, Any] = {"library_name": "zoo", "pipeline_tag": TASK, "tags": list(dict.fromkeys(tags))}
    # Leaderboards compare this value with those of other agents on the unmodified environment.
    if score and score.source == "evaluation" and not score.cut_episodes and not config.environment.is_modified:
        value = f"{score.mean_return:.2f} +/- {score.std_return:.2f}"
        if abs(score.mean_return) < 1:  # Two decimals would lose significant digits.
            value = format_return(score.mean_return, score.std_return, "+/-")
        result = {"task": {"type": TASK, "name": TASK}, "dataset": dict.fromkeys(["name", "type"], env or "custom")}
        metric = {"type": "mean_reward", "value": value, "name": "mean_reward", "verified": False}
        metadata["model-index"] = [{"name": algorithm, "results": [{**result, "metrics": [metric]}]}]
    return metadata


def _format_keywords(config: AgentConfig, is_training: bool) -> str:
    """Format the keyword arguments of `zoo.train`, or else those of `zoo.enjoy`, each with a leading comma."""
    env = config.environment
    kwargs = {key: value for key, value in env.kwargs.items() if is_training or not is_trusted(key, value)}
    kwargs |= dict.fromkeys(env.withheld_kwargs, ...)
    keywords = {
        "imports": list(env.imports),
        "wrappers": env.wrappers and ("wrappers" if commands.needs_objects(env) else list(env.wrappers)),
        "env_kwargs": kwargs and format_literal(kwargs),
        "max_episode_steps": is_training and env.max_episode_steps,
    }
    settings = commands.get_reproduction_settings(config) if is_training else {}
    keywords |= {name: _format_python(value) for name, value in settings.items()}
    return "".join(f", {name}={source}" for name, source in keywords.items() if source)


def _format_python(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if type(value) is str else repr(value)


def _escape_text(text: str) -> str:
    """Return plain words unchanged, and anything that Markdown could parse as markup or a link as a code span."""
    is_plain = re.fullmatch(r"[^\W_]([^\W_]|_(?=[^\W_])(?<=[^\W_]_)|[ ,.:;'()+/-])*", text)
    return text if is_plain and not re.search(r"www\.|://", text, re.I) else _format_code(text)


def _format_citation(paper: str) -> str:
    match = re.fullmatch(r"(.+), (https://[\w./-]+)", paper)
    return f"[{_escape_text(match[1])}]({match[2]})" if match else _escape_text(paper)


def _format_code(text: str) -> str:
    delimiter, line = _make_delimiter(text, 1), " ".join(text.splitlines())
    padding = " " if "`" in line or not line else ""
    return f"{delimiter}{padding}{line}{padding}{delimiter}"


def _format_fence(code: str, language: str) -> str:
    delimiter = _make_delimiter(code, 3)
    return f"{delimiter}{language}\n{code}\n{delimiter}"


def _make_delimiter(text: str, min_length: int) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])
