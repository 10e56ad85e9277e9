"""`workbench engines`: lists the engines and their availability."""

import argparse

from workbench.engines.registry import engines, get_best_engine

HELP = "list the engines, and why any cannot run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: this subcommand has no options."""


def run_command(options: argparse.Namespace) -> None:
    for engine in engines():
        status = "auto" if engine == get_best_engine() else "yes" if engine.available else "no"
        print(f"{engine.name:12} {status:5} {engine.reason}")
