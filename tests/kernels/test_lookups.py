"""The embedding and embedding_bag operators, against `reference`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.layers import (
    assert_same_bits,
    create_random_params,
    needs_kernels,
    pack_for_all_engines,
    weight_only_schemes,
)
from workbench.engines import reference
from workbench.engines.layer_params import Scheme

pytestmark, cpu_ops = needs_kernels, torch.ops.workbench
# 8-bit rows with one scale use a separate loop.
schemes = weight_only_schemes | st.builds(
    Scheme, weight_symmetric=st.booleans(), input_mode=st.just("float")
)


def create_packed_tables(scheme, row_count, width):
    return pack_for_all_engines(create_random_params(scheme, row_count, width), scheme, "rows")


@given(
    scheme=schemes,
    row_count=st.integers(1, 9),
    width=st.integers(1, 150),
    index_count=st.integers(0, 40),
)
def test_embedding_matches_reference_bitwise(scheme, row_count, width, index_count):
    packed_tables, indices = (
        create_packed_tables(scheme, row_count, width),
        torch.randint(row_count, (index_count,)),
    )
    for packed in packed_tables:
        expected = reference.embedding(indices, packed_tables[0], width)
        assert_same_bits(cpu_ops.embedding(indices, packed, width), expected)


@given(
    scheme=schemes,
    width=st.integers(1, 150),
    bag_sizes=st.lists(st.sampled_from([0, 0, 1, 2, 17, 900]), max_size=8),
    mode=st.sampled_from([*reference.POOLING_MODES, "weighted"]),
    padding_index=st.sampled_from([-1, 0, 4]),
    thread_count=st.integers(1, 3),
)
def test_embedding_bag_matches_reference_on_all_engines(
    set_thread_count, scheme, width, bag_sizes, mode, padding_index, thread_count
):
    packed_tables, indices = (
        create_packed_tables(scheme, 5, width),
        torch.randint(5, (sum(bag_sizes),)),
    )
    offsets = torch.tensor([0, *bag_sizes]).cumsum(0)[:-1]
    sample_weights = torch.randn(len(indices)) if mode == "weighted" else None
    arguments = width, reference.POOLING_MODES.index(mode.replace("weighted", "sum")), padding_index
    set_thread_count(thread_count)
    first_output, *other_outputs = (
        cpu_ops.embedding_bag(indices, offsets, sample_weights, packed, *arguments)
        for packed in packed_tables
    )
    for output in other_outputs:
        assert_same_bits(output, first_output)
    # torch sums in a different order.
    expected = reference.embedding_bag(
        indices, offsets, sample_weights, packed_tables[0], *arguments
    )
    torch.testing.assert_close(first_output, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("index", [-1, 5, 2**31, 2**63 - 1, -(2**63)])
def test_out_of_range_index_is_rejected(index):
    indices = torch.tensor([0] * 37 + [index])
    for packed in create_packed_tables(Scheme(input_mode="float"), 5, 3):
        with pytest.raises((IndexError, RuntimeError), match=f"Index {index} is out of range"):
            cpu_ops.embedding_bag(indices, torch.tensor([0]), None, packed, 3, 0, -1)
