"""wb.Workbench, which connects the views to the analyses through one worker thread."""

import glob
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any

import ipywidgets as widgets
from torch import nn

from workbench.analysis.compare import compare
from workbench.analysis.diagnose import diagnose
from workbench.analysis.findings import Finding
from workbench.analysis.profile import profile
from workbench.analysis.ranges import Ranges, ranges
from workbench.analysis.summary import summary
from workbench.core.batches import Batches, iter_batches
from workbench.core.errors import ModelError
from workbench.executors import open_executor
from workbench.loading.hub import DEFAULT_MODEL
from workbench.loading.sources import AccessPolicy, DataChoice, LoadedModel, open_data, open_model
from workbench.search.runs import Run
from workbench.search.tune import tune
from workbench.widgets import action_tabs
from workbench.widgets.benchmark import BenchmarkTab
from workbench.widgets.layers import LayersView
from workbench.widgets.pickers import SettingsPicker, SourcePicker
from workbench.widgets.ranges import RangesView, SmoothingView
from workbench.widgets.results import ResultView, VerdictView
from workbench.widgets.run_history import RunHistory
from workbench.widgets.session import ModelWithData, QuantizationRun, RunSettings
from workbench.widgets.side_by_side import SideBySideTab
from workbench.widgets.style import Panel, render_paragraph
from workbench.widgets.worker import Worker

TAB_TITLES = (
    "Ranges",
    "Smoothing",
    "Benchmark",
    "Layers",
    "Error",
    "Time",
    "Tuning",
    "Try it",
    "Runs",
)
USER_MODEL_CODE = "# Set `model` and `batches` to the ones that this run was given."


