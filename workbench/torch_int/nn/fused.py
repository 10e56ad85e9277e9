"""Layer norms with int8 output. Their weight and bias are already divided by the output scale."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.engines.batched_gemm import to_int8
from workbench.torch_int._CUDA import Scalar, dq_add_layernorm_q


class _LayerNormBase(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, dim: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.input_scale, self.eps = 1.0, eps
        self.register_buffer("weight", torch.ones(dim, dtype=torch.float32))
        self.register_buffer("bias", torch.zeros(dim, dtype=torch.float32))


class LayerNormQ(_LayerNormBase):
    """A layer norm whose output is rounded and saturated to int8.

    Args:
        dim: The size of the last axis.
        eps: The value added to the variance.
    """

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        return to_int8(functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps))

    @classmethod
    def from_float(cls, module: nn.LayerNorm, output_scale: Scalar) -> Self:
        """Fold `output_scale` into a copy of a float layer norm.

        Args:
            module: The float layer norm.
            output_scale: The scale of the output.

        Returns:
            The layer norm with int8 output.
        """
        norm = cls(module.normalized_shape[0], module.eps)
        norm.weight = module.weight.detach() / output_scale
        norm.bias = module.bias.detach() / output_scale
        return norm


class DQ_Add_LayerNorm_Q(_LayerNormBase):
    """Applies `dq_add_layernorm_q`, with the scale in the attribute `input_scale`.

    Args:
        dim: The size of the last axis.
        eps: The value added to the variance.
    """

    def forward(self, residual_input_fp: Tensor, input_int32: Tensor) -> tuple[Tensor, Tensor]:
        return dq_add_layernorm_q(
            input_int32, self.input_scale, residual_input_fp, self.weight, self.bias, self.eps
        )
