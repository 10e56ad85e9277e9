"""State dicts in the format that torch.save wrote before zip files, which many hub models have.

torch.load reads that format only by running code from the file. The layout is five pickles (a magic
number, a version, the platform, the content and its storage keys), and then each storage as an
int64 element count and its bytes.
"""

import io
import mmap
import pickle
import pickletools
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


class _MetadataUnpickler(pickle.Unpickler):
    """Loads a tensor as ((key, dtype), offset, shape, strides), without calling torch."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: arguments[:4]
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a state dict")

    def persistent_load(self, persistent_id: Any) -> tuple[str, torch.dtype]:
        _, dtype, key, _device, _element_count, view = persistent_id
        if view is not None:
            raise ValueError(f"storage {key!r} is a view of another storage")
        return key, dtype


def _read_next_pickle(file: Any) -> Any:
    start = file.tell()
    for opcode, argument, _ in pickletools.genops(file):
        # The unpickler allocates its memo up to the largest index.
        if opcode.name.endswith("PUT") and (argument or 0) > file.tell():
            raise ValueError(f"the memo index {argument} is too large")
    return _MetadataUnpickler(io.BytesIO(file[start : file.tell()])).load()


def _read_storage(file: mmap.mmap, dtype: torch.dtype) -> Tensor:
    byte_count = int.from_bytes(file.read(8), "little") * dtype.itemsize
    if len(data := bytearray(file.read(byte_count))) != byte_count:
        raise ValueError(f"a storage of {byte_count} bytes is truncated")
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


def read_legacy_state_dict(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as file:
        if _read_next_pickle(file) != torch.serialization.MAGIC_NUMBER:
            raise ValueError("it was not written by torch.save")
        _version, _platform, content, keys = (_read_next_pickle(file) for _ in range(4))
        if not (isinstance(content, dict) and all(type(v) is tuple for v in content.values())):
            raise ValueError("it is not a state dict")
        dtypes = dict(storage for storage, *_ in content.values())
        storages = {key: _read_storage(file, dtypes[key]) for key in keys}
    return {
        name: storages[key].as_strided(shape, strides, offset)
        for name, ((key, _), offset, shape, strides) in content.items()
    }
