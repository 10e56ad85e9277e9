"""Runs jobs on the workers of a Dask cluster.

Dask knows neither engines nor which workers share a machine, so each job is submitted to a specific
worker when that worker's machine is idle.
"""

import io
import time
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from workbench.core.errors import WorkbenchError, WorkbenchWarning
from workbench.core.progress import Cancelled, check_cancellation, report_progress_to
from workbench.executors.jobs import (
    Host,
    Job,
    JobFunction,
    JobResult,
    format_error,
    make_unscheduled_result,
)
from workbench.executors.local import acquire_host_lock, get_local_host

try:
    import cloudpickle
    import distributed
    import psutil
    from dask.system import CPU_COUNT
except ImportError as error:
    raise WorkbenchError(
        "A cluster needs Dask. In the project's directory, run: pip install '.[cluster]'"
    ) from error

POLL_INTERVAL_SECONDS = 0.1
WORKER_TIMEOUT_SECONDS = 20  # for the first worker to join, or for a lost one to restart
MAX_ATTEMPT_COUNT = 2  # low, since the job itself may be what kills its workers


def _count_physical_cores() -> int:
    """Count all cores, since a job has exclusive use. Under Dask's nanny, torch reports 1."""
    return min(CPU_COUNT, psutil.cpu_count(logical=False) or CPU_COUNT)


def _describe_worker() -> Host:
    return get_local_host(_count_physical_cores())


def _serialize_value(value: object) -> bytes:
    """Pickle `value`, so that neither the scheduler nor a waiting worker deserializes it."""
    torch.save(value, file := io.BytesIO(), pickle_module=cloudpickle)
    return file.getvalue()


def _deserialize_value(serialized: bytes) -> Any:
    return torch.load(io.BytesIO(serialized), weights_only=False)


def _run_job_on_worker(
    serialized_function: bytes, serialized_payload: bytes, queue_name: str
) -> tuple[bytes | None, str | None]:
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    progress_queue = distributed.Queue(queue_name)

    def raise_if_cancelled(*_: object) -> None:
        if task.state == "cancelled":  # Dask does not interrupt a running task
            raise Cancelled

    def send_progress(value: object) -> None:
        progress_queue.put(_serialize_value(value))

    try:
        with report_progress_to(raise_if_cancelled), acquire_host_lock():
            torch.set_num_threads(_count_physical_cores())
            function: JobFunction = _deserialize_value(serialized_function)
            payload = _deserialize_value(serialized_payload)
            return _serialize_value(function(payload, send_progress)), None
    except (Exception, Cancelled) as error:
        return None, format_error(error)
    finally:
        progress_queue.close()