class Workbench(Panel):
    """An interactive widget that quantizes a model, then analyzes and benchmarks the result.

    It starts loading at once, on a background thread. The last quarter of the batches is held out
    from calibration. An error is displayed in the widget, and the previous results are preserved.

    Args:
        model: A module, an example name, a hub name or a directory. If None, the default hub model.
        data: Batches, texts or a path. If None, the model's bundled samples; a module needs data.
        client: A `distributed.Client` or a scheduler address. The cluster's engines are then
            listed too, as `engine@machine`.
        access: Restricts the files and hub models that can be opened, as the dashboard does. If
            None, there is no restriction.
    """

    def __init__(
        self,
        model: nn.Module | str | PathLike[str] | None = None,
        data: Batches | str | PathLike[str] | None = None,
        *,
        client: Any = None,
        access: AccessPolicy | None = None,
    ) -> None:
        self._access, self._client = access or AccessPolicy(), client
        self._model_with_data: ModelWithData | None = None
        self._run: QuantizationRun | None = None
        self._ranges: Ranges | None = None
        # The model name, data choice and qconfig from which _ranges was computed.
        self._ranges_key: tuple[Any, ...] = None, None, None
        self._user_model = model if isinstance(model, nn.Module) else None
        self._user_data = DataChoice(path=str(data)) if isinstance(data, str | PathLike) else data
        if data is not None and self._user_data is data:
            self._user_data = list(iter_batches(data, "The workbench"))
        self._initial_model_name = (
            f"{type(model).__name__} (from the notebook)"
            if isinstance(model, nn.Module)
            else str(model or DEFAULT_MODEL)
        )
        super().__init__(self._create_children())
        self.load()

    def _create_children(self) -> list[Any]:
        self.source, self.settings = SourcePicker(self._initial_model_name), SettingsPicker()
        self.verdict = VerdictView(self._apply_fix)
        self.worker = Worker(self._set_busy)
        self.benchmark = BenchmarkTab(self._client, self._show_verdict)
        self.tuning, self.side_by_side = action_tabs.TuneTab(), SideBySideTab(self._access)
        self._history = RunHistory(
            self._access, self.worker, self._get_current_run, lambda: self.results
        )
        self.runs = self._history.tab
        persistent_tabs = {
            "Benchmark": self.benchmark,
            "Tuning": self.tuning,
            "Try it": self.side_by_side,
            "Runs": self.runs,
        }
        self.pages = {name: persistent_tabs.get(name) or widgets.VBox() for name in TAB_TITLES}
        self.tabs = widgets.Tab(list(self.pages.values()), titles=TAB_TITLES)
        self._actions: dict[Any, Callable[[], object]] = {
            self.source.load: self._load_and_connect,
            self.settings.quantize: self._quantize_model,
            self.benchmark.button: lambda: self.benchmark.run_benchmark(
                self._get_current_run(), self.benchmark.engines.value
            ),
            self.tuning.button: self._tune_model,
            self.side_by_side.button: lambda: self.side_by_side.run_models(self._get_current_run()),
            **self._history.actions,
        }
        for button in self._actions:
            button.on_click(lambda clicked: self.worker.start_task(self._actions[clicked]))
        title = widgets.HTML("<h3 style='margin:0'>int8 workbench</h3>")
        return [title, self.source, self.settings, self.worker, self.verdict, self.tabs]

    @property
    def model(self) -> nn.Module | None:
        """The float model, or None until it is loaded."""
        return self._model_with_data.model if self._model_with_data else None

    @property
    def quantized(self) -> nn.Module | None:
        """The quantized model of the current run, or None before the first run."""
        return self._run.quantized if self._run else None

    @property
    def results(self) -> dict[str, Any]:
        """The results that the tabs display, by title."""
        return ({"Ranges": self._ranges} if self._ranges else {}) | (
            self._run.results if self._run else {}
        )

    def load(self) -> None:
        """Start the action of the Load button and return at once. `wait` blocks until it ends."""
        self.worker.start_task(self._load_and_connect)

    def quantize(self) -> None:
        """Start the action of the Quantize button and return at once."""
        self.worker.start_task(self._quantize_model)

    def wait(self, timeout: float | None = None) -> None:
        """Block until the background task ends.

        Args:
            timeout: The maximum number of seconds to wait, or None for no limit.

        Raises:
            TimeoutError: If the task is still running after `timeout`.
        """
        self.worker.wait_for_task(timeout)

    def _set_busy(self, is_busy: bool) -> None:
        for button in self._actions:
            button.disabled = is_busy

    def _set_tab_content(
        self, title: str, create_content: Callable[[], widgets.Widget] | None
    ) -> None:
        create_placeholder = partial(
            widgets.HTML, render_paragraph("Press Quantize to fill this in.")
        )
        self.pages[title].children = [(create_content or create_placeholder)()]

    def _open_model_with_data(self, name: str, choice: DataChoice) -> ModelWithData:
        self.worker.report_progress("Loading the model")
        if self._model_with_data and name == self._ranges_key[0]:
            loaded_model = self._model_with_data.loaded_model
        elif self._user_model is not None and name == self._initial_model_name:
            loaded_model = LoadedModel(name, self._user_model, USER_MODEL_CODE)
        else:
            loaded_model = open_model(name, self._access)
        user_data = (
            self._user_data if name == self._initial_model_name and choice == DataChoice() else None
        )
        if isinstance(user_data, list) and not all(isinstance(sample, str) for sample in user_data):
            return ModelWithData(
                loaded_model,
                user_data,
                "" if loaded_model.code == USER_MODEL_CODE else "# Set `batches` to this run's.",
            )
        if user_data is not None:
            choice = (
                user_data
                if isinstance(user_data, DataChoice)
                else DataChoice(texts=tuple(user_data))
            )
        return ModelWithData(loaded_model, *open_data(loaded_model, choice, self._access))

    def _load_and_connect(self) -> None:
        self._load_source()
        if self._client is not None:
            self.worker.report_progress("Asking the cluster for its engines")
            with open_executor(self._client) as executor:
                hosts = executor.get_hosts()
            names = sorted({(host.machine, name) for host in hosts for name in host.engines})
            for picker in (self.settings, self.benchmark):
                picker.set_remote_engines([f"{name}@{machine}" for machine, name in names])
            if not hosts:
                self.worker.show_message(
                    "The cluster has no worker with the workbench. Load asks again."
                )

    def _load_source(self, force_reload: bool = True) -> ModelWithData:
        ranges_key = (
            self.source.model.value.strip(),
            self.source.get_data_choice(),
            self.settings.qconfig.value,
        )
        if self._model_with_data and ranges_key == self._ranges_key and not force_reload:
            return self._model_with_data
        cached = (
            self._model_with_data
            if ranges_key[:2] == self._ranges_key[:2] and not force_reload
            else None
        )
        model_with_data = cached or self._open_model_with_data(*ranges_key[:2])
        result = ranges(model_with_data.model, model_with_data.calibration, ranges_key[2])
        # Assign only after success, so that a failure preserves the previous model and results.
        self._model_with_data, self._ranges, self._ranges_key = model_with_data, result, ranges_key
        if not cached:
            self._set_current_run(None)
            self.tabs.selected_index = 0
        self._set_tab_content("Ranges", partial(RangesView, result))
        self._set_tab_content("Smoothing", partial(SmoothingView, result))
        if len(model_with_data.batches) == 1:
            self.worker.show_message(
                "With one batch, accuracy is scored on the calibration data itself."
            )
        if (
            force_reload
            and (saved_model := model_with_data.loaded_model.quantized_model) is not None
        ):
            self.worker.show_message(
                "This checkpoint is int8 already, so float here means its dequantized weights."
            )
            source = self._access.resolve_model_source(model_with_data.loaded_model.name)
            code = f"q = wb.load({source!r})"
            self._evaluate_model(
                model_with_data,
                RunSettings("as saved", summary(saved_model).qconfig, "auto"),
                saved_model,
                code,
            )
        return model_with_data

    def _set_current_run(self, run: QuantizationRun | None) -> None:
        self._run = run
        self._history.clear_current_run()
        self.benchmark.clear_results()
        self.verdict.show(None)
        self.side_by_side.clear_results(self._model_with_data)
        for title in ("Layers", "Error", "Time"):
            self._set_tab_content(title, None)

    def _get_selected_settings(self, calibration_split: str = "calibration") -> RunSettings:
        picker = self.settings
        return RunSettings(
            picker.qconfig.label,
            picker.qconfig.value,
            picker.engine.value,
            picker.allow_saturation.value,
            calibration_split,
        )

    def _quantize_model(self, calibration_split: str = "calibration") -> None:
        settings = self._get_selected_settings(calibration_split)
        model_with_data = self._load_source(force_reload=False).to_engine_device(settings.engine)
        quantized = settings.quantize_model(model_with_data)
        self._evaluate_model(
            model_with_data, settings, quantized, settings.generate_code(summary(quantized).qconfig)
        )

    def _evaluate_model(
        self, model_with_data: ModelWithData, settings: RunSettings, quantized: nn.Module, code: str
    ) -> None:
        model, inputs = model_with_data.model, model_with_data.inputs
        comparison, layer_summary = compare(model, quantized, inputs), summary(quantized)
        code = "\n".join([model_with_data.code, code, settings.scoring_code])
        run = QuantizationRun(
            model_with_data,
            settings,
            quantized,
            code,
            {"Error": comparison, "Layers": layer_summary},
        )
        self._set_current_run(run)
        self.verdict.show(comparison)
        self._set_tab_content(
            "Layers", partial(LayersView, layer_summary, comparison, self._apply_switches)
        )
        self._set_tab_content("Error", partial(ResultView, comparison))
        self.tabs.selected_index = TAB_TITLES.index("Benchmark")
        speedup = self.benchmark.run_benchmark(run).best_speedup
        engine_names = sorted({layer.engine for layer in layer_summary.layers if layer.engine})
        saved_run = Run(
            model=model_with_data.loaded_model.name,
            qconfig=settings.label,
            engine=settings.engine if settings.is_remote else ", ".join(engine_names),
            sqnr_db=comparison.sqnr_db,
            megabytes=comparison.int8_bytes / 1e6,
            speedup=speedup,
            code=code,
        )
        self._history.record_run(saved_run)
        run.results["Time"] = layer_profile = profile(model, quantized, inputs)
        self._set_tab_content("Time", partial(ResultView, layer_profile))
        run.results["Diagnosis"] = diagnose(model, quantized, inputs)
        self._show_verdict()

    def _get_current_run(self) -> QuantizationRun:
        if self._run is None:
            raise ModelError("There is no quantized model yet. Press Quantize first.")
        return self._run

    def _show_verdict(self) -> None:
        self.verdict.show(*map(self.results.get, ("Error", "Benchmark", "Diagnosis")))

    def _start_requantization(
        self, label: str, qconfig: Any, calibration_split: str = "calibration"
    ) -> None:
        self.settings.select_custom_qconfig(label, qconfig)
        self.worker.start_task(partial(self._quantize_model, calibration_split))

    def _apply_fix(self, finding: Finding) -> None:
        self.settings.engine.value = "auto"
        self.benchmark.use_inductor.value |= finding.recipe.wrapper == "torch.compile"
        self._start_requantization(
            f"fixed: {finding.kind}", finding.recipe.qconfig, finding.recipe.data
        )

    def _apply_switches(self, changes: dict[str, str]) -> None:
        overrides = {glob.escape(name): preset for name, preset in changes.items()}
        self._start_requantization(
            "switched by hand", self._get_current_run().settings.qconfig.with_overrides(overrides)
        )

    def _tune_model(self) -> None:
        settings = self._get_selected_settings().local_settings
        min_sqnr_db = self.tuning.min_sqnr_db.value
        model_with_data = self._load_source(force_reload=False).to_engine_device(settings.engine)
        result = tune(
            model_with_data.model,
            model_with_data.calibration,
            min_sqnr_db=min_sqnr_db,
            qconfig=settings.qconfig,
            engine=settings.engine,
        )
        self.tuning.view.show(result)
        self.settings.select_custom_qconfig(f"tuned to {min_sqnr_db} dB", result.qconfig)
        tuned_settings = self._get_selected_settings()
        code = tuned_settings.generate_code(result.qconfig)
        self._evaluate_model(model_with_data, tuned_settings, result.model, code)
        self._get_current_run().results["Tuning"] = result
        self.tabs.selected_index = TAB_TITLES.index("Tuning")
