import os
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = int(os.environ.get("TIMEOUT_MS", 600_000))


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


@dataclass
class Server:
    printed_address: str
    launch_record: Path  # receives the address that the server gives to the user's browser

    def get_status(self, path):
        url = urljoin(self.printed_address, path)
        try:
            return urllib.request.build_opener(NoRedirects).open(url).status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return result


@pytest.fixture
def serve(tmp_path):
    """A function that starts `workbench lab` or `workbench dashboard` in tmp_path / "work"."""

    def start_server(subcommand, token="", cwd=None):
        with socket.socket() as port_socket:
            port_socket.bind(("127.0.0.1", 0))
            port = port_socket.getsockname()[1]
        launch_record, log_path = tmp_path / "launched", tmp_path / "server.log"
        recorder_code = "import sys, pathlib; pathlib.Path(sys.argv[1]).write_text(sys.argv[2])"
        variable_names = "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR"
        environment = os.environ | {name: str(tmp_path / name) for name in variable_names}
        environment["BROWSER"] = shlex.join(
            [sys.executable, "-c", recorder_code, str(launch_record), "%s"]
        )
        environment["JUPYTER_TOKEN"] = token
        options = f"--port={port}", f"--folder={tmp_path / 'work'}"
        command = [sys.executable, "-m", "workbench", subcommand, *options]
        log = stack.enter_context(log_path.open("w"))
        process = subprocess.Popen(command, env=environment, stderr=log, cwd=cwd)
        stack.enter_context(process)
        stack.callback(lambda: print(log_path.read_text()))
        stack.callback(process.terminate)

        def find_address():
            assert process.poll() is None
            return re.search(r"(http://127\.0\.0\.1:\S+)\s", log_path.read_text())

        server = Server(wait_until(find_address)[1], launch_record)
        wait_until(lambda: server.get_status("/login"))
        wait_until(lambda: launch_record.exists() and launch_record.read_text())
        return server

    with ExitStack() as stack:
        yield start_server


@pytest.fixture
def new_page(find_program):
    """A function that opens a page as a new visitor. A request to another host fails the test."""
    external_urls = []

    def block_external_request(route):
        external_urls.append(route.request.url)
        route.abort()

    def open_page():
        page = browser.new_page(viewport={"width": 1400, "height": 1100}, reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MS)
        page.route(
            lambda url: url.startswith("http") and "//127.0.0.1:" not in url, block_external_request
        )
        return page

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        executable = find_program("chromium", "chromium-browser", "google-chrome")
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])
        yield open_page
        browser.close()
    assert external_urls == []
