import pytest
import torch

from workbench.engines.cpu import library


@pytest.fixture(autouse=True)
def require_kernels_and_disable_grad():
    if library.OPS is None:
        pytest.skip(library.LOAD_FAILURE_REASON)
    with torch.no_grad():
        yield
