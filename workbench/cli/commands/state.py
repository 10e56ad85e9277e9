"""`workbench state`: prints the JSON that JupyterLab's side panel displays."""

import argparse
import json

from workbench.engines.registry import engines

HELP = "print the engines and saved runs as JSON"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: this subcommand has no options."""


def run_command(options: argparse.Namespace) -> None:
    from workbench.search.runs import runs

    engine_states = [
        {"name": engine.name, "available": engine.available, "reason": engine.reason}
        for engine in engines()
    ]
    run_states = [
        {
            "model": saved_run.model,
            "qconfig": saved_run.qconfig,
            "summary": (
                f"{saved_run.speedup:.2f}x, {saved_run.sqnr_db:.1f} dB, {saved_run.time[:10]}"
            ),
            "code": saved_run.code,
        }
        for saved_run in runs().runs
    ]
    print(json.dumps({"engines": engine_states, "runs": run_states}))
