"""Benchmarks of the cuda engine against bfloat16, torchao and bitsandbytes, in CUDA graphs."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from workbench.analysis.timing import Call, capture_cuda_graph
from workbench.bench.measure import WORKBENCH_LABEL, BenchmarkRow, measure_median_ms
from workbench.bench.models import TensorToTensor, iter_model_cases
from workbench.core.error_formatting import summarize_error
from workbench.core.metrics import compute_sqnr_db
from workbench.core.torch_internals import pytree
from workbench.engines.cuda import gpu
from workbench.quantization.qconfig import QConfig
from workbench.quantization.quantize import quantize
from workbench.runtime.backend import compile_graph

Runner = Callable[[Tensor], Tensor]
FLOAT_NAME = "bfloat16"
LINEAR_SHAPES = [
    (1, 4096, 4096),
    (1, 11008, 4096),
    (16, 11008, 4096),
    (512, 4096, 4096),
    (4096, 3072, 768),
    (4096, 4096, 4096),
]
COLD_WEIGHT_BYTES = 2**28  # int8 weights read per call: several times any GPU's L2 cache
# By model type: the default config, which is that of Llama-7B or of XLM-R base, with fewer layers.
TRANSFORMER_CASES = {
    "llama": ({"num_hidden_layers": 2, "use_cache": False}, (4, 512)),
    "xlm-roberta": ({"num_hidden_layers": 4}, (64, 128)),
}


def _compile_model(model: nn.Module, **settings: object) -> Runner:
    return torch.compile(model, dynamic=False, **settings)  # type: ignore[call-overload]


def _create_torchao_runner(model: nn.Module) -> Runner:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(model := copy.deepcopy(model), Int8DynamicActivationInt8WeightConfig())
    return _compile_model(model)


def _create_bitsandbytes_runner(model: nn.Module) -> Runner:
    from bitsandbytes.nn import Linear8bitLt

    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                sizes = layer.in_features, layer.out_features, layer.bias is not None
                int8_layer = Linear8bitLt(*sizes, has_fp16_weights=False)
                int8_layer.load_state_dict(layer.state_dict())
                setattr(parent, name, int8_layer.to(layer.weight.device))  # which quantizes it
    return model


PEER_FACTORIES = {"torchao": _create_torchao_runner, "bitsandbytes": _create_bitsandbytes_runner}


class _IndependentLayers(nn.ModuleList):
    """Each layer has a separate input, so that no compiler shares work between them."""

    def forward(self, inputs: Tensor) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


class GpuBenchmark:
    def __init__(self, peers: Sequence[str], seconds: float) -> None:
        self.device = torch.device(gpu.DEVICE_TYPE)
        self._peers, self._seconds = [name for name in peers if name in PEER_FACTORIES], seconds

    def _move_to_gpu(self, x: Tensor) -> Tensor:
        return x.to(self.device, torch.bfloat16 if x.is_floating_point() else None)

    def _measure_case(
        self, case: str, model: nn.Module, runners: dict[str, Runner], x: Tensor
    ) -> BenchmarkRow:
        """Time `runners`, which include the float baseline, and the peers built from `model`."""
        calls: dict[str, Call] = {
            name: capture_cuda_graph(partial(runner, x), self.device)
            for name, runner in runners.items()
        }
        errors = {}
        for name in self._peers:
            try:
                calls[name] = capture_cuda_graph(
                    partial(PEER_FACTORIES[name](model), x), self.device
                )
            except Exception as error:  # not installed, or unable to run this shape
                errors[name] = summarize_error(error, include_type=True)
        outputs = {name: torch.cat(pytree.tree_leaves(call())) for name, call in calls.items()}
        reference_output = outputs.pop(FLOAT_NAME)
        sqnr_db = {
            name: compute_sqnr_db(reference_output, output) for name, output in outputs.items()
        }
        median_ms = measure_median_ms(calls, self._seconds, self.device)
        torch.compiler.reset()  # Dynamo would reach its recompile limit after a few cases
        return BenchmarkRow(case, median_ms, None, sqnr_db, errors)

    def _measure_linear(self, m: int, n: int, k: int) -> BenchmarkRow:
        layer_count = -(-COLD_WEIGHT_BYTES // max(n * k, COLD_WEIGHT_BYTES // 16))
        layers = (
            nn.Linear(k, n, device=self.device, dtype=torch.bfloat16) for _ in range(layer_count)
        )
        model = _IndependentLayers(layers).eval()
        x = self._move_to_gpu(torch.randn(layer_count, m, k))
        presets = {
            WORKBENCH_LABEL: "dynamic",
            f"{WORKBENCH_LABEL} weight-only": "weight-only",
            f"{WORKBENCH_LABEL} int4": "int4",
        }
        runners = {name: quantize(model, preset, engine="cuda") for name, preset in presets.items()}
        line = self._measure_case(
            f"linear {m}x{k} to {n}", model, {FLOAT_NAME: model, **runners}, x
        )
        return replace(line, ms={name: ms / layer_count for name, ms in line.ms.items()})

    def measure_linears(self) -> Iterator[BenchmarkRow]:
        lines = []
        for shape in LINEAR_SHAPES:
            lines.append(self._measure_linear(*shape))
            yield lines[-1]
        times = {name: [line.ms[name] for line in lines] for name in (WORKBENCH_LABEL, FLOAT_NAME)}
        peers = [[line.ms[name] for name in PEER_FACTORIES if name in line.ms] for line in lines]
        times |= {"the better peer": list(map(min, peers))} if all(peers) else {}
        means = {name: statistics.geometric_mean(values) for name, values in times.items()}
        yield BenchmarkRow("linears, geometric mean", means, None)

    def _measure_model(
        self, case: str, model: nn.Module, calibration: list[Tensor], x: Tensor
    ) -> BenchmarkRow:
        model = model.to(self.device, torch.bfloat16)
        qconfig = QConfig.preset("auto", min_sqnr_db=None)
        batches = list(map(self._move_to_gpu, calibration))
        quantized_model = quantize(model, qconfig, calibration=batches, engine="cuda")
        runners = {
            FLOAT_NAME: _compile_model(model),
            WORKBENCH_LABEL: _compile_model(quantized_model, backend=compile_graph),
        }
        return self._measure_case(case, model, runners, self._move_to_gpu(x))

    def measure_transformers(self) -> Iterator[BenchmarkRow]:
        """Time transformer layers with random weights, which are as fast as trained ones."""
        from transformers import AutoConfig, AutoModel

        for model_type, (settings, shape) in TRANSFORMER_CASES.items():
            config = AutoConfig.for_model(model_type, **settings)
            with self.device:
                model = TensorToTensor(AutoModel.from_config(config)).eval()
            calibration, x = torch.randint(3, config.vocab_size, (2, *shape))
            case = f"{config.num_hidden_layers} {model_type} layers {shape[0]}x{shape[1]}"
            yield self._measure_model(case, model, [calibration], x)

    def measure_named_model(
        self, name: str, shapes: Sequence[tuple[int, int]]
    ) -> Iterator[BenchmarkRow]:
        for case, model, calibration, evaluation_batches in iter_model_cases(name, shapes):
            yield self._measure_model(case, model, calibration, evaluation_batches[0])
