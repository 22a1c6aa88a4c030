import os
import subprocess
import sys

import pytest

VARIABLE = "ORT_DISABLE_TELEMETRY"


@pytest.mark.parametrize(("user_environment", "expected"), [({}, "1"), ({VARIABLE: "0"}, "0")])
def test_import_disables_onnx_runtime_telemetry_by_default(user_environment, expected):
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE} | user_environment
    script = f"import os, sys, zoo; print(os.environ[{VARIABLE!r}], 'onnxruntime' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == [expected, "False"]
