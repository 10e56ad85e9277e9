"""Each test injects one fault. Its finding must rank first, and its fix must run as printed."""

from collections import Counter

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import FunctionModule, build_mlp, compute_sqnr_db, create_outlier_input
from workbench.analysis import profile
from workbench.engines.cpu import library
from workbench.engines.torch_ao.backend import get_unavailable_reason
from workbench.engines.torch_ao.models import build_dynamic_peer, build_static_peer

pytestmark = pytest.mark.skipif(library.OPS is None, reason="the reference engine is always slow")


@pytest.fixture(autouse=True)
def op_milliseconds(monkeypatch):
    """Mock the time of each op that the profiler records. An op not in the result takes 1 ms."""
    times, profile_pass = {"aten::linear": 10}, profile._profile_forward_pass

    def profile_with_fixed_times(model, batch):
        return Counter({(layer, op): times.get(op, 1) for layer, op in profile_pass(model, batch)})

    monkeypatch.setattr(profile, "_profile_forward_pass", profile_with_fixed_times)
    return times


def build_network(width=256):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), *build_mlp(width)).eval()


def apply_first_fix(model, quantized, calibration, inputs):
    """Return the first finding, and the SQNR gain in dB from executing its fix."""
    finding = wb.diagnose(model, quantized, inputs).findings[0]
    namespace = {"wb": wb, "torch": torch, "model": model, "q": quantized}
    exec(finding.fix, namespace := namespace | {"calibration": calibration, "inputs": inputs})
    x = inputs[0]
    return finding, compute_sqnr_db(model(x), namespace["q"](x)) - compute_sqnr_db(
        model(x), quantized(x)
    )


def create_batches(create_input, batch_count=4):
    return [create_input(128, 256) for _ in range(batch_count)]


@pytest.mark.parametrize("preset", ["auto", "dynamic", "static"])
def test_accurate_model_has_no_findings(preset):
    model = build_network()
    quantized = wb.quantize(model, preset, calibration=create_batches(torch.randn))
    result = wb.diagnose(model, quantized, create_batches(torch.randn))
    assert result.findings == ()
    assert result.headline().startswith("No problem found")


def create_heavy_tailed_input(row_count, width):
    return torch.randn(row_count, width) * (2 * torch.rand(row_count, 1)).exp()


@pytest.mark.parametrize("batch_count", [1, 4])
def test_diagnose_detects_too_few_calibration_samples(batch_count):
    model, calibration = build_network(), [torch.randn(3, 256)]
    quantized = wb.quantize(model, "static", calibration=calibration)
    finding, gain_db = apply_first_fix(
        model, quantized, calibration, create_batches(create_heavy_tailed_input, batch_count)
    )
    assert (finding.kind, gain_db > 6) == ("little calibration", True)
    assert "3 samples" in finding.problem


def test_diagnose_detects_calibration_distribution_shift():
    model, calibration = build_network(), create_batches(torch.rand)
    quantized = wb.quantize(model, "static", calibration=calibration)
    finding, gain_db = apply_first_fix(model, quantized, calibration, create_batches(torch.randn))
    assert (finding.kind, gain_db > 6) == ("unlike calibration", True)
    assert "of the input of '0'" in finding.evidence


@pytest.mark.parametrize("preset", ["dynamic", "static", "x86"])
def test_diagnose_detects_outlier_channel(preset):
    model, calibration = build_network(), create_batches(create_outlier_input)
    model[0].weight.data[:, 3] /= 60
    quantized = wb.quantize(model, preset, calibration=calibration)
    finding, gain_db = apply_first_fix(
        model, quantized, calibration, create_batches(create_outlier_input)
    )
    assert (finding.kind, gain_db > 6) == ("outliers", True)
    assert "At '0', channel 3" in finding.evidence


class SensitiveLayerModel(nn.Module):
    """One layer's input has a large offset, and its name needs escaping."""

    SENSITIVE_NAME = "<b>'[x]*"

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(256, 256), build_mlp(256)
        self.add_module(self.SENSITIVE_NAME, nn.Linear(256, 256))

    def forward(self, x):
        x, layer = self.first(x), self.get_submodule(self.SENSITIVE_NAME)
        return self.last(layer(x + 100) - layer(torch.full_like(x, 100)))


def test_diagnose_detects_sensitive_layer():
    model, calibration = SensitiveLayerModel(), create_batches(torch.randn)
    quantized = wb.quantize(model, "smoothquant", calibration=calibration)
    finding, gain_db = apply_first_fix(model, quantized, calibration, create_batches(torch.randn))
    assert (finding.kind, gain_db > 10) == ("sensitive layers", True)
    result = wb.diagnose(model, quantized, calibration)
    assert "<b>'" not in result._repr_html_()
    assert result.plot().axes


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.users, self.score = (
            nn.Embedding(5000, 64),
            nn.Embedding(500, 64),
            nn.Linear(128, 1),
        )

    def forward(self, user, history):
        user_embedding, item_embeddings = self.users(user), self.items(history)
        weights = (item_embeddings * user_embedding[:, None]).sum(2, keepdim=True).softmax(1)
        return self.score(torch.cat([(item_embeddings * weights).sum(1), user_embedding], 1))


