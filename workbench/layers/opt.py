"""OPT's attention as SmoothQuant runs it: both batched GEMMs and the KV cache are int8.

This imports transformers, so import it only where it is used.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.opt.modeling_opt import OPTAttention

from workbench.core.torch_internals import get_child_slots
from workbench.engines.batched_gemm import compute_batched_gemm, to_int8
from workbench.layers.buffers import FixedDtypeModule
from workbench.layers.composite import copy_settings

PROBABILITY_QUANT_MAX = 127  # the quantized value of a probability of 1


class Int8AttentionBase(OPTAttention):
    """The forward pass. A subclass stores the scales and implements the projections and GEMMs."""

    def __init__(self) -> None:
        nn.Module.__init__(self)  # OPTAttention's would create float projections

    def project_qkv(self, hidden_states: Tensor) -> Sequence[Tensor]:
        """Return the queries, keys and values in int8."""
        raise NotImplementedError

    def compute_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_context(self, probabilities: Tensor, values: Tensor) -> Tensor:
        """Return the attention context, which is the input of `out_proj`."""
        raise NotImplementedError

    def forward(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,  # the cache's name in earlier releases of transformers
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        batch_size, token_count = hidden_states.shape[:2]
        queries, keys, values = (
            projection.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for projection in self.project_qkv(hidden_states)
        )
        cache = past_key_values if cache is None else cache
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        scores = self.compute_scores(queries.flatten(0, 1), keys.flatten(0, 1))
        scores = scores.unflatten(0, (batch_size, -1))
        probabilities = _apply_attention_mask(scores, attention_mask).softmax(-1)
        quantized_probabilities = (probabilities * PROBABILITY_QUANT_MAX).round_().to(torch.int8)
        context = self.compute_context(
            quantized_probabilities.flatten(0, 1), values.flatten(0, 1).mT
        )
        context = context.unflatten(0, (batch_size, -1)).transpose(1, 2)
        output = self.out_proj(context.reshape(batch_size, token_count, -1))
        if hidden_states.is_floating_point():
            output = output.type_as(hidden_states)
        return output, probabilities


def _apply_attention_mask(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Apply an eager or SDPA attention mask. SDPA passes None for a purely causal mask."""
    if mask is None:
        if scores.shape[2] == 1:
            return scores
        mask = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask.dtype == torch.bool:
        return scores.masked_fill_(~mask, torch.finfo(scores.dtype).min)
    return scores.add_(mask)


class Int8Attention(Int8AttentionBase, FixedDtypeModule):
    """Replaces a float OPTAttention whose projections are int8 layers with float outputs."""

    # The reciprocal scales of queries, keys and values, then the output scales of the two GEMMs.
    factors: Tensor
    fixed_dtype_buffers = ("factors",)
    q_proj: Any
    k_proj: Any
    v_proj: Any

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        copy_settings(source, self)
        get_child_slots(self).update(get_child_slots(source))
        self.register_buffer("factors", torch.ones(5, dtype=torch.float32))

    def project_qkv(self, hidden_states: Tensor) -> Sequence[Tensor]:
        float32_states = hidden_states.float()
        outputs = torch.stack(
            [self.q_proj(float32_states), self.k_proj(float32_states), self.v_proj(float32_states)]
        )
        return to_int8(outputs * self.factors[:3, None, None, None]).unbind()

    def compute_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return compute_batched_gemm(queries, keys, self.q_proj.engine) * self.factors[3]

    def compute_context(self, probabilities: Tensor, values: Tensor) -> Tensor:
        return compute_batched_gemm(probabilities, values, self.q_proj.engine) * self.factors[4]
