import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests.support import ROOT, build_mlp, get_int8_layers
from workbench.engines import registry
from workbench.engines.cpu import library
from workbench.engines.packing import pack_params


@pytest.fixture
def empty_engine_cache():
    registry._get_host_engine.cache_clear()
    yield
    registry._get_host_engine.cache_clear()


def test_compiled_kernels_load_and_pass_self_check(find_program):
    find_program("g++", "clang++", "cl")
    assert registry.get_best_engine().compiled, library.LOAD_FAILURE_REASON
    assert not [engine for engine in wb.engines() if "self-check against" in engine.reason]


def test_unknown_engine_error_lists_available_engines():
    with pytest.raises(wb.WorkbenchError, match=r"Unknown engine 'avx3'.*'auto'.*reference"):
        wb.quantize(build_mlp(), engine="avx3")


def test_missing_kernels_fall_back_to_reference_with_install_hint(monkeypatch, empty_engine_cache):
    x, compiled_model = torch.randn(3, 32), wb.quantize(model := build_mlp())
    pickled = pickle.dumps(compiled_model)
    with monkeypatch.context() as patch:
        patch.setattr(library.metadata, "distributions", lambda name: [])
        ops, failure_reason = library._load_ops(library._find_library())
    monkeypatch.setattr(library, "OPS", ops)
    monkeypatch.setattr(library, "LOAD_FAILURE_REASON", failure_reason)
    registry._get_host_engine.cache_clear()
    with pytest.warns(wb.WorkbenchWarning, match=r"slow reference engine.*Install a C\+\+17"):
        quantized = wb.quantize(model)
    assert quantized(x).equal(compiled_model(x))
    assert pickle.loads(pickled)(x).equal(compiled_model(x))
    with pytest.raises(wb.WorkbenchError, match=r"avx2 engine is unavailable.*compiler.*reference"):
        wb.quantize(model, engine="avx2")


def test_auto_skips_engine_that_fails_self_check(compiled_engine, monkeypatch, empty_engine_cache):
    original_linear = library.OPS.linear

    def run_faulty_linear(x, packed, out_channels):
        return original_linear(x, packed, out_channels) + 1e-3 * (
            packed.view(torch.int64)[2] == compiled_engine.id
        )

    monkeypatch.setattr(library, "OPS", SimpleNamespace(linear=run_faulty_linear))
    (listed_engine,) = [engine for engine in wb.engines() if engine.name == compiled_engine.name]
    assert not listed_engine.available
    assert "self-check" in listed_engine.reason
    assert registry.get_best_engine().name != compiled_engine.name


def test_ops_reject_corrupted_packed_weights(engine):
    quantized = wb.quantize(torch.nn.Linear(16, 16), engine=engine.name)
    for corrupted in (quantized.packed.flip(0), quantized.packed[:-64], quantized.packed[:8]):
        with pytest.raises((ValueError, RuntimeError), match="another layout"):
            engine.ops.linear(torch.randn(1, 16), corrupted, 16)


def test_unknown_engine_id_falls_back_to_best_engine(compiled_engine):
    quantized, x = wb.quantize(torch.nn.Linear(16, 16)), torch.randn(2, 16)
    assert compiled_engine.ops.linear(
        x, pack_params(quantized.get_params(), quantized.scheme, engine_id=99), 16
    ).equal(quantized(x))


def test_layers_use_requested_engine(engine):
    layers = get_int8_layers(wb.quantize(build_mlp(), engine=engine.name.upper())).values()
    assert {layer.engine.name for layer in layers} == {engine.name}


@pytest.mark.slow
def test_import_from_repository_root_is_lazy_and_keeps_transformers_working():
    script = """
import sys, workbench as wb
assert not {"transformers", "matplotlib", "ipywidgets"} & set(sys.modules)
from transformers.utils import is_kernels_available
from transformers import BertModel
import kernels
assert kernels.__file__ or not is_kernels_available()  # the kernels/ directory has no __file__
print(wb.engines()[0].available)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ, capture_output=True
    )
    assert process.stdout.split() == [str(wb.engines()[0].available).encode()], process.stderr
