"""The fused operators, compared with unfused torch operations."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.runtime.models import FeatureNet, build_bert, build_llama
from tests.support import compute_sqnr_db
from tests.zoo import AllLayersModel, create_batch
from workbench.bench.elementwise import create_elementwise_call, quantize_image
from workbench.core.activation import IDENTITY, Activation
from workbench.core.window import Window, WindowAxis
from workbench.engines import shapes
from workbench.graph.nodes import cpu_ops
from workbench.graph.ops.attention import Attention, HeadLayout, SelfAttention
from workbench.graph.ops.images import Assemble, Conv, FusedConv, Pool, QParamsSource
from workbench.graph.ops.linear import Dense, NormPosition, Project
from workbench.graph.ops.params import BatchNorm, ConvEpilogue, Norm
from workbench.graph.passes.activations import ACTIVATION_FUNCTIONS

FUSED_CALL_TYPES = Project, Dense, Attention, SelfAttention, FusedConv, Assemble, Pool


class OpRecorder(TorchDispatchMode):
    """Records the latest arguments of each workbench operator, for each set of argument types."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace.startswith("workbench"):
            argument_types = tuple(getattr(arg, "dtype", type(arg)) for arg in args)
            self.arguments[func, argument_types] = args
        return func(*args, **(kwargs or {}))


def test_every_op_passes_opcheck():
    image, ids, inputs = torch.randn(2, 3, 16, 16), torch.randint(3, 50, (2, 7)), create_batch()
    runs = [(wb.quantize(AllLayersModel(), engine=name), inputs) for name in ("auto", "reference")]
    runs += [(wb.fuse(wb.quantize(model)), (ids,)) for model in (build_bert(), build_llama())]
    runs += [(wb.fuse(wb.quantize(FeatureNet(), calibration=[image])), (image,))]
    recorder, layer = OpRecorder(), wb.quantize(nn.Linear(8, 4))
    for model, args in runs:
        model(*args)
        with recorder:
            model(*args)
    with recorder:
        for namespace in (cpu_ops, torch.ops.workbench_reference):
            namespace.integer_sums(torch.ones(2, 8, dtype=torch.uint8), layer.packed, 4)
            matrices = torch.ones(2, 3, 8, dtype=torch.int8)
            namespace.batched_sums(matrices, matrices, layer.engine.id)
        layer.dequantize_weight()
        cpu_ops.require_shape(torch.ones(2, 8), [1, -1, 8, 8])
    for (op, _), args in recorder.arguments.items():
        torch.library.opcheck(op, args)
    checked_names = {op.name() for op, _ in recorder.arguments}
    for fake in (*shapes.LAYER_OP_SCHEMAS, *shapes.COMPILED_ONLY_OPS):
        assert f"workbench::{fake.__name__}" in checked_names
    for call_type in FUSED_CALL_TYPES:
        assert f"workbench::{call_type.op_name}" in checked_names
    for fake in shapes.LAYER_OP_SCHEMAS:
        assert f"workbench_reference::{fake.__name__}" in checked_names


def test_chain_is_bit_identical_to_separate_ops():
    for model in (build_bert(), build_llama()):
        fused, ids = wb.fuse(wb.quantize(model)), torch.randint(3, 50, (2, 7))
        chained_output = fused(ids)[0]
        with OpRecorder():  # a dispatch mode disables chaining
            assert fused(ids)[0].equal(chained_output)
        (plan,) = fused._dispatcher.latest.verified_plans
        assert "chain" in plan._run_chained.__code__.co_names


@given(st.lists(st.integers(-3, 8), max_size=20))
def test_chain_rejects_malformed_program(words):
    with pytest.raises((RuntimeError, ValueError, IndexError)):
        cpu_ops.chain(torch.tensor([1, *words]), [torch.ones(2, 4), torch.ones(4)])


