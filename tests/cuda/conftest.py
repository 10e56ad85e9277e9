"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

import sys
from importlib.util import find_spec

import pytest
import torch

from tests.cuda.gpus import FOUR_SM_H100
from tests.support import skip_outside_ci
from workbench.engines.cuda import gpu
from workbench.engines.cuda.engine import create_cuda_engine


@pytest.fixture(scope="session")
def triton_installed():
    if find_spec("triton") is None:
        (skip_outside_ci if sys.platform == "linux" else pytest.skip)("needs Triton")


def _patch_interpreter_bfloat16(patch):
    """Fix bfloat16 in the interpreter, which multiplies its raw bits and truncates casts to it."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    original_dot, original_cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def cast_impl(self, source, target):
        dtypes = source.dtype.scalar, target.scalar
        if dtypes == (tl.float32, tl.bfloat16):
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
            return TensorHandle(bits.numpy(), tl.bfloat16)
        if dtypes == (tl.bfloat16, tl.float32):
            values = torch.tensor(source.data).view(torch.bfloat16).float()
            return TensorHandle(values.numpy(), tl.float32)
        return original_cast(self, source, target)

    def create_dot(self, a, b, *arguments):
        if a.dtype.scalar == tl.bfloat16:
            a, b = (cast_impl(self, operand, tl.float32) for operand in (a, b))
        return original_dot(self, a, b, *arguments)

    patch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    patch.setattr(InterpreterBuilder, "create_dot", create_dot)


@pytest.fixture(scope="module")
def device(triton_installed):
    """The device type on which the cuda engine runs."""
    if torch.cuda.is_available():
        yield "cuda"
        return
    with pytest.MonkeyPatch.context() as patch:
        _patch_interpreter_bfloat16(patch)
        patch.setattr(gpu, "DEVICE_TYPE", "cpu")
        patch.setattr(gpu, "get_unavailable_reason", lambda device: "")
        patch.setattr(gpu, "get_gpu_properties", lambda device: FOUR_SM_H100)
        create_cuda_engine.cache_clear()
        yield "cpu"
    create_cuda_engine.cache_clear()


@pytest.fixture
def requires_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _disable_grad():
    with torch.no_grad():
        yield