def connect_client(client: Any) -> AbstractContextManager[Any]:
    """Return a context that yields a client, and closes it only if `client` is an address."""
    if isinstance(client, distributed.Client):
        if client.status != "running":
            raise WorkbenchError(f"The client is {client.status}. Create a new distributed.Client.")
        return nullcontext(client)
    if not isinstance(client, str) or not client:
        raise WorkbenchError(
            f"client must be a distributed.Client or a scheduler's address, not {client!r}."
        )
    try:
        return distributed.Client(client, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise WorkbenchError(
            f"Could not connect to {client!r}: {error}. Check that `dask scheduler` runs there, "
            "and for TLS, that Dask's configuration names your certificates."
        ) from error


class ClusterExecutor:
    def __init__(self, client: Any) -> None:
        self.client = client
        self._hosts_by_address: dict[str, Host | None] = {}

    def get_workers(self) -> dict[str, Host]:
        """Return the hosts of the currently connected workers, by address."""
        addresses = list(self.client.nthreads())
        if new_addresses := [
            address for address in addresses if address not in self._hosts_by_address
        ]:
            responses = self.client.run(_describe_worker, workers=new_addresses, on_error="return")
            for address, response in responses.items():
                self._hosts_by_address[address] = response if isinstance(response, Host) else None
                if self._hosts_by_address[address] is None:
                    message = (
                        f"The worker {address} is skipped: {format_error(response)}. It needs the "
                        "same Python and workbench versions as this machine."
                    )
                    warnings.warn(message, WorkbenchWarning, stacklevel=2)
        return {
            address: host for address in addresses if (host := self._hosts_by_address.get(address))
        }

    def get_hosts(self) -> list[Host]:
        if not self._hosts_by_address:
            with suppress(TimeoutError):
                self.client.wait_for_workers(1, WORKER_TIMEOUT_SECONDS)
        return list(dict.fromkeys(self.get_workers().values()))

    def run_jobs(self, jobs: Iterable[Job]) -> Generator[JobResult]:
        dispatcher = _Dispatcher(self, iter(jobs))
        try:
            yield from dispatcher.iter_results()
        finally:
            dispatcher.cancel_jobs()


@dataclass(frozen=True)
class _RunningJob:
    job: Job
    address: str
    host: Host
    future: Any
    progress_queue: Any


class _Dispatcher:
    def __init__(self, cluster: ClusterExecutor, jobs: Iterator[Job]) -> None:
        self._cluster, self._client, self._jobs = cluster, cluster.client, jobs
        self._pending_jobs: list[Job] = []
        self._running_jobs: dict[str, _RunningJob] = {}  # by machine
        self._payload_futures: dict[tuple[int, str], Any] = {}  # by payload id and worker address
        self._worker_loss_counts: WeakKeyDictionary[Job, int] = WeakKeyDictionary()
        self._restart_deadline = 0.0

    def iter_results(self) -> Iterator[JobResult]:
        while True:
            workers = self._cluster.get_workers()
            yield from self._collect_results()
            self._fetch_pending_jobs(len({host.machine for host in workers.values()}))
            if not self._pending_jobs and not self._running_jobs:
                return
            yield from self._submit_jobs(workers)
            if not self._running_jobs and time.monotonic() > self._restart_deadline:
                yield from self._reject_unschedulable_jobs(workers)
            check_cancellation(f"Running on {', '.join(self._running_jobs) or 'the cluster'}")
            time.sleep(POLL_INTERVAL_SECONDS)

    def cancel_jobs(self) -> None:
        for running_job in self._running_jobs.values():
            running_job.future.cancel()
            running_job.progress_queue.close()
        self._payload_futures.clear()

    def _fetch_pending_jobs(self, machine_count: int) -> None:
        """Queue enough jobs to keep every machine busy, and no more, to bound payload memory."""
        pending_payload_ids = {id(job.payload) for job in self._pending_jobs}
        required_payload_ids = pending_payload_ids | {
            id(running_job.job.payload) for running_job in self._running_jobs.values()
        }
        self._payload_futures = {
            key: future
            for key, future in self._payload_futures.items()
            if key[0] in required_payload_ids
        }
        while len(pending_payload_ids) <= machine_count and (job := next(self._jobs, None)):
            self._pending_jobs.append(job)
            pending_payload_ids.add(id(job.payload))

    def _submit_jobs(self, workers: dict[str, Host]) -> Iterator[JobResult]:
        for address, host in workers.items():
            job = next(
                (job for job in self._pending_jobs if host.supports_engine(job.engine)), None
            )
            if job is None or host.machine in self._running_jobs:
                continue
            self._pending_jobs.remove(job)
            try:
                serialized_function = _serialize_value(job.function)
                payload_future = self._scatter_payload(job.payload, address)
            except Exception as error:  # the model cannot be pickled, or the worker disconnected
                if address not in self._client.nthreads():
                    yield from self._retry_or_fail_job(job, host)
                else:
                    yield JobResult(job, host, error=format_error(error))
                continue
            progress_queue = distributed.Queue(client=self._client)
            future = self._client.submit(
                _run_job_on_worker,
                serialized_function,
                payload_future,
                progress_queue.name,
                workers=[address],
                pure=False,
            )
            self._running_jobs[host.machine] = _RunningJob(
                job, address, host, future, progress_queue
            )

    def _scatter_payload(self, payload: Any, address: str) -> Any:
        if (key := (id(payload), address)) not in self._payload_futures:
            with acquire_host_lock():
                (self._payload_futures[key],) = self._client.scatter(
                    [_serialize_value(payload)], workers=[address], hash=False, timeout=1
                )
        return self._payload_futures[key]

    def _collect_results(self) -> Iterator[JobResult]:
        for machine, running_job in list(self._running_jobs.items()):
            is_finished = (
                running_job.future.done() or running_job.address not in self._client.nthreads()
            )
            for serialized in running_job.progress_queue.get(batch=True)[-1:]:
                running_job.job.on_progress(_deserialize_value(serialized))
            if not is_finished:
                continue
            del self._running_jobs[machine]
            running_job.progress_queue.close()
            if response := self._get_response(running_job):
                value, error = response
                yield JobResult(
                    running_job.job, running_job.host, value and _deserialize_value(value), error
                )
            else:
                running_job.future.cancel()
                self._payload_futures.pop((id(running_job.job.payload), running_job.address), None)
                yield from self._retry_or_fail_job(running_job.job, running_job.host)

    def _get_response(self, running_job: _RunningJob) -> tuple[bytes | None, str | None] | None:
        """Return the serialized value and the error message, or None if the worker was lost."""
        if running_job.future.status not in ("finished", "error"):
            return None
        try:
            return running_job.future.result(WORKER_TIMEOUT_SECONDS)
        except distributed.KilledWorker, distributed.CancelledError, TimeoutError:
            return None
        except Exception as error:
            return None, format_error(error)

    def _retry_or_fail_job(self, job: Job, host: Host) -> Iterator[JobResult]:
        self._restart_deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        self._worker_loss_counts[job] = self._worker_loss_counts.get(job, 0) + 1
        if self._worker_loss_counts[job] < MAX_ATTEMPT_COUNT:
            self._pending_jobs.insert(0, job)
        else:
            error = (
                f"The job's worker died {MAX_ATTEMPT_COUNT} times. "
                "Check the workers' logs and memory limits."
            )
            yield JobResult(job, host, error=error)

    def _reject_unschedulable_jobs(self, workers: dict[str, Host]) -> Iterator[JobResult]:
        for job in list(self._pending_jobs):
            if not any(host.supports_engine(job.engine) for host in workers.values()):
                self._pending_jobs.remove(job)
                yield make_unscheduled_result(job, workers.values())
