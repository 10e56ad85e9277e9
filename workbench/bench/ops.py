"""Times single operators: float to float, except the elementwise ones, which are uint8 to uint8."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.analysis.timing import Call
from workbench.bench import elementwise
from workbench.bench.measure import (
    FLOAT_GEMM,
    WORKBENCH_LABEL,
    BenchmarkRow,
    compute_share_of_peak,
    measure_median_ms,
)
from workbench.engines.interface import Engine
from workbench.engines.packing import read_header
from workbench.engines.shapes import get_memory_format
from workbench.engines.torch_ao.models import (
    build_dynamic_peer,
    build_elementwise_peer,
    build_static_peer,
)
from workbench.graph.ops.attention import Attention, HeadLayout
from workbench.quantization.qconfig import QConfig
from workbench.quantization.quantize import quantize

LINEAR_SHAPES = [
    (1, 3072, 768),
    (16, 3072, 768),
    (128, 768, 768),
    (128, 3072, 768),
    (1024, 768, 3072),
    (77, 1000, 333),
]
CONV_SHAPES = [(64, 64, 3, 56, 1), (256, 64, 1, 56, 1), (256, 256, 3, 14, 1), (96, 96, 3, 56, 96)]
ATTENTION_SHAPES = [(1, 12, 16, 32), (1, 12, 128, 64), (8, 12, 128, 64), (1, 6, 1500, 64)]
IMAGE_SHAPE = 1, 32, 224, 224
ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "cat": lambda *tensors: torch.cat(tensors, 1),
    "upsample": partial(functional.interpolate, scale_factor=2),
}


def _benchmark_layer(
    case: str, layer: nn.Module, x: Tensor, engine: Engine, seconds: float
) -> BenchmarkRow:
    model = nn.Sequential(layer).eval()
    is_linear = isinstance(layer, nn.Linear)
    # The modes that `auto` selects, set explicitly because it keeps a lone depthwise conv in float.
    activations = "dynamic" if is_linear else "static"
    qconfig = QConfig.preset("auto", activations=activations, min_sqnr_db=None)
    quantized_model = quantize(model, qconfig, calibration=[x], engine=engine.name)
    calls: dict[str, Call] = {
        "float32": partial(model, x),
        WORKBENCH_LABEL: partial(quantized_model, x),
    }
    with suppress(Exception):  # torch.ao may be unavailable
        peer = build_dynamic_peer(model) if is_linear else build_static_peer(model, [x])
        calls["torch.ao"] = partial(peer, x)
    ms, header = (
        measure_median_ms(calls, seconds),
        read_header(quantized_model.get_buffer("0.packed")),
    )
    return BenchmarkRow(
        case,
        ms,
        compute_share_of_peak(
            model(x).numel() * header.k,
            ms[WORKBENCH_LABEL],
            engine,
            header.int16_accumulation_length,
        ),
    )


def _benchmark_attention(
    shape: tuple[int, int, int, int], engine: Engine, seconds: float
) -> BenchmarkRow:
    batch_size, head_count, sequence_length, head_size = shape
    query, key, value = torch.randn(
        3, batch_size, sequence_length, head_count, head_size
    ).transpose(2, 3)
    call = Attention(
        query,
        key,
        value,
        None,
        HeadLayout(head_count, head_count, head_size, head_size),
        head_size**-0.5,
        False,
    )
    calls: dict[str, Call] = {
        "float32": partial(functional.scaled_dot_product_attention, query, key, value),
        WORKBENCH_LABEL: partial(call.get_op().default, *call.to_arguments()),
    }
    ms = measure_median_ms(calls, seconds)
    return BenchmarkRow(
        f"attention {shape}",
        ms,
        compute_share_of_peak(
            2 * query.numel() * sequence_length, ms[WORKBENCH_LABEL], engine, FLOAT_GEMM
        ),
    )


def _benchmark_elementwise(
    name: str, channel_count: int, channels_last: bool, engine: Engine, seconds: float
) -> BenchmarkRow:
    """Time one operator. Its peak is the speed at which torch copies the same number of bytes."""
    layout = get_memory_format(channels_last)
    operands = [
        torch.randn(IMAGE_SHAPE),
        3 * torch.rand(IMAGE_SHAPE[0], channel_count, *IMAGE_SHAPE[2:]),
    ]
    float_inputs = [
        x.contiguous(memory_format=layout) for x in operands[: 1 + (name != "upsample")]
    ]
    result = ELEMENTWISE_FUNCTIONS[name](*float_inputs)
    quantized_inputs = [elementwise.quantize_image(x, engine) for x in float_inputs]
    output_template = (
        quantized_inputs[0] if name == "upsample" else elementwise.quantize_image(result, engine)
    )
    call = elementwise.create_elementwise_call(
        name, quantized_inputs, output_template, channels_last
    )
    copy_buffer = torch.zeros((result.numel() + sum(x.numel() for x in float_inputs)) // 8)
    calls: dict[str, Call] = {
        "float32": partial(ELEMENTWISE_FUNCTIONS[name], *float_inputs),
        WORKBENCH_LABEL: partial(call.get_op().default, *call.to_arguments()),
        "copy": copy_buffer.clone,
    }
    with suppress(Exception):
        calls["torch.ao"] = build_elementwise_peer(name, float_inputs, result)
    ms = measure_median_ms(calls, seconds)
    case = f"{name} by one channel" if channel_count == 1 else name
    case += ", channels last" if channels_last else ", channels first"
    return BenchmarkRow(case, ms, ms.pop("copy") / ms[WORKBENCH_LABEL])


def run_benchmarks(engine: Engine, seconds: float) -> Iterator[BenchmarkRow]:
    for m, n, k in LINEAR_SHAPES:
        yield _benchmark_layer(
            f"linear {m}x{k} to {n}", nn.Linear(k, n), torch.randn(m, k), engine, seconds
        )
    for in_channels, out_channels, kernel_size, image_size, groups in CONV_SHAPES:
        conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, padding=kernel_size // 2, groups=groups
        )
        x = torch.randn(1, in_channels, image_size, image_size).contiguous(
            memory_format=torch.channels_last
        )
        kind = "depthwise" if groups > 1 else "conv"
        case = (
            f"{kind} {kernel_size}x{kernel_size}, {in_channels} to {out_channels} at {image_size}"
        )
        yield _benchmark_layer(case, conv, x, engine, seconds)
    for shape in ATTENTION_SHAPES:
        yield _benchmark_attention(shape, engine, seconds)
    for name, channel_count in (
        *((name, IMAGE_SHAPE[1]) for name in ELEMENTWISE_FUNCTIONS),
        ("mul", 1),
    ):
        for channels_last in (False, True):
            yield _benchmark_elementwise(name, channel_count, channels_last, engine, seconds)
