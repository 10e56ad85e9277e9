"""`a @ b.mT`, for int8 [batch, m, k] and [batch, n, k]."""

from typing import Self

import torch
from torch import Tensor, nn

from workbench.torch_int._CUDA import Scalar, bmm_s8t_s8n_f32t, bmm_s8t_s8n_s8t, bmm_s8t_s8n_s32t


class _ScaledBMM(nn.Module):
    a: Tensor

    def __init__(self, alpha: Scalar) -> None:
        super().__init__()
        self.register_buffer("a", torch.as_tensor(alpha, dtype=torch.float32).detach().clone())


class BMM_S8T_S8N_S8T(_ScaledBMM):
    """Computes `alpha * (a @ b.mT)`, rounded and saturated to int8.

    Args:
        alpha: The scale of the accumulators.
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return bmm_s8t_s8n_s8t(a, b, self.a)

    @classmethod
    def from_scale(cls, a_scale: Scalar, b_scale: Scalar, output_scale: Scalar) -> Self:
        """Create the module from the scales of its operands and output.

        Args:
            a_scale: The scale of `a`.
            b_scale: The scale of `b`.
            output_scale: The scale of the output.

        Returns:
            A module whose `alpha` is `a_scale * b_scale / output_scale`.
        """
        return cls(a_scale * b_scale / output_scale)


class BMM_S8T_S8N_F32T(_ScaledBMM):
    """Computes `alpha * (a @ b.mT)` in float32.

    Args:
        alpha: The scale of the accumulators.
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return bmm_s8t_s8n_f32t(a, b, self.a)

    @classmethod
    def from_scale(cls, a_scale: Scalar, b_scale: Scalar) -> Self:
        """Create the module from the scales of its operands.

        Args:
            a_scale: The scale of `a`.
            b_scale: The scale of `b`.

        Returns:
            A module whose `alpha` is `a_scale * b_scale`.
        """
        return cls(a_scale * b_scale)


class BMM_S8T_S8N_S32T(nn.Module):
    """Computes `a @ b.mT` exactly, in int32."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return bmm_s8t_s8n_s32t(a, b)
