import importlib
import re
import runpy
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@cache
def load_script(name):
    return runpy.run_path(ROOT / "scripts" / f"write_{name}_page.py")


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", ["api", "commands"])
def test_generated_page_is_current(name):
    script = load_script(name)
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["render_page"]()
    assert is_current, "Run make docs"


def test_api_page_covers_runtime_exports():
    script = load_script("api")
    expected = {f"{module}.{name}" for module in script["MODULES"] for name in importlib.import_module(module).__all__}
    assert set(script["load_exports"]()) == expected


def test_public_api_has_docstrings():
    assert load_script("api")["find_missing_docstrings"]() == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", read_prose(page)))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [target for target, _ in targets if not target.exists()] == []
    assert [(target, anchor) for target, anchor in targets if anchor and anchor not in list_anchors(target)] == []
