"""An on-disk journal of a job's completed steps, from which the job can resume."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from workbench.core.errors import FormatError
from workbench.core.files import write_atomically
from workbench.core.pickles import read_pickle, verify_checksums

JOURNAL_DIRECTORY_NAME = ".workbench-unfinished"


class Journal:
    """A key-value store of tensors and primitive values. Each entry is written atomically."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._verified_keys = directory, set[str]()

    def __contains__(self, key: str) -> bool:
        return (self.directory / key).exists()

    def __getitem__(self, key: str) -> Any:
        """Return the entry with memory-mapped tensors, so that only accessed pages are read."""
        try:
            if key not in self._verified_keys:  # an earlier run wrote it
                verify_checksums(self.directory / key)
                self._verified_keys.add(key)
            return read_pickle(self.directory / key)
        except Exception as error:
            raise make_damaged_error(self.directory / key) from error

    def __setitem__(self, key: str, value: Any) -> None:
        # One temporary name, so that a killed run leaves at most one such file.
        with write_atomically(self.directory / key, self.directory / "temporary") as temporary_path:
            try:
                torch.save(value, temporary_path)
            except RuntimeError as error:  # as torch reports a failed write
                raise OSError(str(error)) from error
        self._verified_keys.add(key)


def make_damaged_error(path: Path) -> FormatError:
    return FormatError(f"{path} is missing or damaged. Delete {path.parent} to start again.")


@contextmanager
def open_journal(directory: Path, job_id: str) -> Iterator[Journal]:
    """Yield the journal of `job_id` in `directory`. On success, remove all jobs' journals."""
    root = directory / JOURNAL_DIRECTORY_NAME
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / "lock", blocking=False):
            (root / job_id).mkdir(exist_ok=True)
            try:
                yield Journal(root / job_id)
            except Exception:
                if not any(root.glob("*/*")):  # no entry to resume from
                    shutil.rmtree(root, ignore_errors=True)
                raise
            for job_directory in [path for path in root.iterdir() if path.is_dir()]:
                # Renamed first, so that a partially removed journal is never resumed.
                shutil.rmtree(job_directory.rename(job_directory.with_suffix(f".{os.getpid()}")))
        with suppress(OSError):  # another run may have just begun
            (root / "lock").unlink(missing_ok=True)
            root.rmdir()
    except Timeout as error:
        raise FormatError(
            f"Another run is writing to {directory}. Wait for it, or choose another directory."
        ) from error
    except OSError as error:
        raise FormatError(
            f"Cannot write to {directory}: {error}. Completed steps are saved, so free disk "
            "space or grant write permission, and run the command again."
        ) from error
