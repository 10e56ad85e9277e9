"""Batched GEMM of two unpacked int8 operands equals the int64 result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from workbench.engines.batched_gemm import MAX_K, compute_batched_gemm

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "heads": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "strided": lambda x: x.repeat_interleave(2, 1).repeat_interleave(2, 2)[:, ::2, ::2],
    "broadcast": lambda x: x[:1].expand_as(x),
}


def create_int8_tensor(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def assert_matches_int64(a, b, engine):
    accumulators = compute_batched_gemm(a, b, engine)
    assert accumulators.dtype == torch.int32
    assert accumulators.long().equal(a.long() @ b.long().mT)


@given(
    batch_size=st.integers(0, 5),
    m=st.sampled_from([0, 1, 2, 3, 7, 33, 70]),
    n=st.integers(0, 150),
    k=st.integers(0, 150),
    layouts=st.tuples(*[st.sampled_from(sorted(LAYOUTS))] * 2),
)
def test_gemm_is_exact_for_any_shape_and_layout(engine, batch_size, m, n, k, layouts):
    a, b = (
        LAYOUTS[layouts[0]](create_int8_tensor(batch_size, m, k)),
        LAYOUTS[layouts[1]](create_int8_tensor(batch_size, n, k)),
    )
    assert_matches_int64(a, b, engine)


@pytest.mark.parametrize("m", [2, 4])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_gemm_is_exact_at_max_k_with_extreme_values(engine, m, layout):
    a, b = create_int8_tensor(1, m, MAX_K), create_int8_tensor(1, 3, MAX_K)
    a[0, 0], a[0, 1], b[0, 0], b[0, 1] = -128, 127, -128, 127
    assert_matches_int64(a, LAYOUTS[layout](b), engine)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(
    ("batch_size", "m", "n"), [(1, 1, 4100), (1, 900, 20), (2, 9, 300), (12, 1, 700)]
)
def test_gemm_is_exact_at_any_thread_count(
    engine, set_thread_count, thread_count, batch_size, m, n
):
    set_thread_count(thread_count)
    assert_matches_int64(
        create_int8_tensor(batch_size, m, 130), create_int8_tensor(batch_size, n, 130), engine
    )


def test_invalid_operands_raise_descriptive_errors(engine):
    with pytest.raises(TypeError, match=r"must be int8, not torch\.float32"):
        compute_batched_gemm(torch.ones(1, 2, 3), create_int8_tensor(1, 2, 3), engine)
    with pytest.raises(ValueError, match=r"not \[1, 2, 3\] and \[1, 2, 4\]"):
        compute_batched_gemm(create_int8_tensor(1, 2, 3), create_int8_tensor(1, 2, 4), engine)
    with pytest.raises(ValueError, match="could overflow int32"):
        compute_batched_gemm(
            create_int8_tensor(1, 1, MAX_K + 1), create_int8_tensor(1, 1, MAX_K + 1), engine
        )
