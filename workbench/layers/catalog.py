"""The float layer types that have an int8 form, and the conditions that prevent replacement."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from workbench.core.geometry import (
    ConvGeometry,
    ConvTransposeGeometry,
    EmbeddingBagGeometry,
    EmbeddingGeometry,
    Geometry,
    LinearGeometry,
)
from workbench.core.torch_internals import (
    get_buffer_slots,
    get_child_slots,
    get_conv_padding,
    get_forward_hooks,
    get_parameter_slots,
)
from workbench.engines.interface import Engine
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.engines.registry import get_best_engine
from workbench.layers.attention import MultiheadAttention
from workbench.layers.base import Int8Layer
from workbench.layers.composite import copy_settings
from workbench.layers.conv import Int8Conv, Int8ConvTranspose
from workbench.layers.embedding import Int8Embedding, Int8EmbeddingBag
from workbench.layers.linear import Int8Linear
from workbench.layers.recurrent import Recurrent


def _read_linear_geometry(layer: Any) -> Geometry:
    is_transposed = not isinstance(layer, nn.Linear)
    out_channels, in_channels = layer.weight.shape[::-1] if is_transposed else layer.weight.shape
    has_bias = layer.bias is not None
    return LinearGeometry(
        in_channels=in_channels,
        out_channels=out_channels,
        has_bias=has_bias,
        is_transposed=is_transposed,
    )


def _read_conv_geometry(layer: Any) -> Geometry:
    fields: dict[str, Any] = {
        "in_channels": layer.in_channels,
        "out_channels": layer.out_channels,
        "has_bias": layer.bias is not None,
        "groups": layer.groups,
        "kernel_size": tuple(layer.kernel_size),
        "stride": tuple(layer.stride),
        "dilation": tuple(layer.dilation),
        "padding": get_conv_padding(layer),
    }
    if layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        fields["padding"] = tuple((size, size) for size in layer.padding)
    if layer.transposed:
        return ConvTransposeGeometry(**fields, output_padding=tuple(layer.output_padding))
    return ConvGeometry(**fields, padding_mode=layer.padding_mode)


def _read_embedding_geometry(layer: Any) -> Geometry:
    row_count, width = layer.weight.shape
    fields = {"in_channels": width, "out_channels": row_count, "padding_index": layer.padding_idx}
    if isinstance(layer, nn.Embedding):
        return EmbeddingGeometry(**fields)
    return EmbeddingBagGeometry(
        **fields, mode=layer.mode, include_last_offset=layer.include_last_offset
    )


GEOMETRY_READERS: dict[type, Callable[[Any], Geometry]] = {
    nn.Linear: _read_linear_geometry,
    nn.Conv1d: _read_conv_geometry,
    nn.Conv2d: _read_conv_geometry,
    nn.ConvTranspose1d: _read_conv_geometry,
    nn.ConvTranspose2d: _read_conv_geometry,
    nn.Embedding: _read_embedding_geometry,
    nn.EmbeddingBag: _read_embedding_geometry,
}
COMPOSITES: dict[type, Callable[[Any], nn.Module]] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.LSTM: Recurrent,
    nn.GRU: Recurrent,
}
INT8_LAYERS: dict[str, type[Int8Layer[Any]]] = {
    "linear": Int8Linear,
    "conv": Int8Conv,
    "conv-transpose": Int8ConvTranspose,
    "embedding": Int8Embedding,
    "embedding-bag": Int8EmbeddingBag,
}
ALLOWED_OVERRIDES = {"reset_parameters", "extra_repr", "_reset_parameters"}


def find_supported_base(layer: nn.Module) -> type | None:
    """Return the first supported class in the MRO of `layer`, or None."""
    # Only a model from transformers can hold its Conv1D, so there is no need to import it.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    supported_types = (*GEOMETRY_READERS, *COMPOSITES, conv1d)
    return next((base for base in type(layer).__mro__ if base in supported_types), None)


def get_unsupported_reason(layer: nn.Module, base: type) -> str:
    """Return why replacing `layer` could change the model's function, or an empty string."""
    layer_type = parametrize.type_before_parametrizations(layer)
    added_members = {
        name
        for subclass in layer_type.__mro__
        if subclass not in base.__mro__
        for name, member in vars(subclass).items()
        if (callable(member) or isinstance(member, property))
        and (name == "__call__" or not name.startswith("__"))
    } - ALLOWED_OVERRIDES
    if added_members:
        member_name = "forward" if "forward" in added_members else min(added_members)
        return f"{layer_type.__name__} has its own {member_name}"
    if "forward" in vars(layer):
        return "its forward was replaced"
    if any(get_forward_hooks(layer)):
        return "it has a forward hook"
    if base in COMPOSITES:
        return "its weights are parametrized" if parametrize.is_parametrized(layer) else ""
    extra_names = {*get_parameter_slots(layer), *get_buffer_slots(layer), *get_child_slots(layer)}
    if extra_names := extra_names - {"weight", "bias", "parametrizations"}:
        return f"it also holds {min(extra_names)}"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites its weight as it runs"
    weight: Any = layer.weight
    is_tensor_proxy = getattr(type(weight), "acts_as_plain_tensor", False)
    is_regular_tensor = type(weight) in (torch.Tensor, nn.Parameter) or is_tensor_proxy
    if not is_regular_tensor or not weight.is_floating_point():
        return "its weight is not a plain float tensor"
    return "" if weight.numel() else "its weight is empty"


def get_geometry(layer: nn.Module) -> Geometry:
    base = find_supported_base(layer)
    assert base is not None
    return GEOMETRY_READERS.get(base, _read_linear_geometry)(layer)


def build_int8_layer(
    source: nn.Module, scheme: Scheme, params: QuantizedLayerParams, engine: Engine
) -> Int8Layer[Any]:
    """Return the int8 layer that replaces `source`."""
    geometry, weight = get_geometry(source), source.weight
    assert isinstance(weight, torch.Tensor)
    if not engine.supports_layer(geometry, scheme, params):
        engine = get_best_engine()
    layer = INT8_LAYERS[geometry.kind](geometry, scheme, params, engine, weight.dtype)
    copy_settings(source, layer)
    return layer
