"""wb.generate. transformers prepares the options, and the loop here runs the fused graph."""

import copy
import warnings
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from workbench.core.errors import DataError, ModelError, WorkbenchWarning
from workbench.core.model_state import ModelState
from workbench.core.modules import unwrap_compiled
from workbench.graph.cache import get_failure_reason

if TYPE_CHECKING:
    from workbench.generation.step import DecodingStep

PREFILL_CHUNK_SIZE = 512  # tokens per step, so that the mask is not quadratic in the prompt length
EXTRA_CACHE_CAPACITY = 2048  # tokens, in addition to twice the current length
DEFAULT_NEW_TOKEN_COUNT = 64
SUPPORTED_NON_CONFIG_OPTIONS = {
    "generation_config",
    "attention_mask",
    "tokenizer",
    "logits_processor",
    "stopping_criteria",
}


class _PreparedStep:
    """A model's verified DecodingStep, or the `unsupported_reason` why it has none."""

    def __init__(self, model: Any, is_argmax_only: bool) -> None:
        from workbench.generation.step import DecodingStep  # transformers is slow to import

        self.unsupported_reason = ""
        try:
            self.step = DecodingStep(model)
            self.step.verify_logits(model, is_argmax_only)
        except Exception as error:  # an untraceable model must still run
            self.unsupported_reason = get_failure_reason(error)
        self._state = ModelState(model)

    def is_current(self, model: nn.Module) -> bool:
        if not self._state.is_current():
            # transformers' decoding loop replaces some attributes with equal ones.
            if (state := ModelState(model)).signature != self._state.signature:
                return False
            self._state = state
        return bool(self.unsupported_reason) or self.step.has_current_copies()


_prepared_steps: WeakKeyDictionary[nn.Module, _PreparedStep] = WeakKeyDictionary()


def prepare_generation(model: nn.Module, is_argmax_only: bool = True) -> _PreparedStep:
    if model not in _prepared_steps or not _prepared_steps[model].is_current(model):
        _prepared_steps[model] = _PreparedStep(model, is_argmax_only)
    return _prepared_steps[model]


def _merge_configs(model: Any, options: dict[str, Any]) -> Any:
    """Merge, from lowest precedence: the model's config, `generation_config`, other `options`."""
    config = copy.copy(model.generation_config)
    if requested := options.get("generation_config"):
        vars(config).update(
            {name: value for name, value in vars(requested).items() if value is not None}
        )
    vars(config).update({name: value for name, value in options.items() if hasattr(config, name)})
    return config


def _get_unsupported_reason(model: Any, config: Any, options: dict[str, Any]) -> str:
    """Return why the fused loop cannot run this call, or "" if it can."""
    non_config_names = {name for name in options if not hasattr(config, name)}
    unsupported_names = non_config_names - SUPPORTED_NON_CONFIG_OPTIONS
    if config.return_dict_in_generate:
        unsupported_names.add("return_dict_in_generate")
    if unsupported_names:
        return f"it is passed {min(unsupported_names)}"
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        return f"it is asked for {mode.replace('_', ' ')}"
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    return f"the model is on {model.device}" if model.device.type != "cpu" else ""


class _TokenSequences:
    """A batch of growing token sequences, with their attention mask and KV cache."""

    def __init__(
        self, step: DecodingStep, prompt: Tensor, attention_mask: Tensor | None, max_length: int
    ) -> None:
        self._step, self._max_length = step, max_length
        self._ids, self.length = prompt, prompt.shape[1]
        self._attention_mask = (
            torch.ones_like(prompt, dtype=torch.bool)
            if attention_mask is None
            else attention_mask.bool()
        )
        self._grow_buffers()

    def _grow_buffers(self) -> None:
        capacity = min(self._max_length, 2 * self.length + EXTRA_CACHE_CAPACITY)
        padding = 0, capacity - self.length
        self._ids = nn.functional.pad(self._ids, padding)
        self._attention_mask = nn.functional.pad(self._attention_mask, padding, value=True)
        self._position_ids = (self._attention_mask.cumsum(1) - 1) * self._attention_mask
        # Refill the new cache by prefill, which costs a small fraction of decoding the tokens.
        self._kv_cache = self._step.allocate_kv_cache(len(self._ids), capacity)
        self._cached_length = 0

    @property
    def ids(self) -> Tensor:
        return self._ids[:, : self.length]

    def compute_next_logits(self, is_argmax_only: bool) -> Tensor:
        if self.length == self._ids.shape[1]:
            self._grow_buffers()
        for start in range(self._cached_length, self.length, PREFILL_CHUNK_SIZE):
            self._cached_length = stop = min(start + PREFILL_CHUNK_SIZE, self.length)
            input_ids, position_ids = self._ids[:, start:stop], self._position_ids[:, start:stop]
            attention_mask = self._attention_mask[:, :stop]
            logits = self._step(
                input_ids, position_ids, attention_mask, self._kv_cache, is_argmax_only
            )
        return logits

    def append_tokens(self, tokens: Tensor) -> None:
        self._ids[:, self.length] = tokens
        self.length += 1


