"""The cuda operators. Each keeps its input's float dtype, and takes a `MatrixSpec` as text."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import EngineError, make_gpu_memory_error
from workbench.core.window import Window
from workbench.engines import shapes
from workbench.engines.cuda import gpu
from workbench.engines.cuda.layout import MatrixSpec, parse_spec
from workbench.engines.packing import LAYOUT_MISMATCH_MESSAGE
from workbench.engines.reference import require_size

MAX_SIBLING_COUNT = 3
MAX_ROW_COUNT = 2**29  # so that the rows of all siblings are counted in an int32

# Programs from torch.export store the names of operators and arguments, so these never change.
SCHEMAS = {
    "linears": (
        "(Tensor x, Tensor[] packed, str specs, bool keep, float[] before, Tensor? gate, str norm, "
        "Tensor? gain, Tensor? shift, float epsilon, Tensor? residual, float[] after) -> Tensor[]"
    ),
    "linear": "(Tensor x, Tensor packed, str spec) -> Tensor",
    "integer_sums": "(Tensor codes, Tensor packed, str spec) -> Tensor",
    "batched_sums": "(Tensor a, Tensor b, SymInt engine) -> Tensor",
    "conv": (
        "(Tensor x, Tensor packed, str spec, SymInt[] slides, bool channels_last, "
        "Tensor[] statistics, float epsilon, Tensor? residual, float[] activation) -> Tensor"
    ),
    "embedding": "(Tensor indices, Tensor packed, str spec, ScalarType dtype) -> Tensor",
}
OPS = SimpleNamespace()
_library = torch.library.Library("workbench_cuda", "DEF")


@cache
def _import_kernels() -> Any:
    return import_module("workbench.engines.cuda.kernels")


def _register_op(
    fake_kernel: Callable[..., Any],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register an operator under its function's name. `fake_kernel` allocates its outputs.

    Library.impl has less overhead per call than custom_op.
    """

    def register_implementation(implementation: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(implementation)
        def run_on_input_device(x: Tensor, *arguments: Any) -> Any:
            try:
                with torch.cuda.device_of(x):  # Triton launches on the current device
                    return implementation(x, *arguments)
            except torch.OutOfMemoryError as error:
                raise make_gpu_memory_error(error) from error

        name = implementation.__name__
        _library.define(name + SCHEMAS[name])
        _library.impl(name, run_on_input_device, "CompositeExplicitAutograd")
        torch.library.register_fake(f"workbench_cuda::{name}", fake_kernel, lib=_library)
        setattr(OPS, name, getattr(torch.ops.workbench_cuda, name).default)
        return implementation

    return register_implementation


def _require_one_gpu(x: Tensor, other: Tensor) -> None:
    if x.device != other.device or x.device.type != gpu.DEVICE_TYPE:
        raise EngineError(
            f"The cuda engine needs a layer and its input on one GPU, but they are on "
            f"{other.device} and {x.device}. Move the model and the input with .to(device)."
        )


def _parse_and_check_spec(x: Tensor, packed: Tensor, spec_text: str) -> MatrixSpec:
    spec = parse_spec(spec_text)
    _require_one_gpu(x, packed)
    if packed.shape != (spec.offsets.end,) or packed.dtype != torch.uint8:
        raise ValueError(LAYOUT_MISMATCH_MESSAGE)
    return spec


def _check_row_count(row_count: int) -> None:
    if row_count > MAX_ROW_COUNT:
        raise EngineError(
            f"The cuda engine takes at most {MAX_ROW_COUNT} rows or pixels, got {row_count}. "
            "Split the batch."
        )


def _to_matrix(x: Tensor) -> Tensor:
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def _make_contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _create_linear_output(x: Tensor, packed: Tensor, spec_text: str) -> Tensor:
    return shapes.linear(x, packed, parse_spec(spec_text).out_channels)


def _create_linears_outputs(
    x: Tensor, packed: list[Tensor], spec_texts: str, returns_prologue: bool, *_: Any
) -> list[Tensor]:
    outputs = [
        _create_linear_output(x, *layer)
        for layer in zip(packed, spec_texts.splitlines(), strict=True)
    ]
    return [*outputs, x.new_empty(x.shape)] if returns_prologue else outputs


@_register_op(_create_linears_outputs)
def linears(
    x: Tensor,
    packed: list[Tensor],
    spec_texts: str,
    returns_prologue: bool,
    input_activation: Sequence[float],
    gate: Tensor | None,
    norm_kind: str,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    output_activation: Sequence[float],
) -> list[Tensor]:
    """Compute output_activation(layer(h) + residual) for each sibling layer.

    The prologue is h = norm(input_activation(x) * gate). With `returns_prologue`, h is the last
    output. `spec_texts` has one line per layer.
    """
    layers = [
        (layer_packed, _parse_and_check_spec(x, layer_packed, spec_text))
        for layer_packed, spec_text in zip(packed, spec_texts.splitlines(), strict=True)
    ]
    first_packed, spec = layers[0]
    require_size(x.shape[-1] if x.dim() else 0, spec.k, "features")
    outputs = _create_linears_outputs(x, packed, spec_texts, returns_prologue)
    if x.numel() == 0:
        return outputs
    _check_row_count(x.numel() // spec.k)
    kernels = _import_kernels()
    has_prologue = returns_prologue or input_activation or gate is not None or norm_kind != "none"
    assert spec.supports_prologue or (not has_prologue and len(layers) == 1)
    if spec.supports_prologue or spec.is_weight_only:
        prologue = kernels.rows.Prologue(
            input_activation,
            None if gate is None else _to_matrix(gate),
            norm_kind,
            _make_contiguous(norm_weight),
            _make_contiguous(norm_bias),
            epsilon,
            outputs[-1] if returns_prologue else None,
        )
        gemm_input = kernels.rows.prepare_rows(_to_matrix(x), layers, prologue)
    else:
        gemm_input = kernels.images.quantize_images(
            _to_matrix(x)[..., None, None], first_packed, spec
        )
    epilogue = kernels.gemm.Epilogue(output_activation, _make_contiguous(residual))
    for slot, layer in enumerate(layers):
        kernels.gemm.launch_linear(gemm_input, *layer, outputs[slot], epilogue, first_packed, slot)
    return outputs


@_register_op(_create_linear_output)
def linear(x: Tensor, packed: Tensor, spec_text: str) -> Tensor:
    return linears(x, [packed], spec_text, False, (), None, "none", None, None, 0.0, None, ())[0]


def _create_sums_output(quantized_input: Tensor, packed: Tensor, spec_text: str) -> Tensor:
    return shapes.integer_sums(quantized_input, packed, parse_spec(spec_text).out_channels)


@_register_op(_create_sums_output)
def integer_sums(quantized_input: Tensor, packed: Tensor, spec_text: str) -> Tensor:
    """Return the accumulators of uint8 `quantized_input` and the weights, from the GEMM kernel."""
    spec, kernels = _parse_and_check_spec(quantized_input, packed, spec_text), _import_kernels()
    require_size(quantized_input.shape[1], spec.k, "features")
    out = shapes.integer_sums(quantized_input, packed, spec.out_channels)
    signed_input = torch.nn.functional.pad(
        (quantized_input ^ 128).view(torch.int8), (0, spec.padded_tap_length - spec.k)
    )
    qparams = torch.full(
        (len(quantized_input), 2), -128, dtype=torch.float32, device=quantized_input.device
    )
    if out.numel():
        gemm_input = kernels.rows.GemmInput(signed_input.contiguous(), qparams)
        kernels.gemm.launch_linear(gemm_input, packed, spec, out, kernels.gemm.Epilogue())
    return out


def _create_batched_output(a: Tensor, b: Tensor, engine_id: int) -> Tensor:
    return a.new_empty(a.shape[0], a.shape[1], b.shape[1], dtype=torch.int32)


@_register_op(_create_batched_output)
def batched_sums(a: Tensor, b: Tensor, engine_id: int) -> Tensor:
    _require_one_gpu(a, b)
    if a.shape[::2] != b.shape[::2] or not a.dtype == b.dtype == torch.int8:
        raise RuntimeError(
            f"a and b must be int8 with shapes [batch, m, k] and [batch, n, k], got {a.dtype} "
            f"{list(a.shape)} and {b.dtype} {list(b.shape)}."
        )
    out = _create_batched_output(a, b, engine_id)
    if not (a.numel() and b.numel()):
        return out.zero_()
    _import_kernels().batched.compute_batched_gemm(a, b, out)
    return out


def _create_conv_output(
    x: Tensor,
    packed: Tensor,
    spec_text: str,
    window_params: list[int],
    channels_last: bool,
    *_: Any,
) -> Tensor:
    memory_format = shapes.get_memory_format(channels_last)
    shape = shapes.get_windowed_shape(
        x, parse_spec(spec_text).out_channels, Window.from_list(window_params)
    )
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)


@_register_op(_create_conv_output)
def conv(
    x: Tensor,
    packed: Tensor,
    spec_text: str,
    window_params: list[int],
    channels_last: bool,
    batch_norm_params: list[Tensor],
    epsilon: float,
    residual: Tensor | None,
    activation: Sequence[float],
) -> Tensor:
    """Compute activation(batch_norm(conv(x)) + residual).

    `batch_norm_params` is empty, or holds mean and variance, then optionally weight and bias.
    """
    spec, kernels = _parse_and_check_spec(x, packed, spec_text), _import_kernels()
    require_size(x.shape[1], spec.in_channels, "channels")
    window = Window.from_list(window_params)
    if min(shapes.get_windowed_shape(x, 1, window)[2:]) < 1:
        raise RuntimeError(f"The padded input, of {list(x.shape[2:])}, is smaller than the kernel.")
    out = _create_conv_output(x, packed, spec_text, window_params, channels_last)
    if out.numel() == 0:
        return out
    _check_row_count(max(out.numel() // spec.out_channels, x.numel() // spec.in_channels))
    if residual is not None and residual.stride() != out.stride():
        residual = torch.empty_like(out).copy_(residual)
    gemm_input = kernels.images.quantize_images(
        x, packed, spec, (*window.pad_sizes[2:], *window.pad_sizes[:2])
    )
    contiguous_params = [tensor.contiguous() for tensor in batch_norm_params]
    epilogue = kernels.gemm.Epilogue(activation, residual, contiguous_params, epsilon)
    kernels.gemm.launch_conv(gemm_input, packed, spec, out, epilogue, window)
    return out


def _create_embedding_output(
    indices: Tensor, packed: Tensor, spec_text: str, dtype: torch.dtype
) -> Tensor:
    return indices.new_empty(*indices.shape, parse_spec(spec_text).k, dtype=dtype)


@_register_op(_create_embedding_output)
def embedding(indices: Tensor, packed: Tensor, spec_text: str, dtype: torch.dtype) -> Tensor:
    """Gather rows. As in torch, an index out of range triggers a device-side assertion."""
    spec = _parse_and_check_spec(indices, packed, spec_text)
    out = _create_embedding_output(indices, packed, spec_text, dtype)
    if out.numel():
        _import_kernels().lookup.gather_embeddings(indices, packed, spec, out)
    return out
