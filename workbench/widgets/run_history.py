"""The actions of the Runs tab: record runs, and save, export or report the current one."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from workbench.analysis.report import report
from workbench.analysis.result import Result
from workbench.checkpoints.writer import save
from workbench.exporters import export
from workbench.loading.sources import AccessPolicy
from workbench.search import runs
from workbench.widgets.action_tabs import RunsTab
from workbench.widgets.results import render_download_link
from workbench.widgets.session import QuantizationRun
from workbench.widgets.worker import Worker


class RunHistory:
    def __init__(
        self,
        access: AccessPolicy,
        worker: Worker,
        get_current_run: Callable[[], QuantizationRun],
        get_results: Callable[[], Mapping[str, Result]],
    ) -> None:
        self._access = access
        self._worker = worker
        self._get_current_run = get_current_run
        self._get_results = get_results
        self._is_visitor = (
            access.root_directory is not None
        )  # a visitor's runs are not written to disk
        self._history = [] if self._is_visitor else list(runs.runs().runs)
        self.tab = RunsTab(runs.Runs(self._history), not self._is_visitor)
        self._saved_run: runs.Run | None = None  # the current run, once it is benchmarked
        self.actions = {
            self.tab.save: self._save_model,
            self.tab.export: self._export_model,
            self.tab.report: self._create_report,
        }

    def clear_current_run(self) -> None:
        self._saved_run, self.tab.link.value, self.tab.exported.value = None, "", ""

    def record_run(self, run: runs.Run) -> None:
        self._saved_run = run
        self._history = [run, *(previous for previous in self._history if previous.id != run.id)]
        self.tab.view.show(runs.Runs(self._history))
        if not self._is_visitor:
            runs.save_run(run)

    def _get_output_directory(self) -> str:
        # A visitor gets a random name, and so cannot overwrite another visitor's model.
        return f"saved/{uuid.uuid4().hex[:8]}" if self._is_visitor else self.tab.directory_name

    def _save_model(self) -> None:
        name = self._get_output_directory()
        save(self._get_current_run().quantized, self._access.resolve_path(name))
        self._worker.show_message(f"Saved in {Path(name)}.")

    def _export_model(self) -> None:
        run = self._get_current_run()
        name = str(Path(self._get_output_directory(), f"model{self.tab.format.value}"))
        self._worker.report_progress("Exporting")
        result = export(
            run.quantized, run.model_with_data.inputs[0], self._access.resolve_path(name)
        )
        self.tab.exported.value = result._repr_html_()
        line = f"print(wb.export(q, inputs[0], {name!r}))"
        if self._saved_run and line not in self._saved_run.code:
            self.record_run(replace(self._saved_run, code=f"{self._saved_run.code}\n{line}"))

    def _create_report(self) -> None:
        run = self._get_current_run()
        page = report(
            self._get_results(), f"{run.model_with_data.loaded_model.name} in int8", run.code
        )
        self.tab.link.value = render_download_link("report.html", page)
