"""Sets up .venv, then opens the workbench or runs the tests. It needs only Python 3.14 or later.

python start.py [options of `workbench lab`]
python start.py test [options of pytest]
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
# The build's requirements go into .venv itself. An isolated build would unpack torch a second time.
BUILD_REQUIREMENTS = "torch==2.16.0", "scikit-build-core>=1.2", "cmake>=4.5", "ninja>=1.13"
PRINT_INTERPRETER = "import sys; print('%d.%d' % sys.version_info[:2], sys._base_executable)"


def read_output(*command: str) -> str:
    """Return the standard output of `command`, or "" if its program does not exist."""
    try:
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout.strip()
    except OSError:
        return ""


def find_interpreter() -> tuple[str, str]:
    """Return the version and path of the .python-version Python, or of this one if it is newer."""
    commands = [PYTHON], [sys.executable], [f"python{PYTHON_VERSION}"], ["py", f"-{PYTHON_VERSION}"]
    for command in commands:
        version, _, path = read_output(*map(str, command), "-c", PRINT_INTERPRETER).partition(" ")
        if version == PYTHON_VERSION:
            return version, path
    version, _, path = read_output(sys.executable, "-c", PRINT_INTERPRETER).partition(" ")
    if sys.version_info < tuple(map(int, PYTHON_VERSION.split("."))):
        sys.exit(f"The workbench needs Python {PYTHON_VERSION} or later, and this is {version}.")
    return version, path


def run_install_step(*command: str) -> None:
    if subprocess.call(command, cwd=ROOT):
        sys.exit("The install failed: see the message above.")


def has_stamp(name: str, expected: str) -> bool:
    return (ENVIRONMENT / name).exists() and (ENVIRONMENT / name).read_text() == expected


def create_environment() -> None:
    """Replace .venv with an empty one, unless it has the required Python and torch versions."""
    version, interpreter = find_interpreter()
    stamp = f"Python {version} and {BUILD_REQUIREMENTS[0]}"
    if PYTHON.exists() and has_stamp("created-for", stamp):
        return
    print(f"{'Rebuilding' if ENVIRONMENT.exists() else 'Creating'} .venv for {stamp}.", flush=True)
    run_install_step(interpreter, "-m", "venv", "--clear", str(ENVIRONMENT))
    run_install_step(str(PYTHON), "-m", "pip", "install", "--quiet", "uv>=0.14")
    (ENVIRONMENT / "created-for").write_text(stamp)


def hash_build_inputs() -> str:
    """Hash the files that an install compiles or copies. Python files are imported in place."""
    kernel_files = (ROOT / "kernels").rglob("*")
    patterns = "jupyterlab/prebuilt/**/*", "jupyterlab/enable.json", "voila/template/*"
    extension_files = [path for pattern in patterns for path in (ROOT / "extensions").glob(pattern)]
    paths = sorted(
        [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *kernel_files, *extension_files]
    )
    return hashlib.sha256(b"".join(p.read_bytes() for p in paths if p.is_file())).hexdigest()


def install_project(extra: str) -> None:
    create_environment()
    stamp_name, digest = f"installed-{extra}", hash_build_inputs()
    # Reinstall while the kernels are missing, since a compiler may have been installed meanwhile.
    patterns = "lib/*/site-packages/workbench/lib/*kernels.*", "Lib/*/workbench/lib/*kernels.*"
    is_compiled = any(path for pattern in patterns for path in ENVIRONMENT.glob(pattern))
    if is_compiled and has_stamp(stamp_name, digest):
        return
    for stamp in ENVIRONMENT.glob("installed-*"):
        if stamp.read_text() != digest:
            stamp.unlink()
    # uv does not read pip's settings, in which a user may have named a mirror.
    configured_index = read_output(str(PYTHON), "-m", "pip", "config", "get", "global.index-url")
    if index_url := os.environ.get("PIP_INDEX_URL", configured_index):
        os.environ.setdefault("UV_DEFAULT_INDEX", index_url)
    options = f"--python={PYTHON}", "--system-certs", "--compile-bytecode"
    install_command = str(PYTHON), "-m", "uv", "pip", "install", *options
    print("Step 1 of 2: installing torch, which takes up to 6 GB.", flush=True)
    run_install_step(*install_command, *BUILD_REQUIREMENTS)
    print("Step 2 of 2: installing the other libraries and compiling the kernels.", flush=True)
    build_directory = ENVIRONMENT / "build"
    if not is_compiled:
        shutil.rmtree(build_directory, ignore_errors=True)  # CMake caches its compiler checks
    run_install_step(
        *install_command,
        "--no-build-isolation-package=int8-workbench",
        "--reinstall-package=int8-workbench",
        f"--config-settings-package=int8-workbench:build-dir={build_directory}",
        f"--editable=.[{extra}]",
    )
    (ENVIRONMENT / stamp_name).write_text(digest)


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["test"]:
        install_project("test")
        command = ["pytest", "-n=auto", "--maxprocesses=4", "--dist=worksteal", *arguments[1:]]
    else:
        install_project("onnx")
        command = ["workbench", "lab", "--folder", "notebooks", *arguments]
    os.environ["PATH"] = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    return subprocess.call([PYTHON, "-m", *command], cwd=ROOT)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
