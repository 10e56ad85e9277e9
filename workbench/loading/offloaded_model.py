"""A float model from transformers whose large weights stay in its checkpoint's files."""

import warnings
import zipfile
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench.checkpoints.manifest import MANIFEST_NAME, TensorFile
from workbench.checkpoints.source import (
    PICKLE_NAME,
    SAFETENSORS_NAME,
    Checkpoint,
    read_state_dict,
    read_tensor_file,
)
from workbench.core.errors import FormatError, ModelError, WorkbenchWarning
from workbench.loading.hub import (
    build_from_state_dict,
    get_model_class,
    open_checkpoint,
    read_config,
    translate_hub_errors,
)
from workbench.quantization.offload.lazy_tensor import LazyTensor, materialize_tensor

FLOAT_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64


def load_offloaded_model(source: str | PathLike[str]) -> tuple[nn.Module, list[Path]]:
    """Return wb.load_model's result with each matrix as a LazyTensor, and the weight files."""
    if Path(source, MANIFEST_NAME).expanduser().is_file():
        raise ModelError(f"{source} is quantized already. Give the float model's folder or name.")
    with translate_hub_errors(source) as name:
        config = read_config(checkpoint := open_checkpoint(name))
        model_class = get_model_class(config)
        files, tensors = _read_lazy_tensors(checkpoint)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for any weights that the files lack
            return build_from_state_dict(model_class, config, checkpoint, tensors), files


def _read_lazy_tensors(checkpoint: Checkpoint) -> tuple[list[Path], dict[str, Tensor]]:
    for file_name, read_file in (
        (SAFETENSORS_NAME, _read_lazy_safetensors),
        (PICKLE_NAME, _read_lazy_pickle),
    ):
        if paths := checkpoint.find_shards(file_name):
            tensors = {
                key: tensor
                for path in paths
                for key, tensor in read_tensor_file(path, read_file).items()
            }
            quantized_keys = (
                key
                for key in tensors
                if key.endswith("weight") and tensors[key].dtype not in FLOAT_DTYPES
            )
            if checkpoint.config.get("quantization_config") or any(quantized_keys):
                raise ModelError(f"{checkpoint.name} is quantized already. Give the float model.")
            # Materialize vectors: they are small, and model code may apply any operator to them.
            return paths, {
                key: tensor
                if tensor.dim() > 1 and tensor.is_floating_point()
                else materialize_tensor(tensor)
                for key, tensor in tensors.items()
            }
    raise FormatError(
        f"{checkpoint.name} has no {SAFETENSORS_NAME} or {PICKLE_NAME}. Copy its weights there."
    )


def _read_lazy_safetensors(path: Path) -> dict[str, Tensor]:
    from transformers.modeling_utils import str_to_torch_dtype

    file, tensors = TensorFile(path), dict[str, Any]()
    for name in file:
        shape, dtype = file.get_shape_and_dtype(name)
        meta_tensor = torch.empty(shape, dtype=str_to_torch_dtype[dtype], device="meta")
        tensors[name] = LazyTensor(partial(file.__getitem__, name), meta_tensor)
    return tensors


def _read_lazy_pickle(path: Path) -> dict[str, Tensor]:
    if not zipfile.is_zipfile(path):
        warnings.warn(
            f"{path} is in torch's old format, which cannot be memory-mapped. To save memory, "
            "convert it to safetensors.",
            WorkbenchWarning,
            stacklevel=1,
        )
        return read_state_dict(path)

    def read_tensor(name: str) -> Tensor:
        # Map the file again for each tensor, so that the pages that were read are released.
        return read_state_dict(path)[name].clone()

    return {
        name: LazyTensor(partial(read_tensor, name), tensor)
        for name, tensor in read_state_dict(path).items()
    }
