"""wb.load_data: batches from a file of texts or arrays, or from images."""

import io
import math
import random
import zipfile
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor, nn

from workbench.core.batches import Batch
from workbench.core.error_formatting import summarize_error
from workbench.core.errors import DataError
from workbench.loading.hub import create_image_batches, sample_batches
from workbench.loading.tables import MAX_SAMPLE_COUNT, read_texts, sample_randomly

TEXT_SUFFIXES, ARRAY_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl"), (".npy", ".npz")
IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".bmp", ".webp"
FILE_SUFFIXES = (*TEXT_SUFFIXES, *ARRAY_SUFFIXES, *IMAGE_SUFFIXES)
MAX_FILE_BYTES = 2**30  # of a file, or of the arrays in it
MAX_ASPECT_RATIO = 200
ROWS_PER_BATCH = 8


def _sample_rows(array: np.ndarray) -> Tensor:
    """Sample at most MAX_SAMPLE_COUNT rows. Arrays of equal length get the same indices."""
    sample_count = min(len(array), MAX_SAMPLE_COUNT)
    rows = array[sorted(random.Random(0).sample(range(len(array)), sample_count))]
    return torch.from_numpy(
        rows.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64))
    )


def _read_array(file: IO[bytes], byte_count: int) -> np.ndarray:
    """Validate the header first: numpy allocates the declared shape before it reads any data."""
    is_version_1 = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
        file
    )
    if dtype.kind not in "fiub" or not shape:
        raise ValueError("it holds something other than numeric arrays")
    if min(shape) <= 0:
        raise ValueError(f"it holds an empty array, of shape {shape}")
    if math.prod(shape) * dtype.itemsize > byte_count:
        raise ValueError(f"it is too short for an array of shape {shape}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_arrays(file: IO[bytes]) -> dict[str, np.ndarray]:
    is_zip, byte_count = file.read(2) == b"PK", file.seek(0, io.SEEK_END)
    file.seek(0)
    if not is_zip:
        return {"arr_0": _read_array(file, byte_count)}
    with zipfile.ZipFile(file) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
            raise ValueError("it unpacks to more than 1 GB")
        return {
            entry.filename.removesuffix(".npy"): _read_array(archive.open(entry), entry.file_size)
            for entry in archive.infolist()
        }


def _read_array_batches(name: str, file: IO[bytes]) -> list[Batch]:
    """Return keyword arguments for an .npz with named arrays, otherwise positional ones."""
    try:
        arrays = _read_arrays(file)
        if len({len(array) for array in arrays.values()}) != 1:
            raise ValueError("its arrays differ in length")
    except Exception as error:  # zipfile, zlib and the header parser raise unrelated types
        raise DataError(
            f"Cannot read {name}: {summarize_error(error)}. Save numeric arrays with "
            "numpy.save or numpy.savez, with one sample along the first axis."
        ) from error
    batches = zip(
        *(_sample_rows(array).split(ROWS_PER_BATCH) for array in arrays.values()), strict=True
    )
    if all(key.startswith("arr_") for key in arrays):
        return list(batches)
    return [dict(zip(arrays, batch, strict=True)) for batch in batches]


def _convert_to_rgb(image: Any) -> Any:
    """Convert to RGB. Pillow's `convert` alone clips high bit depths at 255 and ignores alpha."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        max_value = 1 if image.mode == "F" else 65535
        image = Image.fromarray((values * (255 / max_value)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        for color in "white", "black":  # black if the result on white is entirely white
            image = Image.alpha_composite(Image.new("RGBA", foreground.size, color), foreground)
            if image.convert("L").getextrema()[0] < 255:
                break
    return image.convert("RGB")


def _read_image_batches(model: nn.Module, files: Iterable[tuple[str, Any]]) -> list[Batch]:
    from PIL import Image, ImageOps

    def open_image(name: str, file: Any) -> Any:
        try:
            image = Image.open(file)
            # A processor scales the shorter side up, and the longer one with it.
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")
            return _convert_to_rgb(ImageOps.exif_transpose(image))
        except Exception as error:  # Pillow's decoders raise unrelated types
            cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else ""
            raise DataError(
                f"Cannot read the image {name} ({cause or summarize_error(error)}). Remove it, "
                "or save it as PNG or JPEG."
            ) from error

    return create_image_batches(model, (open_image(name, file) for name, file in files))


def read_batches(
    model: nn.Module, name: str, file: IO[bytes], column: str | None = None
) -> list[Batch]:
    """Read batches from `file`, whose type is given by the suffix of `name`."""
    suffix = Path(name).suffix.lower()
    if suffix in TEXT_SUFFIXES:
        return sample_batches(model, read_texts(name, file, column))
    if suffix in ARRAY_SUFFIXES:
        return _read_array_batches(name, file)
    if suffix in IMAGE_SUFFIXES:
        return _read_image_batches(model, [(name, file)])
    raise DataError(f"{name} has an unsupported file type. Use one of {', '.join(FILE_SUFFIXES)}.")


def load_data(
    model: nn.Module, path: str | PathLike[str], column: str | None = None
) -> list[Batch]:
    """Read batches for a model from a data file or a directory of images.

    Args:
        model: The model that will take the batches. Texts use its tokenizer, and images its
            image processor.
        path: A file of texts (.txt, .csv, .tsv, .jsonl), a file of arrays with samples along the
            first axis (.npy, .npz), an image, or a directory of images. A file may be up to 1 GB.
        column: The column or JSON key that contains the text. By default it is detected.

    Returns:
        A list of batches, from a reproducible random sample of at most 512 items.
    """
    path = Path(path).expanduser()
    try:
        if path.is_dir():
            image_paths = (
                image_path
                for image_path in path.rglob("*")
                if image_path.suffix.lower() in IMAGE_SUFFIXES
            )
            files = sample_randomly(
                sorted(
                    image_path for image_path in image_paths if not image_path.name.startswith(".")
                )
            )
            if not files:
                suffixes = ", ".join(IMAGE_SUFFIXES)
                raise DataError(f"{path.name} holds no images. Use {suffixes} files.")
            return _read_image_batches(
                model, ((image_path.name, image_path) for image_path in files)
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path.name} is over 1 GB. A few hundred samples are enough.")
        with path.open("rb") as file:
            return read_batches(model, path.name, file, column)
    except OSError as error:
        raise DataError(f"Cannot read {path.name}: {error.strerror}. Check the path.") from error
