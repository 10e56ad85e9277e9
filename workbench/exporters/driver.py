"""wb.export: stage the files in a temporary directory, verify them, then commit them."""

import logging
import math
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from workbench.core.batches import Batch
from workbench.core.errors import FormatError, ModelError, WorkbenchWarning
from workbench.core.files import commit_files, lock_directory
from workbench.core.metrics import compute_sqnr_db
from workbench.core.modules import unwrap_compiled, use_default_tensor_modes
from workbench.engines.targets import EXPORT_FORMATS
from workbench.exporters import samples
from workbench.exporters.result import Export, Runner
from workbench.graph.cache import TRACING_LOCK
from workbench.quantization.qat import FakeQuantizedLayer
from workbench.quantization.record import get_record

if TYPE_CHECKING:
    from workbench.exporters.capture import Capture

REQUIREMENTS_BY_FORMAT = {"onnx": "onnx onnxruntime onnxscript", "pte": "executorch"}
ONNX_PYTHON_VERSION = 3, 14  # the latest version that onnxruntime is built for
MIN_SQNR_DB = 10  # a lower SQNR is an error
WARNING_SQNR_DB = 20
MAX_SQNR_DROP_DB = 10  # on another shape, relative to the example


def export(model: nn.Module, example_batch: Batch, path: str | PathLike[str]) -> Export:
    """Write a quantized model as .onnx, .pte or .pt2, and verify it in that format's runtime.

    If anything fails, nothing is written, and an earlier export at `path` stays intact.

    Args:
        model: A quantized model, such as the result of `wb.quantize` or `wb.load`.
        example_batch: One batch of real inputs. The file takes its tensors in order, and its other
            arguments become constants. A .pte accepts only these shapes; the other formats accept
            any batch size and length that the model can be traced with.
        path: The output file, whose suffix selects the runtime: .onnx (ONNX Runtime), .pte
            (ExecuTorch) or .pt2 (libtorch). Samples and a C++ program that checks them are written
            beside it: for model.onnx, to the directory model-onnx.

    Returns:
        An `Export` with the SQNR against `model`, the input shapes and the operator counts.
        An SQNR under 20 dB causes a warning.

    Raises:
        WorkbenchError: If a layer cannot be exported, the SQNR is under 10 dB, the runtime is not
            installed, or the destination holds files that no export wrote.
    """
    path = Path(path).expanduser()
    export_format = path.suffix.lower().removeprefix(".")
    samples_directory = path.with_name(f"{path.stem}-{export_format}") if export_format else path
    _check_destination(path, export_format, samples_directory)
    model = unwrap_compiled(model) if isinstance(model, nn.Module) else model
    get_record(model)
    if any(isinstance(module, FakeQuantizedLayer) for module in model.modules()):
        raise ModelError("This model only simulates int8. Export the result of wb.convert.")
    try:
        existing_parent = next(parent for parent in path.absolute().parents if parent.exists())
        with tempfile.TemporaryDirectory(
            prefix=".export-", dir=existing_parent
        ) as staging_directory:
            with TRACING_LOCK, use_default_tensor_modes(), _suppress_converter_warnings():
                result = _stage_export(
                    model,
                    example_batch,
                    export_format,
                    Path(staging_directory),
                    path,
                    samples_directory,
                )
            with lock_directory(samples_directory):
                _commit_export(Path(staging_directory), path, samples_directory)
    except OSError as error:
        raise FormatError(
            f"Could not write {path}: {error.strerror or error}. Any earlier export there is "
            "intact. Free some space, or choose another directory."
        ) from error
    if result.sqnr_db < WARNING_SQNR_DB:
        hint = _get_accuracy_hint(export_format)
        message = f"{path.name} matches the model to only {result.sqnr_db:.1f} dB. {hint}"
        warnings.warn(message, WorkbenchWarning, stacklevel=2)
    return result


def _get_accuracy_hint(export_format: str) -> str:
    return f"Quantize with target={export_format!r}, on calibration data like the example batch."


