"""`workbench quantize`: quantize a checkpoint whose weights stay on disk."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from workbench.core.errors import DataError

HELP = "quantize a checkpoint a block at a time, resuming an interrupted run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name, or a directory from save_pretrained")
    parser.add_argument("folder", type=Path, help="where to save the result, for wb.load")
    parser.add_argument("--qconfig", default="auto", help="a preset, or a .json file from to_json")
    parser.add_argument("--target", help="the engine or format to round for; default: this CPU's")
    calibration_group = parser.add_mutually_exclusive_group()
    calibration_group.add_argument(
        "--calibration",
        type=Path,
        metavar="PATH",
        help="texts, arrays or images, as for wb.load_data, or SmoothQuant's act_scales (.pt)",
    )
    calibration_group.add_argument(
        "--samples", action="store_true", help="calibrate on the bundled samples"
    )
    parser.add_argument("--column", help="the text's column, if the calibration file is a table")


def _load_calibration(options: argparse.Namespace, model: Any) -> Any:
    from workbench.loading.data import load_data
    from workbench.loading.hub import sample_batches
    from workbench.quantization import act_scales

    if options.calibration is None:
        return sample_batches(model) if options.samples else None
    if options.calibration.suffix.lower() in act_scales.SUFFIXES:
        return act_scales.read_act_scales(options.calibration)
    return load_data(model, options.calibration, options.column)


def run_command(options: argparse.Namespace) -> None:
    from workbench.checkpoints.manifest import get_weights_path, read_manifest
    from workbench.checkpoints.schema import load_manifest
    from workbench.cli.offloaded_quantization import quantize_checkpoint
    from workbench.quantization.qconfig import QConfig, resolve_qconfig

    if options.column and not options.calibration:
        raise DataError("--column picks the text of a table. Give the table with --calibration.")
    if options.qconfig.lower().endswith(".json"):
        config = QConfig.from_json(Path(options.qconfig).read_text("utf-8", errors="replace"))
    else:
        config = resolve_qconfig(options.qconfig)
    config = config.replace(target=options.target or config.target)
    try:
        quantize_checkpoint(
            options.model, options.folder, config, partial(_load_calibration, options)
        )
    except KeyboardInterrupt:
        raise SystemExit("workbench: stopped. Run the same command again to resume.") from None

    output_directory = options.folder.expanduser()
    manifest_json = read_manifest(output_directory)
    manifest = load_manifest(manifest_json)
    layers = manifest.record.layers
    byte_count = get_weights_path(output_directory, manifest_json).stat().st_size
    print(f"{len(manifest.int8_layers)} of {len(layers)} layers are quantized.")
    for layer in layers:
        if layer.name not in manifest.int8_layers:
            print(f"  {layer.name} stays in float: {layer.note}")
    print(f"Saved {byte_count / 1e6:.1f} MB in {output_directory}, which wb.load opens.")
