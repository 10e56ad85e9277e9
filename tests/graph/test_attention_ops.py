"""The cached_attention and self_attention operators, compared with unfused torch operations."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.kernels.layers import create_random_params, int8_schemes, pack_for_all_engines
from workbench.graph.ops.attention import HeadLayout, SelfAttention
from workbench.graph.ops.kv_cache import CachedAttention, RopeTables
from workbench.graph.ops.linear import Linear


def apply_rope(x, cosines, sines):
    rotary_part, passthrough_part = x[..., : cosines.shape[2]], x[..., cosines.shape[2] :]
    first_half, second_half = rotary_part.tensor_split(2, -1)
    return torch.cat(
        [
            rotary_part * cosines[:, None]
            + torch.cat([-second_half, first_half], -1) * sines[:, None],
            passthrough_part,
        ],
        -1,
    )


@given(
    batch_size=st.integers(1, 3),
    head_counts=st.sampled_from([(1, 1), (3, 3), (6, 2), (9, 1)]),
    head_sizes=st.sampled_from([(16, 16), (6, 32), (80, 48)]),
    step_lengths=st.lists(st.sampled_from([1, 1, 2, 15, 16, 37]), min_size=1, max_size=5),
    rotary_width=st.sampled_from([0, 2, 100]),
    has_shared_tables=st.booleans(),
    thread_count=st.integers(1, 3),
)
def test_cached_attention_matches_sdpa_across_incremental_steps(
    set_thread_count,
    batch_size,
    head_counts,
    head_sizes,
    step_lengths,
    rotary_width,
    has_shared_tables,
    thread_count,
):
    length, key_row_count = sum(step_lengths), head_counts[1] * head_sizes[0]
    q, k = (torch.randn(batch_size, count, length, head_sizes[0]) for count in head_counts)
    v = torch.randn(batch_size, head_counts[1], length, head_sizes[1])
    rope_tables = torch.randn(
        2, 1 if has_shared_tables else batch_size, length, min(rotary_width, head_sizes[0])
    )
    boolean_mask = (torch.rand(batch_size, 1, length, length) > 0.2).tril() | torch.eye(
        length, dtype=torch.bool
    )
    expected = functional.scaled_dot_product_attention(
        apply_rope(q, *rope_tables),
        apply_rope(k, *rope_tables),
        v,
        boolean_mask,
        scale=0.2,
        enable_gqa=True,
    )
    # The capacity is minimal, and the NaN in unwritten positions must not affect the result.
    kv_cache = torch.full(
        (key_row_count + head_counts[1] * head_sizes[1], batch_size, length + -length % 16),
        torch.nan,
    )
    set_thread_count(thread_count)
    end = 0
    for step_length in step_lengths:
        new_positions, end = slice(end, end + step_length), end + step_length
        actual = CachedAttention(
            *(operand[:, :, new_positions] for operand in (q, k, v)),
            rope=RopeTables(*rope_tables[:, :, new_positions]) if rotary_width else RopeTables(),
            kv_cache=kv_cache,
            attention_mask=torch.ones(batch_size, end),
            cache_offsets=[0, key_row_count],
            mask=boolean_mask[:, :, new_positions, :end],
            layout=HeadLayout(*head_counts, *head_sizes),
            scale=0.2,
        ).run()
        expected_step = expected[:, :, new_positions].transpose(1, 2).flatten(2)
        torch.testing.assert_close(actual, expected_step, atol=1e-4, rtol=1e-4)


@given(
    scheme=int8_schemes,
    batch_size=st.sampled_from([0, 1, 2, 6]),
    length=st.sampled_from([1, 5, 17, 50]),
    head_counts=st.sampled_from([(1, 1), (3, 3), (4, 2)]),
    head_size=st.sampled_from([3, 16, 20]),
    mask_kind=st.sampled_from([None, "causal", "padding"]),
    thread_count=st.integers(1, 3),
)
def test_self_attention_matches_projections_then_sdpa(
    set_thread_count, scheme, batch_size, length, head_counts, head_size, mask_kind, thread_count
):
    x, widths = (
        torch.randn(batch_size, length, 9),
        [count * head_size for count in (*head_counts, head_counts[1])],
    )
    boolean_mask = torch.arange(length) <= torch.randint(length, (batch_size, 1, 1, 1))
    boolean_mask, is_causal = (
        boolean_mask if mask_kind == "padding" else None,
        mask_kind == "causal",
    )
    layout = HeadLayout(*head_counts, head_size, head_size, 0, widths[0], widths[0] + widths[1])
    packed_by_layer = [
        pack_for_all_engines(create_random_params(scheme, width, 9, 9), scheme) for width in widths
    ]
    q, k, v = (
        Linear(x, packed[0], width).run().unflatten(2, (-1, head_size)).transpose(1, 2)
        for packed, width in zip(packed_by_layer, widths, strict=True)
    )
    expected = functional.scaled_dot_product_attention(
        q, k, v, boolean_mask, is_causal=is_causal, scale=0.02, enable_gqa=True
    )
    set_thread_count(thread_count)
    for layers in zip(*packed_by_layer, strict=True):
        actual = SelfAttention(
            x, layers, norm=None, mask=boolean_mask, layout=layout, scale=0.02, is_causal=is_causal
        ).run()
        torch.testing.assert_close(
            actual, expected.transpose(1, 2).flatten(2), atol=1e-3, rtol=1e-3
        )
