"""Load the widget's model and data under an access policy, with code that reproduces each."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from torch import nn

from workbench.checkpoints.reader import dequantize_model, is_quantized, load
from workbench.core.batches import Batch
from workbench.core.errors import DataError, ModelError
from workbench.loading.data import load_data, read_batches
from workbench.loading.examples import EXAMPLES, HUB_EXAMPLES, example
from workbench.loading.hub import load_model, sample_batches

MAX_UPLOAD_BYTES = 8 * 2**20
MAX_DASHBOARD_MODEL_BYTES = 2 * 2**30


@dataclass(frozen=True)
class AccessPolicy:
    """With a `root_directory`, allow only files inside it, the examples and `hub_models`."""

    root_directory: Path | None = None
    hub_models: Sequence[str] = ()

    def resolve_path(self, user_path: str) -> Path:
        if self.root_directory is None:
            return Path(user_path).expanduser()
        root = self.root_directory.resolve()
        path = (root / user_path.replace("\0", "")).resolve()
        # A symlink inside the directory must not resolve outside root either.
        is_inside_root = path.is_relative_to(root) and all(
            child.resolve().is_relative_to(root)
            for child in (path.rglob("*") if path.is_dir() else ())
        )
        if not is_inside_root:
            raise DataError(
                f"{user_path!r} leads outside this dashboard's folder. Name something inside it."
            )
        return path

    def resolve_model_source(self, name: str) -> str:
        path = self.resolve_path(name)
        if path.is_file():  # such as its config.json
            path = self.resolve_path(str(path.parent))
        if self.root_directory is None or (
            not path.is_dir() and name in self._get_allowed_hub_models()
        ):
            return str(path) if path.is_dir() else name
        if not path.is_dir():
            raise ModelError(
                f"This dashboard has no folder {name!r}, and its hub models are "
                f"{', '.join(self._get_allowed_hub_models())}. Its host can add one with --model."
            )
        weight_files = list(path.glob("*.safetensors"))
        if not weight_files:
            raise ModelError(
                f"{name!r} has no .safetensors file, and the dashboard loads no pickle."
            )
        if sum(file.stat().st_size for file in weight_files) > MAX_DASHBOARD_MODEL_BYTES:
            raise ModelError(f"{name!r} is over the dashboard's limit of 2 GB. Use a notebook.")
        return str(path)

    def _get_allowed_hub_models(self) -> list[str]:
        return [*HUB_EXAMPLES.values(), *self.hub_models]


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: nn.Module
    code: str  # sets `model`, and `batches` if there are any
    batches: list[Batch] | None = None
    quantized_model: nn.Module | None = (
        None  # an int8 checkpoint, of which `model` is the dequantized form
    )


def open_model(name: str, access: AccessPolicy) -> LoadedModel:
    if not name:
        raise ModelError("Name a model: an example, a hub name or a folder.")
    if name in EXAMPLES:
        model, batches = example(name)
        return LoadedModel(name, model, f"model, batches = wb.example({name!r})", batches)
    source = access.resolve_model_source(name)
    allow_pickle = access.root_directory is None
    if is_quantized(source, allow_pickle=allow_pickle):
        quantized_model = load(source, allow_pickle=allow_pickle)
        code = f"model = wb.load_dequantized({source!r})"
        return LoadedModel(
            name, dequantize_model(quantized_model), code, quantized_model=quantized_model
        )
    model = load_model(source, allow_pickle=allow_pickle)
    return LoadedModel(name, model, f"model = wb.load_model({source!r})")


@dataclass(frozen=True)
class DataChoice:
    """Set at most one of `texts`, `path` and `upload`. With none, sample batches are used."""

    texts: tuple[str, ...] | None = None
    path: str | None = None
    upload: tuple[str, bytes] | None = None
    column: str | None = None


def open_data(
    loaded_model: LoadedModel, choice: DataChoice, access: AccessPolicy
) -> tuple[list[Batch], str]:
    """Return the batches, and the Python code that assigns them to `batches`."""
    model, column_argument = (
        loaded_model.model,
        f", column={choice.column!r}" if choice.column else "",
    )
    if choice.texts is not None:
        if not choice.texts:
            raise DataError("There is no text yet. Paste one sample on each line.")
        code = f"batches = wb.sample_batches(model, {list(choice.texts)!r})"
        return sample_batches(model, choice.texts), code
    if choice.upload is not None:
        name, content = choice.upload
        if len(content) > MAX_UPLOAD_BYTES:
            raise DataError(f"{name} is over the upload limit of 8 MB. Give its path instead.")
        code = f"batches = wb.load_data(model, {name!r}{column_argument})  # the uploaded file"
        return read_batches(model, name, BytesIO(content), choice.column), code
    if choice.path is not None:
        if not choice.path:
            raise DataError("Give the path of a data file, or of a folder of images.")
        path = access.resolve_path(choice.path)
        code = f"batches = wb.load_data(model, {str(path)!r}{column_argument})"
        return load_data(model, path, choice.column), code
    if loaded_model.batches is not None:
        return loaded_model.batches, ""
    return sample_batches(model), "batches = wb.sample_batches(model)"
