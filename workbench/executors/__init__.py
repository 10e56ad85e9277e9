"""Runs jobs on this machine or on a Dask cluster, one at a time per machine."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from workbench.executors.jobs import Host, Job, JobResult
from workbench.executors.local import LocalExecutor


class Executor(Protocol):
    def get_hosts(self) -> list[Host]: ...

    def run_jobs(self, jobs: Iterable[Job]) -> Generator[JobResult]:
        """Yield one result per job, in order of completion. Closing it cancels the other jobs."""


@contextmanager
def open_executor(client: Any) -> Iterator[Executor]:
    """Open an executor for a distributed.Client, a scheduler address, or None (this machine)."""
    if client is None:
        yield LocalExecutor()
        return
    from workbench.executors.cluster import ClusterExecutor, connect_client

    with connect_client(client) as connection:
        yield ClusterExecutor(connection)
