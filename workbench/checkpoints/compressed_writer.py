"""Writes compressed-tensors checkpoints, for transformers and vLLM, without requantizing."""

import filecmp
import inspect
import json
import tempfile
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from workbench.checkpoints import adapters, compressed_reader, skeletons
from workbench.checkpoints import manifest as manifest_io
from workbench.checkpoints.compressed_reader import (
    INT_FORMAT,
    PACKED_FORMAT,
    QUANT_METHOD,
    UINT8_OFFSET,
)
from workbench.checkpoints.folding import fold_smoothing, get_input_multiplier
from workbench.checkpoints.preprocessors import load_saved_tokenizer
from workbench.checkpoints.source import CONFIG_NAME, SAFETENSORS_NAME, Checkpoint
from workbench.core.errors import DataError, FormatError
from workbench.core.files import commit_files, lock_directory
from workbench.core.modules import copy_with_shared_tensors, use_default_tensor_modes
from workbench.engines.layer_params import Scheme
from workbench.layers.base import Int8Layer
from workbench.layers.embedding import Int8Embedding
from workbench.layers.linear import Int8Linear
from workbench.quantization.record import get_record

MAX_SHARD_BYTES = 2**60  # a single shard, so that one rename replaces the previous weights
COMPANION_FILES = {
    *("generation_config.json", "chat_template.jinja", "chat_template.json", "added_tokens.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model"),
}


def write_model(quantized: nn.Module, directory: Path) -> None:
    _check_output_directory(directory)
    _require_separate_experts(quantized)
    with use_default_tensor_modes():
        model: Any = copy_with_shared_tensors(quantized).eval()
        linear_layers = _validate_linear_layers(model)
        _fold_all_smoothing(model, linear_layers)
        tensors = _collect_tensors(model)
    model.config.quantization_config = _create_quantization_config(model, linear_layers)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    is_untied = isinstance(head, Int8Layer) or isinstance(embedding, Int8Layer)
    # In an encoder-decoder the flag can have other effects, and transformers unties unequal weights
    # itself.
    if is_untied and not model.config.is_encoder_decoder:
        model.config.tie_word_embeddings = False
    with lock_directory(directory):
        _write_files(model, tensors, directory)


def _make_unsupported_error(problem: str, hint: str) -> FormatError:
    return FormatError(
        f"{QUANT_METHOD} cannot hold {problem}. {hint}, or save in the default format."
    )


def _check_output_directory(directory: Path) -> None:
    existing = Checkpoint(directory)
    weight_files = [
        path.name for glob in ("*.safetensors", "*.bin") for path in directory.glob(glob)
    ]
    is_replaceable = compressed_reader.is_compressed_tensors(existing.config) and set(
        weight_files
    ) <= {SAFETENSORS_NAME}
    if existing.find_file(manifest_io.MANIFEST_NAME) or (
        (existing.config or weight_files) and not is_replaceable
    ):
        raise FormatError(
            f"{directory} holds another model, which would be lost. Choose a new directory."
        )


def _require_separate_experts(model: nn.Module) -> None:
    """Reject stacked experts: transformers saves them as linear layers, which load as quantized."""
    for name, weight in model.named_parameters():
        if weight.dim() == 3 and "experts" in name.split("."):
            raise _make_unsupported_error(
                f"{name!r}, which stacks float experts", "Use a model without experts"
            )


def _validate_linear_layers(model: nn.Module) -> dict[str, Int8Linear]:
    if skeletons.describe_model(model) is None or get_record(model).split_names:
        raise _make_unsupported_error(
            f"a {type(model).__name__}", "Use a language model from transformers"
        )
    linear_layers = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if kind := adapters.get_adapter_kind(layer):
            raise _make_unsupported_error(f"the {kind} module {name!r}", "Quantize the float model")
        if not isinstance(layer, Int8Layer) or isinstance(layer, Int8Embedding):
            continue
        if not isinstance(layer, Int8Linear) or layer.geometry.is_transposed:
            hint = f"Keep such layers in float, as with overrides={{{name!r}: 'float'}}"
            raise _make_unsupported_error(f"{name!r}, since it quantizes only nn.Linear", hint)
        scheme, in_channels = layer.scheme, layer.geometry.in_channels
        if scheme.input_mode != "float" and scheme.input_bits != 8:
            problem = f"the {scheme.input_bits}-bit activations of {name!r}"
            raise _make_unsupported_error(problem, "Quantize with activation_bits=8")
        if in_channels % (scheme.group_size or in_channels):
            problem = f"groups of {scheme.group_size} in the {in_channels} inputs of {name!r}"
            raise _make_unsupported_error(problem, "Quantize with a group_size that divides them")
        linear_layers[name] = layer
    if not linear_layers:
        raise _make_unsupported_error(
            "a model with no int8 linear layer", "Use save_pretrained on the float one"
        )
    return linear_layers


def _fold_all_smoothing(model: nn.Module, linear_layers: dict[str, Int8Linear]) -> None:
    smoothed_layers = {
        name: layer
        for name, layer in linear_layers.items()
        if get_input_multiplier(layer) is not None
    }
    folded_layers = fold_smoothing(model) if smoothed_layers else set()
    if unfolded_names := [
        name for name, layer in smoothed_layers.items() if layer not in folded_layers
    ]:
        patterns = {
            ".".join("*" if part.isdigit() else part for part in name.split(".")): {"alpha": None}
            for name in unfolded_names
        }
        raise _make_unsupported_error(
            f"the smoothing of {unfolded_names[0]!r} ({len(unfolded_names)} in all), which "
            "cannot be folded into a preceding norm",
            f"Quantize again with wb.summary(q).qconfig.with_overrides({patterns})",
        )


