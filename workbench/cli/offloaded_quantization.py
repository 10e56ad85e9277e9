"""Quantizes a float checkpoint to a saved int8 model while the weights stay on disk."""

import hashlib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from workbench.checkpoints import manifest as manifest_io
from workbench.checkpoints.writer import save
from workbench.core.modules import use_default_tensor_modes
from workbench.core.progress import track_progress
from workbench.core.torch_internals import pytree
from workbench.engines.registry import get_best_engine
from workbench.loading.offloaded_model import load_offloaded_model
from workbench.quantization.offload.journal import open_journal
from workbench.quantization.offload.pipeline import JOURNAL_VERSION, quantize_offloaded
from workbench.quantization.qconfig import QConfig, resolve_qconfig

Calibration = list[Any] | Mapping[str, Tensor] | None  # batches, or act_scales
FINGERPRINTED_PACKAGES = "int8-workbench", "torch", "transformers"


def quantize_checkpoint(
    source: str | PathLike[str],
    output_directory: str | PathLike[str],
    qconfig: str | QConfig = "auto",
    load_calibration: Callable[[nn.Module], Calibration] = lambda model: None,
) -> None:
    """Quantize `source` as wb.quantize does and save it, resuming the job's interrupted run."""
    output_directory = Path(output_directory).expanduser()
    config, engine = resolve_qconfig(qconfig), get_best_engine()
    with use_default_tensor_modes():
        model, weight_paths = load_offloaded_model(source)
        calibration = load_calibration(model)
        fingerprint = _compute_fingerprint(
            model, weight_paths, (config.to_json(), engine.name, JOURNAL_VERSION), calibration
        )
        with open_journal(output_directory, fingerprint) as journal:
            save(quantize_offloaded(model, config, calibration, engine, journal), output_directory)


def _compute_fingerprint(
    model: Any, weight_paths: list[Path], settings: Any, calibration: Calibration
) -> str:
    """Hash every input that the result depends on, and files by content, not name or date."""
    leaves, structure = pytree.tree_flatten(calibration)
    job_inputs = (
        [version(package) for package in FINGERPRINTED_PACKAGES],
        {**model.config.to_dict(), "_name_or_path": None},
        [
            manifest_io.compute_file_digest(path)
            for path in track_progress(weight_paths, "Checking the files")
        ],
        settings,
        structure,
        [_describe_tensor(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves],
    )
    return hashlib.sha256(repr(job_inputs).encode()).hexdigest()[:32]


def _describe_tensor(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, hashlib.sha256(manifest_io.to_bytes(tensor)).hexdigest()
