"""Batched GEMM of two unpacked int8 tensors."""

import torch
from torch import Tensor

from workbench.engines.interface import Engine

MAX_K = 2**17 - 1  # 128 * 128 * k fits int32


def to_int8(values: Tensor) -> Tensor:
    """Round `values` half to even, and saturate them to int8."""
    return values.round().clamp_(-128, 127).to(torch.int8)


def compute_batched_gemm(a: Tensor, b: Tensor, engine: Engine) -> Tensor:
    """Return the exact int32 `a @ b.mT`, for int8 [batch, m, k] and [batch, n, k], any strides."""
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        raise TypeError(f"Both operands must be int8, not {a.dtype} and {b.dtype}.")
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0] or a.shape[2] != b.shape[2]:
        raise ValueError(
            "The operands must be [batch, m, k] and [batch, n, k], "
            f"not {list(a.shape)} and {list(b.shape)}."
        )
    if a.shape[2] > MAX_K:
        raise ValueError(
            f"A sum of {a.shape[2]} int8 products could overflow int32. "
            f"Split it into parts of at most {MAX_K}."
        )
    return engine.batched_gemm(a, b)