def _check_destination(path: Path, export_format: str, samples_directory: Path) -> None:
    if export_format not in EXPORT_FORMATS:
        raise FormatError(
            f"{path.name!r} names no export format. End it in .onnx (ONNX Runtime), .pte "
            "(ExecuTorch, for Android) or .pt2 (libtorch)."
        )
    if path.is_dir():
        raise FormatError(f"{path} is a directory. Choose another name.")
    if samples.has_samples(samples_directory):
        return
    if samples_directory.exists() and (
        not samples_directory.is_dir() or any(samples_directory.iterdir())
    ):
        raise FormatError(
            f"The samples go in {samples_directory}, which holds something else. Move that, or "
            "choose another name."
        )
    if path.exists() and path.stat().st_size:
        raise FormatError(
            f"{path} exists, and has no {samples_directory.name} beside it as an earlier export "
            "would. Delete it, or choose another name."
        )


def import_exporter(export_format: str) -> ModuleType:
    """Import the module that writes and loads `export_format`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return import_module(f"{__package__}.{export_format}")
    except ModuleNotFoundError as error:
        requirements = REQUIREMENTS_BY_FORMAT.get(export_format, "")
        if str(error.name).partition(".")[0] not in requirements.split():
            raise
        if export_format == "onnx" and sys.version_info[:2] > ONNX_PYTHON_VERSION:
            version = ".".join(map(str, ONNX_PYTHON_VERSION))
            raise FormatError(
                "Exporting to .onnx needs onnxruntime, which has no build for Python "
                f"{sys.version_info[0]}.{sys.version_info[1]}. Install Python {version}, then run "
                f"start.py again, or run in a {version} environment: pip install {requirements}"
            ) from error
        # Pinning torch makes pip select a compatible runtime instead of replacing torch.
        torch_version = torch.__version__.partition("+")[0]
        raise FormatError(
            f"Exporting to .{export_format} needs {error.name}, of the optional extra "
            f"{export_format!r}. Install it with: pip install {requirements} torch=={torch_version}"
        ) from error


@contextmanager
def _suppress_converter_warnings() -> Iterator[None]:
    """Suppress the converters' warnings about their internals, which a user cannot act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _stage_export(
    model: nn.Module,
    batch: Batch,
    export_format: str,
    staging_directory: Path,
    path: Path,
    samples_directory: Path,
) -> Export:
    # torch.export is slow to import.
    from workbench.exporters.capture import Capture, ShapePolicy

    exporter, mismatch_reason = import_exporter(export_format), ""
    for policy in ShapePolicy:
        capture = Capture(model, batch, policy)
        expected = capture.compute_expected_outputs(capture.example_inputs)
        for file in staging_directory.iterdir():
            file.unlink()
        try:
            with capture.use_tracing_mode():
                written_model = exporter.write_model(capture, staging_directory / path.name)
        except FormatError:
            if policy == ShapePolicy.SIZE_OBLIVIOUS:
                continue
            raise
        example_sqnr_db = _verify_example(
            written_model.run, capture.example_inputs, expected, export_format
        )
        try:
            other_shapes_sqnr_db = _verify_other_shapes(written_model.run, capture, example_sqnr_db)
            break
        except _ShapeMismatchError as error:
            mismatch_reason = str(error)
    if policy in (ShapePolicy.FIXED_LENGTHS, ShapePolicy.FIXED):
        capture.fixed_size_reason = mismatch_reason
    byte_count = sum(file.stat().st_size for file in staging_directory.iterdir())
    staged_samples = staging_directory / samples_directory.name
    samples.write_samples(
        staged_samples, export_format, capture.example_inputs, expected, example_sqnr_db
    )
    for library in written_model.libraries:
        shutil.copy(library, staged_samples)
    reason = capture.fixed_size_reason
    fixed_size_notes = [f"Some of its sizes are fixed, since: {reason}"] if reason else []
    return Export(
        path=path,
        samples=samples_directory,
        runtime=written_model.runtime,
        bytes=byte_count,
        sqnr_db=min(example_sqnr_db, other_shapes_sqnr_db),
        inputs=MappingProxyType(capture.shapes),
        outputs=capture.output_names,
        int8_ops=MappingProxyType(dict(written_model.int8_ops.most_common())),
        other_ops=MappingProxyType(dict(written_model.other_ops.most_common())),
        differences=(*written_model.differences, *fixed_size_notes),
    )


class _ShapeMismatchError(Exception):
    """The file matches the model on the example, but not on another shape that it accepts."""


