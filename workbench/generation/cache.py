"""A transformers Cache backed by one preallocated tensor. graph/ops/kv_cache.py has its layout."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from workbench.graph.ops.kv_cache import UpdateKvCache


class _CacheLayer(DynamicLayer):
    is_initialized: bool

    def __init__(self, cache: PreallocatedCache) -> None:
        super().__init__()
        self._cache = cache

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.is_initialized:
            raise RuntimeError("a layer writes to its cache twice in one step")
        self.is_initialized = True
        self.keys = self._cache.update_kv_cache(keys)
        self.values = self._cache.update_kv_cache(values)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        pending_token_count = 0 if self.is_initialized else self._cache.new_token_count
        return self._cache.attention_mask.shape[1] - pending_token_count


class PreallocatedCache(Cache):
    """The cache of one traced step. It assigns rows of `kv_cache` in the order of the updates."""

    def __init__(
        self, layer_count: int, kv_cache: Tensor, attention_mask: Tensor, new_token_count: int
    ) -> None:
        self.kv_cache, self.attention_mask = kv_cache, attention_mask
        self.new_token_count = new_token_count
        self.row_count = 0
        super().__init__(layers=[_CacheLayer(self) for _ in range(layer_count)])

    def update_kv_cache(self, new_states: Tensor) -> Tensor:
        """Append one layer's keys or values, and return those of all positions so far."""
        if new_states.dtype != self.kv_cache.dtype:
            raise RuntimeError(f"its cache holds {new_states.dtype}")
        cache_offset = self.row_count
        self.row_count += int(new_states.shape[1] * new_states.shape[3])
        return UpdateKvCache(new_states, self.kv_cache, self.attention_mask, cache_offset).run()
