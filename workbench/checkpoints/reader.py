"""wb.load and wb.load_dequantized. Loading executes no code that the files name."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from os import PathLike
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from workbench.checkpoints import adapters, compressed_reader, skeletons, smoothquant
from workbench.checkpoints import manifest as manifest_io
from workbench.checkpoints.schema import (
    FLOAT_DTYPES,
    Int8LayerEntry,
    Manifest,
    dump_geometry,
    load_manifest,
)
from workbench.checkpoints.slots import get_float_slots, join_name
from workbench.checkpoints.source import CONFIG_NAME, Checkpoint
from workbench.core.errors import EngineError, FormatError
from workbench.core.modules import copy_model, use_default_tensor_modes
from workbench.core.torch_internals import (
    get_buffer_slots,
    get_parameter_slots,
    is_non_persistent_buffer,
)
from workbench.engines.interface import Engine
from workbench.engines.packing import unpack_nibbles
from workbench.engines.registry import choose_engine
from workbench.layers import catalog
from workbench.layers.base import Int8Layer
from workbench.layers.module_tree import ModuleTree
from workbench.layers.state_dict import STATE_KEYS, from_state_dict
from workbench.quantization.record import attach_record, get_record

Reader = Callable[[Checkpoint, nn.Module | None, Engine], nn.Module]


def load(
    folder: str | PathLike[str],
    model: nn.Module | None = None,
    *,
    engine: str = "auto",
    allow_saturation: bool = False,
    allow_pickle: bool = True,
    revision: str | None = None,
) -> nn.Module:
    """Load an int8 model in the native, SmoothQuant or compressed-tensors format.

    Args:
        folder: A directory or a hub name. The format is detected from its files.
        model: The float skeleton, with any weights or on "meta". It is not modified. A model from
            transformers needs none.
        engine: The name of an engine from `wb.engines()`, or "auto", as for `wb.quantize`.
        allow_saturation: Whether to allow an engine whose accumulators can saturate, as for
            `wb.quantize`.
        allow_pickle: Whether to read a pytorch_model.bin, which may hold only tensors.
        revision: A branch, tag or commit on the hub. All files come from one commit.

    Returns:
        A new module in eval mode, on the GPU if the engine is "cuda".

    Raises:
        WorkbenchError: If the checkpoint is missing, damaged or unsupported, or if `model` does
            not match it.
    """
    checkpoint = Checkpoint(folder, allow_pickle, revision)
    selected_engine = choose_engine(engine, None, allow_saturation)
    with use_default_tensor_modes(), torch.random.fork_rng(devices=[]):
        loaded = (_find_reader(checkpoint) or _reject_checkpoint)(
            checkpoint, model, selected_engine
        )
        return loaded.cuda() if selected_engine.name == "cuda" else loaded


def is_quantized(source: str | PathLike[str], *, allow_pickle: bool = True) -> bool:
    return _find_reader(Checkpoint(source, allow_pickle)) is not None


def _find_reader(checkpoint: Checkpoint) -> Reader | None:
    if checkpoint.find_file(manifest_io.MANIFEST_NAME):
        return _read_native_model
    if compressed_reader.is_compressed_tensors(checkpoint.config):
        return compressed_reader.read_model
    return smoothquant.read_model if smoothquant.is_smoothquant_checkpoint(checkpoint) else None


def _reject_checkpoint(checkpoint: Checkpoint, *_: Any) -> NoReturn:
    if settings := compressed_reader.get_quantization_settings(checkpoint.config):
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        raise compressed_reader.make_unsupported_error(checkpoint, f"the quant_method {method!r}")
    if checkpoint.config:
        raise FormatError(
            f"{checkpoint.name} holds a float model. Open it with wb.load_model, and pass that to "
            "wb.quantize."
        )
    if checkpoint.is_on_hub:
        raise checkpoint.make_hub_error(f"it returned no {CONFIG_NAME}")
    raise FormatError(
        f"Cannot read {checkpoint.name}: it is not a directory with a {manifest_io.MANIFEST_NAME} "
        f"or a {CONFIG_NAME}. Pass a directory that wb.save wrote, or a SmoothQuant or "
        "compressed-tensors checkpoint."
    )


def _read_native_model(
    checkpoint: Checkpoint, model: nn.Module | None, engine: Engine
) -> nn.Module:
    path = checkpoint.find_file(manifest_io.MANIFEST_NAME)
    assert path is not None
    manifest_json = manifest_io.read_manifest(path.parent)
    weights_path = manifest_io.get_weights_path(path.parent, manifest_json)
    checkpoint.find_file(weights_path.name)  # a hub download goes to the manifest's directory
    tensors = manifest_io.read_tensors(path.parent, manifest_json)
    skeleton = None if model is None else copy_model(model)
    try:
        manifest = load_manifest(manifest_json)
        if skeleton is None and (description := manifest.transformers_description) is not None:
            skeleton = skeletons.rebuild_model(description, weights_path.stat().st_size)
        return _assemble_model(manifest, tensors, skeleton, engine)
    except FormatError, EngineError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # each config class raises its own exception types
        raise manifest_io.make_damaged_error(path, error) from error


def load_dequantized(folder: str | PathLike[str]) -> nn.Module:
    """Load an int8 transformers checkpoint as a float model with dequantized weights.

    Args:
        folder: A directory or a hub name that `wb.load` opens without a skeleton.

    Returns:
        The float transformers model, in eval mode.
    """
    return dequantize_model(load(folder, engine="reference"))


def dequantize_model(quantized: Any) -> nn.Module:
    """Return the float form of a transformers model from wb.load, sharing its float tensors."""
    description = skeletons.describe_model(quantized)
    assert description is not None
    description["config"]["_name_or_path"] = quantized.name_or_path
    tree, record = ModuleTree(skeletons.rebuild_model(description)), get_record(quantized)
    tree.split_composites(lambda name, *_: name in record.split_names)
    slots = get_float_slots(quantized).items()
    tensors = {
        name: getattr(*slot) for name, slot in slots if not adapters.get_adapter_kind(slot[0])
    }
    for name in dict(tree.model.named_modules()):
        layer = quantized.get_submodule(name)
        if isinstance(layer, Int8Layer | adapters.ReorderedLinear):
            tensors[join_name(name, "weight")] = layer.dequantize_weight().contiguous()
            tensors |= {} if layer.bias is None else {join_name(name, "bias"): layer.bias.clone()}
    _load_float_tensors(tree.model, {name: tensor.detach() for name, tensor in tensors.items()}, {})
    return tree.model.eval()


def _assemble_model(
    manifest: Manifest,
    tensors: Mapping[str, Tensor],
    skeleton: nn.Module | None,
    engine: Engine,
) -> nn.Module:
    if skeleton is None:
        raise FormatError(
            "This model's class cannot be rebuilt from a config. Pass a float one, with any "
            "weights, as the skeleton: wb.load(folder, MyModel())."
        )
    tree, record = ModuleTree(skeleton), manifest.record
    tree.split_composites(lambda name, *_: name in record.split_names)
    for name, kind in manifest.adapter_kinds.items():
        tree.model.set_submodule(name, adapters.apply_adapter(tree.model.get_submodule(name), kind))
    tree = ModuleTree(tree.model)
    modules = dict(tree.model.named_modules())
    int8_layers: dict[str, Int8Layer[Any]] = {}
    for name, entry in manifest.int8_layers.items():
        float_layer = _validate_skeleton_layer(name, modules.get(name), entry)
        prefix = name if entry.tied_to is None else entry.tied_to
        int8_layers[name] = _load_int8_layer(float_layer, prefix, entry, tensors, engine)
        if entry.tied_to is not None:
            int8_layers[name].packed = int8_layers[entry.tied_to].packed
        tree.replace_module(float_layer, int8_layers[name])
    int8_keys = {join_name(name, key) for name in int8_layers for key in STATE_KEYS}
    float_tensors = {name: tensors[name] for name in tensors if name not in int8_keys}
    _load_float_tensors(tree.model, float_tensors, manifest.aliases)
    module_names = dict(tree.model.named_modules(remove_duplicate=False))
    for name in chain((layer.name for layer in record.layers), *record.groups):
        if name not in module_names:
            raise _make_mismatch_error(f"it has no layer named {name!r}")
    attach_record(tree.model, record)
    return tree.model.eval().requires_grad_(False)


def _make_mismatch_error(problem: str) -> FormatError:
    return FormatError(
        f"The skeleton does not match the saved model: {problem}. "
        "Build the float model as it was built before it was quantized."
    )


def _validate_skeleton_layer(
    name: str, layer: nn.Module | None, entry: Int8LayerEntry
) -> nn.Module:
    expected = entry.geometry
    base = None if layer is None else catalog.find_supported_base(layer)
    if layer is None or base is None or base in catalog.COMPOSITES:
        raise _make_mismatch_error(f"it has no float {expected['kind']} layer named {name!r}")
    if reason := catalog.get_unsupported_reason(layer, base):
        raise _make_mismatch_error(f"{name!r} was saved as int8, but {reason}")
    actual = dump_geometry(catalog.get_geometry(layer))
    if key := next((key for key in actual if actual[key] != expected.get(key)), None):
        raise _make_mismatch_error(
            f"{name!r} has {key}={actual[key]}, and was saved with {expected.get(key)}"
        )
    return layer


def _load_int8_layer(
    float_layer: nn.Module,
    prefix: str,
    entry: Int8LayerEntry,
    tensors: Mapping[str, Tensor],
    engine: Engine,
) -> Int8Layer[Any]:
    geometry, scheme = catalog.get_geometry(float_layer), entry.scheme
    names = {key: join_name(prefix, key) for key in STATE_KEYS}
    state = {key: tensors[name] for key, name in names.items() if name in tensors}
    weight_count = math.prod(geometry.weight_shape)
    if scheme.weight_bits <= 4 and state["weight"].shape == (-(-weight_count // 2),):
        state["weight"] = unpack_nibbles(state["weight"])[:weight_count].view(geometry.weight_shape)
    layer = catalog.build_int8_layer(
        float_layer, scheme, from_state_dict(state, geometry, scheme), engine
    )
    return layer.to(entry.dtype)


def _load_float_tensors(
    model: nn.Module, saved_tensors: dict[str, Tensor], aliases: dict[str, str]
) -> None:
    slots, loaded_tensors = get_float_slots(model), {}
    for name in sorted({*saved_tensors, *aliases} - slots.keys()):
        # A buffer that starts as None, such as a cache, may have been filled before saving.
        path, _, key = name.rpartition(".")
        owner = dict(model.named_modules()).get(path)
        if owner is None or key not in get_buffer_slots(owner):
            raise _make_mismatch_error(f"it has no tensor {name!r}")
        slots[name] = owner, key
    for name, (owner, key) in slots.items():
        saved_name, placeholder = aliases.get(name, name), getattr(owner, key)
        is_derived = placeholder is None or is_non_persistent_buffer(owner, key)
        if saved_name not in saved_tensors and is_derived:
            continue
        if saved_name not in saved_tensors:
            raise _make_mismatch_error(f"its tensor {name!r} was not saved")
        tensor = saved_tensors[saved_name]
        if not is_derived and tensor.shape != placeholder.shape:
            raise _make_mismatch_error(
                f"{name!r} is {list(placeholder.shape)}, and was saved as {list(tensor.shape)}"
            )
        if (
            not is_derived
            and placeholder.dtype in FLOAT_DTYPES.values()
            and tensor.dtype not in FLOAT_DTYPES.values()
        ):
            raise _make_mismatch_error(
                f"{name!r} is {placeholder.dtype}, and was saved as {tensor.dtype}"
            )
        if saved_name not in loaded_tensors:
            loaded_tensors[saved_name] = (
                nn.Parameter(tensor, False) if key in get_parameter_slots(owner) else tensor
            )
        setattr(owner, key, loaded_tensors[saved_name])
