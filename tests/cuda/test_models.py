"""Complete models on the cuda engine: eager, fused, compiled, exported and saved."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from torch import nn

import workbench as wb
from tests.cuda.support import assert_same_bits, move_tensors, quantize_on_both_engines
from tests.runtime import models
from tests.runtime.test_fuse import EDGE_CASES, Lambda
from tests.support import (
    build_mlp,
    compute_sqnr_db,
    get_int8_layers,
    get_shared_path,
    record_op_names,
)
from tests.zoo import AllLayersModel, create_batch
from workbench.runtime.backend import compile_graph

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, in masked lanes
]


def count_op_calls(call):
    return Counter(name.partition("::")[2] for name in record_op_names(call))


@pytest.mark.parametrize("preset", ["auto", "static", "int4"])
def test_all_layer_types_match_reference(device, preset):
    inputs = create_batch(2)
    reference_model, q = quantize_on_both_engines(AllLayersModel().eval(), device, preset, [inputs])
    assert {layer.engine.name for layer in get_int8_layers(q).values()} == {"cuda"}
    assert compute_sqnr_db(reference_model(*inputs), q(*move_tensors(device, inputs)).cpu()) > 45
    torch.testing.assert_close(
        move_tensors("cpu", q.state_dict()), reference_model.state_dict(), atol=0, rtol=0
    )
    for name, layer in get_int8_layers(reference_model).items():
        assert_same_bits(q.get_submodule(name).dequantize_weight(), layer.dequantize_weight())


@pytest.mark.parametrize(
    ("build_model", "dtype", "preset"),
    [
        (models.build_bert, torch.float32, "smoothquant"),
        (models.build_bert, torch.bfloat16, "dynamic"),
        (models.build_llama, torch.bfloat16, "smoothquant"),
        (models.build_llama, torch.float16, "int4"),
        (models.build_gpt2, torch.float32, "static"),
    ],
)
def test_transformer_layer_fuses_into_four_ops(device, build_model, dtype, preset):
    model, ids = build_model().to(dtype), torch.randint(60, (2, 7))
    for weight in model.parameters():
        if weight.dim() == 1:
            weight += 0.3 * torch.randn_like(weight)
    model.config.use_cache = False
    reference_model, q = quantize_on_both_engines(model, device, preset, [ids])
    fused, expected, ids = wb.fuse(q), reference_model(ids)[0], ids.to(device)
    result = fused(ids)[0]
    assert result.dtype == dtype
    assert compute_sqnr_db(expected, result.cpu()) > (50 if dtype == torch.float32 else 36)
    ops = count_op_calls(lambda: fused(ids[:, :5]))
    assert fused.report().fused["linears"] == 8
    assert (fused.report().traces, fused.report().fallbacks) == (1, ())
    assert (ops["linears"], ops["linear"]) == (8, 0)
    assert ops["layer_norm"] + ops["rms_norm"] == 1  # the final norm
    assert not ops.keys() & {"gelu", "silu", "tanh"}


def test_conv_fuses_batch_norm_residual_and_activation(device):
    x = torch.randn(1, 3, 8, 8)
    reference_model, q = quantize_on_both_engines(models.FeatureNet(), device, "static", [x])
    fused = wb.fuse(q)
    assert compute_sqnr_db(reference_model(x), y := fused(x.to(device)).cpu()) > 45
    assert y.is_contiguous()
    assert not fused.report().unfused.keys() & {"batch_norm", "leaky_relu", "add"}


class SharedNormModel(nn.Module):
    """Over MAX_SIBLING_COUNT siblings, of two schemes, on a norm that has an earlier user."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(7))

    def forward(self, x):
        h = self.norm(x)
        early_use = h.cos()
        a, b, c, d, e = (layer(h) for layer in self.layers[:5])
        first, second = torch.cat([a, b], -1).chunk(2, -1)
        gated = self.layers[5](first.sigmoid() * second)
        return (self.layers[6](c.relu()) + gated).tanh(), c + d + e + early_use


def test_fusion_preserves_values_with_other_users(device):
    x = torch.randn(5, 16, device=device)
    qconfig = wb.QConfig.preset("dynamic").with_overrides({"layers.3": "weight-only"})
    q = wb.quantize(SharedNormModel().to(device), qconfig, engine="cuda")
    fused = wb.fuse(q)
    torch.testing.assert_close(fused(x), q(x))
    assert not fused.report().fallbacks
    assert not fused.report().unfused.keys() & {"layer_norm", "sigmoid", "mul", "tanh"}


