"""Atomic file replacement, for one writer at a time."""

import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


def lock_directory(directory: Path) -> FileLock:
    """Return an interprocess lock for `directory`. The lock file is in the temp directory."""
    digest = hashlib.sha256(bytes(directory.resolve())).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"int8-workbench-{digest}.lock"), mode=0o666)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def inherit_mode(path: Path, *predecessors: Path) -> None:
    """Give `path` the permissions of the first of `predecessors` that exists."""
    for predecessor in predecessors:
        with suppress(FileNotFoundError):
            return shutil.copymode(predecessor, path)
    return None


def commit_files(
    sources: Iterable[Path],
    directory: Path,
    mode_source: Path,
    before_commit: Callable[[], None] = lambda: None,
) -> None:
    """Flush all of `sources`, then rename them into `directory` in order.

    A new file takes the permissions of `mode_source`, if that exists. `before_commit` runs between
    the two steps, when only renames are left to fail.
    """
    sources = list(sources)
    for source in sources:
        flush_to_disk(source)
    before_commit()
    for source in sources:
        _replace_file(source, directory / source.name, mode_source)


def _replace_file(source: Path, destination: Path, *mode_sources: Path) -> None:
    inherit_mode(source, destination, *mode_sources)
    source.replace(destination)


@contextmanager
def write_atomically(destination: Path, temporary_path: Path | None = None) -> Iterator[Path]:
    """Yield a path to write to, which replaces `destination` only if the block succeeds."""
    temporary_path = temporary_path or destination.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary_path
        flush_to_disk(temporary_path)
        _replace_file(temporary_path, destination)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
