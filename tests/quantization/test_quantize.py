import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from tests.support import build_mlp, compute_sqnr_db, create_outlier_input, get_int8_layers
from tests.zoo import AllLayersModel, create_batch
from workbench.core.progress import report_progress_to
from workbench.engines.packing import read_header
from workbench.quantization.qconfig import PRESETS


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_converts_every_layer(preset):
    model, inputs = AllLayersModel().eval(), create_batch(8)
    q = wb.quantize(model, preset, calibration=(create_batch(16) for _ in range(4)))
    assert not wb.summary(q).in_float
    min_sqnr_db = {"int4": 18, "x86": 25, "fbgemm": 25}.get(preset, 30)
    assert compute_sqnr_db(model(*inputs), q(*inputs)) > min_sqnr_db
    assert q.words.packed is q.same_words.packed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qconfig": "int9"}, r"Unknown qconfig 'int9'.*smoothquant"),
        ({"qconfig": 8}, r"wb.QConfig or one of"),
        ({"engine": "tpu"}, r"Unknown engine.*reference"),
        ({"qconfig": "static"}, r"needs calibration data.*'dynamic'"),
        ({"qconfig": "smoothquant"}, r"needs calibration data, for smoothing"),
        ({"qconfig": wb.QConfig(overrides={"hed": "float"})}, r"'hed' matches no layer"),
        ({"calibration": []}, r"no batches.*at least one"),
        ({"calibration": iter(())}, r"already used up"),
        ({"calibration": "some text"}, r"iterable of batches"),
        (
            {"calibration": [torch.ones(2, 32), torch.ones(2, 5)]},
            r"(?s)batch 1, float32\[2, 5\].*must be",
        ),
        ({"calibration": [{"y": torch.ones(2, 32)}]}, r"rejected batch 0.*'y'"),
        ({"calibration": [torch.full((2, 32), torch.nan)]}, r"batch 0 put NaN.*'0'.*Remove"),
        ({"calibration": [torch.full((2, 32), -torch.inf)]}, r"NaN or infinity"),
    ],
)
def test_invalid_input_raises_descriptive_error_and_preserves_model(options, message):
    model = build_mlp().train()
    original_state = copy.deepcopy(model.state_dict())
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.quantize(model, **options)
    torch.testing.assert_close(model.state_dict(), original_state, atol=0, rtol=0)
    assert all(module.training and not module._forward_hooks for module in model.modules())


