"""Attention on a preallocated KV cache.

The cache is [rows, batch, capacity]. The keys or the values of one layer take a row for each
element of each head, from their `cache_offset` on. The attention mask is [batch, positions so far],
so its width says where new positions go.

These operators write to the cache without declaring it, which is safe only in a graph that
ExecutionPlan runs: each range of rows has one writer, and is read only through its result.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from workbench.graph.ops.attention import HeadLayout
from workbench.graph.ops.base import OpCall, Operand, register_fake_kernel

KV_CACHE_ALIGNMENT = 16  # of the capacity, and of the value size that CachedAttention takes


@dataclass(frozen=True)
class UpdateKvCache(OpCall):
    """Append keys or values, and return those of all positions so far."""

    namespace = "workbench_cache"
    op_name = "update_kv_cache"

    new_states: Operand  # [batch, heads, new positions, size]
    kv_cache: Operand
    attention_mask: Operand
    cache_offset: int


def _update_kv_cache(new_states: Tensor, kv_cache: Tensor, mask: Tensor, offset: int) -> Tensor:
    (batch_size, head_count, new_token_count, size), length = new_states.shape, mask.shape[1]
    rows = kv_cache[offset : offset + head_count * size]
    states = rows.view(batch_size, head_count, -1, size)[:, :, :length]
    states[:, :, length - new_token_count :] = new_states
    return states


def _create_fake_states(new_states: Tensor, kv_cache: Tensor, mask: Tensor, offset: int) -> Tensor:
    # Strided like the real result, so that the graph takes no view that needs it contiguous.
    (batch_size, head_count, _, size), length = new_states.shape, mask.shape[1]
    return new_states.new_empty(batch_size, head_count, length + 1, size)[:, :, :length]


_library = torch.library.Library(UpdateKvCache.namespace, "DEF")
_library.define(
    "update_kv_cache(Tensor states, Tensor kv_cache, Tensor mask, int offset) -> Tensor"
)
_library.impl("update_kv_cache", _update_kv_cache, "CompositeExplicitAutograd")
torch.library.register_fake("workbench_cache::update_kv_cache", _create_fake_states, lib=_library)


class RopeTables(NamedTuple):
    """Each is [batch or 1, positions, rotary width]. The default means no RoPE."""

    cosines: Operand | None = None
    sines: Operand | None = None


@register_fake_kernel
@dataclass(frozen=True)
class CachedAttention(OpCall):
    """RoPE on the new queries and keys, the cache update, and attention on the whole cache."""

    op_name = "cached_attention"

    query: Operand
    key: Operand
    value: Operand
    rope: RopeTables
    kv_cache: Operand
    attention_mask: Operand
    cache_offsets: list[int]  # of the keys and the values
    mask: Operand | None
    layout: HeadLayout
    scale: float

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        query, key, value, cosines, sines, kv_cache, attention_mask, *rest = arguments
        cache_offsets, mask, layout, scale = rest
        rope, cache = RopeTables(cosines, sines), (kv_cache, attention_mask, cache_offsets)
        return cls(query, key, value, rope, *cache, mask, HeadLayout(*layout), scale)

    def to_arguments(self) -> tuple[Any, ...]:
        operands = self.query, self.key, self.value, *self.rope
        cache = self.kv_cache, self.attention_mask, self.cache_offsets
        return *operands, *cache, self.mask, list(self.layout), self.scale

    def create_fake_output(self) -> Tensor:
        return self.layout.allocate_output(self.query)
