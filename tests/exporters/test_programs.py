"""Build and run each export's C++ program, natively and on an emulated AVX2 CPU."""

import platform
import subprocess
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch._inductor.cpu_vec_isa import pick_vec_isa

import workbench as wb
from tests.exporters.support import (
    build_bert_case,
    build_gated_case,
    build_program,
    quantize_for_target,
    run_program,
)
from tests.support import ROOT, needs_onnx
from workbench.exporters.driver import import_exporter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.system() != "Linux", reason="uses Linux builds"),
]


@pytest.fixture(scope="module")
def get_program(find_program, tmp_path_factory):
    """A cached function from an export format to its built program and its `Export`."""

    def get_runtime_directory(export_format):
        if export_format != "onnx":
            package = "executorch" if export_format == "pte" else "torch"
            return find_spec(package).submodule_search_locations[0]
        directory = ROOT / "build/onnxruntime"  # the Python package has no headers
        if not (directory / "lib/libonnxruntime.so").exists():
            command = find_program("micromamba"), "create", "-qy", "-c", "conda-forge"
            subprocess.run([*command, "-p", directory, "onnxruntime-cpp=*=*cpu*"], check=True)
        return directory

    @cache
    def export_and_build_program(export_format):
        find_program("cmake")
        # Cache the vector ISA as torch.compile does. No earlier export may have disabled it.
        assert pick_vec_isa()
        q, batches = quantize_for_target(export_format, build_gated_case)
        path = tmp_path_factory.mktemp(export_format) / f"a model.{export_format}"
        result = wb.export(q, batches[0], path)
        prefix_option = f"-DCMAKE_PREFIX_PATH={get_runtime_directory(export_format)}"
        return build_program(result.samples, prefix_option), result

    return export_and_build_program


@pytest.fixture
def haswell_emulator(find_program):
    if platform.machine() != "x86_64":
        pytest.skip("emulates an older x86 CPU")
    return find_program("qemu-x86_64"), "-cpu", "Haswell"


@pytest.mark.parametrize("export_format", ["onnx", "pte", "pt2"])
def test_program_accepts_matching_samples_and_rejects_corrupt_ones(
    export_format, get_program, tmp_path
):
    binary, result = get_program(export_format)
    assert run_program(binary, result.path, result.samples).stdout.endswith("PASS\n")

    q, batches = quantize_for_target(export_format, build_bert_case)
    bert_export = wb.export(q, batches[0], tmp_path / f"text.{export_format}")
    process = run_program(binary, bert_export.path, bert_export.samples)
    assert (process.returncode, process.stdout.count(" dB")) == (0, 2)
    expected_path = bert_export.samples / "expected-1.bin"
    expected_path.write_bytes(expected_path.read_bytes()[4:] + bytes(4))
    assert run_program(binary, bert_export.path, bert_export.samples).returncode == 1
    expected_path.write_bytes(bytes(4))
    assert (
        "does not have the size"
        in run_program(binary, bert_export.path, bert_export.samples).stderr
    )


def test_pt2_runs_on_another_engine(get_program, haswell_emulator):
    binary, result = get_program("pt2")
    assert run_program(*haswell_emulator, binary, result.path, result.samples).stdout.endswith(
        "PASS\n"
    )


def build_saturating_case():
    """Return a model and input with values near their maximum, so every int16 pair overflows."""
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.Conv2d(16, 16, 3),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.Conv2d(16, 6, 1, groups=2),
        nn.Flatten(),
        nn.Linear(24, 8),
    )
    for weight in model.parameters():
        nn.init.uniform_(weight, 0.8, 1)
    return model, 0.8 + torch.rand(4, 3, 8, 8) / 5


@pytest.mark.parametrize("target", ["onnx", "portable"])
def test_onnx_export_does_not_saturate_on_avx2(target, get_program, haswell_emulator, tmp_path):
    model, x = build_saturating_case()
    qconfig = wb.QConfig.preset("static", target=target, rounding="compensated")
    result = wb.export(wb.quantize(model, qconfig, calibration=[x]), x, tmp_path / "model.onnx")
    assert any("unsigned" in difference for difference in result.differences) == (target != "onnx")
    assert (
        run_program(
            *haswell_emulator, get_program("onnx")[0], result.path, result.samples
        ).returncode
        == 0
    )


@needs_onnx
def test_unbounded_int8_weights_saturate_on_emulated_avx2(
    get_program, haswell_emulator, tmp_path, monkeypatch
):
    monkeypatch.setattr(import_exporter("onnx"), "find_int16_accumulation_length", lambda weight: 2)
    monkeypatch.setattr("workbench.exporters.driver._verify_example", lambda *_: 100.0)
    model, x = build_saturating_case()
    q = wb.quantize(model, "static", calibration=[x])
    result = wb.export(q, x, tmp_path / "model.onnx")
    assert (
        run_program(
            *haswell_emulator, get_program("onnx")[0], result.path, result.samples
        ).returncode
        == 1
    )
