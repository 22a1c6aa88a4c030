"""The pt2 export format: an archive of `torch.export`."""

import zipfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import torch
from torch.export import ExportedProgram

from zoo.data.batches import Arrays
from zoo.interop.export import NamedPolicy, to_tensor_dict, to_tensors
from zoo.interop.export_check import Runtime


def has_format(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/archive_format") for name in archive.namelist())
    return False


def serialize(program: ExportedProgram, module: NamedPolicy, metadata: dict[str, str]) -> tuple[bytes, Runtime]:
    buffer = BytesIO()
    torch.export.save(program, buffer, extra_files=metadata)
    loaded = torch.export.load(BytesIO(buffer.getvalue())).module()

    def run_program(inputs: Arrays) -> Arrays:
        outputs = to_tensor_dict(loaded(to_tensors(inputs)), module.output_names)
        return {name: tensor.numpy(force=True) for name, tensor in outputs.items()}

    return buffer.getvalue(), run_program
