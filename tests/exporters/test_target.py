"""The constraints that a qconfig's export target puts on weights and scales."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import workbench as wb


@given(
    in_channels=st.integers(1, 20),
    kernel_size=st.integers(1, 3),
    preset=st.sampled_from(["auto", "dynamic", "static", "onednn", "qnnpack"]),
    target=st.sampled_from(["onnx", "pte"]),
    has_similar_weights=st.booleans(),
)
def test_weights_satisfy_target_range_limits(
    in_channels, kernel_size, preset, target, has_similar_weights
):
    model = nn.Conv2d(in_channels, 6, kernel_size)
    if has_similar_weights:
        model.weight.data = 1 + model.weight.data / 10
        model.weight.data[::2] *= -1
    qconfig = wb.QConfig.preset(preset, target=target, min_sqnr_db=None)
    q = wb.quantize(model, qconfig, calibration=[torch.randn(8, in_channels, 5, 5)])
    weight = q.get_params().quantized_weight.int()
    assert weight.min() >= -127
    if target == "onnx":
        pairs = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
        assert 255 * pairs.clamp(min=0).sum(2).max() <= 32767
        assert 255 * pairs.clamp(max=0).sum(2).min() >= -32768
    relative_error = (q.dequantize_weight() - model.weight).norm() / model.weight.norm()
    assert relative_error < 0.03


@pytest.mark.parametrize(("target", "mode"), [("onnx", "tensor"), ("pte", "row"), ("pt2", "row")])
def test_dynamic_input_mode_matches_target_runtime(target, mode):
    q = wb.quantize(nn.Linear(8, 8), wb.QConfig(target=target))
    assert q.scheme.input_mode == mode
    assert wb.summary(q).qconfig.target == target
