"""Locate and load the shared library of compiled kernels."""

import ctypes
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import torch

from workbench.engines import shapes

# In the order of EngineId in kernels/runtime/engine.h, with the instructions that each needs.
INSTRUCTIONS_BY_ENGINE = {
    "portable": "",
    "avx2": "AVX2 and FMA",
    "avx-vnni": "AVX-VNNI",
    "avx512-vnni": "AVX-512 VNNI",
    "amx": "AMX-INT8",
    "neon": "NEON",
    "dotprod": "the ARM dot product extension",
    "i8mm": "the ARM int8 matrix extension",
}
ARM_ENGINE_NAMES = ("neon", "dotprod", "i8mm")
INSTALL_COMPILER_HINT = (
    "Install a C++17 compiler (Debian or Ubuntu: apt install g++; macOS: xcode-select --install; "
    "Windows: Visual Studio Build Tools), then install the workbench again"
)


def _find_library() -> Path | None:
    # Search by distribution, since a checkout on sys.path shadows the installed package.
    directories = [
        Path(str(distribution.locate_file("workbench/lib")))
        for distribution in metadata.distributions(name="int8-workbench")
    ]
    return next((path for directory in directories for path in directory.glob("*kernels.*")), None)


def _load_ops(library_path: Path | None) -> tuple[SimpleNamespace | None, str]:
    """Return the operators and an empty string, or None and the reason for the failure."""
    if library_path is None:
        return None, f"the kernels were not compiled at install. {INSTALL_COMPILER_HINT}"
    try:
        torch.ops.load_library(library_path)
    except OSError as error:
        return (
            None,
            f"the kernels did not load ({error.__cause__ or error}). {INSTALL_COMPILER_HINT}",
        )
    fake_kernels = *shapes.LAYER_OP_SCHEMAS, *shapes.COMPILED_ONLY_OPS
    for fake_kernel in fake_kernels:
        torch.library.register_fake(f"workbench::{fake_kernel.__name__}", fake_kernel)
    return shapes.collect_ops("workbench", *fake_kernels), ""


LIBRARY_PATH = _find_library()
OPS, LOAD_FAILURE_REASON = _load_ops(LIBRARY_PATH)
count_dynamic_fallbacks: Callable[[], int] = (
    ctypes.PyDLL(str(LIBRARY_PATH)).workbench_count_dynamic_fallbacks if OPS else lambda: 0
)


def get_engine_id(name: str) -> int:
    return list(INSTRUCTIONS_BY_ENGINE).index(name)


def get_unavailable_reason(name: str) -> str:
    """Return why the engine `name` cannot run on this machine, or an empty string."""
    if OPS is None:
        return LOAD_FAILURE_REASON
    support_status = torch.ops.workbench.engine_support(get_engine_id(name))
    requirements = (
        "a 64-bit ARM machine with Linux or macOS, and GCC 11 or Clang 12"
        if name in ARM_ENGINE_NAMES
        else "an x86-64 machine and GCC 11, Clang 12 or Visual Studio 2022"
    )
    return (
        "",
        f"this build has no microkernel for {INSTRUCTIONS_BY_ENGINE[name]}, which requires "
        f"{requirements}",
        f"this CPU or operating system lacks {INSTRUCTIONS_BY_ENGINE[name]}",
    )[support_status]
