"""Top-1 agreement, KL divergence and perplexity, from the logits of two models."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.errors import DataError

IGNORE_INDEX = -100  # as in torch's cross entropy and transformers' labels


def is_text_generator(model: nn.Module) -> bool:
    return getattr(model, "can_generate", bool)()


def get_target_tokens(
    model: nn.Module, arguments: Mapping[str, Any], logits: Tensor
) -> Tensor | None:
    """Return the target token id at each position, or None if `arguments` has no matching ids."""
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    ids = arguments.get("labels")
    if ids is None and not is_encoder_decoder:
        ids = arguments.get("input_ids", next(iter(arguments.values()), None))
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.shape != logits.shape[:-1]:
        return None
    if ids.numel() and ids.max() >= logits.shape[-1]:
        raise DataError(
            f"Token id {int(ids.max())} is out of range for the model's {logits.shape[-1]} logits. "
            "Pass ids from the model's tokenizer, or language_model=False."
        )
    ids = ids.to(logits.device, torch.long)
    if is_encoder_decoder:  # such a model shifts its labels itself
        return ids
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        ids = ids.where(mask != 0, IGNORE_INDEX)
    return nn.functional.pad(ids[..., 1:], (0, 1), value=IGNORE_INDEX)


class PredictionMeter:
    def __init__(self) -> None:
        self._prediction_count = self._agreement_count = self._token_count = 0
        self._kl_sum = 0.0
        self._nll_sums = [0.0, 0.0]  # float model, then quantized model

    def add_logits(self, expected: Tensor, actual: Tensor, targets: Tensor | None) -> None:
        """Accumulate predictions. `expected` and `actual` have one row of logits for each."""
        expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
        self._prediction_count += len(expected)
        self._agreement_count += int((expected.argmax(-1) == actual.argmax(-1)).sum())
        self._kl_sum += float((expected - actual).mul_(expected.exp()).sum())
        if targets is not None:
            self._token_count += int((targets != IGNORE_INDEX).sum())
            for index, log_probabilities in enumerate((expected, actual)):
                loss = nn.functional.nll_loss(log_probabilities, targets, reduction="sum")
                self._nll_sums[index] += float(loss)

    @property
    def agreement(self) -> float | None:
        return self._agreement_count / self._prediction_count if self._prediction_count else None

    @property
    def kl(self) -> float | None:
        # Rounding error can make a near-zero sum negative.
        return max(self._kl_sum / self._prediction_count, 0.0) if self._prediction_count else None

    @property
    def perplexity(self) -> tuple[float, float] | None:
        if not self._token_count:
            return None
        float_nll, int8_nll = (nll_sum / self._token_count for nll_sum in self._nll_sums)
        return _to_perplexity(float_nll), _to_perplexity(int8_nll)


def _to_perplexity(mean_nll: float) -> float:
    return math.inf if mean_nll > 700 else math.exp(mean_nll)
