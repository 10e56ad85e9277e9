"""`workbench dashboard`: serves the widget with Voila."""

import argparse
from pathlib import Path

HELP = "serve the workbench alone, with Voila"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("workbench-files"),
        help="the only directory open to visitors",
    )
    parser.add_argument(
        "--model", action="append", default=[], help="a hub model that visitors may load"
    )
    parser.add_argument("--port", type=int)
    parser.add_argument("--no-browser", action="store_true")


def run_command(options: argparse.Namespace) -> None:
    from workbench.widgets import servers

    servers.start_dashboard(options.folder, options.port, not options.no_browser, options.model)
