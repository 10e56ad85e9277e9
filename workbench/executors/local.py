"""Runs jobs in this process, under a lock that all processes on this machine share."""

import hashlib
import os
import socket
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from workbench.core.progress import check_cancellation
from workbench.engines.registry import engines
from workbench.executors.jobs import Host, Job, JobResult, format_error, make_unscheduled_result


@contextmanager
def acquire_file_lock(path: str | Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The wait is cancellable; a killed process releases it."""
    lock = FileLock(path, mode=0o666)
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=0.3)
        if not lock.is_locked:
            check_cancellation("Waiting for someone else's run")
    try:
        yield
    finally:
        lock.release()


def acquire_host_lock() -> AbstractContextManager[None]:
    """Lock this machine against the jobs of every other notebook and worker."""
    return acquire_file_lock(Path(tempfile.gettempdir(), "int8-workbench.lock"))


@cache
def _describe_software() -> str:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    versions = (f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return ", ".join([f"workbench {digest[:12]}", *versions, f"Python {sys.version.split()[0]}"])


def get_cpu_name() -> str:
    return torch.cpu.get_capabilities()["cpu_name"] or "an unknown CPU"


def get_local_host(thread_count: int) -> Host:
    available_engines = tuple(engine.name for engine in engines() if engine.available)
    return Host(
        os.environ.get("WORKBENCH_MACHINE") or socket.gethostname(),
        get_cpu_name(),
        torch.cuda.get_device_name() if torch.cuda.is_available() else "",
        thread_count,
        available_engines,
        _describe_software(),
    )


class LocalExecutor:
    def get_hosts(self) -> list[Host]:
        return [get_local_host(torch.get_num_threads())]

    def run_jobs(self, jobs: Iterable[Job]) -> Generator[JobResult]:
        (host,) = self.get_hosts()
        for job in jobs:
            if not host.supports_engine(job.engine):
                yield make_unscheduled_result(job, [host])
                continue
            with acquire_host_lock():
                try:
                    result = JobResult(job, host, job.function(job.payload, job.on_progress))
                except Exception as error:  # one job's failure must not stop the others
                    result = JobResult(job, host, error=format_error(error))
            yield result
