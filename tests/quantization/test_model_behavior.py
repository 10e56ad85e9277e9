"""Calibration and scoring of models that mutate inputs, keep state or have several outputs."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import workbench as wb
from tests.support import FunctionModule, build_mlp, compute_sqnr_db


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


ENTRY_POINTS = {
    "quantize": lambda model, batches: wb.quantize(model, calibration=batches),
    "smooth": wb.smooth,
    "prepare_qat": lambda model, batches: wb.prepare_qat(model, calibration=batches),
    "tune": lambda model, batches: wb.tune(model, batches).model,
    "ranges": lambda model, batches: wb.ranges(model, batches) and model,
    "compare": lambda model, batches: wb.compare(model, q := wb.quantize(model), batches) and q,
    "diagnose": lambda model, batches: wb.diagnose(model, q := wb.quantize(model), batches) and q,
    "profile": lambda model, batches: wb.profile(model, q := wb.quantize(model), batches) and q,
    "benchmark": lambda model, batches: (
        wb.benchmark(model, q := wb.quantize(model), batches, peers=False, seconds=0.05) and q
    ),
}


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_inputs_and_model_state_are_unchanged(name):
    def forward(module, x):
        module.call_count += 1
        module.input_shapes.append(x.shape)
        module.total.add_(1)
        return module.network(x.mul_(-1))

    state = {"call_count": 0, "input_shapes": [], "total": nn.Buffer(torch.zeros(2))}
    model, inputs = FunctionModule(forward, network=build_mlp(), **state), torch.randn(5, 8, 32)
    batches = list(inputs.clone())
    for module in model, ENTRY_POINTS[name](model, batches):
        assert (module.call_count, module.input_shapes, module.total.tolist()) == (0, [], [0, 0])
    assert torch.stack(batches).equal(inputs)


@pytest.mark.parametrize("name", ["quantize", "tune"])
def test_loader_that_reuses_its_buffer_gives_the_same_model(name):
    model, buffer = build_mlp(), torch.empty(8, 32)
    batches = [scale * torch.randn(8, 32) for scale in (9, 9, 9, 9, 1)]
    expected = ENTRY_POINTS[name](model, batches)
    actual = ENTRY_POINTS[name](model, ({"input": buffer.copy_(batch)} for batch in batches))
    assert actual(batches[0]).equal(expected(batches[0]))


def test_convolution_called_on_several_tensors_is_dynamic():
    def forward(module, x):
        features = module.stem(x)
        return [module.shared(features * gain) for gain in (100, 1)]

    model = FunctionModule(forward, stem=nn.Conv2d(8, 16, 3), shared=nn.Conv2d(16, 16, 3))
    x, *batches = torch.randn(4, 2, 8, 12, 12)
    q = wb.quantize(model, calibration=batches)
    assert (q.stem.scheme.input_mode, q.shared.scheme.input_mode) == ("static", "row")
    assert min(map(compute_sqnr_db, model(x), q(x))) > 30


def build_model_with_sensitive_output():
    def forward(module, x):
        return {"large": 1000 * module.first(x), "extra": [module.second(x + 40)]}

    model = FunctionModule(forward, first=nn.Linear(32, 32), second=nn.Linear(32, 32))
    model.second.bias.copy_(-40 * model.second.weight.sum(1))
    return model, list(torch.randn(8, 16, 32))


def test_compare_reports_the_worst_output():
    model, batches = build_model_with_sensitive_output()
    comparison = wb.compare(model, wb.quantize(model), batches)
    assert comparison.outputs["['large']"] > 35 > 20 > comparison.sqnr_db
    assert "output['extra'][0], the worst of 2" in comparison.headline()


def test_min_sqnr_applies_to_every_output():
    model, (x, *batches) = build_model_with_sensitive_output()
    tuned = wb.tune(model, batches, qconfig="dynamic").model
    with_min_sqnr = wb.quantize(model, wb.QConfig(min_sqnr_db=25), calibration=batches)
    for q in tuned, with_min_sqnr:
        assert list(wb.summary(q).in_float) == ["second"]
        assert compute_sqnr_db(model(x)["extra"][0], q(x)["extra"][0]) > 30


@pytest.mark.filterwarnings("ignore:Something reads an int8 layer's weight")
@pytest.mark.parametrize("preset", ["auto", "int4"])
@pytest.mark.parametrize("target", ["avx2", "portable"])
def test_pruned_weights_stay_zero(preset, target):
    model, mixing = build_mlp(64), torch.randn(8, 64)
    prune.remove(prune.random_unstructured(model[0], "weight", 0.6), "weight")
    batches = [torch.randn(64, 8) @ mixing + 0.1 * torch.randn(64, 64) for _ in range(4)]
    qconfig = wb.QConfig.preset(preset, target=target, min_sqnr_db=None)
    weight = wb.quantize(model, qconfig, calibration=batches)[0].weight.clone()
    assert not weight[model[0].weight == 0].any()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("is_padded_left", [False, True])
def test_padded_positions_match_float_encoder(has_norm, is_padded_left):
    norm = nn.LayerNorm(32) if has_norm else None
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, norm).eval(), torch.randn(3, 7, 32)
    if has_norm:
        model.norm.bias.normal_()
    padding = torch.arange(7) >= torch.tensor([[7], [2], [5]])
    options = {"src_key_padding_mask": padding.flip(1) if is_padded_left else padding}
    q = wb.quantize(model)
    for candidate in q, wb.fuse(q):
        assert compute_sqnr_db(model(x, **options), candidate(x, **options)) > 30
