"""Run a .pte file that was exported on the host with its C++ program on ARM CPUs."""

import subprocess
import sys
from importlib import metadata

import pytest

import workbench as wb
from tests.arm.machine import BUILD_DIRECTORY, CXX, QEMU_CPUS, run_on_arm
from tests.exporters.support import (
    build_bert_case,
    build_gated_case,
    build_program,
    build_residual_case,
    quantize_for_target,
)

CROSS_COMPILE_OPTIONS = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    output_directory, results = tmp_path_factory.mktemp("exports"), []
    for build_model_case in (build_residual_case, build_gated_case, build_bert_case):
        quantized_model, batches = quantize_for_target("pte", build_model_case)
        results.append(
            wb.export(
                quantized_model, batches[0], output_directory / f"{build_model_case.__name__}.pte"
            )
        )
    return results


@pytest.fixture(scope="module")
def executable(exports):
    version = metadata.version("executorch").partition("+")[0]
    package_directory = BUILD_DIRECTORY / f"executorch-{version}"
    if not package_directory.exists():
        pip_command = sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-deps"
        wheel_options = (
            "--only-binary=:all:",
            "--platform=manylinux_2_28_aarch64",
            f"--target={package_directory}",
        )
        subprocess.run([*pip_command, *wheel_options, f"executorch=={version}"], check=True)
    options = (
        f"-DCMAKE_CXX_COMPILER={CXX}",
        f"-DCMAKE_PREFIX_PATH={package_directory / 'executorch'}",
    )
    return build_program(exports[0].samples, *CROSS_COMPILE_OPTIONS, *options)


@pytest.mark.parametrize("cpu", QEMU_CPUS.values(), ids=QEMU_CPUS)
def test_arm_output_matches_host_quantized_model(cpu, executable, exports):
    for result in exports:
        process = run_on_arm(cpu, executable, result.path, result.samples)
        print(result.path.name, process.stdout)
        assert process.returncode == 0, process.stderr
