"""Writes a new plugin from the files in `template`."""

import re
from importlib import metadata, util
from pathlib import Path
from string import Template

from zoo.registry.plugins import get_registry
from zoo.storage.run_directory import RunDirectory
from zoo.utils.errors import ZooError

TEMPLATE_DIRECTORY = Path(__file__).with_name("template")


def derive_algorithm_name(text: str) -> str:
    """Normalise and validate an algorithm name: `zoo-My_Idea` becomes `my-idea`."""
    name = text.lower().replace("_", "-").removeprefix("zoo-")
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 40:
        raise ZooError(f"{text!r} can't name a plugin. Use up to 40 letters, digits and hyphens, such as my-idea.")
    return name


def write_plugin(name: str, directory: Path) -> None:
    """Render the template into the empty `directory`. `name` is a result of `derive_algorithm_name`."""
    package = f"zoo_{name.replace('-', '_')}"
    is_installed = util.find_spec(package) or any(metadata.distributions(name=f"zoo-{name}"))
    if is_installed or name in map(str.lower, get_registry().get_algorithm_names()):
        raise ZooError(f"An installed algorithm or package already uses the name {name!r}. Choose another.")
    RunDirectory(directory).require_empty_directory()
    substitutions = {"name": name, "package": package, "Name": name.title().replace("-", "")}
    for source in sorted(TEMPLATE_DIRECTORY.rglob("*.in")):
        path = directory / str(source.relative_to(TEMPLATE_DIRECTORY).with_suffix("")).replace("package", package)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(source.read_text(encoding="utf-8")).substitute(substitutions), encoding="utf-8")
