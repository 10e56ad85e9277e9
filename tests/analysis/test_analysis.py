import dataclasses
import sys
import weakref

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import workbench as wb
from tests.runtime.models import build_bert
from tests.support import build_mlp, compute_sqnr_db, create_outlier_input
from tests.zoo import AllLayersModel, create_batch
from workbench.analysis.benchmark import Benchmark


def test_ranges_match_data_extrema_and_quantized_input_multiplier():
    model, x = build_mlp(), create_outlier_input(300)
    model[0].weight.data[:, 3] /= 60
    result = wb.ranges(model, x.split(100), "smoothquant")
    assert np.array_equal(result["0"].min_values, x.amin(0))
    assert np.array_equal(result["0"].max_values, x.amax(0))
    assert result.worst is result["0"]
    assert result["0"].input_multiplier.argmin() == 3
    quantized = wb.quantize(model, "smoothquant", calibration=x.split(100))
    assert np.array_equal(result["0"].input_multiplier, quantized[0].get_params().input_multiplier)


def test_compare_measures_output_and_per_layer_sqnr():
    model, x = build_mlp().train(), torch.randn(64, 32)
    quantized = wb.quantize(model, wb.QConfig(overrides={"2": {"weight_bits": 4}}))
    result = wb.compare(model, quantized, iter(x.split(16)))
    assert result.sqnr_db == pytest.approx(compute_sqnr_db(model(x), quantized(x)), abs=0.01)
    assert result.layers["0"].local_db == pytest.approx(
        compute_sqnr_db(model[0](x), quantized[0](x)), abs=0.01
    )
    assert result.layers["2"].local_db < result.layers["0"].local_db - 10
    assert result.layers["2"].accumulated_db == pytest.approx(result.sqnr_db, abs=0.01)
    assert result.agreement == (model(x).argmax(1) == quantized(x).argmax(1)).float().mean()
    assert result.float_bytes == sum(weight.nbytes for weight in model.parameters())
    assert model.training
    assert not model[0]._forward_hooks


def test_compare_rejects_mismatched_output_shapes():
    with pytest.raises(wb.WorkbenchError, match="same shape"):
        wb.compare(build_mlp(), nn.Identity(), [torch.randn(2, 32)])


def test_benchmark_interleaves_candidates_and_reports_each_round():
    model, rounds = build_mlp(), []
    result = wb.benchmark(
        model, wb.quantize(model), [torch.randn(4, 32)], seconds=0.05, on_round=rounds.append
    )
    assert list(result.samples_ms) == [
        "float32",
        "float32 fused",
        "torch.ao",
        *result.quantized_names,
    ]
    assert len(result.quantized_names) == 2
    counts = np.array(
        [[len(samples) for samples in partial.samples_ms.values()] for partial in rounds]
    )
    assert len(counts) > 1
    assert (np.diff(counts, axis=0) > 0).all()


def test_benchmark_skips_torch_ao_when_import_fails(monkeypatch):
    model = build_mlp()
    monkeypatch.setitem(sys.modules, "torch.ao.quantization", None)
    result = wb.benchmark(
        model, {"custom": wb.quantize(model)}, torch.randn(4, 32), modes=["eager"], seconds=0.01
    )
    assert list(result.samples_ms) == ["float32", "custom"]
    assert "torch.ao is left out" in result.headline()


@pytest.mark.parametrize(
    ("int8_samples_ms", "expected_text"),
    [((1, 2, 3), "5.00 times as fast"), ((8, 9.5, 12), "no clear difference")],
)
def test_benchmark_reports_speedup_only_for_disjoint_interquartile_ranges(
    int8_samples_ms, expected_text
):
    result = Benchmark({"float32": (9, 10, 11), "int8": int8_samples_ms}, ("int8",), {}, "a CPU", 1)
    assert expected_text in result.headline()


def test_results_are_frozen_plottable_and_escape_layer_names():
    name = "<script>$\\frac$"
    model, x = nn.Sequential(), torch.randn(16, 8)
    model.add_module(name, nn.Linear(8, 8))
    quantized = wb.quantize(model)
    for result in (
        wb.summary(quantized),
        wb.ranges(model, [x]),
        wb.compare(model, quantized, [x]),
        wb.profile(model, quantized, [x]),
        wb.benchmark(model, {name: quantized}, [x], seconds=0.01),
    ):
        assert name in repr(result)
        assert "&lt;script&gt;" in result._repr_html_()
        assert isinstance(result.plot(), Figure)
        assert "<script>" not in result._repr_html_() + result.plot()._repr_svg_()
        with pytest.raises(dataclasses.FrozenInstanceError):
            result.anything = 1


