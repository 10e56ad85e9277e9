import base64
import re
import threading

import pytest
import torch
from filelock import FileLock
from torch import nn

import workbench as wb
from tests.support import (
    build_mlp,
    create_outlier_input,
    get_int8_layers,
    load_passages,
    needs_onnx,
)
from workbench.engines.torch_ao.backend import get_unavailable_reason
from workbench.widgets import LayersView, RangesView, SmoothingView


def wait_without_error(bench):
    bench.wait(600)
    assert "workbench-error" not in bench.worker.message.value
    return bench


def click_and_wait(bench, button):
    button.click()
    return wait_without_error(bench)


def get_tab_content(bench, title):
    return bench.pages[title].children[0]


@pytest.fixture
def bench():
    model = build_mlp()
    model[0].weight.data[:, 3] /= 60
    return wait_without_error(wb.Workbench(model, iter(create_outlier_input(512).split(32))))


@pytest.mark.slow
def test_fix_and_layer_switch_requantize_and_record_runs(bench):
    assert bench.results["Ranges"].worst.names == ("0",)
    bench.settings.qconfig.label = "static"
    initial_sqnr_db = click_and_wait(bench, bench.settings.quantize).results["Error"].sqnr_db
    assert get_int8_layers(bench.quantized)["0"].scheme.input_mode == "static"
    assert any(name.endswith("fused") for name in bench.results["Benchmark"].quantized_names)
    assert bench.results["Diagnosis"].findings[0].kind == "outliers"

    click_and_wait(bench, bench.verdict.findings.children[0].children[1])
    assert bench.results["Error"].sqnr_db > initial_sqnr_db + 6

    layers = get_tab_content(bench, "Layers")
    layers.search.value = "2"
    layers.switches[0].value = "float"
    click_and_wait(bench, layers.apply)
    assert list(wb.summary(bench.quantized).in_float) == ["2"]
    expected_labels = ["switched by hand", "fixed: outliers", "static"]
    assert [run.qconfig for run in wb.runs().runs] == expected_labels
    assert len(wait_without_error(wb.Workbench("recommender")).runs.view.run.options) == 3


@pytest.mark.slow
@needs_onnx
def test_buttons_tune_benchmark_save_export_and_report(bench, tmp_path):
    bench.tuning.min_sqnr_db.value = 45
    assert click_and_wait(bench, bench.tuning.button).results["Error"].sqnr_db >= 45
    click_and_wait(bench, bench.side_by_side.button)
    bench.settings.qconfig.label = "dynamic"
    click_and_wait(bench, bench.settings.quantize)
    bench.benchmark.engines.value = ("reference",)
    assert "int8 (reference)" in " ".join(
        click_and_wait(bench, bench.benchmark.button).results["Benchmark"].quantized_names
    )
    bench.benchmark.engines.options = ["cuda"]  # another device, whether or not it is here
    bench.benchmark.engines.value = ("cuda",)
    (trial,) = click_and_wait(bench, bench.benchmark.button).results["Machines"].trials
    assert bool(trial.metrics) == torch.cuda.is_available()

    bench.runs.output_directory.value, x = str(tmp_path / "saved"), torch.randn(2, 32)
    click_and_wait(bench, bench.runs.save)
    assert wb.load(tmp_path / "saved", build_mlp())(x).equal(bench.quantized(x))
    click_and_wait(bench, bench.runs.export)
    assert (tmp_path / "saved/model.onnx").is_file()
    assert ["wb.export(" in run.code for run in wb.runs().runs] == [True, False]
    link = click_and_wait(bench, bench.runs.report).runs.link.value
    report = base64.b64decode(re.search(r'base64,([^"]*)', link)[1]).decode()
    assert all(f"<h2>{title}</h2>" in report for title in ("Benchmark", "Diagnosis", "As Python"))
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', report)} == {"data:"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recommender", "mul/cat network"])
def test_generated_code_reproduces_state_dict(name):
    bench = wait_without_error(wb.Workbench(name))
    click_and_wait(bench, bench.settings.quantize)
    exec(wb.runs().runs[0].code, namespace := {})
    torch.testing.assert_close(
        namespace["q"].state_dict(), bench.quantized.state_dict(), atol=0, rtol=0
    )


