"""The code that Triton and ptxas generate for the kernels.

The operators run on meta tensors, which also shows that none reads a value back from the GPU.
"""

import json
import subprocess
import sys

import pytest

from tests.cuda import gpus
from tests.cuda.ahead_of_time import CASES
from tests.support import ROOT
from workbench.engines.cuda import tiles

pytestmark = pytest.mark.slow

GEMM_CASES = "square", "decode", "llama-qkv", "bert-down", "conv", "batched"


@pytest.fixture(scope="module")
def kernels_by_gpu(triton_installed):
    """The compiled kernels by GPU name, for sm_80 and sm_90."""
    command = [sys.executable, "-m", "tests.cuda.ahead_of_time"]
    processes = {
        gpu_name: subprocess.Popen([*command, gpu_name], cwd=ROOT, stdout=subprocess.PIPE)
        for gpu_name in ("A100", "H100")
    }
    outputs = {gpu_name: process.communicate()[0] for gpu_name, process in processes.items()}
    assert [process.returncode for process in processes.values()] == [0, 0]
    return {
        gpu_name: list(map(json.loads, lines.splitlines())) for gpu_name, lines in outputs.items()
    }


def get_gemm_instructions(kernels, case):
    gemm_kernels = [kernel for kernel in kernels if kernel["kernel"].endswith("gemm_kernel")]
    return next(
        " ".join(kernel["instructions"]) for kernel in gemm_kernels if kernel["case"] == case
    )


@pytest.mark.parametrize("gpu_name", ["A100", "H100"])
def test_kernels_fit_registers_and_shared_memory(kernels_by_gpu, gpu_name):
    assert {kernel["case"] for kernel in kernels_by_gpu[gpu_name]} == set(CASES)
    assert len({kernel["kernel"] for kernel in kernels_by_gpu[gpu_name]}) == 5
    for kernel in kernels_by_gpu[gpu_name]:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= getattr(gpus, gpu_name).shared_memory_bytes, kernel


@pytest.mark.parametrize("gpu_name", ["A100", "H100"])
@pytest.mark.parametrize("case", GEMM_CASES)
def test_gemms_use_int8_tensor_cores(kernels_by_gpu, gpu_name, case):
    instructions = get_gemm_instructions(kernels_by_gpu[gpu_name], case)
    family = "wgmma.mma_async" if gpu_name == "H100" and case != "decode" else "mma.sync"
    assert any(
        opcode.startswith(family) and ".s32.s8.s8" in opcode for opcode in instructions.split()
    )
    assert "cp.async" in instructions  # loads are pipelined ahead of the matrix instructions
    assert "fma" not in instructions  # it would round differently from the CPU


def test_hopper_loads_large_tiles_through_descriptors(kernels_by_gpu):
    assert "cp.async.bulk.tensor" in get_gemm_instructions(kernels_by_gpu["H100"], "square")


@pytest.mark.parametrize(
    "properties", [gpus.A100, gpus.RTX_4090, gpus.H100], ids=lambda properties: properties.name
)
def test_all_row_counts_share_at_most_seven_tiles(properties):
    chosen_tiles = {tiles.choose_int8_tile(m, 4096, 4096, 1, properties) for m in range(1, 5000, 3)}
    assert len(chosen_tiles) <= 7  # each is one compilation
    for tile in chosen_tiles:
        assert (
            tile.stage_count * (tile.block_m + tile.block_n) * tile.block_k
            < properties.shared_memory_bytes
        )
    assert (
        -(-4096 // tiles.choose_int8_tile(1, 4096, 4096, 1, properties).block_n)
        >= properties.sm_count
    )