def test_unsupported_models_are_rejected():
    with_nan, with_lock = build_mlp(), build_mlp()
    with_nan[2].weight.data[1, 1] = torch.nan
    with_lock.lock = threading.Lock()
    for model, message in [
        (with_nan, r"'2.weight' holds NaN.*Reload"),
        (with_lock, r"cannot be copied"),
        (wb.quantize(build_mlp()), r"already quantized"),
        (build_mlp().to("meta"), r"no values yet"),
        ("bert-base", r"Expected a torch.nn.Module"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.quantize(model)


def test_float_layers_share_no_memory_with_source_model():
    model = AllLayersModel()
    q = wb.quantize(model, wb.QConfig(overrides={"out": "float", nn.LSTM: "float"}))
    source_pointers = {tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    assert not source_pointers & {tensor.data_ptr() for tensor in (*q.parameters(), *q.buffers())}
    assert type(q.lstm) is nn.LSTM
    assert all(weight.requires_grad for weight in model.parameters())


def test_every_form_of_calibration_gives_the_same_model():
    model, x = build_mlp(), create_outlier_input(64)
    forms = [
        (batch for batch in x.split(16)),
        [(batch,) for batch in x.split(16)],
        [{"input": batch} for batch in x.split(16)],
        DataLoader(x, 16),
        DataLoader(TensorDataset(x), 16),
        DataLoader(TensorDataset(x, torch.arange(64)), 16),
    ]
    expected = wb.quantize(model, "static", calibration=x.split(16))(x)
    assert all(wb.quantize(model, "static", calibration=form)(x).equal(expected) for form in forms)


def test_calibration_reports_progress():
    calls = []
    with report_progress_to(lambda *call: calls.append(call)):
        wb.quantize(build_mlp(), calibration=[torch.randn(4, 32)] * 3)
    assert calls[:3] == [("Calibration", completed_count, 3) for completed_count in range(3)]


def test_siblings_share_smoothing_and_range():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    x = create_outlier_input(60).view(6, 10, 32)
    q = wb.quantize(layer, wb.QConfig(activations="static", alpha=0.5), calibration=[x])
    (group,) = wb.summary(q).groups
    assert group == ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    for key in ("input_multiplier", "input_scale", "input_zero_point"):
        first, *others = (q.state_dict()[f"{name}.{key}"] for name in group)
        assert all(first.equal(other) for other in others)


def test_in_place_mutation_prevents_sibling_grouping():
    class InPlaceScalingModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            x = x.clone()
            return self.a(x) + self.b(x.mul_(10))

    model, x = InPlaceScalingModel(), torch.randn(32, 8)
    q = wb.quantize(model, "static", calibration=[x])
    assert not wb.summary(q).groups
    assert compute_sqnr_db(model(x), q(x)) > 35


@pytest.mark.parametrize("batch_first", [False, True])
def test_calibration_applies_src_key_padding_mask(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=batch_first)
    x, padding = torch.randn(4, 4, 16), torch.arange(4).expand(4, 4) == 3
    x[:, 3] = 500
    inputs = {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": padding}
    assert wb.ranges(layer, [inputs])["self_attn.q_proj"].max_values.max() < 10


def test_encoder_mask_does_not_apply_to_decoder_tokens():
    config = transformers.T5Config(
        vocab_size=30, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2
    )
    model, ids = transformers.T5Model(config).eval(), torch.arange(1, 9)[None]
    mask = (ids < 3).long()
    padded = wb.ranges(
        model, [{"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids}]
    )
    unpadded = wb.ranges(model, [{"input_ids": ids[:, :2], "decoder_input_ids": ids}])
    for actual, expected in zip(padded.inputs, unpadded.inputs, strict=True):
        assert actual.absmax == pytest.approx(expected.absmax, abs=1e-4)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(96, 48), (512, 96)),
        (nn.Linear(70, 9), (512, 70)),
        (nn.Conv2d(32, 24, 3), (4, 32, 12, 12)),
    ],
)
def test_auto_rounds_within_the_avx2_bound_for_that_target_only(layer, shape):
    nn.init.normal_(layer.weight)
    x = torch.randn(shape)
    bounded, unbounded = (
        wb.quantize(layer, wb.QConfig.preset("auto", target=target), calibration=[x])
        for target in ("avx2", "avx512-vnni")
    )
    assert [read_header(q.packed).int16_accumulation_length for q in (bounded, unbounded)] == [8, 0]
    assert wb.summary(bounded).qconfig.target == "avx2"
    assert compute_sqnr_db(layer(x), bounded(x)) > 33


def test_the_default_target_is_the_engine(engine):
    assert wb.summary(wb.quantize(build_mlp(), engine=engine.name)).qconfig.target == engine.name


def test_int4_uses_gptq_with_calibration_data():
    layer, mixing = nn.Linear(128, 64), torch.randn(24, 128)
    calibration, x = (torch.randn(1024, 24) @ mixing + torch.randn(1024, 128) for _ in range(2))
    baseline, compensated = (
        wb.quantize(layer, "int4", calibration=data) for data in (None, [calibration])
    )
    assert compute_sqnr_db(layer(x), compensated(x)) > compute_sqnr_db(layer(x), baseline(x)) + 4
    assert baseline.packed.nbytes < 0.2 * layer.weight.nbytes


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(32, 32),
        nn.Conv1d(32, 32, 3),
        nn.Conv1d(32, 32, 3, groups=32),
        nn.ConvTranspose1d(32, 8, 3),
    ],
)
def test_equalization_improves_sqnr_with_outlier_channel(layer):
    calibration, x = create_outlier_input(1024), create_outlier_input(256)
    if not isinstance(layer, nn.Linear):
        calibration, x = (rows.view(-1, 16, 32).transpose(1, 2) for rows in (calibration, x))
    weight_by_input_channel = (
        layer.weight if layer.weight.shape[1] != 32 else layer.weight.transpose(0, 1)
    )
    weight_by_input_channel.data[3] /= 60
    baseline, equalized = (
        wb.quantize(layer, wb.QConfig(activations="static", alpha=alpha), calibration=[calibration])
        for alpha in (None, "auto")
    )
    assert compute_sqnr_db(layer(x), equalized(x)) > compute_sqnr_db(layer(x), baseline(x)) + 10
    torch.testing.assert_close(wb.smooth(layer, [calibration])(x), layer(x), atol=1e-4, rtol=1e-4)


def test_observers_clip_a_long_tail():
    x = torch.randn(2000, 32) ** 3
    scales = {}
    for observer in ("minmax", "percentile", "mse"):
        qconfig = wb.QConfig(
            activations="static", activation_bits=4, observer=observer, percentile=99
        )
        q = wb.quantize(nn.Linear(32, 4), qconfig, calibration=[x])
        scales[observer] = q.get_params().input_qparams.scale
    assert scales["minmax"] == (x.max() - x.min()) / 15
    assert 0.98 < 15 * scales["percentile"] / (x.quantile(0.99) - x.quantile(0.01)) < 1.02
    assert scales["mse"] < 0.7 * scales["minmax"]


@pytest.mark.parametrize(
    ("level", "mode"),
    [
        ({}, "row"),
        ({"activation_granularity": "tensor"}, "tensor"),
        ({"activations": "static"}, "static"),
    ],
    ids=["O1", "O2", "O3"],
)
def test_smoothquant_levels_select_input_mode(level, mode):
    layer, x = nn.Linear(32, 8), create_outlier_input(64)
    qconfig = wb.QConfig(alpha=0.5, weight_granularity="tensor", activation_symmetric=True, **level)
    q = wb.quantize(layer, qconfig, calibration=[x])
    assert (q.scheme.input_mode, len(q.get_params().weight_scale.unique())) == (mode, 1)
    assert compute_sqnr_db(layer(x), q(x)) > 30


def test_auto_keeps_a_sensitive_layer_in_float():
    class OffsetCancellingModel(nn.Module):
        """Adds a large offset to the input of `sensitive`, and subtracts it from the output."""

        def __init__(self):
            super().__init__()
            self.first, self.sensitive, self.last = (nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            x = self.first(x)
            return self.last(self.sensitive(x + 100) - self.sensitive(torch.full_like(x, 100)))

    model, x = OffsetCancellingModel(), torch.randn(64, 32)
    q = wb.quantize(model, calibration=x.split(16))
    assert list(wb.summary(q).in_float) == ["sensitive"]
    assert compute_sqnr_db(model(x), q(x)) > 30
    assert len(get_int8_layers(wb.quantize(model, "smoothquant", calibration=[x]))) == 3


def test_summary_lists_float_layers():
    model = nn.ModuleDict(
        {
            "volume": nn.Conv3d(2, 2, 2),
            "renormed": nn.Embedding(4, 4, max_norm=1),
            "old_norm": nn.utils.spectral_norm(nn.Linear(4, 4)),
            "new_norm": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        }
    )
    q = wb.quantize(model)
    assert list(wb.summary(q).in_float) == ["volume", "renormed", "old_norm"]
    assert compute_sqnr_db(model.new_norm(torch.eye(4)), q.new_norm(torch.eye(4))) > 35
    with pytest.warns(wb.WorkbenchWarning, match="No layer became int8"):
        wb.quantize(model.volume)


class LanguageModel(nn.Sequential):
    generate = None


def test_outlier_tokens_do_not_dominate_smoothing():
    """A language model's first token has such outliers, in channels that other tokens use too."""
    layer, x = LanguageModel(nn.Linear(256, 64)), torch.randn(2, 1024, 256)
    x[:, ::32, 5] = 3000
    smoothed, baseline = (
        wb.quantize(layer, q, calibration=x[0]) for q in ("smoothquant", "dynamic")
    )
    typical_rows = x[1, 1:32]
    assert (
        compute_sqnr_db(layer(typical_rows), smoothed(typical_rows))
        > compute_sqnr_db(layer(typical_rows), baseline(typical_rows)) - 1
    )


def test_rms_smoothing_outperforms_absmax_on_heavy_tailed_input():
    """Gated activations are heavy-tailed, so a channel's absmax has a high variance."""
    layer = LanguageModel(nn.Linear(256, 64))
    x = torch.randn(2, 2048, 256) * torch.randn(2, 2048, 256) ** 2 * torch.logspace(0, 1, 256)
    assert wb.ranges(layer, x[0], "smoothquant").inputs[0].by_rms
    assert not wb.ranges(layer[0], x[0], "smoothquant").inputs[0].by_rms
    scores = [
        compute_sqnr_db(
            layer(x[1]), wb.quantize(layer, wb.QConfig(alpha=alpha), calibration=x[0])(x[1])
        )
        for alpha in ("auto", None, 0.25, 0.5, 0.8)
    ]
    assert scores[0] > max(scores[1:])