def test_diagnose_detects_non_gemm_bottleneck(op_milliseconds):
    op_milliseconds["aten::mul"] = 30
    model, inputs = Recommender(), [(torch.randint(500, (256,)), torch.randint(5000, (256, 200)))]
    findings = wb.diagnose(model, wb.quantize(model, calibration=inputs), inputs).findings
    assert findings[0].kind == "outside the layers"
    assert "mul" in findings[0].evidence


def test_diagnose_detects_layers_slower_than_float(op_milliseconds):
    op_milliseconds["workbench_reference::linear"] = 20
    model, inputs = build_network(1024), [torch.randn(1, 1024)]
    finding = wb.diagnose(model, wb.quantize(model, engine="reference"), inputs).findings[0]
    assert finding.kind == "slower than float"
    assert "wb.fuse" in finding.fix


@pytest.mark.skipif(bool(get_unavailable_reason("x86")), reason="needs torch.ao")
@pytest.mark.filterwarnings("ignore")
def test_diagnose_supports_torch_ao_models():
    from torch.ao import quantization

    model = build_network()
    model[0].weight.data[:, 3] /= 60
    calibration, inputs = create_batches(create_outlier_input), create_batches(create_outlier_input)
    finding, gain_db = apply_first_fix(model, build_dynamic_peer(model), calibration, inputs)
    assert (finding.kind, gain_db > 6) == ("outliers", True)

    wrapped, calibration = quantization.QuantWrapper(build_network()), create_batches(torch.rand)
    wrapped.qconfig = quantization.get_default_qconfig("x86")
    observed = quantization.prepare(wrapped.eval())
    observed(calibration[0] - 0.5)
    for quantized, float_model in (
        (quantization.convert(observed), wrapped),
        (build_static_peer(wrapped.module, [calibration[0] - 0.5]), wrapped.module),
    ):
        findings = wb.diagnose(float_model, quantized, create_batches(torch.randn)).findings
        assert "calibration" in [finding.kind for finding in findings[:2]]


def test_diagnose_rejects_float_model():
    with pytest.raises(wb.WorkbenchError, match="not quantized"):
        wb.diagnose(build_mlp(), build_mlp(), [torch.randn(2, 32)])


# Weights that are bounded for AVX2 have a coarser scale, which costs every layer a few decibels.
@pytest.mark.parametrize(("target", "min_sqnr_db"), [("avx512-vnni", 30), ("avx2", 27)])
def test_tune_keeps_only_the_sensitive_layer_in_float(target, min_sqnr_db):
    model, calibration, x = (
        SensitiveLayerModel(),
        create_batches(torch.randn, 8),
        torch.randn(64, 256),
    )
    qconfig = wb.QConfig.preset("auto", target=target)
    tuned = wb.tune(model, iter(calibration), min_sqnr_db=min_sqnr_db, qconfig=qconfig)
    assert list(wb.summary(tuned.model).in_float) == [SensitiveLayerModel.SENSITIVE_NAME]
    assert compute_sqnr_db(model(x), tuned.model(x)) > min_sqnr_db
    assert wb.quantize(model, tuned.qconfig, calibration=calibration)(x).equal(tuned.model(x))
    assert tuned.plot().axes
    assert wb.tune(model, calibration, min_sqnr_db=150).model(x).equal(model(x))


def test_tune_limits_metric_decrease_to_max_drop():
    model, x = SensitiveLayerModel(), torch.randn(512, 256)
    labels = model(x).argmax(1)

    def compute_accuracy(module):
        return (module(x).argmax(1) == labels).float().mean()

    tuned = wb.tune(model, create_batches(torch.randn), metric=compute_accuracy, max_drop=0.03)
    assert compute_accuracy(tuned.model) == tuned.chosen.metric >= 0.97 > tuned.trials[0].metric
    with pytest.raises(wb.WorkbenchError, match="together"):
        wb.tune(model, [x], metric=compute_accuracy)


def test_diagnose_suggests_auto_preset_for_low_bit_qconfig():
    model, calibration = build_network(), create_batches(torch.randn)
    quantized = wb.quantize(model, wb.QConfig(weight_bits=3), calibration=calibration)
    finding, gain_db = apply_first_fix(model, quantized, calibration, create_batches(torch.randn))
    assert (finding.kind, gain_db > 15) == ("qconfig", True)


def test_diagnose_reports_low_accuracy_without_single_cause():
    def forward(module, x):
        return sum((300 * layer(x)).sin() for layer in module.layers)

    layers = nn.ModuleList(nn.Linear(256, 16) for _ in range(12))
    model, calibration = FunctionModule(forward, layers=layers), create_batches(torch.randn)
    quantized = wb.quantize(
        model, wb.QConfig.preset("auto", min_sqnr_db=None), calibration=calibration
    )
    finding, gain_db = apply_first_fix(model, quantized, calibration, create_batches(torch.randn))
    assert (finding.kind, gain_db > 15) == ("low accuracy", True)
