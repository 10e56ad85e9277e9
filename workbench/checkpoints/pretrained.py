"""Makes transformers' save_pretrained and from_pretrained use the native format for int8 models.

The quantizer registry of transformers is unsuitable. It needs a model.safetensors, which a process
that has not imported this package would load as floats, with only a warning.
"""

import copy
import inspect
from functools import wraps
from pathlib import Path
from typing import Any

import wrapt

from workbench.checkpoints.manifest import FORMAT, MANIFEST_NAME
from workbench.checkpoints.reader import load
from workbench.checkpoints.source import PICKLE_NAME, SAFETENSORS_NAME, Checkpoint
from workbench.checkpoints.writer import save
from workbench.core.errors import FormatError
from workbench.layers.base import Int8Layer

# These would otherwise be ignored. Others, such as `dtype`, have no meaning for int8 layers.
UNSUPPORTED_OPTIONS = "push_to_hub", "variant", "quantization_config", "output_loading_info"


def _reject_unsupported_options(options: dict[str, Any]) -> None:
    if name := next(filter(options.get, UNSUPPORTED_OPTIONS), None):
        raise FormatError(f"An int8 model does not support {name}. Leave that argument out.")


def _save_int8_model(model: Any, directory: Path, options: dict[str, Any]) -> None:
    _reject_unsupported_options(options)
    for name in SAFETENSORS_NAME, PICKLE_NAME:
        if float_path := next(directory.glob(f"{name}*"), None):
            raise FormatError(
                f"{float_path} would be loaded instead of this model. Choose a new directory."
            )
    save(model, directory)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.quantization_config = {"quant_method": FORMAT}
    config.save_pretrained(directory)
    if model.can_generate():
        model.generation_config.save_pretrained(directory)


def _load_int8_model(model_type: Any, source: str, options: dict[str, Any]) -> Any:
    _reject_unsupported_options(options)
    model: Any = load(source, revision=options.get("revision"))
    for candidate in model, model.base_model:
        if isinstance(candidate, model_type):
            candidate.name_or_path = candidate.config.name_or_path = source
            return candidate
    raise FormatError(
        f"{source} holds an int8 {type(model).__name__}, not a {model_type.__name__}. Load it with "
        "that class, or with wb.load."
    )


def _find_int8_source(source: Any, options: dict[str, Any]) -> str | None:
    """Return the name of `source` if it is a native checkpoint, without a network request.

    Inspect only a local directory, or a config that an Auto class has already read.
    """
    if source is None:
        return None
    if Path(directory := Path(source).expanduser(), options.get("subfolder") or "").is_dir():
        checkpoint = Checkpoint(directory / (options.get("subfolder") or ""))
        has_float_weights = any(
            any(checkpoint.directory.glob(f"{name}*")) for name in (SAFETENSORS_NAME, PICKLE_NAME)
        )
        return (
            checkpoint.name
            if checkpoint.find_file(MANIFEST_NAME) and not has_float_weights
            else None
        )
    settings = getattr(options.get("config"), "quantization_config", None)
    return str(source) if settings == {"quant_method": FORMAT} else None


@wrapt.when_imported("transformers.modeling_utils")
def _install_wrappers(module: Any) -> None:
    base = module.PreTrainedModel
    original_save, original_load = base.save_pretrained, base.from_pretrained.__func__

    @wraps(original_save)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(layer, Int8Layer) for layer in self.modules()):
            return original_save(self, save_directory, *args, **kwargs)
        call = inspect.signature(original_save).bind_partial(self, save_directory, *args, **kwargs)
        if call.arguments.get("is_main_process", True):
            _save_int8_model(self, Path(save_directory).expanduser(), call.arguments)
        return None

    @wraps(original_load)
    def from_pretrained(
        cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if source := _find_int8_source(pretrained_model_name_or_path, kwargs):
            return _load_int8_model(cls, source, kwargs)
        return original_load(cls, pretrained_model_name_or_path, *args, **kwargs)

    base.save_pretrained, base.from_pretrained = save_pretrained, classmethod(from_pretrained)