def _get_storage_bits(scheme: Scheme) -> int:
    return 4 if scheme.weight_bits <= 4 and scheme.input_mode == "float" else 8


def _collect_tensors(model: nn.Module) -> dict[str, Tensor]:
    int8_layers = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, Int8Layer)
    }
    state = model.state_dict()
    tensors = {key: state[key] for key in state if key.rpartition(".")[0] not in int8_layers}
    del state
    for name, layer in int8_layers.items():
        if isinstance(layer, Int8Linear):
            layer_tensors = _serialize_linear(layer)
        else:  # some readers lack int8 embeddings; a lookup returns these same floats
            layer_tensors = {"weight": layer.dequantize_weight()}
        for key, tensor in layer_tensors.items():
            tensors[f"{name}.{key}"] = tensor.cpu().clone(memory_format=torch.contiguous_format)
    return tensors


def _serialize_linear(layer: Int8Linear) -> dict[str, Tensor]:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    params, scheme = layer.get_params(), layer.scheme
    weight, zero_point = params.quantized_weight, params.weight_zero_point
    tensors = {"weight_scale": params.weight_scale, "bias": layer.get_float_bias()}
    if scheme.input_mode == "float":
        bits = _get_storage_bits(scheme)
        tensors["weight_packed"] = pack_to_int32(weight, bits)
        tensors["weight_shape"] = torch.tensor(weight.shape)
        tensors["weight_zero_point"] = (
            None if zero_point is None else pack_to_int32(zero_point, bits, 0)
        )
    else:
        tensors |= {"weight": weight, "weight_zero_point": zero_point}
    if (qparams := params.input_qparams) is not None:
        tensors["input_scale"] = qparams.scale.reshape(1)
        if not scheme.input_symmetric:
            tensors["input_zero_point"] = (qparams.zero_point - UINT8_OFFSET).char().reshape(1)
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


def _create_config_group(scheme: Scheme) -> dict[str, Any]:
    weights = {
        "num_bits": _get_storage_bits(scheme),
        "type": "int",
        "symmetric": scheme.weight_symmetric,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    if scheme.input_mode == "float":
        return {"weights": weights, "input_activations": None, "format": PACKED_FORMAT}
    inputs = {
        "num_bits": 8,
        "type": "int",
        "symmetric": scheme.input_symmetric,
        "strategy": "token" if scheme.input_mode == "row" else "tensor",
        "dynamic": scheme.input_mode != "static",
    }
    return {"weights": weights, "input_activations": inputs, "format": INT_FORMAT}


def _create_quantization_config(
    model: nn.Module, linear_layers: dict[str, Int8Linear]
) -> dict[str, Any]:
    names_by_group = defaultdict(list)
    for name, layer in linear_layers.items():
        names_by_group[json.dumps(_create_config_group(layer.scheme))].append(name)
    # A name target overrides a class target, so the most common scheme needs no list of names.
    names_by_group[max(names_by_group, key=lambda group: len(names_by_group[group]))] = ["Linear"]
    groups = [
        {"targets": targets, **json.loads(group)} for group, targets in names_by_group.items()
    ]
    formats = {group["format"] for group in groups}
    modules = model.named_modules(remove_duplicate=False)
    return {
        "quant_method": QUANT_METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [name for name, module in modules if isinstance(module, nn.Linear)],
        "kv_cache_scheme": None,
    }


def _remove_stale_files(directory: Path, new_files: list[Path]) -> None:
    """Delete the previous model's tokenizer and other companion files from `directory`.

    If it holds no model, its files are the user's, so raise FormatError rather than change one.
    """
    if (directory / CONFIG_NAME).exists():
        for name in COMPANION_FILES - {path.name for path in new_files}:
            (directory / name).unlink(missing_ok=True)
        return
    for path in filter(Path.is_file, new_files):
        if (existing := directory / path.name).exists() and not filecmp.cmp(path, existing, False):
            raise FormatError(f"{existing} would be overwritten. Choose a new directory.")


def _write_files(model: Any, tensors: dict[str, Tensor], directory: Path) -> None:
    """Write to a temporary directory, and rename the files only after all are flushed."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=directory) as temporary_directory:
            original_save = inspect.unwrap(
                type(model).save_pretrained
            )  # skip pretrained.py's wrapper
            original_save(
                model, temporary_directory, state_dict=tensors, max_shard_size=MAX_SHARD_BYTES
            )
            with suppress(DataError):
                load_saved_tokenizer(model).save_pretrained(temporary_directory)
            new_files = sorted(
                Path(temporary_directory).iterdir(), key=lambda path: path.name == CONFIG_NAME
            )
            for path in filter(Path.is_file, new_files):
                # safetensors creates its file with owner-only permissions.
                path.chmod(Path(temporary_directory, CONFIG_NAME).stat().st_mode)
            remove_stale_files = partial(_remove_stale_files, directory, new_files)
            commit_files(
                filter(Path.is_file, new_files),
                directory,
                directory / CONFIG_NAME,
                remove_stale_files,
            )
    except (OSError, SafetensorError) as error:
        raise FormatError(
            f"Could not write {directory}: {error}. Free some space, or choose another directory."
        ) from error