ACTIVATIONS = [
    *map(Activation, ACTIVATION_FUNCTIONS),
    Activation(slope=0.0),
    Activation(slope=0.2),
    Activation(min_value=0.0, max_value=6.0),
    Activation("swish", 1.702),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activation_matches_float64_reference(compiled_engine, activation):
    layer = nn.Linear(1, 4001)
    layer.weight.zero_()
    layer.bias.copy_(torch.cat([torch.linspace(-12, 12, 3997), torch.tensor([-1e9, -90, 90, 1e9])]))
    packed = wb.quantize(layer, engine=compiled_engine.name).packed
    actual = Dense(x=torch.ones(1), up=packed, out_channels=4001, activation=activation).run()
    expected = ACTIVATION_FUNCTIONS[activation.kind](layer.bias.double(), activation).float()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@given(
    row_count=st.sampled_from([0, 1, 5, 97, 300]),
    width=st.integers(2, 70),
    hidden_size=st.integers(1, 200),
    is_gated=st.booleans(),
    norm_position=st.sampled_from(list(NormPosition)),
    subtract_mean=st.booleans(),
    alpha=st.sampled_from([None, 0.5]),
    activations=st.sampled_from(["dynamic", "float"]),
    granularity=st.sampled_from(["token", "tensor"]),
)
def test_dense_matches_unfused_layers(
    compiled_engine,
    row_count,
    width,
    hidden_size,
    is_gated,
    norm_position,
    subtract_mean,
    alpha,
    activations,
    granularity,
):
    qconfig = wb.QConfig(alpha=alpha, activations=activations, activation_granularity=granularity)
    up, gate, down = (
        wb.quantize(
            nn.Linear(k, n), qconfig, calibration=[torch.randn(9, k)], engine=compiled_engine.name
        )
        for k, n in ((width, hidden_size), (width, hidden_size), (hidden_size, width))
    )
    x, residual, weight, bias = *torch.randn(2, row_count, width), *torch.randn(2, width)

    def apply_norm(values):
        if subtract_mean:
            return functional.layer_norm(values, [width], weight, bias, 1e-2)
        return functional.rms_norm(values, [width], weight, 1e-2) + bias

    layer_input = apply_norm(x) if norm_position == NormPosition.BEFORE else x
    expected = down(up(layer_input).relu() * (gate(layer_input) if is_gated else 1)) + residual
    expected = apply_norm(expected) if norm_position == NormPosition.AFTER else expected
    actual = Dense(
        x=x,
        out_channels=width,
        up=up.packed,
        gate=gate.packed if is_gated else None,
        down=down.packed,
        activation=Activation(slope=0.0),
        residual=residual,
        norm=Norm(weight, bias, 1e-2, subtract_mean),
        norm_position=norm_position,
    ).run()
    # A last-bit difference in the norm can change a quantized value by 1, so a few rows may differ.
    is_close = torch.isclose(actual, expected, 1e-3, 1e-3)
    assert (~is_close.all(1)).sum() <= row_count // 20


@given(
    batch_size=st.integers(1, 3),
    head_counts=st.sampled_from([(1, 1), (3, 3), (4, 2)]),
    query_count=st.integers(1, 60),
    key_count=st.sampled_from([1, 7, 16, 45, 300]),
    head_sizes=st.sampled_from([(32, 32), (5, 19), (80, 64)]),
    mask_kind=st.sampled_from([None, "causal", "padding", "bool", "float", "lowest"]),
)
def test_attention_matches_sdpa(
    batch_size, head_counts, query_count, key_count, head_sizes, mask_kind
):
    q = torch.randn(batch_size, head_counts[0], query_count, head_sizes[0])
    k = torch.randn(batch_size, head_counts[1], key_count, head_sizes[0])
    v = torch.randn(batch_size, key_count, head_counts[1], head_sizes[1]).transpose(1, 2)
    lengths = torch.randint(key_count + 1, (batch_size, 1, 1, 1))  # 0 masks every key
    masks = {
        "padding": torch.arange(key_count) < lengths,
        "bool": torch.rand(query_count, key_count) > 0.5,
        "float": torch.randn(1, head_counts[0], query_count, key_count),
        "lowest": (torch.arange(key_count) >= lengths) * torch.finfo().min,
    }
    mask, is_causal = masks.get(mask_kind), mask_kind == "causal"
    expected = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=0.7, enable_gqa=True
    )
    actual = Attention(q, k, v, mask, HeadLayout(*head_counts, *head_sizes), 0.7, is_causal).run()
    torch.testing.assert_close(actual, expected.transpose(1, 2).flatten(2), atol=1e-4, rtol=1e-4)


def test_attention_propagates_nan():
    q, k, v = torch.randn(3, 1, 1, 20, 8)
    k[..., 3, 0] = torch.nan
    call = Attention(q, k, v, None, HeadLayout(1, 1, 8, 8), scale=1.0, is_causal=False)
    assert call.run().isnan().all()


FLOAT_OPS = {
    "add": torch.add,
    "mul": torch.mul,
    "cat": lambda a, b: torch.cat([a, b], 1),
    "upsample": lambda a: functional.interpolate(a, scale_factor=2),
}


def assert_rounds_to_nearest(actual, expected, tolerance=0.001):
    """Assert that the QuantizedImage `actual` is within `0.5 + tolerance` scales of `expected`."""
    channel_scales = actual.qparams.scale / actual.multiplier[:, None, None]
    assert actual.values.shape == expected.shape
    assert ((actual.dequantize() - expected).abs() <= (0.5 + tolerance) * channel_scales).all()


def get_qparams_sources(*images):
    return tuple(QParamsSource(image.packed_qparams) for image in images)


