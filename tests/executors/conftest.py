import os
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from functools import partial

import pytest
from distributed import Client

from tests.support import ROOT


@dataclass
class RunningCluster:
    client: Client
    processes: list[subprocess.Popen]  # the scheduler, then the workers on `one` and `two`
    start_worker: Callable[[str], subprocess.Popen]


@pytest.fixture(scope="module")
def _running_cluster(tmp_path_factory, find_program):
    """A cluster started with the exact TLS steps of docs/cluster.md, on loopback."""
    find_program("openssl")
    directory = tmp_path_factory.mktemp("cluster")
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port_socket.getsockname()[1]}"
    tls_section = (ROOT / "docs/cluster.md").read_text().partition("### With TLS")[2]
    tls_section = (
        tls_section.replace("HEAD:8786", address).replace("WORKER", "127.0.0.1").replace("\\\n", "")
    )
    certificate_script, commands, connect_code = re.findall(r"```\w+\n(.*?)```", tls_section, re.S)[
        :3
    ]
    subprocess.run(certificate_script, shell=True, check=True, cwd=directory, capture_output=True)
    scheduler_command, worker_command = commands.splitlines()

    def start_process(command, machine=""):
        python_path = os.pathsep.join([str(ROOT), *sys.path])
        environment = {"WORKBENCH_MACHINE": machine, "PYTHONPATH": python_path}
        process = subprocess.Popen(
            [sys.executable, "-m", *shlex.split(command)],
            env=os.environ | environment,
            cwd=directory,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        processes = [
            start_process(scheduler_command),
            start_process(worker_command, "one"),
            start_process(worker_command, "two"),
        ]
        with chdir(directory):
            exec(connect_code, namespace := {})
        client = stack.enter_context(namespace["client"])
        client.wait_for_workers(2, 120)
        yield RunningCluster(client, processes, partial(start_process, worker_command))


@pytest.fixture
def cluster(_running_cluster):
    """The cluster with both workers, restarting the one on `one` if a test killed it."""
    if _running_cluster.processes[1].poll() is not None:
        _running_cluster.processes[1] = _running_cluster.start_worker("one")
        _running_cluster.client.wait_for_workers(2, 120)
    return _running_cluster
