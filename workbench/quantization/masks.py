"""Tracks padding masks through a model, so that calibration excludes padding tokens."""

from collections.abc import Mapping
from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import Tensor, nn

from workbench.core.batches import get_forward_parameters

MASK_NAMES = {"attention_mask", "src_key_padding_mask", "tgt_key_padding_mask"}


class MaskTracker:
    """Tracks the padding mask of the innermost running module, until `hooks` is closed."""

    def __init__(self, model: nn.Module, hooks: ExitStack) -> None:
        self._mask_stack: list[Tensor | None] = [None]
        self._encoder_output: Tensor | None = None
        self._encoder_mask: Tensor | None = None
        self._parameter_names: dict[nn.Module, list[str]] = {}
        for module in model.modules():
            if isinstance(module.forward, MethodType) and _can_receive_mask(module, model):
                self._parameter_names[module] = list(get_forward_parameters(module))
                hooks.enter_context(
                    module.register_forward_pre_hook(self._push_mask, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(self._pop_mask, always_call=True))

    def _push_mask(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(self._parameter_names[module], args, strict=False)) | kwargs
        inherited_mask = self._mask_stack[-1]
        encoder_output = arguments.get("encoder_hidden_states", arguments.get("memory"))
        if isinstance(encoder_output, Tensor) and encoder_output is not self._encoder_output:
            # A decoder starts here. inherited_mask describes encoder_output, not the decoder input.
            self._encoder_output, self._encoder_mask = encoder_output, inherited_mask
            inherited_mask = None
        mask = _extract_token_mask(module, arguments)
        self._mask_stack.append(inherited_mask if mask is None else mask)

    def _pop_mask(self, *_: object) -> None:
        self._mask_stack.pop()

    def get_row_mask(self, x: Tensor) -> Tensor | None:
        """Return True for each row of `x` that is not padding, or None if no mask applies."""
        mask = self._encoder_mask if x is self._encoder_output else self._mask_stack[-1]
        if mask is None:
            return None
        is_matching_shape = x.shape[:-1] == mask.shape or x.shape[:-1] == (mask.numel(),)
        return mask.flatten() if is_matching_shape else None


def _can_receive_mask(module: nn.Module, root: nn.Module) -> bool:
    return module is root or not MASK_NAMES.isdisjoint(get_forward_parameters(module))


def _extract_token_mask(module: nn.Module, arguments: Mapping[str, Any]) -> Tensor | None:
    """Return True for each token that is not padding, or None if `arguments` has no 2-D mask."""
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask == 0 if mask.is_floating_point() and (mask < 0).any() else mask != 0
    if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        padding = arguments.get("src_key_padding_mask", arguments.get("tgt_key_padding_mask"))
        if isinstance(padding, Tensor) and padding.dim() == 2:
            return padding == 0 if module.self_attn.batch_first else (padding == 0).T
    return None
