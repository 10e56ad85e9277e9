"""A job, the host that can run it, and its result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from workbench.engines.registry import normalize_engine_name

ProgressCallback = Callable[[Any], None]
JobFunction = Callable[[Any, ProgressCallback], Any]


@dataclass(frozen=True)
class Host:
    """A process that runs jobs. Hosts with the same `machine` never run jobs concurrently."""

    machine: str
    cpu: str
    gpu: str
    threads: int
    engines: tuple[str, ...]
    software: str

    def supports_engine(self, engine_spec: str) -> bool:
        engine, machine = split_engine(engine_spec)
        return engine in ("auto", *self.engines) and machine in ("", self.machine)


def split_engine(engine_spec: str) -> tuple[str, str]:
    """Split `engine@machine`. An empty machine matches any machine that has the engine."""
    engine, _, machine = engine_spec.partition("@")
    return normalize_engine_name(engine), machine.strip()


@dataclass(frozen=True, eq=False)
class Job:
    engine: str
    payload: Any  # large and shared between jobs, so it is sent to each worker only once
    function: JobFunction  # called with `payload` and a callback that forwards to `on_progress`
    on_progress: ProgressCallback


@dataclass(frozen=True)
class JobResult:
    job: Job
    host: Host | None
    value: Any = None
    error: str | None = None


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def make_unscheduled_result(job: Job, hosts: Iterable[Host]) -> JobResult:
    host_descriptions = sorted({f"{host.machine} has {', '.join(host.engines)}" for host in hosts})
    reason = "the cluster has no worker with the workbench. Start one, and sweep again."
    if host_descriptions:
        reason = f"{'; '.join(host_descriptions)}. wb.engines() on a machine gives the reason."
    return JobResult(job, None, error=f"No machine offers {job.engine}: {reason}")
