"""The functions of torch-int's compiled extension. Despite the name, they run on any device."""

import torch
from torch import Tensor
from torch.nn import functional

from workbench.engines.batched_gemm import compute_batched_gemm, to_int8
from workbench.engines.registry import choose_engine

Scalar = float | Tensor


def to_int32(values: Tensor) -> Tensor:
    """Round half to even and saturate, in float64: float32 cannot represent 2**31 - 1."""
    return values.double().round_().clamp_(-(2**31), 2**31 - 1).int()


def bmm_s8t_s8n_s32t(A: Tensor, B: Tensor) -> Tensor:
    """Compute `A @ B.mT` exactly.

    Args:
        A: int8 [batch, m, k].
        B: int8 [batch, n, k].

    Returns:
        int32 [batch, m, n].
    """
    return compute_batched_gemm(A, B, choose_engine("auto", A.device))


def bmm_s8t_s8n_f32t(A: Tensor, B: Tensor, alpha: Scalar) -> Tensor:
    """Compute `alpha * (A @ B.mT)`.

    Args:
        A: int8 [batch, m, k].
        B: int8 [batch, n, k].
        alpha: The scale of the accumulators.

    Returns:
        float32 [batch, m, n].
    """
    return bmm_s8t_s8n_s32t(A, B).float().mul_(alpha)


def bmm_s8t_s8n_s8t(A: Tensor, B: Tensor, alpha: Scalar) -> Tensor:
    """Compute `alpha * (A @ B.mT)`, rounded and saturated to int8.

    Args:
        A: int8 [batch, m, k].
        B: int8 [batch, n, k].
        alpha: The scale of the accumulators.

    Returns:
        int8 [batch, m, n].
    """
    return to_int8(bmm_s8t_s8n_f32t(A, B, alpha))


def _compute_accumulators(
    input: Tensor, weight: Tensor, bias: Tensor, bias_dtype: torch.dtype
) -> Tensor:
    if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:] or bias.numel() != len(weight):
        raise ValueError(
            "The input, weight and bias must be [..., k], [n, k] and [n], not "
            f"{list(input.shape)}, {list(weight.shape)} and {list(bias.shape)}."
        )
    if bias.dtype != bias_dtype:
        raise TypeError(f"This function's bias must be {bias_dtype}, not {bias.dtype}.")
    rows = input.reshape(1, input.shape[:-1].numel(), weight.shape[1])
    return bmm_s8t_s8n_s32t(rows, weight[None]).view(*input.shape[:-1], len(weight))


def _apply_epilogue(accumulators: Tensor, bias: Tensor, alpha: Scalar, beta: Scalar) -> Tensor:
    """With `alpha`, torch.add is one fused multiply-add, like CUTLASS's epilogue."""
    return torch.add(bias.flatten().float() * beta, accumulators.float(), alpha=float(alpha))


def linear_a8_w8_b32_o32(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `input @ weight.T + bias` in int32.

    Args:
        input: int8 [..., k].
        weight: int8 [n, k].
        bias: int32 [n] or [1, n].

    Returns:
        int32 [..., n].
    """
    return _compute_accumulators(input, weight, bias, torch.int32).add_(bias.flatten())


def linear_a8_w8_b32_o32_with_scaling(
    input: Tensor, weight: Tensor, bias: Tensor, alpha: Scalar, beta: Scalar
) -> Tensor:
    """Compute `alpha * (input @ weight.T) + beta * bias`, rounded and saturated to int32.

    Args:
        input: int8 [..., k].
        weight: int8 [n, k].
        bias: int32 [n] or [1, n].
        alpha: The scale of the accumulators.
        beta: The scale of `bias`.

    Returns:
        int32 [..., n].
    """
    return to_int32(
        _apply_epilogue(_compute_accumulators(input, weight, bias, torch.int32), bias, alpha, beta)
    )


def linear_a8_w8_bfp32_ofp32(
    input: Tensor, weight: Tensor, bias: Tensor, alpha: Scalar, beta: Scalar
) -> Tensor:
    """Compute `alpha * (input @ weight.T) + beta * bias`.

    Args:
        input: int8 [..., k].
        weight: int8 [n, k].
        bias: float32 [n] or [1, n].
        alpha: The scale of the accumulators.
        beta: The scale of `bias`.

    Returns:
        float32 [..., n].
    """
    return _apply_epilogue(
        _compute_accumulators(input, weight, bias, torch.float32), bias, alpha, beta
    )


def linear_a8_w8_b8_o8(
    input: Tensor, weight: Tensor, bias: Tensor, alpha: Scalar, beta: Scalar
) -> Tensor:
    """Compute `alpha * (input @ weight.T) + beta * bias`, rounded and saturated to int8.

    Args:
        input: int8 [..., k].
        weight: int8 [n, k].
        bias: int8 [n] or [1, n].
        alpha: The scale of the accumulators.
        beta: The scale of `bias`.

    Returns:
        int8 [..., n].
    """
    return to_int8(
        _apply_epilogue(_compute_accumulators(input, weight, bias, torch.int8), bias, alpha, beta)
    )


def linear_relu_a8_w8_b8_o8(
    input: Tensor, weight: Tensor, bias: Tensor, alpha: Scalar, beta: Scalar
) -> Tensor:
    """Compute `linear_a8_w8_b8_o8`, followed by ReLU.

    Args:
        input: int8 [..., k].
        weight: int8 [n, k].
        bias: int8 [n] or [1, n].
        alpha: The scale of the accumulators.
        beta: The scale of `bias`.

    Returns:
        int8 [..., n].
    """
    return linear_a8_w8_b8_o8(input, weight, bias, alpha, beta).clamp_(min=0)


def dq_add_layernorm(
    input: Tensor, input_scale: Scalar, residual: Tensor, gamma: Tensor, beta: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Dequantize `input`, add it to `residual`, and apply a layer norm.

    Args:
        input: int32 accumulators, [..., dim].
        input_scale: The scale of `input`.
        residual: A float tensor with the shape of `input`.
        gamma: The norm's weight.
        beta: The norm's bias.
        eps: The value added to the variance.

    Returns:
        The new residual and its float layer norm.
    """
    # In float32 at least, since an accumulator may be far beyond the range of float16.
    new_residual = torch.add(residual.float(), input, alpha=float(input_scale)).to(residual.dtype)
    normalized = functional.layer_norm(
        new_residual.to(gamma.dtype), new_residual.shape[-1:], gamma, beta, eps
    )
    return new_residual, normalized


def dq_add_layernorm_q(
    input: Tensor, input_scale: Scalar, residual: Tensor, gamma: Tensor, beta: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Compute `dq_add_layernorm`, and round the norm to int8.

    Args:
        input: int32 accumulators, [..., dim].
        input_scale: The scale of `input`.
        residual: A float tensor with the shape of `input`.
        gamma: The norm's weight, divided by the output scale.
        beta: The norm's bias, divided by the output scale.
        eps: The value added to the variance.

    Returns:
        The new residual and its int8 layer norm.
    """
    new_residual, normalized = dq_add_layernorm(input, input_scale, residual, gamma, beta, eps)
    return new_residual, to_int8(normalized)
