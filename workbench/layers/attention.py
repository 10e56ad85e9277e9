"""torch's MultiheadAttention, with its projections as linear layers that can be replaced."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.layers.composite import Composite, build_linear


def _to_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)


def zero_padded_positions(
    encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
) -> Tensor:
    """Reproduce the padding output of nn.TransformerEncoder's nested-tensor path, as a hook."""
    arguments = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    padding = arguments.get("src_key_padding_mask")
    if (
        padding is None
        or arguments.get("mask") is not None
        or encoder.layers[0].training
        or output.dim() != 3
        or output.requires_grad
        or torch.is_autocast_enabled()
        or not torch.backends.mha.get_fastpath_enabled()
    ):
        return output
    is_padding = padding != 0
    is_left_aligned = (is_padding[:, :-1] & ~is_padding[:, 1:]).sum() == 0
    zeros = output.new_zeros(output.shape[-1])
    fill_values = zeros if encoder.norm is None else encoder.norm(zeros)
    return torch.where((is_padding & is_left_aligned)[..., None], fill_values, output)


class MultiheadAttention(Composite):
    in_proj_weight = in_proj_bias = None

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__(source)
        separate_weights = source.q_proj_weight, source.k_proj_weight, source.v_proj_weight
        weights = (
            separate_weights if source.in_proj_weight is None else source.in_proj_weight.chunk(3)
        )
        biases = [None] * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(build_linear, weights, biases)
        self.out_proj = build_linear(source.out_proj.weight, source.out_proj.bias)
        self.bias_k, self.bias_v = source.bias_k, source.bias_v
        self.num_heads, self.batch_first = source.num_heads, source.batch_first
        self.dropout, self.add_zero_attn = source.dropout, source.add_zero_attn

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint: pass the causal attn_mask as well.")
        is_batched = query.dim() == 3
        q, k, v = map(
            self._to_batch_first, (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        mask = self._merge_masks(attn_mask, key_padding_mask, q.dtype)
        extra_rows: list[Any] = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        extra_rows += [(k.new_zeros(1, 1, k.shape[2]),) * 2] if self.add_zero_attn else []
        for key_value_rows in extra_rows:
            k, v = (
                torch.cat([tensor, row.expand(len(tensor), 1, -1)], 1)
                for tensor, row in zip((k, v), key_value_rows, strict=True)
            )
            mask = None if mask is None else functional.pad(mask, (0, 1))
        q, k, v = (
            tensor.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for tensor in (q, k, v)
        )

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[3])
            weights = (scores if mask is None else scores + mask).softmax(3)
            weights = functional.dropout(weights, dropout)
            context = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            context = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        context = context.transpose(1, 2).flatten(2)
        return self.out_proj(self._to_batch_first(context) if is_batched else context[0]), weights

    def _to_batch_first(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1)

    def _merge_masks(
        self, attention_mask: Tensor | None, padding_mask: Tensor | None, dtype: torch.dtype
    ) -> Tensor | None:
        if attention_mask is not None:
            attention_mask = _to_additive_mask(attention_mask, dtype)
            if attention_mask.dim() == 3:
                attention_mask = attention_mask.unflatten(0, (-1, self.num_heads))
        if padding_mask is None:
            return attention_mask
        padding_mask = _to_additive_mask(padding_mask, dtype).view(-1, 1, 1, padding_mask.shape[-1])
        return padding_mask if attention_mask is None else padding_mask + attention_mask
