"""Write sample inputs, expected outputs and a C++ program that checks an export."""

import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from torch import Tensor

MANIFEST_NAME = "samples.txt"
PROGRAM_FILE_NAMES = "CMakeLists.txt", "main.cpp"  # never replaced: the user may have edited them
MARGIN_DB = 6  # another CPU rounds floats differently, which changes some quantized values
MAX_THRESHOLD_DB = 30  # of the SQNR that the program requires


def has_samples(directory: Path) -> bool:
    """Return whether `directory` contains the manifest of an earlier export."""
    with suppress(OSError), (directory / MANIFEST_NAME).open("rb") as file:
        return re.match(rb"floor \S+\s+input input-0\.bin ", file.read(100)) is not None
    return False


def write_samples(
    directory: Path,
    export_format: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    sqnr_db: float,
) -> None:
    """Write the tensors, the manifest that programs/samples.h parses, and the program."""
    directory.mkdir()
    lines = [f"floor {min(sqnr_db - MARGIN_DB, MAX_THRESHOLD_DB):.1f}"]
    for role, tensors in (("input", inputs), ("expected", outputs)):
        for index, x in enumerate(tensors):
            name, dtype = f"{role}-{index}.bin", str(x.dtype).removeprefix("torch.")
            (directory / name).write_bytes(x.numpy().tobytes())
            lines.append(" ".join([role, name, dtype, *map(str, x.shape)]))
    (directory / MANIFEST_NAME).write_text("\n".join(lines) + "\n")
    for template_name, name in zip(
        (f"{export_format}.cmake", f"{export_format}.cpp", "samples.h"),
        (*PROGRAM_FILE_NAMES, "samples.h"),
        strict=True,
    ):
        (directory / name).write_bytes(
            files(__package__).joinpath("programs", template_name).read_bytes()
        )
