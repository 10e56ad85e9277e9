"""Checks that need a non-CPU device. test_devices.py runs them on a GPU or on fake_device.py."""

import copy
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import compute_sqnr_db, get_int8_layers
from workbench.engines.cuda.engine import CudaLayout


def _create_model_and_input():
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 16), nn.Linear(16, 4)
    return nn.Sequential(*layers).eval(), torch.randn(4, 4, 6)


def _get_engine_names(q):
    return {layer.engine.name for layer in get_int8_layers(q).values()}


def check_device_round_trip(device):
    model, x = _create_model_and_input()
    q = wb.quantize(model, calibration=[x])
    expected, packed, cpu_engine_names = q(x), q[0].packed, _get_engine_names(q)
    assert q.to(device)(x.to(device)).cpu().equal(expected)
    assert _get_engine_names(q) == _get_engine_names(copy.deepcopy(q)) == {"cuda"}
    assert q.cpu()[0].packed.equal(packed)
    assert _get_engine_names(q) == cpu_engine_names
    assert _get_engine_names(wb.quantize(model, engine="reference").to(device)) == {"reference"}
    with pytest.raises(wb.WorkbenchError, match="runs on an NVIDIA GPU, but the model is on cpu"):
        wb.quantize(model, engine="cuda")


def check_out_of_memory_during_move(device):
    model, x = _create_model_and_input()
    q = wb.quantize(model)
    expected = q(x)
    memory_error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. ...")
    first_packed = CudaLayout(q[0].geometry, q[0].scheme).pack(q[0].get_params(), -1).to(device)
    with (
        mock.patch.object(CudaLayout, "pack", side_effect=[first_packed, memory_error]),
        pytest.raises(wb.WorkbenchError, match=r"ran out of memory.*2 GiB.*\.cpu\(\)"),
    ):
        q.to(device)
    assert q.cpu()(x).equal(expected)


def check_calibration_and_analysis(device):
    model, x = _create_model_and_input()
    reference_output, model, batches = model(x), model.to(device), [x.to(device)]
    for preset in ("smoothquant", "int4", "qnnpack", "auto"):
        q = wb.quantize(model, preset, calibration=batches)
        assert _get_engine_names(q) == {"cuda"}
    assert wb.compare(model, q, batches).sqnr_db == pytest.approx(
        compute_sqnr_db(reference_output, q(*batches).cpu()), abs=1
    )
    assert wb.ranges(model, batches).table()
    with tempfile.TemporaryDirectory() as directory:
        wb.save(q, Path(directory, "q"))
        assert wb.load(Path(directory, "q"), _create_model_and_input()[0])(x).equal(
            q(*batches).cpu()
        )


def check_quantization_aware_training(device):
    model, x = _create_model_and_input()
    x = x.to(device)
    qat_model = wb.prepare_qat(model.to(device), calibration=[x]).eval()
    q = wb.convert(qat_model)
    assert _get_engine_names(q) == {"cuda"}
    assert compute_sqnr_db(qat_model(x).cpu(), q(x).cpu()) > 45


WORKFLOWS = (
    check_device_round_trip,
    check_out_of_memory_during_move,
    check_calibration_and_analysis,
    check_quantization_aware_training,
)
