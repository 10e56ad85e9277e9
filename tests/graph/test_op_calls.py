"""Conversion of typed operator calls to and from their flat arguments."""

import pytest

from workbench.core.activation import Activation
from workbench.core.torch_internals import get_op_schema
from workbench.core.window import Window, WindowAxis
from workbench.graph.ops.attention import Attention, HeadLayout, SelfAttention
from workbench.graph.ops.images import (
    Assemble,
    Conv,
    FusedConv,
    Operation,
    Overlap,
    Pool,
    QParamsSource,
    Segment,
    Source,
)
from workbench.graph.ops.kv_cache import CachedAttention, RopeTables, UpdateKvCache
from workbench.graph.ops.linear import Dense, Linear, NormPosition, Project, RescoredHead
from workbench.graph.ops.params import BatchNorm, ConvEpilogue, Norm

# The conversions never inspect an operand, so distinct strings can represent tensors.
ACTIVATION = Activation("swish", 1.702)
NORM = Norm("norm_weight", "norm_bias", 1e-5, subtract_mean=True)
BATCH_NORM = BatchNorm("mean", "variance", "norm_weight", "norm_bias", 1e-3)
LAYOUT = HeadLayout(4, 2, 8, 16, 0, 32, 48)
WINDOW = Window(WindowAxis(3, 2, 1, 1, 0), WindowAxis(5, 1, 2, 4, 3))
QPARAMS = QParamsSource("input_qparams"), QParamsSource("output_qparams", first_channel=7)
CONV = Conv("x", "packed", 6, WINDOW, channels_last=True)
SEGMENTS = (
    Segment(Operation.ADD, (Source("a"), Source("b", (2, 3))), ACTIVATION),
    Segment(Operation.COPY, (Source("c", (4, 1)),)),
)
CALLS = [
    Linear("x", "packed", 6),
    Dense(x="x", out_channels=6),
    Dense(
        x="x",
        out_channels=6,
        up="up",
        gate="gate",
        down="down",
        activation=ACTIVATION,
        residual="residual",
        norm=NORM,
        norm_position=NormPosition.AFTER,
    ),
    Project("x", ["a", "b"], [6, 7]),
    Project("x", ["a", "b"], [6, 7], NORM),
    RescoredHead("x", "packed", "error_bounds", "weight", "bias"),
    Attention("q", "k", "v", "mask", LAYOUT, 0.5, is_causal=True),
    SelfAttention("x", ["a", "b"], NORM, "mask", LAYOUT, 0.5, is_causal=False),
    UpdateKvCache("new_states", "kv_cache", "attention_mask", 16),
    CachedAttention(
        "q",
        "k",
        "v",
        RopeTables("cos", "sin"),
        "kv_cache",
        "attention_mask",
        [0, 16],
        "mask",
        LAYOUT,
        0.5,
    ),
    Conv("x", "packed", 6, WINDOW, channels_last=False, static_bits=8, has_dynamic_fallback=True),
    Overlap("taps", "bias", 2, WINDOW.to_list(), [0, 1], channels_last=True, engine_id=3),
    FusedConv(CONV, ConvEpilogue()),
    FusedConv(CONV, ConvEpilogue(BATCH_NORM, "residual", ACTIVATION), qparams=QPARAMS),
    Assemble(SEGMENTS, BATCH_NORM, channels_last=False, qparams=QPARAMS),
    Pool("x", None, is_average=True, qparams=QPARAMS[:1]),
    Pool("x", WINDOW, is_average=False, qparams=QPARAMS),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.op_name)
def test_call_round_trips_through_schema_arguments(call):
    arguments = call.to_arguments()
    assert len(arguments) == len(get_op_schema(call.get_op().default).arguments)
    assert type(call).from_arguments(*arguments) == call
