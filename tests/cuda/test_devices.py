"""GPU requirements, and moving models between devices."""

import pickle
import subprocess
import sys

import pytest
import torch

import workbench as wb
from tests.cuda import workflows
from tests.cuda.gpus import H100
from tests.support import ROOT, build_mlp
from workbench.engines import registry
from workbench.engines.cuda import engine as cuda_engine
from workbench.engines.cuda import gpu, ops
from workbench.engines.cuda.engine import create_cuda_engine
from workbench.engines.interface import Engine

GPU = torch.device("cuda", 0)


@pytest.mark.slow
def test_workflows_run_on_non_cpu_device(triton_installed):
    if torch.cuda.is_available():
        for workflow in workflows.WORKFLOWS:
            workflow(GPU)
        return
    command = sys.executable, "-m", "tests.cuda.fake_device"
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def create_failing_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


@pytest.fixture
def working_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu, "get_gpu_properties", lambda device: H100)
    monkeypatch.setattr(gpu, "find_spec", lambda name: True)
    monkeypatch.setattr(cuda_engine, "run_self_check", lambda device: True)
    create_cuda_engine.cache_clear()
    yield
    create_cuda_engine.cache_clear()


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (torch.version, "cuda", None, "this build of torch has no CUDA"),
        (torch.cuda, "is_available", lambda: False, "finds no NVIDIA GPU"),
        (
            gpu,
            "get_gpu_properties",
            lambda _: gpu.GpuProperties("T4", (7, 5), 40, 2**16),
            r"T4 has .* 7.5.* 8.0",
        ),
        (gpu, "find_spec", lambda _: None, "Triton is not installed"),
        (cuda_engine, "run_self_check", lambda _: False, "failed its self-check"),
        (
            cuda_engine,
            "run_self_check",
            create_failing_function(RuntimeError("No C compiler.")),
            "cannot run.*No C compiler",
        ),
    ],
)
def test_unsupported_gpu_reports_reason(working_gpu, monkeypatch, owner, name, replacement, reason):
    monkeypatch.setattr(owner, name, replacement)
    assert [engine.available for engine in wb.engines() if engine.name == "cuda"] == [False]
    with pytest.raises(wb.WorkbenchError, match=f"cuda engine is unavailable: .*{reason}"):
        registry.choose_engine("cuda", GPU)
    with pytest.warns(wb.WorkbenchWarning, match=f"slow reference engine: .*{reason}"):
        assert registry.choose_engine("auto", GPU).name == "reference"


def test_self_check_is_retried_after_out_of_memory(working_gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            cuda_engine,
            "run_self_check",
            create_failing_function(torch.OutOfMemoryError("CUDA out of memory.")),
        )
        assert "no memory free" in str(wb.engines())
        with pytest.raises(torch.OutOfMemoryError, match="ran out of memory"):
            registry.choose_engine("auto", GPU)
    assert registry.choose_engine("auto", GPU).name == "cuda"
    assert registry.choose_engine("auto").name != "cuda"


def test_model_is_usable_after_out_of_memory(device, monkeypatch):
    model, x = build_mlp().to(device), torch.randn(2, 32, device=device)
    q = wb.quantize(model, engine="cuda")
    expected, raise_error = (
        q(x),
        create_failing_function(torch.OutOfMemoryError("CUDA out of memory.")),
    )
    with monkeypatch.context() as patch:
        patch.setattr(ops._import_kernels().rows, "prepare_rows", raise_error)
        patch.setattr(torch.nn.Parameter, "__deepcopy__", raise_error)
        for call in (lambda: q(x), lambda: wb.quantize(model, engine="cuda")):
            with pytest.raises(
                wb.WorkbenchError, match=r"ran out of memory.*smaller batch"
            ) as info:
                call()
            assert isinstance(info.value, torch.OutOfMemoryError)
    assert q(x).equal(expected)


def test_pickle_loads_without_gpu(device, monkeypatch):
    q, x = wb.quantize(build_mlp().to(device), engine="cuda"), torch.randn(2, 32)
    expected = q(x.to(device)).cpu()
    for layer in q[::2]:  # as map_location does
        layer.packed, layer.dtype_marker = layer.packed.cpu(), layer.dtype_marker.cpu()
    pickled = pickle.dumps(q)
    unavailable_engine = Engine("cuda", False, "no GPU", ops.OPS)
    monkeypatch.setattr(registry, "create_cuda_engine", lambda device: unavailable_engine)
    restored = pickle.loads(pickled)
    assert restored[0].engine == registry.get_best_engine()
    assert restored(x).equal(expected)


def test_importing_workbench_does_not_import_triton():
    code = "import sys, workbench; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
