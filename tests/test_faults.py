"""Inputs that have broken other quantizers."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import workbench as wb
from tests.memory import needs_linux, run_python
from tests.support import build_mlp, compute_sqnr_db, get_int8_layers, record_op_names

MIN_SQNR_DB = 30


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.filterwarnings("error::workbench.WorkbenchWarning")
def test_transformer_encoder_layer_calls_int8_ops(engine, is_padded, is_stacked):
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), torch.randn(2, 5, 32)
    model = (nn.TransformerEncoder(layer, 1) if is_stacked else layer).eval()
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    mask, q = padding if is_padded else None, wb.quantize(model, engine=engine.name)
    expected, actual = (module(x, src_key_padding_mask=mask)[~padding] for module in (model, q))
    assert compute_sqnr_db(expected, actual) > MIN_SQNR_DB
    names = record_op_names(lambda: q(x, src_key_padding_mask=mask))
    assert names.count(engine.ops.linear.name()) == 6


@pytest.mark.filterwarnings("error::workbench.WorkbenchWarning")
def test_reading_weight_dtype_does_not_prevent_quantization(engine):
    class InputCastingModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(16, 16)

        def forward(self, x):
            return self.linear(x.to(self.linear.weight.dtype).to(self.linear.weight.data.device))

    model, x = InputCastingModel(), torch.randn(2, 16)
    q = wb.quantize(model, calibration=[x], engine=engine.name)
    assert list(get_int8_layers(q)) == ["linear"]
    assert compute_sqnr_db(model(x), q(x)) > MIN_SQNR_DB


def test_gpt2_conv1d_layers_are_quantized():
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4, vocab_size=64)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (1, 8))
    q = wb.quantize(model)
    summary = wb.summary(q)
    assert [bool(layer.engine) for layer in summary.layers if layer.type == "Conv1D"] == [True] * 4
    assert "output head" in summary.in_float["lm_head"]
    assert "shares its weight" in summary.in_float["transformer.wte"]
    assert q.lm_head.weight is q.transformer.wte.weight
    assert compute_sqnr_db(model(ids).logits, q(ids).logits) > MIN_SQNR_DB


@pytest.mark.parametrize("float_name", ["0", "1", None])
def test_broken_tie_between_embedding_and_linear_is_noted(tmp_path, float_name):
    model, ids = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 64)), torch.arange(64)
    model[1].weight = model[0].weight
    q = wb.quantize(model, wb.QConfig(overrides={float_name: "float"} if float_name else {}))
    wb.save(q, tmp_path)
    for candidate in (q, wb.load(tmp_path, model)):
        assert candidate(ids).equal(q(ids))
        assert compute_sqnr_db(model(ids), candidate(ids)) > MIN_SQNR_DB
        for layer in wb.summary(candidate).layers:
            if layer.name == float_name:
                assert candidate.get_submodule(float_name).weight.equal(model[0].weight)
            else:
                assert "tie" in layer.note
                assert "broken" in layer.note


@pytest.mark.parametrize("preset", ["static", "smoothquant"])
def test_uncalibrated_branch_warns_and_preserves_sqnr(preset):
    class BranchingModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.positive, self.negative = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.positive(x) if x.sum() > 0 else self.negative(x)

    model, x = BranchingModel(), torch.rand(32, 8)
    with pytest.warns(wb.WorkbenchWarning, match="'negative'"):
        q = wb.quantize(model, preset, calibration=[x])
    assert min(compute_sqnr_db(model(batch), q(batch)) for batch in (x, -x)) > MIN_SQNR_DB
    assert [layer.name for layer in wb.summary(q).layers if layer.note] == ["negative"]


@pytest.mark.parametrize("preset", ["dynamic", "static", "weight-only"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular", "transposed"])
def test_convolution_padding_matches_float(engine, mode, preset):
    if mode == "transposed":
        layer = nn.ConvTranspose2d(4, 6, 3, groups=2)
    else:
        layer = nn.Conv2d(4, 4, 2, padding="same", groups=2, dilation=3, padding_mode=mode)
    x = torch.randn(1, 4, 9, 9) + 1
    expected, actual = layer(x), wb.quantize(layer, preset, calibration=[x], engine=engine.name)(x)
    assert compute_sqnr_db(expected, actual) > MIN_SQNR_DB
    assert (expected - actual).abs().max() < 0.04


@pytest.mark.parametrize("alpha", ["auto", 0.5])
def test_smoothing_preserves_residual_connection(alpha):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)
            self.norm.weight[3] = 50
            self.linear.weight[:, 3] /= 50

        def forward(self, x):
            x = self.norm(x)
            return x + self.linear(x)

    model, x = Residual(), torch.randn(8, 16, 16)
    smoothed = wb.smooth(model, [x], alpha)
    torch.testing.assert_close(smoothed(x), model(x), atol=1e-4, rtol=1e-5)
    assert smoothed.linear.multiplier[3] < 0.3 * smoothed.linear.multiplier.median()


@pytest.mark.parametrize(
    "preset", ["auto", "dynamic", "static", "smoothquant", "weight-only", "int4"]
)
@pytest.mark.parametrize("is_calibration_zero", [False, True])
def test_zero_rows_columns_and_channels_give_finite_output(engine, preset, is_calibration_zero):
    layer, x = nn.Linear(8, 4), torch.randn(4, 8)
    layer.weight[1], layer.weight[:, 2], x[:, 5] = 0, 0, 0
    q = wb.quantize(layer, preset, calibration=[x * (not is_calibration_zero)], engine=engine.name)
    assert get_int8_layers(q)
    assert q(x).isfinite().all()
    assert q(torch.zeros(4, 8)).equal(layer.bias.expand(4, 4))


def test_training_mode_does_not_affect_calibration():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 8)).train()
    original_state, x = copy.deepcopy(model.state_dict()), torch.randn(16, 8) * 3 + 1
    q = wb.quantize(model, "static", calibration=[x])
    assert all(module.training for module in model.modules())
    assert not any(module.training for module in q.modules())
    torch.testing.assert_close(model.state_dict(), original_state, atol=0, rtol=0)
    from_eval_mode = wb.quantize(model.eval(), "static", calibration=[x])
    torch.testing.assert_close(q.state_dict(), from_eval_mode.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(16, 16), (16,)), (nn.Conv2d(3, 4, 3), (3, 6, 6))]
)
def test_dynamic_row_output_is_independent_of_batch(engine, layer, shape):
    q, row = wb.quantize(layer, "dynamic", engine=engine.name), torch.randn(1, *shape)
    assert q(torch.cat([row, 1000 * torch.randn(1, *shape)]))[:1].equal(q(row))


def test_near_zero_weights_preserve_bias(engine):
    layer, x = nn.Linear(8, 2), torch.randn(3, 8)
    layer.weight.fill_(1e-8), layer.bias.fill_(3)
    q = wb.quantize(layer, "static", calibration=[x], engine=engine.name)
    torch.testing.assert_close(q(x), torch.full((3, 2), 3.0))


@pytest.mark.parametrize(("in_features", "out_features"), [(140_000, 1), (64, 16)])
def test_all_ones_neither_overflow_nor_saturate(engine, in_features, out_features):
    layer = nn.Linear(in_features, out_features, bias=False)
    layer.weight.fill_(1)
    result = wb.quantize(layer, engine=engine.name)(torch.ones(1, in_features))
    torch.testing.assert_close(result, torch.full((1, out_features), float(in_features)))


def test_linear_accepts_strided_transposed_and_empty_inputs(engine):
    q = wb.quantize(nn.Linear(16, 8), engine=engine.name)
    for x in (torch.randn(8, 16)[::2], torch.randn(16, 4).T, torch.randn(16).expand(3, 16)):
        assert q(x).equal(q(x.contiguous()))
    assert q(torch.empty(0, 16)).shape == (0, 8)


def test_a_static_model_loads_in_a_new_process(tmp_path):
    source = "nn.Sequential(nn.Conv2d(3, 4, 3), nn.Hardswish(), nn.Conv2d(4, 4, 1))"
    x = torch.randn(1, 3, 8, 8)
    q = wb.quantize(eval(source), "static", calibration=[x])
    wb.save(q, tmp_path)
    torch.save((x, q(x), q), tmp_path / "expected.pt")
    code = f"""
