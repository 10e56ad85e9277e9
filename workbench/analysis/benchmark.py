"""wb.benchmark: the latency of float and int8 models in eager, fused or Inductor mode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor, nn

from workbench.analysis.plots import charts
from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result, Row
from workbench.analysis.timing import Call, capture_cuda_graph, run_interleaved
from workbench.core.batches import (
    Batch,
    Batches,
    count_samples,
    iter_batches,
    run_model,
    unpack_arguments,
    use_eval_mode,
)
from workbench.core.error_formatting import summarize_error
from workbench.core.errors import ModelError, WorkbenchError
from workbench.core.modules import get_model_device, unwrap_compiled
from workbench.core.progress import track_progress
from workbench.core.torch_internals import pytree
from workbench.engines.torch_ao.models import build_dynamic_peer
from workbench.executors.local import get_cpu_name
from workbench.layers.base import Int8Layer
from workbench.quantization.qat import FakeQuantizedLayer
from workbench.runtime.fused_module import FusedModule, fuse


def _compile_with_inductor(model: nn.Module) -> nn.Module:
    # Dynamo limits recompilations per code object. With a shared one, it would fall back to eager
    # mode after a few benchmarks.
    def forward(*args: object, **kwargs: object) -> object:
        return model(*args, **kwargs)

    forward.__code__ = forward.__code__.replace()
    wrapper = nn.Module()
    wrapper.forward = torch.compile(forward, dynamic=False)
    return wrapper


class _CudaGraphModule(nn.Module):
    """Captures its first call and replays it, since a benchmark never changes the arguments."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = fuse(model)
        self.replay_graph: Call | None = None

    def forward(self, *args: object, **kwargs: object) -> object:
        if self.replay_graph is None:
            leaves = pytree.tree_leaves((args, kwargs))
            gpus = [leaf.device for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_cuda]
            if not gpus:
                raise ModelError("a CUDA graph needs the model and its inputs on a GPU")
            self.replay_graph = capture_cuda_graph(partial(self.model, *args, **kwargs), gpus[0])
        return self.replay_graph()


MODES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "eager": lambda model: model,
    "fused": fuse,
    "inductor": lambda model: _compile_with_inductor(unwrap_compiled(model)),
    "graphed": _CudaGraphModule,
}


@dataclass(frozen=True, repr=False)
class Benchmark(Result):
    """The latency of each candidate, which is one model in one mode."""

    samples_ms: Mapping[str, tuple[float, ...]]  # by candidate; the eager float model comes first
    quantized_names: tuple[str, ...]  # the names of the candidates that were built from `quantized`
    left_out: Mapping[str, str]  # the error of each candidate that could not run
    hardware: str
    batch_size: int

    def median_ms(self, name: str) -> float:
        """Return the median latency of one candidate.

        Args:
            name: A key of `samples_ms`.

        Returns:
            Milliseconds per call.
        """
        return float(np.median(self.samples_ms[name]))

    def speedup(self, name: str, over: str | None = None) -> float:
        """Return the speedup of one candidate over another.

        Args:
            name: A key of `samples_ms`.
            over: The baseline's key. The default is the eager float model.

        Returns:
            The median latency of `over` divided by that of `name`.
        """
        return self.median_ms(over or next(iter(self.samples_ms))) / self.median_ms(name)

    @property
    def best_speedup(self) -> float:
        """The speedup of the fastest quantized candidate over the eager float model."""
        return max(map(self.speedup, self.quantized_names))

    def _compute_quartiles(self, name: str) -> list[float]:
        return np.percentile(self.samples_ms[name], (25, 75)).tolist()

    def _describe_speedup(self, name: str, baseline_name: str) -> str:
        q1, q3 = self._compute_quartiles(name)
        baseline_q1, baseline_q3 = self._compute_quartiles(baseline_name)
        if q1 <= baseline_q3 and baseline_q1 <= q3:
            return f"shows no clear difference from {baseline_name}"
        return f"is {self.speedup(name, baseline_name):.2f} times as fast as {baseline_name}"

    def headline(self) -> str:
        fastest_name = min(self.quantized_names, key=self.median_ms)
        baseline_names = [name for name in self.samples_ms if name not in self.quantized_names]
        # The eager float model, and the fastest baseline if that is another one.
        reported_names = dict.fromkeys([baseline_names[0], min(baseline_names, key=self.median_ms)])
        speedups = [self._describe_speedup(fastest_name, name) for name in reported_names]
        errors = "".join(f" {name} is left out: {error}." for name, error in self.left_out.items())
        return f"{fastest_name} {' and '.join(speedups)}, on {self.hardware}.{errors}"

    def table(self) -> list[Row]:
        return [
            {
                "contender": name,
                "median ms": self.median_ms(name),
                "first quartile": self._compute_quartiles(name)[0],
                "third quartile": self._compute_quartiles(name)[1],
                "samples/s": 1e3 * self.batch_size / self.median_ms(name),
                "speed-up": self.speedup(name),
                "calls": len(samples),
            }
            for name, samples in self.samples_ms.items()
        ]

    def plot(self) -> Plot:
        return charts.plot_latencies(self.samples_ms, self.quantized_names)


def _get_default_label(model: nn.Module) -> str:
    engines = {layer.engine for layer in model.modules() if isinstance(layer, Int8Layer)}
    names = sorted(
        engine.name + (", layer by layer" if engine.is_torch_ao else "") for engine in engines
    )
    return f"int8 ({', '.join(names)})" if engines else "quantized"


