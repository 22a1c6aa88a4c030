"""Writing files so that a crash leaves the old contents or the new, never a mixture."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Network, FUSE and container-shared file systems fail with these where they don't implement fsync.
UNSUPPORTED_ERRNOS = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
# Windows refuses to open a directory with EACCES.
DIRECTORY_UNSUPPORTED_ERRNOS = UNSUPPORTED_ERRNOS | {errno.EACCES, errno.EBADF, errno.EPERM}


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write; it replaces `path` once the block has succeeded."""
    temporary_path = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        yield temporary_path
        with suppress(OSError):  # FAT and SMB mounts have no per-file modes.
            temporary_path.chmod(mode)  # safetensors writes its files for the owner alone.
        sync_to_disk(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_output(path: Path, content: bytes) -> None:
    """Write to a path that the user named. A symbolic link is followed, and a pipe or a device is written to."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(target) as temporary_path:
        temporary_path.write_bytes(content)


def sync_to_disk(path: Path) -> None:
    """Wait until a file's contents, or a directory's entries, are on the disk, if the file system supports that."""
    is_directory = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (DIRECTORY_UNSUPPORTED_ERRNOS if is_directory else UNSUPPORTED_ERRNOS):
            raise


def make_directory_name(algorithm: str, env_name: str) -> str:
    """Return a name such as `ppo-ALE-Pong-v5`, which is valid for a directory and for a Hub repository."""
    words = re.findall(r"\w+", f"{algorithm} {env_name.rpartition(':')[2]}", flags=re.ASCII)
    return "-".join(words)[:96].rstrip("-")
