import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zoo

PAGE = Path(__file__).parents[2] / "docs" / "own-environment.md"
REDUCED_OPTIONS = {
    "--steps 20k": "--steps 1100",
    "--steps 5k": "--steps 1100",
    "--minutes 5": "--trials 3 --fresh-seeds 100",
}


@pytest.mark.slow
def test_page_commands_run_at_reduced_size(cli):
    text = PAGE.read_text(encoding="utf-8")
    environment, inference = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    Path("heater.py").write_text(environment)
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    for full, small in REDUCED_OPTIONS.items():
        assert full in lines
        lines = lines.replace(full, small)
    stdout = "".join(cli(line.removeprefix("zoo ")).stdout for line in lines.splitlines())

    assert re.findall(r"^(ppo|sac) +5 ", stdout, re.MULTILINE) == ["ppo", "sac"]
    assert "Heater-v0" in Path("report.html").read_text(encoding="utf-8")
    power = subprocess.run([sys.executable, "-c", inference], check=True, capture_output=True).stdout
    assert float(power) == pytest.approx(zoo.load("runs/ppo/seed-11").act(np.float32([-3, 18, 25, 0]))[0], abs=1e-5)
