"""wb.export and `workbench export`, in the real runtimes."""

import copy
import dataclasses
import sys

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.exporters.support import (
    build_bert_case,
    build_gated_case,
    build_residual_case,
    create_token_batch,
    quantize_for_target,
)
from tests.support import build_mlp, compute_sqnr_db, get_int8_layers, needs_onnx
from workbench.cli.main import main
from workbench.core.batches import find_first_float_tensor
from workbench.core.errors import DataError, FormatError, ModelError
from workbench.exporters.driver import import_exporter

pytestmark = pytest.mark.slow

EXPECTED_INT8_OPS = {
    ("onnx", build_residual_case): {"QLinearConv": 4, "QLinearAdd": 1, "DynamicQuantizeMatMul": 1},
    ("onnx", build_gated_case): {"QLinearConv": 3, "QLinearMul": 1, "QLinearConcat": 1},
    ("onnx", build_bert_case): {"DynamicQuantizeMatMul": 4, "MatMulIntegerToFloat": 3},
    ("pte", build_residual_case): {"convolution": 4, "add": 1, "linear": 1},
    ("pte", build_gated_case): {"convolution": 4, "mul": 1, "cat": 1},
    ("pte", build_bert_case): {"linear": 7},
    ("pt2", build_residual_case): {"fused_conv": 4},
    ("pt2", build_bert_case): {"self_attention": 1, "embedding": 3},
}


def run_exported_model(path, *inputs):
    return import_exporter(path.suffix[1:]).load_runner(path)(inputs)


@pytest.mark.parametrize(("export_format", "build_model_and_batches"), EXPECTED_INT8_OPS)
def test_export_uses_int8_ops_and_matches_on_new_inputs(
    export_format, build_model_and_batches, tmp_path
):
    q, batches = quantize_for_target(export_format, build_model_and_batches)
    original_state = copy.deepcopy(q.state_dict())
    result = wb.export(q, batches[0], tmp_path / f"new folder/model.{export_format}")
    assert (
        EXPECTED_INT8_OPS[export_format, build_model_and_batches].items() <= result.int8_ops.items()
    )
    assert result.sqnr_db > 25
    assert result.bytes == result.path.stat().st_size
    assert all(tensor.equal(original_state[key]) for key, tensor in q.state_dict().items())

    if build_model_and_batches is build_bert_case:
        batch = create_token_batch() if export_format == "pte" else create_token_batch(1, 31)
        assert result.outputs == ("last_hidden_state", "pooler_output")
        expected, inputs = q(**batch), batch.values()
    else:
        x = batches[1] if export_format == "pte" else torch.cat(batches[1:6])
        expected, inputs = q(x), [x]
    assert (
        compute_sqnr_db(
            find_first_float_tensor(expected), run_exported_model(result.path, *inputs)[0]
        )
        > 25
    )


