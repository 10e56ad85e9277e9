"""wb.compare: the quantization error of a model's outputs and of each layer."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.pairing import ModelPair
from workbench.analysis.plots import charts
from workbench.analysis.plots.figure import Plot
from workbench.analysis.predictions import PredictionMeter, get_target_tokens, is_text_generator
from workbench.analysis.result import Result, Row
from workbench.analysis.summary import count_model_bytes
from workbench.core.batches import (
    Batch,
    Batches,
    find_first_float_tensor,
    get_named_arguments,
    get_token_mask,
    iter_batches,
    run_model,
    use_eval_mode,
)
from workbench.core.errors import DataError, ModelError
from workbench.core.metrics import OutputMeters, SqnrMeter, get_float_outputs, to_decibels
from workbench.core.modules import unwrap_compiled
from workbench.layers.base import Int8Layer
from workbench.quantization.masks import MaskTracker

Metric = Callable[[nn.Module], float]
WORST_EXAMPLE_COUNT = 5
MAX_CHUNK_ELEMENTS = 2**21


@dataclass(frozen=True)
class LayerError:
    """The SQNR, clipping and size of one quantized layer."""

    local_db: float  # SQNR when the layer gets its input from the float model
    accumulated_db: float  # SQNR when it gets its input from the quantized model
    clipped: float  # the fraction of its input values outside a static range
    float_bytes: int
    int8_bytes: int


@dataclass(frozen=True)
class Example:
    """The output SQNR of one sample, with its batch index and its row in that batch."""

    sqnr_db: float
    batch: int
    row: int


class _LayerMeter:
    """Measures one layer. It holds a batch's float outputs until the quantized model has run."""

    def __init__(
        self,
        float_layer: nn.Module,
        int8_layer: Int8Layer,
        float_masks: MaskTracker,
        int8_masks: MaskTracker,
    ) -> None:
        self._float_layer, self._int8_layer = float_layer, int8_layer
        self._float_masks, self._int8_masks = float_masks, int8_masks
        self.local_meter, self.accumulated_meter = SqnrMeter(), SqnrMeter()
        self.reference_outputs: deque[Tensor] = deque()
        self._clipped_count = self._element_count = 0
        self._input_range = None
        if int8_layer.scheme.input_mode == "static":
            params = int8_layer.get_params()
            qparams, multiplier = params.input_qparams, params.input_multiplier
            assert qparams is not None
            assert multiplier is not None
            bounds = (
                qparams.dequantize(torch.tensor(value)) for value in (-0.5, qparams.quant_max + 0.5)
            )
            self._input_range = [
                int8_layer.geometry.broadcast_to_input(bound / multiplier) for bound in bounds
            ]
        float_layer.register_forward_hook(self._record_float_output, with_kwargs=True)
        int8_layer.register_forward_hook(self._record_int8_output)

    def _remove_padding(self, x: Tensor, masks: MaskTracker) -> Tensor:
        row_mask = None if self._int8_layer.geometry.spatial_rank else masks.get_row_mask(x)
        return x if row_mask is None else x.reshape(len(row_mask), -1)[row_mask]

    def _record_float_output(self, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        expected = self._remove_padding(output, self._float_masks)
        self.local_meter.add(
            expected,
            self._remove_padding(self._int8_layer.forward(*args, **kwargs), self._float_masks),
        )
        # A later op may modify `output` in place.
        self.reference_outputs.append(expected.clone() if expected is output else expected)

    def _record_int8_output(self, _: nn.Module, args: Any, output: Tensor) -> None:
        actual, pending = self._remove_padding(output, self._int8_masks), self.reference_outputs
        if pending and (expected := pending.popleft()).shape == actual.shape:
            self.accumulated_meter.add(expected, actual)
        if self._input_range and args:
            x = self._remove_padding(args[0], self._int8_masks)
            min_value, max_value = self._input_range
            self._clipped_count += int(torch.count_nonzero((x < min_value) | (x > max_value)))
            self._element_count += x.numel()

    def compute_error(self) -> LayerError:
        return LayerError(
            self.local_meter.sqnr_db,
            self.accumulated_meter.sqnr_db,
            self._clipped_count / max(self._element_count, 1),
            count_model_bytes(self._float_layer),
            count_model_bytes(self._int8_layer),
        )


class _OutputMeter:
    def __init__(self, model: nn.Module, is_language_model: bool) -> None:
        self._model, self._is_language_model = model, is_language_model
        self.meters, self.worst_examples = OutputMeters(), list[Example]()
        self.predictions = PredictionMeter()

    def add_batch(
        self, batch_index: int, batch: Batch, reference_output: Any, quantized_output: Any
    ) -> None:
        expected = find_first_float_tensor(reference_output)
        actual = find_first_float_tensor(quantized_output)
        if expected is None or actual is None or expected.shape != actual.shape:
            raise ModelError(
                "The two models must return float tensors of the same shape. "
                "Pass a float model and its quantized one."
            )
        if not expected.numel():
            return
        arguments = get_named_arguments(self._model, batch)
        targets = (
            get_target_tokens(self._model, arguments, expected) if self._is_language_model else None
        )
        # The last axis holds logits if the output is named `logits` or has one row per sample.
        has_logits = targets is not None or getattr(reference_output, "logits", None) is not None
        expected, actual = (x if x.dim() > 1 else x.reshape(-1, 1) for x in (expected, actual))
        has_logits = (has_logits or expected.dim() == 2) and expected.shape[-1] > 1
        signal, noise = torch.zeros(2, len(expected), dtype=torch.float64)
        token_mask = get_token_mask(reference_output, arguments, expected)
        for indices in _iter_row_chunks(expected, token_mask):
            expected_rows = expected[indices].float()
            actual_rows = actual[indices].to(expected.device, torch.float32)
            if not expected_rows.isfinite().all():
                raise DataError(
                    f"The float model gives NaN or infinity on batch {batch_index}, so there is "
                    "nothing to compare with. Remove such values from the data."
                )
            for power, values in ((signal, expected_rows), (noise, actual_rows - expected_rows)):
                power.index_add_(0, indices[0], values.norm(dim=1).cpu().double().square())
            if has_logits:
                chunk_targets = None if targets is None else targets[indices]
                self.predictions.add_logits(expected_rows, actual_rows, chunk_targets)
        self.meters.add(
            get_float_outputs(reference_output, arguments),
            get_float_outputs(quantized_output, arguments),
        )
        self._update_worst_examples(batch_index, signal, noise)

    def _update_worst_examples(self, batch_index: int, signal: Tensor, noise: Tensor) -> None:
        sqnrs_db = list(map(to_decibels, signal.tolist(), noise.tolist()))
        scores = torch.tensor(sqnrs_db, dtype=torch.float64, device="cpu")
        values, rows = scores.topk(min(WORST_EXAMPLE_COUNT, len(scores)), largest=False)
        examples = (
            Example(sqnr_db, batch_index, row)
            for sqnr_db, row in zip(values.tolist(), rows.tolist(), strict=True)
        )
        self.worst_examples = heapq.nsmallest(
            WORST_EXAMPLE_COUNT, (*self.worst_examples, *examples), lambda example: example.sqnr_db
        )


def _iter_row_chunks(output: Tensor, token_mask: Tensor | None) -> Iterator[tuple[Tensor, ...]]:
    """Yield the indices of the non-padding rows in chunks, since logits can exhaust memory."""
    row_shape = output.shape[:-1]
    mask = torch.tensor(True) if token_mask is None else token_mask.cpu()
    mask = mask.view((*mask.shape, *[1] * (len(row_shape) - mask.dim()))).expand(row_shape)
    for chunk in mask.nonzero().split(max(1, MAX_CHUNK_ELEMENTS // output.shape[-1])):
        yield chunk.unbind(1)


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """The error of a quantized model relative to its float model."""

    sqnr_db: float  # of the model's worst float output; 6 dB more is half the error
    layers: Mapping[str, LayerError]
    float_bytes: int
    int8_bytes: int
    agreement: float | None  # the fraction of equal top-1 predictions, if the output is logits
    kl: float | None  # the mean KL divergence of those predictions, in nats
    worst: tuple[Example, ...]  # the samples with the lowest SQNR, in ascending order
    metric: tuple[float, float] | None  # the caller's metric: float model, then quantized model
    perplexity: tuple[float, float] | None = None  # in the same order, for a language model
    outputs: Mapping[str, float] = field(default_factory=dict)  # SQNR in dB, by pytree path

    def headline(self) -> str:
        text = (
            f"The output is {self.sqnr_db:.1f} dB from float, at {self.int8_bytes / 1e6:.3g} MB "
            f"against {self.float_bytes / 1e6:.3g} MB."
        )
        if len(self.outputs) > 1:
            path = min(self.outputs, key=self.outputs.__getitem__)
            text += f" That is output{path}, the worst of {len(self.outputs)}."
        if self.agreement is not None:
            text += f" {self.agreement:.1%} of predictions agree; KL divergence {self.kl:.2g}."
        if self.perplexity:
            float_perplexity, int8_perplexity = self.perplexity
            text += f" Perplexity goes from {float_perplexity:.4g} to {int8_perplexity:.4g}"
            text += f" ({int8_perplexity / float_perplexity - 1:+.2%})."
        if self.metric:
            text += f" Your metric goes from {self.metric[0]:.4g} to {self.metric[1]:.4g}."
        if self.worst:
            example = self.worst[0]
            text += f" The worst example is row {example.row} of batch {example.batch}, "
            text += f"at {example.sqnr_db:.1f} dB."
        return text

    def table(self) -> list[Row]:
        total = LayerError(math.nan, self.sqnr_db, math.nan, self.float_bytes, self.int8_bytes)
        model_columns = {} if self.kl is None else {"KL": self.kl}
        if self.perplexity:
            model_columns["float perplexity"], model_columns["int8 perplexity"] = self.perplexity
        return [
            {
                "layer": name,
                "own dB": None if error is total else error.local_db,
                "accumulated dB": error.accumulated_db,
                "clipped %": None if error is total else 100 * error.clipped,
                "float MB": error.float_bytes / 1e6,
                "int8 MB": error.int8_bytes / 1e6,
                **(model_columns if error is total else dict.fromkeys(model_columns)),
            }
            for name, error in (("(output)", total), *self.layers.items())
        ]

    def plot(self) -> Plot:
        series = {
            "own error": [error.local_db for error in self.layers.values()],
            "accumulated error": [error.accumulated_db for error in self.layers.values()],
        }
        return charts.plot_paired_bars(
            list(self.layers), series, "SQNR in dB (higher is better)", "layer"
        )


def compare(
    model: nn.Module,
    quantized: nn.Module,
    inputs: Batches,
    *,
    metric: Metric | None = None,
    language_model: bool | None = None,
) -> Comparison:
    """Measure the error of a quantized model relative to its float model, excluding padding.

    Args:
        model: The float model.
        quantized: Its quantized version, which may be fused or compiled.
        inputs: An iterable of batches. Use other data than the calibration data.
        metric: A function that takes a model and returns a score for which higher is better, such
            as accuracy on labelled data. It is called once with each model.
        language_model: Whether the output is next-token logits, from which perplexity is
            computed. The default detects this for a model from transformers.

    Returns:
        A result with `headline()`, `table()` and `plot()`. `.sqnr_db` is the SQNR of the worst
        float output, `.outputs` has that of every output, and `.layers` has each layer's SQNR,
        clipping and size. For logits, `.agreement`, `.kl` and `.perplexity` compare the
        predictions. `.worst` lists the samples with the lowest SQNR.
    """
    pair = ModelPair.from_models(model, quantized)
    output_meter = _OutputMeter(
        pair.float_model,
        is_text_generator(pair.float_model) if language_model is None else language_model,
    )
    # A fused or compiled model calls no layer hooks, so it runs in addition to its unwrapped copy.
    is_compiled = unwrap_compiled(quantized) is not quantized
    with ExitStack() as stack:
        stack.enter_context(use_eval_mode(model, quantized))
        masks = MaskTracker(pair.float_model, stack), MaskTracker(pair.quantized_model, stack)
        layer_meters = {
            name: _LayerMeter(*layers, *masks) for name, layers in pair.get_layer_pairs().items()
        }
        for index, batch in enumerate(iter_batches(inputs, "Comparison")):
            expected = run_model(pair.float_model, batch, index)
            actual = run_model(pair.quantized_model, batch, index)
            if is_compiled:
                del actual
                actual = run_model(quantized, batch, index)
            output_meter.add_batch(index, batch, expected, actual)
            del expected, actual  # free them before the next batch allocates its outputs
            for meter in layer_meters.values():
                meter.reference_outputs.clear()
        with torch.no_grad():
            scores = (float(metric(model)), float(metric(quantized))) if metric else None
    if language_model and output_meter.predictions.perplexity is None:
        raise DataError(
            "There is no next token to score. A language model takes ids of shape (batch, tokens), "
            "at least two in a row, and returns logits of shape (batch, tokens, vocabulary)."
        )
    layer_errors = {
        name: meter.compute_error()
        for name, meter in layer_meters.items()
        if meter.local_meter.signal
    }
    return Comparison(
        output_meter.meters.worst.sqnr_db,
        MappingProxyType(layer_errors),
        count_model_bytes(model),
        count_model_bytes(quantized),
        output_meter.predictions.agreement,
        output_meter.predictions.kl,
        tuple(output_meter.worst_examples),
        scores,
        output_meter.predictions.perplexity,
        MappingProxyType({path: meter.sqnr_db for path, meter in output_meter.meters.items()}),
    )
