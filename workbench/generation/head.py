"""A float output head at the cost of a quantized one.

All logits are estimated from a quantized copy of the head. Each estimate has a known error bound,
so the few logits that could be near the maximum are then recomputed from the float weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from workbench.engines.interface import Engine
from workbench.engines.layer_params import Scheme
from workbench.engines.packing import pack_params
from workbench.graph.ops.linear import RescoredHead
from workbench.quantization.qconfig import QConfig
from workbench.quantization.rounding import quantize_nearest

# An estimate's error is a sum of bounded, independent terms. It exceeds this many of its standard
# deviations less than once in 50 million times.
ERROR_BOUND_SIGMAS = 6.0
EXACT_LOGIT_MARGIN = 6.0  # unless is_argmax_only, logits this close to the maximum are exact


def quantize_head(head: nn.Linear, engine: Engine, is_argmax_only: bool) -> list[Tensor]:
    """Return the `packed` and `error_bounds` operands of RescoredHead.

    `error_bounds` concatenates the margin, the mean weight row and each logit's error scale.
    """
    # Hidden states have outlier channels where the head's column is nearly constant. Centering and
    # normalizing the columns keeps those channels from amplifying the quantization error.
    mean_row = head.weight.mean(0)
    centered_weight = head.weight - mean_row
    column_norms = torch.linalg.vector_norm(centered_weight, dim=0).clamp(min=1e-20)
    scheme = Scheme(
        weight_bits=4 if is_argmax_only else 8, weight_symmetric=False, input_mode="float"
    )
    params = quantize_nearest(centered_weight.div_(column_norms), scheme, QConfig())
    logit_error_scales = params.weight_scale[:, 0] * (ERROR_BOUND_SIGMAS / 12**0.5)
    margin = mean_row.new_tensor([0 if is_argmax_only else EXACT_LOGIT_MARGIN])
    params = replace(params, bias=head.bias, input_multiplier=column_norms)
    error_bounds = torch.cat([margin, mean_row, logit_error_scales])
    return [pack_params(params, scheme, engine.id), error_bounds]


class LastPositionHead(nn.Module):
    """Wraps `head` to compute only the last position's logits, which select the next token."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head
        self.quantized_head: Sequence[Tensor] = ()

    @contextmanager
    def use_quantized_head(self, quantized_head: Sequence[Tensor]) -> Iterator[None]:
        self.quantized_head = quantized_head
        yield
        self.quantized_head = ()

    @property
    def weight(self) -> Tensor:  # some models cast to its dtype
        return self.head.weight

    def forward(self, x: Tensor) -> Tensor:
        if not self.quantized_head:
            return self.head(x[:, -1:])
        packed, error_bounds = self.quantized_head
        return RescoredHead(x[:, -1:], packed, error_bounds, self.head.weight, self.head.bias).run()