import sys, torch, workbench as wb
from torch import nn
x, y, pickled = torch.load(sys.argv[1] + "/expected.pt", weights_only=False)
print(wb.load(sys.argv[1], {source})(x).equal(y), pickled(x).equal(y))
"""
    process = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert process.stdout.split() == ["True", "True"], process.stderr


def test_converted_model_matches_qat_output():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    x = torch.randn(4, 3, 8, 8)
    trained = wb.prepare_qat(model, "static", calibration=[x])
    optimizer = torch.optim.SGD(trained.parameters(), 0.05)
    with torch.enable_grad():
        for _ in range(5):
            optimizer.zero_grad()
            trained(torch.randn_like(x)).square().mean().backward()
            optimizer.step()
    wb.freeze_ranges(trained)
    assert not trained[0].weight.equal(model[0].weight)
    torch.testing.assert_close(wb.convert(trained)(x), trained.eval()(x), atol=1e-5, rtol=0)


@pytest.mark.slow
@needs_linux
def test_calibration_memory_does_not_grow_with_the_batch_count():
    program = """
import torch, workbench as wb
from tests.memory import measure_peak_growth
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
for count, collect in ((10, iter), (10, iter), (300, iter), (300, list)):
    batches = (torch.randn(512, 256) for _ in range(count))
    print(measure_peak_growth(lambda: wb.quantize(model, calibration=collect(batches))) >> 20)
