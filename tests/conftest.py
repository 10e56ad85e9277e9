import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

import workbench as wb
from tests.support import needs_onnx, skip_outside_ci

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads as it is imported

CPU_ENGINES = [engine for engine in wb.engines() if not (engine.is_torch_ao or engine.is_gpu)]

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        os.environ["OMP_WAIT_POLICY"] = "passive"  # a spinning thread would slow the other workers


def pytest_itemcollected(item):
    if item.get_closest_marker("hub") or item.get_closest_marker("extended"):
        item.add_marker("slow")
    if "onnx" in item.name.partition("[")[2]:
        item.add_marker(needs_onnx)


@pytest.fixture(autouse=True)
def _limit_thread_count(request, monkeypatch, set_thread_count):
    """Divide the cores between workers in slow tests. Other tests still use threaded kernels."""
    if request.node.get_closest_marker("slow"):
        worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        set_thread_count(thread_count := max(torch.get_num_threads() // worker_count, 1))
        monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


@pytest.fixture(params=CPU_ENGINES, ids=lambda engine: engine.name)
def engine(request):
    """Each CPU engine that is not from torch.ao."""
    if not request.param.available:
        pytest.skip(request.param.reason)
    return request.param


@pytest.fixture
def compiled_engine(engine):
    if not engine.compiled:
        pytest.skip("compares a compiled engine with this one")
    return engine


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.fixture(scope="session")
def find_program():
    """A function that returns the path of the first of `names` on PATH."""

    def find_executable(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            skip_outside_ci(f"needs {names[0]}")
        return path

    return find_executable


@pytest.fixture(autouse=True)
def _isolate_runs_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_RUNS", str(tmp_path / "runs"))
