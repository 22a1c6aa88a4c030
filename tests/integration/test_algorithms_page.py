import runpy
from pathlib import Path

import pytest

from zoo.config.parsing import merge_settings
from zoo.registry.plugins import get_registry

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "write_algorithms_page.py"))


def test_algorithms_page_is_current():
    page = SCRIPT["PAGE"].read_text(encoding="utf-8")
    assert page == SCRIPT["render_page"](page), "Run make docs"


def test_missing_section_is_appended():
    page = SCRIPT["render_page"]("")
    assert "## dqn\n" in page and "| `double` | `true` |" in page


@pytest.mark.parametrize("algorithm", SCRIPT["list_built_in_algorithms"](), ids=lambda algorithm: algorithm.name)
def test_presets_are_valid(algorithm):
    for _, source in get_registry().get_presets(algorithm):
        assert merge_settings(algorithm.settings, [source]) != algorithm.settings()
