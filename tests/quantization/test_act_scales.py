import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.support import compute_sqnr_db, create_outlier_input, get_int8_layers
from workbench.core.errors import DataError


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        layers = {"gate": nn.Linear(32, 48), "up": nn.Linear(32, 48), "down": nn.Linear(48, 8)}
        self.mlp = nn.ModuleDict(layers)

    def forward(self, x):
        return self.mlp.down(self.mlp.gate(x).sigmoid() * self.mlp.up(x))


def collect_act_scales(model, x):
    """Return the per-channel absmax of each linear layer's input, as SmoothQuant records it."""
    scales, names = {}, {layer: name for name, layer in model.named_modules()}

    def record_absmax(layer, args):
        if isinstance(layer, nn.Linear):
            scales[names[layer]] = args[0].abs().flatten(0, -2).amax(0)

    with torch.no_grad(), nn.modules.module.register_module_forward_pre_hook(record_absmax):
        model(x)
    return scales


@pytest.fixture
def model_input_and_scales():
    model, x = GatedMlp().eval(), create_outlier_input(256)
    return model, x, collect_act_scales(model, x)


@given(st.floats(0, 1), st.sampled_from(["dynamic", "static"]))
def test_act_scales_match_calibration_on_source_data(alpha, activations):
    model, x = GatedMlp().eval(), create_outlier_input(64)
    qconfig = wb.QConfig(alpha=alpha, activations=activations, activation_symmetric=True)
    from_data = wb.quantize(model, qconfig, calibration=[x])
    from_scales = wb.quantize(model, qconfig, calibration=collect_act_scales(model, x))
    assert from_scales(x).equal(from_data(x))
    assert wb.summary(from_scales).groups == (("mlp.gate", "mlp.up"),)


@pytest.mark.parametrize("qconfig", ["smoothquant", "auto"])
@pytest.mark.parametrize("convert_path", [str, lambda path: path])
def test_presets_accept_act_scales_file(tmp_path, model_input_and_scales, qconfig, convert_path):
    model, x, scales = model_input_and_scales
    torch.save(scales, tmp_path / "gated.pt")
    quantized = wb.quantize(model, qconfig, calibration=convert_path(tmp_path / "gated.pt"))
    unsmoothed = wb.quantize(model, "dynamic")
    assert compute_sqnr_db(model(x), quantized(x)) > compute_sqnr_db(model(x), unsmoothed(x)) + 2
    layers = wb.summary(quantized).layers
    assert [layer.alpha for layer in layers] == [0.5] * 3
    assert all(("no rows" in layer.note) == (qconfig == "auto") for layer in layers)


def test_smooth_accepts_act_scales(model_input_and_scales):
    model, x, scales = model_input_and_scales
    smoothed = wb.smooth(model, scales, alpha=0.8)
    assert smoothed.mlp.gate.multiplier.equal(wb.smooth(model, [x], 0.8).mlp.up.multiplier)
    assert compute_sqnr_db(model(x), smoothed(x)) > 100


def test_torch_ao_static_kernels_are_unused_without_output_range(model_input_and_scales):
    model, x, scales = model_input_and_scales
    if not any(engine.name == "qnnpack" and engine.available for engine in wb.engines()):
        pytest.skip("needs qnnpack")
    qconfig = wb.QConfig(alpha=0.5, activations="static", weight_granularity="tensor")
    quantized = wb.quantize(model, qconfig, calibration=scales, engine="qnnpack")
    assert not any(layer.engine.is_torch_ao for layer in get_int8_layers(quantized).values())
    assert compute_sqnr_db(model(x), quantized(x)) > 20


@pytest.mark.parametrize(
    ("corrupt_scales", "message"),
    [
        (lambda scales: scales.pop("mlp.up"), "no entry for 'mlp.up'"),
        (lambda scales: scales.update({"mlp.more": torch.ones(4)}), "'mlp.more', which this"),
        (lambda scales: scales.update({"mlp.up": torch.ones(4)}), "4 channels for 'mlp.up'"),
        (lambda scales: scales["mlp.down"][:1].fill_(torch.inf), "'mlp.down' are not magnitudes"),
        (lambda scales: scales["mlp.down"].neg_(), "'mlp.down' are not magnitudes"),
    ],
)
def test_mismatched_act_scales_error_names_the_layer(
    model_input_and_scales, corrupt_scales, message
):
    model, _, scales = model_input_and_scales
    corrupt_scales(scales)
    with pytest.raises(DataError, match=message):
        wb.quantize(model, "smoothquant", calibration=scales)


@pytest.mark.parametrize(
    ("qconfig", "message"),
    [
        ("int4", "compensated rounding needs real inputs"),
        ("fbgemm", "histogram observer needs real inputs"),
        (wb.QConfig(alpha=0.5, min_sqnr_db=30), "min_sqnr_db needs real inputs"),
    ],
)
def test_settings_that_need_sampled_rows_are_rejected(model_input_and_scales, qconfig, message):
    model, _, scales = model_input_and_scales
    with pytest.raises(DataError, match=message):
        wb.quantize(model, qconfig, calibration=scales)


def test_invalid_files_are_rejected_without_executing_code(tmp_path, model_input_and_scales):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"mlp.up": MkdirOnUnpickle()}, tmp_path / "code.pt")
    torch.save([torch.ones(2, 32)], tmp_path / "batches.pt")
    (tmp_path / "text.pt").write_text("some text")
    messages = {"code": "no code", "batches": "not an act_sc", "text": "damaged", "no": "the path"}
    for name, message in messages.items():
        with pytest.raises(DataError, match=message):
            wb.quantize(
                model_input_and_scales[0], "smoothquant", calibration=tmp_path / f"{name}.pt"
            )
    assert not (tmp_path / "ran").exists()


def test_mapping_of_vector_arguments_is_treated_as_batch():
    class LayerNamedLikeArgument(nn.Module):
        def __init__(self):
            super().__init__()
            self.x = nn.Linear(8, 2)

        def forward(self, x):
            return self.x(x)

    quantized = wb.quantize(LayerNamedLikeArgument(), "static", calibration={"x": torch.rand(8)})
    assert wb.summary(quantized).layers[0].mac_count == 16
