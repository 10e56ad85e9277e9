"""Compare torch's engines and qconfigs with the workbench engines."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import ROOT, build_mlp, compute_sqnr_db, record_op_names
from tests.zoo import AllLayersModel, create_batch
from workbench.engines.torch_ao.backend import TORCH_AO_ENGINE_NAMES, get_unavailable_reason

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(params=TORCH_AO_ENGINE_NAMES)
def engine_name(request):
    if reason := get_unavailable_reason(request.param):
        pytest.skip(reason)
    return request.param


@pytest.mark.parametrize(
    "qconfig", ["x86", wb.QConfig(activation_bits=7)], ids=["static", "dynamic"]
)
def test_7_bit_activations_match_default_engine(engine_name, qconfig):
    model, inputs, original_engine = (
        AllLayersModel().eval(),
        create_batch(32),
        torch.backends.quantized.engine,
    )
    default_model, torch_ao_model = (
        wb.quantize(model, qconfig, calibration=[inputs], engine=engine)
        for engine in ("auto", engine_name)
    )
    assert compute_sqnr_db(default_model(*inputs), torch_ao_model(*inputs)) > (
        25 if qconfig == "x86" else 55
    )
    assert any(
        op.startswith("quantized::") for op in record_op_names(lambda: torch_ao_model(*inputs))
    )
    assert torch.backends.quantized.engine == original_engine
    summary = wb.summary(torch_ao_model)
    assert "not torch.ao's fused static graph" in summary.headline()
    assert all(
        layer.engine == engine_name or "has no such layer" in layer.note for layer in summary.layers
    )
    assert pickle.loads(pickle.dumps(torch_ao_model))(*inputs).equal(torch_ao_model(*inputs))


def test_preset_matches_torch_ao_qparams_and_weights(engine_name):
    from torch.ao import quantization

    layer, x = nn.Linear(32, 16), torch.randn(64, 32) ** 3
    float_model = nn.Sequential(quantization.QuantStub(), layer)
    float_model.qconfig = quantization.get_default_qconfig(engine_name)
    observed = quantization.prepare(float_model.eval())
    observed(x)
    stub, linear = quantization.convert(observed)
    params = wb.quantize(layer, engine_name, calibration=[x]).get_params()
    torch.testing.assert_close(params.input_qparams.scale, stub.scale[0])
    assert params.input_qparams.zero_point == stub.zero_point[0]
    # A row's largest weight lies halfway between two integers, where the last bit decides.
    assert (params.quantized_weight != linear.weight().int_repr()).sum() <= 16


def test_engine_selection_is_thread_safe():
    engine_names = [
        engine_name
        for engine_name in TORCH_AO_ENGINE_NAMES
        if not get_unavailable_reason(engine_name)
    ]
    model, x = build_mlp(), torch.randn(8, 32)
    models = [
        wb.quantize(model, "x86", calibration=[x], engine=engine_name)
        for engine_name in engine_names * 6
    ]
    with ThreadPoolExecutor(4) as pool:
        assert all(
            compute_sqnr_db(model(x), y) > 25
            for y in pool.map(lambda quantized: quantized(x), models)
        )


def test_load_state_dict_invalidates_prepacked_weights(engine_name):
    x = torch.randn(8, 32)
    destination_model, source_model = (
        wb.quantize(build_mlp(), "x86", calibration=[x], engine=engine_name) for _ in range(2)
    )
    destination_model(x)
    destination_model.load_state_dict(source_model.state_dict())
    assert destination_model(x).equal(source_model(x))


SATURATION_SCRIPT = """
import sys, tempfile, pytest, torch, workbench as wb
from torch import nn
from torch.ao import quantization
from tests.support import compute_sqnr_db

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
calibration, inputs = torch.rand(256, 64), torch.rand(4, 64, 64).unbind()
raises_saturation_error = pytest.raises(
    wb.WorkbenchError, match=r"fbgemm.*16 bits.*'auto'.*allow_saturation"
)
with raises_saturation_error:
    wb.quantize(model, "qnnpack", calibration=[calibration], engine="fbgemm")
q = wb.quantize(model, "qnnpack", calibration=[calibration], engine="fbgemm", allow_saturation=True)
assert compute_sqnr_db(model(calibration), q(calibration)) < 20
with tempfile.TemporaryDirectory() as directory, raises_saturation_error:
    wb.save(q, directory)
    wb.load(directory, model, engine="fbgemm")

finding = wb.diagnose(model, q, inputs).findings[0]
assert (finding.kind, finding.gain_db > 10) == ("saturation", True), finding
exec(finding.fix.replace("calibration=calibration", "calibration=[calibration]"))
assert compute_sqnr_db(model(calibration), q(calibration)) > 35

wrapped = quantization.QuantWrapper(model)
wrapped.qconfig = quantization.get_default_qconfig("qnnpack")
torch.backends.quantized.engine = "fbgemm"
observed = quantization.prepare(wrapped)
observed(calibration)
finding = wb.diagnose(wrapped, quantization.convert(observed), inputs).findings[0]
assert (finding.kind, finding.gain_db > 10) == ("saturation", True), finding
"""


@pytest.mark.slow
@pytest.mark.skipif(bool(get_unavailable_reason("fbgemm")), reason="needs fbgemm")
def test_qnnpack_qconfig_on_fbgemm_is_rejected_and_diagnosed():
    """fbgemm is limited to AVX2, so that it saturates on any x86 CPU."""
    environment = os.environ | {"FBGEMM_ENABLE_INSTRUCTIONS": "AVX2"}
    command = [sys.executable, "-c", SATURATION_SCRIPT]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("groups", [1, 4, 32])
def test_conv_is_rejected_only_if_it_saturates(engine_name, groups):
    layer, x = nn.Conv2d(32, 32, 3, padding=1, groups=groups), torch.ones(1, 32, 9, 9)
    nn.init.ones_(layer.weight)
    try:
        result = wb.quantize(layer, "static", calibration=[x], engine=engine_name)(x)
    except wb.WorkbenchError:
        saturating_model = wb.quantize(
            layer, "static", calibration=[x], engine=engine_name, allow_saturation=True
        )
        assert compute_sqnr_db(layer(x), saturating_model(x)) < 15
    else:
        assert compute_sqnr_db(layer(x), result) > 35