@needs_onnx
def test_export_returns_frozen_result_and_writes_samples(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>", nn.Linear(32, 8))
    q, x = wb.quantize(model), torch.randn(1, 32)
    result = wb.export(wb.fuse(q), x, tmp_path / "a b.ONNX")
    assert dict(result.inputs) == {"input": ("batch", 32)}
    assert "MatMulInteger" in repr(result)
    assert "&lt;script&gt;" in result._repr_html_()
    assert "<script>" not in result._repr_html_()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.sqnr_db = 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b-onnx", "a b.ONNX"]
    assert np.fromfile(result.samples / "input-0.bin", "f4").tolist() == x[0].tolist()
    assert np.fromfile(result.samples / "expected-0.bin", "f4").tolist() == q(x)[0].tolist()
    assert b"site-packages" not in result.path.read_bytes()

    (result.samples / "main.cpp").write_text("edited")
    wb.export(q, 2 * x, result.path)
    assert (result.samples / "main.cpp").read_text() == "edited"
    assert np.fromfile(result.samples / "input-0.bin", "f4").tolist() == (2 * x[0]).tolist()


@torch.library.custom_op("test_export::double_tensor", mutates_args=())
def double_tensor(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double_tensor.register_fake(torch.empty_like)


class UnaryFunction(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("export_format", "function"),
    [
        *((export_format, lambda x: double_tensor(x)) for export_format in ("onnx", "pte", "pt2")),
        ("pt2", lambda x: x if x.sum() > 0 else -x),
        ("pte", lambda x: torch.from_numpy(x.numpy())),
        ("onnx", torch.digamma),
        ("pte", torch.digamma),
    ],
)
def test_unsupported_op_error_names_layer_and_writes_no_file(export_format, function, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU(), nn.Sigmoid()), nn.Linear(8, 8))
    model[1].add_module("unsupported", UnaryFunction(function))
    (earlier_export := tmp_path / f"model.{export_format}").write_text("earlier")
    (samples_directory := tmp_path / f"model-{export_format}").mkdir()
    (samples_directory / "samples.txt").write_text("floor 30.0\ninput input-0.bin float32 2 8\n")
    message = rf"The layer '1.unsupported' cannot be exported to .{export_format}"
    with pytest.raises(FormatError, match=message):
        wb.export(wb.quantize(model), torch.randn(2, 8), earlier_export)
    assert set(tmp_path.iterdir()) == {earlier_export, samples_directory}
    assert earlier_export.read_text() == "earlier"


@needs_onnx
def test_export_below_min_sqnr_is_not_written(tmp_path):
    negate_when_exporting = UnaryFunction(lambda x: -x if torch.compiler.is_exporting() else x)
    q = wb.quantize(nn.Sequential(nn.Linear(8, 8), negate_when_exporting))
    with pytest.raises(FormatError, match="matches the model to only"):
        wb.export(q, torch.randn(8, 8), tmp_path / "new/model.onnx")
    assert not any(tmp_path.iterdir())


@needs_onnx
def test_invalid_arguments_raise_descriptive_errors(tmp_path):
    q, x, path = wb.quantize(build_mlp()), torch.randn(2, 32), tmp_path / "model.onnx"
    with pytest.raises(FormatError, match=r"End it in \.onnx"):
        wb.export(q, x, tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"did not come from wb\.quantize"):
        wb.export(build_mlp(), x, path)
    with pytest.raises(ModelError, match=r"wb\.convert"):
        wb.export(wb.prepare_qat(build_mlp(), "static", calibration=[x]), x, path)
    with pytest.raises(DataError, match="rejected"):
        wb.export(q, x[:, :5], path)
    with pytest.raises(DataError, match="empty"):
        wb.export(q, x[:0], path)
    assert not any(tmp_path.iterdir())
    (tmp_path / "model-onnx").mkdir()
    (notes := tmp_path / "model-onnx/notes.txt").touch()
    with pytest.raises(FormatError, match="holds something else"):
        wb.export(q, x, path)
    with pytest.raises(FormatError, match="Could not write"):
        wb.export(q, x, notes / "model.onnx")


@pytest.mark.parametrize(
    ("export_format", "package"), [("onnx", "onnxruntime"), ("pte", "executorch")]
)
def test_missing_runtime_error_includes_install_command(
    export_format, package, monkeypatch, tmp_path
):
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(sys.modules, f"workbench.exporters.{export_format}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(FormatError, match=f"pip install .*{package}"):
        wb.export(wb.quantize(build_mlp()), torch.randn(2, 32), tmp_path / f"model.{export_format}")


@needs_onnx
def test_cli_exports_saved_model(tmp_path, capsys):
    q, batches = quantize_for_target("onnx", build_bert_case)
    wb.save(q, tmp_path / "saved")
    np.savez(example := tmp_path / "example.npz", **batches[0])
    main(["export", str(tmp_path / "saved"), str(tmp_path / "m.onnx"), f"--example={example}"])
    assert "In ONNX Runtime" in capsys.readouterr().out
    outputs = run_exported_model(tmp_path / "m.onnx", *batches[1].values())
    assert compute_sqnr_db(q(**batches[1])[0], outputs[0]) > 30


@needs_onnx
def test_export_of_loaded_model_preserves_qparams_and_folds_batch_norm(tmp_path):
    import onnx

    q, batches = quantize_for_target("onnx", build_residual_case)
    wb.save(q, tmp_path / "saved")
    loaded = wb.load(tmp_path / "saved", build_residual_case()[0])
    result = wb.export(loaded, batches[0], tmp_path / "model.onnx")
    assert "BatchNormalization" not in result.other_ops
    initializers = [
        onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(result.path).graph.initializer
    ]
    for name, layer in get_int8_layers(q).items():
        state = layer.state_dict()
        # A batch norm with a negative weight negates its row.
        weight_magnitudes = (state["weight"].T if name == "head" else state["weight"]).abs().numpy()
        assert any(np.array_equal(np.abs(array), weight_magnitudes) for array in initializers)
        if "input_scale" in state:
            assert any(
                np.array_equal(array, state["input_scale"].numpy()) for array in initializers
            )