def test_compare_reports_clipped_fraction_worst_example_and_metric():
    model, x = build_mlp(), torch.rand(40, 32)
    quantized = wb.quantize(model, "static", calibration=[x])
    x[23, :8] = 30
    result = wb.compare(model, quantized, x.split(10), metric=lambda module: module(x).max())
    assert result.layers["0"].clipped == pytest.approx(8 / x.numel())
    assert (result.worst[0].batch, result.worst[0].row) == (2, 3)
    assert result.metric == (model(x).max(), quantized(x).max())


def test_compare_measures_attention_projections_and_excludes_padding():
    model, ids = build_bert(), torch.randint(3, 60, (1, 5))
    quantized, padded = wb.quantize(model), nn.functional.pad(ids, (0, 20))
    unpadded = wb.compare(model, quantized, [ids])
    masked = wb.compare(
        model, quantized, [{"input_ids": padded, "attention_mask": (padded != 0).long()}]
    )
    assert masked.sqnr_db == pytest.approx(unpadded.sqnr_db, abs=0.05)
    for name, error in unpadded.layers.items():
        assert masked.layers[name].local_db == pytest.approx(error.local_db, abs=0.05)
    all_layers_model = AllLayersModel()
    assert (
        len(
            wb.compare(
                all_layers_model, wb.fuse(wb.quantize(all_layers_model)), [create_batch()]
            ).layers
        )
        == 14
    )


def test_compare_releases_batches_and_runs_float_model_once_per_batch():
    model, live_batches, output_refs = build_mlp(), weakref.WeakSet(), []
    quantized = wb.quantize(model)
    model[2].register_forward_hook(
        lambda layer, args, output: output_refs.append(weakref.ref(output))
    )

    def iter_batches():
        for _ in range(30):
            assert len(live_batches) <= 1
            assert sum(ref() is not None for ref in output_refs) <= 1
            live_batches.add(x := torch.randn(8, 32))
            yield x

    wb.compare(model, quantized, iter_batches())
    assert len(output_refs) == 30


def test_profile_reports_kernels_and_fallback_reasons(engine):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    quantized = wb.quantize(model, wb.QConfig(overrides={"2": "float"}), engine=engine.name)
    result = wb.profile(model, quantized, [torch.randn(64, 64)])
    assert result.layers["0"].kernel == f"{engine.ops.linear.name()} on {engine.name}"
    assert bool(result.layers["0"].fell_back) != engine.compiled
    assert result.layers["2"].fell_back == "the qconfig keeps it in float"
    assert list(result.int8_outside) == list(result.float_outside) == ["aten::tanh"]
    assert result.float_ops["aten::linear"] == pytest.approx(
        sum(layer.float_ms for layer in result.layers.values())
    )
    assert result.max_speedup > 1


def test_profile_reports_fused_ops_for_fused_model(compiled_engine):
    model = build_mlp()
    result = wb.profile(
        model, wb.fuse(wb.quantize(model, engine=compiled_engine.name)), [torch.randn(4, 32)]
    )
    assert list(result.int8_ops) == ["workbench::dense"]


@pytest.mark.slow
def test_benchmark_measures_requested_modes_and_thread_counts(find_program):
    find_program("g++", "clang++", "cl")
    model, initial_thread_count = build_mlp(), torch.get_num_threads()
    options = {"modes": ["inductor"], "threads": [1, 2], "peers": False, "seconds": 0.01}
    result = wb.benchmark(model, {"q": wb.quantize(model)}, [torch.randn(4, 32)], **options)
    names = "float32", "float32 inductor", "q inductor"
    assert list(result.samples_ms) == [f"{name}, {n} threads" for n in (1, 2) for name in names]
    assert result.table()[0]["samples/s"] == 4000 / result.table()[0]["median ms"]
    assert torch.get_num_threads() == initial_thread_count
    with pytest.raises(wb.WorkbenchError, match="modes must be"):
        wb.benchmark(model, wb.quantize(model), [torch.randn(4, 32)], modes=["jit"])
