"""The Try it tab, which runs both models on one input and streams generated text."""

import html
import os
from contextlib import suppress

import ipywidgets as widgets

from workbench.analysis.predictions import is_text_generator
from workbench.analysis.side_by_side import DEFAULT_MAX_NEW_TOKENS, side_by_side
from workbench.analysis.text_generation import GeneratedText
from workbench.core.batches import Batch, get_named_arguments
from workbench.core.errors import DataError
from workbench.loading.data import FILE_SUFFIXES, load_data
from workbench.loading.hub import get_tokenizer
from workbench.loading.sources import AccessPolicy
from workbench.widgets.results import ResultView
from workbench.widgets.session import ModelWithData, QuantizationRun
from workbench.widgets.style import WIDE_LAYOUT, Panel

MAX_NEW_TOKENS, PROMPT_TOKEN_COUNT = 512, 8


def _render_text_column(name: str, generated: GeneratedText, other: GeneratedText) -> str:
    """Highlight `generated` from its first difference from `other`, which may still be shorter."""
    common_prefix = os.path.commonprefix([generated.text, other.text])  # noqa: RUF071 - not paths
    if common_prefix == other.text:
        common_prefix = generated.text
    if not generated.text[len(common_prefix) :].strip():
        common_prefix = common_prefix.rstrip()
    rate = generated.tokens_per_second
    speed = "…" if rate is None else f"{rate:.3g}" if rate < 100 else f"{rate:,.0f}"
    suffix = generated.text[len(common_prefix) :].rstrip()
    text = f"{html.escape(common_prefix)}<mark>{html.escape(suffix)}</mark>"
    return f"<div><b>{speed}</b>tokens a second in {name}<pre>{text}</pre></div>"


def _get_held_out_sample(model_with_data: ModelWithData) -> str | Batch:
    """Return the first held-out batch, or for a language model its first tokens as text."""
    model, batch = model_with_data.model, model_with_data.inputs[0]
    if (
        is_text_generator(model)
        and (input_ids := get_named_arguments(model, batch).get("input_ids")) is not None
    ):
        with suppress(DataError):  # it has no tokenizer
            prompt = get_tokenizer(model).decode(
                input_ids[0, :PROMPT_TOKEN_COUNT], skip_special_tokens=True
            )
            return prompt.strip() or batch
    return batch


class SideBySideTab(Panel):
    def __init__(self, access: AccessPolicy) -> None:
        self._access = access
        placeholder = "a text or a file's path; empty for a held-out sample"
        self.sample = widgets.Text(description="Input", placeholder=placeholder, layout=WIDE_LAYOUT)
        self.tokens = widgets.BoundedIntText(
            DEFAULT_MAX_NEW_TOKENS,
            min=1,
            max=MAX_NEW_TOKENS,
            description="New tokens",
            layout={"width": "13em"},
        )
        self.button, self.view = widgets.Button(description="Run both"), ResultView()
        self.texts = widgets.HTML()
        controls = widgets.HBox([self.sample, self.tokens, self.button])
        super().__init__([controls, self.texts, self.view])

    def clear_results(self, model_with_data: ModelWithData | None) -> None:
        is_generator = model_with_data is not None and is_text_generator(model_with_data.model)
        self.tokens.layout.display, self.texts.value = None if is_generator else "none", ""
        self.view.show(None)

    def show_texts(self, float_text: GeneratedText, int8_text: GeneratedText) -> None:
        columns = _render_text_column("float", float_text, int8_text)
        columns += _render_text_column("int8", int8_text, float_text)
        self.texts.value = f'<div class="workbench-cards">{columns}</div>'

    def run_models(self, run: QuantizationRun) -> None:
        model_with_data = run.model_with_data
        model, sample = model_with_data.model, self.sample.value.strip()
        if sample.lower().endswith(FILE_SUFFIXES):
            sample = load_data(model, self._access.resolve_path(sample))[0]
        elif not sample:
            sample = _get_held_out_sample(model_with_data)
        self.clear_results(model_with_data)
        run.results["Side by side"] = result = side_by_side(
            model,
            run.quantized,
            sample,
            max_new_tokens=self.tokens.value,
            on_text=self.show_texts,
        )
        self.view.show(result)
