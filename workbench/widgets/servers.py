"""Starts JupyterLab or the Voila dashboard, always on loopback and with a token."""

import html
import json
import os
import secrets
import shutil
import tempfile
import threading
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
SETTINGS_VARIABLE = "WORKBENCH_DASHBOARD"  # passes the access policy to the dashboard's kernels


def get_bundled_path(*parts: str) -> Path:
    """Locate a file that is beside the package in a checkout, and inside it in a wheel."""
    package = Path(__file__).parent.parent
    checkout_marker = package.parent / "CMakeLists.txt"
    return (package.parent if checkout_marker.exists() else package).joinpath(*parts)


def _require_token_and_loopback(server_type: Any, provider_type: Any) -> Any:
    """Return a subclass of `server_type` whose token and IP address no config file can change."""
    from traitlets import validate

    user_token = os.environ.get("JUPYTER_TOKEN")
    token = user_token or secrets.token_hex(24)

    class TokenProvider(provider_type):
        # Jupyter prints only a token that it has generated.
        token_generated = property(lambda _: not user_token, lambda _, __: None)

        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            self.token = token

        @validate("token")
        def _validate_token(self, _: Any) -> str:
            return token

    fixed_values = {"ip": LOOPBACK, "identity_provider_class": TokenProvider}

    class Server(server_type):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            for name, value in fixed_values.items():
                setattr(self, name, value)

        # This must override ServerApp._validate_ip, which would otherwise take precedence.
        @validate(*fixed_values)
        def _validate_ip(self, proposal: Any) -> Any:
            return fixed_values[proposal["trait"].name]

    return Server


def _format_server_arguments(port: int | None, should_open_browser: bool) -> list[str]:
    return [
        *([f"--port={port}"] if port else []),
        *([] if should_open_browser else ["--no-browser"]),
    ]


def _open_in_browser(url: str, redirect_path: Path) -> None:
    """Open `url` through a private file, since other users can read a token in a command line."""
    redirect_path.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">')
    # A browser that runs in the terminal would block the server.
    threading.Thread(target=webbrowser.open, args=[redirect_path.as_uri()], daemon=True).start()


def start_lab(directory: Path, port: int | None, should_open_browser: bool) -> None:
    from jupyter_server.auth import PasswordIdentityProvider
    from jupyter_server.serverapp import ServerApp
    from jupyterlab.labapp import LabApp

    notebooks = get_bundled_path("notebooks")
    for source in (notebooks / "quickstart.ipynb", *notebooks.glob("workshop/*.ipynb")):
        target = directory / source.relative_to(notebooks)
        if not target.exists():  # preserve the user's edits
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    arguments = [
        f"--config={get_bundled_path('extensions', 'jupyterlab', 'server.json')}",
        f"--LabApp.app_settings_dir={get_bundled_path('extensions', 'jupyterlab', 'settings')}",
        f"--ServerApp.root_dir={directory.resolve()}",
        "--LabApp.default_url=/int8-workbench/open",  # a route of the server extension
        *_format_server_arguments(port, should_open_browser),
        *(["--ServerApp.port_retries=0"] if port else []),
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        arguments.append("--allow-root")  # as in most containers
    LabApp.serverapp_class = _require_token_and_loopback(ServerApp, PasswordIdentityProvider)
    LabApp.launch_instance(arguments)


def start_dashboard(
    directory: Path, port: int | None, should_open_browser: bool, models: Sequence[str]
) -> None:
    from jupyter_server.auth import PasswordIdentityProvider
    from tornado.httputil import url_concat
    from traitlets.config import JSONFileConfigLoader
    from voila.app import Voila

    class Dashboard(_require_token_and_loopback(Voila, PasswordIdentityProvider)):  # type: ignore[misc]
        def launch_browser(self) -> None:
            """Open the URL with its token, which Voila's implementation omits."""
            url = url_concat(self.connection_url, {"token": self.identity_provider.token})
            _open_in_browser(url, Path(private_directory, "open.html"))

    directory.mkdir(parents=True, exist_ok=True)
    arguments = _format_server_arguments(port, should_open_browser)
    config = JSONFileConfigLoader(
        str(get_bundled_path("extensions", "voila", "voila.json"))
    ).load_config()
    os.environ.pop("JUPYTER_TOKEN", None)  # so that no visitor's kernel has it
    # Voila serves the notebook's directory, so use an empty one instead of `directory`.
    with tempfile.TemporaryDirectory() as private_directory:
        os.environ[SETTINGS_VARIABLE] = json.dumps(
            {"directory": str(directory.resolve()), "models": list(models)}
        )
        os.environ.setdefault("WORKBENCH_LOCK", str(Path(private_directory, "lock")))
        (served_directory := Path(private_directory, "served")).mkdir()
        notebook = shutil.copy(get_bundled_path("notebooks", "dashboard.ipynb"), served_directory)
        Dashboard.launch_instance([str(notebook), *arguments], config=config)