def _decode_tokens(
    sequences: _TokenSequences, processors: Any, criteria: Any, config: Any, streamer: Any
) -> Tensor:
    is_argmax_only = not (config.do_sample or processors)
    has_eos_criterion = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    is_finished = torch.zeros_like(sequences.ids[:, 0], dtype=torch.bool)
    while not is_finished.all():
        scores = processors(sequences.ids, sequences.compute_next_logits(is_argmax_only))
        if config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        else:
            tokens = torch.from_numpy(scores.numpy().argmax(-1))  # many times faster than torch's
        if has_eos_criterion and is_finished.any():
            tokens = torch.where(is_finished, config._pad_token_tensor, tokens)
        sequences.append_tokens(tokens)
        if streamer is not None:
            streamer.put(tokens)
        is_finished |= criteria(sequences.ids, scores)
    if streamer is not None:
        streamer.end()
    return sequences.ids.clone(memory_format=torch.contiguous_format)


def _validate_arguments(
    model: Any, input_ids: Any, attention_mask: Any, max_new_tokens: Any
) -> None:
    if not hasattr(model, "generate"):
        raise ModelError(
            f"wb.generate takes a language model, and a {type(model).__name__} cannot generate. "
            "Load it with transformers.AutoModelForCausalLM."
        )
    if (
        not (isinstance(input_ids, Tensor) and input_ids.dim() == 2 and input_ids.numel())
        or input_ids.is_floating_point()
    ):
        raise DataError(
            "input_ids must be a [batch, tokens] tensor of integers, with at least one token, "
            "such as tokenizer(text, return_tensors='pt').input_ids."
        )
    if attention_mask is not None and getattr(attention_mask, "shape", None) != input_ids.shape:
        raise DataError(
            f"attention_mask must be a tensor of input_ids' shape, {list(input_ids.shape)}."
        )
    if max_new_tokens is not None and (type(max_new_tokens) is not int or max_new_tokens < 1):
        raise DataError(f"max_new_tokens must be 1 or more, not {max_new_tokens!r}.")


@torch.no_grad()
def generate(
    model: nn.Module,
    input_ids: Tensor,
    max_new_tokens: int | None = None,
    *,
    streamer: Any = None,
    **options: Any,
) -> Any:
    """Generate tokens with one fused graph and a preallocated KV cache.

    The first call traces the model. A call that the fused loop does not support, such as beam
    search, runs transformers' loop instead, with a WorkbenchWarning that gives the reason.

    Args:
        model: A transformers causal language model: quantized, fused or float.
        input_ids: The prompts, as a [batch, tokens] integer tensor. Pad a batch on the left, and
            pass its `attention_mask`.
        max_new_tokens: The maximum number of tokens to generate. By default the length comes from
            `options`, then their `generation_config`, then the model's, and is otherwise 64.
        streamer: A transformers streamer, such as `TextStreamer`, which receives each new token.
        **options: Options of transformers' `generate`, such as `attention_mask`, `do_sample`,
            `top_p`, `repetition_penalty` and `stopping_criteria`.

    Returns:
        A [batch, tokens] tensor of the prompt ids followed by the new ids. With
        `return_dict_in_generate`, transformers' output object.

    Raises:
        ModelError: If `model` has no `generate` method.
        DataError: If `input_ids`, `attention_mask` or `max_new_tokens` is invalid.
    """
    unwrapped_model: Any = unwrap_compiled(model) if isinstance(model, nn.Module) else model
    _validate_arguments(unwrapped_model, input_ids, options.get("attention_mask"), max_new_tokens)
    if max_new_tokens is not None:
        options["max_new_tokens"] = max_new_tokens
    config = _merge_configs(unwrapped_model, options)
    if config.max_new_tokens is None and config.max_length is None:
        options["max_new_tokens"] = DEFAULT_NEW_TOKEN_COUNT
    reason = _get_unsupported_reason(unwrapped_model, config, options)
    if not reason:
        prepared = prepare_generation(unwrapped_model, is_argmax_only=not config.do_sample)
        reason = prepared.unsupported_reason
    if reason:
        message = f"wb.generate runs transformers' own, slower loop, since {reason}."
        warnings.warn(message, WorkbenchWarning, stacklevel=3)
        return unwrapped_model.generate(input_ids.long(), streamer=streamer, **options)

    # transformers does not pass `tokenizer` on when `custom_generate` is set.
    tokenizer = options.pop("tokenizer", None)
    if tokenizer and (stop_strings := config.stop_strings):
        from transformers import StoppingCriteriaList, StopStringCriteria

        criteria = [
            *options.get("stopping_criteria", ()),
            StopStringCriteria(tokenizer, stop_strings),
        ]
        options.update(stopping_criteria=StoppingCriteriaList(criteria), stop_strings=None)

    def run_decoding_loop(model: nn.Module, input_ids: Tensor, **kwargs: Any) -> Tensor:
        config = kwargs["generation_config"]
        attention_mask = kwargs.get("attention_mask")
        sequences = _TokenSequences(prepared.step, input_ids, attention_mask, config.max_length)
        processors, criteria = kwargs["logits_processor"], kwargs["stopping_criteria"]
        return _decode_tokens(sequences, processors, criteria, config, streamer)

    options["use_cache"] = False  # _TokenSequences allocates the KV cache
    return unwrapped_model.generate(
        input_ids.long(), streamer=streamer, custom_generate=run_decoding_loop, **options
    )
