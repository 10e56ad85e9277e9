"""Read torch.save files without running their code. Corrupt files may raise any exception."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.core.legacy_pickles import read_legacy_state_dict


def read_pickle(path: Path) -> Any:
    """Return the content of `path`. A zip file's tensors are memory-mapped, and read on demand."""
    if not zipfile.is_zipfile(path):
        return read_legacy_state_dict(path)
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def verify_checksums(path: Path) -> None:
    """Raise ValueError for a CRC mismatch. torch writes a CRC for each tensor, but checks none."""
    with zipfile.ZipFile(path) as archive:
        if name := archive.testzip():
            raise ValueError(f"the checksum of {name} differs")


def is_state_dict(content: Any, path: Path) -> bool:
    """Return whether `content` maps names to dense CPU tensors that fit in the file at `path`."""
    file_size = path.stat().st_size
    return isinstance(content, Mapping) and all(
        isinstance(name, str)
        and isinstance(tensor, Tensor)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.numel() <= file_size
        for name, tensor in content.items()
    )
