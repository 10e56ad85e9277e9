"""Run the library's object files, without torch, on each kind of ARM CPU."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.arm.machine import COMPILERS, CXX, IS_NATIVE, QEMU_CPUS, find_object_files, run_on_arm
from tests.support import ROOT

LINUX_FLAGS = {"neon": "asimd", "dotprod": "asimddp", "i8mm": "i8mm"}
parametrize_cpus = pytest.mark.parametrize("best_engine", ["host"] if IS_NATIVE else QEMU_CPUS)


@pytest.fixture(scope="module")
def executable_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("checks")
    shared_objects = [
        *find_object_files("gcc", "microkernels/portable/*"),
        *find_object_files("gcc", "runtime/engine"),
    ]
    for name in ("microkernel_check", "vector_check"):
        source, object_file = ROOT / f"tests/kernels/{name}.cpp", output_directory / f"{name}.o"
        flags = "-std=c++17", "-O2", f"-I{ROOT / 'kernels'}"
        subprocess.run([CXX, *flags, "-c", source, "-o", object_file], check=True)
        for compiler in COMPILERS:
            link_inputs = (
                object_file,
                *shared_objects,
                *find_object_files(compiler, "microkernels/arm/*"),
            )
            subprocess.run(
                [CXX, *link_inputs, "-o", output_directory / f"{name}-{compiler}"], check=True
            )
    return output_directory


def is_engine_supported(engine, best_engine):
    if IS_NATIVE:
        return LINUX_FLAGS[engine] in Path("/proc/cpuinfo").read_text().split()
    return list(QEMU_CPUS).index(engine) <= list(QEMU_CPUS).index(best_engine)


@parametrize_cpus
@pytest.mark.parametrize("engine", QEMU_CPUS)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_microkernel_is_exact_or_reported_unsupported(
    executable_directory, compiler, engine, best_engine
):
    process = run_on_arm(
        QEMU_CPUS.get(best_engine), executable_directory / f"microkernel_check-{compiler}", engine
    )
    expected = (
        r"([1-9]\d+) of \1 exact\n"
        if is_engine_supported(engine, best_engine)
        else "not on this CPU\n"
    )
    assert re.fullmatch(expected, process.stdout), process.stdout + process.stderr


@parametrize_cpus
@pytest.mark.parametrize("compiler", COMPILERS)
def test_vector_kernels_match_portable_kernels(executable_directory, compiler, best_engine):
    process = run_on_arm(
        QEMU_CPUS.get(best_engine), executable_directory / f"vector_check-{compiler}"
    )
    assert re.fullmatch(r"([1-9]\d+) of \1 agree\n", process.stdout), (
        process.stdout + process.stderr
    )
