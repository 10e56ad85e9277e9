"""Exception and warning types. Each message names the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class WorkbenchError(ValueError):
    """The base class of errors that the caller can fix."""


class EngineError(WorkbenchError):
    """An unknown or unavailable engine."""


class QConfigError(WorkbenchError):
    """An unknown or invalid qconfig."""


class DataError(WorkbenchError):
    """Calibration or evaluation data that cannot be used."""


class ModelError(WorkbenchError):
    """A model that cannot be loaded or quantized."""


class FormatError(WorkbenchError):
    """A saved model that cannot be read or written."""


class GpuMemoryError(WorkbenchError, torch.OutOfMemoryError):
    """A GPU allocation failure, which handlers of `torch.OutOfMemoryError` also catch."""


class WorkbenchWarning(UserWarning):
    """The result is correct, but slower or larger than the caller may expect."""


def make_gpu_memory_error(error: torch.OutOfMemoryError) -> GpuMemoryError:
    if isinstance(error, GpuMemoryError):
        return GpuMemoryError(*error.args)
    summary = ". ".join(str(error).split(". ")[:2]).rstrip(".")
    return GpuMemoryError(
        f"The GPU ran out of memory ({summary}). No weights were lost. Use a smaller batch or "
        "free other tensors; or call .cpu() on the model, quantize it there and move only the "
        "result."
    )


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise GpuMemoryError for a `torch.OutOfMemoryError`, or for an error caused by one."""
    try:
        yield
    except Exception as error:
        for candidate in (error, error.__cause__):
            if isinstance(candidate, torch.OutOfMemoryError):
                raise make_gpu_memory_error(candidate) from error
        raise
