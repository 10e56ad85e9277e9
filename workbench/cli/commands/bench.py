"""`workbench bench`: times operators or models against the installed peers."""

import argparse
import re
from pathlib import Path

HELP = "time ops, or models, beside the installed peers"
PEERS = ("torch.ao", "onnxruntime", "openvino", "torchao", "bitsandbytes")


def _parse_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 8x128")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", help="hub names or directories; with none, single ops")
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode(
        "--unusual", action="store_true", help="time small models of kinds that are hard for int8"
    )
    add_mode("--generate", action="store_true", help="time the models' prompts and decoding")
    add_mode(
        "--tools", action="store_true", help="time quantize, compare and the rest on the models"
    )
    parser.add_argument(
        "--shapes", nargs="+", type=_parse_shape, help="batch x tokens, or batch x side"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--engine", default="auto", help="auto is the CPU's best; or cuda")
    parser.add_argument("--threads", type=int, choices=range(1, 1025), metavar="N")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each op; a model gets 4x")
    parser.add_argument("--json", type=Path, help="also write the results here")


def run_command(options: argparse.Namespace) -> None:
    from workbench.bench import command

    command.run_benchmark(options)
