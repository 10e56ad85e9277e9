"""Tests that require a GPU. The other files in this directory also use one if it is present."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.cuda.support import assert_same_bits
from tests.runtime import models
from tests.support import build_mlp, compute_sqnr_db
from tests.zoo import AllLayersModel, create_batch
from workbench.analysis.timing import capture_cuda_graph
from workbench.bench.cuda import LINEAR_SHAPES
from workbench.cli.main import main

pytestmark = pytest.mark.usefixtures("requires_gpu")
GPU = torch.device("cuda")


@pytest.mark.parametrize(("m", "n", "k"), [*LINEAR_SHAPES, (17, 64, 64), (1, 7, 30), (16, 7, 30)])
def test_large_layers_match_cpu_bitwise(m, n, k):
    q, x = wb.quantize(nn.Linear(k, n)).bfloat16(), torch.randn(m, k).bfloat16()
    expected = q(x)
    assert_same_bits(q.cuda()(x.cuda()), expected)
    torch.compiler.reset()
    assert_same_bits(torch.compile(q, fullgraph=True)(x.cuda()), expected)


@pytest.mark.parametrize("preset", ["dynamic", "static", "weight-only", "int4"])
def test_cuda_graph_replays_all_layer_types(preset):
    q = wb.quantize(AllLayersModel().eval(), preset, calibration=[create_batch()]).cuda()
    inputs, new_inputs = ([tensor.cuda() for tensor in create_batch()] for _ in range(2))
    replay = capture_cuda_graph(lambda: q(*inputs), GPU)  # a capture fails on any synchronization
    for tensor, new_input in zip(inputs, new_inputs, strict=True):
        tensor.copy_(new_input)
    assert replay().equal(q(*new_inputs))


def test_compile_backend_supports_cuda_graphs():
    model = models.build_llama().to(GPU, torch.bfloat16)
    ids = torch.randint(60, (2, 40), device=GPU)
    model.config.use_cache = False
    q = wb.quantize(model, calibration=[ids])
    torch.compiler.reset()
    compiled = torch.compile(q, backend="workbench", mode="reduce-overhead")
    for _ in range(3):  # a warm-up, the capture and a replay
        assert compute_sqnr_db(q(ids)[0], compiled(ids)[0]) > 30


def test_qat_model_converts_benchmarks_and_profiles():
    model, x = build_mlp().cuda(), torch.randn(64, 32, device=GPU)
    qat_model = wb.prepare_qat(model, calibration=[x])
    with torch.enable_grad():
        qat_model(x).square().mean().backward()
    assert all(weight.grad.any() for weight in qat_model.parameters())
    q = wb.convert(qat_model)
    result = wb.benchmark(model, q, [x], modes=["eager", "fused", "graphed"], seconds=0.3)
    assert (result.hardware, len(result.quantized_names)) == (torch.cuda.get_device_name(), 3)
    layers = wb.profile(model, q, [x]).layers.values()
    assert [(layer.kernel, layer.int8_ms > 0) for layer in layers] == [
        ("workbench_cuda::linear on cuda", True)
    ] * 2


def test_model_is_usable_after_output_exceeds_gpu_memory():
    q, x = wb.quantize(nn.Linear(16, 2**16)).cuda(), torch.randn(2, 16, device=GPU)
    expected = q(x)
    with pytest.raises(wb.WorkbenchError, match="ran out of memory"):
        q(x[:1].expand(2**24, 16))
    assert q(x).equal(expected)


def test_input_on_another_device_is_rejected():
    q, x = wb.quantize(build_mlp()), torch.randn(2, 32)
    expected, last_gpu = q(x), torch.device("cuda", torch.cuda.device_count() - 1)
    assert_same_bits(q.to(last_gpu)(x.to(last_gpu)), expected)
    with pytest.raises(wb.WorkbenchError, match="on one GPU"):
        q(x)


def test_load_with_cuda_engine_matches_cpu_bitwise(tmp_path):
    q, x = wb.quantize(build_mlp()), torch.randn(2, 32)
    wb.save(q, tmp_path / "q")
    assert_same_bits(wb.load(tmp_path / "q", build_mlp(), engine="cuda")(x.cuda()), q(x))


def test_bench_command_prints_geometric_mean(capsys):
    main(["bench", "--engine", "cuda", "--seconds", "0.1", "--peers"])
    assert "geometric mean" in capsys.readouterr().out
