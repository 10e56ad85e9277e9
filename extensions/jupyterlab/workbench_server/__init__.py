"""Serves the start URL and the side panel state, without importing torch into the server."""

import asyncio
import subprocess
import sys
from typing import Any

from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.utils import url_path_join
from tornado import web


class OpenHandler(JupyterHandler):
    """The URL that `workbench lab` prints. Jupyter appends ?token=, so it can have no query."""

    @web.authenticated
    def get(self) -> None:
        self.redirect(url_path_join(self.base_url, "lab?workbench"))


class StateHandler(APIHandler):
    @web.authenticated
    async def get(self) -> None:
        # -P keeps a directory named workbench in the user's files from being imported.
        command = [sys.executable, "-P", "-m", "workbench", "state"]
        process = await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=120)
        if process.returncode:
            raise web.HTTPError(500, "`workbench state` failed. Run it in a terminal for details.")
        await self.finish(process.stdout)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    prefix = url_path_join(server.base_url, "int8-workbench")
    routes = [(f"{prefix}/open", OpenHandler), (f"{prefix}/state", StateHandler)]
    server.web_app.add_handlers(".*$", routes)
