"""Finds the layers that must stay in float for the output to reach a minimum SQNR."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain

import torch
from torch import Tensor, nn

from workbench.core.batches import Batch, copy_batch, get_named_arguments, run_model
from workbench.core.metrics import OutputMeters, get_float_outputs, to_decibels
from workbench.core.model_state import preserve_state
from workbench.core.progress import track_progress
from workbench.quantization.groups import LayerGroup
from workbench.quantization.prepared_model import PreparedModel
from workbench.quantization.stats import CalibrationStats

SEARCH_PASS_COUNT = 10  # over the calibration data, that the search may cost
MARGIN_DB = 6  # a model that misses the minimum on its calibration data does worse on new data


class ErrorEvaluator:
    """Measures the worst output's error on `batches`, with a subset of the layers in int8."""

    def __init__(
        self,
        prepared: PreparedModel,
        int8_layers: Mapping[str, nn.Module],
        batches: Sequence[Batch],
    ) -> None:
        self._prepared, self.int8_layers, self._batches = prepared, int8_layers, batches
        # Copies, since a model may return a buffer that its next call writes to.
        self._reference_outputs = list(map(copy_batch, self._iter_outputs((), len(batches))))

    def get_mixed_model(self, int8_names: Iterable[str]) -> nn.Module:
        """Return the prepared model, changed in place to have just these layers in int8."""
        return self._prepared.set_layers({name: self.int8_layers[name] for name in int8_names})

    def _iter_outputs(
        self, int8_names: Iterable[str], batch_count: int
    ) -> Iterator[dict[str, Tensor]]:
        with preserve_state(model := self.get_mixed_model(int8_names)):
            for batch in self._batches[:batch_count]:
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(0)  # a model may draw noise in eval mode
                    output = run_model(model, batch)
                yield get_float_outputs(output, get_named_arguments(model, batch))

    def measure_relative_noise(
        self, int8_names: Iterable[str], batch_count: int | None = None
    ) -> float:
        meters = OutputMeters()
        all_outputs = self._iter_outputs(int8_names, batch_count or len(self._batches))
        for index, outputs in enumerate(all_outputs):
            expected = self._reference_outputs[index]
            if [x.shape for x in outputs.values()] != [x.shape for x in expected.values()]:
                return 1.0
            meters.add(expected, outputs)
        return meters.worst.relative_noise

    def measure_sqnr_db(self, int8_names: Iterable[str]) -> float:
        return to_decibels(1, self.measure_relative_noise(int8_names))


class SensitivityRanking:
    """Units of layer names, from the one that costs the most accuracy for the time that it saves.

    Args:
        evaluator: Measures the error that each unit causes by itself.
        groups: Siblings share a unit. With little data neighbours do too, to bound the time.
        stats: Gives the multiply-adds of each layer.
        pass_count: How many passes over the calibration data the ranking may cost.
        includes_size_cost: Whether a unit's share of the weights counts like that of the MACs.
    """

    def __init__(
        self,
        evaluator: ErrorEvaluator,
        groups: Sequence[LayerGroup],
        stats: CalibrationStats,
        pass_count: int,
        includes_size_cost: bool = False,
    ) -> None:
        sorted_groups = sorted(groups, key=lambda group: group.observer is not None)
        units = [group.names for group in sorted_groups]
        call_budget = pass_count * stats.batch_count
        merged_count = max(1, -(-len(units) // call_budget))
        units = [list(chain(*merged)) for merged in batched(units, merged_count, strict=False)]
        total_mac_count = stats.mac_counts.total()
        min_cost = 1 + total_mac_count / max(len(units), 1) / 10
        weight_counts = {
            plan.name: plan.layer.module.weight.numel() for group in groups for plan in group.plans
        }
        cost_per_weight = includes_size_cost * total_mac_count / max(sum(weight_counts.values()), 1)

        def measure_noise_per_cost(unit: list[str]) -> float:
            cost = sum(
                stats.mac_counts[name] + cost_per_weight * weight_counts[name] for name in unit
            )
            batch_count = max(1, call_budget // len(units))
            return evaluator.measure_relative_noise(unit, batch_count) / (min_cost + cost)

        tracked_units = track_progress(units, "Finding sensitive layers")
        scores = list(map(measure_noise_per_cost, tracked_units))
        self.units = [units[i] for i in sorted(range(len(units)), key=lambda i: -scores[i])]

    def get_worst_names(self, unit_count: int) -> list[str]:
        return list(chain(*self.units[:unit_count]))

    def get_remaining_names(self, unit_count: int) -> list[str]:
        return list(chain(*self.units[unit_count:]))

    def find_min_unit_count(self, is_sufficient: Callable[[int], bool], start: int = 0) -> int:
        """Return the smallest count of the worst units that `is_sufficient` to keep in float."""
        return bisect.bisect_left(range(len(self.units)), True, lo=start, key=is_sufficient)


def find_sensitive_layers(
    evaluator: ErrorEvaluator,
    groups: Sequence[LayerGroup],
    stats: CalibrationStats,
    min_sqnr_db: float,
) -> list[str]:
    if evaluator.measure_sqnr_db(evaluator.int8_layers) >= min_sqnr_db:
        return []
    ranking = SensitivityRanking(evaluator, groups, stats, SEARCH_PASS_COUNT)

    def is_sufficient(unit_count: int) -> bool:
        sqnr_db = evaluator.measure_sqnr_db(ranking.get_remaining_names(unit_count))
        return sqnr_db >= min_sqnr_db + MARGIN_DB

    return ranking.get_worst_names(ranking.find_min_unit_count(is_sufficient, 1))