@pytest.mark.parametrize("is_conv", [False, True])
@pytest.mark.parametrize("function", EDGE_CASES)
def test_fusion_preserves_output_of_edge_case_graphs(device, function, is_conv):
    x = torch.randn((2, 16, 2, 3) if is_conv else (2, 16), device=device)
    fused = wb.fuse(q := wb.quantize(Lambda(function, is_conv).to(device), engine="cuda"))
    assert compute_sqnr_db(q(x), fused(x)) > 55
    assert not fused.report().fallbacks


def test_fused_graph_uses_weights_from_load_state_dict(device):
    x = torch.randn(3, 32, device=device)
    q, other_model = (
        wb.quantize(build_mlp().to(device), "smoothquant", calibration=[x**n], engine="cuda")
        for n in (1, 5)
    )
    (fused := wb.fuse(q))(x)
    q.load_state_dict(other_model.state_dict())
    assert fused(x).equal(other_model(x))


@pytest.mark.parametrize("backend", ["aot_eager", compile_graph])
def test_compiled_graph_supports_any_row_count_and_weights(device, backend):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 7)).to(device)
    q = wb.quantize(model, engine="cuda")
    other_model = copy.deepcopy(q)
    other_model[0].load_state_dict(wb.quantize(nn.Linear(30, 64)).state_dict())
    for quantized_model, row_count in (q, 16), (q, 17), (other_model, 16), (q, 1):
        x = torch.randn(row_count, 30, device=device)
        compiled = torch.compile(quantized_model, backend=backend, fullgraph=True, dynamic=True)
        assert compiled(x).equal(quantized_model(x))
    assert count_op_calls(lambda: compiled(x))["linears"] == (backend is compile_graph)


def test_inductor_treats_packed_weights_as_static_inputs(device, monkeypatch):
    """Otherwise a CUDA graph would copy them all before every replay."""
    from torch._inductor import compile_fx, config

    static_indices, original_function = [], compile_fx.get_static_input_idxs
    monkeypatch.setattr(
        compile_fx,
        "get_static_input_idxs",
        lambda fixed_count: (
            static_indices.extend(original_function(fixed_count)) or original_function(fixed_count)
        ),
    )
    torch.compiler.reset()
    q = wb.quantize(build_mlp().to(device), engine="cuda")
    with config.patch(force_disable_caches=True):
        torch.compile(q, backend=compile_graph)(torch.randn(2, 32, device=device))
    assert len(set(static_indices)) == 2


def test_export_pickle_and_save_preserve_output(device, tmp_path):
    model, inputs = AllLayersModel().eval(), create_batch(2)
    reference_model, q = quantize_on_both_engines(model, device, "dynamic")
    device_inputs = move_tensors(device, inputs)
    expected = q(*device_inputs)
    assert torch.export.export(q, device_inputs).module()(*device_inputs).equal(expected)
    assert pickle.loads(pickle.dumps(q))(*device_inputs).equal(expected)
    wb.save(q, tmp_path / "q")
    assert wb.load(tmp_path / "q", model, engine="reference")(*inputs).equal(
        reference_model(*inputs)
    )


def test_smoothquant_checkpoint_uses_batched_gemm(device, monkeypatch):
    monkeypatch.setattr(nn.Module, "cuda", lambda self: self.to(device))
    checkpoint_directory, ids = (
        get_shared_path("opt-smoothquant-tiny"),
        torch.randint(3, 50, (1, 6)),
    )
    q, expected = (
        wb.load(checkpoint_directory, engine="cuda"),
        wb.load(checkpoint_directory)(ids).logits,
    )
    assert compute_sqnr_db(expected, q(ids.to(device)).logits.cpu()) > 35
    assert count_op_calls(lambda: q(ids.to(device)))["batched_sums"] == 4


@pytest.mark.filterwarnings("ignore:An input is outside the calibrated range")
def test_sample_outside_calibrated_range_matches_reference_bitwise(device):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()
    reference_model, q = quantize_on_both_engines(
        model, device, "auto", list(torch.rand(2, 2, 16, 5, 5))
    )
    x = torch.rand(3, 16, 5, 5) * torch.tensor([1, -4, 1]).view(3, 1, 1, 1)
    assert_same_bits(q(x.to(device)), reference_model(x))
    assert compute_sqnr_db(model(x)[1], wb.fuse(q)(x.to(device))[1].cpu()) > 30
