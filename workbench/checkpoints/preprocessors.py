"""The tokenizer or image processor that was saved with a transformers model."""

from typing import Any

from torch import nn

from workbench.checkpoints import limits
from workbench.core.error_formatting import summarize_error
from workbench.core.errors import DataError

PASS_BATCHES_HINT = (
    "Pass data=[batch, ...], each being what the model is called with, or an .npz file."
)


def make_preprocessing_error(model: nn.Module, data_kind: str, error: Exception) -> DataError:
    return DataError(
        f"{model.name_or_path!r} has no files that say how to prepare {data_kind}, or they are "
        f"damaged ({summarize_error(error)}). {PASS_BATCHES_HINT}"
    )


def load_preprocessor(
    model: nn.Module, input_name: str, auto_class_name: str, data_kind: str
) -> Any:
    import transformers

    source, name = getattr(model, "name_or_path", ""), type(model).__name__
    if not source or getattr(model, "main_input_name", "") != input_name:
        raise DataError(
            f"There is no known way to feed {data_kind} to a {name}. {PASS_BATCHES_HINT}"
        )
    try:
        options = {
            "revision": getattr(model.config, "_commit_hash", None),
            "trust_remote_code": False,
        }
        preprocessor = getattr(transformers, auto_class_name).from_pretrained(source, **options)
        if input_name == "input_ids" and len(preprocessor) <= len(preprocessor.all_special_ids):
            # transformers builds such a tokenizer when its files are missing.
            raise ValueError("its tokenizer has only special tokens")
        if input_name == "pixel_values":
            limits.check_settings(preprocessor.to_dict(), limits.IMAGE_RANGES)
        return preprocessor
    except Exception as error:  # the tokenizers library raises bare Exception
        raise make_preprocessing_error(model, data_kind, error) from error


def load_saved_tokenizer(model: nn.Module) -> Any:
    return load_preprocessor(model, "input_ids", "AutoTokenizer", "text")
