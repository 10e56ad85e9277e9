"""Run every x86 GEMM microkernel on any CPU, through emulated intrinsics."""

import re
import subprocess

import pytest

from tests.support import ROOT

MICROKERNEL_SOURCES = {
    "portable": "portable/gemm_portable.cpp",
    "avx2": "x86/gemm_avx2.cpp",
    "avx-vnni": "x86/gemm_avx_vnni.cpp",
    "avx512-vnni": "x86/gemm_avx512_vnni.cpp",
    "amx": "x86/gemm_amx.cpp",
}


@pytest.fixture(scope="module")
def microkernel_check(find_program, tmp_path_factory):
    executable = tmp_path_factory.mktemp("microkernels") / "microkernel_check"
    test_directory = ROOT / "tests/kernels"
    sources = [
        test_directory / "microkernel_check.cpp",
        *(ROOT / "kernels/microkernels" / source for source in MICROKERNEL_SOURCES.values()),
    ]
    flags = [
        "-std=c++17",
        "-fsanitize=address",
        "-DWB_EMULATE",
        f"-I{ROOT / 'kernels'}",
        f"-I{test_directory}",
    ]
    subprocess.run([find_program("g++", "clang++"), *flags, *sources, "-o", executable], check=True)
    return executable


@pytest.mark.slow
@pytest.mark.parametrize("engine", MICROKERNEL_SOURCES)
def test_accumulators_match_int64(microkernel_check, engine):
    process = subprocess.run([microkernel_check, engine], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert re.fullmatch(r"([1-9]\d+) of \1 exact\n", process.stdout)
