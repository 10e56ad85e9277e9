"""Check the GEMM loops with llvm-mca's core models, since timings under qemu are meaningless."""

import re

import pytest

from tests.arm.inner_loops import find_multiply_loops
from tests.arm.machine import COMPILERS, find_object_files

# By instruction: the source file, a regex for the GEMM function names, and the target cores.
GEMM_LOOPS = {
    "smull": ("gemm_neon", "", ["cortex-a72"]),
    "sdot": ("gemm_dotprod", "", ["neoverse-n1", "neoverse-v1"]),
    "sudot": ("gemm_i8mm", "", ["neoverse-n2", "neoverse-v1", "neoverse-v2"]),
    "usmmla": ("gemm_i8mm", "", ["neoverse-n2", "neoverse-v1", "neoverse-v2"]),
    "fmla": ("vector_neon", "float_(tile|gemm)", ["cortex-a72", "neoverse-n1", "neoverse-v2"]),
}


@pytest.mark.parametrize("instruction", GEMM_LOOPS)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_gemm_loop_reaches_multiply_peak_without_spills(compiler, instruction):
    source, function_pattern, cores = GEMM_LOOPS[instruction]
    loops = [
        loop
        for loop in find_multiply_loops(*find_object_files(compiler, f"microkernels/arm/{source}"))
        if loop.multiplies[0].startswith(instruction) and re.search(function_pattern, loop.function)
    ]
    assert not [loop.spills for loop in loops if loop.spills]
    largest_loop = max(loops, key=lambda loop: len(loop.multiplies))
    for core in cores:
        peak_fraction = largest_loop.compute_peak_fraction(core)
        print(f"{instruction} by {compiler} on {core}: {peak_fraction:.1%}")
        assert 0.85 <= peak_fraction <= 1.01
