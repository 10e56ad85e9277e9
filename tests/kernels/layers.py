"""Random packed layers, with extreme values that quantizing float weights rarely produces."""

import pytest
import torch
from hypothesis import strategies as st

import workbench as wb
from workbench.core.qparams import QParams
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.engines.packing import pack_params

COMPILED_ENGINES = [engine for engine in wb.engines() if engine.available and engine.compiled]
needs_kernels = pytest.mark.skipif(not COMPILED_ENGINES, reason="needs the compiled kernels")

int8_schemes = st.builds(
    Scheme,
    weight_symmetric=st.booleans(),
    input_mode=st.sampled_from(["row", "tensor", "static"]),
    input_bits=st.sampled_from([8, 8, 7, 2]),
    input_symmetric=st.booleans(),
)
weight_only_schemes = st.builds(
    Scheme,
    weight_bits=st.sampled_from([8, 4, 3]),
    weight_symmetric=st.booleans(),
    group_size=st.sampled_from([None, 16, 48, 128, 384]),
    input_mode=st.just("float"),
)


def create_random_integers(bits, *shape):
    """Return signed `bits`-bit values, with about a tenth at each limit."""
    limit = 2 ** (bits - 1)
    return (torch.rand(shape) * 2.5 * limit - 1.25 * limit).round().clamp(-limit, limit - 1).char()


def create_random_params(scheme, n, k, channel_count=None, is_smoothed=False):
    """Return the params of an [n, k] layer, which is an embedding if `channel_count` is None."""
    group_count, fields = -(-k // (scheme.group_size or k)), {}
    if not scheme.weight_symmetric:
        fields["weight_zero_point"] = create_random_integers(scheme.weight_bits, n, group_count)
    if channel_count:
        fields["bias"] = torch.randn(n)
        fields["input_multiplier"] = (
            torch.rand(channel_count) + 0.5 if is_smoothed else torch.ones(channel_count)
        )
    if scheme.is_static:
        scale = torch.tensor(3 / scheme.input_max)
        zero_point = create_random_integers(scheme.input_bits).float() + scheme.input_max // 2 + 1
        fields["input_qparams"] = QParams(scale, zero_point, 0, scheme.input_max)
    return QuantizedLayerParams(
        quantized_weight=create_random_integers(scheme.weight_bits, n, k),
        weight_scale=(torch.rand(n, group_count) + 0.5) / 100,
        **fields,
    )


def pack_for_all_engines(params, scheme, layout="panels"):
    return [pack_params(params, scheme, engine.id, layout) for engine in COMPILED_ENGINES]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
