"""Peak resident memory, measured in a subprocess."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    # glibc retains a varying number of freed blocks of up to 32 MB, which is comparable to the
    # weights of a small test model.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**18)}
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)


def _read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_peak_growth(function):
    """Return the peak RSS increase during `function` in bytes, including memory-mapped pages."""
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_bytes = _read_status_bytes("VmRSS")
    function()
    return _read_status_bytes("VmHWM") - initial_bytes
