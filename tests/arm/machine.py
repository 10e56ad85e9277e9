"""Locate the build of .ci/arm and run it: under qemu, or natively on an ARM host."""

import os
import platform
import subprocess
import sys

from tests.support import ROOT

BUILD_DIRECTORY = ROOT / "build/arm"
CXX = "aarch64-linux-gnu-g++"
COMPILERS = ("gcc", "clang")
IS_NATIVE = platform.machine() == "aarch64"
# qemu's CPUs, by the best engine that each can run.
QEMU_CPUS = {
    "neon": "cortex-a53",
    "dotprod": "neoverse-n1",
    "i8mm": "max,sme=off,pauth-impdef=on",  # real pointer authentication is slow to emulate
}


def find_object_files(compiler, pattern):
    """Return the library's object files whose source path under kernels/ matches `pattern`."""
    paths = sorted((BUILD_DIRECTORY / compiler).glob(f"CMakeFiles/*/kernels/{pattern}.cpp.o"))
    assert paths, "run .ci/arm"
    return paths


def run_on_arm(cpu, *command, **options):
    emulator = [] if IS_NATIVE else ["qemu-aarch64", "-L", BUILD_DIRECTORY / "sysroot", "-cpu", cpu]
    return subprocess.run([*emulator, *command], capture_output=True, text=True, **options)


def run_python_on_arm(cpu, *arguments):
    if IS_NATIVE:
        return run_on_arm(cpu, sys.executable, *arguments, cwd=ROOT)
    environment = os.environ | {"PYTHONPATH": str(BUILD_DIRECTORY / "site")}
    return run_on_arm(
        cpu, BUILD_DIRECTORY / "python/bin/python", *arguments, cwd=ROOT, env=environment
    )
