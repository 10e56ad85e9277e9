"""The layer operators' schemas, and their fake kernels, which torch traces with."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from workbench.core.window import Window


def get_memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def allocate_images(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype = torch.float32
) -> Tensor:
    memory_format = get_memory_format(channels_last)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=memory_format)


def get_windowed_shape(x: Tensor, channel_count: int, window: Window) -> tuple[int, ...]:
    height = window.height.get_output_size(x.shape[2])
    return x.shape[0], channel_count, height, window.width.get_output_size(x.shape[3])


def get_overlapped_size(taps: Tensor, window: Window, output_padding: Sequence[int]) -> list[int]:
    """Return the height and width of a transposed convolution's output."""
    return [window[i].get_min_input_size(taps.shape[2 + i]) + output_padding[i] for i in (0, 1)]


def linear(x: Tensor, packed: Tensor, out_channels: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], out_channels)


def integer_sums(quantized_input: Tensor, packed: Tensor, out_channels: int) -> Tensor:
    return quantized_input.new_empty(quantized_input.shape[0], out_channels, dtype=torch.int64)


def batched_sums(a: Tensor, b: Tensor, engine_id: int) -> Tensor:
    return a.new_empty(a.shape[0], a.shape[1], b.shape[1], dtype=torch.int32)


def conv(
    x: Tensor,
    packed: Tensor,
    out_channels: int,
    window_params: list[int],
    channels_last: bool,
    *_: int,
) -> Tensor:
    shape = get_windowed_shape(x, out_channels, Window.from_list(window_params))
    return allocate_images(x, shape, channels_last)


def overlap(
    taps: Tensor,
    bias: Tensor | None,
    groups: int,
    window_params: list[int],
    output_padding: list[int],
    channels_last: bool,
    engine_id: int,
) -> Tensor:
    window = Window.from_list(window_params)
    size = get_overlapped_size(taps, window, output_padding)
    shape = taps.shape[0], taps.shape[1] // window.tap_count, *size
    return allocate_images(taps, shape, channels_last)


def embedding(indices: Tensor, packed: Tensor, width: int) -> Tensor:
    return indices.new_empty(*indices.shape, width, dtype=torch.float32)


def embedding_bag(
    indices: Tensor, offsets: Tensor, weights: Tensor | None, packed: Tensor, width: int, *_: int
) -> Tensor:
    return indices.new_empty(offsets.numel(), width, dtype=torch.float32)


def recurrent(gates: Tensor, packed: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return gates.new_empty(gates.shape[0], state.shape[2]), state.new_empty(state.shape)


def require_shape(x: Tensor, bounds: list[int]) -> Tensor:
    return x.new_empty(x.shape)


# Exported programs store the names of operators and of their arguments, so these never change.
LAYER_OP_SCHEMAS: dict[Callable[..., Any], str] = {
    linear: "(Tensor x, Tensor packed, SymInt outputs) -> Tensor",
    integer_sums: "(Tensor codes, Tensor packed, SymInt outputs) -> Tensor",
    batched_sums: "(Tensor a, Tensor b, SymInt engine) -> Tensor",
    conv: (
        "(Tensor x, Tensor packed, SymInt outputs, SymInt[] slides, bool channels_last, "
        "SymInt static_bits, bool dynamic_fallback=False) -> Tensor"
    ),
    embedding: "(Tensor indices, Tensor packed, SymInt width) -> Tensor",
    embedding_bag: (
        "(Tensor indices, Tensor starts, Tensor? factors, Tensor packed, SymInt width, "
        "SymInt pooling, SymInt skipped) -> Tensor"
    ),
}
COMPILED_ONLY_OPS: tuple[Callable[..., Any], ...] = recurrent, overlap, require_shape


def register_layer_ops(namespace: str, *kernels: Callable[..., Any]) -> None:
    """Define each of `kernels` as an operator, so that a traced graph holds it as one call."""
    fake_kernels = {fake_kernel.__name__: fake_kernel for fake_kernel in LAYER_OP_SCHEMAS}
    for kernel in kernels:
        name, fake_kernel = f"{namespace}::{kernel.__name__}", fake_kernels[kernel.__name__]
        op = torch.library.custom_op(
            name, kernel, mutates_args=(), schema=LAYER_OP_SCHEMAS[fake_kernel]
        )
        op.register_fake(fake_kernel)


def collect_ops(namespace: str, *functions: Callable[..., Any]) -> SimpleNamespace:
    """Look up the operators named like `functions` once, since torch.ops is slow on each call."""
    ops = getattr(torch.ops, namespace)
    return SimpleNamespace(
        **{function.__name__: getattr(ops, function.__name__).default for function in functions}
    )
