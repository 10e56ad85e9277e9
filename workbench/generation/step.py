"""One step of a language model as a fused graph, from new tokens to the next token's logits."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from workbench.core.batches import get_forward_parameters, use_eval_mode
from workbench.core.model_state import ModelState
from workbench.core.modules import copy_with_shared_tensors
from workbench.generation.cache import PreallocatedCache
from workbench.generation.head import LastPositionHead, quantize_head
from workbench.graph.cache import TraceCache
from workbench.graph.ops.kv_cache import KV_CACHE_ALIGNMENT
from workbench.layers import catalog
from workbench.layers.base import Int8Layer
from workbench.layers.module_tree import ModuleTree
from workbench.runtime.plan import ExecutionPlan
from workbench.runtime.verification import require_match

VERIFIED_TOKEN_COUNT = 4


def _count_cache_layers(model: Any) -> int:
    layers = DynamicCache(config=model.config).layers
    for layer in layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise RuntimeError(f"its cache has a {type(layer).__name__}")
    return len(layers)


def _copy_as_float32(model: nn.Module) -> Any:
    """Copy `model` with float32 tensors, which the fused ops require. Share all other tensors."""
    memo: dict[int, Any] = {id(x): x for x in ModelState(model, include_code=False).tensors}
    for tensor in (*model.parameters(), *model.buffers()):
        converted = tensor.float() if tensor.is_floating_point() else tensor
        is_new_weight = converted is not tensor and isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = (
            nn.Parameter(converted, requires_grad=False) if is_new_weight else converted
        )
    return copy.deepcopy(model, memo)


def _compute_checksum(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first row's bytes and each row's sum, since `.data` writes skip `_version`."""
    rows = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.dim() else 1).contiguous()
    bits = rows.view(torch.uint8)
    words = (
        bits.view(torch.int64)
        if bits.shape[1] % 8 == 0 and bits.storage_offset() % 8 == 0
        else bits
    )
    return bits[0].clone(), words.sum(1)


def _is_quantizable_head(head: Any) -> bool:
    if type(head) is not nn.Linear or catalog.get_unsupported_reason(head, nn.Linear):
        return False
    return head.weight.is_contiguous()


