"""Quantization to int8. Unlike torch-int's functions, these do not modify their arguments."""

import torch
from torch import Tensor

from workbench.engines.batched_gemm import to_int8

MIN_ACTIVATION_ABSMAX = 1e-8


def _quantize_symmetric(t: Tensor, absmax: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 tensor, and the scale in `t`'s dtype. An `absmax` of 0 gives zeros."""
    scale = absmax.detach() / 127
    return to_int8(t.detach().float() / scale.where(scale != 0, 1)), scale


def quantize_per_tensor_absmax(t: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize symmetrically with one scale.

    Args:
        t: A float tensor.

    Returns:
        The int8 tensor and its scalar scale.
    """
    return _quantize_symmetric(t, t.abs().max())


def quantize_weight_per_channel_absmax(w: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize a weight symmetrically with one scale per output channel.

    Args:
        w: A float weight, [n, k].

    Returns:
        The int8 weight and its scales, [n, 1].
    """
    return _quantize_symmetric(w, w.abs().amax(1, keepdim=True))


def dynamic_quantize_activation_per_tensor_absmax(t: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize an activation symmetrically with one nonzero scale.

    Args:
        t: A float tensor.

    Returns:
        The int8 tensor and its scalar scale.
    """
    return _quantize_symmetric(t, t.abs().max().clamp(min=MIN_ACTIVATION_ABSMAX))


def dynamic_quantize_activation_per_token_absmax(t: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize an activation symmetrically with one scale per token.

    Args:
        t: A float tensor, [..., channels].

    Returns:
        The int8 tensor and its scales, [..., 1].
    """
    return _quantize_symmetric(t, t.abs().amax(-1, keepdim=True).clamp(min=MIN_ACTIVATION_ABSMAX))


def dynamic_quantize_activation_per_tensor_zeropoint(t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize an activation asymmetrically, so that `t` is about `quantized * scale + offset`.

    Args:
        t: A float tensor.

    Returns:
        The int8 tensor, its scale, and a float offset that is an integer multiple of the scale.
    """
    min_value, max_value = t.detach().aminmax()
    absmax = ((max_value - min_value) / 2).clamp(min=MIN_ACTIVATION_ABSMAX)
    scale = absmax.float() / 127
    offset = (((max_value + min_value) / 2 / scale).round() * scale).to(t.dtype)
    return *_quantize_symmetric(t - offset, absmax), offset


def fake_quantize_activation_per_tensor_absmax(t: Tensor) -> Tensor:
    """Quantize and dequantize an activation with one scale.

    Args:
        t: A float tensor.

    Returns:
        A float tensor with the shape of `t`.
    """
    return torch.mul(*dynamic_quantize_activation_per_tensor_absmax(t))


def fake_quantize_activation_per_token_absmax(t: Tensor) -> Tensor:
    """Quantize and dequantize an activation with one scale per token.

    Args:
        t: A float tensor, [..., channels].

    Returns:
        A float tensor with the shape of `t`.
    """
    return torch.mul(*dynamic_quantize_activation_per_token_absmax(t))


def dequantize_activation_w_per_channel_a_per_token(
    q_act: Tensor, w_scales: Tensor, a_scales: Tensor
) -> Tensor:
    """Dequantize the accumulators of a GEMM whose input was quantized per token.

    Args:
        q_act: int32 accumulators, [..., n].
        w_scales: The weight scales, one per output channel.
        a_scales: The input scales, one per token.

    Returns:
        The output, in the dtype of `a_scales`.
    """
    row_scales = a_scales.reshape(*q_act.shape[:-1], 1)
    return (q_act.float() * w_scales.flatten() * row_scales).to(a_scales.dtype)


def dequantize_activation_w_per_channel_a_per_tensor(
    q_act: Tensor, w_scales: Tensor, a_scales: Tensor
) -> Tensor:
    """Dequantize the accumulators of a GEMM whose input was quantized per tensor.

    Args:
        q_act: int32 accumulators, [..., n].
        w_scales: The weight scales, one per output channel.
        a_scales: The scalar input scale.

    Returns:
        The output, in the dtype of `a_scales`.
    """
    return (q_act.float() * w_scales.flatten() * a_scales).to(a_scales.dtype)
