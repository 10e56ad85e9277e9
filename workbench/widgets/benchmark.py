"""The Benchmark tab, which shows live timings from this machine and from a cluster's machines."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from workbench.analysis.benchmark import Benchmark, benchmark
from workbench.core.errors import EngineError
from workbench.engines.registry import engines
from workbench.executors.jobs import split_engine
from workbench.search.sweep import Sweep, Trial, sweep
from workbench.widgets.pickers import set_options
from workbench.widgets.results import ResultView
from workbench.widgets.session import QuantizationRun
from workbench.widgets.style import Panel, render_heading

RENDER_DELAY_SECONDS = 0.2  # lets a browser on the same cores render before the next round
BENCHMARK_SECONDS = 3.0


class BenchmarkTab(Panel):
    def __init__(self, client: Any, on_round: Callable[[], None]) -> None:
        self._client, self._on_round = client, on_round
        self._local_engines = [engine.name for engine in engines() if engine.available]
        self.engines = widgets.SelectMultiple(
            description="Also on", options=self._local_engines, rows=3
        )
        self.use_inductor = widgets.Checkbox(
            description="Under Inductor too (slow to compile)", indent=False
        )
        self.button, self.view = widgets.Button(description="Race again"), ResultView()
        self.sweep_view, self._trial_box = ResultView(), widgets.VBox()
        self.trial_views: dict[str, ResultView] = {}
        controls = widgets.HBox([self.engines, self.use_inductor, self.button])
        super().__init__([self.view, controls, self.sweep_view, self._trial_box])

    def set_remote_engines(self, names: Sequence[str]) -> None:
        set_options(self.engines, [*self._local_engines, *names])
        self.engines.rows = 6 if names else 3

    def clear_results(self) -> None:
        self.view.show(None)
        self.sweep_view.show(None)
        self.trial_views, self._trial_box.children = {}, ()

    def run_benchmark(self, run: QuantizationRun, extra_engines: Sequence[str] = ()) -> Benchmark:
        """Time the run's engine and `extra_engines`, and return the benchmark of the former."""
        self.clear_results()
        for title in [key for key in run.results if key.startswith(("Machines", "Race on"))]:
            del run.results[title]
        run_engine = run.settings.engine
        names = list(dict.fromkeys([run_engine, *extra_engines]))
        remote_engines = [name for name in names if split_engine(name)[1]]
        # A benchmark runs on one device, so engines for the other local device go through a sweep.
        is_model_on_gpu = any(weight.is_cuda for weight in run.model_with_data.model.parameters())
        other_device_engines = [
            name
            for name in names[1:]
            if name not in remote_engines and (name == "cuda") != is_model_on_gpu
        ]
        if local_engines := [
            name for name in names if name not in remote_engines + other_device_engines
        ]:
            self._benchmark_in_process(run, local_engines)
        self.trial_views = {name: ResultView() for name in other_device_engines + remote_engines}
        self._trial_box.children = [
            child
            for name, view in self.trial_views.items()
            for child in (widgets.HTML(render_heading(name)), view)
        ]
        trials: tuple[Trial, ...] = ()
        for group, client in ((other_device_engines, None), (remote_engines, self._client)):
            trials += self._benchmark_with_sweep(run, group, client, trials) if group else ()
        if error := next((trial.error for trial in trials if trial.engine == run_engine), None):
            raise EngineError(f"The benchmark of engine {run_engine!r} failed. {error}")
        result = run.results["Benchmark"]
        assert isinstance(result, Benchmark)
        return result

    @property
    def _modes(self) -> tuple[str, ...]:
        return ("eager", "fused", "inductor")[: 2 + self.use_inductor.value]

    def _show_round(
        self, run: QuantizationRun, view: ResultView, title: str, result: Benchmark
    ) -> None:
        run.results[title] = result
        view.show(result)
        self._on_round()

    def _benchmark_in_process(self, run: QuantizationRun, names: Sequence[str]) -> None:
        model_with_data, settings = run.model_with_data, run.settings
        title = "Benchmark" if settings.engine in names else "Race on this machine"

        def show_round(result: Benchmark) -> None:
            self._show_round(run, self.view, title, result)
            time.sleep(RENDER_DELAY_SECONDS)

        models = [
            run.quantized
            if name == settings.engine
            else replace(settings, engine=name).quantize_model(model_with_data)
            for name in names
        ]
        model, seconds = model_with_data.model, BENCHMARK_SECONDS + len(models) - 1
        benchmark(
            model,
            models,
            model_with_data.inputs,
            modes=self._modes,
            seconds=seconds,
            on_round=show_round,
        )

    def _benchmark_with_sweep(
        self,
        run: QuantizationRun,
        names: Sequence[str],
        client: Any,
        previous_trials: tuple[Trial, ...],
    ) -> tuple[Trial, ...]:
        model_with_data, settings = run.model_with_data, run.settings

        def show_round(trial: Trial, result: Benchmark) -> None:
            title = "Benchmark" if trial.engine == settings.engine else f"Race on {trial.engine}"
            self._show_round(run, self.trial_views[trial.engine], title, result)

        def show_trials(result: Sweep) -> None:
            run.results["Machines"] = result = Sweep(previous_trials + result.trials)
            self.sweep_view.show(result)

        return sweep(
            {model_with_data.loaded_model.name: model_with_data.model},
            {settings.label: settings.qconfig},
            names,
            calibration=getattr(model_with_data, settings.calibration_split),
            inputs=model_with_data.inputs,
            client=client,
            resume=False,
            modes=self._modes,
            seconds=BENCHMARK_SECONDS,
            allow_saturation=settings.allow_saturation,
            on_trial=show_trials,
            on_round=show_round,
        ).trials
