"""Compile the engine's kernels for a named GPU, without one, and print their resource usage.

Run `python -m tests.cuda.ahead_of_time H100 [CASE ...]`. The ops run on meta tensors, so Triton
sees the tiles, alignments and constants of a real call.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch

from tests.cuda import gpus
from workbench.core.activation import Activation
from workbench.engines.cuda import gpu, ops
from workbench.engines.cuda.layout import MatrixSpec
from workbench.engines.layer_params import Scheme

INSTRUCTION_PATTERN = (
    r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|cp\.async|ld\.global|st\.global|fma|div)[\w.:]*"
)
GELU, SILU, RELU = (
    activation.to_list()
    for activation in (Activation("gelu"), Activation("swish"), Activation(slope=0))
)
W8A8, STATIC = Scheme(), Scheme(input_mode="static")
INT8 = Scheme(input_mode="float")
INT4 = Scheme(input_mode="float", weight_bits=4, group_size=64, weight_symmetric=False)


def create_meta_tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def create_layer(scheme, out_channels, tap_length, **spec_fields):
    spec = MatrixSpec(
        scheme=scheme,
        out_channels=out_channels,
        tap_length=tap_length,
        **{"in_channels": tap_length, **spec_fields},
    )
    return create_meta_tensor(spec.offsets.end, dtype=torch.uint8), spec.text


def run_linear(m, n, k, scheme=W8A8, dtype=torch.bfloat16):
    ops.linear(create_meta_tensor(m, k, dtype=dtype), *create_layer(scheme, n, k))


def run_sibling_linears(m, n, k, norm):
    (packed, spec_text), norm_weight = create_layer(W8A8, n, k), create_meta_tensor(k)
    norm = norm, norm_weight, norm_weight if norm == "layer" else None, 1e-5
    ops.linears(
        create_meta_tensor(m, k),
        [packed] * 3,
        "\n".join([spec_text] * 3),
        True,
        [],
        None,
        *norm,
        None,
        [],
    )


def run_down_projection(m, n, k, activation, is_gated):
    (packed, spec_text), gate = (
        create_layer(W8A8, n, k),
        create_meta_tensor(m, k) if is_gated else None,
    )
    no_norm = "none", None, None, 0.0
    ops.linears(
        create_meta_tensor(m, k),
        [packed],
        spec_text,
        False,
        activation,
        gate,
        *no_norm,
        create_meta_tensor(m, n),
        [],
    )


def run_conv(scheme, in_channels, out_channels, groups=1, memory_format=torch.channels_last):
    x = create_meta_tensor(32, in_channels, 56, 56).contiguous(memory_format=memory_format)
    weights = create_layer(
        scheme,
        out_channels,
        in_channels // groups,
        tap_count=9,
        groups=groups,
        in_channels=in_channels,
    )
    is_channels_last, batch_norm_params = (
        memory_format == torch.channels_last,
        [create_meta_tensor(out_channels)] * 4,
    )
    ops.conv(
        x, *weights, [3, 1, 1, 1, 1] * 2, is_channels_last, batch_norm_params, 1e-5, None, RELU
    )


def run_batched_gemm():
    ops.batched_sums(*[create_meta_tensor(48, 512, 64, dtype=torch.int8)] * 2, -1)


def run_embedding():
    ops.embedding(
        create_meta_tensor(8, dtype=torch.int64),
        *create_layer(INT4, 99, 768, in_channels=0),
        torch.bfloat16,
    )


CASES = {
    "square": partial(run_linear, 4096, 4096, 4096),
    "decode": partial(run_linear, 16, 11008, 4096),
    "llama-qkv": partial(run_sibling_linears, 2048, 4096, 4096, "rms"),
    "bert-down": partial(run_down_projection, 8192, 768, 3072, GELU, False),
    "int4": partial(run_linear, 1, 11008, 4096, INT4),
    "conv": partial(run_conv, W8A8, 128, 128),
    "depthwise": partial(run_conv, STATIC, 96, 96, 96),
    "batched": run_batched_gemm,
    "embedding": run_embedding,
}
# Too slow for CI. Pass their names, or `all`.
EXTRA_CASES = {
    "llama-down": partial(run_down_projection, 2048, 4096, 11008, SILU, True),
    "bert-qkv": partial(run_sibling_linears, 8192, 768, 768, "layer"),
    "medium": partial(run_linear, 512, 4096, 4096),
    "narrow": partial(run_linear, 1, 4096, 4096),
    "32-rows": partial(run_linear, 32, 32000, 4096),
    "tiny": partial(run_linear, 1, 1, 1, dtype=torch.float64),
    "ragged": partial(run_linear, 77, 1001, 333, Scheme(weight_symmetric=False), torch.float32),
    "long": partial(run_linear, 300, 4096, 140_000, Scheme(input_symmetric=True)),
    "widest-row": partial(run_down_projection, 2048, 8192, 28672, SILU, True),
    "per-tensor": partial(run_linear, 128, 768, 768, Scheme(input_mode="tensor"), torch.float16),
    "int8-weights": partial(run_linear, 1, 11008, 4096, INT8),
    "int8-prompt": partial(run_linear, 2048, 4096, 4096, INT8),
    "int4-prompt": partial(run_linear, 2048, 4096, 4096, INT4, torch.float16),
    "int4-float32": partial(run_linear, 100, 768, 768, INT4, torch.float32),
    "int4-tiny": partial(run_linear, 1, 3, 5, INT4, torch.float32),
    "stem": partial(run_conv, STATIC, 3, 64, memory_format=torch.contiguous_format),
    "grouped": partial(run_conv, Scheme(weight_symmetric=False), 24, 48, 2),
}


def describe_kernel(kernel):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        dump_command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = dict(
            re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(dump_command, text=True))
        )
    return {
        "kernel": kernel.name,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "instructions": sorted(set(re.findall(INSTRUCTION_PATTERN, kernel.asm["ptx"]))),
    }


def enable_compile_only_mode(properties):
    """Make every later launch only compile. Return the list that collects the compiled kernels."""
    os.environ.pop("TRITON_INTERPRET", None)
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 10 * properties.capability[0] + properties.capability[1], 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    compiled_kernels, original_run = [], triton.JITFunction.run

    def compile_kernel(self, *args, warmup, **kwargs):
        compiled_kernels.append(original_run(self, *args, warmup=True, **kwargs))

    triton.JITFunction.run = compile_kernel
    gpu.DEVICE_TYPE, gpu.get_gpu_properties = "meta", lambda device: properties
    return compiled_kernels


def main(gpu_name, *case_names):
    compiled_kernels, cases = enable_compile_only_mode(getattr(gpus, gpu_name)), CASES | EXTRA_CASES
    for name in cases if case_names == ("all",) else case_names or CASES:
        compiled_kernels.clear()
        cases[name]()
        for kernel in dict.fromkeys(compiled_kernels):
            print(json.dumps({"case": name, **describe_kernel(kernel)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
