"""Export of every layer type and qconfig, including qconfigs for another target."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests import zoo
from tests.exporters.support import build_residual_case, create_token_batch
from tests.support import build_mlp, compute_sqnr_db, create_extended_param, needs_onnx
from workbench.exporters.driver import import_exporter

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("export_format", "preset"),
    [
        ("onnx", "auto"),
        ("onnx", "int4"),
        create_extended_param("pte", "static"),
        create_extended_param("pt2", "int4"),
    ],
)
def test_all_layer_types_export(export_format, preset, tmp_path):
    batches = [zoo.create_batch() for _ in range(8)]
    q = wb.quantize(zoo.AllLayersModel(), preset, calibration=batches)
    assert wb.export(q, batches[0], tmp_path / f"model.{export_format}").sqnr_db > 30


@pytest.mark.parametrize("export_format", ["onnx", "pte"])
@pytest.mark.parametrize(
    "qconfig", ["fbgemm", wb.QConfig(activations="static", alpha=0.5)], ids=["fbgemm", "equalized"]
)
def test_convs_quantized_for_another_target_export_as_int8(export_format, qconfig, tmp_path):
    model, batches = build_residual_case()
    q = wb.quantize(model, qconfig, calibration=batches)
    result = wb.export(q, batches[0], tmp_path / f"model.{export_format}")
    assert result.sqnr_db > 30
    assert result.int8_ops["QLinearConv" if export_format == "onnx" else "convolution"] == 4


def test_dynamic_grouped_conv_reports_float_fallback(tmp_path):
    q = wb.quantize(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8)), "dynamic")
    result = wb.export(q, torch.randn(2, 3, 8, 8), tmp_path / "model.pte")
    assert result.sqnr_db > 35
    assert result.int8_ops["convolution"] == result.other_ops["convolution"] == 1
    assert result.differences == ("In '1': the weights and the GEMM are in float.",)


@pytest.mark.parametrize("export_format", ["onnx", "pte"])
def test_output_row_is_independent_of_other_batch_rows(export_format, tmp_path):
    q, x = wb.quantize(build_mlp().half()), torch.randn(2, 32)
    runner = import_exporter(export_format).load_runner(
        wb.export(q, x.half(), tmp_path / f"model.{export_format}").path
    )
    output_with_outlier_row = runner([x * torch.tensor([[1], [1000]])])[0]
    assert output_with_outlier_row[0].equal(runner([x])[0][0])
    assert compute_sqnr_db(q(x.half())[0], output_with_outlier_row[0]) > 35


@pytest.mark.parametrize("export_format", ["onnx", "pte"])
def test_large_bias_does_not_overflow_int32(export_format, tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    model[0].weight.data[:2] *= torch.tensor([1e-12, 0]).view(2, 1, 1, 1)
    model[0].bias.data[:2] = 3
    x = torch.randn(2, 4, 5, 5)
    q = wb.quantize(model, "static", calibration=[x])
    assert wb.export(q, x, tmp_path / f"model.{export_format}").sqnr_db > 35


@pytest.mark.parametrize("mode", ["sum", "max"])
@needs_onnx
def test_embedding_bag_exports_with_offsets_padding_and_empty_bag(mode, tmp_path):
    q = wb.quantize(nn.EmbeddingBag(10, 16, mode=mode, padding_idx=3))
    batch = torch.tensor([1, 3, 2, 3, 9, 4]), torch.tensor([0, 3, 3, 4, 6])
    assert wb.export(q, batch, tmp_path / "model.onnx").sqnr_db > 100


@needs_onnx
def test_language_model_export_has_dynamic_batch_size_and_length(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=100, num_attention_heads=4, num_key_value_heads=2, **sizes)
    q = wb.quantize(LlamaForCausalLM(config))
    result = wb.export(q, create_token_batch(), tmp_path / "model.onnx")
    batch = create_token_batch(5, 7)
    (logits,) = import_exporter("onnx").load_runner(result.path)(list(batch.values()))
    assert compute_sqnr_db(q(**batch).logits, logits) > 35
