"""On the real instructions, accumulators are exact and all engines are bit-identical."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.engines.packing import pack_params, read_header

int8_qconfigs = st.builds(
    wb.QConfig,
    activations=st.sampled_from(["dynamic", "static"]),
    activation_granularity=st.sampled_from(["token", "tensor"]),
    activation_symmetric=st.booleans(),
    activation_bits=st.sampled_from([8, 8, 7, 4]),
    alpha=st.sampled_from([None, 0.5]),
    weight_granularity=st.sampled_from(["channel", "tensor"]),
    weight_symmetric=st.booleans(),
    weight_bits=st.sampled_from([8, 8, 7, 6, 5]),
)


def compute_accumulators(engine, a, w):
    packed = pack_params(
        QuantizedLayerParams(quantized_weight=w, weight_scale=torch.ones(len(w), 1)),
        Scheme(),
        engine.id,
    )
    return engine.ops.integer_sums(a, packed, len(w)), read_header(packed).int16_accumulation_length


@given(
    m=st.integers(1, 40),
    n=st.integers(1, 150),
    k=st.integers(1, 700),
    bound=st.sampled_from([128, 64, 32, 16]),
)
def test_ragged_accumulators_match_int64(engine, m, n, k, bound):
    a = torch.randint(256, (m, k), dtype=torch.uint8)
    w = torch.randint(-bound, bound, (n, k), dtype=torch.int8)
    a[0], w[0], w[-1] = 255, bound - 1, -bound
    assert compute_accumulators(engine, a, w)[0].equal(a.long() @ w.long().T)


@pytest.mark.slow
@pytest.mark.parametrize("k", [64, 32768, 32769, 140_000])
@pytest.mark.parametrize(
    ("weight", "expected_length"),
    [(-128, 0), (127, 0), (65, 0), (-64, 2), (33, 2), (32, 4), (-17, 4), (16, 8), (-16, 8)],
)
def test_extreme_accumulators_are_exact_at_each_int16_accumulation_limit(
    engine, k, weight, expected_length
):
    a = torch.full((5, k), 255, dtype=torch.uint8)
    result, accumulation_length = compute_accumulators(
        engine, a, torch.full((17, k), weight, dtype=torch.int8)
    )
    assert (result == 255 * weight * k).all()
    assert accumulation_length == expected_length


def test_int16_accumulation_bound_covers_every_column_pair(engine):
    a = torch.full((1, 32), 255, dtype=torch.uint8)
    for first_index, second_index in torch.combinations(torch.arange(32)).tolist():
        w = torch.zeros(9, 32, dtype=torch.int8)
        w[8, first_index], w[8, second_index] = 127, 2
        assert compute_accumulators(engine, a, w)[0][0, 8] == 255 * 129


def assert_matches_reference(layer, x, qconfig, engine):
    quantized, reference = (
        wb.quantize(layer, qconfig, calibration=[x * 0.8], engine=name)
        for name in (engine.name, "reference")
    )
    assert quantized(x).equal(reference(x))


@given(m=st.integers(1, 220), n=st.integers(1, 200), k=st.integers(1, 600), qconfig=int8_qconfigs)
def test_linear_matches_reference_bitwise(compiled_engine, m, n, k, qconfig):
    assert_matches_reference(
        nn.Linear(k, n), torch.randn(m, k) * torch.rand(k) * 9 + 1, qconfig, compiled_engine
    )


def test_accumulators_beyond_int32_match_reference_bitwise(compiled_engine):
    layer = nn.Linear(70_000, 3)
    nn.init.uniform_(layer.weight, 0.5, 1)
    assert_matches_reference(
        layer, torch.rand(2, 70_000) + 9, wb.QConfig(weight_symmetric=False), compiled_engine
    )


def create_pair_strategy(min_value, max_value):
    return st.tuples(st.integers(min_value, max_value), st.integers(min_value, max_value))


@given(
    channels=st.sampled_from(
        [(3, 20, 1), (32, 300, 1), (12, 6, 3), (70, 70, 70), (5, 10, 5), (1, 1, 1)]
    ),
    kernel_size=st.one_of(st.just((1, 1)), create_pair_strategy(1, 4)),
    stride=st.one_of(st.just((1, 1)), create_pair_strategy(1, 3)),
    padding=st.one_of(st.just((0, 0)), create_pair_strategy(0, 3)),
    dilation=create_pair_strategy(1, 2),
    size=create_pair_strategy(7, 20),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    qconfig=int8_qconfigs,
)
def test_conv_matches_reference_bitwise(
    compiled_engine, channels, kernel_size, stride, padding, dilation, size, memory_format, qconfig
):
    in_channels, out_channels, groups = channels
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
    x = torch.randn(3, in_channels, *size) * torch.rand(3, in_channels, 1, 1) + 0.2
    assert_matches_reference(
        layer, x.contiguous(memory_format=memory_format), qconfig, compiled_engine
    )


@given(
    m=st.integers(1, 20),
    n=st.integers(1, 150),
    k=st.integers(1, 400),
    preset=st.sampled_from(["weight-only", "int4"]),
)
def test_weight_only_is_bit_identical_across_compiled_engines(compiled_engine, m, n, k, preset):
    layer, x = nn.Linear(k, n), torch.randn(m, k)
    quantized, portable, reference = (
        wb.quantize(layer, preset, engine=name)
        for name in (compiled_engine.name, "portable", "reference")
    )
    assert quantized(x).equal(portable(x))
    assert quantized(x[:1]).equal(quantized(x)[:1])
    torch.testing.assert_close(quantized(x), reference(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("row_count", [1, 16, 100, 1000])
def test_output_is_bit_identical_across_thread_counts(compiled_engine, set_thread_count, row_count):
    cases = [
        (nn.Linear(520, 1100), torch.randn(row_count, 520)),
        (nn.Conv2d(48, 200, 3, padding=1), torch.randn(1, 48, row_count, 5)),
    ]
    for layer, x in cases:
        quantized, results = wb.quantize(layer, engine=compiled_engine.name), []
        for thread_count in (1, 2, 3, 7):
            set_thread_count(thread_count)
            results.append(quantized(x))
        assert all(result.equal(results[0]) for result in results)


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("preset", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(37, 5), (3, 37)), (nn.Conv1d(2, 3, 3), (3, 2, 37))]
)
def test_non_finite_input_affects_only_its_row(engine, layer, shape, preset, non_finite_value):
    x = torch.randn(shape)
    quantized = wb.quantize(layer, preset, calibration=[x], engine=engine.name)
    finite_output, x[1, ..., 35] = quantized(x), non_finite_value
    assert quantized(x)[1].isnan().all()
    assert quantized(x)[::2].equal(finite_output[::2])
