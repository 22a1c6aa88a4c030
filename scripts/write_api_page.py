"""Write docs/api.md from the signatures and docstrings of the public API. The source is parsed, not imported."""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = ("zoo", "zoo.plugin", "zoo.nn", "zoo.distributed", "zoo.kit.conformance")
MAX_LINE_LENGTH = 110
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)", re.MULTILINE)
INTRODUCTION = """\
# API reference

<!-- fmt:off -->

`make docs` generates this page from the docstrings. [Training](training.md#python) and [Plugins](plugins.md) have
examples. A class lists an inherited member only where it adds to the documentation of its base class.
"""


@cache
def load_exports() -> dict[str, Any]:
    """Return the definition of each exported object, by its public path."""
    package: Any = griffe.load("zoo", search_paths=[ROOT], allow_inspection=False)
    exports = {}
    for path in MODULES:
        module = package.modules_collection[path]
        # A lazy module exports the relative imports of its stub.
        names = module.exports or [name for name, target in module.imports.items() if target.startswith("zoo.")]
        for name in sorted(map(str, names), key=str.lower):
            exports[f"{path}.{name}"] = module[name].final_target if module[name].is_alias else module[name]
    return exports


def list_members(definition: Any) -> list[Any]:
    """Return the public members of a class, including those of base classes that have no section of their own."""
    exported = {each.path for each in load_exports().values()}
    members: dict[str, Any] = {}
    for owner in [definition, *definition.mro()]:
        if owner is not definition and owner.path in exported:
            break
        for name, member in owner.members.items():
            if not name.startswith("_") and not member.is_alias and (name not in members or is_override(members[name])):
                members[name] = member
    return [member for member in members.values() if not is_override(member)]


def is_override(member: Any) -> bool:
    """Return whether `member` has no docstring and is declared by a base class."""
    return not member.docstring and any(member.name in base.members for base in member.parent.mro())


def find_missing_docstrings() -> list[str]:
    """Return the path of each exported class, function, method and property that has no docstring."""
    definitions = list(load_exports().values())
    definitions += [member for each in definitions if each.is_class for member in list_members(each)]
    required = [each for each in definitions if each.is_class or each.is_function or "property" in each.labels]
    return sorted({each.path for each in required if not each.docstring})


def format_docstring(definition: Any) -> str:
    """Return the docstring as Markdown, with each Google-style section as a list."""

    def format_section(match: re.Match[str]) -> str:
        items = [" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(match[2]).strip())]
        if match[1] in ("Returns", "Yields"):
            return f"{match[1]}: {' '.join(items)}\n"
        return f"{match[1]}:\n\n" + "".join(re.sub(r"^(?:([\w*, .]+): )?", format_name, item) + "\n" for item in items)

    def format_name(match: re.Match[str]) -> str:
        return f"- `{match[1]}`: " if match[1] else "- "

    return SECTION.sub(format_section, definition.docstring.value).strip() if definition.docstring else ""


def format_signature(name: str, function: Any) -> str:
    parameters: list[str] = []
    for each in function.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and not any(text[0] == "*" for text in parameters):
            parameters.append("*")
        stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}.get(each.kind, "")
        annotation = f": {each.annotation}" if each.annotation else ""
        default = f" = {each.default}" if each.default is not None and not stars else ""
        if each.name not in ("self", "cls"):
            parameters.append(f"{stars}{each.name}{annotation}{default}")
    returns = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    if len(line := f"{name}({', '.join(parameters)}){returns}") <= MAX_LINE_LENGTH:
        return line
    return f"{name}(\n" + "".join(f"    {text},\n" for text in parameters) + f"){returns}"


def format_attribute(attribute: Any) -> str:
    """Return a list item. A setting is described by its help text."""
    description = " ".join(format_docstring(attribute).split())
    if str(attribute.value).startswith("setting(") and isinstance(help_text := attribute.value.arguments[1], str):
        description = ast.literal_eval(help_text)
    annotation = f": {attribute.annotation}" if attribute.annotation else ""
    return f"- `{attribute.name}{annotation}`" + (f": {description}" if description else "")


def format_class(definition: Any) -> Iterator[str]:
    bases = f"({', '.join(map(str, definition.bases))})" if definition.bases else ""
    constructor = definition.members.get("__init__")
    signature = f"\n{format_signature(definition.name, constructor)}" if constructor else ""
    yield f"```python\nclass {definition.name}{bases}{signature}\n```"
    yield format_docstring(definition)
    yield format_docstring(constructor) if constructor else ""
    members = list_members(definition)
    described = set(re.findall(r"(?m)^- `(\w+)`:", format_docstring(definition)))
    remaining = [each for each in members if each.is_attribute and is_documented(each) and each.name not in described]
    if remaining:
        title = "Other attributes" if described else "Attributes"
        yield f"{title}:\n\n" + "\n".join(map(format_attribute, remaining))
    for method in (each for each in members if each.is_function):
        labels = sorted(method.labels & {"abstractmethod", "classmethod", "staticmethod"})
        signature = "".join(f"@{label}\n" for label in labels) + format_signature(method.name, method)
        yield f"#### {definition.name}.{method.name}\n\n```python\n{signature}\n```"
        yield format_docstring(method)


def is_documented(attribute: Any) -> bool:
    """An attribute with neither a docstring nor an annotation is an implementation detail."""
    return bool(attribute.docstring or attribute.annotation)


def format_definition(definition: Any) -> Iterator[str]:
    if definition.is_class:
        yield from format_class(definition)
        return
    if definition.is_function:
        yield f"```python\n{format_signature(definition.name, definition)}\n```"
    else:
        yield f"```python\n{definition.name} = {definition.value}\n```"
    yield format_docstring(definition)


def format_link(heading: str, text: str) -> str:
    return f"[`{text}`](#{heading.replace('.', '').replace(' ', '-').lower()})"


def render_page() -> str:
    blocks = [INTRODUCTION.strip(), " · ".join(format_link(module, module) for module in MODULES)]
    headings: dict[str, str] = {}
    for module in MODULES:
        exports = [each for path, each in load_exports().items() if path.rpartition(".")[0] == module]
        # An object that several modules export is described once. The prefix keeps Report and report distinct.
        new_exports = [each for each in exports if each.path not in headings]
        headings |= {each.path: f"{'class ' * each.is_class}{module}.{each.name}" for each in new_exports}
        blocks += [f"## {module}", ", ".join(format_link(headings[each.path], each.name) for each in exports)]
        for definition in new_exports:
            blocks += [f"### {headings[definition.path]}", *format_definition(definition)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
