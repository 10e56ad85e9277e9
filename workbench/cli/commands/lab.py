"""`workbench lab`: opens the widget in JupyterLab."""

import argparse
from pathlib import Path

HELP = "open the workbench in JupyterLab"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, default=Path(), help="the notebook directory")
    parser.add_argument("--port", type=int)
    parser.add_argument("--no-browser", action="store_true")


def run_command(options: argparse.Namespace) -> None:
    from workbench.widgets import servers

    servers.start_lab(options.folder, options.port, not options.no_browser)
