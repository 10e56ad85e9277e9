"""The files of a save_pretrained directory, local or on the hub. Reading them runs no code."""

import json
import os
import pickle
import re
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from workbench.checkpoints.manifest import MANIFEST_NAME, MAX_MANIFEST_BYTES, make_damaged_error
from workbench.core.error_formatting import summarize_error
from workbench.core.errors import FormatError
from workbench.core.pickles import is_state_dict, read_pickle

CONFIG_NAME, SAFETENSORS_NAME, PICKLE_NAME = "config.json", "model.safetensors", "pytorch_model.bin"
HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint:
    def __init__(
        self, source: str | PathLike[str], allow_pickle: bool = True, revision: str | None = None
    ) -> None:
        self.directory, self.allow_pickle = Path(source).expanduser(), allow_pickle
        is_hub_name = isinstance(source, str) and HUB_NAME_PATTERN.fullmatch(source) is not None
        self.is_on_hub = is_hub_name and not self.directory.exists()
        self.name = str(source if self.is_on_hub else self.directory)
        self.revision = revision  # a commit hash, after the hub's first response

    def find_file(self, filename: str) -> Path | None:
        """Return the local path, or None if it is absent. A hub failure raises FormatError."""
        if not self.is_on_hub:
            # Unlike Path.is_file, this raises nothing for a name that is too long.
            return path if os.path.isfile(path := self.directory / filename) else None
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.RemoteEntryNotFoundError as error:
            self.revision = error.response.headers.get("X-Repo-Commit", self.revision)
            return None
        except errors.RevisionNotFoundError as error:
            raise self.make_hub_error(f"it has no revision {self.revision!r}") from error
        except Exception as error:  # the HTTP client raises its own exception types
            if isinstance(error, errors.LocalEntryNotFoundError) and self._is_absent_offline(
                filename
            ):
                return None
            raise self.make_hub_error(
                f"{filename}: {summarize_error(error.__cause__ or error)}"
            ) from error
        self.revision = path.parents[len(Path(filename).parts) - 1].name  # the snapshot's commit
        return path

    def _is_absent_offline(self, filename: str) -> bool:
        """Decide from the cache, which has no entry for the manifest if transformers filled it."""
        from huggingface_hub import is_offline_mode, try_to_load_from_cache

        def look_up_cache(filename: str) -> Any:
            return try_to_load_from_cache(self.name, filename, revision=self.revision)

        is_cached = isinstance(look_up_cache(CONFIG_NAME), str)
        return look_up_cache(filename) is not None or (
            is_cached and (filename == MANIFEST_NAME or is_offline_mode())
        )

    def make_hub_error(self, cause: str) -> FormatError:
        return FormatError(
            f"Cannot read {self.name!r}: there is no such directory, and the hub download failed "
            f"({cause}). Check the name, the revision and the connection, then try again."
        )

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find_file(filename)) is None:
            return None
        try:
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise ValueError("it is over 64 MB")
            if not isinstance(content := json.loads(path.read_bytes()), dict):
                raise ValueError("it holds no JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise make_damaged_error(path, error) from error
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json(CONFIG_NAME) or {}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The memory-mapped tensors. Copy any that must outlive their files."""
        readers = (SAFETENSORS_NAME, load_file), (PICKLE_NAME, read_state_dict)
        for filename, read_file in readers[: 1 + self.allow_pickle]:
            if paths := self.find_shards(filename):
                return {
                    key: tensor
                    for path in paths
                    for key, tensor in read_tensor_file(path, read_file).items()
                }
        pickle_clause = (
            f" or {PICKLE_NAME}" if self.allow_pickle else ", and pickles are not loaded here"
        )
        raise FormatError(
            f"{self.name} has no {SAFETENSORS_NAME}{pickle_clause}. Copy its weights there."
        )

    def find_shards(self, filename: str) -> list[Path]:
        if unsharded_path := self.find_file(filename):
            return [unsharded_path]
        if (index := self.read_json(f"{filename}.index.json")) is None:
            return []
        try:
            shard_names = sorted(set(index["weight_map"].values()))
            if any(Path(name).name != name for name in shard_names):
                raise ValueError("it names a file in another directory")
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise make_damaged_error(Path(self.name, f"{filename}.index.json"), error) from error
        paths = []
        for name in shard_names:
            if (path := self.find_file(name)) is None:
                raise FormatError(f"{self.name} lacks {name}. Copy the entire directory again.")
            paths.append(path)
        return paths


def read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        state = read_pickle(path)
    except pickle.UnpicklingError as error:
        raise FormatError(
            f"{path} is damaged, or holds more than tensors, and so could run code. "
            "Copy it again, or have its author save it as safetensors."
        ) from error
    if not is_state_dict(state, path):
        raise ValueError("it is not a state dict")
    return state


def read_tensor_file(path: Path, read_file: Any) -> dict[str, Tensor]:
    try:
        return read_file(path)
    except FormatError:
        raise
    except Exception as error:  # torch's unpickler raises arbitrary types on corrupt input
        raise make_damaged_error(path, error) from error
