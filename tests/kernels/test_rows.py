"""Rows of a linear input share SIMD vectors and blocks, but must not affect each other."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.layers import (
    assert_same_bits,
    create_random_params,
    int8_schemes,
    needs_kernels,
    pack_for_all_engines,
    weight_only_schemes,
)
from workbench.engines import reference

pytestmark, cpu_ops = needs_kernels, torch.ops.workbench
FLOAT32_MAX = torch.finfo().max
special_value_lists = st.lists(
    st.sampled_from([torch.nan, torch.inf, -torch.inf, FLOAT32_MAX, -FLOAT32_MAX, 1e-44]),
    max_size=6,
)


@given(
    scheme=int8_schemes,
    row_count=st.integers(1, 300),
    width=st.one_of(st.integers(1, 40), st.sampled_from([255, 300, 4097])),
    is_smoothed=st.booleans(),
    special_values=special_value_lists,
    is_single_row=st.booleans(),
)
def test_special_float_values_match_reference_bitwise(
    scheme, row_count, width, is_smoothed, special_values, is_single_row
):
    x = torch.randn(row_count := min(row_count, 20_000 // width), width)
    x[1::7] = 0
    indices = torch.randint(width if is_single_row else row_count * width, (len(special_values),))
    x.view(-1)[-1 - indices] = torch.tensor(special_values)
    packed_layers = pack_for_all_engines(
        create_random_params(scheme, 5, width, width, is_smoothed), scheme
    )
    expected = reference.linear(x, packed_layers[0], 5)
    for packed in packed_layers:
        assert_same_bits(cpu_ops.linear(x, packed, 5), expected)


@given(
    scheme=weight_only_schemes,
    row_count=st.sampled_from([1, 2, 3, 4, 5, 9, 70]),
    out_channels=st.integers(1, 200),
    width=st.integers(1, 800),
    is_smoothed=st.booleans(),
    non_finite_value=st.sampled_from([torch.nan, torch.inf]),
)
def test_weight_only_rows_are_independent_for_any_group_size(
    scheme, row_count, out_channels, width, is_smoothed, non_finite_value
):
    x = torch.randn(row_count, width)
    packed_layers = pack_for_all_engines(
        create_random_params(scheme, out_channels, width, width, is_smoothed), scheme
    )
    finite_output = cpu_ops.linear(x, packed_layers[0], out_channels)
    torch.testing.assert_close(
        finite_output, reference.linear(x, packed_layers[0], out_channels), rtol=1e-4, atol=1e-3
    )
    corrupted_input = torch.cat([x[:1], x])
    corrupted_input[0, -1] = non_finite_value
    for packed in packed_layers:
        assert_same_bits(cpu_ops.linear(x, packed, out_channels), finite_output)
        result = cpu_ops.linear(corrupted_input, packed, out_channels)
        assert not result[0].isfinite().any()
        assert_same_bits(result[1:], finite_output)
