"""What `import workbench` and `--help` load. import-linter checks layering: see pyproject.toml."""

import subprocess
import sys

from tests.support import ROOT

# In addition to torch's imports. Each imports in a few milliseconds.
ALLOWED_PACKAGES = {"workbench", "filelock", "safetensors", "wrapt"}
SLOW_TORCH_MODULES = {"torch._dynamo", "torch._inductor", "torch.onnx"}
PROGRAM = """
import contextlib, sys, torch
before = set(sys.modules)
import workbench
from workbench.cli.main import main
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
    main(["--help"])
print(*set(sys.modules) - before)
"""


def test_import_and_help_load_only_allowed_packages():
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert process.stderr.startswith("usage: workbench")
    modules = set(process.stdout.split())
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    assert packages - {"torch"} <= ALLOWED_PACKAGES
    assert not modules & SLOW_TORCH_MODULES
