"""GPU properties, and the engine's hardware and software requirements."""

from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

DEVICE_TYPE = "cuda"  # of the tensors that the kernels take
AMPERE, HOPPER = (8, 0), (9, 0)


class GpuProperties(NamedTuple):
    name: str
    capability: tuple[int, int]
    sm_count: int
    shared_memory_bytes: int  # the limit for one thread block


@cache
def get_gpu_properties(device: torch.device) -> GpuProperties:
    properties: Any = torch.cuda.get_device_properties(device)
    capability, shared_memory_bytes = (
        (properties.major, properties.minor),
        properties.shared_memory_per_block_optin,
    )
    return GpuProperties(
        properties.name, capability, properties.multi_processor_count, shared_memory_bytes
    )


def get_unavailable_reason(device: torch.device) -> str:
    """Return why the engine cannot run on `device`, or an empty string."""
    if torch.version.cuda is None:
        return "this build of torch has no CUDA. Install a CUDA build to use an NVIDIA GPU"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU. Check the driver with nvidia-smi"
    if (properties := get_gpu_properties(device)).capability < AMPERE:
        capability = ".".join(map(str, properties.capability))
        return (
            f"the {properties.name} has compute capability {capability}, and "
            "the kernels need 8.0 (Ampere) or later. Run the quantized model on the CPU"
        )
    if find_spec("triton") is None:
        return "Triton is not installed. Install the release that this torch requires"
    return ""
