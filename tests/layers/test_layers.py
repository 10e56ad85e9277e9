"""Each int8 layer against torch's float layer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils import _pytree as pytree

import workbench as wb
from tests.support import compute_sqnr_db, get_int8_layers, record_op_names
from workbench.layers.attention import MultiheadAttention
from workbench.layers.recurrent import Recurrent

presets = st.sampled_from(["dynamic", "static", "smoothquant", "weight-only"])


def assert_outputs_close(expected, actual, min_sqnr_db=30):
    for expected_leaf, actual_leaf in zip(
        pytree.tree_leaves(expected), pytree.tree_leaves(actual), strict=True
    ):
        if expected_leaf is None or not expected_leaf.is_floating_point():
            assert (
                actual_leaf is None if expected_leaf is None else expected_leaf.equal(actual_leaf)
            )
        else:
            assert compute_sqnr_db(expected_leaf, actual_leaf) > min_sqnr_db


@given(
    layer_type=st.sampled_from([nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d]),
    channels=st.sampled_from([(4, 6, 1), (4, 6, 2), (6, 6, 6)]),
    kernel_size=st.integers(2, 4),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    has_bias=st.booleans(),
    batch_shape=st.sampled_from([(), (2,)]),
    preset=presets,
)
def test_conv_matches_float_layer(
    engine,
    layer_type,
    channels,
    kernel_size,
    stride,
    padding,
    dilation,
    has_bias,
    batch_shape,
    preset,
):
    in_channels, out_channels, groups = channels
    options = {"output_padding": stride - 1} if "Transpose" in layer_type.__name__ else {}
    layer = layer_type(
        in_channels,
        out_channels,
        kernel_size,
        stride,
        padding,
        groups=groups,
        bias=has_bias,
        dilation=dilation,
        **options,
    )
    x = torch.randn(*batch_shape, in_channels, *(11, 9)[: len(layer.stride)])
    quantized = wb.quantize(layer, preset, calibration=[x], engine=engine.name)
    assert_outputs_close(layer(x), quantized(x))
    assert_outputs_close(layer.weight, quantized.dequantize_weight())
    assert quantized(x).is_contiguous()


@pytest.mark.parametrize("layer_type", [nn.Conv2d, nn.ConvTranspose2d])
def test_conv_preserves_memory_format_and_accepts_empty_batch(engine, layer_type):
    layer, x = layer_type(4, 6, (3, 2), padding=(1, 0)), torch.randn(2, 4, 7, 8)
    quantized, channels_last_input = (
        wb.quantize(layer, engine=engine.name),
        x.contiguous(memory_format=torch.channels_last),
    )
    assert quantized(channels_last_input).stride() == layer(channels_last_input).stride()
    assert quantized(channels_last_input).equal(quantized(x))
    assert quantized(x[:, :, ::2]).equal(quantized(x[:, :, ::2].contiguous()))
    assert quantized(x[:0]).shape == layer(x[:0]).shape


@given(
    size=st.tuples(st.integers(3, 40), st.integers(3, 20)),
    kernel_size=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    stride=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    padding=st.tuples(st.integers(0, 1), st.integers(0, 1)),
    dilation=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    groups=st.integers(1, 3),
    out_channels=st.integers(1, 20),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_conv_transpose_matches_reference_bitwise(
    compiled_engine,
    size,
    kernel_size,
    stride,
    padding,
    dilation,
    groups,
    out_channels,
    memory_format,
):
    output_padding = stride[0] - 1, 0
    conv_arguments = kernel_size, stride, padding, output_padding, groups, True, dilation
    layer = nn.ConvTranspose2d(2 * groups, out_channels * groups, *conv_arguments)
    x = torch.randn(2, 2 * groups, *size).contiguous(memory_format=memory_format)
    expected, actual = (
        wb.quantize(layer, engine=name)(x) for name in ("reference", compiled_engine.name)
    )
    assert actual.equal(expected)
    assert_outputs_close(layer(x), actual)


def test_conv_transpose_applies_and_validates_output_size():
    layer, x = nn.ConvTranspose2d(3, 4, 3, stride=2, padding=1), torch.randn(1, 3, 6, 6)
    quantized = wb.quantize(layer)
    assert_outputs_close(layer(x, output_size=(12, 11)), quantized(x, output_size=(12, 11)))
    with pytest.raises(ValueError, match="from 11 to 12"):
        quantized(x, output_size=(13, 11))


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (nn.Linear(8, 2), torch.ones(2, 7), "takes 8 features, but its input has 7"),
        (nn.Linear(8, 2), torch.ones(2, 8, dtype=torch.int64), "takes floats"),
        (nn.Conv2d(3, 2, 1), torch.ones(1, 4, 5, 5), "takes 3 channels"),
        (nn.Conv2d(3, 2, 1), torch.ones(3, 5), "takes 4 dimensions"),
        (nn.Embedding(5, 4), torch.tensor([5]), "Index 5 is out of range"),
        (nn.Embedding(5, 4), torch.tensor([-1]), "Index -1 is out of range"),
        (nn.Embedding(5, 4), torch.tensor([1.0]), "int64 indices"),
    ],
)
def test_invalid_input_raises_descriptive_error(engine, layer, x, message):
    with pytest.raises((ValueError, RuntimeError, TypeError, IndexError), match=message):
        wb.quantize(layer, engine=engine.name)(x)


@pytest.mark.parametrize(("preset", "min_sqnr_db"), [("dynamic", 40), ("auto", 42), ("int4", 19)])
def test_embedding_matches_float_layer(engine, preset, min_sqnr_db):
    layer, ids = nn.Embedding(50, 77, padding_idx=3), torch.randint(50, (4, 9), dtype=torch.int32)
    quantized = wb.quantize(layer, preset, engine=engine.name)
    assert_outputs_close(layer(ids), quantized(ids), min_sqnr_db)
    assert quantized(ids).equal(quantized.dequantize_weight()[ids])
    assert not quantized(torch.tensor(3)).any()
    assert quantized(ids[:0]).shape == (0, 9, 77)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_embedding_bag_matches_float_layer(engine, mode, include_last_offset):
    layer = nn.EmbeddingBag(
        9, 21, mode=mode, padding_idx=2, include_last_offset=include_last_offset
    )
    quantized, ids = wb.quantize(layer, engine=engine.name), torch.randint(9, (24,))
    ids[:3] = 2
    offsets, sample_weights = (
        torch.tensor([0, 3, 3, 10, 24]),
        torch.rand(24) if mode == "sum" else None,
    )
    assert_outputs_close(
        layer(ids, offsets, sample_weights), quantized(ids, offsets, sample_weights)
    )
    assert_outputs_close(layer(ids.view(4, 6)), quantized(ids.view(4, 6)))


def test_embedding_bag_rejects_out_of_range_offsets(compiled_engine):
    quantized = wb.quantize(nn.EmbeddingBag(9, 4), engine=compiled_engine.name)
    with pytest.raises((ValueError, RuntimeError), match="Offsets"):
        quantized(torch.arange(4), torch.tensor([0, 9]))


@given(
    cell_type=st.sampled_from(["lstm", "gru", "projected"]),
    layer_count=st.integers(1, 2),
    bidirectional=st.booleans(),
    batch_first=st.booleans(),
    has_bias=st.booleans(),
    input_format=st.sampled_from(["batch", "single", "packed"]),
    has_initial_state=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layer_matches_float_layer(
    engine,
    cell_type,
    layer_count,
    bidirectional,
    batch_first,
    has_bias,
    input_format,
    has_initial_state,
):
    options = {"proj_size": 6} if cell_type == "projected" else {}
    layer = (nn.GRU if cell_type == "gru" else nn.LSTM)(
        10,
        19,
        layer_count,
        bias=has_bias,
        batch_first=batch_first,
        bidirectional=bidirectional,
        **options,
    )
    x = torch.randn(4, 5, 10)
    if input_format == "packed":
        x = pack_padded_sequence(x, [2, 5, 1, 4], batch_first=True, enforce_sorted=False)
    x = x[0] if input_format == "single" else x
    state = layer(x)[1] if has_initial_state else None
    assert_outputs_close(layer(x, state), Recurrent(layer)(x, state), 100)
    assert_outputs_close(layer(x, state), wb.quantize(layer, engine=engine.name)(x, state))


@given(
    granularity=st.sampled_from(["token", "tensor"]),
    lengths=st.lists(st.integers(1, 60), min_size=2, max_size=9),
)
def test_lstm_is_bit_identical_across_thread_counts(
    compiled_engine, set_thread_count, granularity, lengths
):
    qconfig = wb.QConfig(activation_granularity=granularity)
    quantized = wb.quantize(
        nn.LSTM(8, 48, bidirectional=True), qconfig, engine=compiled_engine.name
    )
    x = pack_padded_sequence(torch.randn(60, len(lengths), 8), lengths, enforce_sorted=False)
    set_thread_count(1)
    single_thread_output = quantized(x)
    set_thread_count(3)
    torch.testing.assert_close(quantized(x), single_thread_output, atol=0, rtol=0)


def test_compiled_engine_runs_all_time_steps_in_one_op(compiled_engine):
    quantized, x = wb.quantize(nn.LSTM(8, 8), engine=compiled_engine.name), torch.randn(30, 2, 8)
    op_names = [
        name for name in record_op_names(lambda: quantized(x)) if name.startswith("workbench")
    ]
    assert op_names == ["workbench::linear", "workbench::recurrent"]


@given(
    batch_first=st.booleans(),
    is_batched=st.booleans(),
    has_narrow_keys=st.booleans(),
    has_extra_keys=st.booleans(),
    mask=st.sampled_from([None, "bool", "float", "per head"]),
    has_padding=st.booleans(),
    weights_mode=st.sampled_from([None, "mean", "per head"]),
)
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_multihead_attention_matches_float_layer(
    batch_first, is_batched, has_narrow_keys, has_extra_keys, mask, has_padding, weights_mode
):
    width, batch_shape = 12 if has_narrow_keys else 16, (3,) if is_batched else ()
    layer = nn.MultiheadAttention(
        16,
        4,
        kdim=width,
        vdim=width,
        add_bias_kv=has_extra_keys,
        add_zero_attn=has_extra_keys,
        batch_first=batch_first,
    ).eval()
    nn.init.normal_(layer.in_proj_bias)
    query, memory = torch.randn(*batch_shape, 5, 16), torch.randn(*batch_shape, 7, width)
    if is_batched and not batch_first:
        query, memory = query.transpose(0, 1), memory.transpose(0, 1)
    masks = {
        "bool": torch.ones(5, 7).triu(2).bool(),
        "float": torch.randn(5, 7),
        "per head": torch.randn(12 if is_batched else 4, 5, 7),
    }
    options = {
        "attn_mask": masks.get(mask),
        "key_padding_mask": torch.arange(7).expand(*batch_shape, 7) > 4 if has_padding else None,
        "need_weights": weights_mode is not None,
        "average_attn_weights": weights_mode == "mean",
    }
    expected, quantized = layer(query, memory, memory, **options), wb.quantize(layer)
    assert_outputs_close(expected, MultiheadAttention(layer)(query, memory, memory, **options), 100)
    assert_outputs_close(expected, quantized(query, memory, memory, **options))
    assert len(get_int8_layers(quantized)) == 4
