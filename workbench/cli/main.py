"""The entry point of the `workbench` command, which dispatches to a subcommand."""

import argparse
import pkgutil
from importlib import import_module

from workbench.cli import commands
from workbench.core.errors import WorkbenchError


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="workbench", description="The int8 workbench.")
    subparsers = parser.add_subparsers(required=True, metavar="command")
    for module_info in pkgutil.iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{module_info.name}")
        subparser = subparsers.add_parser(module_info.name, help=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run_command=command.run_command)
    options = parser.parse_args(arguments)
    try:
        options.run_command(options)
    except (WorkbenchError, OSError) as error:
        parser.exit(1, f"workbench: {error}\n")