@given(
    name=st.sampled_from(list(FLOAT_OPS)),
    shape=st.tuples(
        st.integers(1, 2), st.sampled_from([1, 3, 16, 70]), st.integers(1, 40), st.integers(1, 40)
    ),
    broadcast_flags=st.lists(st.booleans(), min_size=4, max_size=4),
    is_swapped=st.booleans(),
    channels_last=st.booleans(),
    is_smoothed=st.booleans(),
)
def test_elementwise_op_rounds_float_result(
    compiled_engine, name, shape, broadcast_flags, is_swapped, channels_last, is_smoothed
):
    memory_format = shapes.get_memory_format(channels_last)

    def quantize_operand(x):
        multiplier = torch.rand(x.shape[1]) + 0.5 if is_smoothed else None
        return quantize_image(
            x.contiguous(memory_format=memory_format), compiled_engine, multiplier
        )

    other_shape = [
        1 if is_broadcast and (name != "cat" or axis == 1) else size
        for axis, (is_broadcast, size) in enumerate(zip(broadcast_flags, shape, strict=True))
    ]
    inputs = [
        quantize_operand(torch.randn(shape)),
        quantize_operand(3 * torch.rand(other_shape) - 1),
    ]
    inputs = inputs[::-1] if is_swapped else inputs
    inputs = inputs[:1] if name == "upsample" else inputs
    expected = FLOAT_OPS[name](*(image.dequantize() for image in inputs))
    template = quantize_operand(expected)
    values = create_elementwise_call(name, inputs, template, channels_last).run()
    assert values.is_contiguous(memory_format=memory_format)
    # These kernels may compute in 16 bits.
    assert_rounds_to_nearest(template._replace(values=values), expected, tolerance=1 / 16)
    if name == "upsample":  # with equal qparams, the values are copied unchanged
        values = create_elementwise_call(name, inputs, inputs[0], channels_last).run()
        assert values.equal(FLOAT_OPS[name](inputs[0].values.float()).byte())


@given(
    channel_count=st.sampled_from([1, 5, 32, 100]),
    kernel_size=st.integers(1, 4),
    stride=st.integers(1, 3),
    has_padding=st.booleans(),
)
def test_pool_matches_float_pooling(
    compiled_engine, channel_count, kernel_size, stride, has_padding
):
    image = quantize_image(torch.randn(2, channel_count, 9, 12), compiled_engine)
    x, padding = image.dequantize(), has_padding * (kernel_size // 2)
    axis, qparams = WindowAxis(kernel_size, stride, 1, padding, padding), get_qparams_sources(image)
    maxima = Pool(image.values, Window(axis, axis), is_average=False, qparams=qparams * 2).run()
    expected_maxima = functional.max_pool2d(x, kernel_size, stride, padding)
    assert image._replace(values=maxima).dequantize().equal(expected_maxima)
    means = Pool(image.values, Window(axis, axis), is_average=True, qparams=qparams).run()
    torch.testing.assert_close(means, functional.avg_pool2d(x, kernel_size, stride, padding))
    global_means = Pool(image.values, None, is_average=True, qparams=qparams).run()
    torch.testing.assert_close(global_means, x.mean((2, 3), keepdim=True))


@given(
    channels=st.sampled_from([(3, 20, 1), (32, 70, 1), (12, 6, 3), (40, 40, 40)]),
    kernel_size=st.sampled_from([1, 3]),
    activation=st.sampled_from([IDENTITY, *ACTIVATIONS]),
    overrides=st.sampled_from(
        [{}, {"alpha": 0.5}, {"weight_symmetric": False}, {"activations": "dynamic"}]
    ),
    residual_kind=st.sampled_from([None, "float", "quantized"]),
    input_kind=st.sampled_from(["float", "quantized", "requantized"]),
)
def test_fused_conv_matches_unfused_layers(
    compiled_engine, channels, kernel_size, activation, overrides, residual_kind, input_kind
):
    in_channels, out_channels, groups = channels
    x, qconfig = torch.randn(2, in_channels, 15, 17), wb.QConfig.preset("static", **overrides)
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size, padding=kernel_size // 2, groups=groups
    )
    q = wb.quantize(layer, qconfig, calibration=[x], engine=compiled_engine.name)
    conv_input, qparams = x, ()
    if input_kind != "float" and qconfig.activations == "static":
        multiplier = (
            q.get_params().input_multiplier
            if input_kind == "quantized"
            else torch.rand(in_channels) + 1
        )
        image = quantize_image(x, compiled_engine, multiplier)
        x, conv_input, qparams = image.dequantize(), image.values, get_qparams_sources(image)
    mean, variance = torch.randn(out_channels), torch.rand(out_channels) + 0.5
    batch_norm = BatchNorm(mean, variance, *torch.randn(2, out_channels), epsilon=0.1)
    expected, residual = functional.batch_norm(q(x), *batch_norm.tensors, eps=0.1), None
    if residual_kind:
        addend = quantize_image(torch.randn_like(expected), compiled_engine)
        expected, residual = expected + addend.dequantize(), addend.dequantize()
        if residual_kind == "quantized":
            residual, qparams = addend.values, qparams + get_qparams_sources(addend)
    expected = ACTIVATION_FUNCTIONS[activation.kind](expected, activation)
    conv = Conv(conv_input, q.packed, out_channels, q.window, channels_last=True)
    call = FusedConv(conv, ConvEpilogue(batch_norm, residual, activation), qparams=qparams)
    float_output = call.run()
    # Requantizing the input to the layer's qparams can round a few values differently.
    assert compute_sqnr_db(expected, float_output) > (45 if input_kind == "requantized" else 90)
    template = quantize_image(float_output, compiled_engine, torch.rand(out_channels) + 0.5)
    values = replace(call, qparams=qparams + get_qparams_sources(template)).run()
    assert_rounds_to_nearest(template._replace(values=values), float_output)
