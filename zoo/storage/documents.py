"""Typed JSON files, validated as untrusted input."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from zoo.storage.migrations import FORMAT_VERSION, upgrade_document
from zoo.utils.errors import ZooError
from zoo.utils.files import write_text

MAX_BYTES = 2**24


class ForeignDocumentError(ZooError):
    """A JSON file was not written by zoo."""


def require_file(path: Path, max_bytes: int | None = None) -> None:
    if not path.is_file():
        raise ZooError(f"{path} is missing.")
    if max_bytes and path.stat().st_size > max_bytes:
        limit = f"{max_bytes // 2**30} GiB" if max_bytes >= 2**30 else f"{max_bytes // 2**20} MiB"
        raise ZooError(f"{path} is over the limit of {limit}.")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Document(Record):
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> Self:
        require_file(path, MAX_BYTES)
        try:
            data = from_json(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise ZooError(f"{path} is not valid UTF-8 JSON: {error}.") from None
        version = data.get("format_version") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise ForeignDocumentError(f"{path} was not written by zoo: it has no valid format_version.")
        if version > FORMAT_VERSION:
            raise ZooError(f"{path} has format {version}, and this zoo reads up to {FORMAT_VERSION}. Upgrade zoo.")
        upgrade_document(data)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"]))[:200]
            raise ZooError(f"{path} is malformed at {location!r}: {first_error['msg']}.") from None

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")
