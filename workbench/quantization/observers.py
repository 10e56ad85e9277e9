"""Statistics of a layer's inputs, in memory that does not grow with the data."""

from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from workbench.engines.layer_params import Scheme, compute_input_qparams
from workbench.engines.torch_ao.models import HistogramObserver
from workbench.quantization.qconfig import QConfig

MIN_SAMPLE_ROW_COUNT = 2048
SAMPLE_VALUE_COUNT = 2**19  # a layer with few channels samples more rows, to reach this size
SAMPLE_DTYPE = torch.bfloat16  # halves the memory, and its rounding error is far below int8's
CLIPPING_CANDIDATE_COUNT = 24
# New data exceeds calibrated ranges, and clipping causes far more error than a larger scale.
RANGE_HEADROOM = 1.5


def to_rows(x: Tensor, rank: int) -> Tensor:
    """Reshape `x` to [samples, positions, channels], with no copy for the usual layouts."""
    x = x.detach().movedim(-1 - rank, -1)
    if rank == 0:
        return x.reshape(1, -1, x.shape[-1])
    return x.reshape(-1, x.shape[-1 - rank : -1].numel(), x.shape[-1])


class RowStore(Protocol):
    """Storage for an observer's sampled rows."""

    def __setitem__(self, slots: np.ndarray, rows: Tensor, /) -> None: ...

    def __getitem__(self, slots: np.ndarray, /) -> Tensor: ...


def _get_capacity(channel_count: int) -> int:
    return max(MIN_SAMPLE_ROW_COUNT, SAMPLE_VALUE_COUNT // channel_count)


def allocate_row_store(channel_count: int, device: torch.device) -> RowStore:
    capacity = _get_capacity(channel_count)
    return torch.empty(capacity, channel_count, device=device, dtype=SAMPLE_DTYPE)


class Observer:
    """Records each channel's exact range, and a uniform sample of the rows."""

    def __init__(
        self,
        channel_count: int,
        device: torch.device,
        histogram: HistogramObserver | None,
        row_store: RowStore,
    ) -> None:
        self.min_values = torch.zeros(channel_count, device=device, dtype=torch.float32)
        self.max_values = torch.zeros_like(self.min_values)
        self.row_count, self.histogram, self._row_store = 0, histogram, row_store
        # For each slot of row_store, the index of its row among all observed rows.
        self._row_indices = np.zeros(_get_capacity(channel_count), np.int64)

    @classmethod
    def from_absmax(cls, absmax: Tensor) -> Self:
        """Create an observer with no rows, whose per-channel range is [-absmax, absmax]."""
        observer = cls(len(absmax), absmax.device, None, absmax.new_empty(0, len(absmax)))
        observer.min_values, observer.max_values = -absmax, absmax
        return observer

    def get_state(self) -> dict[str, Any]:
        """Return all state except the sampled rows."""
        return {
            "range": torch.stack([self.min_values, self.max_values]),
            "count": self.row_count,
            "arrival": torch.from_numpy(self._row_indices),
            "histogram": self.histogram and self.histogram.get_state(),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self.min_values, self.max_values = state["range"].clone()
        self.row_count, self._row_indices = state["count"], state["arrival"].numpy().copy()
        if self.histogram:
            self.histogram.restore_state(state["histogram"])

    def observe_rows(self, rows: Tensor) -> None:
        sample_count, position_count, _ = rows.shape
        if rows.numel() == 0:
            return
        if self.histogram:
            self.histogram.observe(rows)
        self.min_values = torch.minimum(self.min_values, rows.amin((0, 1)).float())
        self.max_values = torch.maximum(self.max_values, rows.amax((0, 1)).float())

        # Reservoir sampling. If two rows draw the same slot, the later one is stored.
        capacity = len(self._row_indices)
        generator = np.random.Generator(np.random.PCG64(0).advance(self.row_count))
        row_indices = self.row_count + np.arange(sample_count * position_count)
        drawn_slots = (generator.random(len(row_indices)) * (row_indices + 1)).astype(np.int64)
        drawn_slots = np.where(row_indices < capacity, row_indices, drawn_slots)
        reversed_candidates = np.flatnonzero(drawn_slots < capacity)[::-1]
        slots, first_occurrences = np.unique(drawn_slots[reversed_candidates], return_index=True)
        selected = reversed_candidates[first_occurrences]
        selected_rows = rows[selected // position_count, selected % position_count]
        self._row_store[slots] = selected_rows.to(SAMPLE_DTYPE)
        self._row_indices[slots] = row_indices[selected]
        self.row_count += len(row_indices)

    @property
    def is_finite(self) -> bool:
        return bool((self.max_values - self.min_values).isfinite().all())

    @property
    def absmax(self) -> Tensor:
        """Each channel's largest magnitude."""
        return torch.maximum(-self.min_values, self.max_values)

    def get_range(self, multiplier: Tensor) -> tuple[Tensor, Tensor]:
        """Return the per-tensor range of the input after it is multiplied by `multiplier`."""
        return (self.min_values * multiplier).min(), (self.max_values * multiplier).max()

    def get_sampled_rows(self) -> Tensor:
        """Return the sample in observation order, so that its halves come from different data."""
        return self._row_store[np.argsort(self._row_indices[: self.row_count])].float()


def choose_static_range(
    observer: Observer, multiplier: Tensor, config: QConfig, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Return the range that `config.observer` selects for the input times `multiplier`."""
    min_value, max_value = observer.get_range(multiplier)
    if observer.histogram:
        min_value, max_value = observer.histogram.compute_range()
        return min_value.to(multiplier.device), max_value.to(multiplier.device)
    if config.observer == "minmax":
        headroom = RANGE_HEADROOM if config.activations == "auto" else 1
        return min_value * headroom, max_value * headroom
    values = (observer.get_sampled_rows() * multiplier).flatten()
    if config.observer == "percentile":
        tail_count = int(len(values) * (1 - config.percentile / 100))
        if tail_count == 0:
            return min_value, max_value
        return -values.neg().topk(tail_count + 1).values[-1], values.topk(tail_count + 1).values[-1]

    # The sample may miss the extremes, so add each channel's, weighted by the sampling rate.
    extremes = torch.cat([observer.min_values, observer.max_values]) * multiplier.repeat(2)
    sampling_rate = len(values) / (observer.row_count * len(multiplier))

    def compute_squared_error(value_range: tuple[Tensor, Tensor]) -> float:
        qparams = compute_input_qparams(*value_range, scheme)
        errors = [(qparams.fake_quantize(x) - x).square().sum() for x in (values, extremes)]
        return float(errors[0] + sampling_rate * errors[1])

    absmax = torch.maximum(-min_value, max_value)
    limits = (absmax * 0.9**index for index in range(CLIPPING_CANDIDATE_COUNT))
    candidates = ((min_value.clamp(min=-limit), max_value.clamp(max=limit)) for limit in limits)
    return min(candidates, key=compute_squared_error)
