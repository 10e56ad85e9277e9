"""A transformers model's structure as JSON, from which it can be rebuilt with no code."""

import json
import sys
from pathlib import Path
from typing import Any

from torch import nn

from workbench.checkpoints import limits
from workbench.core.errors import FormatError

BUILT_IN_ATTENTION = ("eager", "sdpa")


def describe_model(model: nn.Module) -> dict[str, Any] | None:
    """Return the JSON description of `model`, or None if transformers does not ship its class."""
    name = type(model).__name__
    if not type(model).__module__.startswith("transformers.models."):
        return None
    if getattr(sys.modules["transformers"], name, None) is not type(model):
        return None
    config: Any = model.config
    settings = json.loads(config.to_json_string(use_diff=False))
    # A hub name locates the tokenizer, but a local path would leak the author's directory names.
    if Path(settings.get("_name_or_path", "")).exists():
        settings.pop("_name_or_path", None)
    generation_config = getattr(model, "generation_config", None)
    return {
        "class": name,
        "config": settings,
        "attention": config._attn_implementation,
        "generation_config": generation_config and json.loads(generation_config.to_json_string()),
    }


def remove_code_settings(settings: Any) -> Any:
    """Drop the settings that can name code on a model hub, at any depth."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: remove_code_settings(value)
        for key, value in settings.items()
        if "_implementation" not in key and key not in ("auto_map", "trust_remote_code")
    }


def rebuild_model(description: dict[str, Any], weight_bytes: int | None = None) -> nn.Module:
    """Build the float model of `description`, with uninitialized weights.

    For a description from a file, pass the weights' size as `weight_bytes` to bound the model's.
    """
    import transformers
    from transformers.initialization import no_init_weights

    model_class: Any = getattr(transformers, description["class"], None)
    if not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        raise FormatError(
            f"This release of transformers has no model class {description['class']!r}. "
            "Upgrade transformers, or pass the float model as `model`."
        )
    pretrained_class: Any = model_class
    limits.check_settings(description["config"])
    # JSON has no infinity or NaN, so transformers encodes them.
    settings = pretrained_class.config_class._decode_special_floats(description["config"])
    config = pretrained_class.config_class.from_dict(remove_code_settings(settings))
    if description["attention"] in BUILT_IN_ATTENTION:
        config._attn_implementation = description["attention"]
    with no_init_weights():
        if weight_bytes is not None:
            limits.check_size(pretrained_class, config, weight_bytes)
        model = pretrained_class(config)
    if generation_config := description["generation_config"]:
        model.generation_config = transformers.GenerationConfig.from_dict(
            remove_code_settings(generation_config)
        )
    return model
