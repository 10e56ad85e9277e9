"""The pytest plugin of .ci/sanitize, which loads its build in place of the installed one."""

import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

SANITIZED_DIRECTORY = Path(os.environ["WORKBENCH_SANITIZED"])

sys.path.insert(1, str(SANITIZED_DIRECTORY))
del os.environ["LD_PRELOAD"]  # compilers and other subprocesses run without the sanitizer


def pytest_configure():
    if not any(
        Path(path).is_relative_to(SANITIZED_DIRECTORY) for path in torch.ops.loaded_libraries
    ):
        raise pytest.UsageError(f"The kernels in {SANITIZED_DIRECTORY} were not loaded.")
    example_count = int(os.environ.get("EXAMPLES", settings.default.max_examples))
    settings.register_profile("sanitized", settings.default, max_examples=example_count)
    settings.load_profile("sanitized")