def _verify_other_shapes(runner: Runner, capture: Capture, example_sqnr_db: float) -> float:
    """Return the lower SQNR of a shorter and a longer input, and verify the excluded sizes."""
    dynamic_sizes = capture.get_dynamic_sizes()
    batch_sizes = {
        name: size + 1 + (size == 1) for name, size in dynamic_sizes.items() if "batch" in name
    }
    lengths = {name: size for name, size in dynamic_sizes.items() if name not in batch_sizes}
    shorter_sizes = batch_sizes | {name: size - size // 4 for name, size in lengths.items()}
    longer_sizes = {name: size + 1 + size // 4 for name, size in lengths.items()}
    unit_batch_sizes = dict.fromkeys(batch_sizes, 1)
    excluded_sizes = [*((name, 1) for name in lengths), *capture.get_excluded_sizes()]
    min_sqnr_db = max(
        MIN_SQNR_DB, min(example_sqnr_db - MAX_SQNR_DROP_DB, samples.MAX_THRESHOLD_DB)
    )

    def verify_sizes(sizes: dict[str, int], allow_rejection: bool = False) -> float:
        inputs = capture.resize_example(sizes)
        try:
            expected = capture.compute_expected_outputs(inputs) if sizes else ()
        except Exception:  # the model itself rejects that shape
            expected = ()
        if not expected:
            return math.inf
        is_degenerate, shapes = set(sizes.values()) == {1}, _describe_inputs(inputs)
        try:
            sqnr_db = _compute_worst_sqnr_db(expected, runner([x.clone() for x in inputs]))
        except Exception as error:
            if allow_rejection or is_degenerate:  # the tracer always excludes 1
                return math.inf
            raise _ShapeMismatchError(f"the graph does not run on {shapes}") from error
        if sqnr_db < (MIN_SQNR_DB if is_degenerate else min_sqnr_db):
            raise _ShapeMismatchError(f"the graph gives {sqnr_db:.1f} dB on {shapes}")
        return sqnr_db

    verify_sizes(unit_batch_sizes)
    for name, size in excluded_sizes:
        # Vary equal lengths (input_ids and its mask) together. The file may reject unequal ones.
        tied_lengths = {other: size for other in lengths if lengths[other] == lengths.get(name)}
        verify_sizes(unit_batch_sizes | tied_lengths | {name: size})
        if len(tied_lengths) > 1:
            verify_sizes(unit_batch_sizes | {name: size}, allow_rejection=True)
    return min(verify_sizes(shorter_sizes), verify_sizes(longer_sizes))


def _describe_inputs(inputs: Sequence[Tensor]) -> str:
    return f"inputs of {', '.join(str(list(x.shape)) for x in inputs)}"


def _compute_worst_sqnr_db(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    """Use only float outputs, if any: an integer such as a class index flips on a tiny error."""
    pairs = list(zip(expected, actual, strict=True))
    compared_pairs = [pair for pair in pairs if pair[0].is_floating_point()] or pairs
    return min(compute_sqnr_db(*pair) for pair in compared_pairs)


def _verify_example(
    runner: Runner, inputs: Sequence[Tensor], expected: Sequence[Tensor], export_format: str
) -> float:
    shapes = _describe_inputs(inputs)
    try:
        actual = runner([x.clone() for x in inputs])
    except Exception as error:
        raise FormatError(
            f"The .{export_format} did not run on {shapes}: {error} Nothing was written. "
            "Try another format."
        ) from error
    if (sqnr_db := _compute_worst_sqnr_db(expected, actual)) < MIN_SQNR_DB:
        raise FormatError(
            f"On {shapes} the .{export_format} matches the model to only {sqnr_db:.1f} dB, so "
            f"nothing was written. {_get_accuracy_hint(export_format)}"
        )
    return sqnr_db


def _commit_export(staging_directory: Path, path: Path, samples_directory: Path) -> None:
    """Move the staged files to their destinations by renaming, the model file last."""
    samples_directory.mkdir(parents=True, exist_ok=True)
    sample_files = [
        file
        for file in (staging_directory / samples_directory.name).iterdir()
        if not (
            file.name in samples.PROGRAM_FILE_NAMES and (samples_directory / file.name).exists()
        )
    ]
    model_files = sorted(
        filter(Path.is_file, staging_directory.iterdir()), key=lambda file: file.name == path.name
    )
    commit_samples = partial(
        commit_files, sample_files, samples_directory, samples_directory / samples.MANIFEST_NAME
    )
    commit_files(model_files, path.parent, path, before_commit=commit_samples)
