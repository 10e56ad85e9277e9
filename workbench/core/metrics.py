"""The SQNR of model outputs against reference outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.core.batches import Batch, get_token_mask
from workbench.core.torch_internals import pytree

CHUNK_SIZE = 2**20  # elements; a float64 copy of all logits could exhaust memory


def to_decibels(signal_power: float, noise_power: float) -> float:
    """Return the SQNR in dB: inf if `noise_power` is 0, and -inf if the ratio is 0 or NaN."""
    if noise_power == 0:
        return math.inf
    return 10 * math.log10(ratio) if (ratio := signal_power / noise_power) > 0 else -math.inf


class SqnrMeter:
    """Accumulates the power of a signal and of its error."""

    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        """Accumulate one pair of tensors. `actual` must match any inf or NaN in `expected`."""
        if expected.shape != actual.shape:
            self.noise = math.inf
            return
        chunks = (tensor.detach().flatten().split(CHUNK_SIZE) for tensor in (expected, actual))
        for reference, result in zip(*chunks, strict=True):
            if not reference.is_floating_point() or reference.itemsize < 4:
                reference = reference.float()
            error = result.to(reference) - reference
            signal, noise = _compute_power(reference), _compute_power(error)
            if not math.isfinite(signal + noise):
                reference, result = reference.double(), result.to(reference.device).double()
                is_same = (reference == result) | (reference.isnan() & result.isnan())
                signal = _compute_power(reference[reference.isfinite()])
                noise = _compute_power((result - reference)[~is_same])
            self.signal += signal
            self.noise += math.inf if math.isnan(noise) else noise

    @property
    def relative_noise(self) -> float:
        return self.noise and (self.noise / self.signal if self.signal else math.inf)

    @property
    def sqnr_db(self) -> float:
        return to_decibels(1, self.relative_noise)


def _compute_power(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) ** 2


def compute_sqnr_db(expected: Tensor, actual: Tensor) -> float:
    meter = SqnrMeter()
    meter.add(expected, actual)
    return meter.sqnr_db


def get_float_outputs(output: Any, batch: Batch = None) -> dict[str, Tensor]:
    """Return each float tensor in `output` by its pytree path, without padding tokens.

    Scalars, such as a loss, are included only if there is no other float tensor.
    """
    tensors = {
        pytree.keystr(path): leaf
        for path, leaf in pytree.tree_leaves_with_path(output)
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
    }
    outputs = {}
    for path, tensor in ({k: v for k, v in tensors.items() if v.dim()} or tensors).items():
        mask = get_token_mask(output, batch, tensor, is_encoder_output="encoder_" in path)
        outputs[path] = tensor if mask is None else tensor[mask]
    return outputs


class OutputMeters(defaultdict[str, SqnrMeter]):
    """A meter for each output path. A model's SQNR is the minimum over its outputs."""

    def __init__(self) -> None:
        super().__init__(SqnrMeter)

    def add(self, expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> None:
        for path, tensor in expected.items():
            if path in actual:
                self[path].add(tensor, actual[path])
            else:
                self[path].noise = math.inf

    @property
    def worst(self) -> SqnrMeter:
        return max(self.values(), key=lambda meter: meter.relative_noise, default=SqnrMeter())
