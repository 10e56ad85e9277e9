"""Checks an installed workbench from an empty directory. .ci/installs runs it per environment."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from importlib.metadata import files
from pathlib import Path

import torch

import workbench as wb

SOURCE_DIRECTORY = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("workbench")
TOKEN = "only-for-this-check"


def read_command_output(*arguments):
    return subprocess.check_output([COMMAND, *arguments], text=True)


def check_every_file_is_installed():
    assert Path(wb.__file__).is_relative_to(sys.prefix), wb.__file__
    tracked = subprocess.check_output(
        ["git", "ls-files", "workbench", "notebooks"], cwd=SOURCE_DIRECTORY, text=True
    ).splitlines()
    installed = {str(path).removeprefix("workbench/") for path in files("int8-workbench")}
    missing = {path.removeprefix("workbench/") for path in tracked} - installed
    assert not missing, missing


def check_readme_example():
    code = re.search(
        r"```python\n(.*?)```", (SOURCE_DIRECTORY / "README.md").read_text(), re.DOTALL
    )[1]
    namespace = {}
    exec(code, namespace)
    model, q, inputs = namespace["model"], namespace["q"], namespace["inputs"]
    with torch.no_grad(), torch.profiler.profile() as profile:
        q(**inputs[0])
    assert any(event.name.startswith("workbench::") for event in profile.events())
    assert wb.compare(model, wb.load("minilm-int8"), inputs).sqnr_db > 20


def check_compile_backend():
    q, x = wb.quantize(torch.nn.Sequential(torch.nn.Linear(32, 8))), torch.randn(4, 32)
    torch.testing.assert_close(torch.compile(q, backend="workbench", fullgraph=True)(x), q(x))


def check_engines_command():
    assert re.search(r"^portable +(yes|auto)", read_command_output("engines"), re.MULTILINE)


def fetch_pages(subcommand, *paths):
    """Start `workbench SUBCOMMAND`, and return the response body for each of `paths`."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    directory_names = "CONFIG_DIR", "DATA_DIR", "RUNTIME_DIR"
    environment = {f"JUPYTER_{name}": str(Path(name).resolve()) for name in directory_names}
    command = [COMMAND, subcommand, "--no-browser", f"--port={port}", f"--folder={subcommand}"]
    with (
        open(f"{subcommand}.log", "w") as log,
        subprocess.Popen(
            command, env=os.environ | environment | {"JUPYTER_TOKEN": TOKEN}, stderr=log
        ) as server,
    ):
        try:
            while not is_listening(port):
                assert server.poll() is None, f"see {Path(log.name).resolve()}"
                time.sleep(0.5)
            opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor)
            urls = [f"http://127.0.0.1:{port}/{path}?token={TOKEN}" for path in paths]
            return [opener.open(url, timeout=600).read().decode() for url in urls]
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


def check_jupyterlab():
    page, state = fetch_pages("lab", "lab", "int8-workbench/state")
    config = json.loads(re.search(r'id="jupyter-config-data"[^>]*>(.*?)<', page, re.DOTALL)[1])
    assert "int8-workbench" in {extension["name"] for extension in config["federated_extensions"]}
    assert "int8-workbench" not in config["disabledExtensions"]
    assert json.loads(state)["engines"]
    assert len(list(Path("lab").rglob("*.ipynb"))) == 7  # the quickstart and the lessons


def check_dashboard():
    (page,) = fetch_pages("dashboard", "")
    assert "application/vnd.jupyter.widget-view+json" in page


for check in (
    check_every_file_is_installed,
    check_readme_example,
    check_compile_backend,
    check_engines_command,
    check_jupyterlab,
    check_dashboard,
):
    check()
    print(f"{check.__name__}: passed on Python {sys.version.split()[0]}", flush=True)
