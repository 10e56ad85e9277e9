"""Under `auto`, a sample outside the calibrated range gets dynamic scales."""

import warnings

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import compute_sqnr_db

ignore_notice = pytest.mark.filterwarnings("ignore:An input is outside the calibrated range")


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def build_network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).eval()


def quantize_network(preset="auto", engine="auto"):
    model, qconfig = build_network(), wb.QConfig.preset(preset, target="portable")
    return wb.quantize(model, qconfig, calibration=list(torch.rand(4, 4, 3, 12, 12)), engine=engine)


def create_mixed_batch():
    """Return a batch in which only the first and last samples are in the calibrated range."""
    x = torch.rand(4, 3, 12, 12, generator=torch.Generator().manual_seed(1))
    return x * torch.tensor([1, -3, 50, 1]).view(4, 1, 1, 1)


@ignore_notice
def test_engine_output_is_bitwise_equal_to_reference(engine):
    x = create_mixed_batch()
    output = quantize_network(engine=engine.name)(x)
    assert output.equal(quantize_network(engine="reference")(x))
    assert min(map(compute_sqnr_db, build_network()(x), output)) > 28


@ignore_notice
def test_sample_in_range_does_not_depend_on_its_batch():
    q, x = quantize_network(), create_mixed_batch()
    assert q(x)[[0, 3]].equal(q(x[[0, 3]]))


@pytest.mark.parametrize("mode", ["eager", "fused", "loaded"])
def test_out_of_range_input_warns_once(mode, tmp_path):
    q, x = quantize_network(), create_mixed_batch()
    wb.save(q, tmp_path)
    model = {"eager": q, "fused": wb.fuse(q), "loaded": wb.load(tmp_path, build_network())}[mode]
    with warnings.catch_warnings(record=True, action="always") as caught:
        model(x[[0, 3]])
        assert not caught
        for _ in range(3):
            assert min(map(compute_sqnr_db, build_network()(x), model(x))) > 28
    assert ["outside the calibrated range" in str(warning.message) for warning in caught] == [True]


@ignore_notice
@pytest.mark.slow
def test_compile_backend_handles_out_of_range_sample():
    compiled, x = torch.compile(quantize_network(), backend="workbench"), create_mixed_batch()
    assert min(map(compute_sqnr_db, build_network()(x), compiled(x))) > 28


@pytest.mark.filterwarnings("error")
def test_static_preset_clips_out_of_range_input():
    q, x = quantize_network("static"), create_mixed_batch()
    assert q(x[2:3].clamp(min=2)).equal(q(torch.full_like(x[:1], 9)))
