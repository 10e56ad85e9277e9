import dataclasses
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.support import build_mlp
from workbench.analysis.plots.pareto import Point, find_pareto_front

FAST_OPTIONS = {"modes": ["eager"], "seconds": 0.01}


@pytest.fixture(autouse=True)
def _single_round(monkeypatch):
    monkeypatch.setattr("workbench.analysis.timing.ROUND_COUNT", 1)


def test_sweep_reports_metrics_or_error_for_each_combination(tmp_path):
    name, model, (calibration, x) = "<b>$\\frac$", build_mlp(), torch.randn(2, 64, 32)
    unavailable_engine = next(engine.name for engine in wb.engines() if not engine.available)
    result = wb.sweep(
        {name: model, "wrong shape": (build_mlp(8), [x]), "missing": tmp_path},
        {name: "static", "int4": "int4"},
        ["reference", unavailable_engine],
        calibration=iter([calibration]),
        inputs=[x],
        metric=lambda module: module(x).max(),
        **FAST_OPTIONS,
    )
    assert [(row["#"], row["model"]) for row in result.table()][::4] == [
        (1, name),
        (5, "wrong shape"),
        (9, "missing"),
    ]
    assert [trial.error is None for trial in result.trials] == [True, False] * 2 + [False] * 8
    for index, message in (
        (1, f"No machine offers {unavailable_engine}"),
        (4, "rejected"),
        (8, "not load"),
    ):
        assert message in result.table()[index]["error"]
    quantized = wb.quantize(model, "static", calibration=[calibration], engine="reference")
    metrics = result.trials[0].metrics
    assert (metrics.sqnr_db, metrics.metric) == (
        wb.compare(model, quantized, [x]).sqnr_db,
        quantized(x).max(),
    )
    assert result.table()[0]["speed-up"] == metrics.float_ms / metrics.ms
    assert "<b>" not in result._repr_html_() + result.plot()._repr_svg_()
    assert len(result.plot().axes) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.trials = ()


def test_sweep_resumes_cached_trials_and_invalidates_stale_ones(tmp_path):
    model, (calibration, x) = build_mlp(), torch.randn(2, 16, 32)

    def get_resumed_flags(qconfigs=("dynamic", "static"), **options):
        data = {"calibration": [calibration], "inputs": [x], "folder": tmp_path}
        return [
            trial.resumed
            for trial in wb.sweep(model, qconfigs, **data, **FAST_OPTIONS, **options).trials
        ]

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_resumed_flags(on_trial=raise_interrupt)
    assert get_resumed_flags() == [True, False]
    assert get_resumed_flags({"static": "dynamic", "dynamic": "int4"}) == [True, False]
    assert (
        get_resumed_flags("static", resume=False)
        == get_resumed_flags("static", threads=3)
        == [False]
    )
    for tensor in (model[2].bias.data, calibration, x):
        assert get_resumed_flags("static") == [True]
        tensor[0] += 1
        assert get_resumed_flags("static") == [False]
    model[1] = torch.nn.Tanh()
    assert get_resumed_flags("static") == [False]
    for path in tmp_path.glob("*.json"):
        path.write_text("{")
    assert get_resumed_flags("static") + get_resumed_flags("static") == [False, True]


def test_sweep_uses_example_data_and_reports_rounds():
    rounds = []
    result = wb.sweep("recommender", on_round=lambda *args: rounds.append(args), seconds=0.01)
    (trial, timings), metrics = rounds[-1], result.trials[0].metrics
    assert trial.model == "recommender"
    assert metrics.speedup == timings.best_speedup
    assert metrics.sqnr_db > 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"engines": ["avx3"]}, "Unknown engine"),
        ({"qconfigs": ["fast"]}, "Unknown qconfig"),
        ({"qconfigs": []}, "at least one"),
        ({"models": [3]}, "A model is"),
        ({"inputs": []}, "no batches"),
        ({"threads": 0}, "threads"),
        ({"folder": __file__}, "cannot be saved"),
    ],
)
def test_sweep_rejects_invalid_arguments_before_first_trial(arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.sweep(**{"models": build_mlp(), **arguments})


def test_missing_dask_error_includes_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "workbench.executors.cluster", raising=False)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(wb.WorkbenchError, match=r"pip install .*\[cluster\]"):
        wb.sweep(build_mlp(), client="an address that is never tried")


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), unique=True), st.booleans())
def test_pareto_front_equals_non_dominated_points(pairs, is_lower_better):
    points, sign = [Point(*pair, 1, "", "") for pair in pairs], -1 if is_lower_better else 1
    assert set(find_pareto_front(points, is_lower_better)) == {
        point
        for point in points
        if not any(
            other != point and other.ms <= point.ms and sign * other.score >= sign * point.score
            for other in points
        )
    }
