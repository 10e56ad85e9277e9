"""The decisions of start.py and CMakeLists.txt. .ci/installs runs complete installs."""

import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

import workbench as wb
from tests.support import ROOT, build_mlp
from workbench.core.errors import FormatError
from workbench.exporters import driver

pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses POSIX paths and scripts")
RUNNING_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def load_start(tmp_path):
    """The globals of a copy of start.py. It creates real environments, but installs nothing."""

    def load_start_script(python_version=RUNNING_VERSION):
        (tmp_path / ".python-version").write_text(python_version)
        namespace = runpy.run_path(shutil.copy(ROOT / "start.py", tmp_path))["main"].__globals__
        namespace["run_install_step"] = lambda *command: (
            "venv" in command and subprocess.run([*command, "--without-pip"], check=True)
        )
        return namespace

    return load_start_script


@pytest.mark.parametrize("defect", ["no stamp", "older torch", "deleted interpreter"])
def test_environment_is_rebuilt_only_when_outdated(load_start, defect):
    start = load_start()
    start["create_environment"]()
    (old_package := start["ENVIRONMENT"] / "old-package").touch()
    start["create_environment"]()
    assert old_package.exists()

    stamp = start["ENVIRONMENT"] / "created-for"
    if defect == "older torch":
        stamp.write_text(f"Python {RUNNING_VERSION} and torch==2.13.0")
    else:
        (stamp if defect == "no stamp" else start["PYTHON"]).unlink()
    start["create_environment"]()
    assert not old_package.exists()
    assert subprocess.run([start["PYTHON"], "-c", ""]).returncode == 0


def test_pinned_python_is_preferred_and_newer_one_is_the_fallback(
    load_start, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert load_start("3.1")["find_interpreter"]()[0] == RUNNING_VERSION
    (pinned := tmp_path / "python3.1").write_text("#!/bin/sh\necho 3.1 /a path/python")
    pinned.chmod(0o755)
    assert load_start("3.1")["find_interpreter"]() == ("3.1", "/a path/python")
    with pytest.raises(
        SystemExit, match=f"needs Python 3.99 or later, and this is {RUNNING_VERSION}"
    ):
        load_start("3.99")["find_interpreter"]()


def test_onnx_export_error_names_required_python_version(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "ONNX_PYTHON_VERSION", (3, 1))
    monkeypatch.delitem(sys.modules, "workbench.exporters.onnx", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(FormatError, match=r"onnxruntime, which has no build.*Install Python 3.1,"):
        wb.export(wb.quantize(build_mlp()), torch.randn(2, 32), tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("defect", ["no compiler", "wrong flag", "compile error"])
def test_build_succeeds_without_kernels_only_if_there_is_no_compiler(
    find_program, tmp_path, defect
):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "kernels", source / "kernels")
    for name in "CMakeLists.txt", "README.md", "pyproject.toml":
        shutil.copy(ROOT / name, source)
    for name in "workbench", "extensions", "notebooks":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("node_modules"))
    environment = {name: value for name, value in os.environ.items() if name != "CXX"}
    if defect == "no compiler":
        environment["PATH"] = os.path.dirname(sys.executable)
    elif defect == "wrong flag":
        environment["CXXFLAGS"] = "-fno-such-flag"
    else:
        for path in source.glob("kernels/*/*.cpp"):
            path.write_text("#error planted")
    find_program("c++")
    code = "from scikit_build_core.build import build_wheel; build_wheel('dist')"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=source, env=environment, capture_output=True, text=True
    )
    expected = {
        "no compiler": "No C++ compiler was found",
        "wrong flag": "no-such-flag",
        "compile error": "planted",
    }
    assert expected[defect] in process.stdout + process.stderr
    assert (process.returncode == 0) == (defect == "no compiler")
    assert len(list(source.glob("dist/*.whl"))) == (defect == "no compiler")
