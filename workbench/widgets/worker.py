"""Runs tasks on a background thread, with a progress bar, a Cancel button and inline errors."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext

import ipywidgets as widgets

from workbench.core.errors import WorkbenchError
from workbench.core.progress import Cancelled, report_progress_to
from workbench.executors.jobs import format_error
from workbench.executors.local import acquire_file_lock
from workbench.widgets.style import render_paragraph

# All widgets in the process share one thread, so that benchmarks never run concurrently.
_executor = ThreadPoolExecutor(1, "workbench")


class Worker(widgets.VBox):
    def __init__(self, on_busy_change: Callable[[bool], None]) -> None:
        self._on_busy_change, self._cancel_event = on_busy_change, threading.Event()
        self._future: Future[None] | None = None
        self.progress_bar = widgets.FloatProgress(max=1)
        self.step_label = widgets.Label()
        self.message = widgets.HTML()
        self.cancel = widgets.Button(description="Cancel")
        self.cancel.on_click(lambda _: self._cancel_event.set())
        self._busy_row = widgets.HBox(
            [self.progress_bar, self.cancel, self.step_label], layout={"display": "none"}
        )
        super().__init__([self._busy_row, self.message])

    def start_task(self, task: Callable[[], object]) -> None:
        self._cancel_event.clear()
        self.message.value = ""
        self._set_busy(True)
        self.report_progress("Waiting", 0, None)
        self._future = _executor.submit(self._run_task, task)

    def wait_for_task(self, timeout: float | None = None) -> None:
        if self._future:
            self._future.result(timeout)

    def report_progress(
        self, label: str, completed_count: int = 0, total_count: int | None = None
    ) -> None:
        if self._cancel_event.is_set():
            raise Cancelled
        self.progress_bar.value = completed_count / total_count if total_count else 0
        self.step_label.value = f"{label}…"

    def show_message(self, text: str, kind: str = "note") -> None:
        self.message.value = render_paragraph(text, kind)

    def _run_task(self, task: Callable[[], object]) -> None:
        # Serialize kernels that share a lock file, so that none disturbs another's benchmark.
        lock_path = os.environ.get("WORKBENCH_LOCK")
        try:
            with (
                report_progress_to(self.report_progress),
                acquire_file_lock(lock_path) if lock_path else nullcontext(),
            ):
                task()
        except Cancelled:
            self.show_message("Cancelled.")
        except WorkbenchError as error:
            self.show_message(str(error), "error")
        except Exception as error:  # a background thread's traceback is not displayed
            self.show_message(format_error(error), "error")
        finally:
            self._set_busy(False)

    def _set_busy(self, is_busy: bool) -> None:
        self._busy_row.layout.display = None if is_busy else "none"
        self._on_busy_change(is_busy)
