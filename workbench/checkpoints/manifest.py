"""I/O for a saved model. The manifest names the weights file, so replacing it commits a save."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workbench.core.error_formatting import summarize_error
from workbench.core.errors import FormatError
from workbench.core.files import flush_to_disk, inherit_mode, lock_directory, write_atomically
from workbench.quantization.offload.lazy_tensor import materialize_tensor

MANIFEST_NAME = "workbench.json"
FORMAT, FORMAT_VERSION = "int8-workbench", 1
WEIGHTS_NAME_PATTERN = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
MAX_MANIFEST_BYTES = 64 * 2**20  # 1,000 layers take 0.5 MB


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_weights_name(directory: Path) -> str | None:
    with suppress(FormatError, LookupError, TypeError):
        return read_manifest(directory)["weights"]["file"]
    return None


def to_bytes(tensor: Tensor) -> memoryview:
    flat_tensor = materialize_tensor(tensor).detach().contiguous().view(-1)
    # A one-element tensor is contiguous with any stride, but view(dtype) needs stride 1.
    return flat_tensor.as_strided(flat_tensor.shape, (1,)).view(torch.uint8).numpy().data


def save_file(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write a safetensors file one tensor at a time. The library needs all of them in memory."""
    # The library still supplies the dtype names, and the order that keeps every tensor aligned.
    empty_tensors = {name: torch.empty(0, dtype=tensor.dtype) for name, tensor in tensors.items()}
    header, end = json.loads(safetensors.torch.save(empty_tensors)[8:]), 0
    for name, entry in header.items():
        start, end = end, end + tensors[name].nbytes
        entry.update(shape=list(tensors[name].shape), data_offsets=[start, end])
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with path.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for name in header:
            file.write(to_bytes(tensors[name]))


def _get_save_paths(directory: Path, token: str) -> tuple[Path, Path]:
    return directory / f"weights-{token}.safetensors", directory / f".{MANIFEST_NAME}.{token}"


def _remove_incomplete_saves(directory: Path) -> None:
    """Delete the temporary manifests and the weights that killed saves left in `directory`."""
    for temporary_path in directory.glob(f".{MANIFEST_NAME}.{'[0-9a-f]' * 16}"):
        for path in _get_save_paths(directory, temporary_path.suffix[1:]):
            path.unlink(missing_ok=True)


def write_checkpoint(
    directory: Path, manifest: dict[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    with lock_directory(directory):
        _require_no_foreign_manifest(directory / MANIFEST_NAME)
        _write_files(directory, manifest, tensors)


def _require_no_foreign_manifest(path: Path) -> None:
    """Reject another program's file at `path`. A truncated native manifest may be replaced."""
    with suppress(OSError), path.open("rb") as file:
        if (content := file.read(MAX_MANIFEST_BYTES)) and f'"{FORMAT}"'.encode() not in content:
            raise FormatError(f"{path} is another program's file. Choose another directory.")


def _write_files(directory: Path, manifest: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    weights_path, temporary_path = _get_save_paths(directory, uuid.uuid4().hex[:16])
    previous_name = _read_weights_name(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _remove_incomplete_saves(directory)
        temporary_path.touch()  # marks the weights as incomplete
        save_file(tensors, weights_path)
        flush_to_disk(weights_path)
        if previous_name:
            inherit_mode(weights_path, directory / previous_name)
        weights_entry = {"file": weights_path.name, "sha256": compute_file_digest(weights_path)}
        content = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "weights": weights_entry,
            **manifest,
        }
        with write_atomically(directory / MANIFEST_NAME, temporary_path):
            temporary_path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise FormatError(
            f"Could not save to {directory}: {error}. Any earlier save there is intact. "
            "Free some space, or choose another directory."
        ) from error
    finally:
        is_committed = _read_weights_name(directory) == weights_path.name
        for name in (temporary_path.name, previous_name if is_committed else weights_path.name):
            with suppress(OSError):
                if name:
                    (directory / name).unlink()


def read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST_NAME
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError("it is over 64 MB")
        manifest = json.loads(path.read_bytes())
        is_native, version = manifest["format"] == FORMAT, int(manifest["version"])
        if (
            is_native
            and version <= FORMAT_VERSION
            and not WEIGHTS_NAME_PATTERN.fullmatch(manifest["weights"]["file"])
        ):
            raise ValueError("weights.file is not weights-<16 hex digits>.safetensors")
    except OSError as error:
        raise FormatError(
            f"Cannot read {path}: {error.strerror}. Pass a directory that wb.save wrote."
        ) from error
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise make_damaged_error(path, error) from error
    if not is_native:
        raise FormatError(f"{path} is another program's file. Pass a directory that wb.save wrote.")
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{directory} was saved in format version {version}, which is newer than this "
            f"release's {FORMAT_VERSION}. Upgrade int8-workbench."
        )
    return manifest


def get_weights_path(directory: Path, manifest: dict[str, Any]) -> Path:
    return directory / manifest["weights"]["file"]


class TensorFile(Mapping[str, Tensor]):
    """A safetensors file that reads a tensor into newly allocated memory on each lookup."""

    def __init__(self, path: Path) -> None:
        self._file = safe_open(path, "pt", backend="pread")
        self._names = dict.fromkeys(self._file.keys())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return self._file.get_tensor(name)

    def get_shape_and_dtype(self, name: str) -> tuple[list[int], str]:
        """Return the shape and the safetensors dtype name of tensor `name`."""
        entry = self._file.get_slice(name)
        return entry.get_shape(), entry.get_dtype()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def read_tensors(directory: Path, manifest: dict[str, Any]) -> Mapping[str, Tensor]:
    path = get_weights_path(directory, manifest)
    try:
        if compute_file_digest(path) != manifest["weights"].get("sha256"):
            raise ValueError("its checksum differs from the manifest's")
        return TensorFile(path)
    except FileNotFoundError as error:
        raise FormatError(f"{path} is missing. Copy the entire directory again.") from error
    except (OSError, ValueError, SafetensorError) as error:
        raise make_damaged_error(path, error) from error


def make_damaged_error(path: Path, error: Exception) -> FormatError:
    return FormatError(
        f"{path} is truncated or damaged ({summarize_error(error)}). Copy or save the model again."
    )
