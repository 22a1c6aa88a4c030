"""Helpers for the storage and Hub tests: reading and editing saved agents, and checking command errors."""

import json
from pathlib import Path


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def replace_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def run_failing_command(cli, line):
    message = cli(line, status=1).stderr.partition("Error: ")[2]
    assert 1 <= len(message.splitlines()) <= 2
    return message


def rewrite_as_format_1(directory, **environment):
    """Rewrite the records under `directory` in format 1, except those of checkpoints, which have checksums."""
    for path in [*directory.rglob("agent/config.json"), *directory.rglob("run.json")]:
        document = json.loads(path.read_text()) | {"format_version": 1}
        for name in ("fingerprint", "local_names", "needs_python"):
            document["environment"].pop(name, None)
        document["environment"] |= environment
        path.write_text(json.dumps(document))
