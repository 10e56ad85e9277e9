"""Batched int8 matrix multiplication."""

from torch import Tensor

from workbench.torch_int._CUDA import Scalar, bmm_s8t_s8n_s8t, bmm_s8t_s8n_s32t


def bmm_i8_o8(a: Tensor, b: Tensor, scale: Scalar) -> Tensor:
    """Compute `scale * (a @ b.mT)`, rounded and saturated to int8.

    Args:
        a: int8 [batch, m, k].
        b: int8 [batch, n, k].
        scale: The scale of the accumulators.

    Returns:
        int8 [batch, m, n].
    """
    return bmm_s8t_s8n_s8t(a, b, scale)


def bmm_i8_o32(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b.mT` exactly.

    Args:
        a: int8 [batch, m, k].
        b: int8 [batch, n, k].

    Returns:
        int32 [batch, m, n].
    """
    return bmm_s8t_s8n_s32t(a, b)
