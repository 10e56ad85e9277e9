"""Times small models of the kinds for which int8 is most likely to be slower than float32."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from workbench.bench.measure import WORKBENCH_LABEL, BenchmarkRow, measure_median_ms
from workbench.bench.models import TensorToTensor
from workbench.engines.interface import Engine
from workbench.quantization.quantize import quantize
from workbench.runtime.fused_module import fuse

Case = tuple[str, nn.Module, Callable[[], Tensor]]


def _chain_with_relu(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())))[:-1]


def _build_mobilenet_block() -> nn.Module:
    depthwise = nn.Conv2d(144, 144, 3, padding=1, groups=144)
    return _chain_with_relu(nn.Conv2d(24, 144, 1), depthwise, nn.Conv2d(144, 24, 1))


def _build_encoder(width: int, head_count: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, head_count, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def _iter_cases() -> Iterator[Case]:
    def create_float_case(name: str, model: nn.Module, *shape: int) -> Case:
        return f"{name}, {'x'.join(map(str, shape))}", model, partial(torch.randn, shape)

    def create_index_case(name: str, layer: nn.Embedding | nn.EmbeddingBag, *shape: int) -> Case:
        _, model, _ = case = create_float_case(name, nn.Sequential(layer), *shape)
        return case[0], model, partial(torch.randint, layer.num_embeddings, shape)

    for row_count in (1, 4096):
        yield create_float_case(
            "MLP 16-32-4", _chain_with_relu(nn.Linear(16, 32), nn.Linear(32, 4)), row_count, 16
        )
    yield create_float_case(
        "MLP 3-128-3", _chain_with_relu(nn.Linear(3, 128), nn.Linear(128, 3)), 8192, 3
    )
    yield create_float_case(
        "MLP 333-777-101", _chain_with_relu(nn.Linear(333, 777), nn.Linear(777, 101)), 37, 333
    )
    for batch_size in (1, 10):
        yield create_float_case("MobileNet block", _build_mobilenet_block(), batch_size, 24, 56, 56)
    grouped = nn.Conv2d(128, 128, 3, padding=1, groups=32), nn.Conv2d(128, 256, 1)
    yield create_float_case(
        "ResNeXt block", _chain_with_relu(nn.Conv2d(256, 128, 1), *grouped), 1, 256, 56, 56
    )
    narrow = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1)
    yield create_float_case("convolutions 3-8-3", _chain_with_relu(*narrow), 1, 3, 256, 256)
    dilated = nn.Conv1d(64, 64, 5), nn.Conv1d(64, 64, 5, dilation=4)
    yield create_float_case("1-D convolutions", _chain_with_relu(*dilated), 1, 64, 4000)
    yield create_float_case(
        "1-D depthwise", _chain_with_relu(nn.Conv1d(256, 256, 31, groups=256)), 1, 256, 500
    )
    upsampling = nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.ConvTranspose2d(64, 3, 4, 2, 1)
    yield create_float_case(
        "transposed convolutions", _chain_with_relu(*upsampling), 1, 128, 32, 32
    )
    for batch_size in (1, 32):
        yield create_float_case(
            "LSTM 256", TensorToTensor(nn.LSTM(128, 256, 2)), 100, batch_size, 128
        )
    yield create_float_case("LSTM 32", TensorToTensor(nn.LSTM(8, 32)), 100, 64, 8)
    yield create_float_case(
        "GRU 128", TensorToTensor(nn.GRU(64, 128, bidirectional=True)), 200, 8, 64
    )
    yield create_index_case("embedding 16", nn.Embedding(100_000, 16), 8192)
    yield create_index_case("embedding bag 64", nn.EmbeddingBag(200_000, 64, mode="sum"), 512, 40)
    yield create_float_case("encoder", _build_encoder(64, 4), 1, 16, 64)
    yield create_float_case("encoder", _build_encoder(312, 12), 3, 77, 312)
    yield create_float_case("encoder", _build_encoder(256, 4), 1, 2048, 256)


def run_benchmarks(engine: Engine, seconds: float) -> Iterator[BenchmarkRow]:
    for case, model, create_input in _iter_cases():
        quantized_model = quantize(model.eval(), calibration=[create_input()], engine=engine.name)
        runners = {
            "float32": model,
            f"{WORKBENCH_LABEL} eager": quantized_model,
            WORKBENCH_LABEL: fuse(quantized_model),
        }
        x = create_input()
        calls = {name: partial(runner, x) for name, runner in runners.items()}
        yield BenchmarkRow(case, measure_median_ms(calls, seconds), None)
