"""`workbench export`: exports a saved int8 model."""

import argparse
from pathlib import Path

HELP = "export a saved model to .onnx, .pte or .pt2, and check it in that runtime"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="an int8 checkpoint, as from `workbench quantize`")
    parser.add_argument("path", type=Path, help="the file to write; its suffix picks the format")
    parser.add_argument(
        "--example",
        type=Path,
        metavar="PATH",
        help="texts, arrays or an image, as for wb.load_data, whose first batch is the example; "
        "default: the bundled samples",
    )
    parser.add_argument("--column", help="the text's column, if the example file is a table")


def run_command(options: argparse.Namespace) -> None:
    from workbench.checkpoints.reader import load
    from workbench.exporters import export
    from workbench.loading.data import load_data
    from workbench.loading.hub import sample_batches

    model = load(options.folder)
    if options.example is None:
        batches = sample_batches(model)
    else:
        batches = load_data(model, options.example, options.column)
    print(export(model, batches[0], options.path))