"""
    process = run_python(program)
    assert process.returncode == 0, process.stderr
    _, few_mb, many_mb, retained_mb = map(int, process.stdout.split())
    assert many_mb - few_mb < 16
    assert retained_mb - few_mb > 100  # the measurement does detect 150 MB of retained batches


@pytest.mark.parametrize("mask_source", ["mapping", "tuple", "inside"])
def test_padding_does_not_affect_scales(mask_source):
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=64,
    )
    bert = transformers.BertModel(config).eval()
    bert.embeddings.word_embeddings.weight[0, 7] = 100

    class InternalMaskModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = bert

        def forward(self, ids):
            return self.bert(ids, attention_mask=(ids != 0).long())

    def compute_scales(ids):
        mask = (ids != 0).long()
        batches = {"mapping": {"input_ids": ids, "attention_mask": mask}, "tuple": (ids, mask)}
        model = InternalMaskModel() if mask_source == "inside" else bert
        qconfig = wb.QConfig(activations="static", alpha=0.5)
        state = wb.quantize(
            model, qconfig, calibration=[batches.get(mask_source, ids)]
        ).state_dict()
        return {key: value for key, value in state.items() if "scale" in key or "multiplier" in key}

    unpadded = torch.tensor([[5, 9, 17, 3]])
    torch.testing.assert_close(
        compute_scales(nn.functional.pad(unpadded, (0, 28))), compute_scales(unpadded)
    )


@pytest.mark.parametrize("channel_scale", [0, 1e-4])
def test_smoothing_preserves_sqnr_with_near_zero_calibration_channel(channel_scale):
    layer, calibration, x = nn.Linear(64, 64), torch.randn(256, 64), torch.randn(256, 64)
    calibration[:, 9] *= channel_scale
    dynamic_sqnr_db = compute_sqnr_db(layer(x), wb.quantize(layer, "dynamic")(x))
    for alpha in ("auto", 0.5):
        q = wb.quantize(layer, wb.QConfig(alpha=alpha), calibration=[calibration])
        assert compute_sqnr_db(layer(x), q(x)) > dynamic_sqnr_db - 1.5


def test_subclass_and_hook_behavior_is_preserved():
    class LinearRelu(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    class NormRelu(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    class EmptySubclass(nn.Linear):
        pass

    layers = nn.Conv2d(2, 2, 1), NormRelu(2), LinearRelu(8, 8), nn.Linear(8, 8), EmptySubclass(8, 8)
    model, x = nn.Sequential(*layers).eval(), torch.randn(3, 2, 8, 8)
    model[3].register_forward_hook(lambda layer, args, output: -3 * output)
    q = wb.quantize(model, calibration=[x])
    assert compute_sqnr_db(model(x), q(x)) > MIN_SQNR_DB
    expected = {"2": "LinearRelu has its own forward", "3": "it has a forward hook"}
    assert wb.summary(q).in_float == expected


def test_compiled_model_quantizes_like_eager_model():
    model, x = build_mlp(), torch.randn(9, 32)
    from_eager = wb.quantize(model, calibration=[x])
    partially_compiled = nn.Sequential(torch.compile(model[0]), model[1], model[2])
    for compiled in (torch.compile(model), partially_compiled):
        q = wb.quantize(compiled, calibration=[x])
        assert q(x).equal(from_eager(x))
        assert q.state_dict().keys() == from_eager.state_dict().keys()
