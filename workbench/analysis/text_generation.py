"""Timed greedy text generation that streams partial results to a callback."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from workbench.core.progress import check_cancellation
from workbench.generation import generate

REPORT_INTERVAL_SECONDS = 0.1  # long enough that the callback hardly slows generation


@dataclass(frozen=True)
class GeneratedText:
    text: str = ""  # includes the prompt, unless the model is an encoder-decoder
    tokens: int = 0  # the number of generated tokens
    tokens_per_second: float | None = None  # excludes the first token, whose time is the prefill


class _Streamer:
    """A transformers streamer: `put` gets the prompt, then each token. Its time is not counted."""

    def __init__(
        self, tokenizer: Any, label: str, on_text: Callable[[GeneratedText], None]
    ) -> None:
        self._tokenizer, self._label, self._on_text = tokenizer, label, on_text
        self._token_ids: list[int] = []
        self._token_count = -1
        self._decode_seconds = self._resume_time = self._report_time = 0.0

    def put(self, ids: Tensor) -> None:
        now = time.perf_counter()
        self._token_ids += ids.flatten().tolist()
        self._token_count += 1
        if self._token_count > 1:
            self._decode_seconds += now - self._resume_time
        check_cancellation(self._label)
        if now > self._report_time + REPORT_INTERVAL_SECONDS:
            self.end()
        self._resume_time = time.perf_counter()

    def end(self) -> None:
        self._on_text(self.get_result())
        self._report_time = time.perf_counter()

    def get_result(self) -> GeneratedText:
        rate = (self._token_count - 1) / self._decode_seconds if self._decode_seconds else None
        text = self._tokenizer.decode(self._token_ids, skip_special_tokens=True)
        return GeneratedText(text, self._token_count, rate)


def generate_text(
    model: nn.Module,
    tokenizer: Any,
    prompt: Tensor,
    max_new_tokens: int,
    label: str,
    on_text: Callable[[GeneratedText], None],
) -> GeneratedText:
    options = {
        "attention_mask": prompt.new_ones(prompt.shape),
        "do_sample": False,
        "num_beams": 1,
        "pad_token_id": tokenizer.pad_token_id,
    }
    check_cancellation(f"Preparing {label}")
    generate(model, prompt, min(2, max_new_tokens), **options)  # tracing is not timed
    streamer = _Streamer(tokenizer, f"Writing in {label}", on_text)
    generate(model, prompt, max_new_tokens, streamer=streamer, **options)
    return streamer.get_result()