def _label_models(
    models: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
) -> dict[str, nn.Module]:
    if isinstance(models, Mapping):
        return dict(models)
    models_by_label: dict[str, nn.Module] = {}
    for index, model in enumerate([models] if isinstance(models, nn.Module) else models, 1):
        label = _get_default_label(model)
        models_by_label[f"{label} #{index}" if label in models_by_label else label] = model
    return models_by_label


def _create_factories(
    label: str, model: nn.Module, modes: Sequence[str]
) -> dict[str, Callable[[], nn.Module]]:
    """Return a factory for `model` in each of `modes`, by candidate name."""
    if isinstance(model, FusedModule):
        model = unwrap_compiled(model)
    return {
        label if mode == "eager" else f"{label} {mode}": partial(MODES[mode], model)
        for mode in modes
    }


def _build_candidates(
    factories: Mapping[str, Callable[[], nn.Module]], batch: Batch
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Return the candidates whose first call on `batch` succeeds, and the errors of the rest."""
    candidates, errors = {}, {}
    for name, create_candidate in track_progress(factories.items(), "Preparing"):
        try:
            run_model(candidate := create_candidate(), batch)
            if isinstance(candidate, FusedModule) and (fallbacks := candidate.report().fallbacks):
                raise ModelError(fallbacks[0])
            candidates[name] = candidate
        except Exception as error:  # one candidate's failure must not abort the benchmark
            errors[name] = summarize_error(error.__cause__ or error)
    return candidates, errors


def benchmark(
    model: nn.Module,
    quantized: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
    inputs: Batches,
    *,
    modes: Sequence[str] = ("eager", "fused"),
    threads: Sequence[int] | None = None,
    peers: bool = True,
    seconds: float = 3.0,
    on_round: Callable[[Benchmark], None] | None = None,
) -> Benchmark:
    """Measure the latency of a float model, its quantized versions and torch.ao, interleaved.

    Args:
        model: The float model. It is always timed in eager mode too, as the baseline.
        quantized: A model from `wb.quantize` or `wb.convert`, a list of them, or a mapping from
            labels to them.
        inputs: An iterable of batches, of which only the first is used.
        modes: How to run each model: any of "eager", "fused" (`wb.fuse`), "inductor"
            (`torch.compile`) and, on a GPU, "graphed" (the fused model in a CUDA graph).
        threads: The thread counts to measure. The default is torch's current count.
        peers: Whether to time torch.ao's dynamic quantization too. It applies only on the CPU.
        seconds: The approximate total measurement time, divided among the candidates.
        on_round: Called with the partial result after each round.

    Returns:
        A result with `headline()`, `table()` and `plot()`: each candidate's median latency,
        quartiles and throughput. `.left_out` has the error of each one that could not run.
    """
    args, kwargs = unpack_arguments(model, next(iter_batches(inputs, "Benchmark")))
    batch = kwargs or args  # unpacked with the signature of `model`, which a wrapper hides
    quantized_models = _label_models(quantized)
    if not quantized_models or any(
        isinstance(module, FakeQuantizedLayer)
        for quantized_model in quantized_models.values()
        for module in quantized_model.modules()
    ):
        raise ModelError("Only real int8 is timed. Pass a model from wb.quantize or wb.convert.")
    thread_counts = list(threads or [torch.get_num_threads()])
    has_valid_counts = all(type(count) is int and count > 0 for count in thread_counts)
    if not modes or not set(modes) <= set(MODES) or not has_valid_counts:
        raise WorkbenchError(
            f"modes must be one or more of {list(MODES)}, and threads must be positive integers. "
            f"Got modes={modes!r} and threads={threads!r}."
        )
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), "float")
    float_label = str(dtype).removeprefix("torch.")
    device = get_model_device(model) or torch.device("cpu")
    unit = "thread" if thread_counts == [1] else "threads"
    hardware = f"{get_cpu_name()} with {' or '.join(map(str, thread_counts))} {unit}"
    if device.type != "cpu":
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
        peers = False  # torch.ao has no GPU kernels

    baseline_factories = (
        {float_label: lambda: model}
        | _create_factories(float_label, model, modes)
        | ({"torch.ao": partial(build_dynamic_peer, model)} if peers else {})
    )
    quantized_factories = {
        name: factory
        for label, quantized_model in quantized_models.items()
        for name, factory in _create_factories(label, quantized_model, modes).items()
    }
    with use_eval_mode(model, *quantized_models.values()), torch.no_grad():
        for module in (model, *quantized_models.values()):
            run_model(module, batch)
        candidates, errors = _build_candidates(baseline_factories | quantized_factories, batch)
        if not candidates.keys() & quantized_factories:
            raise ModelError(f"No quantized model runs with modes={modes!r}: {errors}")
        entries = {
            name if len(thread_counts) == 1 else f"{name}, {count} threads": (name, count)
            for count in thread_counts
            for name in candidates
        }
        calls: dict[str, Call] = {
            key: partial(candidates[name], *args, **kwargs) for key, (name, _) in entries.items()
        }
        quantized_names = tuple(
            key for key, (name, _) in entries.items() if name in quantized_factories
        )
        thread_counts_by_key = {key: count for key, (_, count) in entries.items()}
        for samples in run_interleaved(calls, seconds, thread_counts_by_key, device=device):
            result = Benchmark(
                MappingProxyType(samples),
                quantized_names,
                MappingProxyType(errors),
                hardware,
                count_samples(batch),
            )
            if on_round:
                on_round(result)
    return result
