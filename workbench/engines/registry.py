"""The list of engines, and the choice of one for a model."""

import copyreg
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from workbench.core.errors import EngineError, WorkbenchWarning, make_gpu_memory_error
from workbench.engines import reference
from workbench.engines.cpu import library
from workbench.engines.cpu.engine import create_cpu_engine
from workbench.engines.cuda import gpu
from workbench.engines.cuda.engine import CudaEngine, create_cuda_engine
from workbench.engines.cuda.ops import OPS as CUDA_OPS
from workbench.engines.interface import Engine
from workbench.engines.torch_ao.backend import TORCH_AO_ENGINE_NAMES
from workbench.engines.torch_ao.engine import create_torch_ao_engine

REFERENCE_DESCRIPTION = "the slow reference implementation in torch, which defines correct results"
_HOST_ENGINE_FACTORIES: dict[str, Callable[[str], Engine]] = {
    **dict.fromkeys(library.INSTRUCTIONS_BY_ENGINE, create_cpu_engine),
    "reference": lambda name: Engine(name, True, REFERENCE_DESCRIPTION, reference.OPS),
    **dict.fromkeys(TORCH_AO_ENGINE_NAMES, create_torch_ao_engine),
}
ENGINE_NAMES = (*library.INSTRUCTIONS_BY_ENGINE, "cuda", "reference", *TORCH_AO_ENGINE_NAMES)


@cache
def _get_host_engine(name: str) -> Engine:
    return _HOST_ENGINE_FACTORIES[name](name)


def _get_engine(name: str, device: torch.device | None = None) -> Engine:
    if name in _HOST_ENGINE_FACTORIES:
        return _get_host_engine(name)
    gpu_device = device if device is not None and device.type == gpu.DEVICE_TYPE else None
    try:
        return create_cuda_engine(gpu_device or torch.device(gpu.DEVICE_TYPE))
    except torch.OutOfMemoryError as error:
        if gpu_device:
            raise make_gpu_memory_error(error) from error
        return CudaEngine(name, False, "the GPU has no memory free", CUDA_OPS)


def engines() -> tuple[Engine, ...]:
    """List every engine, whether or not it can run on this machine.

    Returns:
        For each engine: its `name`, which `engine=` takes; whether it is `available`; the `reason`
        if it is not; and whether it is `compiled`, meaning that it runs the C++ CPU kernels.
    """
    return tuple(map(_get_engine, ENGINE_NAMES))


def get_best_engine() -> Engine:
    """Return the fastest engine for this CPU."""
    fastest_first = map(_get_engine, reversed(library.INSTRUCTIONS_BY_ENGINE))
    return next((engine for engine in fastest_first if engine.available), _get_engine("reference"))


def _choose_default_engine(device: torch.device | None) -> Engine:
    if device is None or device.type == "cpu":
        engine = get_best_engine()
        reason = "" if engine.compiled else _get_engine("portable").reason
    elif device.type == gpu.DEVICE_TYPE:
        engine = _get_engine("cuda", device)
        reason = "" if engine.available else engine.reason
    else:
        reason = f"there are no kernels for {device}"
    if not reason:
        return engine
    message = f"Running on the slow reference engine: {reason}."
    warnings.warn(message, WorkbenchWarning, stacklevel=4)
    return _get_engine("reference")


def normalize_engine_name(name: object) -> str:
    return str(name).strip().lower().replace("_", "-")


def choose_engine(
    name: str, device: torch.device | None = None, allow_saturation: bool = False
) -> Engine:
    """Return the engine `name` for a model on `device`, or raise an error that lists the others."""
    name = normalize_engine_name(name)
    if name == "auto":
        return _choose_default_engine(device)
    problem = f"Unknown engine {name!r}"
    if name in ENGINE_NAMES:
        engine = _get_engine(name, device)
        if engine.available:
            _require_device(engine, device)
            return replace(engine, allows_saturation=True) if allow_saturation else engine
        problem = f"The {name} engine is unavailable: {engine.reason}"
    available_names = ", ".join(
        other.name for other in engines() if other.available and other.name != name
    )
    raise EngineError(f"{problem}. Use engine='auto', or one that runs here: {available_names}.")


def _require_device(engine: Engine, device: torch.device | None) -> None:
    if device is not None and not engine.can_run_on(device):
        hardware, method = (
            ("an NVIDIA GPU", gpu.DEVICE_TYPE) if engine.is_gpu else ("the CPU", "cpu")
        )
        raise EngineError(
            f"The {engine.name} engine runs on {hardware}, but the model is on {device}. "
            f"Call model.{method}() first, or pass engine='auto'."
        )


def choose_engine_after_move(
    engine: Engine, last_cpu_engine: Engine | None, device: torch.device
) -> Engine:
    """Return the engine for a layer that `engine` ran until it moved to `device`."""
    if device.type == "cpu":
        return last_cpu_engine or _choose_default_engine(device)
    # The reference stays if it was requested, and not if it only replaced missing CPU kernels.
    is_reference = engine == last_cpu_engine and engine.name == "reference"
    return engine if is_reference and get_best_engine().compiled else _choose_default_engine(device)


def count_dynamic_fallbacks() -> int:
    """Count the samples that this thread has quantized with dynamic scales, not static ones."""
    return library.count_dynamic_fallbacks() + reference.fallback_counter.count


def _restore_engine(name: str, allow_saturation: bool) -> Engine:
    return choose_engine(name if _get_engine(name).available else "auto", None, allow_saturation)


def _reduce_engine(engine: Engine) -> tuple[Any, ...]:
    """Pickle only the name and flag. Loading falls back to `auto` if the engine is unavailable."""
    return _restore_engine, (engine.name, engine.allows_saturation)


_ENGINE_TYPES: list[type[Engine]] = [Engine, *Engine.__subclasses__()]
for engine_type in _ENGINE_TYPES:
    copyreg.pickle(engine_type, _reduce_engine)
