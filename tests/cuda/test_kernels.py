"""Each kernel against the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.cuda.gpus import A100, H100
from tests.cuda.support import assert_same_bits, move_tensors, quantize_on_both_engines
from tests.kernels.test_exact import int8_qconfigs
from tests.support import compute_sqnr_db
from workbench.core.activation import Activation
from workbench.engines.cuda import gpu, layout, tiles
from workbench.engines.cuda.ops import OPS
from workbench.engines.layer_params import QuantizedLayerParams, Scheme
from workbench.graph.passes.activations import ACTIVATION_FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in masked lanes
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
few_examples = settings(max_examples=20)


def assert_exact_accumulators(device, a, w):
    spec = layout.MatrixSpec(
        scheme=Scheme(), out_channels=len(w), tap_length=w.shape[1], in_channels=w.shape[1]
    )
    packed = layout.pack_params(
        QuantizedLayerParams(quantized_weight=w, weight_scale=torch.ones(len(w), 1)), spec
    )
    accumulators = OPS.integer_sums(a.to(device), packed.to(device), spec.text)
    assert_same_bits(accumulators, a.long() @ w.long().T)


def create_extreme_operands(m, n, k):
    a = torch.randint(256, (m, k), dtype=torch.uint8)
    w = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    a[0], a[-1], w[0], w[-1] = 0, 255, 127, -128
    return a, w


def test_self_check_passes(device):
    (engine,) = [engine for engine in wb.engines() if engine.name == "cuda"]
    assert engine.available, engine.reason


@few_examples
@given(m=st.integers(1, 140), n=st.integers(1, 100), k=st.integers(1, 600))
def test_ragged_accumulators_match_int64(device, m, n, k):
    assert_exact_accumulators(device, *create_extreme_operands(m, n, k))


@pytest.mark.parametrize("k", [33025, 33026, 70_000, 131_072])
def test_accumulators_do_not_overflow_with_large_k(device, k):
    assert_exact_accumulators(device, *create_extreme_operands(2, 2, k))


@pytest.mark.parametrize(
    ("properties", "shape", "tile"),
    [
        (H100, (130, 300, 2050), (128, 256)),
        (H100, (1160, 130, 150), (128, 128)),  # more than one group of 8 tile rows
        (H100, (130, 60, 150), (128, 64)),
        (H100, (17, 300, 600), (32, 64)),
        (A100, (130, 140, 150), (128, 128)),
    ],
)
def test_large_tiles_match_reference_bitwise(device, monkeypatch, properties, shape, tile):
    two_sm_gpu = properties._replace(
        sm_count=2, shared_memory_bytes=gpu.get_gpu_properties(torch.device(device))[3]
    )
    if two_sm_gpu.capability > gpu.get_gpu_properties(torch.device(device)).capability:
        pytest.skip("this GPU has a lower compute capability")
    monkeypatch.setattr(gpu, "get_gpu_properties", lambda device: two_sm_gpu)
    assert tiles.choose_int8_tile(*shape, 1, two_sm_gpu)[:2] == tile
    m, n, k = shape
    x, (reference_model, q) = torch.randn(m, k), quantize_on_both_engines(nn.Linear(k, n), device)
    assert_same_bits(q(x.to(device)), reference_model(x))


@given(
    qconfig=int8_qconfigs,
    batch_shape=st.sampled_from([(), (1,), (16,), (17,), (2, 20)]),
    n=st.integers(1, 40),
    k=st.integers(1, 200),
    dtype=dtypes,
)
def test_linear_matches_reference_bitwise(device, qconfig, batch_shape, n, k, dtype):
    x = (torch.randn(*batch_shape, k) * torch.rand(k).mul(3).exp()).to(dtype)
    reference_model, q = quantize_on_both_engines(
        nn.Linear(k, n, dtype=dtype), device, qconfig, [0.8 * x]
    )
    assert_same_bits(q(x.to(device)), reference_model(x))


@pytest.mark.parametrize("preset", ["dynamic", "static", "weight-only"])
def test_rows_over_max_row_length_match_reference(device, preset):
    x = torch.randn(3, layout.MAX_ROW_LENGTH + 5)
    reference_model, q = quantize_on_both_engines(nn.Linear(x.shape[1], 2), device, preset, [x])
    assert compute_sqnr_db(reference_model(x), q(x.to(device)).cpu()) > (
        90 if preset == "weight-only" else 999
    )


@pytest.mark.parametrize("preset", ["dynamic", "static", "fbgemm"])
@pytest.mark.parametrize("non_finite_value", [math.nan, math.inf, -math.inf])
def test_non_finite_input_affects_only_its_row(device, preset, non_finite_value):
    for layer, x in (
        (nn.Linear(20, 4), torch.randn(3, 20)),
        (nn.Conv1d(20, 4, 1), torch.randn(3, 20, 300)),
    ):
        reference_model, q = quantize_on_both_engines(layer, device, preset, [x])
        x[1, 5], x[2] = non_finite_value, 0
        assert_same_bits(y := q(x.to(device)), reference_model(x))
        assert y[1].isnan().all()
        assert y[::2].isfinite().all()


def test_linear_accepts_strided_and_empty_inputs_and_rejects_invalid_ones(device):
    reference_model, q = quantize_on_both_engines(nn.Linear(16, 8), device)
    for view in (
        lambda x: x[::2, :16],
        lambda x: x.T[:4],
        lambda x: x[:, 1:17],
        lambda x: x[:0, :16],
    ):
        x = torch.randn(16, 20)
        assert_same_bits(q(view(x.to(device))), reference_model(view(x)))
    assert_same_bits(q(x[:, :16].double().to(device)), reference_model(x[:, :16].double()))
    with pytest.raises(RuntimeError, match="takes 16 features, but its input has 20"):
        q(x.to(device))
    with pytest.raises(TypeError, match="takes floats"):
        q(torch.ones(2, 16, dtype=torch.int64, device=device))
    for packed, spec in (
        (q.packed[:-64], q.weight_layout.text),
        (q.packed, q.weight_layout.text.replace("1", "0", 1)),
    ):
        with pytest.raises(ValueError, match="another layout"):
            OPS.linear(torch.ones(2, 16, device=device), packed, spec)


float_qconfigs = st.builds(
    wb.QConfig,
    activations=st.just("float"),
    weight_bits=st.sampled_from([8, 4, 4, 3]),
    weight_granularity=st.sampled_from(["channel", "group", "group"]),
    group_size=st.sampled_from([16, 48, 64, 128, 256]),
    weight_symmetric=st.booleans(),
)


@given(
    qconfig=float_qconfigs,
    alpha=st.sampled_from([None, 0.5]),
    m=st.sampled_from([1, 17, 70]),
    n=st.integers(1, 40),
    k=st.integers(1, 600),
    dtype=dtypes,
)
def test_weight_only_linear_is_close_to_reference(device, qconfig, alpha, m, n, k, dtype):
    x = torch.randn(m, k).to(dtype)
    reference_model, q = quantize_on_both_engines(
        nn.Linear(k, n, dtype=dtype), device, qconfig.replace(alpha=alpha), [x]
    )
    torch.testing.assert_close(
        move_tensors("cpu", q.state_dict()), reference_model.state_dict(), atol=0, rtol=0
    )
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(
        q(x.to(device)).cpu(), reference_model(x), atol=tolerance, rtol=tolerance
    )


@few_examples
@given(qconfig=float_qconfigs, width=st.sampled_from([1, 33, 64, 1100]), dtype=dtypes)
def test_embedding_matches_reference_bitwise(device, qconfig, width, dtype):
    reference_model, q = quantize_on_both_engines(
        nn.Embedding(9, width, dtype=dtype), device, qconfig
    )
    ids = torch.tensor([[0, 8, 3], [3, 1, 7]]).T
    assert_same_bits(q(ids.to(device)), reference_model(ids))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_is_close_to_reference(device, mode):
    reference_model, q = quantize_on_both_engines(
        nn.EmbeddingBag(9, 20, mode=mode, padding_idx=2), device
    )
    inputs = torch.tensor([1, 2, 8, 0, 4]), torch.tensor([0, 3, 3])
    torch.testing.assert_close(q(*move_tensors(device, inputs)).cpu(), reference_model(*inputs))


@given(
    qconfig=int8_qconfigs,
    channels=st.sampled_from([(3, 20, 1), (32, 5, 1), (6, 4, 2), (32, 6, 2), (5, 5, 5), (3, 6, 3)]),
    kernel_size=st.sampled_from([1, 3, (1, 2), (3, 1)]),
    stride=st.sampled_from([1, 2, (1, 3)]),
    padding=st.sampled_from([0, 1, (2, 0)]),
    dilation=st.sampled_from([1, (2, 1), (1, 2)]),
    batch_size=st.integers(1, 3),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    dtype=dtypes,
)
def test_conv_matches_reference_bitwise(
    device,
    qconfig,
    channels,
    kernel_size,
    stride,
    padding,
    dilation,
    batch_size,
    memory_format,
    dtype,
):
    in_channels, out_channels, groups = channels
    layer = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, dtype=dtype
    )
    x = (torch.randn(batch_size, in_channels, 5, 6) + 0.5).to(dtype, memory_format=memory_format)
    reference_model, q = quantize_on_both_engines(layer, device, qconfig, [0.8 * x])
    assert_same_bits(y := q(x.to(device)), expected := reference_model(x))
    assert y.is_contiguous() == expected.is_contiguous()


@few_examples
@given(
    batch_size=st.integers(0, 3),
    m=st.sampled_from([1, 7, 70]),
    n=st.integers(1, 40),
    k=st.sampled_from([0, 1, 64, 77]),
    is_transposed=st.booleans(),
)
def test_batched_gemm_matches_int64(device, batch_size, m, n, k, is_transposed):
    a, b = (torch.randint(-128, 128, (batch_size, size, k), dtype=torch.int8) for size in (m, n))
    a[:, 0], b[:, 0] = -128, -128
    b = b.mT.contiguous().mT if is_transposed else b
    assert_same_bits(
        OPS.batched_sums(*move_tensors(device, (a, b)), -1), (a.long() @ b.long().mT).int()
    )


def run_fused_linear(
    q,
    x,
    input_activation=(),
    gate=None,
    norm=("none", None, None, 0.0),
    residual=None,
    output_activation=(),
):
    """Return the outputs of the layer and of its prologue."""
    arguments = input_activation, gate, *norm, residual, output_activation
    return OPS.linears(x, [q.packed], q.weight_layout.text, True, *arguments)


@pytest.mark.parametrize(
    "activation",
    [
        *map(Activation, list(ACTIVATION_FUNCTIONS)[1:]),
        Activation(slope=0, max_value=6),
        Activation(slope=0.2),
    ],
)
def test_prologue_and_epilogue_activations_match_torch(device, activation):
    q = wb.quantize(nn.Linear(50, 20, device=device), engine="cuda")
    x, gate = torch.randn(2, 3, 50, device=device) * torch.logspace(-4, 2, 50, device=device)
    residual, activation_params = torch.randn(3, 20, device=device), activation.to_list()
    y, prologue_output = run_fused_linear(
        q, x, activation_params, gate, residual=residual, output_activation=activation_params
    )
    torch.testing.assert_close(
        prologue_output, ACTIVATION_FUNCTIONS[activation.kind](x, activation) * gate
    )
    torch.testing.assert_close(
        y, ACTIVATION_FUNCTIONS[activation.kind](q(prologue_output) + residual, activation)
    )


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_prologue_norm_matches_torch(device, kind):
    q = wb.quantize(nn.Linear(50, 20, device=device), engine="cuda")
    x, (norm_weight, norm_bias) = (
        torch.randn(3, 50, device=device) + 3,
        torch.randn(2, 50, device=device),
    )
    y, prologue_output = run_fused_linear(q, x, norm=(kind, norm_weight, norm_bias, 0.1))
    normalize = functional.layer_norm if kind == "layer" else functional.rms_norm
    torch.testing.assert_close(
        prologue_output, normalize(x, [50], norm_weight, eps=0.1) + norm_bias
    )
    assert y.equal(q(prologue_output))


@pytest.mark.parametrize("preset", ["smoothquant", "static", "weight-only"])
@pytest.mark.parametrize("row_count", [3, 70])
def test_siblings_share_input_only_with_same_quantization(device, preset, row_count):
    x = torch.randn(row_count, 40, device=device)
    qconfig, model = wb.QConfig.preset(preset, alpha=0.5), nn.Linear(40, 9, device=device)
    a, b, c = (wb.quantize(model, qconfig, calibration=[x**n], engine="cuda") for n in (1, 2, 3))
    for layers in (a, b, c), (a, a, b), (a, b, a):
        weights, spec_texts = (
            [q.packed for q in layers],
            "\n".join(q.weight_layout.text for q in layers),
        )
        results = OPS.linears(
            x, weights, spec_texts, False, [], None, "none", None, None, 0.0, None, []
        )
        assert all(y.equal(q(x)) for y, q in zip(results, layers, strict=True))
