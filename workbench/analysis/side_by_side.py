"""wb.side_by_side: the outputs of the float and the quantized model for one input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.plots import charts
from workbench.analysis.plots.figure import Plot
from workbench.analysis.predictions import is_text_generator
from workbench.analysis.result import Result, Row
from workbench.analysis.text_generation import GeneratedText, generate_text
from workbench.core.batches import Batch, get_main_output, move_batch, run_model, use_eval_mode
from workbench.core.errors import ModelError
from workbench.core.metrics import compute_sqnr_db
from workbench.core.modules import get_model_device
from workbench.loading.hub import get_tokenizer, sample_batches

MAX_VALUE_COUNT = 6
DEFAULT_MAX_NEW_TOKENS = 48


@dataclass(frozen=True, repr=False)
class SideBySide(Result):
    """The outputs of two models for one input. Each pair has the float model's first."""

    sqnr_db: float
    values: tuple[tuple[str, float, float], ...]  # a label, then the float and the int8 value
    texts: tuple[str, str] | None  # a language model's continuations
    tokens_per_second: tuple[float | None, float | None] = None, None

    def headline(self) -> str:
        return f"On this input the output is {self.sqnr_db:.1f} dB from float."

    def table(self) -> list[Row]:
        text_rows = [("continuation", *(self.texts or ())), ("tokens/s", *self.tokens_per_second)]
        rows = [*(text_rows if self.texts else ()), *self.values]
        return [dict(zip(("output", "float", "int8"), row, strict=True)) for row in rows]

    def plot(self) -> Plot:
        labels, float_values, int8_values = zip(*self.values, strict=True)
        series = {"float": float_values, "int8": int8_values}
        return charts.plot_paired_bars(labels, series, "value", "output")


def _generate_text_pair(
    model: nn.Module,
    quantized: nn.Module,
    tokenizer: Any,
    prompt: Tensor,
    max_new_tokens: int,
    on_text: Callable[[GeneratedText, GeneratedText], None],
) -> tuple[GeneratedText, GeneratedText]:
    """Run the models sequentially, so that neither affects the other's timing."""
    arguments = tokenizer, prompt, max_new_tokens
    float_text = generate_text(
        model, *arguments, "float", lambda text: on_text(text, GeneratedText())
    )
    int8_text = generate_text(quantized, *arguments, "int8", lambda text: on_text(float_text, text))
    return float_text, int8_text


def side_by_side(
    model: nn.Module,
    quantized: nn.Module,
    sample: str | Batch,
    *,
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
    on_text: Callable[[GeneratedText, GeneratedText], None] | None = None,
) -> SideBySide:
    """Run a float model and its quantized version on one input, and list both outputs.

    Args:
        model: The float model.
        quantized: Its quantized version.
        sample: One batch, or a text for a model from transformers. A language model continues
            the text with greedy decoding.
        max_new_tokens: The maximum length of each continuation.
        on_text: Called during generation with the partial results of the float and the quantized
            model, each with `.text`, `.tokens` and `.tokens_per_second`.

    Returns:
        A result with `headline()`, `table()`, `plot()` and `.sqnr_db`. `.values` has the first
        six output values, or for logits the six highest probabilities. `.texts` has both
        continuations, or is None.
    """
    batch = sample_batches(model, [sample])[0] if isinstance(sample, str) else sample
    batch = move_batch(batch, get_model_device(model))
    is_generating = isinstance(sample, str) and is_text_generator(model)
    with use_eval_mode(model, quantized), torch.no_grad():
        reference_output = run_model(model, batch)
        expected = get_main_output(reference_output, batch)
        actual = get_main_output(run_model(quantized, batch), batch)
        tokenizer = get_tokenizer(model) if is_generating else None
        if is_generating:
            callback = on_text or (lambda *_: None)
            float_text, int8_text = _generate_text_pair(
                model, quantized, tokenizer, batch["input_ids"], max_new_tokens, callback
            )
    if expected is None or actual is None:
        raise ModelError("The model returns no float tensor, so there is nothing to show.")
    sqnr_db = compute_sqnr_db(expected, actual)
    if getattr(reference_output, "logits", None) is None or expected.shape[-1] == 1:
        expected, actual = expected.flatten(), actual.flatten()
        labels = {index: f"value {index}" for index in range(min(MAX_VALUE_COUNT, len(expected)))}
    else:
        expected, actual = (
            logits.reshape(-1, logits.shape[-1])[-1 if is_generating else 0].float().softmax(0)
            for logits in (expected, actual)
        )
        class_names = getattr(getattr(model, "config", None), "id2label", None) or {}
        top_indices = expected.topk(min(MAX_VALUE_COUNT, len(expected))).indices.tolist()
        labels = {
            i: repr(tokenizer.decode([i])) if tokenizer else class_names.get(i, f"class {i}")
            for i in top_indices
        }
    values = tuple((label, float(expected[i]), float(actual[i])) for i, label in labels.items())
    if not is_generating:
        return SideBySide(sqnr_db, values, None)
    rates = float_text.tokens_per_second, int8_text.tokens_per_second
    return SideBySide(sqnr_db, values, (float_text.text, int8_text.text), rates)