class DecodingStep:
    def __init__(self, model: Any) -> None:
        self._layer_count = _count_cache_layers(model)
        self._forward_parameters = get_forward_parameters(model)
        layers = (layer for layer in model.modules() if isinstance(layer, Int8Layer))
        engine = next((layer.engine for layer in layers if layer.engine.compiled), None)
        float_tensors = (
            x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()
        )
        copied_tensors = {x for x in float_tensors if x.dtype != torch.float32 and x.numel()}
        if _is_quantizable_head(head := model.get_output_embeddings()):
            copied_tensors.update(head.parameters())
        self._checksums = {tensor: _compute_checksum(tensor) for tensor in copied_tensors if engine}
        # A float model keeps its dtype and head, since it is the baseline for the int8 one.
        self._model = model = _copy_as_float32(model) if engine else copy_with_shared_tensors(model)
        model.eval()
        self._dtype, self._head = model.dtype, model.get_output_embeddings()
        self._engine = engine if _is_quantizable_head(self._head) else None
        if self._head is not None:
            ModuleTree(self._model).replace_module(self._head, LastPositionHead(self._head))
        self._quantized_heads: dict[bool, list[Tensor]] = {}
        self._cache_row_count = 0
        self.trace_cache = TraceCache(ExecutionPlan, may_guard=False)
        self._get_plan(batch_size=1, new_token_count=1, length=1, capacity=KV_CACHE_ALIGNMENT)

    def has_current_copies(self) -> bool:
        """Return whether the float32 copies and the quantized head match the model's weights."""
        return all(
            all(map(torch.equal, _compute_checksum(tensor), checksum))
            for tensor, checksum in self._checksums.items()
        )

    def verify_logits(self, model: Any, is_argmax_only: bool) -> None:
        """Raise MismatchError unless a prompt and a decoding step give the logits of `model`."""
        vocabulary_size = model.get_input_embeddings().weight.shape[0]
        input_ids = torch.arange(3, 3 + VERIFIED_TOKEN_COUNT)[None] % vocabulary_size
        position_ids = torch.arange(input_ids.shape[1])[None]
        attention_mask = torch.ones_like(input_ids, dtype=torch.bool)
        kv_cache = self.allocate_kv_cache(1, input_ids.shape[1])
        prompt = input_ids[:, :-1], position_ids[:, :-1], attention_mask[:, :-1]
        self(*prompt, kv_cache, is_argmax_only)
        actual = self(
            input_ids[:, -1:], position_ids[:, -1:], attention_mask, kv_cache, is_argmax_only
        )
        with use_eval_mode(model):
            expected = model(
                input_ids=input_ids, attention_mask=attention_mask.long(), return_dict=True
            ).logits
        require_match([expected[:, -1].float()], [actual])

    def allocate_kv_cache(self, batch_size: int, length: int) -> Tensor:
        # An odd number of cache lines keeps the rows of keys out of each other's cache sets.
        capacity = -(-length // KV_CACHE_ALIGNMENT) * KV_CACHE_ALIGNMENT | KV_CACHE_ALIGNMENT
        return torch.empty(
            self._cache_row_count, batch_size, capacity, dtype=self._dtype, device="cpu"
        )

    def __call__(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        kv_cache: Tensor,
        is_argmax_only: bool,
    ) -> Tensor:
        """Append `input_ids` to `kv_cache`, and return the logits of the last position.

        `attention_mask` covers all positions so far, including the new tokens. With
        `is_argmax_only`, the largest logit is exact and the others are estimates.
        """
        if self._engine and is_argmax_only not in self._quantized_heads:
            self._quantized_heads[is_argmax_only] = quantize_head(
                self._head, self._engine, is_argmax_only
            )
        batch_size, new_token_count = input_ids.shape
        plan = self._get_plan(
            batch_size, new_token_count, attention_mask.shape[1], kv_cache.shape[2]
        )
        inputs = (
            input_ids.contiguous(),
            position_ids.contiguous(),
            attention_mask.contiguous(),
            kv_cache,
        )
        return plan.run([*inputs, *self._quantized_heads.get(is_argmax_only, ())])

    def _get_plan(
        self, batch_size: int, new_token_count: int, length: int, capacity: int
    ) -> ExecutionPlan:
        # The tracer would specialize on sizes 0 and 1. The general graph is correct for them too,
        # so raising each size to at least 2 lets prefill and decoding share one trace.
        batch_size, new_token_count = max(batch_size, 2), max(new_token_count, 2)
        length = max(length, new_token_count + 2)
        input_specs = [
            *[((batch_size, new_token_count), torch.int64)] * 2,
            ((batch_size, length), torch.bool),
            ((2, batch_size, capacity), self._dtype),
            *([((2,), torch.uint8), ((2,), torch.float32)] if self._engine else []),
        ]
        meta_tensors = [
            torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in input_specs
        ]
        if plan := self.trace_cache.find_entry(None, meta_tensors):
            return plan
        inputs = [torch.empty_like(tensor, device="cpu") for tensor in meta_tensors]
        return self.trace_cache.add_entry(None, self._model, self._call_model, inputs)

    def _call_model(self, model: Any, inputs: Sequence[Tensor]) -> Tensor:
        input_ids, position_ids, attention_mask, kv_cache, *quantized_head = inputs
        cache = PreallocatedCache(self._layer_count, kv_cache, attention_mask, input_ids.shape[1])
        cache_name = "cache" if "cache" in self._forward_parameters else "past_key_values"
        model_kwargs: dict[str, Any] = {cache_name: cache}
        if "position_ids" in self._forward_parameters:
            model_kwargs["position_ids"] = position_ids
        head = model.get_output_embeddings()
        with head.use_quantized_head(quantized_head) if quantized_head else nullcontext():
            output = model(
                input_ids=input_ids,
                attention_mask=attention_mask,
                use_cache=True,
                return_dict=True,
                **model_kwargs,
            )
        if not cache.row_count:
            raise RuntimeError("it does not use a cache of keys and values")
        self._cache_row_count = cache.row_count
        return output.logits[:, -1].float()