def test_sliders_do_not_run_the_model():
    model, calls = build_mlp(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    result = wb.ranges(model, [create_outlier_input(64)])
    ranges_view, smoothing_view = RangesView(result), SmoothingView(result)
    for view, slider, value in (
        (ranges_view, ranges_view.clip, 40),
        (smoothing_view, smoothing_view.alpha, 0.9),
    ):
        initial_chart, slider.value = view.chart.value, value
        assert view.chart.value != initial_chart
    assert len(calls) == 1


def test_layers_view_paginates_sorts_and_escapes_html():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(999)))
    model.add_module("<script>", nn.Linear(4, 64))
    view = LayersView(wb.summary(wb.quantize(model)))
    assert view.page.max == 84
    view.order.label = "largest"
    first_row_html = view._rows[0].children[0].value
    assert "&lt;script&gt;" in first_row_html
    assert "<script>" not in first_row_html
    view.switches[0].value = "int4"
    view.page.value = 2
    view.page.value = 1
    assert view.changes == {"<script>": view.switches[0].value} == {"<script>": "int4"}


@pytest.mark.skipif(bool(get_unavailable_reason("fbgemm")), reason="needs fbgemm")
def test_saturation_warning_appears_before_quantization(bench):
    bench.settings.engine.value, bench.settings.qconfig.label = "fbgemm", "qnnpack"
    assert "can saturate" in bench.settings.warning.value
    bench.settings.qconfig.label = "x86"
    assert bench.settings.warning.value == ""


def test_load_error_is_displayed_and_preserves_results(bench, tmp_path):
    previous_results, bench.source.model.value = bench.results, str(tmp_path)
    bench.source.load.click()
    bench.wait(60)
    assert "Could not load" in bench.worker.message.value
    assert bench.results == previous_results
    assert not bench.source.load.disabled


def test_module_without_data_shows_error():
    (bench := wb.Workbench(build_mlp())).wait(60)
    assert "Pass data=" in bench.worker.message.value


def test_cancel_button_stops_running_task():
    started, released = threading.Event(), threading.Event()

    def block_forward(*_):
        started.set()
        released.wait(60)

    model = build_mlp()
    model.register_forward_pre_hook(block_forward)
    bench = wb.Workbench(model, [torch.randn(2, 32)] * 8)
    assert started.wait(60)
    assert bench.settings.quantize.disabled
    bench.worker.cancel.click()
    released.set()
    assert "Cancelled" in wait_without_error(bench).worker.message.value
    assert bench.results == {}


def test_task_waits_for_file_lock(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_LOCK", str(tmp_path / "lock"))
    with FileLock(tmp_path / "lock"):
        bench = wb.Workbench(build_mlp(), [torch.randn(2, 32)] * 2)
        with pytest.raises(TimeoutError):
            bench.wait(1)
        assert bench.results == {}
    assert "Ranges" in wait_without_error(bench).results


@pytest.mark.hub
@pytest.mark.extended
def test_language_model_streams_text_and_reloads_from_checkpoint(tmp_path):
    bench = wait_without_error(wb.Workbench("language model"))
    bench.source.kind.value = "pasted text"
    bench.source.text.value = "\n".join(load_passages(0, 8, 12))
    click_and_wait(bench, bench.settings.quantize)
    bench.side_by_side.sample.value = "1, 2, 3, 4,"
    bench.runs.output_directory.value = str(tmp_path / "saved")
    result = click_and_wait(bench, bench.side_by_side.button).results["Side by side"]
    assert all("5, 6" in text for text in result.texts)
    assert all(result.tokens_per_second)
    assert bench.side_by_side.texts.value.count("5, 6") == 2
    bench.side_by_side.sample.value, bench.side_by_side.tokens.value = "<img src=x>", 500
    bench.side_by_side.texts.observe(
        lambda change: change.new and bench.worker.cancel.click(), "value"
    )
    assert "Cancelled" in click_and_wait(bench, bench.side_by_side.button).worker.message.value
    assert "&lt;img src=x&gt;" in bench.side_by_side.texts.value
    click_and_wait(bench, bench.runs.save)
    reloaded = wait_without_error(
        wb.Workbench(tmp_path / "saved/workbench.json", load_passages(9, 8, 12))
    )
    assert reloaded.results["Layers"].layers == bench.results["Layers"].layers
    assert reloaded.results["Error"].kl < 0.02
