"""wb.runs: the widget's finished runs, one small JSON file each."""

import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from workbench.analysis.plots import charts
from workbench.analysis.plots.figure import Plot
from workbench.analysis.result import Result, Row
from workbench.core.files import write_atomically
from workbench.core.serialization import Schema

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Run:
    """One finished run of the widget. `code` is the Python source that reproduces it."""

    model: str
    qconfig: str  # a label; `code` has the complete qconfig
    engine: str
    sqnr_db: float
    megabytes: float
    speedup: float
    code: str
    time: str = field(
        default_factory=lambda: datetime.now().astimezone().isoformat(timespec="milliseconds")
    )
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])


# Version 1, which every later release must read.
RUN_SCHEMA = Schema(
    Run,
    {
        "model": "model",
        "qconfig": "qconfig",
        "engine": "engine",
        "sqnr_db": "sqnr_db",
        "megabytes": "megabytes",
        "speedup": "speedup",
        "code": "code",
        "time": "time",
        "id": "id",
    },
)


@dataclass(frozen=True, repr=False)
class Runs(Result):
    """The saved runs of the widget."""

    runs: Sequence[Run]  # newest first

    def headline(self) -> str:
        return f"{len(self.runs)} run{'s' * (len(self.runs) != 1)}, newest first."

    def table(self) -> list[Row]:
        return [
            {
                "#": index,
                "when": run.time[:16].replace("T", " "),
                "model": run.model,
                "qconfig": run.qconfig,
                "engine": run.engine,
                "SQNR (dB)": run.sqnr_db,
                "MB": run.megabytes,
                "speed-up": run.speedup,
            }
            for index, run in enumerate(self.runs, 1)
        ]

    def plot(self) -> Plot:
        return charts.plot_numbered_points(
            [(run.speedup, run.sqnr_db) for run in self.runs], "speed-up over float", "SQNR in dB"
        )


def get_runs_directory() -> Path:
    return Path(
        os.environ.get("WORKBENCH_RUNS") or Path(jupyter_data_dir(), "int8-workbench", "runs")
    )


def save_run(run: Run) -> None:
    get_runs_directory().mkdir(parents=True, exist_ok=True)
    content = {"version": FORMAT_VERSION, "run": RUN_SCHEMA.dump(run)}
    with write_atomically(get_runs_directory() / f"{run.id}.json") as temporary_path:
        temporary_path.write_text(json.dumps(content), encoding="utf-8")


def runs() -> Runs:
    """Load the runs that `wb.Workbench` has saved.

    They are in the directory that WORKBENCH_RUNS names, or else in int8-workbench/runs under
    Jupyter's data directory.

    Returns:
        A result with `headline()`, `table()` and `plot()`. `.runs` is sorted newest first.
    """
    saved_runs = []
    for path in get_runs_directory().glob("*.json"):
        # Skip a corrupt file, so that the other runs still load.
        with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            saved_runs.append(RUN_SCHEMA.load(json.loads(path.read_bytes())["run"]))
    return Runs(tuple(sorted(saved_runs, key=lambda run: run.time, reverse=True)))
