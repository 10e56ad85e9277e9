"""A real scheduler and two worker processes, with the machine names `one` and `two`."""

import os
import signal
import socket
import ssl
import time

import psutil
import pytest
import torch
from torch import nn

import workbench as wb
from tests.support import build_mlp
from workbench.core.progress import Cancelled, check_cancellation
from workbench.executors import open_executor
from workbench.executors.jobs import Job

pytestmark = pytest.mark.slow

FAST_SWEEP_OPTIONS = {"modes": ["eager"], "seconds": 0.01, "inputs": [torch.randn(4, 32)]}


@pytest.fixture
def client(cluster):
    def patch_worker():
        from workbench.analysis import timing
        from workbench.executors import local

        timing.ROUND_COUNT, local.get_cpu_name = 2, lambda: "a CPU"
        if os.environ["WORKBENCH_MACHINE"] == "one":
            local.engines = lambda: [engine for engine in wb.engines() if engine.name != "portable"]

    cluster.client.run(patch_worker)
    return cluster.client


def test_documented_cluster_listens_on_loopback_and_requires_certificate(cluster):
    connections = [
        connection
        for process in cluster.processes
        for connection in psutil.Process(process.pid).net_connections()
    ]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {
        "127.0.0.1"
    }
    context_without_certificate = ssl.create_default_context()
    context_without_certificate.check_hostname = False
    context_without_certificate.verify_mode = ssl.CERT_NONE
    for address in (cluster.client.scheduler.address, *cluster.client.nthreads()):
        tcp_socket = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), 30)
        with (
            pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
            context_without_certificate.wrap_socket(tcp_socket) as tls_socket,
        ):
            tls_socket.recv(1)


def test_trials_are_scheduled_on_workers_with_their_engine(client):
    class LocallyDefinedModel(nn.Sequential):
        pass

    unavailable_engine = next(engine.name for engine in wb.engines() if not engine.available)
    engines = ["portable", "auto@one", "portable@one", unavailable_engine]
    result = wb.sweep(
        LocallyDefinedModel(*build_mlp()),
        ["dynamic", "static"],
        engines,
        client=client,
        **FAST_SWEEP_OPTIONS,
    )
    assert [trial.metrics.machine for trial in result.trials[:2]] == ["two", "one"]
    assert result.trials[0].metrics.engine == "portable"
    for index, expected_message in ((2, "No machine"), (3, "No machine"), (4, "needs calibration")):
        assert expected_message in result.trials[index].error


def test_jobs_on_one_computer_are_serialized_and_cancellable(client):
    def sleep_briefly(_payload, _on_progress):
        start = time.time()
        time.sleep(0.3)
        return start, time.time()

    def loop_until_cancelled(_payload, on_progress):
        on_progress("started")
        while True:
            check_cancellation("Working")
            time.sleep(0.01)

    def raise_cancelled(_):
        raise Cancelled

    with open_executor(client) as executor:
        with pytest.raises(Cancelled):
            list(executor.run_jobs([Job("auto", None, loop_until_cancelled, raise_cancelled)]))
        results = list(executor.run_jobs(Job("auto", None, sleep_briefly, print) for _ in range(4)))
    assert {result.host.machine for result in results} == {"one", "two"}
    timestamps = [
        timestamp
        for interval in sorted(result.value for result in results)
        for timestamp in interval
    ]
    assert timestamps == sorted(timestamps)


def test_widget_lists_and_benchmarks_remote_engines(client, monkeypatch):
    monkeypatch.setattr("workbench.widgets.benchmark.BENCHMARK_SECONDS", 0.01)
    (bench := wb.Workbench(build_mlp(), torch.randn(64, 32).split(8), client=client)).wait(600)
    assert {"portable@two", "portable@one"} & set(bench.benchmark.engines.options) == {
        "portable@two"
    }
    bench.settings.engine.value = "portable@two"
    bench.quantize()
    bench.wait(600)
    assert bench.worker.message.value == ""
    assert "int8 (portable) fused" in bench.results["Benchmark"].quantized_names
    assert bench.results["Machines"].trials[0].metrics.machine == "two"
    assert wb.runs().runs[0].engine == "portable@two"
    assert wb.summary(bench.quantized).qconfig.target == "portable"

    bench.load()
    bench.wait(600)
    assert bench.settings.engine.value == "portable@two"


def test_sweep_completes_each_trial_once_after_worker_is_killed(cluster, client, tmp_path):
    log_path = tmp_path / "log"

    def log_or_kill_worker(module):
        if record := getattr(module, "_workbench_record", None):
            if os.environ["WORKBENCH_MACHINE"] == "one" and log_path.exists():
                os.kill(os.getpid(), signal.SIGKILL)
            with log_path.open("a") as file:
                print(record.qconfig.weight_bits, file=file)
        return 0

    model, qconfigs = build_mlp(), {bits: wb.QConfig(weight_bits=bits) for bits in range(2, 9)}
    result = wb.sweep(
        model, qconfigs, client=client, metric=log_or_kill_worker, **FAST_SWEEP_OPTIONS
    )
    assert cluster.processes[1].wait(60) == -signal.SIGKILL
    assert [(trial.qconfig, trial.error) for trial in result.trials] == [
        (str(bits), None) for bits in qconfigs
    ]
    assert sorted(map(int, log_path.read_text().split())) == list(qconfigs)
    scores = [trial.metrics.sqnr_db for trial in result.trials]
    assert scores == sorted(set(scores))

    resumed_result = wb.sweep(
        model, qconfigs, client=client, metric=log_or_kill_worker, **FAST_SWEEP_OPTIONS
    )
    is_from_surviving_worker = [trial.metrics.machine == "two" for trial in result.trials]
    assert [trial.resumed for trial in resumed_result.trials] == is_from_surviving_worker
    assert sum(is_from_surviving_worker) >= len(qconfigs) - 1
